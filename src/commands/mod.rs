//! One module for each family of commands, and one for each stage that they share.
//!
//! `run` passes through `work`, `request` (with `options`, `place`, `start` and `branch`), `follow` (with
//! `watch` and `prompts`) and `delivery` (with `pull_request` and `merge_advice`), in that order.

mod actions;
mod admin;
mod backup;
mod branch;
mod budget;
mod clean;
mod dashboard;
mod delivery;
mod demo;
mod detach;
mod diff;
mod doctor;
mod draft;
mod first_contact;
mod follow;
mod history;
mod hosting;
mod import;
mod init;
mod inspect;
mod ledger;
mod logs;
mod merge_advice;
mod options;
mod place;
mod plan;
mod prompts;
mod pull_request;
mod ralphex;
mod request;
mod serve;
mod start;
mod steer;
mod stop;
mod surroundings;
mod sync;
mod unsubmitted;
mod upload;
mod watch;
mod work;

use clap::CommandFactory;
use remuda_common::telemetry::{self, LogFormat};
use tracing::Instrument;

use self::steer::{Steering, read_text};
use crate::args::{CancelArgs, Cli, Command, MessageArgs, PlanAction};
use crate::client::Client;
use crate::exit::{Exit, Result};
use crate::local::Hosting;
use crate::settings::Settings;

pub(crate) async fn dispatch(cli: Cli) -> Result<Exit> {
    let _telemetry = match &cli.command {
        Command::Controller(args) => {
            telemetry::init("remuda-controller", "warn,remuda=info", args.log_format.into())
        }
        Command::Node(args) => telemetry::init("remuda-node", "warn,remuda=info", args.log_format.into()),
        _ => telemetry::init("remuda", "off,remuda=warn", LogFormat::Text),
    };
    // It may be what creates the file that `--config` names.
    if let Command::Import(args) = &cli.command {
        return import::run(&cli.global, args);
    }
    let settings = Settings::load(cli.global)?;
    if let Some(work) = cli.command.work_args() {
        if work.in_background {
            remuda_system::process::leave_session();
        } else if work.detach && settings.is_local() {
            return detach::relaunch();
        }
    }
    let traced = |name: &'static str| tracing::info_span!("command", otel.name = name, otel.kind = "client");
    match cli.command {
        Command::Demo(args) => demo::run(settings, args).instrument(traced("remuda demo")).await,
        Command::Run(args) => work::run(settings, *args).instrument(traced("remuda run")).await,
        Command::Init(args) => init::run(&settings, args).instrument(traced("remuda init")).await,
        Command::Sync(args) => sync::run(&settings, args).instrument(traced("remuda sync")).await,
        Command::Step(args) => work::step(settings, *args).instrument(traced("remuda step")).await,
        Command::Review(args) => work::review(settings, *args).instrument(traced("remuda review")).await,
        Command::Plan(PlanAction::New(args)) => draft::run(&settings, args).await,
        Command::Plan(PlanAction::Check(args)) => plan::check(settings, args).await,
        Command::Watch { run, timeout, delivery } => {
            follow::run(&settings, &run, follow::timeout_or_default(timeout)?, delivery).await
        }
        Command::Events { after, follow } => inspect::events(&settings, after, follow).await,
        Command::Doctor { all } => doctor::run(&settings, all).await,
        Command::Backup { folder, database } => backup::run(&settings, database, &folder),
        Command::Controller(args) => serve::controller(settings, args).await,
        Command::Node(args) => serve::node(settings, args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "remuda", &mut script);
            crate::output::print_content(&script);
            Ok(Exit::Done)
        }
        brief => {
            let mut client = Client::open(&settings, Hosting::brief()).await?;
            let outcome = answer(&mut client, &settings, brief).await;
            client.stop_hosting().await;
            outcome.map(|()| Exit::Done)
        }
    }
}

/// The commands that make a call or two and are done.
async fn answer(client: &mut Client, settings: &Settings, mut command: Command) -> Result<()> {
    if let Some(run) = command.run_mut() {
        *run = client.run_id(run).await?;
    }
    let json = settings.global.json;
    match command {
        Command::Status(args) => inspect::status(client, args, json).await,
        Command::Report(run) => inspect::report(client, &run.run, json).await,
        Command::Logs(args) => logs::run(client, &args).await,
        Command::Diff(args) => diff::run(client, &args, json).await,
        Command::Clean(args) => clean::run(client, &args, json).await,
        Command::Fetch { run, delivery } => delivery::fetch(client, &run, &delivery, json).await,
        Command::Cancel(CancelArgs { run: Some(run), .. }) => {
            steer::steer(client, &run, Steering::Cancel, json).await
        }
        Command::Cancel(CancelArgs { batch, .. }) => {
            steer::cancel_batch(client, batch.unwrap_or_default(), json).await
        }
        Command::Pause(run) => steer::steer(client, &run.run, Steering::Pause, json).await,
        Command::Resume(run) => steer::steer(client, &run.run, Steering::Resume, json).await,
        Command::Approve(at) => {
            steer::steer(client, &at.run, Steering::Approve { step: at.step, seen: None }, json).await
        }
        Command::Stop(at) => steer::steer(client, &at.run, Steering::Stop(at.step), json).await,
        Command::Tell(MessageArgs { at, text }) => {
            steer::steer(client, &at.run, Steering::Tell { step: at.step, text: read_text(text)? }, json)
                .await
        }
        Command::Answer(MessageArgs { at, text }) => {
            steer::steer(
                client,
                &at.run,
                Steering::Answer { step: at.step, text: read_text(text)?, seen: None },
                json,
            )
            .await
        }
        Command::Retry(args) => steer::retry(client, settings, args).await,
        Command::Skip(at) => steer::steer(client, &at.run, Steering::Skip(at.step), json).await,
        Command::Budget(action) => budget::run(client, action, json).await,
        Command::Nodes { action } => admin::nodes(client, action, json).await,
        Command::Accounts { action } => admin::accounts(client, action, json).await,
        Command::Token(action) => admin::token(client, action, json).await,
        _ => unreachable!("`dispatch` runs the other commands itself"),
    }
}
