//! What the agent and a shim say to each other. Both are the same build, so nothing is versioned.
//! Every time is an [`uptime`](crate::platform::uptime).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::platform::{CgroupPlan, Sandbox, Status};

/// The `argv[0]` that makes the program a shim.
pub(crate) const NAME: &str = "remuda-shim";

/// The shim's first argument, as JSON.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// The command's stdin waits on the socket.
    pub(crate) has_stdin: bool,
    /// Stderr is a terminal.
    pub(crate) has_terminal: bool,
    pub(crate) deadline: Duration,
    pub(crate) lifeline: Lifeline,
    pub(crate) cgroup: Option<CgroupPlan>,
    /// For hosts whose kernel cannot enforce the limit.
    pub(crate) sampled_memory_limit: Option<u64>,
    pub(crate) sandbox: Sandbox,
}

/// What the shim does if it hears nothing more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lifeline {
    pub(crate) freeze_at: Duration,
    pub(crate) end_at: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Renew(Lifeline),
    KillTools,
    Terminate,
    End,
}

impl Order {
    pub(crate) const BYTES: usize = 24;

    pub(crate) fn encode(self) -> [u8; Self::BYTES] {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let words = match self {
            Self::Renew(lifeline) => [0, micros(lifeline.freeze_at), micros(lifeline.end_at)],
            Self::KillTools => [1, 0, 0],
            Self::Terminate => [2, 0, 0],
            Self::End => [3, 0, 0],
        };
        let mut message = [0; Self::BYTES];
        message.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        message
    }

    pub(crate) fn decode(message: [u8; Self::BYTES]) -> Option<Self> {
        let &[kind, freeze_at, end_at] = message.as_chunks().0 else { return None };
        let time = |word| Duration::from_micros(u64::from_le_bytes(word));
        match u64::from_le_bytes(kind) {
            0 => Some(Self::Renew(Lifeline { freeze_at: time(freeze_at), end_at: time(end_at) })),
            1 => Some(Self::KillTools),
            2 => Some(Self::Terminate),
            3 => Some(Self::End),
            _ => None,
        }
    }
}

/// The shim's only message, as JSON, sent once it has reclaimed all that it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) ending: Ending,
    /// No process is left.
    pub(crate) clean: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Natural(Status),
    /// Killed on the agent's order.
    Ordered,
    Deadline,
    Lifeline,
    OutOfMemory,
    NotRunnable,
    NotConfined,
    /// The shim died, or lost sight of the command.
    Lost,
}
