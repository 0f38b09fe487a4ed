//! A working tree in a slot.
//!
//! The tree has two git directories. Its own `.git` is the turn's, to use or to ruin. The node works
//! from a second one beside the tree, so that no hook, setting, lock or index of the turn's can
//! change what is committed. They share their objects.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use remuda_common::failure::{Cause, Failure};
use remuda_proto::v1::submodule::Source;

use super::git::{self, Git};
use super::merge::UnfinishedMerge;
use super::mirror::{Mirror, Refs};
use super::projects::TrackedFiles;
use super::slots::Slot;
use super::spec::{Origin, Spec, refuse};
use super::stage::Staging;
use super::submodules::Submodule;
use super::survey::Survey;
use super::{Storage, files, filters};
use crate::disk::{disk_failure, off_thread};
use crate::notes::Notes;

/// Files named in a conflict, or as moved.
const LISTED_FILES: usize = 50;
const LISTED_PATH_CHARS: usize = 300;
const MESSAGE_CHARS: usize = 16 * 1024;

pub(crate) struct Checkout {
    pub(super) spec: Spec,
    pub(super) mirror: Arc<Mirror>,
    /// The objects of submodules that came in bundles.
    pub(super) modules: Arc<Mirror>,
    pub(super) root: PathBuf,
    /// The node's git directory.
    pub(super) own: PathBuf,
    /// Virtualenvs, and the records of what is installed in the tree.
    pub(crate) tools: PathBuf,
    pub(super) git: Git,
    /// The commit that is being built on.
    pub(super) current: String,
    pub(super) refs: Arc<Refs>,
    pub(super) filter_settings: Vec<u8>,
    /// Its LFS files come from, and go to, the repository's URL.
    pub(super) uses_lfs: bool,
    pub(super) tracked: TrackedFiles,
    pub(super) submodules: Vec<Submodule>,
    /// What package managers fill. It is never committed, and the checks may use it.
    pub(super) dependencies: Vec<PathBuf>,
    /// What set-up made that git ignores. The checks need it.
    pub(super) prepared: Vec<PathBuf>,
    /// What was beside the commit, and was removed before the checks.
    pub(super) removed: Vec<PathBuf>,
    pub(super) unfinished_merge: Option<UnfinishedMerge>,
    pub(super) staging: Staging,
    /// When the tree first held the head and nothing else.
    pub(super) filled_at: Option<SystemTime>,
}

impl Checkout {
    pub(super) fn at(slot: &Slot, spec: Spec, storage: &Storage) -> Self {
        let root = slot.tree();
        let own = slot.git_directory();
        let mut git =
            storage.mirror.git().elsewhere(&root).with("GIT_DIR", &own).with("GIT_WORK_TREE", &root);
        git = git.with("GIT_OBJECT_DIRECTORY", root.join(".git/objects"));
        for role in ["AUTHOR", "COMMITTER"] {
            git = git.with(&format!("GIT_{role}_NAME"), &spec.author.name);
            git = git.with(&format!("GIT_{role}_EMAIL"), &spec.author.email);
        }
        if let Some(path) = &spec.search_path {
            git = git.with("PATH", path);
        }
        let large_files = filters::large_file_settings(&storage.mirror.path().join("lfs"));
        Self {
            current: spec.head.clone(),
            uses_lfs: fs::read(own.join("config")).is_ok_and(|config| config.ends_with(&large_files)),
            spec,
            mirror: storage.mirror.clone(),
            modules: storage.modules.clone(),
            root,
            own,
            tools: slot.tools(),
            git,
            refs: Arc::default(),
            filter_settings: Vec::new(),
            tracked: TrackedFiles::default(),
            submodules: Vec::new(),
            dependencies: Vec::new(),
            prepared: Vec::new(),
            removed: Vec::new(),
            unfinished_merge: None,
            staging: Staging::default(),
            filled_at: None,
        }
    }

    /// The commit that the attempt started from.
    pub(crate) fn head(&self) -> &str {
        &self.spec.head
    }

    /// The commit that the run started from.
    pub(crate) fn base(&self) -> &str {
        &self.spec.base
    }

    /// The submitter's own working tree, on a local run.
    pub(crate) fn users_checkout(&self) -> Option<&Path> {
        match &self.spec.origin {
            Origin::Local(root) => Some(root),
            Origin::History | Origin::Url(_) => None,
        }
    }

    /// Every folder that the tree, or a submodule in it, may borrow objects from. The tree's own list of them is
    /// not read, since a turn can write to it.
    pub(super) fn lenders(&self) -> Vec<PathBuf> {
        let mut lenders = vec![self.mirror.path().join("objects"), self.modules.path().join("objects")];
        if let Some(clone) = self.spec.description.as_ref().filter(|_| self.users_checkout().is_some()) {
            lenders.extend(clone.submodules.iter().filter_map(|submodule| match &submodule.source {
                Some(Source::ObjectsPath(path)) => Some(PathBuf::from(path)),
                Some(Source::Bundle(_)) | None => None,
            }));
        }
        lenders
    }

    /// Fills the tree with the head. A tree that was kept is brought up to date in place, which is
    /// quicker, and so that unchanged files keep their times and builds stay warm.
    pub(super) async fn fill(&mut self) -> Result<(), Failure> {
        let is_kept = files::is_real_directory(&self.root) && self.own.join("index").is_file();
        if !is_kept || self.update_in_place().await.is_err() {
            self.start_empty().await?;
            self.check_out(&self.spec.head).await?;
        }
        self.filled_at.get_or_insert_with(SystemTime::now);
        self.copy_in().await
    }

    async fn update_in_place(&mut self) -> Result<(), Failure> {
        let is_scrubbed = self.scrub_if_marked().await?;
        let survey = if is_scrubbed {
            Survey::default()
        } else {
            self.survey(&self.root, &mut Notes::default()).await?
        };
        let rules_before = self.conversion_rules();
        let all_but_index = files::children(&self.own).filter(|file| !file.ends_with("index"));
        let repositories = survey.repositories.iter().map(|folder| self.root.join(folder).join(".git"));
        self.start_without(all_but_index.chain(repositories).chain([self.root.join(".git")]).collect())
            .await?;
        let compare = ["--no-literal-pathspecs", "diff-index", "--cached", "--quiet", &self.spec.head, "--"];
        if rules_before != self.conversion_rules()
            || !self.git.call(&compare).args([git::ATTRIBUTE_FILES]).succeeds().await?
        {
            // Git would leave unchanged files as the old rules wrote them.
            let tracked = self.git.call(&["ls-files", "-z"]).paths().await?;
            self.remove_files(tracked).await?;
        }
        self.check_out(&self.spec.head).await?;
        self.add_dependencies(survey.dependencies).await?;
        self.remove_untracked(self.spec.cache.iter().chain(&self.dependencies).cloned().collect()).await?;
        Ok(())
    }

    /// A tree with no files, and a git directory at the head.
    pub(super) async fn start_empty(&mut self) -> Result<(), Failure> {
        self.dependencies.clear();
        self.start_without(vec![self.own.clone(), self.root.clone(), self.tools.clone()]).await
    }

    async fn start_without(&self, stale: Vec<PathBuf>) -> Result<(), Failure> {
        off_thread(move || stale.iter().try_for_each(|path| files::remove(path))).await?;
        self.link_objects().and_then(|()| self.write_own_git_directory()).map_err(disk_failure)
    }

    /// Makes the index and the tracked files those of `tree`.
    pub(super) async fn check_out(&self, tree: &str) -> Result<(), Failure> {
        self.check_names(tree).await?;
        self.git.call(&["read-tree", "--reset", "-u", tree]).run().await.map(drop)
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

    /// Goes back to the head, keeping only caches and copies.
    pub(crate) async fn restart(&mut self) -> Result<(), Failure> {
        self.current.clone_from(&self.spec.head);
        self.fill().await
    }

    /// Whether the tree has anything besides the commit's files that the next attempt in its slot could use.
    pub(super) fn has_caches(&self) -> bool {
        !self.spec.cache.is_empty() || self.dependencies.iter().any(|folder| self.root.join(folder).exists())
    }

    /// Removes those of `paths` that are files or links, and are not beyond a link.
    pub(super) async fn remove_files(&self, paths: Vec<PathBuf>) -> Result<(), Failure> {
        let root = self.root.clone();
        off_thread(move || {
            let files =
                paths.iter().filter(|path| files::is_reachable(&root, path)).map(|path| root.join(path));
            files.filter(|file| !files::is_real_directory(file)).try_for_each(|file| files::remove(&file))
        })
        .await
    }

    pub(super) async fn untracked(&self) -> Result<Vec<PathBuf>, Failure> {
        self.git.call(&["ls-files", "-z", "--others", "--directory"]).paths().await
    }

    /// Gives what it removed.
    pub(super) async fn remove_untracked(&self, spared: BTreeSet<PathBuf>) -> Result<Vec<PathBuf>, Failure> {
        let root = self.root.clone();
        let untracked = self.untracked().await?;
        off_thread(move || files::remove_all_but(&root, untracked, &spared)).await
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

/// Scrubbing rests on Linux's change times and extended attributes. Elsewhere no tree is kept just to save a checkout.
#[cfg(not(target_os = "linux"))]
impl Checkout {
    pub(super) fn mark_for_scrubbing(&self) -> bool {
        false
    }

    async fn scrub_if_marked(&self) -> Result<bool, Failure> {
        Ok(false)
    }
}
