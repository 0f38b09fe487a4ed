//! Keeps a process that hosts the local controller alive while other commands' runs still need it.

use std::time::Duration;

use remuda_proto::v1 as pb;
use tokio::time::sleep;

use super::stop::Stop;
use crate::client::Client;
use crate::output;

const LINGER_POLL: Duration = Duration::from_millis(250);

/// Stops hosting, once the runs that other commands started here no longer need this process.
pub(super) async fn leave(client: &mut Client, mut stop: Option<Stop>) {
    if let Some(run) = run_going_on_here(client).await {
        output::note(format_args!(
            "Staying for run {}, whose turns run in this process. Ctrl-C stops them.",
            run.id
        ));
        let all_settled = async {
            while run_going_on_here(client).await.is_some() {
                sleep(LINGER_POLL).await;
            }
        };
        match &mut stop {
            Some(stop) => tokio::select! {
                () = all_settled => {}
                () = stop.asked() => {}
            },
            None => all_settled.await,
        }
    }
    client.stop_hosting().await;
}

async fn run_going_on_here(client: &mut Client) -> Option<pb::Run> {
    client.host()?;
    let request = pb::ListRunsRequest { unfinished: true, page_size: 200, ..Default::default() };
    client.runs(request).await.ok()?.into_iter().find(|run| run.state() == pb::RunState::Running)
}
