//! Signing a run's commits. Nodes never hold the user's key, so this is done on delivery.

use std::collections::HashMap;

use super::Repository;
use crate::exit::Result;

const IDENTITY: [&str; 3] = ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"];

impl Repository {
    /// Copies the commits that lead from `source` to `head`, signed and with the same trees, and
    /// returns the new head. Commits on the user's other branches are theirs, and stay as they are.
    pub(crate) fn signed(&self, head: &str, source: &str, branch: &str) -> Result<String> {
        let exclude = format!("--exclude={branch}");
        let listing = self
            .git(&[
                "rev-list",
                "--reverse",
                "--topo-order",
                "--parents",
                head,
                "--not",
                source,
                &exclude,
                "--branches",
            ])
            .run()?;
        let mut copies: HashMap<&str, String> = HashMap::new();
        for line in listing.lines() {
            let mut ids = line.split(' ');
            let commit = ids.next().unwrap_or_default();
            let facts = self
                .git(&[
                    "show",
                    "--no-patch",
                    "--no-show-signature",
                    "--format=%an%x00%ae%x00%aI%x00%T%x00%B",
                    commit,
                ])
                .run()?;
            let mut facts = facts.splitn(IDENTITY.len() + 2, '\0');
            let git = IDENTITY
                .iter()
                .zip(facts.by_ref())
                .fold(self.git(&["commit-tree", "-S"]), |git, (name, value)| git.env(name, value));
            let git = git
                .arg(facts.next().unwrap_or_default())
                .input(format!("{}\n", facts.next().unwrap_or_default()));
            let git = ids.fold(git, |git, parent| {
                git.arg("-p").arg(copies.get(parent).map_or(parent, String::as_str))
            });
            copies.insert(commit, git.run()?);
        }
        Ok(copies.remove(head).unwrap_or_else(|| head.to_owned()))
    }
}
