//! Decides each turn's allowance, which is its share of the budgets: before dispatch, and as the turn asks for more.
//!
//! For every budget, what is spent plus what is reserved never passes the cap by anything that the
//! controller does. Only a node reporting more than its allowance can take it over.

use remuda_common::binding::{Metering, Offer};
use remuda_common::money::Usd;
use remuda_common::prices::shipped_rates;
use remuda_common::usage::{Amount, Cap};

use super::{BudgetView, Fleet, Run};
use crate::model::{AttemptIndex, BudgetTarget, Hold, Remedy, StepIndex, Turn};

/// Held back for a turn's first request, until the run has seen a real one.
const FIRST_REQUEST: Amount = Amount { usd: Usd::from_micros(250_000), tokens: 50_000 };
/// Without the gateway a node keeps room for two requests, so with fewer than three a turn would stop after its first.
const REQUESTS_TO_START: u64 = 3;
/// A gateway gets what it wants, rather than only what it needs, while the budgets hold this many times as much. A
/// large reservation keeps other turns waiting, and is lost if its reply breaks off.
const PLENTY: u64 = 8;
const SMALLEST: Amount = Amount { usd: Usd::from_micros(1), tokens: 1 };
/// The most that the API can carry.
const UNLIMITED: Amount = Amount { usd: Usd::from_micros(i64::MAX as u64), tokens: i64::MAX as u64 };

/// Why a turn cannot be given an allowance.
pub(super) enum NoAllowance {
    /// The money is reserved for running turns and may come back. `own` when the budget is the run's.
    Promised {
        own: bool,
    },
    /// This budget has less than `needed` left. That figure is a guess, unless `is_measured`.
    Spent {
        budget: Box<BudgetView>,
        needed: Amount,
        is_measured: bool,
    },
    Unmetered(Hold),
}

/// The allowance that a running turn asks for, in all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    pub wanted: Cap,
    /// Set by a gateway: the least with which it would rather go on than wait.
    pub needed: Option<Amount>,
}

fn room_in(budgets: &[BudgetView]) -> Cap {
    budgets.iter().fold(Cap::NONE, |room, budget| room.tightest(budget.room()))
}

/// Whether only turns that go through a gateway may spend `budgets` for the run.
pub(super) fn demands_hard_cap(run: &Run, budgets: &[BudgetView]) -> bool {
    budgets.iter().any(|budget| budget.is_hard || run.state.is_budget_hard)
}

impl Fleet {
    /// Whether a turn on `model` will go through its node's gateway. A node leaves the gateway out for a model that
    /// only the provider can price, unless a hard cap `is_demanded`.
    pub(super) fn has_hard_cap(&self, offer: &Offer, model: Option<&str>, is_demanded: bool) -> bool {
        let has_price = |model| self.policy.prices.find(model, None).or(shipped_rates(model)).is_some();
        let is_left_out = offer.metering == Metering::TokensAndCost && !model.is_none_or(has_price);
        offer.has_hard_cap(model) && (is_demanded || !is_left_out)
    }

    /// The allowance that a step's turn may start with. It is unset when no budget is over it.
    pub(super) fn first_allowance(
        &self,
        run: &Run,
        index: StepIndex,
        offer: &Offer,
        turn: &Turn,
    ) -> Result<Cap, NoAllowance> {
        if offer.metering.is_free() {
            return Ok(Cap::NONE);
        }
        let budgets = self.budgets_over(run, index, &offer.name);
        let room = room_in(&budgets);
        if !room.is_set() {
            return Ok(Cap::NONE);
        }
        let first = Amount {
            usd: offer.terms.first_request_usd.unwrap_or(FIRST_REQUEST.usd),
            tokens: offer.terms.first_request_tokens.unwrap_or(FIRST_REQUEST.tokens),
        };
        let shortfall = last_shortfall(run, index, turn);
        // It cannot start with less than `least`, and is given no more than `most`.
        let (least, most) = match (offer.metering, run.state.largest_request.get(&offer.name)) {
            (Metering::Flat(usd), _) if room.tokens.is_none() => {
                (Amount { usd, tokens: 0 }, Amount { usd, tokens: 0 })
            }
            (Metering::None | Metering::Flat(_), _) => {
                let remedy = Remedy::MeterBinding { binding: offer.name.clone() };
                return Err(NoAllowance::Unmetered(Hold::for_operator(remedy)));
            }
            // The gateway refuses what does not fit, so even the last of a budget is worth a try.
            _ if turn.has_hard_cap => {
                let left = budgets
                    .iter()
                    .fold(room.with(first), |left, budget| left.tightest(budget.cap.less(budget.spent)));
                let least = shortfall.unwrap_or(left.amount().max(SMALLEST));
                (least, least.max(first))
            }
            (Metering::Tokens | Metering::TokensAndCost, Some(&largest)) => {
                let least = largest
                    .times(REQUESTS_TO_START)
                    .max(shortfall.map_or(Amount::ZERO, |held_back| held_back + largest));
                (least, least + largest)
            }
            // A second request may be in flight before the first is seen.
            (Metering::Tokens | Metering::TokensAndCost, None) => (first, first.times(2)),
        };
        if let Some(budget) = budgets.iter().find(|budget| !budget.cap.covers(budget.spent + least)) {
            let budget = Box::new(budget.clone());
            return Err(NoAllowance::Spent { budget, needed: least, is_measured: turn.has_hard_cap });
        }
        match budgets.iter().rfind(|budget| !budget.room().covers(least)) {
            Some(budget) => Err(NoAllowance::Promised {
                own: matches!(budget.target, BudgetTarget::Run(_) | BudgetTarget::Step(..)),
            }),
            None => Ok(room.tightest(room.with(most))),
        }
    }

    /// As much as the budgets allow, in the units that the attempt's allowance already has. Also says whether a
    /// gateway that needed more should wait for it.
    pub(super) fn next_allowance(&self, run: &Run, position: AttemptIndex, ask: Ask) -> Option<(Cap, bool)> {
        let attempt = run.attempt(position);
        if !attempt.allowance.is_set() || !ask.wanted.is_set() {
            return None;
        }
        let budgets = self.budgets_over(run, attempt.steps[0], &attempt.turn()?.binding);
        let room = room_in(&budgets);
        let held = attempt.allowance.amount().max(attempt.usage.charge());
        let mut most = room.with(held + room.amount());
        let mut more_may_come = false;
        if let Some(needed) = ask.needed {
            // Turns that each took a part of what they needed would all wait for one another.
            let is_held_by_others =
                |budget: &BudgetView| !budget.cap.with(attempt.reserved()).covers(budget.reserved);
            more_may_come = budgets
                .iter()
                .any(|budget| !budget.room().covers(needed - held) && is_held_by_others(budget));
            let is_plentiful = room.covers((ask.wanted.amount() - attempt.usage.charge()).times(PLENTY));
            if more_may_come {
                most = most.with(held);
            } else if !is_plentiful {
                most = most.tightest(most.with(held.max(needed)));
            }
        }
        // A unit that no budget limits any more is simply granted.
        let granted = most.tightest(ask.wanted).tightest(attempt.allowance.with(UNLIMITED));
        Some((attempt.allowance.with(granted.amount()), more_may_come))
    }
}

/// What the turn is known to need, from a turn like it that stopped at a cap.
fn last_shortfall(run: &Run, index: StepIndex, turn: &Turn) -> Option<Amount> {
    let is_alike =
        |earlier: &Turn| earlier.binding == turn.binding && earlier.has_hard_cap == turn.has_hard_cap;
    let last = run.attempts_of(index).next_back().filter(|last| last.turn().is_some_and(is_alike));
    let own = last.map(|last| last.shortfall).filter(|&shortfall| shortfall != Amount::ZERO);
    own.or(run.state.first_request.get(&turn.binding).copied())
}
