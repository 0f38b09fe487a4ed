//! Counting and pricing a turn's model requests, each exactly once.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use remuda_common::limits::is_identifier;
use remuda_common::money::Usd;
use remuda_common::prices;
use remuda_common::usage::{Amount, CostBasis, ModelUsage, Price, Tokens, Usage};

/// A request is repeated soon after its first sighting, or never.
const REMEMBERED_REQUESTS: usize = 1024;

/// What a binding's requests cost.
#[derive(Clone, Default)]
pub(crate) struct Tariff {
    pub(crate) prices: Arc<BTreeMap<String, Price>>,
    /// The model that was asked for, which stands in when the provider names none.
    pub(crate) requested_model: Option<String>,
    pub(crate) flat: Option<Usd>,
    /// Requests cost no money.
    pub(crate) subscription: bool,
}

impl Tariff {
    fn operator_price(&self, model: &str) -> Option<Price> {
        let unprefixed = model.split_once('/').map(|(_, name)| name);
        // `sonnet` or `vendor/x` names the model that answers as `claude-sonnet-5` or `x`.
        let requested =
            self.requested_model.as_deref().filter(|asked| model.contains(prices::base_name(asked)));
        let names = [Some(model), unprefixed, Some(prices::base_name(model)), requested];
        names.into_iter().flatten().find_map(|name| self.prices.get(name)).copied()
    }

    fn cost(
        &self,
        model: &str,
        tokens: Tokens,
        reported: Option<Usd>,
        context: u64,
    ) -> (Option<Usd>, CostBasis) {
        if self.subscription {
            (Some(Usd::ZERO), CostBasis::FlatCharge)
        } else if let Some(price) = self.operator_price(model) {
            (Some(price.of(tokens)), CostBasis::OperatorPrice)
        } else if self.flat.is_some() {
            (Some(Usd::ZERO), CostBasis::FlatCharge)
        } else if let Some(cost) = reported.filter(|&cost| cost > Usd::ZERO) {
            // A CLI's zero means that it knows no price.
            (Some(cost), CostBasis::Provider)
        } else if let Some(price) = prices::shipped_for(model, context) {
            (Some(price.of(tokens)), CostBasis::ShippedPrice)
        } else {
            (None, CostBasis::Unknown)
        }
    }
}

/// What a provider says about one request, or about all of a model's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reading<'a> {
    /// Readings with the same id describe the same request.
    pub(crate) id: Option<&'a str>,
    pub(crate) model: Option<&'a str>,
    pub(crate) tokens: Tokens,
    pub(crate) cost: Option<Usd>,
}

struct Seen {
    id: u64,
    row: usize,
    tokens: Tokens,
    cost: Usd,
}

/// One run of a CLI. [`Meter::carry_over`] starts the next run of the same turn.
#[derive(Default)]
pub(crate) struct Meter {
    pub(crate) tariff: Tariff,
    earlier: Usage,
    rows: Vec<ModelUsage>,
    recent: VecDeque<Seen>,
    largest: Amount,
    estimate: Amount,
    started: bool,
    changed: bool,
}

impl Meter {
    pub(crate) fn new(tariff: Tariff) -> Self {
        Self { tariff, ..Self::default() }
    }

    pub(crate) fn carry_over(&mut self) {
        *self = Self { earlier: self.usage(), ..Self::new(self.tariff.clone()) };
    }

    /// The CLI runs, so its flat charge is due.
    pub(crate) fn set_started(&mut self, started: bool) {
        self.started = started;
    }

    /// Whether usage has changed since this was last asked.
    pub(crate) fn take_changed(&mut self) -> bool {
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
    pub(crate) fn record(&mut self, reading: Reading<'_>) -> Amount {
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
    pub(crate) fn settle(&mut self, total: Reading<'_>) {
        if total.tokens.total() == 0 && total.cost.unwrap_or_default() == Usd::ZERO {
            return;
        }
        let name = self.name(total.model);
        let index = row_of(&mut self.rows, &name);
        let row = &mut self.rows[index];
        let tokens = each_kind(row.tokens, total.tokens, u64::max);
        // A figure that leaves out requests which we saw is not the whole cost.
        let reported = total.cost.filter(|_| tokens == total.tokens || total.tokens.total() == 0);
        let (cost, basis) = self.tariff.cost(&name, tokens, reported, 0);
        if basis == CostBasis::Provider || cost > row.cost || row.requests == 0 {
            (row.cost, row.basis) = (cost, basis);
        }
        (row.tokens, row.requests) = (tokens, row.requests.max(1));
        self.changed = true;
    }

    /// Charges for requests that were cut off.
    pub(crate) fn add_estimate(&mut self, mut amount: Amount) {
        if self.is_prepaid() {
            amount.usd = Usd::ZERO;
        }
        self.estimate += amount;
    }

    /// One more request costs no more money.
    pub(crate) fn is_prepaid(&self) -> bool {
        self.tariff.subscription || self.tariff.flat.is_some() && !self.is_operator_priced()
    }

    fn is_operator_priced(&self) -> bool {
        !self.rows.is_empty() && self.rows.iter().all(|row| row.basis == CostBasis::OperatorPrice)
    }

    /// What a request with that much input would cost.
    pub(crate) fn quote(&self, model: Option<&str>, input: u64) -> Amount {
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
        let (cost, basis) = (Some(Usd::ZERO), CostBasis::OperatorPrice);
        rows.push(ModelUsage { model: name.to_owned(), cost, basis, ..ModelUsage::default() });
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

/// Stands for an id of any length.
pub(crate) fn fingerprint(id: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish()
}
