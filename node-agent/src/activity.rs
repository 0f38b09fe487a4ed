//! Makes the entries of the activity feed: what an attempt said and did, in the same terms for every provider.
//!
//! The entries are content. They go to a file beside the transcript, and nowhere else.

use std::mem;

use remuda_common::text::{head, tail};
use remuda_proto::v1::{Activity, ActivityKind};

/// The most text in one entry. Longer speech or output is spread over several.
const TEXT_BYTES: usize = 16 * 1024;
/// How much is kept of the start of a call, and of the end of its result.
const CALL_BYTES: usize = 1024;

fn entry(kind: ActivityKind, text: &str) -> Activity {
    Activity { kind: kind.into(), text: text.to_owned(), ..Activity::default() }
}

/// A tool call as it starts.
pub(crate) fn tool_call(tool: &str, subject: &str) -> Activity {
    Activity {
        tool: head(tool, CALL_BYTES).to_owned(),
        ..entry(ActivityKind::Tool, head(subject, CALL_BYTES))
    }
}

/// A check or a set-up command as it starts.
pub(crate) fn command(line: &str) -> Activity {
    entry(ActivityKind::Command, head(line, CALL_BYTES))
}

/// The entry for the end of the call that `start` began.
pub(crate) fn ended(start: Activity, result: &str, failed: bool) -> Activity {
    Activity { result: Some(tail(result, CALL_BYTES).to_owned()), failed, ..start }
}

pub(crate) fn notice(text: &str) -> Activity {
    entry(ActivityKind::Notice, head(text, CALL_BYTES))
}

/// The entries of a turn that have yet to be written. It joins text that comes in pieces into whole lines.
#[derive(Default)]
pub(crate) struct Pending {
    entries: Vec<Activity>,
    /// The start of a line, and the kind of entry that it belongs in.
    partial: Vec<u8>,
    partial_kind: ActivityKind,
}

impl Pending {
    pub(crate) fn push(&mut self, entry: Activity) {
        self.end_line();
        self.entries.push(entry);
    }

    /// Adds speech or output, which may stop in the middle of a line, or even of a character.
    pub(crate) fn push_text(&mut self, kind: ActivityKind, bytes: &[u8]) {
        if kind != self.partial_kind {
            self.end_line();
            self.partial_kind = kind;
        }
        let (lines, rest) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |end| end + 1));
        if !lines.is_empty() {
            self.partial.extend_from_slice(lines);
            self.end_line();
        }
        self.partial.extend_from_slice(rest);
        if self.partial.len() > TEXT_BYTES {
            self.end_line();
        }
    }

    /// No more of the current line will come.
    pub(crate) fn end_line(&mut self) {
        let bytes = mem::take(&mut self.partial);
        let text = String::from_utf8_lossy(&bytes);
        let mut rest = text.trim_end();
        while !rest.is_empty() {
            let mut piece = head(rest, TEXT_BYTES);
            if piece.len() < rest.len() {
                piece = piece.rfind('\n').map_or(piece, |end| &piece[..=end]);
            }
            self.entries.push(entry(self.partial_kind, piece.trim_end_matches(['\r', '\n'])));
            rest = &rest[piece.len()..];
        }
    }

    pub(crate) fn take(&mut self) -> Vec<Activity> {
        mem::take(&mut self.entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(pieces: std::slice::Chunks<'_, u8>) -> Vec<String> {
        let mut pending = Pending::default();
        pieces.for_each(|piece| pending.push_text(ActivityKind::Output, piece));
        pending.end_line();
        pending.take().into_iter().map(|entry| entry.text).collect()
    }

    #[test]
    fn text_that_is_cut_anywhere_comes_out_in_whole_lines() {
        let text = "naïve\n日本語 too\nthe end";
        for size in 1..=text.len() {
            assert_eq!(texts(text.as_bytes().chunks(size)).join("\n"), text, "in pieces of {size}");
        }
    }

    #[test]
    fn long_text_is_spread_over_entries_at_the_ends_of_lines() {
        let text = ["a line"; 10_000].join("\n");
        let entries = texts(text.as_bytes().chunks(text.len()));
        assert!(entries.iter().all(|entry| entry.len() <= TEXT_BYTES));
        assert_eq!(entries.join("\n"), text);
    }
}
