//! Following a run until it ends or pauses, and what is done then.

use std::time::Duration;

use remuda_proto::v1 as pb;
use remuda_proto::v1::watch_run_response::Update;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::place::current_repository;
use super::{Stop, delivery, inspect};
use crate::args::DeliveryArgs;
use crate::exit::{Exit, Failure, Result};
use crate::git::Repository;
use crate::local::Hosting;
use crate::output::progress::Progress;
use crate::output::{self, status};
use crate::session::Session;
use crate::settings::Settings;

const FRAME: Duration = Duration::from_millis(100);
/// With nothing running for this long, the user is told what the run waits for.
const IDLE: Duration = Duration::from_secs(3);
const IDLE_RECHECK: Duration = Duration::from_secs(30);
const LINGER_POLL: Duration = Duration::from_millis(250);

pub(super) struct Following<'a> {
    /// Where to deliver; otherwise the current repository, if the run is its own.
    pub repository: Option<&'a Repository>,
    pub delivery: &'a DeliveryArgs,
    /// Give up after this long with no news.
    pub silence: Option<Duration>,
    pub through_pauses: bool,
    /// The result is the one step's output, rather than a table.
    pub prints_output: bool,
    pub json: bool,
}

pub(super) enum Ending {
    Settled(Box<pb::Run>),
    Interrupted,
    Silent,
}

pub(super) async fn watch(
    settings: &Settings,
    id: &str,
    silence: Option<Duration>,
    delivery: DeliveryArgs,
) -> Result<Exit> {
    let mut session = Session::open(settings, Hosting::shared()).await?;
    let mut stop = Stop::listen()?;
    let following = Following {
        repository: None,
        delivery: &delivery,
        silence,
        through_pauses: false,
        prints_output: false,
        json: settings.global.json,
    };
    let outcome = match session.run(id).await {
        Ok(run) => following.to_the_end(&mut session, run, &mut stop).await.map_err(Failure::midway),
        Err(failure) => Err(failure),
    };
    match outcome {
        // Staying for the very run that it gave up on would not be giving up. The run stays resumable.
        Ok(Exit::StillRunning) => session.stop_hosting().await,
        _ => leave(&mut session, Some(stop)).await,
    }
    outcome
}

impl Following<'_> {
    pub(super) async fn to_the_end(
        &self,
        session: &mut Session,
        run: pb::Run,
        stop: &mut Stop,
    ) -> Result<Exit> {
        let id = run.id.clone();
        let ending = tokio::select! {
            ending = until_settled(session, run, self.silence, self.through_pauses) => ending?,
            () = stop.asked() => Ending::Interrupted,
        };
        let run = match ending {
            Ending::Settled(run) => *run,
            Ending::Interrupted if !session.is_local() => {
                output::note(format_args!(
                    "The run goes on. Follow it with `remuda watch {id}`, or end it with `remuda cancel {id}`."
                ));
                return Ok(Exit::Detached);
            }
            Ending::Interrupted => {
                interrupt(session, &id).await?;
                session.run(&id).await?
            }
            Ending::Silent => {
                output::note(format_args!(
                    "Run {id} has been silent, and has not failed. Look again with `remuda watch {id}`."
                ));
                let run = session.run(&id).await?;
                return inspect::show(session, &run, self.json).await.map(|()| Exit::StillRunning);
            }
        };
        self.conclude(session, &run).await
    }

    async fn conclude(&self, session: &mut Session, run: &pb::Run) -> Result<Exit> {
        let steps = session.steps(&run.id).await?;
        let here = (self.repository.is_none() && !run.branch.is_empty()).then(current_repository).flatten();
        let here = here.filter(|here| here.has_commit(&run.source_commit) || here.has_commit(&run.base));
        let delivered =
            delivery::deliver(session, self.repository.or(here.as_ref()), run, &steps, self.delivery).await;
        if self.json {
            output::print(inspect::as_json(session, run, &steps).await?);
        } else if self.prints_output {
            if let Some(content) = steps.first().and_then(|step| step.output.as_ref()) {
                let text = session.read_all(&run.project, content).await?;
                output::print_content(&text);
                output::print_content(if text.last().is_none_or(|&last| last == b'\n') {
                    b""
                } else {
                    b"\n"
                });
            }
            steps.iter().filter_map(status::failed_check).for_each(output::note);
            output::note(status::headline(run));
        } else {
            inspect::print_table(run, &steps);
        }
        if self.json && !run.reason.is_empty() {
            output::note(output::harmless(&run.reason));
        }
        for line in delivered? {
            if self.json || self.prints_output { output::note(line) } else { _ = output::print(line) }
        }
        Ok(match run.state() {
            pb::RunState::Succeeded => Exit::Done,
            pb::RunState::Paused | pb::RunState::Running => Exit::Paused,
            pb::RunState::Failed | pb::RunState::Canceled | pb::RunState::Unspecified => Exit::Failed,
        })
    }
}

async fn interrupt(session: &mut Session, id: &str) -> Result<()> {
    if session.host().is_some() {
        output::note("Stopping the turns and saving their work.");
        session.stop_hosting().await;
        return Ok(());
    }
    output::note("Another remuda runs this run's turns; they will finish, and no more will start.");
    match session
        .call(async |c| c.client.pause_run(pb::PauseRunRequest { run_id: id.to_owned() }).await)
        .await
    {
        // It has ended meanwhile.
        Err(failure) if failure.exit == Exit::Usage => Ok(()),
        paused => paused.map(drop),
    }
}

pub(super) async fn until_settled(
    session: &mut Session,
    run: pb::Run,
    silence: Option<Duration>,
    through_pauses: bool,
) -> Result<Ending> {
    let mut progress = Progress::new(&run);
    let steps = session.steps(&run.id).await?;
    progress.learn(&steps);
    progress.adopt_running(&steps);
    let mut watch = Watch {
        known_warnings: run.warnings.len(),
        id: run.id,
        after: run.event_sequence,
        progress,
        heard: Instant::now(),
        silence,
        through_pauses,
    };
    loop {
        if let Some(ending) = watch.follow_one_stream(session).await? {
            return Ok(ending);
        }
    }
}

struct Watch {
    id: String,
    after: u64,
    /// Those that the run had when the watch began. It only ever adds to them.
    known_warnings: usize,
    progress: Progress,
    heard: Instant,
    silence: Option<Duration>,
    through_pauses: bool,
}

impl Watch {
    /// `None` when the stream broke and the session is ready for another.
    async fn follow_one_stream(&mut self, session: &mut Session) -> Result<Option<Ending>> {
        let (local, request) =
            (session.is_local(), pb::WatchRunRequest { run_id: self.id.clone(), after_sequence: self.after });
        let opened = session.call(async |c| {
            if local {
                // Whoever follows a local run runs it, also after the process that did has gone.
                c.client
                    .resume_run(pb::ResumeRunRequest {
                        run_id: request.run_id.clone(),
                        only_if_interrupted: true,
                        budget: None,
                    })
                    .await?;
            }
            c.client.watch_run(request.clone()).await
        });
        let mut updates = opened.await?.into_inner();
        let mut frames = interval(FRAME);
        frames.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut next_explanation = Instant::now() + IDLE;
        let mut paused = None;
        loop {
            let update = tokio::select! {
                update = updates.message() => update,
                _ = frames.tick() => {
                    // After a frame, so that the events which led to the pause have been shown.
                    if let Some(run) = paused.take().filter(|_| !self.through_pauses) {
                        return Ok(Some(Ending::Settled(run)));
                    }
                    if self.silence.is_some_and(|limit| self.heard.elapsed() > limit) {
                        return Ok(Some(Ending::Silent));
                    }
                    if self.progress.is_idle() && next_explanation <= Instant::now() {
                        next_explanation = Instant::now() + IDLE_RECHECK;
                        self.explain_waits(session).await?;
                    }
                    self.progress.draw();
                    continue;
                }
            };
            match update {
                Ok(Some(pb::WatchRunResponse { update: Some(Update::Run(run)) })) => {
                    for warning in run.warnings.iter().skip(self.known_warnings) {
                        self.progress.notice(&format!("warning: {}", warning.message));
                    }
                    match run.state() {
                        pb::RunState::Running => paused = None,
                        pb::RunState::Paused => paused = Some(Box::new(run)),
                        _ => return Ok(Some(Ending::Settled(Box::new(run)))),
                    }
                }
                Ok(Some(pb::WatchRunResponse { update: Some(Update::Event(event)) })) => {
                    (self.after, self.heard, next_explanation) =
                        (event.sequence, Instant::now(), Instant::now() + IDLE);
                    if !self.progress.knows(&event.step_id) {
                        self.progress.learn(&session.steps(&self.id).await?);
                    }
                    self.progress.event(&event);
                }
                Ok(Some(pb::WatchRunResponse { update: Some(Update::Progress(progress)) })) => {
                    self.heard = Instant::now();
                    self.progress.attempt(&progress);
                }
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => {
                    self.progress.clear();
                    let status =
                        update.err().unwrap_or_else(|| tonic::Status::unavailable("the stream ended early"));
                    return session.recover(status).await.map(|()| None);
                }
            }
        }
    }

    async fn explain_waits(&mut self, session: &mut Session) -> Result<()> {
        for wait in session.steps(&self.id).await?.iter().filter_map(|step| step.wait.as_ref()) {
            if !matches!(
                wait.reason(),
                pb::WaitReason::Steps | pb::WaitReason::Backoff | pb::WaitReason::Merge
            ) {
                self.progress.notice(&format!("The run {}", status::waiting(wait)));
            }
        }
        Ok(())
    }
}

pub(super) fn announce_dashboard(session: &Session, wanted: bool) {
    match session.host().and_then(|host| host.controller.dashboard_url()) {
        Some(url) => output::note(format_args!("Dashboard: {url}")),
        None if wanted => output::note("warning: another remuda is hosting, so --http is not served"),
        None => {}
    }
}

/// Stops hosting, once the runs that other commands started here no longer need this process.
pub(super) async fn leave(session: &mut Session, mut stop: Option<Stop>) {
    let mut said = false;
    while session.host().is_some() {
        let request = pb::ListRunsRequest { unfinished: true, page_size: 200, ..Default::default() };
        let Some(run) = session
            .runs(request)
            .await
            .unwrap_or_default()
            .into_iter()
            .find(|run| run.state() == pb::RunState::Running)
        else {
            break;
        };
        if !std::mem::replace(&mut said, true) {
            output::note(format_args!(
                "Staying for run {}, whose turns run in this process. Ctrl-C stops them.",
                run.id
            ));
        }
        tokio::select! {
            () = sleep(LINGER_POLL) => {}
            Some(()) = async { stop.as_mut()?.asked().await; Some(()) } => break,
        }
    }
    session.stop_hosting().await;
}
