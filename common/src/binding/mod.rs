//! Bindings: what a provider can do, and how to call it.

mod config;
mod settings;
mod shipped;

use serde::{Deserialize, Serialize};

pub use self::config::{BindingConfig, GatewayMode, UsageFields};
pub use self::settings::{BindingSettings, InvalidSetting};
pub use self::shipped::SHIPPED;
#[doc(hidden)]
pub use self::shipped::{Delegation, ProviderTraits};
use crate::config::matches_pattern;
use crate::money::Usd;

/// The binding used when none is named.
pub const DEFAULT: &str = "claude";
/// The binding that runs a step's `sh` block.
pub const SHELL: &str = "shell";
/// Names that stand for a size of model rather than for one model, smallest first.
pub const TIERS: [&str; 3] = ["haiku", "sonnet", "opus"];

/// The part of a binding that only an operator may set, on the controller or on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BindingTerms {
    /// The unit of vendor limits. The binding's name when absent.
    pub account: Option<String>,
    pub max_concurrent: Option<u32>,
    pub first_request_usd: Option<Usd>,
    pub first_request_tokens: Option<u64>,
    pub independence_domain: Option<String>,
}

/// How a binding's spend becomes known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metering {
    /// Its spend is never known, so the binding is refused under a cap.
    #[default]
    None,
    /// Tokens per request, which need a price.
    Tokens,
    /// Tokens per request, and the provider's own figure for their cost.
    TokensAndCost,
    /// The same charge for every turn; zero for `shell`.
    Flat(Usd),
}

impl Metering {
    /// Its turns cost nothing, so no budget holds them back.
    pub fn is_free(self) -> bool {
        self == Self::Flat(Usd::ZERO)
    }
}

/// What a node says about a binding that it can run. It holds names only: no paths or environment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    pub name: String,
    /// The node's defaults. `kind` is always set.
    pub settings: BindingSettings,
    pub terms: BindingTerms,
    /// The CLI's version number, where it is known.
    pub version: Option<String>,
    pub resumes: bool,
    /// Whether it takes on several steps in one turn, through its own subagents.
    pub fans_out: bool,
    /// Whether it can start subagents at all, as reviewers need.
    pub has_subagents: bool,
    pub limits_tools: bool,
    pub appends_system_prompt: bool,
    pub metering: Metering,
    /// Patterns for the models whose turns go through the node's gateway.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gateway_models: Vec<String>,
}

impl Offer {
    /// Whether a turn on `model` goes through the gateway, and so cannot pass a cap.
    #[doc(hidden)]
    pub fn has_hard_cap(&self, model: Option<&str>) -> bool {
        self.gateway_models.iter().any(|pattern| matches_pattern(pattern, model.unwrap_or_default()))
    }
}
