//! How the services reach the engine's loop. A call is answered only once what it changed or saw is committed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;
use tokio::sync::{mpsc, oneshot, watch};

use super::{Input, Reply, State, StreamId};
use crate::model::{Event, NodeName, RunId};
use crate::scheduler::{Batch, Hello, Refusal, Scheduler};
use crate::store::{Statement, StoreError};

/// Why the engine did not carry out a call, or cannot say that it did.
#[derive(Debug, thiserror::Error)]
pub(crate) enum EngineError {
    #[error("the controller is handing over; try again")]
    TermOver,
    #[error(transparent)]
    Store(#[from] StoreError),
}

#[derive(Clone)]
pub(crate) struct Handle {
    inbox: mpsc::Sender<Input>,
    watchers: Arc<Watchers>,
}

impl Handle {
    pub(super) fn new(inbox: mpsc::Sender<Input>, watchers: Arc<Watchers>) -> Self {
        Self { inbox, watchers }
    }

    /// Looks at the scheduler. The loop waits for `look`, so it must be quick.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Scheduler) -> T + Send + 'static,
    ) -> Result<T, EngineError> {
        self.call(|state| look(state.term.scheduler())).await
    }

    pub(crate) async fn command<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T, EngineError> {
        self.call(|state| command(state.term.scheduler_mut())).await
    }

    /// Commits rows that are not the scheduler's.
    pub(crate) async fn store(&self, rows: Vec<Statement>) -> Result<(), EngineError> {
        self.call(|state| state.rows.extend(rows)).await
    }

    /// Commits a row and the event that tells of it in one transaction.
    pub(crate) async fn store_with_event(&self, row: Statement, event: Event) -> Result<(), EngineError> {
        self.call(|state| {
            state.rows.push(row);
            state.term.scheduler_mut().record(event);
        })
        .await
    }

    /// Sends a message that is no effect of the scheduler's. False when the node cannot be sent it now.
    pub(crate) async fn send_to(
        &self,
        node: NodeName,
        message: pb::LinkResponse,
    ) -> Result<bool, EngineError> {
        self.call(move |state| match state.term.welcomed_stream(&node) {
            Some(stream) => state.try_send(&stream, Box::new(message)),
            None => false,
        })
        .await
    }

    /// Opens a node's control stream. The engine drops `outbox` to close it.
    pub(crate) async fn connect(
        &self,
        hello: Hello,
        outbox: super::Outbox,
    ) -> Result<Result<StreamId, Refusal>, EngineError> {
        self.call(|state| state.connect(hello, outbox)).await
    }

    /// Passes on a node's message, and does not wait for a commit.
    pub(crate) async fn forward(&self, stream: StreamId, message: Message) -> Result<(), EngineError> {
        self.enqueue(Input::Message(stream, Box::new(message))).await
    }

    pub(crate) async fn disconnect(&self, stream: StreamId) -> Result<(), EngineError> {
        self.enqueue(Input::StreamEnded(stream)).await
    }

    /// Changes whenever events have been added to the log.
    pub(crate) fn watch_log(&self) -> watch::Receiver<()> {
        self.watchers.log.subscribe()
    }

    /// Changes whenever rows of the run have been committed.
    pub(crate) fn watch_run(&self, id: &RunId) -> watch::Receiver<()> {
        let mut runs = self.watchers.runs.lock().unwrap_or_else(PoisonError::into_inner);
        // Dropping the entries that nobody watches takes a scan, so it is done only when the map is full.
        if runs.len() == runs.capacity() {
            runs.retain(|_, sender| !sender.is_closed());
        }
        runs.entry(id.clone()).or_default().subscribe()
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, EngineError> {
        let (reply, replied) = oneshot::channel::<Result<T, StoreError>>();
        let call = move |state: Result<&mut State, &StoreError>| -> Reply {
            let outcome = state.map(work).map_err(Clone::clone);
            Box::new(move |commit| _ = reply.send(commit.map_err(Clone::clone).and(outcome)))
        };
        self.enqueue(Input::Call(Box::new(call))).await?;
        Ok(replied.await.map_err(|_| EngineError::TermOver)??)
    }

    async fn enqueue(&self, input: Input) -> Result<(), EngineError> {
        self.inbox.send(input).await.map_err(|_| EngineError::TermOver)
    }
}

/// The readers of the event log. They are only woken, and read from the store, so a slow one delays nothing.
#[derive(Default)]
pub(super) struct Watchers {
    log: watch::Sender<()>,
    runs: Mutex<HashMap<RunId, watch::Sender<()>>>,
}

impl Watchers {
    pub(super) fn wake(&self, committed: &Batch) {
        if !committed.events.is_empty() {
            self.log.send_replace(());
        }
        let runs = self.runs.lock().unwrap_or_else(PoisonError::into_inner);
        for sender in committed.runs.iter().filter_map(|rows| runs.get(&rows.spec.id)) {
            sender.send_replace(());
        }
    }
}
