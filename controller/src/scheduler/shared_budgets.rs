//! The operator's budgets, which runs share, and the daily spend that they are counted from.

use std::collections::BTreeMap;

use remuda_common::usage::{Amount, Cap};

use super::holds::Release;
use super::{BudgetView, Fleet, Scheduler, Timer};
use crate::model::{Alert, BudgetRecord, BudgetTarget, Day, Scope, SpendKey};

#[derive(Default)]
pub(super) struct SharedBudgets {
    by_scope: BTreeMap<Scope, Budget>,
    spend: BTreeMap<SpendKey, Amount>,
    /// By project and provider, so that a new budget knows what is already promised.
    pub reserved: BTreeMap<(String, String), Amount>,
    /// The budgets that the configuration file makes hard.
    configured_hard: Vec<Scope>,
}

#[derive(Default)]
struct Budget {
    record: BudgetRecord,
    is_hard: bool,
    /// In its current period.
    spent: Amount,
    reserved: Amount,
}

impl Budget {
    fn view(&self, scope: &Scope) -> BudgetView {
        let (_, next_period) = self.record.period_start.period(scope.period);
        BudgetView {
            target: BudgetTarget::Shared(scope.clone()),
            project: scope.project.clone(),
            cap: self.record.cap,
            is_hard: self.is_hard,
            spent: self.spent,
            reserved: self.reserved,
            resets: next_period.map(Day::start),
        }
    }
}

impl SharedBudgets {
    /// A configured budget that an operator has removed keeps its record, with no cap.
    fn capped(&self) -> impl Iterator<Item = (&Scope, &Budget)> {
        self.by_scope.iter().filter(|(_, budget)| budget.record.cap.is_set())
    }

    pub(super) fn over(&self, project: &str, provider: &str) -> impl Iterator<Item = BudgetView> {
        let covering = self.capped().filter(|(scope, _)| scope.covers(project, provider));
        covering.map(|(scope, budget)| budget.view(scope))
    }

    fn record(&self, scope: &Scope) -> Option<&BudgetRecord> {
        self.by_scope.get(scope).map(|budget| &budget.record)
    }

    /// Replaces an attempt's reservation.
    pub(super) fn reserve(&mut self, project: &str, provider: &str, before: Amount, after: Amount) {
        if before == after {
            return;
        }
        let total = self.reserved.entry((project.to_owned(), provider.to_owned())).or_default();
        *total = *total + after - before;
        for (scope, budget) in &mut self.by_scope {
            if scope.covers(project, provider) {
                budget.reserved = budget.reserved + after - before;
            }
        }
    }

    /// Counts a budget's current period from the records of spend.
    fn open(&mut self, scope: &Scope, mut record: BudgetRecord, today: Day) {
        let (start, _) = today.period(scope.period);
        if record.period_start != start {
            record.period_start = start;
            record.alert = Alert::None;
        }
        let days = self.spend.range(SpendKey { day: start, ..SpendKey::default() }..);
        let spent = days.filter(|(key, _)| scope.covers(&key.project, &key.provider));
        let reserved =
            self.reserved.iter().filter(|((project, provider), _)| scope.covers(project, provider));
        let budget = Budget {
            is_hard: record.is_hard || self.configured_hard.contains(scope),
            record,
            spent: spent.map(|(_, amount)| *amount).sum(),
            reserved: reserved.map(|(_, amount)| *amount).sum(),
        };
        self.by_scope.insert(scope.clone(), budget);
    }
}

impl Scheduler {
    pub(crate) fn shared_budgets(&self) -> impl Iterator<Item = BudgetView> {
        self.fleet.budgets.capped().map(|(scope, budget)| budget.view(scope))
    }

    pub(crate) fn spend_from(&self, first: SpendKey) -> impl Iterator<Item = (&SpendKey, &Amount)> {
        self.fleet.budgets.spend.range(first..)
    }
}

impl Fleet {
    /// A cap that is not set removes the budget.
    pub(super) fn set_shared_budget(&mut self, scope: &Scope, cap: Cap, is_hard: Option<bool>) -> BudgetView {
        let was_hard = self.budgets.record(scope).is_some_and(|record| record.is_hard);
        let configured = self.budgets.record(scope).and_then(|record| record.configured);
        if cap.is_set() || configured.is_some() {
            let is_hard = cap.is_set() && is_hard.unwrap_or(was_hard);
            let record = BudgetRecord { cap, configured, is_hard, ..BudgetRecord::default() };
            self.budgets.open(scope, record, Day::of(self.now));
        } else {
            self.budgets.by_scope.remove(scope);
        }
        self.save_budget(scope);
        match self.budgets.by_scope.get(scope) {
            Some(budget) if cap.is_set() => budget.view(scope),
            _ => BudgetView { resets: None, ..Budget::default().view(scope) },
        }
    }

    /// False when the budget has already got that far in this period.
    pub(super) fn raise_shared_alert(&mut self, scope: &Scope, alert: Alert) -> bool {
        match self.budgets.by_scope.get_mut(scope) {
            Some(budget) if alert > budget.record.alert => budget.record.alert = alert,
            _ => return false,
        }
        self.save_budget(scope);
        true
    }

    fn save_budget(&mut self, scope: &Scope) {
        self.out.records.budgets.insert(scope.clone(), self.budgets.record(scope).cloned());
    }

    /// Says whether the configuration or the calendar has changed any budget since it was stored.
    pub(super) fn restore_budgets(
        &mut self,
        mut stored: BTreeMap<Scope, Option<BudgetRecord>>,
        spend: BTreeMap<SpendKey, Option<Amount>>,
    ) -> bool {
        let today = Day::of(self.now);
        self.budgets.configured_hard.clone_from(&self.policy.hard_budgets);
        self.budgets.spend = spend.into_iter().filter_map(|(key, amount)| Some((key, amount?))).collect();
        for scope in self.policy.budgets.keys() {
            stored.entry(scope.clone()).or_default();
        }
        for (scope, before) in stored {
            let configured = self.policy.budgets.get(&scope).copied();
            let record = match &before {
                Some(record) if record.configured == configured => Some(record.clone()),
                _ => configured.map(|cap| BudgetRecord { cap, configured, ..BudgetRecord::default() }),
            };
            if let Some(record) = record {
                self.budgets.open(&scope, record, today);
            }
            if self.budgets.record(&scope) != before.as_ref() {
                self.save_budget(&scope);
            }
        }
        self.timers.insert((today.end(), Timer::Midnight));
        // Nothing stores which budgets the file made hard before, so any that it does now may be new.
        !self.out.records.budgets.is_empty() || !self.policy.hard_budgets.is_empty()
    }

    /// Starts afresh each budget whose period has ended.
    pub(super) fn begin_day(&mut self) {
        let today = Day::of(self.now);
        let records =
            self.budgets.by_scope.iter().map(|(scope, budget)| (scope.clone(), budget.record.clone()));
        let over: Vec<_> =
            records.filter(|(scope, record)| today.period(scope.period).0 != record.period_start).collect();
        for (scope, record) in over {
            self.budgets.open(&scope, record, today);
            self.save_budget(&scope);
            self.holds.release_all(Release::Budget);
        }
        self.timers.insert((today.end(), Timer::Midnight));
    }

    /// Adds to, and takes from, one day's spend.
    pub(super) fn book(&mut self, key: SpendKey, added: Amount, removed: Amount) {
        for (scope, budget) in &mut self.budgets.by_scope {
            if scope.covers(&key.project, &key.provider) && key.day >= budget.record.period_start {
                budget.spent = budget.spent + added - removed;
            }
        }
        let total = self.budgets.spend.entry(key.clone()).or_default();
        *total = *total + added - removed;
        self.out.records.spend.insert(key, Some(*total));
    }
}
