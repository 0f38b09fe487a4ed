//! What a shim's last word means for the turn or command that it ran.

use remuda_common::failure::{Category, Cause, Failure};

use crate::platform::StartError;
use crate::shim::protocol::{Ending, Outcome};

impl Ending {
    /// The failure that this ending is, given why the agent asked for it.
    pub(super) fn failure(self, asked: Option<Failure>) -> Failure {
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
            Self::Lifeline | Self::Lost => asked.unwrap_or(Category::NodeLost.into()),
            Self::Ordered | Self::Natural(_) => asked.unwrap_or(Category::ProviderRuntime.into()),
        }
    }
}

impl Outcome {
    /// A success counts only once everything is reclaimed; a failure keeps its own category.
    pub(super) fn qualify<T>(self, result: Result<T, Failure>) -> Result<T, Failure> {
        match result {
            _ if self.clean => result,
            Err(failure) if failure.category != Category::NodeLost || self.ending != Ending::Lost => {
                Err(Failure { cleanup_failed: true, ..failure })
            }
            _ => Err(Category::ProcessCleanup.into()),
        }
    }
}
