//! `demo`: the main job in a scratch repository, on a controller and two nodes.

use remuda_common::config::Config;
use std::fs;

use super::work::{plan_work, submit_and_follow};
use crate::args::{DemoArgs, RunArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::git::Repository;
use crate::local::Hosting;
use crate::output;
use crate::settings::Settings;

const PLAN: &str = include_str!("demo.md");

pub(super) async fn run(mut settings: Settings, args: DemoArgs) -> Result<Exit> {
    let no_room =
        |cause| Failure::usage(format!("cannot make a scratch folder: {cause}; set TMPDIR to one with room"));
    let state = tempfile::tempdir().map_err(no_room)?;
    let scratch = tempfile::Builder::new().prefix("remuda-demo-").tempdir().map_err(no_room)?;
    let plan = scratch.path().join("greeting.md");
    fs::write(&plan, PLAN).map_err(no_room)?;
    let repository = Repository::create(scratch.path(), "Add the plan")?;

    // Only the operator's bindings and prices apply: their checks, caps and hooks are about other work.
    let config = std::mem::take(&mut settings.config);
    settings.config = Config::default().with_prices_of(&config);
    settings.config.bindings = config.bindings;
    settings.global.controller = None;
    settings.global.state_dir = Some(state.path().to_owned());
    let repo = Some(scratch.path().display().to_string());
    let work = WorkArgs {
        provider: args.provider,
        budget: args.budget,
        http: args.http,
        repo,
        ..WorkArgs::default()
    };
    let work = plan_work(RunArgs { plan, work, ..RunArgs::default() })?;

    let hosting = Hosting { nodes: vec!["a", "b"], slots: Some(2), http: args.http, shared: true };
    let mut client = Client::open(&settings, hosting).await?;
    let mut stop = None;
    let outcome = submit_and_follow(&mut client, &settings, &work, &mut stop).await;
    if let (Ok(_), Ok(log)) = (&outcome, repository.log("remuda/greeting")) {
        output::note(format_args!(
            "\n{log}\n\nThe repository is {}. Next: `remuda run your-plan.md`.",
            scratch.keep().display()
        ));
    }
    if client.host().is_some()
        && args.http.is_some()
        && let Some(stop) = &mut stop
    {
        output::note("The dashboard stays up until Ctrl-C.");
        stop.asked().await;
    }
    client.stop_hosting().await;
    outcome
}
