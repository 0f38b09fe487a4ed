//! A binding as a configuration file writes it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{BindingSettings, BindingTerms, TIERS};
use crate::duration;
use crate::money::Dollars;

/// One `[bindings.NAME]` table.
///
/// It is serialized only to hand it from one local process to another. That leaves out its clocks,
/// which travel in the run's options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    #[serde(deserialize_with = "duration::optional", skip_serializing)]
    pub turn_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional", skip_serializing)]
    pub stall_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional", skip_serializing)]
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
    // Left out when they are not set, so that a process of the first release can still read the rest.
    #[serde(skip_serializing_if = "GatewayMode::is_auto")]
    pub gateway: GatewayMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_hosts: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden_paths: Vec<PathBuf>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub read_paths: Vec<PathBuf>,
}

/// Whether a binding's turns go through the node's gateway: `"auto"`, `true` or `false`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GatewayMode {
    /// They do if they have an API key, and it is certain where the CLI would have sent it.
    #[default]
    Auto,
    Required,
    Off,
}

impl GatewayMode {
    fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

impl Serialize for GatewayMode {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Auto => serializer.serialize_str("auto"),
            mode => serializer.serialize_bool(*mode == Self::Required),
        }
    }
}

impl<'de> Deserialize<'de> for GatewayMode {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::Boolean(true) => Ok(Self::Required),
            toml::Value::Boolean(false) => Ok(Self::Off),
            toml::Value::String(word) if word == "auto" => Ok(Self::Auto),
            _ => Err(serde::de::Error::custom("`gateway` must be \"auto\", true or false")),
        }
    }
}

/// Where a declarative binding's JSON lines hold their usage. Each place is a JSON pointer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
        fn named<const N: usize>(tiers: [&str; N], values: [&Option<String>; N]) -> BTreeMap<String, String> {
            let pairs = tiers.into_iter().zip(values);
            pairs.filter_map(|(tier, value)| Some((tier.to_owned(), value.clone()?))).collect()
        }
        BindingSettings {
            kind: self.kind.clone(),
            model: self.model.clone(),
            effort: self.effort.clone(),
            model_tiers: named(TIERS, [&self.haiku_model, &self.sonnet_model, &self.opus_model]),
            effort_tiers: named(
                ["low", "medium", "high", "max"],
                [&self.low_effort, &self.medium_effort, &self.high_effort, &self.max_effort],
            ),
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
