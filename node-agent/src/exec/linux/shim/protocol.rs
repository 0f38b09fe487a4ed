//! What the agent and a shim say to each other. Both are the same build, so nothing is versioned.
//!
//! 1. The shim sends a pidfd for itself.
//! 2. The agent sends the command's stdio, then the length of an [`EncodedJob`] and the job itself.
//! 3. For a sandbox, the shim sends the listeners that it has bound inside it.
//! 4. The agent sends any number of [`Instruction`]s.
//! 5. Once it has killed all that it can, the shim sends an [`Outcome`](crate::exec::Outcome) as JSON.
//!
//! Every time is an [`uptime`](crate::exec::uptime).

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exec::Environment;
use crate::exec::linux::Enforcement;
use crate::exec::watchdog::WatchdogTimer;

/// The `argv[0]` that makes the program the spawner, and the name that it and its shims go by.
pub(in crate::exec::linux) const NAME: &str = remuda_common::limits::SHIM_NAME;

/// A command. It goes straight to its shim, so the spawner never holds a key for a later one to inherit.
#[derive(prost::Message)]
#[prost(skip_debug)]
pub(in crate::exec::linux) struct EncodedJob {
    #[prost(bytes, repeated, tag = "1")]
    argv: Vec<Vec<u8>>,
    /// Each name, followed by its value.
    #[prost(bytes, repeated, tag = "2")]
    environment: Vec<Vec<u8>>,
    #[prost(bytes, tag = "3")]
    directory: Vec<u8>,
    /// [`JobSettings`], as JSON.
    #[prost(bytes, tag = "4")]
    pub(super) settings: Vec<u8>,
}

impl EncodedJob {
    pub(in crate::exec::linux) fn new(
        argv: Vec<OsString>,
        environment: &Environment,
        directory: &Path,
        settings: &JobSettings,
    ) -> io::Result<Self> {
        let variables = environment.iter().flat_map(|(name, value)| [name, value]);
        Ok(Self {
            argv: argv.into_iter().map(OsString::into_vec).collect(),
            environment: variables.map(|text| text.as_bytes().to_vec()).collect(),
            directory: std::path::absolute(directory)?.into_os_string().into_vec(),
            settings: serde_json::to_vec(settings)?,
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

/// The limits under which a shim runs its command.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::exec::linux) struct JobSettings {
    /// Stderr is a terminal.
    pub(in crate::exec::linux) has_terminal: bool,
    pub(in crate::exec::linux) deadline: Duration,
    pub(in crate::exec::linux) timer: WatchdogTimer,
    pub(in crate::exec::linux) enforcement: Enforcement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::exec::linux) enum Instruction {
    Renew(WatchdogTimer),
    KillTools,
    Terminate,
    End,
    Interrupt,
}

impl Instruction {
    pub(in crate::exec::linux) const BYTES: usize = 24;

    pub(in crate::exec::linux) fn encode(self) -> [u8; Self::BYTES] {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let words = match self {
            Self::Renew(timer) => [0, micros(timer.freeze_at), micros(timer.end_at)],
            Self::KillTools => [1, 0, 0],
            Self::Terminate => [2, 0, 0],
            Self::End => [3, 0, 0],
            Self::Interrupt => [4, 0, 0],
        };
        let mut message = [0; Self::BYTES];
        message.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        message
    }

    pub(in crate::exec::linux) fn decode(message: [u8; Self::BYTES]) -> Option<Self> {
        let &[kind, freeze_at, end_at] = message.as_chunks().0 else { return None };
        let time = |word| Duration::from_micros(u64::from_le_bytes(word));
        match u64::from_le_bytes(kind) {
            0 => Some(Self::Renew(WatchdogTimer { freeze_at: time(freeze_at), end_at: time(end_at) })),
            1 => Some(Self::KillTools),
            2 => Some(Self::Terminate),
            3 => Some(Self::End),
            4 => Some(Self::Interrupt),
            _ => None,
        }
    }
}
