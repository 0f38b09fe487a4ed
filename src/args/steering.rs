//! The flags of the commands that look into a run, steer its steps and clear up after it.

use clap::{Args, ValueEnum};

use super::{StepRef, key_value};

#[derive(Args)]
pub(crate) struct StatusArgs {
    /// The run's id, a prefix of it, or `last`
    pub run: Option<String>,
    /// List only runs in these states
    #[arg(long, value_enum, value_delimiter = ',', value_name = "S[,S]", conflicts_with = "run")]
    pub state: Vec<RunState>,
    /// List only runs with this metadata (repeatable)
    #[arg(long, value_parser = key_value, value_name = "K=V", conflicts_with = "run")]
    pub meta: Vec<(String, String)>,
    /// List only the runs of this batch
    #[arg(long, value_name = "NAME", conflicts_with = "run")]
    pub batch: Option<String>,
    /// List only runs that are older than this one, for the next page
    #[arg(long, value_name = "RUN", conflicts_with = "run")]
    pub before: Option<String>,
    /// List at most this many runs
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..), conflicts_with = "run")]
    pub limit: u32,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum RunState {
    Running,
    Paused,
    Succeeded,
    Failed,
    #[value(alias = "cancelled")]
    Canceled,
}

#[derive(Args)]
pub(crate) struct LogsArgs {
    /// The run's id, a prefix of it, or `last`
    pub run: String,
    /// The step's id, as `status` shows it [default: every step]
    pub step: Option<String>,
    /// Keep printing until the step or the run ends, or waits for you
    #[arg(long, short)]
    pub follow: bool,
    /// What the agent said and did, as text [default on a terminal]
    #[arg(long)]
    pub text: bool,
    /// The bytes that the provider and the checks printed [default elsewhere]
    #[arg(long, conflicts_with = "text")]
    pub raw: bool,
}

#[derive(Args)]
pub(crate) struct DiffArgs {
    /// The run's id, a prefix of it, or `last`
    pub run: String,
    /// The step's id, as `status` shows it [default: the branch, then all unfinished work]
    pub step: Option<String>,
    /// Only count each file's changed lines
    #[arg(long)]
    pub stat: bool,
}

#[derive(Args)]
pub(crate) struct RetryArgs {
    #[command(flatten)]
    pub at: StepRef,
    /// Advice for the agent
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub note: Option<String>,
    /// The model for this step from now on
    #[arg(long, value_name = "MODEL[:EFFORT]")]
    pub model: Option<String>,
    /// The binding for this step from now on
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
    /// Run the checks on the saved work, with no agent; spends nothing
    #[arg(long, conflicts_with_all = ["note", "model", "provider"])]
    pub checks_only: bool,
}

#[derive(Args)]
pub(crate) struct MessageArgs {
    #[command(flatten)]
    pub at: StepRef,
    /// What to say; `-` reads it from stdin
    pub text: String,
}

#[derive(Args)]
pub(crate) struct CleanArgs {
    /// Remove what is listed
    #[arg(long, short)]
    pub yes: bool,
    /// Include work that is on none of your branches
    #[arg(long)]
    pub undelivered: bool,
    /// On a fleet, include what is on its nodes; needs an administrator
    #[arg(long)]
    pub nodes: bool,
}

#[derive(Args)]
pub(crate) struct CancelArgs {
    /// The run's id, a prefix of it, or `last`
    #[arg(required_unless_present = "batch")]
    pub run: Option<String>,
    /// End every run of this batch instead
    #[arg(long, value_name = "NAME", conflicts_with = "run")]
    pub batch: Option<String>,
}
