//! What the scheduler hands over: rows and events to commit, then effects to send.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use remuda_common::usage::{Amount, Cap};

use super::Scheduler;
use crate::model::{
    Attempt, AttemptId, AttemptIndex, BatchKey, BatchRecord, BudgetRecord, Event, Landing, LedgerEntry,
    NodeName, NodeRecord, Parking, RunSpec, RunState, Scope, SpendKey, StepIndex, StepSpec, StepState,
};

#[derive(Default)]
pub(crate) struct Batch {
    pub runs: Vec<RunRows>,
    pub records: Records,
    pub events: Vec<Event>,
    pub effects: Vec<(NodeName, Effect)>,
    /// How long each attempt that started had been ready, for the metrics.
    pub dispatch_delays: Vec<Duration>,
}

impl Batch {
    /// Whether there is anything in it to commit.
    pub(crate) fn has_rows(&self) -> bool {
        self.records != Records::default() || !self.runs.is_empty() || !self.events.is_empty()
    }
}

/// The changed rows of one run. Each step, attempt and landing comes with its place in the run.
pub(crate) struct RunRows {
    pub spec: Arc<RunSpec>,
    pub is_new: bool,
    /// It must be loaded at start-up.
    pub open: bool,
    pub state: Option<RunState>,
    pub step_specs: Vec<(StepIndex, StepSpec)>,
    pub steps: Vec<(StepIndex, StepState)>,
    pub attempts: Vec<(AttemptIndex, Attempt)>,
    pub history: Vec<(usize, Landing)>,
    pub ledger: Vec<LedgerEntry>,
}

/// Rows that belong to no run. `None` deletes one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Records {
    pub nodes: BTreeMap<NodeName, Option<NodeRecord>>,
    pub parkings: BTreeMap<String, Option<Parking>>,
    pub budgets: BTreeMap<Scope, Option<BudgetRecord>>,
    pub batches: BTreeMap<BatchKey, Option<BatchRecord>>,
    pub spend: BTreeMap<SpendKey, Option<Amount>>,
}

/// Something to tell a node.
#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    Welcome,
    HeartbeatAck(u64),
    Assign(AttemptId),
    Cancel(AttemptId),
    Grant { attempt: AttemptId, sequence: u64, allowance: Cap, more_may_come: bool },
    ReportAck(AttemptId),
    Disconnect,
}

impl Scheduler {
    /// Rises whenever a run, a node, an account or a budget changes.
    pub(crate) fn revision(&self) -> u64 {
        self.fleet.batches_with_rows + self.fleet.nodes.updates()
    }

    pub(super) fn take_batch(&mut self) -> Batch {
        for id in mem::take(&mut self.fleet.dirty) {
            let Some(run) = self.runs.get_mut(&id) else { continue };
            self.fleet.update_pause_status(run);
            self.fleet.out.runs.extend(run.take_rows());
            if run.is_closed() {
                self.runs.remove(&id);
            }
        }
        self.fleet.batches_with_rows += u64::from(self.fleet.out.has_rows());
        mem::take(&mut self.fleet.out)
    }
}
