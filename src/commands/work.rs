//! `run`, `step` and `review`: submit, follow and deliver.

use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;
use remuda_system::paths::RealPath;

use super::follow::Following;
use super::inspect::Printed;
use super::place::Place;
use super::stop::Stop;
use super::unsubmitted::Work;
use super::watch::WatchLimits;
use super::{branch, dashboard, delivery, detach, hosting, inspect, plan, prompts, ralphex};
use crate::args::{ReviewCommand, RunArgs, StepArgs};
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::files;
use crate::git::current_dir;
use crate::keys;
use crate::local::{DEFAULT_SLOTS, Hosting};
use crate::output;
use crate::settings::Settings;

pub(super) async fn run(mut settings: Settings, args: RunArgs) -> Result<Exit> {
    let flags = args.ralphex.clone();
    let mut work = plan_work(args)?;
    ralphex::apply(&flags, &mut settings, &mut work)?;
    open_and_submit(&settings, work).await
}

pub(super) fn plan_work(args: RunArgs) -> Result<Work> {
    let mut plan = plan::read(&args.plan, &args.reading)?;
    plan.ignore_validation_commands = args.no_validation_commands;
    let place = Place::find(&args.work, None)?;
    // A pipe has no path to be known by from one run to the next.
    if let Some(real) = args.plan.real_path().ok().filter(|real| real.is_file()) {
        plan.repository_path =
            place.repository().and_then(|repository| repository.relative(&real)).unwrap_or_default();
        plan.key = keys::plan(&place.identity()?, &real, args.work.base.as_deref());
    }
    plan.fresh = args.fresh || plan.key.is_empty();
    let implied = args.reviewing.external_only || args.reviewing.finalize || args.ralphex.asks_for_review();
    let review = (args.review || implied).then_some(args.reviewing);
    Ok(Work { source: Source::Plan(plan), place, args: args.work, review })
}

pub(super) async fn step(settings: Settings, args: StepArgs) -> Result<Exit> {
    let prompt = if args.prompt == "-" { files::read_prompt_from_stdin()? } else { args.prompt };
    let schema = args.schema.map(|path| files::read_text(&path, "schema")).transpose()?;
    let source = Source::Step(pb::StepSource {
        prompt,
        system_prompt: args.system.unwrap_or_default(),
        output_schema: schema.unwrap_or_default(),
        session_id: args.session.unwrap_or_default(),
    });
    let here = if settings.is_local() { Place::Directory(current_dir()?) } else { Place::Scratch };
    let place = Place::find(&args.work, Some(here))?;
    open_and_submit(&settings, Work { source, place, args: args.work, review: None }).await
}

pub(super) async fn review(mut settings: Settings, mut args: ReviewCommand) -> Result<Exit> {
    let place = Place::find(&args.work, None)?;
    let repository = place.repository().ok_or_else(|| Failure::usage("`review` needs a local repository"))?;
    let reviewed = repository.current_branch().unwrap_or_else(|| "head".to_owned()).replace('/', "-");
    args.work.branch.get_or_insert(format!("remuda/review-{reviewed}"));
    let source = Source::ReviewOnly(pb::ReviewSource {});
    let mut work = Work { source, place, args: args.work, review: Some(args.reviewing) };
    ralphex::apply(&args.ralphex, &mut settings, &mut work)?;
    open_and_submit(&settings, work).await
}

async fn open_and_submit(settings: &Settings, work: Work) -> Result<Exit> {
    if work.args.http.is_some() && !settings.is_local() {
        return Err(Failure::usage(
            "--http is for local runs; a fleet's dashboard is on its controller's --http port",
        ));
    }
    delivery::check_tools(work.place.repository(), &work.args.delivery)?;
    let slots = work.args.jobs.filter(|&jobs| jobs > DEFAULT_SLOTS);
    let hosting = Hosting { slots, http: work.args.http, ..Hosting::shared() };
    let mut client = Client::open(settings, hosting).await?;
    let mut stop = None;
    let outcome = submit_and_follow(&mut client, settings, &work, &mut stop).await;
    hosting::leave(&mut client, stop).await;
    outcome
}

/// `stop` is filled in once there is a run to save. Until then, Ctrl-C simply ends the process.
pub(super) async fn submit_and_follow(
    client: &mut Client,
    settings: &Settings,
    work: &Work,
    stop: &mut Option<Stop>,
) -> Result<Exit> {
    if work.args.http.is_some() {
        dashboard::announce(client);
    }
    let request = work.request(client, settings).await?;
    let stop = stop.insert(Stop::listen()?);
    let submitted = client.submit(&request).await?;
    announce(work, &submitted);
    let run = submitted.run.unwrap_or_default();

    let printed = match work.source {
        _ if settings.global.json => Printed::Json,
        Source::Step(_) => Printed::Output,
        _ => Printed::Table,
    };
    if work.args.detach {
        if printed == Printed::Json {
            inspect::show(client, &run, printed).await?;
        } else {
            output::print(&run.id);
        }
        if !work.args.in_background {
            return Ok(Exit::Done);
        }
        detach::release_terminal()?;
    }
    let serves_a_person = work.args.http.is_some() && client.host().is_some() && prompts::is_attended();
    let following = Following {
        repository: work.place.repository(),
        base_branch: request.repository.as_ref().map(branch::base_of).unwrap_or_default(),
        delivery: &work.args.delivery,
        limits: WatchLimits { silence: None, through_pauses: work.args.in_background || serves_a_person },
        printed,
    };
    if serves_a_person {
        return dashboard::follow_while_serving(client, &following, run, stop).await.map_err(Failure::midway);
    }
    following.follow_and_deliver(client, run, stop).await.map_err(Failure::midway)
}

fn announce(work: &Work, submitted: &pb::SubmitRunResponse) {
    let Some(run) = &submitted.run else { return };
    let origin = match (submitted.created, run.previous_run_id.as_str()) {
        (true, "") => String::new(),
        (true, previous) if matches!(work.source, Source::Sync(_)) => format!(", after run {previous}"),
        (true, previous) => format!(", going on from run {previous}"),
        (false, _) if run.state() == pb::RunState::Succeeded && work.args.key.is_none() => {
            let has_moved = matches!(&work.place, Place::Git(_, source) if *source != run.source_commit);
            let sync = format!(", and `remuda sync {}` checks it against your newer commits", run.id);
            format!(", which is already done; --fresh starts over{}", if has_moved { &sync } else { "" })
        }
        (false, _) => ", which was already submitted".to_owned(),
    };
    let sandbox = if run.sandbox { ", in a sandbox" } else { "" };
    output::note(format_args!("Run {}: {}{sandbox}{origin}", run.id, output::status::title(&run.title)));
    if !run.reading.is_empty() {
        output::note(format_args!("The plan was {}.", output::harmless(&run.reading)));
    }
    for pb::ProviderCap { provider, hard } in &submitted.caps {
        let firmness = if *hard {
            "hard: each request is paid for before it is sent"
        } else {
            "estimated: usage is read after it is billed (`remuda doctor` says why)"
        };
        output::note(format_args!("The cap on `{provider}` is {firmness}."));
    }
    plan::warn(work.plan().map_or("", |plan| &plan.file_name), &run.warnings);
    if work.place.repository().is_some_and(|repository| repository.is_checked_out(&run.branch)) {
        output::note(format_args!(
            "warning: {} is checked out, so the work will be left under refs/remuda/ instead",
            run.branch
        ));
    }
}
