//! A process to start, and what is heard from it while it runs.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use remuda_common::failure::Category;
use serde::{Deserialize, Serialize};

use super::{Environment, Isolation, Watchdog};

/// A good size for the buffer that a process's output is read into.
pub(crate) const READ_BUFFER_BYTES: usize = 64 * 1024;

pub(super) const TERMINAL_ROWS: u16 = 50;
pub(super) const TERMINAL_COLUMNS: u16 = 200;

pub(crate) struct Job<'a> {
    /// The program is looked up on the job's own `PATH`.
    pub(crate) argv: Vec<OsString>,
    pub(crate) directory: &'a Path,
    pub(crate) environment: Environment,
    /// `None` gives it an empty input.
    pub(crate) stdin: Option<Bytes>,
    pub(crate) wiring: Wiring,
    /// When it is killed, as an [`uptime`](super::uptime).
    pub(crate) deadline: Duration,
    pub(crate) watchdog: Watchdog,
    /// `None` for a program of the node's own, such as git.
    pub(crate) isolation: Option<Isolation>,
}

/// Where a process's stdout and stderr go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Wiring {
    Terminal,
    /// Stdout goes to a pipe, and stderr to a terminal.
    PipeAndTerminal,
    OnePipe,
    TwoPipes,
}

impl Wiring {
    pub(super) fn has_terminal(self) -> bool {
        matches!(self, Self::Terminal | Self::PipeAndTerminal)
    }

    /// Whether stdout is kept apart from stderr.
    pub(super) fn has_own_stdout(self) -> bool {
        matches!(self, Self::PipeAndTerminal | Self::TwoPipes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutputStream {
    /// Stderr, and stdout too unless that has a pipe of its own.
    Shared,
    Stdout,
}

pub(crate) enum Event {
    /// That many bytes are in the caller's buffer.
    Read(OutputStream, usize),
    /// The process has ended, or its shim has.
    Over,
    /// The caller must end the process, for this reason.
    Interrupted(Category),
}

/// A way to make a CLI print the usage that it is holding back, just before it is ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flush {
    /// Kill the commands that its tools are running.
    KillTools,
    /// Ask the CLI to stop.
    Terminate,
    /// Interrupt the CLI, as Ctrl-C would.
    Interrupt,
}
