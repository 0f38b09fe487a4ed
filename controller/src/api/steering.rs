//! Passes a client's command about a run or a step to the scheduler.

use std::sync::Arc;

use remuda_common::shell::step_command;
use remuda_proto::v1 as pb;
use tonic::Status;

use super::{Api, run_to_completion};
use crate::access::Caller;
use crate::scheduler::{LocalCaller, Refusal, Scheduler};
use crate::succession::Amendment;
use crate::view;

impl Api {
    /// The run as it now stands, for a reply's `run` field.
    pub(super) async fn run_view(&self, caller: &Caller, id: &str) -> Result<Option<pb::Run>, Status> {
        self.visible_run(caller, id).await.map(|run| Some(view::run(&run.spec, &run.state)))
    }

    /// Gives the scheduler a command about a run that the caller may see, with the caller's name.
    pub(super) async fn steer(
        &self,
        caller: &Caller,
        id: &str,
        command: impl FnOnce(&mut Scheduler, &str, &str) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<Result<(), Refusal>, Status> {
        let (id, actor) = (self.visible_run(caller, id).await?.spec.id, caller.name().to_owned());
        Ok(self.engine.command(move |scheduler| command(scheduler, &id, &actor)).await?)
    }

    /// As [`Self::steer`], for a command about a step. Gives the run as it then stands.
    pub(super) async fn steer_step(
        &self,
        caller: &Caller,
        id: &str,
        step: String,
        command: impl FnOnce(&mut Scheduler, &str, &str, &str) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<Option<pb::Run>, Status> {
        let retry = step_command("retry", id, &step);
        match self.steer(caller, id, move |scheduler, id, actor| command(scheduler, id, &step, actor)).await?
        {
            Err(Refusal::Ended) => Err(Status::failed_precondition(format!(
                "the run has ended; if the step did not finish, `{retry}` goes on from it, and takes --note"
            ))),
            Err(refusal) => Err(refusal.into()),
            Ok(()) => self.run_view(caller, id).await,
        }
    }

    /// Retries or skips a step: in its run while that is going, and afterwards in a linked one.
    pub(super) async fn amend(
        &self,
        caller: Arc<Caller>,
        id: String,
        step: String,
        amendment: Amendment,
        guest: Option<LocalCaller>,
    ) -> Result<Option<pb::Run>, Status> {
        let named = step.clone();
        let asked = amendment.clone();
        let in_place = self.steer(&caller, &id, move |scheduler, id, actor| match asked {
            Amendment::Retry(retry) => scheduler.retry(id, &named, retry, actor),
            Amendment::Skip => scheduler.skip(id, &named, actor),
        });
        match in_place.await? {
            Err(Refusal::Ended) => {
                let api = self.clone();
                run_to_completion(async move {
                    Ok(Some(api.submissions.amend(&caller, &id, &step, amendment, guest).await?))
                })
                .await
            }
            Err(refusal) => Err(refusal.into()),
            Ok(()) => self.run_view(&caller, &id).await,
        }
    }
}
