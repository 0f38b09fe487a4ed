//! The model, effort and clocks of a turn, which are layered from several sources.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::TIERS;
use crate::limits::{MAX_STALL_TIMEOUT, MAX_TURN_TIMEOUT, is_identifier};
use crate::{duration, text};

/// The tier whose model is used when a request names none, or one that has no model.
const FALLBACK_TIER: &str = "sonnet";
const MAX_TOOLS: usize = 256;
const MAX_TOOL_BYTES: usize = 256;

/// The part of a binding that anyone may set: a request, a repository, the controller or a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BindingSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effort: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub model_tiers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub effort_tiers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn_timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_timeout: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native_fanout: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allowed_tools: Vec<String>,
}

/// A setting that is out of range.
#[derive(Debug, thiserror::Error)]
#[error("`{key}` {problem}")]
pub struct InvalidSetting {
    pub key: &'static str,
    pub problem: String,
}

impl BindingSettings {
    /// The model that these ask for. A tier with no key stays a tier, for the dialect to read.
    #[doc(hidden)]
    pub fn resolved_model(&self) -> Option<&str> {
        let tier = |name: &str| self.model_tiers.get(name);
        let model = match &self.model {
            Some(model) if TIERS.contains(&model.as_str()) => {
                tier(model).or(tier(FALLBACK_TIER)).or(Some(model))
            }
            Some(model) => Some(model),
            None => tier(FALLBACK_TIER),
        };
        model.map(String::as_str)
    }

    /// Reads `model[:effort]`, either half of which may be missing. What follows the last colon is an
    /// effort only if it is a word that some CLI uses for one, since model ids have colons too.
    pub fn for_model(text: &str) -> Self {
        const EFFORTS: [&str; 9] = ["", "off", "none", "minimal", "low", "medium", "high", "xhigh", "max"];
        let (model, effort) =
            text.rsplit_once(':').filter(|(_, effort)| EFFORTS.contains(effort)).unwrap_or((text, ""));
        let given = |half: &str| (!half.is_empty()).then(|| half.to_owned());
        Self { model: given(model), effort: given(effort), ..Self::default() }
    }

    /// These settings, with `weaker` filling whatever they leave open.
    pub fn or(mut self, weaker: &Self) -> Self {
        self.kind = self.kind.or_else(|| weaker.kind.clone());
        self.model = self.model.or_else(|| weaker.model.clone());
        self.effort = self.effort.or_else(|| weaker.effort.clone());
        self.model_tiers = weaker.model_tiers.clone().into_iter().chain(self.model_tiers).collect();
        self.effort_tiers = weaker.effort_tiers.clone().into_iter().chain(self.effort_tiers).collect();
        self.turn_timeout = self.turn_timeout.or(weaker.turn_timeout);
        self.stall_timeout = self.stall_timeout.or(weaker.stall_timeout);
        self.tool_timeout = self.tool_timeout.or(weaker.tool_timeout);
        self.native_fanout = self.native_fanout.or(weaker.native_fanout);
        if self.allowed_tools.is_empty() {
            self.allowed_tools.clone_from(&weaker.allowed_tools);
        }
        self
    }

    pub fn validate(&self) -> Result<(), InvalidSetting> {
        let invalid = |key, problem: String| Err(InvalidSetting { key, problem });
        for (key, value, most) in [
            ("turn_timeout", self.turn_timeout, MAX_TURN_TIMEOUT),
            ("stall_timeout", self.stall_timeout, MAX_STALL_TIMEOUT),
            ("tool_timeout", self.tool_timeout, MAX_TURN_TIMEOUT),
        ] {
            if value.is_some_and(|value| value.is_zero() || value > most) {
                return invalid(key, format!("must be more than zero and at most {}", duration::show(most)));
            }
        }
        let models = self.model.iter().chain(self.model_tiers.values()).map(|value| ("model", value));
        let efforts = self.effort.iter().chain(self.effort_tiers.values()).map(|value| ("effort", value));
        if let Some((key, value)) = models.chain(efforts).find(|(_, value)| !is_identifier(value)) {
            let shown = text::excerpt(value);
            return invalid(key, format!("cannot be {shown:?}: use letters, digits and `._:/@+-[]`"));
        }
        let odd = |tool: &String| {
            tool.is_empty() || tool.len() > MAX_TOOL_BYTES || tool.starts_with('-') || tool.contains('\0')
        };
        if self.allowed_tools.len() > MAX_TOOLS || self.allowed_tools.iter().any(odd) {
            return invalid(
                "allowed_tools",
                format!("takes up to {MAX_TOOLS} tool names, none empty or starting with `-`"),
            );
        }
        Ok(())
    }
}
