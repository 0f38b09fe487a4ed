//! Turning a request into a run, or joining the run that it already is.

mod linked;
mod options;
mod providers;
mod repository;
mod steps;

use std::collections::BTreeMap;

use prost::Message;
use remuda_common::content::{Content, sha256};
use remuda_common::usage::Cap;
use remuda_common::{telemetry, wire};
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;
use tonic::Status;

pub(super) use self::linked::Amendment;
use self::providers::Catalogue;
use super::{Api, invalid, malformed, view};
use crate::access::Caller;
use crate::model::{Moment, Purpose, RunId, RunSpec, RunState};
use crate::plan::Warning;
use crate::scheduler::{RunImage, may_share_turn};
use crate::server::Listen;

const MAX_KEY_BYTES: usize = 256;
const MAX_METADATA_ENTRIES: usize = 32;
const MAX_METADATA_BYTES: usize = 1024;

/// A run being put together.
struct Draft<'a> {
    api: &'a Api,
    catalogue: Catalogue<'a>,
    image: RunImage,
    /// When false, nothing is stored, and no provider needs to be at hand.
    for_real: bool,
}

impl Draft<'_> {
    async fn keep(&self, text: String) -> Result<Content, Status> {
        if !self.for_real {
            return Ok(Content::default());
        }
        Ok(self.api.store().keep(&self.image.spec.project, text, self.image.spec.created).await?)
    }

    fn warn(&mut self, message: impl Into<String>) {
        let warning = Warning { line: 0, message: message.into() };
        if !self.image.spec.warnings.contains(&warning) {
            self.image.spec.warnings.push(warning);
        }
    }
}

fn check_key(field: &str, key: &str) -> Result<Option<String>, Status> {
    if key.len() > MAX_KEY_BYTES || key.contains(char::is_control) {
        return Err(invalid(
            field,
            format!("must be at most {MAX_KEY_BYTES} bytes, with no control characters"),
        ));
    }
    Ok(Some(key.to_owned()).filter(|key| !key.is_empty()))
}

fn check_pairs(field: &str, pairs: &BTreeMap<String, String>) -> Result<(), Status> {
    if pairs.len() > MAX_METADATA_ENTRIES
        || pairs.iter().any(|(key, value)| key.is_empty() || key.len() + value.len() > MAX_METADATA_BYTES)
    {
        return Err(invalid(
            field,
            format!(
                "takes up to {MAX_METADATA_ENTRIES} entries of up to {MAX_METADATA_BYTES} bytes, each with a key"
            ),
        ));
    }
    Ok(())
}

/// Git does not make the same bundle twice, nor the same commit on top of the submitter's own, so those
/// are left out.
fn digest_of(request: &pb::SubmitRunRequest) -> String {
    let mut request = pb::SubmitRunRequest { project: String::new(), ..request.clone() };
    if let Some(repository) = &mut request.repository {
        repository.source.take_if(|source| matches!(source, pb::repository::Source::Bundle(_)));
        if !repository.source_commit.is_empty() {
            (repository.base, repository.continues) = Default::default();
        }
    }
    sha256(&request.encode_to_vec())
}

impl Api {
    fn is_local(&self) -> bool {
        matches!(self.shared.options.listen, Listen::Local(_))
    }

    fn new_run_id(&self) -> (RunId, Moment) {
        let now = self.clock.now();
        (RunId::new(now, fastrand::u32(..)), now)
    }

    async fn draft(
        &self,
        spec: RunSpec,
        request: &pb::RunOptions,
        for_real: bool,
    ) -> Result<Draft<'_>, Status> {
        let catalogue = Catalogue::new(self, request).await?;
        let deadline = wire::positive_duration("options.deadline", request.deadline).map_err(malformed)?;
        let state = RunState {
            budget: Cap::checked("options.budget", request.budget).map_err(malformed)?,
            fail_on_budget: request.on_budget() == pb::OnBudget::Fail,
            deadline: deadline.map(|deadline| spec.created + deadline),
            ..RunState::default()
        };
        let mut draft =
            Draft { api: self, catalogue, image: RunImage { spec, state, ..RunImage::default() }, for_real };
        draft.read_options(request)?;
        Ok(draft)
    }

    pub(super) async fn submit(
        &self,
        caller: &Caller,
        request: pb::SubmitRunRequest,
    ) -> Result<pb::SubmitRunResponse, Status> {
        let project = caller.project(&request.project)?;
        let idempotency_key = check_key("idempotency_key", &request.idempotency_key)?;
        let plan_key = match &request.source {
            Some(Source::Plan(plan)) => check_key("plan.key", &plan.key)?,
            _ => None,
        };
        check_pairs("metadata", &request.metadata)?;
        let _plan = self.names.lock(&project, plan_key.as_deref()).await;
        let _request = self.idempotency_keys.lock(&project, idempotency_key.as_deref()).await;

        let request_digest = idempotency_key.as_ref().map(|_| digest_of(&request)).unwrap_or_default();
        if let Some(key) = &idempotency_key
            && let Some(first) = self.store().run_with_key(&project, key).await?
        {
            if first.spec.request_digest != request_digest {
                let message =
                    format!("the key was used for another request, run {}; choose a new key", first.spec.id);
                return Err(Status::already_exists(message));
            }
            return Ok(pb::SubmitRunResponse {
                run: Some(view::run(&first.spec, &first.state)),
                created: false,
            });
        }

        let (id, created) = self.new_run_id();
        let span = tracing::Span::current();
        span.record("remuda.run.id", &*id);
        let spec = RunSpec {
            id,
            created,
            idempotency_key,
            request_digest,
            agent_id: self.shared.options.config.controller.agent_id.replace("{project}", &project),
            project,
            metadata: request.metadata,
            actor: caller.name().to_owned(),
            traceparent: telemetry::traceparent(&span).unwrap_or_default(),
            ..RunSpec::default()
        };
        let options = request.options.unwrap_or_default();
        let mut draft = self.draft(spec, &options, true).await?;
        let fresh = matches!(&request.source, Some(Source::Plan(plan)) if plan.fresh);
        match request
            .source
            .ok_or_else(|| invalid("source", "must be a step, a plan, a review or a draft"))?
        {
            Source::Step(step) => draft.read_step(step, options.providers.is_empty()).await?,
            Source::Plan(plan) => draft.read_plan(plan).await.map(drop)?,
            Source::Draft(source) => draft.read_draft(source).await?,
            Source::ReviewOnly(_) => draft.read_review()?,
        }
        draft.check_providers()?;
        let continues =
            request.repository.as_ref().map(|repository| repository.continues.clone()).unwrap_or_default();
        draft.read_repository(request.repository).await?;
        let mut image = draft.finish()?;

        if let Some(joined) = self.join_or_link(caller, &mut image, fresh, &continues).await? {
            return Ok(pb::SubmitRunResponse { run: Some(joined), created: false });
        }
        Ok(pb::SubmitRunResponse { run: Some(self.start(image).await?), created: true })
    }

    async fn start(&self, mut image: RunImage) -> Result<pb::Run, Status> {
        steps::add_baseline(&mut image);
        let (id, project) = (image.spec.id.clone(), image.spec.project.clone());
        let started = self.engine.call(move |term| {
            term.scheduler
                .submit(image)
                .map(|()| term.scheduler.run(&id).map(|run| view::run(&run.spec, &run.state)))
        });
        let run = started.await??.unwrap_or_default();
        tracing::debug!(run = run.id, project, "submitted");
        Ok(run)
    }

    pub(super) async fn preview(
        &self,
        request: pb::ParsePlanRequest,
    ) -> Result<pb::ParsePlanResponse, Status> {
        let mut draft = self.draft(RunSpec::default(), &request.options.unwrap_or_default(), false).await?;
        let format = draft.read_plan(request.plan.unwrap_or_default()).await?;
        let fans_out = draft.fans_out();
        let RunImage { spec, steps, .. } = draft.finish()?;
        let shareable = |index: usize| {
            let (step, state) = &steps[index];
            fans_out
                && !state.status.is_finished()
                && may_share_turn(&spec.groups, step, state)
                && step.pool.is_none()
        };
        let mut shareable_in_group = BTreeMap::new();
        (0..steps.len())
            .filter(|&index| shareable(index))
            .for_each(|index| *shareable_in_group.entry(steps[index].0.group).or_insert(0) += 1);
        let describe = |(index, (step, state)): (usize, &(_, crate::model::StepState))| pb::Step {
            may_share_turn: shareable(index) && shareable_in_group[&steps[index].0.group] > 1,
            ..view::planned_step(step, state.status, |index| &steps[index].0)
        };
        Ok(pb::ParsePlanResponse {
            format: format.to_owned(),
            steps: steps.iter().enumerate().map(describe).collect(),
            providers: spec
                .options
                .members
                .keys()
                .filter(|name| !spec.options.pool.contains(name))
                .cloned()
                .collect(),
            warnings: view::run(&spec, &RunState::default()).warnings,
            title: spec.title,
        })
    }
}

impl Draft<'_> {
    fn read_review(&mut self) -> Result<(), Status> {
        let review = self.image.spec.options.review.as_ref().filter(|review| review.against_commit.is_some());
        let review = review
            .ok_or_else(|| invalid("options.review.against_commit", "is needed for a review with no plan"))?;
        (self.image.spec.title, self.image.spec.purpose) =
            (format!("Review against {}", review.against_branch), Purpose::Review);
        Ok(())
    }

    fn finish(mut self) -> Result<RunImage, Status> {
        let options = &self.image.spec.options;
        let unchecked = options.checks.is_empty()
            && options.final_check.is_none()
            && self.image.steps.iter().all(|(step, _)| step.checks.is_empty());
        if unchecked && self.image.spec.plan().is_some() {
            self.warn("nothing checks this plan's work; add `accept:` spans to its steps, or pass --check");
        }
        let spec = &mut self.image.spec;
        let work = serde_json::to_vec(&(&spec.options, spec.git().map(|git| &git.branch), spec.url()));
        let work = work.map_err(|_| Status::internal("the options cannot be stored"))?;
        if let Purpose::Plan(plan) = &mut spec.purpose {
            let checks: Vec<_> = self.image.steps.iter().map(|(step, _)| step.checks.len() as u8).collect();
            plan.work_digest = sha256(&[plan.sha256.as_bytes(), &work, &checks].concat());
        }
        Ok(self.image)
    }
}
