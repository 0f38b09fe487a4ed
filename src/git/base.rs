//! Building the commit that a run starts from.

use std::path::Path;

use super::{Repository, scratch};
use crate::exit::Result;
use crate::settings::{REPOSITORY_FILE, REPOSITORY_FOLDER};

/// Files of the working tree to commit on top of the base.
#[derive(Default)]
pub(crate) struct Overlay {
    pub plan: Option<String>,
    pub includes: Vec<String>,
    /// What an included folder must not bring along: secrets and caches.
    pub never: Vec<String>,
}

impl Overlay {
    fn paths(&self) -> impl Iterator<Item = &String> {
        self.plan.iter().chain(&self.includes)
    }
}

impl Repository {
    /// `commit`, or a child of it that holds the overlay's files as they are now.
    pub(crate) fn with_overlay(&self, commit: &str, overlay: &Overlay) -> Result<String> {
        let tree = self.overlay_tree(commit, overlay)?;
        if tree == self.git(&["rev-parse", &format!("{commit}^{{tree}}")]).run()? {
            return Ok(commit.to_owned());
        }
        let paths: Vec<_> = overlay.paths().map(String::as_str).collect();
        self.commit_tree(&tree, &[commit], &format!("Add {}", paths.join(", ")))
    }

    fn overlay_tree(&self, tree: &str, overlay: &Overlay) -> Result<String> {
        if overlay.paths().next().is_none() {
            return self.git(&["rev-parse", &format!("{tree}^{{tree}}")]).run();
        }
        let folder = tempfile::tempdir().map_err(scratch)?;
        let git =
            |arguments: &[&str]| self.git(arguments).env("GIT_INDEX_FILE", folder.path().join("index")).run();
        git(&["read-tree", tree])?;
        for path in overlay.paths() {
            // A file that is named is wanted even if ignored; the ignored files of a folder are not.
            let force = if self.root.join(path).is_dir() { "--all" } else { "--force" };
            git(&["add", force, "--sparse", "--", path])?;
        }
        if !overlay.includes.is_empty() {
            for path in &overlay.never {
                git(&["reset", "--quiet", "--no-refresh", tree, "--", path])?;
            }
        }
        git(&["write-tree"])
    }

    /// The included files in a state that `commit`'s history has never had. The others were included
    /// before, and including them again would undo what steps have done to them since.
    pub(crate) fn new_among(&self, overlay: &Overlay, commit: &str) -> Result<Vec<String>> {
        let included =
            Overlay { plan: None, includes: overlay.includes.clone(), never: overlay.never.clone() };
        let tree = self.overlay_tree(commit, &included)?;
        let changes = self.git(&["diff-tree", "-r", "-z", "--diff-filter=d", commit, &tree]).run()?;
        let fields: Vec<_> = changes.split('\0').collect();
        let mut new = Vec::new();
        // Each change is `:MODE MODE OLD NEW STATUS`, and then its path.
        for pair in fields.chunks_exact(2) {
            let (Some(blob), path) = (pair[0].split(' ').nth(3), pair[1]) else { continue };
            let search = format!("--find-object={blob}");
            if self.git(&["log", "-1", "--format=%H", &search, commit, "--", path]).run()?.is_empty() {
                new.push(path.to_owned());
            }
        }
        Ok(new)
    }

    /// A commit with both an earlier run's `head` and the user's `source`, or `None` if they conflict
    /// in anything but the plan, whose working copy settles it.
    pub(crate) fn combine(&self, head: &str, source: &str, plan: Option<&str>) -> Result<Option<String>> {
        if self.is_ancestor(source, head) {
            return Ok(Some(head.to_owned()));
        }
        if self.is_ancestor(head, source) {
            return Ok(Some(source.to_owned()));
        }
        let merged = self
            .git(&["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", head, source])
            .output()?;
        let listing = String::from_utf8_lossy(&merged.stdout);
        let mut parts = listing.split('\0').filter(|part| !part.is_empty());
        let (Some(tree), conflicts) = (parts.next(), parts.collect::<Vec<_>>()) else { return Ok(None) };
        if conflicts.iter().any(|&file| Some(file) != plan) {
            return Ok(None);
        }
        let plan = if conflicts.is_empty() { None } else { plan };
        let settled = Overlay { plan: plan.map(str::to_owned), ..Overlay::default() };
        let tree = self.overlay_tree(tree, &settled)?;
        self.commit_tree(&tree, &[head, source], "Merge what was committed since the last run").map(Some)
    }

    /// The tip of `branch`, if the user has built on `head` there; otherwise `head`.
    pub(crate) fn with_own_commits(&self, head: &str, branch: &str) -> String {
        self.commit_of(&format!("refs/heads/{branch}"))
            .filter(|tip| self.is_ancestor(head, tip))
            .unwrap_or_else(|| head.to_owned())
    }

    /// Changed and untracked paths that the run will not see.
    pub(crate) fn left_behind(&self, overlay: &Overlay) -> Result<Vec<String>> {
        let status =
            self.git(&["status", "--porcelain=v1", "-z", "--no-renames", "--untracked-files=all"]).run()?;
        let carried = |path: &str| {
            overlay
                .paths()
                .chain(&overlay.never)
                .any(|taken| taken == "." || Path::new(path).starts_with(taken))
        };
        let settings = |path: &str| path == REPOSITORY_FILE || Path::new(path).starts_with(REPOSITORY_FOLDER);
        let paths = status.split('\0').filter_map(|entry| entry.get(3..));
        Ok(paths.filter(|path| !carried(path) && !settings(path)).map(str::to_owned).collect())
    }
}
