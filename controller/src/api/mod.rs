//! The gRPC services. They validate, convert and ask the engine or the store; they decide nothing.

mod admin;
mod blobs;
mod client;
mod node;
mod report;
mod submit;
mod transcripts;
pub(crate) mod view;
mod watch;

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;

use remuda_common::limits::{MESSAGE_BYTES, REQUEST_BYTES};
use remuda_common::wire::Malformed;
use remuda_proto::v1::admin_service_server::AdminServiceServer;
use remuda_proto::v1::client_service_server::ClientServiceServer;
use remuda_proto::v1::node_service_server::NodeServiceServer;
use tokio::sync::{Mutex, MutexGuard, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Code, Response, Status};
use tonic_types::{ErrorDetails, StatusExt};
use tower::Layer;

use self::transcripts::Transcripts;
use crate::access::{Caller, Guard, GuardLayer, Tokens};
use crate::engine::{Clock, Handle};
use crate::scheduler::{Refusal, Run, Scheduler};
use crate::server::Shared;
use crate::store::{RunSummary, Store, StoreError};

const KEY_LOCKS: usize = 64;
/// A streamed reply runs this far ahead of its reader.
const STREAM_BUFFER: usize = 4;

pub(crate) type Service = Guard<Routes>;
type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = Pin<Box<dyn tokio_stream::Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub(crate) struct Api(Arc<Inner>);

pub(crate) struct Inner {
    shared: Arc<Shared>,
    engine: Handle,
    tokens: Arc<Tokens>,
    clock: Clock,
    /// The fingerprint that new tokens carry.
    pin: Option<String>,
    transcripts: Transcripts,
    /// For plans and tokens. A submission takes one of these before one of `idempotency_keys`.
    names: KeyLocks,
    idempotency_keys: KeyLocks,
}

/// Serialises requests that look something up by a key and then create it.
struct KeyLocks(RandomState, [Mutex<()>; KEY_LOCKS]);

impl KeyLocks {
    fn new() -> Self {
        Self(RandomState::new(), std::array::from_fn(|_| Mutex::default()))
    }

    async fn lock(&self, project: &str, key: Option<&str>) -> Option<MutexGuard<'_, ()>> {
        Some(self.1[self.0.hash_one((project, key?)) as usize % KEY_LOCKS].lock().await)
    }
}

impl std::ops::Deref for Api {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Api {
    pub(crate) fn new(
        shared: Arc<Shared>,
        engine: Handle,
        tokens: Arc<Tokens>,
        clock: Clock,
        pin: Option<String>,
    ) -> Self {
        let (names, idempotency_keys) = (KeyLocks::new(), KeyLocks::new());
        Self(Arc::new(Inner {
            shared,
            engine,
            tokens,
            clock,
            pin,
            transcripts: Transcripts::default(),
            names,
            idempotency_keys,
        }))
    }

    pub(crate) async fn into_service(self) -> Service {
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<ClientServiceServer<Self>>().await;
        health.set_serving::<AdminServiceServer<Self>>().await;
        health.set_serving::<NodeServiceServer<Self>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(remuda_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = Routes::new(health_service)
            .add_service(reflection().build_v1().expect("the descriptors are built in"))
            .add_service(reflection().build_v1alpha().expect("the descriptors are built in"))
            .add_service(ClientServiceServer::new(self.clone()).max_decoding_message_size(REQUEST_BYTES))
            .add_service(AdminServiceServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(NodeServiceServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES));
        GuardLayer(self.tokens.clone()).layer(routes.prepare())
    }

    fn store(&self) -> &Store {
        &self.shared.store
    }

    /// Another project's run looks the same as one that does not exist.
    async fn visible_run(&self, caller: &Caller, id: &str) -> Result<RunSummary, Status> {
        let found = self.store().run(id).await?.filter(|run| caller.sees(&run.spec.project));
        let shown: String = id.chars().take(40).collect();
        found.ok_or_else(|| {
            Status::not_found(format!("there is no run {shown:?}; `remuda status` lists them"))
        })
    }

    /// Looks at a run's steps: in memory while it is there, with the scheduler, and else in the store.
    async fn inspect<T: Send + 'static>(
        &self,
        run: &RunSummary,
        look: impl FnOnce(&Run, Option<&Scheduler>) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let id = run.spec.id.clone();
        let live = self.engine.call(move |term| match term.scheduler.run(&id) {
            Some(run) => Ok(look(run, Some(&term.scheduler))),
            None => Err(look),
        });
        match live.await? {
            Ok(seen) => Ok(seen),
            Err(look) => {
                let ended = self
                    .store()
                    .run(&run.spec.id)
                    .await?
                    .ok_or_else(|| Status::not_found("the run has expired"))?;
                Ok(look(&Run::stored(self.store().image(ended).await?), None))
            }
        }
    }
}

/// The sending end of a streamed reply.
struct Sink<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Sink<T> {
    async fn send(&self, item: T) -> Result<(), Status> {
        self.0.send(Ok(item)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }
}

/// Streams what `produce` sends, and drops it when the caller leaves.
fn stream<T, F>(produce: impl FnOnce(Sink<T>) -> F) -> Reply<Stream<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(STREAM_BUFFER);
    let producing = produce(Sink(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            produced = producing => if let Err(status) = produced {
                let _ = sender.send(Err(status)).await;
            },
        }
    });
    Ok(Response::new(Box::pin(ReceiverStream::new(receiver))))
}

/// Finishes `work` even if the caller leaves half-way, which would otherwise drop it and its locks.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    tokio::spawn(work)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable("the controller is stopping; try again")))
}

pub(crate) fn invalid(field: &str, problem: impl Into<String>) -> Status {
    malformed(Malformed::new(field, problem))
}

fn malformed(error: Malformed) -> Status {
    violation(&error.field, error.to_string())
}

/// For a message that names its place in the user's terms rather than by its field.
fn violation(field: &str, message: String) -> Status {
    Status::with_error_details(
        Code::InvalidArgument,
        &message,
        ErrorDetails::with_bad_request_violation(field, &message),
    )
}

fn page_size(requested: u32, default: usize, most: usize) -> usize {
    if requested == 0 { default } else { most.min(requested as usize) }
}

fn page_number<T: std::str::FromStr>(token: &str, first: T) -> Result<T, Status> {
    if token.is_empty() {
        Ok(first)
    } else {
        token.parse().map_err(|_| invalid("page_token", "is not one that this call gave"))
    }
}

/// Takes a page from `items`, which are in the order of their keys, and gives the token for the next.
fn page<T>(items: impl Iterator<Item = T>, size: usize, key: impl Fn(&T) -> String) -> (Vec<T>, String) {
    let mut items = items.peekable();
    let page: Vec<_> = items.by_ref().take(size).collect();
    let token = items.peek().and(page.last()).map(key).unwrap_or_default();
    (page, token)
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Ended | Refusal::WrongState(_) => Code::FailedPrecondition,
            Refusal::NotFound(_) => Code::NotFound,
            Refusal::Taken(_) => Code::AlreadyExists,
            Refusal::Full(_) => Code::ResourceExhausted,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::Full => Code::ResourceExhausted,
            StoreError::Unavailable(_) => Code::Unavailable,
            StoreError::Newer { .. } | StoreError::InUse(_) | StoreError::Unusable(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
