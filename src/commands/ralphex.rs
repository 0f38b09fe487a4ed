//! Translates ralphex's flags into Remuda's own flags and bindings.

use std::fs;

use remuda_common::binding::BindingConfig;
use remuda_node_agent::provider::Providers;
use remuda_proto::v1 as pb;

use super::options::Layers;
use super::unsubmitted::Work;
use crate::args::{RalphexArgs, ReviewArgs, ReviewTool};
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::keys;
use crate::output;
use crate::settings::Settings;

pub(super) const CLAUDE: &str = "claude";
pub(super) const CODEX: &str = "codex";
/// The binding of the operator's review script.
pub(super) const CUSTOM_REVIEW: &str = "custom-review";
pub(super) const WRAPPER_TYPE: &str = "claude-wrapper";
pub(super) const REVIEW_SCRIPT_TYPE: &str = "review-script";
pub(super) const SKIP_PERMISSIONS: &str = "--dangerously-skip-permissions";
const HINT_MARKER: &str = "claude-md-hint-shown";

impl RalphexArgs {
    pub(super) fn asks_for_review(&self) -> bool {
        self.tool().is_some_and(|tool| tool != ReviewTool::None)
    }

    fn tool(&self) -> Option<ReviewTool> {
        self.external_review_tool.or(self.custom_review_script.as_ref().map(|_| ReviewTool::Custom))
    }
}

pub(super) fn apply(flags: &RalphexArgs, settings: &mut Settings, work: &mut Work) -> Result<()> {
    work.args.turn_timeout = work.args.turn_timeout.or(flags.session_timeout);
    work.args.stall_timeout = work.args.stall_timeout.or(flags.idle_timeout);
    work.args.pass_claude_md = flags.pass_claude_md;
    if flags.codex {
        work.args.provider = vec![CODEX.to_owned()];
        let layers = Layers::load(settings, work.place.settings_root())?;
        let configured = layers.first(|config| config.review.external_provider.clone());
        if let Some(review) = &mut work.review {
            drop_external_review(flags, review, configured.as_deref())?;
        }
    }
    if flags.claude_command.is_some() || flags.claude_args.is_some() {
        replace_claude(flags, settings, work)?;
    }
    let external = match (flags.tool(), &flags.custom_review_script) {
        (None, _) => return Ok(()),
        (Some(ReviewTool::Custom), Some(script)) => {
            let binding = BindingConfig {
                kind: Some(REVIEW_SCRIPT_TYPE.to_owned()),
                binary: Some(script.clone()),
                args: None,
                ..settings.config.bindings.get(CUSTOM_REVIEW).cloned().unwrap_or_default()
            };
            bind("--custom-review-script", CUSTOM_REVIEW, binding, settings, work)?;
            CUSTOM_REVIEW
        }
        (Some(ReviewTool::Custom), None)
            if settings.is_local() && !settings.config.bindings.contains_key(CUSTOM_REVIEW) =>
        {
            return Err(Failure::usage("--external-review-tool custom needs --custom-review-script"));
        }
        (Some(ReviewTool::Custom), None) => CUSTOM_REVIEW,
        (Some(_), Some(_)) => {
            return Err(Failure::usage(
                "--custom-review-script is for --external-review-tool custom; drop one",
            ));
        }
        (Some(ReviewTool::Codex), None) => CODEX,
        (Some(ReviewTool::None), None) => "none",
    };
    if let Some(review) = &mut work.review {
        review.external_provider = Some(external.to_owned());
    }
    Ok(())
}

/// `--codex` has no external review, unless Remuda's own flag names a reviewer.
fn drop_external_review(
    flags: &RalphexArgs,
    review: &mut ReviewArgs,
    configured: Option<&str>,
) -> Result<()> {
    if review.external_provider.is_some() {
        return Ok(());
    }
    let clashing = match (flags.asks_for_review(), flags.external_review_tool) {
        (true, Some(_)) => Some("--external-review-tool"),
        (true, None) => Some("--custom-review-script"),
        (false, _) => review.external_only.then_some("--external-only"),
    };
    if let Some(flag) = clashing {
        return Err(Failure::usage(format!(
            "--codex has no external review, so it cannot be used with {flag}; for both, use --provider codex"
        )));
    }
    if let Some(name) = configured.filter(|&name| name != "none" && flags.tool().is_none()) {
        output::note(format_args!("warning: --codex skips the configured external review by {name:?}"));
    }
    review.external_provider = Some("none".to_owned());
    Ok(())
}

/// The binding keeps its name, so that the budgets and limits set for `claude` still hold.
fn replace_claude(flags: &RalphexArgs, settings: &mut Settings, work: &mut Work) -> Result<()> {
    let mut binding = settings.config.bindings.get(CLAUDE).cloned().unwrap_or_default();
    if let Some(command) = &flags.claude_command {
        let kind = (command != CLAUDE).then(|| WRAPPER_TYPE.to_owned());
        let args = if kind == binding.kind { binding.args.take() } else { None };
        binding = BindingConfig { kind, binary: Some(command.clone()), args, ..binding };
    }
    if let Some(text) = &flags.claude_args {
        let mut args =
            shlex::split(text).ok_or_else(|| Failure::usage("--claude-args has an unclosed quote"))?;
        if binding.kind.as_deref() != Some(WRAPPER_TYPE) {
            if !args.iter().any(|arg| arg == SKIP_PERMISSIONS) && work.args.allowed_tools.is_empty() {
                output::note(format_args!(
                    "warning: Claude still runs with {SKIP_PERMISSIONS}; --allowed-tools limits it"
                ));
            }
            args = without_builtin_arguments(args);
        }
        binding.args = Some(args);
    }
    if work.args.provider.is_empty() {
        work.args.provider.push(CLAUDE.to_owned());
    }
    let flag = if flags.claude_command.is_some() { "--claude-command" } else { "--claude-args" };
    bind(flag, CLAUDE, binding, settings, work)
}

/// Leaves out the arguments that Remuda gives the real Claude itself.
pub(super) fn without_builtin_arguments(mut args: Vec<String>) -> Vec<String> {
    let mut follows_format_flag = false;
    args.retain(|arg| {
        let is_value = follows_format_flag;
        follows_format_flag = arg == "--output-format";
        let is_own = [SKIP_PERMISSIONS, "--verbose", "--print", "-p"].contains(&arg.as_str());
        !(is_value || is_own || arg.starts_with("--output-format"))
    });
    args
}

/// Marks a node whose binding comes from flags, and a run that needs those very flags.
fn label_of(binding: &str) -> String {
    format!("flags.{binding}")
}

fn bind(
    flag: &str,
    name: &str,
    binding: BindingConfig,
    settings: &mut Settings,
    work: &mut Work,
) -> Result<()> {
    if !settings.is_local() {
        return Err(Failure::usage(format!(
            "{flag} is for local runs; on a fleet, each node names its programs in `[bindings.{name}]`"
        )));
    }
    Providers::new(&[(name.to_owned(), binding.clone())].into(), std::env::vars_os()).map_err(|error| {
        Failure::usage(format!("{flag}: {}", error.problem.replace("`binary`", "the flag")))
    })?;
    let digest = keys::binding_label(binding.binary.as_deref(), binding.args.as_deref());
    settings.config.node.labels.insert(label_of(name), digest.clone());
    work.args.label.push((label_of(name), digest));
    settings.config.bindings.insert(name.to_owned(), binding);
    Ok(())
}

/// Turns run in whichever process came first, so it must mean the same programs by `used` as this one.
pub(super) async fn check_host(client: &mut Client, settings: &Settings, used: &[String]) -> Result<()> {
    if client.host().is_some() {
        return Ok(());
    }
    let nodes = client.nodes().await?;
    let differs = |name: &&str| {
        let label = label_of(name);
        used.iter().any(|used| used == name)
            && !nodes.iter().any(|node| node.labels.get(&label) == settings.config.node.labels.get(&label))
    };
    match [CLAUDE, CUSTOM_REVIEW].into_iter().find(differs) {
        Some(name) => Err(Failure::usage(format!(
            "another remuda is running here with another command for `{name}`; \
             wait for it, or use another --state-dir"
        ))),
        None => Ok(()),
    }
}

/// Codex's fallback reaches only a project's CLAUDE.md. The user's own needs a link, which is theirs to make.
pub(super) fn hint_at_users_claude_md(settings: &Settings, options: &pb::RunOptions) {
    let passes =
        |name: &String| settings.config.bindings.get(name).is_some_and(|b| b.pass_claude_md == Some(true));
    let (Some(home), Ok(state)) = (std::env::home_dir(), settings.state_dir()) else { return };
    let exists = |path: &str| home.join(path).exists();
    if (options.pass_claude_md || options.providers.iter().any(passes))
        && exists(".claude/CLAUDE.md")
        && !exists(".codex/AGENTS.md")
        && fs::File::create_new(state.join(HINT_MARKER)).is_ok()
    {
        output::note(
            "hint: Codex gets the project's CLAUDE.md, but not your own; to give it that too, run \
             `ln -s ~/.claude/CLAUDE.md ~/.codex/AGENTS.md`",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_arguments_that_remuda_does_not_pass_are_kept() {
        let given = "--verbose --output-format stream-json --max-turns 9 --output-format=json -p --add-dir x";
        assert_eq!(
            without_builtin_arguments(shlex::split(given).unwrap()),
            ["--max-turns", "9", "--add-dir", "x"]
        );
    }
}
