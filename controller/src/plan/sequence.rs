//! What the formats share whose steps are runs of lines: making such a step, and a plan of them.

use std::ops::Range;

use remuda_common::limits;
use remuda_common::marks::Mark;
use remuda_common::marks::boxes::Checkbox;

use super::acceptance::{self, Span};
use super::input::Input;
use super::lines::{self, Kind, Line};
use super::warnings::Warnings;
use super::{
    Check, CheckLimits, Format, Group, Plan, PlanError, PlanStep, Reading, Tick, labels, one_line, validation,
};

/// The step that these runs of lines ask for, with their checks and their script.
pub(super) fn step(input: &Input<'_>, parts: &[Range<usize>], warnings: &mut Warnings) -> PlanStep {
    step_with(input, parts, acceptance::every_check, warnings)
}

/// The same, for a format that has its own rule on which spans are checks.
pub(super) fn step_with(
    input: &Input<'_>,
    parts: &[Range<usize>],
    read_checks: fn(&[Span], &mut Warnings) -> Vec<Check>,
    warnings: &mut Warnings,
) -> PlanStep {
    let source = input.source;
    let lines = || parts.iter().flat_map(|part| &source.lines[part.clone()]);
    let Some(header) = lines().next() else { return PlanStep::default() };
    let (ungated, gates) = acceptance::Gates::split(header.text);
    let mut spans = Vec::new();
    for line in lines().filter(|line| line.kind == Kind::Prose) {
        let accepting = acceptance::spans_in(line.text).filter(|text| Span::is_acceptance(text));
        spans.extend(accepting.map(|text| Span { line: line.number, text: text.to_owned() }));
        let (_, gates_of_line) = acceptance::Gates::split(line.text);
        for marker in gates_of_line.markers().filter(|_| line.number != header.number) {
            acceptance::note_misplaced(
                marker,
                line.number,
                "holds a task only at the end of its heading",
                warnings,
            );
        }
    }
    let fences = || parts.iter().flat_map(|part| source.fences_in(part));
    for fence in fences().filter(|fence| fence.tag == "ralph-task") {
        let line = source.lines[fence.body.start - 1].number;
        warnings.add(line, "a `ralph-task` block has no effect in the tasks format; use an outline");
    }
    let script: String = fences().filter(|f| lines::is_shell(f.tag)).map(|f| source.code(f)).collect();
    let body = lines().skip(1).flat_map(|line| ["\n", line.text]);
    let text: String = std::iter::once(ungated).chain(body).collect();
    PlanStep {
        line: header.number,
        text: text.trim().to_owned(),
        checks: read_checks(&spans, warnings),
        script: Some(script).filter(|script| !script.trim().is_empty()),
        approval: gates.approval,
        sign_off: gates.sign_off,
        ..PlanStep::default()
    }
}

/// The rest of a step's first line as its title, without what is addressed to Remuda.
pub(super) fn title(text: &str) -> String {
    let (text, _) = acceptance::Gates::split(text);
    let spans = acceptance::spans_in(text).filter(|span| Span::is_acceptance(span)).take(2);
    let bare = spans.fold(text.to_owned(), |text, span| text.replacen(&format!("`{span}`"), "", 1));
    one_line(&labels::without_bold(if bare.trim().is_empty() { text } else { bare.trim() }))
}

/// Makes a step of boxes done when they all are, and otherwise has it tick the open ones.
pub(super) fn track_boxes<'a>(
    input: &Input<'_>,
    step: &mut PlanStep,
    boxes: impl Iterator<Item = (usize, Checkbox<'a>)>,
) {
    let (ticked, open): (Vec<_>, Vec<_>) = boxes.partition(|(_, found)| found.is_ticked());
    step.done = !ticked.is_empty() && open.is_empty();
    add_marks(step, open.into_iter().filter_map(|(index, _)| input.mark(index)));
}

pub(super) fn add_marks(step: &mut PlanStep, marks: impl IntoIterator<Item = Mark>) {
    for mark in marks {
        step.tick.get_or_insert_with(Tick::default).marks.push(mark);
    }
}

/// Refuses more steps than a plan holds, before they are read. `starts` are positions of lines.
pub(super) fn check_count(
    input: &Input<'_>,
    mut starts: impl Iterator<Item = usize>,
) -> Result<(), PlanError> {
    starts
        .nth(limits::PLAN_STEPS)
        .map_or(Ok(()), |excess| Err(PlanError::too_many_steps(input.number(excess))))
}

/// A plan whose steps run in the order given. The lines outside the `extents` are its context.
pub(super) fn plan(
    input: &Input<'_>,
    mut steps: Vec<PlanStep>,
    extents: &[Range<usize>],
    warnings: &mut Warnings,
) -> Result<Plan, PlanError> {
    let source = input.source;
    let shared =
        if input.options.validation_commands { validation::read(source, warnings)? } else { Vec::new() };
    let mut check_limits = CheckLimits::default();
    for (position, step) in steps.iter_mut().enumerate() {
        step.id = (position + 1).to_string();
        step.after.extend(position.checked_sub(1));
        step.checks.extend(shared.iter().cloned());
        check_limits.admit(step)?;
    }
    let title = source.title();
    let mut context = String::new();
    for gap in gaps(0..source.lines.len(), extents) {
        let kept = gap.filter(|&index| Some(index) != title.map(|(index, _)| index));
        context.extend(kept.flat_map(|index| [source.lines[index].text, "\n"]));
    }
    Ok(Plan {
        format: Format::Tasks,
        title: title.map(|(_, title)| one_line(title)).unwrap_or_default(),
        context: context.trim().to_owned(),
        groups: vec![Group::default()],
        steps,
        validation: shared,
        warnings: Vec::new(),
        reading: Reading::default(),
    })
}

/// What is left of `whole` without the `cuts`, which are in order.
pub(super) fn gaps(whole: Range<usize>, cuts: &[Range<usize>]) -> Vec<Range<usize>> {
    let starts = std::iter::once(whole.start).chain(cuts.iter().map(|cut| cut.end));
    let ends = cuts.iter().map(|cut| cut.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

/// Gives the steps the ids that the plan itself uses, if those can tell them apart.
pub(super) fn use_own_ids(plan: &mut Plan, ids: Vec<String>) {
    let is_usable = |id: &&String| {
        (1..=limits::ID_BYTES).contains(&id.len())
            && !id.starts_with(['@', '-'])
            && !id.contains(|c: char| c.is_whitespace() || c.is_control() || c == ',')
    };
    if ids.iter().filter(is_usable).collect::<std::collections::HashSet<_>>().len() == plan.steps.len() {
        plan.steps.iter_mut().zip(ids).for_each(|(step, id)| step.id = id);
    }
}

pub(super) fn warn_of_open_boxes(input: &Input<'_>, extents: &[Range<usize>], warnings: &mut Warnings) {
    for gap in gaps(0..input.source.lines.len(), extents) {
        let mut section_warned = false;
        for line in &input.source.lines[gap] {
            if line.heading().is_some() {
                section_warned = false;
            } else if !section_warned && line.checkbox().is_some_and(|(ticked, _)| !ticked) {
                section_warned = true;
                warnings
                    .add(line.number, "the open boxes of this section are in no task, so nothing does them");
            }
        }
    }
}

/// Points out tasks that a comment or a code block hides. `is_task` knows a task's first line.
pub(super) fn check_hidden_tasks(
    input: &Input<'_>,
    is_task: impl Fn(&str) -> bool,
    warnings: &mut Warnings,
) -> Result<(), PlanError> {
    let source = input.source;
    let is_header = |line: &&Line<'_>| is_task(line.text);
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
