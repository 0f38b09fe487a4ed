//! The leader's loop. It takes whatever is queued, applies it, commits once, and only then answers and sends.
//!
//! `term` makes the decisions, this file does the I/O, and `handle` is all that the services can reach.

mod decisions;
mod handle;
mod term;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use remuda_proto::v1 as pb;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::handle::Watchers;
pub(crate) use self::handle::{EngineError, Handle};
pub(crate) use self::term::{Delivery, StreamId, Term};
use crate::clock::Clock;
use crate::link::Prices;
use crate::metrics::Metrics;
use crate::scheduler::{Hello, Refusal, Scheduler};
use crate::store::{Statement, StoreError, Writer, statements_for};

/// Callers wait when the inbox is full, which slows their connections and nothing else.
const INBOX: usize = 4096;
/// How often a full disk is tested for room.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// The loop looks at the clock at least this often, however far off the next timer is.
const MAX_SLEEP: Duration = Duration::from_secs(10);

/// The wall clock has been set, or the machine has slept, when it gains this much on the monotonic clock.
const LEAP: Duration = Duration::from_secs(1);

/// Answers a call, given how the commit went.
type Reply = Box<dyn FnOnce(Result<(), &StoreError>) + Send>;
/// Does a call's work and returns its reply. It gets the store's error instead when nothing can be committed.
type Call = Box<dyn FnOnce(Result<&mut State, &StoreError>) -> Reply + Send>;

enum Input {
    Call(Call),
    Message(StreamId, Box<pb::link_request::Message>),
    StreamEnded(StreamId),
}

/// The messages that wait to be sent to one node. They are boxed because a queue reserves room for dozens at
/// a time, an assignment is large, and there may be thousands of queues.
type Outbox = mpsc::Sender<Box<pb::LinkResponse>>;

/// What a call may change.
struct State {
    term: Term,
    /// Rows that are not the scheduler's, to go in the next transaction.
    rows: Vec<Statement>,
    /// The sending end of each open stream, by its serial number.
    outboxes: HashMap<u64, Outbox>,
    last_serial: u64,
}

impl State {
    fn connect(&mut self, hello: Hello, outbox: Outbox) -> Result<StreamId, Refusal> {
        self.last_serial += 1;
        let stream = self.term.connect(hello, self.last_serial)?;
        self.outboxes.insert(stream.serial, outbox);
        Ok(stream)
    }

    fn close(&mut self, stream: &StreamId) {
        self.outboxes.remove(&stream.serial);
        self.term.disconnect(stream);
    }

    /// False when the stream is closed or its queue is full.
    fn try_send(&self, stream: &StreamId, message: Box<pb::LinkResponse>) -> bool {
        let Some(outbox) = self.outboxes.get(&stream.serial) else { return false };
        outbox.try_send(message).is_ok()
    }

    /// Never waits for a node. One whose queue is full loses its stream, and catches up when it reconnects.
    fn deliver(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Send(stream, message) => {
                let is_sent = self.try_send(&stream, message);
                if !is_sent {
                    self.close(&stream);
                }
            }
            Delivery::Close(stream) => self.close(&stream),
        }
    }
}

pub(crate) struct Engine {
    state: State,
    inbox: mpsc::Receiver<Input>,
    watchers: Arc<Watchers>,
    clock: Clock,
    metrics: Arc<Metrics>,
    is_store_shared: bool,
}

impl Engine {
    pub(crate) fn new(
        scheduler: Scheduler,
        prices: Prices,
        clock: Clock,
        metrics: Arc<Metrics>,
        is_store_shared: bool,
    ) -> (Self, Handle) {
        let (sender, inbox) = mpsc::channel(INBOX);
        let watchers = Arc::<Watchers>::default();
        let handle = Handle::new(sender, watchers.clone());
        let term = Term::new(scheduler, prices, is_store_shared);
        let state = State { term, rows: Vec::new(), outboxes: HashMap::new(), last_serial: 0 };
        (Self { state, inbox, watchers, clock, metrics, is_store_shared }, handle)
    }

    /// Runs until `stop`, or until a commit fails. Memory is then ahead of the store, so the caller
    /// must begin a new term from the store.
    pub(crate) async fn run(
        mut self,
        writer: &mut Writer,
        stop: &CancellationToken,
    ) -> Result<(), StoreError> {
        let mut inputs = Vec::new();
        let (_, mut known_beginning) = self.clock.read();
        loop {
            let (now, beginning) = self.clock.read();
            self.state.term.scheduler_mut().set_time(now);
            let leap = beginning.since(known_beginning);
            if leap > LEAP {
                tracing::warn!(seconds = leap.as_secs(), "the clock has leapt forward");
                self.state.term.scheduler_mut().restart_leases();
                known_beginning = beginning;
            }
            let replies: Vec<_> = inputs.drain(..).filter_map(|input| self.apply(input)).collect();
            let committed = self.commit(writer).await;
            replies.into_iter().for_each(|reply| reply(committed.as_ref().copied()));
            if let Err(error) = committed {
                tracing::error!("cannot commit: {error}");
                if !self.is_store_shared {
                    stop.run_until_cancelled(self.wait_for_the_disk(writer, &error)).await;
                }
                return Err(error);
            }
            let wake = self.next_wake();
            tokio::select! {
                biased;
                () = stop.cancelled() => return Ok(()),
                _ = self.inbox.recv_many(&mut inputs, INBOX) => {}
                () = tokio::time::sleep_until(wake) => {}
            }
        }
    }

    /// When the scheduler's next timer or the next proof of leadership is due.
    fn next_wake(&self) -> Instant {
        let term = &self.state.term;
        let due = term.scheduler().next_timer().into_iter().chain(term.next_proof()).min();
        Instant::now() + due.map_or(MAX_SLEEP, |at| at.since(self.clock.now()).min(MAX_SLEEP))
    }

    fn apply(&mut self, input: Input) -> Option<Reply> {
        match input {
            Input::Call(call) => return Some(call(Ok(&mut self.state))),
            Input::Message(stream, message) => self.state.term.receive(&stream, *message),
            Input::StreamEnded(stream) => self.state.close(&stream),
        }
        None
    }

    async fn commit(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        let State { term, rows, .. } = &mut self.state;
        let batch = term.decide();
        let began = self.clock.now();
        if !rows.is_empty() || term.must_commit(&batch, began) {
            let mut statements = statements_for(&batch, term.scheduler().now());
            statements.append(rows);
            let stopwatch = Instant::now();
            writer.commit(statements).await?;
            term.committed(began);
            self.metrics.observe(&batch, stopwatch.elapsed());
            batch.events.iter().for_each(decisions::log);
        }
        self.watchers.wake(&batch);
        for delivery in term.deliveries(batch.effects) {
            self.state.deliver(delivery);
        }
        Ok(())
    }

    /// Refuses calls with the cause while the disk is full, and keeps leases alive so that no turn is
    /// lost. That is safe: the next term gives every node a full lease. Nodes keep their reports.
    async fn wait_for_the_disk(&mut self, writer: &mut Writer, error: &StoreError) {
        let mut probes = tokio::time::interval_at(Instant::now() + PROBE_INTERVAL, PROBE_INTERVAL);
        loop {
            tokio::select! {
                _ = probes.tick() => if writer.probe().await.is_ok() {
                    return;
                },
                Some(input) = self.inbox.recv() => match input {
                    Input::Call(call) => call(Err(error))(Err(error)),
                    Input::Message(stream, message) => {
                        let answer = self.state.term.answer_without_store(&stream, &message);
                        if let Some(delivery) = answer {
                            self.state.deliver(delivery);
                        }
                    }
                    Input::StreamEnded(_) => {}
                },
            }
        }
    }
}
