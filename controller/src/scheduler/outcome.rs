//! What an ended attempt means for its steps.

use remuda_common::binding::SHELL;
use remuda_common::content::Commits;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::signal::Signal;

use super::attempts::event_about;
use super::{Fleet, Run};
use crate::model::{Event, EventKind, Report, Session, Standing, StepStatus, Task, TurnResult, Work};

impl Fleet {
    pub(super) fn conclude(&mut self, run: &mut Run, position: usize, mut report: Report) {
        if report.succeeded && is_empty_success(run, position, &report) {
            (report.succeeded, report.failure) = (false, Some(Category::ProviderRuntime.into()));
        }
        // A node judges the signal only of turns that may write.
        if report.succeeded && report.result.signal == Some(Signal::TaskFailed) && is_draft(run, position) {
            let gave_up = Failure::because(Category::ProviderRejected, Cause::GaveUp);
            (report.succeeded, report.failure) = (false, Some(gave_up));
        }
        let attempt = run.attempt_mut(position);
        attempt.ended = Some(self.now);
        attempt.failure = report.failure;
        attempt.failed_check.clone_from(&report.failed_check);
        attempt.permission_denials = report.permission_denials;
        if let (Work::Turn(turn), Some(model)) = (&mut attempt.work, &report.model) {
            turn.model = Some(model.clone());
        }
        match attempt.work.clone() {
            Work::Turn(_) => self.conclude_turn(run, position, report),
            Work::Merge(candidates) => self.conclude_merge(run, &candidates, report),
            Work::Chore => self.conclude_chore(run, position, report),
        }
    }

    fn conclude_turn(&mut self, run: &mut Run, position: usize, report: Report) {
        let attempt = &run.attempts()[position];
        let ended = Event {
            spent: Some(attempt.usage.charge()),
            duration: Some(self.now.since(attempt.started)),
            ..event_about(run, position, EventKind::AttemptEnded)
        };
        let steps = attempt.steps.clone();
        self.emit_for(run, ended);
        self.judge_account(run, position, &report);
        let sidelined = self.judge_binding(run, position, &report);
        if let [index] = steps[..] {
            remember_session(run, position, index, report.session.clone());
        }
        match report.failure.filter(|_| !report.succeeded) {
            None => self.submit_work(run, position, report.result),
            // The evaluator's giving up is ignored: its round simply settled nothing.
            Some(failure)
                if failure.cause() == Some(Cause::GaveUp) && task_of(run, position) == &Task::Evaluation =>
            {
                let result = TurnResult { commits: None, changed: false, signal: None, ..report.result };
                self.complete_steps(run, position, result);
            }
            Some(failure) => {
                // A shared turn lands whole or not at all, so its steps do not go on from its work.
                if let ([index], Some(commits)) = (&steps[..], report.result.commits) {
                    run.state_mut(*index).saved = Some(commits);
                }
                steps
                    .into_iter()
                    .for_each(|index| self.retry_or_fail(run, position, index, failure, sidelined));
            }
        }
    }

    /// Lands a checked turn, or queues it for a merge.
    fn submit_work(&mut self, run: &mut Run, position: usize, result: TurnResult) {
        if result.commits.is_none() || run.spec.git().is_none() {
            return self.complete_steps(run, position, result);
        }
        let attempt = run.attempt_mut(position);
        (attempt.result, attempt.standing) = (Some(Box::new(result)), Standing::Merging);
        run.merge_queue.push_back(position);
        self.land_what_needs_no_merge(run);
        if run.attempts()[position].standing == Standing::Merging {
            for index in run.attempts()[position].steps.clone() {
                self.set_status(
                    run,
                    index,
                    StepStatus::Merging,
                    event_about(run, position, EventKind::StepMerging),
                );
            }
        }
    }

    /// Marks an attempt's steps done. Its commits, if any, are already under the head.
    pub(super) fn complete_steps(&mut self, run: &mut Run, position: usize, result: TurnResult) {
        let attempt = &run.attempts()[position];
        let domain = attempt.turn().map(|turn| turn.domain.clone());
        let denials = attempt.permission_denials;
        for index in attempt.steps.clone() {
            let doubt = doubt_about(run, index, result.changed, denials);
            let state = run.state_mut(index);
            state.verified = doubt.is_none();
            state.reason = doubt.unwrap_or_default();
            state.changed = result.changed;
            state.output.clone_from(&result.output);
            state.summary.clone_from(&result.summary);
            state.signal = result.signal.filter(|&signal| signal != Signal::TaskFailed);
            state.commit = result.commits.as_ref().map(|Commits { tip, .. }| tip.clone());
            state.domain.clone_from(&domain);
            state.saved = None;
            self.finish_step(run, index, StepStatus::Done, event_about(run, position, EventKind::StepDone));
        }
    }

    fn conclude_chore(&mut self, run: &mut Run, position: usize, report: Report) {
        let index = run.attempts()[position].steps[0];
        let task = task_of(run, position).clone();
        if let Some(head) = report.verified_head.filter(|_| run.state.head.is_empty()) {
            (run.state.base, run.state.head) = (head.clone(), head);
        }
        let unresolved = run.spec.git().is_some() && run.state.head.is_empty();
        let failure = match report.failure {
            _ if report.succeeded && unresolved => {
                Some(Failure::because(Category::Workspace, Cause::Repository))
            }
            failure => failure.filter(|_| !report.succeeded),
        };
        let tolerated = task == Task::Baseline && !run.spec.options.require_passing_base && !unresolved;
        // A plan may be what makes the set-up or the checks pass, so on the base they only warn.
        match failure.filter(|_| !(tolerated && report.failed_check.is_some())) {
            Some(failure) => return self.retry_or_fail(run, position, index, failure, false),
            None if failure.is_some() => {
                let warning =
                    "the project's checks do not pass on the base, so the first step must make them pass";
                run.state.warnings.push(warning.to_owned());
                warning.clone_into(&mut run.state_mut(index).reason);
            }
            None => run.state_mut(index).verified = true,
        }
        if task == Task::Push {
            run.state.pushed = Some(run.state.head.clone());
        }
        self.finish_step(run, index, StepStatus::Done, event_about(run, position, EventKind::StepDone));
    }
}

fn task_of(run: &Run, position: usize) -> &Task {
    &run.steps()[run.attempts()[position].steps[0]].spec.task
}

fn is_draft(run: &Run, position: usize) -> bool {
    run.attempts()[position].steps.iter().any(|&index| run.steps()[index].spec.task == Task::Draft)
}

/// With no check to judge it, a turn that said nothing proves nothing. A script may be silent.
fn is_empty_success(run: &Run, position: usize, report: &Report) -> bool {
    let attempt = &run.attempts()[position];
    let unchecked = |&index: &usize| {
        let step = &run.steps()[index].spec;
        step.task.is_read_only() || (step.checks.is_empty() && run.spec.options.checks.is_empty())
    };
    let silent = report.result.summary.trim().is_empty()
        && report.result.output.as_ref().is_none_or(|output| match output {
            remuda_common::content::Content::Inline(bytes) => bytes.trim_ascii().is_empty(),
            remuda_common::content::Content::Blob(_) => false,
        });
    attempt.turn().is_some_and(|turn| turn.kind != SHELL)
        && *task_of(run, position) != Task::ExternalReview
        && silent
        && attempt.steps.iter().any(unchecked)
}

/// Why a finished step is not proven, if it is not.
fn doubt_about(run: &Run, index: usize, changed: bool, denials: u32) -> Option<String> {
    let step = &run.steps()[index].spec;
    let unchanged = !changed && run.spec.git().is_some() && step.task == Task::Work;
    let doubt = match (step.checks.is_empty(), run.spec.options.checks.is_empty(), unchanged) {
        _ if step.task.is_read_only() => "it only reads",
        (false, _, _) | (true, false, false) => return None,
        (true, _, true) => "it changed nothing and has no check of its own",
        (true, true, false) => "it has no checks",
    };
    Some(if denials > 0 {
        format!("{doubt}, and {denials} of its tool calls were denied")
    } else {
        doubt.to_owned()
    })
}

fn remember_session(run: &mut Run, position: usize, index: usize, id: Option<String>) {
    let attempt = &run.attempts()[position];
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
