//! Charges what turns use, as they go and when they end, and keeps every total in step with that.

use remuda_common::binding::Metering;
use remuda_common::usage::{Amount, Usage};

use super::allowances::demands_hard_cap;
use super::holds::Release;
use super::{Ask, BudgetView, Effect, Fleet, Run, Scheduler};
use crate::model::{
    Attempt, AttemptIndex, Day, LedgerEntry, NodeName, Report, SpendKey, Standing, StepIndex,
};

impl Scheduler {
    /// The charge so far of each turn on which a node may still report.
    pub(crate) fn unsettled_charges(&self) -> Vec<LedgerEntry> {
        self.fleet
            .unsettled
            .values()
            .filter_map(|(id, position)| self.run(id)?.charge_of(*position))
            .collect()
    }

    /// Charges what a running turn has used so far, and answers its request for a larger allowance.
    pub(crate) fn handle_usage(&mut self, node: &NodeName, id: &str, sequence: u64, usage: Usage, ask: Ask) {
        self.with_attempt(node, id, |fleet, run, position| {
            let attempt = run.attempt(position);
            let Some(turn) = attempt.turn() else { return };
            if !attempt.standing.is_on_node() || sequence < attempt.sequence {
                return;
            }
            if turn.probe && attempt.usage.models.is_empty() && usage.tokens().total() > 0 {
                fleet.unpark(&turn.account, "");
            }
            fleet.rebook(run, position, |attempt| {
                attempt.sequence = sequence;
                attempt.usage = usage;
            });
            run.throttled = false;

            if let Some((allowance, more_may_come)) = fleet.next_allowance(run, position, ask) {
                fleet.rebook(run, position, |attempt| attempt.allowance = allowance);
                let attempt = run.attempt(position).id.clone();
                fleet
                    .out
                    .effects
                    .push((node.clone(), Effect::Grant { attempt, sequence, allowance, more_may_come }));
            }
        });
    }
}

impl Fleet {
    /// Records what an attempt cost in the end, and returns the rest of its allowance.
    pub(super) fn charge_in_full(
        &mut self,
        run: &mut Run,
        position: AttemptIndex,
        report: &Report,
        standing: Standing,
    ) {
        let binding = run.attempt(position).turn().map(|turn| turn.binding.clone());
        let largest = binding.as_ref().and_then(|binding| run.state.largest_request.get(binding)).copied();
        self.rebook(run, position, |attempt| {
            attempt.standing = standing;
            attempt.usage_unknown = false;
            attempt.shortfall = report.shortfall;
            if report.usage_incomplete {
                estimate_usage(attempt, &report.usage, largest);
            } else {
                attempt.usage = report.usage.clone();
            }
        });
        let attempt = run.attempt(position);
        let is_cost_unknown = standing == Standing::Settled && attempt.cost().is_none();
        let is_new_session = attempt.turn().is_some_and(|turn| turn.has_hard_cap && turn.session.is_none());
        let has_spent = !attempt.booked.is_empty();
        run.state.cost_incomplete |= is_cost_unknown;
        if is_new_session && !has_spent && report.shortfall != Amount::ZERO {
            run.state.first_request.extend(binding.map(|binding| (binding, report.shortfall)));
        }
        // A step that is held for a budget says how much of that is spent, which may just have changed.
        if has_spent {
            self.holds.release_all(Release::Budget);
        }
    }

    /// Changes an attempt's usage, allowance or standing, and moves every total with it.
    fn rebook(&mut self, run: &mut Run, position: AttemptIndex, change: impl FnOnce(&mut Attempt)) {
        let project = run.spec.project.clone();
        let attempt = run.attempt_mut(position);
        let before = Figures::of(attempt);
        change(attempt);
        let after = Figures::of(attempt);
        let Some(binding) = attempt.turn().map(|turn| turn.binding.clone()) else { return };
        let (index, largest) = (attempt.steps[0], attempt.usage.largest_request);

        // Subtraction stops at zero, so in each unit at most one of these two is above zero.
        let (added, refund) = (after.charge - before.charge, before.charge - after.charge);
        let key = |day| SpendKey { day, project: project.clone(), provider: binding.clone() };
        if refund != Amount::ZERO {
            self.book_refund(attempt, refund, key);
        }
        if added != Amount::ZERO {
            self.book_charge(attempt, added, key(Day::of(self.now)));
        }

        self.budgets.reserve(&project, &binding, before.reserved, after.reserved);
        self.batch_budgets.reserve(&run.spec, before.reserved, after.reserved);
        self.charge_batch(&run.spec, before.charge, after.charge);
        run.reserved = run.reserved + after.reserved - before.reserved;
        run.state.spent = run.state.spent + after.charge - before.charge;
        run.state.estimated = run.state.estimated + after.estimate - before.estimate;
        if largest != Amount::ZERO {
            self.note_largest_request(run, &binding, largest);
        }
        if added != Amount::ZERO {
            self.raise_alerts(run, index, &binding, added);
        }
    }

    fn book_charge(&mut self, attempt: &mut Attempt, added: Amount, key: SpendKey) {
        match attempt.booked.last_mut() {
            Some((day, booked)) if *day == key.day => *booked += added,
            _ => attempt.booked.push((key.day, added)),
        }
        self.book(key, added, Amount::ZERO);
    }

    /// Takes `refund` off the days that the attempt was charged on, latest first.
    fn book_refund(&mut self, attempt: &mut Attempt, mut refund: Amount, key: impl Fn(Day) -> SpendKey) {
        for (day, booked) in attempt.booked.iter_mut().rev() {
            let part = refund.min(*booked);
            if part != Amount::ZERO {
                *booked = *booked - part;
                refund = refund - part;
                self.book(key(*day), Amount::ZERO, part);
            }
        }
        self.holds.release_all(Release::Budget);
    }

    /// The first real request replaces a guess, which may have held steps that can in fact be paid for.
    fn note_largest_request(&mut self, run: &mut Run, binding: &str, request: Amount) {
        if let Some(largest) = run.state.largest_request.get_mut(binding) {
            *largest = largest.max(request);
        } else {
            run.state.largest_request.insert(binding.to_owned(), request);
            self.release(run, Release::Budget);
        }
    }

    /// A turn that began before its budget was set or lowered is stopped, with its work saved, and
    /// starts again under an allowance that fits.
    pub(super) fn stop_turns_outside_budgets(&mut self, run: &mut Run) {
        for position in run.running_positions() {
            let attempt = run.attempt(position);
            let Some(turn) = attempt.turn().filter(|turn| !turn.metering.is_free()) else { continue };
            let is_within = |budget: BudgetView| {
                attempt.allowance.limits_units_of(budget.cap)
                    && (turn.has_hard_cap || !demands_hard_cap(run, std::slice::from_ref(&budget)))
                    && budget.cap.covers(budget.spent + budget.reserved)
            };
            let budgets_over = |&index: &StepIndex| self.budgets_over(run, index, &turn.binding);
            if !attempt.steps.iter().flat_map(budgets_over).all(is_within) {
                self.stop_attempt(run, position);
            }
        }
    }
}

/// What an attempt adds to the totals of its run and its budgets.
struct Figures {
    charge: Amount,
    estimate: Amount,
    reserved: Amount,
}

impl Figures {
    fn of(attempt: &Attempt) -> Self {
        Self {
            charge: attempt.usage.charge(),
            estimate: attempt.usage.estimate,
            reserved: attempt.reserved(),
        }
    }
}

/// For an attempt whose usage is incomplete: keeps the larger of the two figures, and adds what may have
/// been billed since. `runs_largest` is the largest request that its run has seen on its binding.
fn estimate_usage(attempt: &mut Attempt, reported: &Usage, runs_largest: Option<Amount>) {
    if !reported.models.is_empty() && reported.tokens().total() >= attempt.usage.tokens().total() {
        attempt.usage = reported.clone();
    }
    let metered = Usage { estimate: Amount::ZERO, ..attempt.usage.clone() }.charge();
    let unspent = attempt.allowance.less(metered).amount();
    let own_largest = attempt.usage.largest_request;
    let Some(turn) = attempt.turn() else {
        attempt.usage.estimate = Amount::ZERO;
        return;
    };
    attempt.usage.estimate = match (turn.metering, runs_largest) {
        (Metering::Flat(usd), _) => Amount { usd, tokens: 0 } - metered,
        _ if !attempt.allowance.is_set() => {
            attempt.usage_unknown = attempt.usage.models.is_empty();
            own_largest
        }
        // The gateway sent nothing that the allowance does not cover.
        _ if turn.has_hard_cap => unspent,
        // The node has said what it saw before it died, which leaves only the request that was in flight.
        (_, Some(largest)) if attempt.standing != Standing::Lost => {
            reported.estimate + largest.max(own_largest)
        }
        // Even past its allowance, a request may have been in flight.
        _ => unspent.max(own_largest),
    };
}
