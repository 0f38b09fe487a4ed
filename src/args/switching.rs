//! The flags for those who come from ralphex or radioactive-ralph.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use remuda_common::duration;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Coming from ralphex")]
pub(crate) struct RalphexArgs {
    /// Run this wrapper script in Claude's place (local runs only)
    #[arg(long, value_name = "PROGRAM", conflicts_with = "codex")]
    pub claude_command: Option<String>,
    /// The arguments for Claude or its wrapper, as one string (local runs only)
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, conflicts_with = "codex")]
    pub claude_args: Option<String>,
    /// Have Codex do the work and the reviews, with no external review
    #[arg(long, conflicts_with = "provider")]
    pub codex: bool,
    /// Let Codex read CLAUDE.md where there is no AGENTS.md
    #[arg(long)]
    pub pass_claude_md: bool,
    /// Who gives the second opinion
    #[arg(long, value_enum, value_name = "TOOL", conflicts_with = "external_provider")]
    pub external_review_tool: Option<ReviewTool>,
    /// A script that gives the second opinion (local runs only)
    #[arg(long, value_name = "PROGRAM", conflicts_with = "external_provider")]
    pub custom_review_script: Option<String>,
    /// The same as --turn-timeout
    #[arg(long, value_parser = duration::parse, value_name = "DURATION", conflicts_with = "turn_timeout")]
    pub session_timeout: Option<Duration>,
    /// The same as --stall-timeout
    #[arg(long, value_parser = duration::parse, value_name = "DURATION", conflicts_with = "stall_timeout")]
    pub idle_timeout: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum ReviewTool {
    Codex,
    Custom,
    None,
}

#[derive(Args)]
pub(crate) struct ImportArgs {
    /// ralphex's global folder [default: ~/.config/ralphex]
    #[arg(long, env = "RALPHEX_CONFIG_DIR", value_name = "DIR")]
    pub ralphex_dir: Option<PathBuf>,
    /// Import this radioactive-ralph TOML file instead
    #[arg(long, value_name = "FILE")]
    pub radioactive_ralph: Option<PathBuf>,
    /// Adopt the commands that an earlier import showed, which then run as you
    #[arg(long)]
    pub accept_commands: bool,
    /// Show what would be done, and write nothing
    #[arg(long)]
    pub dry_run: bool,
}
