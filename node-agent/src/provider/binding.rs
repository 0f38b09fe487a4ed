//! One binding, checked and resolved against this node.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::tz::TimeZone;
use regex::bytes::Regex;
use remuda_common::binding::{BindingConfig, Metering, Offer, SHELL, TIERS};
use remuda_common::limits::{NAME_RULE, is_identifier, is_name};
use remuda_common::money::Usd;
use remuda_common::usage::Amount;
use tokio::sync::OnceCell;

use super::Environment;
use super::version::Version;
use crate::dialect::{self, Framing, KINDS, Kind, MAX_LINE_BYTES, WRAPPER};
use crate::turn::TurnRequest;

const MAX_RETRIES: u32 = 10;

#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) name: String,
    pub(crate) kind: &'static Kind,
    pub(crate) binary: PathBuf,
    pub(crate) config: BindingConfig,
    /// What its turns get.
    pub(crate) environment: Environment,
    pub(crate) session_pattern: Option<Regex>,
    pub(crate) line_bytes: usize,
    pub(crate) ceiling_bytes: u64,
    pub(crate) memory_limit: Option<u64>,
    /// The zone in which its CLI tells the time, if that is not the host's.
    pub(crate) zone: Option<TimeZone>,
    pub(super) version: Arc<OnceCell<Version>>,
}

pub(super) fn kind_of(name: &str, config: &BindingConfig) -> Result<&'static Kind, String> {
    let names = || KINDS.map(|kind| kind.name).join(", ");
    let find = |name: &str| KINDS.into_iter().find(|kind| kind.name == name);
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
        let session_pattern = config.session_id_regex.as_deref().map(Regex::new).transpose();
        let session_pattern =
            session_pattern.map_err(|error| format!("`session_id_regex` is invalid: {error}"))?;
        let memory_limit = config.memory_limit.as_deref().map(|text| {
            parse_size(text)
                .ok_or_else(|| format!("`memory_limit` cannot be {text:?}; write it like 512M or 4G"))
        });
        let memory_limit = memory_limit.transpose()?;

        let passed = kind.variables.split_whitespace().chain(config.pass_env.iter().map(String::as_str));
        let mut environment = node.allowed(passed);
        environment.extend(&config.env);
        let binary = match (config.binary.as_deref(), &kind.shipped) {
            (None, Some(_)) => environment.find_program(kind.name),
            (None, None) if kind.name == SHELL => Some("/bin/sh".into()),
            (None, None) => return Err(format!("a `{}` binding needs a `binary`", kind.name)),
            (Some(binary), _) => Some(environment.find_program(binary).ok_or_else(|| {
                format!(
                    "`{binary}` is not an executable file, here or on PATH; install it or correct `binary`"
                )
            })?),
        };
        Ok(binary.map(|binary| Self {
            name: name.to_owned(),
            kind,
            binary,
            config: config.clone(),
            zone: config.env.get("TZ").and_then(|zone| TimeZone::get(zone).ok()),
            environment,
            session_pattern,
            line_bytes: config.max_line_bytes.unwrap_or(kind.line_bytes),
            ceiling_bytes: match config.max_output_bytes.unwrap_or(kind.ceiling_bytes) {
                0 => u64::MAX,
                bytes => bytes,
            },
            memory_limit,
            version: Arc::default(),
        }))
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
            fans_out: self.config.native_fanout.unwrap_or(shipped.is_some_and(|cli| cli.fans_out)),
            has_subagents: shipped.is_some_and(|cli| cli.has_subagents),
            limits_tools: self.limits_tools(),
            appends_system_prompt: shipped
                .map_or(self.uses("system_prompt"), |cli| cli.appends_system_prompt),
            metering: self.metering(),
        }
    }

    pub(crate) fn args(&self) -> &[String] {
        self.config.args.as_deref().unwrap_or_default()
    }

    /// Whether its `args` are a template with that token.
    pub(crate) fn uses(&self, token: &str) -> bool {
        self.kind.has_template && dialect::uses_token(self.args(), token)
    }

    pub(crate) fn resumes(&self) -> bool {
        self.config.supports_resume != Some(false) && (self.kind.shipped.is_some() || self.uses("session_id"))
    }

    pub(crate) fn stays_where_it_began(&self) -> bool {
        self.kind.shipped.as_ref().is_some_and(|cli| cli.stays_where_it_began)
    }

    pub(crate) fn limits_tools(&self) -> bool {
        self.kind.shipped.as_ref().map_or(self.uses("allowed_tools"), |cli| cli.limits_tools)
    }

    /// The model to ask for. A tier's name means something only to Claude.
    pub(crate) fn model<'a>(&'a self, request: &'a TurnRequest) -> Option<&'a str> {
        let knows_tiers = ["claude", WRAPPER].contains(&self.kind.name);
        let asked = request.model.as_deref().filter(|model| knows_tiers || !TIERS.contains(model));
        // Such as `PI_MODEL`, which users of that CLI's wrapper script already set.
        let variable = self
            .kind
            .variables
            .split(' ')
            .find(|name| self.kind.shipped.is_some() && name.ends_with("_MODEL"));
        asked.or_else(|| self.environment.get(variable?).filter(|model| is_identifier(model)))
    }

    pub(crate) fn flat(&self) -> Option<Usd> {
        self.config.flat_usd.map(|dollars| dollars.0).or((self.kind.name == SHELL).then_some(Usd::ZERO))
    }

    /// A key in the environment turns a subscription into a metered bill.
    pub(crate) fn is_subscription(&self) -> bool {
        let keys = self.kind.shipped.as_ref().map_or(dialect::COMMON_KEYS, |cli| cli.keys);
        // A GitHub token is how a Copilot subscription signs in.
        let is_billed =
            |key: &&str| !key.contains("GITHUB") && *key != "GH_TOKEN" && self.environment.get(key).is_some();
        self.config.subscription == Some(true) && !keys.iter().any(is_billed)
    }

    pub(crate) fn metering(&self) -> Metering {
        let live = match (&self.kind.shipped, &self.config.usage) {
            (Some(cli), _) => cli.metering,
            (None, Some(fields)) if fields.cost_usd.is_some() => Metering::TokensAndCost,
            (None, Some(_)) => Metering::Tokens,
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

    /// Where a confined CLI keeps its state. A rule needs its directory to exist, so they are made.
    pub(crate) fn prepare_state(&self) -> Vec<PathBuf> {
        let cli = self.kind.shipped.as_ref().filter(|_| self.config.confine == Some(true));
        let paths = cli.map(|cli| (cli.state)(&self.environment)).unwrap_or_default();
        for directory in
            paths.iter().filter(|path| path.extension().is_none_or(|extension| extension != "json"))
        {
            let _ = fs::create_dir_all(directory);
        }
        paths
    }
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
    require(config.write_paths.iter().all(|path| path.is_absolute()), "`write_paths` must be absolute")?;
    require(config.args.iter().flatten().all(|arg| !arg.contains('\0')), "`args` cannot hold a NUL")?;
    require(
        config.pass_claude_md != Some(true) || kind.name == "codex",
        "`pass_claude_md` is only for codex",
    )?;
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

/// Reads `512M`, `4GiB` or a number of bytes. Units are powers of 1024.
fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_uppercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start().trim_end_matches("IB").trim_end_matches('B');
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == unit)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power)).filter(|&bytes| bytes > 0)
}
