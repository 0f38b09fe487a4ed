//! The command line. `docs/cli.md` is its manual.

mod admin;
mod reading;
mod server;
mod steering;
mod switching;
mod work;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use remuda_common::duration;

pub(crate) use self::admin::{AccountsAction, BudgetAction, BudgetList, BudgetSet, NodesAction, TokenAction};
pub(crate) use self::reading::ReadingArgs;
pub(crate) use self::server::{ControllerArgs, NodeArgs};
pub(crate) use self::steering::{
    CancelArgs, CleanArgs, DiffArgs, LogsArgs, MessageArgs, RetryArgs, RunState, StatusArgs,
};
pub(crate) use self::switching::{ImportArgs, RalphexArgs, ReviewTool};
pub(crate) use self::work::{
    DeliveryArgs, DemoArgs, InitArgs, OnBudget, PlanAction, PlanCheck, PlanNew, ReviewArgs, ReviewCommand,
    RunArgs, StepArgs, SyncArgs, WorkArgs,
};

/// Runs Markdown plans through coding agents, on one machine or many, within a budget.
#[derive(Parser)]
#[command(name = "remuda", version, max_term_width = 110)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Everywhere")]
pub(crate) struct Global {
    /// The operator's configuration [default: $XDG_CONFIG_HOME/remuda/config.toml, or on Windows under %APPDATA%]
    #[arg(long, global = true, env = "REMUDA_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where state is kept [default: $XDG_STATE_HOME/remuda, or on Windows under %LOCALAPPDATA%]
    #[arg(long, global = true, env = "REMUDA_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// A fleet's controller, or several with commas between them; without it, everything runs on this machine
    #[arg(long, global = true, env = "REMUDA_CONTROLLER", value_name = "URL")]
    pub controller: Option<String>,
    /// The token for that controller
    #[arg(long, global = true, env = "REMUDA_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Read the token from a file
    #[arg(long, global = true, env = "REMUDA_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Trust this CA, rather than the token's fingerprint or the system's roots
    #[arg(long, global = true, env = "REMUDA_CA", value_name = "FILE", hide_short_help = true)]
    pub ca: Option<PathBuf>,
    /// A client certificate, for a controller that asks for one
    #[arg(
        long,
        global = true,
        env = "REMUDA_CLIENT_CERT",
        value_name = "FILE",
        requires = "client_key",
        hide_short_help = true
    )]
    pub client_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(
        long,
        global = true,
        env = "REMUDA_CLIENT_KEY",
        value_name = "FILE",
        requires = "client_cert",
        hide_short_help = true
    )]
    pub client_key: Option<PathBuf>,
    /// The project [default: the token's only project, else `default`]
    #[arg(long, global = true, env = "REMUDA_PROJECT", value_name = "NAME")]
    pub project: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a small plan in a scratch repository; needs no account
    Demo(DemoArgs),
    /// Write this repository's .remuda.toml, and prove it on the base; spends nothing
    Init(InitArgs),
    /// Run a plan, follow it, and deliver its branch
    Run(Box<RunArgs>),
    /// Run one step
    Step(Box<StepArgs>),
    /// Check or draft a plan
    #[command(subcommand)]
    Plan(PlanAction),
    /// Review the current branch, and deliver the fixes on another
    Review(Box<ReviewCommand>),
    /// Merge the base branch into a run's branch, check it again, and deliver it
    Sync(SyncArgs),
    /// Show a run, or list the latest
    Status(StatusArgs),
    /// Follow a run to its end, and deliver its branch
    Watch {
        /// The run's id, a prefix of it, or `last`
        run: String,
        /// Give up, with exit code 5, when the run has been silent this long
        /// [default: $RALPH_TERMINAL_OBSERVER_TIMEOUT_MS, in milliseconds]
        #[arg(long, value_parser = duration::parse, value_name = "DURATION")]
        timeout: Option<Duration>,
        #[command(flatten)]
        delivery: DeliveryArgs,
    },
    /// Print a run's summary in Markdown
    Report(RunRef),
    /// Print what a run or a step changed, unfinished work too
    Diff(DiffArgs),
    /// Bring a run's branch into the current repository
    Fetch {
        /// The run's id, a prefix of it, or `last`
        run: String,
        #[command(flatten)]
        delivery: DeliveryArgs,
    },
    /// Print the event log, one JSON object a line
    Events {
        /// Begin after this sequence number
        #[arg(long, default_value_t = 0, value_name = "N")]
        after: u64,
        /// Keep waiting for more
        #[arg(long)]
        follow: bool,
    },
    /// End a run and its turns
    Cancel(CancelArgs),
    /// Let a run's turns finish, and start no more
    Pause(RunRef),
    /// Let a paused run go on
    Resume(RunRef),
    /// Let a step marked [approval] start, or sign off one marked [sign-off]
    Approve(StepRef),
    /// End one step, and keep its work
    Stop(StepRef),
    /// Interrupt a step's agent with a message, or send back work that waits for its sign-off
    Tell(MessageArgs),
    /// Answer the question that a step waits on
    Answer(MessageArgs),
    /// Try a failed step again, from its saved work
    Retry(RetryArgs),
    /// Go on without a step
    Skip(StepRef),
    /// Print what the agents said and did, and the checks
    Logs(LogsArgs),
    /// List what ended runs have left behind, and remove it
    Clean(CleanArgs),
    /// Show spend, or set a cap
    #[command(subcommand)]
    Budget(BudgetAction),
    /// List nodes, or drain or resume one
    Nodes {
        #[command(subcommand)]
        action: Option<NodesAction>,
    },
    /// List vendor accounts, or lift one's parking
    Accounts {
        #[command(subcommand)]
        action: Option<AccountsAction>,
    },
    /// Create, list or revoke tokens
    #[command(subcommand)]
    Token(TokenAction),
    /// Add the settings of ralphex or radioactive-ralph to Remuda's
    Import(ImportArgs),
    /// Check the providers in use, git, containment and the controller
    Doctor {
        /// Check every provider, as --json does
        #[arg(long)]
        all: bool,
    },
    /// Copy a SQLite store and its blobs, even while it is in use
    Backup {
        /// A new folder, which can then serve as a state directory
        folder: PathBuf,
        /// The store [default: the one in the state directory]
        #[arg(long, env = "REMUDA_DATABASE", value_name = "URL", hide_env_values = true)]
        database: Option<String>,
    },
    /// Run a fleet's controller
    Controller(ControllerArgs),
    /// Run a node agent
    Node(NodeArgs),
    /// Print completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// The flags of a command that submits a run and may leave it running.
    pub(crate) fn work_args(&self) -> Option<&WorkArgs> {
        match self {
            Self::Run(args) => Some(&args.work),
            Self::Step(args) => Some(&args.work),
            Self::Review(args) => Some(&args.work),
            _ => None,
        }
    }

    /// The run that a brief command is about, as the user named it.
    pub(crate) fn run_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Status(args) => args.run.as_mut().or(args.before.as_mut()),
            Self::Cancel(args) => args.run.as_mut(),
            Self::Fetch { run, .. } | Self::Logs(LogsArgs { run, .. }) | Self::Diff(DiffArgs { run, .. }) => {
                Some(run)
            }
            Self::Report(named) | Self::Pause(named) | Self::Resume(named) => Some(&mut named.run),
            Self::Approve(at) | Self::Skip(at) | Self::Stop(at) | Self::Retry(RetryArgs { at, .. }) => {
                Some(&mut at.run)
            }
            Self::Tell(args) | Self::Answer(args) => Some(&mut args.at.run),
            Self::Budget(BudgetAction::Set(set)) => set.run.as_mut(),
            Self::Budget(BudgetAction::List(list)) => list.run.as_mut(),
            _ => None,
        }
    }
}

#[derive(Args)]
pub(crate) struct RunRef {
    /// The run's id, a prefix of it, or `last`
    pub run: String,
}

#[derive(Args)]
pub(crate) struct StepRef {
    /// The run's id, a prefix of it, or `last`
    pub run: String,
    /// The step's id, as `status` shows it
    pub step: String,
}

fn key_value(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_has_help_and_every_server_flag_an_environment_twin() {
        Cli::command().debug_assert();
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let is_server = ["controller", "node"].contains(&command.get_name());
            for flag in command.get_arguments() {
                assert!(flag.get_help().is_some(), "{} {}", command.get_name(), flag.get_id());
                assert!(!is_server || flag.get_env().is_some(), "{} {}", command.get_name(), flag.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
