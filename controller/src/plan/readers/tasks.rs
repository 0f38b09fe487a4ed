//! The tasks format: sections with checkboxes, which run in order.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::{Reader, nothing_like};
use crate::plan::acceptance;
use crate::plan::blocks::Document;
use crate::plan::doubts::{self, Signs};
use crate::plan::input::Input;
use crate::plan::lines::{self, Kind, Line, Source};
use crate::plan::roles::Role;
use crate::plan::warnings::Warnings;
use crate::plan::{Plan, PlanError, PlanStep, Tick, fingerprint, labels, one_line, pattern, sequence};

/// `### Task 1:` is a surer sign than any that the other Markdown formats have.
pub(super) const EXACT_READER: Reader = Reader {
    name: "tasks",
    documents: &[],
    recognises: |input| !exact_headers(input.source).is_empty(),
    read,
};
pub(super) const LOOSE_READER: Reader = Reader { recognises: recognises_loosely, ..EXACT_READER };

pub(super) const NO_CHECKBOX: &str = "this task has no checkbox, so it runs even if it was done before";

static EXACT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^###\s+(Task|Iteration)\s+[^:]+:"));
/// The start of a heading such as `Task 1:`, `step 2 -` or `3.`.
static NUMBERED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^[*_]*(?:((?i-u:task|iteration|step|phase))\s*#?[0-9][0-9a-z.]*|[0-9][0-9.]*[.)]\s)[\s:.)*_–—-]*",
    )
});
/// Brackets that make a line prose about checkboxes rather than work.
static ABOUT_BOXES: LazyLock<Regex> = LazyLock::new(|| pattern(r"\[(\s+|\s*[xX]\s*)\]"));

fn exact_headers(source: &Source<'_>) -> Vec<usize> {
    let is_header = |line: &Line<'_>| line.kind == Kind::Prose && EXACT.is_match(line.text);
    (0..source.lines.len()).filter(|&index| is_header(&source.lines[index])).collect()
}

/// Headings that are probably tasks, in a plan with no exact header.
pub(super) struct Guess {
    pub(super) headers: Vec<usize>,
    pub(super) are_numbered: bool,
    pub(super) hold_boxes: bool,
}

fn recognises_loosely(input: &Input<'_>) -> bool {
    let guess = guess_headers(input.source);
    if guess.headers.is_empty() {
        return false;
    }
    let Ok(document) = input.document() else { return false };
    if document.is_strict() {
        // Numbered checklists also pass as an outline, which would run their boxes all at once.
        (guess.are_numbered && document.is_plain_checklist()) || is_checklist_by_its_path(input)
    } else {
        (guess.are_numbered && guess.hold_boxes) || !document.has_outline_markers()
    }
}

/// A tool's `tasks.md` is no outline, even where its text alone would pass for one.
fn is_checklist_by_its_path(input: &Input<'_>) -> bool {
    let guess = guess_headers(input.source);
    let passes_for_outline = |document: &Document<'_>| {
        document.is_strict()
            && !document.has_outline_markers()
            && !(guess.are_numbered && document.is_plain_checklist())
    };
    input.is_a_tools_task_list() && guess.hold_boxes && input.document().is_ok_and(passes_for_outline)
}

/// Whether numbered headings mark the work as this format does: as tasks, or with boxes.
pub(super) fn has_numbered_tasks(input: &Input<'_>) -> bool {
    let guess = guess_headers(input.source);
    let holds_work = |&index: &usize| {
        input.headings.around(index).is_some_and(|heading| {
            let is_checklist = input
                .headings
                .path_to(index)
                .any(|outer| outer.role == Role::Verification && outer.is_generic);
            !is_checklist && heading.role != Role::Title && input.boxes(heading.lines()).next().is_some()
        })
    };
    let is_numbered = guess.are_numbered && (!guess.hold_boxes || guess.headers.iter().any(holds_work));
    !exact_headers(input.source).is_empty() || (is_numbered && recognises_loosely(input))
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Heading {
    index: usize,
    level: usize,
    /// `task`, `step` and so on; empty for a bare number.
    numbering: Option<String>,
    parent: Option<usize>,
}

/// Numbered headings that hold checkboxes; else those numbered as tasks; else any that hold checkboxes.
pub(super) fn guess_headers(source: &Source<'_>) -> Guess {
    let mut numbered = Vec::new();
    let mut open = Vec::<Heading>::new();
    let (mut holders, mut numbered_holders) = (BTreeSet::new(), HashSet::new());
    for (index, line) in source.lines.iter().enumerate() {
        if let Some((level, text)) = line.heading() {
            open.retain(|outer| outer.level < level);
            let word = |found: regex::Captures<'_>| found.get(1).map_or("", |w| w.as_str()).to_lowercase();
            let parent = open.last().map(|outer| outer.index);
            let heading = Heading { index, level, numbering: NUMBERED.captures(text).map(word), parent };
            numbered.extend(heading.numbering.is_some().then(|| heading.clone()));
            open.push(heading);
        } else if line.checkbox().is_some() {
            holders.extend(open.last().map(|heading| heading.index));
            numbered_holders.extend(open.iter().rfind(|heading| heading.numbering.is_some()).cloned());
        }
    }
    let is_task = |heading: &&Heading| matches!(heading.numbering.as_deref(), Some("task" | "iteration"));
    if numbered_holders.is_empty() {
        let headers: Vec<_> = numbered.iter().filter(is_task).map(|heading| heading.index).collect();
        return if headers.is_empty() {
            Guess { headers: holders.into_iter().collect(), are_numbered: false, hold_boxes: true }
        } else {
            Guess { headers, are_numbered: true, hold_boxes: false }
        };
    }
    // A heading with no checkbox is a task too, when its siblings are.
    let family = |heading: &Heading| (heading.parent, heading.level, heading.numbering.clone());
    let families: HashSet<_> = numbered_holders.iter().map(family).collect();
    let headers = numbered.iter().filter(|heading| families.contains(&family(heading)));
    Guess { headers: headers.map(|heading| heading.index).collect(), are_numbered: true, hold_boxes: true }
}

pub(super) fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let mut headers = exact_headers(input.source);
    let mut follows_from_text = true;
    if headers.is_empty() {
        let guess = guess_headers(input.source);
        // The sections of a document may be numbered too: `1. Context`, `2. Changes`.
        let is_context = |index: usize| {
            input.headings.around(index).is_some_and(|heading| {
                let has_boxes = input.boxes(heading.lines()).next().is_some();
                let is_never_work =
                    heading.is_manual_check() || (heading.role == Role::Files && heading.is_generic);
                (heading.is_plainly_reference() && heading.role != Role::Verification && !has_boxes)
                    || (is_never_work && heading.label.is_none())
            })
        };
        headers = guess.headers.iter().copied().filter(|&index| !is_context(index)).collect();
        follows_from_text = headers == guess.headers && !is_checklist_by_its_path(input);
        let &first =
            headers.first().ok_or_else(|| nothing_like("tasks", "headings such as `### Task 1: Title`"))?;
        let message = "no heading has the form `### Task 1: Title`, so this heading and those like it \
                       are read as tasks, which run in order";
        warnings.add(input.number(first), message);
        let open_boxes =
            input.boxes(first..task_end(input.source, first, None)).filter(|(_, b)| !b.is_ticked());
        let is_labelled = input.headings.around(first).is_some_and(|heading| heading.label.is_some());
        let holders = headers.iter().filter(|&&index| !input.headings.is_reference(index)).count();
        if holders <= 1 && !is_labelled && open_boxes.count() > 1 {
            warnings.doubt(
                input.number(first),
                "this section holds all the work, which would be done as one step",
            );
        }
    }
    let mut plan = read_sections(input, &headers, warnings)?;
    plan.reading.summary = "a step for each task's heading, in order";
    plan.reading.follows_from_text = follows_from_text;
    Ok(plan)
}

/// Reads the tasks that start at `headers`, which are positions in the source's lines.
pub(super) fn read_sections(
    input: &Input<'_>,
    headers: &[usize],
    warnings: &mut Warnings,
) -> Result<Plan, PlanError> {
    sequence::check_count(input, headers.iter().copied())?;
    sequence::check_hidden_tasks(input, is_header, warnings)?;
    let extents = extents(input, headers);
    let placed = extents.iter().zip(occurrences(input, headers));
    let steps = placed.map(|(extent, occurrence)| read_task(input, extent, occurrence, warnings)).collect();
    let mut plan = sequence::plan(input, steps, &extents, warnings)?;
    for step in &mut plan.steps {
        let header = step.text.lines().next().unwrap_or_default();
        step.fingerprint = fingerprint::of_section(&title_to_hash(header), step);
    }
    for gap in sequence::gaps(0..input.source.lines.len(), &extents) {
        warn_of_near_misses(&input.source.lines[gap], warnings);
    }
    sequence::warn_of_open_boxes(input, &extents, warnings);
    let are_exact = headers.iter().all(|&index| EXACT.is_match(input.source.lines[index].text));
    doubts::note_left_out(
        input,
        &extents,
        if are_exact { Signs::TaskLabels } else { Signs::Boxes },
        warnings,
    );
    Ok(plan)
}

pub(super) fn is_header(line: &str) -> bool {
    EXACT.is_match(line)
        || lines::heading(line).is_some_and(|(level, text)| level > 1 && NUMBERED.is_match(text))
}

pub(super) fn extents(input: &Input<'_>, headers: &[usize]) -> Vec<Range<usize>> {
    let extent = |(position, &start): (usize, &usize)| {
        start..task_end(input.source, start, headers.get(position + 1).copied())
    };
    headers.iter().enumerate().map(extent).collect()
}

fn task_end(source: &Source<'_>, start: usize, next_header: Option<usize>) -> usize {
    let header = &source.lines[start];
    // Under an exact header, other `###` headings are parts of the task.
    let ends_at =
        if EXACT.is_match(header.text) { 2 } else { header.heading().map_or(2, |(level, _)| level) };
    let limit = next_header.unwrap_or(source.lines.len());
    let ends = |line: &Line<'_>| line.heading().is_some_and(|(level, _)| level <= ends_at);
    (start + 1..limit).find(|&index| ends(&source.lines[index])).unwrap_or(limit)
}

/// For each header, how many earlier lines read the same.
fn occurrences(input: &Input<'_>, headers: &[usize]) -> Vec<u32> {
    let mut seen: HashMap<&str, u32> = headers.iter().map(|&index| (input.saved_line(index), 0)).collect();
    let mut found = Vec::new();
    for index in 0..input.source.lines.len() {
        if let Some(count) = seen.get_mut(input.saved_line(index)) {
            if headers.get(found.len()) == Some(&index) {
                found.push(*count);
            }
            *count += 1;
        }
    }
    found
}

fn read_task(input: &Input<'_>, extent: &Range<usize>, occurrence: u32, warnings: &mut Warnings) -> PlanStep {
    let all = &input.source.lines;
    let (header, body) = (&all[extent.start], extent.start + 1..extent.end);
    let mut step =
        sequence::step_with(input, std::slice::from_ref(extent), acceptance::first_checks, warnings);
    step.title = task_title(step.text.lines().next().unwrap_or_default());

    let boxes = || body.clone().filter_map(|index| Some((index, all[index].checkbox()?)));
    let unticked = || boxes().filter(|(_, (ticked, _))| !ticked);
    // `[-]` and `[~]`, which other tools write for work that has begun. To ralphex they are not boxes.
    let begun = input
        .boxes(body.clone())
        .filter(|(index, found)| all[*index].checkbox().is_none() && !found.is_ticked());
    let (ignored, begun): (Vec<_>, Vec<_>) =
        begun.map(|(index, _)| index).partition(|_| EXACT.is_match(header.text));
    step.done = boxes().any(|(_, (ticked, _))| ticked)
        && begun.is_empty()
        && unticked().all(|(_, (_, rest))| ABOUT_BOXES.is_match(rest));
    if boxes().next().is_none() && begun.is_empty() {
        warnings.add(header.number, NO_CHECKBOX);
    }
    if step.done {
        for (index, _) in unticked() {
            let message = "this box reads as prose about checkboxes, so its task counts as done";
            warnings.add(input.number(index), message);
        }
        for index in ignored {
            warnings.add(input.number(index), "only `[ ]` holds a task open, so this one counts as done");
        }
    } else {
        let lines: Vec<_> = unticked().map(|(index, _)| input.saved_line(index).to_owned()).collect();
        let anchor = input.saved_line(extent.start).to_owned();
        step.tick = (!lines.is_empty()).then_some(Tick { anchor, occurrence, lines, marks: Vec::new() });
        sequence::add_marks(&mut step, begun.into_iter().filter_map(|index| input.mark(index)));
    }
    for line in &all[body] {
        if line.heading().is_some_and(|(level, text)| level <= 3 && NUMBERED.is_match(text)) {
            let fix = "write `### Task N: Title` to make it a task of its own";
            warnings.add(
                line.number,
                format!("this heading is part of the task on line {}; {fix}", header.number),
            );
        }
    }
    step
}

/// The header without its label, which only says where the task stands.
fn task_title(header: &str) -> String {
    let text = lines::heading(header).map_or(header, |(_, text)| text);
    match labels::split(text) {
        (Some(_), title) if !EXACT.is_match(header) && NUMBERED.is_match(text) => {
            one_line(if title == text { title.trim_end_matches(':') } else { &title })
        }
        _ => title_to_hash(header),
    }
}

/// The title as stored fingerprints have it, without any punctuation that follows the label.
fn title_to_hash(header: &str) -> String {
    let text = lines::heading(header).map_or(header, |(_, text)| text);
    let title = match EXACT.is_match(header) {
        true => text.split_once(':').map(|(_, title)| title),
        false => NUMBERED.find(text).map(|label| text[label.end()..].trim_end_matches("**")),
    };
    one_line(title.filter(|title| !title.trim().is_empty()).unwrap_or(text.trim_end_matches(':')))
}

fn warn_of_near_misses(lines: &[Line<'_>], warnings: &mut Warnings) {
    for (line, (level, text)) in lines.iter().filter_map(|line| Some((line, line.heading()?))) {
        let word = NUMBERED.captures(text).and_then(|found| found.get(1));
        if level > 1 && word.is_some_and(|word| word.as_str().eq_ignore_ascii_case("task")) {
            warnings.add(line.number, "this heading is not run as a task; write `### Task N: Title`");
        }
    }
}
