//! Choosing the price of a request.

use std::sync::Arc;

use remuda_common::money::Usd;
use remuda_common::prices::{self, PriceList, Rates};
use remuda_common::usage::{CostBasis, Price, Tokens};

/// Writing the cache for an hour costs this many times what input does.
const HOUR_CACHE_FACTOR: u64 = 2;
const FLEX_PERCENT: u64 = 50;
const REGIONAL_PERCENT: u64 = 110;

/// How quickly the vendor is asked to answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Flex,
    #[default]
    Standard,
    Fast,
}

impl Tier {
    /// Reads a `service_tier` or a `speed`. `None` for one whose price is not known.
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "flex" => Some(Self::Flex),
            "" | "auto" | "default" | "standard" | "scale" | "on_demand" => Some(Self::Standard),
            "fast" | "priority" => Some(Self::Fast),
            _ => None,
        }
    }
}

/// What changes the price of a request, apart from its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    /// How many of the tokens that it writes to the cache are kept for an hour. Any excess is ignored.
    pub hour_cache_write: u64,
    pub tier: Tier,
    /// The model runs in one region only.
    pub is_regional: bool,
    pub searches: u64,
}

impl Extras {
    /// The dearer in each respect.
    pub(super) fn max(self, other: Self) -> Self {
        Self {
            hour_cache_write: self.hour_cache_write.max(other.hour_cache_write),
            tier: self.tier.max(other.tier),
            is_regional: self.is_regional || other.is_regional,
            searches: self.searches.max(other.searches),
        }
    }

    /// `price` with the surcharges for speed and region.
    fn apply_to(self, price: Price, model: &str) -> Price {
        let tier = match self.tier {
            Tier::Flex => FLEX_PERCENT,
            Tier::Standard => 100,
            Tier::Fast => prices::fast_percent(model),
        };
        let region = if self.is_regional { REGIONAL_PERCENT } else { 100 };
        let scale = |rate: Usd| Usd::from_micros(rate.times(tier * region).micros().div_ceil(100 * 100));
        Price {
            input: scale(price.input),
            output: scale(price.output),
            cache_read: scale(price.cache_read),
            cache_write: scale(price.cache_write),
        }
    }
}

/// What a binding's requests cost.
#[derive(Clone, Default)]
pub struct Tariff {
    /// The operator's prices.
    pub prices: Arc<PriceList>,
    /// The model that was asked for, which stands in when the provider names none.
    pub requested_model: Option<String>,
    /// A fixed charge for each run of the CLI.
    pub flat: Option<Usd>,
    /// Requests cost no money.
    pub subscription: bool,
}

impl Tariff {
    /// The operator's rates for `model`, or else the shipped ones.
    pub(crate) fn rates(&self, model: &str) -> Option<(Rates, CostBasis)> {
        let operators = self.prices.find(model, self.requested_model.as_deref());
        let shipped = || prices::shipped_rates(model).map(|rates| (rates, CostBasis::ShippedPrice));
        operators.map(|rates| (rates, CostBasis::OperatorPrice)).or_else(shipped)
    }

    /// The cost of `tokens`, from the first source that knows it. `reported` is the CLI's own figure, and
    /// `context` is the size of the request's input, on which some prices depend.
    pub(super) fn cost(
        &self,
        model: &str,
        tokens: Tokens,
        extras: Extras,
        reported: Option<Usd>,
        context: u64,
    ) -> (Option<Usd>, CostBasis) {
        let priced = |rates: Rates| {
            let price = extras.apply_to(rates.at(context), model);
            let for_an_hour = extras.hour_cache_write.min(tokens.cache_write);
            let surcharge =
                Price { cache_write: hour_cache_rate(price) - price.cache_write, ..Price::default() };
            price.of(tokens)
                + surcharge.of(Tokens { cache_write: for_an_hour, ..Tokens::default() })
                + search_fees(model, extras.searches)
        };
        // A CLI's zero means that it knows no price.
        match (self.rates(model), reported.filter(|&cost| cost > Usd::ZERO)) {
            _ if self.subscription => (Some(Usd::ZERO), CostBasis::FlatCharge),
            (Some((rates, CostBasis::OperatorPrice)), _) => (Some(priced(rates)), CostBasis::OperatorPrice),
            _ if self.flat.is_some() => (Some(Usd::ZERO), CostBasis::FlatCharge),
            (_, Some(cost)) => (Some(cost), CostBasis::Provider),
            (Some((rates, basis)), None) => (Some(priced(rates)), basis),
            (None, None) => (None, CostBasis::Unknown),
        }
    }

    /// The most that a token can cost in a request of up to `context` tokens. `input` is the rate for every kind
    /// of input, since nothing says beforehand which will be read from the cache and which written to it.
    pub(super) fn dearest_price(&self, model: &str, extras: Extras, context: u64) -> Option<Price> {
        let (rates, _) = self.rates(model)?;
        // A vendor that has no room at the cheaper tier may answer at the usual one.
        let extras = Extras { tier: extras.tier.max(Tier::Standard), ..extras };
        let [short, long] = [rates.ordinary, rates.at(context)].map(|price| extras.apply_to(price, model));
        let input = |price: Price| {
            let cache_write =
                if extras.hour_cache_write > 0 { hour_cache_rate(price) } else { price.cache_write };
            price.input.max(price.cache_read).max(cache_write)
        };
        Some(Price {
            input: input(short).max(input(long)),
            output: short.output.max(long.output),
            ..Price::default()
        })
    }
}

fn hour_cache_rate(price: Price) -> Usd {
    price.input.times(HOUR_CACHE_FACTOR).max(price.cache_write)
}

pub(super) fn search_fees(model: &str, searches: u64) -> Usd {
    if searches == 0 {
        return Usd::ZERO;
    }
    let fee = prices::search_fee(model);
    fee.usd.times(if fee.is_per_request { 1 } else { searches })
}
