//! Whether, when and where a failed step is tried again.

use std::time::Duration;

use remuda_common::binding::SHELL;
use remuda_common::failure::{Category, Cause, Failure};

use super::attempts::event_about;
use super::{Fleet, Run};
use crate::model::{
    Attempt, AttemptIndex, Event, EventKind, Hold, Remedy, StepIndex, StepState, StepStatus, Task,
};

/// Retries that use no attempt still end: a week of hourly limits stays below this.
const MAX_FREE_RETRIES: u32 = 200;
const MAX_SETUP_FAILURES: u32 = 3;
/// Conflicts are not the step's fault, so it gets this many for each attempt that it has.
const CONFLICTS_PER_ATTEMPT: u32 = 5;
const MAX_BACKOFF: Duration = Duration::from_mins(10);

/// What a failure is put down to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Blame {
    Step,
    /// The binding is broken on that node, and would have failed any step.
    Binding,
    /// The node failed before the turn began.
    Node,
}

/// What a failure costs the step.
#[derive(Clone, Copy, PartialEq)]
enum Toll {
    Nothing,
    FreeRetry,
    SetupFailure,
    Conflict,
    Attempt,
    Everything,
}

impl Toll {
    /// `None` when the step has nothing left to pay with. Otherwise, the failures that its back-off
    /// grows with, which are none if it may go again at once.
    fn pay(self, state: &mut StepState, attempts: u32) -> Option<u32> {
        let count = |used: &mut u32, limit: u32| {
            *used += 1;
            (*used < limit).then_some(*used)
        };
        match self {
            Self::Nothing => Some(0),
            Self::FreeRetry => count(&mut state.free_retries, MAX_FREE_RETRIES).and(Some(0)),
            Self::SetupFailure => count(&mut state.setup_failures, MAX_SETUP_FAILURES),
            Self::Conflict => count(&mut state.conflicts, attempts * CONFLICTS_PER_ATTEMPT).and(Some(0)),
            Self::Attempt => count(&mut state.used_attempts, attempts),
            Self::Everything => None,
        }
    }
}

fn toll_of(failure: Failure, attempt: &Attempt, task: &Task, blame: Blame) -> Toll {
    match usual_toll(failure, attempt, task) {
        _ if failure.cleanup_failed => Toll::Everything,
        _ if blame != Blame::Step => Toll::FreeRetry,
        // A sync's first merge had no turn, so it is no attempt.
        Toll::Attempt | Toll::Conflict if attempt.unchecked && attempt.turn().is_none() => Toll::Nothing,
        // One bad step must not use up its neighbours; each now runs alone.
        Toll::Attempt | Toll::Everything if attempt.steps.len() > 1 => Toll::FreeRetry,
        toll => toll,
    }
}

fn usual_toll(failure: Failure, attempt: &Attempt, task: &Task) -> Toll {
    match (failure.category, failure.cause()) {
        (_, Some(Cause::Unsupported | Cause::InputMismatch | Cause::BundleTooLarge)) => Toll::Everything,
        // No turn can supply what the node lacks.
        (_, Some(Cause::CannotCheck | Cause::Filter)) => Toll::Everything,
        // The budget bounds these: each such turn has spent some of it.
        (Category::SpendCap, None) if !attempt.booked.is_empty() => Toll::Nothing,
        (Category::SpendCap | Category::NodeLost | Category::Canceled, _) => Toll::FreeRetry,
        (Category::ProviderRejected, Some(Cause::RateLimit | Cause::Quota | Cause::Authentication)) => {
            Toll::FreeRetry
        }
        // A person is waiting, and can say the goal better.
        (_, Some(Cause::GaveUp)) if *task == Task::Draft => Toll::Everything,
        (Category::ProviderRejected, Some(Cause::InvalidRequest)) => Toll::Everything,
        (Category::InteractivePrompt | Category::OutputLimit | Category::ProcessCleanup, _) => {
            Toll::Everything
        }
        (Category::Workspace, Some(Cause::DiskFull)) if attempt.turn().is_none() => Toll::FreeRetry,
        (Category::Workspace, Some(Cause::Setup)) => Toll::SetupFailure,
        (Category::MergeConflict, _) => Toll::Conflict,
        // It passed alone and failed only once merged.
        (Category::CheckFailed, _) if attempt.was_sent_back() => Toll::Conflict,
        // With no turn, the same check on the same commit would only fail again.
        (Category::CheckFailed, _) if task.is_chore() => Toll::Everything,
        (
            Category::CheckFailed
            | Category::TurnDeadline
            | Category::StallTimeout
            | Category::ProviderRejected
            | Category::ProviderRuntime
            | Category::Workspace,
            _,
        ) => Toll::Attempt,
    }
}

/// Counts the step's latest attempts in a row that failed for `cause`.
fn times_failed(run: &Run, index: StepIndex, cause: Cause) -> usize {
    let has_cause =
        |attempt: &&Attempt| attempt.failure.is_some_and(|failure| failure.cause() == Some(cause));
    run.attempts_of(index).rev().take_while(has_cause).count()
}

/// Whether another node might do better.
pub(super) fn blames_node(attempt: &Attempt) -> bool {
    attempt.failure.is_some_and(|failure| {
        matches!(failure.category, Category::Workspace | Category::ProviderRuntime | Category::NodeLost)
    })
}

/// Triples with each failure. A vendor needs time to recover; a check or a script does not.
fn backoff(failure: Failure, attempt: &Attempt, failures: u32) -> Duration {
    let local =
        failure.category == Category::CheckFailed || attempt.turn().is_some_and(|turn| turn.kind == SHELL);
    let first = Duration::from_millis(if local { 100 } else { 1000 });
    first.saturating_mul(3u32.saturating_pow(failures.saturating_sub(1))).min(MAX_BACKOFF)
}

impl Fleet {
    /// Puts a step back in line after its attempt failed, or fails it for good.
    pub(super) fn retry_or_fail(
        &mut self,
        run: &mut Run,
        position: AttemptIndex,
        index: StepIndex,
        failure: Failure,
        blame: Blame,
    ) {
        let event = event_about(run, position, EventKind::StepWaiting);
        if run.state.ending.is_some() {
            let event = Event { kind: EventKind::StepCanceled, ..event };
            return self.set_status(run, index, StepStatus::Canceled, event);
        }
        let attempt = run.attempt(position).clone();
        let toll = match toll_of(failure, &attempt, &run.step(index).spec.task, blame) {
            // The agent was told once, so the step itself must be asking for it.
            _ if times_failed(run, index, Cause::Undeliverable) > 1 => Toll::Everything,
            // Nothing else moves a sync's head, so a conflict that a turn leaves is that turn's failure.
            Toll::Conflict if run.spec.sync().is_some() => Toll::Attempt,
            // Only an agent can resolve or mend a sync's merge.
            Toll::Nothing if attempt.turn().is_none() && !run.has_agent_for(index) => Toll::Everything,
            toll => toll,
        };
        let is_redone = toll == Toll::Conflict && run.work_to_resume(index).is_none();
        let attempts = run.spec.options.attempts;
        let state = run.state_mut(index);
        let failures = toll.pay(state, attempts);
        if is_redone || failure.cause() == Some(Cause::ContextWindow) {
            state.session = None;
        }
        let Some(failures) = failures.filter(|_| self.has_somewhere_else(run, &attempt, index, failure))
        else {
            return self.give_up(run, index, failure, event);
        };

        let hold = self.hold_after(failure, &attempt, failures);
        let until = match &hold {
            Some(Hold::Backoff(until)) => Some(*until),
            Some(_) => None,
            None => {
                let parking = attempt.turn().and_then(|turn| self.accounts.get(&turn.account)?.parking);
                Some(parking.map_or(self.now, |parking| parking.until))
            }
        };
        run.attempt_mut(position).retry_at = until;
        self.set_status(run, index, StepStatus::Pending, Event { until, ..event });
        if toll == Toll::Conflict {
            // Only now, with its old locks released, may the names of its locks change.
            run.state_mut(index).contested.clone_from(&attempt.clashing_files);
        }
        match hold {
            Some(hold) => self.hold(run, index, hold),
            None => self.make_ready(run, index),
        }
    }

    fn hold_after(&self, failure: Failure, attempt: &Attempt, failures: u32) -> Option<Hold> {
        if matches!(failure.cause(), Some(Cause::UnpricedModel | Cause::Unmetered)) {
            let model =
                attempt.usage.unpriced_model().or(attempt.turn().and_then(|turn| turn.model.as_deref()));
            let model = model.filter(|model| !model.is_empty()).unwrap_or("unnamed");
            return Some(Hold::for_operator(Remedy::PriceModel { model: model.to_owned(), failure }));
        }
        (failures > 0).then(|| Hold::Backoff(self.now + backoff(failure, attempt, failures)))
    }

    /// A model that is closed to one node's account is worth asking for only elsewhere.
    fn has_somewhere_else(
        &mut self,
        run: &mut Run,
        attempt: &Attempt,
        index: StepIndex,
        failure: Failure,
    ) -> bool {
        let Some(turn) = attempt.turn().filter(|_| failure.cause() == Some(Cause::ModelAccess)) else {
            return true;
        };
        run.state_mut(index).excluded.push((attempt.node.clone(), turn.binding.clone()));
        let need = self.need_of(run, index);
        self.nodes.seats_for(&need, self.now).iter().any(|seats| !seats.usable.is_empty())
    }

    fn give_up(&mut self, run: &mut Run, index: StepIndex, failure: Failure, event: Event) {
        let reason = format!("{failure}; {}", failure.hint());
        if run.step(index).spec.task == Task::Finalize {
            // Tidying is a courtesy, and the branch is good without it.
            run.state.warnings.push(format!("the branch was not finalized: {failure}"));
            run.state_mut(index).reason = reason;
            let event = Event { kind: EventKind::StepSkipped, ..event };
            self.finish_step(run, index, StepStatus::Skipped, event);
        } else {
            self.fail_step(run, index, reason, event);
        }
    }
}
