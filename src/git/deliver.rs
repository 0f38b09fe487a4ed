//! Bringing a run's commits in, and moving its branch without ever losing the user's work.

use std::path::Path;

use remuda_common::git::without_credentials;

use super::Repository;
use super::owner::REFLOG_PREFIX;
use crate::exit::{Failure, Result};
use crate::keys::{delivered_ref, pushed_ref};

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
        self.checkout_of(branch).is_some()
    }

    /// Keeps a commit under `refs/remuda/<run>/<name>`, and returns that ref.
    pub(crate) fn keep(&self, run: &str, name: &str, commit: &str) -> Result<String> {
        let safe: String =
            name.chars().map(|c| if c.is_alphanumeric() || c == '_' { c } else { '-' }).collect();
        let kept = format!("refs/remuda/{run}/{safe}");
        self.set_ref(&kept, commit).map(|()| kept)
    }

    /// Points `branch` at `commit`, unless that would disturb a checkout or drop commits of the user's,
    /// or of `other_plan`, whose branch it is. Says what it did.
    pub(crate) fn move_branch(
        &self,
        run: &str,
        branch: &str,
        commit: &str,
        other_plan: Option<&str>,
    ) -> Result<String> {
        let name = format!("refs/heads/{branch}");
        let tip = self.commit_of(&name);
        let mut done = format!("Branch {branch} is at {commit:.10}");
        let leave_alone = |why: &str| {
            let kept = self.keep(run, "head", commit)?;
            let remedy = format!("merge the run's work from {kept}");
            Err(Failure::failed(format!("branch {branch} {why}, so it was left alone; {remedy}")))
        };
        match &tip {
            Some(tip) if tip == commit => {}
            Some(tip) if self.is_ancestor(commit, tip) => {
                return Ok(format!("Branch {branch} already holds {commit:.10}, and more"));
            }
            _ if self.is_checked_out(branch) => return leave_alone("is checked out"),
            Some(tip) if self.is_ancestor(tip, commit) => {}
            Some(_) if let Some(plan) = other_plan => {
                return leave_alone(&format!("belongs to another plan, {plan}"));
            }
            Some(_) if tip != self.commit_of(&delivered_ref(branch)) => {
                return leave_alone("has commits that are not the run's");
            }
            Some(tip) => {
                let kept = self.keep(run, &format!("replaced-{tip:.10}"), tip)?;
                done += &format!("; what it held before is at {kept}");
            }
            None => {}
        }
        let reason = format!("{REFLOG_PREFIX}{run}");
        let update = self.git(&["update-ref", "--create-reflog", "-m", &reason, &name, commit]);
        match update.arg(tip.unwrap_or_default()).run() {
            // Another follower of the same run may have got there first.
            Err(failure) if self.commit_of(&name).as_deref() != Some(commit) => {
                leave_alone(&format!("cannot be set ({})", failure.message))
            }
            _ => self.set_ref(&delivered_ref(branch), commit).map(|()| done),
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

    /// Replaces only what this clone pushed there before, and that only if `may_replace`, so that nobody
    /// else's commits are lost. Gives the remote.
    pub(crate) fn push(&self, run: &str, branch: &str, may_replace: bool) -> Result<String> {
        let (remote, name) = (self.push_remote()?, format!("refs/heads/{branch}"));
        let pushed = pushed_ref(branch);
        let push = |flag: Option<String>| {
            self.git(&["push", "--quiet"]).args(flag).args(["--", &remote, &format!("{name}:{name}")]).run()
        };
        let outcome = push(None).or_else(|refused| {
            if !may_replace {
                return Err(refused);
            }
            let before = self.commit_of(&pushed).ok_or(refused)?;
            push(Some(format!("--force-with-lease={name}:{before}")))
        });
        let remote = without_credentials(&remote);
        if outcome.as_ref().is_err_and(|failure| failure.message.contains("[rejected]")) {
            return Err(Failure::failed(format!(
                "branch {branch} at {remote} has commits that are not the run's, so it was left alone; \
                 merge them, or push the run's work under another name"
            )));
        }
        outcome?;
        let reason = format!("{REFLOG_PREFIX}{run}");
        self.git(&["update-ref", "--create-reflog", "-m", &reason, &pushed, &name]).run()?;
        Ok(remote)
    }
}
