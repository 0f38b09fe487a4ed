//! What a submitter's code may do on the node.

use std::path::PathBuf;

/// The limits on an attempt's set-up, turn and checks. It says what is wanted; each operating system
/// chooses how, and refuses to start a process whose files it cannot confine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Isolation {
    pub(crate) files: Files,
    /// The process may signal only its own descendants, on a host that can enforce that.
    pub(crate) limits_signals: bool,
    /// The most memory, in bytes, that the process and its descendants may use together.
    pub(crate) memory_limit: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Files {
    /// The process can use every file that the node's user can.
    Unrestricted,
    /// It can write only beneath these paths, and cannot read the node's secrets.
    Confined { writable: Vec<PathBuf> },
}

impl Default for Isolation {
    fn default() -> Self {
        Self { files: Files::Unrestricted, limits_signals: true, memory_limit: None }
    }
}

impl Isolation {
    pub(crate) fn is_confined(&self) -> bool {
        matches!(self.files, Files::Confined { .. })
    }

    /// Lets a confined process write beneath `paths` too.
    pub(crate) fn allow_writing(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        if let Files::Confined { writable } = &mut self.files {
            writable.extend(paths);
        }
    }

    /// A key that sorts the strictest last. Files count for most, then signals, then memory. An attempt with no
    /// binding gets the isolation that sorts last, so a new field belongs in this key too.
    pub(crate) fn strictness(&self) -> impl Ord + use<> {
        // Every field is named, so that a new one cannot be forgotten.
        let Self { files, limits_signals, memory_limit } = self;
        (*files != Files::Unrestricted, *limits_signals, memory_limit.is_some())
    }
}
