//! Handles `ClientService`: submitting, reading, watching and steering runs.

use remuda_common::telemetry;
use remuda_common::usage::Cap;
use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_server::ClientService;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::paging::{PAGE_BYTES, PageBytes, PageSize, page_number};
use super::{Api, Reply, Stream, report, run_to_completion, stream};
use crate::access::Caller;
use crate::bad_request::malformed;
use crate::model::{BudgetTarget, Pause, Purpose, RunStatus, StepIndex};
use crate::prompt;
use crate::scheduler::{Run, Scheduler};
use crate::submission::read_message;
use crate::succession::Amendment;
use crate::view;

#[tonic::async_trait]
impl ClientService for Api {
    async fn submit_run(&self, request: Request<pb::SubmitRunRequest>) -> Reply<pb::SubmitRunResponse> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        let parent =
            request.metadata().get("traceparent").and_then(|parent| parent.to_str().ok()).unwrap_or_default();
        let span =
            tracing::info_span!("submit run", otel.kind = "server", remuda.run.id = tracing::field::Empty);
        telemetry::set_parent(&span, parent);
        let project = self.declared_project(&caller, &request.get_ref().project)?;
        let submit = async move { Ok(api.submissions.submit(&caller, project, request.into_inner()).await?) };
        run_to_completion(submit.instrument(span)).await.map(Response::new)
    }

    type ParsePlanStream = Stream<pb::ParsePlanResponse>;

    async fn parse_plan(&self, request: Request<pb::ParsePlanRequest>) -> Reply<Self::ParsePlanStream> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let project = match caller.project(&request.project) {
            Ok(project) => Some(project),
            // Reading a plan needs no project, so a token that has no default one need not name any.
            Err(_) if request.project.is_empty() => None,
            Err(status) => return Err(status),
        };
        let mut plan = self.submissions.preview(project, request).await?;
        let mut steps = std::mem::take(&mut plan.steps).into_iter().peekable();
        stream(|sink| async move {
            let mut next = Some(plan);
            while let Some(mut message) = next.take() {
                let mut bytes = PageBytes::default();
                while let Some(step) = steps.next_if(|step| bytes.admit(step)) {
                    message.steps.push(step);
                }
                sink.send(message).await?;
                next = steps.peek().map(|_| pb::ParsePlanResponse::default());
            }
            Ok(())
        })
    }

    async fn get_run(&self, request: Request<pb::GetRunRequest>) -> Reply<pb::GetRunResponse> {
        let run = self.visible_run(&*Caller::of(&request)?, &request.get_ref().run_id).await?;
        let run = pb::Run { next_run_id: self.next_run_id(&run).await?, ..view::run(&run.spec, &run.state) };
        Ok(Response::new(pb::GetRunResponse { run: Some(run) }))
    }

    async fn list_runs(&self, request: Request<pb::ListRunsRequest>) -> Reply<pb::ListRunsResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        self.find_runs(&caller, request).await.map(Response::new)
    }

    async fn list_steps(&self, request: Request<pb::ListStepsRequest>) -> Reply<pb::ListStepsResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let run = self.visible_run(&caller, &request.run_id).await?;
        let first = page_number(&request.page_token, 0)?;
        let size = PageSize::USUAL.given(request.page_size);
        let listed = self.inspect(&run, move |run, scheduler| {
            let mut bytes = PageBytes::default();
            let steps = StepIndex::range(first..run.steps().len())
                .take(size)
                .map(|index| view::step(run, index, scheduler, caller.reads_content()));
            let steps: Vec<_> = steps.take_while(|step| bytes.admit(step)).collect();
            let next = Some(first.saturating_add(steps.len())).filter(|&next| next < run.steps().len());
            pb::ListStepsResponse {
                steps,
                next_page_token: next.map(|next| next.to_string()).unwrap_or_default(),
            }
        });
        listed.await.map(Response::new)
    }

    type WatchRunStream = Stream<pb::WatchRunResponse>;

    async fn watch_run(&self, request: Request<pb::WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        let (api, caller, request) = (self.clone(), Caller::of(&request)?, request.into_inner());
        stream(|sink| async move { api.follow_run(&caller, request, sink).await })
    }

    async fn cancel_run(&self, request: Request<pb::CancelRunRequest>) -> Reply<pb::CancelRunResponse> {
        let (caller, id) = (Caller::of(&request)?, request.into_inner().run_id);
        let cancel = |scheduler: &mut Scheduler, id: &str, actor: &str| {
            scheduler.cancel(id, actor, &format!("it was cancelled by {actor}"));
            Ok(())
        };
        self.steer(&caller, &id, cancel).await??;
        Ok(Response::new(pb::CancelRunResponse { run: self.run_view(&caller, &id).await? }))
    }

    async fn cancel_batch(&self, request: Request<pb::CancelBatchRequest>) -> Reply<pb::CancelBatchResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let key = Some(self.batch_key(&caller, &request.project, request.batch)?);
        let cancel = move |scheduler: &mut Scheduler| {
            let members = scheduler.live_runs().filter(|run| run.spec.batch_key() == key);
            let run_ids: Vec<_> = members.map(|run| run.spec.id.to_string()).collect();
            let reason = format!("its batch was cancelled by {}", caller.name());
            run_ids.iter().for_each(|id| _ = scheduler.cancel(id, caller.name(), &reason));
            pb::CancelBatchResponse { run_ids }
        };
        Ok(Response::new(self.engine.command(cancel).await?))
    }

    async fn pause_run(&self, request: Request<pb::PauseRunRequest>) -> Reply<pb::PauseRunResponse> {
        let (caller, id) = (Caller::of(&request)?, request.into_inner().run_id);
        self.steer(&caller, &id, Scheduler::pause).await??;
        Ok(Response::new(pb::PauseRunResponse { run: self.run_view(&caller, &id).await? }))
    }

    async fn resume_run(&self, request: Request<pb::ResumeRunRequest>) -> Reply<pb::ResumeRunResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let budget = Cap::checked("budget", request.budget).map_err(malformed)?;
        let guest = self.submissions.read_guest(request.caller)?.map(|guest| guest.caller);
        let resume = move |scheduler: &mut Scheduler, id: &str, actor: &str| {
            // Someone who only watches a run must not change its environment.
            let takes_over = |run: &Run| match request.only_if_interrupted {
                true => run.state.pause == Some(Pause::Interrupted),
                false => run.state.status == RunStatus::Paused,
            };
            if scheduler.run(id).is_some_and(takes_over) {
                scheduler.set_caller(id, guest);
            }
            if budget.is_set() {
                scheduler.set_budget(&BudgetTarget::Run(id.into()), budget, actor)?;
            }
            if request.only_if_interrupted {
                scheduler.resume_if_interrupted(id);
                return Ok(());
            }
            scheduler.resume(id, actor)
        };
        self.steer(&caller, &request.run_id, resume).await??;
        Ok(Response::new(pb::ResumeRunResponse { run: self.run_view(&caller, &request.run_id).await? }))
    }

    async fn approve_step(&self, request: Request<pb::ApproveStepRequest>) -> Reply<pb::ApproveStepResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let approved =
            self.steer_step(&caller, &request.run_id, request.step_id, move |scheduler, id, step, actor| {
                scheduler.check_latest_attempt(id, step, request.seen_attempt_id.as_deref())?;
                scheduler.approve(id, step, actor)
            });
        Ok(Response::new(pb::ApproveStepResponse { run: approved.await? }))
    }

    async fn retry_step(&self, request: Request<pb::RetryStepRequest>) -> Reply<pb::RetryStepResponse> {
        let (caller, mut request) = (Caller::of(&request)?, request.into_inner());
        let guest = self.submissions.read_guest(request.caller.take())?;
        let run = self.visible_run(&caller, &request.run_id).await?;
        let retry = Amendment::Retry(self.submissions.read_retry(&run, &request, guest.as_ref()).await?);
        let guest = guest.map(|guest| guest.caller);
        let run = self.amend(caller, request.run_id, request.step_id, retry, guest).await?;
        Ok(Response::new(pb::RetryStepResponse { run }))
    }

    async fn skip_step(&self, request: Request<pb::SkipStepRequest>) -> Reply<pb::SkipStepResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let guest = self.submissions.read_guest(request.caller)?.map(|guest| guest.caller);
        let run = self.amend(caller, request.run_id, request.step_id, Amendment::Skip, guest).await?;
        Ok(Response::new(pb::SkipStepResponse { run }))
    }

    async fn stop_step(&self, request: Request<pb::StopStepRequest>) -> Reply<pb::StopStepResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let run = self.steer_step(&caller, &request.run_id, request.step_id, Scheduler::stop_step).await?;
        Ok(Response::new(pb::StopStepResponse { run }))
    }

    async fn tell_step(&self, request: Request<pb::TellStepRequest>) -> Reply<pb::TellStepResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let message = read_message("text", &request.text, &request.idempotency_key)?;
        let told =
            self.steer_step(&caller, &request.run_id, request.step_id, |scheduler, id, step, actor| {
                scheduler.tell(id, step, message, actor)
            });
        Ok(Response::new(pb::TellStepResponse { run: told.await? }))
    }

    async fn answer_step(&self, request: Request<pb::AnswerStepRequest>) -> Reply<pb::AnswerStepResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let message = read_message("text", &request.text, &request.idempotency_key)?;
        let answered =
            self.steer_step(&caller, &request.run_id, request.step_id, move |scheduler, id, step, actor| {
                scheduler.check_latest_attempt(id, step, request.seen_attempt_id.as_deref())?;
                scheduler.answer(id, step, message, actor)
            });
        Ok(Response::new(pb::AnswerStepResponse { run: answered.await? }))
    }

    type StreamEventsStream = Stream<pb::StreamEventsResponse>;

    async fn stream_events(
        &self,
        request: Request<pb::StreamEventsRequest>,
    ) -> Reply<Self::StreamEventsStream> {
        let (api, caller, request) = (self.clone(), Caller::of(&request)?, request.into_inner());
        stream(|sink| async move { api.follow_log(&caller, request, sink).await })
    }

    async fn get_report(&self, request: Request<pb::GetReportRequest>) -> Reply<pb::GetReportResponse> {
        let caller = Caller::of(&request)?;
        let (run, now) = (self.visible_run(&caller, &request.get_ref().run_id).await?, self.clock.now());
        let markdown = self
            .inspect(&run, move |run, scheduler| report::write(run, scheduler, now, caller.reads_content()))
            .await?;
        Ok(Response::new(pb::GetReportResponse { markdown }))
    }

    async fn get_draft(&self, request: Request<pb::GetDraftRequest>) -> Reply<pb::GetDraftResponse> {
        let run = self.visible_run(&*Caller::of(&request)?, &request.get_ref().run_id).await?;
        let output = self.inspect(&run, |run, _| run.steps().first()?.state.output.clone()).await?;
        let output =
            output.filter(|output| run.spec.purpose == Purpose::Draft && output.size() <= PAGE_BYTES as u64);
        let output =
            output.ok_or_else(|| Status::failed_precondition("the run has no draft of up to 1 MiB"))?;
        let output = self.store.read(&run.spec.project, &output).await?;
        let reply = view::draft_reply(prompt::read_draft_reply(&String::from_utf8_lossy(&output)));
        Ok(Response::new(pb::GetDraftResponse { reply: Some(reply) }))
    }

    type ListHistoryStream = Stream<pb::ListHistoryResponse>;

    async fn list_history(&self, request: Request<pb::ListHistoryRequest>) -> Reply<Self::ListHistoryStream> {
        let run = self.visible_run(&*Caller::of(&request)?, &request.get_ref().run_id).await?;
        self.send_history(run.spec.id, 0, |landing| pb::ListHistoryResponse {
            commits: Some(landing.commits.into()),
            time: Some(landing.at.into()),
        })
    }

    async fn list_base_bundles(
        &self,
        request: Request<pb::ListBaseBundlesRequest>,
    ) -> Reply<pb::ListBaseBundlesResponse> {
        let project = Caller::of(&request)?.project(&request.get_ref().project)?;
        let bundles = self.submissions.base_bundles(&project, &request.get_ref().key).await?;
        Ok(Response::new(pb::ListBaseBundlesResponse { bundles }))
    }

    type ReadTranscriptStream = Stream<pb::ReadTranscriptResponse>;

    async fn read_transcript(
        &self,
        request: Request<pb::ReadTranscriptRequest>,
    ) -> Reply<Self::ReadTranscriptStream> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        stream(|sink| async move { api.relay_transcript(&caller, request.into_inner(), sink).await })
    }

    type ReadActivityStream = Stream<pb::ReadActivityResponse>;

    async fn read_activity(
        &self,
        request: Request<pb::ReadActivityRequest>,
    ) -> Reply<Self::ReadActivityStream> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        stream(|sink| async move { api.relay_activity(&caller, request.into_inner(), sink).await })
    }

    type ReadDiffStream = Stream<pb::ReadDiffResponse>;

    async fn read_diff(&self, request: Request<pb::ReadDiffRequest>) -> Reply<Self::ReadDiffStream> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        stream(|sink| async move { api.relay_diff(&caller, request.into_inner(), sink).await })
    }

    type ReadBlobStream = Stream<pb::ReadBlobResponse>;

    async fn read_blob(&self, request: Request<pb::ReadBlobRequest>) -> Reply<Self::ReadBlobStream> {
        let project = Caller::of(&request)?.project(&request.get_ref().project)?;
        self.send_blob(project, request.into_inner().sha256, |data| pb::ReadBlobResponse { data })
    }

    async fn write_blob(
        &self,
        request: Request<Streaming<pb::WriteBlobRequest>>,
    ) -> Reply<pb::WriteBlobResponse> {
        let (caller, mut chunks) = (Caller::of(&request)?, request.into_inner());
        let first = chunks.message().await?.unwrap_or_default();
        let blob = self
            .receive_blob(&self.declared_project(&caller, &first.project)?, first.data, chunks, |chunk| {
                chunk.data
            })
            .await?;
        Ok(Response::new(pb::WriteBlobResponse { blob: Some(blob.into()) }))
    }
}
