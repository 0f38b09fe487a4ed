//! What the agent says to a shim: one [`EncodedJob`], and then any number of [`Instruction`]s. Both are the same
//! build, so nothing is versioned. Every time is an [`uptime`](crate::exec::uptime).

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use prost::Message;
use remuda_system::paths::os_string;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::exec::watchdog::WatchdogTimer;
use crate::exec::{CancelScope, Flush, Job};

/// A command. It goes straight to its shim, so the spawner never holds a key for a later one to inherit.
#[derive(prost::Message)]
#[prost(skip_debug)]
pub(in crate::exec) struct EncodedJob {
    #[prost(bytes, repeated, tag = "1")]
    argv: Vec<Vec<u8>>,
    /// Each name, followed by its value.
    #[prost(bytes, repeated, tag = "2")]
    environment: Vec<Vec<u8>>,
    #[prost(bytes, tag = "3")]
    directory: Vec<u8>,
    /// The shim's own settings, as JSON.
    #[prost(bytes, tag = "4")]
    settings: Vec<u8>,
}

impl EncodedJob {
    pub(in crate::exec) fn new(job: &Job<'_>, settings: &impl Serialize) -> io::Result<Self> {
        let bytes = |text: &OsString| text.as_encoded_bytes().to_vec();
        Ok(Self {
            argv: job.argv.iter().map(bytes).collect(),
            environment: job.environment.iter().flat_map(|(name, value)| [name, value]).map(bytes).collect(),
            directory: std::path::absolute(job.directory)?.into_os_string().into_encoded_bytes(),
            settings: serde_json::to_vec(settings)?,
        })
    }

    pub(in crate::exec) fn to_message(&self) -> Vec<u8> {
        sized(&self.encode_to_vec())
    }

    pub(in crate::exec) fn read(source: impl Read) -> io::Result<Self> {
        Ok(Self::decode(&*read_sized(source)?)?)
    }

    pub(in crate::exec) fn settings<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.settings)?)
    }

    pub(in crate::exec) fn argv(&self) -> Vec<OsString> {
        self.argv.iter().cloned().map(os_string).collect()
    }

    /// A command for `program` with the job's variables, and so looked up on the job's own `PATH`.
    pub(in crate::exec) fn command_for(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear();
        for [name, value] in self.environment.as_chunks().0 {
            command.env(os_string(name.clone()), os_string(value.clone()));
        }
        command
    }

    #[cfg(unix)]
    pub(in crate::exec) fn command(&self) -> Command {
        let mut argv = self.argv().into_iter();
        let mut command = self.command_for(argv.next().unwrap_or_default().as_ref());
        command.args(argv);
        command
    }

    pub(in crate::exec) fn directory(&self) -> PathBuf {
        os_string(self.directory.clone()).into()
    }
}

/// Their length, and then the bytes.
pub(in crate::exec) fn sized(bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_ne_bytes(), bytes].concat()
}

/// The reverse of [`sized`].
pub(in crate::exec) fn read_sized(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    source.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// When a shim ends its command unasked.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::exec) struct Limits {
    pub(super) deadline: Duration,
    pub(super) timer: WatchdogTimer,
    /// For a host whose kernel cannot enforce the limit.
    pub(super) sampled_memory_limit: Option<u64>,
}

impl Limits {
    pub(in crate::exec) fn new(
        job: &Job<'_>,
        scope: &CancelScope,
        sampled_memory_limit: Option<u64>,
    ) -> Self {
        Self {
            deadline: job.deadline,
            timer: job.watchdog.timer(*scope.lease.borrow()),
            sampled_memory_limit,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::exec) enum Instruction {
    Renew(WatchdogTimer),
    Flush(Flush),
    End,
}

impl Instruction {
    const BYTES: usize = 24;

    pub(in crate::exec) fn encode(self) -> [u8; Self::BYTES] {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let words = match self {
            Self::Renew(timer) => [0, micros(timer.freeze_at), micros(timer.end_at)],
            Self::Flush(Flush::KillTools) => [1, 0, 0],
            Self::Flush(Flush::Terminate) => [2, 0, 0],
            Self::End => [3, 0, 0],
            Self::Flush(Flush::Interrupt) => [4, 0, 0],
        };
        let mut message = [0; Self::BYTES];
        message.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        message
    }

    /// `None` once the agent has gone.
    pub(in crate::exec) fn read(mut source: impl Read) -> Option<Self> {
        let mut message = [0; Self::BYTES];
        source.read_exact(&mut message).ok()?;
        let &[kind, freeze_at, end_at] = message.as_chunks().0 else { return None };
        let time = |word| Duration::from_micros(u64::from_le_bytes(word));
        match u64::from_le_bytes(kind) {
            0 => Some(Self::Renew(WatchdogTimer { freeze_at: time(freeze_at), end_at: time(end_at) })),
            1 => Some(Self::Flush(Flush::KillTools)),
            2 => Some(Self::Flush(Flush::Terminate)),
            3 => Some(Self::End),
            4 => Some(Self::Flush(Flush::Interrupt)),
            _ => None,
        }
    }
}
