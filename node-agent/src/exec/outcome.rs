//! How a process ended, and which failure that is.

use std::io;

use remuda_common::failure::{Category, Cause, Failure};
use serde::{Deserialize, Serialize};

/// What is known once a process and all its descendants have been killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) reason: EndReason,
    /// No process is left.
    pub(crate) clean: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum EndReason {
    /// It ended without our doing.
    Natural(ExitStatus),
    /// The agent had it killed.
    Stopped,
    Deadline,
    /// The agent stopped renewing the watchdog, so the shim killed it.
    AgentSilent,
    OutOfMemory,
    NotStarted(StartError),
    /// The shim died, or lost sight of the process.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ExitStatus {
    Exited(i32),
    Signaled(i32),
}

impl ExitStatus {
    pub(crate) const SUCCESS: Self = Self::Exited(0);
    /// POSIX gives `SIGKILL` this number everywhere.
    pub(crate) const KILLED: Self = Self::Signaled(9);
    /// POSIX gives `SIGTERM` this number everywhere.
    pub(crate) const TERMINATED: Self = Self::Signaled(15);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum StartError {
    NotRunnable,
    /// An argument or a variable is too long, or holds a NUL.
    Arguments,
    /// The working directory cannot be entered.
    Directory,
    Confinement,
}

impl StartError {
    /// Why a program could not be spawned.
    pub(super) fn of(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ArgumentListTooLong | io::ErrorKind::InvalidInput => Self::Arguments,
            // Windows says that the name is too long when the command line is.
            io::ErrorKind::InvalidFilename if cfg!(windows) => Self::Arguments,
            _ => Self::NotRunnable,
        }
    }
}

impl EndReason {
    /// The failure to report. `asked` is why the agent wanted the process ended, if it did.
    pub(crate) fn failure(self, asked: Option<Failure>) -> Failure {
        let runtime = |cause| Failure::because(Category::ProviderRuntime, cause);
        match self {
            Self::OutOfMemory => runtime(Cause::OutOfMemory),
            Self::NotStarted(StartError::NotRunnable) => runtime(Cause::NotRunnable),
            Self::NotStarted(StartError::Confinement) => runtime(Cause::Confinement),
            Self::NotStarted(StartError::Directory) => Category::Workspace.into(),
            Self::NotStarted(StartError::Arguments) => {
                Failure::because(Category::ProviderRejected, Cause::InvalidRequest)
            }
            Self::Deadline => asked.unwrap_or(Category::TurnDeadline.into()),
            Self::AgentSilent | Self::Lost => asked.unwrap_or(Category::NodeLost.into()),
            Self::Stopped | Self::Natural(_) => asked.unwrap_or(Category::ProviderRuntime.into()),
        }
    }
}

impl Outcome {
    /// The shim gave no account.
    pub(super) const LOST: Self = Self { reason: EndReason::Lost, clean: false };

    pub(super) fn not_started(error: StartError) -> Self {
        Self { reason: EndReason::NotStarted(error), clean: true }
    }

    /// Marks `result` if processes were left behind. A success becomes a failure, and a failure keeps its
    /// category unless that only says that the shim was lost.
    pub(crate) fn qualify<T>(self, result: Result<T, Failure>) -> Result<T, Failure> {
        match result {
            _ if self.clean => result,
            Err(failure) if failure.category != Category::NodeLost || self.reason != EndReason::Lost => {
                Err(Failure { cleanup_failed: true, ..failure })
            }
            _ => Err(Category::ProcessCleanup.into()),
        }
    }
}
