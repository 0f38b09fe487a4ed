//! Takes a run through its stages to its end, and works out when it counts as paused.

use remuda_common::failure::Category;

use super::{Fleet, Run, Scheduler, Timer, waits};
use crate::model::{
    Check, Ending, Event, EventKind, FailedStep, Hold, Moment, Pause, RunStatus, Stage, StepSpec, StepStatus,
    Task,
};

impl Scheduler {
    /// Takes in a run that was submitted or loaded.
    pub(super) fn adopt(&mut self, mut run: Run) {
        let id = run.spec.id.clone();
        if !run.state.status.has_ended() {
            *self.fleet.queued_steps.entry(run.spec.project.clone()).or_default() += run.admitted_steps;
            self.fleet.timers.extend(deadline_timer(&run));
            self.fleet.enter_steps(&mut run);
        }
        self.fleet.needs_advance.insert(id.clone());
        self.runs.insert(id, run);
    }
}

pub(super) fn lifecycle_event(run: &Run, kind: EventKind) -> Event {
    Event { agent_id: run.spec.agent_id.clone(), metadata: run.spec.metadata.clone(), ..kind.event() }
}

fn deadline_timer(run: &Run) -> Option<(Moment, Timer)> {
    run.state.deadline.map(|deadline| (deadline, Timer::Run(run.spec.id.clone())))
}

impl Fleet {
    /// Removes the old timer too, since a deadline may be years away and stale timers would pile up.
    pub(super) fn move_deadline(&mut self, run: &mut Run, deadline: Option<Moment>) {
        if let Some(timer) = deadline_timer(run) {
            self.timers.remove(&timer);
        }
        run.state.deadline = deadline;
        self.timers.extend(deadline_timer(run));
    }

    /// Works out what follows from the changes to a run: work may land, a stage may begin, or the run may
    /// end.
    pub(super) fn advance_run(&mut self, run: &mut Run) {
        if run.state.status.has_ended() {
            return;
        }
        if run.state.ending.is_none() {
            self.land_what_needs_no_merge(run);
            while run.open_steps == 0 && run.failed.is_empty() {
                let has_next_stage = self.begin_next_stage(run);
                if !has_next_stage {
                    break;
                }
            }
            if let Some(ending) = self.outcome(run) {
                self.begin_ending(run, ending);
            }
        }
        self.untie_from_lost_nodes(run);
        self.queue_merge(run);
        self.update_lanes(run);
        if run.running.is_empty()
            && let Some(ending) = run.state.ending.clone()
        {
            self.end(run, ending);
        }
    }

    /// Adds the steps of the next stage or round of review, which may be none. False after the last.
    fn begin_next_stage(&mut self, run: &mut Run) -> bool {
        let chore = |id: &str, title: &str, task, checks| StepSpec {
            id: id.to_owned(),
            title: title.to_owned(),
            task,
            checks,
            ..StepSpec::default()
        };
        let (stage, steps) = match run.state.stage {
            Stage::Work | Stage::Review => match (self.next_review_steps(run), &run.spec.options.final_check)
            {
                (Some(steps), _) => (Stage::Review, steps),
                (None, Some(command)) => {
                    let checks = vec![Check::Command(command.clone())];
                    (Stage::FinalCheck, vec![chore("@final", "Final check", Task::FinalCheck, checks)])
                }
                (None, None) => (Stage::FinalCheck, Vec::new()),
            },
            Stage::FinalCheck if run.spec.options.push => {
                (Stage::Push, vec![chore("@push", "Push the branch", Task::Push, Vec::new())])
            }
            Stage::FinalCheck | Stage::Push => return false,
        };
        run.state.stage = stage;
        self.add_steps(run, steps);
        true
    }

    /// How the run ends, once that is decided.
    fn outcome(&self, run: &Run) -> Option<Ending> {
        let failed = |reason: String| Some(Ending { status: RunStatus::Failed, reason });
        if run.open_steps == 0 {
            return match run.failed.first().map(|&index| run.step(index)) {
                Some(step) => failed(format!("step {} failed: {}", step.spec.id, step.state.reason)),
                None => Some(Ending { status: RunStatus::Succeeded, reason: String::new() }),
            };
        }
        if run.state.deadline.is_some_and(|deadline| deadline <= self.now) {
            return failed("the run passed its deadline; run it again, with a later `--deadline`".to_owned());
        }
        if !run.state.fail_on_budget || !is_stuck(run) {
            return None;
        }
        run.stuck.iter().find_map(|&index| match &run.step(index).state.hold {
            Some(Hold::Budget { remedy, .. }) => failed(remedy.to_string()),
            _ => None,
        })
    }

    /// Decides the outcome. The run ends when its nodes have stopped its attempts.
    pub(super) fn begin_ending(&mut self, run: &mut Run, ending: Ending) {
        run.state.reason.clone_from(&ending.reason);
        run.state.ending = Some(ending);
        self.stop_attempts(run);
    }

    fn end(&mut self, run: &mut Run, ending: Ending) {
        while let Some(position) = run.merge_queue.first() {
            self.send_back(run, position, Category::Canceled.into(), Vec::new(), None);
        }
        for index in run.indexes() {
            if run.step(index).state.status.is_open() {
                self.set_status(run, index, StepStatus::Canceled, EventKind::StepCanceled.event());
            }
        }
        run.state.status = ending.status;
        run.state.ended = Some(self.now);
        run.state.failed_step = run.failed.first().map(|&index| {
            let StepSpec { id, title, .. } = &run.step(index).spec;
            Box::new(FailedStep {
                id: id.clone(),
                title: title.clone(),
                has_agent: run.has_agent_for(index),
                others: run.failed.len() - 1,
            })
        });
        let event = Event {
            outcome: match ending.status {
                RunStatus::Succeeded => "ok",
                RunStatus::Canceled => "cancelled",
                RunStatus::Failed | RunStatus::Running | RunStatus::Paused => "error",
            },
            duration: Some(self.now.since(run.spec.created)),
            spent: Some(run.state.spent),
            ..lifecycle_event(run, EventKind::AgentCompleted)
        };
        self.emit_for(run, event);

        self.holds.forget_run(&run.spec.id);
        if let Some(timer) = deadline_timer(run) {
            self.timers.remove(&timer);
        }
        if let Some(queued) = self.queued_steps.get_mut(&run.spec.project) {
            *queued = queued.saturating_sub(run.admitted_steps);
        }
    }

    /// Shows the run as paused or running. Call it after dispatching, which may hold a released step again.
    pub(super) fn update_pause_status(&mut self, run: &mut Run) {
        if run.state.ending.is_some() {
            return;
        }
        let reason = pause_reason(run);
        let status = if reason.is_some() { RunStatus::Paused } else { RunStatus::Running };
        run.state.reason = reason.unwrap_or_default();
        if status != run.state.status {
            run.state.status = status;
            let kind = if status == RunStatus::Paused { EventKind::RunPaused } else { EventKind::RunResumed };
            self.emit_for(run, kind.event());
        }
    }
}

/// Why the run counts as paused, if it does, and how to go on.
fn pause_reason(run: &Run) -> Option<String> {
    let id = &run.spec.id;
    match run.state.pause {
        _ if !run.running.is_empty() => None,
        Some(Pause::Requested) => Some(format!("it was paused; go on with `remuda resume {id}`")),
        _ if is_stuck(run) => {
            let index = *run.stuck.first()?;
            let step = run.step(index);
            Some(match step.state.hold.as_ref().and_then(Hold::remedy) {
                Some(remedy) => remedy.to_string(),
                None => format!("step {} needs {}", step.spec.id, waits::for_a_person(run, index)?.detail),
            })
        }
        Some(Pause::Interrupted) if was_cut_off(run) => {
            Some(format!("it was interrupted; run it again, or `remuda watch {id}`"))
        }
        Some(Pause::Interrupted) => {
            Some(format!("it is ready to go on; run it again, or `remuda watch {id}`"))
        }
        None => None,
    }
}

/// Whether a local run's process went in the middle of a turn, rather than while the run waited for a person.
fn was_cut_off(run: &Run) -> bool {
    let open = run.indexes().filter(|&index| run.step(index).state.status.is_open());
    let mut failures = open.filter_map(|index| run.attempts_of(index).next_back()?.failure);
    failures.any(|failure| matches!(failure.category, Category::NodeLost | Category::Canceled))
}

/// Nothing is running, and nothing will until a person acts.
fn is_stuck(run: &Run) -> bool {
    run.running.is_empty()
        && run.ready.values().all(|steps| steps.is_empty())
        && run.delayed.is_empty()
        && run.merge_queue.is_empty()
}
