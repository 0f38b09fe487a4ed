//! Running a process so that it cannot hang, outlive or exhaust the node.
//!
//! This layer knows nothing of providers, git or money. It is given a [`Job`] and an [`Isolation`],
//! and gives back output and an [`Outcome`]. The files in this folder are its portable face.
//!
//! Everything that depends on the operating system is in the module that is imported as `system`.
//! Another operating system is another such module with the same exports. Another way to isolate a
//! process is a field of [`Isolation`], which each system turns into its own mechanism.

mod cancel;
mod command;
mod environment;
mod isolation;
mod job;
#[cfg(target_os = "linux")]
mod linux;
mod outcome;
mod scratch;
mod transcripts;
mod watchdog;

#[cfg(not(target_os = "linux"))]
compile_error!("a Remuda node needs Linux: no other platform can prove that a turn's processes are gone");

use std::path::{Path, PathBuf};
use std::time::Duration;

use remuda_common::failure::Failure;

pub(crate) use self::cancel::CancelScope;
pub(crate) use self::command::{Capture, Command, CommandReport};
pub(crate) use self::environment::Environment;
pub(crate) use self::isolation::{Files, Isolation};
pub(crate) use self::job::{Event, Flush, Job, OutputStream, READ_BUFFER_BYTES, Wiring};
#[cfg(target_os = "linux")]
use self::linux as system;
pub(crate) use self::outcome::{EndReason, ExitStatus, Outcome};
pub(crate) use self::scratch::Scratch;
#[cfg(test)]
pub(crate) use self::system::OWN_EXECUTABLE;
pub use self::system::enter_shim;
pub(crate) use self::system::{
    Containment, Process, boot_id, hide_own_memory, is_root, untrusted_file, uptime,
};
pub(crate) use self::transcripts::{Transcript, Transcripts};
pub(crate) use self::watchdog::Watchdog;

/// The most that all transcripts together may hold.
const TRANSCRIPT_BYTES: u64 = 2 << 30;

/// This host cannot keep a turn's processes in hand.
#[derive(Debug, thiserror::Error)]
#[error("this host cannot prove that a turn's processes are gone, so it cannot be a node: {0}")]
pub struct UnsupportedPlatform(&'static str);

pub(crate) struct RunnerSettings {
    /// The environment of the node's own programs, such as git.
    pub(crate) environment: Environment,
    /// The runner owns the folders `turns` and `transcripts` in it.
    pub(crate) state_dir: PathBuf,
    /// What a confined process may not read, such as the node's token and spool.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) transcripts: bool,
    /// A delegated cgroup v2, for a host where systemd has not marked one.
    pub(crate) cgroup: Option<PathBuf>,
}

impl RunnerSettings {
    /// Settings that hide nothing and keep no transcripts.
    pub(crate) fn new(environment: Environment, state_dir: PathBuf) -> Self {
        Self { environment, state_dir, hidden: Vec::new(), transcripts: false, cgroup: None }
    }
}

/// Starts processes. Dropping a [`Process`], or a future that holds one, kills all that it started.
pub(crate) struct Runner {
    host: system::Host,
    environment: Environment,
    scratch_root: PathBuf,
    transcripts: Transcripts,
}

impl Runner {
    /// The caller must be the only user of the state directory, since what earlier turns left is removed.
    pub(crate) fn new(settings: RunnerSettings) -> Result<Self, UnsupportedPlatform> {
        // Processes run in other directories, where a relative path would mean something else.
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let state_dir = absolute(settings.state_dir);
        let scratch_root = state_dir.join("turns");
        let transcripts = state_dir.join("transcripts");
        let mut hidden: Vec<_> = settings.hidden.into_iter().map(absolute).collect();
        hidden.extend([scratch_root.clone(), transcripts.clone()]);
        let host = system::Host::detect(settings.cgroup.as_deref(), hidden)?;
        let _ = std::fs::remove_dir_all(&scratch_root);
        Ok(Self {
            host,
            environment: settings.environment,
            scratch_root,
            transcripts: Transcripts::new(settings.transcripts.then_some(transcripts)),
        })
    }

    /// A runner that leaves the state directory alone, so that it can work beside a running node.
    pub(crate) fn without_state(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
        Ok(Self {
            host: system::Host::detect(cgroup, Vec::new())?,
            environment: Environment::default(),
            scratch_root: std::env::temp_dir(),
            transcripts: Transcripts::new(None),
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

    /// Starts `job`. A confined job may write to its directory and to `scratch`, which is its `TMPDIR`.
    pub(crate) async fn start(
        &self,
        mut job: Job<'_>,
        scratch: &mut Scratch,
        scope: &CancelScope,
    ) -> Result<Process, Failure> {
        if let Some(isolation) = job.isolation.as_mut().filter(|isolation| isolation.is_confined()) {
            let temporary = scratch.create()?;
            isolation.allow_writing([job.directory.to_owned(), temporary.to_owned()]);
            job.environment.set("TMPDIR", temporary);
        }
        self.host.start(job, &scratch.name(), scope).await
    }
}
