//! The flags of the commands that start work.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use remuda_common::duration;
use remuda_common::money::Usd;

use super::{RalphexArgs, ReadingArgs, key_value};

#[derive(Args, Clone, Default)]
pub(crate) struct WorkArgs {
    /// The binding to use; several, comma-separated, make a pool [default: claude]
    #[arg(long, value_delimiter = ',', value_name = "A[,B]")]
    pub provider: Vec<String>,
    /// A model id or tier (haiku, sonnet, opus), optionally with `:effort`
    #[arg(long)]
    pub model: Option<String>,
    /// Reasoning effort: low, medium, high or max
    #[arg(long)]
    pub effort: Option<String>,
    /// The only tools that the agent may use
    #[arg(long, value_delimiter = ',', value_name = "A[,B]", hide_short_help = true)]
    pub allowed_tools: Vec<String>,
    /// Turns at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub jobs: Option<u32>,
    /// The most that the run may cost
    #[arg(long, value_name = "USD", allow_negative_numbers = true)]
    pub budget: Option<Usd>,
    /// The most tokens that the run may use
    #[arg(long, value_name = "N", hide_short_help = true)]
    pub budget_tokens: Option<u64>,
    /// Under a budget, run only turns that go through the gateway, and so cannot pass it
    #[arg(long, hide_short_help = true)]
    pub hard_budget: bool,
    /// What to do when a budget stops the run
    #[arg(long, value_enum, default_value_t)]
    pub on_budget: OnBudget,
    /// A command that every step's work must pass (repeatable)
    #[arg(long, value_name = "CMD")]
    pub check: Vec<String>,
    /// A command to run once, on the finished branch
    #[arg(long, value_name = "CMD")]
    pub final_check: Option<String>,
    /// Stop before anything is spent if the checks fail on the base
    #[arg(long, hide_short_help = true)]
    pub require_passing_base: bool,
    /// Tries for each step [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100))]
    pub attempts: Option<u32>,
    /// Let an agent end its turn with a question, and wait for `remuda answer`
    #[arg(long)]
    pub ask: bool,
    /// A variable for set-up, turns and checks; with no value, your shell's (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// The folder in which set-up, turns and checks run [default: the repository's root]
    #[arg(long, value_name = "PATH")]
    pub dir: Option<PathBuf>,
    /// Fail an attempt that edits or deletes a file that matches, as in .gitignore (repeatable)
    #[arg(long, value_name = "GLOB")]
    pub protect: Vec<String>,
    /// Run set-up, turns and checks in a sandbox, with no network but the vendor and the allowed hosts
    #[arg(long)]
    pub sandbox: bool,
    /// Let the sandbox connect to a host, such as example.com, '*.example.com' or @npm (repeatable)
    #[arg(long, value_name = "HOST", value_parser = allowed_host)]
    pub allow_host: Vec<String>,
    /// Use only nodes with this operating system. A fleet's Windows nodes take only runs that ask for them
    #[arg(long, value_parser = remuda_common::wire::SYSTEM_NAMES, ignore_case = true)]
    pub os: Option<String>,
    /// The repository: a path, a URL that nodes fetch, or `none`
    #[arg(long, value_name = "PATH|URL|none")]
    pub repo: Option<String>,
    /// The commit to start from [default: HEAD]
    #[arg(long, value_name = "REF")]
    pub base: Option<String>,
    /// An uncommitted file or folder that the steps need (repeatable)
    #[arg(long, value_name = "PATH")]
    pub include: Vec<PathBuf>,
    /// The branch to deliver [default: remuda/<plan name>]
    #[arg(long, value_name = "NAME")]
    pub branch: Option<String>,
    /// The longest that one turn may take [default: 30m]
    #[arg(long, value_parser = duration::parse, value_name = "DURATION")]
    pub turn_timeout: Option<Duration>,
    /// The longest that a provider may be silent [default: 3m]
    #[arg(long, value_parser = duration::parse, value_name = "DURATION")]
    pub stall_timeout: Option<Duration>,
    /// Fail the run if it has not ended after this long
    #[arg(long, value_parser = duration::parse, value_name = "DURATION")]
    pub deadline: Option<Duration>,
    /// Use only nodes with this label (repeatable)
    #[arg(long, value_parser = key_value, value_name = "K=V")]
    pub label: Vec<(String, String)>,
    /// An idempotency key: a repeat returns the first run
    #[arg(long, value_name = "IDEMPOTENCY_KEY")]
    pub key: Option<String>,
    /// Echoed in the run's lifecycle events (repeatable)
    #[arg(long, value_parser = key_value, value_name = "K=V")]
    pub meta: Vec<(String, String)>,
    /// Make the run one of a batch, which can share a budget, and be listed and cancelled together
    #[arg(long, value_name = "NAME")]
    pub batch: Option<String>,
    /// Print the run and return; it goes on in the background
    #[arg(long)]
    pub detach: bool,
    /// This process is the background of a detached local run
    #[arg(long, hide = true)]
    pub in_background: bool,
    /// Serve the dashboard of a local run on this loopback address
    #[arg(long, value_name = "ADDR")]
    pub http: Option<SocketAddr>,
    /// Set by `--pass-claude-md`, which only some commands take.
    #[arg(skip)]
    pub pass_claude_md: bool,
    #[command(flatten)]
    pub delivery: DeliveryArgs,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(crate) enum OnBudget {
    /// Save the work, and wait for the budget to be raised
    #[default]
    Pause,
    /// End the run as failed
    Fail,
}

#[derive(Args, Clone, Default)]
pub(crate) struct DeliveryArgs {
    /// Sign the branch's commits with your git key
    #[arg(long)]
    pub sign: bool,
    /// Push the branch when the run succeeds
    #[arg(long)]
    pub push: bool,
    /// Push, and open a pull request with `gh`, with the report as its body
    #[arg(long)]
    pub pr: bool,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Review")]
pub(crate) struct ReviewArgs {
    /// What to compare the work with [default: the base for `run`, the default branch for `review`]
    #[arg(long, value_name = "REF")]
    pub against: Option<String>,
    /// The binding that gives a second opinion, or `none` [default: codex, where it is offered]
    #[arg(long, value_name = "NAME")]
    pub external_provider: Option<String>,
    /// Begin at the external review
    #[arg(long, short = 'e', alias = "codex-only", short_alias = 'c')]
    pub external_only: bool,
    /// Rebase and tidy the commits at the end
    #[arg(long)]
    pub finalize: bool,
    /// The model for the reviews
    #[arg(long, value_name = "MODEL[:EFFORT]")]
    pub review_model: Option<String>,
    /// The model for the external reviewer
    #[arg(long, value_name = "MODEL[:EFFORT]")]
    pub external_model: Option<String>,
    /// The model for the finalize phase
    #[arg(long, value_name = "MODEL[:EFFORT]")]
    pub finalize_model: Option<String>,
    /// Rounds of the second review [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100))]
    pub max_review_iterations: Option<u32>,
    /// Rounds of the external review [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100))]
    pub max_external_iterations: Option<u32>,
    /// End the external review after this many rounds that change nothing
    #[arg(long, value_name = "N")]
    pub review_patience: Option<u32>,
}

#[derive(Args, Clone, Default)]
pub(crate) struct RunArgs {
    /// The plan: Markdown, or a `prd.json`
    pub plan: PathBuf,
    #[command(flatten)]
    pub reading: ReadingArgs,
    /// Start over, rather than going on from this plan's last run
    #[arg(long)]
    pub fresh: bool,
    /// Do not run the plan's `## Validation Commands` as checks
    #[arg(long)]
    pub no_validation_commands: bool,
    /// Review the work once the steps are done
    #[arg(long)]
    pub review: bool,
    #[command(flatten)]
    pub work: WorkArgs,
    #[command(flatten)]
    pub reviewing: ReviewArgs,
    #[command(flatten)]
    pub ralphex: RalphexArgs,
}

#[derive(Args)]
pub(crate) struct StepArgs {
    /// What to do; `-` reads it from stdin
    pub prompt: String,
    /// Added to the provider's system prompt
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// A JSON Schema that the output must match
    #[arg(long, value_name = "FILE")]
    pub schema: Option<PathBuf>,
    /// Resume this session
    #[arg(long, value_name = "ID")]
    pub session: Option<String>,
    #[command(flatten)]
    pub work: WorkArgs,
}

#[derive(Args)]
pub(crate) struct ReviewCommand {
    #[command(flatten)]
    pub work: WorkArgs,
    #[command(flatten)]
    pub reviewing: ReviewArgs,
    #[command(flatten)]
    pub ralphex: RalphexArgs,
}

#[derive(Args)]
pub(crate) struct InitArgs {
    /// A check to write, in place of those that are recognised (repeatable)
    #[arg(long, value_name = "CMD")]
    pub check: Vec<String>,
    /// Also make the project's pre-commit hook a check, without asking
    #[arg(long)]
    pub hook: bool,
    /// The folder of the project, if that is not the repository's root
    #[arg(long, value_name = "PATH")]
    pub dir: Option<PathBuf>,
    /// A variable for the trial; with no value, your shell's (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// Keep every run of this repository in a sandbox, and try the settings in one
    #[arg(long)]
    pub sandbox: bool,
}

#[derive(Args)]
pub(crate) struct SyncArgs {
    /// The run's id, a prefix of it, or `last`
    pub run: String,
    /// What to merge in [default: the branch that the run started from]
    #[arg(long, value_name = "REF")]
    pub onto: Option<String>,
    /// The binding that resolves conflicts and mends the checks [default: the run's]
    #[arg(long, value_delimiter = ',', value_name = "A[,B]")]
    pub provider: Vec<String>,
    /// That binding's model
    #[arg(long, requires = "provider")]
    pub model: Option<String>,
    /// The most that it may cost [default: what the run left of its budget]
    #[arg(long, value_name = "USD", allow_negative_numbers = true)]
    pub budget: Option<Usd>,
    /// Tries for the agent [default: the run's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100))]
    pub attempts: Option<u32>,
    /// A further variable for set-up, turns and checks (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    #[command(flatten)]
    pub delivery: DeliveryArgs,
}

#[derive(Args)]
pub(crate) struct DemoArgs {
    /// Have a real agent do the plan's steps, rather than their `sh` blocks
    #[arg(long, value_delimiter = ',', value_name = "A[,B]", default_value = "shell")]
    pub provider: Vec<String>,
    /// The most that it may cost
    #[arg(long, value_name = "USD")]
    pub budget: Option<Usd>,
    /// Serve the dashboard on this loopback address, until Ctrl-C
    #[arg(long, value_name = "ADDR")]
    pub http: Option<SocketAddr>,
}

#[derive(Subcommand)]
pub(crate) enum PlanAction {
    /// Show a plan's steps, their order and their checks; starts and spends nothing
    Check(PlanCheck),
    /// Draft a plan by question and answer
    New(PlanNew),
}

#[derive(Args)]
pub(crate) struct PlanCheck {
    /// The plan: Markdown, or a `prd.json`
    pub plan: PathBuf,
    #[command(flatten)]
    pub reading: ReadingArgs,
    /// The providers that would run it, which decide whether steps share turns
    #[arg(long, value_delimiter = ',', value_name = "A[,B]")]
    pub provider: Vec<String>,
    /// Draw the graph as Mermaid
    #[arg(long)]
    pub mermaid: bool,
    /// Do not read `## Validation Commands` as checks
    #[arg(long)]
    pub no_validation_commands: bool,
}

#[derive(Args)]
pub(crate) struct PlanNew {
    /// What the plan should achieve
    pub goal: String,
    /// The binding that drafts it [default: claude]
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
    /// The model that drafts it
    #[arg(long, value_name = "MODEL[:EFFORT]")]
    pub model: Option<String>,
    /// The most that all rounds together may cost
    #[arg(long, value_name = "USD")]
    pub budget: Option<Usd>,
    /// Where to write it [default: docs/plans/YYYYMMDD-<title>.md]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

fn allowed_host(text: &str) -> Result<String, String> {
    text.parse::<remuda_common::hosts::HostRule>().map(|_| text.to_owned())
}
