//! Adds up ledger entries by day, project, provider and model.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use remuda_common::spend_total::SpendTotal;
use remuda_proto::v1 as pb;

use super::Sees;
use crate::model::{Day, LedgerEntry};

const NAMES_SHOWN: usize = 200;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    day: Day,
    project: String,
    provider: String,
    model: String,
}

#[derive(Default)]
pub(crate) struct Sums(BTreeMap<Key, SpendTotal>);

impl Sums {
    pub(crate) fn add(&mut self, entry: &LedgerEntry) {
        for (model, part) in SpendTotal::by_model(&entry.usage) {
            let key = Key {
                day: Day::of(entry.started),
                project: entry.project.clone(),
                provider: entry.provider.clone(),
                model: model.to_owned(),
            };
            *self.0.entry(key).or_default() += part;
        }
    }

    pub(crate) fn include(&mut self, other: &Self) {
        for (key, total) in &other.0 {
            *self.0.entry(key.clone()).or_default() += *total;
        }
    }

    pub(crate) fn forget_before(&mut self, day: Day) {
        self.0.retain(|key, _| key.day >= day);
    }

    /// Everything but the caps, for the days from `first` to `last`.
    pub(crate) fn summarize(&self, first: Day, last: Day, sees: Sees<'_>) -> pb::SummarizeSpendResponse {
        let is_wanted = |key: &Key| (first..=last).contains(&key.day) && sees(&key.project);
        let sums: Vec<_> = self.0.iter().filter(|(key, _)| is_wanted(key)).collect();
        let days = (first.0..=last.0).map(Day).map(|day| {
            let own: Vec<_> = sums.iter().copied().filter(|(key, _)| key.day == day).collect();
            pb::SpendOfDay {
                day_time: Some(day.start().into()),
                total: Some(whole(&own)),
                providers: by_name(&own, |key| &key.provider),
            }
        });
        pb::SummarizeSpendResponse {
            total: Some(whole(&sums)),
            days: days.collect(),
            providers: by_name(&sums, |key| &key.provider),
            models: by_name(&sums, |key| &key.model),
            projects: by_name(&sums, |key| &key.project),
            caps: Vec::new(),
        }
    }
}

fn whole(sums: &[(&Key, &SpendTotal)]) -> pb::SpendTotal {
    let mut total = SpendTotal::default();
    sums.iter().for_each(|(_, part)| total += **part);
    named("", total)
}

fn by_name(sums: &[(&Key, &SpendTotal)], name: fn(&Key) -> &String) -> Vec<pb::SpendTotal> {
    let mut totals: BTreeMap<_, SpendTotal> = BTreeMap::new();
    for (key, part) in sums {
        *totals.entry(name(key)).or_default() += **part;
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|(_, total)| Reverse((total.spent.usd, total.spent.tokens)));
    totals.into_iter().take(NAMES_SHOWN).map(|(name, total)| named(name, total)).collect()
}

fn named(name: &str, total: SpendTotal) -> pb::SpendTotal {
    pb::SpendTotal {
        name: name.to_owned(),
        spent: Some(total.spent.into()),
        estimated_usd_micros: total.estimated.to_wire(),
        cost_incomplete: total.is_incomplete,
        requests: total.requests,
    }
}
