//! The shipped price table, which an operator's `[prices]` override and extend.
//!
//! The figures are those of the model catalogue in `@earendil-works/pi-ai` 1.10.0, read on 2026-12-25.
//! Where it gives no price for a cache read or write, the input price stands in. It lacks
//! `claude-opus-5-6`, `claude-sonnet-5-6` and `claude-sonnet-4-5`: their rows give the costs that Claude
//! Code 2.1.358 and OpenCode 1.19.5 report, with cache writes at 1.25 times input, as for the other
//! Claude models.

use crate::money::Usd;
use crate::usage::Price;

/// Dollars per million tokens: input, output, cache read, cache write.
type Rates = [f64; 4];

const MODELS: &[(&str, Rates)] = &[
    ("claude-fable-5", [10.0, 50.0, 1.0, 12.5]),
    ("claude-fable-5-1", [10.0, 50.0, 0.25, 12.5]),
    ("claude-fable-5-2", [8.0, 40.0, 0.2, 10.0]),
    ("claude-haiku-4-5", [1.0, 5.0, 0.1, 1.25]),
    ("claude-haiku-5-5", [0.1, 0.5, 0.01, 0.125]),
    ("claude-opus-4-5", [5.0, 25.0, 0.5, 6.25]),
    ("claude-opus-4-6", [5.0, 25.0, 0.5, 6.25]),
    ("claude-opus-4-7", [5.0, 25.0, 0.5, 6.25]),
    ("claude-opus-4-8", [5.0, 25.0, 0.5, 6.25]),
    ("claude-opus-5", [5.0, 25.0, 0.5, 6.25]),
    ("claude-opus-5-5", [4.0, 20.0, 0.2, 5.0]),
    ("claude-opus-5-6", [4.0, 20.0, 0.2, 5.0]),
    ("claude-sonnet-4-5", [3.0, 15.0, 0.3, 3.75]),
    ("claude-sonnet-4-6", [3.0, 15.0, 0.3, 3.75]),
    ("claude-sonnet-5", [2.0, 10.0, 0.2, 2.5]),
    ("claude-sonnet-5-5", [2.0, 10.0, 0.1, 2.5]),
    ("claude-sonnet-5-6", [2.0, 10.0, 0.1, 2.5]),
    ("gemini-2.5-flash", [0.3, 2.5, 0.03, 0.3]),
    ("gemini-2.5-flash-lite", [0.1, 0.4, 0.01, 0.1]),
    ("gemini-2.5-pro", [0.75, 3.75, 0.075, 0.75]),
    ("gemini-3-flash-preview", [0.5, 3.0, 0.05, 0.5]),
    ("gemini-3.1-flash-lite", [0.25, 1.5, 0.025, 0.25]),
    ("gemini-3.1-pro-preview", [2.0, 12.0, 0.2, 2.0]),
    ("gemini-3.1-pro-preview-customtools", [2.0, 12.0, 0.2, 2.0]),
    ("gemini-3.5-flash", [1.5, 9.0, 0.15, 1.5]),
    ("gemini-3.5-flash-lite", [0.3, 2.5, 0.03, 0.3]),
    ("gemini-3.6-flash", [0.75, 3.75, 0.075, 0.75]),
    ("gemini-3.7-flash", [0.75, 3.75, 0.075, 0.75]),
    ("gemini-3.8-flash", [0.75, 3.75, 0.075, 0.75]),
    ("gemini-4-argon", [4.0, 20.0, 0.2, 4.0]),
    ("gemini-4-carbon", [4.0, 20.0, 0.2, 4.0]),
    ("gemini-4-hydrogen", [1.5, 7.5, 0.075, 1.5]),
    ("gemini-4-neon", [3.0, 15.0, 0.15, 3.0]),
    ("gpt-4.1", [2.0, 8.0, 0.5, 2.0]),
    ("gpt-4.1-mini", [0.4, 1.6, 0.1, 0.4]),
    ("gpt-4o", [2.5, 10.0, 1.25, 2.5]),
    ("gpt-4o-mini", [0.15, 0.6, 0.075, 0.15]),
    ("gpt-5", [1.25, 10.0, 0.125, 1.25]),
    ("gpt-5-mini", [0.25, 2.0, 0.025, 0.25]),
    ("gpt-5-nano", [0.05, 0.4, 0.005, 0.05]),
    ("gpt-5-pro", [15.0, 120.0, 15.0, 15.0]),
    ("gpt-5.1", [1.25, 10.0, 0.125, 1.25]),
    ("gpt-5.2", [1.75, 14.0, 0.175, 1.75]),
    ("gpt-5.2-pro", [21.0, 168.0, 21.0, 21.0]),
    ("gpt-5.3-codex", [1.75, 14.0, 0.175, 1.75]),
    ("gpt-5.4", [2.5, 15.0, 0.25, 2.5]),
    ("gpt-5.4-mini", [0.75, 4.5, 0.075, 0.75]),
    ("gpt-5.4-nano", [0.2, 1.25, 0.02, 0.2]),
    ("gpt-5.4-pro", [30.0, 180.0, 30.0, 30.0]),
    ("gpt-5.5", [5.0, 30.0, 0.5, 5.0]),
    ("gpt-5.5-pro", [30.0, 180.0, 30.0, 30.0]),
    ("gpt-5.6-cyber", [12.5, 75.0, 1.25, 15.625]),
    ("gpt-5.6-luna", [0.2, 1.2, 0.02, 0.25]),
    ("gpt-5.6-sol", [4.0, 20.0, 0.4, 5.0]),
    ("gpt-5.6-terra", [2.0, 12.0, 0.2, 2.5]),
    ("gpt-6-astra", [10.0, 50.0, 1.0, 12.5]),
    ("gpt-6-cyber", [20.0, 100.0, 2.0, 25.0]),
    ("gpt-6-luna", [0.1, 0.5, 0.01, 0.125]),
    ("gpt-6-sol", [2.0, 10.0, 0.2, 2.5]),
    ("gpt-6.1-sol", [2.0, 10.0, 0.1, 2.5]),
    ("gpt-6.1-terra", [1.0, 5.0, 0.05, 1.25]),
    ("gpt-6.2-astra", [8.0, 40.0, 0.4, 10.0]),
    ("gpt-6.2-sol", [2.0, 10.0, 0.1, 2.5]),
    ("gpt-6.3-astra", [8.0, 40.0, 0.4, 10.0]),
    ("o3", [2.0, 8.0, 0.5, 2.0]),
    ("o3-pro", [20.0, 80.0, 20.0, 20.0]),
];

/// Models that charge more for a request whose whole input passes so many tokens.
const LONG_CONTEXT: &[(&str, u64, Rates)] = &[
    ("claude-haiku-5-5", 100_000, [0.5, 2.5, 0.05, 0.625]),
    ("gemini-3.1-pro-preview", 200_000, [4.0, 18.0, 0.4, 4.0]),
    ("gemini-3.1-pro-preview-customtools", 200_000, [4.0, 18.0, 0.4, 4.0]),
    ("gpt-5.4", 272_000, [5.0, 22.5, 0.5, 5.0]),
    ("gpt-5.4-pro", 272_000, [60.0, 270.0, 60.0, 60.0]),
    ("gpt-5.5", 272_000, [10.0, 45.0, 1.0, 10.0]),
    ("gpt-5.5-pro", 272_000, [60.0, 270.0, 60.0, 60.0]),
    ("gpt-5.6-luna", 272_000, [0.4, 1.8, 0.04, 0.5]),
    ("gpt-5.6-sol", 272_000, [8.0, 30.0, 0.8, 10.0]),
    ("gpt-5.6-terra", 272_000, [4.0, 18.0, 0.4, 5.0]),
    ("gpt-6-astra", 272_000, [20.0, 75.0, 2.0, 25.0]),
    ("gpt-6-cyber", 272_000, [40.0, 150.0, 4.0, 50.0]),
    ("gpt-6-luna", 272_000, [0.2, 0.75, 0.02, 0.25]),
    ("gpt-6-sol", 272_000, [4.0, 15.0, 0.4, 5.0]),
    ("gpt-6.1-sol", 272_000, [4.0, 15.0, 0.2, 5.0]),
    ("gpt-6.1-terra", 272_000, [2.0, 7.5, 0.1, 2.5]),
    ("gpt-6.2-astra", 272_000, [16.0, 60.0, 0.8, 20.0]),
    ("gpt-6.2-sol", 272_000, [4.0, 15.0, 0.2, 5.0]),
    ("gpt-6.3-astra", 272_000, [16.0, 60.0, 0.8, 20.0]),
];

/// Claude's tier names, as the newest model of each. A turn is priced by the model that answers it.
const ALIASES: [(&str, &str); 4] = [
    ("haiku", "claude-haiku-5-5"),
    ("sonnet", "claude-sonnet-5-6"),
    ("opus", "claude-opus-5-6"),
    ("fable", "claude-fable-5-2"),
];

/// The ordinary price of `model`, which may carry a `vendor/` prefix, a date or a `[1m]` suffix.
pub fn shipped(model: &str) -> Option<Price> {
    shipped_for(model, 0)
}

/// The price of one request whose input, cached tokens included, is `context_tokens` long.
pub fn shipped_for(model: &str, context_tokens: u64) -> Option<Price> {
    let name = base_name(model);
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, model)| model);
    let long = LONG_CONTEXT.iter().find(|&&(model, above, _)| model == name && context_tokens > above);
    let rates = match long {
        Some((_, _, rates)) => rates,
        None => MODELS.iter().find(|(model, _)| *model == name).map(|(_, rates)| rates)?,
    };
    let [input, output, cache_read, cache_write] = rates.map(|dollars| Usd::from_dollars(dollars).ok());
    Some(Price { input: input?, output: output?, cache_read: cache_read?, cache_write: cache_write? })
}

/// `model` without its vendor, date and context suffix.
pub fn base_name(model: &str) -> &str {
    let name = model.rsplit('/').next().unwrap_or(model);
    let name = name.split('[').next().unwrap_or(name);
    // In a shape, `#` stands for any digit.
    let without = |shape: &str| {
        let (stem, date) = name.split_at_checked(name.len().checked_sub(shape.len())?)?;
        let fits =
            |(byte, wanted): (u8, u8)| if wanted == b'#' { byte.is_ascii_digit() } else { byte == wanted };
        date.bytes().zip(shape.bytes()).all(fits).then_some(stem)
    };
    without("-20######").or_else(|| without("-20##-##-##")).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;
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
    fn decorated_names_are_found_and_similar_ones_are_not() {
        for model in ["claude-haiku-4-5-20251001", "gpt-4o-2024-08-06", "opus[1m]"] {
            assert!(shipped(model).is_some(), "{model}");
        }
        for model in ["gpt-5.4-ultra", "claude-opus-9", "", "é-20251001"] {
            assert_eq!(shipped(model), None, "{model}");
        }
    }

    #[test]
    fn a_long_request_costs_more_per_token() {
        assert_eq!(shipped_for("gpt-5.4", 272_000), shipped("gpt-5.4"));
        assert!(shipped_for("gpt-5.4", 272_001).unwrap().input > shipped("gpt-5.4").unwrap().input);
    }
}
