//! Linked worktrees that a turn made. Some agents move into one by themselves, and do all their work there.

use std::path::{Path, PathBuf};

use remuda_common::failure::Failure;
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::note::NoteKind;
use remuda_system::paths::RealPath;

use super::checkout::Checkout;
use super::{files, git};
use crate::notes::Notes;

const MAX_WORKTREES: usize = 32;

pub(super) struct Worktree {
    pub(super) tree: PathBuf,
    /// Its folder under `.git/worktrees`.
    record: PathBuf,
}

impl Worktree {
    /// The commit that it was made at, which the first line of its log names second.
    fn start(&self) -> Option<String> {
        let log = files::read_small(&self.record.join("logs/HEAD"), MESSAGE_BYTES)?;
        git::object_id(log.split(|&byte| byte == b' ').nth(1)?)
    }
}

impl Checkout {
    pub(super) fn worktrees(&self) -> Vec<Worktree> {
        let worktree = |record: PathBuf| {
            let link =
                git::path_of(files::read_small(&record.join("gitdir"), MESSAGE_BYTES)?.trim_ascii_end());
            let tree = record.join(link).parent()?.real_path().ok()?;
            // Only a folder that says so itself is one of this tree's worktrees.
            let is_linked = git::directory_of(&tree)?.real_path().ok()? == record;
            is_linked.then_some(Worktree { tree, record })
        };
        let mut records: Vec<_> = files::children(&self.root.join(".git/worktrees")).collect();
        records.sort();
        records.into_iter().filter_map(worktree).take(MAX_WORKTREES).collect()
    }

    /// Brings the worktrees' work into the tree's files, and says whether there was any. `staged` is
    /// what those files hold now, and `last` the commit that they were built on.
    pub(super) async fn merge_worktrees(
        &self,
        worktrees: &[Worktree],
        staged: &str,
        last: &str,
        notes: &mut Notes,
    ) -> Result<bool, Failure> {
        let mut ours = staged.to_owned();
        for worktree in worktrees {
            let name = worktree.tree.strip_prefix(&self.root).unwrap_or(&worktree.tree);
            let start = worktree.start().unwrap_or_else(|| last.to_owned());
            let theirs = self.files_of(worktree, &start, notes).await?;
            let fork = self.commit_of(&format!("{start}^{{tree}}"), None).await?;
            let sides =
                (self.commit_of(&ours, Some(&fork)).await?, self.commit_of(&theirs, Some(&fork)).await?);
            let merged = self.merge_trees(&sides.0, &sides.1).await?;
            if merged.has_conflicts() {
                notes.add(NoteKind::WorktreeLeft, name);
            } else if merged.tree != ours {
                notes.add(NoteKind::WorktreeMerged, name);
                ours = merged.tree;
            }
        }
        if ours != staged {
            self.check_out(&ours).await?;
        }
        Ok(ours != staged)
    }

    /// The worktree's files, as a tree. They are screened once they are among the step's own.
    async fn files_of(&self, worktree: &Worktree, start: &str, notes: &mut Notes) -> Result<String, Failure> {
        let nested = self.survey(&worktree.tree, notes).await?.repositories;
        for folder in nested.iter().filter(|folder| !self.tracked.gitlinks.contains_key(*folder)) {
            let _ = files::remove(&worktree.tree.join(folder).join(".git"));
        }
        let index = self.own.join("worktree-index");
        let _ = files::remove(&index);
        let git = self.git.in_tree(&worktree.tree).with("GIT_INDEX_FILE", index);
        let head = git::head_in(&worktree.record, &self.root.join(".git"));
        git.call(&["read-tree", head.as_deref().unwrap_or(start)]).run().await?;
        let changed =
            git.call(&["ls-files", "-z", "--others", "--modified", "--exclude-standard"]).paths().await?;
        let is_file = |path: &PathBuf| {
            !self.tracked.gitlinks.contains_key(path) && !is_repository(&worktree.tree.join(path))
        };
        let changed: Vec<_> = changed.into_iter().filter(is_file).collect();
        let add = git.call(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"]);
        if !add.path_input(&changed).succeeds().await? {
            notes.add(
                NoteKind::WorktreeLeft,
                worktree.tree.strip_prefix(&self.root).unwrap_or(&worktree.tree),
            );
        }
        git.call(&["write-tree"]).id().await
    }

    /// A commit that only serves to merge `tree`.
    async fn commit_of(&self, tree: &str, parent: Option<&str>) -> Result<String, Failure> {
        let parents = parent.into_iter().flat_map(|parent| ["-p", parent]);
        self.git.call(&["commit-tree", "-m", "Worktree"]).args(parents).args([tree]).id().await
    }
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}
