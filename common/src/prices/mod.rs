//! What models cost: the shipped table, and the operator's prices that override and extend it.

mod aliases;
mod catalogue;
mod list;
mod names;
mod operator;
mod shipped;
mod table;

use crate::money::Usd;
use crate::usage::Price;

#[doc(hidden)]
pub use aliases::is_alias_for;
#[doc(hidden)]
pub use list::PriceList;
pub use names::base_name;
#[doc(hidden)]
pub use names::canonical_name;
#[doc(hidden)]
pub use operator::operator_rates;
#[doc(hidden)]
pub use shipped::{ModelLimits, SearchFee, fast_percent, limits, search_fee, shipped_rates};
pub use shipped::{shipped, shipped_for};
#[doc(hidden)]
pub use table::read_table;

/// A model's prices, for a request of any length.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub ordinary: Price,
    pub long_context: Option<LongContext>,
}

/// The price of the whole of a request whose input, cached tokens included, is longer than `above`.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LongContext {
    pub above: u64,
    pub price: Price,
}

impl Rates {
    /// The price of one request whose input, cached tokens included, is `context_tokens` long.
    pub fn at(self, context_tokens: u64) -> Price {
        self.long_context.filter(|long| context_tokens > long.above).map_or(self.ordinary, |long| long.price)
    }
}

impl From<Price> for Rates {
    fn from(ordinary: Price) -> Self {
        Self { ordinary, long_context: None }
    }
}

/// `amount` times `to / from`, rounded up. A zero `from` gives no proportion, and leaves `amount` as it is.
fn scaled(amount: Usd, from: Usd, to: Usd) -> Usd {
    if from == Usd::ZERO {
        return amount;
    }
    let micros = (u128::from(amount.micros()) * u128::from(to.micros())).div_ceil(u128::from(from.micros()));
    Usd::from_micros(u64::try_from(micros).unwrap_or(u64::MAX))
}

/// Input, output, cache read and cache write, in dollars, for tests to compare.
#[cfg(test)]
fn in_dollars(price: Price) -> [f64; 4] {
    [price.input, price.output, price.cache_read, price.cache_write].map(Usd::dollars)
}
