//! Merges among git's objects, which touch no file of the tree until it is needed.

use std::fs;
use std::path::PathBuf;

use remuda_common::content::Commits;
use remuda_common::failure::{Category, Failure};

use super::checkout::{Checkout, commit_message, listed};
use super::git::{self, Entry};
use super::remote;
use crate::disk::disk_failure;
use crate::transfer::Downloads;

pub(crate) enum Merge {
    Clean,
    /// Nothing was merged, because of these files.
    Conflict(Vec<String>),
}

/// What git makes of two commits. Files that conflict have markers in the tree.
pub(super) struct MergedTree {
    pub(super) tree: String,
    /// The sides of each conflict, as lines for the index.
    stages: Vec<Vec<u8>>,
    /// A file that clashes with a folder is named with one of these after it.
    suffixes: [String; 2],
    has_conflicts: bool,
}

/// A merge that was left in the tree for the turn to finish.
pub(super) struct UnfinishedMerge {
    pub(super) tree: String,
    pub(super) conflicts: Vec<PathBuf>,
}

impl MergedTree {
    pub(super) fn has_conflicts(&self) -> bool {
        self.has_conflicts
    }

    pub(super) fn conflicts(&self) -> Vec<PathBuf> {
        let without_suffix = |entry: Entry<'_>| {
            let path = entry.path.as_os_str().as_encoded_bytes();
            git::path_of(
                self.suffixes.iter().find_map(|suffix| path.strip_suffix(suffix.as_bytes())).unwrap_or(path),
            )
        };
        let mut paths: Vec<_> =
            self.stages.iter().filter_map(|line| Entry::parse(line)).map(without_suffix).collect();
        paths.dedup();
        paths
    }
}

impl Checkout {
    /// Bundles carry only LFS pointers, so the files of a commit that is merged come from the origin.
    async fn fetch_large_files_of(&self, commit: &str, downloads: Downloads<'_>) -> Result<(), Failure> {
        match self.spec.url() {
            Some(url) if self.uses_lfs => {
                remote::fetch_large_files(&self.mirror, url, commit, downloads.scope).await
            }
            _ => Ok(()),
        }
    }

    /// Fills the tree with only the head's `.gitattributes` files, which can say how others merge.
    pub(super) async fn fill_for_merging(&mut self) -> Result<(), Failure> {
        self.start_empty().await?;
        self.git.call(&["read-tree", &self.spec.head]).run().await?;
        // With `--ignored`, git lists only the files that the `--exclude` pattern matches.
        let listing = ["ls-files", "-z", "--cached", "--ignored", "--exclude=.gitattributes"];
        let paths = self.git.call(&listing).run().await?;
        if !paths.is_empty() {
            self.git.call(&["checkout-index", "-z", "--stdin"]).stdin(paths).run().await?;
        }
        Ok(())
    }

    /// Merges `commits` into the current commit. The files follow with [`Self::check_out_merged`].
    pub(crate) async fn merge(
        &mut self,
        commits: &Commits,
        message: &str,
        plan_path: &str,
        downloads: Downloads<'_>,
    ) -> Result<Merge, Failure> {
        self.mirror.import(commits, downloads).await?;
        let ours = self.current.clone();
        let theirs = &commits.tip;
        let fork = git::object_id(&self.git.call(&["merge-base", &ours, theirs]).output().await?.stdout);
        self.current = match fork {
            None => return Ok(Merge::Conflict(Vec::new())),
            Some(fork) if fork == *theirs => return Ok(Merge::Clean),
            // A fast-forward.
            Some(fork) if fork == ours => theirs.clone(),
            Some(_) => {
                let merged = self.merge_trees(&ours, theirs).await?;
                let conflicts = merged.conflicts();
                let tree = match &conflicts[..] {
                    _ if !merged.has_conflicts => Some(merged.tree),
                    [only] if only.as_os_str() == plan_path => {
                        self.merge_boxes(&merged.tree, plan_path, [&ours, theirs]).await?
                    }
                    _ => None,
                };
                let Some(tree) = tree else { return Ok(Merge::Conflict(listed(&conflicts))) };
                let commit = self.git.call(&["commit-tree", "-p", &ours, "-p", theirs, &tree]);
                commit.stdin(commit_message(message, "Merge a step's work")).id().await?
            }
        };
        self.fetch_large_files_of(theirs, downloads).await?;
        // Git reads attributes from the files, and the next merge must follow these.
        let compare = ["--no-literal-pathspecs", "diff-tree", "-r", "--quiet", &ours, &self.current, "--"];
        if !self.git.call(&compare).args([git::ATTRIBUTE_FILES]).succeeds().await? {
            self.check_out_merged().await?;
        }
        Ok(Merge::Clean)
    }

    pub(super) async fn merge_trees(&self, ours: &str, theirs: &str) -> Result<MergedTree, Failure> {
        let merged = self
            .git
            .call(&["merge-tree", "--write-tree", "-z", "--no-messages", ours, theirs])
            .output()
            .await?;
        let mut fields = git::fields(&merged.stdout);
        match (merged.code, fields.next().and_then(git::object_id)) {
            (code @ (0 | 1), Some(tree)) => Ok(MergedTree {
                tree,
                stages: fields.map(<[u8]>::to_vec).collect(),
                suffixes: [ours, theirs].map(|commit| format!("~{commit}")),
                has_conflicts: code == 1,
            }),
            (code, _) => {
                tracing::warn!(code, "git could not merge");
                Err(Category::Workspace.into())
            }
        }
    }

    /// Leaves the tree as `git merge --no-commit` would, and gives the files that conflict.
    pub(crate) async fn begin_merge(
        &mut self,
        theirs: &str,
        message: &str,
        downloads: Downloads<'_>,
    ) -> Result<Vec<String>, Failure> {
        let merged = self.merge_trees(&self.current, theirs).await?;
        self.fetch_large_files_of(theirs, downloads).await?;
        self.check_out(&merged.tree).await?;
        self.copy_in().await?;
        self.read_tracked_files().await?;
        self.present()?;
        let entries = merged.stages.iter().filter_map(|line| Entry::parse(line));
        let removals = entries.flat_map(|entry| Entry { mode: "0", ..entry }.index_info());
        let stages = merged.stages.iter().flat_map(|line| line.iter().copied().chain([0]));
        let directory = self.root.join(".git");
        let for_turn = self.git.clone().with("GIT_INDEX_FILE", directory.join("index"));
        for_turn
            .call(&["update-index", "-z", "--index-info"])
            .stdin(removals.chain(stages).collect::<Vec<_>>())
            .run()
            .await?;
        fs::write(directory.join("MERGE_HEAD"), format!("{theirs}\n"))
            .and_then(|()| {
                fs::write(directory.join("MERGE_MSG"), commit_message(message, "Merge saved work"))
            })
            .map_err(disk_failure)?;
        let conflicts = merged.conflicts();
        let names = listed(&conflicts);
        self.unfinished_merge = Some(UnfinishedMerge { tree: merged.tree, conflicts });
        Ok(names)
    }

    pub(crate) async fn check_out_merged(&self) -> Result<(), Failure> {
        self.git.call(&["reset", "-q", "--hard", &self.current]).run().await?;
        // A copy may stand in for a tracked file, which the reset has put back.
        self.copy_in().await
    }

    /// Brings an earlier attempt's work into the tree, unless it conflicts.
    pub(crate) async fn resume(
        &mut self,
        saved: &Commits,
        message: &str,
        plan_path: &str,
        downloads: Downloads<'_>,
    ) -> Result<Merge, Failure> {
        let merge = self.merge(saved, message, plan_path, downloads).await?;
        if matches!(merge, Merge::Clean) {
            self.check_out_merged().await?;
        }
        Ok(merge)
    }

    /// What the head has changed since `tip` left it.
    pub(crate) async fn moved_since(&self, tip: &str) -> Result<Vec<String>, Failure> {
        let range = format!("{tip}...{}", self.spec.head);
        Ok(listed(&self.git.call(&["diff", "--name-only", "-z", &range, "--"]).paths().await?))
    }
}
