//! How a document shows which of its steps are finished, when they have no boxes of their own.

use std::ops::Range;

use super::search;
use crate::plan::input::Input;
use crate::plan::warnings::Warnings;
use crate::plan::{PlanStep, labels, lines, sequence};

const FIX: &str = "end the heading of each finished step with `(done)`";

/// Finds the steps that say so, in their heading or in a line of status under it.
pub(super) fn note_finished(
    input: &Input<'_>,
    extents: &[Range<usize>],
    steps: &mut [PlanStep],
    warnings: &mut Warnings,
) {
    let mut all_done = true;
    for (step, extent) in steps.iter_mut().zip(extents) {
        let mut texts = input.source.lines[extent.clone()].iter().map(|line| line.text);
        let first = texts.next().unwrap_or_default();
        let first = lines::heading(first).map(|(_, text)| text).or(lines::list_item(first)).unwrap_or(first);
        let has_status = texts.find(|text| !text.is_empty()).is_some_and(labels::is_done_status);
        // After an open step, a tick in front is more likely an ornament, as on a last step of testing.
        let says_done = labels::says_done(first) || has_status || (all_done && first.starts_with('✅'));
        if says_done && step.tick.is_none() && !step.done {
            step.done = true;
            warnings.add(step.line, "this step says that it is done, so it does not run");
        }
        all_done &= step.done;
    }
}

/// A table's rows name the steps too loosely to skip any on their word.
pub(super) fn note_table(input: &Input<'_>, steps: &[PlanStep], warnings: &mut Warnings) {
    let says_done = |&index: &usize| {
        let line = &input.source.lines[index];
        let is_row = line.kind == lines::Kind::Prose && line.text.starts_with('|');
        is_row && line.text.split('|').any(labels::is_done_cell) && is_under_progress(input, index)
    };
    let is_about_plan = |&index: &usize| input.headings.path_to(index).all(|heading| heading.label.is_none());
    let row = (0..input.source.lines.len()).filter(says_done).find(is_about_plan);
    if let Some(index) = row
        && !steps.iter().any(|step| step.done)
    {
        let cause = "this row says that work is done, but every step would run";
        warnings.doubt(input.number(index), format!("{cause}; {FIX}"));
    }
}

fn is_under_progress(input: &Input<'_>, index: usize) -> bool {
    input.headings.around(index).is_some_and(|heading| {
        let title = heading.title.trim_end_matches(':').to_lowercase();
        title.split(' ').any(|word| word == "progress")
            || ["status", "implementation status"].contains(&title.as_str())
    })
}

/// A list of to-dos repeats the steps in other words, so it is finished when the last step is.
pub(super) fn follow_tracker(
    input: &Input<'_>,
    extents: &[Range<usize>],
    steps: &mut [PlanStep],
    warnings: &mut Warnings,
) {
    let outside = sequence::gaps(0..input.source.lines.len(), extents);
    let boxes = outside.into_iter().flat_map(|gap| input.boxes(gap));
    let (ticked, open): (Vec<_>, Vec<_>) = boxes
        .filter(|(index, _)| search::is_tracker(input, *index))
        .partition(|(_, found)| found.is_ticked());
    if let Some(&(first, _)) = ticked.first() {
        let line = input.number(first);
        // A record of progress may list only what is finished so far.
        let is_partial = ticked.len() < steps.len() && is_under_progress(input, first);
        if open.is_empty() && !is_partial {
            steps.iter_mut().for_each(|step| step.done |= step.tick.is_none());
            warnings.add(line, "every to-do is ticked, so the steps count as done");
        } else {
            warnings.add(line, format!("this to-do is ticked, but its work may be done again; {FIX}"));
        }
    }
    if !open.is_empty()
        && let Some(last) = steps.iter_mut().rfind(|step| !step.done)
    {
        last.text.push_str("\n\nThis is the last step, so also do whatever is left of the plan's to-dos.");
        sequence::add_marks(last, open.iter().filter_map(|&(index, _)| input.mark(index)));
    }
}
