//! A running node agent.

mod driver;
mod inquiries;
mod secrets;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use remuda_common::config::{Config, WorkspaceConfig};
use remuda_common::limits::{NAME_RULE, NODE_SLOTS, is_name};
use remuda_common::transport::Endpoint;
use remuda_common::wire;
use remuda_proto::v1 as pb;
use remuda_system::files::create_private_folder;
use remuda_system::paths::RealPath;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::driver::Driver;
use crate::attempt::{Abandoned, CheckLocks, Services};
use crate::exec::self_test::FIX as SELF_TEST_FIX;
use crate::exec::{Containment, Runner, RunnerSettings};
use crate::link::Link;
use crate::provider::Providers;
use crate::random::random_token;
use crate::spool::{Left, Spool};
use crate::transfer::Transfer;
use crate::turn::Supervisor;
use crate::workspace::{Policy, Workspaces};

const EVENTS: usize = 1024;
const SWEEP_INTERVAL: Duration = Duration::from_mins(10);

pub struct NodeOptions {
    pub name: String,
    pub endpoint: Endpoint,
    pub slots: u32,
    /// Labels to add to those in `config`.
    pub labels: BTreeMap<String, String>,
    /// The folder for this node's own state. It is locked while the node runs.
    pub state_dir: PathBuf,
    /// The configuration that the node's operator wrote.
    pub config: Config,
    /// The node of a local run: it may use the submitter's paths and, unless `config` lists some, any URL.
    pub local: bool,
    /// What a turn may not read besides the spool, such as the token's file.
    pub hidden: Vec<PathBuf>,
    /// The node's own environment.
    pub environment: Vec<(OsString, OsString)>,
}

impl NodeOptions {
    /// A fleet node with this process's environment.
    pub fn new(name: String, endpoint: Endpoint, slots: u32, state_dir: PathBuf, config: Config) -> Self {
        let labels = BTreeMap::new();
        let hidden = Vec::new();
        let environment = std::env::vars_os().collect();
        Self { name, endpoint, slots, labels, state_dir, config, local: false, hidden, environment }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NodeError {
    /// The options, the configuration, the host or the state directory will not do.
    #[error("{0}")]
    Unusable(String),
    #[error("another node agent is using {}; stop it, or give this one its own --state-dir", .0.display())]
    Locked(PathBuf),
    #[error("the controller at {controller} refused this node: {reason}")]
    Refused { controller: String, reason: String },
    #[error("the node agent failed; start it again, and it reports what it was running")]
    Crashed,
}

fn unusable(error: impl ToString) -> NodeError {
    NodeError::Unusable(error.to_string())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Run,
    Drain,
    Stop,
}

/// Dropping it stops the node, without waiting.
pub struct Node {
    mode: watch::Sender<Mode>,
    connected: watch::Receiver<bool>,
    outcome: watch::Receiver<Option<Result<(), NodeError>>>,
}

impl Node {
    /// Locks the state directory, recovers the spool and starts dialling. Call it inside a Tokio
    /// runtime, in a program that has called [`crate::shim::enter`].
    pub fn start(options: NodeOptions) -> Result<Self, NodeError> {
        if !is_name(&options.name) {
            return Err(unusable(format!("{:?} cannot name a node; {NAME_RULE}", options.name)));
        } else if !(1..=NODE_SLOTS).contains(&options.slots) {
            return Err(unusable(format!("a node has from 1 to {NODE_SLOTS} slots, not {}", options.slots)));
        }
        let config = &options.config;
        let providers =
            Arc::new(Providers::new(&config.bindings, options.environment.clone()).map_err(unusable)?);
        let cannot_use =
            |error: io::Error| unusable(format!("cannot use {}: {error}", options.state_dir.display()));
        let (state_dir, lock) = open_state_dir(&options.state_dir).map_err(cannot_use)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => NodeError::Locked(state_dir.clone()),
            TryLockError::Error(error) => cannot_use(error),
        })?;
        let (spool, left) = Spool::open(&state_dir.join("spool")).map_err(unusable)?;

        let settings = RunnerSettings {
            secrets: secrets::of_node(&options, &state_dir, providers.node_environment()),
            transcripts: config.node.transcripts,
            ..RunnerSettings::new(providers.node_environment().clone(), state_dir.clone())
        };
        let runner = Arc::new(Runner::new(settings).map_err(unusable)?);
        runner.test_self_once(&state_dir).map_err(|failed| {
            unusable(format!(
                "this host cannot be a node, since it fails the self-test: {failed}; {SELF_TEST_FIX}"
            ))
        })?;
        let mut policy =
            Policy { repositories: config.node.repositories.clone(), local_paths: options.local };
        if options.local && policy.repositories.is_empty() {
            policy.repositories.push("*".to_owned());
        }
        let hello = pb::Hello {
            secret: spool.secret().to_owned(),
            incarnation: random_token().map_err(unusable)?,
            offers: providers.offers().into_iter().map(Into::into).collect(),
            containment: runner.containment().names().into_iter().map(str::to_owned).collect(),
            ..introduction(&options, &policy, runner.containment())
        };
        let temporary = providers.node_environment().temporary_folder();
        let (shared_folder, workspace_config) = match options.local {
            // A local command puts its own `[workspace]` in each request.
            true => (None, WorkspaceConfig::default()),
            false => (Some(temporary), config.workspace.clone()),
        };
        let (events, inbox) = mpsc::channel(EVENTS);
        let services = Arc::new(Services {
            workspaces: Workspaces::new(&state_dir, runner.clone(), policy).map_err(cannot_use)?,
            transfer: Transfer::new(options.endpoint.connect(), spool.secret().to_owned()),
            check_locks: CheckLocks::new(&state_dir, shared_folder, options.endpoint.to_string()),
            workspace_config,
            node_config: config.node.clone(),
            prices: config.price_list(),
            closing: CancellationToken::new(),
            supervisor: Supervisor::new(runner.clone(), &state_dir),
            providers: providers.clone(),
            runner,
            spool,
            events,
        });

        // Before the first sweep or assignment can take their slots.
        let abandoned: HashMap<_, _> =
            left.iter().filter_map(|left| reclaim(&services.workspaces, left)).collect();
        let (link, first) = Link::new(hello, left.into_iter().map(|left| left.recovered).collect());
        let mode = watch::Sender::new(Mode::Run);
        let connected = watch::Sender::new(false);
        let outcome = watch::Sender::new(None);
        let modes = mode.subscribe();
        let retention = config.node.retention;
        let node = Self { mode, connected: connected.subscribe(), outcome: outcome.subscribe() };
        let sweeper = AbortOnDropHandle::new(tokio::spawn(sweep(services.clone(), retention)));
        let driver = Driver::new(link, options.endpoint, services, inbox, abandoned, connected);
        tokio::spawn(async move {
            let result = driver.run(first, modes).await;
            drop(sweeper);
            // A child between fork and exec shares the lock, so closing the file may not release it.
            let _ = lock.unlock();
            outcome.send_replace(Some(result));
        });
        Ok(node)
    }

    /// Whether the controller has welcomed the node on its current connection.
    pub fn connected(&self) -> watch::Receiver<bool> {
        self.connected.clone()
    }

    /// Takes no more work, and ends once what is running has been reported. Cancel safe.
    pub async fn drain(&self) -> Result<(), NodeError> {
        self.end(Mode::Drain).await
    }

    /// Ends every turn now, saves its work, and reports it if the link is up. Cancel safe.
    pub async fn stop(&self) -> Result<(), NodeError> {
        self.end(Mode::Stop).await
    }

    /// Waits for the node to end, as it does by itself when the controller refuses it. Cancel safe.
    pub async fn ended(&self) -> Result<(), NodeError> {
        let mut outcome = self.outcome.clone();
        let ended = outcome.wait_for(Option::is_some).await;
        ended.ok().and_then(|outcome| outcome.clone()).unwrap_or(Err(NodeError::Crashed))
    }

    async fn end(&self, how: Mode) -> Result<(), NodeError> {
        self.mode.send_modify(|mode| *mode = how.max(*mode));
        self.ended().await
    }
}

/// The directory's canonical path, and its lock file.
fn open_state_dir(path: &Path) -> io::Result<(PathBuf, File)> {
    create_private_folder(path)?;
    Ok((
        path.real_path()?,
        File::options().read(true).append(true).create(true).open(path.join("node.lock"))?,
    ))
}

fn introduction(options: &NodeOptions, policy: &Policy, containment: &Containment) -> pb::Hello {
    let capabilities = [
        (wire::REMOTE_REPOSITORY, !policy.repositories.is_empty()),
        (wire::LOCAL_PATHS, policy.local_paths),
        (wire::WORKSPACE_RULES, true),
        (wire::PLAN_MARKS, true),
        (wire::STEERING, true),
        (wire::SANDBOX, containment.sandbox.is_ok()),
    ];
    pb::Hello {
        name: options.name.clone(),
        min_protocol: *wire::PROTOCOLS.start(),
        max_protocol: *wire::PROTOCOLS.end(),
        capabilities: capabilities
            .into_iter()
            .filter(|&(_, given)| given)
            .map(|(name, _)| name.to_owned())
            .collect(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        system: std::env::consts::OS.to_owned(),
        slots: options.slots,
        labels: options.config.node.labels.clone().into_iter().chain(options.labels.clone()).collect(),
        projects: options.config.node.projects.clone(),
        repositories: policy.repositories.clone(),
        ..Default::default()
    }
}

fn reclaim(workspaces: &Workspaces, left: &Left) -> Option<(String, Abandoned)> {
    let attempt_id = &left.recovered.attempt_id;
    Some((attempt_id.clone(), Abandoned::find(workspaces, attempt_id, left.assignment.as_ref()?)?))
}

async fn sweep(services: Arc<Services>, retention: Duration) {
    loop {
        let services = services.clone();
        let sweep = tokio::task::spawn_blocking(move || {
            services.workspaces.sweep(retention);
            services.runner.sweep(retention);
            services.supervisor.sweep();
        });
        let _ = sweep.await;
        tokio::time::sleep(SWEEP_INTERVAL.min(retention.max(Duration::from_secs(1)))).await;
    }
}
