//! Plans written as documents, by Claude's plan mode and its like: steps among context, files and checks.

mod search;

use self::search::{Found, Kind};
use super::{Reader, nothing_like, outline, tasks};
use crate::plan::doubts::{self, Signs};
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
    let Some(found) = search::steps(input).filter(|found| found.kind != Kind::Sections) else { return false };
    if document.has_marked_items() || tasks::has_numbered_tasks(input) {
        return false;
    }
    let is_sure = found.kind == Kind::Numbered || found.kind == Kind::Ordered;
    let holds_work = |index: usize| !input.headings.is_reference(index) && !search::is_tracker(input, index);
    if !(is_sure && found.is_labelled_as_work) && input.all_boxes().any(|(index, _)| holds_work(index)) {
        return false;
    }
    let strays = outline::reference_lists(input, document);
    if document.is_strict() {
        let path = input.options.file_name.replace('\\', "/");
        let is_from_a_tool =
            [".claude/plans/", ".cursor/plans/", ".plan.md"].iter().any(|sign| path.contains(sign));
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
    is_sure || !strays.is_empty() || has_checklist || outline_drops_a_step
}

pub(super) fn read(input: &Input<'_>, warnings: &mut Warnings) -> Result<Plan, PlanError> {
    let found =
        search::steps(input).ok_or_else(|| nothing_like("prose", "headings such as `## Step 1: Title`"))?;
    sequence::check_count(input, found.steps.iter().map(|step| step.lines.start))?;
    let is_header = |line: &str| {
        let label =
            lines::heading(line).filter(|&(level, _)| level > 1).and_then(|(_, text)| labels::split(text).0);
        label.is_some()
    };
    sequence::check_hidden_tasks(input, is_header, warnings)?;
    let mut steps: Vec<_> = found.steps.iter().map(|step| read_step(input, step, warnings)).collect();
    let extents: Vec<_> = found.steps.iter().map(|step| step.lines.clone()).collect();
    tick_tracker_at_the_end(input, &extents, &mut steps);
    let mut plan = sequence::plan(input, steps, &extents, warnings)?;
    for step in &mut plan.steps {
        step.fingerprint = fingerprint::of_numbered(step);
    }
    plan.reading.summary = match found.kind {
        Kind::Numbered | Kind::Unlikely => "a step for each numbered heading, in order",
        Kind::Ordered => "a step for each item of its order of work, with the numbered headings as context",
        Kind::List => "a step for each item of its list of work, in order",
        Kind::Subheadings => "a step for each section of its changes, in order",
        Kind::Sections => "a step for each section that is not context, in order",
    };
    note_doubts(input, &found, warnings);
    Ok(plan)
}

fn read_step(input: &Input<'_>, found: &search::Step, warnings: &mut Warnings) -> PlanStep {
    let mut step = sequence::step(input, std::slice::from_ref(&found.lines), warnings);
    step.title = sequence::title(&found.title);
    sequence::track_boxes(input, &mut step, input.boxes(found.lines.clone()));
    if step.tick.is_none() && !step.done && labels::says_done(input.source.lines[found.lines.start].text) {
        step.done = true;
        warnings.add(step.line, "this step says that it is done, so it does not run");
    }
    step
}

/// A closing list of to-dos repeats the steps in other words, so it is finished when the last step is.
fn tick_tracker_at_the_end(input: &Input<'_>, extents: &[std::ops::Range<usize>], steps: &mut [PlanStep]) {
    let outside = sequence::gaps(0..input.source.lines.len(), extents);
    let boxes = outside.into_iter().flat_map(|gap| input.boxes(gap));
    let open = boxes.filter(|(index, found)| !found.is_ticked() && search::is_tracker(input, *index));
    if let Some(last) = steps.iter_mut().rfind(|step| !step.done) {
        sequence::add_marks(last, open.filter_map(|(index, _)| input.mark(index)));
    }
}

fn note_doubts(input: &Input<'_>, found: &Found, warnings: &mut Warnings) {
    let Some(first) = found.steps.first().map(|step| input.number(step.lines.start)) else { return };
    if found.steps.len() == 1 {
        warnings.doubt(first, "this is the only step, so the whole plan would be done in one turn");
    } else if found.kind == Kind::Unlikely {
        warnings.doubt(first, "the only numbered headings stand in a section that reads as context");
    } else if found.kind == Kind::Sections {
        warnings
            .doubt(first, "nothing numbers the steps, so this section and those like it are taken for them");
    }
    let trackers = input.headings.iter().filter(|heading| search::is_tracker(input, heading.index));
    let mut covered: Vec<_> = found.steps.iter().map(|step| step.lines.clone()).collect();
    covered.extend(found.described_in.iter().cloned().chain(trackers.map(|heading| heading.own_lines())));
    covered.sort_by_key(|lines| lines.start);
    covered.dedup_by(|inner, outer| inner.end <= outer.end);
    doubts::note_left_out(input, &covered, Signs::Wording, warnings);
}
