//! Reading a price table that someone else publishes, and choosing one price for each model in it.

mod formats;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::operator::usual_cache_write;
use super::{LongContext, Rates, canonical_name, scaled};
use crate::money::Usd;
use crate::usage::Price;

/// Several times what either table holds, and few enough to keep in memory and send to nodes.
const MAX_MODELS: usize = 10_000;
/// Far longer than any real name.
const MAX_NAME_BYTES: usize = 200;

/// How the names of a maker's models start, and what the two formats call that maker. Cohere is left out,
/// because LiteLLM lists several of its models at zero.
const MAKERS: &[(&[&str], &[&str])] = &[
    (&["claude"], &["anthropic"]),
    (&["gpt", "chat", "codex", "o1", "o3", "o4"], &["openai", "text-completion-openai"]),
    (&["gemini"], &["google", "google-vertex", "gemini", "vertex_ai", "vertex_ai-language-models"]),
    (&["grok"], &["xai"]),
    (&["deepseek"], &["deepseek"]),
    (&["mistral", "codestral", "devstral", "magistral", "ministral", "pixtral"], &["mistral"]),
    (&["kimi", "moonshot"], &["moonshotai", "moonshot"]),
    (&["glm"], &["zai"]),
    (&["qwen", "qwq"], &["alibaba", "dashscope"]),
    (&["minimax"], &["minimax"]),
    (&["mimo"], &["xiaomi", "xiaomi_mimo"]),
    (&["sonar"], &["perplexity"]),
];

/// One seller's prices for one model, as a table lists them.
struct Listing {
    seller: String,
    model: String,
    ordinary: ListedPrice,
    /// Prices for requests longer than so many tokens.
    tiers: Vec<(u64, ListedPrice)>,
}

/// Per million tokens.
#[derive(Clone, Copy, Default)]
struct ListedPrice {
    input: Option<Usd>,
    output: Option<Usd>,
    cache_read: Option<Usd>,
    cache_write: Option<Usd>,
}

/// A listing with its gaps filled.
struct Offer {
    is_from_maker: bool,
    rates: Rates,
}

/// Reads models.dev's `api.json` or LiteLLM's `model_prices_and_context_window.json`, keyed by canonical
/// name. The maker's own price wins, and otherwise the dearest.
pub fn read_table(text: &str) -> Result<BTreeMap<String, Rates>, String> {
    let mut best: BTreeMap<String, Offer> = BTreeMap::new();
    for listing in formats::read(text.strip_prefix('\u{feff}').unwrap_or(text))? {
        let name = canonical_name(&format!("{}/{}", listing.seller, listing.model));
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            continue;
        }
        let Some(offer) = listing.offer(&name) else { continue };
        if best.get(&name).is_none_or(|other| offer.rank() > other.rank()) {
            best.insert(name, offer);
        }
        if best.len() > MAX_MODELS {
            return Err(format!("it prices more than {MAX_MODELS} models; remove those that you do not use"));
        }
    }
    if best.is_empty() {
        return Err(format!("no model in it has prices for input and output tokens; {}", formats::FIX));
    }
    Ok(best.into_iter().map(|(name, offer)| (name, offer.rates)).collect())
}

impl Listing {
    fn offer(&self, name: &str) -> Option<Offer> {
        let (input, output) = (self.ordinary.input?, self.ordinary.output?);
        let is_from_maker = MAKERS.iter().any(|(starts, makers)| {
            makers.contains(&self.seller.as_str()) && starts.iter().any(|start| name.starts_with(start))
        });
        // A reseller's zero is a trial or a subscription, and says nothing of what others pay.
        if input + output == Usd::ZERO && !is_from_maker {
            return None;
        }
        let ordinary = Price {
            input,
            output,
            cache_read: nonzero(self.ordinary.cache_read).unwrap_or(input),
            cache_write: nonzero(self.ordinary.cache_write).unwrap_or_else(|| usual_cache_write(name, input)),
        };
        // `Rates` holds one tier. Several become the dearest of them from the lowest threshold, which
        // never charges too little.
        let long_context = self
            .tiers
            .iter()
            .map(|&(above, tier)| LongContext { above, price: tier_price(tier, ordinary) })
            .filter(|tier| tier.price != ordinary)
            .reduce(|a, b| LongContext { above: a.above.min(b.above), price: dearer(a.price, b.price) });
        Some(Offer { is_from_maker, rates: Rates { ordinary, long_context } })
    }
}

impl Offer {
    /// The highest wins.
    fn rank(&self) -> (bool, [Usd; 4]) {
        let (short, long) = (self.rates.ordinary, self.rates.at(u64::MAX));
        let prices =
            [short.input + short.output, long.input + long.output, short.cache_write, short.cache_read];
        (self.is_from_maker, prices)
    }
}

/// Cache prices that a tier leaves out rise as its input does.
fn tier_price(tier: ListedPrice, ordinary: Price) -> Price {
    let input = tier.input.unwrap_or(ordinary.input);
    let cache = |listed, ordinary_price| {
        nonzero(listed).unwrap_or_else(|| scaled(ordinary_price, ordinary.input, input))
    };
    let price = Price {
        input,
        output: tier.output.unwrap_or(ordinary.output),
        cache_read: cache(tier.cache_read, ordinary.cache_read),
        cache_write: cache(tier.cache_write, ordinary.cache_write),
    };
    dearer(price, ordinary)
}

/// Both tables write zero for a cache price that does not apply.
fn nonzero(price: Option<Usd>) -> Option<Usd> {
    price.filter(|&price| price > Usd::ZERO)
}

fn dearer(a: Price, b: Price) -> Price {
    Price {
        input: a.input.max(b.input),
        output: a.output.max(b.output),
        cache_read: a.cache_read.max(b.cache_read),
        cache_write: a.cache_write.max(b.cache_write),
    }
}
