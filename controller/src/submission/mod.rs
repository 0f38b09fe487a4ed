//! Turns a `SubmitRun` request into a run: checks it, reads its plan, resolves its providers, chooses its
//! branch, and hands it to the scheduler.

mod base_bundles;
mod branch;
mod earlier_run;
mod error;
mod guest;
mod guidance;
mod identity;
mod key_locks;
mod options;
mod plan;
mod preview;
mod providers;
mod repository;
mod sources;
mod surroundings;
mod sync;

use std::collections::BTreeMap;
use std::sync::Arc;

use remuda_common::config::Config;
use remuda_common::content::Content;
use remuda_common::limits::{NAME_RULE, is_name};
use remuda_common::usage::Cap;
use remuda_common::{telemetry, wire};
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use self::branch::BranchRequest;
pub(crate) use self::error::SubmitError;
use self::error::{invalid, malformed};
use self::guest::Guest;
pub(crate) use self::guidance::read_message;
use self::key_locks::KeyLocks;
use self::providers::Catalogue;
use crate::access::Caller;
use crate::clock::Clock;
use crate::engine::Handle;
use crate::model::{Moment, Purpose, RunId, RunImage, RunSpec, RunState, Warning};
use crate::scheduler::{LocalCaller, Refusal, Resubmission};
use crate::store::Store;
use crate::view;

const MAX_KEY_BYTES: usize = 256;
const MAX_METADATA_ENTRIES: usize = 32;
const MAX_METADATA_BYTES: usize = 1024;

/// Takes the submissions of one term.
pub(crate) struct Submissions {
    store: Arc<Store>,
    config: Arc<Config>,
    /// The controller is a user's own, so a request may name paths on this machine.
    is_local: bool,
    engine: Handle,
    clock: Clock,
    // A submission takes its locks in this order.
    plan_keys: KeyLocks,
    idempotency_keys: KeyLocks,
    /// For choosing a branch.
    repositories: KeyLocks,
}

/// A run being put together.
struct Submission<'a> {
    service: &'a Submissions,
    catalogue: Catalogue<'a>,
    image: RunImage,
    mode: Mode,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Submit,
    /// Nothing is stored, and no provider needs to be at hand.
    Preview,
}

impl Submission<'_> {
    /// `text` as content, which is stored as a blob if it is large.
    async fn keep(&self, text: String) -> Result<Content, SubmitError> {
        if self.mode == Mode::Preview {
            return Ok(Content::default());
        }
        Ok(self.service.store.keep(&self.image.spec.project, text, self.image.spec.created).await?)
    }

    async fn keep_if_given(&self, text: String) -> Result<Option<Content>, SubmitError> {
        Ok(if text.is_empty() { None } else { Some(self.keep(text).await?) })
    }

    fn warn(&mut self, message: impl Into<String>) {
        let warning = Warning { line: 0, message: message.into() };
        if !self.image.spec.warnings.contains(&warning) {
            self.image.spec.warnings.push(warning);
        }
    }

    fn finish(mut self) -> Result<RunImage, SubmitError> {
        let options = &self.image.spec.options;
        let unchecked = options.checks.is_empty()
            && options.final_check.is_none()
            && self.image.steps.iter().all(|(step, _)| step.checks.is_empty());
        if unchecked && self.image.spec.plan().is_some() {
            self.warn("nothing checks this plan's work; add `accept:` spans to its steps, or pass --check");
        }
        let spec = &self.image.spec;
        let Some(plan) = spec.plan() else { return Ok(self.image) };
        let work = identity::Work {
            plan_sha256: &format!("{}{}", plan.sha256, plan.reading_digest),
            options: &spec.options,
            branch: spec.git().map(|git| git.branch.as_str()),
            url: spec.url(),
            check_counts: self.image.steps.iter().map(|(step, _)| step.checks.len() as u8).collect(),
        };
        let digest = work.digest().map_err(|_| SubmitError::Internal("the options cannot be stored"))?;
        if let Purpose::Plan(plan) = &mut self.image.spec.purpose {
            plan.work_digest = digest;
        }
        Ok(self.image)
    }
}

/// `None` for an empty key.
fn check_key(field: &str, key: &str) -> Result<Option<String>, SubmitError> {
    if key.len() > MAX_KEY_BYTES || key.contains(char::is_control) {
        return Err(invalid(
            field,
            format!("must be at most {MAX_KEY_BYTES} bytes, with no control characters"),
        ));
    }
    Ok(Some(key.to_owned()).filter(|key| !key.is_empty()))
}

fn check_pairs(field: &str, pairs: &BTreeMap<String, String>) -> Result<(), SubmitError> {
    if pairs.len() > MAX_METADATA_ENTRIES
        || pairs.iter().any(|(key, value)| key.is_empty() || key.len() + value.len() > MAX_METADATA_BYTES)
    {
        let bounds = format!("{MAX_METADATA_ENTRIES} entries of up to {MAX_METADATA_BYTES} bytes");
        return Err(invalid(field, format!("takes up to {bounds}, each with a key")));
    }
    Ok(())
}

impl Submissions {
    pub(crate) fn new(
        store: Arc<Store>,
        config: Arc<Config>,
        is_local: bool,
        engine: Handle,
        clock: Clock,
    ) -> Self {
        Self {
            store,
            config,
            is_local,
            engine,
            clock,
            plan_keys: KeyLocks::new(),
            idempotency_keys: KeyLocks::new(),
            repositories: KeyLocks::new(),
        }
    }

    fn new_run_id(&self) -> (RunId, Moment) {
        let now = self.clock.now();
        (RunId::new(now, fastrand::u32(..)), now)
    }

    /// Starts putting a run together, from its options.
    async fn begin<'a>(
        &'a self,
        spec: RunSpec,
        request: &pb::RunOptions,
        guest: Option<&'a Guest>,
        mode: Mode,
    ) -> Result<Submission<'a>, SubmitError> {
        let catalogue = Catalogue::new(self, request, guest).await?;
        let deadline = wire::positive_duration("options.deadline", request.deadline).map_err(malformed)?;
        let state = RunState {
            budget: Cap::checked("options.budget", request.budget).map_err(malformed)?,
            is_budget_hard: request.hard_budget,
            fail_on_budget: request.on_budget() == pb::OnBudget::Fail,
            deadline: deadline.map(|deadline| spec.created + deadline),
            ..RunState::default()
        };
        let image = RunImage { spec, state, ..RunImage::default() };
        let mut submission = Submission { service: self, catalogue, image, mode };
        submission.read_options(request)?;
        Ok(submission)
    }

    /// `project` is the one that the request means, which the caller may use.
    pub(crate) async fn submit(
        &self,
        caller: &Caller,
        project: String,
        mut request: pb::SubmitRunRequest,
    ) -> Result<pb::SubmitRunResponse, SubmitError> {
        let guest = self.read_guest(request.caller.take())?;
        let idempotency_key = check_key("idempotency_key", &request.idempotency_key)?;
        let plan_key = match &request.source {
            Some(Source::Plan(plan)) => check_key("plan.key", &plan.key)?,
            Some(Source::Sync(sync)) => Some(self.sync_key(caller, sync).await?),
            _ => None,
        };
        check_pairs("metadata", &request.metadata)?;
        if !request.batch.is_empty() && !is_name(&request.batch) {
            return Err(invalid("batch", format!("is not valid: {NAME_RULE}")));
        }
        let _plan = self.plan_keys.lock(&project, plan_key.as_deref()).await;
        let _request = self.idempotency_keys.lock(&project, idempotency_key.as_deref()).await;

        let request_digest =
            idempotency_key.as_ref().map(|_| identity::request_digest(&request)).unwrap_or_default();
        if let Some(key) = &idempotency_key
            && let Some(first) = self.store.run_with_key(&project, key).await?
        {
            if first.spec.request_digest != request_digest {
                let message =
                    format!("the key was used for another request, run {}; choose a new key", first.spec.id);
                return Err(SubmitError::KeyReused(message));
            }
            return Ok(pb::SubmitRunResponse {
                run: Some(view::run(&first.spec, &first.state)),
                ..Default::default()
            });
        }

        let names_checkout = surroundings::warning_about_paths(&request);
        let (id, created) = self.new_run_id();
        let span = tracing::Span::current();
        span.record("remuda.run.id", &*id);
        let spec = RunSpec {
            id,
            created,
            idempotency_key,
            request_digest,
            agent_id: self.config.controller.agent_id.replace("{project}", &project),
            project,
            metadata: request.metadata,
            batch: request.batch,
            actor: caller.name().to_owned(),
            traceparent: telemetry::traceparent(&span).unwrap_or_default(),
            ..RunSpec::default()
        };
        let options = request.options.unwrap_or_default();
        let fresh = matches!(&request.source, Some(Source::Plan(plan)) if plan.fresh);
        let continues =
            request.repository.as_ref().map(|repository| RunId::from(repository.continues.as_str()));
        let mut submission = self.begin(spec, &options, guest.as_ref(), Mode::Submit).await?;
        match request.source {
            Some(Source::Step(step)) => submission.read_step(step, &options).await?,
            Some(Source::Plan(plan)) => _ = submission.read_plan(plan).await?,
            Some(Source::Draft(draft)) => submission.read_draft(draft).await?,
            Some(Source::ReviewOnly(_)) => submission.read_review()?,
            Some(Source::BaseOnly(_)) => submission.read_base_only(),
            Some(Source::Sync(sync)) => {
                submission.read_sync(caller, sync, plan_key.clone().unwrap_or_default(), &options).await?
            }
            None => return Err(invalid("source", "must be a step, a plan, a review, a draft or a sync")),
        }
        submission.check_providers()?;
        let branch = BranchRequest::of(request.repository.as_ref());
        submission.read_repository(request.repository).await?;
        submission.read_shell(request.shell)?;
        names_checkout.into_iter().for_each(|warning| submission.warn(warning));
        let _repository = self.claim_branch(&mut submission.image.spec, branch).await?;
        if !fresh {
            self.keep_sandbox(&mut submission.image.spec).await?;
        }
        let image = submission.finish()?;
        let new = Resubmission { image, fresh, continues, caller: guest.map(|guest| guest.caller) };
        let mut response = self.start_or_join(caller, new).await?;
        if let Some(run) = &response.run {
            response.caps = self.caps_of(run.id.as_str().into()).await?;
        }
        Ok(response)
    }

    async fn caps_of(&self, id: RunId) -> Result<Vec<pb::ProviderCap>, SubmitError> {
        let caps = self.engine.read(move |scheduler| scheduler.run(&id).map(|run| scheduler.caps_of(run)));
        let caps = caps.await?.unwrap_or_default().into_iter();
        Ok(caps.map(|(provider, hard)| pb::ProviderCap { provider, hard }).collect())
    }

    /// Hands a run to the scheduler, and answers once it is committed.
    async fn start(&self, image: RunImage, guest: Option<LocalCaller>) -> Result<pb::Run, SubmitError> {
        let id = image.spec.id.clone();
        let started = self.engine.command(move |scheduler| {
            scheduler.submit_from(image, guest)?;
            Ok::<_, Refusal>(scheduler.run(&id).map(|run| view::run(&run.spec, &run.state)))
        });
        Ok(started.await??.unwrap_or_default())
    }
}
