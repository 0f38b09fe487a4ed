//! How plans record finished work. The controller finds the marks and a node sets them, so both use
//! this code. A mark is found by name rather than by place, since agents edit the plan too.

pub mod boxes;
pub mod stories;
pub mod todos;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use remuda_proto::v1 as pb;
use serde::{Deserialize, Serialize};

use crate::text::first_chars;

/// Names travel with each assignment. Those that agree this far are told apart by their order.
const NAME_CHARS: usize = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Checkbox,
    Story,
    Todo,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark {
    pub kind: Kind,
    pub name: String,
    /// Counted from 0, among the file's marks of this kind and name.
    pub occurrence: u32,
}

/// Names the marks of one kind, in the order of the file.
struct Namer {
    kind: Kind,
    seen: HashMap<String, u32>,
}

impl Namer {
    fn new(kind: Kind) -> Self {
        Self { kind, seen: HashMap::new() }
    }

    fn next(&mut self, text: &str) -> Mark {
        let words: Vec<_> = text.split_whitespace().take(NAME_CHARS).collect();
        let name = first_chars(&words.join(" "), NAME_CHARS).to_owned();
        let count = self.seen.entry(name.clone()).or_default();
        *count += 1;
        Mark { kind: self.kind, name, occurrence: *count - 1 }
    }
}

/// The change that records one piece of work as finished.
struct Edit {
    mark: Mark,
    range: Range<usize>,
    replacement: String,
}

/// `text` with these marks set, and no other byte changed. Those that are not found are passed over.
pub fn set(text: &str, marks: &[Mark]) -> String {
    let wanted: HashSet<_> = marks.iter().collect();
    let kinds: HashSet<_> = marks.iter().map(|mark| mark.kind).collect();
    let edits_of = |kind| match kind {
        Kind::Checkbox => boxes::edits(text),
        Kind::Story => stories::edits(text),
        Kind::Todo => todos::edits(text),
    };
    let mut edits: Vec<_> =
        kinds.into_iter().flat_map(edits_of).filter(|edit| wanted.contains(&edit.mark)).collect();
    edits.sort_by_key(|edit| edit.range.start);
    let mut result = String::new();
    let mut copied = 0;
    for edit in edits {
        if let Some(kept) = text.get(copied..edit.range.start) {
            result.extend([kept, &edit.replacement]);
            copied = edit.range.end;
        }
    }
    result + &text[copied..]
}

/// Where `part`, which is a slice of `text`, stands in it.
pub fn range_in(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

/// Lines with their ends, whichever system saved them. `\r\n` is followed by an empty one.
fn saved_lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').split_inclusive(['\n', '\r'])
}

impl From<Mark> for pb::Mark {
    fn from(mark: Mark) -> Self {
        let kind = match mark.kind {
            Kind::Checkbox => pb::MarkKind::Checkbox,
            Kind::Story => pb::MarkKind::Story,
            Kind::Todo => pb::MarkKind::Todo,
        };
        Self { kind: kind.into(), name: mark.name, occurrence: mark.occurrence }
    }
}

impl Mark {
    /// `None` for a kind that this build does not know.
    pub fn from_wire(mark: &pb::Mark) -> Option<Self> {
        let kind = match mark.kind() {
            pb::MarkKind::Unspecified => return None,
            pb::MarkKind::Checkbox => Kind::Checkbox,
            pb::MarkKind::Story => Kind::Story,
            pb::MarkKind::Todo => Kind::Todo,
        };
        Some(Self { kind, name: mark.name.clone(), occurrence: mark.occurrence })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(kind: Kind, name: &str, occurrence: u32) -> Mark {
        Mark { kind, name: name.to_owned(), occurrence }
    }

    #[test]
    fn a_box_is_ticked_from_any_state_and_its_namesakes_stay_open() {
        let plan = "\u{feff}- [-] 1. One\r\n\t- [ ]* test\r\n-\u{a0}[~]  2.\u{a0}Two\r\n  - [x] test\r\n  - [ ] test";
        let marks = [("1. One", 0), ("2. Two", 0), ("test", 1), ("gone", 0)];
        let marks = marks.map(|(name, occurrence)| mark(Kind::Checkbox, name, occurrence));
        assert_eq!(set(plan, &marks), plan.replace("[-]", "[x]").replace("[~]", "[x]"));
    }

    #[test]
    fn only_the_named_story_passes_however_the_json_is_laid_out() {
        let plan = "\u{feff}{\"userStories\":[{\"passes\" :\tfalse,\"id\":\"é\"},\r\n\
                    {\"id\":2,\"notes\":\"\\\"passes\\\": false\",\"passes\":false},{\n  \"id\":3}]}";
        let passed = |id| set(plan, &[mark(Kind::Story, id, 0)]);
        assert_eq!(passed("é"), plan.replace("\tfalse", "\ttrue"));
        assert_eq!(passed("2"), plan.replace(":false}", ":true}"));
        assert_eq!(passed("3"), plan.replace("{\n", "{\n  \"passes\": true,\n"));
        assert_eq!(set("{\"userStories\": [", &[mark(Kind::Story, "2", 0)]), "{\"userStories\": [");
    }

    #[test]
    fn a_todo_is_completed_in_place() {
        let plan = "---\r\noverview: not: YAML\r\ntodos:\r\n- status: \"pending\" # é\r\n  id: 1.10\r\n  content: é\r\n\
                    - {id: b, content: B, status: in_progress}\r\n- id: c\r\n  content: C\r\n---\r\nstatus: pending\r\n";
        let completed = |id| set(plan, &[mark(Kind::Todo, id, 0)]);
        assert_eq!(completed("1.10"), plan.replace("\"pending\"", "\"completed\""));
        assert_eq!(completed("b"), plan.replace("in_progress", "completed"));
        assert_eq!(completed("c"), plan);
    }
}
