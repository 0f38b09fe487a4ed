//! Combines a run's settings for a provider with the chosen node's offer, to give the settings of one turn.

use remuda_common::binding::{BindingSettings, Delegation, Offer, ProviderTraits, SHELL};
use remuda_common::limits::{
    DEFAULT_STALL_TIMEOUT, DEFAULT_TOOL_TIMEOUT, DEFAULT_TURN_TIMEOUT, is_identifier,
};

use super::{Run, Step};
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

/// The model that `escalate` gives a step after so many failed attempts.
pub(super) fn escalation(run: &Run, index: StepIndex, failures: u32) -> Option<&String> {
    let Step { spec, state, .. } = run.step(index);
    // The models are those of the run's own provider.
    let applies =
        spec.task == Task::Work && state.guidance.provider.is_none() && state.guidance.model.is_none();
    run.spec.options.escalate.iter().take(failures as usize).next_back().filter(|_| applies)
}

/// A step's settings. Strongest first, they come from its retry, `escalate`, the review's phase, the run's for
/// `provider`, and the node's.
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
    let state = &run.step(index).state;
    let chosen = state.guidance.model.as_ref().or_else(|| escalation(run, index, state.used_attempts));
    let chosen = chosen.filter(|_| kind_of(offer) != SHELL).map(|model| BindingSettings::for_model(model));
    let own = run.member(index, provider).map(|member| &member.settings);
    phase.iter().chain(own).chain([&offer.settings]).fold(chosen.unwrap_or_default(), BindingSettings::or)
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
        messages: run.step(index).state.guidance.messages.len(),
    }
}
