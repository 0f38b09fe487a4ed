//! Filling in what an operator's `[prices.MODEL]` entry leaves out.

use super::{LongContext, Rates, scaled, shipped_rates};
use crate::money::Usd;
use crate::usage::Price;

/// The rates for an operator's entry. Its cache writes and its long-context tier keep the proportions of
/// the shipped model of that name.
pub fn operator_rates(
    model: &str,
    input: Usd,
    output: Usd,
    cache_read: Option<Usd>,
    cache_write: Option<Usd>,
) -> Rates {
    let ordinary = Price {
        input,
        output,
        cache_read: cache_read.unwrap_or(input),
        cache_write: cache_write.unwrap_or_else(|| usual_cache_write(model, input)),
    };
    let long_context = shipped_rates(model).and_then(|shipped| {
        let LongContext { above, price: long } = shipped.long_context?;
        let scale = |kind: fn(Price) -> Usd| scaled(kind(ordinary), kind(shipped.ordinary), kind(long));
        let price = Price {
            input: scale(|price| price.input),
            output: scale(|price| price.output),
            cache_read: scale(|price| price.cache_read),
            cache_write: scale(|price| price.cache_write),
        };
        Some(LongContext { above, price })
    });
    Rates { ordinary, long_context }
}

/// The price of a cache write where only that of input is known.
pub(super) fn usual_cache_write(model: &str, input: Usd) -> Usd {
    match shipped_rates(model) {
        Some(Rates { ordinary, .. }) => scaled(input, ordinary.input, ordinary.cache_write),
        // The vendors that charge extra for a write charge a quarter more.
        None => scaled(input, Usd::from_micros(4), Usd::from_micros(5)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prices::in_dollars;

    fn usd(dollars: u64) -> Usd {
        Usd::from_micros(dollars * 1_000_000)
    }

    #[test]
    fn a_missing_cache_write_follows_the_shipped_model() {
        for (model, cache_write) in [("sonnet", 5.0), ("gpt-5", 4.0), ("gpt-6-sol", 5.0), ("unknown", 5.0)] {
            let rates = operator_rates(model, usd(4), usd(8), None, None);
            assert_eq!(in_dollars(rates.ordinary), [4.0, 8.0, 4.0, cache_write], "{model}");
        }
    }

    #[test]
    fn given_cache_prices_stand_even_at_zero() {
        let rates = operator_rates("sonnet", usd(4), usd(8), Some(usd(1)), Some(Usd::ZERO));
        assert_eq!(in_dollars(rates.ordinary), [4.0, 8.0, 1.0, 0.0]);
        assert_eq!(rates.long_context, None);
    }

    #[test]
    fn a_long_context_tier_keeps_the_shipped_proportions() {
        let rates = operator_rates("azure/gpt-5.4", usd(4), usd(8), Some(usd(1)), None);
        assert_eq!(rates.at(272_000), rates.ordinary);
        assert_eq!(in_dollars(rates.at(272_001)), [8.0, 12.0, 2.0, 8.0]);
    }

    #[test]
    fn scaling_rounds_up_and_saturates() {
        let cache_write = |micros| usual_cache_write("unknown", Usd::from_micros(micros)).micros();
        assert_eq!([0, 1, u64::MAX].map(cache_write), [0, 2, u64::MAX]);
    }
}
