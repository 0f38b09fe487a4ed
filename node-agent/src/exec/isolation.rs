//! What a submitter's code may do on the node.

use std::path::PathBuf;

use super::Network;

/// How far a process is kept from the rest of the host. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    /// It can do all that the node's user can.
    Open,
    /// It cannot signal other processes, or reach the node's [`Secrets`], on a host that can enforce that.
    #[default]
    Guarded,
    /// It can write only where it is allowed to.
    Confined,
    /// It sees only the system and the paths that it is given, and has a network of its own.
    Sandboxed,
}

/// The limits on an attempt's set-up, turn and checks. It says what is wanted; each operating system
/// chooses how, and refuses to start a process that it cannot hold so.
///
/// Where paths are nested, the innermost decides. So a readable path may lie in a hidden one, and the reverse.
#[derive(Clone, Default)]
pub(crate) struct Isolation {
    pub(crate) level: Level,
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) hidden: Vec<PathBuf>,
    /// The most memory, in bytes, that the process and its descendants may use together.
    pub(crate) memory_limit: Option<u64>,
    /// It counts only at [`Level::Sandboxed`].
    pub(crate) sandbox: Sandbox,
}

#[derive(Clone, Default)]
pub(crate) struct Sandbox {
    /// Folders of the sandbox's own that take the place of the host's, such as the home folder.
    pub(crate) stand_ins: Vec<StandIn>,
    /// Folders that, like `/tmp`, are empty for each process and go with it.
    pub(crate) temporary: Vec<PathBuf>,
    /// These stay as they are although they lie in a writable folder. A link among them is kept, and not followed.
    pub(crate) frozen: Vec<PathBuf>,
    pub(crate) network: Network,
}

#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox"))]
pub(crate) struct StandIn {
    /// Where the process sees it.
    pub(crate) place: PathBuf,
    /// Where it really is. It is made if it is missing.
    pub(crate) folder: PathBuf,
}

/// The paths that a node hides from every job, according to the job's level.
#[derive(Clone, Debug, Default)]
pub(crate) struct Secrets {
    /// With these a process could steer the Remuda that runs it, or read its store.
    pub(crate) from_guarded: Vec<PathBuf>,
    pub(crate) from_confined: Vec<PathBuf>,
}

impl Secrets {
    pub(super) fn at(&self, level: Level) -> Vec<PathBuf> {
        match level {
            Level::Open => Vec::new(),
            Level::Guarded => self.from_guarded.clone(),
            Level::Confined | Level::Sandboxed => [&self.from_guarded[..], &self.from_confined].concat(),
        }
    }
}

impl Isolation {
    /// Whether it can write only to certain paths.
    pub(crate) fn is_confined(&self) -> bool {
        self.level >= Level::Confined
    }

    pub(crate) fn allow_writing(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.writable.extend(paths);
    }

    /// A key that sorts the strictest last.
    pub(crate) fn strictness(&self) -> impl Ord + use<> {
        (self.level, self.memory_limit.is_some())
    }
}
