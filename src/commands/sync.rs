//! `sync`: bringing a run's branch up to date with the branch that it is for.

use remuda_common::git::is_branch_name;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use super::history;
use super::inspect::{self, Printed};
use super::place::Place;
use super::stop::Stop;
use super::unsubmitted::Work;
use super::{delivery, hosting, work};
use crate::args::{SyncArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::git::{Repository, current_repository};
use crate::local::Hosting;
use crate::output;
use crate::settings::Settings;

const SYNC_STEP: &str = "sync";

pub(super) async fn run(settings: &Settings, args: SyncArgs) -> Result<Exit> {
    let repository = current_repository()
        .ok_or_else(|| Failure::usage("`sync` needs a clone of the run's repository; run it in one"))?;
    delivery::check_tools(Some(&repository), &args.delivery)?;
    let mut client = Client::open(settings, Hosting::shared()).await?;
    let mut stop = None;
    let outcome = sync(&mut client, settings, repository, args, &mut stop).await;
    hosting::leave(&mut client, stop).await;
    outcome
}

async fn sync(
    client: &mut Client,
    settings: &Settings,
    repository: Repository,
    args: SyncArgs,
    stop: &mut Option<Stop>,
) -> Result<Exit> {
    let run = run_to_sync(client, &repository, &args.run).await?;
    if run.branch.is_empty() || run.head.is_empty() {
        return Err(Failure::usage(format!("run {} has no branch to sync", run.id)));
    }
    warn_of_unfinished_work(client, &run).await;
    history::download_history(client, &repository, &run).await?;
    let tip = branch_tip(&repository, &run);
    let (name, onto) = commit_to_merge(&repository, &run, args.onto)?;
    if repository.is_ancestor(&onto, &tip) {
        let printed = Printed::json_or_table(settings.global.json);
        if printed == Printed::Json {
            inspect::show(client, &run, printed).await?;
        }
        printed.remark(&format!(
            "Branch {} already holds all of {name}; there is nothing to merge.",
            run.branch
        ));
        return Ok(Exit::Done);
    }
    repository.fetch_missing_files(&onto)?;
    let bundle = client.upload_bundle(repository.bundle_since(&tip, &onto)?).await?;
    let bundle = pb::Content { source: Some(pb::content::Source::Blob(bundle)) };
    let source = Source::Sync(pb::SyncSource {
        run_id: run.id,
        // `main~2` names a commit here, and nothing in a workspace.
        onto_name: if is_branch_name(&name) { name.clone() } else { format!("{onto:.10}") },
        onto: Some(pb::Commits { tip: onto, bundle: Some(bundle) }),
    });
    let SyncArgs { provider, model, budget, attempts, env, delivery, .. } = args;
    let (base, branch) = (Some(name), Some(run.branch));
    let args =
        WorkArgs { provider, model, budget, attempts, env, delivery, base, branch, ..WorkArgs::default() };
    let work = Work { source, place: Place::Git(repository, tip), args, review: None };
    work::submit_and_follow(client, settings, &work, stop).await
}

/// Here `last` passes over other repositories' runs and the trials of `init`, which cannot be synced.
async fn run_to_sync(client: &mut Client, repository: &Repository, name: &str) -> Result<pb::Run> {
    if name == "last" {
        let latest = pb::ListRunsRequest { project: client.project.clone(), ..Default::default() };
        // A clone may lack the commit at which a node found a URL.
        let is_here = |run: &pb::Run| {
            !run.repository_url.is_empty()
                || repository.has_commit(&run.source_commit)
                || repository.has_commit(&run.base)
        };
        let mut runs = client.runs(latest).await?.into_iter();
        if let Some(run) = runs.find(|run| run.step_count > 0 && is_here(run)) {
            return client.run(&run.id).await;
        }
    }
    client.named_run(name).await
}

/// A sync succeeds on its own one step, which must not pass for the success of the run before it.
async fn warn_of_unfinished_work(client: &mut Client, run: &pb::Run) {
    // The run behind a sync may be past its retention, which is no reason to stop.
    let Ok(run) = run_behind_syncs(client, run.clone()).await else { return };
    // The controller refuses to sync a run that is still going.
    if !matches!(run.state(), pb::RunState::Succeeded | pb::RunState::Running) {
        output::note(format_args!(
            "warning: run {} has not succeeded ({} of {} steps finished), and a sync does not finish it; \
             run it again for that",
            run.id, run.finished_step_count, run.step_count
        ));
    }
}

/// The run whose work `run` syncs, or `run` itself if it is no sync.
async fn run_behind_syncs(client: &mut Client, mut run: pb::Run) -> Result<pb::Run> {
    while run.plan_sha256.is_empty()
        && !run.previous_run_id.is_empty()
        && client.steps(&run.id).await?.iter().any(|step| step.id == SYNC_STEP)
    {
        run = client.run(&run.previous_run_id).await?;
    }
    Ok(run)
}

/// The user may have built on the run's head, or had its commits signed.
fn branch_tip(repository: &Repository, run: &pb::Run) -> String {
    let is_the_runs =
        |tip: &String| repository.is_ancestor(&run.head, tip) || repository.have_same_files(&run.head, tip);
    repository
        .commit_of(&format!("refs/heads/{}", run.branch))
        .filter(is_the_runs)
        .unwrap_or_else(|| run.head.clone())
}

/// Its name, and its id.
fn commit_to_merge(
    repository: &Repository,
    run: &pb::Run,
    asked: Option<String>,
) -> Result<(String, String)> {
    let known = Some(run.base_branch.clone()).filter(|name| !name.is_empty() && *name != run.branch);
    let name = asked.or(known).or_else(|| repository.default_branch()).ok_or_else(|| {
        Failure::usage(format!("run {} did not start from a branch; name what to merge with --onto", run.id))
    })?;
    match repository.commit_of(&name) {
        Some(commit) => Ok((name, commit)),
        None => Err(Failure::usage(format!(
            "{name:?} is not a commit of this repository; name another with --onto"
        ))),
    }
}
