use serde_json::{Value, json};

use super::*;
use crate::prices::in_dollars;

fn read(table: Value) -> BTreeMap<String, Rates> {
    read_table(&table.to_string()).unwrap()
}

/// A models.dev table of sellers, each with one model and its cost.
fn models_dev(listings: &[(&str, &str, Value)]) -> Value {
    let entry = |model: &str, cost: &Value| json!({"models": {model: {"cost": cost}}});
    listings.iter().map(|(seller, model, cost)| (*seller, entry(model, cost))).collect()
}

fn cost(input: f64, output: f64) -> Value {
    json!({"input": input, "output": output})
}

fn long_context(rates: Rates) -> Option<(u64, [f64; 4])> {
    rates.long_context.map(|long| (long.above, in_dollars(long.price)))
}

#[test]
fn models_dev_is_read_with_its_exact_threshold() {
    let cost = json!({
        "input": 2, "output": 10, "cache_read": 0.2, "cache_write": 3,
        "tiers": [
            {"tier": {"type": "context", "size": 272_000}, "input": 4, "output": 15, "cache_read": 0.5},
        ],
        "context_over_200k": {"input": 4, "output": 15},
    });
    let rates = read(models_dev(&[("openai", "GPT-9-2027-01-01", cost)]))["gpt-9"];
    assert_eq!(in_dollars(rates.ordinary), [2.0, 10.0, 0.2, 3.0]);
    assert_eq!(long_context(rates), Some((272_000, [4.0, 15.0, 0.5, 6.0])));
}

#[test]
fn an_older_models_dev_tier_starts_at_200k() {
    let cost = json!({"input": 4, "output": 10, "context_over_200k": cost(8.0, 15.0)});
    let rates = read(models_dev(&[("shop", "m", cost)]))["m"];
    assert_eq!(long_context(rates), Some((200_000, [8.0, 15.0, 8.0, 10.0])));
}

#[test]
fn litellm_is_read_without_its_other_service_tiers_and_modes() {
    let table = read(json!({
        "sample_spec": {"mode": "one of: chat, embedding", "input_cost_per_token": "a number"},
        "embed": {"mode": "embedding", "input_cost_per_token": 1e-7, "output_cost_per_token": 0},
        "claude-latest": {"alias_of": "claude-opus-9"},
        "us.anthropic.claude-opus-9-v1:0": {
            "litellm_provider": "bedrock", "mode": "chat",
            "input_cost_per_token": 3e-6, "output_cost_per_token": 1.5e-5,
            "cache_read_input_token_cost": 3e-7, "cache_creation_input_token_cost": 3.75e-6,
            "cache_creation_input_token_cost_above_1hr": 6e-6,
            "input_cost_per_token_above_200k_tokens": 6e-6,
            "output_cost_per_token_above_200k_tokens": 2.25e-5,
            "input_cost_per_token_above_100k_tokens_priority": 9e-5,
            "input_cost_per_image_above_128k_tokens": 1,
        },
    }));
    assert_eq!(Vec::from_iter(table.keys()), ["claude-opus-9"]);
    assert_eq!(in_dollars(table["claude-opus-9"].ordinary), [3.0, 15.0, 0.3, 3.75]);
    assert_eq!(long_context(table["claude-opus-9"]), Some((200_000, [6.0, 22.5, 0.6, 7.5])));
}

#[test]
fn several_tiers_become_the_dearest_from_the_lowest_threshold() {
    let tier = |from: f64, price: f64| {
        json!({
            "range": [from, 1e6], "input_cost_per_token": price, "output_cost_per_token": price,
        })
    };
    let tiers = [tier(0.0, 1e-6), tier(32_000.0, 2e-6), tier(128_000.0, 4e-6)];
    let rates = read(json!({"m": {"tiered_pricing": tiers}}))["m"];
    assert_eq!(in_dollars(rates.ordinary), [1.0, 1.0, 1.0, 1.25]);
    assert_eq!(long_context(rates), Some((32_000, [4.0, 4.0, 4.0, 5.0])));
}

#[test]
fn the_maker_wins_and_otherwise_the_dearest_reseller() {
    let table = read(models_dev(&[
        ("a-shop", "anthropic/claude-opus-9.1", cost(9.0, 90.0)),
        ("anthropic", "claude-opus-9-1", cost(5.0, 25.0)),
        ("google-vertex", "claude-opus-9-1@default", cost(6.0, 30.0)),
        ("b-shop", "open-model", cost(1.0, 2.0)),
        ("c-shop", "org/Open-Model", cost(3.0, 4.0)),
        ("d-shop", "open-model", cost(2.0, 3.0)),
    ]));
    let inputs = Vec::from_iter(table.iter().map(|(name, rates)| (&**name, rates.ordinary.input.dollars())));
    assert_eq!(inputs, [("claude-opus-9-1", 5.0), ("open-model", 3.0)]);
}

#[test]
fn only_a_maker_can_say_that_a_model_is_free() {
    let table = read(models_dev(&[
        ("github-copilot", "gpt-9", cost(0.0, 0.0)),
        ("zai", "glm-9-flash", cost(0.0, 0.0)),
        ("a-shop", "unpriced", Value::Null),
        ("b-shop", "half-priced", json!({"input": 1})),
    ]));
    assert_eq!(table, BTreeMap::from([("glm-9-flash".to_owned(), Rates::default())]));
}

#[test]
fn a_sellers_own_router_does_not_price_the_gemini_alias() {
    assert_eq!(Vec::from_iter(read(models_dev(&[("shop", "auto", cost(1.0, 1.0))])).keys()), ["shop/auto"]);
}

#[test]
fn zero_cache_prices_and_dear_reasoning_never_lower_the_charge() {
    let cost = json!({"input": 4, "output": 8, "reasoning": 12, "cache_read": 0, "cache_write": 0});
    let rates = read(models_dev(&[("shop", "claude-opus-5", cost)]))["claude-opus-5"];
    assert_eq!(in_dollars(rates.ordinary), [4.0, 12.0, 4.0, 5.0]);
}

#[test]
fn a_byte_order_mark_is_ignored() {
    assert!(read_table(&format!("\u{feff}{}", models_dev(&[("shop", "m", cost(1.0, 1.0))]))).is_ok());
}

#[test]
fn errors_name_the_cause_the_place_and_the_fix() {
    let deep = format!(r#"{{"m": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    for (text, words) in [
        ("", ["not valid JSON", "line 1", "api.json"]),
        ("{\n\"m\": {", ["not valid JSON", "line 2", "api.json"]),
        ("[1]", ["not a JSON object", "line 1", "api.json"]),
        (r#"{"data": [1], "n": 2}"#, ["no model", "input and output", "api.json"]),
        (r#"{"m": {"input_cost_per_token": "1"}}"#, ["`input_cost_per_token`", "`m`", "remove"]),
        (r#"{"m\n": {"output_cost_per_token": 1e300}}"#, ["too large", r"`m\n`", "remove"]),
        (r#"{"s": {"models": {"m": {"cost": {"input": -1}}}}}"#, ["negative", "`s/m`", "remove"]),
        (r#"{"s": {"models": {"m": {"cost": {"tiers": [1]}}}}}"#, ["`tier.size`", "`s/m`", "remove"]),
        (r#"{"m": {"tiered_pricing": 1}}"#, ["not a list", "`m`", "remove"]),
        (&deep, ["too deeply", "`m`", "remove"]),
    ] {
        let error = read_table(text).unwrap_err();
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}

#[test]
fn the_number_of_models_is_bounded() {
    let entry = json!({"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6});
    let table = |count| (0..count).map(|n| (format!("m{n}"), entry.clone())).collect::<Value>().to_string();
    assert_eq!(read_table(&table(MAX_MODELS)).unwrap().len(), MAX_MODELS);
    assert!(read_table(&table(MAX_MODELS + 1)).unwrap_err().contains("more than 10000 models"));
}
