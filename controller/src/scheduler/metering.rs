//! Manages each turn's allowance, which is its share of the budgets: reserves it before dispatch, tops it up
//! as the turn goes, and returns the rest at the end.
//!
//! For every budget, what is spent plus what is reserved never passes the cap by anything that the
//! controller does. Only a node reporting more than its allowance can take it over.

use remuda_common::binding::{Metering, Offer};
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Usage};

use super::holds::Release;
use super::{BudgetView, Effect, Fleet, Run, Scheduler};
use crate::model::{
    Attempt, AttemptIndex, BudgetTarget, Day, Hold, NodeName, Remedy, Report, SpendKey, Standing, StepIndex,
};

/// Held back for a turn's first request, until the run has seen a real one.
const FIRST_REQUEST: Amount = Amount { usd: Usd::from_micros(250_000), tokens: 50_000 };
/// A node keeps room for two requests, so with fewer than three a turn would stop after its first.
const REQUESTS_TO_START: u64 = 3;
/// The most that the API can carry.
const UNLIMITED: Amount = Amount { usd: Usd::from_micros(i64::MAX as u64), tokens: i64::MAX as u64 };

/// Why a turn cannot be given an allowance.
pub(super) enum Shortfall {
    /// The money is reserved for running turns and may come back. `own` when the budget is the run's.
    Promised {
        own: bool,
    },
    /// This budget has less than this amount left.
    Spent(Box<BudgetView>, Amount),
    Unmetered(Hold),
}

fn room_in(budgets: &[BudgetView]) -> Cap {
    budgets.iter().fold(Cap::NONE, |room, budget| room.tightest(budget.room()))
}

impl Scheduler {
    /// Charges what a running turn has used so far, and answers its request for a larger allowance.
    pub(crate) fn handle_usage(
        &mut self,
        node: &NodeName,
        id: &str,
        sequence: u64,
        usage: Usage,
        wanted: Cap,
    ) {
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

            if let Some(allowance) = fleet.next_allowance(run, position, wanted) {
                fleet.rebook(run, position, |attempt| attempt.allowance = allowance);
                let attempt = run.attempt(position).id.clone();
                fleet.out.effects.push((node.clone(), Effect::Grant { attempt, sequence, allowance }));
            }
        });
    }
}

impl Fleet {
    /// The allowance that a step's turn may start with. It is unset when no budget is over it.
    pub(super) fn first_allowance(
        &self,
        run: &Run,
        index: StepIndex,
        offer: &Offer,
    ) -> Result<Cap, Shortfall> {
        if offer.metering.is_free() {
            return Ok(Cap::NONE);
        }
        let budgets = self.budgets_over(run, index, &offer.name);
        let room = room_in(&budgets);
        if !room.is_set() {
            return Ok(Cap::NONE);
        }
        // It cannot start with less than `least`, and is given no more than `most`.
        let (least, most) = match (offer.metering, run.state.largest_request.get(&offer.name)) {
            (Metering::Flat(usd), _) if room.tokens.is_none() => {
                (Amount { usd, tokens: 0 }, Amount { usd, tokens: 0 })
            }
            (Metering::None | Metering::Flat(_), _) => {
                let remedy = Remedy::MeterBinding { binding: offer.name.clone() };
                return Err(Shortfall::Unmetered(Hold::for_operator(remedy)));
            }
            (Metering::Tokens | Metering::TokensAndCost, Some(largest)) => {
                (largest.times(REQUESTS_TO_START), largest.times(REQUESTS_TO_START + 1))
            }
            (Metering::Tokens | Metering::TokensAndCost, None) => {
                let first = Amount {
                    usd: offer.terms.first_request_usd.unwrap_or(FIRST_REQUEST.usd),
                    tokens: offer.terms.first_request_tokens.unwrap_or(FIRST_REQUEST.tokens),
                };
                // A second request may be in flight before the first is seen.
                (first, first.times(2))
            }
        };
        if let Some(budget) = budgets.iter().find(|budget| !budget.cap.covers(budget.spent + least)) {
            return Err(Shortfall::Spent(Box::new(budget.clone()), least));
        }
        match budgets.iter().rfind(|budget| !budget.room().covers(least)) {
            Some(budget) => {
                Err(Shortfall::Promised { own: !matches!(budget.target, BudgetTarget::Shared(_)) })
            }
            None => Ok(room.tightest(room.with(most))),
        }
    }

    /// As much of `wanted` as the budgets allow, in the units that the attempt's allowance already has.
    fn next_allowance(&self, run: &Run, position: AttemptIndex, wanted: Cap) -> Option<Cap> {
        let attempt = run.attempt(position);
        if !attempt.allowance.is_set() || !wanted.is_set() {
            return None;
        }
        let room = room_in(&self.budgets_over(run, attempt.steps[0], &attempt.turn()?.binding));
        let held = attempt.allowance.amount().max(attempt.usage.charge());
        let affordable = room.with(held + room.amount());
        // A unit that no budget limits any more is simply granted.
        let granted = affordable.tightest(wanted).tightest(attempt.allowance.with(UNLIMITED));
        Some(attempt.allowance.with(granted.amount()))
    }

    /// Records what an attempt cost in the end, and returns the rest of its allowance.
    pub(super) fn charge_in_full(
        &mut self,
        run: &mut Run,
        position: AttemptIndex,
        report: &Report,
        standing: Standing,
    ) {
        self.rebook(run, position, |attempt| {
            attempt.standing = standing;
            attempt.usage_unknown = false;
            if report.usage_incomplete {
                estimate_usage(attempt, &report.usage);
            } else {
                attempt.usage = report.usage.clone();
            }
        });
        let attempt = run.attempt(position);
        run.state.cost_incomplete |= standing == Standing::Settled && attempt.cost().is_none();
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
/// been billed since.
fn estimate_usage(attempt: &mut Attempt, reported: &Usage) {
    if !reported.models.is_empty() && reported.tokens().total() >= attempt.usage.tokens().total() {
        attempt.usage = reported.clone();
    }
    let metered = Usage { estimate: Amount::ZERO, ..attempt.usage.clone() }.charge();
    let unspent = attempt.allowance.less(metered).amount();
    attempt.usage.estimate = match attempt.turn().map(|turn| turn.metering) {
        None => Amount::ZERO,
        Some(Metering::Flat(usd)) => Amount { usd, tokens: 0 } - metered,
        // Even past its allowance, a request may have been in flight.
        Some(_) if attempt.allowance.is_set() => unspent.max(attempt.usage.largest_request),
        Some(_) => {
            attempt.usage_unknown = attempt.usage.models.is_empty();
            attempt.usage.largest_request
        }
    };
}
