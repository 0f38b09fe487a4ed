//! Carries out what people ask of a run: cancel, pause, resume, approve, retry and skip.

use std::collections::BTreeSet;

use super::holds::Release;
use super::{Fleet, Refusal, Run, Scheduler, Step, guidance};
use crate::model::{Ending, Event, EventKind, Moment, Pause, Retry, RunStatus, StepStatus, Task};

pub(super) fn by(actor: &str, kind: EventKind) -> Event {
    Event { actor: actor.to_owned(), ..kind.event() }
}

impl Scheduler {
    /// Changes a run whose outcome is still open.
    pub(super) fn steer<T>(
        &mut self,
        id: &str,
        change: impl FnOnce(&mut Fleet, &mut Run) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let steered = self.with_run(id, |fleet, run| match run.state.ending {
            _ if run.state.status.has_ended() => Err(Refusal::Ended),
            Some(_) => Err(Refusal::WrongState(format!("run {id} is ending; try again once it has"))),
            None => change(fleet, run),
        });
        steered.unwrap_or(Err(Refusal::Ended))
    }

    /// Does nothing to a run whose outcome is already decided.
    pub(crate) fn cancel(&mut self, id: &str, actor: &str, reason: &str) {
        let _ = self.steer(id, |fleet, run| {
            fleet.emit_for(run, by(actor, EventKind::RunCancelRequested));
            fleet.begin_ending(run, Ending { status: RunStatus::Canceled, reason: reason.to_owned() });
            Ok(())
        });
    }

    pub(crate) fn pause(&mut self, id: &str, actor: &str) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            if run.state.pause != Some(Pause::Requested) {
                run.state.pause = Some(Pause::Requested);
                fleet.emit_for(run, by(actor, EventKind::RunPauseRequested));
            }
            Ok(())
        })
    }

    pub(crate) fn resume(&mut self, id: &str, actor: &str) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            run.state.pause = None;
            fleet.emit_for(run, by(actor, EventKind::RunResumeRequested));
            let stuck = run.stuck.iter().filter(|&&index| run.step(index).state.hold.is_some());
            let needs: BTreeSet<_> = stuck.map(|&index| fleet.need_of(run, index)).collect();
            for need in &needs {
                fleet.lift_sidelinings_for(need);
            }
            fleet.release(run, Release::Operator);
            fleet.release(run, Release::Budget);
            Ok(())
        })
    }

    /// Lets a local run go on that was only interrupted, and leaves a requested pause alone.
    pub(crate) fn resume_if_interrupted(&mut self, id: &str) {
        self.with_run(id, |_, run| run.state.pause.take_if(|pause| *pause == Pause::Interrupted));
    }

    /// Sets what makes a run fail by itself: a spent budget, and a deadline.
    pub(crate) fn set_stop_conditions(
        &mut self,
        id: &str,
        fail_on_budget: bool,
        deadline: Option<Moment>,
    ) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            run.state.fail_on_budget = fail_on_budget;
            fleet.move_deadline(run, deadline);
            Ok(())
        })
    }

    /// Refuses if the step's latest attempt is not the one that the caller has `seen`, where empty means none.
    pub(crate) fn check_latest_attempt(
        &self,
        id: &str,
        step: &str,
        seen: Option<&str>,
    ) -> Result<(), Refusal> {
        let (Some(run), Some(seen)) = (self.run(id), seen) else { return Ok(()) };
        let latest = run.attempts_of(run.step_index(step)?).next_back().map_or("", |attempt| &attempt.id);
        if latest == seen {
            return Ok(());
        }
        Err(Refusal::WrongState(format!("step {step} has moved on since you looked at it; look again")))
    }

    pub(crate) fn approve(&mut self, id: &str, step: &str, actor: &str) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            let index = run.step_index(step)?;
            if let Some(position) = run.work_to_sign_off(index) {
                fleet.sign_off(run, position, actor);
                return Ok(());
            }
            let Step { spec, state, .. } = run.step(index);
            if !spec.needs_approval {
                return match state.status {
                    _ if !spec.needs_sign_off => Err(Refusal::WrongState(format!(
                        "step {step} is not marked `[approval]` or `[sign-off]`"
                    ))),
                    StepStatus::Merging | StepStatus::Done => Ok(()),
                    _ => Err(Refusal::WrongState(format!("step {step} has no checked work to sign off yet"))),
                };
            }
            if run.step(index).state.approved {
                return Ok(());
            }
            run.state_mut(index).approved = true;
            let event = by(actor, EventKind::StepApproved);
            if run.step(index).state.status == StepStatus::AwaitingApproval {
                fleet.set_status(run, index, StepStatus::Pending, event);
                fleet.queue_unblocked(run, vec![index]);
            } else {
                fleet.emit_step(run, index, event);
            }
            Ok(())
        })
    }

    pub(crate) fn retry(&mut self, id: &str, step: &str, retry: Retry, actor: &str) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            let index = run.step_index(step)?;
            let Step { spec, state, .. } = run.step(index);
            if retry.note.as_ref().is_some_and(|note| state.guidance.has(note)) {
                return Ok(());
            }
            retry
                .check(&run.spec, spec, state)
                .map_err(|why| Refusal::WrongState(format!("step {step} {why}")))?;
            let is_sent_back = retry != Retry::default() && run.work_to_sign_off(index).is_some();
            if state.status != StepStatus::Failed && state.hold.is_none() && !is_sent_back {
                let status = state.status.name();
                return Err(Refusal::WrongState(format!(
                    "step {step} is {status}; only a failed step can be retried"
                )));
            }
            guidance::withdraw_from_sign_off(run, index);
            run.state_mut(index).forget_failures();
            run.state_mut(index).guidance.apply(retry);
            fleet.set_status(run, index, StepStatus::Pending, by(actor, EventKind::StepRetried));
            fleet.unblock(run, actor);
            fleet.queue_unblocked(run, vec![index]);
            Ok(())
        })
    }

    pub(crate) fn skip(&mut self, id: &str, step: &str, actor: &str) -> Result<(), Refusal> {
        self.steer(id, |fleet, run| {
            let index = run.step_index(step)?;
            let refuse =
                |why: &str| Err(Refusal::WrongState(format!("step {step} cannot be skipped: {why}")));
            match run.step(index).state.status {
                StepStatus::Skipped => return Ok(()),
                StepStatus::Done => return refuse("it is done"),
                StepStatus::Running | StepStatus::Merging => {
                    return refuse("it is running; wait, or cancel the run");
                }
                _ if run.step(index).spec.task == Task::Baseline && run.state.head.is_empty() => {
                    return refuse("it finds the commit that the run starts from");
                }
                _ => {}
            }
            guidance::withdraw_from_sign_off(run, index);
            run.state_mut(index).reason = format!("skipped by {actor}");
            fleet.set_status(run, index, StepStatus::Skipped, by(actor, EventKind::StepSkipped));
            fleet.unblock(run, actor);
            fleet.queue_unblocked(run, vec![index]);
            Ok(())
        })
    }
}

impl Fleet {
    /// Reopens the blocked steps that no failed step stands before any more.
    fn unblock(&mut self, run: &mut Run, actor: &str) {
        let mut still_blocked = BTreeSet::new();
        let mut behind: Vec<_> = run.failed.iter().copied().collect();
        while let Some(index) = behind.pop() {
            for &next in &run.step(index).dependants {
                if !still_blocked.contains(&next) {
                    still_blocked.insert(next);
                    behind.push(next);
                }
            }
        }
        for index in run.indexes().filter(|index| !still_blocked.contains(index)) {
            if run.step(index).state.status == StepStatus::Blocked {
                run.state_mut(index).reason.clear();
                self.set_status(run, index, StepStatus::Pending, by(actor, EventKind::StepRetried));
            }
        }
    }
}
