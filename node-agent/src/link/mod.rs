//! The node's side of the control stream, as a state machine with no I/O, clock or randomness.
//!
//! `node.proto` is its specification. Times are durations since boot. `agent/driver.rs` feeds it [`Input`]s,
//! including several [`Input::Tick`]s in each heartbeat interval, and carries out the [`Action`]s in order.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod grants;
mod messages;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::{NODE_SLOTS, is_name};
use remuda_common::usage::{Cap, Usage};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message as ToController;
use remuda_proto::v1::link_response::Message as FromController;

use self::grants::Allowance;
pub use self::messages::{Action, Input, Recovered};

/// Attempts held at once, running or unacknowledged. This bounds the spool too.
pub(crate) const MAX_HELD: usize = 4 * NODE_SLOTS as usize;
/// Acknowledged attempts that are remembered, so that a late repeat of one is not run again.
const REMEMBERED: usize = 4096;
/// How many unanswered heartbeats are remembered. An answer to an older one does not renew the lease.
const UNACKNOWLEDGED_HEARTBEATS: usize = 64;
const WELCOME_TIMEOUT: Duration = Duration::from_secs(10);
/// The node waits at least this long for a silent controller before it reconnects, however short the heartbeat.
const MIN_SILENCE: Duration = Duration::from_secs(3);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

enum AttemptState {
    /// It is being written to the spool, and may not start before that is done.
    Journalling {
        assignment: Box<pb::Assignment>,
        canceled: bool,
    },
    Running(Box<Running>),
    /// It is not running, and its report is being prepared.
    Concluding,
    /// Its report is sent on each connection until the controller acknowledges it.
    Reported(Box<pb::Report>),
}

struct Running {
    allowance: Allowance,
    canceled: bool,
    /// When progress was last sent, and what it said.
    progress: Option<(Duration, pb::Progress)>,
}

enum StreamState {
    Down,
    // `Hello` went out at `sent`, and the controller's `Welcome` has not come yet.
    Greeting { sent: Duration },
    Up(Heartbeats),
}

struct Heartbeats {
    lease: Duration,
    interval: Duration,
    last_received: Duration,
    last_sent: Duration,
    /// The sequence of each heartbeat that awaits its answer, and when it was sent.
    unacknowledged: VecDeque<(u64, Duration)>,
    /// The heartbeat whose answer shows that the controller has seen the node draining.
    drain_marker: Option<u64>,
}

/// All that a node knows of its connection, its lease and the attempts that it holds.
pub struct Link {
    hello: pb::Hello,
    stream: StreamState,
    /// Running attempts are cancelled at this time, unless the controller renews the lease first.
    lease_end: Duration,
    /// The sequence number of the latest heartbeat.
    heartbeats: u64,
    attempts: BTreeMap<String, AttemptState>,
    /// Attempts whose reports were acknowledged. `settled_order` has the same ids, oldest first.
    settled: BTreeSet<String>,
    settled_order: VecDeque<String>,
    draining: bool,
    disk_full: bool,
    signed_out: Vec<String>,
    /// An attempt's processes could not be killed, so the node takes no more work until it is restarted.
    cleanup_failed: bool,
    /// The actions that the current call of `handle` will return.
    actions: Vec<Action>,
}

/// The report of an attempt that failed, with no usage, output or commits.
pub fn failed(attempt_id: &str, failure: Failure) -> pb::Report {
    pb::Report { attempt_id: attempt_id.to_owned(), failure: Some(failure.into()), ..Default::default() }
}

impl Link {
    /// The link fills in `hello`'s attempts and status each time it connects. The returned actions report the
    /// attempts that were `recovered` from the spool.
    pub fn new(hello: pb::Hello, recovered: Vec<Recovered>) -> (Self, Vec<Action>) {
        let attempts =
            recovered.iter().map(|left| (left.attempt_id.clone(), AttemptState::Concluding)).collect();
        let conclude = |left: Recovered| {
            let lost = || pb::Report {
                usage: Some((&left.usage).into()),
                usage_incomplete: !left.usage_complete,
                ..failed(&left.attempt_id, Category::NodeLost.into())
            };
            Action::Conclude(Box::new(left.report.unwrap_or_else(lost)))
        };
        let link = Self {
            hello,
            stream: StreamState::Down,
            lease_end: Duration::ZERO,
            heartbeats: 0,
            attempts,
            settled: BTreeSet::new(),
            settled_order: VecDeque::new(),
            draining: false,
            disk_full: false,
            signed_out: Vec::new(),
            cleanup_failed: false,
            actions: Vec::new(),
        };
        (link, recovered.into_iter().map(conclude).collect())
    }

    /// Whether the controller has welcomed the current stream.
    pub fn is_connected(&self) -> bool {
        matches!(self.stream, StreamState::Up(_))
    }

    /// Whether it holds no attempt, and the controller, if it is connected, knows to send no more.
    pub fn is_drained(&self) -> bool {
        let is_unconfirmed = matches!(&self.stream, StreamState::Up(beats) if beats.drain_marker.is_some());
        self.draining && self.attempts.is_empty() && !is_unconfirmed
    }

    pub fn handle(&mut self, now: Duration, input: Input) -> Vec<Action> {
        // This comes first, so that a late renewal cannot keep alive a turn whose step another node may now have.
        if now >= self.lease_end {
            self.cancel_all();
        }
        match input {
            Input::Connected => self.greet(now),
            Input::Disconnected => self.stream = StreamState::Down,
            Input::Message(message) => self.receive(now, *message),
            Input::Tick => self.tick(now),
            Input::Journalled(attempt_id) => self.start(now, attempt_id),
            Input::JournalFailed(attempt_id) => {
                if let Some(AttemptState::Journalling { .. }) = self.attempts.get(&attempt_id) {
                    self.change_status(|link| link.disk_full = true);
                    self.conclude(attempt_id, Failure::because(Category::Workspace, Cause::DiskFull));
                }
            }
            Input::Usage { attempt_id, usage, wanted } => self.update_usage(attempt_id, &usage, wanted),
            Input::Demand { attempt_id, demand } => {
                if let Some(AttemptState::Running(running)) = self.attempts.get_mut(&attempt_id) {
                    let update = running.allowance.demand(&attempt_id, &demand);
                    self.send(ToController::Usage(update));
                }
            }
            Input::Progress(progress) => self.update_progress(now, progress),
            Input::Reported(report) => self.report(report),
            Input::DiskFull(full) => self.change_status(|link| link.disk_full = full),
            Input::SignedOut(bindings) => self.change_status(|link| link.signed_out = bindings),
            Input::Drain => self.drain(now),
            Input::Stop => {
                self.drain(now);
                self.cancel_all();
            }
        }
        std::mem::take(&mut self.actions)
    }

    fn send(&mut self, message: ToController) {
        if self.is_connected() {
            self.actions.push(Action::Send(Box::new(message)));
        }
    }

    fn reconnect(&mut self) {
        self.stream = StreamState::Down;
        self.actions.push(Action::Reconnect);
    }

    fn status(&self) -> pb::NodeStatus {
        let unclean = self.cleanup_failed.then(|| Failure::new(Category::ProcessCleanup));
        let full = self.disk_full.then(|| Failure::because(Category::Workspace, Cause::DiskFull));
        pb::NodeStatus {
            draining: self.draining,
            unavailable: unclean.or(full).map(Into::into),
            signed_out: self.signed_out.clone(),
        }
    }

    fn change_status(&mut self, change: impl FnOnce(&mut Self)) {
        let before = self.status();
        change(self);
        if self.status() != before {
            self.send(ToController::Status(self.status()));
        }
    }

    fn drain(&mut self, now: Duration) {
        if !self.draining {
            self.change_status(|link| link.draining = true);
            self.confirm_drain(now);
        }
    }

    /// Sends a heartbeat after the draining status. The stream is ordered, so its answer shows that the
    /// controller has seen that status.
    fn confirm_drain(&mut self, now: Duration) {
        self.heartbeat(now);
        if let StreamState::Up(beats) = &mut self.stream {
            beats.drain_marker = Some(self.heartbeats);
        }
    }

    fn greet(&mut self, now: Duration) {
        self.stream = StreamState::Greeting { sent: now };
        self.hello.attempt_ids = self.attempts.keys().cloned().collect();
        self.hello.status = Some(self.status());
        self.actions.push(Action::Send(Box::new(ToController::Hello(self.hello.clone()))));
    }

    fn tick(&mut self, now: Duration) {
        match &self.stream {
            StreamState::Greeting { sent } if now.saturating_sub(*sent) >= WELCOME_TIMEOUT => {
                self.reconnect()
            }
            StreamState::Up(beats) => {
                if now.saturating_sub(beats.last_received)
                    >= beats.interval.saturating_mul(4).max(MIN_SILENCE)
                {
                    self.reconnect();
                } else if now.saturating_sub(beats.last_sent) >= beats.interval {
                    self.heartbeat(now);
                }
            }
            StreamState::Greeting { .. } | StreamState::Down => {}
        }
    }

    fn heartbeat(&mut self, now: Duration) {
        let StreamState::Up(beats) = &mut self.stream else { return };
        self.heartbeats += 1;
        beats.last_sent = now;
        if beats.unacknowledged.len() == UNACKNOWLEDGED_HEARTBEATS {
            beats.unacknowledged.pop_front();
        }
        beats.unacknowledged.push_back((self.heartbeats, now));
        self.send(ToController::Heartbeat(pb::Heartbeat { sequence: self.heartbeats }));
    }

    fn receive(&mut self, now: Duration, message: FromController) {
        match &mut self.stream {
            StreamState::Down => return,
            StreamState::Greeting { .. } => {}
            StreamState::Up(beats) => beats.last_received = now,
        }
        match message {
            FromController::Welcome(welcome) => self.welcome(now, welcome),
            FromController::HeartbeatAck(ack) => self.renew(ack.sequence),
            FromController::Assignment(assignment) => self.accept(assignment),
            FromController::Cancel(cancel) => self.cancel(cancel.attempt_id),
            FromController::Grant(grant) => self.take_grant(grant),
            FromController::ReportAck(ack) => self.settle(ack.attempt_id),
            FromController::TranscriptRequest(request) => self.actions.push(Action::ReadTranscript(request)),
            FromController::Inquiry(inquiry) => self.actions.push(Action::AnswerInquiry(inquiry.into())),
        }
    }

    fn welcome(&mut self, now: Duration, welcome: pb::Welcome) {
        let StreamState::Greeting { sent } = self.stream else { return };
        let positive = |duration| wire::positive_duration("", duration).ok().flatten();
        let (Some(lease), Some(interval)) = (positive(welcome.lease), positive(welcome.heartbeat_interval))
        else {
            return self.reconnect();
        };
        let unacknowledged = VecDeque::new();
        self.stream = StreamState::Up(Heartbeats {
            lease,
            interval,
            last_received: now,
            last_sent: sent,
            unacknowledged,
            drain_marker: None,
        });
        self.set_lease(sent.saturating_add(lease));
        let prices = welcome.prices.into_iter().map(|(model, price)| (model, price.into()));
        self.actions.push(Action::SetPrices(prices.collect()));
        if !welcome.store_path.is_empty() {
            self.actions.push(Action::HideStore(welcome.store_path.into()));
        }
        if self.hello.status != Some(self.status()) {
            self.send(ToController::Status(self.status()));
        }
        let held = self.attempts.values().filter_map(|attempt| match attempt {
            AttemptState::Running(running) => running.allowance.latest().cloned().map(ToController::Usage),
            AttemptState::Reported(report) => Some(ToController::Report((**report).clone())),
            AttemptState::Journalling { .. } | AttemptState::Concluding => None,
        });
        self.actions.extend(held.map(|message| Action::Send(Box::new(message))));
        if self.draining {
            self.confirm_drain(now);
        }
    }

    /// The lease counts from when the heartbeat was sent, so a delayed answer cannot lengthen it.
    fn renew(&mut self, sequence: u64) {
        let StreamState::Up(beats) = &mut self.stream else { return };
        let Some(&(_, sent)) = beats.unacknowledged.iter().find(|&&(sent, _)| sent == sequence) else {
            return;
        };
        beats.unacknowledged.retain(|&(later, _)| later > sequence);
        beats.drain_marker.take_if(|marker| *marker <= sequence);
        let end = sent.saturating_add(beats.lease);
        self.set_lease(end);
    }

    fn set_lease(&mut self, end: Duration) {
        self.lease_end = end;
        self.actions.push(Action::SetLease(end));
    }

    /// Whether `attempt_id` is new and can be held. A full node reconnects, which resends its reports.
    fn admits(&mut self, attempt_id: &str) -> bool {
        let is_new = is_name(attempt_id)
            && !self.attempts.contains_key(attempt_id)
            && !self.settled.contains(attempt_id);
        let is_full = self.attempts.len() >= MAX_HELD;
        if is_new && is_full {
            self.reconnect();
        }
        is_new && !is_full
    }

    fn accept(&mut self, assignment: pb::Assignment) {
        let attempt_id = assignment.attempt_id.clone();
        if !self.admits(&attempt_id) {
            return;
        }
        let understood =
            assignment.required_capabilities.iter().all(|name| self.hello.capabilities.contains(name));
        if !understood || assignment.work.is_none() {
            self.conclude(attempt_id, Failure::because(Category::ProviderRuntime, Cause::Unsupported));
        } else if !self.takes_work() {
            self.conclude(attempt_id, Category::NodeLost.into());
        } else {
            let assignment = Box::new(assignment);
            self.actions.push(Action::Journal(assignment.clone()));
            self.attempts.insert(attempt_id, AttemptState::Journalling { assignment, canceled: false });
        }
    }

    fn takes_work(&self) -> bool {
        !(self.draining || self.disk_full || self.cleanup_failed)
    }

    fn start(&mut self, now: Duration, attempt_id: String) {
        let Some(AttemptState::Journalling { assignment, canceled }) = self.attempts.get_mut(&attempt_id)
        else {
            return;
        };
        let assignment = std::mem::take(assignment);
        let canceled = *canceled;
        if canceled {
            self.conclude(attempt_id, Category::Canceled.into());
        } else if now >= self.lease_end || !self.takes_work() {
            self.conclude(attempt_id, Category::NodeLost.into());
        } else {
            let running = Running { allowance: Allowance::of(&assignment), canceled: false, progress: None };
            self.attempts.insert(attempt_id, AttemptState::Running(Box::new(running)));
            self.actions.push(Action::Start(assignment));
        }
    }

    /// Fails an attempt that never started.
    fn conclude(&mut self, attempt_id: String, failure: Failure) {
        self.actions.push(Action::Conclude(Box::new(failed(&attempt_id, failure))));
        self.attempts.insert(attempt_id, AttemptState::Concluding);
    }

    fn cancel(&mut self, attempt_id: String) {
        // If the assignment never came, report the attempt as cancelled. That answers the controller, and keeps
        // the assignment from running if it arrives late.
        if self.admits(&attempt_id) {
            return self.conclude(attempt_id, Category::Canceled.into());
        }
        match self.attempts.get_mut(&attempt_id) {
            Some(AttemptState::Journalling { canceled, .. }) => *canceled = true,
            Some(AttemptState::Running(running)) if !running.canceled => {
                running.canceled = true;
                self.actions.push(Action::Cancel { attempt_id, category: Category::Canceled });
            }
            Some(AttemptState::Running(_) | AttemptState::Concluding | AttemptState::Reported(_)) | None => {}
        }
    }

    fn cancel_all(&mut self) {
        for (attempt_id, attempt) in &mut self.attempts {
            if let AttemptState::Running(running) = attempt
                && !running.canceled
            {
                running.canceled = true;
                self.actions
                    .push(Action::Cancel { attempt_id: attempt_id.clone(), category: Category::NodeLost });
            }
        }
    }

    fn update_usage(&mut self, attempt_id: String, usage: &Usage, wanted: Cap) {
        let Some(AttemptState::Running(running)) = self.attempts.get_mut(&attempt_id) else { return };
        let (lowered, update) = running.allowance.update(&attempt_id, usage, wanted);
        self.actions.extend(lowered.map(|allowance| Action::SetAllowance { attempt_id, allowance }));
        self.send(ToController::Usage(update));
    }

    fn take_grant(&mut self, grant: pb::Grant) {
        let Some(AttemptState::Running(running)) = self.attempts.get_mut(&grant.attempt_id) else { return };
        let attempt_id = grant.attempt_id.clone();
        if let Some(answer) = running.allowance.answer(&grant) {
            self.actions.push(Action::Answer { attempt_id, answer });
        } else if let Some(allowance) = running.allowance.grant(&grant) {
            self.actions.push(Action::SetAllowance { attempt_id, allowance });
        }
    }

    fn update_progress(&mut self, now: Duration, progress: pb::Progress) {
        let Some(AttemptState::Running(running)) = self.attempts.get_mut(&progress.attempt_id) else {
            return;
        };
        let is_due = |(sent, last): &(Duration, _)| {
            *last != progress && now.saturating_sub(*sent) >= PROGRESS_INTERVAL
        };
        if running.progress.as_ref().is_none_or(is_due) {
            running.progress = Some((now, progress.clone()));
            self.send(ToController::Progress(progress));
        }
    }

    fn report(&mut self, report: Box<pb::Report>) {
        let Some(attempt @ (AttemptState::Running(_) | AttemptState::Concluding)) =
            self.attempts.get_mut(&report.attempt_id)
        else {
            return;
        };
        // A failed clean-up makes the node unavailable until the operator restarts it. A report from before the
        // restart must not make it unavailable again.
        let ran_here = matches!(attempt, AttemptState::Running(_));
        *attempt = AttemptState::Reported(report.clone());
        if ran_here && report.failure.as_ref().is_some_and(|failure| Failure::from(failure).cleanup_failed) {
            self.change_status(|link| link.cleanup_failed = true);
        }
        self.send(ToController::Report(*report));
    }

    /// Forgets an attempt whose report the controller has acknowledged, except for its id.
    fn settle(&mut self, attempt_id: String) {
        if !matches!(self.attempts.get(&attempt_id), Some(AttemptState::Reported(_))) {
            return;
        }
        self.attempts.remove(&attempt_id);
        if self.settled_order.len() == REMEMBERED
            && let Some(oldest) = self.settled_order.pop_front()
        {
            self.settled.remove(&oldest);
        }
        self.settled.insert(attempt_id.clone());
        self.settled_order.push_back(attempt_id.clone());
        self.actions.push(Action::Forget(attempt_id));
    }
}
