//! Telling people that a budget is nearly spent or is reached, once each, and what to do about it.

use remuda_common::usage::Amount;

use super::{BudgetTarget, BudgetView, Fleet, Run};
use crate::model::{Alert, Event, EventKind, Hold};

const WARNING_PERCENT: u64 = 80;

impl BudgetView {
    fn has_used(&self, percent: u64) -> bool {
        let (spent, limit) = (self.spent.times(100), self.cap.amount().times(percent));
        self.cap.usd.is_some_and(|_| spent.usd >= limit.usd)
            || self.cap.tokens.is_some_and(|_| spent.tokens >= limit.tokens)
    }

    /// Says what stopped a step and what to raise.
    fn remedy(&self, needed: Amount) -> String {
        let spent = self.spent;
        let (unit, state) = match self.cap.usd {
            Some(limit) if spent.usd + needed.usd > limit => {
                ("usd", format!("{} of {limit} is spent and a turn needs {}", spent.usd, needed.usd))
            }
            _ => {
                let (spent, limit, needed) = (spent.tokens, self.cap.amount().tokens, needed.tokens);
                ("tokens", format!("{spent} of {limit} tokens are spent and a turn needs {needed}"))
            }
        };
        let flags = match &self.target {
            BudgetTarget::Shared(scope) => scope.flags(),
            BudgetTarget::Run(run) => format!("--run {run}"),
            BudgetTarget::Step(run, step) => format!("--run {run} --step {step}"),
        };
        let mut fix = format!("raise it with `remuda budget set {flags} --{unit} N`");
        if matches!(self.target, BudgetTarget::Run(_)) && unit == "usd" {
            fix += " (or `--budget N`)";
        }
        if spent == Amount::ZERO {
            fix += &format!(", or lower the binding's `first_request_{unit}`");
        }
        format!("budget {} is reached: {state}; {fix}", self.name())
    }
}

impl Fleet {
    /// Emits the events for budgets that a charge has taken past 80% or 100%.
    pub(super) fn raise_alerts(&mut self, run: &mut Run, index: usize, binding: &str, added: Amount) {
        for budget in self.budgets_over(run, index, binding) {
            if !budget.has_used(WARNING_PERCENT) {
                continue;
            }
            if matches!(budget.target, BudgetTarget::Step(..)) {
                // It has no record of its alerts, so it warns as the line is crossed, and is reached
                // when it holds the step.
                let before = BudgetView { spent: budget.spent - added, ..budget.clone() };
                if !before.has_used(WARNING_PERCENT) {
                    self.alert(run, &budget, Alert::Warned);
                }
            } else {
                self.alert(run, &budget, Alert::Warned);
                if budget.has_used(100) {
                    self.alert(run, &budget, Alert::Reached);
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
        match &budget.target {
            BudgetTarget::Shared(scope) => {
                if self.raise_shared_alert(scope, alert) {
                    self.emit(Event { project: budget.project.clone().unwrap_or_default(), ..event });
                }
            }
            BudgetTarget::Run(_) => {
                if alert > run.state.alert {
                    run.state.alert = alert;
                    self.emit_for(run, event);
                }
            }
            BudgetTarget::Step(..) => self.emit_for(run, event),
        }
    }
}
