//! Carries out what the link's state machine decides.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use remuda_common::failure::Category;
use remuda_common::transport::{self, Endpoint};
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message as ToController;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tonic::{Code, Status};

use super::stream::ControlStream;
use super::{Mode, NodeError, inquiries};
use crate::attempt::{self, Abandoned, Event, Handle, Prices, Services};
use crate::exec::uptime;
use crate::link::{Action, Input, Link};
use crate::transfer::Backoff;

const TICK: Duration = Duration::from_millis(100);
const DISK_INTERVAL: Duration = Duration::from_millis(500);
const LOGIN_INTERVAL: Duration = Duration::from_secs(5);
/// How long a stopping node waits for its reports to be acknowledged. They stay in the spool.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// How long a draining node with only reports left waits for a controller that has gone.
const DRAIN_PATIENCE: Duration = Duration::from_secs(60);
/// A stream that ends sooner than this does not reset the back-off.
const STEADY: Duration = Duration::from_secs(2);

pub(super) struct Driver {
    link: Link,
    endpoint: Endpoint,
    services: Arc<Services>,
    events: mpsc::Receiver<Event>,
    stream: Option<ControlStream>,
    dialled: Instant,
    redial: Instant,
    backoff: Backoff,
    last_logged_cause: String,
    connected: watch::Sender<bool>,
    lease: watch::Sender<Duration>,
    prices: Prices,
    handles: HashMap<String, Handle>,
    abandoned: HashMap<String, Abandoned>,
    /// Attempts whose report is not yet in the spool.
    unspooled: usize,
    tasks: JoinSet<()>,
    mode: Mode,
    /// Since when a node that is ending has had only acknowledgements to wait for.
    idle_since: Option<Instant>,
    /// Since it was last connected. Once both of its tokens are refused, the node gives up.
    has_swapped_token: bool,
    refusal: Option<NodeError>,
}

impl Driver {
    pub(super) fn new(
        link: Link,
        endpoint: Endpoint,
        services: Arc<Services>,
        events: mpsc::Receiver<Event>,
        abandoned: HashMap<String, Abandoned>,
        connected: watch::Sender<bool>,
    ) -> Self {
        Self {
            link,
            endpoint,
            services,
            events,
            stream: None,
            dialled: Instant::now(),
            redial: Instant::now(),
            backoff: Backoff::default(),
            last_logged_cause: String::new(),
            connected,
            lease: watch::Sender::default(),
            prices: Prices::default(),
            handles: HashMap::new(),
            abandoned,
            unspooled: 0,
            tasks: JoinSet::new(),
            mode: Mode::Run,
            idle_since: None,
            has_swapped_token: false,
            refusal: None,
        }
    }

    pub(super) async fn run(
        mut self,
        first: Vec<Action>,
        mut mode: watch::Receiver<Mode>,
    ) -> Result<(), NodeError> {
        self.perform_all(first);
        self.feed(Input::DiskFull(!self.services.workspaces.has_room()));
        self.feed(Input::SignedOut(self.services.providers.signed_out()));
        self.tasks.spawn(watch_disk(self.services.clone()));
        self.tasks.spawn(watch_logins(self.services.clone()));
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_finished() {
            let dials = self.stream.is_none() && self.refusal.is_none();
            tokio::select! {
                Some(received) = async { Some(self.stream.as_mut()?.next().await) } => match received {
                    Ok(message) => self.feed(Input::Message(Box::new(message))),
                    Err(status) => self.stream_ended(&status),
                },
                Some(event) = self.events.recv() => self.handle_event(event),
                () = async { sleep_until(self.redial).await }, if dials => {
                    self.stream = Some(ControlStream::open(&self.endpoint));
                    self.dialled = Instant::now();
                    self.feed(Input::Connected);
                }
                _ = ticks.tick() => self.tick(),
                changed = mode.changed(), if self.mode != Mode::Stop => {
                    let asked = *mode.borrow();
                    self.enter(if changed.is_ok() { asked } else { Mode::Stop });
                }
                Some(ended) = self.tasks.join_next() => {
                    // The spool lets the next agent report the attempt, which this one no longer can.
                    if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                        std::panic::resume_unwind(panic);
                    }
                }
            }
        }
        self.stream = None;
        self.connected.send_replace(false);
        self.services.closing.cancel();
        self.events.close();
        while self.tasks.join_next().await.is_some() {}
        self.services.spool.close().await;
        self.refusal.map_or(Ok(()), Err)
    }

    fn is_finished(&mut self) -> bool {
        let connected = self.link.is_connected();
        let patience = match self.mode {
            Mode::Run => return false,
            _ if self.link.is_drained() => return true,
            _ if self.unspooled > 0 => None,
            Mode::Drain => (!connected).then_some(DRAIN_PATIENCE),
            Mode::Stop => Some(if connected { STOP_PATIENCE } else { Duration::ZERO }),
        };
        self.idle_since = patience.map(|_| self.idle_since.unwrap_or_else(Instant::now));
        self.idle_since.zip(patience).is_some_and(|(since, patience)| since.elapsed() >= patience)
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Link(input) => self.feed(input),
            Event::Spooled => self.unspooled -= 1,
            Event::Reply(message) => self.perform_all(vec![Action::Send(message)]),
        }
    }

    fn enter(&mut self, mode: Mode) {
        self.mode = mode;
        match mode {
            Mode::Run => {}
            Mode::Drain => self.feed(Input::Drain),
            Mode::Stop => self.feed(Input::Stop),
        }
    }

    fn tick(&mut self) {
        self.feed(Input::Tick);
        // The node shows its new token at once, so that `remuda nodes` says when the old one can be revoked.
        if self.endpoint.reload_token() && self.stream.take().is_some() {
            tracing::info!("the token's file has changed; connecting with the new token");
            self.feed(Input::Disconnected);
        }
        let progress: Vec<_> =
            self.handles.iter().map(|(attempt_id, handle)| handle.progress(attempt_id)).collect();
        progress.into_iter().for_each(|progress| self.feed(Input::Progress(progress)));
    }

    fn stream_ended(&mut self, status: &Status) {
        let cause = transport::describe(status);
        // With a source, the code is only the transport's guess at a local error.
        let is_answer = std::error::Error::source(status).is_none();
        let is_final = matches!(
            status.code(),
            Code::Unauthenticated | Code::PermissionDenied | Code::InvalidArgument | Code::FailedPrecondition
        );
        self.hang_up(&cause);
        self.feed(Input::Disconnected);
        if status.code() == Code::Unauthenticated && self.try_another_token() {
            return;
        }
        if is_answer && is_final {
            self.refusal = Some(NodeError::Refused { controller: self.endpoint.to_string(), reason: cause });
            self.enter(Mode::Stop);
        }
    }

    fn try_another_token(&mut self) -> bool {
        if self.endpoint.reload_token() {
            self.has_swapped_token = false;
            return true;
        }
        if self.has_swapped_token {
            return false;
        }
        self.has_swapped_token = self.endpoint.swap_token();
        if self.has_swapped_token {
            tracing::warn!("the controller refuses the token; trying the other of the last two in its file");
        }
        self.has_swapped_token
    }

    fn hang_up(&mut self, cause: &str) {
        if self.last_logged_cause != cause {
            tracing::warn!(controller = %self.endpoint, cause, "no link to the controller");
            cause.clone_into(&mut self.last_logged_cause);
        }
        if *self.connected.borrow() && self.dialled.elapsed() >= STEADY {
            self.backoff = Backoff::default();
        }
        self.stream = None;
        self.redial = Instant::now() + self.backoff.next_delay();
    }

    fn feed(&mut self, input: Input) {
        let actions = self.link.handle(uptime(), input);
        self.perform_all(actions);
        let connected = self.link.is_connected();
        if connected == *self.connected.borrow() {
            return;
        }
        self.connected.send_replace(connected);
        if connected {
            tracing::info!(controller = %self.endpoint, "connected");
            self.last_logged_cause.clear();
            self.has_swapped_token = false;
        }
    }

    fn perform_all(&mut self, actions: Vec<Action>) {
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            if let Some(input) = self.perform(action) {
                actions.extend(self.link.handle(uptime(), input));
            }
        }
    }

    fn perform(&mut self, action: Action) -> Option<Input> {
        let services = self.services.clone();
        match action {
            Action::Send(message) => {
                if !self.stream.as_ref()?.send(*message) {
                    self.hang_up("the controller is not reading");
                    return Some(Input::Disconnected);
                }
            }
            Action::Reconnect => self.hang_up("the controller went silent"),
            Action::Journal(assignment) => {
                self.tasks.spawn(async move {
                    let answer = match services.spool.begin(&assignment).await {
                        true => Input::Journalled(assignment.attempt_id),
                        false => Input::JournalFailed(assignment.attempt_id),
                    };
                    services.tell(answer).await;
                });
            }
            Action::Start(assignment) => {
                let (handle, controls) =
                    Handle::new(&assignment, self.lease.subscribe(), self.prices.clone());
                self.handles.insert(assignment.attempt_id.clone(), handle);
                self.unspooled += 1;
                self.tasks.spawn(attempt::run(services, *assignment, controls));
            }
            Action::Conclude(report) => {
                let abandoned = self.abandoned.remove(&report.attempt_id);
                self.unspooled += 1;
                self.tasks.spawn(attempt::conclude(services, *report, abandoned));
            }
            Action::Cancel { attempt_id, category } => {
                let handle = self.handles.get(&attempt_id)?;
                if category == Category::NodeLost && self.mode != Mode::Stop {
                    handle
                        .name
                        .span()
                        .in_scope(|| tracing::warn!("the lease ran out, so the attempt is ended"));
                }
                handle.cancel(category);
            }
            Action::SetAllowance { attempt_id, allowance } => self.handles.get(&attempt_id)?.allow(allowance),
            Action::Answer { attempt_id, answer } => self.handles.get(&attempt_id)?.answer(answer),
            Action::SetLease(end) => drop(self.lease.send_replace(end)),
            Action::HideStore(file) => {
                services.runner.hide_controller_store(super::secrets::store_files(&file))
            }
            Action::SetPrices(prices) => self.prices = Arc::new(prices.over(&services.prices)),
            Action::Forget(attempt_id) => {
                self.handles.remove(&attempt_id);
                self.tasks.spawn(async move { services.spool.forget(&attempt_id).await });
            }
            Action::ReadTranscript(request) => {
                self.tasks.spawn_blocking(move || {
                    let piece = inquiries::read_transcript(&services, &request);
                    let _ =
                        services.events.blocking_send(Event::Reply(ToController::Transcript(piece).into()));
                });
            }
            Action::AnswerInquiry(inquiry) => self.answer_inquiry(*inquiry),
        }
        None
    }

    fn answer_inquiry(&mut self, inquiry: pb::Inquiry) {
        let tree = match &inquiry.subject {
            Some(pb::inquiry::Subject::Diff(diff)) => {
                self.handles.get(&diff.running_attempt_id).and_then(Handle::tree)
            }
            _ => None,
        };
        let services = self.services.clone();
        self.tasks.spawn(async move {
            let answer = inquiries::answer(services.clone(), inquiry, tree);
            if let Some(reply) = services.closing.run_until_cancelled(answer).await {
                let _ = services.events.send(Event::Reply(ToController::InquiryReply(reply).into())).await;
            }
        });
    }
}

/// Says when the disk fills, and when it has room again.
async fn watch_disk(services: Arc<Services>) {
    let watch = async {
        let mut was_full = false;
        loop {
            let full = !services.workspaces.has_room() || !services.spool.is_writable().await;
            match (was_full, full) {
                (false, true) => {
                    tracing::error!("the state directory's disk is full; taking no work until it has room")
                }
                (true, false) => tracing::info!("the disk has room again"),
                _ => {}
            }
            was_full = full;
            services.tell(Input::DiskFull(full)).await;
            tokio::time::sleep(DISK_INTERVAL).await;
        }
    };
    services.closing.run_until_cancelled(watch).await;
}

/// Says which bindings have no login, as that changes.
async fn watch_logins(services: Arc<Services>) {
    let watch = async {
        loop {
            tokio::time::sleep(LOGIN_INTERVAL).await;
            services.tell(Input::SignedOut(services.providers.signed_out())).await;
        }
    };
    services.closing.run_until_cancelled(watch).await;
}
