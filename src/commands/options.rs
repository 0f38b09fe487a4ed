//! Builds a run's options. Flags override the repository's file, which overrides the operator's.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use remuda_common::binding::{BindingSettings, SHELL, SHIPPED};
use remuda_common::config::{Config, WorkspaceConfig, matches_pattern};
use remuda_common::usage::Cap;
use remuda_common::{variables, wire};
use remuda_proto::v1 as pb;
use remuda_system::paths::{RealPath, to_text};

use crate::args::{OnBudget, ReviewArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::output;
use crate::settings::{Settings, repository_config};

const DEFAULT_EXTERNAL_PROVIDER: &str = "codex";

/// The two files that a run's options come from.
pub(super) struct Layers<'a> {
    settings: &'a Settings,
    /// The repository's folder.
    root: Option<PathBuf>,
    repository: Config,
}

impl<'a> Layers<'a> {
    pub(super) fn load(settings: &'a Settings, root: Option<PathBuf>) -> Result<Self> {
        Ok(Self { settings, repository: repository_config(root.as_deref())?, root })
    }

    /// The repository's value, or else the operator's.
    pub(super) fn first<T>(&self, read: impl Fn(&Config) -> Option<T>) -> Option<T> {
        read(&self.repository).or_else(|| read(&self.settings.config))
    }

    pub(super) fn options(&self, args: &WorkArgs) -> Result<pb::RunOptions> {
        let given = |list: &Vec<String>| Some(list.clone()).filter(|list| !list.is_empty());
        let model = BindingSettings::for_model(args.model.as_deref().unwrap_or_default());
        let settings = BindingSettings {
            effort: args.effort.clone().or(model.effort.clone()),
            turn_timeout: args.turn_timeout,
            stall_timeout: args.stall_timeout,
            allowed_tools: args.allowed_tools.clone(),
            ..model
        };
        settings.validate().map_err(|invalid| {
            Failure::usage(format!("--{} {}", invalid.key.replace('_', "-"), invalid.problem))
        })?;
        let budget = Cap { usd: args.budget, tokens: args.budget_tokens };
        let on_budget = match args.on_budget {
            OnBudget::Pause => pb::OnBudget::Pause,
            OnBudget::Fail => pb::OnBudget::Fail,
        };
        Ok(pb::RunOptions {
            providers: given(&args.provider).or_else(|| self.first(Config::pool)).unwrap_or_default(),
            settings: Some(settings.into()),
            bindings: self.bindings(),
            defaults: Some(self.repository.defaults().or(&self.settings.config.defaults()).into()),
            checks: given(&args.check)
                .or_else(|| self.first(|config| config.checks.clone()))
                .unwrap_or_default(),
            final_check: args
                .final_check
                .clone()
                .or_else(|| self.first(|config| config.final_check.clone()))
                .unwrap_or_default(),
            check_timeout: self.first(|config| config.check_timeout).map(wire::duration),
            workspace: Some(self.workspace(args)?.into()),
            attempts: args.attempts.or_else(|| self.first(|config| config.attempts)).unwrap_or_default(),
            jobs: args.jobs.or_else(|| self.first(|config| config.jobs)).unwrap_or_default(),
            budget: budget.is_set().then(|| budget.into()),
            hard_budget: args.hard_budget,
            on_budget: on_budget.into(),
            deadline: args.deadline.map(wire::duration),
            node_labels: args.label.iter().cloned().collect(),
            system: args.os.as_deref().unwrap_or_default().to_lowercase(),
            push: false,
            review: None,
            prompts: self.settings.templates(self.root.as_deref(), "prompts")?,
            reviewers: self.settings.templates(self.root.as_deref(), "agents")?,
            pass_claude_md: args.pass_claude_md
                || self.first(|config| config.pass_claude_md).unwrap_or_default(),
            require_passing_base: args.require_passing_base,
            // A flag adds to the files' patterns, so that naming one more file never exposes the others.
            protect: [self.first(|config| config.protect.clone()).unwrap_or_default(), args.protect.clone()]
                .concat(),
            check_retries: self.first(|config| config.check_retries),
            // Allowing a host would otherwise do nothing, and seem to have limited the network.
            sandbox: args.sandbox || !args.allow_host.is_empty() || self.asks_for_sandbox(),
            allow_hosts: args.allow_host.clone(),
            ask: args.ask,
            escalate: self.first(|config| config.escalate.clone()).unwrap_or_default(),
            max_repeats: self.first(|config| config.max_repeats),
        })
    }

    /// A repository's bindings do not reach the nodes, so a sandbox on one of them is a sandbox for the run.
    pub(super) fn asks_for_sandbox(&self) -> bool {
        self.first(|config| config.sandbox) == Some(true)
            || self.settings.is_local() && self.settings.config.node.sandbox
            || self.repository.bindings.values().any(|binding| binding.sandbox == Some(true))
    }

    fn workspace(&self, args: &WorkArgs) -> Result<WorkspaceConfig> {
        let mut workspace = self.repository.workspace.clone().or(&self.settings.config.workspace);
        for flag in &args.env {
            self.add_variable(&mut workspace, flag)
                .map_err(|problem| Failure::usage(format!("--env: {problem}")))?;
        }
        if let Some(dir) = &args.dir {
            workspace.dir = Some(self.folder_in_root(dir));
        }
        Ok(workspace)
    }

    fn add_variable(&self, workspace: &mut WorkspaceConfig, flag: &str) -> std::result::Result<(), String> {
        if let Some((name, value)) = flag.split_once('=') {
            variables::check_assignment(name, value)?;
            workspace.env.insert(name.to_owned(), value.to_owned());
            return Ok(());
        }
        variables::check_pattern(flag)?;
        let all =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let named: Vec<_> =
            all.filter(|(name, _)| matches_pattern(flag, name) && !variables::is_reserved(name)).collect();
        if named.is_empty() {
            return Err(format!("{flag} is not set in your shell; export it, or write {flag}=VALUE"));
        }
        if self.settings.is_local() {
            // Only the name is stored with the run.
            workspace.env.retain(|name, _| !matches_pattern(flag, name));
            workspace.pass_env.push(flag.to_owned());
        } else {
            workspace.env.extend(named);
        }
        Ok(())
    }

    /// `dir` as a path from the root, whether it was written from there or from the current folder.
    fn folder_in_root(&self, dir: &Path) -> String {
        let root = self.root.as_ref().and_then(|root| root.real_path().ok());
        let inside = root
            .zip(dir.real_path().ok())
            .and_then(|(root, real)| Some(to_text(real.strip_prefix(root).ok()?)));
        match inside {
            Some(inside) if inside.is_empty() => ".".to_owned(),
            Some(inside) => inside,
            None => to_text(dir),
        }
    }

    /// Each binding's table in the repository's file, then that file's top level, then the operator's table.
    pub(super) fn bindings(&self) -> BTreeMap<String, pb::BindingSettings> {
        let (shared, operators) = (&self.repository.bindings, &self.settings.config.bindings);
        let layered = |name: &String| {
            // A type that comes with a binary or arguments is a node's to define, not a request's.
            let own = operators.get(name).map(|binding| {
                let alias = binding.binary.is_none()
                    && binding.kind.as_deref().is_some_and(|kind| SHIPPED.contains(&kind));
                let kind = if alias { binding.kind.clone() } else { None };
                BindingSettings { kind, ..binding.settings() }
            });
            let settings = shared.get(name).map(|binding| binding.settings()).unwrap_or_default();
            (name.clone(), settings.or(&self.repository.defaults()).or(&own.unwrap_or_default()).into())
        };
        shared.keys().chain(operators.keys()).map(layered).collect()
    }

    /// Refuses `shell` unless the operator allows it. A local node always offers it, so the check is made
    /// here.
    pub(super) fn check_shell(&self, args: &WorkArgs, used: &[String]) -> Result<()> {
        let operators = &self.settings.config;
        let is_on = operators.bindings.contains_key(SHELL)
            || args.provider.iter().chain(operators.pool().iter().flatten()).any(|name| name == SHELL);
        if !is_on && used.iter().any(|name| name == SHELL) {
            return Err(Failure::usage(
                "the `shell` provider is off; pass `--provider shell`, \
                 or add `[bindings.shell]` to your config.toml",
            ));
        }
        Ok(())
    }

    /// Everything about the review but what it compares against.
    pub(super) async fn review(
        &self,
        client: &mut Client,
        args: &ReviewArgs,
        pool: &[String],
    ) -> Result<pb::ReviewOptions> {
        let text = |flag: &Option<String>, read: fn(&Config) -> &Option<String>| {
            flag.clone().or_else(|| self.first(|config| read(config).clone()))
        };
        let number = |flag: Option<u32>, read: fn(&Config) -> Option<u32>| {
            flag.or_else(|| self.first(read)).unwrap_or_default()
        };
        let external_provider = match text(&args.external_provider, |config| &config.review.external_provider)
        {
            Some(name) if name == "none" => String::new(),
            Some(name) => name,
            None => default_external_provider(client, pool).await?.unwrap_or_default().to_owned(),
        };
        if args.external_only && external_provider.is_empty() {
            return Err(Failure::usage(
                "--external-only needs an external reviewer; name one with --external-provider",
            ));
        }
        Ok(pb::ReviewOptions {
            external_provider,
            external_only: args.external_only,
            finalize: args.finalize || self.first(|config| config.review.finalize).unwrap_or_default(),
            max_iterations: number(args.max_review_iterations, |config| config.review.max_iterations),
            max_external_iterations: number(args.max_external_iterations, |config| {
                config.review.max_external_iterations
            }),
            patience: number(args.review_patience, |config| config.review.patience),
            model: text(&args.review_model, |config| &config.review.model).unwrap_or_default(),
            external_model: text(&args.external_model, |config| &config.review.external_model)
                .unwrap_or_default(),
            finalize_model: text(&args.finalize_model, |config| &config.review.finalize_model)
                .unwrap_or_default(),
            ..pb::ReviewOptions::default()
        })
    }
}

async fn default_external_provider(client: &mut Client, pool: &[String]) -> Result<Option<&'static str>> {
    // A review by the provider that wrote the code would not be independent.
    if pool == [DEFAULT_EXTERNAL_PROVIDER] {
        return Ok(None);
    }
    let nodes = client.nodes().await?;
    if nodes.iter().flat_map(|node| &node.offers).any(|offer| offer.name == DEFAULT_EXTERNAL_PROVIDER) {
        return Ok(Some(DEFAULT_EXTERNAL_PROVIDER));
    }
    output::note(
        "warning: there is no `codex`, so the external review is skipped; --external-provider names another",
    );
    Ok(None)
}
