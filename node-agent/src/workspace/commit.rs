//! Turns whatever a turn left in its tree into commits and a bundle.

use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::{BLOB_BYTES, INLINE_BYTES};
use remuda_common::note::NoteKind;
use remuda_common::project::is_manifest;
use remuda_proto::v1 as pb;

use super::changes::Change;
use super::checkout::{Checkout, commit_message, listed};
use super::filters::Filtering;
use super::ticks::Tick;
use super::{files, git, remote, ticks};
use crate::disk::{disk_failure, off_thread};
use crate::notes::Notes;
use crate::spool;

/// Git leaves one of these wherever it may also have left conflict markers.
const SIGNS_OF_A_MERGE: [&str; 6] =
    ["MERGE_HEAD", "AUTO_MERGE", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];

/// How a turn's work is to be committed.
pub(crate) struct CommitRules {
    /// The message for whatever the turn leaves uncommitted.
    pub(crate) message: String,
    /// The boxes to tick in the plan if the turn succeeds.
    pub(crate) ticks: Vec<Tick>,
    /// A commit that the result must contain, as in a sync.
    pub(crate) must_merge: Option<String>,
    /// The result need not descend from the head.
    may_rewrite: bool,
    /// Patterns of the files that the turn may not edit or delete.
    protect: Vec<String>,
}

impl CommitRules {
    pub(crate) fn from_wire(turn: &pb::TurnWork) -> Self {
        Self {
            message: turn.commit_message.clone(),
            ticks: turn.ticks.iter().map(Tick::from_wire).collect(),
            must_merge: Some(turn.must_merge.clone()).filter(|commit| !commit.is_empty()),
            may_rewrite: turn.may_rewrite,
            protect: turn.protect.clone(),
        }
    }
}

/// What a turn changed, as it is reported.
#[derive(Default)]
pub(crate) struct ChangeList {
    /// Something other than the plan differs from the head.
    pub(crate) has_work: bool,
    /// The first of the changed files.
    pub(crate) files: Vec<pb::FileChange>,
    /// How many files changed in all.
    pub(crate) count: usize,
}

/// The state of the files after a turn.
pub(crate) struct Snapshot {
    /// The turn's last commit, if that can be built on, or else the head. A commit that had to be merged
    /// follows, unless the first already holds it.
    parents: Vec<String>,
    parent_tree: String,
    tree: String,
    changes: Vec<Change>,
    /// Whether anything but the plan differs from the head.
    pub(crate) changed: bool,
    /// Files in which the turn left a merge unresolved. It may be empty, if the turn dropped the merge.
    pub(crate) unresolved: Option<Vec<String>>,
}

impl Snapshot {
    pub(crate) fn changes_dependencies(&self) -> bool {
        self.changes.iter().any(|change| is_manifest(&change.path))
    }

    pub(super) fn changes_attributes(&self) -> bool {
        self.changes.iter().any(|change| change.path.ends_with(".gitattributes"))
    }
}

impl Checkout {
    /// The files are the truth, whichever branch the turn ended on.
    pub(crate) async fn snapshot(
        &mut self,
        rules: &CommitRules,
        notes: &mut Notes,
    ) -> Result<Snapshot, Failure> {
        if !files::is_real_directory(&self.root) {
            tracing::warn!("the turn removed its own workspace");
            return Err(Category::Workspace.into());
        }
        let (mut tree, last) = self.stage_all_work(notes).await?;
        let head = self.spec.head.clone();
        let head_tree = self.mirror.tree_of(&head).await?.ok_or(Category::Workspace)?;

        // What a sync merges in is not the turn's doing, and its conflicts are the turn's to resolve.
        let (before, mut exempt) = match &rules.must_merge {
            None => (head_tree.clone(), Vec::new()),
            Some(theirs) => {
                let merged = self.merge_trees(&head, theirs).await?;
                let conflicts = merged.conflicts();
                (merged.tree, conflicts)
            }
        };
        let plans: Vec<_> = rules.ticks.iter().filter_map(|tick| files::plain_relative(&tick.path)).collect();
        exempt.extend(plans.iter().cloned());
        let mut changes = if tree == before { Vec::new() } else { self.changes(&before, &tree).await? };
        if self.undo_protected(&changes, &rules.protect, &exempt, notes).await? {
            tree = self.git.call(&["write-tree"]).id().await?;
            changes = self.changes(&before, &tree).await?;
        }

        let keeps_commits =
            last != head && !notes.has(NoteKind::Protected) && self.can_build_on(&last, rules).await?;
        let (mut parents, parent_tree) = match keeps_commits {
            true => {
                (vec![last.clone()], self.git.call(&["rev-parse", &format!("{last}^{{tree}}")]).id().await?)
            }
            false => (vec![head], head_tree),
        };
        if let Some(theirs) = &rules.must_merge
            && !self.holds(&parents[0], theirs).await?
        {
            parents.push(theirs.clone());
        }
        let changed =
            rules.must_merge.is_some() || changes.iter().any(|change| !plans.contains(&change.path));
        let unresolved = self.unresolved(&tree, &last, rules).await?;
        Ok(Snapshot { parents, parent_tree, tree, changes, changed, unresolved })
    }

    /// `commands` are the checks, whose own scripts count as tests.
    pub(crate) async fn change_list(
        &self,
        snapshot: &Snapshot,
        commands: &[&str],
    ) -> Result<ChangeList, Failure> {
        let files = self.list(&snapshot.changes, commands).await?;
        Ok(ChangeList { has_work: snapshot.changed, files, count: snapshot.changes.len() })
    }

    /// Gives the tree of everything that the turn did, and the turn's last commit.
    async fn stage_all_work(&mut self, notes: &mut Notes) -> Result<(String, String), Failure> {
        let mut survey = self.survey(&self.root, notes).await?;
        self.link_objects().map_err(disk_failure)?;
        self.add_dependencies(survey.dependencies).await?;
        self.prepare_own_git_directory()?;
        let worktrees = self.worktrees();
        survey.repositories.retain(|folder| {
            !worktrees.iter().any(|worktree| self.root.join(folder).starts_with(&worktree.tree))
        });
        self.set_submodules_apart(&mut survey.repositories);
        self.flatten(survey.repositories, notes).await?;
        let last = self.last_commit().await?;
        let mut tree = self.stage(&last, notes).await?;
        if self.merge_worktrees(&worktrees, &tree, &last, notes).await? {
            tree = self.stage(&last, notes).await?;
        }
        Ok((tree, last))
    }

    /// The commit that the turn has checked out.
    async fn last_commit(&self) -> Result<String, Failure> {
        let theirs = self.root.join(".git");
        match git::head_in(&theirs, &theirs).filter(|id| *id != self.current) {
            // A commit whose files the turn has since destroyed is of no use.
            Some(id)
                if self
                    .git
                    .call(&["rev-list", "--quiet", "--objects", &id, "--not", &self.current])
                    .succeeds()
                    .await? =>
            {
                Ok(id)
            }
            _ => Ok(self.current.clone()),
        }
    }

    async fn holds(&self, commit: &str, ancestor: &str) -> Result<bool, Failure> {
        self.git.call(&["merge-base", "--is-ancestor", ancestor, commit]).succeeds().await
    }

    async fn unresolved(
        &self,
        tree: &str,
        last: &str,
        rules: &CommitRules,
    ) -> Result<Option<Vec<String>>, Failure> {
        let has_sign = |sign: &&str| self.root.join(".git").join(sign).exists();
        let conflicts = self.unfinished_merge.as_ref().map(|merge| merge.conflicts.as_slice());
        // A merge commit made after `git merge --abort` would undo all that it claims to bring.
        if let Some(theirs) = &rules.must_merge
            && !has_sign(&"MERGE_HEAD")
            && !self.holds(last, theirs).await?
        {
            return Ok(Some(listed(conflicts.unwrap_or_default())));
        }
        if conflicts.is_none() && !SIGNS_OF_A_MERGE.iter().any(has_sign) {
            return Ok(None);
        }
        let search =
            ["diff-tree", "-r", "-z", "--name-only", "--diff-filter=d", "-G^<<<<<<< ", &self.spec.head, tree];
        let marked = self.git.call(&search).paths().await?;
        Ok((!marked.is_empty()).then(|| listed(&marked)))
    }

    /// Whether the turn's own commits can be delivered. If not, its files are committed on top of the head.
    async fn can_build_on(&self, commit: &str, rules: &CommitRules) -> Result<bool, Failure> {
        let head = &self.spec.head;
        let fork = git::object_id(&self.git.call(&["merge-base", head, commit]).output().await?.stdout);
        if !fork.is_some_and(|fork| fork == *head || (rules.may_rewrite && fork != commit)) {
            return Ok(false);
        }
        // A secret that the turn committed and then removed would still travel in the history.
        let log = [
            "log",
            "--format=",
            "--raw",
            "-z",
            "--no-abbrev",
            "--no-renames",
            "--diff-merges=first-parent",
            commit,
        ];
        let history = self.git.call(&log).args(["--not", head]).args(&rules.must_merge).run().await?;
        let written: Vec<_> =
            Change::parse_all(&history).into_iter().filter(|change| change.status != 'D').collect();
        let never = [self.spec.private_paths(), self.dependencies.clone()].concat();
        let is_unfit = |change: &Change| {
            change.new_mode == git::GITLINK
                || files::is_under(&change.path, &never)
                || self.staging.left_out.contains(&change.path)
        };
        let paths: Vec<PathBuf> = written.iter().map(|change| change.path.clone()).collect();
        if written.iter().any(is_unfit) || self.filtering_of(&paths).await?.contains(&Filtering::Impossible) {
            return Ok(false);
        }
        let blobs: String = written.iter().map(|change| format!("{}\n", change.new_id)).collect();
        let sizes = self.git.call(&["cat-file", "--batch-check=%(objectsize)"]).stdin(blobs).run().await?;
        let fits = |size: &str| size.parse::<u64>().is_ok_and(|size| size <= self.spec.max_file_bytes);
        Ok(String::from_utf8_lossy(&sizes).lines().all(fits))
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
        self.current = match &snapshot.parents[..] {
            [parent] if tree == snapshot.parent_tree => parent.clone(),
            parents => {
                let commit = self
                    .git
                    .call(&["commit-tree", &tree])
                    .args(parents.iter().flat_map(|parent| ["-p", parent]));
                commit.stdin(commit_message(message, "Save a step's work")).id().await?
            }
        };
        Ok(())
    }

    /// From the head to the current commit. A bundle too large to go inline stays in `file`, flushed.
    pub(crate) async fn bundle(&self, file: &Path) -> Result<Option<Commits>, Failure> {
        let head = &self.spec.head;
        let tip = self.current.clone();
        if tip == *head {
            return Ok(None);
        }
        let name_tip = || {
            self.link_objects()?;
            fs::create_dir_all(self.own.join("refs/heads"))?;
            fs::write(self.own.join("refs/heads/remuda"), format!("{tip}\n"))
        };
        name_tip().map_err(disk_failure)?;
        if self.uses_lfs
            && let Some(url) = self.spec.url()
        {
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
