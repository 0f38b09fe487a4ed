//! Phases as a step for each task, where neighbours that are marked `[P]` run together.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::phases::Task;
use super::tasks;
use crate::plan::doubts::{self, Signs};
use crate::plan::graph::MAX_EDGES;
use crate::plan::input::Input;
use crate::plan::warnings::Warnings;
use crate::plan::{Group, Plan, PlanError, PlanStep, fingerprint, labels, lines, one_line, sequence};

/// One step's lines: a task, or a box or a whole phase that has no task's id.
struct Unit<'a> {
    lines: Range<usize>,
    task: Option<&'a Task<'a>>,
}

pub(super) fn read(
    input: &Input<'_>,
    phases: &[Range<usize>],
    tasks: &[Task<'_>],
    warnings: &mut Warnings,
) -> Result<Plan, PlanError> {
    sequence::check_hidden_tasks(input, tasks::is_header, warnings)?;
    let units: Vec<_> = phases.iter().map(|phase| units_of(input, phase, tasks)).collect();
    sequence::check_count(input, units.iter().flatten().map(|unit| unit.lines.start))?;
    let (mut steps, mut groups, mut ids) = (Vec::new(), Vec::new(), Vec::new());
    for (phase, units) in phases.iter().zip(&units) {
        let extents: Vec<_> = units.iter().map(|unit| unit.lines.clone()).collect();
        let heading = input.source.lines[phase.start].heading().map_or("Tasks", |(_, text)| text);
        let gaps = sequence::gaps(phase.start + 1..phase.end, &extents);
        let detail: String = gaps.into_iter().map(|gap| input.source.slice(gap)).collect();
        for unit in units {
            let (mut step, is_parallel) = read_unit(input, unit, warnings);
            step.group = groups.len() + usize::from(is_parallel);
            ids.push(unit.task.map_or_else(|| format!("line-{}", step.line), |task| task.id.to_owned()));
            steps.push(step);
        }
        // Only the steps of a parallel group share turns.
        groups.extend([false, true].map(|parallel| Group {
            heading: one_line(heading),
            detail: detail.trim().to_owned(),
            parallel,
        }));
    }
    let mut plan = sequence::plan(input, steps, phases, warnings)?;
    plan.groups = groups;
    for step in &mut plan.steps {
        step.fingerprint = fingerprint::of_numbered(step);
    }
    link(input, &mut plan, &ids)?;
    sequence::use_own_ids(&mut plan, ids);
    sequence::warn_of_open_boxes(input, phases, warnings);
    doubts::note_left_out(input, phases, Signs::Boxes, warnings);
    plan.reading.summary = "a step for each task, in order, with neighbours marked [P] together";
    plan.reading.is_split = true;
    Ok(plan)
}

fn units_of<'a>(input: &Input<'_>, phase: &Range<usize>, tasks: &'a [Task<'a>]) -> Vec<Unit<'a>> {
    let task_at =
        |index: usize| tasks.binary_search_by_key(&index, |task| task.index).ok().map(|at| &tasks[at]);
    let mut units = Vec::new();
    let mut next = phase.start;
    while let Some(start) =
        (next..phase.end).find(|&at| task_at(at).is_some() || input.checkbox(at).is_some())
    {
        let first = &input.source.lines[start];
        let ends = |&index: &usize| {
            let line = &input.source.lines[index];
            match (first.heading(), line.heading()) {
                (Some((own, _)), Some((level, _))) => level <= own || task_at(index).is_some(),
                (Some(_), None) => false,
                (None, Some(_)) => true,
                (None, None) => {
                    let is_level = lines::indent(line.text) <= lines::indent(first.text);
                    // Text at the margin after a blank line is about the phase, as is a checkpoint.
                    let is_apart = input.source.lines[index - 1].text.is_empty()
                        && lines::list_item(line.text).is_none();
                    let is_prose = line.kind == lines::Kind::Prose && !line.text.is_empty();
                    is_prose && is_level && (is_apart || input.checkbox(index).is_some())
                }
            }
        };
        next = (start + 1..phase.end).find(ends).unwrap_or(phase.end);
        units.push(Unit { lines: start..next, task: task_at(start) });
    }
    if units.is_empty() {
        units.push(Unit { lines: phase.clone(), task: None });
    }
    units
}

/// The step, and whether it is marked `[P]`.
fn read_unit(input: &Input<'_>, unit: &Unit<'_>, warnings: &mut Warnings) -> (PlanStep, bool) {
    let mut step = sequence::step(input, std::slice::from_ref(&unit.lines), warnings);
    sequence::track_boxes(input, &mut step, input.boxes(unit.lines.clone()));
    let heading = input.source.lines[unit.lines.start].heading().map(|(_, text)| text);
    let says_done = unit.task.map_or(heading.is_some_and(labels::says_done), |task| task.says_done(input));
    step.done |= step.tick.is_none() && says_done;
    let own_box = input.checkbox(unit.lines.start).map(|found| found.text);
    let whole = unit.task.map(|task| task.rest).or(own_box).or(heading).unwrap_or_default();
    let mut text = whole;
    let mut is_parallel = whole.ends_with("[P]");
    // Tags such as `[P]` and `[US1]`.
    while let Some((tag, rest)) =
        text.trim_start_matches(['*', '`']).strip_prefix('[').and_then(|t| t.split_once(']'))
    {
        if rest.starts_with('(') {
            break;
        }
        is_parallel |= tag.eq_ignore_ascii_case("p");
        text = rest.trim_start_matches(['*', '`']).trim_start();
    }
    step.title = sequence::title(text.strip_prefix("- ").unwrap_or(text));
    if step.title.is_empty() {
        step.title = one_line(&step.text);
    }
    (step, is_parallel)
}

/// Marked neighbours under one heading form a wave, which waits for the wave before it. Within a wave,
/// a task still waits for an earlier one that it names, or that names the same file.
fn link(input: &Input<'_>, plan: &mut Plan, ids: &[String]) -> Result<(), PlanError> {
    let section = |step: &PlanStep| {
        let index = step.line as usize - 1;
        let mut around = input.headings.path_to(index).map(|heading| heading.index);
        (step.group, around.find(|&heading| heading != index))
    };
    let (mut previous_wave, mut wave_start, mut edges) = (0..0, 0, 0);
    let mut last_to_name = HashMap::<String, usize>::new();
    for (position, id) in ids.iter().enumerate() {
        let step = &plan.steps[position];
        if !plan.groups[step.group].parallel || section(step) != section(&plan.steps[wave_start]) {
            previous_wave = wave_start..position;
            wave_start = position;
            last_to_name.clear();
        }
        let mut after: BTreeSet<_> = previous_wave.clone().collect();
        let words: BTreeSet<_> = words(&step.text).collect();
        after.extend(words.iter().filter_map(|&word| last_to_name.get(word)));
        let files = words.into_iter().filter(|word| is_file(word));
        last_to_name.extend(files.chain([id.as_str()]).map(|name| (name.to_owned(), position)));
        edges += after.len();
        if edges > MAX_EDGES {
            let fix = "put a task without `[P]` between two long lists of them";
            return Err(PlanError::at(
                step.line,
                format!("a plan has at most {MAX_EDGES} dependencies; {fix}"),
            ));
        }
        plan.steps[position].after = after.into_iter().collect();
    }
    Ok(())
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split(|c: char| !c.is_alphanumeric() && !"/._-@".contains(c));
    parts.map(|word| word.trim_start_matches("./").trim_end_matches('.'))
}

fn is_file(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word);
    let has_extension =
        name.rsplit_once('.').is_some_and(|(_, end)| end.starts_with(|c: char| c.is_ascii_lowercase()));
    (has_extension && !["e.g", "i.e"].contains(&word)) || ["Makefile", "Dockerfile"].contains(&name)
}
