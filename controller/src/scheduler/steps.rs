//! Moving steps through the graph: ready, held, finished, failed.

use std::sync::Arc;

use super::lanes::Need;
use super::{Fleet, Run, Timer};
use crate::model::{Event, EventKind, Hold, StepSpec, StepState, StepStatus};

/// The holds that something outside the run can lift.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Release {
    Path,
    Budget,
    Operator,
}

impl Release {
    fn of(hold: &Hold) -> Option<Self> {
        match hold {
            Hold::Backoff(_) => None,
            Hold::Path(_) => Some(Self::Path),
            Hold::Budget { .. } => Some(Self::Budget),
            Hold::Operator { .. } => Some(Self::Operator),
        }
    }
}

impl Fleet {
    /// Indexes the steps of a run that was submitted or loaded.
    pub(super) fn enter_steps(&mut self, run: &mut Run) {
        let mut roots = Vec::new();
        for index in 0..run.steps().len() {
            let step = &run.steps()[index];
            if step.state.status.is_active() {
                self.lock_paths(run, index);
            }
            roots.extend((step.waiting_on == 0).then_some(index));
        }
        self.reach(run, roots);
    }

    pub(super) fn add_steps(&mut self, run: &mut Run, specs: Vec<StepSpec>) {
        let first = run.steps().len();
        run.append_steps(specs.into_iter().map(|spec| (spec, StepState::default())).collect());
        for index in first..run.steps().len() {
            self.emit_step(run, index, EventKind::StepAdded.event());
        }
        let roots = (first..run.steps().len()).filter(|&index| run.steps()[index].waiting_on == 0).collect();
        self.reach(run, roots);
    }

    /// Acts on steps that wait for no other: queues the open ones, and passes through the finished.
    pub(super) fn reach(&mut self, run: &mut Run, mut reached: Vec<usize>) {
        while let Some(index) = reached.pop() {
            let step = &run.steps()[index];
            match step.state.status {
                _ if step.waiting_on > 0 || step.passed => {}
                StepStatus::Pending if step.spec.needs_approval && !step.state.approved => {
                    self.set_status(
                        run,
                        index,
                        StepStatus::AwaitingApproval,
                        EventKind::StepNeedsApproval.event(),
                    );
                    run.stuck.insert(index);
                }
                StepStatus::AwaitingApproval => _ = run.stuck.insert(index),
                StepStatus::Pending => match step.state.hold.clone() {
                    None | Some(Hold::Path(_)) => self.make_ready(run, index),
                    Some(hold) => self.index_hold(run, index, &hold),
                },
                StepStatus::Done | StepStatus::Skipped => {
                    run.graph_mut(index).passed = true;
                    for dependant in run.steps()[index].dependants.clone() {
                        run.graph_mut(dependant).waiting_on -= 1;
                        reached.extend((run.steps()[dependant].waiting_on == 0).then_some(dependant));
                    }
                }
                StepStatus::Running
                | StepStatus::Merging
                | StepStatus::Failed
                | StepStatus::Blocked
                | StepStatus::Canceled => {}
            }
        }
    }

    pub(super) fn need_of(&self, run: &Run, index: usize) -> Need {
        let step = &run.steps()[index];
        let members = &run.spec.options.members;
        let mut need = Need::of_run(run);
        need.bindings = run
            .pool_of(index)
            .iter()
            .map(|name| members.get(name).map_or(name, |m| &m.binding).clone())
            .collect();
        need.labels.extend(step.spec.labels.clone());
        need.requires.clone_from(&step.spec.requires);
        need.excluded.clone_from(&step.state.excluded);
        need.other_domains = step
            .spec
            .different_from
            .iter()
            .filter_map(|&peer| run.steps()[peer].state.domain.clone())
            .collect();
        let holder =
            step.state.session.as_ref().filter(|session| session.required).and_then(|s| s.node.clone());
        need.node = holder
            .filter(|name| self.nodes.get(name).is_some_and(|node| node.record.offline_since.is_none()));
        need
    }

    pub(super) fn make_ready(&mut self, run: &mut Run, index: usize) {
        self.withdraw(run, index);
        run.graph_mut(index).ready_since = Some(self.now);
        run.ready.entry(Arc::new(self.need_of(run, index))).or_default().insert(index);
    }

    /// Takes a step out of the queue, and lifts any hold on it.
    pub(super) fn withdraw(&mut self, run: &mut Run, index: usize) {
        run.ready.values_mut().for_each(|steps| _ = steps.remove(&index));
        run.resting.remove(&index);
        run.stuck.remove(&index);
        if run.steps()[index].state.hold.is_some() {
            run.state_mut(index).hold = None;
        }
    }

    pub(super) fn hold(&mut self, run: &mut Run, index: usize, hold: Hold) {
        self.withdraw(run, index);
        self.index_hold(run, index, &hold);
        run.state_mut(index).hold = Some(hold);
    }

    fn index_hold(&mut self, run: &mut Run, index: usize, hold: &Hold) {
        let id = run.spec.id.clone();
        if hold.remedy().is_some() { &mut run.stuck } else { &mut run.resting }.insert(index);
        match (hold, Release::of(hold)) {
            (Hold::Backoff(until), _) => _ = self.timers.insert((*until, Timer::Step(id, index))),
            (_, Some(release @ (Release::Budget | Release::Operator))) => {
                _ = self.held.entry(release).or_default().insert(id)
            }
            // `path_in_use` has put the run on the path's waiting list.
            _ => {}
        }
    }

    pub(super) fn end_backoff(&mut self, run: &mut Run, index: usize) {
        if matches!(run.steps()[index].state.hold, Some(Hold::Backoff(until)) if until <= self.now) {
            self.make_ready(run, index);
        }
    }

    /// Puts the run's steps that have this kind of hold back in the queue, to be judged again.
    pub(super) fn release(&mut self, run: &mut Run, release: Release) {
        let held = if release == Release::Path { &run.resting } else { &run.stuck };
        let kind_of = |index: usize| run.steps()[index].state.hold.as_ref().and_then(Release::of);
        for index in held.iter().copied().filter(|&index| kind_of(index) == Some(release)).collect::<Vec<_>>()
        {
            self.make_ready(run, index);
        }
    }

    pub(super) fn release_everywhere(&mut self, release: Release) {
        let runs = self.held.remove(&release).unwrap_or_default();
        self.releases.extend(runs.into_iter().map(|run| (run, release)));
    }

    /// Declared outputs are exclusive within the project, and contested files within the run.
    fn lock_names(run: &Run, index: usize) -> impl Iterator<Item = (String, &String)> {
        let step = &run.steps()[index];
        let outputs =
            step.spec.outputs.iter().map(|path| (format!("project {} {path}", run.spec.project), path));
        outputs.chain(step.state.contested.iter().map(|path| (format!("run {} {path}", run.spec.id), path)))
    }

    pub(super) fn path_in_use(&mut self, run: &Run, index: usize) -> Option<Hold> {
        Self::lock_names(run, index).find_map(|(name, path)| {
            self.locks.get_mut(&name)?.insert(run.spec.id.clone());
            Some(Hold::Path(path.clone()))
        })
    }

    fn lock_paths(&mut self, run: &Run, index: usize) {
        Self::lock_names(run, index).for_each(|(name, _)| _ = self.locks.entry(name).or_default());
    }

    /// The one place where a step's status changes.
    pub(super) fn set_status(&mut self, run: &mut Run, index: usize, status: StepStatus, event: Event) {
        match (run.steps()[index].state.status.is_active(), status.is_active()) {
            (false, true) => self.lock_paths(run, index),
            (true, false) => {
                let waiting =
                    Self::lock_names(run, index).filter_map(|(name, _)| self.locks.remove(&name)).flatten();
                self.releases.extend(waiting.map(|run| (run, Release::Path)));
            }
            _ => {}
        }
        self.withdraw(run, index);
        run.set_status(index, status);
        self.emit_step(run, index, event);
    }

    pub(super) fn emit_step(&mut self, run: &mut Run, index: usize, event: Event) {
        self.emit_for(run, Event { step: run.steps()[index].spec.id.clone(), ..event });
    }

    /// Marks a step done or skipped, and starts what waited for it.
    pub(super) fn finish_step(&mut self, run: &mut Run, index: usize, status: StepStatus, event: Event) {
        self.set_status(run, index, status, event);
        self.reach(run, vec![index]);
    }

    pub(super) fn fail_step(&mut self, run: &mut Run, index: usize, reason: String, event: Event) {
        run.state_mut(index).reason = reason;
        self.set_status(run, index, StepStatus::Failed, Event { kind: EventKind::StepFailed, ..event });
        self.block_dependants(run, index);
    }

    pub(super) fn block_dependants(&mut self, run: &mut Run, failed: usize) {
        let reason = format!("step {} failed", run.steps()[failed].spec.id);
        let mut seen = std::collections::BTreeSet::new();
        let mut behind = vec![failed];
        while let Some(index) = behind.pop() {
            if run.steps()[index].state.status == StepStatus::Pending {
                run.state_mut(index).reason.clone_from(&reason);
                self.set_status(run, index, StepStatus::Blocked, EventKind::StepBlocked.event());
            }
            let unblocked = |next: &&usize| run.steps()[**next].state.status != StepStatus::Blocked;
            behind.extend(
                run.steps()[index].dependants.iter().filter(unblocked).filter(|&&next| seen.insert(next)),
            );
        }
    }
}
