//! The flags of the commands that administer.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Subcommand};
use remuda_common::duration;
use remuda_common::money::Usd;
use remuda_proto::v1 as pb;

#[derive(Subcommand)]
pub(crate) enum BudgetAction {
    /// Show the budgets, and spend by provider and model
    List(BudgetList),
    /// Set the cap of the fleet, a --project, a provider, a batch, a run or a step
    Set(BudgetSet),
}

#[derive(Args)]
pub(crate) struct BudgetList {
    /// Only this run's spend, broken down by step and attempt too
    #[arg(long)]
    pub run: Option<String>,
    /// How far back to count [default: 31d, or all of a run]
    #[arg(long, value_parser = duration::parse, value_name = "DURATION")]
    pub since: Option<Duration>,
    /// Print the ledger as CSV, one row for each attempt and model
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("limit").required(true).multiple(true)))]
pub(crate) struct BudgetSet {
    /// The cap in dollars
    #[arg(long, group = "limit", allow_negative_numbers = true)]
    pub usd: Option<Usd>,
    /// The cap in tokens
    #[arg(long, group = "limit", value_name = "N")]
    pub tokens: Option<u64>,
    /// Spend it only on turns that go through the gateway, and so cannot pass it
    #[arg(long, group = "limit", conflicts_with = "step", require_equals = true, num_args = 0..=1)]
    #[arg(default_missing_value = "true", value_name = "BOOL")]
    pub hard: Option<bool>,
    /// Remove the budget
    #[arg(long, group = "limit", conflicts_with_all = ["usd", "tokens", "hard"])]
    pub remove: bool,
    /// Cap only this binding
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,
    /// How often it starts again, in UTC
    #[arg(long, default_value = "total", value_parser = periods())]
    pub period: pb::Period,
    /// Cap the runs of this batch together, also before they are submitted
    #[arg(long, value_name = "NAME", conflicts_with_all = ["provider", "period", "run"])]
    pub batch: Option<String>,
    /// Cap this run
    #[arg(long, conflicts_with_all = ["provider", "period"])]
    pub run: Option<String>,
    /// Cap this step of the run
    #[arg(long, requires = "run")]
    pub step: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum NodesAction {
    /// Let a node finish its turns, and give it no more
    Drain {
        /// The node
        name: String,
        /// Return only once it runs nothing
        #[arg(long)]
        wait: bool,
    },
    /// Give a node work again, and retry its sidelined providers
    Resume {
        /// The node
        name: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum AccountsAction {
    /// Use a parked account again now
    Resume {
        /// The account
        name: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum TokenAction {
    /// Make a token, and print its secret once
    Create {
        /// Shown in the audit events
        name: String,
        /// What it may do
        #[arg(long, value_parser = roles())]
        role: pb::Role,
        /// The projects that it may see and spend for [default: --project, or all]
        #[arg(long, value_delimiter = ',', value_name = "A[,B]")]
        projects: Vec<String>,
        /// How long it lasts [default: for ever]
        #[arg(long, value_parser = duration::parse, value_name = "DURATION")]
        ttl: Option<Duration>,
    },
    /// List tokens, without their secrets
    List,
    /// Refuse a token from now on, and end its open streams
    Revoke {
        /// The token's name
        name: String,
    },
}

fn periods() -> impl TypedValueParser<Value = pb::Period> {
    named(["day", "week", "month", "total"], "PERIOD_", pb::Period::from_str_name)
}

fn roles() -> impl TypedValueParser<Value = pb::Role> {
    named(["viewer", "submitter", "admin", "node"], "ROLE_", pb::Role::from_str_name)
}

/// Reads one of the API's enums by its short, lower-case names.
fn named<T: Clone + Default + Send + Sync + 'static>(
    names: [&'static str; 4],
    prefix: &'static str,
    lookup: fn(&str) -> Option<T>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names)
        .map(move |name| lookup(&format!("{prefix}{}", name.to_uppercase())).unwrap_or_default())
}
