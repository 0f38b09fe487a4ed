//! Turning a request into a run, or joining the run that it already is.

mod branch;
mod guest;
mod identity;
mod linked;
mod options;
mod plan;
mod preview;
mod providers;
mod repository;
mod sources;
mod surroundings;
mod sync;

use std::collections::BTreeMap;

use remuda_common::content::Content;
use remuda_common::usage::Cap;
use remuda_common::{telemetry, wire};
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;
use tonic::Status;

use self::branch::BranchRequest;
use self::guest::Guest;
pub(super) use self::linked::Amendment;
use self::providers::Catalogue;
use super::Api;
use crate::access::Caller;
use crate::bad_request::{invalid, malformed};
use crate::model::{Check, Moment, Purpose, RunId, RunSpec, RunState, StepSpec, StepState, Task, Warning};
use crate::scheduler::{LocalCaller, Refusal, RunImage};
use crate::view;

const MAX_KEY_BYTES: usize = 256;
const MAX_METADATA_ENTRIES: usize = 32;
const MAX_METADATA_BYTES: usize = 1024;

/// A run being put together.
struct Submission<'a> {
    api: &'a Api,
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
    async fn keep(&self, text: String) -> Result<Content, Status> {
        if self.mode == Mode::Preview {
            return Ok(Content::default());
        }
        Ok(self.api.store.keep(&self.image.spec.project, text, self.image.spec.created).await?)
    }

    async fn keep_if_given(&self, text: String) -> Result<Option<Content>, Status> {
        Ok(if text.is_empty() { None } else { Some(self.keep(text).await?) })
    }

    fn warn(&mut self, message: impl Into<String>) {
        let warning = Warning { line: 0, message: message.into() };
        if !self.image.spec.warnings.contains(&warning) {
            self.image.spec.warnings.push(warning);
        }
    }

    fn finish(mut self) -> Result<RunImage, Status> {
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
        let digest = work.digest().map_err(|_| Status::internal("the options cannot be stored"))?;
        if let Purpose::Plan(plan) = &mut self.image.spec.purpose {
            plan.work_digest = digest;
        }
        Ok(self.image)
    }
}

/// `None` for an empty key.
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
        let bounds = format!("{MAX_METADATA_ENTRIES} entries of up to {MAX_METADATA_BYTES} bytes");
        return Err(invalid(field, format!("takes up to {bounds}, each with a key")));
    }
    Ok(())
}

impl Api {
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
    ) -> Result<Submission<'a>, Status> {
        let catalogue = Catalogue::new(self, request, guest).await?;
        let deadline = wire::positive_duration("options.deadline", request.deadline).map_err(malformed)?;
        let state = RunState {
            budget: Cap::checked("options.budget", request.budget).map_err(malformed)?,
            fail_on_budget: request.on_budget() == pb::OnBudget::Fail,
            deadline: deadline.map(|deadline| spec.created + deadline),
            ..RunState::default()
        };
        let image = RunImage { spec, state, ..RunImage::default() };
        let mut submission = Submission { api: self, catalogue, image, mode };
        submission.read_options(request)?;
        Ok(submission)
    }

    pub(super) async fn submit(
        &self,
        caller: &Caller,
        mut request: pb::SubmitRunRequest,
    ) -> Result<pb::SubmitRunResponse, Status> {
        let guest = self.read_guest(request.caller.take())?;
        let project = caller.project(&request.project)?;
        let idempotency_key = check_key("idempotency_key", &request.idempotency_key)?;
        let plan_key = match &request.source {
            Some(Source::Plan(plan)) => check_key("plan.key", &plan.key)?,
            Some(Source::Sync(sync)) => Some(self.sync_key(caller, sync).await?),
            _ => None,
        };
        check_pairs("metadata", &request.metadata)?;
        let _plan = self.names.lock(&project, plan_key.as_deref()).await;
        let _request = self.idempotency_keys.lock(&project, idempotency_key.as_deref()).await;

        let request_digest =
            idempotency_key.as_ref().map(|_| identity::request_digest(&request)).unwrap_or_default();
        if let Some(key) = &idempotency_key
            && let Some(first) = self.store.run_with_key(&project, key).await?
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
            actor: caller.name().to_owned(),
            traceparent: telemetry::traceparent(&span).unwrap_or_default(),
            ..RunSpec::default()
        };
        let options = request.options.unwrap_or_default();
        let fresh = matches!(&request.source, Some(Source::Plan(plan)) if plan.fresh);
        let continues =
            request.repository.as_ref().map(|repository| repository.continues.clone()).unwrap_or_default();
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
        let mut image = submission.finish()?;

        let guest = guest.map(|guest| guest.caller);
        if let Some(joined) = self.join_or_link(caller, &mut image, fresh, &continues, guest.clone()).await? {
            return Ok(pb::SubmitRunResponse { run: Some(joined), created: false });
        }
        Ok(pb::SubmitRunResponse { run: Some(self.start(image, guest).await?), created: true })
    }

    /// Hands a run to the scheduler, and answers once it is committed.
    async fn start(&self, mut image: RunImage, guest: Option<LocalCaller>) -> Result<pb::Run, Status> {
        add_baseline(&mut image);
        let (id, project) = (image.spec.id.clone(), image.spec.project.clone());
        let started = self.engine.call(move |term| {
            term.scheduler.submit(image)?;
            term.scheduler.set_caller(&id, guest);
            Ok::<_, Refusal>(term.scheduler.run(&id).map(|run| view::run(&run.spec, &run.state)))
        });
        let run = started.await??.unwrap_or_default();
        tracing::debug!(run = run.id, project, "submitted");
        Ok(run)
    }
}

/// Puts a step before all others that finds the base of a URL and tries the project's checks on it.
fn add_baseline(image: &mut RunImage) {
    let has_work = image.steps.iter().any(|(_, state)| !state.status.is_finished());
    let project_checks = image.spec.options.checks.iter().cloned().map(Check::Command);
    let checks: Vec<_> = match &image.spec.purpose {
        Purpose::Plan(plan) if has_work => project_checks.chain(plan.validation.iter().cloned()).collect(),
        Purpose::Base => project_checks.collect(),
        // A later step may have outdated an earlier one's check, and no agent must be sent to mend that.
        Purpose::Sync(_) => image.steps.iter().flat_map(|(step, _)| step.checks.clone()).collect(),
        // A lone step's checks are about that step, so they say nothing on the base.
        Purpose::Plan(_) | Purpose::Step { .. } | Purpose::Review | Purpose::Draft => Vec::new(),
    };
    let title = match image.spec.git() {
        Some(_) if !checks.is_empty() => "Try the checks on the base",
        Some(_) if image.spec.purpose == Purpose::Base => "Try the set-up on the base",
        Some(_) if image.state.head.is_empty() => "Fetch the base",
        _ => return,
    };
    let index = image.steps.len();
    for (root, _) in image.steps.iter_mut().filter(|(step, _)| step.after.is_empty()) {
        root.after.push(index);
    }
    let step = StepSpec {
        id: "@base".to_owned(),
        title: title.to_owned(),
        task: Task::Baseline,
        checks,
        ..StepSpec::default()
    };
    image.steps.push((step, StepState::default()));
}
