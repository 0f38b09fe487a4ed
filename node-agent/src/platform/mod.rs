//! The platform seam: everything that only Linux can do.

#[cfg(not(target_os = "linux"))]
compile_error!("a Remuda node needs Linux: no other platform can prove that a turn's processes are gone");

mod cgroup;
mod channel;
mod family;
mod forker;
mod sandbox;
mod sys;
mod tree;

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub(crate) use self::cgroup::{Cgroup, CgroupPlan};
pub(crate) use self::channel::{Source, open_terminal, receive_descriptors, send_descriptors};
pub(crate) use self::family::{Family, StartError, Status};
pub(crate) use self::forker::{Forker, kill, own_handle};
pub(crate) use self::sandbox::{Confinement, Sandbox};
pub(crate) use self::sys::close_inherited_descriptors;

/// The running program, even after its file has been replaced.
pub(crate) const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// Time since boot. Unlike `Instant` it runs on through a suspend, as a lease must.
pub(crate) fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// This host cannot keep a turn's processes in hand.
#[derive(Debug, thiserror::Error)]
#[error("this host cannot prove that a turn's processes are gone, so it cannot be a node: {0}")]
pub struct UnsupportedPlatform(&'static str);

/// How strongly this host can hold a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Containment {
    /// Orphans come back to the turn's shim. A host without this is refused.
    pub(crate) subreaper: bool,
    /// The delegated cgroup under which each turn gets its own.
    pub(crate) cgroup: Option<PathBuf>,
    /// The kernel enforces memory limits. Otherwise the shim samples the turn's memory.
    pub(crate) memory_controller: bool,
    /// Bindings may set `confine`.
    pub(crate) landlock: bool,
    /// A turn cannot signal anything outside itself.
    pub(crate) signal_scoping: bool,
}

impl Containment {
    /// Looks at this host. `cgroup` names a delegated cgroup; otherwise one from systemd is used.
    pub(crate) fn detect(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
        check_observer(Path::new("/proc"))?;
        let cgroup = match cgroup {
            Some(path) if cgroup::is_usable(path) => Some(path.to_owned()),
            Some(_) => return Err(UnsupportedPlatform("its `cgroup` is not a writable cgroup v2 directory")),
            None => cgroup::delegated(),
        };
        Ok(Self {
            subreaper: true,
            memory_controller: cgroup.as_deref().is_some_and(cgroup::enable_memory),
            cgroup,
            landlock: sandbox::can_confine(),
            signal_scoping: sandbox::can_scope_signals(),
        })
    }

    /// The mechanisms in force, by name.
    pub(crate) fn names(&self) -> Vec<&'static str> {
        [
            (self.subreaper, "subreaper"),
            (self.cgroup.is_some(), "cgroup"),
            (self.landlock, "landlock"),
            (self.signal_scoping, "signal_scoping"),
        ]
        .into_iter()
        .filter_map(|(present, name)| present.then_some(name))
        .collect()
    }
}

fn check_observer(proc: &Path) -> Result<(), UnsupportedPlatform> {
    rustix::process::child_subreaper().map_err(|_| UnsupportedPlatform("the kernel has no subreapers"))?;
    // A /proc from another pid namespace would name other processes than ours.
    match std::fs::read_link(proc.join("self")) {
        Ok(pid) if pid == Path::new(&std::process::id().to_string()) => Ok(()),
        _ => Err(UnsupportedPlatform("/proc is missing, or belongs to another pid namespace")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rule_4_8_a_host_with_no_observer_is_refused_with_the_reason() {
        let empty = tempfile::tempdir().unwrap();
        let message = check_observer(empty.path()).unwrap_err().to_string();
        assert!(message.contains("cannot prove") && message.contains("/proc"), "{message}");
        assert!(Containment::detect(Some(empty.path())).is_err());
        assert!(Containment::detect(None).unwrap().names().contains(&"subreaper"));
    }
}
