//! `cancel`, `pause`, `resume`, `approve`, `retry` and `skip`.

use remuda_proto::v1 as pb;

use super::inspect;
use crate::exit::Result;
use crate::output::{self, status};
use crate::session::Session;

pub(super) enum Steering {
    Cancel,
    Pause,
    Resume,
    Approve(String),
    Retry(String),
    Skip(String),
}

pub(super) async fn steer(session: &mut Session, id: &str, steering: Steering, json: bool) -> Result<()> {
    let steered = session.call(async |c| {
        let (client, run_id) = (&mut c.client, id.to_owned());
        Ok(match &steering {
            Steering::Cancel => client.cancel_run(pb::CancelRunRequest { run_id }).await?.into_inner().run,
            Steering::Pause => client.pause_run(pb::PauseRunRequest { run_id }).await?.into_inner().run,
            Steering::Resume => {
                client
                    .resume_run(pb::ResumeRunRequest { run_id, ..Default::default() })
                    .await?
                    .into_inner()
                    .run
            }
            Steering::Approve(step) => {
                client
                    .approve_step(pb::ApproveStepRequest { run_id, step_id: step.clone() })
                    .await?
                    .into_inner()
                    .run
            }
            Steering::Retry(step) => {
                client
                    .retry_step(pb::RetryStepRequest { run_id, step_id: step.clone() })
                    .await?
                    .into_inner()
                    .run
            }
            Steering::Skip(step) => {
                client
                    .skip_step(pb::SkipStepRequest { run_id, step_id: step.clone() })
                    .await?
                    .into_inner()
                    .run
            }
        })
    });
    let run = steered.await?.unwrap_or_default();
    if json {
        inspect::show(session, &run, true).await?;
    } else {
        output::print(status::headline(&run));
    }
    if session.host().is_some() && run.end_time.is_none() && !matches!(steering, Steering::Pause) {
        output::note(format_args!(
            "Nothing is running it now. Go on with `remuda watch {}`, or run the plan again.",
            run.id
        ));
    }
    Ok(())
}
