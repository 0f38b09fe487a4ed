//! Counting and pricing a turn's model requests, each exactly once.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use remuda_common::limits::is_identifier;
use remuda_common::money::Usd;
use remuda_common::prices::canonical_name;
use remuda_common::usage::{Amount, CostBasis, ModelUsage, Tokens, Usage};

use super::tariff::search_fees;
use super::{Extras, Tariff};

/// A request is repeated soon after its first sighting, or never.
const REMEMBERED_REQUESTS: usize = 1024;

/// What a provider says about one request, or about all of a model's.
#[derive(Clone, Copy, Default)]
pub struct Reading<'a> {
    /// Readings with the same id describe the same request.
    pub id: Option<&'a str>,
    pub model: Option<&'a str>,
    pub tokens: Tokens,
    pub extras: Extras,
    pub cost: Option<Usd>,
}

impl<'a> Reading<'a> {
    /// A reading from a CLI that counts a request's tokens and does not say what they cost.
    pub(crate) fn unpriced(id: Option<&'a str>, model: Option<&'a str>, tokens: Tokens) -> Self {
        Self { id, model, tokens, ..Self::default() }
    }
}

/// A recent request, kept so that a second reading of it adds only what is new.
struct Seen {
    id: u64,
    row: usize,
    tokens: Tokens,
    extras: Extras,
    cost: Usd,
}

/// The usage of one turn, whose CLI may be run more than once.
#[derive(Default)]
pub(crate) struct Meter {
    pub(super) tariff: Tariff,
    /// What the CLI's earlier runs used. The other fields are about this run.
    earlier: Usage,
    /// One for each model.
    rows: Vec<ModelUsage>,
    recent: VecDeque<Seen>,
    largest: Amount,
    /// What the largest request would have cost had the vendor's prompt cache lapsed.
    largest_uncached: Amount,
    /// What is charged for requests whose usage was never reported.
    estimate: Amount,
    /// What is charged for requests that show only in the CLI's totals, until those come.
    side_requests: Amount,
    /// The same for their searches, which stays unless the totals include a cost.
    side_search_fees: Usd,
    largest_search_fees: Usd,
    /// How many times usage has been reported.
    reports: u64,
    started: bool,
    changed: bool,
}

impl Meter {
    pub(super) fn new(tariff: Tariff) -> Self {
        Self { tariff, ..Self::default() }
    }

    /// Closes the account of one run of the CLI, and opens the next.
    pub(super) fn carry_over(&mut self) {
        *self = Self { earlier: self.usage(), ..Self::new(self.tariff.clone()) };
    }

    /// The CLI runs, so its flat charge is due.
    pub(super) fn set_started(&mut self, started: bool) {
        self.started = started;
    }

    /// Whether usage has changed since this was last asked.
    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub(crate) fn requests(&self) -> u64 {
        self.rows.iter().map(|row| row.requests).sum()
    }

    pub(crate) fn reports(&self) -> u64 {
        self.reports
    }

    pub(super) fn largest_request(&self) -> Amount {
        self.largest
    }

    /// What the next request may cost if it misses the cache, or is a search on the side.
    pub(super) fn largest_uncached(&self) -> Amount {
        self.largest_uncached + Amount { usd: self.largest_search_fees, tokens: 0 }
    }

    pub(crate) fn awaits_totals(&self) -> bool {
        self.side_requests != Amount::ZERO
    }

    pub(crate) fn has_used(&self, model: &str) -> bool {
        position_of(&self.rows, model).is_some()
    }

    pub(crate) fn has_seen(&self, id: &str) -> bool {
        let id = fingerprint(id);
        self.recent.iter().rev().any(|seen| seen.id == id)
    }

    /// Counts a request, or whatever a repeat adds to it. Gives the request's size.
    pub(super) fn record(&mut self, reading: Reading<'_>) -> Amount {
        let id = reading.id.map(fingerprint);
        let known = id.and_then(|id| self.recent.iter().rposition(|seen| seen.id == id));
        let known = known.and_then(|index| self.recent.remove(index));
        if known.is_none() && reading.tokens.total() == 0 && reading.cost.unwrap_or_default() == Usd::ZERO {
            return Amount::ZERO;
        }
        let model = match &known {
            Some(seen) => self.rows[seen.row].model.clone(),
            None => self.name(reading.model),
        };
        let is_new = known.is_none();
        let before = known.unwrap_or_else(|| Seen {
            id: id.unwrap_or_default(),
            row: row_of(&mut self.rows, &model),
            tokens: Tokens::default(),
            extras: reading.extras,
            cost: Usd::ZERO,
        });
        let tokens = each_kind(before.tokens, reading.tokens, u64::max);
        let extras = before.extras.max(reading.extras);
        let (cost, basis) = self.tariff.cost(&model, tokens, extras, reading.cost, context_of(tokens));
        let size = Amount { usd: cost.unwrap_or_default().max(before.cost), tokens: tokens.total() };
        self.largest_uncached = self.largest_uncached.max(size).max(self.if_uncached(&model, tokens, extras));
        self.reports += u64::from(is_new);
        let added = ModelUsage {
            model,
            requests: u64::from(is_new),
            tokens: each_kind(tokens, before.tokens, u64::saturating_sub),
            cost: cost.map(|_| size.usd - before.cost),
            basis,
        };
        add(&mut self.rows[before.row], &added);
        self.largest = self.largest.max(size);
        self.changed = true;
        if id.is_some() {
            if self.recent.len() == REMEMBERED_REQUESTS {
                self.recent.pop_front();
            }
            self.recent.push_back(Seen { tokens, extras, cost: size.usd, ..before });
        }
        size
    }

    /// What a request would have cost if what it read from the cache had been written there afresh.
    fn if_uncached(&self, model: &str, tokens: Tokens, extras: Extras) -> Amount {
        let cache_write = tokens.cache_write.saturating_add(tokens.cache_read);
        let uncached = Tokens { cache_read: 0, cache_write, ..tokens };
        let hour_cache_write = if extras.hour_cache_write > 0 { cache_write } else { 0 };
        let extras = Extras { hour_cache_write, ..extras };
        let (cost, _) = self.tariff.cost(model, uncached, extras, None, context_of(tokens));
        Amount { usd: cost.unwrap_or_default(), tokens: tokens.total() }
    }

    /// Takes the CLI's own total for a model in this run: it adds what was not seen live.
    pub(super) fn settle(&mut self, total: Reading<'_>) {
        if total.tokens.total() == 0 && total.cost.unwrap_or_default() == Usd::ZERO {
            return;
        }
        let name = self.name(total.model);
        let index = row_of(&mut self.rows, &name);
        let row = &mut self.rows[index];
        let tokens = each_kind(row.tokens, total.tokens, u64::max);
        // A figure that leaves out requests which we saw is not the whole cost.
        let is_whole = tokens == total.tokens || total.tokens.total() == 0;
        let reported = if is_whole { total.cost } else { None };
        let unseen = each_kind(tokens, row.tokens, u64::saturating_sub);
        let (cost, basis) = self.tariff.cost(&name, unseen, Extras::default(), reported, 0);
        if basis == CostBasis::Provider {
            row.cost = cost;
            row.basis = basis;
            self.side_search_fees = Usd::ZERO;
        } else if unseen.total() > 0 || row.requests == 0 {
            add(row, &ModelUsage { cost, basis, ..ModelUsage::default() });
        }
        row.tokens = tokens;
        row.requests = row.requests.max(1);
        self.side_requests = Amount::ZERO;
        self.reports += 1;
        self.changed = true;
    }

    /// Charges for a request that the CLI makes on the side and reports only in its totals. It shares no cache
    /// with the others, so it is taken to be like the largest of them without one.
    pub(super) fn add_side_request(&mut self, searches: u64) {
        let model = self.first_model().unwrap_or_default();
        let fees = if self.is_prepaid() { Usd::ZERO } else { search_fees(model, searches) };
        self.side_requests += self.largest_uncached;
        self.side_search_fees += fees;
        self.largest_search_fees = self.largest_search_fees.max(fees);
        self.changed = true;
    }

    /// Charges for requests that were cut off.
    pub(super) fn add_estimate(&mut self, mut amount: Amount) {
        if self.is_prepaid() {
            amount.usd = Usd::ZERO;
        }
        self.estimate += amount;
    }

    /// One more request costs no more money.
    pub(super) fn is_prepaid(&self) -> bool {
        self.tariff.subscription || self.tariff.flat.is_some() && !self.is_operator_priced()
    }

    fn is_operator_priced(&self) -> bool {
        !self.rows.is_empty() && self.rows.iter().all(|row| row.basis == CostBasis::OperatorPrice)
    }

    /// What a request with that much input would cost.
    pub(super) fn quote(&self, model: Option<&str>, input: u64) -> Amount {
        let tokens = Tokens { input, ..Tokens::default() };
        Amount {
            usd: self
                .tariff
                .cost(&self.name(model), tokens, Extras::default(), None, input)
                .0
                .unwrap_or_default(),
            tokens: input,
        }
    }

    /// The model that this run used first.
    pub(crate) fn first_model(&self) -> Option<&str> {
        self.rows.iter().map(|row| row.model.as_str()).find(|model| !model.is_empty())
    }

    pub(crate) fn usage(&self) -> Usage {
        let mut usage = self.earlier.clone();
        let is_due = self.started && !self.tariff.subscription && !self.is_operator_priced();
        let flat = self.tariff.flat.filter(|&flat| is_due && flat > Usd::ZERO).map(|flat| ModelUsage {
            model: self.name(self.first_model()),
            cost: Some(flat),
            basis: CostBasis::FlatCharge,
            ..ModelUsage::default()
        });
        for row in self.rows.iter().chain(&flat) {
            let index = row_of(&mut usage.models, &row.model);
            add(&mut usage.models[index], row);
        }
        usage.estimate +=
            self.estimate + self.side_requests + Amount { usd: self.side_search_fees, tokens: 0 };
        usage.largest_request = usage.largest_request.max(self.largest);
        usage
    }

    fn name(&self, model: Option<&str>) -> String {
        let named = model.filter(|model| is_identifier(model));
        named.or(self.tariff.requested_model.as_deref()).unwrap_or_default().to_owned()
    }
}

/// A CLI and its vendor may spell one model in two ways, which must not be charged as two.
fn position_of(rows: &[ModelUsage], model: &str) -> Option<usize> {
    rows.iter().position(|row| row.model == model).or_else(|| {
        let model = canonical_name(model);
        rows.iter().position(|row| canonical_name(&row.model) == model)
    })
}

/// The row of `model`. Models past the limit share the last row, which has no name.
fn row_of(rows: &mut Vec<ModelUsage>, model: &str) -> usize {
    let position = |name: &str| position_of(rows, name);
    let name = if position(model).is_some() || rows.len() + 1 < Usage::MAX_MODELS { model } else { "" };
    position(name).unwrap_or_else(|| {
        // It starts on the firmest basis, which each addition can only weaken.
        rows.push(ModelUsage {
            model: name.to_owned(),
            cost: Some(Usd::ZERO),
            basis: CostBasis::OperatorPrice,
            ..ModelUsage::default()
        });
        rows.len() - 1
    })
}

/// A sum is as well founded as its weakest part.
fn add(row: &mut ModelUsage, more: &ModelUsage) {
    row.requests += more.requests;
    row.tokens = row.tokens + more.tokens;
    row.cost = row.cost.zip(more.cost).map(|(sum, more)| sum + more);
    row.basis = row.basis.max(more.basis);
}

/// The size of a request's input, on which some prices depend.
fn context_of(tokens: Tokens) -> u64 {
    tokens.total().saturating_sub(tokens.output)
}

/// For providers whose input count includes cached tokens.
pub(crate) fn without_cached_input(tokens: Tokens) -> Tokens {
    Tokens {
        input: tokens.input.saturating_sub(tokens.cache_read).saturating_sub(tokens.cache_write),
        ..tokens
    }
}

pub(crate) fn each_kind(a: Tokens, b: Tokens, combine: fn(u64, u64) -> u64) -> Tokens {
    Tokens {
        input: combine(a.input, b.input),
        cache_read: combine(a.cache_read, b.cache_read),
        cache_write: combine(a.cache_write, b.cache_write),
        output: combine(a.output, b.output),
    }
}

/// A number that stands for an id, so that a long id takes no more memory than a short one.
pub(crate) fn fingerprint(id: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish()
}
