//! Finds what reads like work, and that no step does.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::headings::{BOLD_LEVEL, Heading};
use super::input::Input;
use super::labels;
use super::lines::{self, Kind, Source};
use super::one_line;
use super::pattern;
use super::roles::Role;
use super::warnings::Warnings;

/// Colour codes and characters of no width, which come along when text is copied.
static INVISIBLE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^ *(?:\x1b\[[0-9;]*m|[\x{200b}-\x{200f}\x{2060}\x{feff}])+"));

/// What suggests work, which depends on how strictly the format marks its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Signs {
    /// Only a heading such as `Task 5`.
    TaskLabels,
    /// Also open boxes, and a heading such as `Phase 5` beside those that hold steps.
    Boxes,
    /// Also the words of a heading.
    Wording,
}

/// Such a line looks like a heading or an item, but Markdown reads it as text.
pub(super) fn note_hidden_markers(source: &Source<'_>, warnings: &mut Warnings) {
    for line in source.lines.iter().filter(|line| line.kind == Kind::Prose) {
        let Some(rest) = INVISIBLE.find(line.text).map(|found| &line.text[found.end()..]) else { continue };
        if lines::heading(rest).is_some() || lines::list_item(rest).is_some() {
            let cause = "a colour code or an invisible character makes plain text of this heading or item";
            warnings.doubt(line.number, format!("{cause}; remove it"));
        }
    }
}

/// A task with a box such as `[!]` is neither open nor done, so its step could pass for finished.
/// `is_task` is given the text after the box.
pub(super) fn note_odd_boxes(input: &Input<'_>, is_task: impl Fn(&str) -> bool, warnings: &mut Warnings) {
    for (index, line) in input.source.lines.iter().enumerate().filter(|(_, line)| line.kind == Kind::Prose) {
        let boxed = lines::list_item(line.text).and_then(|item| item.strip_prefix('[')?.split_once(']'));
        let is_odd = boxed.is_some_and(|(state, rest)| {
            state.chars().count() <= 2 && input.checkbox(index).is_none() && is_task(rest.trim_start())
        });
        if is_odd && !input.headings.is_reference(index) {
            warnings.doubt(line.number, "this box is neither open nor ticked; write `[ ]` or `[x]`");
        }
    }
}

/// `steps` are the lines that steps are made of, in order.
pub(super) fn note_left_out(
    input: &Input<'_>,
    steps: &[Range<usize>],
    signs: Signs,
    warnings: &mut Warnings,
) {
    let headings = &input.headings;
    let holds_a_step = |heading: &Heading<'_>| {
        let next = steps.partition_point(|step| step.end <= heading.index);
        steps.get(next).is_some_and(|step| step.start < heading.end)
    };
    let parents: HashSet<_> = headings.iter().filter(|h| holds_a_step(h)).map(|h| h.parent).collect();
    let mut reported_to = 0;
    for heading in headings.iter().filter(|heading| heading.role != Role::Title && !holds_a_step(heading)) {
        let is_finished = || {
            let mut boxes = input.boxes(heading.lines()).peekable();
            (boxes.peek().is_some() && boxes.all(|(_, found)| found.is_ticked()))
                || labels::says_done(heading.text)
        };
        let is_sibling = parents.contains(&heading.parent);
        if heading.index >= reported_to && suggests_work(input, heading, signs, is_sibling) && !is_finished()
        {
            let name = one_line(heading.text);
            warnings
                .doubt(input.number(heading.index), format!("`{name}` reads like work, but no step does it"));
            reported_to = heading.end;
        }
    }
}

fn suggests_work(input: &Input<'_>, heading: &Heading<'_>, signs: Signs, is_sibling: bool) -> bool {
    let headings = &input.headings;
    let parent_role = headings.parent(heading).map(|parent| parent.role);
    let is_beside_work = is_sibling && parent_role == Some(Role::Work);
    let is_explanation = |outer: &Heading<'_>| {
        outer.is_plainly_reference()
            || ((outer.role.is_reference() || outer.role == Role::Design) && outer.label.is_none())
    };

    if headings.ancestors(heading).any(is_explanation)
        || heading.is_plainly_reference()
        || (is_explanation(heading) && !is_beside_work)
        || heading.is_manual_check()
    {
        return false;
    }
    let is_named = heading.names_a_step() && heading.level != BOLD_LEVEL;
    let is_task = is_named && heading.label.as_ref().is_some_and(|label| label.word == "task");
    let has_open_box =
        || input.boxes(heading.own_lines()).any(|(_, found)| !found.is_ticked() && !found.starred);
    let by_wording = || {
        let has_text =
            input.source.lines[heading.index + 1..heading.end].iter().any(|line| !line.text.is_empty());
        let only_describes = matches!(parent_role, Some(Role::Approach | Role::Order)) && !is_sibling;
        let is_worded_so = heading.label.is_some() || matches!(heading.role, Role::Work | Role::Action);
        let only_describes = only_describes || heading.role == Role::Order;
        has_text && !only_describes && (is_worded_so || is_beside_work)
    };
    is_task
        || (signs >= Signs::Boxes && (has_open_box() || (is_sibling && is_named)))
        || (signs >= Signs::Wording && by_wording())
}
