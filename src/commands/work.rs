//! `run`, `step` and `review`: submit, follow and deliver.

use std::path::Path;

use remuda_common::binding;
use remuda_common::content::sha256;
use remuda_common::limits::PLAN_BYTES;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use super::follow::{self, Following};
use super::options::Layers;
use super::place::{Place, current_dir};
use super::{Stop, delivery, detach, inspect, plan, ralphex};
use crate::args::{ReviewArgs, ReviewCommand, RunArgs, StepArgs, WorkArgs};
use crate::exit::{Exit, Failure, Result};
use crate::git::Repository;
use crate::local::Hosting;
use crate::output;
use crate::session::Session;
use crate::settings::{self, Settings};

/// Something to submit, before a controller has been found.
pub(super) struct Work {
    pub source: Source,
    pub place: Place,
    pub args: WorkArgs,
    pub review: Option<ReviewArgs>,
}

pub(super) fn plan_source(path: &Path, ignore_validation_commands: bool) -> Result<pb::PlanSource> {
    let markdown = settings::read_file(path, "plan")?.into();
    Ok(pb::PlanSource {
        markdown,
        file_name: path.display().to_string(),
        ignore_validation_commands,
        ..Default::default()
    })
}

pub(super) fn plan_work(args: RunArgs) -> Result<Work> {
    let mut plan = plan_source(&args.plan, args.no_validation_commands)?;
    let place = Place::find(&args.work, None)?;
    // A pipe has no path to be known by from one run to the next.
    if let Some(real) = args.plan.canonicalize().ok().filter(|real| real.is_file()) {
        plan.repository_path =
            place.repository().and_then(|repository| repository.relative(&real)).unwrap_or_default();
        plan.key =
            sha256(format!("{}\n{}\n{:?}", place.identity()?, real.display(), args.work.base).as_bytes());
    }
    plan.fresh = args.fresh || plan.key.is_empty();
    let implied = args.reviewing.external_only || args.reviewing.finalize || args.ralphex.asks_for_review();
    let review = (args.review || implied).then_some(args.reviewing);
    Ok(Work { source: Source::Plan(plan), place, args: args.work, review })
}

pub(super) async fn run(mut settings: Settings, args: RunArgs) -> Result<Exit> {
    if detach::is_needed(&settings, &args.work) {
        return detach::relaunch();
    }
    let flags = args.ralphex.clone();
    let mut work = plan_work(args)?;
    ralphex::apply(&flags, &mut settings, &mut work)?;
    carry_out(&settings, work).await
}

pub(super) async fn step(settings: Settings, args: StepArgs) -> Result<Exit> {
    if detach::is_needed(&settings, &args.work) {
        return detach::relaunch();
    }
    let prompt = if args.prompt == "-" {
        let bytes = settings::read_bounded(std::io::stdin().lock(), PLAN_BYTES)
            .map_err(|cause| Failure::usage(format!("cannot read stdin: {cause}")))?;
        if bytes.len() > PLAN_BYTES {
            return Err(Failure::usage(
                "a prompt is at most 8 MiB; put the rest in a file for the agent to read",
            ));
        }
        remuda_common::text::decode(&bytes).map_err(|cause| Failure::usage(format!("stdin: {cause}")))?
    } else {
        args.prompt
    };
    let step = pb::StepSource {
        prompt,
        system_prompt: args.system.unwrap_or_default(),
        output_schema: args
            .schema
            .map(|path| settings::read_text(&path, "schema"))
            .transpose()?
            .unwrap_or_default(),
        session_id: args.session.unwrap_or_default(),
    };
    let here =
        if settings.global.controller.is_none() { Place::Directory(current_dir()?) } else { Place::Scratch };
    carry_out(
        &settings,
        Work {
            source: Source::Step(step),
            place: Place::find(&args.work, Some(here))?,
            args: args.work,
            review: None,
        },
    )
    .await
}

pub(super) async fn review(mut settings: Settings, mut args: ReviewCommand) -> Result<Exit> {
    if detach::is_needed(&settings, &args.work) {
        return detach::relaunch();
    }
    let place = Place::find(&args.work, None)?;
    let repository = place.repository().ok_or_else(|| Failure::usage("`review` needs a local repository"))?;
    let reviewed = repository.current_branch().unwrap_or_else(|| "head".to_owned()).replace('/', "-");
    args.work.branch.get_or_insert(format!("remuda/review-{reviewed}"));
    let source = Source::ReviewOnly(pb::ReviewSource {});
    let mut work = Work { source, place, args: args.work, review: Some(args.reviewing) };
    ralphex::apply(&args.ralphex, &mut settings, &mut work)?;
    carry_out(&settings, work).await
}

async fn carry_out(settings: &Settings, work: Work) -> Result<Exit> {
    if work.args.http.is_some() && settings.global.controller.is_some() {
        return Err(Failure::usage(
            "--http is for local runs; a fleet's dashboard is on its controller's --http port",
        ));
    }
    delivery::check_tools(work.place.repository(), &work.args.delivery)?;
    let hosting =
        Hosting { slots: work.args.jobs.filter(|&jobs| jobs > 8), http: work.args.http, ..Hosting::shared() };
    let mut session = Session::open(settings, hosting).await?;
    let mut stop = None;
    let outcome = submit_and_follow(&mut session, settings, &work, &mut stop).await;
    follow::leave(&mut session, stop).await;
    outcome
}

pub(super) async fn submit_and_follow(
    session: &mut Session,
    settings: &Settings,
    work: &Work,
    stop: &mut Option<Stop>,
) -> Result<Exit> {
    follow::announce_dashboard(session, work.args.http.is_some());
    let request = prepare(session, settings, work).await?;
    let stop = stop.insert(Stop::listen()?);
    let submitted = session.call(async |c| c.client.submit_run(request.clone()).await).await?.into_inner();
    let run = submitted.run.unwrap_or_default();
    let origin = match (submitted.created, run.state(), run.previous_run_id.as_str()) {
        (true, _, "") => String::new(),
        (true, _, previous) => format!(", going on from run {previous}"),
        (false, pb::RunState::Succeeded, _) if work.args.key.is_none() => {
            ", which is already done; --fresh starts over".to_owned()
        }
        (false, ..) => ", which was already submitted".to_owned(),
    };
    output::note(format_args!("Run {}: {}{origin}", run.id, output::status::title(&run.title)));
    let file = if let Source::Plan(plan) = &work.source { plan.file_name.as_str() } else { "" };
    plan::warn(file, &run.warnings);
    if work.repository_branch_is_checked_out(&run) {
        output::note(format_args!(
            "warning: {} is checked out, so the work will be left under refs/remuda/ instead",
            run.branch
        ));
    }

    let json = settings.global.json;
    if work.args.detach {
        inspect::show_briefly(session, &run, json).await?;
        if !work.args.in_background {
            return Ok(Exit::Done);
        }
        detach::let_go()?;
    }
    let following = Following {
        repository: work.place.repository(),
        delivery: &work.args.delivery,
        silence: None,
        through_pauses: work.args.in_background,
        prints_output: matches!(work.source, Source::Step(_)),
        json,
    };
    following.to_the_end(session, run, stop).await.map_err(Failure::midway)
}

impl Work {
    fn repository_branch_is_checked_out(&self, run: &pb::Run) -> bool {
        self.place.repository().is_some_and(|repository| repository.is_checked_out(&run.branch))
    }
}

pub(super) async fn prepare(
    session: &mut Session,
    settings: &Settings,
    work: &Work,
) -> Result<pb::SubmitRunRequest> {
    let root = work.place.settings_root();
    let layers = Layers::load(settings, root.as_deref())?;
    let mut options = layers.options(&work.args)?;
    match (&work.place, &work.source) {
        (Place::Git(..) | Place::Url(_), _) | (_, Source::Plan(_)) => {}
        // Set-up makes a clone ready, and must not redo the user's own directory.
        (Place::Directory(_), _) => options.workspace = None,
        // A project's checks are about its files, and this step has none of them.
        (Place::Scratch, _) => (options.checks, options.workspace) = (work.args.check.clone(), None),
    }
    let (mut used, mut title) = (options.providers.clone(), String::new());
    if let Source::Plan(plan) = &work.source {
        // Read first, so that a bad plan is refused before anything is built or uploaded.
        let parsed = plan::parse(session, plan, &options).await?;
        used.extend(parsed.providers);
        title = parsed.title;
    }
    if let Some(args) = &work.review {
        let mut review = layers.review(session, args, &options.providers).await?;
        let named =
            args.against.clone().or_else(|| layers.first(|config| config.review.default_branch.clone()));
        (review.against_branch, review.against_commit) = match &work.place {
            Place::Git(repository, source) => {
                against(repository, source, named, matches!(work.source, Source::Plan(_)))?
            }
            _ if args.against.is_some() => {
                return Err(Failure::usage(
                    "--against needs a local repository; with a URL the base is used",
                ));
            }
            _ => Default::default(),
        };
        used.push(review.external_provider.clone());
        options.review = Some(review);
    }
    if session.is_local() {
        layers.check_shell(&work.args, &used)?;
        used.extend(options.providers.is_empty().then(|| binding::DEFAULT.to_owned()));
        ralphex::check_host(session, settings, &used).await?;
        ralphex::hint_at_users_claude_md(settings, &options);
    }
    let mut request = pb::SubmitRunRequest {
        project: session.project.clone(),
        // A key of its own makes the call safe to repeat when its answer is lost.
        idempotency_key: work.args.key.clone().unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))),
        source: Some(work.source.clone()),
        repository: None,
        options: Some(options),
        metadata: work.args.meta.iter().cloned().collect(),
    };
    work.place.describe(session, &work.args, &title, &mut request).await?;
    Ok(request)
}

/// The name and the commit that a review compares against.
fn against(
    repository: &Repository,
    source: &str,
    named: Option<String>,
    has_plan: bool,
) -> Result<(String, String)> {
    let name = match named {
        None if has_plan => return Ok((String::new(), source.to_owned())),
        named => named.or_else(|| repository.default_branch()),
    };
    let name = name.ok_or_else(|| {
        Failure::usage("there is no default branch to compare with; name one with --against")
    })?;
    let commit = repository
        .commit_of(&name)
        .ok_or_else(|| Failure::usage(format!("--against {name:?} is not a commit of this repository")))?;
    if commit == source && !has_plan {
        return Err(Failure::usage(format!(
            "there is nothing to review: the branch is the same as {name}; commit first, or use --against"
        )));
    }
    // `HEAD~3` names a commit here, but cannot name a branch in a workspace.
    let is_branch = ["heads", "remotes"]
        .iter()
        .any(|kind| repository.commit_of(&format!("refs/{kind}/{name}")).is_some());
    Ok((if is_branch && !name.contains(['~', '^', '@']) { name } else { String::new() }, commit))
}
