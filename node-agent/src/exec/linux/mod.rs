//! Running processes on Linux.
//!
//! Each process runs under a [`shim`] of its own, which the kernel makes the parent of all its orphans.
//! [`process`] is the agent's side of that, and [`process_tree`] the shim's. [`containment`] turns an
//! isolation into a cgroup, Landlock rules, [`namespaces`] and a [`view`] of the files.

mod cgroup;
mod channel;
mod containment;
mod descendants;
mod forker;
mod landlock_rules;
mod mounts;
mod namespaces;
mod process;
mod process_tree;
mod secrets;
mod shim;
mod sys;
mod trial;
pub(crate) mod untrusted_file;
mod view;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use remuda_common::failure::Failure;
use rustix::time::{ClockId, clock_gettime};

pub(crate) use self::containment::Containment;
use self::containment::Enforcement;
pub(crate) use self::process::Process;
pub(crate) use self::secrets::hide_own_memory;
use self::shim::Spawner;
use super::{CancelScope, Job, UnsupportedPlatform};

/// The running program, even after its file has been replaced.
pub(crate) const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// Call it first in `main`, before any thread starts. If this process was started to serve shims, it does so and
/// exits. Otherwise it hides the process's API keys from `/proc`, and returns.
pub fn enter_shim() {
    shim::enter();
    trial::enter();
    secrets::hide_keys_from_proc();
}

/// It differs after each start of the machine. `None` if the system does not say.
pub(crate) fn boot_id() -> Option<&'static str> {
    static ID: LazyLock<Option<String>> =
        LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok());
    ID.as_deref().map(str::trim)
}

/// Time since boot. Unlike `Instant` it runs on through a suspend, as a lease must.
pub(crate) fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// This machine, as a place to start processes.
pub(super) struct Host {
    pub(super) containment: Containment,
    spawner: Spawner,
}

impl Host {
    pub(super) fn detect(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
        Ok(Self { containment: Containment::detect(cgroup)?, spawner: Spawner::default() })
    }

    /// `name` tells this job from every other that is running. `secrets` are hidden if this host can.
    pub(super) async fn start(
        &self,
        job: Job<'_>,
        secrets: Vec<PathBuf>,
        name: &str,
        scope: &CancelScope,
    ) -> Result<Process, Failure> {
        let enforcement = match &job.isolation {
            Some(isolation) => self.containment.enforcement(isolation, name, secrets)?,
            None => Enforcement::default(),
        };
        Process::start(&self.spawner, job, enforcement, scope).await
    }
}
