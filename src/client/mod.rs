//! A command's connection to its controller: a fleet's, another process's, or its own.

mod caller;
mod content;
mod queries;

use std::time::Duration;

use remuda_common::config::Config;
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::transport::{self, Connection, Endpoint};
use remuda_proto::v1 as pb;
use remuda_proto::v1::admin_service_client::AdminServiceClient;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Response, Status};

use crate::exit::{Failure, Result};
use crate::local::{Home, Host, Hosting};
use crate::settings::Settings;

/// How long a controller that was reached may then be away: a restart, a failover, an upgrade.
const OUTAGE_TIMEOUT: Duration = Duration::from_mins(5);
/// How long another process may take to start or stop on the local store.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a step's command, which its own run's host never answers.
const STEP_HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(15);
/// How often a local process that does not answer is looked at, to see whether it has been stopped.
const STOPPED_POLL: Duration = Duration::from_secs(1);
const LOCAL_POLL: Duration = Duration::from_millis(25);
const FLEET_POLL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Services {
    pub client: ClientServiceClient<Connection>,
    pub admin: AdminServiceClient<Connection>,
}

impl Services {
    fn new(endpoint: &Endpoint) -> Self {
        let connection = endpoint.connect();
        Self {
            client: ClientServiceClient::new(connection.clone()).max_decoding_message_size(2 * MESSAGE_BYTES),
            admin: AdminServiceClient::new(connection),
        }
    }

    pub(crate) async fn server_info(mut self) -> std::result::Result<pb::GetServerInfoResponse, Status> {
        let answer =
            timeout(FIRST_CONTACT_TIMEOUT, self.admin.get_server_info(pb::GetServerInfoRequest {})).await;
        Ok(answer.map_err(|_| Status::unavailable("it does not answer"))??.into_inner())
    }
}

/// Whether the connection broke, rather than the controller saying no.
fn is_outage(status: &Status) -> bool {
    let from_transport = std::error::Error::source(status).is_some();
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
        || (status.code() == Code::Internal && from_transport)
}

pub(crate) struct Client {
    services: Services,
    peer: Peer,
    /// When the controller was first found missing, if it has not answered since.
    outage: Option<Instant>,
    pub project: String,
}

/// Where the controller is. A local one is another process's while `host` is `None`.
enum Peer {
    Fleet(Endpoint),
    Local { home: Home, config: Box<Config>, hosting: Hosting, host: Option<Box<Host>> },
}

impl Client {
    /// `hosting` is used when there is no fleet and no other local process.
    pub(crate) async fn open(settings: &Settings, hosting: Hosting) -> Result<Self> {
        let project = settings.project();
        let Some(endpoint) = settings.endpoint()? else {
            let home = Home::open(&settings.state_dir()?).map_err(explain_to_a_step)?;
            let (services, host) =
                find_or_host(&home, &settings.config, &hosting).await.map_err(explain_to_a_step)?;
            let peer = Peer::Local { home, config: Box::new(settings.config.clone()), hosting, host };
            return Ok(Self { services, peer, outage: None, project });
        };
        let services = Services::new(&endpoint);
        match services.clone().server_info().await {
            Ok(_) => Ok(Self { services, peer: Peer::Fleet(endpoint), outage: None, project }),
            Err(status) if is_outage(&status) => Err(cannot_reach(&endpoint, &status)),
            Err(status) => Err(status.into()),
        }
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.peer, Peer::Local { .. })
    }

    /// This process's own controller, if it has one.
    pub(crate) fn host(&self) -> Option<&Host> {
        match &self.peer {
            Peer::Local { host, .. } => host.as_deref(),
            Peer::Fleet(_) => None,
        }
    }

    pub(crate) fn services(&self) -> Services {
        self.services.clone()
    }

    /// Makes a call, and again if the connection breaks. Every call of the API may be repeated.
    pub(crate) async fn call<T>(
        &mut self,
        mut call: impl AsyncFnMut(&mut Services) -> std::result::Result<T, Status>,
    ) -> Result<T> {
        loop {
            match call(&mut self.services).await {
                Err(status) => self.recover(status).await?,
                Ok(answer) => {
                    self.outage = None;
                    return Ok(answer);
                }
            }
        }
    }

    /// As [`Self::call`], for a call that is one RPC. Gives its message.
    pub(crate) async fn ask<T>(
        &mut self,
        call: impl AsyncFnMut(&mut Services) -> std::result::Result<Response<T>, Status>,
    ) -> Result<T> {
        self.call(call).await.map(Response::into_inner)
    }

    /// Gets ready to try again after `status`, or gives up with it.
    pub(crate) async fn recover(&mut self, status: Status) -> Result<()> {
        if let (Code::Unauthenticated, Peer::Fleet(endpoint)) = (status.code(), &self.peer)
            && endpoint.reload_token()
        {
            return Ok(());
        }
        if !is_outage(&status) {
            return Err(status.into());
        }
        let first = self.outage.is_none();
        let waited = self.outage.get_or_insert_with(Instant::now).elapsed();
        match &mut self.peer {
            Peer::Fleet(endpoint) if waited > OUTAGE_TIMEOUT => {
                return Err(cannot_reach(endpoint, &status));
            }
            Peer::Fleet(endpoint) => {
                if first {
                    crate::output::note(format_args!("lost the controller at {endpoint}; trying again"));
                }
                sleep(FLEET_POLL).await;
                self.services = Services::new(endpoint);
            }
            Peer::Local { .. } if waited > HANDOVER_TIMEOUT => return Err(status.into()),
            Peer::Local { host: Some(_), .. } => sleep(FLEET_POLL).await,
            // The process that hosted has gone, so this one takes over.
            Peer::Local { home, config, hosting, host } => {
                (self.services, *host) = find_or_host(home, config, hosting).await?
            }
        }
        Ok(())
    }

    /// Notes that a stream is flowing again.
    pub(crate) fn recovered(&mut self) {
        self.outage = None;
    }

    /// From here on, a controller that this process hosts has no node, and so can start no turn.
    pub(crate) async fn go_on_without_nodes(&mut self) {
        self.stop_hosting().await;
        if let Peer::Local { hosting, .. } = &mut self.peer {
            hosting.nodes.clear();
        }
    }

    /// Stops this process's controller and turns. A later call finds or starts a brief one.
    pub(crate) async fn stop_hosting(&mut self) {
        if let Peer::Local { host, hosting, home, .. } = &mut self.peer {
            *hosting = Hosting { nodes: hosting.nodes.clone(), ..Hosting::controller_only() };
            self.services = Services::new(&home.shared_endpoint());
            if let Some(host) = host.take() {
                host.stop().await;
            }
        }
    }
}

fn cannot_reach(endpoint: &Endpoint, status: &Status) -> Failure {
    let cause = transport::describe(status);
    Failure::unreachable(format!(
        "cannot reach the controller at {endpoint}: {cause}; check that it runs, and the URL and its scheme"
    ))
}

async fn find_or_host(
    home: &Home,
    config: &Config,
    hosting: &Hosting,
) -> Result<(Services, Option<Box<Host>>)> {
    let deadline = Instant::now() + if is_in_a_step() { STEP_HANDOVER_TIMEOUT } else { HANDOVER_TIMEOUT };
    while Instant::now() < deadline {
        let host = Host::start(home, config, hosting).await?.map(Box::new);
        let endpoint = host.as_ref().map_or_else(|| home.shared_endpoint(), |host| host.endpoint.clone());
        let mut services = Services::new(&endpoint);
        // A new host first settles the attempts that the last one left. Another's must have its node.
        loop {
            let listing = services.admin.list_nodes(pb::ListNodesRequest::default());
            let listed = match host {
                Some(_) => listing.await,
                None => unless_stopped(home, listing).await?,
            };
            let Ok(listed) = listed else { break };
            let nodes = &listed.get_ref().nodes;
            let ready = match &host {
                Some(_) => hosting.nodes.is_empty() || nodes.iter().all(|node| node.running_attempts == 0),
                None => nodes
                    .iter()
                    .any(|node| !matches!(node.state(), pb::NodeState::Silent | pb::NodeState::Offline)),
            };
            if ready || Instant::now() > deadline {
                return Ok((services, host));
            }
            sleep(LOCAL_POLL).await;
        }
        if let Some(host) = host {
            host.stop().await;
        }
        sleep(LOCAL_POLL).await;
    }
    Err(Failure::unreachable(
        "another remuda holds the state directory and does not answer; stop it, or use another --state-dir",
    ))
}

/// Waits for an answer from another process that has accepted the connection.
async fn unless_stopped<T>(home: &Home, answer: impl Future<Output = T>) -> Result<T> {
    let mut answer = std::pin::pin!(answer);
    loop {
        if let Ok(answer) = timeout(STOPPED_POLL, &mut answer).await {
            return Ok(answer);
        }
        if let Some(pid) = home.stopped_host().await {
            return Err(Failure::unreachable(format!(
                "the remuda that holds the state directory is stopped, as by Ctrl-Z; let it go on with `fg` in \
                 its terminal, or `kill -CONT {pid}`"
            )));
        }
    }
}

fn is_in_a_step() -> bool {
    std::env::var_os("REMUDA_RUN_ID").is_some()
}

/// To a step's command, the store of the run that it belongs to looks missing or broken.
fn explain_to_a_step(mut failure: Failure) -> Failure {
    if is_in_a_step() {
        failure.message = format!(
            "a step cannot use the Remuda that runs it, whose state is closed to it.\nThe cause was: {}",
            failure.message
        );
    }
    failure
}
