//! Starts and stops a controller: checks its options, binds its ports, and puts the other modules together.

mod leadership;
mod listener;
#[cfg(target_os = "linux")]
mod own_turns;
mod retention;
mod token_uses;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::Config;
use remuda_common::transport::tls::TlsError;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::leadership::Candidate;
use self::listener::Listener;
use crate::access::{Certificates, TlsOptions, new_secret};
use crate::http::{Port, Screen};
use crate::metrics::Metrics;
use crate::role::ControllerRole;
use crate::store::{Addresses, Database, Store, StoreError};
use crate::webhooks::Webhooks;

const MIN_LEASE: Duration = Duration::from_secs(1);
/// Below this, a token could be guessed.
const MIN_TOKEN_BYTES: usize = 16;

pub struct Options {
    pub database: Database,
    pub listen: Listen,
    /// For probes, metrics and the dashboard.
    pub http: Option<SocketAddr>,
    /// The host at which standbys reach this controller.
    pub advertise: Option<String>,
    pub lease: Duration,
    pub config: Config,
}

pub enum Listen {
    /// A user's own controller, on a socket in a folder that only they can enter.
    Local(PathBuf),
    /// Plain HTTP/2 and no tokens, on a loopback address.
    Insecure(SocketAddr),
    Secure {
        address: SocketAddr,
        tls: TlsOptions,
        /// Tokens that the operator made, for a deployment that cannot read printed ones.
        admin_token: Option<String>,
        node_token: Option<String>,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Options(String),
    #[error("cannot listen on {address}: {cause}; choose another address, or stop what is there")]
    Listen { address: String, cause: io::Error },
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Tls(#[from] TlsError),
}

/// What a controller hands out when it takes the lead.
#[derive(Clone, Default)]
pub struct Credentials {
    /// Its own CA, for clients that cannot use a token's fingerprint.
    pub ca_pem: Option<String>,
    /// The administrator's token and the nodes', made on the very first start and shown only then.
    pub first_tokens: Option<(String, String)>,
}

/// Stops when dropped.
pub struct Controller {
    webhooks: Arc<Webhooks>,
    credentials: watch::Sender<Option<Credentials>>,
    dashboard_key: Option<String>,
    address: Option<SocketAddr>,
    http_address: Option<SocketAddr>,
    task: JoinHandle<Result<(), Error>>,
    stop: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Controller {
    /// Returns once it listens and, with SQLite, leads. With PostgreSQL it goes on trying to.
    pub async fn start(options: Options) -> Result<Self, Error> {
        check(&options)?;
        let store = Arc::new(Store::new(options.database.clone()));
        // The lock comes before the socket, so that a second controller cannot replace the first's.
        let writer =
            if store.is_shared() { None } else { store.elect(&Addresses::default()).await?.writer() };
        let listener = Listener::bind(&options.listen).await?;
        let http = options.http.map(listener::bind_tcp).transpose()?;
        let address = listener.address();
        let http_address = http.as_ref().and_then(|http| http.local_addr().ok());
        let reachable = |address: Option<SocketAddr>| match (address, &options.advertise) {
            (Some(address), Some(host)) => remuda_common::transport::authority(host, address.port()),
            (address, _) => address.map(|address| address.to_string()).unwrap_or_default(),
        };
        let addresses = Addresses { grpc: reachable(address), http: reachable(http_address) };
        let Options { listen, lease, config, database, .. } = options;
        let dashboard_key = matches!(listen, Listen::Local(_)).then(|| new_secret(None));
        let role = watch::Sender::new(ControllerRole::Undecided);
        let credentials = watch::Sender::new(None);
        let stop = CancellationToken::new();
        let metrics = Arc::<Metrics>::default();
        let webhooks = Arc::new(Webhooks::new(&config, store.clone()));

        tokio::spawn(listener.serve(role.subscribe(), stop.clone()));
        if let Some(http) = http {
            let screen = Screen {
                has_tokens: matches!(listen, Listen::Secure { .. }),
                dashboard_key: dashboard_key.clone(),
                needs_certificate: matches!(&listen, Listen::Secure { tls, .. } if tls.client_ca.is_some()),
            };
            let port = Port { role: role.subscribe(), metrics: metrics.clone(), screen };
            tokio::spawn(crate::http::serve(http, port, stop.clone()));
        }
        let candidate = Candidate {
            listen,
            lease,
            store_path: database.file().unwrap_or_default().to_string_lossy().into_owned(),
            config: Arc::new(config),
            store: store.clone(),
            metrics,
            webhooks: webhooks.clone(),
            addresses,
            role: role.clone(),
            credentials: credentials.clone(),
            stop: stop.clone(),
        };
        let mut controller = Self {
            webhooks,
            credentials,
            dashboard_key,
            address,
            http_address,
            task: tokio::spawn(candidate.campaign(writer)),
            _stop_on_drop: stop.clone().drop_guard(),
            stop,
        };
        if !store.is_shared() {
            let mut roles = role.subscribe();
            tokio::select! {
                _ = roles.wait_for(|role| matches!(role, ControllerRole::Leader(_))) => {}
                stopped = controller.stopped() => stopped?,
            }
        }
        Ok(controller)
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// The link to show the user. A local controller's holds the key to its dashboard.
    pub fn dashboard_url(&self) -> Option<String> {
        let key = self.dashboard_key.as_ref().map(|key| format!("#key={key}")).unwrap_or_default();
        self.http_address.map(|address| format!("http://{address}/{key}"))
    }

    /// Completes when this controller first leads.
    pub fn credentials(&self) -> impl Future<Output = Credentials> + use<> {
        let mut credentials = self.credentials.subscribe();
        async move {
            let found = credentials.wait_for(Option::is_some).await;
            found.ok().and_then(|found| found.clone()).unwrap_or_default()
        }
    }

    /// Gives webhooks a moment to take the last events. For a controller that has no successor.
    pub async fn flush_webhooks(&self) {
        self.webhooks.flush().await;
    }

    /// Hands over: ends every stream and gives up the lead, and touches no turn.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Completes once, after [`Self::stop`] or on an error that trying again cannot mend.
    pub async fn stopped(&mut self) -> Result<(), Error> {
        (&mut self.task)
            .await
            .unwrap_or_else(|_| Err(Error::Options("the controller stopped unexpectedly".into())))
    }
}

fn check(options: &Options) -> Result<(), Error> {
    let refuse = |message: String| Err(Error::Options(message));
    if options.lease < MIN_LEASE {
        return refuse("--lease must be at least 1s".into());
    }
    let exposed = |address: &SocketAddr| !address.ip().is_loopback();
    match &options.listen {
        Listen::Insecure(address) if exposed(address) => refuse(format!(
            "--insecure is for loopback addresses only, and {address} is not one; drop it to use TLS and tokens"
        )),
        Listen::Insecure(_) | Listen::Local(_) if options.http.as_ref().is_some_and(exposed) => {
            refuse("without tokens, --http must be a loopback address".into())
        }
        Listen::Secure { admin_token, node_token, .. }
            if admin_token.iter().chain(node_token).any(|t| t.len() < MIN_TOKEN_BYTES) =>
        {
            refuse(format!("a given token needs at least {MIN_TOKEN_BYTES} characters"))
        }
        Listen::Secure { admin_token: Some(admin), node_token: Some(node), .. } if admin == node => {
            refuse("the admin and node tokens must differ".into())
        }
        Listen::Secure { tls, .. } if tls.identity.is_some() => {
            Ok(Certificates::new(tls.clone(), None).map(drop)?)
        }
        _ => Ok(()),
    }
}
