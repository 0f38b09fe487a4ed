//! The repository's remotes: which branches they have, and where a pull request goes.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use remuda_common::git::Hosted;

use super::{Git, Repository};

/// A run does not wait longer than this to learn what a remote has.
const LISTING_TIMEOUT: Duration = Duration::from_secs(20);

/// Those of `branches` that a remote or a URL has, with their tips. `None` if it cannot be asked.
pub(crate) async fn remote_tips(
    folder: &Path,
    remote: &str,
    branches: &[String],
) -> Option<BTreeMap<String, String>> {
    let git = Git::at(folder, &["ls-remote", "--", remote])
        .args(branches.iter().map(|branch| format!("refs/heads/{branch}")))
        .env("GIT_TERMINAL_PROMPT", "0");
    let mut command = tokio::process::Command::from(git.command);
    let listing = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(LISTING_TIMEOUT, listing).await.ok()?.ok()?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let tips = listing.lines().filter_map(|line| line.split_once("\trefs/heads/"));
    output.status.success().then(|| tips.map(|(tip, branch)| (branch.to_owned(), tip.to_owned())).collect())
}

impl Repository {
    pub(crate) fn remotes(&self) -> Vec<String> {
        self.git(&["remote"]).answer().unwrap_or_default().lines().map(str::to_owned).collect()
    }

    fn setting(&self, key: &str) -> Option<String> {
        self.git(&["config", "--get", key]).answer()
    }

    /// What to ask in order to see what a push to `remote` would meet.
    pub(crate) fn push_address(&self, remote: &str) -> String {
        let url = |flags: &[&str]| self.git(&["remote", "get-url"]).args(flags).args(["--", remote]).answer();
        url(&["--push"])
            .filter(|pushed| Some(pushed) != url(&[]).as_ref())
            .unwrap_or_else(|| remote.to_owned())
    }

    /// The hosted repository that `remote` fetches from.
    pub(crate) fn hosted(&self, remote: &str) -> Option<Hosted> {
        // `insteadOf` may expand a shorthand into the host's URL, or turn that URL into a mirror's path.
        let rewritten = self.git(&["remote", "get-url", "--", remote]).answer();
        let written = self.setting(&format!("remote.{remote}.url"));
        [rewritten, written].iter().flatten().find_map(|url| Hosted::at(url))
    }

    /// The hosted repository that `remote` pushes to.
    pub(crate) fn hosted_for_push(&self, remote: &str) -> Option<Hosted> {
        let own = self.setting(&format!("remote.{remote}.pushurl"));
        own.and_then(|url| Hosted::at(&url)).or_else(|| self.hosted(remote))
    }

    /// The remote that takes pull requests for branches pushed to `pushed_to`: the one chosen with
    /// `gh repo set-default`, or else the parent of a fork by its usual name.
    pub(crate) fn parent_remote(&self, pushed_to: &str) -> String {
        let remotes = self.remotes();
        let is_chosen = |remote: &&String| {
            self.setting(&format!("remote.{remote}.gh-resolved")).as_deref() == Some("base")
        };
        let usual = || ["upstream", "origin"].into_iter().find(|name| remotes.iter().any(|own| own == name));
        remotes.iter().find(is_chosen).map(String::as_str).or_else(usual).unwrap_or(pushed_to).to_owned()
    }

    /// Whether `remote` had `branch` when it was last fetched.
    pub(crate) fn tracks(&self, remote: &str, branch: &str) -> bool {
        self.commit_of(&format!("refs/remotes/{remote}/{branch}")).is_some()
    }

    pub(crate) fn has_fetched(&self, remote: &str) -> bool {
        let refs = self.git(&["for-each-ref", "--count=1", &format!("refs/remotes/{remote}/")]).answer();
        refs.is_some_and(|refs| !refs.is_empty())
    }

    /// `branch` without the name of a remote before it.
    pub(crate) fn without_remote<'a>(&self, branch: &'a str) -> &'a str {
        if self.commit_of(&format!("refs/heads/{branch}")).is_some() {
            return branch;
        }
        let rest = |remote: &String| branch.strip_prefix(remote.as_str())?.strip_prefix('/');
        self.remotes().iter().find_map(rest).unwrap_or(branch)
    }

    /// What remotes call `branch`: its own name, unless none has that and it follows another.
    pub(crate) fn published_name(&self, branch: &str) -> String {
        let name = self.without_remote(branch);
        let is_published = name != branch || self.remotes().iter().any(|remote| self.tracks(remote, name));
        let followed = if is_published { None } else { self.setting(&format!("branch.{name}.merge")) };
        followed.as_deref().and_then(|full| full.strip_prefix("refs/heads/")).unwrap_or(name).to_owned()
    }
}
