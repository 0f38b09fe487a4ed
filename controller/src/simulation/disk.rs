//! A store in memory, which takes the scheduler's batches as the databases do.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::usage::Amount;
use remuda_proto::v1 as pb;

use crate::model::{AttemptId, LedgerEntry, Moment, RunId, RunImage, RunSpec, StepState};
use crate::scheduler::{Batch, Policy, Records, Run, RunRows, Scheduler};
use crate::view;

/// What has been committed. A test in `store` holds it to what the databases do with the same batches.
#[derive(Default)]
pub struct Disk {
    epoch: u64,
    records: Records,
    runs: BTreeMap<RunId, RunImage>,
    open: BTreeSet<RunId>,
    ledger: BTreeMap<AttemptId, LedgerEntry>,
    pub events: Vec<pb::Event>,
}

/// Replaces rows by position, or adds them at the end.
fn put<T>(stored: &mut Vec<T>, rows: impl Iterator<Item = (usize, T)>) {
    for (position, row) in rows {
        match stored.get_mut(position) {
            Some(stored) => *stored = row,
            None => stored.push(row),
        }
    }
}

fn put_records<K: Clone + Ord, V: Clone>(stored: &mut BTreeMap<K, Option<V>>, rows: &BTreeMap<K, Option<V>>) {
    for (key, body) in rows {
        match body {
            Some(_) => stored.insert(key.clone(), body.clone()),
            None => stored.remove(key),
        };
    }
}

impl Disk {
    /// Counts the leaders so far. A real store refuses the commits of all but the latest.
    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn apply(&mut self, batch: &Batch) {
        batch.runs.iter().for_each(|rows| self.apply_run(rows));
        let Records { nodes, parkings, budgets, batches, spend } = &batch.records;
        put_records(&mut self.records.nodes, nodes);
        put_records(&mut self.records.parkings, parkings);
        put_records(&mut self.records.budgets, budgets);
        put_records(&mut self.records.batches, batches);
        put_records(&mut self.records.spend, spend);
        self.events.extend(batch.events.iter().map(pb::Event::from));
    }

    fn apply_run(&mut self, rows: &RunRows) {
        let RunRows { spec, is_new, open, state, step_specs, steps, attempts, history, ledger } = rows;
        let image = self.runs.entry(spec.id.clone()).or_default();
        if *is_new {
            image.spec = RunSpec::clone(spec);
        }
        if let Some(state) = state {
            image.state = state.clone();
            if *open {
                self.open.insert(spec.id.clone());
            } else {
                self.open.remove(&spec.id);
            }
        }
        image.steps.extend(step_specs.iter().map(|(_, spec)| (spec.clone(), StepState::default())));
        for (index, state) in steps {
            image.steps[index.0].1 = state.clone();
        }
        put(&mut image.attempts, attempts.iter().map(|(position, attempt)| (position.0, attempt.clone())));
        put(&mut image.history, history.iter().cloned());
        self.ledger.extend(ledger.iter().map(|entry| (entry.attempt.clone(), entry.clone())));
    }

    /// As `Store::load`.
    pub(crate) fn load(&self) -> (Records, Vec<RunImage>, u64) {
        let open = self.open.iter().map(|id| self.runs[id].clone()).collect();
        (self.records.clone(), open, self.events.last().map_or(0, |event| event.sequence))
    }

    pub(crate) fn restore(&mut self, policy: Policy, now: Moment) -> Scheduler {
        self.epoch += 1;
        let (records, runs, last_event) = self.load();
        Scheduler::restore(policy, now, records, runs, last_event)
    }

    #[cfg(test)]
    pub(crate) fn image(&self, id: &str) -> &RunImage {
        &self.runs[id]
    }

    #[cfg(test)]
    pub(crate) fn ledger(&self) -> Vec<LedgerEntry> {
        self.ledger.values().cloned().collect()
    }

    /// The run of a plan whose id sorts last.
    pub(super) fn latest_image_of(&self, plan: &str) -> Option<&RunImage> {
        self.runs.values().rfind(|image| image.spec.series_key() == Some(plan))
    }

    pub fn latest_run_of(&self, plan: &str) -> Option<pb::Run> {
        self.latest_image_of(plan).map(|image| view::run(&image.spec, &image.state))
    }

    pub fn runs(&self) -> Vec<pb::Run> {
        self.runs.values().map(|image| view::run(&image.spec, &image.state)).collect()
    }

    pub fn steps(&self, run: &str) -> Vec<pb::Step> {
        let run = Run::stored(self.runs[run].clone());
        run.indexes().map(|index| view::step(&run, index, None, true)).collect()
    }

    /// Whether the store still has an attempt as running on its node.
    pub fn awaits(&self, attempt: &str) -> bool {
        let mut attempts =
            self.runs.get(&AttemptId::from(attempt).run()).into_iter().flat_map(|image| &image.attempts);
        attempts.any(|stored| *stored.id == *attempt && stored.standing.is_on_node())
    }

    /// The ledger's total, and that of the daily spend that budgets are counted from.
    pub fn totals(&self) -> [Amount; 2] {
        let ledger = self.ledger.values().map(|entry| entry.usage.charge()).sum();
        [ledger, self.records.spend.values().flatten().copied().sum()]
    }
}
