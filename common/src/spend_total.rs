//! How charges add up. The command line and the dashboard both sum the ledger with it.

use std::ops::AddAssign;

use crate::money::Usd;
use crate::usage::{Amount, ModelUsage, Usage};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpendTotal {
    pub requests: u64,
    pub spent: Amount,
    /// The part of `spent` that is an estimate.
    pub estimated: Usd,
    /// Some of its tokens have no price, so `spent` is short of dollars.
    pub is_incomplete: bool,
}

impl SpendTotal {
    pub fn metered(used: &ModelUsage) -> Self {
        Self {
            requests: used.requests,
            spent: Amount { usd: used.cost.unwrap_or_default(), tokens: used.tokens.total() },
            estimated: Usd::ZERO,
            is_incomplete: used.cost.is_none(),
        }
    }

    pub fn estimate(spent: Amount) -> Self {
        Self { spent, estimated: spent.usd, ..Self::default() }
    }

    /// The parts of an attempt's usage, each with its model. An estimate has none.
    pub fn by_model(usage: &Usage) -> impl Iterator<Item = (&str, Self)> {
        let estimate = (usage.estimate != Amount::ZERO).then(|| ("", Self::estimate(usage.estimate)));
        usage.models.iter().map(|used| (used.model.as_str(), Self::metered(used))).chain(estimate)
    }
}

impl AddAssign for SpendTotal {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.spent += other.spent;
        self.estimated += other.estimated;
        self.is_incomplete |= other.is_incomplete;
    }
}
