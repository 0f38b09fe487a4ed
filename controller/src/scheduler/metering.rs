//! Allowances: reserved before dispatch, topped up as a turn goes, and returned at its end.
//!
//! For every budget, what is spent plus what is reserved never passes the cap by anything that the
//! controller does. Only a node reporting more than its allowance can take it over.

use remuda_common::binding::{Metering, Offer};
use remuda_common::failure::Cause;
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Usage};

use super::steps::Release;
use super::{BudgetTarget, BudgetView, Effect, Fleet, Run, Scheduler};
use crate::model::{Attempt, Day, Hold, NodeName, Report, SpendKey, Standing};

/// Held back for a turn's first request, until the run has seen a real one.
const FIRST_REQUEST: Amount = Amount { usd: Usd::from_micros(250_000), tokens: 50_000 };
/// A node keeps room for two requests, so with fewer than three a turn would stop after its first.
const REQUESTS_TO_START: u64 = 3;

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
    pub(crate) fn handle_usage(
        &mut self,
        node: &NodeName,
        id: &str,
        sequence: u64,
        usage: Usage,
        wanted: Cap,
    ) {
        self.with_attempt(node, id, |fleet, run, position| {
            let attempt = &run.attempts()[position];
            let Some(turn) =
                attempt.turn().filter(|_| attempt.standing.is_on_node() && sequence >= attempt.sequence)
            else {
                return;
            };
            let (index, binding) = (attempt.steps[0], turn.binding.clone());
            if turn.probe && attempt.usage.models.is_empty() && usage.tokens().total() > 0 {
                fleet.unpark(&turn.account, "");
            }
            fleet.rebook(run, position, |attempt| (attempt.sequence, attempt.usage) = (sequence, usage));
            run.throttled = false;

            let attempt = &run.attempts()[position];
            if !attempt.allowance.is_set() || !wanted.is_set() {
                return;
            }
            let room = room_in(&fleet.budgets_over(run, index, &binding));
            let held = attempt.allowance.amount().max(attempt.usage.charge());
            // A unit that no budget limits any more is simply granted.
            let most =
                room.with(held + room.amount()).tightest(wanted).tightest(attempt.allowance.with(UNLIMITED));
            let allowance = attempt.allowance.with(most.amount());
            let effect = Effect::Grant { attempt: attempt.id.clone(), sequence, allowance };
            fleet.rebook(run, position, |attempt| attempt.allowance = allowance);
            fleet.out.effects.push((node.clone(), effect));
        });
    }
}

/// The most that the API can carry.
const UNLIMITED: Amount = Amount { usd: Usd::from_micros(i64::MAX as u64), tokens: i64::MAX as u64 };

impl Fleet {
    /// The allowance that a step's turn may start with. It is unset when no budget is over it.
    pub(super) fn first_allowance(&self, run: &Run, index: usize, offer: &Offer) -> Result<Cap, Shortfall> {
        if offer.metering == Metering::Flat(Usd::ZERO) {
            return Ok(Cap::NONE);
        }
        let budgets = self.budgets_over(run, index, &offer.name);
        let room = room_in(&budgets);
        let (least, most) = match (offer.metering, run.state.largest_request.get(&offer.name)) {
            _ if !room.is_set() => return Ok(Cap::NONE),
            (Metering::Flat(usd), _) if room.tokens.is_none() => {
                (Amount { usd, tokens: 0 }, Amount { usd, tokens: 0 })
            }
            (Metering::None | Metering::Flat(_), _) => {
                let remedy =
                    format!("`{}`: {}; {}", offer.name, Cause::Unmetered.summary(), Cause::Unmetered.hint());
                return Err(Shortfall::Unmetered(Hold::Operator { remedy }));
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

    /// Records what an attempt cost in the end, and returns the rest of its allowance.
    pub(super) fn charge_in_full(
        &mut self,
        run: &mut Run,
        position: usize,
        report: &Report,
        standing: Standing,
    ) {
        self.rebook(run, position, |attempt| {
            attempt.standing = standing;
            attempt.usage_unknown = false;
            if !report.usage_incomplete {
                attempt.usage = report.usage.clone();
                return;
            }
            if report.usage.tokens().total() >= attempt.usage.tokens().total()
                && !report.usage.models.is_empty()
            {
                attempt.usage = report.usage.clone();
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
        });
        let attempt = &run.attempts()[position];
        run.state.cost_incomplete |= standing == Standing::Settled && attempt.cost().is_none();
    }

    /// Changes an attempt's usage, allowance or standing, and moves every total with it.
    fn rebook(&mut self, run: &mut Run, position: usize, change: impl FnOnce(&mut Attempt)) {
        let figures =
            |attempt: &Attempt| (attempt.usage.charge(), attempt.usage.estimate, attempt.reserved());
        let project = run.spec.project.clone();
        let attempt = run.attempt_mut(position);
        let (charged, estimated, reserved) = figures(attempt);
        change(attempt);
        let (charge, estimate, reservation) = figures(attempt);
        let Some(binding) = attempt.turn().map(|turn| turn.binding.clone()) else { return };
        let (index, largest) = (attempt.steps[0], attempt.usage.largest_request);
        let key = |day| SpendKey { day, project: project.clone(), provider: binding.clone() };

        let (added, mut refund) = (charge - charged, charged - charge);
        if refund != Amount::ZERO {
            self.release_everywhere(Release::Budget);
        }
        for (day, booked) in attempt.booked.iter_mut().rev() {
            let part = refund.min(*booked);
            if part != Amount::ZERO {
                (*booked, refund) = (*booked - part, refund - part);
                self.book(key(*day), Amount::ZERO, part);
            }
        }
        if added != Amount::ZERO {
            let today = Day::of(self.now);
            match attempt.booked.last_mut().filter(|(day, _)| *day == today) {
                Some((_, booked)) => *booked += added,
                None => attempt.booked.push((today, added)),
            }
            self.book(key(today), added, Amount::ZERO);
        }

        self.budgets.reserve(&project, &binding, reserved, reservation);
        run.reserved = run.reserved + reservation - reserved;
        run.state.spent = run.state.spent + charge - charged;
        run.state.estimated = run.state.estimated + estimate - estimated;
        if largest != Amount::ZERO {
            let first_seen = !run.state.largest_request.contains_key(&binding);
            let seen = run.state.largest_request.entry(binding.clone()).or_default();
            *seen = seen.max(largest);
            if first_seen {
                self.release(run, Release::Budget);
            }
        }
        if added != Amount::ZERO {
            self.raise_alerts(run, index, &binding, added);
        }
    }

    /// A turn that began before its budget was set or lowered is stopped, with its work saved, and
    /// starts again under an allowance that fits.
    pub(super) fn stop_turns_outside_budgets(&mut self, run: &mut Run) {
        for position in run.running.keys().copied().collect::<Vec<_>>() {
            let attempt = &run.attempts()[position];
            let Some(turn) = attempt.turn().filter(|turn| turn.metering != Metering::Flat(Usd::ZERO)) else {
                continue;
            };
            let outside = |budget: &BudgetView| {
                let limited = attempt.allowance.tightest(budget.cap).with(Amount::ZERO)
                    == attempt.allowance.with(Amount::ZERO);
                !limited || !budget.cap.covers(budget.spent + budget.reserved)
            };
            if attempt
                .steps
                .iter()
                .any(|&index| self.budgets_over(run, index, &turn.binding).iter().any(outside))
            {
                self.stop_attempt(run, position);
            }
        }
    }
}
