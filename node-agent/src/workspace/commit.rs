//! Turns whatever a turn left in its tree into commits and a bundle.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::{BLOB_BYTES, INLINE_BYTES, MESSAGE_BYTES};
use remuda_proto::v1::Tick;

use super::checkout::{Checkout, commit_message, listed};
use super::files;
use super::{git, remote, ticks};
use crate::disk::{disk_failure, off_thread};
use crate::spool;

/// Repositories inside repositories that a turn made.
const NESTING: usize = 4;
/// Git leaves one of these wherever it may also have left conflict markers.
const SIGNS_OF_A_MERGE: [&str; 6] =
    ["MERGE_HEAD", "AUTO_MERGE", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];

/// The state of the files after a turn.
pub(crate) struct Snapshot {
    /// The turn's last commit, if that can be built on, or else the head.
    parent: String,
    parent_tree: String,
    tree: String,
    /// Whether anything but the plan differs from the head.
    pub(crate) changed: bool,
    /// Files in which the turn left a merge unresolved.
    pub(crate) unresolved: Vec<String>,
}

impl Checkout {
    /// The files are the truth, whichever branch the turn ended on.
    pub(crate) async fn snapshot(&self, may_rewrite: bool, ticks: &[Tick]) -> Result<Snapshot, Failure> {
        if !files::is_real_directory(&self.root) {
            tracing::warn!("the turn removed its own workspace");
            return Err(Category::Workspace.into());
        }
        self.link_objects()
            .and_then(|()| files::remove(&self.own.join("index.lock")))
            .map_err(disk_failure)?;
        let (head, private) = (&self.spec.head, self.spec.private_paths());
        let head_tree = self.mirror.tree_of(head).await?.ok_or(Category::Workspace)?;
        let last = self.last_commit().await?;
        let parent = if last == *head || self.can_build_on(&last, may_rewrite, &private).await? {
            &last
        } else {
            head
        };
        let parent_tree = match parent == head {
            true => head_tree.clone(),
            false => self.git.call(&["rev-parse", &format!("{parent}^{{tree}}")]).id().await?,
        };
        if last != self.current {
            // Keeps files that the turn committed although git ignores them.
            self.git.call(&["read-tree", "--reset", &last]).run().await?;
        }
        self.stage_everything(&last).await?;
        if !private.is_empty() {
            self.git.call(&["reset", "-q", head, "--"]).args(private).run().await?;
        }
        let tree = self.git.call(&["write-tree"]).id().await?;
        let differences = |filter: &[&str]| {
            self.git.call(&["diff-tree", "-r", "-z", "--name-only"]).args(filter).args([head, &tree])
        };
        let is_plan = |path: &PathBuf| {
            ticks.iter().any(|tick| Some(path) == files::plain_relative(&tick.path).as_ref())
        };
        let changed =
            tree != head_tree && (ticks.is_empty() || !differences(&[]).paths().await?.iter().all(is_plan));
        let unresolved = match SIGNS_OF_A_MERGE.iter().any(|sign| self.root.join(".git").join(sign).exists())
        {
            true => listed(&differences(&["-G^<<<<<<< "]).paths().await?),
            false => Vec::new(),
        };
        Ok(Snapshot { parent: parent.clone(), parent_tree, tree, changed, unresolved })
    }

    /// The commit that the turn has checked out. Its `.git` is only read, never run in.
    async fn last_commit(&self) -> Result<String, Failure> {
        let read = |name: &str| {
            let bytes = files::read_small(&self.root.join(".git").join(name), MESSAGE_BYTES)?;
            String::from_utf8(bytes).ok()
        };
        let packed = |name: &str| {
            let refs = read("packed-refs")?;
            refs.lines().find_map(|line| Some(line.strip_suffix(name)?.strip_suffix(' ')?.to_owned()))
        };
        let named = read("HEAD").and_then(|head| match head.trim().strip_prefix("ref: ") {
            Some(name) => Some(name)
                .filter(|name| git::is_branch_name(name))
                .and_then(|name| read(name).or_else(|| packed(name))),
            None => Some(head),
        });
        match named.and_then(|id| git::object_id(id.as_bytes())).filter(|id| *id != self.current) {
            Some(id)
                if self.git.call(&["cat-file", "-e", &format!("{id}^{{commit}}")]).succeeds().await? =>
            {
                Ok(id)
            }
            _ => Ok(self.current.clone()),
        }
    }

    async fn can_build_on(
        &self,
        commit: &str,
        may_rewrite: bool,
        private: &[PathBuf],
    ) -> Result<bool, Failure> {
        let head = &self.spec.head;
        let fork = git::object_id(&self.git.call(&["merge-base", head, commit]).output().await?.stdout);
        if !fork.is_some_and(|fork| fork == *head || (may_rewrite && fork != commit)) {
            return Ok(false);
        }
        // A secret that the turn committed and then removed would still travel in the history.
        let range = format!("{head}..{commit}");
        let touching = self.git.call(&["rev-list", "-1", "--full-history", &range, "--"]).args(private);
        Ok(private.is_empty() || touching.run().await?.is_empty())
    }

    /// A project generator may run `git init` in its new folder. Git would then commit a link to a
    /// repository that exists nowhere else, so such folders become ordinary ones.
    async fn stage_everything(&self, commit: &str) -> Result<(), Failure> {
        for _ in 0..NESTING {
            let added = self.git.call(&["add", "-A"]).output().await?;
            if added.code == 0 && !added.stderr.contains("embedded git repository") {
                return Ok(());
            }
            self.git.call(&["read-tree", "--reset", commit]).run().await?;
            let untracked =
                self.git.call(&["ls-files", "-z", "--others", "--exclude-standard"]).paths().await?;
            let nested = untracked.iter().filter(|path| path.as_os_str().as_bytes().ends_with(b"/"));
            let nested: Vec<_> = nested
                .map(|path| self.root.join(path).join(".git"))
                .filter(|path| files::is_real_directory(path))
                .collect();
            if nested.is_empty() {
                break;
            }
            off_thread(move || nested.iter().try_for_each(|path| files::remove(path))).await?;
        }
        self.git.call(&["add", "-A"]).run().await.map(drop)
    }

    /// Commits the snapshot with these boxes ticked, and makes that the current commit.
    pub(crate) async fn commit(
        &mut self,
        snapshot: &Snapshot,
        message: &str,
        ticks: &[Tick],
    ) -> Result<(), Failure> {
        let mut tree = snapshot.tree.clone();
        for tick in ticks {
            if let Some(plan) = ticks::apply(&self.root, tick).map_err(disk_failure)? {
                // This fails for a plan that git ignores, which then stays out of the commit.
                self.git.call(&["update-index", "--"]).args([plan]).succeeds().await?;
                tree = self.git.call(&["write-tree"]).id().await?;
            }
        }
        self.current = match tree == snapshot.parent_tree {
            true => snapshot.parent.clone(),
            false => {
                let message = commit_message(message, "Save a step's work");
                self.git.call(&["commit-tree", "-p", &snapshot.parent, &tree]).stdin(message).id().await?
            }
        };
        Ok(())
    }

    /// From the head to the current commit. A bundle too large to go inline stays in `file`, flushed.
    pub(crate) async fn bundle(&self, file: &Path) -> Result<Option<Commits>, Failure> {
        let (head, tip) = (&self.spec.head, self.current.clone());
        if tip == *head {
            return Ok(None);
        }
        let name_tip = || {
            self.link_objects()?;
            fs::create_dir_all(self.own.join("refs/heads"))?;
            fs::write(self.own.join("refs/heads/remuda"), format!("{tip}\n"))
        };
        name_tip().map_err(disk_failure)?;
        if let Some(url) = self.spec.url().filter(|_| self.uses_lfs) {
            remote::push_large_files(&self.git, &self.mirror, url, head, &tip).await?;
        }
        self.git
            .call(&["bundle", "create", "-q"])
            .args([file])
            .args(["refs/heads/remuda", &format!("^{head}")])
            .run()
            .await?;
        let file = file.to_owned();
        let bundle = off_thread(move || match fs::metadata(&file)?.len() {
            size if size > BLOB_BYTES => fs::remove_file(file).map(|()| None),
            size if size > INLINE_BYTES as u64 => {
                spool::make_durable(&file)?;
                Ok(Some(Content::Blob(files::hash_file(&file)?)))
            }
            _ => {
                let bytes = fs::read(&file)?;
                fs::remove_file(file).map(|()| Some(Content::Inline(bytes.into())))
            }
        });
        let bundle = bundle.await?.ok_or(Failure::because(Category::Workspace, Cause::BundleTooLarge))?;
        Ok(Some(Commits { tip, bundle }))
    }
}
