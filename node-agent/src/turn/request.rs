//! What goes into a turn, what steers it, and what comes out.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use remuda_common::failure::Failure;
use remuda_common::limits::{DEFAULT_STALL_TIMEOUT, DEFAULT_TOOL_TIMEOUT, DEFAULT_TURN_TIMEOUT};
use remuda_common::note::Note;
use remuda_common::prices::PriceList;
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Cap, Usage};
use tokio::sync::watch;

use crate::dialect::Call;
use crate::exec::{CancelScope, Isolation};
use crate::gateway::AccountLink;
use crate::provider::Binding;

/// One turn, fully resolved. It has no `Debug`, so that a prompt cannot reach a log.
#[derive(Clone, Default)]
pub(crate) struct TurnRequest {
    /// Names the transcript.
    pub(crate) attempt_id: String,
    pub(crate) identity: Identity,
    pub(crate) directory: PathBuf,
    pub(crate) system_prompt: String,
    pub(crate) prompt: String,
    /// Takes the place of `prompt` if the session is resumed.
    pub(crate) follow_up: Option<String>,
    /// What the `shell` binding runs.
    pub(crate) script: Option<String>,
    /// A JSON Schema for the output.
    pub(crate) schema: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) effort: Option<String>,
    pub(crate) allowed_tools: Vec<String>,
    pub(crate) session: Option<Session>,
    pub(crate) clocks: Clocks,
    /// The turn is ended once it has repeated a tool call with one result this often. Never when zero.
    pub(crate) max_repeats: u32,
    /// The turn may end with a question.
    pub(crate) may_ask: bool,
    /// The prompt asks for subagents, for fan-out or as reviewers.
    pub(crate) subagents: bool,
    /// The turn should change nothing. A hint, which not every CLI can take.
    pub(crate) read_only: bool,
    pub(crate) pass_claude_md: bool,
    /// The attempt's isolation. A confined turn may also write to its directory and its CLI's state.
    pub(crate) isolation: Isolation,
    /// The operator's prices.
    pub(crate) prices: Arc<PriceList>,
    /// A budget demands a hard cap.
    pub(crate) needs_gateway: bool,
    /// The largest request seen so far in this run, or zero.
    pub(crate) request_estimate: Amount,
}

impl TurnRequest {
    pub(super) fn passes_claude_md(&self, binding: &Binding) -> bool {
        self.pass_claude_md || binding.config.pass_claude_md == Some(true)
    }

    /// The question that `output` ends on, if the turn may ask one.
    pub(super) fn question_in(&self, output: &str) -> Option<String> {
        self.may_ask.then(|| super::question::find(output)).flatten()
    }

    /// The call of `binding` for a new session with no spend cap.
    pub(crate) fn call<'a>(&'a self, binding: &'a Binding, scratch: &'a Path) -> Call<'a> {
        Call {
            config: &binding.config,
            environment: &binding.environment,
            directory: &self.directory,
            scratch,
            prompt: &self.prompt,
            system_prompt: Some(self.system_prompt.as_str()).filter(|text| !text.is_empty()),
            script: self.script.as_deref(),
            schema: self.schema.as_deref(),
            model: binding.model(self.model.as_deref()),
            effort: self.effort.as_deref(),
            allowed_tools: &self.allowed_tools,
            tool_timeout: self.clocks.tool,
            resume: None,
            capped: false,
            gateway: None,
            confined: self.isolation.is_confined(),
            subagents: self.subagents,
            read_only: self.read_only,
            pass_claude_md: self.passes_claude_md(binding),
            now: Timestamp::now(),
            entropy: fastrand::u128(..),
        }
    }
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

impl Clocks {
    pub(super) fn for_binding(self, binding: &Binding) -> Self {
        let may_be_silent = binding.kind.works_in_silence && binding.config.stall_timeout.is_none();
        // Twice as long, so that the turn's own limit is the one that is reported.
        if may_be_silent { Self { stall: self.turn.saturating_mul(2), ..self } } else { self }
    }
}

impl Default for Clocks {
    fn default() -> Self {
        Self { turn: DEFAULT_TURN_TIMEOUT, stall: DEFAULT_STALL_TIMEOUT, tool: DEFAULT_TOOL_TIMEOUT }
    }
}

/// The live inputs and outputs of a turn.
#[derive(Clone)]
pub(crate) struct Control {
    pub(crate) scope: CancelScope,
    /// What the turn may spend in all.
    pub(crate) allowance: watch::Receiver<Cap>,
    /// Always current, but receivers are woken only when [`Progress::needed`] changes.
    pub(crate) progress: watch::Sender<Progress>,
    /// Cumulative, and sent as each model request is metered.
    pub(crate) usage: watch::Sender<Usage>,
    /// For a turn that goes through the gateway, this takes the place of `usage` and of changes to `allowance`.
    pub(crate) account: AccountLink,
}

impl Default for Control {
    fn default() -> Self {
        Self {
            scope: CancelScope::default(),
            allowance: watch::channel(Cap::NONE).1,
            progress: watch::Sender::default(),
            usage: watch::Sender::default(),
            account: AccountLink::default(),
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
    /// After a stop at the cap: the least allowance with which another turn could go on.
    pub(crate) shortfall: Amount,
    pub(crate) permission_denials: u32,
    /// The assistant's last signal, in a turn that succeeded or finished before it stalled.
    pub(crate) signal: Option<Signal>,
    /// What the assistant asked, in a turn that succeeded and was allowed to.
    pub(crate) question: Option<String>,
    /// What a failure, which holds no text, cannot say about itself.
    pub(crate) note: Option<Note>,
    /// The provider reported success and then never exited.
    pub(crate) finished_before_stall: bool,
}
