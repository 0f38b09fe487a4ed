//! Usage in the places that a binding's `usage` table names.

use remuda_common::binding::UsageFields;
use remuda_common::money::Usd;
use remuda_common::usage::Tokens;

use super::{Facts, Frame, Observation};
use crate::frame::{decode, whole_number};
use crate::spend::{Reading, each_kind, without_cached_input};

pub(super) fn validate(fields: &UsageFields) -> Result<(), String> {
    let UsageFields { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd, .. } =
        fields;
    let amounts = [input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd];
    if amounts.iter().all(|pointer| pointer.is_none()) {
        return Err("`usage` must name a token count or `cost_usd`".into());
    }
    match amounts
        .into_iter()
        .chain([&fields.model, &fields.request_id])
        .flatten()
        .find(|text| !text.starts_with('/'))
    {
        Some(text) => {
            Err(format!("`usage` takes JSON pointers such as \"/usage/input_tokens\", not {text:?}"))
        }
        None => Ok(()),
    }
}

pub(super) struct UsageReader<'a> {
    fields: &'a UsageFields,
    /// The highest totals so far, when lines are cumulative.
    tokens: Tokens,
    cost: Usd,
}

impl<'a> UsageReader<'a> {
    pub(super) fn new(fields: &'a UsageFields) -> Self {
        Self { fields, tokens: Tokens::default(), cost: Usd::ZERO }
    }

    pub(super) fn read(&mut self, frame: &Frame<'_>, facts: &mut Facts) {
        let fields = self.fields;
        let find = |pointer: &Option<String>| frame.pointer(pointer.as_deref()?);
        let count = |pointer| find(pointer).and_then(whole_number).unwrap_or(0);
        let mut tokens = Tokens {
            input: count(&fields.input_tokens),
            cache_read: count(&fields.cache_read_tokens),
            cache_write: count(&fields.cache_write_tokens),
            output: count(&fields.output_tokens),
        };
        if fields.input_includes_cached {
            tokens = without_cached_input(tokens);
        }
        let mut cost = find(&fields.cost_usd).and_then(|raw| Usd::from_dollars(raw.parse().ok()?).ok());
        if fields.cumulative {
            tokens = each_kind(tokens, self.tokens, u64::saturating_sub);
            cost = cost.map(|total| total - self.cost);
            self.tokens = self.tokens + tokens;
            self.cost += cost.unwrap_or_default();
        }
        facts.observe(Observation::Model(&find(&fields.model).and_then(decode).unwrap_or_default()));
        // What a cumulative line adds is new, even if the line names a request that was seen before.
        let id = if fields.cumulative { None } else { find(&fields.request_id) };
        let model = facts.model().map(str::to_owned);
        facts.observe(Observation::Billed(Reading {
            cost,
            ..Reading::unpriced(id, model.as_deref(), tokens)
        }));
    }
}
