//! Submits a run that follows an earlier one: a plan that was run before, or a step of an ended run that is
//! retried or skipped. This file reads the earlier run; `succession` decides what follows from it.

use remuda_proto::v1 as pb;

use super::{Submissions, SubmitError};
use crate::access::Caller;
use crate::model::{RunImage, RunSpec};
use crate::scheduler::{LocalCaller, Refusal, Resubmission, Resubmitted};
use crate::store::RunSummary;
use crate::succession::{self, Amendment, AmendmentError};
use crate::view;

/// A reading goes out of date only if the run changes in the moment between it and the scheduler's decision.
const MAX_READINGS: usize = 8;

impl Submissions {
    /// The latest run of the plan that `spec` is a run of, if the plan has a key.
    pub(super) async fn earlier_run(&self, spec: &RunSpec) -> Result<Option<RunSummary>, SubmitError> {
        let Some(key) = spec.plan().and_then(|plan| plan.key.as_ref()) else { return Ok(None) };
        Ok(self.store.latest_run_of_plan(&spec.project, key).await?)
    }

    /// A plan that was begun in a sandbox goes on in one, so that a forgotten flag does not run its work outside.
    pub(super) async fn keep_sandbox(&self, spec: &mut RunSpec) -> Result<(), SubmitError> {
        if !spec.options.sandbox
            && let Some(earlier) =
                self.earlier_run(spec).await?.filter(|earlier| earlier.spec.options.sandbox)
        {
            spec.options.sandbox = true;
            spec.options.allow_hosts = earlier.spec.options.allow_hosts;
        }
        Ok(())
    }

    /// The whole of a run, less any unfinished work whose blob the store has lost. No node could start from that.
    async fn to_go_on_from(&self, earlier: RunSummary) -> Result<RunImage, SubmitError> {
        let mut image = self.store.image(earlier).await?;
        for (_, state) in &mut image.steps {
            if let Some(blob) = state.saved.as_ref().and_then(|saved| saved.bundle.blob())
                && !self.store.has_blob(&image.spec.project, blob).await?
            {
                state.saved = None;
            }
        }
        Ok(image)
    }

    /// Starts the run, or joins the earlier run of its plan. The caller holds the lock on the plan's key.
    pub(super) async fn start_or_join(
        &self,
        caller: &Caller,
        mut new: Resubmission,
    ) -> Result<pb::SubmitRunResponse, SubmitError> {
        for _ in 0..MAX_READINGS {
            let Some(earlier) = self.earlier_run(&new.image.spec).await? else {
                let run = self.start(new.image, new.caller).await?;
                return Ok(pb::SubmitRunResponse { run: Some(run), created: true, caps: Vec::new() });
            };
            let (earlier_id, new_id) = (earlier.spec.id.clone(), new.image.spec.id.clone());
            let earlier = self.to_go_on_from(earlier).await?;
            let submitted = self.engine.command(move |scheduler| {
                let outcome = scheduler.submit_after(earlier, new)?;
                Ok::<_, Refusal>((
                    outcome,
                    scheduler.run(&new_id).map(|run| view::run(&run.spec, &run.state)),
                ))
            });
            match submitted.await?? {
                (Resubmitted::Started, run) => {
                    return Ok(pb::SubmitRunResponse { run, created: true, caps: Vec::new() });
                }
                (Resubmitted::Joined, _) => {
                    let joined = caller.visible_run(&self.store, &earlier_id).await?;
                    let run = Some(view::run(&joined.spec, &joined.state));
                    return Ok(pb::SubmitRunResponse { run, created: false, caps: Vec::new() });
                }
                (Resubmitted::Outdated(unused), _) => new = *unused,
            }
        }
        Err(SubmitError::Contended)
    }

    /// Retries or skips a step of a run that has ended, in a linked run.
    pub(crate) async fn amend(
        &self,
        caller: &Caller,
        id: &str,
        step: &str,
        amendment: Amendment,
        guest: Option<LocalCaller>,
    ) -> Result<pb::Run, SubmitError> {
        let ended = caller.visible_run(&self.store, id).await?;
        let (project, plan_key) = (ended.spec.project.clone(), ended.spec.series_key().map(str::to_owned));
        let key = ended.spec.id.key_of_next();
        let _plan = self.plan_keys.lock(&project, plan_key.as_deref()).await;
        let _request = self.idempotency_keys.lock(&project, Some(&key)).await;
        let request_digest = amendment.request_digest(step);
        let later = match &plan_key {
            Some(plan_key) => self.store.latest_run_of_plan(&project, plan_key).await?,
            None => self.store.run_with_key(&project, &key).await?,
        };
        match later.filter(|later| later.spec.id != ended.spec.id) {
            Some(later) if later.spec.request_digest == request_digest => {
                return Ok(view::run(&later.spec, &later.state));
            }
            Some(later) => {
                return Err(SubmitError::WrongState(format!(
                    "run {} has gone on from this one; steer that",
                    later.spec.id
                )));
            }
            None => {}
        }

        let earlier = self.to_go_on_from(ended).await?;
        let (new_id, created) = self.new_run_id();
        let spec = RunSpec {
            id: new_id,
            created,
            idempotency_key: plan_key.is_none().then_some(key),
            request_digest,
            actor: caller.name().to_owned(),
            ..earlier.spec.clone()
        };
        let image = succession::amend(earlier, spec, step, amendment).map_err(|error| match error {
            AmendmentError::NoSuchStep => {
                SubmitError::NotFound(format!("run {id} has no such step; `remuda status {id}` lists them"))
            }
            AmendmentError::Finished(status) => {
                SubmitError::WrongState(format!("step {step} is {}", status.name()))
            }
            AmendmentError::Unfit(why) => SubmitError::WrongState(format!("step {step} {why}")),
        })?;
        self.start(image, guest).await
    }
}
