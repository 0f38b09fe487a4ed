//! Choosing the price of a request.

use std::collections::BTreeMap;
use std::sync::Arc;

use remuda_common::money::Usd;
use remuda_common::prices;
use remuda_common::usage::{CostBasis, Price, Tokens};

/// What a binding's requests cost.
#[derive(Clone, Default)]
pub struct Tariff {
    /// The operator's prices, by model.
    pub prices: Arc<BTreeMap<String, Price>>,
    /// The model that was asked for, which stands in when the provider names none.
    pub requested_model: Option<String>,
    /// A fixed charge for each run of the CLI.
    pub flat: Option<Usd>,
    /// Requests cost no money.
    pub subscription: bool,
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

    /// The cost of `tokens`, from the first source that knows it. `reported` is the CLI's own figure, and
    /// `context` is the size of the request's input, on which some prices depend.
    pub(super) fn cost(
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
