//! The JSON that models.dev and LiteLLM publish. Fields that are not prices are ignored.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serde_json::value::RawValue;

use super::{ListedPrice, Listing, MAX_NAME_BYTES};
use crate::money::Usd;

pub(super) const FIX: &str =
    "use a whole copy of models.dev's api.json or LiteLLM's model_prices_and_context_window.json";

/// A format's names for its prices, and how many tokens a price is for.
struct Fields {
    input: &'static str,
    output: &'static str,
    reasoning: &'static str,
    cache_read: &'static str,
    cache_write: &'static str,
    tokens: f64,
}

const MODELS_DEV: Fields = Fields {
    input: "input",
    output: "output",
    reasoning: "reasoning",
    cache_read: "cache_read",
    cache_write: "cache_write",
    tokens: 1e6,
};

const LITELLM: Fields = Fields {
    input: "input_cost_per_token",
    output: "output_cost_per_token",
    reasoning: "output_cost_per_reasoning_token",
    cache_read: "cache_read_input_token_cost",
    cache_write: "cache_creation_input_token_cost",
    tokens: 1.0,
};

/// Every listing in `text`. At the top, models.dev has sellers, each with its `models`; LiteLLM has models.
pub(super) fn read(text: &str) -> Result<Vec<Listing>, String> {
    // One entry at a time becomes a `Value`, which takes many times the memory of its text.
    let entries: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(|error| {
        if error.is_data() {
            format!("it is not a JSON object, at line {}; {FIX}", error.line())
        } else {
            format!("it is not valid JSON: {error}; {FIX}")
        }
    })?;
    let mut listings = Vec::new();
    for (key, entry) in entries {
        let entry: Value = serde_json::from_str(entry.get()).map_err(|_| {
            fault_in(&key, "it is nested too deeply, or has a number or an escape that is out of range")
        })?;
        if let Some(models) = entry["models"].as_object() {
            for (model, entry) in models {
                let listing = models_dev(&key, model, &entry["cost"]);
                listings.push(listing.map_err(|cause| fault_in(&format!("{key}/{model}"), &cause))?);
            }
        } else if matches!(entry["mode"].as_str(), None | Some("chat" | "responses" | "completion")) {
            listings.push(litellm(&key, &entry).map_err(|cause| fault_in(&key, &cause))?);
        }
    }
    Ok(listings)
}

fn fault_in(entry: &str, cause: &str) -> String {
    let entry = &entry[..entry.floor_char_boundary(MAX_NAME_BYTES)];
    format!("in `{}`, {cause}; correct or remove that entry", entry.escape_debug())
}

fn models_dev(seller: &str, model: &str, cost: &Value) -> Result<Listing, String> {
    let mut tiers = Vec::new();
    for tier in list(cost, "tiers")? {
        if matches!(tier["tier"]["type"].as_str(), None | Some("context")) {
            tiers.push((threshold(&tier["tier"]["size"], "tier.size")?, MODELS_DEV.price(tier, "")?));
        }
    }
    // The older field, which is also written for a higher threshold, so `tiers` comes first.
    let over_200k = &cost["context_over_200k"];
    if tiers.is_empty() && !over_200k.is_null() {
        tiers.push((200_000, MODELS_DEV.price(over_200k, "")?));
    }
    Ok(Listing {
        seller: seller.to_owned(),
        model: model.to_owned(),
        ordinary: MODELS_DEV.price(cost, "")?,
        tiers,
    })
}

fn litellm(model: &str, entry: &Value) -> Result<Listing, String> {
    let mut ordinary = LITELLM.price(entry, "")?;
    let mut tiers = Vec::new();
    // A threshold is part of a field's name: `input_cost_per_token_above_272k_tokens`.
    let fields = entry.as_object().into_iter().flat_map(|entry| entry.keys());
    let thresholds: BTreeSet<u64> = fields
        .filter_map(|field| field.strip_suffix("k_tokens")?.rsplit_once("_above_")?.1.parse().ok())
        .collect();
    for thousands in thresholds {
        let price = LITELLM.price(entry, &format!("_above_{thousands}k_tokens"))?;
        tiers.push((thousands.saturating_mul(1000), price));
    }
    for tier in list(entry, "tiered_pricing")? {
        let price = LITELLM.price(tier, "")?;
        match threshold(&tier["range"][0], "range")? {
            0 => ordinary = price,
            above => tiers.push((above, price)),
        }
    }
    let seller = entry["litellm_provider"].as_str().unwrap_or_default().to_owned();
    Ok(Listing { seller, model: model.to_owned(), ordinary, tiers })
}

impl Fields {
    /// The prices in `entry`, from the fields whose names end in `suffix`.
    fn price(&self, entry: &Value, suffix: &str) -> Result<ListedPrice, String> {
        let per_million = |field: &str| {
            let field = format!("{field}{suffix}");
            let value = &entry[&field];
            if value.is_null() {
                return Ok(None);
            }
            let usd =
                value.as_f64().and_then(|dollars| Usd::from_dollars(dollars * (1e6 / self.tokens)).ok());
            usd.map(Some).ok_or_else(|| format!("`{field}` is negative, too large or not a number"))
        };
        // Reasoning is metered as output, and a few models charge more for it.
        let reasoning = per_million(self.reasoning)?.unwrap_or_default();
        Ok(ListedPrice {
            input: per_million(self.input)?,
            output: per_million(self.output)?.map(|output| output.max(reasoning)),
            cache_read: per_million(self.cache_read)?,
            cache_write: per_million(self.cache_write)?,
        })
    }
}

fn list<'a>(entry: &'a Value, field: &str) -> Result<&'a [Value], String> {
    match &entry[field] {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => Err(format!("`{field}` is not a list")),
    }
}

/// LiteLLM writes some as `256000.0`.
fn threshold(value: &Value, field: &str) -> Result<u64, String> {
    let tokens = value.as_f64().filter(|&tokens| tokens >= 0.0);
    tokens.map(|tokens| tokens as u64).ok_or_else(|| format!("a tier's `{field}` gives no number of tokens"))
}
