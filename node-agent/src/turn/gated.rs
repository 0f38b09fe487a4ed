//! A turn that goes through the gateway: whether it does, and how the gateway's word decides its outcome and usage.

use std::net::SocketAddr;
use std::time::Duration;

use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::prices::canonical_name;
use remuda_common::usage::{Cap, CostBasis, Usage};
use tokio::sync::watch;

use super::{Control, TurnRequest};
use crate::dialect::GatewayAccess;
use crate::gateway::{AccountLink, Gateway, Statement, Status};
use crate::provider::Binding;
use crate::spend::Tariff;

/// How long replies are still read after the CLI has gone. What has not ended by then is charged in full.
const DRAIN_PATIENCE: Duration = Duration::from_secs(60);
/// The same when somebody is waiting for the turn to stop, or the vendor has already been silent for long.
const SHORT_DRAIN_PATIENCE: Duration = Duration::from_secs(8);

/// A turn's gateway, if it has one.
#[derive(Default)]
pub(super) enum TurnGateway {
    #[default]
    None,
    /// It cannot meter the turn's model, so it passes everything on and the guard keeps the cap. A repository can
    /// choose such a model, and must not get the real key by doing so.
    OnlyHidesKey(Gateway),
    KeepsAccount(Gated),
}

pub(super) struct Gated {
    gateway: Gateway,
    pub(super) status: watch::Receiver<Status>,
    /// The turn fails rather than go on without the gateway.
    pub(super) is_required: bool,
    /// The CLI reports its own failures, and recovers from those of requests that do not matter.
    is_shipped: bool,
}

impl TurnGateway {
    /// Opens the turn's gateway if it is to have one, and points `binding`'s environment at it.
    pub(super) async fn open(
        binding: &mut Binding,
        request: &TurnRequest,
        tariff: &Tariff,
        control: &Control,
    ) -> Result<Self, Failure> {
        let allowance = *control.allowance.borrow();
        let is_required = request.needs_gateway || binding.requires_gateway();
        let model = tariff.requested_model.as_deref();
        // A CLI that knows what its model costs can keep to a cap where the gateway would have to refuse.
        let only_the_cli_knows_the_price = allowance.usd.is_some()
            && binding.metering() == Metering::TokensAndCost
            && model.is_some_and(|model| tariff.rates(model).is_none());
        let keeps_account =
            binding.route_for(model).is_ok() && (is_required || !only_the_cli_knows_the_price);
        if is_required && !keeps_account {
            return Err(no_gateway());
        }
        let Ok(routes) = binding.routes() else { return Ok(Self::None) };
        let (allowance, link) = if keeps_account {
            (allowance, control.account.clone())
        } else {
            (Cap::NONE, AccountLink::detached())
        };
        let opened = Gateway::open(routes, &binding.environment, tariff.clone(), allowance, link).await;
        let gateway = opened.map_err(|error| {
            tracing::warn!(%error, "cannot open the turn's gateway");
            Failure::from(Category::ProviderRuntime)
        })?;
        gateway.redirect(&mut binding.environment);
        binding.fill_in_gateway(gateway.access());
        if !keeps_account {
            return Ok(Self::OnlyHidesKey(gateway));
        }
        let status = gateway.status();
        Ok(Self::KeepsAccount(Gated {
            gateway,
            status,
            is_required,
            is_shipped: binding.kind.shipped.is_some(),
        }))
    }

    fn gateway(&self) -> Option<&Gateway> {
        match self {
            Self::None => None,
            Self::OnlyHidesKey(gateway) | Self::KeepsAccount(Gated { gateway, .. }) => Some(gateway),
        }
    }

    pub(super) fn access(&self) -> Option<&GatewayAccess> {
        self.gateway().map(Gateway::access)
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        self.gateway().map(|gateway| gateway.addresses().to_vec()).unwrap_or_default()
    }

    pub(super) fn gated(&mut self) -> Option<&mut Gated> {
        match self {
            Self::KeepsAccount(gated) => Some(gated),
            Self::None | Self::OnlyHidesKey(_) => None,
        }
    }

    pub(super) fn keeps_account(&self) -> bool {
        matches!(self, Self::KeepsAccount(_))
    }
}

impl Gated {
    /// The outcome of a run of the CLI. Several CLIs exit as if all were well after a refusal, and most report a
    /// vendor's error less exactly than its status does.
    pub(super) fn judge(&self, result: Result<String, Failure>) -> Result<String, Failure> {
        let Status { failure, last_error, has_replied, .. } = *self.status.borrow();
        let may_hide_the_cause = |failure: &Failure| {
            matches!(
                failure.category,
                Category::ProviderRejected | Category::ProviderRuntime | Category::StallTimeout
            )
        };
        match result {
            Err(own) if may_hide_the_cause(&own) => Err(failure.or(last_error).unwrap_or(own)),
            Err(own) => Err(own),
            Ok(output) if self.is_shipped && has_replied => failure.map_or(Ok(output), Err),
            Ok(output) => failure.or(last_error).map_or(Ok(output), Err),
        }
    }

    /// Settles the turn's account. `reported` is the usage that the CLI gave.
    pub(super) async fn close(self, failure: Option<Failure>, reported: &Usage) -> Statement {
        let is_urgent = failure.is_some_and(|failure| {
            matches!(failure.category, Category::Canceled | Category::NodeLost | Category::StallTimeout)
        });
        let mut statement =
            self.gateway.close(if is_urgent { SHORT_DRAIN_PATIENCE } else { DRAIN_PATIENCE }).await;
        for unpriced in statement.usage.models.iter_mut().filter(|row| row.cost.is_none()) {
            let name = canonical_name(&unpriced.model);
            let same = reported.models.iter().find(|row| canonical_name(&row.model) == name);
            if let Some(row) = same.filter(|row| row.basis == CostBasis::Provider) {
                unpriced.cost = row.cost;
                unpriced.basis = row.basis;
            }
        }
        statement
    }
}

pub(super) fn no_gateway() -> Failure {
    Failure::because(Category::SpendCap, Cause::NoGateway)
}
