//! `cancel`, `pause`, `resume`, `approve`, `retry` and `skip`.

use remuda_common::transport::Connection;
use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use tonic::Status;

use super::inspect::{self, Printed};
use crate::client::Client;
use crate::exit::Result;
use crate::output::{self, status};

#[derive(Clone)]
pub(super) enum Steering {
    Cancel,
    Pause,
    Resume,
    Approve(String),
    Retry(String),
    Skip(String),
}

pub(super) async fn steer(client: &mut Client, id: &str, steering: Steering, json: bool) -> Result<()> {
    // These can set a run going, and this process would cut its turns off a moment later.
    let sets_going = matches!(steering, Steering::Resume | Steering::Retry(_) | Steering::Skip(_));
    let caller = if sets_going { client.caller()? } else { None };
    if client.host().is_some() && sets_going {
        client.go_on_without_nodes().await;
    }
    let steered =
        client.call(async |c| send(&mut c.client, id.to_owned(), steering.clone(), caller.clone()).await);
    let run = steered.await?.unwrap_or_default();
    if json {
        inspect::show(client, &run, Printed::Json).await?;
    } else {
        output::print(status::headline(&run));
    }
    if client.host().is_some() && run.end_time.is_none() && !matches!(steering, Steering::Pause) {
        output::note(format_args!(
            "Nothing is running it now. Go on with `remuda watch {}`, or run the plan again.",
            run.id
        ));
    }
    Ok(())
}

async fn send(
    client: &mut ClientServiceClient<Connection>,
    run_id: String,
    steering: Steering,
    caller: Option<pb::LocalCaller>,
) -> std::result::Result<Option<pb::Run>, Status> {
    Ok(match steering {
        Steering::Cancel => client.cancel_run(pb::CancelRunRequest { run_id }).await?.into_inner().run,
        Steering::Pause => client.pause_run(pb::PauseRunRequest { run_id }).await?.into_inner().run,
        Steering::Resume => {
            let request = pb::ResumeRunRequest { run_id, caller, ..Default::default() };
            client.resume_run(request).await?.into_inner().run
        }
        Steering::Approve(step_id) => {
            client.approve_step(pb::ApproveStepRequest { run_id, step_id }).await?.into_inner().run
        }
        Steering::Retry(step_id) => {
            client.retry_step(pb::RetryStepRequest { run_id, step_id, caller }).await?.into_inner().run
        }
        Steering::Skip(step_id) => {
            client.skip_step(pb::SkipStepRequest { run_id, step_id, caller }).await?.into_inner().run
        }
    })
}
