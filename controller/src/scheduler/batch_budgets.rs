//! The budgets that the runs of a batch share. A batch's spend is counted even while it has no cap, so that one
//! which is set later counts all of it.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::usage::{Amount, Cap};

use super::{BudgetView, Fleet, Refusal, Scheduler};
use crate::model::{Alert, BatchKey, BatchRecord, BudgetTarget, Day, RunSpec};

/// A batch with no unfinished run is forgotten this long after it last spent or had its budget set.
const KEPT_DAYS: u64 = 31;
/// Past this many batches, a new one gets no budget.
const MAX_BATCHES: usize = 100_000;

#[derive(Default)]
pub(super) struct BatchBudgets(BTreeMap<BatchKey, BatchBudget>);

#[derive(Default)]
struct BatchBudget {
    record: BatchRecord,
    reserved: Amount,
}

impl BatchBudget {
    fn view(&self, key: &BatchKey) -> BudgetView {
        BudgetView {
            target: BudgetTarget::Batch(key.clone()),
            project: Some(key.project.clone()),
            cap: self.record.cap,
            is_hard: self.record.is_hard,
            spent: self.record.spent,
            reserved: self.reserved,
            resets: None,
        }
    }
}

impl BatchBudgets {
    pub(super) fn stored(records: BTreeMap<BatchKey, Option<BatchRecord>>) -> Self {
        let open = |(key, record): (_, Option<_>)| {
            Some((key, BatchBudget { record: record?, reserved: Amount::ZERO }))
        };
        Self(records.into_iter().filter_map(open).collect())
    }

    pub(super) fn capped(&self) -> impl Iterator<Item = BudgetView> {
        self.0.iter().filter(|(_, budget)| budget.record.cap.is_set()).map(|(key, budget)| budget.view(key))
    }

    pub(super) fn over(&self, run: &RunSpec) -> Option<BudgetView> {
        let (key, budget) = self.0.get_key_value(&run.batch_key()?)?;
        budget.record.cap.is_set().then(|| budget.view(key))
    }

    /// Replaces the reservation of one of the run's attempts.
    pub(super) fn reserve(&mut self, run: &RunSpec, before: Amount, after: Amount) {
        if let Some(key) = run.batch_key() {
            let budget = self.0.entry(key).or_default();
            budget.reserved = budget.reserved + after - before;
        }
    }
}

impl Fleet {
    fn change_batch(&mut self, key: &BatchKey, change: impl FnOnce(&mut BatchRecord)) -> BudgetView {
        let budget = self.batch_budgets.0.entry(key.clone()).or_default();
        change(&mut budget.record);
        budget.record.last_change = Day::of(self.now);
        self.out.records.batches.insert(key.clone(), Some(budget.record.clone()));
        budget.view(key)
    }

    /// Replaces the charge of one of the run's attempts.
    pub(super) fn charge_batch(&mut self, run: &RunSpec, before: Amount, after: Amount) {
        if before != after
            && let Some(key) = run.batch_key()
        {
            self.change_batch(&key, |record| record.spent = record.spent + after - before);
        }
    }

    /// A cap that is not set removes the budget.
    pub(super) fn set_batch_budget(
        &mut self,
        key: &BatchKey,
        cap: Cap,
        is_hard: Option<bool>,
    ) -> Result<BudgetView, Refusal> {
        if self.batch_budgets.0.len() >= MAX_BATCHES && !self.batch_budgets.0.contains_key(key) {
            return Err(Refusal::Full(format!(
                "there have been {MAX_BATCHES} batches in {KEPT_DAYS} days; use one of them again"
            )));
        }
        Ok(self.change_batch(key, |record| {
            record.cap = cap;
            record.is_hard = cap.is_set() && is_hard.unwrap_or(record.is_hard);
            record.alert = Alert::None;
        }))
    }

    /// False when the budget has already got that far.
    pub(super) fn raise_batch_alert(&mut self, key: &BatchKey, alert: Alert) -> bool {
        let is_new = self.batch_budgets.0.get(key).is_some_and(|budget| alert > budget.record.alert);
        if is_new {
            self.change_batch(key, |record| record.alert = alert);
        }
        is_new
    }
}

impl Scheduler {
    pub(super) fn forget_old_batches(&mut self) {
        let in_use: BTreeSet<_> = self.runs.values().filter_map(|run| run.spec.batch_key()).collect();
        let today = Day::of(self.fleet.now);
        let is_old = |key: &BatchKey, budget: &mut BatchBudget| {
            budget.record.last_change.0 + KEPT_DAYS < today.0 && !in_use.contains(key)
        };
        for (key, _) in self.fleet.batch_budgets.0.extract_if(.., is_old) {
            self.fleet.out.records.batches.insert(key, None);
        }
    }
}
