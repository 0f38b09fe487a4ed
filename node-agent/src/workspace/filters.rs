//! Git's clean and smudge filters, such as git-crypt's and LFS. A file that should go through one is
//! never committed without it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::failure::Failure;
use remuda_proto::v1 as pb;
use remuda_system::paths::to_git;

use super::checkout::Checkout;
use super::{git, remote};
use crate::exec::CancelScope;

const LFS: &str = "lfs";

/// What a file's attributes ask for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filtering {
    /// No filter, or one that can run here.
    Possible,
    /// Only a pointer to it is committed, so its size does not matter.
    LargeFile,
    Impossible,
}

impl Checkout {
    /// Works out the filters' part of git's configuration, and fetches the head's LFS files from a URL.
    pub(super) async fn define_filters(&mut self, scope: &CancelScope) -> Result<(), Failure> {
        let names = match &self.spec.description {
            Some(clone) => clone.filters.keys().cloned().collect(),
            None => self.filters_named_in_head().await?,
        };
        let mut settings = Vec::new();
        for name in names.iter().filter(|name| *name != LFS) {
            settings.extend(
                self.definition_of(name, scope)
                    .await?
                    .map(|filter| section(name, &filter))
                    .unwrap_or_default(),
            );
        }
        match (self.spec.url(), self.spec.local_clone()) {
            _ if !names.contains(LFS) => {}
            (Some(url), _) => {
                remote::fetch_large_files(&self.mirror, url, &self.spec.head, scope).await?;
                settings.extend(large_file_settings(&self.mirror.path().join(LFS)));
                self.uses_lfs = true;
            }
            // The user's own store, from which their own push takes the new files.
            (None, Some((_, clone))) => {
                settings.extend(b"[lfs]\n\tskipdownloaderrors = true\n");
                settings.extend(large_file_settings(&clone.join(LFS)));
            }
            (None, None) => {}
        }
        self.filter_settings = settings;
        Ok(())
    }

    async fn filters_named_in_head(&self) -> Result<BTreeSet<String>, Failure> {
        let search = [
            "--no-literal-pathspecs",
            "grep",
            "-h",
            "-F",
            "filter=",
            &self.spec.head,
            "--",
            git::ATTRIBUTE_FILES,
        ];
        let rules = self.mirror.git().call(&search).output().await?.stdout;
        let rules = String::from_utf8_lossy(&rules);
        let attributes = rules.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace);
        Ok(attributes.filter_map(|word| word.strip_prefix("filter=")).map(str::to_owned).collect())
    }

    /// A local run has the user's own filters. Any other has those of the node's git configuration, since
    /// they run outside a turn's confinement.
    async fn definition_of(&self, name: &str, scope: &CancelScope) -> Result<Option<pb::GitFilter>, Failure> {
        if let Some(((root, _), clone)) = self.spec.local_clone().zip(self.spec.description.as_ref()) {
            return Ok(clone.filters.get(name).map(|filter| running_in(root, filter)));
        }
        let mut filter = pb::GitFilter::default();
        for (part, command) in
            [("clean", &mut filter.clean), ("smudge", &mut filter.smudge), ("process", &mut filter.process)]
        {
            let key = format!("filter.{name}.{part}");
            let found = self.mirror.git().call(&["config", "--get", &key]).online(scope).output().await?;
            String::from_utf8_lossy(&found.stdout).trim_end().clone_into(command);
        }
        Ok((filter != pb::GitFilter::default()).then_some(filter))
    }

    /// Where the LFS files of a workspace are kept, if it may have any.
    pub(super) fn large_file_store(&self) -> Option<PathBuf> {
        match self.spec.local_clone() {
            _ if self.uses_lfs => Some(self.mirror.path().join(LFS)),
            Some((_, clone)) => Some(clone.join(LFS)).filter(|store| store.is_dir()),
            None => None,
        }
    }

    /// How git would filter each of `paths`, in order.
    pub(super) async fn filtering_of(&self, paths: &[PathBuf]) -> Result<Vec<Filtering>, Failure> {
        let described = self.spec.description.as_ref().map(|clone| &clone.filters);
        if paths.is_empty() || described.is_some_and(|filters| filters.is_empty()) {
            return Ok(vec![Filtering::Possible; paths.len()]);
        }
        // From the disk, since an agent that takes over after a crash has not defined them itself.
        let config = fs::read(self.own.join("config")).unwrap_or_default();
        let is_defined = |name: &str| memchr::memmem::find(&config, &heading(name)).is_some();
        let filtering = |name: &str| match name {
            "unspecified" | "unset" | "set" => Filtering::Possible,
            LFS if is_defined(LFS) => Filtering::LargeFile,
            // The user's own git would pass over a filter that their clone does not define.
            _ if is_defined(name) || described.is_some_and(|filters| !filters.contains_key(name)) => {
                Filtering::Possible
            }
            _ => Filtering::Impossible,
        };
        let answers =
            self.git.call(&["check-attr", "-z", "--stdin", "filter"]).path_input(paths).run().await?;
        // Each answer is a path, the attribute's name and its value.
        let values = answers.split(|&byte| byte == 0).skip(2).step_by(3);
        Ok(values.map(|name| filtering(&String::from_utf8_lossy(name))).collect())
    }
}

/// The user's filter, run where their own git would run it: that is where it finds its keys.
fn running_in(root: &Path, filter: &pb::GitFilter) -> pb::GitFilter {
    let root = to_git(root);
    let root = shlex::bytes::try_quote(&root).unwrap_or_default();
    let sealed = git::SEALED.map(|(name, _)| name).join(" ");
    let prefix = format!(
        "cd {} || exit; unset GIT_DIR GIT_WORK_TREE GIT_OBJECT_DIRECTORY GIT_INDEX_FILE GIT_PREFIX {sealed}; ",
        String::from_utf8_lossy(&root)
    );
    let wrap = |prefix: &str, command: &str| {
        if command.is_empty() { String::new() } else { format!("{prefix}{command}") }
    };
    // Git expands `%f` in a command that it runs for one file.
    let for_one_file = prefix.replace('%', "%%");
    pb::GitFilter {
        clean: wrap(&for_one_file, &filter.clean),
        smudge: wrap(&for_one_file, &filter.smudge),
        process: wrap(&prefix, &filter.process),
    }
}

fn heading(name: &str) -> Vec<u8> {
    [b"[filter ", &git::quoted(name)[..], b"]\n"].concat()
}

/// Always required, since git would otherwise commit a file as it is when its filter fails.
fn section(name: &str, filter: &pb::GitFilter) -> Vec<u8> {
    let or_unchanged = |command: &str| if command.is_empty() { "cat".to_owned() } else { command.to_owned() };
    let commands = match filter.process.as_str() {
        "" => [
            git::setting("clean", or_unchanged(&filter.clean)),
            git::setting("smudge", or_unchanged(&filter.smudge)),
        ]
        .concat(),
        process => git::setting("process", process),
    };
    [heading(name), commands, git::setting("required", "true")].concat()
}

/// They come last in a configuration, where [`Checkout::at`] looks for them.
pub(super) fn large_file_settings(store: &Path) -> Vec<u8> {
    let filter = pb::GitFilter { process: "git-lfs filter-process".to_owned(), ..Default::default() };
    [section(LFS, &filter), b"[lfs]\n".to_vec(), git::setting("storage", store)].concat()
}
