//! A working tree in a slot.
//!
//! The tree has two git directories. Its own `.git` is the turn's, to use or to ruin. The node works
//! from a second one beside the tree, so that no hook, setting, lock or index of the turn's can
//! change what is committed. They share their objects.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use remuda_common::failure::{Cause, Failure};

use super::files;
use super::git::{self, Git};
use super::mirror::Mirror;
use super::remote;
use super::slots::Slot;
use super::spec::{Origin, Policy, Spec, refuse};
use crate::disk::{disk_failure, off_thread};
use crate::turn::Leash;

/// Files named in a conflict, or as moved.
const LISTED_FILES: usize = 50;
const LISTED_PATH_CHARS: usize = 300;
/// More than this would not fit in a command line.
const KEPT_PATH_BYTES: usize = 512 * 1024;
const MESSAGE_CHARS: usize = 16 * 1024;

pub(crate) struct Checkout {
    pub(super) spec: Spec,
    pub(super) mirror: Arc<Mirror>,
    pub(super) root: PathBuf,
    /// The node's git directory.
    pub(super) own: PathBuf,
    pub(super) git: Git,
    /// The commit that is being built on.
    pub(super) current: String,
    pub(super) uses_lfs: bool,
    /// What set-up made that git ignores. The checks need it.
    prepared: Vec<PathBuf>,
}

impl Checkout {
    pub(super) fn at(slot: &Slot, spec: Spec, mirror: Arc<Mirror>) -> Self {
        let (root, own) = (slot.tree(), slot.git_directory());
        let mut git = mirror.git().elsewhere(&root).with("GIT_DIR", &own).with("GIT_WORK_TREE", &root);
        git = git.with("GIT_OBJECT_DIRECTORY", root.join(".git/objects"));
        for role in ["AUTHOR", "COMMITTER"] {
            git = git.with(&format!("GIT_{role}_NAME"), &spec.author.name);
            git = git.with(&format!("GIT_{role}_EMAIL"), &spec.author.email);
        }
        let uses_lfs = fs::read(own.join("config"))
            .is_ok_and(|config| config.ends_with(&remote::large_file_settings(&mirror)));
        Self { current: spec.head.clone(), spec, mirror, root, own, git, uses_lfs, prepared: Vec::new() }
    }

    /// The commit that the attempt started from.
    pub(crate) fn head(&self) -> &str {
        &self.spec.head
    }

    pub(super) async fn fetch_large_files(&mut self, leash: &Leash) -> Result<(), Failure> {
        if let Some(url) = self.spec.url() {
            self.uses_lfs = remote::fetch_large_files(&self.mirror, url, &self.spec.head, leash).await?;
        }
        Ok(())
    }

    /// Fills the tree with the head. A tree that was kept for its caches is brought up to date in
    /// place, so that unchanged files keep their times and builds stay warm.
    pub(super) async fn fill(&self) -> Result<(), Failure> {
        let is_kept = files::is_real_directory(&self.root) && self.own.join("index").is_file();
        if !is_kept || self.update_in_place().await.is_err() {
            self.start_empty().await?;
            self.check_out_head().await?;
        }
        self.copy_in().await
    }

    async fn update_in_place(&self) -> Result<(), Failure> {
        let all_but_index = files::children(&self.own).filter(|file| !file.ends_with("index"));
        self.start_without(all_but_index.chain([self.root.join(".git")]).collect()).await?;
        self.check_out_head().await?;
        self.remove_untracked(self.spec.cache.clone()).await
    }

    /// A tree with no files, and a git directory at the head.
    pub(super) async fn start_empty(&self) -> Result<(), Failure> {
        self.start_without(vec![self.own.clone(), self.root.clone()]).await
    }

    async fn start_without(&self, stale: Vec<PathBuf>) -> Result<(), Failure> {
        off_thread(move || stale.iter().try_for_each(|path| files::remove(path))).await?;
        self.link_objects()
            .and_then(|()| self.write_git_directory(&self.own, &self.spec.head))
            .map_err(disk_failure)
    }

    async fn check_out_head(&self) -> Result<(), Failure> {
        self.git.call(&["read-tree", "--reset", "-u", &self.spec.head]).run().await.map(drop)
    }

    pub(super) async fn copy_in(&self) -> Result<(), Failure> {
        let Origin::Local(source) = &self.spec.origin else { return Ok(()) };
        for path in &self.spec.copy {
            let to = files::entry_inside(&self.root, path);
            let to = to.ok_or_else(|| refuse(Cause::Setup, "a `copy` path leads out of the repository"))?;
            let from = source.join(path);
            // A shared file may list what only some of its users have.
            if from.exists() {
                off_thread(move || files::copy(&from, &to)).await?;
            }
        }
        Ok(())
    }

    pub(super) fn link_objects(&self) -> io::Result<()> {
        for folder in ["", ".git", ".git/objects", ".git/objects/info"] {
            files::ensure_directory(self.root.join(folder).components().as_path())?;
        }
        let alternates = self.root.join(".git/objects/info/alternates");
        files::remove(&alternates)?;
        let objects = self.mirror.path().join("objects");
        // Libraries other than git's own read only the unquoted form.
        let bytes = objects.as_os_str().as_bytes();
        let line = if bytes.contains(&b'\n') { git::quoted(&objects) } else { bytes.to_vec() };
        fs::write(alternates, [&line[..], b"\n"].concat())
    }

    fn write_git_directory(&self, directory: &Path, head: &str) -> io::Result<()> {
        let setting =
            |name: &str, value: &str| [name.as_bytes(), b" = ", &git::quoted(value), b"\n"].concat();
        let mut settings = b"[commit]\n\tgpgsign = false\n[tag]\n\tgpgsign = false\n[user]\n".to_vec();
        settings.extend(
            [setting("\tname", &self.spec.author.name), setting("\temail", &self.spec.author.email)].concat(),
        );
        if let Some(url) = self.spec.url() {
            settings.extend(setting("[remote \"origin\"]\n\turl", url));
            if directory != self.own {
                settings.extend(setting("\tpushurl", "delivery-is-done-by-remuda"));
            }
        }
        if self.uses_lfs {
            settings.extend(remote::large_file_settings(&self.mirror));
        }
        git::write_skeleton(directory, &self.spec.head, head, &settings)?;
        let patterns = self
            .spec
            .private_paths()
            .into_iter()
            .map(|path| [git::exact_pattern(&path).as_bytes(), b"\n"].concat());
        fs::create_dir_all(directory.join("info"))?;
        fs::write(directory.join("info/exclude"), patterns.collect::<Vec<_>>().concat())?;
        match fs::read(self.mirror.path().join("shallow")) {
            Ok(shallow) => fs::write(directory.join("shallow"), shallow),
            Err(_) => Ok(()),
        }
    }

    fn branch_pointer(&self) -> String {
        format!("ref: refs/heads/{}", self.spec.branch)
    }

    fn packed_refs(&self) -> String {
        let branches: BTreeMap<_, _> =
            self.spec.branches.iter().chain([(&self.spec.branch, &self.current)]).collect();
        branches.into_iter().map(|(name, commit)| format!("{commit} refs/heads/{name}\n")).collect()
    }

    /// Makes the tree's own `.git` that of a fresh clone of the current commit.
    pub(crate) fn present(&self) -> Result<(), Failure> {
        let directory = self.root.join(".git");
        let write = || {
            self.link_objects()?;
            let is_stale = |path: &PathBuf| !["objects", "modules"].iter().any(|kept| path.ends_with(kept));
            files::children(&directory).filter(is_stale).try_for_each(|path| files::remove(&path))?;
            self.write_git_directory(&directory, &self.branch_pointer())?;
            fs::write(directory.join("packed-refs"), self.packed_refs())?;
            files::copy_with_time(&self.own.join("index"), &directory.join("index"))
        };
        write().map_err(disk_failure)
    }

    pub(crate) async fn check_out_submodules(&self, policy: &Policy, leash: &Leash) -> Result<(), Failure> {
        match self.spec.url() {
            Some(_) => remote::check_out_submodules(&self.git, &self.root, policy, leash).await,
            None => Ok(()),
        }
    }

    /// Goes back to the head, keeping only caches and copies.
    pub(crate) async fn restart(&mut self) -> Result<(), Failure> {
        self.current.clone_from(&self.spec.head);
        self.fill().await
    }

    /// Remembers what set-up made, so that [`Self::remove_leftovers`] spares it.
    pub(crate) async fn note_prepared(&mut self) -> Result<(), Failure> {
        self.link_objects().map_err(disk_failure)?;
        let ignored = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"];
        self.prepared = self.git.call(&ignored).paths().await?;
        Ok(())
    }

    /// Removes what the turn made and git ignores. No other host will have it, so no check may pass
    /// because of it.
    pub(crate) async fn remove_leftovers(&self) -> Result<(), Failure> {
        if self.prepared.iter().map(|path| path.as_os_str().len() + 32).sum::<usize>() > KEPT_PATH_BYTES {
            tracing::warn!(
                "set-up made too many scattered files to tell from the turn's; name their folders in `cache`"
            );
            return Ok(());
        }
        self.remove_untracked([self.spec.private_paths(), self.prepared.clone()].concat()).await
    }

    async fn remove_untracked(&self, spared: Vec<PathBuf>) -> Result<(), Failure> {
        let patterns: Vec<_> =
            spared.iter().flat_map(|path| ["-e".into(), git::exact_pattern(path)]).collect();
        self.git.call(&["clean", "-ffdxq"]).args(patterns).run().await.map(drop)
    }
}

pub(super) fn listed(files: &[PathBuf]) -> Vec<String> {
    let shown = |path: &PathBuf| path.to_string_lossy().chars().take(LISTED_PATH_CHARS).collect();
    files.iter().take(LISTED_FILES).map(shown).collect()
}

pub(super) fn commit_message(message: &str, default: &str) -> String {
    let message = if message.trim().is_empty() { default } else { message.trim() };
    message.chars().filter(|&c| c != '\0').take(MESSAGE_CHARS).chain(['\n']).collect()
}
