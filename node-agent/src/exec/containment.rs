//! What a host can do to hold a turn.

use std::path::{Path, PathBuf};

use super::{Isolation, Level};

/// How strongly this host can hold a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Containment {
    /// How a shim knows which processes are its turn's: `subreaper`, `process_tracking` or `job_object`.
    pub(crate) mechanism: &'static str,
    /// A process that leaves both its session and its parent before the shim has seen it is not found.
    pub(crate) descendants_may_escape: bool,
    /// The delegated cgroup under which each turn gets its own.
    pub(crate) cgroup: Option<PathBuf>,
    /// The kernel enforces memory limits. Otherwise the shim samples the turn's memory.
    pub(crate) memory_controller: bool,
    /// Bindings may set `confine`.
    pub(crate) landlock: bool,
    /// A turn cannot signal anything outside itself.
    pub(crate) signal_scoping: bool,
    /// Files can be hidden by mounting over them. Otherwise Landlock has to hide them.
    pub(crate) mount_namespace: bool,
    /// Why a trial could not make a sandbox, if it could not.
    pub(crate) sandbox: Result<(), String>,
}

impl Containment {
    /// A host that can end a turn's processes, and has no way to isolate them.
    pub(super) fn with_only(mechanism: &'static str) -> Self {
        Self {
            mechanism,
            descendants_may_escape: false,
            cgroup: None,
            memory_controller: false,
            landlock: false,
            signal_scoping: false,
            mount_namespace: false,
            sandbox: Err("only Linux has a sandbox".to_owned()),
        }
    }

    /// Whether a process under `isolation` is kept from signalling others.
    pub(crate) fn limits_signals(&self, isolation: &Isolation) -> bool {
        isolation.level == Level::Sandboxed || self.signal_scoping && isolation.level > Level::Open
    }

    pub(crate) fn can_hide(&self) -> bool {
        self.mount_namespace || self.landlock
    }

    /// Whether hiding `hidden` keeps a process from making files in `folder`. Landlock can only allow, so it allows
    /// the folders above a hidden path entry by entry, and cannot allow an entry that does not exist yet.
    pub(crate) fn closes_folder(&self, folder: &Path, hidden: &[PathBuf]) -> bool {
        let is_beneath = |path: &PathBuf| {
            path.canonicalize()
                .is_ok_and(|path| folder.canonicalize().is_ok_and(|folder| path.starts_with(folder)))
        };
        self.landlock && !self.mount_namespace && hidden.iter().any(is_beneath)
    }

    /// Whether a process can be held as `isolation` says.
    pub(crate) fn can_enforce(&self, isolation: &Isolation) -> bool {
        match isolation.level {
            Level::Open => true,
            Level::Guarded => isolation.hidden.is_empty() || self.can_hide(),
            Level::Confined => self.landlock,
            Level::Sandboxed => self.sandbox.is_ok(),
        }
    }

    /// The mechanisms in force, by name.
    pub(crate) fn names(&self) -> Vec<&'static str> {
        [
            (true, self.mechanism),
            (self.descendants_may_escape, "descendants_may_escape"),
            (self.cgroup.is_some(), "cgroup"),
            (self.landlock, "landlock"),
            (self.signal_scoping, "signal_scoping"),
            (self.mount_namespace, "mount_namespace"),
            (self.sandbox.is_ok(), "sandbox"),
        ]
        .into_iter()
        .filter_map(|(present, name)| present.then_some(name))
        .collect()
    }
}
