//! Moves steps through the run's graph: queues those whose prerequisites have finished, and blocks those
//! behind a failed step.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::lanes::Need;
use super::run::Ready;
use super::{Fleet, Run, Step};
use crate::model::{Event, EventKind, Hold, StepIndex, StepSpec, StepState, StepStatus};

/// A sync needs an agent only if its merge conflicts or fails a check.
fn starts_with_merge(run: &Run, index: StepIndex) -> bool {
    let state = &run.step(index).state;
    run.spec.sync().is_some() && state.attempts.is_empty() && state.saved.is_some()
}

impl Fleet {
    /// Indexes the steps of a run that was submitted or loaded.
    pub(super) fn enter_steps(&mut self, run: &mut Run) {
        let mut roots = Vec::new();
        for index in run.indexes() {
            let step = run.step(index);
            if step.state.status.is_active() {
                self.holds.lock_paths(run, index);
            }
            roots.extend((step.waiting_on == 0).then_some(index));
        }
        self.queue_unblocked(run, roots);
    }

    pub(super) fn add_steps(&mut self, run: &mut Run, specs: Vec<StepSpec>) {
        let first = run.steps().len();
        run.append_steps(specs.into_iter().map(|spec| (spec, StepState::default())).collect());
        for index in run.indexes().skip(first) {
            self.emit_step(run, index, EventKind::StepAdded.event());
        }
        let roots = run.indexes().skip(first).filter(|&index| run.step(index).waiting_on == 0).collect();
        self.queue_unblocked(run, roots);
    }

    /// Queues each of these steps whose prerequisites have all passed. A finished step is marked as passed
    /// instead, and its dependants are then looked at in the same way.
    pub(super) fn queue_unblocked(&mut self, run: &mut Run, mut reached: Vec<StepIndex>) {
        while let Some(index) = reached.pop() {
            let step = run.step(index);
            match step.state.status {
                _ if step.waiting_on > 0 || step.passed => {}
                StepStatus::Pending if step.spec.needs_approval && !step.state.approved => {
                    let event = EventKind::StepNeedsApproval.event();
                    self.set_status(run, index, StepStatus::AwaitingApproval, event);
                    run.stuck.insert(index);
                }
                StepStatus::AwaitingApproval => _ = run.stuck.insert(index),
                StepStatus::Pending if run.open_question(index).is_some() => _ = run.stuck.insert(index),
                StepStatus::Pending if starts_with_merge(run, index) => self.merge_saved_work(run, index),
                StepStatus::Pending => match step.state.hold.clone() {
                    None | Some(Hold::Path(_)) => self.make_ready(run, index),
                    Some(hold) => self.index_hold(run, index, &hold),
                },
                StepStatus::Done | StepStatus::Skipped => {
                    run.graph_mut(index).passed = true;
                    for dependant in run.step(index).dependants.clone() {
                        run.graph_mut(dependant).waiting_on -= 1;
                        reached.extend((run.step(dependant).waiting_on == 0).then_some(dependant));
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

    pub(super) fn need_of(&self, run: &Run, index: StepIndex) -> Need {
        let Step { spec, state, .. } = run.step(index);
        let binding_of =
            |name: &String| run.member(index, name).map_or(name, |member| &member.binding).clone();
        let peers = spec.different_from.iter().map(|&peer| run.step(peer));
        let required_session = state.session.as_ref().filter(|session| session.required);
        let mut need = Need {
            bindings: run.pool_of(index).iter().map(binding_of).collect(),
            requires: spec.requires.clone(),
            node: required_session
                .and_then(|session| session.node.clone())
                .filter(|name| self.has_lease(name)),
            excluded: state.excluded.clone(),
            steering: run.spec.options.ask || state.guidance.checks_only,
            other_domains: peers.filter_map(|peer| peer.state.domain.clone()).collect(),
            ..Need::of_run(run)
        };
        need.labels.extend(spec.labels.clone());
        need
    }

    pub(super) fn make_ready(&mut self, run: &mut Run, index: StepIndex) {
        self.withdraw(run, index);
        run.graph_mut(index).ready_since = Some(self.now);
        run.ready.entry(Arc::new(self.need_of(run, index))).or_default().insert(Ready::Step(index));
    }

    /// A step waits for the node with its session only while that has a lease. Then any node will do.
    pub(super) fn untie_from_lost_nodes(&mut self, run: &mut Run) {
        let is_lost = |need: &Need| need.node.as_ref().is_some_and(|name| !self.has_lease(name));
        let tied = run.ready.iter().filter(|(need, _)| is_lost(need));
        let steps: Vec<_> = tied.flat_map(|(_, ready)| ready).filter_map(|work| work.step()).collect();
        for index in steps {
            self.make_ready(run, index);
        }
    }

    /// Takes a step out of the queue, and lifts any hold on it.
    pub(super) fn withdraw(&mut self, run: &mut Run, index: StepIndex) {
        run.ready.values_mut().for_each(|ready| _ = ready.remove(&Ready::Step(index)));
        run.delayed.remove(&index);
        run.stuck.remove(&index);
        if run.step(index).state.hold.is_some() {
            run.state_mut(index).hold = None;
        }
    }

    /// The one place where a step's status changes.
    pub(super) fn set_status(&mut self, run: &mut Run, index: StepIndex, status: StepStatus, event: Event) {
        match (run.step(index).state.status.is_active(), status.is_active()) {
            (false, true) => self.holds.lock_paths(run, index),
            (true, false) => self.holds.unlock_paths(run, index),
            _ => {}
        }
        self.withdraw(run, index);
        run.set_status(index, status);
        self.emit_step(run, index, event);
    }

    pub(super) fn emit_step(&mut self, run: &mut Run, index: StepIndex, event: Event) {
        self.emit_for(run, Event { step: run.step(index).spec.id.clone(), ..event });
    }

    /// Marks a step done or skipped, and starts what waited for it.
    pub(super) fn finish_step(&mut self, run: &mut Run, index: StepIndex, status: StepStatus, event: Event) {
        self.set_status(run, index, status, event);
        self.queue_unblocked(run, vec![index]);
    }

    pub(super) fn fail_step(&mut self, run: &mut Run, index: StepIndex, reason: String, event: Event) {
        let state = run.state_mut(index);
        state.reason = reason;
        state.guidance.stopped_by = None;
        self.set_status(run, index, StepStatus::Failed, Event { kind: EventKind::StepFailed, ..event });
        self.block_dependants(run, index);
    }

    fn block_dependants(&mut self, run: &mut Run, failed: StepIndex) {
        let reason = format!("step {} failed", run.step(failed).spec.id);
        let mut seen = BTreeSet::new();
        let mut behind = vec![failed];
        while let Some(index) = behind.pop() {
            if run.step(index).state.status == StepStatus::Pending {
                run.state_mut(index).reason.clone_from(&reason);
                self.set_status(run, index, StepStatus::Blocked, EventKind::StepBlocked.event());
            }
            for &next in &run.step(index).dependants {
                if run.step(next).state.status != StepStatus::Blocked && !seen.contains(&next) {
                    seen.insert(next);
                    behind.push(next);
                }
            }
        }
    }
}
