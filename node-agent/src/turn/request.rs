//! What goes into a turn, what steers it, and what comes out.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::failure::Failure;
use remuda_common::limits::{DEFAULT_STALL_TIMEOUT, DEFAULT_TOOL_TIMEOUT, DEFAULT_TURN_TIMEOUT};
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Cap, Price, Usage};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::provider::Binding;

/// One turn, fully resolved. It has no `Debug`, so that a prompt cannot reach a log.
#[derive(Clone, Default)]
pub(crate) struct TurnRequest {
    /// Names the transcript.
    pub(crate) attempt_id: String,
    pub(crate) identity: Identity,
    pub(crate) binding: String,
    /// That binding as this run's workspace has it, if that differs from the node's.
    pub(crate) adapted: Option<Box<Binding>>,
    pub(crate) directory: PathBuf,
    pub(crate) system_prompt: String,
    pub(crate) prompt: String,
    /// What the `shell` binding runs.
    pub(crate) script: Option<String>,
    /// A JSON Schema for the output.
    pub(crate) schema: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) effort: Option<String>,
    pub(crate) allowed_tools: Vec<String>,
    pub(crate) session: Option<Session>,
    pub(crate) clocks: Clocks,
    /// The prompt asks for subagents, for fan-out or as reviewers.
    pub(crate) subagents: bool,
    /// The turn should change nothing. A hint, which not every CLI can take.
    pub(crate) read_only: bool,
    pub(crate) pass_claude_md: bool,
    /// Where a confined turn may write, besides its directory and its CLI's state.
    pub(crate) writable: Vec<PathBuf>,
    /// The operator's prices, by model.
    pub(crate) prices: Arc<BTreeMap<String, Price>>,
    /// The largest request seen so far in this run, or zero.
    pub(crate) request_estimate: Amount,
}

/// The values of `REMUDA_RUN_ID`, `REMUDA_STEP_ID` and `REMUDA_ATTEMPT`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    pub(crate) run_id: String,
    pub(crate) step_id: String,
    pub(crate) attempt: u32,
}

impl Identity {
    pub(crate) fn variables(&self) -> [(&'static str, String); 3] {
        [
            ("REMUDA_RUN_ID", self.run_id.clone()),
            ("REMUDA_STEP_ID", self.step_id.clone()),
            ("REMUDA_ATTEMPT", self.attempt.to_string()),
        ]
    }
}

/// A session to resume.
#[derive(Clone, Debug)]
pub(crate) struct Session {
    pub(crate) id: String,
    /// If the CLI does not know the session, fail instead of starting afresh.
    pub(crate) required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Clocks {
    pub(crate) turn: Duration,
    pub(crate) stall: Duration,
    /// Takes the place of `stall` while a tool call is in flight.
    pub(crate) tool: Duration,
}

impl Default for Clocks {
    fn default() -> Self {
        Self { turn: DEFAULT_TURN_TIMEOUT, stall: DEFAULT_STALL_TIMEOUT, tool: DEFAULT_TOOL_TIMEOUT }
    }
}

/// What can end a turn or a command from outside. A dropped sender leaves its last value in force.
#[derive(Clone)]
pub(crate) struct Leash {
    pub(crate) cancel: CancellationToken,
    /// When the node's lease ends, as an [`uptime`](crate::platform::uptime).
    pub(crate) lease: watch::Receiver<Duration>,
}

impl Default for Leash {
    /// Not cancelled, and with a lease that never ends.
    fn default() -> Self {
        Self { cancel: CancellationToken::new(), lease: watch::channel(Duration::MAX).1 }
    }
}

/// The live inputs and outputs of a turn.
#[derive(Clone)]
pub(crate) struct Control {
    pub(crate) leash: Leash,
    /// What the turn may spend in all.
    pub(crate) allowance: watch::Receiver<Cap>,
    /// Always current, but receivers are woken only when [`Progress::needed`] changes.
    pub(crate) progress: watch::Sender<Progress>,
    /// Cumulative, and sent as each model request is metered.
    pub(crate) usage: watch::Sender<Usage>,
}

impl Default for Control {
    fn default() -> Self {
        Self {
            leash: Leash::default(),
            allowance: watch::channel(Cap::NONE).1,
            progress: watch::Sender::default(),
            usage: watch::Sender::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) bytes: u64,
    pub(crate) tool_calls: u64,
    pub(crate) tool_in_flight: bool,
    /// The allowance that the turn needs in order to go on. It is sent before the usage that raised
    /// it, and also rises when subagents start.
    pub(crate) needed: Amount,
}

/// It has no `Debug`, so that output cannot reach a log.
pub(crate) struct TurnReport {
    pub(crate) result: Result<String, Failure>,
    /// Given on failure too, so that a capped or stalled turn can be resumed.
    pub(crate) session_id: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) usage: Usage,
    pub(crate) permission_denials: u32,
    /// The assistant's last signal, in a turn that succeeded or finished before it stalled.
    pub(crate) signal: Option<Signal>,
    /// The provider reported success and then never exited.
    pub(crate) finished_before_stall: bool,
}
