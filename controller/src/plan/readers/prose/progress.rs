//! How a document shows which of its steps are finished, when they have no boxes of their own.

use std::ops::Range;

use super::search;
use crate::plan::input::Input;
use crate::plan::warnings::Warnings;
use crate::plan::{PlanStep, labels, lines, sequence};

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
    if let Some(line) = ticked.first().map(|&(index, _)| input.number(index)) {
        if open.is_empty() {
            steps.iter_mut().for_each(|step| step.done |= step.tick.is_none());
            warnings.add(line, "every to-do is ticked, so the steps count as done");
        } else {
            let fix = "end the heading of each finished step with `(done)`";
            warnings.add(line, format!("this to-do is ticked, but its work may be done again; {fix}"));
        }
    }
    if let Some(last) = steps.iter_mut().rfind(|step| !step.done).filter(|_| !open.is_empty()) {
        last.text.push_str("\n\nThis is the last step, so also do whatever is left of the plan's to-dos.");
        sequence::add_marks(last, open.iter().filter_map(|&(index, _)| input.mark(index)));
    }
}
