//! Binding settings and offers on the wire.

use remuda_proto::v1 as pb;

use super::usage::usd;
use super::{Malformed, duration, positive_duration};
use crate::binding::{BindingSettings, BindingTerms, Metering, Offer};
use crate::limits::{NAME_RULE, is_identifier, is_name};
use crate::money::Usd;

const MAX_GATEWAY_MODELS: usize = 16;

impl From<BindingSettings> for pb::BindingSettings {
    fn from(settings: BindingSettings) -> Self {
        Self {
            r#type: settings.kind,
            model: settings.model,
            effort: settings.effort,
            model_tiers: settings.model_tiers,
            effort_tiers: settings.effort_tiers,
            turn_timeout: settings.turn_timeout.map(duration),
            stall_timeout: settings.stall_timeout.map(duration),
            tool_timeout: settings.tool_timeout.map(duration),
            native_fanout: settings.native_fanout,
            allowed_tools: settings.allowed_tools,
        }
    }
}

impl TryFrom<pb::BindingSettings> for BindingSettings {
    type Error = Malformed;

    fn try_from(settings: pb::BindingSettings) -> Result<Self, Malformed> {
        let settings = Self {
            kind: settings.r#type,
            model: settings.model,
            effort: settings.effort,
            model_tiers: settings.model_tiers,
            effort_tiers: settings.effort_tiers,
            turn_timeout: positive_duration("turn_timeout", settings.turn_timeout)?,
            stall_timeout: positive_duration("stall_timeout", settings.stall_timeout)?,
            tool_timeout: positive_duration("tool_timeout", settings.tool_timeout)?,
            native_fanout: settings.native_fanout,
            allowed_tools: settings.allowed_tools,
        };
        settings.validate().map_err(|invalid| Malformed::new(invalid.key, invalid.problem))?;
        Ok(settings)
    }
}

impl From<Offer> for pb::Offer {
    fn from(offer: Offer) -> Self {
        let (metering, flat) = match offer.metering {
            Metering::None => (pb::Metering::Unspecified, Usd::ZERO),
            Metering::Tokens => (pb::Metering::Tokens, Usd::ZERO),
            Metering::TokensAndCost => (pb::Metering::TokensAndCost, Usd::ZERO),
            Metering::Flat(charge) => (pb::Metering::Flat, charge),
        };
        Self {
            name: offer.name,
            settings: Some(offer.settings.into()),
            account: offer.terms.account,
            max_concurrent: offer.terms.max_concurrent,
            first_request_usd_micros: offer.terms.first_request_usd.map(Usd::to_wire),
            first_request_tokens: offer.terms.first_request_tokens,
            independence_domain: offer.terms.independence_domain,
            version: offer.version,
            resumes: offer.resumes,
            fans_out: offer.fans_out,
            has_subagents: offer.has_subagents,
            limits_tools: offer.limits_tools,
            appends_system_prompt: offer.appends_system_prompt,
            metering: metering.into(),
            flat_usd_micros: flat.to_wire(),
            gateway_models: offer.gateway_models,
        }
    }
}

impl TryFrom<pb::Offer> for Offer {
    type Error = Malformed;

    fn try_from(offer: pb::Offer) -> Result<Self, Malformed> {
        if !is_name(&offer.name) || !offer.account.as_deref().is_none_or(is_name) {
            return Err(Malformed::new("name", format!("or its account is not valid: {NAME_RULE}")));
        }
        let metering = match offer.metering() {
            pb::Metering::Unspecified => Metering::None,
            pb::Metering::Tokens => Metering::Tokens,
            pb::Metering::TokensAndCost => Metering::TokensAndCost,
            pb::Metering::Flat => Metering::Flat(usd(offer.flat_usd_micros)),
        };
        Ok(Self {
            name: offer.name,
            settings: offer.settings.unwrap_or_default().try_into()?,
            terms: BindingTerms {
                account: offer.account,
                max_concurrent: offer.max_concurrent,
                first_request_usd: offer.first_request_usd_micros.map(usd),
                first_request_tokens: offer.first_request_tokens,
                independence_domain: offer.independence_domain,
            },
            version: offer.version.filter(|version| is_identifier(version)),
            resumes: offer.resumes,
            fans_out: offer.fans_out,
            has_subagents: offer.has_subagents,
            limits_tools: offer.limits_tools,
            appends_system_prompt: offer.appends_system_prompt,
            metering,
            gateway_models: offer.gateway_models.into_iter().take(MAX_GATEWAY_MODELS).collect(),
        })
    }
}
