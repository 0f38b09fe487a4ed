//! Describes budgets with the runs that they hold, how firm they are and how they stood on earlier days.

use std::collections::BTreeMap;

use remuda_common::usage::Amount;
use remuda_proto::v1 as pb;

use super::Sees;
use crate::model::{BudgetTarget, Day, Hold, Remedy, Scope, SpendKey};
use crate::scheduler::{BudgetView, Run, Scheduler};
use crate::view;

const HISTORY_DAYS: u64 = 31;
const WAITING_RUNS_NAMED: usize = 20;

/// What is worked out once for a whole list of budgets.
pub(crate) struct Budgets<'a> {
    scheduler: &'a Scheduler,
    sees: Sees<'a>,
    /// By the name of the budget that holds them.
    waiting: BTreeMap<String, Waiting<'a>>,
}

#[derive(Default)]
struct Waiting<'a> {
    runs: Vec<&'a Run>,
    /// The most that one of their turns needs.
    needed: Amount,
}

impl<'a> Budgets<'a> {
    pub(crate) fn new(scheduler: &'a Scheduler, sees: Sees<'a>) -> Self {
        let mut waiting: BTreeMap<_, Waiting<'_>> = BTreeMap::new();
        for run in scheduler.live_runs() {
            for (budget, needed) in budgets_holding(run) {
                let held = waiting.entry(budget.to_string()).or_default();
                held.runs.push(run);
                held.needed = held.needed.max(needed);
            }
        }
        Self { scheduler, sees, waiting }
    }

    pub(crate) fn visible(&self) -> impl Iterator<Item = BudgetView> {
        self.scheduler.budgets().filter(|budget| budget.project.as_deref().is_none_or(self.sees))
    }

    /// The caller's runs that wait for the budget to be raised.
    pub(crate) fn waiting_for(&self, budget: &BudgetView) -> impl Iterator<Item = &Run> {
        let runs = self.waiting.get(&budget.name()).into_iter().flat_map(|held| &held.runs).copied();
        runs.filter(|run| (self.sees)(&run.spec.project))
    }

    pub(crate) fn describe(&self, budget: BudgetView) -> pb::Budget {
        let name = |run: &Run| pb::RunName { id: run.spec.id.to_string(), title: run.spec.title.clone() };
        pb::Budget {
            // A budget stops turns as soon as it cannot pay for one, which is usually short of its cap.
            reached: budget.has_used(100) || self.waiting.contains_key(&budget.name()),
            needed: self.waiting.get(&budget.name()).map(|held| held.needed.into()),
            waiting_runs: self.waiting_for(&budget).take(WAITING_RUNS_NAMED).map(name).collect(),
            ..view::budget(budget)
        }
    }

    /// As [`Self::describe`], with the slower details. `caps` is what [`Scheduler::caps`] gives.
    pub(crate) fn describe_in_detail(&self, budget: BudgetView, caps: &[(String, bool)]) -> pb::Budget {
        let (caps, history) = match &budget.target {
            BudgetTarget::Shared(scope) => {
                let is_covered = |name| scope.provider.as_ref().is_none_or(|own| own == name);
                (caps.iter().filter(|(name, _)| is_covered(name)).cloned().collect(), self.history(scope))
            }
            BudgetTarget::Batch(_) => (caps.to_vec(), Vec::new()),
            BudgetTarget::Run(id) | BudgetTarget::Step(id, _) => (
                self.scheduler.run(id).map(|run| self.scheduler.caps_of(run)).unwrap_or_default(),
                Vec::new(),
            ),
        };
        let cap = |(provider, is_hard)| pb::ProviderCap { provider, hard: is_hard || budget.is_hard };
        pb::Budget { caps: caps.into_iter().map(cap).collect(), history, ..self.describe(budget) }
    }

    fn history(&self, scope: &Scope) -> Vec<pb::BudgetDay> {
        let today = Day::of(self.scheduler.now());
        let first = Day(today.0.saturating_sub(HISTORY_DAYS - 1));
        let spend =
            self.scheduler.spend_from(SpendKey { day: first.period(scope.period).0, ..SpendKey::default() });
        let covered = spend.filter(|(key, _)| scope.covers(&key.project, &key.provider));
        levels(scope, covered.map(|(key, &spent)| (key.day, spent)), first, today)
            .map(|(day, spent)| pb::BudgetDay {
                day_time: Some(day.start().into()),
                spent: Some(spent.into()),
            })
            .collect()
    }
}

/// Each with the most that one of the run's turns needs of it.
fn budgets_holding(run: &Run) -> Vec<(&BudgetTarget, Amount)> {
    let mut budgets: Vec<(&BudgetTarget, Amount)> = Vec::new();
    for index in run.waiting_for_people() {
        let remedy = run.step(index).state.hold.as_ref().and_then(Hold::remedy);
        let Some(Remedy::RaiseBudget { budget, needed, .. }) = remedy else { continue };
        match budgets.iter_mut().find(|(listed, _)| *listed == budget) {
            Some((_, most)) => *most = most.max(*needed),
            None => budgets.push((budget, *needed)),
        }
    }
    budgets
}

/// What the budget stood at by the end of each day. `charges` are in order, from the start of the period that
/// holds `first`.
fn levels(
    scope: &Scope,
    charges: impl Iterator<Item = (Day, Amount)>,
    first: Day,
    last: Day,
) -> impl Iterator<Item = (Day, Amount)> {
    let mut charges = charges.peekable();
    let mut level = Amount::ZERO;
    (first.0..=last.0).map(Day).map(move |day| {
        if day.period(scope.period).0 == day {
            level = Amount::ZERO;
        }
        while let Some((_, charge)) = charges.next_if(|(charged_on, _)| *charged_on <= day) {
            level += charge;
        }
        (day, level)
    })
}

#[cfg(test)]
mod tests {
    use remuda_common::config::Period;

    use super::*;

    #[test]
    fn a_period_that_began_before_the_first_day_counts_whole_and_the_next_starts_from_nothing() {
        // Day 0 is the first of January, so day 31 is the first of February.
        let charges =
            [(2, 5), (30, 1), (32, 2)].map(|(day, tokens)| (Day(day), Amount { tokens, ..Amount::ZERO }));
        for (period, expected) in [(Period::Month, [5, 6, 0, 2]), (Period::Total, [5, 6, 6, 8])] {
            let scope = Scope { period, ..Scope::default() };
            let levels = levels(&scope, charges.into_iter(), Day(29), Day(32));
            assert_eq!(levels.map(|(_, level)| level.tokens).collect::<Vec<_>>(), expected);
        }
    }
}
