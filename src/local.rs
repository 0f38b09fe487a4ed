//! A controller and its nodes inside this process, joined by real gRPC on a private socket.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use remuda_common::binding::SHELL;
use remuda_common::config::Config;
use remuda_common::limits::NODE_SLOTS;
use remuda_common::transport::Endpoint;
use remuda_controller::{Controller, Database, Error, Listen, Options, StoreError};
use remuda_node_agent::provider::Providers;
use remuda_node_agent::{Node, NodeOptions};
use remuda_system::files::{create_private_folder, make_folder_private};
use remuda_system::local_socket::SocketFolder;

use crate::exit::{Failure, Result};

/// Both ends are in one process, so the lease matters only across a suspend.
const LEASE: Duration = Duration::from_mins(10);
pub(crate) const DEFAULT_SLOTS: u32 = 8;
const SHARED_SOCKET: &str = "socket";
const PRIVATE_SOCKET: &str = "brief.socket";
pub(crate) const STORE_FOLDER: &str = "local";

/// What the process is going to do with its controller.
pub(crate) struct Hosting {
    /// It runs turns, so other commands may join it. A brief one is not joined, and so can leave at once.
    pub shared: bool,
    pub nodes: Vec<&'static str>,
    pub slots: Option<u32>,
    pub http: Option<SocketAddr>,
}

impl Hosting {
    /// For a command that only reads the store.
    pub(crate) fn controller_only() -> Self {
        Self { shared: false, nodes: Vec::new(), slots: None, http: None }
    }

    /// With the node too, which holds the transcripts and any reports that the last host left.
    pub(crate) fn brief() -> Self {
        Self { nodes: vec!["local"], ..Self::controller_only() }
    }

    pub(crate) fn shared() -> Self {
        Self { shared: true, ..Self::brief() }
    }
}

/// The folder of the local store, which only its owner can enter.
pub(crate) struct Home {
    state_dir: PathBuf,
    sockets: SocketFolder,
}

impl Home {
    pub(crate) fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(STORE_FOLDER);
        let open = || {
            create_private_folder(&path)?;
            make_folder_private(&path)?;
            SocketFolder::open(&path)
        };
        let sockets = open().map_err(|cause| {
            Failure::usage(format!("cannot use {}: {cause}; choose another --state-dir", path.display()))
        })?;
        Ok(Self { state_dir: state_dir.to_owned(), sockets })
    }

    /// Where another process's controller would be.
    pub(crate) fn shared_endpoint(&self) -> Endpoint {
        Endpoint::unix(&self.sockets.socket(SHARED_SOCKET))
    }

    /// The id of that process, if a signal has stopped it.
    #[cfg(target_os = "linux")]
    pub(crate) async fn stopped_host(&self) -> Option<i32> {
        let socket = tokio::net::UnixStream::connect(self.sockets.socket(SHARED_SOCKET)).await.ok()?;
        let pid = socket.peer_cred().ok()?.pid()?;
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.contains("\nState:\tT").then_some(pid)
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) async fn stopped_host(&self) -> Option<i32> {
        None
    }
}

pub(crate) struct Host {
    pub endpoint: Endpoint,
    pub controller: Controller,
    nodes: Vec<Node>,
}

impl Host {
    /// `None` when another process holds the store.
    pub(crate) async fn start(home: &Home, config: &Config, hosting: &Hosting) -> Result<Option<Self>> {
        let store = home.state_dir.join(STORE_FOLDER);
        let socket = home.sockets.socket(if hosting.shared { SHARED_SOCKET } else { PRIVATE_SOCKET });
        let options = Options {
            database: Database::sqlite(store.join(Database::FILE_NAME)),
            listen: Listen::Local(socket.clone()),
            http: hosting.http,
            advertise: None,
            lease: LEASE,
            config: config.clone(),
        };
        let controller = match Controller::start(options).await {
            Err(Error::Store(StoreError::InUse(_))) => return Ok(None),
            started => started?,
        };
        // Always offered, since a command that joins later may ask for it. Each command decides for itself.
        let mut config = config.clone();
        config.bindings.entry(SHELL.to_owned()).or_default();
        config.node.transcripts = !config.node.declines_transcripts;
        // A brief host runs no turn, so a broken binding must not keep anyone from reading their runs.
        if !hosting.shared && Providers::new(&config.bindings, std::env::vars_os()).is_err() {
            config.bindings.clear();
        }
        let endpoint = Endpoint::unix(&socket);
        let slots = hosting.slots.or(config.node.slots).unwrap_or(DEFAULT_SLOTS).min(NODE_SLOTS);
        let mut nodes = Vec::new();
        for &name in &hosting.nodes {
            let folder = home.state_dir.join(format!("{name}-node"));
            let mut options =
                NodeOptions::new(name.to_owned(), endpoint.clone(), slots, folder, config.clone());
            options.local = true;
            options.hidden = vec![store.clone()];
            nodes.push(Node::start(options)?);
        }
        for node in &nodes {
            let mut connected = node.connected();
            tokio::select! {
                Ok(_) = connected.wait_for(|connected| *connected) => {}
                ended = node.ended() => ended?,
            }
        }
        Ok(Some(Self { endpoint, controller, nodes }))
    }

    /// Ends any turns, with their work saved, and then the controller.
    pub(crate) async fn stop(mut self) {
        for node in self.nodes.drain(..) {
            if let Err(error) = node.stop().await {
                tracing::warn!("{error}");
            }
        }
        self.controller.flush_webhooks().await;
        self.controller.stop();
        if let Err(error) = self.controller.stopped().await {
            tracing::warn!("{error}");
        }
    }
}
