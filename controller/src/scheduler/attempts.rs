//! Starts and stops attempts on nodes, and takes in their reports or gives them up as lost.

use remuda_common::failure::Category;
use remuda_common::usage::{Amount, Cap};

use super::{Effect, Fleet, Progress, Run, Scheduler};
use crate::model::{
    Attempt, AttemptId, AttemptIndex, Checkpoint, Event, EventKind, NodeName, Report, Standing, StepIndex,
    StepStatus, Task, Work,
};

impl Scheduler {
    /// An attempt that `node` holds or has lost, with its run.
    pub(crate) fn attempt_on(&self, node: &str, id: &str) -> Option<(&Run, &Attempt)> {
        self.attempt(id).filter(|(_, attempt)| *attempt.node == *node)
    }

    pub(crate) fn attempt(&self, id: &str) -> Option<(&Run, &Attempt)> {
        let (run, position) = self.fleet.unsettled.get(id)?;
        let run = self.runs.get(run)?;
        Some((run, run.attempt(*position)))
    }

    /// Changes an attempt only if it is unsettled and was given to `node`. This keeps a late or repeated
    /// message from counting for another attempt.
    pub(super) fn with_attempt(
        &mut self,
        node: &str,
        id: &str,
        change: impl FnOnce(&mut Fleet, &mut Run, AttemptIndex),
    ) {
        if self.attempt_on(node, id).is_some()
            && let Some((run, position)) = self.fleet.unsettled.get(id).cloned()
        {
            self.with_run(&run, |fleet, run| change(fleet, run, position));
        }
    }

    pub(crate) fn handle_progress(&mut self, node: &str, id: &str, progress: Progress) {
        if self.attempt_on(node, id).is_some()
            && let Some((run, position)) = self.fleet.unsettled.get(id)
            && let Some(latest) = self.runs.get_mut(run).and_then(|run| run.running.get_mut(position))
        {
            *latest = progress;
        }
    }

    pub(crate) fn handle_checkpoint(&mut self, node: &str, id: &str, checkpoint: Checkpoint) {
        self.with_attempt(node, id, |_, run, position| {
            let attempt = run.attempt(position);
            // Only a merge can check the work later, and a merge would undo what a finalizing turn rewrote.
            // It would also land work that is to be signed off.
            let mut steps = attempt.steps.iter().map(|&index| &run.step(index).spec);
            let can_be_merged = run.spec.git().is_some()
                && steps.all(|step| step.task != Task::Finalize && !step.needs_sign_off);
            if attempt.standing.is_on_node() && attempt.turn().is_some() && can_be_merged {
                run.attempt_mut(position).checkpoint = Some(Box::new(checkpoint));
            }
        });
    }

    /// Applies a node's report. Nodes resend until acknowledged, so every path acknowledges.
    pub(crate) fn handle_report(&mut self, node: &NodeName, id: AttemptId, report: Report) {
        self.with_attempt(node, &id, |fleet, run, position| fleet.end_attempt(run, position, report));
        self.fleet.out.effects.push((node.clone(), Effect::ReportAck(id)));
    }
}

impl Fleet {
    pub(super) fn start_attempt(
        &mut self,
        run: &mut Run,
        node: NodeName,
        steps: Vec<StepIndex>,
        work: Work,
        allowance: Cap,
    ) {
        let position = run.next_position();
        let id = AttemptId::new(&run.spec.id, position, self.now);
        let attempt = Attempt::new(id.clone(), node.clone(), work, run.state.head.clone(), self.now);
        run.push_attempt(Attempt { steps: steps.clone(), allowance, ..attempt });
        run.running.insert(position, Progress::default());
        run.running_turns += u32::from(run.attempt(position).turn().is_some());
        run.reserved += allowance.amount();
        run.last_node = Some(node.clone());
        self.note_served(&run.spec.project);
        self.claim_resources(run, position);
        for index in steps {
            run.state_mut(index).attempts.push(position);
            if let Some(since) = run.graph_mut(index).ready_since.take() {
                self.out.dispatch_delays.push(self.now.since(since));
            }
            let event = event_about(run, position, EventKind::StepStarted);
            self.set_status(run, index, StepStatus::Running, event);
        }
        self.out.effects.push((node, Effect::Assign(id)));
    }

    /// Takes a slot, a place in the account and the allowance, for an attempt that is new or loaded.
    pub(super) fn claim_resources(&mut self, run: &Run, position: AttemptIndex) {
        let attempt = run.attempt(position);
        self.unsettled.insert(attempt.id.clone(), (run.spec.id.clone(), position));
        self.nodes.update(&attempt.node, |node| node.attempts.insert(attempt.id.clone()));
        self.shares.take_slot(&run.spec.project, attempt.turn().is_some());
        if let Some(turn) = attempt.turn() {
            self.accounts.entry(turn.account.clone()).or_default().begin_turn(turn);
            self.budgets.reserve(&run.spec.project, &turn.binding, Amount::ZERO, attempt.reserved());
            self.batch_budgets.reserve(&run.spec, Amount::ZERO, attempt.reserved());
        }
    }

    fn release_resources(&mut self, run: &mut Run, position: AttemptIndex) {
        run.running.remove(&position);
        run.throttled = false;
        let attempt = run.attempt(position);
        self.nodes.update(&attempt.node, |node| node.attempts.remove(&attempt.id));
        self.shares.free_slot(&run.spec.project, attempt.turn().is_some());
        if let Some(turn) = attempt.turn() {
            self.accounts.entry(turn.account.clone()).or_default().end_turn(turn);
            run.running_turns -= 1;
        }
    }

    /// Asks the node to end an attempt. It keeps its slot and its allowance until the node has.
    pub(super) fn stop_attempt(&mut self, run: &mut Run, position: AttemptIndex) {
        if run.attempt(position).standing == Standing::Running {
            let attempt = run.attempt_mut(position);
            attempt.standing = Standing::Stopping;
            self.out.effects.push((attempt.node.clone(), Effect::Cancel(attempt.id.clone())));
        }
    }

    pub(super) fn stop_attempts(&mut self, run: &mut Run) {
        for position in run.running_positions() {
            self.stop_attempt(run, position);
        }
    }

    pub(super) fn end_attempt(&mut self, run: &mut Run, position: AttemptIndex, report: Report) {
        let report = resume_at_checks(run, position, report);
        let was_lost = run.attempt(position).standing == Standing::Lost;
        self.charge_in_full(run, position, &report, Standing::Settled);
        if was_lost {
            // The step has moved on, but the provider was still paid.
            self.forget_lost(run, position);
        } else {
            self.unsettled.remove(&run.attempt(position).id);
            self.release_resources(run, position);
            self.conclude(run, position, report);
        }
    }

    /// Gives up on an attempt whose node's lease has ended. It is charged as if it had used all it
    /// could, until the node says otherwise.
    pub(super) fn lose_attempt(&mut self, run: &mut Run, position: AttemptIndex) {
        let report = Report { usage_incomplete: true, ..Report::failed(Category::NodeLost) };
        if run.attempt(position).checkpoint.is_some() && run.state.ending.is_none() {
            // Its turn is over, so there is no more spend to wait for.
            return self.end_attempt(run, position, report);
        }
        self.charge_in_full(run, position, &report, Standing::Lost);
        run.lost_attempts += 1;
        self.release_resources(run, position);
        let attempt = run.attempt(position);
        self.nodes.update(&attempt.node, |node| node.lost.insert(attempt.id.clone()));
        self.conclude(run, position, report);
    }

    /// Makes a lost attempt's charge final.
    pub(super) fn forget_lost(&mut self, run: &mut Run, position: AttemptIndex) {
        run.lost_attempts -= 1;
        let attempt = run.attempt_mut(position);
        attempt.standing = Standing::Settled;
        self.unsettled.remove(&attempt.id);
        self.nodes.update(&attempt.node, |node| node.lost.remove(&attempt.id));
    }
}

/// For an attempt that was interrupted during its checks, the report of its finished turn.
fn resume_at_checks(run: &mut Run, position: AttemptIndex, report: Report) -> Report {
    let was_interrupted = report.failure_unless_succeeded().is_some_and(|failure| {
        matches!(failure.category, Category::Canceled | Category::NodeLost) && !failure.cleanup_failed
    });
    let goes_on = run.state.ending.is_none();
    let attempt = run.attempt_mut(position);
    match attempt.checkpoint.take() {
        Some(checkpoint) if was_interrupted && goes_on => {
            attempt.unchecked = true;
            (*checkpoint).into()
        }
        _ => report,
    }
}

/// An event that names the attempt, its node, its provider and how it failed.
pub(super) fn event_about(run: &Run, position: AttemptIndex, kind: EventKind) -> Event {
    let attempt = run.attempt(position);
    Event {
        attempt: Some(attempt.id.clone()),
        node: Some(attempt.node.clone()),
        provider: attempt.turn().map(|turn| turn.provider.clone()).unwrap_or_default(),
        failure: attempt.failure,
        ..kind.event()
    }
}
