//! Usage, amounts and prices on the wire.

use remuda_proto::v1 as pb;

use super::Malformed;
use crate::limits::is_identifier;
use crate::money::Usd;
use crate::prices::{LongContext, Rates};
use crate::usage::{Amount, Cap, CostBasis, ModelUsage, Price, Tokens, Usage};

/// A peer's negative figure is worth nothing; it must never refund a budget.
pub(super) fn usd(micros: i64) -> Usd {
    Usd::from_wire(micros).unwrap_or_default()
}

impl From<Tokens> for pb::Tokens {
    fn from(tokens: Tokens) -> Self {
        Self {
            input_tokens: tokens.input,
            cache_read_tokens: tokens.cache_read,
            cache_write_tokens: tokens.cache_write,
            output_tokens: tokens.output,
        }
    }
}

impl From<pb::Tokens> for Tokens {
    fn from(tokens: pb::Tokens) -> Self {
        Self {
            input: tokens.input_tokens,
            cache_read: tokens.cache_read_tokens,
            cache_write: tokens.cache_write_tokens,
            output: tokens.output_tokens,
        }
    }
}

impl From<Amount> for pb::Amount {
    fn from(amount: Amount) -> Self {
        Self { usd_micros: amount.usd.to_wire(), tokens: amount.tokens }
    }
}

impl From<Option<pb::Amount>> for Amount {
    fn from(amount: Option<pb::Amount>) -> Self {
        amount.map_or(Self::ZERO, |amount| Self { usd: usd(amount.usd_micros), tokens: amount.tokens })
    }
}

impl From<Cap> for pb::Cap {
    fn from(cap: Cap) -> Self {
        Self { usd_micros: cap.usd.map(Usd::to_wire), tokens: cap.tokens }
    }
}

impl From<Option<pb::Cap>> for Cap {
    /// A negative cap allows nothing. For a user's input, see [`Cap::checked`].
    fn from(cap: Option<pb::Cap>) -> Self {
        cap.map_or(Self::NONE, |cap| Self { usd: cap.usd_micros.map(usd), tokens: cap.tokens })
    }
}

impl Cap {
    pub fn checked(field: &str, cap: Option<pb::Cap>) -> Result<Self, Malformed> {
        if cap.and_then(|cap| cap.usd_micros).is_some_and(i64::is_negative) {
            return Err(Malformed::new("usd_micros", "cannot be negative").within(field));
        }
        Ok(cap.into())
    }
}

impl From<CostBasis> for pb::CostBasis {
    fn from(basis: CostBasis) -> Self {
        match basis {
            CostBasis::OperatorPrice => Self::OperatorPrice,
            CostBasis::FlatCharge => Self::FlatCharge,
            CostBasis::Provider => Self::Provider,
            CostBasis::ShippedPrice => Self::ShippedPrice,
            CostBasis::Unknown => Self::Unspecified,
        }
    }
}

impl From<pb::CostBasis> for CostBasis {
    fn from(basis: pb::CostBasis) -> Self {
        match basis {
            pb::CostBasis::OperatorPrice => Self::OperatorPrice,
            pb::CostBasis::FlatCharge => Self::FlatCharge,
            pb::CostBasis::Provider => Self::Provider,
            pb::CostBasis::ShippedPrice => Self::ShippedPrice,
            pb::CostBasis::Unspecified => Self::Unknown,
        }
    }
}

impl From<&Usage> for pb::Usage {
    fn from(usage: &Usage) -> Self {
        let model = |model: &ModelUsage| pb::ModelUsage {
            model: model.model.clone(),
            requests: model.requests,
            tokens: Some(model.tokens.into()),
            cost_usd_micros: model.cost.map(Usd::to_wire),
            basis: pb::CostBasis::from(model.basis).into(),
        };
        Self {
            models: usage.models.iter().map(model).collect(),
            estimate: Some(usage.estimate.into()),
            largest_request: Some(usage.largest_request.into()),
        }
    }
}

impl From<Option<&pb::Usage>> for Usage {
    /// Nothing that was billed is dropped: models past the bound are kept as an estimate.
    fn from(usage: Option<&pb::Usage>) -> Self {
        let Some(usage) = usage else { return Self::default() };
        let model = |model: &pb::ModelUsage| ModelUsage {
            model: if is_identifier(&model.model) { model.model.clone() } else { String::new() },
            requests: model.requests,
            tokens: model.tokens.unwrap_or_default().into(),
            cost: model.cost_usd_micros.and_then(|micros| Usd::from_wire(micros).ok()),
            basis: model.basis().into(),
        };
        let mut models = usage.models.iter().map(model);
        let kept = models.by_ref().take(Self::MAX_MODELS).collect();
        let excess = Self { models: models.collect(), ..Self::default() }.charge();
        Self {
            models: kept,
            estimate: Amount::from(usage.estimate) + excess,
            largest_request: usage.largest_request.into(),
        }
    }
}

impl From<Price> for pb::Price {
    fn from(price: Price) -> Self {
        Self {
            input_usd_micros: price.input.to_wire(),
            output_usd_micros: price.output.to_wire(),
            cache_read_usd_micros: price.cache_read.to_wire(),
            cache_write_usd_micros: price.cache_write.to_wire(),
            long_context: None,
        }
    }
}

impl From<pb::Price> for Price {
    fn from(price: pb::Price) -> Self {
        Self {
            input: usd(price.input_usd_micros),
            output: usd(price.output_usd_micros),
            cache_read: usd(price.cache_read_usd_micros),
            cache_write: usd(price.cache_write_usd_micros),
        }
    }
}

impl From<Rates> for pb::Price {
    fn from(rates: Rates) -> Self {
        let long_context = rates.long_context.map(|LongContext { above, price }| pb::LongContextPrice {
            above_tokens: above,
            input_usd_micros: price.input.to_wire(),
            output_usd_micros: price.output.to_wire(),
            cache_read_usd_micros: price.cache_read.to_wire(),
            cache_write_usd_micros: price.cache_write.to_wire(),
        });
        Self { long_context, ..rates.ordinary.into() }
    }
}

impl From<pb::Price> for Rates {
    fn from(price: pb::Price) -> Self {
        let long_context = price.long_context.map(|long| LongContext {
            above: long.above_tokens,
            price: Price {
                input: usd(long.input_usd_micros),
                output: usd(long.output_usd_micros),
                cache_read: usd(long.cache_read_usd_micros),
                cache_write: usd(long.cache_write_usd_micros),
            },
        });
        Self { ordinary: price.into(), long_context }
    }
}
