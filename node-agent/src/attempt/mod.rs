//! One attempt, from its assignment to a report that is ready to send.

mod checks;
mod controls;
mod delivery;
mod merge;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::telemetry;
use remuda_common::usage::Price;
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::field::Empty;
use tracing::{Instrument, Span};

pub(crate) use self::controls::{Controls, Handle};
use crate::agent::{Downloads, Transfer};
use crate::link::Input;
use crate::spool::{Part, Spool};
use crate::turn::{Identity, Supervisor};
use crate::workspace::{Checkout, Workspace, Workspaces};

/// How long unsaved work waits for room on a full disk. It may itself be what fills it.
const ROOM_PATIENCE: Duration = Duration::from_secs(60);
const ROOM_POLL: Duration = Duration::from_millis(500);

pub(crate) type Prices = Arc<BTreeMap<String, Price>>;

/// What every attempt on a node shares.
pub(crate) struct Services {
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) spool: Spool,
    pub(crate) workspaces: Workspaces,
    pub(crate) transfer: Transfer,
    /// The node's own, which the controller's beat.
    pub(crate) prices: BTreeMap<String, Price>,
    pub(crate) events: mpsc::Sender<Event>,
    /// The agent is about to exit, and what is spooled can wait for the next one.
    pub(crate) closing: CancellationToken,
}

/// What the driver hears from its tasks.
pub(crate) enum Event {
    Link(Input),
    /// An attempt would now survive the agent's exit.
    Spooled,
    Transcript(pb::Transcript),
}

impl Services {
    pub(crate) async fn tell(&self, input: Input) {
        // The driver stops listening only as the agent exits.
        let _ = self.events.send(Event::Link(input)).await;
    }
}

/// The work of a turn whose agent died.
pub(crate) struct Abandoned {
    pub(crate) workspace: Workspace,
    pub(crate) turn: pb::TurnWork,
}

struct Attempt<'a> {
    services: &'a Services,
    assignment: &'a pb::Assignment,
    controls: &'a Controls,
    identity: Identity,
    /// Whose confinement the checks run under.
    binding: Option<String>,
    report: pb::Report,
    /// The turn's output, when it is too large to go inline.
    long_output: Option<Bytes>,
}

pub(crate) async fn run(services: Arc<Services>, assignment: pb::Assignment, controls: Controls) {
    let pb::Assignment { attempt_id, run_id, project, .. } = &assignment;
    let span = tracing::info_span!(
        "attempt",
        attempt_id,
        run_id,
        project,
        error.type = Empty,
        otel.status_code = Empty,
    );
    telemetry::set_parent(&span, &assignment.traceparent);
    let work = async {
        let mut attempt = Attempt {
            services: &services,
            assignment: &assignment,
            controls: &controls,
            identity: Identity { run_id: run_id.clone(), ..Identity::default() },
            binding: None,
            report: pb::Report { attempt_id: attempt_id.clone(), ..Default::default() },
            long_output: None,
        };
        let mut workspace = None;
        let failure = attempt.work(&mut workspace).await.err().map(|failure| controls.explain(failure));
        let Attempt { mut report, long_output, .. } = attempt;
        (report.succeeded, report.failure) = (failure.is_none(), failure.map(Into::into));
        record_failure(&Span::current(), failure);
        tracing::info!(failure = failure.map(|failure| failure.category.name()), "the attempt ended");
        controls.enter(pb::Phase::Uploading);
        delivery::deliver(&services, report, long_output, workspace).await;
    };
    work.instrument(span).await;
}

/// Reports an attempt that is not running, after saving any work that it left.
pub(crate) async fn conclude(
    services: Arc<Services>,
    mut report: pb::Report,
    mut abandoned: Option<Abandoned>,
) {
    if let Some(Abandoned { workspace: Workspace { checkout: Some(checkout), .. }, turn }) = &mut abandoned {
        let saved = save(&services, checkout, turn, &mut report).await;
        saved.unwrap_or_else(
            |failure| tracing::warn!(report.attempt_id, %failure, "cannot save an attempt's work"),
        );
    }
    delivery::deliver(&services, report, None, abandoned.map(|abandoned| abandoned.workspace)).await;
}

/// Puts the work of an unfinished turn in its report, for the next attempt to start from.
async fn save(
    services: &Services,
    checkout: &mut Checkout,
    turn: &pb::TurnWork,
    report: &mut pb::Report,
) -> Result<(), Failure> {
    let snapshot = checkout.snapshot(turn.may_rewrite, &turn.ticks).await?;
    if snapshot.unresolved.is_empty() {
        report.changed = snapshot.changed;
        checkout.commit(&snapshot, &turn.commit_message, &[]).await?;
        attach_commits(services, checkout, report).await?;
    }
    Ok(())
}

async fn attach_commits(
    services: &Services,
    checkout: &Checkout,
    report: &mut pb::Report,
) -> Result<(), Failure> {
    let file = services.spool.blob_path(&report.attempt_id, Part::Bundle);
    report.commits = checkout.bundle(&file).await?.map(Into::into);
    Ok(())
}

fn record_failure(span: &Span, failure: Option<Failure>) {
    if let Some(failure) = failure {
        span.record("error.type", failure.category.name()).record("otel.status_code", "error");
    }
}

impl<'a> Attempt<'a> {
    /// Leaves its workspace in `held`, which must outlive the spooling of the report.
    async fn work(&mut self, held: &mut Option<Workspace>) -> Result<(), Failure> {
        let (workspaces, assignment, downloads) =
            (&self.services.workspaces, self.assignment, self.downloads());
        match &assignment.work {
            Some(Work::Turn(turn)) => {
                let workspace = workspaces.open(assignment, turn.session_id.as_deref(), downloads).await?;
                self.step(held.insert(workspace), turn).await
            }
            Some(Work::Merge(merge)) => {
                self.merge(held.insert(workspaces.open(assignment, None, downloads).await?), merge).await
            }
            Some(Work::Verify(_)) => {
                let workspace = held.insert(workspaces.open(assignment, None, downloads).await?);
                self.report.verified_head = workspace.checkout.as_ref().map_or("", Checkout::head).to_owned();
                self.set_up(workspace).await?;
                self.check(workspace, &[]).await
            }
            Some(Work::Push(push)) => workspaces.push(assignment, &push.replaces, downloads).await,
            None => Err(Failure::because(Category::ProviderRuntime, Cause::Unsupported)),
        }
    }

    fn downloads(&self) -> Downloads<'a> {
        let leash = &self.controls.turn.leash;
        Downloads { transfer: &self.services.transfer, attempt_id: &self.assignment.attempt_id, leash }
    }

    /// Whether `result` failed on a full disk that has room again before `deadline`.
    async fn has_room_again<T>(
        &self,
        result: &Result<T, Failure>,
        deadline: &mut Option<tokio::time::Instant>,
    ) -> bool {
        if !result.as_ref().is_err_and(|failure| failure.causes.contains(Cause::DiskFull)) {
            return false;
        }
        let deadline = *deadline.get_or_insert_with(|| tokio::time::Instant::now() + ROOM_PATIENCE);
        while tokio::time::Instant::now() < deadline && !self.controls.turn.leash.cancel.is_cancelled() {
            tokio::time::sleep(ROOM_POLL).await;
            if self.services.workspaces.has_room() {
                return true;
            }
        }
        false
    }
}
