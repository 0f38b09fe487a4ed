//! What is known about one run of a CLI: the sum of its dialect's observations.

use jiff::Timestamp;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::is_identifier;
use remuda_common::signal::Signal;
use remuda_common::usage::{Tokens, Usage};
use remuda_proto::v1::ActivityKind;

use super::cause::{self, ErrorFields};
use super::startup::StartupOutput;
use super::tool_calls::ToolCalls;
use super::{Observation, OutputRules, UsageLog, rejected};
use crate::activity::{self, Pending};
use crate::exec::ExitStatus;
use crate::lines::Tail;
use crate::spend::{Guard, Meter, Reading, Stage, fingerprint};

/// How much terminal text may explain a failure.
pub(super) const ERROR_TEXT_BYTES: usize = 4 * 1024;
const MAX_OPEN_TOOLS: usize = 256;
/// Longer than any signal, so that one split across two pieces of a message is seen whole.
const SIGNAL_OVERLAP_BYTES: usize = 40;

/// The facts that still matter once the CLI has ended.
#[derive(Default)]
pub(crate) struct Summary {
    pub(crate) session: Option<String>,
    pub(crate) model: Option<String>,
    /// The last signal in the assistant's own words.
    pub(crate) signal: Option<Signal>,
    pub(crate) tool_calls: u64,
    pub(crate) permission_denials: u32,
    /// The CLI has reported success.
    pub(crate) finished: bool,
    /// It does not know the session that it was asked to resume.
    pub(crate) unknown_session: bool,
    /// It failed before it began, for a reason that a second start cures.
    pub(crate) false_start: bool,
}

/// A dialect reads these, and adds to them through [`Facts::observe`].
pub(crate) struct Facts<'a> {
    rules: &'a OutputRules,
    guard: &'a mut Guard,
    summary: Summary,
    /// When the bytes being read arrived.
    now: Timestamp,
    /// The end of what was printed on the terminal outside any frame.
    terminal_text: Tail,
    startup: StartupOutput,
    usage_logs: Vec<UsageLog>,
    /// The latest reply called no tool, so no request should follow it.
    is_last_reply: bool,
    /// The CLI was made to print its usage, and was killed as soon as it had.
    was_flushed: bool,
    /// The CLI's totals by model, which wait until its usage logs have been read.
    waiting_totals: Vec<(Option<String>, Tokens)>,
    open_tools: Vec<u64>,
    recent_speech: Tail,
    /// A fingerprint of the latest message. Some CLIs say their last one again with their result.
    last_message: u64,
    calls: ToolCalls,
    /// `None` while nobody keeps the turn's activity.
    activity: Option<Pending>,
}

impl<'a> Facts<'a> {
    pub(super) fn new(rules: &'a OutputRules, guard: &'a mut Guard, now: Timestamp) -> Self {
        Self {
            rules,
            guard,
            summary: Summary::default(),
            now,
            terminal_text: Tail::new(ERROR_TEXT_BYTES),
            startup: StartupOutput::starting_at(now),
            usage_logs: Vec::new(),
            is_last_reply: false,
            was_flushed: false,
            waiting_totals: Vec::new(),
            open_tools: Vec::new(),
            recent_speech: Tail::new(SIGNAL_OVERLAP_BYTES),
            last_message: 0,
            calls: ToolCalls::default(),
            activity: None,
        }
    }

    pub(super) fn observe(&mut self, observation: Observation<'_>) {
        let summary = &mut self.summary;
        match observation {
            Observation::Session(id) => keep_identifier(&mut summary.session, id),
            Observation::Model(name) => keep_identifier(&mut summary.model, name),
            Observation::KeyInUse => self.guard.end_subscription(),
            Observation::Follow(log) => self.usage_logs.push(log),

            Observation::RequestStarted => {
                // The guard may have let the previous reply through because it seemed to be the last.
                if self.is_last_reply {
                    self.guard.expect_request();
                }
                self.observe(Observation::StillWorking);
            }
            Observation::RequestBrokeOff => self.guard.expect_request(),
            Observation::RequestOpened(reading) => self.guard.open_request(reading),
            Observation::ReplyEnded { is_last } => {
                self.guard.close_request();
                self.is_last_reply = is_last;
            }
            Observation::Billed(reading) => self.guard.bill(reading),
            Observation::Unrecorded { requests } => self.guard.charge_unrecorded(requests),
            Observation::SideRequest { searches } => self.guard.charge_side_request(searches),
            Observation::Total(reading) => self.guard.settle(reading),
            Observation::TotalAfterLogs { model, tokens } => {
                if self.waiting_totals.len() < Usage::MAX_MODELS {
                    let model = model.filter(|model| is_identifier(model));
                    self.waiting_totals.push((model.map(str::to_owned), tokens));
                }
            }

            Observation::Said(text) => {
                self.look_for_signal(text);
                if let Some(pending) = &mut self.activity
                    && self.last_message != fingerprint(text)
                {
                    self.last_message = fingerprint(text);
                    pending.push_text(ActivityKind::Speech, format!("{text}\n").as_bytes());
                }
            }
            Observation::SaidPart(text) => {
                self.look_for_signal(text);
                self.show(ActivityKind::Speech, text.as_bytes());
            }
            Observation::ToolCalled(call) => {
                self.last_message = 0;
                if let Some((entry, pending)) = self.calls.start(&call).zip(self.activity.as_mut()) {
                    pending.push(entry.clone());
                }
            }
            Observation::ToolAnswered { id, result, failed } => {
                if let Some((start, pending)) = self.calls.end(id, result).zip(self.activity.as_mut()) {
                    pending.push(activity::ended(start, &result.text(), failed));
                }
            }
            Observation::ToolStarted(id) => {
                if !self.open_tools.contains(&fingerprint(id)) {
                    self.observe(Observation::ToolsMayRun(id));
                    self.observe(Observation::ToolRan);
                }
            }
            Observation::ToolsMayRun(id) => {
                let id = fingerprint(id);
                if !self.open_tools.contains(&id) && self.open_tools.len() < MAX_OPEN_TOOLS {
                    self.open_tools.push(id);
                }
            }
            Observation::ToolEnded(id) => {
                let id = fingerprint(id);
                self.open_tools.retain(|&open| open != id);
            }
            Observation::AllToolsEnded => self.open_tools.clear(),
            Observation::ToolRan => {
                summary.tool_calls += 1;
                self.guard.count_tool_call();
            }
            Observation::ToolDenied => {
                summary.permission_denials = summary.permission_denials.saturating_add(1)
            }
            Observation::DeniedInAll(count) => {
                summary.permission_denials = summary.permission_denials.max(count)
            }
            Observation::Subagents(running) => self.guard.set_subagents(running as u64),

            Observation::Result { succeeded } => {
                self.guard.close_request();
                summary.finished = succeeded;
            }
            Observation::StillWorking => {
                summary.finished = false;
                self.is_last_reply = false;
            }
            Observation::FalseStart => summary.false_start = true,
        }
    }

    fn look_for_signal(&mut self, text: &str) {
        // Every signal ends in `>`, and most text has none.
        if text.contains('>') {
            let joined = String::from_utf8_lossy(self.recent_speech.bytes()) + text;
            self.summary.signal = Signal::last_in(&joined).or(self.summary.signal);
        }
        self.recent_speech.push(text.as_bytes());
    }
}

/// Questions about the run so far.
impl Facts<'_> {
    pub(super) fn now(&self) -> Timestamp {
        self.now
    }

    pub(super) fn session(&self) -> Option<&str> {
        self.summary.session.as_deref()
    }

    /// The session's id, if it can be part of a file's name.
    pub(super) fn session_in_path(&self) -> Option<&str> {
        self.session().filter(|id| !id.contains('/'))
    }

    pub(crate) fn model(&self) -> Option<&str> {
        self.summary.model.as_deref()
    }

    pub(crate) fn guard(&self) -> &Guard {
        self.guard
    }

    pub(super) fn meter(&self) -> &Meter {
        self.guard.meter()
    }

    pub(super) fn subagents(&self) -> u64 {
        self.guard.subagents()
    }

    pub(crate) fn usage_logs(&self) -> &[UsageLog] {
        &self.usage_logs
    }

    pub(crate) fn tool_calls(&self) -> u64 {
        self.summary.tool_calls
    }

    /// How often one tool call has had one result, with nothing new in between.
    pub(crate) fn repeats(&self) -> u32 {
        self.calls.repeats()
    }

    pub(crate) fn in_tool(&self) -> bool {
        !self.open_tools.is_empty()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.summary.finished
    }

    pub(crate) fn stage(&self) -> Stage {
        match (self.summary.finished, self.is_last_reply) {
            (true, _) => Stage::Finished,
            (false, true) => Stage::LastReply,
            (false, false) => Stage::Working,
        }
    }

    /// The CLI is neither running a tool nor done, so it may be waiting for the model.
    pub(super) fn may_be_requesting(&self) -> bool {
        !self.in_tool() && self.stage() == Stage::Working
    }

    pub(super) fn was_flushed(&self) -> bool {
        self.was_flushed
    }

    pub(super) fn startup(&self) -> &StartupOutput {
        &self.startup
    }

    pub(super) fn terminal_text(&self) -> String {
        String::from_utf8_lossy(self.terminal_text.bytes()).into_owned()
    }
}

/// Failures, which are worked out from the provider's text and hold none of it.
impl Facts<'_> {
    /// The failure that a provider's error describes. The error's own words go only to the activity feed.
    pub(super) fn reject(&mut self, error: ErrorFields<'_>) -> Failure {
        if let Some(pending) = self.activity.as_mut().filter(|_| !error.text.is_empty()) {
            pending.push(activity::notice(error.text));
        }
        self.classify(error)
    }

    /// As [`Self::reject`], for text that the feed has already.
    pub(super) fn classify(&self, error: ErrorFields<'_>) -> Failure {
        cause::rejection(error, self.now, || self.rules.time_zone())
    }

    /// The CLI does not know the session that it was asked to resume.
    pub(super) fn reject_session(&mut self) -> Failure {
        self.summary.unknown_session = true;
        rejected(Cause::InvalidRequest)
    }

    /// The failure of a CLI that exited with no result. Errors at start-up are only terminal text.
    pub(super) fn unexplained(&mut self, status: ExitStatus) -> Failure {
        let text = self.terminal_text();
        // Once the model has answered, terminal text is as likely a tool's as the CLI's.
        if !matches!(status, ExitStatus::Exited(1..)) || text.trim().is_empty() || self.meter().requests() > 0
        {
            Category::ProviderRuntime.into()
        } else if cause::is_unknown_session(&text) {
            self.reject_session()
        } else if self.startup.rejects_flag() {
            rejected(Cause::RejectedFlag)
        } else {
            self.classify(ErrorFields::text(&text))
        }
    }
}

/// What the [`Reader`](super::Reader) adds, which is not for a dialect to call.
impl Facts<'_> {
    pub(super) fn guard_mut(&mut self) -> &mut Guard {
        self.guard
    }

    pub(super) fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Takes a line, without its escape sequences, that was printed outside any frame.
    pub(super) fn push_terminal_line(&mut self, line: &[u8]) {
        self.startup.push(line, self.now);
        self.terminal_text.push(line);
        self.terminal_text.push(b"\n");
        self.show(ActivityKind::Output, line);
        self.show(ActivityKind::Output, b"\n");
    }

    /// Adds a piece of speech or output to the activity.
    pub(super) fn show(&mut self, kind: ActivityKind, bytes: &[u8]) {
        if let Some(pending) = &mut self.activity {
            pending.push_text(kind, bytes);
        }
    }

    pub(super) fn activity(&mut self) -> &mut Option<Pending> {
        &mut self.activity
    }

    pub(super) fn end_startup(&mut self) {
        self.startup.end();
    }

    pub(super) fn disregard_result(&mut self) {
        self.summary.finished = false;
    }

    pub(super) fn set_flushed(&mut self) {
        self.was_flushed = true;
    }

    /// Adds whatever the totals hold beyond the usage logs. A total that names no model cannot be
    /// compared with them, so it counts only if they were empty.
    pub(super) fn settle_totals(&mut self) {
        let has_records = self.meter().requests() > 0;
        for (model, tokens) in std::mem::take(&mut self.waiting_totals) {
            if model.is_some() || !has_records {
                self.guard.settle(Reading::unpriced(None, model.as_deref(), tokens));
            }
        }
    }

    pub(super) fn into_summary(self) -> Summary {
        self.summary
    }
}

fn keep_identifier(slot: &mut Option<String>, id: &str) {
    if slot.as_deref() != Some(id) && is_identifier(id) {
        *slot = Some(id.to_owned());
    }
}
