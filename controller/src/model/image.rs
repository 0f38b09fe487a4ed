//! A whole run as plain data, and the rule for which saved work a step goes on from.

use remuda_common::binding::SHELL;
use remuda_common::content::Commits;
use remuda_common::failure::Category;

use super::{Attempt, Landing, RunSpec, RunState, Standing, StepSpec, StepState, Task};

/// A run as the store holds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RunImage {
    pub spec: RunSpec,
    pub state: RunState,
    pub steps: Vec<(StepSpec, StepState)>,
    pub attempts: Vec<Attempt>,
    pub history: Vec<Landing>,
}

/// The saved commits that a step's next turn starts from. With `None`, whatever was saved is only kept,
/// and the step is done again from the run's head. `attempts` are all of the run's.
pub(crate) fn work_to_resume<'a>(
    run: &RunSpec,
    step: &StepSpec,
    state: &'a StepState,
    attempts: &[Attempt],
) -> Option<&'a Commits> {
    let mut own = state.attempts.iter().map(|&position| &attempts[position.0]);
    let last = own.rfind(|attempt| attempt.standing == Standing::Settled);
    let is_redone = |last: &Attempt| {
        if last.was_sent_back() {
            // A script cannot resolve a conflict, and a shared turn's work is not this step's alone.
            let is_script = last.turn().is_some_and(|turn| turn.kind == SHELL);
            is_script || last.steps.len() > 1 || step.task == Task::Finalize
        } else {
            // The agent was given the conflict, and left it unresolved.
            last.failure.is_some_and(|failure| failure.category == Category::MergeConflict)
        }
    };
    // A sync's saved work holds the commits that it is to merge.
    let resumes = run.sync().is_some() || !last.is_some_and(is_redone);
    if resumes { state.saved.as_ref() } else { None }
}
