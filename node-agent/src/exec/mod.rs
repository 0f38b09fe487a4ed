//! Running a process so that it cannot hang, outlive or exhaust the node.
//!
//! This layer knows nothing of providers, git or money. It is given a [`Job`] and an [`Isolation`],
//! and gives back output and an [`Outcome`]. The files in this folder are its portable face.
//!
//! Everything that depends on the operating system is in the module that is imported as `system`: `linux`, `macos`
//! or `windows`, which have the same exports. Each runs every process under a [`shim`] of its own. Another way to
//! isolate a process is a field of [`Isolation`], which each system turns into its own mechanism.
//!
//! `relay`, `tracking` and `command_line` hold the logic of macOS and Windows apart from their system calls, so
//! Linux's tests run them too.

mod cancel;
mod command;
#[cfg(any(test, windows))]
mod command_line;
mod containment;
mod environment;
mod feed;
mod isolation;
mod job;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox to serve"))]
mod network;
mod outcome;
mod process;
#[cfg(any(test, not(target_os = "linux")))]
mod relay;
mod scratch;
pub(crate) mod self_test;
mod shim;
#[cfg(any(test, target_os = "macos"))]
mod tracking;
mod transcripts;
#[cfg(unix)]
mod unix;
pub(crate) mod untrusted_file;
mod watchdog;
#[cfg(windows)]
mod windows;

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
compile_error!("Remuda runs on Linux, macOS and Windows");

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_system::files::create_private_folder;

pub(crate) use self::cancel::CancelScope;
pub(crate) use self::command::{Capture, Command, CommandReport};
pub(crate) use self::containment::Containment;
pub(crate) use self::environment::Environment;
pub(crate) use self::feed::Feed;
pub(crate) use self::isolation::{Isolation, Level, Sandbox, Secrets, StandIn};
pub(crate) use self::job::{Event, Flush, Job, OutputStream, READ_BUFFER_BYTES, Wiring};
#[cfg(target_os = "linux")]
use self::linux as system;
#[cfg(target_os = "macos")]
use self::macos as system;
pub(crate) use self::network::{Network, Refusals};
pub(crate) use self::outcome::{EndReason, ExitStatus, Outcome};
pub(crate) use self::process::Process;
pub(crate) use self::scratch::Scratch;
#[cfg(test)]
pub(crate) use self::system::own_executable;
pub(crate) use self::system::{boot_id, hide_own_memory, is_root, uptime};
pub(crate) use self::transcripts::{Transcript, Transcripts};
pub(crate) use self::watchdog::Watchdog;
#[cfg(windows)]
use self::windows as system;

/// The most that all transcripts together may hold.
const TRANSCRIPT_BYTES: u64 = 2 << 30;

/// Call it first in `main`, before any thread starts. If this process was started as a shim, or for a part in the
/// self-test, it serves as that and exits. Otherwise it returns, on Linux with its API keys hidden from `/proc`.
pub fn enter_shim() {
    system::enter_shim();
    self_test::enter();
}

/// This host cannot keep a turn's processes in hand.
#[derive(Debug, thiserror::Error)]
#[error("this host cannot prove that a turn's processes are gone, so it cannot be a node: {0}")]
pub struct UnsupportedPlatform(&'static str);

pub(crate) struct RunnerSettings {
    /// The environment of the node's own programs, such as git.
    pub(crate) environment: Environment,
    /// The runner owns the folders `turns` and `transcripts` in it.
    pub(crate) state_dir: PathBuf,
    /// The runner adds its own folders to these.
    pub(crate) secrets: Secrets,
    pub(crate) transcripts: bool,
    /// A delegated cgroup v2, for a host where systemd has not marked one.
    pub(crate) cgroup: Option<PathBuf>,
}

impl RunnerSettings {
    /// Settings that hide nothing and keep no transcripts.
    pub(crate) fn new(environment: Environment, state_dir: PathBuf) -> Self {
        Self { environment, state_dir, secrets: Secrets::default(), transcripts: false, cgroup: None }
    }
}

/// Starts processes. Dropping a [`Process`], or a future that holds one, kills all that it started.
pub(crate) struct Runner {
    host: system::Host,
    environment: Environment,
    scratch_root: PathBuf,
    transcripts: Transcripts,
    secrets: Secrets,
    /// The files of the controller's store, which the node learns of only once it is connected.
    controller_store: Mutex<Vec<PathBuf>>,
}

impl Runner {
    /// The caller must be the only user of the state directory, since what earlier turns left is removed.
    pub(crate) fn new(settings: RunnerSettings) -> Result<Self, UnsupportedPlatform> {
        // Processes run in other directories, where a relative path would mean something else.
        let state_dir = std::path::absolute(&settings.state_dir).unwrap_or(settings.state_dir);
        let scratch_root = state_dir.join("turns");
        let transcripts = state_dir.join("transcripts");
        if settings.transcripts {
            // Only what exists can be hidden.
            let _ = create_private_folder(&transcripts);
        }
        let mut secrets = settings.secrets;
        secrets.from_guarded.push(transcripts.clone());
        secrets.from_confined.push(scratch_root.clone());
        let host = system::Host::detect(settings.cgroup.as_deref())?;
        let _ = std::fs::remove_dir_all(&scratch_root);
        Ok(Self {
            host,
            environment: settings.environment,
            scratch_root,
            transcripts: Transcripts::new(settings.transcripts.then_some(transcripts)),
            secrets,
            controller_store: Mutex::default(),
        })
    }

    /// A runner that leaves the state directory alone, so that it can work beside a running node.
    pub(crate) fn without_state(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
        Ok(Self {
            host: system::Host::detect(cgroup)?,
            environment: Environment::default(),
            scratch_root: std::env::temp_dir(),
            transcripts: Transcripts::new(None),
            secrets: Secrets::default(),
            controller_store: Mutex::default(),
        })
    }

    pub(crate) fn containment(&self) -> &Containment {
        &self.host.containment
    }

    /// Lets a test take away what this host can do.
    #[cfg(test)]
    pub(crate) fn containment_mut(&mut self) -> &mut Containment {
        &mut self.host.containment
    }

    /// Makes this Linux runner hold its processes as macOS does, with no subreaper.
    #[cfg(test)]
    pub(crate) fn track_as_on_macos(&mut self) {
        self.host.containment = tracking::containment();
    }

    pub(crate) fn transcripts(&self) -> &Transcripts {
        &self.transcripts
    }

    /// Removes old transcripts. It blocks.
    pub(crate) fn sweep(&self, retention: Duration) {
        self.transcripts.sweep(retention, TRANSCRIPT_BYTES);
    }

    /// A private folder for one job. It must outlive the job's process.
    pub(crate) fn scratch(&self) -> Scratch {
        Scratch::under(&self.scratch_root)
    }

    fn controller_store(&self) -> MutexGuard<'_, Vec<PathBuf>> {
        self.controller_store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hides these files from later jobs, in place of those of the last controller.
    pub(crate) fn hide_controller_store(&self, files: Vec<PathBuf>) {
        *self.controller_store() = files;
    }

    fn secrets_at(&self, level: Level) -> Vec<PathBuf> {
        let mut secrets = self.secrets.at(level);
        secrets.extend(self.controller_store().iter().filter(|_| level > Level::Open).cloned());
        secrets
    }

    /// All that a job under `isolation` is not to read.
    pub(crate) fn hidden_from(&self, isolation: &Isolation) -> Vec<PathBuf> {
        [self.secrets_at(isolation.level), isolation.hidden.clone()].concat()
    }

    /// Whether the way in which this host hides files keeps a job from making any directly in `folder`.
    pub(crate) fn closes_folder(&self, folder: &Path, isolation: &Isolation) -> bool {
        self.containment().closes_folder(folder, &self.hidden_from(isolation))
    }

    /// Starts `job`. An isolated job may write to its directory and to `scratch`.
    pub(crate) async fn start(
        &self,
        mut job: Job<'_>,
        scratch: &mut Scratch,
        scope: &CancelScope,
    ) -> Result<Process, Failure> {
        let mut secrets = Vec::new();
        if let Some(isolation) = &mut job.isolation {
            secrets = self.secrets_at(isolation.level);
            isolation.allow_writing([job.directory.to_owned(), scratch.path().to_owned()]);
            if !self.containment().can_enforce(isolation) {
                return Err(Failure::because(Category::ProviderRuntime, Cause::Confinement));
            }
            let temporary = job.environment.temporary_folder();
            if isolation.level == Level::Sandboxed {
                furnish(&mut isolation.sandbox, &mut job.environment, scratch.create()?);
            } else if isolation.is_confined() || self.closes_folder(temporary, isolation) {
                job.environment.set("TMPDIR", scratch.create()?);
            }
        }
        self.host.start(job, secrets, &scratch.name(), scope).await
    }
}

/// Gives a sandbox its temporary folders, which lie in `scratch`, and points its programs at its proxy.
fn furnish(sandbox: &mut Sandbox, environment: &mut Environment, scratch: &Path) {
    let temporary = ["/tmp", "/var/tmp"].map(PathBuf::from).into_iter().chain(sandbox.temporary.clone());
    let stand_in =
        |(number, place): (usize, PathBuf)| StandIn { place, folder: scratch.join(format!("tmp-{number}")) };
    sandbox.stand_ins.extend(temporary.enumerate().map(stand_in));
    if environment.get("HOME").is_none_or(|home| home == "/") {
        environment.set("HOME", "/tmp");
    }
    *environment =
        environment.filter(|name, _| !["XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"].contains(&name));
    environment.set("TMPDIR", "/tmp");
    environment.extend(sandbox.network.variables());
}
