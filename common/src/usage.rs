//! What a turn used, and what it may use.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

use crate::money::Usd;

/// Tokens by kind. `input` leaves out cached tokens, for every provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
}

impl Tokens {
    pub fn total(self) -> u64 {
        [self.cache_read, self.cache_write, self.output].into_iter().fold(self.input, u64::saturating_add)
    }
}

impl Add for Tokens {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            cache_read: self.cache_read.saturating_add(other.cache_read),
            cache_write: self.cache_write.saturating_add(other.cache_write),
            output: self.output.saturating_add(other.output),
        }
    }
}

/// A quantity in both of the units that a budget can be set in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub usd: Usd,
    pub tokens: u64,
}

impl Amount {
    pub const ZERO: Self = Self { usd: Usd::ZERO, tokens: 0 };

    pub fn times(self, factor: u64) -> Self {
        Self { usd: self.usd.times(factor), tokens: self.tokens.saturating_mul(factor) }
    }

    /// Rounded down. `divisor` must not be zero.
    #[doc(hidden)]
    pub fn divided_by(self, divisor: u64) -> Self {
        Self { usd: Usd::from_micros(self.usd.micros() / divisor), tokens: self.tokens / divisor }
    }

    /// The larger value in each unit.
    pub fn max(self, other: Self) -> Self {
        Self { usd: self.usd.max(other.usd), tokens: self.tokens.max(other.tokens) }
    }

    /// The smaller value in each unit.
    pub fn min(self, other: Self) -> Self {
        Self { usd: self.usd.min(other.usd), tokens: self.tokens.min(other.tokens) }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { usd: self.usd + other.usd, tokens: self.tokens.saturating_add(other.tokens) }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { usd: self.usd - other.usd, tokens: self.tokens.saturating_sub(other.tokens) }
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

/// A ceiling: a budget's limit, or a turn's allowance. `None` leaves that unit free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cap {
    pub usd: Option<Usd>,
    pub tokens: Option<u64>,
}

impl Cap {
    pub const NONE: Self = Self { usd: None, tokens: None };

    pub fn is_set(self) -> bool {
        self != Self::NONE
    }

    pub fn covers(self, amount: Amount) -> bool {
        self.usd.is_none_or(|usd| amount.usd <= usd)
            && self.tokens.is_none_or(|tokens| amount.tokens <= tokens)
    }

    /// Whether it limits every unit that `other` does, at whatever level.
    pub fn limits_units_of(self, other: Self) -> bool {
        (self.usd.is_some() || other.usd.is_none()) && (self.tokens.is_some() || other.tokens.is_none())
    }

    /// `amount`, in only the units that this cap limits.
    pub fn with(self, amount: Amount) -> Self {
        Self { usd: self.usd.and(Some(amount.usd)), tokens: self.tokens.and(Some(amount.tokens)) }
    }

    /// The cap as a quantity, with zero for a free unit.
    pub fn amount(self) -> Amount {
        Amount { usd: self.usd.unwrap_or_default(), tokens: self.tokens.unwrap_or_default() }
    }

    /// What is left after `used`.
    pub fn less(self, used: Amount) -> Self {
        self.with(self.amount() - used)
    }

    /// The stricter of two caps, in each unit.
    pub fn tightest(self, other: Self) -> Self {
        fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self { usd: lower(self.usd, other.usd), tokens: lower(self.tokens, other.tokens) }
    }
}

/// Where a cost comes from, strongest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CostBasis {
    OperatorPrice,
    FlatCharge,
    Provider,
    ShippedPrice,
    #[default]
    Unknown,
}

/// Metered use of one model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelUsage {
    /// A validated id, or empty when the provider named none.
    pub model: String,
    pub requests: u64,
    pub tokens: Tokens,
    /// `None` when nothing prices this model: unknown is not zero.
    pub cost: Option<Usd>,
    pub basis: CostBasis,
}

/// Everything that one attempt has used so far. Always cumulative, so repeats are harmless.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// At most [`Usage::MAX_MODELS`].
    pub models: Vec<ModelUsage>,
    /// Charged on top of `models` for what could not be metered: a request cut off in flight.
    pub estimate: Amount,
    /// The dearest single request.
    pub largest_request: Amount,
}

impl Usage {
    pub const MAX_MODELS: usize = 16;

    /// Metered tokens; an estimate has no kind.
    pub fn tokens(&self) -> Tokens {
        self.models.iter().fold(Tokens::default(), |sum, model| sum + model.tokens)
    }

    /// What counts against a budget, estimate included.
    pub fn charge(&self) -> Amount {
        let usd = self.models.iter().filter_map(|model| model.cost).sum();
        Amount { usd, tokens: self.tokens().total() } + self.estimate
    }

    /// A model that was used and has no price.
    pub fn unpriced_model(&self) -> Option<&str> {
        self.models.iter().find(|model| model.cost.is_none()).map(|model| model.model.as_str())
    }
}

/// Micro-dollars per million tokens of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Price {
    pub input: Usd,
    pub output: Usd,
    pub cache_read: Usd,
    pub cache_write: Usd,
}

impl Price {
    /// Rounded up, so that many small requests cannot slip under a cap.
    pub fn of(self, tokens: Tokens) -> Usd {
        let total = [
            (self.input, tokens.input),
            (self.output, tokens.output),
            (self.cache_read, tokens.cache_read),
            (self.cache_write, tokens.cache_write),
        ]
        .into_iter()
        .map(|(price, count)| u128::from(price.micros()) * u128::from(count))
        .fold(0, u128::saturating_add);
        Usd::from_micros(u64::try_from(total.div_ceil(1_000_000)).unwrap_or(u64::MAX))
    }
}
