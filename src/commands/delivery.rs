//! Delivering a run's branch: into the user's repository, signed, pushed, and as a pull request.

use std::fmt::Display;
use std::io::Write;
use std::process::{Command, Stdio};

use remuda_proto::v1 as pb;
use tempfile::NamedTempFile;

use super::inspect::Printed;
use super::place::{current_dir, current_repository};
use crate::args::DeliveryArgs;
use crate::exit::{Failure, Result};
use crate::git::Repository;
use crate::output;
use crate::session::Session;

/// GitHub refuses a longer body.
const PULL_REQUEST_CHARS: usize = 65_000;
/// The chore in which a node pushes. `Step.kind` does not tell one chore from another.
const PUSH_CHORE: &str = "@push";

/// Finds out before anything is spent whether the delivery that was asked for can be made.
pub(super) fn check_tools(repository: Option<&Repository>, args: &DeliveryArgs) -> Result<()> {
    if let Some(repository) = repository.filter(|_| args.push || args.pr) {
        repository.push_remote()?;
    }
    if args.pr && Command::new("gh").arg("--version").stdin(Stdio::null()).output().is_err() {
        return Err(Failure::usage(
            "--pr needs GitHub's `gh`; install it and run `gh auth login`, or use --push",
        ));
    }
    Ok(())
}

pub(super) async fn fetch(session: &mut Session, id: &str, args: &DeliveryArgs, json: bool) -> Result<()> {
    let run = session.run(id).await?;
    if run.branch.is_empty() || run.head.is_empty() {
        return Err(Failure::usage(format!("run {id} has no branch to fetch")));
    }
    let Some(repository) = current_repository() else {
        let here = current_dir()?;
        return Err(Failure::usage(format!(
            "{} is not a git repository; run this in a clone",
            here.display()
        )));
    };
    check_tools(Some(&repository), args)?;
    let steps = session.steps(id).await?;
    let lines = deliver(session, Some(&repository), &run, &steps, args).await?;
    if json {
        let head = repository.commit_of(&format!("refs/heads/{}", run.branch));
        output::print(serde_json::json!({"run_id": run.id, "branch": run.branch, "head": head}));
    }
    for line in lines {
        Printed::json_or_table(json).remark(&line);
    }
    Ok(())
}

/// Returns what was done, a line each.
pub(super) async fn deliver(
    session: &mut Session,
    repository: Option<&Repository>,
    run: &pb::Run,
    steps: &[pb::Step],
    args: &DeliveryArgs,
) -> Result<Vec<String>> {
    let mut done = Vec::new();
    if run.branch.is_empty() || run.head.is_empty() {
        return Ok(done);
    }
    let publish = run.state() == pb::RunState::Succeeded && (args.push || args.pr);
    let pushed_by_node =
        steps.iter().any(|step| step.id == PUSH_CHORE && step.state() == pb::StepState::Done);
    match repository {
        None if publish && !pushed_by_node => {
            return Err(Failure::failed(
                "there is no clone here to push from; run `remuda fetch --push` in one",
            ));
        }
        None => done.push(format!("To get branch {}, run `remuda fetch {}` in a clone.", run.branch, run.id)),
        Some(repository) => {
            download_history(session, repository, run).await?;
            for step in steps {
                let Some(saved) = &step.saved_work else { continue };
                download(session, repository, run, saved).await?;
                let kept = repository.keep(&run.id, &format!("step-{}", step.id), &saved.tip)?;
                done.push(format!("The unfinished work of step {} is at {kept}", output::harmless(&step.id)));
            }
            let source =
                if repository.has_commit(&run.source_commit) { &run.source_commit } else { &run.base };
            let head =
                if args.sign { repository.signed(&run.head, source, &run.branch)? } else { run.head.clone() };
            done.push(repository.move_branch(&run.id, &run.branch, &head)?);
            if publish && !pushed_by_node {
                done.push(format!("Pushed to {}", repository.push(&run.branch)?));
            }
        }
    }
    if pushed_by_node {
        done.push(format!("Pushed to {}", run.repository_url));
    }
    if publish && args.pr {
        done.push(open_pull_request(session, repository, run).await?);
    }
    Ok(done)
}

/// Brings in every commit up to the run's head.
pub(super) async fn download_history(
    session: &mut Session,
    repository: &Repository,
    run: &pb::Run,
) -> Result<()> {
    if repository.has_commit(&run.head) {
        return Ok(());
    }
    if !run.repository_url.is_empty() && !repository.has_commit(&run.base) {
        repository.fetch_commit(&run.repository_url, &run.base)?;
    }
    let listed = session.call(async |c| {
        let mut moves =
            c.client.list_history(pb::ListHistoryRequest { run_id: run.id.clone() }).await?.into_inner();
        let mut history = Vec::new();
        while let Some(next) = moves.message().await? {
            history.extend(next.commits);
        }
        Ok(history)
    });
    let history = listed.await?;
    let present = repository.has_commits(history.iter().map(|commits| commits.tip.as_str()))?;
    for (commits, _) in history.iter().zip(present).filter(|(_, present)| !present) {
        download(session, repository, run, commits).await?;
    }
    if !repository.has_commit(&run.head) {
        return Err(Failure::usage(format!(
            "this repository lacks the base of run {}; fetch it in the one that it ran on",
            run.id
        )));
    }
    Ok(())
}

async fn download(
    session: &mut Session,
    repository: &Repository,
    run: &pb::Run,
    commits: &pb::Commits,
) -> Result<()> {
    let bundle = session.download(&run.project, &commits.bundle.clone().unwrap_or_default()).await?;
    repository.unbundle(bundle.path())
}

async fn open_pull_request(
    session: &mut Session,
    repository: Option<&Repository>,
    run: &pb::Run,
) -> Result<String> {
    let report: String = session.report(&run.id).await?.chars().take(PULL_REQUEST_CHARS).collect();
    let mut body = NamedTempFile::new().map_err(no_pull_request)?;
    body.write_all(report.as_bytes()).map_err(no_pull_request)?;
    let mut gh = Command::new("gh");
    gh.args(["pr", "create", &format!("--head={}", run.branch), &format!("--title={}", run.title)]);
    gh.arg("--body-file").arg(body.path());
    if !run.repository_url.is_empty() {
        gh.arg(format!("--repo={}", run.repository_url));
    } else if let Some(repository) = repository {
        gh.current_dir(&repository.root);
    }
    let output = gh.stdin(Stdio::null()).output().map_err(no_pull_request)?;
    let one_line = |bytes| output::join(String::from_utf8_lossy(bytes).split_whitespace(), " ");
    if output.status.success() {
        return Ok(format!("Opened {}", one_line(&output.stdout)));
    }
    let complaint = one_line(&output.stderr);
    if complaint.contains("already exists") { Ok(complaint) } else { Err(no_pull_request(complaint)) }
}

fn no_pull_request(cause: impl Display) -> Failure {
    Failure::failed(format!("the branch is pushed, but `gh pr create` failed: {cause}"))
}
