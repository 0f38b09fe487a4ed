//! The most that a request can cost, worked out before it is sent.

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::money::Usd;
use remuda_common::prices;
use remuda_common::usage::{Amount, Cap, Price, Tokens};

use super::tariff::search_fees;
use super::{Extras, Tariff};

/// An output limit that hardly any reply reaches. A request gets a lower one only at the very end of a budget.
const USUAL_OUTPUT_TOKENS: u64 = 32_000;
/// A lower limit than this would cut ordinary replies short, so the request is refused instead.
const LEAST_OUTPUT_TOKENS: u64 = 4_000;
/// The limit for a request that has none. Some models claim far more, which their vendors may not accept.
const HIGHEST_OUTPUT_TOKENS: u64 = 64_000;
/// A cost is rounded up in two parts, and its bound might not be.
const ROUNDING: Usd = Usd::from_micros(2);
/// The most that the results of one web search are taken to add to the model's input.
const SEARCH_RESULT_TOKENS: u64 = 40_000;

/// What a request says of its own size. Counts are in tokens, and each is an upper bound.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RequestSize {
    pub model: String,
    /// `None` if the body does not show it, as when it names a file that the vendor holds.
    pub input: Option<u64>,
    /// The same, for a turn that knows nothing of the conversation's earlier requests.
    pub input_from_scratch: Option<u64>,
    /// The request's own limit on each answer.
    pub output_limit: Option<u64>,
    /// The vendor refuses a limit that is not above this.
    pub thinking_budget: u64,
    /// How many answers it asks for beyond the first.
    pub more_answers: u64,
    /// How many times the model may stop to search and then read its input again.
    pub search_rounds: u64,
    /// The dearest that it may turn out to have.
    pub extras: Extras,
}

/// The most that one request can cost, for each output limit that it may be given.
///
/// | Limit | Is |
/// |---|---|
/// | own | the one that the request names, if any |
/// | natural | the one that it has if it is sent unchanged: its own, or else the model's, if that is known |
/// | full | the one that it gets when money is plentiful |
/// | usual | the one that it waits for when money is short |
/// | least | the lowest that it is given, at the very end of a budget |
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Quote {
    /// What it can cost with no output at all.
    fixed: Amount,
    fixed_from_scratch: Amount,
    /// Only its `output` is set.
    output_price: Price,
    /// How many times each token of output may be counted.
    tokens_per_output: u64,
    answers: u64,
    pub(super) own_limit: Option<u64>,
    pub(super) natural_limit: Option<u64>,
    pub(super) full_limit: u64,
    pub(super) usual_limit: u64,
    pub(super) least_limit: u64,
}

impl Quote {
    /// Fails if `cap` is in a unit in which the request cannot be bounded.
    pub(super) fn of(size: &RequestSize, tariff: &Tariff, cap: Cap) -> Result<Self, Failure> {
        let limits = prices::limits(&size.model);
        let unbounded = Failure::because(Category::SpendCap, Cause::UnboundedRequest);
        let window = limits.map(|limits| limits.context_tokens);
        let most_output = limits.map(|limits| limits.output_tokens);
        let highest = most_output.map_or(USUAL_OUTPUT_TOKENS, |most| most.min(HIGHEST_OUTPUT_TOKENS));
        let full_limit = size.output_limit.unwrap_or(highest);
        let limit_near = |tokens: u64| tokens.max(size.thinking_budget.saturating_add(1)).min(full_limit);
        let answers = size.more_answers.saturating_add(1);

        let cost_of_input = |input: Option<u64>| {
            let input = input.or(window).ok_or(unbounded)?;
            let last_reading = input.saturating_add(size.search_rounds.saturating_mul(SEARCH_RESULT_TOKENS));
            let price = match tariff.dearest_price(&size.model, size.extras, last_reading) {
                Some(price) => price,
                None if cap.usd.is_none() => Price::default(),
                None => return Err(Failure::because(Category::SpendCap, Cause::UnpricedModel)),
            };
            // The input grows evenly from the first reading to the last.
            let readings = size.search_rounds.saturating_add(1);
            let input = input.saturating_add(last_reading).saturating_mul(readings).div_ceil(2);
            let usd = price.of(Tokens { input, ..Tokens::default() })
                + search_fees(&size.model, size.extras.searches)
                + ROUNDING;
            Ok((Amount { usd, tokens: input }, price))
        };
        let (fixed, price) = cost_of_input(size.input)?;
        // What the model writes before a search is read again after it.
        let output = price.output + price.input.times(size.search_rounds);
        Ok(Self {
            fixed,
            fixed_from_scratch: cost_of_input(size.input_from_scratch)?.0,
            output_price: Price { output, ..Price::default() },
            tokens_per_output: size.search_rounds.saturating_add(1),
            answers,
            full_limit,
            own_limit: size.output_limit,
            natural_limit: size.output_limit.or(most_output),
            usual_limit: limit_near(USUAL_OUTPUT_TOKENS),
            least_limit: limit_near(LEAST_OUTPUT_TOKENS),
        })
    }

    /// The most that the request can cost with this output limit.
    pub(super) fn at(&self, limit: u64) -> Amount {
        self.fixed + self.output(limit)
    }

    /// The same, when it is the first request of a later turn.
    pub(super) fn for_a_later_turn_at(&self, limit: u64) -> Amount {
        self.fixed_from_scratch + self.output(limit)
    }

    fn output(&self, limit: u64) -> Amount {
        let output = limit.saturating_mul(self.answers);
        let usd = self.output_price.of(Tokens { output, ..Tokens::default() });
        Amount { usd, tokens: output.saturating_mul(self.tokens_per_output) }
    }

    /// The highest output limit that `room` pays for, unless that is too low to be of use.
    pub(super) fn limit_within(&self, room: Cap) -> Option<u64> {
        if !room.covers(self.at(self.least_limit)) {
            return None;
        }
        let (mut fits, mut highest) = (self.least_limit, self.full_limit);
        while fits < highest {
            let middle = fits + (highest - fits).div_ceil(2);
            if room.covers(self.at(middle)) {
                fits = middle;
            } else {
                highest = middle - 1;
            }
        }
        Some(fits)
    }
}
