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
#[cfg(test)]
mod process_table;
mod process_tree;
mod secrets;
mod shim;
mod sys;
mod trial;
mod view;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use remuda_common::failure::{Category, Failure};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::timeout;

use self::containment::Enforcement;
use self::process::ForkedShim;
pub(crate) use self::secrets::hide_own_memory;
use self::shim::Spawner;
use super::process::{Clocks, cannot_start};
pub(crate) use super::unix::is_root;
use super::{CancelScope, Containment, Job, Process, UnsupportedPlatform};

/// The running program, even after its file has been replaced.
const OWN_EXECUTABLE: &str = "/proc/self/exe";

pub(crate) fn own_executable() -> io::Result<PathBuf> {
    Ok(OWN_EXECUTABLE.into())
}

pub(super) fn enter_shim() {
    #[cfg(test)]
    super::tracking::enter_shim::<process_table::Proc>();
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
        #[cfg(test)]
        if self.containment.descendants_may_escape {
            return super::relay::start(job, scope);
        }
        let enforcement = match &job.isolation {
            Some(isolation) => self.containment.enforcement(isolation, name, secrets),
            None => Enforcement::default(),
        };
        let time_left = job.deadline.saturating_sub(uptime());
        let shim = scope.token.run_until_cancelled(timeout(time_left, self.spawner.shim())).await;
        let shim =
            shim.ok_or(Category::Canceled)?.map_err(|_| Category::TurnDeadline)?.map_err(cannot_start)?;
        let clocks = Clocks::of(&job, scope)?;
        let shim = ForkedShim::start(shim, job, enforcement, scope).await.map_err(cannot_start)?;
        Ok(Process::new(shim, clocks))
    }
}
