//! Exit codes, and the one line that goes with a failure.

use std::fmt::Display;

use remuda_common::config::ConfigError;
use remuda_common::transport::{self, EndpointError};
use remuda_node_agent::NodeError;
use tonic::{Code, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Done = 0,
    /// A step failed, or the run was cancelled.
    Failed = 1,
    /// Bad usage, plan or configuration; nothing was started.
    Usage = 2,
    /// The run is paused and can go on.
    Paused = 3,
    /// The controller cannot be reached, or refused the token.
    Unreachable = 4,
    /// `watch --timeout` gave up on a run that is still going.
    StillRunning = 5,
    /// Ctrl-C left a fleet's run to itself.
    Detached = 130,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub exit: Exit,
    /// The cause, the place and the fix.
    pub message: String,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn usage(message: impl Display) -> Self {
        Self { exit: Exit::Usage, message: message.to_string() }
    }

    pub(crate) fn failed(message: impl Display) -> Self {
        Self { exit: Exit::Failed, message: message.to_string() }
    }

    pub(crate) fn unreachable(message: impl Display) -> Self {
        Self { exit: Exit::Unreachable, message: message.to_string() }
    }

    /// The same failure, met after something was started.
    pub(crate) fn midway(self) -> Self {
        if self.exit == Exit::Usage { Self::failed(self.message) } else { self }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let message = transport::describe(&status);
        match status.code() {
            Code::InvalidArgument
            | Code::NotFound
            | Code::AlreadyExists
            | Code::FailedPrecondition
            | Code::OutOfRange => Self::usage(message),
            Code::Unauthenticated | Code::PermissionDenied | Code::Unavailable | Code::ResourceExhausted => {
                Self::unreachable(message)
            }
            Code::Unimplemented => Self::unreachable("the controller does not know this call; upgrade it"),
            _ => Self::failed(message),
        }
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::usage(error)
    }
}

impl From<EndpointError> for Failure {
    fn from(error: EndpointError) -> Self {
        Self::usage(error)
    }
}

impl From<remuda_controller::Error> for Failure {
    fn from(error: remuda_controller::Error) -> Self {
        Self::usage(error)
    }
}

impl From<NodeError> for Failure {
    fn from(error: NodeError) -> Self {
        match error {
            NodeError::Unusable(_) | NodeError::Locked(_) => Self::usage(error),
            NodeError::Refused { .. } => Self::unreachable(error),
            NodeError::Crashed => Self::failed(error),
        }
    }
}
