//! Writing a tree's two git directories, so that both behave as the submitter's own clone does.

use std::path::{Path, PathBuf};
use std::{fs, io};

use remuda_common::failure::Failure;
use remuda_common::git::{ORIGIN_SETTING, check_url};

use super::checkout::Checkout;
use super::{files, git};
use crate::disk::disk_failure;

/// The submitter's settings that change what a file holds in a tree or in a commit.
const CONVERSION_SETTINGS: [&str; 2] = ["autocrlf", "eol"];
const GLOBAL_ATTRIBUTES: &str = "info/global-attributes";
const ATTRIBUTES: &str = "info/attributes";
/// Python leaves these wherever it runs or installs, whether or not a repository ignores them.
const PYTHON_CACHES: &[u8] = b"__pycache__/\n*.egg-info/\n";

impl Checkout {
    pub(super) fn link_objects(&self) -> io::Result<()> {
        files::ensure_directory(&self.root)?;
        files::ensure_directory(&self.root.join(".git"))?;
        git::borrow_objects(&self.root.join(".git/objects"), &self.mirror.path().join("objects"))
    }

    pub(super) fn write_own_git_directory(&self) -> io::Result<()> {
        self.write_git_directory(&self.own, &self.spec.head, &[])
    }

    /// Makes the tree's own `.git` that of a fresh clone of the current commit.
    pub(crate) fn present(&self) -> Result<(), Failure> {
        let directory = self.root.join(".git");
        let mut settings = b"[submodule]\n\tactive = .\n".to_vec();
        // Tools learn the project's address from it. The node's own git directory never gets the submitter's.
        let submitters =
            self.spec.description.as_ref().and_then(|clone| clone.git_config.get(ORIGIN_SETTING));
        let submitters = submitters.filter(|url| self.spec.url().is_none() && check_url(url).is_ok());
        if self.spec.url().is_some() || submitters.is_some() {
            settings.extend(b"[remote \"origin\"]\n\tpushurl = delivery-is-done-by-remuda\n");
            settings.extend(submitters.into_iter().flat_map(|url| git::setting("url", url)));
        }
        let write = || {
            self.link_objects()?;
            let is_stale = |path: &PathBuf| !["objects", "modules"].iter().any(|kept| path.ends_with(kept));
            files::children(&directory).filter(is_stale).try_for_each(|path| files::remove(&path))?;
            self.write_git_directory(
                &directory,
                &format!("ref: refs/heads/{}", self.spec.branch),
                &settings,
            )?;
            fs::write(directory.join("packed-refs"), self.packed_refs())?;
            files::copy_with_time(&self.own.join("index"), &directory.join("index"))
        };
        write().map_err(disk_failure)
    }

    fn write_git_directory(&self, directory: &Path, head: &str, more_settings: &[u8]) -> io::Result<()> {
        let author = &self.spec.author;
        let mut settings = b"[commit]\n\tgpgsign = false\n[tag]\n\tgpgsign = false\n[user]\n".to_vec();
        settings.extend([git::setting("name", &author.name), git::setting("email", &author.email)].concat());
        if let Some(url) = self.spec.url() {
            settings.extend([b"[remote \"origin\"]\n".to_vec(), git::setting("url", url)].concat());
        }
        fs::create_dir_all(directory.join("info"))?;
        if let Some(clone) = &self.spec.description {
            settings.extend(
                [b"[core]\n".to_vec(), git::setting("attributesFile", directory.join(GLOBAL_ATTRIBUTES))]
                    .concat(),
            );
            for name in CONVERSION_SETTINGS {
                settings.extend(
                    clone
                        .git_config
                        .get(&format!("core.{name}"))
                        .into_iter()
                        .flat_map(|value| git::setting(name, value)),
                );
            }
            fs::write(directory.join(GLOBAL_ATTRIBUTES), &clone.global_attributes)?;
            fs::write(directory.join(ATTRIBUTES), &clone.info_attributes)?;
        }
        git::write_skeleton(
            directory,
            &self.spec.head,
            head,
            &[&settings, more_settings, &self.filter_settings].concat(),
        )?;
        self.write_exclusions(directory)?;
        match fs::read(self.mirror.path().join("shallow")) {
            Ok(shallow) => fs::write(directory.join("shallow"), shallow),
            Err(_) => Ok(()),
        }
    }

    /// The submitter's own ignore rules, then what is never committed.
    pub(super) fn write_exclusions(&self, directory: &Path) -> io::Result<()> {
        let mut rules = self.general_exclusions();
        for path in self.spec.private_paths().iter().chain(&self.dependencies) {
            rules.extend([git::exact_pattern(path).as_encoded_bytes(), b"\n"].concat());
        }
        fs::write(directory.join("info/exclude"), rules)
    }

    /// The rules that hold in submodules too.
    pub(super) fn general_exclusions(&self) -> Vec<u8> {
        let submitters = self.spec.description.as_ref().map_or(&[][..], |clone| &clone.ignore_rules);
        [PYTHON_CACHES, submitters, b"\n"].concat()
    }

    /// All of the node's git directory that decides how a blob is written to the tree.
    pub(super) fn conversion_rules(&self) -> [Vec<u8>; 3] {
        ["config", GLOBAL_ATTRIBUTES, ATTRIBUTES]
            .map(|file| fs::read(self.own.join(file)).unwrap_or_default())
    }

    fn packed_refs(&self) -> String {
        let branches = self.spec.branches.iter().chain([(&self.spec.branch, &self.current)]);
        let mut refs = (*self.refs).clone();
        refs.extend(branches.map(|(name, commit)| (format!("refs/heads/{name}"), commit.clone())));
        refs.into_iter().map(|(name, id)| format!("{id} {name}\n")).collect()
    }
}
