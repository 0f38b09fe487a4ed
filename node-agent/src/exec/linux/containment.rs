//! Which of Linux's mechanisms this host has, and how they enforce an [`Isolation`].

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cgroup::{self, CgroupPlan};
use super::landlock_rules::{self, Confinement, LandlockRules};
use super::trial;
use super::view::View;
use crate::exec::{Containment, Isolation, Level, UnsupportedPlatform};

/// The mechanisms that hold one process.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Enforcement {
    pub(super) cgroup: Option<CgroupPlan>,
    /// The limit that the shim checks by sampling, on a host whose kernel cannot enforce one.
    pub(super) sampled_memory_limit: Option<u64>,
    pub(super) landlock: LandlockRules,
    /// The mounts of a process that gets a mount namespace.
    pub(super) view: Option<View>,
    /// For a sandbox: the addresses on its loopback at which the agent listens.
    pub(super) sandbox_addresses: Option<Vec<SocketAddr>>,
}

impl Containment {
    /// Looks at this host. `cgroup` names a delegated cgroup; otherwise one from systemd is used.
    pub(super) fn detect(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
        check_observer(Path::new("/proc"))?;
        let cgroup = match cgroup {
            Some(path) if cgroup::is_usable(path) => Some(path.to_owned()),
            Some(_) => return Err(UnsupportedPlatform("its `cgroup` is not a writable cgroup v2 directory")),
            None => cgroup::delegated(),
        };
        let trials = trial::results();
        Ok(Self {
            mount_namespace: trials.covers.is_ok(),
            sandbox: trials.sandbox.clone(),
            memory_controller: cgroup.as_deref().is_some_and(cgroup::enable_memory),
            cgroup,
            landlock: landlock_rules::can_confine(),
            signal_scoping: landlock_rules::can_scope_signals(),
            ..Self::with_only("subreaper")
        })
    }

    /// Chooses the mechanisms for the job called `name`. It also hides `secrets`, if this host can. The host
    /// must be able to enforce `isolation`.
    pub(super) fn enforcement(
        &self,
        isolation: &Isolation,
        name: &str,
        secrets: Vec<PathBuf>,
    ) -> Enforcement {
        let is_sandbox = isolation.level == Level::Sandboxed;
        let hidden: Vec<_> = absolute(secrets.iter().chain(&isolation.hidden).filter(|path| path.exists()));
        let (view, left_to_landlock) = if is_sandbox {
            (Some(View::sandbox(isolation, hidden)), Vec::new())
        } else if self.mount_namespace && !hidden.is_empty() {
            // A cover comes off when the host renames another file over the hidden one, and Landlock still holds then.
            let also_by_landlock = if isolation.is_confined() { hidden.clone() } else { Vec::new() };
            (Some(View::covering(isolation, hidden)), also_by_landlock)
        } else {
            (None, hidden)
        };
        let writable = match isolation.level {
            Level::Confined => Some(absolute(&isolation.writable)),
            Level::Guarded if self.landlock && !left_to_landlock.is_empty() => {
                Some([absolute(&isolation.writable), vec!["/".into()]].concat())
            }
            Level::Open | Level::Guarded | Level::Sandboxed => None,
        };
        let landlock = LandlockRules {
            scope_signals: self.signal_scoping && isolation.level > Level::Open,
            scope_sockets: is_sandbox,
            confinement: writable.map(|writable| Confinement {
                writable,
                readable: absolute(&isolation.readable),
                hidden: left_to_landlock,
            }),
        };
        let (kernel_memory_limit, sampled_memory_limit) = if self.memory_controller {
            (isolation.memory_limit, None)
        } else {
            (None, isolation.memory_limit)
        };
        let cgroup = self.cgroup.as_ref().map(|parent| CgroupPlan {
            path: parent.join(format!("turn-{name}")),
            memory_limit: kernel_memory_limit,
        });
        let sandbox_addresses = is_sandbox.then(|| isolation.sandbox.network.addresses());
        Enforcement { cgroup, sampled_memory_limit, landlock, view, sandbox_addresses }
    }
}

/// The shim works in the job's directory, where a relative path would mean something else.
pub(super) fn absolute<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    paths.into_iter().filter_map(|path| std::path::absolute(path).ok()).collect()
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
    fn a_host_with_no_observer_is_refused_with_the_reason() {
        let empty = tempfile::tempdir().unwrap();
        let message = check_observer(empty.path()).unwrap_err().to_string();
        assert!(message.contains("cannot prove") && message.contains("/proc"), "{message}");
        assert!(Containment::detect(Some(empty.path())).is_err());
        assert!(Containment::detect(None).unwrap().names().contains(&"subreaper"));
    }
}
