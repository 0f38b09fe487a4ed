//! Counting and pricing a turn's model requests, each exactly once.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use remuda_common::limits::is_identifier;
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, CostBasis, ModelUsage, Tokens, Usage};

use super::Tariff;

/// A request is repeated soon after its first sighting, or never.
const REMEMBERED_REQUESTS: usize = 1024;

/// What a provider says about one request, or about all of a model's.
#[derive(Clone, Copy, Default)]
pub struct Reading<'a> {
    /// Readings with the same id describe the same request.
    pub id: Option<&'a str>,
    pub model: Option<&'a str>,
    pub tokens: Tokens,
    pub cost: Option<Usd>,
}

impl<'a> Reading<'a> {
    /// A reading from a CLI that counts a request's tokens and does not say what they cost.
    pub(crate) fn unpriced(id: Option<&'a str>, model: Option<&'a str>, tokens: Tokens) -> Self {
        Self { id, model, tokens, cost: None }
    }
}

/// A recent request, kept so that a second reading of it adds only what is new.
struct Seen {
    id: u64,
    row: usize,
    tokens: Tokens,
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
    /// What is charged for requests whose usage was never reported.
    estimate: Amount,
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
            cost: Usd::ZERO,
        });
        let tokens = each_kind(before.tokens, reading.tokens, u64::max);
        let (cost, basis) =
            self.tariff.cost(&model, tokens, reading.cost, tokens.total().saturating_sub(tokens.output));
        let size = Amount { usd: cost.unwrap_or_default().max(before.cost), tokens: tokens.total() };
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
            self.recent.push_back(Seen { tokens, cost: size.usd, ..before });
        }
        size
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
        let (cost, basis) = self.tariff.cost(&name, tokens, reported, 0);
        if basis == CostBasis::Provider || cost > row.cost || row.requests == 0 {
            row.cost = cost;
            row.basis = basis;
        }
        row.tokens = tokens;
        row.requests = row.requests.max(1);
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
            usd: self.tariff.cost(&self.name(model), tokens, None, input).0.unwrap_or_default(),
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
        usage.estimate += self.estimate;
        usage.largest_request = usage.largest_request.max(self.largest);
        usage
    }

    fn name(&self, model: Option<&str>) -> String {
        let named = model.filter(|model| is_identifier(model));
        named.or(self.tariff.requested_model.as_deref()).unwrap_or_default().to_owned()
    }
}

/// The row of `model`. Models past the limit share the last row, which has no name.
fn row_of(rows: &mut Vec<ModelUsage>, model: &str) -> usize {
    let position = |name: &str| rows.iter().position(|row| row.model == name);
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

pub(crate) fn each_kind(a: Tokens, b: Tokens, combine: fn(u64, u64) -> u64) -> Tokens {
    Tokens {
        input: combine(a.input, b.input),
        cache_read: combine(a.cache_read, b.cache_read),
        cache_write: combine(a.cache_write, b.cache_write),
        output: combine(a.output, b.output),
    }
}

/// A number that stands for an id, so that a long id takes no more memory than a short one.
pub(crate) fn fingerprint(id: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish()
}
