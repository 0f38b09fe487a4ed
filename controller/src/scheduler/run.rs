//! One run in the scheduler's memory: its stored data, which parts of that are unsaved, and indexes over its steps.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use remuda_common::content::Commits;
use remuda_common::usage::Amount;

use super::history::History;
use super::lanes::Need;
use super::merge_queue::MergeQueue;
use super::{LocalCaller, Refusal, RunRows};
use crate::model::{
    Attempt, AttemptIndex, Check, LedgerEntry, Member, Moment, NodeName, RunImage, RunSpec, RunState,
    Standing, StepIndex, StepSpec, StepState, StepStatus, has_agent, work_to_resume,
};

/// A step's stored data, and its place in the graph of prerequisites, which is rebuilt when the run is loaded.
pub(crate) struct Step {
    pub spec: StepSpec,
    pub state: StepState,
    /// How many of its prerequisites are not yet `passed`.
    pub(super) waiting_on: usize,
    pub(super) dependants: Vec<StepIndex>,
    /// Its dependants no longer wait for it. A finished step is passed only once its prerequisites are,
    /// so that ticking or skipping a step in the middle keeps the order of the rest.
    pub(super) passed: bool,
    pub(super) ready_since: Option<Moment>,
    /// The run's revision when the step or one of its attempts last changed.
    pub revision: u64,
}

/// What a node last said of a running attempt. It is never stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Progress {
    /// A `pb::Phase`, which the scheduler only passes on.
    pub phase: i32,
    pub output_bytes: u64,
    pub tool_calls: u64,
}

/// A piece of a run's work that could start now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ready {
    Step(StepIndex),
    /// The next merge from the run's merge queue.
    Merge,
}

impl Ready {
    pub(super) fn step(self) -> Option<StepIndex> {
        match self {
            Self::Step(index) => Some(index),
            Self::Merge => None,
        }
    }
}

pub(crate) struct Run {
    pub spec: Arc<RunSpec>,
    pub state: RunState,
    steps: Vec<Step>,
    attempts: Vec<Attempt>,
    /// The attempts that are on nodes.
    pub running: BTreeMap<AttemptIndex, Progress>,
    pub history: History,
    /// Steps that an earlier run finished, and that may still have to be ticked in this run's plan file.
    pub carried_ticks: Vec<StepIndex>,
    /// The bindings and environment of the local command that follows this run, if any.
    pub caller: Option<LocalCaller>,

    /// Work that could start now, by the lane that it waits in.
    pub(super) ready: BTreeMap<Arc<Need>, BTreeSet<Ready>>,
    /// The run's place in the queue of each lane in which it waits.
    pub(super) tickets: BTreeMap<Arc<Need>, u64>,
    /// Steps whose wait ends by itself: they wait to retry, or for a path that another step is writing.
    pub(super) delayed: BTreeSet<StepIndex>,
    /// Steps that wait for a person.
    pub(super) stuck: BTreeSet<StepIndex>,
    pub(super) failed: BTreeSet<StepIndex>,
    /// How many steps are pending, awaiting approval, running or merging.
    pub(super) open_steps: usize,
    pub(super) running_turns: u32,
    /// How many attempts were on a node whose lease ran out. A late report of one can still change the run's spend.
    pub(super) lost_attempts: usize,
    /// The unspent allowances of its attempts that are on nodes.
    pub(super) reserved: Amount,
    /// What is left of the run's budget is reserved for its running turns, so no further turn starts for now.
    pub(super) throttled: bool,
    pub(super) merge_queue: MergeQueue,
    /// The node most likely to have the head already.
    pub(super) last_node: Option<NodeName>,
    /// How many steps it counts for against its project's `max_queued_steps`.
    pub(super) admitted_steps: usize,

    unsaved: Unsaved,
    /// Rises with every change to a step, so that a reader can be sent only what is new. It is not stored.
    revision: u64,
}

/// What has changed since the run's rows were last taken.
#[derive(Default)]
struct Unsaved {
    /// The state as the store has it, and whether it has the run as open. `None` until it is first written.
    stored_state: Option<(RunState, bool)>,
    stored_steps: usize,
    steps: BTreeSet<StepIndex>,
    attempts: BTreeSet<AttemptIndex>,
}

impl Run {
    /// A run that the store does not have yet.
    pub(super) fn submitted(mut image: RunImage) -> Self {
        let history = mem::take(&mut image.history);
        let mut run = Self::stored(image);
        run.unsaved = Unsaved { steps: run.indexes().collect(), ..Unsaved::default() };
        history.into_iter().for_each(|landing| run.history.push(landing));
        run
    }

    /// A run that the store has. Its steps are in no lane until the scheduler adopts it.
    pub(crate) fn stored(image: RunImage) -> Self {
        let RunImage { spec, state, steps, attempts, history } = image;
        let with = |standing: Standing| {
            (0..).map(AttemptIndex).zip(&attempts).filter(move |(_, attempt)| attempt.standing == standing)
        };
        let on_nodes = || with(Standing::Running).chain(with(Standing::Stopping));
        let mut run = Self {
            spec: Arc::new(spec),
            state: RunState { step_count: 0, finished_steps: 0, ..state },
            steps: Vec::with_capacity(steps.len()),
            running: on_nodes().map(|(position, _)| (position, Progress::default())).collect(),
            history: History::stored(&history),
            carried_ticks: Vec::new(),
            caller: None,
            ready: BTreeMap::new(),
            tickets: BTreeMap::new(),
            delayed: BTreeSet::new(),
            stuck: BTreeSet::new(),
            failed: BTreeSet::new(),
            open_steps: 0,
            running_turns: on_nodes().filter(|(_, attempt)| attempt.turn().is_some()).count() as u32,
            lost_attempts: with(Standing::Lost).count(),
            reserved: attempts.iter().map(Attempt::reserved).sum(),
            throttled: false,
            merge_queue: MergeQueue::stored(&attempts),
            last_node: None,
            admitted_steps: steps.len(),
            unsaved: Unsaved { stored_steps: steps.len(), ..Unsaved::default() },
            revision: 0,
            attempts,
        };
        run.append_steps(steps);
        run.unsaved.stored_state = Some((run.state.clone(), true));
        run
    }

    /// Adds steps whose prerequisites are among them or already here.
    pub(super) fn append_steps(&mut self, steps: Vec<(StepSpec, StepState)>) {
        let first = self.steps.len();
        for (spec, state) in steps {
            let index = StepIndex(self.steps.len());
            self.state.step_count += u32::from(!spec.task.is_chore());
            if state.carried && spec.tick.is_some() {
                self.carried_ticks.push(index);
            }
            self.steps.push(Step {
                spec,
                state,
                waiting_on: 0,
                dependants: Vec::new(),
                passed: false,
                ready_since: None,
                revision: 0,
            });
            self.revise(index);
            self.count(index);
        }
        for index in StepIndex::range(first..self.steps.len()) {
            for prerequisite in self.steps[index.0].spec.prerequisites().collect::<BTreeSet<_>>() {
                if let Some(earlier) = self.steps.get_mut(prerequisite.0).filter(|earlier| !earlier.passed) {
                    earlier.dependants.push(index);
                    self.steps[index.0].waiting_on += 1;
                }
            }
        }
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub(crate) fn attempts(&self) -> &[Attempt] {
        &self.attempts
    }

    pub(crate) fn step(&self, index: StepIndex) -> &Step {
        &self.steps[index.0]
    }

    pub(crate) fn attempt(&self, position: AttemptIndex) -> &Attempt {
        &self.attempts[position.0]
    }

    /// The indexes of all the steps that the run has now.
    pub(crate) fn indexes(&self) -> impl Iterator<Item = StepIndex> + use<> {
        StepIndex::range(0..self.steps.len())
    }

    /// The position that its next attempt will have.
    pub(super) fn next_position(&self) -> AttemptIndex {
        AttemptIndex(self.attempts.len())
    }

    /// Some attempt of it is on a node.
    pub(crate) fn is_working(&self) -> bool {
        !self.running.is_empty()
    }

    /// The positions of the attempts on nodes. It is a copy, so that the caller may change the run meanwhile.
    pub(super) fn running_positions(&self) -> Vec<AttemptIndex> {
        self.running.keys().copied().collect()
    }

    pub(crate) fn step_index(&self, id: &str) -> Result<StepIndex, Refusal> {
        self.steps.iter().position(|step| step.spec.id == id).map(StepIndex).ok_or_else(|| {
            let run = &self.spec.id;
            Refusal::NotFound(format!("run {run} has no step {id:?}; `remuda status {run}` lists its steps"))
        })
    }

    /// The names, as the submitter gave them, of the providers that may take a step.
    pub(super) fn pool_of(&self, index: StepIndex) -> &[String] {
        let Step { spec, state, .. } = &self.steps[index.0];
        match &state.guidance.provider {
            _ if spec.task.is_chore() || state.guidance.checks_only => &[],
            Some(chosen) => std::slice::from_ref(&chosen.name),
            None => spec.pool.as_ref().unwrap_or(&self.spec.options.pool),
        }
    }

    /// What a name in the step's pool stands for.
    pub(super) fn member(&self, index: StepIndex, name: &str) -> Option<&Member> {
        let chosen = self.steps[index.0].state.guidance.provider.as_ref();
        chosen.map(|chosen| &chosen.member).or_else(|| self.spec.options.members.get(name))
    }

    pub(crate) fn has_agent_for(&self, index: StepIndex) -> bool {
        has_agent(&self.spec, &self.steps[index.0].spec, &self.steps[index.0].state)
    }

    /// The attempt whose checked work the step waits to have signed off.
    pub(crate) fn work_to_sign_off(&self, index: StepIndex) -> Option<AttemptIndex> {
        let state = &self.steps[index.0].state;
        let last = state.attempts.last().filter(|&&position| self.attempts[position.0].awaits_sign_off());
        last.copied().filter(|_| state.status == StepStatus::AwaitingApproval)
    }

    /// The question that the step waits to have answered.
    pub(crate) fn open_question(&self, index: StepIndex) -> Option<&str> {
        let state = &self.steps[index.0].state;
        state.guidance.question.as_deref().filter(|_| state.status == StepStatus::Pending)
    }

    /// The steps that wait for an approval, a sign-off, an answer, a budget or an operator.
    pub(crate) fn waiting_for_people(&self) -> impl Iterator<Item = StepIndex> {
        self.stuck.iter().copied()
    }

    pub(crate) fn waits_for_a_person(&self, index: StepIndex) -> bool {
        self.stuck.contains(&index)
    }

    pub(crate) fn failed_steps(&self) -> impl Iterator<Item = StepIndex> {
        self.failed.iter().copied()
    }

    pub(crate) fn attempts_of(&self, index: StepIndex) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.steps[index.0].state.attempts.iter().map(|&position| &self.attempts[position.0])
    }

    /// The step's own checks that still count.
    pub(crate) fn checks_of(&self, index: StepIndex) -> impl Iterator<Item = &Check> {
        self.steps[index.0].spec.checks.iter().filter(|check| !self.state.lapsed_checks.contains(check))
    }

    /// The saved commits that the step's next turn starts from, if any.
    pub(crate) fn work_to_resume(&self, index: StepIndex) -> Option<&Commits> {
        let Step { spec, state, .. } = &self.steps[index.0];
        work_to_resume(&self.spec, spec, state, &self.attempts)
    }

    pub(super) fn spent_on(&self, index: StepIndex) -> Amount {
        self.attempts_of(index).map(|attempt| attempt.usage.charge()).sum()
    }

    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    fn revise(&mut self, index: StepIndex) {
        self.revision += 1;
        self.steps[index.0].revision = self.revision;
    }

    pub(super) fn state_mut(&mut self, index: StepIndex) -> &mut StepState {
        self.unsaved.steps.insert(index);
        self.revise(index);
        &mut self.steps[index.0].state
    }

    /// For the parts of a step that are not stored.
    pub(super) fn graph_mut(&mut self, index: StepIndex) -> &mut Step {
        &mut self.steps[index.0]
    }

    pub(super) fn attempt_mut(&mut self, position: AttemptIndex) -> &mut Attempt {
        self.unsaved.attempts.insert(position);
        for index in self.attempts[position.0].steps.clone() {
            self.revise(index);
        }
        &mut self.attempts[position.0]
    }

    pub(super) fn push_attempt(&mut self, attempt: Attempt) {
        self.unsaved.attempts.insert(self.next_position());
        self.attempts.push(attempt);
    }

    /// Sets a step's status and updates the run's totals, and nothing else. Other code calls `Fleet::set_status`.
    pub(super) fn set_status(&mut self, index: StepIndex, status: StepStatus) {
        self.uncount(index);
        self.state_mut(index).status = status;
        self.count(index);
    }

    /// Adds a step to the totals, under its present status.
    fn count(&mut self, index: StepIndex) {
        let Step { spec, state, .. } = &self.steps[index.0];
        self.open_steps += usize::from(state.status.is_open());
        self.state.finished_steps += u32::from(state.status.is_finished() && !spec.task.is_chore());
        if state.status == StepStatus::Failed {
            self.failed.insert(index);
        }
    }

    fn uncount(&mut self, index: StepIndex) {
        let Step { spec, state, .. } = &self.steps[index.0];
        self.open_steps -= usize::from(state.status.is_open());
        self.state.finished_steps -= u32::from(state.status.is_finished() && !spec.task.is_chore());
        self.failed.remove(&index);
    }

    /// It has ended and no node can add to its spend, so it need not stay in memory.
    pub(super) fn is_closed(&self) -> bool {
        self.state.status.has_ended() && self.lost_attempts == 0
    }

    /// The rows that have changed since this was last called.
    pub(super) fn take_rows(&mut self) -> Option<RunRows> {
        let open = !self.is_closed();
        let stored = self.unsaved.stored_state.as_ref();
        let state_changed = stored.is_none_or(|(state, was_open)| *state != self.state || *was_open != open);
        let new_steps = StepIndex::range(self.unsaved.stored_steps..self.steps.len());
        self.unsaved.stored_steps = self.steps.len();
        let mut steps = mem::take(&mut self.unsaved.steps);
        steps.extend(new_steps.clone());
        let attempts = mem::take(&mut self.unsaved.attempts);
        if !state_changed && steps.is_empty() && attempts.is_empty() {
            return None;
        }
        let rows = RunRows {
            spec: self.spec.clone(),
            is_new: stored.is_none(),
            open,
            state: state_changed.then(|| self.state.clone()),
            step_specs: new_steps.map(|index| (index, self.steps[index.0].spec.clone())).collect(),
            steps: steps.into_iter().map(|index| (index, self.steps[index.0].state.clone())).collect(),
            ledger: attempts.iter().filter_map(|&position| self.ledger_entry(position)).collect(),
            attempts: attempts
                .into_iter()
                .map(|position| (position, self.attempts[position.0].clone()))
                .collect(),
            history: self.history.take_unsaved(),
        };
        if state_changed {
            self.unsaved.stored_state = Some((self.state.clone(), open));
        }
        Some(rows)
    }

    fn ledger_entry(&self, position: AttemptIndex) -> Option<LedgerEntry> {
        let attempt = &self.attempts[position.0];
        if attempt.ended.is_none() || attempt.booked.is_empty() {
            return None;
        }
        self.charge_of(position)
    }

    /// What an attempt has been charged so far, if it has a turn.
    pub(super) fn charge_of(&self, position: AttemptIndex) -> Option<LedgerEntry> {
        let attempt = &self.attempts[position.0];
        let turn = attempt.turn()?;
        Some(LedgerEntry {
            attempt: attempt.id.clone(),
            started: attempt.started,
            project: self.spec.project.clone(),
            run: self.spec.id.clone(),
            steps: self.step_ids(attempt),
            node: attempt.node.clone(),
            provider: turn.binding.clone(),
            account: turn.account.clone(),
            usage: attempt.usage.clone(),
        })
    }

    pub(crate) fn step_ids(&self, attempt: &Attempt) -> Vec<String> {
        attempt.steps.iter().map(|&index| self.steps[index.0].spec.id.clone()).collect()
    }
}
