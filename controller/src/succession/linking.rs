//! Links a new run to an earlier one: the new run gets the earlier one's finished steps and commits.

use std::collections::{HashMap, HashSet};

use remuda_common::content::Commits;

use crate::model::{
    Guidance, Origin, Place, RunImage, Standing, StepSpec, StepState, StepStatus, Warning, work_to_resume,
};

/// Where a linked run starts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// At its own base, which already holds the earlier run's commits.
    OwnBase,
    /// At the earlier run's head.
    EarlierHead,
}

/// Gives `image` the finished steps of `earlier` and, unless its own base already holds them, their commits.
pub(crate) fn link(image: &mut RunImage, earlier: RunImage, start: Start) {
    image.spec.previous = Some(earlier.spec.id.clone());
    let own = earlier.steps.iter().filter(|(spec, _)| spec.task.is_submitted());
    let states: HashMap<_, _> = own.map(|(spec, state)| (&spec.fingerprint, (spec, state))).collect();
    for (spec, state) in &mut image.steps {
        if let Some(&(their_spec, their_state)) = states.get(&spec.fingerprint) {
            let saved = unfinished_work(&earlier, their_spec, their_state).cloned();
            let mut theirs = StepState { saved, ..their_state.clone() };
            // Work that waited for its sign-off needs no turn, only its checks on the new head.
            let last = their_state.attempts.last().map(|&position| &earlier.attempts[position.0]);
            theirs.guidance.checks_only &= their_state.status != StepStatus::Failed;
            theirs.guidance.checks_only |= last.is_some_and(|last| last.awaits_sign_off());
            *state = carried(theirs, state);
        }
    }
    keep_work_of_edited_steps(image, &earlier);
    let (Place::Git(git), Some(theirs)) = (&mut image.spec.place, earlier.spec.git()) else { return };
    if git.branch == theirs.branch {
        image.state.pushed = earlier.state.pushed;
    }
    if start == Start::EarlierHead && !earlier.state.head.is_empty() {
        git.key.clone_from(&theirs.key);
        git.origin.clone_from(&theirs.origin);
        git.source_commit.clone_from(&theirs.source_commit);
        if git.origin == Origin::Bundle {
            // Only the earlier bundle is at hand, and it holds what the earlier description names.
            git.description.clone_from(&theirs.description);
            git.submodule_bundles.clone_from(&theirs.submodule_bundles);
        }
        image.state.base = earlier.state.base;
        image.state.head = earlier.state.head;
        image.history = earlier.history;
        // The earlier bundle holds only what the earlier review compared against.
        if git.origin == Origin::Bundle
            && let Some(review) = &mut image.spec.options.review
        {
            review.against_commit = earlier.spec.options.review.and_then(|theirs| theirs.against_commit);
        }
    }
}

/// What a step keeps from its life in the earlier run. `fresh` is what it would be without one.
fn carried(earlier: StepState, fresh: &StepState) -> StepState {
    // A step that was done only because its box was ticked follows the new plan, where it may be unticked.
    let was_only_ticked =
        earlier.status == StepStatus::Done && earlier.attempts.is_empty() && !earlier.carried;
    if earlier.status.is_finished() && !was_only_ticked {
        return StepState { attempts: Vec::new(), carried: earlier.status == StepStatus::Done, ..earlier };
    }
    if fresh.status.is_finished() {
        return fresh.clone();
    }
    let Guidance { messages, answered, question, checks_only, .. } = earlier.guidance;
    let goes_on = earlier.saved.is_some() || question.is_some();
    StepState {
        session: earlier.session.filter(|session| session.required || goes_on),
        saved: earlier.saved,
        built_on: earlier.built_on,
        changes: earlier.changes,
        last_reply: earlier.last_reply,
        approved: earlier.approved,
        guidance: Guidance { messages, answered, question, checks_only, ..fresh.guidance.clone() },
        ..fresh.clone()
    }
}

/// A step whose text was edited no longer has its fingerprint. It is known by its title, or else by its id, and
/// keeps its commits. Its session and its messages were about the old text, and are dropped.
fn keep_work_of_edited_steps(image: &mut RunImage, earlier: &RunImage) {
    let fingerprints = |run: &RunImage| -> HashSet<String> {
        run.steps.iter().map(|(spec, _)| spec.fingerprint.clone()).collect()
    };
    let (ours, theirs) = (fingerprints(image), fingerprints(earlier));
    let gone = earlier.steps.iter().filter(|(spec, state)| {
        spec.task.is_submitted() && !state.status.is_finished() && !ours.contains(&spec.fingerprint)
    });
    let mut orphans: Vec<_> = gone
        .filter_map(|(spec, state)| Some((spec, state, unfinished_work(earlier, spec, state)?)))
        .collect();
    let names: [fn(&StepSpec) -> &str; 2] = [|spec| &spec.title, |spec| &spec.id];
    for name in names {
        for (spec, state) in &mut image.steps {
            let is_edited =
                !theirs.contains(&spec.fingerprint) && !state.status.is_finished() && state.saved.is_none();
            let found = orphans.iter().position(|(old, ..)| is_edited && name(old) == name(spec));
            if let Some((_, old, commits)) = found.map(|place| orphans.remove(place)) {
                state.saved = Some(commits.clone());
                state.built_on.clone_from(&old.built_on);
                state.changes.clone_from(&old.changes);
                let message =
                    "this step was edited, and goes on from its unfinished work; --fresh starts over";
                image.spec.warnings.push(Warning { line: spec.line, message: message.to_owned() });
            }
        }
    }
}

/// The commits that an unfinished step of `run` leaves for a linked run to go on from.
fn unfinished_work<'a>(run: &'a RunImage, spec: &StepSpec, state: &'a StepState) -> Option<&'a Commits> {
    match state.attempts.last().map(|&position| &run.attempts[position.0]) {
        // A run that is about to be superseded may still have work in its merge queue.
        Some(last) if last.standing == Standing::Merging => last.commits(),
        _ => work_to_resume(&run.spec, spec, state, &run.attempts),
    }
}
