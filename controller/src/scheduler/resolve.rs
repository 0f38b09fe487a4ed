//! Combines a run's settings for a provider with the chosen node's offer, to give the settings of one turn.

use remuda_common::binding::{BindingSettings, Delegation, Offer, ProviderTraits};
use remuda_common::limits::{
    DEFAULT_STALL_TIMEOUT, DEFAULT_TOOL_TIMEOUT, DEFAULT_TURN_TIMEOUT, is_identifier,
};

use super::Run;
use crate::model::{NodeName, StepIndex, Task, Turn};
use crate::templates;

pub(super) fn account_of(offer: &Offer) -> &str {
    offer.terms.account.as_deref().unwrap_or(&offer.name)
}

fn kind_of(offer: &Offer) -> &str {
    offer.settings.kind.as_deref().unwrap_or(&offer.name)
}

/// Two bindings are independent when their domains differ. A binding's domain is its name, unless the
/// operator sets one.
pub(super) fn domain_of(offer: &Offer) -> &str {
    offer.terms.independence_domain.as_deref().unwrap_or(&offer.name)
}

/// A step's settings. The review phase's override the run's for `provider`, which override the node's.
pub(super) fn settings_for(run: &Run, index: StepIndex, provider: &str, offer: &Offer) -> BindingSettings {
    let options = &run.spec.options;
    let phase = options.review.as_ref().and_then(|review| match &run.step(index).spec.task {
        Task::ExternalReview => Some(review.external_model.clone()),
        Task::Finalize => Some(review.finalize_model.clone().or(&review.model)),
        Task::Reviewer(name) if ProviderTraits::of(kind_of(offer)).delegation == Delegation::TaskTool => {
            let tier = templates::front_matter_of(options, name).model.filter(|model| is_identifier(model));
            Some(BindingSettings { model: tier.map(str::to_owned), ..Default::default() }.or(&review.model))
        }
        task => task.is_review().then(|| review.model.clone()),
    });
    let own = options.members.get(provider).map(|member| &member.settings);
    own.into_iter().chain([&offer.settings]).fold(phase.unwrap_or_default(), BindingSettings::or)
}

pub(super) fn turn_for(run: &Run, index: StepIndex, provider: &str, node: &NodeName, offer: &Offer) -> Turn {
    let settings = settings_for(run, index, provider, offer);
    let session = run.step(index).state.session.as_ref().filter(|session| {
        offer.resumes
            && session.node.as_ref().is_none_or(|holder| holder == node)
            && session.binding.as_ref().is_none_or(|binding| *binding == offer.name)
    });
    Turn {
        provider: provider.to_owned(),
        binding: offer.name.clone(),
        kind: kind_of(offer).to_owned(),
        account: account_of(offer).to_owned(),
        domain: domain_of(offer).to_owned(),
        metering: offer.metering,
        model: settings.resolved_model().map(str::to_owned),
        has_hard_cap: false,
        needs_hard_cap: false,
        effort: settings
            .effort
            .as_ref()
            .map(|effort| settings.effort_tiers.get(effort).unwrap_or(effort).clone()),
        turn_timeout: settings.turn_timeout.unwrap_or(DEFAULT_TURN_TIMEOUT),
        stall_timeout: settings.stall_timeout.unwrap_or(DEFAULT_STALL_TIMEOUT),
        tool_timeout: settings.tool_timeout.or(settings.stall_timeout).unwrap_or(DEFAULT_TOOL_TIMEOUT),
        allowed_tools: settings.allowed_tools,
        session: session.map(|session| session.id.clone()),
        session_required: session.is_some_and(|session| session.required),
        resumes: offer.resumes,
        probe: false,
    }
}
