//! What every dialect learns about a run, in the same terms.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::is_identifier;
use remuda_common::signal::Signal;
use remuda_common::usage::{Amount, Tokens, Usage};

use super::cause::{self, Complaint};
use super::{Opening, Trail, rejected, reset};
use crate::platform::Status;
use crate::turn::lines::Tail;
use crate::turn::meter::{Meter, Reading, fingerprint};

/// How much terminal text may explain a failure.
pub(super) const ERROR_TEXT_BYTES: usize = 4 * 1024;
const MAX_OPEN_TOOLS: usize = 256;
/// Longer than any signal, so that one split across deltas is seen whole.
const SIGNAL_OVERLAP_BYTES: usize = 40;

pub(crate) struct Facts {
    /// When the bytes being read arrived.
    pub(crate) now: Timestamp,
    /// The CLI's time zone, if it is not the host's.
    pub(crate) zone: Option<TimeZone>,
    pub(crate) session: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) signal: Option<Signal>,
    pub(crate) permission_denials: u32,
    /// The end of what was printed on the terminal outside any frame.
    pub(crate) terminal_text: Tail,
    pub(crate) opening: Opening,
    /// The CLI has reported success.
    pub(crate) finished: bool,
    /// It does not know the session that it was asked to resume.
    pub(crate) unknown_session: bool,
    /// It failed before it began, for a reason that a second start cures.
    pub(crate) false_start: bool,

    pub(crate) meter: Meter,
    /// It reports each request as it goes.
    pub(crate) meters_live: bool,
    /// Files to follow from now on.
    pub(crate) new_trails: Vec<Trail>,
    /// Something has happened to which the allowance must be applied.
    pub(crate) allowance_due: bool,
    /// The latest reply called no tool, so no request should follow it.
    pub(crate) said_last_word: bool,
    /// The part of a request in flight that is already metered.
    pub(crate) open_request: Amount,
    /// It was made to give up its usage, and was killed as soon as it had.
    pub(crate) was_flushed: bool,
    pub(crate) subagents: u64,
    pub(crate) tool_calls: u64,
    pub(crate) tool_calls_since_usage: u64,
    /// The CLI's totals by model, which wait until its records have been read.
    totals: Vec<(Option<String>, Tokens)>,
    open_tools: Vec<u64>,
    recent_speech: Tail,
}

impl Facts {
    pub(crate) fn new(meter: Meter) -> Self {
        Self {
            now: Timestamp::UNIX_EPOCH,
            zone: None,
            session: None,
            model: None,
            signal: None,
            permission_denials: 0,
            terminal_text: Tail::new(ERROR_TEXT_BYTES),
            opening: Opening::default(),
            finished: false,
            unknown_session: false,
            false_start: false,
            meter,
            meters_live: false,
            new_trails: Vec::new(),
            allowance_due: false,
            said_last_word: false,
            open_request: Amount::ZERO,
            was_flushed: false,
            subagents: 0,
            totals: Vec::new(),
            tool_calls: 0,
            tool_calls_since_usage: 0,
            open_tools: Vec::new(),
            recent_speech: Tail::new(SIGNAL_OVERLAP_BYTES),
        }
    }

    pub(crate) fn set_session(&mut self, id: Option<&str>) {
        keep_identifier(&mut self.session, id);
    }

    pub(super) fn set_model(&mut self, id: Option<&str>) {
        keep_identifier(&mut self.model, id);
    }

    /// The session's id, if it can be part of a file's name.
    pub(super) fn session_in_path(&self) -> Option<&str> {
        self.session.as_deref().filter(|id| !id.contains('/'))
    }

    /// Meters a request that has ended.
    pub(super) fn bill(&mut self, reading: Reading<'_>) {
        if self.meter.record(reading) != Amount::ZERO {
            self.allowance_due = true;
            self.tool_calls_since_usage = 0;
        }
    }

    /// Keeps a total from the stream. Were it counted now, a record read later would count again.
    pub(super) fn settle_later(&mut self, model: Option<&str>, tokens: Tokens) {
        if self.totals.len() < Usage::MAX_MODELS {
            self.totals.push((model.filter(|model| is_identifier(model)).map(str::to_owned), tokens));
        }
    }

    /// Adds whatever the totals hold beyond the records. One that names no model only stands in for them.
    pub(crate) fn settle(&mut self) {
        let has_records = self.meter.requests() > 0;
        for (model, tokens) in std::mem::take(&mut self.totals) {
            if model.is_some() || !has_records {
                self.meter.settle(Reading { id: None, model: model.as_deref(), tokens, cost: None });
            }
        }
    }

    pub(super) fn set_subagents(&mut self, running: usize) {
        self.allowance_due |= running as u64 > self.subagents;
        self.subagents = running as u64;
    }

    pub(crate) fn in_tool(&self) -> bool {
        !self.open_tools.is_empty()
    }

    pub(super) fn start_tool(&mut self, id: &str) {
        if self.hold_open(id) {
            self.count_tool_call();
        }
    }

    /// Puts the tool clock in force until [`Facts::end_tool`]. False if it already was, for this id.
    pub(super) fn hold_open(&mut self, id: &str) -> bool {
        let id = fingerprint(id);
        let is_new = !self.open_tools.contains(&id);
        if is_new && self.open_tools.len() < MAX_OPEN_TOOLS {
            self.open_tools.push(id);
        }
        is_new
    }

    pub(super) fn count_tool_call(&mut self) {
        self.tool_calls += 1;
        self.tool_calls_since_usage += 1;
    }

    pub(super) fn end_tool(&mut self, id: &str) {
        let id = fingerprint(id);
        self.open_tools.retain(|&open| open != id);
    }

    pub(super) fn end_all_tools(&mut self) {
        self.open_tools.clear();
    }

    pub(super) fn count_denial(&mut self) {
        self.permission_denials = self.permission_denials.saturating_add(1);
    }

    /// Looks for signals in the assistant's own words, which may come in pieces.
    pub(super) fn hear(&mut self, text: &str) {
        if text.contains('>') {
            let joined = String::from_utf8_lossy(self.recent_speech.bytes()) + text;
            self.signal = Signal::last_in(&joined).or(self.signal);
        }
        self.recent_speech.push(text.as_bytes());
    }

    /// The failure that a provider's error fields describe.
    pub(super) fn reject(&self, complaint: Complaint<'_>) -> Failure {
        let cause = cause::classify(complaint);
        let resets_at = matches!(cause, Cause::Quota | Cause::RateLimit).then(|| {
            let zone = self.zone.clone().unwrap_or_else(TimeZone::system);
            reset::find(complaint.text, self.now, &zone)
        });
        Failure { resets_at: resets_at.flatten(), ..rejected(cause) }
    }

    pub(super) fn reject_session(&mut self) -> Failure {
        self.unknown_session = true;
        rejected(Cause::InvalidRequest)
    }

    pub(super) fn terminal_text(&self) -> String {
        String::from_utf8_lossy(self.terminal_text.bytes()).into_owned()
    }

    /// The failure of a CLI that exited with no verdict. Errors at start-up are only terminal text.
    pub(super) fn unexplained(&mut self, status: Status) -> Failure {
        let text = self.terminal_text();
        // Once the model has answered, terminal text is as likely a tool's as the CLI's.
        if !matches!(status, Status::Exited(1..)) || text.trim().is_empty() || self.meter.requests() > 0 {
            Category::ProviderRuntime.into()
        } else if cause::is_unknown_session(&text) {
            self.reject_session()
        } else if self.opening.rejects_flag() {
            rejected(Cause::RejectedFlag)
        } else {
            self.reject(Complaint::text(&text))
        }
    }
}

fn keep_identifier(slot: &mut Option<String>, id: Option<&str>) {
    if let Some(id) = id.filter(|&id| slot.as_deref() != Some(id) && is_identifier(id)) {
        *slot = Some(id.to_owned());
    }
}
