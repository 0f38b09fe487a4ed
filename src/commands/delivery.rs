//! Delivering a run's branch: into the user's repository, signed, pushed, and as a pull request.

use remuda_common::git::without_credentials;
use remuda_proto::v1 as pb;

use super::history::{download, download_history};
use super::inspect::Printed;
use super::{branch, merge_advice, pull_request};
use crate::args::DeliveryArgs;
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::git::{Repository, current_dir, current_repository};
use crate::{keys, output};

/// The chore in which a node pushes. `Step.kind` does not tell one chore from another.
const PUSH_CHORE: &str = "@push";

/// Finds out before anything is spent whether the delivery that was asked for can be made.
pub(super) fn check_tools(repository: Option<&Repository>, args: &DeliveryArgs) -> Result<()> {
    if (args.push || args.pr)
        && let Some(repository) = repository
    {
        repository.push_remote()?;
    }
    if args.pr { pull_request::check_gh() } else { Ok(()) }
}

pub(super) async fn fetch(client: &mut Client, id: &str, args: &DeliveryArgs, json: bool) -> Result<()> {
    let run = client.run(id).await?;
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
    let steps = client.steps(id).await?;
    let lines = deliver(client, Some(&repository), &run, &steps, args).await?;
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
    client: &mut Client,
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
            download_history(client, repository, run).await?;
            for step in steps {
                let Some(saved) = &step.saved_work else { continue };
                // Losing unfinished work must not keep the finished work from its branch.
                if !repository.has_commit(&saved.tip)
                    && let Err(failure) = download(client, repository, run, saved).await
                {
                    let step = output::harmless(&step.id);
                    output::note(format_args!(
                        "warning: cannot get the unfinished work of step {step}: {}",
                        failure.message
                    ));
                    continue;
                }
                let kept = repository.keep(&run.id, &format!("step-{}", step.id), &saved.tip)?;
                done.push(format!("The unfinished work of step {} is at {kept}", output::harmless(&step.id)));
            }
            let source =
                if repository.has_commit(&run.source_commit) { &run.source_commit } else { &run.base };
            let head =
                if args.sign { repository.signed(&run.head, source, &run.branch)? } else { run.head.clone() };
            let local = format!("refs/heads/{}", run.branch);
            let owner = other_plan(client, repository, run, &local, source).await?;
            done.push(repository.move_branch(&run.id, &run.branch, &head, owner.as_deref())?);
            if publish && !pushed_by_node {
                let owner =
                    other_plan(client, repository, run, &keys::pushed_ref(&run.branch), source).await?;
                done.push(format!("Pushed to {}", repository.push(&run.id, &run.branch, owner.is_none())?));
            }
        }
    }
    if pushed_by_node {
        done.push(format!("Pushed to {}", without_credentials(&run.repository_url)));
    }
    if publish && args.pr {
        done.push(pull_request::open(client, repository, run).await?);
    }
    if run.state() == pb::RunState::Succeeded
        && let Some(repository) = repository
    {
        done.extend(merge_advice::lines(repository, run));
    }
    Ok(done)
}

/// The plan that made the ref `name`, if it is not the run's own.
async fn other_plan(
    client: &mut Client,
    repository: &Repository,
    run: &pb::Run,
    name: &str,
    source: &str,
) -> Result<Option<String>> {
    if repository.commit_of(name).is_none() {
        return Ok(None);
    }
    let plan = branch::plan_of(client, repository, name, source).await?;
    Ok(plan.filter(|plan| *plan != run.plan_name).map(|plan| output::harmless(&plan)))
}
