//! What spec-kit and OpenSpec share: tasks with ids, grouped in phases under headings of any wording.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::{nothing_like, split, tasks};
use crate::plan::headings::{BOLD_LEVEL, Heading};
use crate::plan::input::Input;
use crate::plan::roles::Role;
use crate::plan::warnings::Warnings;
use crate::plan::{Plan, PlanError, PlanStep, doubts, labels};

pub(super) struct Convention {
    pub(super) format: &'static str,
    pub(super) example: &'static str,
    pub(super) summary: &'static str,
    /// Matches the start of a task, and captures its id.
    pub(super) id: &'static LazyLock<Regex>,
    /// Whether a task may be written as a heading, in place of a box.
    pub(super) headings_are_tasks: bool,
}

pub(super) struct Task<'a> {
    pub(super) index: usize,
    pub(super) id: &'a str,
    /// What follows the id.
    pub(super) rest: &'a str,
}

impl Task<'_> {
    /// Whether it is a heading with a tick, such as `### T001 [X] Title`.
    pub(super) fn says_done(&self, input: &Input<'_>) -> bool {
        input.source.lines[self.index].heading().is_some_and(|(_, text)| {
            labels::says_done(text) || text.starts_with('✅') || self.rest.to_lowercase().starts_with("[x]")
        })
    }
}

impl Convention {
    fn tasks<'a>(&self, input: &Input<'a>) -> Vec<Task<'a>> {
        let task = |index: usize| {
            let heading = if self.headings_are_tasks { input.source.lines[index].heading() } else { None };
            let text = heading.map(|(_, text)| text).or_else(|| Some(input.checkbox(index)?.text))?;
            let found = self.id.captures(text)?;
            Some(Task { index, id: found.get(1)?.as_str(), rest: &text[found[0].len()..] })
        };
        let mut seen = HashSet::new();
        // The closing sections quote tasks, to show their order.
        let is_own = |task: &Task<'a>| seen.insert(task.id) || !input.headings.is_reference(task.index);
        (0..input.source.lines.len()).filter_map(task).filter(is_own).collect()
    }

    pub(super) fn recognises(&self, input: &Input<'_>) -> bool {
        // Adding a check to a tool's own file must not change its steps. Only an outline has metadata.
        let has_metadata = || input.document().is_ok_and(|document| document.has_metadata());
        let is_outline = input.is_marked_outline() && (!input.is_a_tools_task_list() || has_metadata());
        !is_outline && self.has_its_ids(input)
    }

    /// Says how else an outline can be read, if its tasks are numbered in this convention.
    pub(super) fn offer_instead_of_outline(&self, input: &Input<'_>, warnings: &mut Warnings) {
        if input.choices.format.is_empty() && self.has_its_ids(input) {
            let Self { format, summary, .. } = self;
            let reading = "this is read as an outline, in which the tasks of a list run together";
            warnings.add(0, format!("{reading}; `--format {format}` gives {summary}"));
        }
    }

    fn has_its_ids(&self, input: &Input<'_>) -> bool {
        let tasks = self.tasks(input);
        let is_task = |index: usize| tasks.binary_search_by_key(&index, |task| task.index).is_ok();
        let is_other = |index: usize| {
            let is_nested = input.source.lines[index].text.starts_with(char::is_whitespace);
            let is_in_task = input.headings.path_to(index).any(|heading| is_task(heading.index));
            !is_task(index) && !is_nested && !is_in_task && !input.headings.is_reference(index)
        };
        let others = input.all_boxes().filter(|&(index, _)| is_other(index)).count();
        // One box that happens to start with a number is no convention.
        if tasks.len() == 1 { others == 0 } else { 2 * tasks.len() > others }
    }

    pub(super) fn read(&self, input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
        let tasks = self.tasks(input);
        let Some(first) = tasks.first() else { return Err(nothing_like(self.format, self.example)) };
        doubts::note_odd_boxes(input, |text| self.id.is_match(text), warnings);
        warn_of_stars(input, warnings);
        let headers = headers(input, &tasks);
        let extents = tasks::extents(input, &headers);
        let is_unlabelled = |&index: &usize| input.headings.around(index).is_some_and(|h| h.label.is_none());
        // Without phases, the only step would be the whole plan.
        let has_no_phases = headers.len() <= 1 && headers.iter().all(is_unlabelled);
        if has_no_phases || !tasks.iter().all(|task| is_in(&extents, task.index)) {
            let start = input.headings.around(first.index).map_or(first.index, |heading| heading.index);
            let last = tasks.last().and_then(|task| input.headings.around(task.index));
            let whole = start..last.map_or(input.source.lines.len(), |heading| heading.own_end);
            return split::read(input, &[whole], &tasks, warnings);
        }
        if input.choices.split_tasks {
            return split::read(input, &extents, &tasks, warnings);
        }
        let mut plan = tasks::read_sections(input, &headers, warnings)?;
        plan.reading.summary = self.summary;
        plan.reading.follows_from_text = tasks::guess_headers(input.source).headers == headers;
        for (step, extent) in plan.steps.iter_mut().zip(&extents) {
            if is_finished_in_headings(input, step, extent, &tasks) {
                step.done = true;
                plan.reading.follows_from_text = false;
                warnings.withdraw(step.line, tasks::NO_CHECKBOX);
            }
        }
        if let [only] = &plan.steps[..]
            && !only.done
            && tasks.len() > 1
        {
            warnings.add(only.line, "every task is in this one step; --split-tasks makes a step of each");
        }
        Ok(plan)
    }
}

fn warn_of_stars(input: &Input<'_>, warnings: &mut Warnings) {
    for (index, _) in input.all_boxes().filter(|(_, found)| found.starred && !found.is_ticked()) {
        let message = "a star makes a task optional only in the kiro format, so this one runs";
        warnings.add(input.number(index), message);
    }
}

/// Whether a phase has its tasks as headings, each of which says that it is done.
fn is_finished_in_headings(
    input: &Input<'_>,
    step: &PlanStep,
    extent: &Range<usize>,
    tasks: &[Task<'_>],
) -> bool {
    let before = |index: usize| tasks.partition_point(|task| task.index < index);
    let own = &tasks[before(extent.start)..before(extent.end)];
    !step.done && step.tick.is_none() && !own.is_empty() && own.iter().all(|task| task.says_done(input))
}

fn is_in(extents: &[Range<usize>], index: usize) -> bool {
    extents
        .get(extents.partition_point(|extent| extent.end <= index))
        .is_some_and(|extent| extent.contains(&index))
}

/// The lines that head the phases: the numbered headings that the tasks format would take, and for each
/// task outside those, the phase around it.
fn headers(input: &Input<'_>, tasks: &[Task<'_>]) -> Vec<usize> {
    let headings = &input.headings;
    let tasks_in = |lines: Range<usize>| {
        let before = |index: usize| tasks.partition_point(|task| task.index < index);
        before(lines.end) - before(lines.start)
    };
    let guess = tasks::guess_headers(input.source);
    let is_phase = |heading: &&Heading<'_>| {
        let only_explains = heading.is_plainly_reference() && input.boxes(heading.lines()).next().is_none();
        let is_aside = only_explains || headings.is_reference(heading.index);
        guess.are_numbered && heading.role != Role::Title && (!is_aside || tasks_in(heading.lines()) > 0)
    };
    let numbered = guess.headers.iter().filter_map(|&index| headings.around(index)).filter(is_phase);
    let numbered: Vec<_> = numbered.map(|heading| heading.index).collect();
    let extents = tasks::extents(input, &numbered);
    let mut headers: BTreeSet<_> = numbered.into_iter().collect();
    for task in tasks.iter().filter(|task| !is_in(&extents, task.index)) {
        let can_be_phase = |heading: &&Heading<'_>| {
            heading.index != task.index && heading.level != BOLD_LEVEL && heading.role != Role::Title
        };
        // From the inside out, so the last is the outermost.
        let around: Vec<_> = headings.path_to(task.index).filter(can_be_phase).collect();
        let labelled = around.iter().rfind(|heading| heading.names_a_step());
        // A heading such as `## Tasks` only wraps the phases.
        let divides = || around.iter().rfind(|heading| tasks_in(heading.lines()) < tasks.len());
        headers.extend(labelled.or_else(divides).or(around.first()).map(|heading| heading.index));
    }
    headers.into_iter().collect()
}
