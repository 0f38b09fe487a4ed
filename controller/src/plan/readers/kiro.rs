//! Kiro's `tasks.md`: numbered boxes, where `2.` is a task and `2.1` a part of it, indented or not.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use remuda_common::marks::boxes::Checkbox;

use super::{Reader, nothing_like};
use crate::plan::doubts::{self, Signs};
use crate::plan::input::Input;
use crate::plan::warnings::Warnings;
use crate::plan::{Plan, PlanError, PlanStep, fingerprint, labels, lines, pattern, sequence};

pub(super) const READER: Reader =
    Reader { name: "kiro", documents: &["requirements.md", "bugfix.md", "design.md"], recognises, read };

static NUMBERED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(\\?\* ?)?([0-9]{1,4}[a-zA-Z]?(?:\.[0-9]+[a-zA-Z]?)*)(\\?[.):])?(\\?\*)?(?:\s+|$)")
});

/// A line with a box.
struct Item<'a> {
    index: usize,
    indent: usize,
    checkbox: Checkbox<'a>,
    /// Empty when it has none.
    number: String,
    title: String,
    optional: bool,
}

impl<'a> Item<'a> {
    fn read(index: usize, line: &str, checkbox: Checkbox<'a>) -> Self {
        let text = labels::without_bold(checkbox.text);
        // `3 tests pass` is no number.
        let found = NUMBERED.captures(&text).filter(|found| found.get(3).is_some() || found[2].contains('.'));
        let starred = found.as_ref().is_some_and(|found| found.get(1).or(found.get(4)).is_some());
        Self {
            index,
            indent: lines::indent(line),
            checkbox,
            number: found.as_ref().map_or("", |found| &found[2]).to_owned(),
            title: sequence::title(&text[found.as_ref().map_or(0, |found| found[0].len())..]),
            optional: checkbox.starred || starred,
        }
    }

    fn is_whole_number(&self) -> bool {
        !self.number.is_empty() && !self.number.contains('.')
    }

    fn major(&self) -> &str {
        self.number.split('.').next().unwrap_or_default()
    }

    fn follows(&self, earlier: &Self) -> bool {
        let value = |item: &Self| item.number.parse::<u32>().ok();
        value(earlier).is_some_and(|earlier| value(self) == Some(earlier + 1))
    }

    fn name(&self) -> String {
        format!("{} {}", self.number, self.title).trim().to_owned()
    }
}

struct Task<'a> {
    own: Item<'a>,
    parts: Vec<Item<'a>>,
    /// The position of its last part that has a whole number, as in a nested list.
    last_counted: Option<usize>,
}

impl Task<'_> {
    fn takes(&self, item: &Item<'_>, is_in_same_section: bool) -> bool {
        let is_nested = item.indent > self.own.indent && is_in_same_section;
        if item.number.is_empty() {
            is_in_same_section
        } else if item.is_whole_number() {
            // Editors sometimes indent the next task. A nested list would count from its own start.
            is_nested
                && (!item.follows(&self.own)
                    || self.last_counted.is_some_and(|last| item.follows(&self.parts[last])))
        } else {
            is_nested || item.major() == self.own.major()
        }
    }

    fn is_under_reference(&self, input: &Input<'_>) -> bool {
        input.headings.path_to(self.own.index).any(|heading| heading.is_plainly_reference())
    }

    fn last_line(&self) -> usize {
        self.parts.last().unwrap_or(&self.own).index
    }
}

fn find_tasks<'a>(input: &Input<'a>) -> Vec<Task<'a>> {
    let mut tasks = Vec::<Task<'a>>::new();
    for (index, checkbox) in input.all_boxes() {
        let item = Item::read(index, input.source.lines[index].text, checkbox);
        let takes = |task: &&mut Task<'a>| {
            task.takes(&item, input.headings.within(task.last_line()..index).is_empty())
        };
        match tasks.last_mut().filter(takes) {
            Some(task) => {
                task.last_counted = item.is_whole_number().then_some(task.parts.len()).or(task.last_counted);
                task.parts.push(item);
            }
            None if item.number.is_empty() => {}
            None => tasks.push(Task { own: item, parts: Vec::new(), last_counted: None }),
        }
    }
    // A numbered checklist under "Verification" counts from 1 again, and is not part of the list.
    let mut seen = HashSet::new();
    tasks.retain(|task| seen.insert(task.own.number.clone()) || !task.is_under_reference(input));
    tasks
}

fn recognises(input: &Input<'_>) -> bool {
    let tasks = find_tasks(input);
    let whole = tasks.iter().filter(|task| task.own.is_whole_number()).count();
    let inside: usize = tasks.iter().map(|task| 1 + task.parts.len()).sum();
    let all = input.all_boxes().filter(|&(index, _)| !input.headings.is_reference(index)).count();
    // Sections that each count from 1 are the units themselves, as are those that are called tasks.
    let starts_again = tasks.iter().filter(|task| task.own.number == "1").count() > 1;
    let is_in = |task: &Task<'_>, words: &[&str]| {
        let mut labels = input.headings.path_to(task.own.index).filter_map(|heading| heading.label.as_ref());
        labels.any(|label| words.is_empty() || words.contains(&label.word.as_str()))
    };
    let belongs_to_a_section =
        |task: &Task<'_>| is_in(task, if starts_again { &[] } else { &["task", "step"] });
    2 * whole > tasks.len()
        && 2 * inside >= all
        && !tasks.iter().any(belongs_to_a_section)
        && !tasks.iter().all(|task| task.is_under_reference(input))
        && !input.source.fences.iter().any(|fence| fence.tag == "ralph-task")
}

fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let tasks = find_tasks(input);
    if tasks.is_empty() {
        return Err(nothing_like("kiro", "tasks such as `- [ ] 1. Title`"));
    }
    sequence::check_count(input, tasks.iter().map(|task| task.own.index))?;
    let is_task =
        |line: &str| Checkbox::read(line).is_some_and(|found| !Item::read(0, line, found).number.is_empty());
    sequence::check_hidden_tasks(input, is_task, warnings)?;
    let extent = |(position, task): (usize, &Task<'_>)| {
        let limit = tasks.get(position + 1).map_or(input.source.lines.len(), |next| next.own.index);
        task.own.index
            ..input.headings.within(task.last_line()..limit).first().map_or(limit, |next| next.index)
    };
    let extents: Vec<_> = tasks.iter().enumerate().map(extent).collect();
    let steps =
        tasks.iter().zip(&extents).map(|(task, extent)| read_task(input, task, extent, warnings)).collect();
    let mut plan = sequence::plan(input, steps, &extents, warnings)?;
    let left_out: usize =
        plan.steps.iter().map(|step| if step.skipped { 1 } else { step.skipped_parts.len() }).sum();
    if left_out > 0 {
        warnings.add(0, format!("optional tasks left out: {left_out}; --optional runs them"));
    }
    for step in &mut plan.steps {
        step.fingerprint = fingerprint::of_numbered(step);
    }
    sequence::use_own_ids(&mut plan, tasks.iter().map(|task| task.own.number.clone()).collect());
    sequence::warn_of_open_boxes(input, &extents, warnings);
    doubts::note_left_out(input, &extents, Signs::Boxes, warnings);
    note_lost_tasks(input, &tasks, warnings);
    let is_sub_task = |text: &str| NUMBERED.captures(text).is_some_and(|found| found[2].contains('.'));
    doubts::note_odd_boxes(input, is_sub_task, warnings);
    plan.reading.summary = "a step for each top-level numbered task, in order";
    Ok(plan)
}

fn read_task(input: &Input<'_>, task: &Task<'_>, extent: &Range<usize>, warnings: &mut Warnings) -> PlanStep {
    let is_left_out =
        |item: &Item<'_>| item.optional && !item.checkbox.is_ticked() && !input.choices.optional;
    let mut cuts = Vec::<Range<usize>>::new();
    let mut skipped_parts = Vec::new();
    for (position, part) in task.parts.iter().enumerate() {
        if is_left_out(part) && cuts.last().is_none_or(|cut| cut.end <= part.index) {
            cuts.push(part.index..part_end(input, part, &task.parts[position + 1..], extent.end));
            skipped_parts.push(part.name());
        }
    }
    let kept = sequence::gaps(extent.clone(), &cuts);
    let mut step = sequence::step(input, &kept, warnings);
    sequence::track_boxes(input, &mut step, kept.iter().flat_map(|lines| input.boxes(lines.clone())));
    if task.own.checkbox.is_ticked() && !step.done {
        warnings.add(step.line, "this task is ticked but a part of it is not, so it runs");
    }
    for part in task.parts.iter().filter(|part| part.number.is_empty() && part.indent <= task.own.indent) {
        let message = format!("this box has no number, so it is part of task {}", task.own.number);
        warnings.add(input.number(part.index), message);
    }
    PlanStep {
        title: if task.own.title.is_empty() {
            format!("Task {}", task.own.number)
        } else {
            task.own.title.clone()
        },
        optional: task.own.optional,
        skipped: is_left_out(&task.own),
        skipped_parts,
        ..step
    }
}

/// Where a sub-task ends, with its details and its own sub-tasks.
fn part_end(input: &Input<'_>, part: &Item<'_>, later: &[Item<'_>], limit: usize) -> usize {
    let prefix = format!("{}.", part.number);
    let is_inside = |item: &Item<'_>| match item.number.contains('.') {
        true => item.number.starts_with(&prefix),
        false => item.indent > part.indent,
    };
    let limit = later.iter().find(|item| !is_inside(item)).map_or(limit, |next| next.index);
    let is_outside = |&index: &usize| {
        let line = &input.source.lines[index];
        let is_shallower = lines::list_item(line.text).is_some() && lines::indent(line.text) <= part.indent;
        line.kind == lines::Kind::Prose && is_shallower && part.indent > 0 && input.checkbox(index).is_none()
    };
    (part.index + 1..limit).find(is_outside).unwrap_or(limit)
}

/// A task whose box is missing or mangled would pass for a detail of the one above it.
fn note_lost_tasks(input: &Input<'_>, tasks: &[Task<'_>], warnings: &mut Warnings) {
    static LOST: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^ ?(?:[-*+]\s*)?(?:\[[^\]]{0,3}\]\*?\s*)?([0-9]+)\.\s+\S"));
    let numbers: HashSet<_> = tasks.iter().map(|task| task.own.major()).collect();
    for (index, line) in input.source.lines.iter().enumerate() {
        let is_item =
            line.kind == lines::Kind::Prose && line.text.trim_start().starts_with(['-', '*', '+', '[']);
        let is_lost = || LOST.captures(line.text).is_some_and(|found| !numbers.contains(&found[1]));
        if is_item && input.checkbox(index).is_none() && is_lost() && !input.headings.is_reference(index) {
            warnings.doubt(line.number, "this reads like a task, but is no step; start it with `- [ ]`");
        }
    }
}
