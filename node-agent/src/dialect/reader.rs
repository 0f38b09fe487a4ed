//! Cuts a CLI's output into lines and frames for its dialect, within every bound on size.

use std::borrow::Cow;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use regex::bytes::Regex;
use remuda_common::binding::UsageFields;
use remuda_common::failure::{Category, Failure};
use remuda_common::limits::OUTPUT_BYTES;
use remuda_proto::v1::ActivityKind;

use super::launch::Parsing;
use super::usage_fields::UsageReader;
use super::{Answer, Dialect, Facts, Frame, Framing, Observation, Summary, questions};
use crate::activity::Pending;
use crate::exec::{ExitStatus, Flush, OutputStream};
use crate::lines::{Assembler, Piece};
use crate::spend::Guard;

/// How a binding's output is to be read.
#[derive(Clone)]
pub(crate) struct OutputRules {
    pub(crate) framing: Framing,
    pub(crate) line_bytes: usize,
    pub(crate) ceiling_bytes: u64,
    /// Finds the session's id in the output of a CLI that is not shipped.
    pub(crate) session_pattern: Option<Regex>,
    /// Where the usage is in the frames of a CLI that is not shipped.
    pub(crate) usage: Option<UsageFields>,
    /// The zone in which the CLI tells the time, if that is not the host's.
    pub(crate) zone: Option<TimeZone>,
    /// Looks up the host's zone, which this layer cannot do for itself.
    pub(crate) host_zone: fn() -> TimeZone,
}

impl OutputRules {
    pub(super) fn time_zone(&self) -> TimeZone {
        self.zone.clone().unwrap_or_else(self.host_zone)
    }
}

/// Reads one run of a CLI.
pub(crate) struct Reader<'a> {
    shared: Assembler,
    stdout: Assembler,
    bytes: u64,
    /// All of stdout, for a CLI whose answer that is.
    raw: Vec<u8>,
    /// Every line of `raw` before this offset is known to be within the limit.
    raw_line_start: usize,
    parser: Parser<'a>,
}

/// The part of a [`Reader`] that takes whole lines.
struct Parser<'a> {
    rules: &'a OutputRules,
    usage: Option<UsageReader<'a>>,
    dialect: Box<dyn Dialect>,
    facts: Facts<'a>,
    /// The last thing that was printed is a line that looks like a question to a person.
    has_asked: bool,
}

impl<'a> Reader<'a> {
    /// `now` is when the CLI started. All the usage that is read goes to `guard`.
    pub(crate) fn new(
        rules: &'a OutputRules,
        parsing: Parsing,
        guard: &'a mut Guard,
        now: Timestamp,
    ) -> Self {
        let usage = rules.usage.as_ref().map(UsageReader::new);
        let mut facts = Facts::new(rules, guard, now);
        if parsing.prompt_looks_like_flag {
            facts.end_startup();
        }
        Self {
            shared: Assembler::new(rules.line_bytes),
            stdout: Assembler::new(rules.line_bytes),
            bytes: 0,
            raw: Vec::new(),
            raw_line_start: 0,
            parser: Parser { rules, usage, dialect: parsing.dialect, facts, has_asked: false },
        }
    }

    pub(crate) fn facts(&self) -> &Facts<'a> {
        &self.parser.facts
    }

    pub(crate) fn guard_mut(&mut self) -> &mut Guard {
        self.parser.facts.guard_mut()
    }

    /// The activity that is yet to be written. None is gathered until the caller puts a list here.
    pub(crate) fn activity(&mut self) -> &mut Option<Pending> {
        self.parser.facts.activity()
    }

    /// How much output there has been.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the CLI may be waiting for a person. One that has reported success has nothing left to ask.
    pub(crate) fn may_be_asking(&self) -> bool {
        self.parser.has_asked && !self.facts().is_finished()
    }

    /// Takes output that arrived at `now`. An error ends the turn at once.
    pub(crate) fn push(&mut self, stream: OutputStream, bytes: &[u8], now: Timestamp) -> Result<(), Failure> {
        self.parser.facts.set_time(now);
        let room = self.parser.rules.ceiling_bytes.saturating_sub(self.bytes);
        let within = &bytes[..bytes.len().min(usize::try_from(room).unwrap_or(usize::MAX))];
        self.bytes += bytes.len() as u64;
        match (stream, self.parser.rules.framing) {
            (OutputStream::Stdout, Framing::Raw) | (_, Framing::Merged) => self.push_raw(within),
            (OutputStream::Stdout, _) => self.stdout.push(within, |piece| self.parser.take(stream, piece)),
            (OutputStream::Shared, _) => self.shared.push(within, |piece| self.parser.take(stream, piece)),
        }?;
        if self.parser.has_asked {
            let unfinished = &within[memchr::memrchr(b'\n', within).map_or(0, |end| end + 1)..];
            self.parser.has_asked = questions::is_blank(&questions::without_escapes(unfinished));
        }
        if within.len() < bytes.len() { Err(Category::OutputLimit.into()) } else { Ok(()) }
    }

    fn push_raw(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if self.raw.len() + bytes.len() > OUTPUT_BYTES {
            return Err(Category::OutputLimit.into());
        }
        self.raw.extend_from_slice(bytes);
        self.parser.facts.show(ActivityKind::Output, bytes);
        if !questions::is_blank(bytes) {
            self.parser.note_work();
        }
        // Only a stretch longer than the limit can hold a line that is, so most bytes are never looked at.
        let limit = self.parser.rules.line_bytes;
        while let Some(stretch) = self.raw[self.raw_line_start..].get(..=limit) {
            let after = self.raw.get(self.raw_line_start + limit + 1);
            match (memchr::memrchr(b'\n', stretch), stretch[limit], after) {
                (Some(end), ..) => self.raw_line_start += end + 1,
                (None, b'\r', Some(b'\n')) => self.raw_line_start += limit + 2,
                (None, b'\r', None) => break,
                (None, ..) => return Err(Category::OutputLimit.into()),
            }
        }
        Ok(())
    }

    /// Judges a turn that exited by itself. `read_file` is called only if the answer is in a file.
    pub(crate) fn verdict(
        &mut self,
        status: ExitStatus,
        read_file: impl FnOnce() -> Result<Vec<u8>, Failure>,
    ) -> Result<String, Failure> {
        // The exit finishes a last line that has no line ending. It cannot be waiting for an answer.
        for (stream, rest) in
            [(OutputStream::Stdout, self.stdout.take_rest()), (OutputStream::Shared, self.shared.take_rest())]
        {
            if !rest.is_empty() {
                self.parser.parse(stream, &rest)?;
            }
        }
        self.parser.find_session(&self.raw);
        let Parser { dialect, facts, .. } = &mut self.parser;
        facts.settle_totals();
        let output = match dialect.verdict(status, facts)? {
            Answer::Text(text) => text,
            Answer::Stdout => into_text(std::mem::take(&mut self.raw)),
            Answer::File { may_be_empty } => match read_file()? {
                content if content.is_empty() && !may_be_empty => {
                    return Err(Category::ProviderRuntime.into());
                }
                content => into_text(content),
            },
        };
        if output.len() + facts.session().map_or(0, str::len) > OUTPUT_BYTES {
            return Err(Category::OutputLimit.into());
        }
        Ok(output)
    }

    /// Takes a line of one of the CLI's usage logs.
    pub(crate) fn record(&mut self, line: &[u8]) {
        if let Some(record) = Frame::parse(&as_text(line)) {
            self.parser.dialect.record(&record, &mut self.parser.facts);
        }
    }

    /// The usage logs have been read to their end, so the CLI's totals can be compared with them.
    pub(crate) fn end_records(&mut self) {
        self.parser.facts.settle_totals();
    }

    /// What would make the CLI report a request that it is holding back, if it is.
    pub(crate) fn flush(&self) -> Option<Flush> {
        self.parser.dialect.flush(self.facts())
    }

    /// The CLI was flushed and then killed. Any result that it gave in between is our doing, and is
    /// disregarded. `has_reported` says whether the flush brought its usage.
    pub(crate) fn end_flush(&mut self, has_reported: bool) {
        self.parser.facts.disregard_result();
        if has_reported {
            self.parser.facts.set_flushed();
        }
    }

    /// How many requests may have been billed and not reported, were the CLI killed now.
    pub(crate) fn unreported_requests(&self) -> u64 {
        self.parser.dialect.unreported_requests(self.facts())
    }

    /// A failure, with whatever the CLI's usage logs have since added to it.
    pub(crate) fn explain(&self, failure: Failure) -> Failure {
        self.parser.dialect.explain(failure)
    }

    pub(crate) fn into_summary(self) -> Summary {
        self.parser.facts.into_summary()
    }
}

impl Parser<'_> {
    fn take(&mut self, stream: OutputStream, piece: Piece<'_>) -> Result<(), Failure> {
        match piece {
            Piece::TooLong(prefix) => {
                self.has_asked = false;
                if self.carries_frames(stream) {
                    self.dialect.too_long(prefix)?;
                }
            }
            Piece::Line(line) if self.is_preview(line) => self.note_work(),
            Piece::Line(line) => match self.parse(stream, line)? {
                Some(text) if !questions::is_blank(&text) => self.has_asked = questions::is_question(&text),
                None if !questions::is_blank(line) => self.note_work(),
                _ => {}
            },
        }
        Ok(())
    }

    /// A frame or a part of the answer has come, so the CLI is neither starting nor waiting.
    fn note_work(&mut self) {
        self.has_asked = false;
        self.facts.end_startup();
    }

    fn is_preview(&self, line: &[u8]) -> bool {
        self.dialect.previews().iter().any(|start| line.starts_with(start.as_bytes()))
    }

    fn carries_frames(&self, stream: OutputStream) -> bool {
        stream == OutputStream::Stdout || self.rules.framing == Framing::Terminal
    }

    /// Gives the line back, without escapes, if it is terminal text outside any frame.
    fn parse<'l>(&mut self, stream: OutputStream, line: &'l [u8]) -> Result<Option<Cow<'l, [u8]>>, Failure> {
        self.find_session(line);
        let text = line.trim_ascii_start().starts_with(b"{").then(|| as_text(line));
        let frame = text.as_deref().and_then(Frame::parse);
        if let Some((frame, usage)) = frame.as_ref().zip(self.usage.as_mut()) {
            usage.read(frame, &mut self.facts);
        }
        match frame {
            Some(frame) if self.carries_frames(stream) => self.dialect.frame(&frame, &mut self.facts)?,
            _ if stream == OutputStream::Stdout => self.dialect.text(&as_text(line), &mut self.facts)?,
            _ => {
                let plain = questions::without_escapes(line);
                self.facts.push_terminal_line(&plain);
                return Ok(Some(plain));
            }
        }
        Ok(None)
    }

    fn find_session(&mut self, text: &[u8]) {
        if self.facts.session().is_none()
            && let Some(pattern) = &self.rules.session_pattern
            && let Some(found) = pattern.captures(text)
        {
            let id = found.get(1).unwrap_or_else(|| found.get_match());
            self.facts.observe(Observation::Session(&as_text(id.as_bytes())));
        }
    }
}

/// Checking is several times quicker than converting, and nearly every line passes.
fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

fn into_text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}
