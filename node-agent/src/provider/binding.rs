//! One binding, checked and resolved against this node.

use std::path::PathBuf;
use std::sync::Arc;

use jiff::tz::TimeZone;
use regex::bytes::Regex;
use remuda_common::binding::{BindingConfig, Metering, Offer, TIERS};
use remuda_common::hosts;
use remuda_common::limits::{NAME_RULE, is_identifier, is_name, parse_memory_limit};
use remuda_common::money::Usd;
use remuda_common::usage::Amount;
use tokio::sync::OnceCell;

use super::routes::{SettingsClues, names_gateway};
use super::version::Version;
use crate::dialect::{self, Framing, KINDS, Kind, MAX_LINE_BYTES, OutputRules};
use crate::exec::{Environment, Isolation, Level};
use crate::gateway::parse_upstream;

const MAX_RETRIES: u32 = 10;

/// A program that can run turns, with its operator's settings.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) name: String,
    pub(crate) kind: &'static Kind,
    pub(crate) binary: PathBuf,
    pub(crate) config: BindingConfig,
    /// The variables that its turns get.
    pub(crate) environment: Environment,
    pub(crate) output: OutputRules,
    /// The limits on its turns and on their checks.
    pub(crate) isolation: Isolation,
    pub(super) version: Arc<OnceCell<Version>>,
    pub(super) clues: SettingsClues,
    /// Set once the CLI's own sandbox has been seen to start.
    pub(super) own_sandbox_starts: Arc<OnceCell<()>>,
}

pub(super) fn kind_of(name: &str, config: &BindingConfig) -> Result<&'static Kind, String> {
    let names = || KINDS.iter().map(|kind| kind.name).collect::<Vec<_>>().join(", ");
    let find = |name: &str| KINDS.iter().copied().find(|kind| kind.name == name);
    match &config.kind {
        Some(kind) => find(kind).ok_or_else(|| format!("`{kind}` is not a type; use one of {}", names())),
        None => find(name).ok_or_else(|| format!("it needs a `type`, one of {}", names())),
    }
}

impl Binding {
    /// `None` for a shipped CLI that is not installed.
    pub(super) fn new(
        name: &str,
        kind: &'static Kind,
        config: &BindingConfig,
        node: &Environment,
    ) -> Result<Option<Self>, String> {
        validate(name, kind, config)?;
        let output = output_rules(kind, config)?;
        let isolation = isolation(config, node)?;

        let passed = kind.variables.split_whitespace().chain(config.pass_env.iter().map(String::as_str));
        let mut environment = node.allowed(passed);
        for (name, value) in &config.env {
            // Until a turn has its gateway, such a variable holds the key or the URL that the gateway stands in for.
            match (names_gateway(value), node.get(name)) {
                (false, _) => environment.set(name, value),
                (true, Some(real)) => environment.set(name, real),
                (true, None) => {}
            }
        }
        let binary = match (config.binary.as_deref(), &kind.shipped) {
            (None, Some(_)) => environment.find_program(kind.name),
            (None, None) if kind.defaults_to_shell => Some(environment.default_shell()),
            (None, None) => return Err(format!("a `{}` binding needs a `binary`", kind.name)),
            (Some(binary), _) => Some(environment.find_program(binary).ok_or_else(|| {
                format!(
                    "`{binary}` is not an executable file, here or on PATH; install it or correct `binary`"
                )
            })?),
        };
        let Some(binary) = binary else { return Ok(None) };
        let clues = kind.shipped.as_ref().map(|cli| SettingsClues::read(cli, config, &environment));
        let binding = Self {
            name: name.to_owned(),
            kind,
            binary,
            config: config.clone(),
            environment,
            output,
            isolation,
            version: Arc::default(),
            own_sandbox_starts: Arc::default(),
            clues: clues.unwrap_or_default(),
        };
        if binding.requires_gateway()
            && let Err(reason) = binding.routes()
        {
            return Err(format!("it needs the gateway, but {reason}; {}", reason.fix()));
        }
        Ok(Some(binding))
    }

    pub(super) fn offer(&self) -> Offer {
        let mut settings = self.config.settings();
        settings.kind = Some(self.kind.name.to_owned());
        let shipped = self.kind.shipped.as_ref();
        Offer {
            name: self.name.clone(),
            settings,
            terms: self.config.terms(),
            version: self.version.get().map(Version::to_string),
            resumes: self.resumes(),
            fans_out: self.config.native_fanout.unwrap_or(self.kind.traits().fans_out),
            has_subagents: shipped.is_some_and(|cli| cli.has_subagents),
            limits_tools: self.limits_tools(),
            appends_system_prompt: shipped
                .map_or(self.uses("system_prompt"), |cli| cli.appends_system_prompt),
            metering: self.metering(),
            gateway_models: self.gateway_models(),
        }
    }

    /// Whether its `args` are a template with that token.
    fn uses(&self, token: &str) -> bool {
        self.kind.has_template && dialect::uses_token(self.config.args.as_deref().unwrap_or_default(), token)
    }

    pub(crate) fn resumes(&self) -> bool {
        self.config.supports_resume != Some(false) && (self.kind.shipped.is_some() || self.uses("session_id"))
    }

    pub(crate) fn resumes_in_original_directory(&self) -> bool {
        self.kind.shipped.as_ref().is_some_and(|cli| cli.resumes_in_original_directory)
    }

    pub(crate) fn limits_tools(&self) -> bool {
        self.kind.shipped.as_ref().map_or(self.uses("allowed_tools"), |cli| cli.limits_tools)
    }

    /// The model to ask for. The name of a tier is passed on only to a CLI that knows it.
    pub(crate) fn model<'a>(&'a self, requested: Option<&'a str>) -> Option<&'a str> {
        let requested = requested.filter(|model| self.kind.knows_tiers || !TIERS.contains(model));
        requested.or_else(|| {
            let variable = self.kind.shipped.as_ref()?.model_variable?;
            self.environment.get(variable).filter(|model| is_identifier(model))
        })
    }

    /// The fixed charge for each run of its program, if it has one.
    pub(crate) fn flat(&self) -> Option<Usd> {
        self.config.flat_usd.map(|dollars| dollars.0).or(self.kind.is_free.then_some(Usd::ZERO))
    }

    /// A key in the environment turns a subscription into a metered bill, and so does a cloud's login.
    pub(crate) fn is_subscription(&self) -> bool {
        let (keys, subscription_keys) = match &self.kind.shipped {
            Some(cli) => (cli.keys, cli.subscription_keys),
            None => (dialect::COMMON_KEYS, &[][..]),
        };
        let is_billed = |key: &&str| !subscription_keys.contains(key) && self.environment.get(key).is_some();
        let has_key = keys.iter().any(is_billed) || self.requires_gateway();
        self.config.subscription == Some(true) && !has_key && !self.has_metered_login()
    }

    pub(crate) fn metering(&self) -> Metering {
        let live = match (&self.kind.shipped, &self.config.usage) {
            (Some(cli), _) => cli.metering,
            (None, Some(fields)) if fields.cost_usd.is_some() => Metering::TokensAndCost,
            (None, Some(_)) => Metering::Tokens,
            (None, None) if self.requires_gateway() => Metering::Tokens,
            (None, None) => Metering::None,
        };
        match (self.flat(), live) {
            (Some(flat), _) => Metering::Flat(flat),
            (None, Metering::None) if self.is_subscription() => Metering::Flat(Usd::ZERO),
            // Its cost is known to be nothing, so its models need no price.
            (None, _) if self.is_subscription() => Metering::TokensAndCost,
            (None, live) => live,
        }
    }

    /// The operator's guess at a first request.
    pub(crate) fn first_request(&self) -> Amount {
        let terms = self.config.terms();
        Amount {
            usd: terms.first_request_usd.unwrap_or_default(),
            tokens: terms.first_request_tokens.unwrap_or(0),
        }
    }

    /// Where the CLI keeps its state.
    pub(super) fn state(&self) -> Vec<PathBuf> {
        self.kind.shipped.as_ref().map(|cli| (cli.state)(&self.environment)).unwrap_or_default()
    }
}

fn output_rules(kind: &Kind, config: &BindingConfig) -> Result<OutputRules, String> {
    let session_pattern = config.session_id_regex.as_deref().map(Regex::new).transpose();
    Ok(OutputRules {
        framing: kind.framing,
        line_bytes: config.max_line_bytes.unwrap_or(kind.line_bytes),
        ceiling_bytes: match config.max_output_bytes.unwrap_or(kind.ceiling_bytes) {
            0 => u64::MAX,
            bytes => bytes,
        },
        session_pattern: session_pattern
            .map_err(|error| format!("`session_id_regex` is invalid: {error}"))?,
        usage: config.usage.clone(),
        zone: config.env.get("TZ").and_then(|zone| TimeZone::get(zone).ok()),
        host_zone: TimeZone::system,
    })
}

fn isolation(config: &BindingConfig, node: &Environment) -> Result<Isolation, String> {
    let expand = |paths: &[PathBuf]| paths.iter().map(|path| node.expand(path)).collect();
    let mut isolation = Isolation {
        level: match (config.sandbox, config.confine) {
            (Some(true), _) => Level::Sandboxed,
            (_, Some(true)) => Level::Confined,
            (_, None) => Level::Guarded,
            (_, Some(false)) => Level::Open,
        },
        writable: expand(&config.write_paths),
        readable: expand(&config.read_paths),
        hidden: expand(&config.hidden_paths),
        memory_limit: config.memory_limit.as_deref().map(parse_memory_limit).transpose()?,
        ..Isolation::default()
    };
    isolation.sandbox.network.allowed.operators = hosts::parse_rules(&config.allow_hosts)?;
    Ok(isolation)
}

fn validate(name: &str, kind: &Kind, config: &BindingConfig) -> Result<(), String> {
    let require = |holds: bool, problem: &str| if holds { Ok(()) } else { Err(problem.to_owned()) };
    require(is_name(name), NAME_RULE)?;
    require(config.account.as_deref().is_none_or(is_name), &format!("`account`: {NAME_RULE}"))?;
    config.settings().validate().map_err(|error| error.to_string())?;
    require(config.max_retries.is_none_or(|retries| retries <= MAX_RETRIES), "`max_retries` is at most 10")?;
    require(
        config.max_line_bytes.is_none_or(|bytes| (1..=MAX_LINE_BYTES).contains(&bytes)),
        "`max_line_bytes` must be from 1 to 8388608",
    )?;
    let is_variable = |name: &str| !name.is_empty() && !name.contains(['=', '\0', '*']);
    require(
        config.pass_env.iter().all(|pattern| is_variable(pattern.strip_suffix('*').unwrap_or(pattern))),
        "`pass_env` takes variable names, or prefixes such as `AWS_*`",
    )?;
    require(
        config.env.iter().all(|(name, value)| is_variable(name) && !value.contains('\0')),
        "`env` has an invalid name or value",
    )?;
    require(
        config.upstream.as_deref().is_none_or(|url| parse_upstream(url, "").is_some()),
        "`upstream` must be an http:// or https:// URL, with no user name or query",
    )?;
    require(
        config.write_paths.iter().all(|path| path.is_absolute() || path.starts_with("~")),
        "`write_paths` must be absolute, or begin with ~/",
    )?;
    require(config.args.iter().flatten().all(|arg| !arg.contains('\0')), "`args` cannot hold a NUL")?;
    if config.pass_claude_md == Some(true) && !kind.traits().takes_claude_md {
        let takers: Vec<_> =
            KINDS.iter().filter(|kind| kind.traits().takes_claude_md).map(|kind| kind.name).collect();
        return Err(format!("`pass_claude_md` is only for {}", takers.join(", ")));
    }
    require(
        kind.shipped.is_none() || config.usage.is_none() && config.session_id_regex.is_none(),
        "a shipped CLI's usage and session are found without `usage` or `session_id_regex`",
    )?;
    require(
        kind.framing != Framing::Merged || config.usage.is_none(),
        "all that a review script prints is its findings, so it takes `flat_usd` rather than `usage`",
    )?;
    dialect::validate(kind, config)
}
