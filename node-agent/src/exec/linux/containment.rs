//! Which of Linux's mechanisms this host has, and how they enforce an [`Isolation`].

use std::path::{Path, PathBuf};

use remuda_common::failure::{Category, Cause, Failure};
use serde::{Deserialize, Serialize};

use super::cgroup::{self, CgroupPlan};
use super::landlock_rules::{self, Confinement, LandlockRules};
use crate::exec::{Files, Isolation, UnsupportedPlatform};

/// The mechanisms that hold one process.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Enforcement {
    pub(super) cgroup: Option<CgroupPlan>,
    /// The limit that the shim checks by sampling, on a host whose kernel cannot enforce one.
    pub(super) sampled_memory_limit: Option<u64>,
    pub(super) landlock: LandlockRules,
}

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
    pub(super) fn detect(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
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
            landlock: landlock_rules::can_confine(),
            signal_scoping: landlock_rules::can_scope_signals(),
        })
    }

    /// Whether a process under `isolation` is kept from signalling others.
    pub(crate) fn limits_signals(&self, isolation: &Isolation) -> bool {
        self.signal_scoping && isolation.limits_signals
    }

    /// Chooses the mechanisms for the job called `name`. A confined job cannot read `hidden`.
    pub(super) fn enforcement(
        &self,
        isolation: &Isolation,
        name: &str,
        hidden: &[PathBuf],
    ) -> Result<Enforcement, Failure> {
        let confinement = match &isolation.files {
            Files::Unrestricted => None,
            Files::Confined { .. } if !self.landlock => {
                return Err(Failure::because(Category::ProviderRuntime, Cause::Confinement));
            }
            Files::Confined { writable } => Some(Confinement {
                writable: writable.iter().filter_map(|path| std::path::absolute(path).ok()).collect(),
                hidden: hidden.to_vec(),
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
        let landlock = LandlockRules { scope_signals: self.limits_signals(isolation), confinement };
        Ok(Enforcement { cgroup, sampled_memory_limit, landlock })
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
    fn a_host_with_no_observer_is_refused_with_the_reason() {
        let empty = tempfile::tempdir().unwrap();
        let message = check_observer(empty.path()).unwrap_err().to_string();
        assert!(message.contains("cannot prove") && message.contains("/proc"), "{message}");
        assert!(Containment::detect(Some(empty.path())).is_err());
        assert!(Containment::detect(None).unwrap().names().contains(&"subreaper"));
    }
}
