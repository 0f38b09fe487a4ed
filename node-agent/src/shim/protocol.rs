//! What the agent and a shim say to each other. Both are the same build, so nothing is versioned.
//! The shim greets with a pidfd. The agent sends the command's stdio, a [`Job`] after its length, and
//! then [`Order`]s. The shim's last word is an [`Outcome`].
//!
//! Every time is an [`uptime`](crate::platform::uptime).

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::platform::{CgroupPlan, Sandbox, StartError, Status};
use crate::provider::Environment;

/// The `argv[0]` that makes the program the spawner, and the name that it and its shims go by. It
/// leaves out "remuda", so that whoever kills the agent by name spares those who clean up after it.
pub(crate) const NAME: &str = "turn-shim";

/// A command. It goes straight to its shim, so the spawner never holds a key for a later one to inherit.
#[derive(prost::Message)]
#[prost(skip_debug)]
pub(crate) struct Job {
    #[prost(bytes, repeated, tag = "1")]
    argv: Vec<Vec<u8>>,
    /// Names and values by turns.
    #[prost(bytes, repeated, tag = "2")]
    environment: Vec<Vec<u8>>,
    #[prost(bytes, tag = "3")]
    directory: Vec<u8>,
    /// [`Terms`], as JSON.
    #[prost(bytes, tag = "4")]
    pub(super) terms: Vec<u8>,
}

impl Job {
    pub(crate) fn new(
        argv: Vec<OsString>,
        environment: &Environment,
        directory: &Path,
        terms: &Terms,
    ) -> io::Result<Self> {
        let variables = environment.iter().flat_map(|(name, value)| [name, value]);
        Ok(Self {
            argv: argv.into_iter().map(OsString::into_vec).collect(),
            environment: variables.map(|text| text.as_bytes().to_vec()).collect(),
            directory: std::path::absolute(directory)?.into_os_string().into_vec(),
            terms: serde_json::to_vec(terms)?,
        })
    }

    /// The program is looked up on the command's own `PATH`.
    pub(super) fn command(&self) -> Command {
        let mut argv = self.argv.iter().map(|argument| OsStr::from_bytes(argument));
        let mut command = Command::new(argv.next().unwrap_or_default());
        command.args(argv).env_clear();
        for [name, value] in self.environment.as_chunks().0 {
            command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
        }
        command
    }

    pub(super) fn directory(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.directory))
    }
}

/// How a command is held.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Terms {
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

/// As JSON, sent once the shim has reclaimed all that it can.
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
    NotStarted(StartError),
    /// The shim died, or lost sight of the command.
    Lost,
}
