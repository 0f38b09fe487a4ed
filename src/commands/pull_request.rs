//! Opening a pull request through GitHub's `gh`, against the branch that the work is for.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use remuda_common::content::is_commit_id;
use remuda_common::git::{Hosted, without_credentials};
use remuda_proto::v1 as pb;
use tempfile::NamedTempFile;

use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::git::{self, Repository};
use crate::output;

/// GitHub refuses a longer body.
const BODY_CHARS: usize = 65_000;

/// Where a request goes. What is absent is left to `gh`.
#[derive(Default)]
struct Target {
    base: Option<String>,
    /// For `--repo`.
    repository: Option<String>,
    /// The owner of the fork that has the branch.
    fork_owner: Option<String>,
}

impl Target {
    /// The base of a run at a URL may also be a tag or a commit, which cannot take a request.
    async fn at_url(url: &str, base: &str) -> Self {
        let is_branch = !["", "HEAD"].contains(&base)
            && !is_commit_id(base)
            && git::remote_tips(Path::new("."), url, &[base.to_owned()])
                .await
                .is_none_or(|tips| !tips.is_empty());
        Self {
            base: is_branch.then(|| base.to_owned()),
            repository: Some(without_credentials(url)),
            fork_owner: None,
        }
    }

    fn of_clone(repository: &Repository, base: &str) -> Result<Self> {
        let base = (!base.is_empty()).then(|| repository.published_name(base));
        let pushed_to = repository.push_remote()?;
        let target = repository.hosted(&target_remote(repository, &pushed_to, base.as_deref()));
        let fork = repository.hosted_for_push(&pushed_to).filter(|fork| {
            target.as_ref().is_some_and(|target| !target.owner.eq_ignore_ascii_case(&fork.owner))
        });
        // With one remote `gh` has no choice to make, and it knows more about hosts' aliases.
        let is_ambiguous = fork.is_some() || repository.remotes().len() > 1;
        Ok(Self {
            base,
            repository: if is_ambiguous { target.map(as_argument) } else { None },
            fork_owner: fork.map(|fork| fork.owner),
        })
    }
}

/// The parent of a fork, unless the base is a branch that only the fork has.
fn target_remote(repository: &Repository, pushed_to: &str, base: Option<&str>) -> String {
    let parent = repository.parent_remote(pushed_to);
    let is_only_in_fork = |base| {
        repository.tracks(pushed_to, base)
            && repository.has_fetched(&parent)
            && !repository.tracks(&parent, base)
    };
    if base.is_some_and(is_only_in_fork) { pushed_to.to_owned() } else { parent }
}

/// `[HOST/]OWNER/NAME`. An alias from ssh's configuration, such as `github.com-work`, is no host to `gh`.
fn as_argument(Hosted { host, owner, name }: Hosted) -> String {
    let is_alias = !host.contains('.') || host.starts_with("github.com-") || host == "ssh.github.com";
    if is_alias { format!("{owner}/{name}") } else { format!("{host}/{owner}/{name}") }
}

pub(super) fn check_gh() -> Result<()> {
    Command::new("gh").arg("--version").stdin(Stdio::null()).output().map(drop).map_err(|_| {
        Failure::usage("--pr needs GitHub's `gh`; install it and run `gh auth login`, or use --push")
    })
}

/// Only warns, since the base can still be pushed while the run works.
pub(super) async fn warn_of_missing_base(repository: &Repository, base: &str) -> Result<()> {
    let base = repository.published_name(base);
    let remote = target_remote(repository, &repository.push_remote()?, Some(&base));
    let tips = git::remote_tips(&repository.root, &remote, std::slice::from_ref(&base)).await;
    if tips.is_some_and(|tips| tips.is_empty()) {
        output::note(output::harmless(&format!(
            "warning: the pull request will target {base}, which {} does not have; \
             push it before the run ends, or choose another --base",
            without_credentials(&remote)
        )));
    }
    Ok(())
}

/// Says what it did.
pub(super) async fn open(
    client: &mut Client,
    repository: Option<&Repository>,
    run: &pb::Run,
) -> Result<String> {
    let report: String = client.report(&run.id).await?.chars().take(BODY_CHARS).collect();
    let mut body = NamedTempFile::new().map_err(not_opened)?;
    body.write_all(report.as_bytes()).map_err(not_opened)?;
    let mut gh = Command::new("gh");
    let target = match repository {
        _ if !run.repository_url.is_empty() => Target::at_url(&run.repository_url, &run.base_branch).await,
        Some(repository) => {
            gh.current_dir(&repository.root);
            Target::of_clone(repository, &run.base_branch)?
        }
        None => Target::default(),
    };
    let owner = target.fork_owner.map(|owner| format!("{owner}:")).unwrap_or_default();
    gh.args(["pr", "create", &format!("--head={owner}{}", run.branch), &format!("--title={}", run.title)]);
    gh.arg("--body-file").arg(body.path());
    gh.args(target.repository.map(|repository| format!("--repo={repository}")));
    gh.args(target.base.map(|base| format!("--base={base}")));

    let output = gh.stdin(Stdio::null()).output().map_err(not_opened)?;
    let one_line =
        |bytes| output::join(output::harmless(&String::from_utf8_lossy(bytes)).split_whitespace(), " ");
    if output.status.success() {
        return Ok(format!("Opened {}", one_line(&output.stdout)));
    }
    let complaint = one_line(&output.stderr);
    if complaint.contains("already exists") { Ok(complaint) } else { Err(not_opened(complaint)) }
}

fn not_opened(cause: impl Display) -> Failure {
    Failure::failed(format!("the branch is pushed, but `gh pr create` failed: {cause}"))
}
