//! Pairs each tool call with its result, and notices an agent that is going round in a loop.

use std::borrow::Cow;
use std::collections::VecDeque;

use remuda_proto::v1::Activity;

use super::Frame;
use crate::activity;
use crate::frame::{decode, elements};
use crate::spend::fingerprint;

/// The arguments that say best what a call does, as the CLIs' own tools name them. The first that is there wins.
const TELLING_ARGUMENTS: [&str; 8] =
    ["pattern", "file_path", "filePath", "path", "url", "query", "description", "prompt"];
const MAX_OPEN_CALLS: usize = 256;
/// A loop may have this many different calls in it.
const LOOP_LENGTH: usize = 8;

/// A call as it starts.
pub(super) struct ToolCall<'a> {
    pub(super) id: &'a str,
    tool: &'a str,
    /// What to show of it.
    pub(super) subject: Cow<'a, str>,
    /// Equal for two calls that ask for the same thing.
    identity: u64,
}

impl<'a> ToolCall<'a> {
    /// `arguments` is a JSON object.
    pub(super) fn new(id: &'a str, tool: &'a str, arguments: Option<&'a str>) -> Self {
        let arguments = arguments.unwrap_or_default();
        let fields = Frame::parse(arguments).unwrap_or_default();
        match fields.text("command") {
            // An agent describes one command in other words each time, so the rest does not count.
            Some(command) if fields.raw("path").is_none() => Self::of_command(id, tool, command),
            _ => {
                let subject = TELLING_ARGUMENTS.iter().find_map(|name| fields.text(name));
                let identity = fingerprint((tool, arguments));
                Self { id, tool, subject: subject.unwrap_or(arguments.into()), identity }
            }
        }
    }

    pub(super) fn of_command(id: &'a str, tool: &'a str, command: Cow<'a, str>) -> Self {
        Self { id, tool, identity: fingerprint((tool, &command)), subject: command }
    }
}

/// What a call came to. JSON is decoded only for a feed, since results are most of a CLI's output.
#[derive(Clone, Copy, Hash)]
pub(super) enum ToolResult<'a> {
    /// A string, or an array of text blocks.
    Json(Option<&'a str>),
    Text(&'a str),
}

impl<'a> ToolResult<'a> {
    pub(super) fn text(self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Json(None) => "".into(),
            Self::Json(Some(blocks)) if blocks.starts_with('[') => {
                let mut texts = Vec::new();
                elements(blocks, |block| {
                    texts.extend(Frame::parse(block).and_then(|block| block.text("text")))
                });
                texts.join("\n").into()
            }
            Self::Json(Some(value)) => decode(value).unwrap_or(value.into()),
        }
    }
}

struct OpenCall {
    id: u64,
    identity: u64,
    entry: Activity,
}

#[derive(Default)]
pub(super) struct ToolCalls {
    open: VecDeque<OpenCall>,
    /// The latest different pairs of a call and its result, each with how often it has come since the last new one.
    recent: VecDeque<(u64, u32)>,
}

impl ToolCalls {
    /// Gives the call's entry for the feed, unless it had started already.
    pub(super) fn start(&mut self, call: &ToolCall<'_>) -> Option<&Activity> {
        let id = fingerprint(call.id);
        if self.open.iter().any(|open| open.id == id) {
            return None;
        }
        if self.open.len() == MAX_OPEN_CALLS {
            self.open.pop_front();
        }
        let entry = activity::tool_call(call.tool, &call.subject);
        self.open.push_back(OpenCall { id, identity: call.identity, entry });
        self.open.back().map(|open| &open.entry)
    }

    /// Gives the entry with which the call started.
    pub(super) fn end(&mut self, id: &str, result: ToolResult<'_>) -> Option<Activity> {
        let id = fingerprint(id);
        let call = self.open.remove(self.open.iter().position(|open| open.id == id)?)?;
        self.count(fingerprint((call.identity, result)));
        Some(call.entry)
    }

    fn count(&mut self, pair: u64) {
        if let Some((_, times)) = self.recent.iter_mut().find(|(known, _)| *known == pair) {
            *times += 1;
            return;
        }
        // The agent did or learnt something new, so a test that it runs after each edit is no loop.
        self.recent.iter_mut().for_each(|(_, times)| *times = 0);
        if self.recent.len() == LOOP_LENGTH {
            self.recent.pop_front();
        }
        self.recent.push_back((pair, 1));
    }

    /// How often one call has had one result, with nothing new in between.
    pub(super) fn repeats(&self) -> u32 {
        self.recent.iter().map(|&(_, times)| times).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The repeats after 60 calls, each of which `call` gives as its arguments and its result.
    fn repeats(call: impl Fn(u32) -> (String, String)) -> u32 {
        let mut calls = ToolCalls::default();
        for number in 0..60 {
            let (arguments, result) = call(number);
            calls.start(&ToolCall::new("id", "tool", Some(&arguments)));
            calls.end("id", ToolResult::Text(&result));
        }
        calls.repeats()
    }

    #[test]
    fn only_calls_that_bring_nothing_new_count_as_repeats() {
        let same = || "same".to_owned();
        assert_eq!(repeats(|n| (format!(r#"{{"command":"make","description":"try {n}"}}"#), same())), 60);
        assert_eq!(repeats(|n| (format!(r#"{{"command":"make {}"}}"#, n % 2), same())), 30);
        assert_eq!(repeats(|n| (r#"{"command":"make"}"#.to_owned(), format!("{n} errors"))), 1);
        assert_eq!(repeats(|n| (format!(r#"{{"path":"a","text":"{n}"}}"#), same())), 1);
        let test_after_each_edit = |n| match n % 2 {
            0 => (format!(r#"{{"path":"a","text":"{n}"}}"#), same()),
            _ => (r#"{"command":"make"}"#.to_owned(), same()),
        };
        assert_eq!(repeats(test_after_each_edit), 1);
    }
}
