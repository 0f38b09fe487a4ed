//! What the user's clone has besides its commits, so that a node can make a workspace like it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use remuda_common::git::{ORIGIN_SETTING, check_url, is_branch_name, is_url, without_credentials};
use remuda_proto::v1 as pb;
use remuda_system::paths::{RealPath, to_text};

use super::Repository;
use crate::exit::{Failure, Result};

/// The newest ones. `git describe` needs only the nearest.
const MAX_TAGS: usize = 500;
const MAX_UNCOMMITTED_PATHS: usize = 200;
const RULE_FILE_BYTES: usize = 64 * 1024;

impl Repository {
    /// `base` is the commit that the run starts from, and `base_branch` the branch that the work is for.
    pub(crate) fn describe(&self, base: &str, base_branch: Option<&str>) -> Result<pb::CloneDescription> {
        let config = self.config();
        let setting = |key: &str| Some((key.to_owned(), config.get(key)?.clone()));
        let conversions = ["core.autocrlf", "core.eol"].into_iter().filter_map(setting);
        let ignore_rules = [self.users_file("core.excludesFile", "ignore")?, self.own_file("info/exclude")?];
        let started_in = env::current_dir().ok().and_then(|here| self.relative(&here));
        Ok(pb::CloneDescription {
            paths: self.spellings(),
            started_in: started_in.filter(|folder| folder != ".").unwrap_or_default(),
            base_branch: base_branch.filter(|name| is_branch_name(name)).unwrap_or_default().to_owned(),
            refs: self.branches(base_branch).into_iter().chain(self.tags(base)?).collect(),
            ignore_rules: ignore_rules.join(&b'\n').into(),
            global_attributes: self.users_file("core.attributesFile", "attributes")?.into(),
            info_attributes: self.own_file("info/attributes")?.into(),
            git_config: conversions.chain(origin(&config)).collect(),
            filters: filters(&config),
            submodules: Vec::new(),
            uncommitted_paths: self.uncommitted_paths()?,
            partial: self.is_partial(),
            git_directory: self.git(&["rev-parse", "--path-format=absolute", "--git-common-dir"]).run()?,
        })
    }

    /// The filters that some rule of the commit's or the user's sends files through.
    pub(crate) fn filters_in_use(&self, commit: &str, description: &pb::CloneDescription) -> Vec<String> {
        if description.filters.is_empty() {
            return Vec::new();
        }
        let search = self.git(&["grep", "-h", "-F", "filter=", commit, "--", ":(glob)**/.gitattributes"]);
        let tracked = search.with_patterns().answer().unwrap_or_default();
        let untracked = [&description.global_attributes, &description.info_attributes];
        let rules =
            untracked.into_iter().fold(tracked, |rules, more| rules + "\n" + &String::from_utf8_lossy(more));
        let is_used =
            |name: &&String| rules.split_whitespace().any(|word| word.strip_prefix("filter=") == Some(name));
        description.filters.keys().filter(is_used).cloned().collect()
    }

    fn config(&self) -> BTreeMap<String, String> {
        let listing = self.git(&["config", "--list", "-z"]).answer().unwrap_or_default();
        // A key with no value is git's way to write `true`.
        let entries =
            listing.split_terminator('\0').map(|entry| entry.split_once('\n').unwrap_or((entry, "true")));
        entries.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    /// The ways in which the user may write the root. A checkout that is their home has none, since a
    /// path under it is seldom about the repository.
    fn spellings(&self) -> Vec<String> {
        let home = env::home_dir().and_then(|home| home.real_path().ok());
        if home.as_ref().is_some_and(|home| home.starts_with(&self.root)) {
            return Vec::new();
        }
        // The shell's own name for this folder keeps the links that lead to it.
        let logical = env::var_os("PWD").map(PathBuf::from).and_then(|here| {
            here.ancestors()
                .find(|folder| folder.real_path().is_ok_and(|real| real == self.root))
                .map(Path::to_owned)
        });
        let roots = [Some(self.root.clone()), logical].into_iter().flatten();
        let mut spellings: Vec<_> = roots.filter_map(|root| root.to_str().map(str::to_owned)).collect();
        if cfg!(windows) {
            // Git writes it with slashes, and most people with backslashes.
            spellings = spellings
                .iter()
                .flat_map(|root| [root.replace('\\', "/"), root.replace('/', "\\")])
                .collect();
        }
        spellings.dedup();
        if let Some(inside) = home.as_ref().and_then(|home| self.root.strip_prefix(home).ok().map(to_text)) {
            spellings.extend(["~", "$HOME", "${HOME}"].map(|home| format!("{home}/{inside}")));
        }
        spellings
    }

    /// The base branch and the default one, each as a local branch and under `origin/`.
    fn branches(&self, base_branch: Option<&str>) -> BTreeMap<String, String> {
        let default = self.default_branch();
        let mut refs = BTreeMap::new();
        for name in default.as_deref().into_iter().chain(base_branch) {
            let short = name.strip_prefix("origin/").unwrap_or(name);
            let (local, twin) = (format!("refs/heads/{short}"), format!("refs/remotes/origin/{short}"));
            // A fresh clone has both, so one stands in where this clone lacks the other.
            let (local_tip, twin_tip) = (self.commit_of(&local), self.commit_of(&twin));
            refs.extend(local_tip.clone().or(twin_tip.clone()).map(|tip| (local, tip)));
            refs.extend(twin_tip.or(local_tip).map(|tip| (twin, tip)));
        }
        for name in base_branch.into_iter().chain(["origin/HEAD"]).map(|name| format!("refs/remotes/{name}"))
        {
            refs.extend(self.commit_of(&name).map(|tip| (name, tip)));
        }
        refs
    }

    fn tags(&self, base: &str) -> Result<Vec<(String, String)>> {
        let newest = ["for-each-ref", "--sort=-creatordate", "--format=%(refname) %(objectname)"];
        let listing = self.git(&newest).args([format!("--count={MAX_TAGS}"), format!("--merged={base}")]);
        let listing = listing.arg("refs/tags").run()?;
        let tags = listing.lines().filter_map(|line| line.split_once(' '));
        Ok(tags.map(|(name, id)| (name.to_owned(), id.to_owned())).collect())
    }

    /// A folder that git knows nothing of counts as one path.
    fn uncommitted_paths(&self) -> Result<Vec<String>> {
        let listing =
            self.git(&["ls-files", "-z", "--others", "--directory", "--no-empty-directory"]).run()?;
        let paths = listing.split_terminator('\0').filter(|path| !path.contains("__pycache__"));
        Ok(paths.take(MAX_UNCOMMITTED_PATHS).map(|path| path.trim_end_matches('/').to_owned()).collect())
    }

    /// The file that `key` names, or else git's default for it.
    fn users_file(&self, key: &str, default: &str) -> Result<Vec<u8>> {
        let named = self.git(&["config", "--path", key]).answer().map(|path| self.root.join(path));
        let folder = env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = folder.or_else(|| Some(env::home_dir()?.join(".config")));
        named
            .or(folder.map(|folder| folder.join("git").join(default)))
            .map_or(Ok(Vec::new()), |path| read_rules(&path))
    }

    fn own_file(&self, name: &str) -> Result<Vec<u8>> {
        read_rules(&self.git_path(name)?)
    }

    /// Where git keeps `name`, which depends on worktrees and on its settings.
    pub(super) fn git_path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.root.join(self.git(&["rev-parse", "--git-path", name]).run()?))
    }
}

/// The setting that says where `origin` is, unless that may hold a secret or is relative to the clone.
fn origin(config: &BTreeMap<String, String>) -> Option<(String, String)> {
    let url = without_credentials(config.get(ORIGIN_SETTING)?);
    let can_travel = (is_url(&url) || Path::new(&url).is_absolute()) && check_url(&url).is_ok();
    can_travel.then(|| (ORIGIN_SETTING.to_owned(), url))
}

/// Empty for a file that git would not read either.
fn read_rules(path: &Path) -> Result<Vec<u8>> {
    let rules = if path.is_file() { fs::read(path).unwrap_or_default() } else { Vec::new() };
    if rules.len() > RULE_FILE_BYTES {
        let path = path.display();
        return Err(Failure::usage(format!("{path} is over 64 KiB; move its rules into the repository")));
    }
    // Git skips a byte order mark only at the very start, and these texts get joined.
    Ok(rules.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&rules).to_vec())
}

fn filters(config: &BTreeMap<String, String>) -> BTreeMap<String, pb::GitFilter> {
    let mut filters = BTreeMap::<_, pb::GitFilter>::new();
    for (key, command) in config {
        let Some((name, part)) = key.strip_prefix("filter.").and_then(|rest| rest.rsplit_once('.')) else {
            continue;
        };
        let filter = filters.entry(name.to_owned()).or_default();
        match part {
            "clean" => filter.clean.clone_from(command),
            "smudge" => filter.smudge.clone_from(command),
            "process" => filter.process.clone_from(command),
            _ => {}
        }
    }
    filters
}
