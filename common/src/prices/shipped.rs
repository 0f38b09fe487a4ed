//! Looking a model up in the shipped figures, under any of its names.

use super::aliases::resolve;
use super::catalogue::{FAST_PERCENT, LONG_CONTEXT, MODELS, PerMillion};
use super::{LongContext, Rates};
use crate::money::Usd;
use crate::usage::Price;

const USUAL_FAST_PERCENT: u64 = 200;
const GEMINI_FAST_PERCENT: u64 = 180;

/// The largest sizes that the vendor allows, betas included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModelLimits {
    pub context_tokens: u64,
    pub output_tokens: u64,
}

/// The vendor's fee for one web search. The results are charged as input besides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SearchFee {
    pub usd: Usd,
    /// Charged once for a request that searched at all, and not for each query.
    pub is_per_request: bool,
}

/// The ordinary price of `model`, which may be an alias, or spelled as any vendor or cloud spells it.
pub fn shipped(model: &str) -> Option<Price> {
    shipped_for(model, 0)
}

/// The price of one request whose input, cached tokens included, is `context_tokens` long.
pub fn shipped_for(model: &str, context_tokens: u64) -> Option<Price> {
    shipped_rates(model).map(|rates| rates.at(context_tokens))
}

/// The prices of `model`. An alias has those of the dearest model that it usually stands for.
pub fn shipped_rates(model: &str) -> Option<Rates> {
    let name = resolve(model);
    let &(_, ordinary, ..) = MODELS.iter().find(|(model, ..)| *model == name)?;
    let long_context = match LONG_CONTEXT.iter().find(|(model, ..)| *model == name) {
        Some(&(_, above, long)) => Some(LongContext { above, price: price(long)? }),
        None => None,
    };
    Some(Rates { ordinary: price(ordinary)?, long_context })
}

/// How long a request to `model`, and its reply, can be.
pub fn limits(model: &str) -> Option<ModelLimits> {
    let name = resolve(model);
    let &(_, _, context_tokens, output_tokens) = MODELS.iter().find(|(model, ..)| *model == name)?;
    Some(ModelLimits { context_tokens, output_tokens })
}

/// What the vendor's fast or priority tier costs, as a percentage of the ordinary price.
pub fn fast_percent(model: &str) -> u64 {
    let name = resolve(model);
    if name.starts_with("gemini-") && MODELS.iter().any(|(model, ..)| *model == name) {
        return GEMINI_FAST_PERCENT;
    }
    FAST_PERCENT.iter().find(|(model, _)| *model == name).map_or(USUAL_FAST_PERCENT, |&(_, percent)| percent)
}

/// What the vendor charges when `model` searches the web. Free quotas are not counted.
pub fn search_fee(model: &str) -> SearchFee {
    let (micros, is_per_request) = match resolve(model).strip_prefix("gemini-") {
        Some(version) if version.starts_with("1.") || version.starts_with("2.") => (35_000, true),
        Some(_) => (14_000, false),
        None => (10_000, false),
    };
    SearchFee { usd: Usd::from_micros(micros), is_per_request }
}

fn price(dollars: PerMillion) -> Option<Price> {
    let [input, output, cache_read, cache_write] = dollars.map(|dollars| Usd::from_dollars(dollars).ok());
    Some(Price { input: input?, output: output?, cache_read: cache_read?, cache_write: cache_write? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prices::in_dollars;
    use crate::usage::Tokens;

    #[test]
    fn the_table_gives_the_costs_that_the_clis_report() {
        let tokens = Tokens { input: 800, cache_read: 200, cache_write: 0, output: 50 };
        for (model, micros) in [
            ("sonnet", 2120),
            ("claude-opus-5-6", 4240),
            ("claude-sonnet-5-5", 2120),
            ("anthropic/claude-sonnet-4-5", 3210),
        ] {
            assert_eq!(shipped(model).unwrap().of(tokens).micros(), micros, "{model}");
        }
    }

    #[test]
    fn the_names_that_users_type_have_prices() {
        for (model, input_and_output) in [
            ("claude-sonnet-5.5", [2.0, 10.0]),
            ("us.anthropic.claude-sonnet-5-5", [2.0, 10.0]),
            ("claude-sonnet-4-5@20250929", [3.0, 15.0]),
            ("claude-haiku-4-5-20251001", [1.0, 5.0]),
            ("claude-opus-4-1", [15.0, 75.0]),
            ("opus[1m]", [4.0, 20.0]),
            ("opusplan", [4.0, 20.0]),
            ("flash", [1.5, 9.0]),
            ("gemini-2.5-pro", [1.25, 10.0]),
            ("gemini-3-flash", [1.5, 9.0]),
            ("gemini-3-pro-preview", [2.0, 12.0]),
            ("gpt-4o-2024-08-06", [2.5, 10.0]),
            ("gpt-4o-2024-05-13", [5.0, 15.0]),
            ("gpt-5.1-codex", [1.25, 10.0]),
            ("gpt-5.2-codex", [1.75, 14.0]),
        ] {
            assert_eq!(in_dollars(shipped(model).expect(model))[..2], input_and_output, "{model}");
        }
    }

    #[test]
    fn similar_names_have_no_price() {
        for model in
            ["gpt-5.4-ultra", "claude-opus-9", "claude-opus-5-fast", "openrouter/auto", "", "é-20251001"]
        {
            assert_eq!((shipped(model), limits(model)), (None, None), "{model}");
        }
    }

    #[test]
    fn a_long_request_costs_more_per_token() {
        assert_eq!(shipped_for("gpt-5.4", 272_000), shipped("gpt-5.4"));
        assert!(shipped_for("gpt-5.4", 272_001).unwrap().input > shipped("gpt-5.4").unwrap().input);
    }

    #[test]
    fn every_row_can_be_found_and_agrees_with_the_others() {
        assert!(MODELS.is_sorted_by(|a, b| a.0 < b.0));
        for &(model, dollars, ..) in MODELS {
            assert_eq!(resolve(model), model);
            assert_eq!(shipped(model).map(in_dollars), Some(dollars), "{model}");
        }
        for &(model, above, long) in LONG_CONTEXT {
            let ordinary = in_dollars(shipped(model).expect(model));
            assert!(ordinary.iter().zip(long).all(|(&ordinary, long)| ordinary < long), "{model}");
            assert!(above < limits(model).unwrap().context_tokens, "{model}");
        }
        assert!(FAST_PERCENT.iter().all(|(model, _)| shipped(model).is_some()));
    }

    #[test]
    fn limits_include_betas() {
        let with_beta = ModelLimits { context_tokens: 1_000_000, output_tokens: 64_000 };
        assert_eq!(limits("claude-sonnet-4-5@20250929"), Some(with_beta));
    }

    #[test]
    fn the_fast_tier_costs_double_unless_the_vendor_says_otherwise() {
        let models = ["opus", "unknown", "gemini-9", "openai/gpt-5.5", "flash"];
        assert_eq!(models.map(fast_percent), [200, 200, 200, 250, 180]);
    }

    #[test]
    fn gemini_charges_for_search_by_generation() {
        for (model, micros, is_per_request) in [
            ("gemini-2.5-flash", 35_000, true),
            ("flash", 14_000, false),
            ("gemini-4-neon", 14_000, false),
            ("sonnet", 10_000, false),
            ("unknown", 10_000, false),
        ] {
            assert_eq!(search_fee(model), SearchFee { usd: Usd::from_micros(micros), is_per_request });
        }
    }
}
