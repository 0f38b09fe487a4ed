//! A run in memory: its rows, and the indexes that spare every command a scan of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;

use remuda_common::binding::SHELL;
use remuda_common::content::Commits;
use remuda_common::usage::Amount;

use super::lanes::Need;
use super::{LocalCaller, Refusal, RunRows};
use crate::model::{
    Attempt, Check, Landing, LedgerEntry, Moment, NodeName, RunImage, RunSpec, RunState, Standing, StepSpec,
    StepState, StepStatus, Work, work_to_resume,
};

pub(crate) struct Step {
    pub spec: StepSpec,
    pub state: StepState,
    /// Prerequisites that have not let it go yet.
    pub(super) waiting_on: usize,
    pub(super) dependants: Vec<usize>,
    /// It has let its dependants go. A finished step does so only when its own prerequisites have,
    /// so that ticking or skipping a step in the middle keeps the order of the rest.
    pub(super) passed: bool,
    pub(super) ready_since: Option<Moment>,
}

/// The latest word on a running attempt. It is never stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Progress {
    /// The API's number, which the core does not read.
    pub phase: i32,
    pub output_bytes: u64,
    pub tool_calls: u64,
}

pub(crate) struct Run {
    pub spec: Arc<RunSpec>,
    pub state: RunState,
    steps: Vec<Step>,
    attempts: Vec<Attempt>,
    /// The attempts that are on nodes.
    pub running: BTreeMap<usize, Progress>,
    /// Digests of the bundles that lead to the head.
    pub history_blobs: BTreeSet<String>,
    /// Steps of earlier runs that have boxes to tick.
    pub carried_ticks: Vec<usize>,
    /// Each head so far, and how many moves of the history lead to it.
    pub history_tips: BTreeMap<String, usize>,
    history_length: usize,
    pub caller: Option<LocalCaller>,

    /// Work that could start now, by the lane that it waits in.
    pub(super) ready: BTreeMap<Arc<Need>, BTreeSet<usize>>,
    /// Its places in the lanes' queues.
    pub(super) tickets: BTreeMap<Arc<Need>, u64>,
    /// Held steps that go on by themselves.
    pub(super) resting: BTreeSet<usize>,
    /// Steps that wait for a person.
    pub(super) stuck: BTreeSet<usize>,
    pub(super) failed: BTreeSet<usize>,
    pub(super) open_steps: usize,
    pub(super) running_turns: u32,
    pub(super) lost_attempts: usize,
    pub(super) reserved: Amount,
    /// Its own budget is promised to its running turns, so nothing starts until one reports.
    pub(super) throttled: bool,
    /// Checked attempts whose commits have yet to land.
    pub(super) merge_queue: VecDeque<usize>,
    /// A merge is on a node.
    pub(super) merging: bool,
    pub(super) merge_failures: u32,
    pub(super) merge_not_before: Moment,
    /// The node most likely to have the head already.
    pub(super) last_node: Option<NodeName>,
    /// What it counts for against its project's limit.
    pub(super) admitted_steps: usize,

    unsaved: Unsaved,
}

/// What has changed since the run's rows were last taken.
#[derive(Default)]
struct Unsaved {
    /// The state as the store has it, and whether it has the run as open. `None` until it is first written.
    stored_state: Option<(RunState, bool)>,
    stored_steps: usize,
    steps: BTreeSet<usize>,
    attempts: BTreeSet<usize>,
    history: Vec<Landing>,
}

impl Run {
    /// A run that the store does not have yet.
    pub(super) fn submitted(mut image: RunImage) -> Self {
        let history = mem::take(&mut image.history);
        let mut run = Self::stored(image);
        run.unsaved = Unsaved { steps: (0..run.steps.len()).collect(), ..Unsaved::default() };
        history.into_iter().for_each(|landing| run.push_history(landing));
        run
    }

    /// A run that the store has. Its steps are in no lane until the scheduler adopts it.
    pub(crate) fn stored(image: RunImage) -> Self {
        let RunImage { spec, state, steps, attempts, history } = image;
        let with =
            |standing: Standing| attempts.iter().enumerate().filter(move |(_, a)| a.standing == standing);
        let bundles = history.iter().filter_map(|landing| landing.commits.bundle.blob());
        let on_nodes = || with(Standing::Running).chain(with(Standing::Stopping));
        let mut run = Self {
            spec: Arc::new(spec),
            state: RunState { step_count: 0, finished_steps: 0, ..state },
            steps: Vec::with_capacity(steps.len()),
            running: on_nodes().map(|(position, _)| (position, Progress::default())).collect(),
            history_blobs: bundles.map(|blob| blob.sha256.clone()).collect(),
            carried_ticks: Vec::new(),
            history_tips: history.iter().map(|landing| landing.commits.tip.clone()).zip(1..).collect(),
            history_length: history.len(),
            caller: None,
            ready: BTreeMap::new(),
            tickets: BTreeMap::new(),
            resting: BTreeSet::new(),
            stuck: BTreeSet::new(),
            failed: BTreeSet::new(),
            open_steps: 0,
            running_turns: on_nodes().filter(|(_, attempt)| attempt.turn().is_some()).count() as u32,
            lost_attempts: with(Standing::Lost).count(),
            reserved: attempts.iter().map(Attempt::reserved).sum(),
            throttled: false,
            merge_queue: with(Standing::Merging).map(|(position, _)| position).collect(),
            merging: on_nodes().any(|(_, attempt)| matches!(attempt.work, Work::Merge(_))),
            merge_failures: 0,
            merge_not_before: Moment::default(),
            last_node: None,
            admitted_steps: steps.len(),
            unsaved: Unsaved { stored_steps: steps.len(), ..Unsaved::default() },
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
            let index = self.steps.len();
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
            });
            self.count(index);
        }
        for index in first..self.steps.len() {
            for prerequisite in self.steps[index].spec.prerequisites().collect::<BTreeSet<_>>() {
                if let Some(earlier) = self.steps.get_mut(prerequisite).filter(|earlier| !earlier.passed) {
                    earlier.dependants.push(index);
                    self.steps[index].waiting_on += 1;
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

    /// Some attempt of it is on a node.
    pub(crate) fn is_working(&self) -> bool {
        !self.running.is_empty()
    }

    /// A copy, so that the attempts can be changed one by one.
    pub(super) fn running_positions(&self) -> Vec<usize> {
        self.running.keys().copied().collect()
    }

    pub(super) fn step_index(&self, id: &str) -> Result<usize, Refusal> {
        self.steps.iter().position(|step| step.spec.id == id).ok_or_else(|| {
            let run = &self.spec.id;
            Refusal::NotFound(format!("run {run} has no step {id:?}; `remuda status {run}` lists its steps"))
        })
    }

    /// The names, as the submitter gave them, of the providers that may take a step.
    pub(super) fn pool_of(&self, index: usize) -> &[String] {
        let step = &self.steps[index].spec;
        if step.task.is_chore() { &[] } else { step.pool.as_ref().unwrap_or(&self.spec.options.pool) }
    }

    pub(super) fn has_agent_for(&self, index: usize) -> bool {
        let members = self.pool_of(index).iter().filter_map(|name| self.spec.options.members.get(name));
        members
            .map(|member| member.settings.kind.as_ref().unwrap_or(&member.binding))
            .any(|kind| kind != SHELL)
    }

    pub(crate) fn attempts_of(&self, index: usize) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.steps[index].state.attempts.iter().map(|&position| &self.attempts[position])
    }

    /// The step's own checks that still count.
    pub(crate) fn checks_of(&self, index: usize) -> impl Iterator<Item = &Check> {
        self.steps[index].spec.checks.iter().filter(|check| !self.state.lapsed_checks.contains(check))
    }

    /// The saved commits that the step's next turn starts from, if any.
    pub(crate) fn work_to_resume(&self, index: usize) -> Option<&Commits> {
        let Step { spec, state, .. } = &self.steps[index];
        work_to_resume(&self.spec, spec, state, &self.attempts)
    }

    pub(super) fn spent_on(&self, index: usize) -> Amount {
        self.attempts_of(index).map(|attempt| attempt.usage.charge()).sum()
    }

    pub(super) fn state_mut(&mut self, index: usize) -> &mut StepState {
        self.unsaved.steps.insert(index);
        &mut self.steps[index].state
    }

    /// For the parts of a step that are not stored.
    pub(super) fn graph_mut(&mut self, index: usize) -> &mut Step {
        &mut self.steps[index]
    }

    pub(super) fn attempt_mut(&mut self, position: usize) -> &mut Attempt {
        self.unsaved.attempts.insert(position);
        &mut self.attempts[position]
    }

    pub(super) fn push_attempt(&mut self, attempt: Attempt) {
        self.unsaved.attempts.insert(self.attempts.len());
        self.attempts.push(attempt);
    }

    pub(super) fn push_history(&mut self, landing: Landing) {
        self.history_blobs.extend(landing.commits.bundle.blob().map(|blob| blob.sha256.clone()));
        self.history_tips
            .insert(landing.commits.tip.clone(), self.history_length + self.unsaved.history.len() + 1);
        self.unsaved.history.push(landing);
    }

    /// Keeps the totals in step. Everything else that follows a change is the fleet's to do.
    pub(super) fn set_status(&mut self, index: usize, status: StepStatus) {
        self.uncount(index);
        self.state_mut(index).status = status;
        self.count(index);
    }

    /// Adds a step to the totals, under its present status.
    fn count(&mut self, index: usize) {
        let Step { spec, state, .. } = &self.steps[index];
        self.open_steps += usize::from(state.status.is_open());
        self.state.finished_steps += u32::from(state.status.is_finished() && !spec.task.is_chore());
        if state.status == StepStatus::Failed {
            self.failed.insert(index);
        }
    }

    fn uncount(&mut self, index: usize) {
        let Step { spec, state, .. } = &self.steps[index];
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
        let new_steps = self.unsaved.stored_steps..self.steps.len();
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
            step_specs: new_steps.map(|index| (index, self.steps[index].spec.clone())).collect(),
            steps: steps.into_iter().map(|index| (index, self.steps[index].state.clone())).collect(),
            ledger: attempts.iter().filter_map(|&position| self.ledger_entry(position)).collect(),
            attempts: attempts
                .into_iter()
                .map(|position| (position, self.attempts[position].clone()))
                .collect(),
            history: (self.history_length..).zip(mem::take(&mut self.unsaved.history)).collect(),
        };
        self.history_length += rows.history.len();
        if state_changed {
            self.unsaved.stored_state = Some((self.state.clone(), open));
        }
        Some(rows)
    }

    fn ledger_entry(&self, position: usize) -> Option<LedgerEntry> {
        let attempt = &self.attempts[position];
        let turn = attempt.turn().filter(|_| attempt.ended.is_some() && !attempt.booked.is_empty())?;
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
        attempt.steps.iter().map(|&index| self.steps[index].spec.id.clone()).collect()
    }
}
