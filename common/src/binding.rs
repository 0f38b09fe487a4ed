//! Bindings: what a provider can do, and how to call it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::duration;
use crate::limits::{MAX_STALL_TIMEOUT, MAX_TURN_TIMEOUT, is_identifier};
use crate::money::{Dollars, Usd};

/// Bindings that need no configuration. Each is also the name of its type and of its binary.
pub const SHIPPED: [&str; 6] = ["claude", "codex", "opencode", "gemini", "copilot", "pi"];
/// The binding used when none is named.
pub const DEFAULT: &str = "claude";
/// The binding that runs a step's `sh` block.
pub const SHELL: &str = "shell";

/// One `[bindings.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BindingConfig {
    #[serde(rename = "type")]
    pub kind: Option<String>,

    // What the controller resolves; see `BindingSettings`.
    pub model: Option<String>,
    pub effort: Option<String>,
    pub haiku_model: Option<String>,
    pub sonnet_model: Option<String>,
    pub opus_model: Option<String>,
    pub low_effort: Option<String>,
    pub medium_effort: Option<String>,
    pub high_effort: Option<String>,
    pub max_effort: Option<String>,
    #[serde(deserialize_with = "duration::optional")]
    pub turn_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    pub stall_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    pub tool_timeout: Option<Duration>,
    pub native_fanout: Option<bool>,
    pub allowed_tools: Option<Vec<String>>,

    // The operator's terms; see `BindingTerms`.
    pub account: Option<String>,
    pub max_concurrent: Option<u32>,
    pub first_request_usd: Option<Dollars>,
    pub first_request_tokens: Option<u64>,
    pub independence_domain: Option<String>,

    // How the node calls it. These never leave the node's own file.
    pub binary: Option<String>,
    pub args: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub pass_env: Vec<String>,
    pub output_file: Option<String>,
    pub session_id_regex: Option<String>,
    pub max_retries: Option<u32>,
    pub max_line_bytes: Option<usize>,
    pub max_output_bytes: Option<u64>,
    pub flat_usd: Option<Dollars>,
    pub subscription: Option<bool>,
    pub confine: Option<bool>,
    pub write_paths: Vec<PathBuf>,
    pub memory_limit: Option<String>,
    pub supports_resume: Option<bool>,
    pub pass_claude_md: Option<bool>,
    pub usage: Option<UsageFields>,
}

/// Where a declarative binding's JSON lines hold their usage. Each place is a JSON pointer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsageFields {
    pub input_tokens: Option<String>,
    pub output_tokens: Option<String>,
    pub cache_read_tokens: Option<String>,
    pub cache_write_tokens: Option<String>,
    pub cost_usd: Option<String>,
    pub model: Option<String>,
    /// Lines with the same value here describe the same request.
    pub request_id: Option<String>,
    /// Each line holds the turn's totals so far.
    pub cumulative: bool,
    pub input_includes_cached: bool,
}

impl BindingConfig {
    pub fn settings(&self) -> BindingSettings {
        fn named(pairs: &[(&str, &Option<String>)]) -> BTreeMap<String, String> {
            pairs.iter().filter_map(|&(tier, value)| Some((tier.to_owned(), value.clone()?))).collect()
        }
        BindingSettings {
            kind: self.kind.clone(),
            model: self.model.clone(),
            effort: self.effort.clone(),
            model_tiers: named(&[
                ("haiku", &self.haiku_model),
                ("sonnet", &self.sonnet_model),
                ("opus", &self.opus_model),
            ]),
            effort_tiers: named(&[
                ("low", &self.low_effort),
                ("medium", &self.medium_effort),
                ("high", &self.high_effort),
                ("max", &self.max_effort),
            ]),
            turn_timeout: self.turn_timeout,
            stall_timeout: self.stall_timeout,
            tool_timeout: self.tool_timeout,
            native_fanout: self.native_fanout,
            allowed_tools: self.allowed_tools.clone().unwrap_or_default(),
        }
    }

    pub fn terms(&self) -> BindingTerms {
        BindingTerms {
            account: self.account.clone(),
            max_concurrent: self.max_concurrent,
            first_request_usd: self.first_request_usd.map(|dollars| dollars.0),
            first_request_tokens: self.first_request_tokens,
            independence_domain: self.independence_domain.clone(),
        }
    }
}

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
            let shown: String = value.chars().take(40).collect();
            return invalid(key, format!("cannot be {shown:?}: use letters, digits and `._:/@+-[]`"));
        }
        let odd = |tool: &String| {
            tool.is_empty() || tool.len() > 256 || tool.starts_with('-') || tool.contains('\0')
        };
        if self.allowed_tools.len() > 256 || self.allowed_tools.iter().any(odd) {
            return invalid(
                "allowed_tools",
                "takes up to 256 tool names, none empty or starting with `-`".into(),
            );
        }
        Ok(())
    }
}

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
    /// It does not, so the binding is refused under a cap.
    #[default]
    None,
    /// Tokens per request, which need a price.
    Tokens,
    /// Tokens per request, and the provider's own figure for their cost.
    TokensAndCost,
    /// The same charge for every turn; zero for `shell`.
    Flat(Usd),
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
}
