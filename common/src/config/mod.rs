//! The operator's `config.toml`, and a repository's `.remuda.toml`.

mod load;
mod rules;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

pub use self::load::ConfigError;
pub use self::rules::Trust;
use crate::binding::{BindingConfig, BindingSettings};
use crate::duration;
use crate::money::Dollars;
use crate::prices::{self, PriceList, Rates};
use crate::usage::{Cap, Price};

/// One configuration file. `docs/configuration.md` describes every key.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub provider: Option<String>,
    pub providers: Option<Vec<String>>,
    pub checks: Option<Vec<String>>,
    pub final_check: Option<String>,
    pub check_retries: Option<u32>,
    pub protect: Option<Vec<String>>,
    #[serde(deserialize_with = "duration::optional")]
    pub check_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    pub turn_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    pub stall_timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    pub tool_timeout: Option<Duration>,
    pub attempts: Option<u32>,
    #[serde(deserialize_with = "one_or_several")]
    pub escalate: Option<Vec<String>>,
    pub max_repeats: Option<u32>,
    pub jobs: Option<u32>,
    pub native_fanout: Option<bool>,
    pub pass_claude_md: Option<bool>,
    pub sandbox: Option<bool>,
    pub plans_dir: Option<String>,
    pub plan_model: Option<String>,
    pub workspace: WorkspaceConfig,
    pub review: ReviewConfig,
    pub bindings: BTreeMap<String, BindingConfig>,

    // The operator's file only.
    pub budgets: Vec<BudgetConfig>,
    pub prices: BTreeMap<String, PriceConfig>,
    /// A file of prices in the format of models.dev or LiteLLM.
    pub price_table: Option<PathBuf>,
    /// What `price_table` held when the configuration was read.
    #[doc(hidden)]
    #[serde(skip)]
    pub table_rates: Arc<PriceList>,
    pub webhooks: Vec<WebhookConfig>,
    pub controller: ControllerConfig,
    pub node: NodeConfig,
    pub projects: BTreeMap<String, ProjectConfig>,
    /// The file that this was loaded from, which a confined turn may not read.
    #[doc(hidden)]
    #[serde(skip)]
    pub source: Option<PathBuf>,
}

/// Reads a string as a list of one.
fn one_or_several<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "write a string, or a list of strings")]
    enum Written {
        One(String),
        Several(Vec<String>),
    }
    Ok(Some(match Written::deserialize(deserializer)? {
        Written::One(only) => vec![only],
        Written::Several(list) => list,
    }))
}

impl Config {
    /// The binding or pool that this file selects.
    pub fn pool(&self) -> Option<Vec<String>> {
        self.provider.clone().map(|provider| vec![provider]).or_else(|| self.providers.clone())
    }

    /// The top-level settings, which any binding's own table beats.
    pub fn defaults(&self) -> BindingSettings {
        BindingSettings {
            turn_timeout: self.turn_timeout,
            stall_timeout: self.stall_timeout,
            tool_timeout: self.tool_timeout,
            native_fanout: self.native_fanout,
            ..BindingSettings::default()
        }
    }

    pub fn prices(&self) -> BTreeMap<String, Price> {
        self.prices.iter().map(|(model, price)| (model.clone(), price.rates(model).ordinary)).collect()
    }

    /// The prices under `[prices]`, and those of `price_table` for the other models.
    #[doc(hidden)]
    pub fn price_list(&self) -> PriceList {
        let entries = self.prices.iter().map(|(model, price)| (model.clone(), price.rates(model)));
        PriceList::from_iter(entries).over(&self.table_rates)
    }

    /// Once any project is declared, only those that are can be used. The error completes a project's name.
    #[doc(hidden)]
    pub fn check_project(&self, name: &str) -> Result<(), String> {
        if self.projects.is_empty() || self.projects.contains_key(name) {
            return Ok(());
        }
        Err(format!(
            "is `{name}`, which is not declared; name another, or add `[projects.{name}]` to the controller's \
             configuration"
        ))
    }

    /// Takes all of `other`'s prices in place of its own.
    #[doc(hidden)]
    pub fn with_prices_of(self, other: &Self) -> Self {
        Self { prices: other.prices.clone(), table_rates: other.table_rates.clone(), ..self }
    }
}

/// It is part of a plan's stored identity, so a key that is not set must serialize to nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkspaceConfig {
    pub setup: Vec<String>,
    pub cache: Vec<String>,
    pub copy: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The operator's file only.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pass_env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dir: Option<String>,
    /// Whether a workspace with no `setup` is readied for the project that is recognised in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detect: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_file_bytes: Option<u64>,
}

impl WorkspaceConfig {
    /// These settings, with `weaker`'s wherever these say nothing. The variables of both are passed.
    #[doc(hidden)]
    pub fn or(self, weaker: &Self) -> Self {
        let list = |own: Vec<String>, weaker: &Vec<String>| if own.is_empty() { weaker.clone() } else { own };
        // `setup = []` turns detection off, and it also stands against a weaker file's set-up.
        let setup = if self.detect == Some(false) { self.setup } else { list(self.setup, &weaker.setup) };
        let mut pass_env = self.pass_env;
        pass_env.extend(weaker.pass_env.iter().cloned());
        pass_env.sort();
        pass_env.dedup();
        Self {
            setup,
            cache: list(self.cache, &weaker.cache),
            copy: list(self.copy, &weaker.copy),
            env: weaker.env.clone().into_iter().chain(self.env).collect(),
            pass_env,
            dir: self.dir.or_else(|| weaker.dir.clone()),
            detect: self.detect.or(weaker.detect),
            max_file_bytes: self.max_file_bytes.or(weaker.max_file_bytes),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReviewConfig {
    /// A binding, or `none`.
    pub external_provider: Option<String>,
    pub finalize: Option<bool>,
    pub max_iterations: Option<u32>,
    pub max_external_iterations: Option<u32>,
    pub patience: Option<u32>,
    pub model: Option<String>,
    pub external_model: Option<String>,
    pub finalize_model: Option<String>,
    pub default_branch: Option<String>,
}

/// How often a budget starts again, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Day,
    Week,
    Month,
    #[default]
    Total,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BudgetConfig {
    pub project: Option<String>,
    pub provider: Option<String>,
    pub usd: Option<Dollars>,
    pub tokens: Option<u64>,
    pub period: Period,
    /// Only turns that go through a node's gateway may spend it.
    pub hard: bool,
}

impl BudgetConfig {
    pub fn cap(&self) -> Cap {
        Cap { usd: self.usd.map(|dollars| dollars.0), tokens: self.tokens }
    }
}

/// Dollars per million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriceConfig {
    pub input: Dollars,
    pub output: Dollars,
    pub cache_read: Option<Dollars>,
    pub cache_write: Option<Dollars>,
}

impl PriceConfig {
    fn rates(self, model: &str) -> Rates {
        let [cache_read, cache_write] = [self.cache_read, self.cache_write].map(|price| Some(price?.0));
        prices::operator_rates(model, self.input.0, self.output.0, cache_read, cache_write)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    pub url: String,
    pub secret: Option<String>,
    /// Event types; a trailing `*` matches any rest.
    pub events: Option<Vec<String>>,
    #[serde(default)]
    pub format: WebhookFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WebhookFormat {
    #[default]
    CloudEvents,
    Slack,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ControllerConfig {
    /// `{project}` is replaced.
    pub agent_id: String,
    /// How long ended runs, their events and their blobs are kept.
    #[serde(deserialize_with = "duration::required")]
    pub retention: Duration,
    /// Calls a second for each client token, with a burst of twice that.
    pub requests_per_second: u32,
    /// Open calls and streams for each client token.
    pub max_streams: u32,
    /// Steps of unfinished runs, for each project.
    pub max_queued_steps: u32,
}

impl Default for ControllerConfig {
    fn default() -> Self {
        Self {
            agent_id: "{project}-ralph-worker".to_owned(),
            retention: Duration::from_hours(30 * 24),
            requests_per_second: 1000,
            max_streams: 1000,
            max_queued_steps: 200_000,
        }
    }
}

/// What a controller demands of one project's runs, and what share of the fleet it gives them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProjectConfig {
    pub sandbox: bool,
    /// Projects that all have work waiting get slots in proportion to this.
    pub weight: u32,
    /// Its turns at once, on the whole fleet.
    pub max_concurrent: Option<u32>,
    /// These get only its events.
    pub webhooks: Vec<WebhookConfig>,
}

impl Default for ProjectConfig {
    fn default() -> Self {
        Self { sandbox: false, weight: 1, max_concurrent: None, webhooks: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    pub transcripts: bool,
    /// The file says `transcripts = false`. A local run keeps them unless it does.
    #[doc(hidden)]
    #[serde(skip)]
    pub declines_transcripts: bool,
    /// URLs that the node may fetch and push; a trailing `*` matches any rest.
    pub repositories: Vec<String>,
    /// The projects that it works for; empty for all that its token allows.
    pub projects: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub slots: Option<u32>,
    /// How long unused mirrors, caches and transcripts are kept.
    #[serde(deserialize_with = "duration::required")]
    pub retention: Duration,
    /// Every binding is sandboxed.
    pub sandbox: bool,
    /// These are added to every binding's own.
    pub allow_hosts: Vec<String>,
    pub hidden_paths: Vec<PathBuf>,
    /// For the bindings that set none.
    pub memory_limit: Option<String>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            transcripts: false,
            declines_transcripts: false,
            repositories: Vec::new(),
            projects: Vec::new(),
            labels: BTreeMap::new(),
            slots: None,
            retention: Duration::from_hours(7 * 24),
            sandbox: false,
            allow_hosts: Vec::new(),
            hidden_paths: Vec::new(),
            memory_limit: None,
        }
    }
}

/// Whether `text` is `pattern`, or begins as a pattern that ends in `*` does.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |prefix| text.starts_with(prefix))
}

/// Whether a node's `repositories` list lets it use `url`. Dot segments could climb out of a prefix.
pub fn allows_repository(patterns: &[String], url: &str) -> bool {
    let decoded = url.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/");
    let climbs = decoded.split(['/', ':']).any(|segment| segment == "..");
    patterns
        .iter()
        .any(|pattern| pattern == url || pattern == "*" || (!climbs && matches_pattern(pattern, url)))
}
