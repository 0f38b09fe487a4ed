//! Applies an ended attempt's report to its steps, which then finish, wait for a merge, or go to `retry`.

use remuda_common::binding::SHELL;
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_common::signal::Signal;

use super::attempts::event_about;
use super::retry::Blame;
use super::{Fleet, Run, Step, guidance};
use crate::model::{
    AttemptIndex, Event, EventKind, Report, Session, Standing, StepIndex, StepStatus, Task, TurnResult, Work,
};

impl Fleet {
    pub(super) fn conclude(&mut self, run: &mut Run, position: AttemptIndex, mut report: Report) {
        if report.succeeded
            && let Some(failure) = false_success(run, position, &report)
        {
            report.succeeded = false;
            report.failure = Some(failure);
        }
        let attempt = run.attempt_mut(position);
        attempt.ended = Some(self.now);
        attempt.failure = report.failure;
        attempt.failed_check.clone_from(&report.failed_check);
        attempt.permission_denials = report.permission_denials;
        attempt.refused_connections = report.refused_connections;
        if let (Work::Turn(turn), Some(model)) = (&mut attempt.work, &report.model) {
            turn.model = Some(model.clone());
        }
        attempt.notes.clone_from(&report.notes);
        let work = attempt.work.clone();
        let head = attempt.head.clone();
        for index in attempt.steps.clone() {
            let state = run.state_mut(index);
            state.notes.clone_from(&report.notes);
            if report.result.commits.is_some() {
                state.changes.clone_from(&report.result.changes);
                state.built_on.clone_from(&head);
            }
        }
        match work {
            Work::Turn(turn) => {
                remember_reply(run, position, turn.messages, &report.result);
                self.conclude_turn(run, position, report)
            }
            Work::Chore if !task_of(run, position).is_chore() => self.conclude_recheck(run, position, report),
            Work::Merge(candidates) => self.conclude_merge(run, &candidates, report),
            Work::Chore => self.conclude_chore(run, position, report),
        }
    }

    /// The checks of a step's saved work have ended. The turn that made that work speaks for it.
    fn conclude_recheck(&mut self, run: &mut Run, position: AttemptIndex, mut report: Report) {
        if report.succeeded {
            let state = run.state_mut(run.attempt(position).steps[0]);
            state.guidance.checks_only = false;
            report.result.summary.clone_from(&state.last_reply);
            report.result.output = Some(state.last_reply.clone().into());
        }
        self.conclude_turn(run, position, report);
    }

    fn conclude_turn(&mut self, run: &mut Run, position: AttemptIndex, report: Report) {
        let attempt = run.attempt(position);
        let ended = Event {
            spent: Some(attempt.usage.charge()),
            duration: Some(self.now.since(attempt.started)),
            ..event_about(run, position, EventKind::AttemptEnded)
        };
        let steps = attempt.steps.clone();
        self.emit_for(run, ended);
        self.update_parking(run, position, &report);
        let is_full = report.failure.is_some_and(|failure| failure.cause() == Some(Cause::DiskFull));
        let blame = match self.update_sidelining(run, position, &report) {
            Blame::Step if is_full && report.turn_duration.is_none() => Blame::Node,
            blame => blame,
        };
        if let [index] = steps[..] {
            remember_session(run, position, index, report.session.clone());
        }
        if guidance::was_overtaken(run, position) {
            return self.obey_guidance(run, position, report.result.commits);
        }
        let goes_on = run.state.ending.is_none();
        match report.failure_unless_succeeded() {
            None if run.step(steps[0]).spec.needs_sign_off => {
                self.await_sign_off(run, position, report.result)
            }
            None => self.submit_work(run, position, report.result),
            Some(failure)
                if failure.cause() == Some(Cause::Question) && goes_on && !report.question.is_empty() =>
            {
                self.await_answer(run, position, report.result.commits, report.question)
            }
            // The evaluator's giving up is ignored: its round simply settled nothing.
            Some(failure)
                if failure.cause() == Some(Cause::GaveUp) && task_of(run, position) == &Task::Evaluation =>
            {
                let result = TurnResult { commits: None, changed: false, signal: None, ..report.result };
                self.complete_steps(run, position, result);
            }
            Some(failure) => {
                // A shared turn lands whole or not at all, so its steps do not go on from its work.
                if let [index] = steps[..] {
                    let state = run.state_mut(index);
                    let tip = |commits: Option<&Commits>| commits.map(|commits| commits.tip.clone());
                    let before = tip(state.saved.as_ref());
                    state.saved = report.result.commits.or(state.saved.take());
                    let is_same = tip(state.saved.as_ref()) == before;
                    run.attempt_mut(position).changed_nothing = is_same;
                }
                for index in steps {
                    self.retry_or_fail(run, position, index, failure, blame);
                }
            }
        }
    }

    /// Lands a checked turn, or queues it for a merge.
    pub(super) fn submit_work(&mut self, run: &mut Run, position: AttemptIndex, result: TurnResult) {
        let has_nothing_to_merge = result.commits.is_none() || run.spec.git().is_none();
        if has_nothing_to_merge && !run.attempt(position).unchecked {
            return self.complete_steps(run, position, result);
        }
        let attempt = run.attempt_mut(position);
        attempt.result = Some(Box::new(result));
        attempt.standing = Standing::Merging;
        run.merge_queue.push(position);
        self.land_what_needs_no_merge(run);
        if run.attempt(position).standing == Standing::Merging {
            for index in run.attempt(position).steps.clone() {
                let event = event_about(run, position, EventKind::StepMerging);
                self.set_status(run, index, StepStatus::Merging, event);
            }
        }
    }

    /// Marks an attempt's steps done. Its commits, if any, are already under the head.
    pub(super) fn complete_steps(&mut self, run: &mut Run, position: AttemptIndex, result: TurnResult) {
        let attempt = run.attempt(position);
        let domain = attempt.turn().map(|turn| turn.domain.clone());
        let denials = attempt.permission_denials;
        for index in attempt.steps.clone() {
            let doubt = why_unverified(run, index, &result).map(|doubt| match denials {
                0 => doubt.to_owned(),
                _ => format!("{doubt}, and {denials} of its tool calls were denied"),
            });
            let state = run.state_mut(index);
            state.verified = doubt.is_none();
            state.reason = doubt.unwrap_or_default();
            state.changed = result.changed;
            state.changes.clone_from(&result.changes);
            state.output.clone_from(&result.output);
            state.summary.clone_from(&result.summary);
            state.signal = result.signal.filter(|&signal| signal != Signal::TaskFailed);
            state.commit = result.commits.as_ref().map(|commits| commits.tip.clone());
            state.domain.clone_from(&domain);
            state.saved = None;
            state.last_reply.clear();
            self.finish_step(run, index, StepStatus::Done, event_about(run, position, EventKind::StepDone));
        }
    }

    fn conclude_chore(&mut self, run: &mut Run, position: AttemptIndex, report: Report) {
        let index = run.attempt(position).steps[0];
        let task = task_of(run, position).clone();
        // A run on a URL learns its base from the first node that fetches it.
        if run.state.head.is_empty()
            && let Some(head) = &report.verified_head
        {
            run.state.base.clone_from(head);
            run.state.head.clone_from(head);
        }
        let has_no_base = run.spec.git().is_some() && run.state.head.is_empty();
        let failure = if report.succeeded && has_no_base {
            Some(Failure::because(Category::Workspace, Cause::Repository))
        } else {
            report.failure_unless_succeeded()
        };
        let failed_checks = report.failed_positions.iter();
        let failed_checks = failed_checks.filter_map(|&at| run.step(index).spec.checks.get(at).cloned());
        if run.spec.sync().is_some() && task == Task::Baseline {
            run.state.lapsed_checks = failed_checks.collect();
        }
        // A plan may be what makes the set-up or the checks pass, so on the base they only warn.
        let only_warns = task == Task::Baseline
            && report.failed_check.is_some()
            && failure.is_some_and(|failure| failure.cause() != Some(Cause::CannotCheck))
            && !run.spec.options.require_passing_base
            && !has_no_base;
        match failure {
            Some(_) if only_warns => {
                let warning = match run.spec.sync() {
                    Some(_) => {
                        "some checks of earlier steps had stopped holding on the branch, and are left out"
                    }
                    None => {
                        "the project's checks do not pass on the base, so the first step must make them pass"
                    }
                };
                run.state.warnings.push(warning.to_owned());
                warning.clone_into(&mut run.state_mut(index).reason);
            }
            Some(failure) => return self.retry_or_fail(run, position, index, failure, Blame::Step),
            None => run.state_mut(index).verified = true,
        }
        if task == Task::Push {
            run.state.pushed = Some(run.state.head.clone());
        }
        self.finish_step(run, index, StepStatus::Done, event_about(run, position, EventKind::StepDone));
    }
}

fn task_of(run: &Run, position: AttemptIndex) -> &Task {
    &run.step(run.attempt(position).steps[0]).spec.task
}

/// The failure in an attempt that its node took for a success, if there is one.
fn false_success(run: &Run, position: AttemptIndex, report: &Report) -> Option<Failure> {
    let is_draft = |&index: &StepIndex| run.step(index).spec.task == Task::Draft;
    if is_empty_success(run, position, report) {
        return Some(Category::ProviderRuntime.into());
    }
    // A node judges the signal only of turns that may write.
    let gave_up =
        report.result.signal == Some(Signal::TaskFailed) && run.attempt(position).steps.iter().any(is_draft);
    gave_up.then(|| Failure::because(Category::ProviderRejected, Cause::GaveUp))
}

/// With no check to judge it, a turn that said nothing proves nothing. A script may be silent.
fn is_empty_success(run: &Run, position: AttemptIndex, report: &Report) -> bool {
    let attempt = run.attempt(position);
    let unchecked = |&index: &StepIndex| {
        let step = &run.step(index).spec;
        step.task.is_read_only() || (step.checks.is_empty() && run.spec.options.checks.is_empty())
    };
    let silent = report.result.summary.trim().is_empty()
        && report.result.output.as_ref().is_none_or(Content::is_blank);
    attempt.turn().is_some_and(|turn| turn.kind != SHELL)
        && *task_of(run, position) != Task::ExternalReview
        && silent
        && attempt.steps.iter().any(unchecked)
}

/// Why a finished step is not proven, if it is not.
fn why_unverified(run: &Run, index: StepIndex, result: &TurnResult) -> Option<&'static str> {
    let Step { spec: step, state, .. } = run.step(index);
    if step.task.is_read_only() {
        Some("it only reads")
    } else if state.notes.iter().any(|note| note.kind == NoteKind::CheckChangedFile) {
        Some("a check changed the files that it judged")
    } else if run.checks_of(index).next().is_some() {
        None
    } else if !result.changed && run.spec.git().is_some() && step.task == Task::Work {
        Some("it changed nothing and has no check of its own")
    } else {
        run.spec.options.checks.is_empty().then_some("it has no checks")
    }
}

/// A turn that failed gives no output, so what it printed is never taken for a reply.
fn remember_reply(run: &mut Run, position: AttemptIndex, messages: usize, result: &TurnResult) {
    for index in run.attempt(position).steps.clone() {
        let state = run.state_mut(index);
        state.last_reply.clone_from(&result.summary);
        if result.output.is_some() {
            state.guidance.answered = messages;
        }
    }
}

fn remember_session(run: &mut Run, position: AttemptIndex, index: StepIndex, id: Option<String>) {
    let attempt = run.attempt(position);
    if let (Some(id), Some(turn)) = (id, attempt.turn()) {
        let session = Session {
            id,
            node: Some(attempt.node.clone()),
            binding: Some(turn.binding.clone()),
            required: turn.session_required,
        };
        run.state_mut(index).session = Some(session);
    }
}
