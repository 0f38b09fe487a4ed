//! The tasks format: sections with checkboxes, which run in order.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use remuda_common::limits;

use super::acceptance::{self, Acceptance, Span};
use super::lines::{self, Kind, Line, Source};
use super::warnings::Warnings;
use super::{
    CheckLimits, Format, Group, Options, Plan, PlanError, PlanStep, Tick, one_line, pattern, validation,
};

static EXACT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^###\s+(Task|Iteration)\s+[^:]+:"));
/// The start of a heading such as `Task 1:`, `step 2 -` or `3.`.
static NUMBERED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^[*_]*(?:((?i-u:task|iteration|step|phase))\s*#?[0-9][0-9a-z.]*|[0-9][0-9.]*[.)]\s)[\s:.)*_–—-]*",
    )
});
/// Brackets that make a line prose about checkboxes rather than work.
static ABOUT_BOXES: LazyLock<Regex> = LazyLock::new(|| pattern(r"\[(\s+|\s*[xX]\s*)\]"));

pub(super) fn exact_headers(source: &Source<'_>) -> Vec<usize> {
    let is_header = |line: &Line<'_>| line.kind == Kind::Prose && EXACT.is_match(line.text);
    (0..source.lines.len()).filter(|&index| is_header(&source.lines[index])).collect()
}

/// Headings that are probably tasks, in a plan with no exact header.
pub(super) struct Guess {
    pub(super) headers: Vec<usize>,
    pub(super) are_numbered: bool,
    pub(super) hold_boxes: bool,
}

impl Guess {
    pub(super) fn first(&self) -> Option<usize> {
        self.headers.first().copied()
    }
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

/// Reads the tasks that start at `headers`, which are positions in the source's lines.
pub(super) fn read(
    source: &Source<'_>,
    headers: &[usize],
    options: &Options,
    warnings: &mut Warnings,
) -> Result<Plan, PlanError> {
    if let Some(&excess) = headers.get(limits::PLAN_STEPS) {
        return Err(PlanError::too_many_steps(source.lines[excess].number));
    }
    check_hidden_tasks(source, warnings)?;
    let shared = if options.validation_commands { validation::read(source, warnings)? } else { Vec::new() };
    let title = source.title();
    let occurrences = occurrences(source, headers);
    let mut context = String::new();
    let mut add_context = |lines: Range<usize>, warnings: &mut Warnings| {
        warn_outside_tasks(&source.lines[lines.clone()], warnings);
        let kept = lines.filter(|&index| Some(index) != title.map(|(index, _)| index));
        context.extend(kept.flat_map(|index| [source.lines[index].text, "\n"]));
    };
    let mut check_limits = CheckLimits::default();
    let mut steps = Vec::new();
    let mut read_to = 0;
    for (position, &start) in headers.iter().enumerate() {
        add_context(read_to..start, warnings);
        read_to = task_end(source, start, headers.get(position + 1).copied());
        let mut step = read_task(source, start..read_to, occurrences[position], warnings);
        step.id = (position + 1).to_string();
        step.after.extend(position.checked_sub(1));
        step.checks.extend(shared.iter().cloned());
        check_limits.admit(&step)?;
        steps.push(step);
    }
    add_context(read_to..source.lines.len(), warnings);
    Ok(Plan {
        format: Format::Tasks,
        title: title.map(|(_, title)| one_line(title)).unwrap_or_default(),
        context: context.trim().to_owned(),
        groups: vec![Group::default()],
        steps,
        validation: shared,
        warnings: Vec::new(),
    })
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
fn occurrences(source: &Source<'_>, headers: &[usize]) -> Vec<u32> {
    let mut seen: HashMap<&str, u32> =
        headers.iter().map(|&index| (source.lines[index].text.trim(), 0)).collect();
    let mut found = Vec::new();
    for (index, line) in source.lines.iter().enumerate() {
        if let Some(count) = seen.get_mut(line.text.trim()) {
            if headers.get(found.len()) == Some(&index) {
                found.push(*count);
            }
            *count += 1;
        }
    }
    found
}

fn read_task(
    source: &Source<'_>,
    extent: Range<usize>,
    occurrence: u32,
    warnings: &mut Warnings,
) -> PlanStep {
    let header = &source.lines[extent.start];
    let body = &source.lines[extent.start + 1..extent.end];
    let ungated = acceptance::strip_approval(header.text);
    let header_text = ungated.unwrap_or(header.text);

    let boxes = || body.iter().filter_map(|line| Some((line, line.checkbox()?)));
    let unticked = || boxes().filter(|(_, (ticked, _))| !ticked);
    let done =
        boxes().any(|(_, (ticked, _))| ticked) && unticked().all(|(_, (_, rest))| ABOUT_BOXES.is_match(rest));
    if boxes().next().is_none() {
        warnings.add(header.number, "this task has no checkbox, so it runs even if it was done before");
    }
    for (line, _) in unticked().filter(|_| done) {
        warnings.add(line.number, "this box reads as prose about checkboxes, so its task counts as done");
    }
    let lines: Vec<_> = unticked().map(|(line, _)| line.text.trim().to_owned()).collect();
    let anchor = header.text.trim().to_owned();
    let tick = (!done && !lines.is_empty()).then_some(Tick { anchor, occurrence, lines });

    let mut spans = Vec::new();
    for line in source.lines[extent.clone()].iter().filter(|line| line.kind == Kind::Prose) {
        let accepting = acceptance::spans_in(line.text).filter(|text| Span::is_acceptance(text));
        spans.extend(accepting.map(|text| Span { line: line.number, text: text.to_owned() }));
    }
    for line in body.iter().filter(|line| line.kind == Kind::Prose) {
        if line.heading().is_some_and(|(level, text)| level <= 3 && NUMBERED.is_match(text)) {
            let fix = "write `### Task N: Title` to make it a task of its own";
            warnings.add(
                line.number,
                format!("this heading is part of the task on line {}; {fix}", header.number),
            );
        }
        if acceptance::strip_approval(line.text).is_some() {
            warnings.add(line.number, "`[approval]` holds a task only at the end of its heading");
        }
    }
    let fences = source.fences_in(&extent);
    for fence in fences.iter().filter(|fence| fence.tag == "ralph-task") {
        let line = source.lines[fence.body.start - 1].number;
        warnings.add(line, "a `ralph-task` block has no effect in the tasks format; use an outline");
    }
    let script: String = fences.iter().filter(|f| lines::is_shell(f.tag)).map(|f| source.code(f)).collect();
    PlanStep {
        title: task_title(header_text),
        line: header.number,
        text: format!("{header_text}\n{}", source.slice(extent.start + 1..extent.end)).trim().to_owned(),
        checks: Acceptance::read(&spans, warnings).or(&Acceptance::default()),
        script: Some(script).filter(|script| !script.trim().is_empty()),
        done,
        approval: ungated.is_some(),
        tick,
        ..PlanStep::default()
    }
}

/// The header without its label, which only says where the task stands.
fn task_title(header: &str) -> String {
    let text = lines::heading(header).map_or(header, |(_, text)| text);
    let title = match EXACT.is_match(header) {
        true => text.split_once(':').map(|(_, title)| title),
        false => NUMBERED.find(text).map(|label| text[label.end()..].trim_end_matches("**")),
    };
    one_line(title.filter(|title| !title.trim().is_empty()).unwrap_or(text.trim_end_matches(':')))
}

fn warn_outside_tasks(lines: &[Line<'_>], warnings: &mut Warnings) {
    let mut section_warned = false;
    for line in lines {
        if let Some((level, text)) = line.heading() {
            section_warned = false;
            let word = NUMBERED.captures(text).and_then(|found| found.get(1));
            if level > 1 && word.is_some_and(|word| word.as_str().eq_ignore_ascii_case("task")) {
                warnings.add(line.number, "this heading is not run as a task; write `### Task N: Title`");
            }
        } else if !section_warned && line.checkbox().is_some_and(|(ticked, _)| !ticked) {
            section_warned = true;
            warnings.add(line.number, "the open boxes of this section are in no task, so nothing does them");
        }
    }
}

fn check_hidden_tasks(source: &Source<'_>, warnings: &mut Warnings) -> Result<(), PlanError> {
    let is_header = |line: &&Line<'_>| {
        EXACT.is_match(line.text)
            || lines::heading(line.text).is_some_and(|(n, t)| n > 1 && NUMBERED.is_match(t))
    };
    for line in source.lines.iter().filter(|line| line.kind == Kind::Comment).filter(is_header) {
        warnings.add(line.number, "this task is inside a comment, so it does not run");
    }
    for fence in &source.fences {
        let opened = source.lines[fence.body.start - 1].number;
        let body = &source.lines[fence.body.clone()];
        match body.iter().find(is_header).map(|line| line.number) {
            Some(hidden) if !fence.closed => {
                let cause = format!("this code fence is never closed, and hides the task on line {hidden}");
                return Err(PlanError::at(opened, format!("{cause}; close it")));
            }
            None if !fence.closed => {
                warnings.add(opened, "this code fence is never closed, so the rest is code")
            }
            // A forgotten closing line pairs the fence with the end of a later block.
            Some(hidden) if !["markdown", "md"].contains(&fence.tag) => {
                warnings.add(
                    hidden,
                    format!("this task is in the code block of line {opened}, so it does not run"),
                );
            }
            _ => {}
        }
    }
    Ok(())
}
