//! The four gRPC services. A handler checks what the caller may do, converts the request, asks `submission`,
//! the engine or the store, and converts the answer.

mod admin;
mod blobs;
mod client;
mod diffs;
mod node;
mod overview;
mod paging;
mod relay;
mod replies;
mod report;
mod run_search;
mod status;
mod steering;
mod transcripts;
mod watch;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::Config;
use remuda_common::limits::{MESSAGE_BYTES, NAME_RULE, REQUEST_BYTES, is_name};
use remuda_proto::v1::admin_service_server::AdminServiceServer;
use remuda_proto::v1::client_service_server::ClientServiceServer;
use remuda_proto::v1::node_service_server::NodeServiceServer;
use remuda_proto::v1::overview_service_server::OverviewServiceServer;
use tokio::sync::Mutex;
use tonic::Status;
use tonic::service::Routes;
use tower::Layer;

use self::diffs::Tickets;
use self::overview::SettledSpend;
use self::relay::Relay;
use self::replies::{Reply, Sink, Stream, run_to_completion, stream};
use crate::access::{Caller, Guard, GuardLayer, Tokens};
use crate::bad_request::invalid;
use crate::clock::Clock;
use crate::engine::Handle;
use crate::model::BatchKey;
use crate::scheduler::{Policy, Run, Scheduler};
use crate::store::{RunSummary, Store};
use crate::submission::Submissions;

pub(crate) type Service = Guard<Routes>;

/// All four services, for one term.
#[derive(Clone)]
pub(crate) struct Api(Arc<Inner>);

pub(crate) struct Inner {
    store: Arc<Store>,
    config: Arc<Config>,
    submissions: Submissions,
    /// A node's stream is closed after a silence as long as this.
    lease: Duration,
    engine: Handle,
    tokens: Arc<Tokens>,
    clock: Clock,
    /// The fingerprint that new tokens carry.
    pin: Option<String>,
    relay: Relay,
    tickets: Tickets,
    /// Held from looking a token up until its change has taken effect.
    token_changes: Mutex<()>,
    settled_spend: Mutex<SettledSpend>,
    /// Held while a graph is laid out, so that layouts take one core at most.
    layouts: Arc<Mutex<()>>,
    is_local: bool,
}

impl Deref for Api {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Api {
    pub(crate) fn new(
        store: Arc<Store>,
        config: Arc<Config>,
        policy: &Policy,
        engine: Handle,
        tokens: Arc<Tokens>,
        clock: Clock,
        pin: Option<String>,
    ) -> Self {
        Self(Arc::new(Inner {
            submissions: Submissions::new(store.clone(), config.clone(), policy.local, engine.clone(), clock),
            config,
            store,
            lease: policy.lease,
            engine,
            tokens,
            clock,
            pin,
            relay: Relay::default(),
            tickets: Tickets::default(),
            token_changes: Mutex::default(),
            settled_spend: Mutex::default(),
            layouts: Arc::default(),
            is_local: policy.local,
        }))
    }

    pub(crate) async fn into_service(self) -> Service {
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<ClientServiceServer<Self>>().await;
        health.set_serving::<AdminServiceServer<Self>>().await;
        health.set_serving::<NodeServiceServer<Self>>().await;
        health.set_serving::<OverviewServiceServer<Self>>().await;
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
            .add_service(OverviewServiceServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(NodeServiceServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES));
        GuardLayer(self.tokens.clone()).layer(routes.prepare())
    }

    /// The project that a request for something new means, if the caller may use it and the operator knows it.
    fn declared_project(&self, caller: &Caller, requested: &str) -> Result<String, Status> {
        let project = caller.project(requested)?;
        self.config.check_project(&project).map_err(|problem| invalid("project", problem))?;
        Ok(project)
    }

    fn batch_key(&self, caller: &Caller, project: &str, name: String) -> Result<BatchKey, Status> {
        if !is_name(&name) {
            return Err(invalid("batch", format!("is not valid: {NAME_RULE}")));
        }
        Ok(BatchKey { project: self.declared_project(caller, project)?, name })
    }

    async fn visible_run(&self, caller: &Caller, id: &str) -> Result<RunSummary, Status> {
        Ok(caller.visible_run(&self.store, id).await?)
    }

    /// Empty if no run goes on from this one.
    async fn next_run_id(&self, run: &RunSummary) -> Result<String, Status> {
        Ok(self.store.next_run(run).await?.map(|next| next.spec.id.to_string()).unwrap_or_default())
    }

    /// Looks at a run's steps: in memory while it is there, with the scheduler, and else in the store.
    async fn inspect<T: Send + 'static>(
        &self,
        run: &RunSummary,
        look: impl FnOnce(&Run, Option<&Scheduler>) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let id = run.spec.id.clone();
        // `look` is handed back unused when the run is not in memory.
        let live = self.engine.read(move |scheduler| match scheduler.run(&id) {
            Some(run) => Ok(look(run, Some(scheduler))),
            None => Err(look),
        });
        match live.await? {
            Ok(seen) => Ok(seen),
            Err(look) => {
                // Read again, since it may have ended after `run` was read.
                let ended = self.store.run(&run.spec.id).await?;
                let ended = ended.ok_or_else(|| Status::not_found("the run has expired"))?;
                Ok(look(&Run::stored(self.store.image(ended).await?), None))
            }
        }
    }
}
