//! Lets people talk to a step: stop it, give its agent a message, answer its question and sign off its work.
//!
//! All of it is in the step's stored state, so it survives a restart. A message reaches a running turn by
//! cancelling that: the node saves the work, and the next turn resumes the session.

use remuda_common::content::Commits;
use remuda_common::shell::step_command;

use super::attempts::event_about;
use super::steering::by;
use super::{Fleet, Refusal, Run, Scheduler};
use crate::model::{
    AttemptIndex, Event, EventKind, Message, StepIndex, StepStatus, TOO_MANY_MESSAGES, TurnResult,
};

fn refuse(step: &str, why: &str) -> Result<(), Refusal> {
    Err(Refusal::WrongState(format!("step {step} {why}")))
}

impl Scheduler {
    /// Fails a step, and keeps its work. A running one fails once its node has reported.
    pub(crate) fn stop_step(&mut self, id: &str, step: &str, actor: &str) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            let index = run.step_index(step)?;
            let event = by(actor, EventKind::StepStopRequested);
            match run.step(index).state.status {
                _ if run.step(index).spec.task.is_chore() => {
                    return refuse(step, "is Remuda's own; cancel the run to end it");
                }
                StepStatus::Failed => {}
                StepStatus::Running => {
                    run.state_mut(index).guidance.stopped_by = Some(actor.to_owned());
                    fleet.emit_step(run, index, event);
                    fleet.interrupt(run, index);
                }
                StepStatus::Pending | StepStatus::AwaitingApproval => {
                    withdraw_from_sign_off(run, index);
                    fleet.emit_step(run, index, event);
                    fleet.fail_as_stopped(run, index, actor, by(actor, EventKind::StepFailed));
                }
                StepStatus::Merging => return refuse(step, "has finished its turn, and is being merged"),
                status => return refuse(step, &format!("is {}, so there is nothing to stop", status.name())),
            }
            Ok(())
        })
    }

    pub(crate) fn tell(
        &mut self,
        id: &str,
        step: &str,
        message: Message,
        actor: &str,
    ) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            let index = run.step_index(step)?;
            fleet.tell(run, index, message, actor)
        })
    }

    pub(crate) fn answer(
        &mut self,
        id: &str,
        step: &str,
        message: Message,
        actor: &str,
    ) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            let index = run.step_index(step)?;
            if run.open_question(index).is_none() && !run.step(index).state.guidance.has(&message) {
                let tell = step_command("tell", id, step);
                return refuse(step, &format!("has no open question; `{tell} TEXT` gives it a message"));
            }
            fleet.tell(run, index, message, actor)
        })
    }
}

impl Fleet {
    fn tell(
        &mut self,
        run: &mut Run,
        index: StepIndex,
        message: Message,
        actor: &str,
    ) -> Result<(), Refusal> {
        let step = run.step(index);
        let (id, state) = (&step.spec.id, &step.state);
        match state.status {
            _ if state.guidance.has(&message) => return Ok(()),
            _ if !run.has_agent_for(index) => return refuse(id, "has no agent to tell; edit it in the plan"),
            _ if state.guidance.is_full() => return refuse(id, TOO_MANY_MESSAGES),
            _ if state.guidance.checks_only && state.status.is_open() => {
                return refuse(id, "is only running its checks; wait for them");
            }
            StepStatus::Pending
            | StepStatus::AwaitingApproval
            | StepStatus::Running
            | StepStatus::Blocked => {}
            StepStatus::Failed => {
                let retry = step_command("retry --note TEXT", &run.spec.id, id);
                return refuse(id, &format!("has failed; `{retry}` tries it again with your words"));
            }
            StepStatus::Merging => return refuse(id, "has finished its turn, and is being merged"),
            status => return refuse(id, &format!("is {}, so it is too late", status.name())),
        }
        let is_answer = run.open_question(index).is_some();
        let is_sent_back = withdraw_from_sign_off(run, index);
        run.state_mut(index).guidance.add(message);
        let event = by(actor, if is_answer { EventKind::StepAnswered } else { EventKind::StepTold });
        if is_answer || is_sent_back {
            self.set_status(run, index, StepStatus::Pending, event);
            self.queue_unblocked(run, vec![index]);
        } else {
            self.emit_step(run, index, event);
            self.interrupt(run, index);
        }
        Ok(())
    }

    /// Asks the node to end the step's attempt, if one is running.
    fn interrupt(&mut self, run: &mut Run, index: StepIndex) {
        if let Some(&position) = run.step(index).state.attempts.last() {
            self.stop_attempt(run, position);
        }
    }

    fn fail_as_stopped(&mut self, run: &mut Run, index: StepIndex, actor: &str, event: Event) {
        self.fail_step(run, index, format!("it was stopped by {actor}"), event);
        run.state_mut(index).guidance.was_stopped = true;
    }

    /// Concludes an attempt that [`was_overtaken`]. Even finished work is only saved, and the attempt is free.
    pub(super) fn obey_guidance(&mut self, run: &mut Run, position: AttemptIndex, commits: Option<Commits>) {
        let steps = run.attempt(position).steps.clone();
        // A shared turn's work cannot be divided. If no step is stopped, all of them go on from it.
        let is_any_stopped = steps.iter().any(|&index| run.step(index).state.guidance.stopped_by.is_some());
        for index in steps {
            let event = Event { failure: None, ..event_about(run, position, EventKind::StepWaiting) };
            let state = run.state_mut(index);
            if commits.is_some() && state.guidance.stopped_by.is_some() == is_any_stopped {
                state.saved.clone_from(&commits);
            }
            let stopped_by = state.guidance.stopped_by.clone();
            if run.state.ending.is_some() {
                let event = Event { kind: EventKind::StepCanceled, ..event };
                self.set_status(run, index, StepStatus::Canceled, event);
            } else if let Some(actor) = stopped_by {
                self.fail_as_stopped(run, index, &actor, event);
            } else {
                self.set_status(run, index, StepStatus::Pending, event);
                self.make_ready(run, index);
            }
        }
    }

    pub(super) fn await_answer(
        &mut self,
        run: &mut Run,
        position: AttemptIndex,
        commits: Option<Commits>,
        question: String,
    ) {
        let index = run.attempt(position).steps[0];
        let state = run.state_mut(index);
        state.saved = commits.or(state.saved.take());
        state.guidance.question = Some(question);
        let event = Event { failure: None, ..event_about(run, position, EventKind::StepAsked) };
        self.set_status(run, index, StepStatus::Pending, event);
        self.queue_unblocked(run, vec![index]);
    }

    /// Keeps checked work off the branch. It is saved too, for a turn that a note may ask for.
    pub(super) fn await_sign_off(&mut self, run: &mut Run, position: AttemptIndex, result: TurnResult) {
        let index = run.attempt(position).steps[0];
        run.state_mut(index).saved.clone_from(&result.commits);
        run.attempt_mut(position).result = Some(Box::new(result));
        let event = event_about(run, position, EventKind::StepNeedsApproval);
        self.set_status(run, index, StepStatus::AwaitingApproval, event);
        self.queue_unblocked(run, vec![index]);
    }

    pub(super) fn sign_off(&mut self, run: &mut Run, position: AttemptIndex, actor: &str) {
        let index = run.attempt(position).steps[0];
        self.emit_step(run, index, by(actor, EventKind::StepApproved));
        let result = run.attempt_mut(position).result.take().unwrap_or_default();
        self.submit_work(run, position, *result);
    }
}

/// Whether a person has stopped one of the attempt's steps, or said something that its turn never heard.
pub(super) fn was_overtaken(run: &Run, position: AttemptIndex) -> bool {
    let attempt = run.attempt(position);
    let mut guidance = attempt.steps.iter().map(|&index| &run.step(index).state.guidance);
    !attempt.failure.is_some_and(|failure| failure.cleanup_failed)
        && guidance.any(|guidance| {
            guidance.stopped_by.is_some()
                || attempt.turn().is_some_and(|turn| turn.messages < guidance.messages.len())
        })
}

/// False if no work of the step's was waiting for its sign-off.
pub(super) fn withdraw_from_sign_off(run: &mut Run, index: StepIndex) -> bool {
    run.work_to_sign_off(index).is_some_and(|position| run.attempt_mut(position).result.take().is_some())
}
