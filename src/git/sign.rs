//! Signing a run's commits. Nodes never hold the user's key, so this is done on delivery.

use std::collections::HashMap;

use super::Repository;
use crate::exit::Result;

impl Repository {
    /// Copies the commits that lead from `source` to `head`, signed and with the same trees, and
    /// returns the new head. Commits on any other branch, here or at a remote, stay as they are.
    pub(crate) fn signed(&self, head: &str, source: &str, branch: &str) -> Result<String> {
        let listing = self
            .git(&["rev-list", "--reverse", "--topo-order", "--parents", head])
            .args(["--not", source, &format!("--exclude={branch}"), "--branches"])
            .args([&format!("--exclude=*/{branch}"), "--remotes"])
            .run()?;
        let mut copies: HashMap<&str, String> = HashMap::new();
        for line in listing.lines() {
            let mut ids = line.split(' ');
            let commit = ids.next().unwrap_or_default();
            let parents = ids.map(|parent| copies.get(parent).map_or(parent, String::as_str));
            let copy = self.signed_copy(commit, parents)?;
            copies.insert(commit, copy);
        }
        Ok(copies.remove(head).unwrap_or_else(|| head.to_owned()))
    }

    fn signed_copy<'a>(&self, commit: &str, parents: impl Iterator<Item = &'a str>) -> Result<String> {
        let format = "--format=%an%x00%ae%x00%aI%x00%T%x00%B";
        let facts = self.git(&["show", "--no-patch", "--no-show-signature", format, commit]).run()?;
        let mut facts = facts.splitn(5, '\0');
        let [name, email, date, tree, message] = std::array::from_fn(|_| facts.next().unwrap_or_default());
        self.git(&["commit-tree", "-S", tree])
            .args(parents.flat_map(|parent| ["-p", parent]))
            .env("GIT_AUTHOR_NAME", name)
            .env("GIT_AUTHOR_EMAIL", email)
            .env("GIT_AUTHOR_DATE", date)
            .input(format!("{message}\n"))
            .run()
    }
}
