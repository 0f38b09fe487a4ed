//! Bringing a run's commits in, and moving its branch without ever losing the user's work.

use std::path::Path;

use super::Repository;
use crate::exit::{Failure, Result};

/// What Remuda last set a branch to. A branch that is still there holds nothing of the user's.
fn delivered_ref(branch: &str) -> String {
    format!("refs/remuda/delivered/{}", &remuda_common::content::sha256(branch.as_bytes())[..16])
}

impl Repository {
    pub(crate) fn has_commit(&self, commit: &str) -> bool {
        !commit.is_empty() && self.commit_of(commit).is_some()
    }

    /// For each commit, whether it is here.
    pub(crate) fn has_commits<'a>(&self, commits: impl Iterator<Item = &'a str>) -> Result<Vec<bool>> {
        let listing = self
            .git(&["cat-file", "--batch-check"])
            .input(commits.flat_map(|commit| [commit, "\n"]).collect::<String>())
            .run()?;
        Ok(listing.lines().map(|line| !line.ends_with("missing")).collect())
    }

    pub(crate) fn unbundle(&self, bundle: &Path) -> Result<()> {
        self.git(&["bundle", "unbundle"]).arg(bundle).run().map(drop)
    }

    pub(crate) fn fetch_commit(&self, url: &str, commit: &str) -> Result<()> {
        self.git(&["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--", url, commit])
            .run()
            .map(drop)
    }

    pub(crate) fn is_checked_out(&self, branch: &str) -> bool {
        let listing = self.git(&["worktree", "list", "--porcelain"]).answer().unwrap_or_default();
        listing.lines().any(|line| line.strip_prefix("branch refs/heads/") == Some(branch))
    }

    /// Keeps a commit under `refs/remuda/<run>/<name>`, and returns that ref.
    pub(crate) fn keep(&self, run: &str, name: &str, commit: &str) -> Result<String> {
        let safe: String =
            name.chars().map(|c| if c.is_alphanumeric() || c == '_' { c } else { '-' }).collect();
        let kept = format!("refs/remuda/{run}/{safe}");
        self.set_ref(&kept, commit).map(|()| kept)
    }

    /// Points `branch` at `commit`, unless that would disturb a checkout or drop commits of the user's.
    pub(crate) fn move_branch(&self, run: &str, branch: &str, commit: &str) -> Result<()> {
        let name = format!("refs/heads/{branch}");
        let tip = self.commit_of(&name);
        let ours = tip == self.commit_of(&delivered_ref(branch));
        let obstacle = match &tip {
            Some(tip) if tip == commit => return self.set_ref(&delivered_ref(branch), commit),
            Some(tip) if !ours && self.is_ancestor(commit, tip) => return Ok(()),
            _ if self.is_checked_out(branch) => Some("is checked out".to_owned()),
            Some(tip) if !ours && !self.is_ancestor(tip, commit) => {
                Some("has commits that are not the run's".to_owned())
            }
            _ => {
                let update = self.git(&[
                    "update-ref",
                    "--create-reflog",
                    "-m",
                    &format!("remuda: run {run}"),
                    &name,
                    commit,
                ]);
                update
                    .arg(tip.unwrap_or_default())
                    .run()
                    .err()
                    .map(|failure| format!("cannot be set ({})", failure.message))
            }
        };
        match obstacle {
            None => self.set_ref(&delivered_ref(branch), commit),
            Some(why) => {
                let kept = self.keep(run, "head", commit)?;
                Err(Failure::failed(format!(
                    "branch {branch} {why}, so it was left alone; merge the run's work from {kept}"
                )))
            }
        }
    }

    /// The remote that `--push` uses.
    pub(crate) fn push_remote(&self) -> Result<String> {
        let remotes = self.git(&["remote"]).run()?;
        let usual =
            remotes.lines().find(|&remote| remote == "origin").or(remotes.lines().next()).map(str::to_owned);
        let remote = self.git(&["config", "remote.pushDefault"]).answer().or(usual);
        remote.ok_or_else(|| {
            Failure::usage(
                "the repository has no remote to push to; add one with `git remote add origin URL`",
            )
        })
    }

    /// Replaces only what this clone pushed there before, so that nobody else's commits are lost.
    pub(crate) fn push(&self, branch: &str) -> Result<String> {
        let (remote, name) = (self.push_remote()?, format!("refs/heads/{branch}"));
        let pushed = delivered_ref(branch).replace("delivered", "pushed");
        let lease = self.commit_of(&pushed).map(|before| format!("--force-with-lease={name}:{before}"));
        let push = |lease: &Option<String>| {
            let git = lease.iter().fold(self.git(&["push", "--quiet"]), |git, lease| git.arg(lease));
            git.arg("--").arg(&remote).arg(format!("{name}:{name}")).run()
        };
        push(&None).or_else(|refused| if lease.is_some() { push(&lease) } else { Err(refused) })?;
        self.set_ref(&pushed, &name).map(|()| remote)
    }
}
