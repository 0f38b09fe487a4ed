//! Emits the events that say a budget is nearly spent or is reached, once each.

use remuda_common::usage::Amount;

use super::{BudgetView, Fleet, Run};
use crate::model::{Alert, BudgetTarget, Event, EventKind, Hold, Remedy, StepIndex};

const WARNING_PERCENT: u64 = 80;

impl BudgetView {
    pub(crate) fn has_used(&self, percent: u64) -> bool {
        let (spent, limit) = (self.spent.times(100), self.cap.amount().times(percent));
        (self.cap.usd.is_some() && spent.usd >= limit.usd)
            || (self.cap.tokens.is_some() && spent.tokens >= limit.tokens)
    }
}

impl Fleet {
    /// Emits the events for budgets that a charge has taken past 80% or 100%.
    pub(super) fn raise_alerts(&mut self, run: &mut Run, index: StepIndex, binding: &str, added: Amount) {
        for budget in self.budgets_over(run, index, binding) {
            if !budget.has_used(WARNING_PERCENT) {
                continue;
            }
            if matches!(budget.target, BudgetTarget::Step(..)) {
                // A step's budget stores no record of its alerts. So it warns on the charge that crosses the
                // threshold, and counts as reached when it holds the step.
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
    pub(super) fn budget_reached(
        &mut self,
        run: &mut Run,
        budget: &BudgetView,
        needed: Amount,
        is_measured: bool,
    ) -> Hold {
        self.alert(run, budget, Alert::Reached);
        let remedy = Remedy::RaiseBudget {
            budget: budget.target.clone(),
            cap: budget.cap,
            spent: budget.spent,
            needed,
            is_measured,
        };
        Hold::Budget { remedy: Box::new(remedy), until: budget.resets }
    }

    fn alert(&mut self, run: &mut Run, budget: &BudgetView, alert: Alert) {
        let kind = if alert == Alert::Reached { EventKind::BudgetReached } else { EventKind::BudgetWarning };
        let event =
            Event { subject: budget.name(), spent: Some(budget.spent), until: budget.resets, ..kind.event() };
        match &budget.target {
            BudgetTarget::Shared(scope) => {
                let is_new = self.raise_shared_alert(scope, alert);
                if is_new {
                    self.emit(Event { project: budget.project.clone().unwrap_or_default(), ..event });
                }
            }
            BudgetTarget::Batch(key) => {
                let is_new = self.raise_batch_alert(key, alert);
                if is_new {
                    self.emit(Event { project: key.project.clone(), ..event });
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
