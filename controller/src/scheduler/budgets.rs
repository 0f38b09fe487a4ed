//! Budgets: the operator's, a run's and a step's; what has been spent against them; their events.

use std::collections::BTreeMap;

use remuda_common::usage::{Amount, Cap};

use super::steps::Release;
use super::{Fleet, Refusal, Run, Scheduler, Timer};
use crate::model::{Alert, BudgetRecord, Day, Event, EventKind, Hold, Moment, RunId, Scope, SpendKey};

const WARNING_PERCENT: u64 = 80;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum BudgetTarget {
    Shared(Scope),
    Run(RunId),
    Step(RunId, String),
}

#[derive(Clone, Debug)]
pub(crate) struct BudgetView {
    pub target: BudgetTarget,
    /// The one project that it covers, if it covers only one.
    pub project: Option<String>,
    pub cap: Cap,
    pub spent: Amount,
    pub reserved: Amount,
    pub resets: Option<Moment>,
}

impl BudgetView {
    pub(crate) fn name(&self) -> String {
        match &self.target {
            BudgetTarget::Shared(scope) => scope.to_string(),
            BudgetTarget::Run(run) => format!("run:{run}"),
            BudgetTarget::Step(run, step) => format!("run:{run}/step:{step}"),
        }
    }

    pub(super) fn room(&self) -> Cap {
        self.cap.less(self.spent + self.reserved)
    }

    fn has_used(&self, percent: u64) -> bool {
        let (spent, limit) = (self.spent.times(100), self.cap.amount().times(percent));
        self.cap.usd.is_some_and(|_| spent.usd >= limit.usd)
            || self.cap.tokens.is_some_and(|_| spent.tokens >= limit.tokens)
    }

    /// Says what stopped a step and what to raise.
    fn remedy(&self, needed: Amount) -> String {
        let flags = match &self.target {
            BudgetTarget::Shared(scope) => scope.flags(),
            BudgetTarget::Run(run) => format!("--run {run}"),
            BudgetTarget::Step(run, step) => format!("--run {run} --step {step}"),
        };
        let (state, unit) = match self.cap.usd.filter(|&usd| self.spent.usd + needed.usd > usd) {
            Some(usd) => {
                (format!("{} of {usd} is spent and a turn needs {}", self.spent.usd, needed.usd), "--usd")
            }
            None => {
                let (spent, limit) = (self.spent.tokens, self.cap.amount().tokens);
                (
                    format!("{spent} of {limit} tokens are spent and a turn needs {}", needed.tokens),
                    "--tokens",
                )
            }
        };
        let first =
            if self.spent == Amount::ZERO { ", or lower the binding's `first_request_usd`" } else { "" };
        let first = first.replace("usd", unit.trim_start_matches('-'));
        let again = if matches!(self.target, BudgetTarget::Run(_)) && unit == "--usd" {
            " (or `--budget N`)"
        } else {
            ""
        };
        format!(
            "budget {} is reached: {state}; raise it with `remuda budget set {flags} {unit} N`{again}{first}",
            self.name()
        )
    }
}

#[derive(Default)]
pub(super) struct Budgets {
    shared: BTreeMap<Scope, Shared>,
    spend: BTreeMap<SpendKey, Amount>,
    /// By project and provider, so that a new budget knows what is already promised.
    reserved: BTreeMap<(String, String), Amount>,
}

struct Shared {
    record: BudgetRecord,
    spent: Amount,
    reserved: Amount,
}

impl Budgets {
    /// Replaces an attempt's reservation.
    pub(super) fn reserve(&mut self, project: &str, provider: &str, before: Amount, after: Amount) {
        if before != after {
            let total = self.reserved.entry((project.to_owned(), provider.to_owned())).or_default();
            let budgets = self.shared.iter_mut().filter(|(scope, _)| scope.covers(project, provider));
            for reserved in budgets.map(|(_, budget)| &mut budget.reserved).chain([total]) {
                *reserved = *reserved + after - before;
            }
        }
    }

    /// Counts a budget's current period from the records of spend.
    fn open(&mut self, scope: Scope, mut record: BudgetRecord, today: Day) {
        let (start, _) = today.period(scope.period);
        if record.period_start != start {
            (record.period_start, record.alert) = (start, Alert::None);
        }
        let days = self.spend.range(SpendKey { day: start, ..SpendKey::default() }..);
        let spent =
            days.filter(|(key, _)| scope.covers(&key.project, &key.provider)).map(|(_, amount)| *amount);
        let reserved =
            self.reserved.iter().filter(|((project, provider), _)| scope.covers(project, provider));
        let budget = Shared {
            record,
            spent: spent.fold(Amount::ZERO, |sum, amount| sum + amount),
            reserved: reserved.fold(Amount::ZERO, |sum, (_, amount)| sum + *amount),
        };
        self.shared.insert(scope, budget);
    }

    fn views(&self) -> impl Iterator<Item = (&Scope, BudgetView)> {
        self.shared.iter().filter(|(_, budget)| budget.record.cap.is_set()).map(|(scope, budget)| {
            let view = BudgetView {
                target: BudgetTarget::Shared(scope.clone()),
                project: scope.project.clone(),
                cap: budget.record.cap,
                spent: budget.spent,
                reserved: budget.reserved,
                resets: budget.record.period_start.period(scope.period).1.map(Day::start),
            };
            (scope, view)
        })
    }
}

fn run_budget(run: &Run) -> BudgetView {
    BudgetView {
        target: BudgetTarget::Run(run.spec.id.clone()),
        project: Some(run.spec.project.clone()),
        cap: run.state.budget,
        spent: run.state.spent,
        reserved: run.reserved,
        resets: None,
    }
}

fn step_budget(run: &Run, index: usize) -> BudgetView {
    let step = &run.steps()[index];
    BudgetView {
        target: BudgetTarget::Step(run.spec.id.clone(), step.spec.id.clone()),
        cap: step.state.budget,
        spent: run.spent_on(index),
        reserved: run.attempts_of(index).fold(Amount::ZERO, |sum, attempt| sum + attempt.reserved()),
        ..run_budget(run)
    }
}

impl Scheduler {
    pub(crate) fn shared_budgets(&self) -> impl Iterator<Item = BudgetView> {
        self.fleet.budgets.views().map(|(_, view)| view)
    }

    /// Every budget that is set: the operator's, then those of unfinished runs and their steps.
    pub(crate) fn budgets(&self) -> impl Iterator<Item = BudgetView> {
        let own = self.runs.values().filter(|run| !run.state.status.has_ended()).flat_map(|run| {
            let capped = (0..run.steps().len()).filter(|&index| run.steps()[index].state.budget.is_set());
            let own = run.state.budget.is_set().then(|| run_budget(run));
            own.into_iter().chain(capped.map(|index| step_budget(run, index)))
        });
        self.shared_budgets().chain(own)
    }

    pub(crate) fn spend_from(&self, first: SpendKey) -> impl Iterator<Item = (&SpendKey, &Amount)> {
        self.fleet.budgets.spend.range(first..)
    }

    pub(crate) fn set_budget(
        &mut self,
        target: &BudgetTarget,
        cap: Cap,
        actor: &str,
    ) -> Result<BudgetView, Refusal> {
        let event = |view: &BudgetView| Event {
            subject: view.name(),
            actor: actor.to_owned(),
            ..EventKind::BudgetSet.event()
        };
        let (id, step) = match target {
            BudgetTarget::Run(id) => (id, None),
            BudgetTarget::Step(id, step) => (id, Some(step)),
            BudgetTarget::Shared(scope) => {
                let view = self.fleet.set_shared_budget(scope, cap);
                self.fleet.emit(Event { project: view.project.clone().unwrap_or_default(), ..event(&view) });
                self.apply_changed_budgets();
                return Ok(view);
            }
        };
        self.steer(id, |fleet, run| {
            let view = match step.map(|step| run.step_index(step)).transpose()? {
                Some(index) => {
                    run.state_mut(index).budget = cap;
                    step_budget(run, index)
                }
                None => {
                    (run.state.budget, run.state.alert) = (cap, Alert::None);
                    run_budget(run)
                }
            };
            fleet.emit_for(run, event(&view));
            fleet.stop_turns_outside_budgets(run);
            fleet.release(run, Release::Budget);
            fleet.release(run, Release::Operator);
            run.throttled = false;
            Ok(view)
        })
    }

    /// Lets held steps be judged again, and brings running turns under the budgets as they now are.
    pub(super) fn apply_changed_budgets(&mut self) {
        self.fleet.release_everywhere(Release::Budget);
        self.fleet.release_everywhere(Release::Operator);
        let running: std::collections::BTreeSet<_> =
            self.fleet.unsettled.values().map(|(run, _)| run.clone()).collect();
        for id in running {
            self.with_run(&id, Fleet::stop_turns_outside_budgets);
        }
    }
}

impl Fleet {
    /// The budgets over a step's turn on a binding.
    pub(super) fn budgets_over(&self, run: &Run, index: usize, binding: &str) -> Vec<BudgetView> {
        let shared = self.budgets.views().filter(|(scope, _)| scope.covers(&run.spec.project, binding));
        let own = run.state.budget.is_set().then(|| run_budget(run));
        let step = run
            .steps()
            .get(index)
            .is_some_and(|step| step.state.budget.is_set())
            .then(|| step_budget(run, index));
        shared.map(|(_, view)| view).chain(own).chain(step).collect()
    }

    fn set_shared_budget(&mut self, scope: &Scope, cap: Cap) -> BudgetView {
        let configured = self.budgets.shared.get(scope).and_then(|budget| budget.record.configured);
        self.budgets.open(
            scope.clone(),
            BudgetRecord { cap, configured, ..BudgetRecord::default() },
            Day::of(self.now),
        );
        let view = self.budgets.views().find(|(own, _)| *own == scope).map(|(_, view)| view);
        if !cap.is_set() && configured.is_none() {
            self.budgets.shared.remove(scope);
        }
        self.save_budget(scope);
        view.unwrap_or_else(|| BudgetView {
            target: BudgetTarget::Shared(scope.clone()),
            project: scope.project.clone(),
            cap,
            spent: Amount::ZERO,
            reserved: Amount::ZERO,
            resets: None,
        })
    }

    fn save_budget(&mut self, scope: &Scope) {
        self.out
            .records
            .budgets
            .insert(scope.clone(), self.budgets.shared.get(scope).map(|budget| budget.record.clone()));
    }

    /// Says whether the configuration or the calendar has changed any budget since it was stored.
    pub(super) fn restore_budgets(
        &mut self,
        mut stored: BTreeMap<Scope, Option<BudgetRecord>>,
        spend: BTreeMap<SpendKey, Option<Amount>>,
    ) -> bool {
        self.budgets.spend = spend.into_iter().filter_map(|(key, amount)| Some((key, amount?))).collect();
        self.policy.budgets.keys().for_each(|scope| _ = stored.entry(scope.clone()).or_default());
        for (scope, before) in stored {
            let configured = self.policy.budgets.get(&scope).copied();
            let record = match before.clone().filter(|record| record.configured == configured) {
                Some(record) => Some(record),
                None => configured.map(|cap| BudgetRecord { cap, configured, ..BudgetRecord::default() }),
            };
            record.into_iter().for_each(|record| self.budgets.open(scope.clone(), record, Day::of(self.now)));
            if self.budgets.shared.get(&scope).map(|budget| &budget.record) != before.as_ref() {
                self.save_budget(&scope);
            }
        }
        self.timers.insert((Day(Day::of(self.now).0 + 1).start(), Timer::Midnight));
        !self.out.records.budgets.is_empty()
    }

    pub(super) fn begin_day(&mut self) {
        let today = Day::of(self.now);
        let over =
            |(scope, budget): &(&Scope, &Shared)| today.period(scope.period).0 != budget.record.period_start;
        let renewed: Vec<_> =
            self.budgets.shared.iter().filter(over).map(|(s, b)| (s.clone(), b.record.clone())).collect();
        for (scope, record) in renewed {
            self.budgets.open(scope.clone(), record, today);
            self.save_budget(&scope);
            self.release_everywhere(Release::Budget);
        }
        self.timers.insert((Day(today.0 + 1).start(), Timer::Midnight));
    }

    /// Adds to, and takes from, one day's spend.
    pub(super) fn book(&mut self, key: SpendKey, added: Amount, removed: Amount) {
        let budgets = self.budgets.shared.iter_mut();
        let counted = budgets.filter(|(scope, b)| {
            scope.covers(&key.project, &key.provider) && key.day >= b.record.period_start
        });
        counted.for_each(|(_, budget)| budget.spent = budget.spent + added - removed);
        let total = self.budgets.spend.entry(key.clone()).or_default();
        *total = *total + added - removed;
        self.out.records.spend.insert(key, Some(*total));
    }

    /// Emits the events for budgets that a charge has taken past 80% or 100%.
    pub(super) fn raise_alerts(&mut self, run: &mut Run, index: usize, binding: &str, added: Amount) {
        for budget in self.budgets_over(run, index, binding) {
            if matches!(budget.target, BudgetTarget::Step(..)) {
                // It has no record of its alerts, so it warns as the line is crossed, and is reached
                // when it holds the step.
                let before = BudgetView { spent: budget.spent - added, ..budget.clone() };
                if budget.has_used(WARNING_PERCENT) && !before.has_used(WARNING_PERCENT) {
                    self.alert(run, &budget, Alert::Warned);
                }
            } else {
                for (percent, alert) in [(WARNING_PERCENT, Alert::Warned), (100, Alert::Reached)] {
                    if budget.has_used(percent) {
                        self.alert(run, &budget, alert);
                    }
                }
            }
        }
    }

    /// Notes that a budget cannot pay for another turn, and gives the hold for the step that asked.
    pub(super) fn budget_reached(&mut self, run: &mut Run, budget: &BudgetView, needed: Amount) -> Hold {
        self.alert(run, budget, Alert::Reached);
        Hold::Budget { remedy: budget.remedy(needed), until: budget.resets }
    }

    fn alert(&mut self, run: &mut Run, budget: &BudgetView, alert: Alert) {
        let kind = if alert == Alert::Reached { EventKind::BudgetReached } else { EventKind::BudgetWarning };
        let event =
            Event { subject: budget.name(), spent: Some(budget.spent), until: budget.resets, ..kind.event() };
        let raise = |level: &mut Alert| std::mem::replace(level, alert.max(*level)) < alert;
        match &budget.target {
            BudgetTarget::Shared(scope) => {
                if self.budgets.shared.get_mut(scope).is_some_and(|shared| raise(&mut shared.record.alert)) {
                    self.save_budget(scope);
                    self.emit(Event { project: budget.project.clone().unwrap_or_default(), ..event });
                }
            }
            BudgetTarget::Run(_) if !raise(&mut run.state.alert) => {}
            BudgetTarget::Run(_) | BudgetTarget::Step(..) => self.emit_for(run, event),
        }
    }
}
