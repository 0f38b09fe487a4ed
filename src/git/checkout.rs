//! What a checkout holds that git would not merge over.

use std::collections::BTreeSet;

use super::Repository;
use crate::exit::Result;

/// A path that differs from the checkout's commit.
pub(crate) struct Uncommitted {
    pub path: String,
    pub is_tracked: bool,
    pub is_staged: bool,
    pub is_deleted: bool,
}

impl Repository {
    /// The working tree in which `branch` is checked out.
    pub(crate) fn checkout_of(&self, branch: &str) -> Option<Self> {
        let listing = self.git(&["worktree", "list", "--porcelain", "-z"]).answer()?;
        let wanted = format!("branch refs/heads/{branch}");
        let entry = listing.split("\0\0").find(|entry| entry.split('\0').any(|line| line == wanted))?;
        Some(Self { root: entry.split('\0').next()?.strip_prefix("worktree ")?.into() })
    }

    /// Ignored files are not among them.
    pub(crate) fn uncommitted(&self) -> Result<Vec<Uncommitted>> {
        let status = self
            .git(&["status", "--porcelain=v1", "-z", "--no-renames", "--untracked-files=all"])
            .arg("--ignore-submodules=all")
            .run()?;
        let read = |entry: &str| {
            let (state, path) = (entry.get(..2)?, entry.get(3..)?);
            Some(Uncommitted {
                path: path.to_owned(),
                is_tracked: state != "??",
                is_staged: !state.starts_with([' ', '?']),
                is_deleted: state.contains('D'),
            })
        };
        Ok(status.split('\0').filter_map(read).collect())
    }

    /// The files that differ across a range, such as `a..b`. `kinds` is as for `--diff-filter`.
    pub(crate) fn changed_in(&self, range: &str, kinds: &str) -> Result<BTreeSet<String>> {
        let filter = format!("--diff-filter={kinds}");
        let listing = self
            .git(&["diff", "--name-only", "-z", "--no-renames", &filter, "--end-of-options", range, "--"])
            .run()?;
        Ok(listing.split_terminator('\0').map(str::to_owned).collect())
    }

    pub(crate) fn would_conflict(&self, ours: &str, theirs: &str) -> bool {
        let merged = self.git(&["merge-tree", "--write-tree", "--name-only", ours, theirs]).output();
        merged.is_ok_and(|merged| merged.status.code() == Some(1) && !merged.stdout.is_empty())
    }
}
