//! Plans written as documents, by Claude's plan mode and its like: steps among context, files and checks.

mod progress;
mod search;
mod suspicions;

use self::search::Kind;
use super::{Reader, nothing_like, outline, tasks};
use crate::plan::input::Input;
use crate::plan::roles::Role;
use crate::plan::warnings::Warnings;
use crate::plan::{Plan, PlanError, PlanStep, fingerprint, labels, lines, sequence};

pub(super) const READER: Reader = Reader { name: "prose", documents: &[], recognises, read };

pub(super) fn has_numbered_steps(input: &Input<'_>) -> bool {
    search::numbered(input).is_some_and(|found| found.kind == Kind::Numbered && found.steps.len() > 1)
}

/// It must leave alone the files that are good outlines or checklists, which may have such headings too.
fn recognises(input: &Input<'_>) -> bool {
    let Ok(document) = input.document() else { return false };
    let Some(found) = search::steps(input) else { return false };
    if document.has_marked_items() || tasks::has_numbered_tasks(input) {
        return false;
    }
    let is_sure = found.kind == Kind::Numbered || found.kind == Kind::Ordered;
    let holds_work = |index: usize| !input.headings.is_reference(index) && !search::is_tracker(input, index);
    if !(is_sure && found.is_labelled_as_work) && input.all_boxes().any(|(index, _)| holds_work(index)) {
        return false;
    }
    let strays = outline::reference_lists(input, document);
    let is_from_a_tool = input.is_from_a_planner();
    if found.kind == Kind::Sections {
        // A short plan has its change in one section of text, which an outline would pass over.
        let has_list = |step: &search::Step| {
            input.source.lines[step.lines.clone()].iter().any(|line| lines::list_item(line.text).is_some())
        };
        let has = |role| input.headings.iter().any(|h| h.role == role && h.is_plainly_reference());
        let is_a_document =
            is_from_a_tool || has(Role::Files) || (has(Role::Background) && has(Role::Verification));
        return is_a_document && !document.has_outline_markers() && !found.steps.iter().all(has_list);
    }
    if document.is_strict() {
        let has = |role| strays.iter().any(|heading| heading.role == role);
        let says_step = |step: &search::Step| {
            input
                .headings
                .around(step.lines.start)
                .and_then(|h| h.label.as_ref())
                .is_some_and(|l| l.word == "step")
        };
        let is_a_document = is_from_a_tool
            || has(Role::Files)
            || (has(Role::Background) && has(Role::Verification))
            || (is_sure && (!strays.is_empty() || found.steps.iter().all(says_step)));
        return is_a_document
            && !document.has_outline_markers()
            && (is_from_a_tool || !document.has_scripts());
    }
    // Any box that is left is in a checklist, which the tasks format would take for the work.
    let has_checklist = input.all_boxes().next().is_some();
    let outline_drops_a_step = found.kind == Kind::Subheadings
        && found.steps.iter().any(|step| !outline::opens_with_list(input, step.lines.clone()));
    let is_a_document = is_from_a_tool && !document.has_outline_markers();
    is_sure || is_a_document || !strays.is_empty() || has_checklist || outline_drops_a_step
}

fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let plan = read_body(input, warnings)?;
    progress::note_table(input, &plan.steps, warnings);
    Ok(plan)
}

/// The steps alone, for a format whose own record of progress outranks any table in the text.
pub(super) fn read_body(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let found =
        search::steps(input).ok_or_else(|| nothing_like("prose", "headings such as `## Step 1: Title`"))?;
    sequence::check_count(input, found.steps.iter().map(|step| step.lines.start))?;
    let is_header = |line: &str| {
        let label =
            lines::heading(line).filter(|&(level, _)| level > 1).and_then(|(_, text)| labels::split(text).0);
        label.is_some()
    };
    sequence::check_hidden_tasks(input, is_header, warnings)?;
    let steps: Vec<_> = found.steps.iter().map(|step| read_step(input, step, warnings)).collect();
    let extents: Vec<_> = found.steps.iter().map(|step| step.lines.clone()).collect();
    let mut plan = sequence::plan(input, steps, &extents, warnings)?;
    for step in &mut plan.steps {
        step.fingerprint = fingerprint::of_numbered(step);
    }
    progress::note_finished(input, &extents, &mut plan.steps, warnings);
    progress::follow_tracker(input, &extents, &mut plan.steps, warnings);
    plan.reading.summary = match found.kind {
        Kind::Numbered | Kind::Unlikely => "a step for each numbered heading, in order",
        Kind::Ordered => "a step for each item of its order of work, with the numbered headings as context",
        Kind::List => "a step for each item of its list of work, in order",
        Kind::Subheadings => "a step for each section of its changes, in order",
        Kind::Sections => "a step for each section that is not context, in order",
    };
    suspicions::note(input, &found, &plan.steps, warnings);
    Ok(plan)
}

fn read_step(input: &Input<'_>, found: &search::Step, warnings: &mut Warnings) -> PlanStep {
    let mut step = sequence::step(input, std::slice::from_ref(&found.lines), warnings);
    step.title = sequence::title(&found.title);
    sequence::track_boxes(input, &mut step, input.boxes(found.lines.clone()));
    step
}
