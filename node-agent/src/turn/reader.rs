//! From a turn's bytes to its output, within every bound. It does no I/O.

use std::borrow::Cow;

use jiff::Timestamp;
use remuda_common::failure::{Category, Failure};
use remuda_common::limits::OUTPUT_BYTES;

use super::TurnRequest;
use super::lines::{Assembler, Piece};
use super::process::Stream;
use super::prompts;
use crate::dialect::{Answer, Dialect, Facts, Frame, Framing, Opening, UsageReader};
use crate::platform::Status;
use crate::provider::Binding;

pub(super) struct Reader<'a> {
    shared: Assembler,
    stdout: Assembler,
    pub(super) bytes: u64,
    /// Stdout, where that is the answer.
    raw: Vec<u8>,
    raw_line_start: usize,
    pub(super) parser: Parser<'a>,
}

/// What lines are given to.
pub(super) struct Parser<'a> {
    binding: &'a Binding,
    usage: Option<UsageReader<'a>>,
    pub(super) dialect: Box<dyn Dialect>,
    pub(super) facts: Facts,
    /// The last thing that was printed is a line that looks like a prompt.
    pub(super) has_asked: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(binding: &'a Binding, dialect: Box<dyn Dialect>, facts: Facts) -> Self {
        let usage = binding.config.usage.as_ref().map(UsageReader::new);
        Self {
            shared: Assembler::new(binding.line_bytes),
            stdout: Assembler::new(binding.line_bytes),
            bytes: 0,
            raw: Vec::new(),
            raw_line_start: 0,
            parser: Parser { binding, usage, dialect, facts, has_asked: false },
        }
    }

    /// Marks the start of the CLI.
    pub(super) fn begin(&mut self, request: &TurnRequest, now: Timestamp) {
        let Parser { binding, facts, .. } = &mut self.parser;
        facts.opening = Opening::starting_at(now);
        // A CLI may take such text for a flag, which is no fault of the binding's.
        let is_in_arguments =
            ["prompt", "user_prompt", "system_prompt"].iter().any(|token| binding.uses(token));
        if is_in_arguments && (request.prompt.starts_with('-') || request.system_prompt.starts_with('-')) {
            facts.opening.end();
        }
    }

    /// An error ends the turn at once.
    pub(super) fn push(&mut self, stream: Stream, bytes: &[u8]) -> Result<(), Failure> {
        let room = self.parser.binding.ceiling_bytes.saturating_sub(self.bytes);
        let within = &bytes[..bytes.len().min(usize::try_from(room).unwrap_or(usize::MAX))];
        self.bytes += bytes.len() as u64;
        match (stream, self.parser.binding.kind.framing) {
            (Stream::Stdout, Framing::Raw) | (_, Framing::Merged) => self.push_raw(within),
            (Stream::Stdout, _) => self.stdout.push(within, |piece| self.parser.take(stream, piece)),
            (Stream::Shared, _) => self.shared.push(within, |piece| self.parser.take(stream, piece)),
        }?;
        if self.parser.has_asked {
            let unfinished = &within[memchr::memrchr(b'\n', within).map_or(0, |end| end + 1)..];
            self.parser.has_asked = prompts::is_blank(&prompts::without_escapes(unfinished));
        }
        if within.len() < bytes.len() { Err(Category::OutputLimit.into()) } else { Ok(()) }
    }

    fn push_raw(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if self.raw.len() + bytes.len() > OUTPUT_BYTES {
            return Err(Category::OutputLimit.into());
        }
        self.raw.extend_from_slice(bytes);
        if !prompts::is_blank(bytes) {
            self.parser.note_work();
        }
        // Only a stretch longer than the limit can hold a line that is, so most bytes are never looked at.
        let limit = self.parser.binding.line_bytes;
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
    pub(super) fn verdict(
        &mut self,
        status: Status,
        read_file: impl FnOnce() -> Result<Vec<u8>, Failure>,
    ) -> Result<String, Failure> {
        // The exit finishes a last line that has no line ending. It cannot be waiting for an answer.
        for (stream, rest) in
            [(Stream::Stdout, self.stdout.take_rest()), (Stream::Shared, self.shared.take_rest())]
        {
            if !rest.is_empty() {
                self.parser.parse(stream, &rest)?;
            }
        }
        self.parser.find_session(&self.raw);
        let Parser { dialect, facts, .. } = &mut self.parser;
        facts.settle();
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
        if output.len() + facts.session.as_ref().map_or(0, String::len) > OUTPUT_BYTES {
            return Err(Category::OutputLimit.into());
        }
        Ok(output)
    }

    /// A line of one of the CLI's own record files.
    pub(super) fn record(&mut self, line: &[u8]) {
        if let Some(record) = Frame::parse(&as_text(line)) {
            self.parser.dialect.record(&record, &mut self.parser.facts);
        }
    }
}

impl Parser<'_> {
    fn take(&mut self, stream: Stream, piece: Piece<'_>) -> Result<(), Failure> {
        match piece {
            Piece::TooLong(prefix) => {
                self.has_asked = false;
                if self.carries_frames(stream) {
                    self.dialect.too_long(prefix)?;
                }
            }
            Piece::Line(line) if self.is_preview(line) => self.note_work(),
            Piece::Line(line) => match self.parse(stream, line)? {
                Some(text) if !prompts::is_blank(&text) => self.has_asked = prompts::is_prompt(&text),
                None if !prompts::is_blank(line) => self.note_work(),
                _ => {}
            },
        }
        Ok(())
    }

    /// A frame or a part of the answer has come, so the CLI is neither starting nor waiting.
    fn note_work(&mut self) {
        self.has_asked = false;
        self.facts.opening.end();
    }

    fn is_preview(&self, line: &[u8]) -> bool {
        self.dialect.previews().iter().any(|start| line.starts_with(start.as_bytes()))
    }

    fn carries_frames(&self, stream: Stream) -> bool {
        stream == Stream::Stdout || self.binding.kind.framing == Framing::Terminal
    }

    /// Gives the line back, without escapes, if it is terminal text outside any frame.
    fn parse<'l>(&mut self, stream: Stream, line: &'l [u8]) -> Result<Option<Cow<'l, [u8]>>, Failure> {
        self.find_session(line);
        let text = line.trim_ascii_start().starts_with(b"{").then(|| as_text(line));
        let frame = text.as_deref().and_then(Frame::parse);
        if let Some((frame, usage)) = frame.as_ref().zip(self.usage.as_mut()) {
            usage.read(frame, &mut self.facts);
        }
        match frame {
            Some(frame) if self.carries_frames(stream) => self.dialect.frame(&frame, &mut self.facts)?,
            _ if stream == Stream::Stdout => self.dialect.text(&as_text(line), &mut self.facts)?,
            _ => {
                let plain = prompts::without_escapes(line);
                self.facts.opening.push(&plain, self.facts.now);
                self.facts.terminal_text.push(&plain);
                self.facts.terminal_text.push(b"\n");
                return Ok(Some(plain));
            }
        }
        Ok(None)
    }

    fn find_session(&mut self, text: &[u8]) {
        let pattern = self.binding.session_pattern.as_ref().filter(|_| self.facts.session.is_none());
        if let Some(found) = pattern.and_then(|pattern| pattern.captures(text)) {
            let id = found.get(1).or(found.get(0)).and_then(|id| str::from_utf8(id.as_bytes()).ok());
            self.facts.set_session(id);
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
