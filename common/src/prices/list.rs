//! The operator's prices, and which of them a model gets.

use std::collections::BTreeMap;

use super::{Rates, base_name, canonical_name, is_alias_for, shipped_rates};

/// Prices by the names that the operator gave them.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PriceList {
    by_name: BTreeMap<String, Rates>,
    by_canonical_name: BTreeMap<String, Rates>,
}

impl FromIterator<(String, Rates)> for PriceList {
    fn from_iter<I: IntoIterator<Item = (String, Rates)>>(entries: I) -> Self {
        let by_name = BTreeMap::from_iter(entries);
        // A price for one reseller's copy of a model, such as `reseller/model`, says nothing of another's.
        let plain = by_name.iter().filter(|(name, _)| !name.contains('/'));
        let by_canonical_name = plain.map(|(name, rates)| (canonical_name(name), *rates)).collect();
        Self { by_name, by_canonical_name }
    }
}

impl PriceList {
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Rates)> {
        self.by_name.iter()
    }

    /// These prices, and those of `weaker` for the models that these do not cover under any name.
    pub fn over(&self, weaker: &Self) -> Self {
        let is_covered = |model: &str| {
            self.named(model).is_some() || self.by_name.keys().any(|alias| is_alias_for(alias, model))
        };
        let others = weaker.iter().filter(|(model, _)| !is_covered(model));
        others.chain(self.iter()).map(|(model, rates)| (model.clone(), *rates)).collect()
    }

    /// The price of a reply from `model`, in a turn that asked for `asked`.
    pub fn find(&self, model: &str, asked: Option<&str>) -> Option<Rates> {
        let is_same_model = |asked: &&str| {
            // A server may add to the name that it was asked for, but `gpt-5-pro` is not a spelling of `gpt-5`.
            let is_decorated = model.contains(base_name(asked)) && shipped_rates(model).is_none();
            is_decorated || canonical_name(asked) == canonical_name(model) || is_alias_for(asked, model)
        };
        let as_asked = asked.filter(is_same_model).and_then(|asked| self.named(asked));
        self.by_name.get(model).copied().or(as_asked).or_else(|| self.named(model))
    }

    fn named(&self, model: &str) -> Option<Rates> {
        let unprefixed = model.split_once('/').map(|(_, name)| name);
        let written = [Some(model), unprefixed].into_iter().flatten().find_map(|name| self.by_name.get(name));
        written.or_else(|| self.by_canonical_name.get(&canonical_name(model))).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::money::Usd;
    use crate::usage::Price;

    fn list(entries: &[(&str, u64)]) -> PriceList {
        let rates = |input| Price { input: Usd::from_micros(input), ..Price::default() }.into();
        entries.iter().map(|&(model, input)| (model.to_owned(), rates(input))).collect()
    }

    fn input_price(list: &PriceList, model: &str, asked: &str) -> Option<u64> {
        list.find(model, Some(asked)).map(|rates| rates.ordinary.input.micros())
    }

    #[test]
    fn a_price_is_for_one_model_under_any_of_its_names() {
        let list = list(&[("gpt-5", 1), ("sonnet", 2), ("llama", 3), ("reseller/gpt-4.1", 4)]);
        for (model, asked, expected) in [
            ("gpt-5-2025-08-07", "gpt-5", Some(1)),
            ("openai/gpt-5", "other", Some(1)),
            ("gpt-5-pro", "gpt-5", None),
            ("gpt-5.4", "gpt-5", None),
            ("claude-sonnet-5-6", "sonnet", Some(2)),
            ("claude-haiku-4-5", "sonnet", None),
            ("llama-q4", "llama", Some(3)),
            ("gpt-4.1", "reseller/gpt-4.1", Some(4)),
            ("gpt-4.1", "gpt-4.1", None),
        ] {
            assert_eq!(input_price(&list, model, asked), expected, "{model} for {asked}");
        }
    }

    #[test]
    fn a_weaker_list_prices_only_what_the_stronger_does_not() {
        let weaker = list(&[("claude-sonnet-5-6", 7), ("claude-haiku-4-5", 8), ("gpt-5", 9)]);
        let both = list(&[("sonnet", 1), ("claude-haiku-4.5", 2)]).over(&weaker);
        assert_eq!(input_price(&both, "claude-sonnet-5-6", "sonnet"), Some(1));
        assert_eq!(input_price(&both, "claude-haiku-4-5", "haiku"), Some(2));
        assert_eq!(input_price(&both, "gpt-5", "gpt-5"), Some(9));
    }
}
