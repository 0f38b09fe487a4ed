//! Finds what a reader who follows a run has not yet been sent.

use remuda_proto::v1 as pb;

use crate::model::StepIndex;
use crate::scheduler::{Run, Scheduler};
use crate::view;

/// The engine waits while a message is made, so each is kept small.
const STEPS_AT_ONCE: usize = 500;
const ATTEMPTS_SHOWN: usize = 10;

/// How far a reader has got. It passes over the steps again and again, and each pass sends those that have
/// changed since the pass before it began.
#[derive(Clone, Default)]
pub(crate) struct Cursor {
    /// The run's revision when the last whole pass began.
    sent: Option<u64>,
    /// In the middle of a pass: the revision when it began, and the next step to look at.
    pass: Option<(u64, usize)>,
    is_from_store: bool,
}

impl Cursor {
    /// The run as it stands, and the next of its changed steps. A run from the store has no `scheduler`.
    pub(crate) fn advance(&mut self, run: &Run, scheduler: Option<&Scheduler>) -> pb::WatchChangesResponse {
        if scheduler.is_none() && !self.is_from_store {
            // Revisions are not stored, so any step may have changed before the run left memory.
            *self = Self { is_from_store: true, ..Self::default() };
        }
        let (began, first) = self.pass.unwrap_or((run.revision(), 0));
        let sent = self.sent;
        let mut changed = StepIndex::range(first..run.steps().len())
            .filter(|&index| sent.is_none_or(|sent| run.step(index).revision > sent));
        let steps =
            changed.by_ref().take(STEPS_AT_ONCE).map(|index| summary(run, index, scheduler)).collect();
        self.pass = changed.next().map(|next| (began, next.0));
        if self.pass.is_none() {
            self.sent = Some(began);
        }

        let mut described = view::run(&run.spec, &run.state);
        // The stored flag is set only once an attempt has ended.
        let mut running = run.running.keys().map(|&position| run.attempt(position));
        described.cost_incomplete |= running.any(|attempt| attempt.cost().is_none());
        pb::WatchChangesResponse {
            run: Some(described),
            counts: Some(counts(run)),
            steps,
            more: self.pass.is_some(),
            ..Default::default()
        }
    }
}

fn counts(run: &Run) -> pb::RunCounts {
    let verified = run.steps().iter().filter(|step| step.state.verified && !step.spec.task.is_chore());
    let mut counts = pb::RunCounts { verified_steps: verified.count() as u32, ..Default::default() };
    // A merge belongs to no step, and is not counted.
    for attempt in run.attempts().iter().filter(|attempt| !attempt.steps.is_empty()) {
        let state = view::attempt_state(attempt);
        counts.attempts += 1;
        counts.failed_attempts += u32::from(state == pb::AttemptState::Failed);
        counts.canceled_attempts += u32::from(state == pb::AttemptState::Canceled);
    }
    counts
}

fn summary(run: &Run, index: StepIndex, scheduler: Option<&Scheduler>) -> pb::StepSummary {
    let step = run.step(index);
    let attempt_count = step.state.attempts.len();
    let latest = run.attempts_of(index).skip(attempt_count.saturating_sub(ATTEMPTS_SHOWN));
    let attempts = latest.map(|attempt| pb::AttemptSummary {
        id: attempt.id.to_string(),
        node: attempt.node.to_string(),
        state: view::attempt_state(attempt).into(),
        start_time: Some(attempt.started.into()),
        end_time: attempt.ended.map(Into::into),
    });
    // Any other wait can change while the step itself does not, and would then be left stale.
    let wait = scheduler.filter(|_| run.waits_for_a_person(index)).and_then(|live| live.wait_of(run, index));
    pb::StepSummary {
        index: index.0 as u32,
        id: step.spec.id.clone(),
        title: step.spec.title.clone(),
        kind: view::step_kind(&step.spec).into(),
        state: view::step_state(step.state.status).into(),
        wait_reason: wait.map_or(0, |wait| view::wait(wait).reason),
        attempt_count: attempt_count as u32,
        attempts: attempts.collect(),
    }
}
