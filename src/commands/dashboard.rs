//! `--http` on a local run: says where the page is, and keeps it up for as long as a person may need it.

use std::time::Duration;

use remuda_proto::v1 as pb;
use tokio::time::sleep;

use super::follow::Following;
use super::stop::Stop;
use crate::client::Client;
use crate::exit::{Exit, Result};
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// An open page is sent each change within a second, and should show how the run ended.
const LAST_UPDATE: Duration = Duration::from_millis(1500);

pub(super) fn announce(client: &Client) {
    match client.host().and_then(|host| host.controller.dashboard_url()) {
        Some(url) => output::note(format_args!("Dashboard: {url}")),
        None => output::note("warning: another remuda is hosting, so --http is not served"),
    }
}

/// Follows and delivers the run, and after a failure each run that goes on from it, until one does
/// not fail or Ctrl-C is pressed.
pub(super) async fn follow_while_serving(
    client: &mut Client,
    following: &Following<'_>,
    mut run: pb::Run,
    stop: &mut Stop,
) -> Result<Exit> {
    loop {
        let id = run.id.clone();
        let exit = following.follow_and_deliver(client, run, stop).await?;
        if client.host().is_none() {
            // Ctrl-C has stopped the controller, and the page with it.
            return Ok(exit);
        }
        if client.run(&id).await?.state() != pb::RunState::Failed {
            sleep(LAST_UPDATE).await;
            return Ok(exit);
        }
        output::note("The dashboard stays up, so that you can retry or skip a step there. Ctrl-C ends it.");
        run = tokio::select! {
            next = next_run(client, &id) => next?,
            () = stop.asked() => return Ok(exit),
        };
        output::note(format_args!("Run {}, going on from run {id}", run.id));
    }
}

async fn next_run(client: &mut Client, id: &str) -> Result<pb::Run> {
    loop {
        let next = client.run(id).await?.next_run_id;
        if !next.is_empty() {
            return client.run(&next).await;
        }
        sleep(POLL_INTERVAL).await;
    }
}
