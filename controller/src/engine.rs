//! The leader's loop: take whatever is queued, decide, commit once, and only then answer and send.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use remuda_proto::v1 as pb;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::clock::Clock;
use crate::link::{self, Prices};
use crate::metrics::Metrics;
use crate::model::{NodeName, RunId};
use crate::scheduler::{Batch, Effect, Scheduler};
use crate::store::{Statement, StoreError, Writer, statements_for};

/// Callers wait when the inbox is full, which slows their connections and nothing else.
const INBOX: usize = 4096;
/// A leader proves that it still leads this often. It acknowledges heartbeats on no older a proof.
const PROOF_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// The loop looks at the clock at least this often, however far off the next timer is.
const MAX_SLEEP: Duration = Duration::from_secs(10);

/// What a command may change.
pub(crate) struct Term {
    pub scheduler: Scheduler,
    /// Rows that are not the scheduler's, to go in the same transaction.
    pub writes: Vec<Statement>,
    pub links: HashMap<NodeName, Link>,
}

/// One node's open control stream.
pub(crate) struct Link {
    /// Tells this stream from an earlier one of the same node whose messages are still queued.
    pub id: u64,
    pub outbox: mpsc::Sender<pb::LinkResponse>,
    pub welcomed: bool,
}

type Reply = Box<dyn FnOnce(Result<(), &StoreError>) + Send>;
/// Gives its reply, to be sent after the commit. It gets the store's error when it cannot run.
type Call = Box<dyn FnOnce(Result<&mut Term, &StoreError>) -> Reply + Send>;

enum Input {
    Call(Call),
    FromNode { node: NodeName, link: u64, message: Option<Box<pb::link_request::Message>> },
}

/// How the services reach the loop.
#[derive(Clone)]
pub(crate) struct Handle {
    inbox: mpsc::Sender<Input>,
    news: Arc<News>,
}

/// Wakes the readers of the event log. They read it from the store, so a slow one delays nothing.
#[derive(Default)]
struct News {
    log: watch::Sender<()>,
    runs: Mutex<HashMap<RunId, watch::Sender<()>>>,
}

/// Why the engine did not carry out a call, or cannot say that it did.
#[derive(Debug, thiserror::Error)]
pub(crate) enum EngineError {
    #[error("the controller is handing over; try again")]
    TermOver,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Handle {
    /// Runs a command, and answers once what it changed or saw is committed.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Term) -> T + Send + 'static,
    ) -> Result<T, EngineError> {
        let (reply, replied) = oneshot::channel::<Result<T, StoreError>>();
        let call = move |term: Result<&mut Term, &StoreError>| -> Reply {
            let outcome = term.map(command).map_err(Clone::clone);
            Box::new(move |commit| _ = reply.send(commit.map_err(Clone::clone).and(outcome)))
        };
        self.inbox.send(Input::Call(Box::new(call))).await.map_err(|_| EngineError::TermOver)?;
        Ok(replied.await.map_err(|_| EngineError::TermOver)??)
    }

    /// Passes on a node's message, or with none, the end of its stream.
    pub(crate) async fn forward(
        &self,
        node: NodeName,
        link: u64,
        message: Option<pb::link_request::Message>,
    ) -> Result<(), EngineError> {
        self.inbox
            .send(Input::FromNode { node, link, message: message.map(Box::new) })
            .await
            .map_err(|_| EngineError::TermOver)
    }

    pub(crate) fn watch_log(&self) -> watch::Receiver<()> {
        self.news.log.subscribe()
    }

    pub(crate) fn watch_run(&self, id: &RunId) -> watch::Receiver<()> {
        let mut runs = self.news.runs.lock().unwrap_or_else(PoisonError::into_inner);
        // Only when the table would grow, which keeps this cheap.
        if runs.len() == runs.capacity() {
            runs.retain(|_, news| !news.is_closed());
        }
        runs.entry(id.clone()).or_default().subscribe()
    }
}

pub(crate) struct Engine {
    term: Term,
    inbox: mpsc::Receiver<Input>,
    news: Arc<News>,
    prices: Prices,
    clock: Clock,
    metrics: Arc<Metrics>,
    /// `None` with SQLite, where the lock file is proof enough.
    proven_at: Option<Instant>,
}

impl Engine {
    pub(crate) fn new(
        scheduler: Scheduler,
        prices: Prices,
        clock: Clock,
        metrics: Arc<Metrics>,
        shared_store: bool,
    ) -> (Self, Handle) {
        let (sender, inbox) = mpsc::channel(INBOX);
        let news = Arc::<News>::default();
        let term = Term { scheduler, writes: Vec::new(), links: HashMap::new() };
        let proven_at = shared_store.then(Instant::now);
        (
            Self { term, inbox, news: news.clone(), prices, clock, metrics, proven_at },
            Handle { inbox: sender, news },
        )
    }

    /// Runs until `stop`, or until a commit fails. Memory is then ahead of the store, so the caller
    /// must begin a new term from the store.
    pub(crate) async fn run(
        mut self,
        writer: &mut Writer,
        stop: &CancellationToken,
    ) -> Result<(), StoreError> {
        let mut inputs = Vec::new();
        loop {
            self.term.scheduler.set_time(self.clock.now());
            let replies: Vec<_> = inputs.drain(..).filter_map(|input| self.apply(input)).collect();
            let committed = self.commit(writer).await;
            replies.into_iter().for_each(|reply| reply(committed.as_ref().copied()));
            if let Err(error) = committed {
                tracing::error!("cannot commit: {error}");
                if self.proven_at.is_none() {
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
        let timer = self.term.scheduler.next_timer().map_or(MAX_SLEEP, |at| at.since(self.clock.now()));
        let wake = Instant::now() + timer.min(MAX_SLEEP);
        self.proven_at.map_or(wake, |at| wake.min(at + PROOF_INTERVAL))
    }

    fn apply(&mut self, input: Input) -> Option<Reply> {
        match input {
            Input::Call(call) => return Some(call(Ok(&mut self.term))),
            Input::FromNode { node, link, .. } if !self.is_current(&node, link) => {}
            Input::FromNode { node, message: Some(message), .. } => {
                link::apply(&mut self.term.scheduler, &node, *message)
            }
            Input::FromNode { node, message: None, .. } => self.disconnect(&node),
        }
        None
    }

    fn is_current(&self, node: &NodeName, link: u64) -> bool {
        self.term.links.get(node).is_some_and(|current| current.id == link)
    }

    fn disconnect(&mut self, node: &NodeName) {
        self.term.links.remove(node);
        self.term.scheduler.handle_disconnect(node);
    }

    async fn commit(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        let batch = self.term.scheduler.advance();
        let mut statements = statements_for(&batch, self.term.scheduler.now());
        statements.append(&mut self.term.writes);
        let began = Instant::now();
        if !statements.is_empty() || self.proven_at.is_some_and(|at| began >= at + PROOF_INTERVAL) {
            writer.commit(statements).await?;
            self.proven_at = self.proven_at.and(Some(began));
            self.metrics.observe(&batch, began.elapsed());
        }
        self.announce(&batch);
        batch.effects.into_iter().for_each(|(node, effect)| self.send(&node, effect));
        Ok(())
    }

    fn announce(&self, batch: &Batch) {
        if !batch.events.is_empty() {
            self.news.log.send_replace(());
        }
        let watched = self.news.runs.lock().unwrap_or_else(PoisonError::into_inner);
        batch
            .runs
            .iter()
            .filter_map(|rows| watched.get(&rows.spec.id))
            .for_each(|news| news.send_replace(()));
    }

    /// Never waits for a node. One whose queue is full loses its stream, and reconciling repairs that.
    fn send(&mut self, node: &NodeName, effect: Effect) {
        let Some(link) = self.term.links.get_mut(node) else { return };
        // What was decided for an earlier stream of this node comes before the new one's welcome.
        if link.welcomed == (effect == Effect::Welcome) {
            return;
        }
        link.welcomed = true;
        let ends = effect == Effect::Disconnect;
        let message = link::message_for(&self.term.scheduler, &self.prices, effect);
        if ends || message.is_some_and(|message| link.outbox.try_send(message).is_err()) {
            self.disconnect(node);
        }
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
                    Input::FromNode { node, link, message } => {
                        if let Some(pb::link_request::Message::Heartbeat(beat)) = message.as_deref()
                            && self.is_current(&node, link)
                        {
                            self.send(&node, Effect::HeartbeatAck(beat.sequence));
                        }
                    }
                },
            }
        }
    }
}
