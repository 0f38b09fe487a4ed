//! Decides whether, when and where a failed step is tried again.

use std::time::Duration;

use remuda_common::binding::SHELL;
use remuda_common::failure::{Category, Cause, Failure};

use super::attempts::event_about;
use super::{Fleet, Run, resolve};
use crate::model::{
    Attempt, AttemptIndex, Event, EventKind, Hold, Remedy, StepIndex, StepState, StepStatus, Task,
};

/// A limit on the retries that use no attempt. A week of a vendor's hourly limits stays below it.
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
enum RetryCost {
    /// It counts against no limit.
    Nothing,
    /// It was not the step's fault, and counts only against `MAX_FREE_RETRIES`.
    FreeRetry,
    SetupFailure,
    Conflict,
    /// It uses one of the step's attempts.
    Attempt,
    /// The step fails, however many attempts it has left.
    Fatal,
}

impl RetryCost {
    /// Counts a failure against the step. `None` when that reaches its limit. Otherwise gives the number of
    /// failures that its back-off grows with, which is 0 if it may go again at once.
    fn charge(self, state: &mut StepState, attempts: u32) -> Option<u32> {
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
            Self::Fatal => None,
        }
    }
}

fn retry_cost(failure: Failure, attempt: &Attempt, task: &Task, blame: Blame) -> RetryCost {
    match usual_retry_cost(failure, attempt, task) {
        _ if failure.cleanup_failed => RetryCost::Fatal,
        _ if blame != Blame::Step => RetryCost::FreeRetry,
        // A sync's first merge had no turn, so it is no attempt.
        RetryCost::Attempt | RetryCost::Conflict if attempt.unchecked && attempt.turn().is_none() => {
            RetryCost::Nothing
        }
        // One bad step in a shared turn must not use up the others' attempts. Each now runs alone.
        RetryCost::Attempt | RetryCost::Fatal if attempt.steps.len() > 1 => RetryCost::FreeRetry,
        cost => cost,
    }
}

fn usual_retry_cost(failure: Failure, attempt: &Attempt, task: &Task) -> RetryCost {
    match (failure.category, failure.cause()) {
        (_, Some(Cause::Unsupported | Cause::InputMismatch | Cause::BundleTooLarge)) => RetryCost::Fatal,
        // No turn can supply what the node lacks.
        (_, Some(Cause::CannotCheck | Cause::Filter | Cause::FileName)) => RetryCost::Fatal,
        // The same CLI would send the same request again.
        (_, Some(Cause::UnboundedRequest)) => RetryCost::Fatal,
        // These retries need no limit, since each such turn has used up some of the budget.
        (Category::SpendCap, None) if !attempt.booked.is_empty() => RetryCost::Nothing,
        (Category::SpendCap | Category::NodeLost | Category::Canceled, _) => RetryCost::FreeRetry,
        (Category::ProviderRejected, Some(Cause::RateLimit | Cause::Quota | Cause::Authentication)) => {
            RetryCost::FreeRetry
        }
        // A person is waiting for the draft, and can reword the goal.
        (_, Some(Cause::GaveUp)) if *task == Task::Draft => RetryCost::Fatal,
        (Category::ProviderRejected, Some(Cause::InvalidRequest)) => RetryCost::Fatal,
        (Category::InteractivePrompt | Category::OutputLimit | Category::ProcessCleanup, _) => {
            RetryCost::Fatal
        }
        (Category::Workspace, Some(Cause::DiskFull)) if attempt.turn().is_none() => RetryCost::FreeRetry,
        (Category::Workspace, Some(Cause::Setup)) => RetryCost::SetupFailure,
        (Category::MergeConflict, _) => RetryCost::Conflict,
        // It passed alone and failed only once merged.
        (Category::CheckFailed, _) if attempt.was_sent_back() => RetryCost::Conflict,
        // With no turn, the same check on the same commit would only fail again.
        (Category::CheckFailed, _) if task.is_chore() => RetryCost::Fatal,
        (
            Category::CheckFailed
            | Category::TurnDeadline
            | Category::StallTimeout
            | Category::ProviderRejected
            | Category::ProviderRuntime
            | Category::Workspace,
            _,
        ) => RetryCost::Attempt,
    }
}

/// Counts the step's latest attempts in a row that failed for `cause`.
fn times_failed(run: &Run, index: StepIndex, cause: Cause) -> usize {
    let has_cause =
        |attempt: &&Attempt| attempt.failure.is_some_and(|failure| failure.cause() == Some(cause));
    run.attempts_of(index).rev().take_while(has_cause).count()
}

/// Whether the agent has given up or looped twice running, the second time with nothing to show for it, and
/// there is no stronger model to try.
fn is_getting_nowhere(run: &Run, index: StepIndex, attempt: &Attempt) -> bool {
    let failures = run.step(index).state.used_attempts;
    attempt.changed_nothing
        && failures > 0
        && [Cause::GaveUp, Cause::Repetition].into_iter().any(|cause| times_failed(run, index, cause) > 1)
        && resolve::escalation(run, index, failures) == resolve::escalation(run, index, u32::MAX)
}

/// Whether another node might do better.
pub(super) fn blames_node(attempt: &Attempt) -> bool {
    attempt.failure.is_some_and(|failure| {
        matches!(failure.category, Category::Workspace | Category::ProviderRuntime | Category::NodeLost)
            && failure.cause() != Some(Cause::Repetition)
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
        let cost = match retry_cost(failure, &attempt, &run.step(index).spec.task, blame) {
            // The agent made an undeliverable change again after being told, so the step must be asking for
            // it.
            _ if times_failed(run, index, Cause::Undeliverable) > 1 => RetryCost::Fatal,
            RetryCost::Attempt if is_getting_nowhere(run, index, &attempt) => RetryCost::Fatal,
            // The person asked for the checks alone, and they would only fail again.
            RetryCost::Attempt | RetryCost::Conflict if run.step(index).state.guidance.checks_only => {
                RetryCost::Fatal
            }
            // Nothing else moves a sync's head, so a conflict that a turn leaves is that turn's failure.
            RetryCost::Conflict if run.spec.sync().is_some() => RetryCost::Attempt,
            // Only an agent can resolve or mend a sync's merge.
            RetryCost::Nothing if attempt.turn().is_none() && !run.has_agent_for(index) => RetryCost::Fatal,
            cost => cost,
        };
        let is_redone = cost == RetryCost::Conflict && run.work_to_resume(index).is_none();
        let attempts = run.spec.options.attempts;
        let state = run.state_mut(index);
        let failures = cost.charge(state, attempts);
        if is_redone || failure.cause() == Some(Cause::ContextWindow) {
            state.session = None;
        }
        let Some(failures) = failures else { return self.give_up(run, index, failure, event) };
        // A model that is closed to one node's account is worth asking for only elsewhere.
        if failure.cause() == Some(Cause::ModelAccess)
            && let Some(turn) = attempt.turn()
        {
            run.state_mut(index).excluded.push((attempt.node.clone(), turn.binding.clone()));
            let need = self.need_of(run, index);
            let eligible = self.nodes.eligible_for(&need, self.now);
            if eligible.iter().all(|nodes| nodes.usable.is_empty()) {
                return self.give_up(run, index, failure, event);
            }
        }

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
        if cost == RetryCost::Conflict {
            // `contested` names some of its locks, so it may change only after `set_status` has released
            // those.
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
        if let (Some(Cause::NoGateway), Some(turn)) = (failure.cause(), attempt.turn()) {
            return Some(Hold::for_operator(Remedy::HardenBinding { binding: turn.binding.clone() }));
        }
        (failures > 0).then(|| Hold::Backoff(self.now + backoff(failure, attempt, failures)))
    }

    fn give_up(&mut self, run: &mut Run, index: StepIndex, failure: Failure, event: Event) {
        let has_nobody_to_advise = failure == Category::CheckFailed.into() && !run.has_agent_for(index);
        let hint = if has_nobody_to_advise { "fix the check, or what it checks" } else { failure.hint() };
        let reason = format!("{failure}; {hint}");
        if run.step(index).spec.task == Task::Finalize {
            // Finalizing only tidies the branch, so the run can succeed without it.
            run.state.warnings.push(format!("the branch was not finalized: {failure}"));
            run.state_mut(index).reason = reason;
            let event = Event { kind: EventKind::StepSkipped, ..event };
            self.finish_step(run, index, StepStatus::Skipped, event);
        } else {
            self.fail_step(run, index, reason, event);
        }
    }
}
