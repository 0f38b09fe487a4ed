//! One attempt, from its assignment to a report that is ready to send.

mod check_locks;
mod checks;
mod commands;
mod controls;
mod delivery;
mod environment;
mod landing;
mod merge;
mod missing;
mod setup;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::WorkspaceConfig;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::telemetry;
use remuda_common::usage::Price;
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::field::Empty;
use tracing::{Instrument, Span};

pub(crate) use self::check_locks::CheckLocks;
pub(crate) use self::controls::{Controls, Handle};
use self::delivery::Blobs;
use self::setup::Readiness;
use crate::exec::{Isolation, Runner};
use crate::link::Input;
use crate::notes::Notes;
use crate::provider::Providers;
use crate::spool::{BlobKind, Spool};
use crate::transfer::{Downloads, Transfer};
use crate::turn::{Identity, Supervisor};
use crate::workspace::{Checkout, Snapshot, Workspace, Workspaces};

/// How long unsaved work waits for room on a full disk. It may itself be what fills it.
const ROOM_PATIENCE: Duration = Duration::from_secs(60);
const ROOM_POLL: Duration = Duration::from_millis(500);
/// How long a cancelled attempt may go on saving its work. Then whatever it still runs is killed.
const SAVING_PATIENCE: Duration = Duration::from_secs(30);
/// The same, for the work that an earlier agent left.
const RECOVERY_PATIENCE: Duration = Duration::from_mins(2);

pub(crate) type Prices = Arc<BTreeMap<String, Price>>;

/// What every attempt on a node shares.
pub(crate) struct Services {
    pub(crate) providers: Arc<Providers>,
    pub(crate) runner: Arc<Runner>,
    pub(crate) supervisor: Supervisor,
    pub(crate) spool: Spool,
    pub(crate) workspaces: Workspaces,
    pub(crate) transfer: Transfer,
    pub(crate) check_locks: CheckLocks,
    /// A fleet node's own `[workspace]`, of which the variables count.
    pub(crate) workspace_config: WorkspaceConfig,
    /// Prices from the node's configuration. The controller's prices override them.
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
    /// The binding of the attempt's turn, if it has one.
    binding: Option<String>,
    providers: Arc<Providers>,
    /// The limits on its set-up, turn and checks alike.
    isolation: Isolation,
    readiness: Readiness,
    report: pb::Report,
    notes: Notes,
    blobs: Blobs,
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
            providers: services.providers.clone(),
            isolation: Isolation::default(),
            readiness: Readiness::default(),
            notes: Notes::default(),
            blobs: Blobs::default(),
        };
        let mut workspace = None;
        let failure =
            attempt.work_until_stopped(&mut workspace).await.err().map(|failure| controls.explain(failure));
        let Attempt { mut report, notes, blobs, .. } = attempt;
        report.notes = notes.to_wire();
        if let Some(workspace) = &mut workspace {
            workspace.is_spoiled |= failure.is_some_and(|failure| failure.causes.contains(Cause::DiskFull));
        }
        report.succeeded = failure.is_none();
        report.failure = failure.map(Into::into);
        record_failure(&Span::current(), failure);
        tracing::info!(failure = failure.map(|failure| failure.category.name()), "the attempt ended");
        controls.enter(pb::Phase::Uploading);
        delivery::deliver(&services, report, blobs, workspace).await;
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
        let mut notes = Notes::default();
        let save = async {
            checkout.take_stock().await?;
            save(&services, checkout, turn, &mut report, &mut notes).await
        };
        let saved = timeout(RECOVERY_PATIENCE, save).await.unwrap_or(Err(Category::Workspace.into()));
        saved.unwrap_or_else(
            |failure| tracing::warn!(report.attempt_id, %failure, "cannot save an attempt's work"),
        );
    }
    delivery::deliver(&services, report, Blobs::default(), abandoned.map(|abandoned| abandoned.workspace))
        .await;
}

/// Puts the work of an unfinished turn in its report, for the next attempt to start from.
async fn save(
    services: &Services,
    checkout: &mut Checkout,
    turn: &pb::TurnWork,
    report: &mut pb::Report,
    notes: &mut Notes,
) -> Result<(), Failure> {
    let snapshot = checkout.snapshot(turn, notes).await?;
    if snapshot.unresolved.is_none() {
        describe_changes(checkout, &snapshot, &[], report).await?;
        checkout.commit(&snapshot, &turn.commit_message, &[]).await?;
        attach_commits(services, checkout, report).await?;
    }
    Ok(())
}

/// `commands` are the checks, whose own scripts count as tests.
async fn describe_changes(
    checkout: &Checkout,
    snapshot: &Snapshot,
    commands: &[&str],
    report: &mut pb::Report,
) -> Result<(), Failure> {
    report.changed = snapshot.changed;
    report.changed_files = checkout.changed_files(snapshot, commands).await?;
    report.changed_file_count = u32::try_from(snapshot.changed_file_count()).unwrap_or(u32::MAX);
    Ok(())
}

async fn attach_commits(
    services: &Services,
    checkout: &Checkout,
    report: &mut pb::Report,
) -> Result<(), Failure> {
    let file = services.spool.blob_path(&report.attempt_id, BlobKind::Bundle);
    report.commits = checkout.bundle(&file).await?.map(Into::into);
    Ok(())
}

fn record_failure(span: &Span, failure: Option<Failure>) {
    if let Some(failure) = failure {
        span.record("error.type", failure.category.name()).record("otel.status_code", "error");
    }
}

impl<'a> Attempt<'a> {
    /// Nothing that a turn has left, such as a filter that hangs, can keep a cancelled attempt in its slot.
    async fn work_until_stopped(&mut self, held: &mut Option<Workspace>) -> Result<(), Failure> {
        let cancel = &self.controls.turn.scope.token;
        let out_of_time = async {
            cancel.cancelled().await;
            sleep(SAVING_PATIENCE).await;
        };
        tokio::select! {
            result = self.work(held) => return result,
            () = out_of_time => {}
        }
        self.report.usage_incomplete = self.report.usage.is_none() && self.binding.is_some();
        held.iter_mut().for_each(|workspace| workspace.is_spoiled = true);
        Err(Category::Canceled.into())
    }

    /// Leaves its workspace in `held`, which must outlive the spooling of the report.
    async fn work(&mut self, held: &mut Option<Workspace>) -> Result<(), Failure> {
        let (workspaces, assignment, downloads) =
            (&self.services.workspaces, self.assignment, self.downloads());
        self.providers = environment::providers_for(self.services, assignment)?;
        self.isolation = self.providers.isolation_for(match &assignment.work {
            Some(Work::Turn(turn)) => Some(&turn.binding),
            _ => None,
        });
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
                self.set_up(workspace, false).await?;
                self.check(workspace, &[]).await
            }
            Some(Work::Push(push)) => workspaces.push(assignment, &push.replaces, downloads).await,
            None => Err(Failure::because(Category::ProviderRuntime, Cause::Unsupported)),
        }
    }

    /// The attempt's isolation, with leave to write to `workspace`.
    fn isolation_in(&self, workspace: &Workspace) -> Isolation {
        let mut isolation = self.isolation.clone();
        isolation.allow_writing(workspace.writable());
        isolation
    }

    fn downloads(&self) -> Downloads<'a> {
        let scope = &self.controls.turn.scope;
        Downloads { transfer: &self.services.transfer, attempt_id: &self.assignment.attempt_id, scope }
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
        while tokio::time::Instant::now() < deadline && !self.controls.turn.scope.token.is_cancelled() {
            sleep(ROOM_POLL).await;
            if self.services.workspaces.has_room() {
                return true;
            }
        }
        false
    }
}
