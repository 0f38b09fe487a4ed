//! One attempt, from its assignment to a report that is ready to send.
//!
//! [`run`] reads the [`assignment`], opens a workspace and does one kind of work in it. For a step, that is
//! [`setup`], a turn ([`step`]), a commit ([`landing`]) and the [`checks`]. Whatever it learns on the way goes in
//! its [`findings`], which [`delivery`] sends as a report.

mod assignment;
mod check_locks;
mod checks;
mod commands;
mod controls;
mod delivery;
mod environment;
mod findings;
mod isolation;
mod landing;
mod live_tree;
mod merge;
mod missing;
mod name;
mod setup;
mod spending;
mod step;

use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::{NodeConfig, WorkspaceConfig};
use remuda_common::content::Commits;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::prices::PriceList;
use remuda_common::telemetry;
use remuda_proto::v1 as pb;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use self::assignment::{Assignment, Work};
pub(crate) use self::check_locks::CheckLocks;
pub(crate) use self::controls::{Controls, Handle};
use self::delivery::Blobs;
use self::findings::{Findings, SavedWork};
pub(crate) use self::live_tree::LiveTree;
use self::name::AttemptName;
use self::setup::Readiness;
use crate::exec::{Isolation, Runner};
use crate::link::Input;
use crate::notes::Notes;
use crate::provider::Providers;
use crate::spool::{BlobKind, Spool};
use crate::transfer::{Downloads, Transfer};
use crate::turn::{Identity, Supervisor};
use crate::workspace::{Checkout, CommitRules, Purpose, Site, Workspace, Workspaces};

/// How long an attempt waits for space on a full disk. The wait is bounded, because its own files may fill the disk.
const ROOM_PATIENCE: Duration = Duration::from_secs(60);
const ROOM_POLL: Duration = Duration::from_millis(500);
/// How long a cancelled attempt may go on saving its work. Then whatever it still runs is killed.
const SAVING_PATIENCE: Duration = Duration::from_secs(30);
/// How long the node may spend saving the work of an attempt that it finds after a restart.
const RECOVERY_PATIENCE: Duration = Duration::from_mins(2);

pub(crate) type Prices = Arc<PriceList>;

/// What every attempt on a node shares.
pub(crate) struct Services {
    pub(crate) providers: Arc<Providers>,
    pub(crate) runner: Arc<Runner>,
    pub(crate) supervisor: Supervisor,
    pub(crate) spool: Spool,
    pub(crate) workspaces: Workspaces,
    pub(crate) transfer: Transfer,
    pub(crate) check_locks: CheckLocks,
    /// A fleet node's own `[workspace]` table. Only its variables are used.
    pub(crate) workspace_config: WorkspaceConfig,
    pub(crate) node_config: NodeConfig,
    /// Prices from the node's configuration. The controller's prices override them.
    pub(crate) prices: PriceList,
    pub(crate) events: mpsc::Sender<Event>,
    /// Cancelled when the node agent is about to exit. Whatever is in the spool is then sent after its next start.
    pub(crate) closing: CancellationToken,
}

/// A message from a task of the node agent to its main loop, in `agent/driver.rs`.
pub(crate) enum Event {
    Link(Input),
    /// An attempt would now survive the agent's exit.
    Spooled,
    /// The answer to something that the controller asked on a client's behalf.
    Reply(Box<pb::link_request::Message>),
}

impl Services {
    pub(crate) async fn tell(&self, input: Input) {
        // The driver stops listening only as the agent exits.
        let _ = self.events.send(Event::Link(input)).await;
    }
}

/// The work of a turn whose node agent died.
pub(crate) struct Abandoned {
    workspace: Workspace,
    rules: CommitRules,
    name: AttemptName,
}

impl Abandoned {
    /// Finds the workspace of an attempt again, from what the spool kept of its assignment.
    pub(crate) fn find(workspaces: &Workspaces, attempt_id: &str, kept: &pb::Assignment) -> Option<Self> {
        let Some(pb::assignment::Work::Turn(turn)) = &kept.work else { return None };
        let site = Site::from_wire(kept, workspaces.policy()).ok()?;
        Some(Self {
            workspace: workspaces.reclaim(attempt_id, &site)?,
            rules: CommitRules::from_wire(turn),
            name: AttemptName::of(kept),
        })
    }
}

/// One attempt while it runs. It borrows `findings` and `blobs`, so that they can be reported however it ends.
struct Attempt<'a> {
    services: &'a Services,
    assignment: &'a Assignment,
    controls: &'a Controls,
    identity: Identity,
    providers: Arc<Providers>,
    /// The limits on its set-up, turn and checks alike.
    isolation: Isolation,
    readiness: Readiness,
    findings: &'a mut Findings,
    blobs: &'a mut Blobs,
}

/// Does the work that `message` assigns, and reports how it went.
pub(crate) async fn run(services: Arc<Services>, message: pb::Assignment, controls: Controls) {
    let attempt_id = message.attempt_id.clone();
    let span = AttemptName::of(&message).span();
    telemetry::set_parent(&span, &message.traceparent);
    let work_and_report = async {
        let mut findings = Findings::default();
        let mut blobs = Blobs::default();
        let mut workspace = None;
        let work = async {
            let assignment = Assignment::from_wire(message, services.workspaces.policy())?;
            let mut attempt = Attempt::new(&services, &assignment, &controls, &mut findings, &mut blobs)?;
            attempt
                .work_until_stopped(&mut workspace)
                .await
                .inspect_err(|&failure| attempt.note_isolation(failure))
        };
        let failure = work.await.err().map(|failure| controls.explain(failure));
        if let Some(workspace) = &mut workspace {
            // A failure of the workspace with no known cause may come of damage, which a fresh checkout finds.
            let spoils = |failure: Failure| {
                failure.causes.contains(Cause::DiskFull) || failure == Category::Workspace.into()
            };
            workspace.is_spoiled |= failure.is_some_and(spoils);
        }
        findings.note_refusals();
        record_failure(&Span::current(), failure);
        tracing::info!(failure = failure.map(|failure| failure.category.name()), "the attempt ended");
        controls.enter(pb::Phase::Uploading);
        delivery::deliver(&services, findings.to_report(&attempt_id, failure), blobs, workspace).await;
    };
    work_and_report.instrument(span).await;
}

/// Reports an attempt that is not running, after saving any work that it left.
pub(crate) async fn conclude(
    services: Arc<Services>,
    mut report: pb::Report,
    mut abandoned: Option<Abandoned>,
) {
    if let Some(Abandoned { workspace: Workspace { checkout: Some(checkout), .. }, rules, name }) =
        &mut abandoned
    {
        let span = name.span();
        let mut work = SavedWork::default();
        let save = async {
            checkout.read_tracked_files().await?;
            save(&services, &report.attempt_id, checkout, rules, &mut work, &mut Notes::default()).await
        };
        if let Err(failure) = timeout(RECOVERY_PATIENCE, save.instrument(span.clone()))
            .await
            .unwrap_or(Err(Category::Workspace.into()))
        {
            span.in_scope(|| tracing::warn!(%failure, "cannot save an attempt's work"));
        }
        work.add_to(&mut report);
    }
    let workspace = abandoned.map(|abandoned| abandoned.workspace);
    delivery::deliver(&services, report, Blobs::default(), workspace).await;
}

/// Commits the work of an unfinished turn, for the next attempt to start from.
async fn save(
    services: &Services,
    attempt_id: &str,
    checkout: &mut Checkout,
    rules: &CommitRules,
    work: &mut SavedWork,
    notes: &mut Notes,
) -> Result<(), Failure> {
    let snapshot = checkout.snapshot(rules, notes).await?;
    if snapshot.unresolved.is_none() {
        work.changes = checkout.change_list(&snapshot, &[]).await?;
        checkout.commit(&snapshot, &rules.message, &[]).await?;
        work.commits = bundle(services, attempt_id, checkout).await?;
    }
    Ok(())
}

/// The checkout's new commits. A large bundle of them waits in the spool.
async fn bundle(
    services: &Services,
    attempt_id: &str,
    checkout: &Checkout,
) -> Result<Option<Commits>, Failure> {
    checkout.bundle(&services.spool.blob_path(attempt_id, BlobKind::Bundle)).await
}

fn record_failure(span: &Span, failure: Option<Failure>) {
    if let Some(failure) = failure {
        span.record("error.type", failure.category.name()).record("otel.status_code", "error");
    }
}

impl<'a> Attempt<'a> {
    fn new(
        services: &'a Services,
        assignment: &'a Assignment,
        controls: &'a Controls,
        findings: &'a mut Findings,
        blobs: &'a mut Blobs,
    ) -> Result<Self, Failure> {
        let providers = environment::providers_for(services, assignment)?;
        let mut identity = Identity { run_id: assignment.run_id.clone(), ..Identity::default() };
        if let Work::Turn(turn) | Work::Recheck(turn) = &assignment.work {
            identity.step_id = turn.steps.iter().map(|step| step.id.as_str()).collect::<Vec<_>>().join(",");
            identity.attempt = turn.number;
        }
        Ok(Self {
            services,
            assignment,
            controls,
            identity,
            isolation: isolation::for_attempt(services, &providers, assignment, findings.refusals.clone()),
            providers,
            readiness: Readiness::default(),
            findings,
            blobs,
        })
    }

    /// Does the work, but gives up [`SAVING_PATIENCE`] after a cancellation. Otherwise something that the turn
    /// left, such as a git filter that hangs, could hold the node's slot for as long as it ran.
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
        self.findings.turn.is_usage_lost =
            self.assignment.turn().is_some() && self.findings.turn.usage.is_none();
        if let Some(workspace) = held {
            workspace.is_spoiled = true;
        }
        Err(Category::Canceled.into())
    }

    /// Does the assigned work. It puts the workspace in `held`, so that the caller can keep it until the report is
    /// in the spool.
    async fn work(&mut self, held: &mut Option<Workspace>) -> Result<(), Failure> {
        self.check_copies()?;
        let workspaces = &self.services.workspaces;
        let site = &self.assignment.site;
        let downloads = self.downloads();
        match &self.assignment.work {
            Work::Turn(turn) => {
                let session = turn.session.as_ref().map(|session| session.id.as_str());
                let workspace = workspaces.open(site, Purpose::Files { session }, downloads).await?;
                self.step(held.insert(workspace), turn).await
            }
            Work::Recheck(work) => {
                let workspace = workspaces.open(site, Purpose::Files { session: None }, downloads).await?;
                self.recheck(held.insert(workspace), work).await
            }
            Work::Merge(candidates) => {
                let has_checks = !self.assignment.project_checks.is_empty()
                    || candidates.iter().any(|candidate| !candidate.checks.is_empty());
                let purpose = if has_checks { Purpose::Files { session: None } } else { Purpose::MergeOnly };
                let workspace = workspaces.open(site, purpose, downloads).await?;
                self.merge(held.insert(workspace), candidates).await
            }
            Work::Verify { .. } => {
                let workspace =
                    held.insert(workspaces.open(site, Purpose::Files { session: None }, downloads).await?);
                self.findings.verified_head =
                    workspace.checkout.as_ref().map_or("", Checkout::head).to_owned();
                self.set_up(workspace, false).await?;
                self.check(workspace, &[]).await
            }
            Work::Push { replaces } => workspaces.push(site, replaces, downloads).await,
        }
    }

    /// Puts the checkout's new commits in the findings.
    async fn attach_commits(&mut self, checkout: &Checkout) -> Result<(), Failure> {
        self.findings.work.commits = bundle(self.services, &self.assignment.attempt_id, checkout).await?;
        Ok(())
    }

    fn downloads(&self) -> Downloads<'a> {
        let scope = &self.controls.turn.scope;
        Downloads { transfer: &self.services.transfer, attempt_id: &self.assignment.attempt_id, scope }
    }

    /// If `result` failed because the disk is full, waits for space, and says whether it came. The first wait sets
    /// `deadline`, which later calls share.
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
