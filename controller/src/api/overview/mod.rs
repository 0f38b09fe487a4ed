//! Handles `OverviewService`: what the dashboard's pages read.

mod changes;
mod spend;

use std::sync::Arc;
use std::time::Duration;

use remuda_common::content::Content;
use remuda_common::text::head;
use remuda_proto::v1 as pb;
use remuda_proto::v1::overview_service_server::OverviewService;
use tonic::{Request, Response, Status};

pub(super) use self::spend::SettledSpend;
use super::{Api, Reply, Stream, stream};
use crate::access::Caller;
use crate::model::{Message, Task};
use crate::overview::concerns::Concerns;
use crate::overview::{fleet, graph};
use crate::scheduler::Refusal;
use crate::view;

/// Long enough that Friday's failure is still there on Monday.
const FAILURES_LISTED_FOR: Duration = Duration::from_hours(3 * 24);
const FAILED_RUNS_LISTED: usize = 50;
/// Three such texts and a step fit one message.
const TEXT_BYTES: usize = 512 * 1024;

#[tonic::async_trait]
impl OverviewService for Api {
    type WatchChangesStream = Stream<pb::WatchChangesResponse>;

    async fn watch_changes(
        &self,
        request: Request<pb::WatchChangesRequest>,
    ) -> Reply<Self::WatchChangesStream> {
        let (api, caller) = (self.clone(), Caller::of(&request)?);
        let run = match request.get_ref().run_id.as_str() {
            "" => None,
            id => Some(self.visible_run(&caller, id).await?.spec.id),
        };
        stream(|sink| async move { api.follow_changes(&caller, run, sink).await })
    }

    async fn get_overview(&self, request: Request<pb::GetOverviewRequest>) -> Reply<pb::GetOverviewResponse> {
        let caller = Caller::of(&request)?;
        let recent = self.store.projects_of_latest_runs().await?;
        let counts = self
            .engine
            .read(move |scheduler| fleet::count(scheduler, &recent, &|project| caller.sees(project)));
        Ok(Response::new(counts.await?))
    }

    async fn list_concerns(
        &self,
        request: Request<pb::ListConcernsRequest>,
    ) -> Reply<pb::ListConcernsResponse> {
        let caller = Caller::of(&request)?;
        let concerns = match request.get_ref().run_id.as_str() {
            "" => self.concerns_of_fleet(caller).await?,
            id => {
                let run = self.visible_run(&caller, id).await?;
                if self.store.next_run(&run).await?.is_some() {
                    return Ok(Response::new(pb::ListConcernsResponse::default()));
                }
                let concerns = self.inspect(&run, move |run, scheduler| {
                    Concerns::of_run(run, scheduler, &|project| caller.sees(project), caller.reads_content())
                });
                concerns.await?
            }
        };
        Ok(Response::new(concerns.into_answer()))
    }

    async fn get_step(&self, request: Request<pb::GetStepRequest>) -> Reply<pb::GetStepResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let (run, content) = (self.visible_run(&caller, &request.run_id).await?, caller.reads_content());
        let found = self.inspect(&run, move |run, scheduler| {
            let index = run.step_index(&request.step_id)?;
            let step = run.step(index);
            Ok::<_, Refusal>((
                view::step(run, index, scheduler, content),
                step.spec.clone(),
                step.state.clone(),
            ))
        });
        let (step, spec, state) = found.await??;
        let mut answer = pb::GetStepResponse::default();
        if spec.task == Task::Work {
            answer.project_checks.clone_from(&run.spec.options.checks);
        }
        if content {
            let project = &run.spec.project;
            answer.text = self.text_of(project, &spec.text).await?;
            answer.script = self.text_of(project, &spec.script.unwrap_or_default()).await?;
            answer.reply = self.text_of(project, &state.output.unwrap_or(state.last_reply.into())).await?;
            let describe = |told: Message| pb::StepMessage {
                text: told.text,
                question: told.question.unwrap_or_default(),
            };
            answer.messages = state.guidance.messages.into_iter().map(describe).collect();
        }
        Ok(Response::new(pb::GetStepResponse { step: Some(step), ..answer }))
    }

    async fn get_graph(&self, request: Request<pb::GetGraphRequest>) -> Reply<pb::GetGraphResponse> {
        let run = self.visible_run(&*Caller::of(&request)?, &request.get_ref().run_id).await?;
        if run.state.step_count as usize > graph::MAX_STEPS {
            return Ok(Response::new(pb::GetGraphResponse::default()));
        }
        let shape = self.inspect(&run, |run, _| {
            graph::Shape::of(&run.steps().iter().map(|step| &step.spec).collect::<Vec<_>>())
        });
        let shape = shape.await?;
        // The lock moves into the task, which goes on even if the caller leaves.
        let turn = self.layouts.clone().lock_owned().await;
        let drawing = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            shape.lay_out()
        });
        drawing
            .await
            .map(Response::new)
            .map_err(|_| Status::internal("the run's graph could not be laid out"))
    }

    async fn summarize_spend(
        &self,
        request: Request<pb::SummarizeSpendRequest>,
    ) -> Reply<pb::SummarizeSpendResponse> {
        self.sum_spend(&*Caller::of(&request)?, request.get_ref().days).await.map(Response::new)
    }
}

impl Api {
    async fn concerns_of_fleet(&self, caller: Arc<Caller>) -> Result<Concerns, Status> {
        let since = self.clock.now().before(FAILURES_LISTED_FOR);
        let failed =
            self.store.failed_runs_not_followed(&caller.record.projects, since, FAILED_RUNS_LISTED).await?;
        let concerns = self.engine.read(move |scheduler| {
            Concerns::of_fleet(scheduler, &|project| caller.sees(project), caller.reads_content())
        });
        let mut concerns = concerns.await?;
        failed.iter().for_each(|run| concerns.add_failed_run(&run.spec, &run.state));
        Ok(concerns)
    }

    async fn text_of(&self, project: &str, content: &Content) -> Result<String, Status> {
        let bytes = self.store.read(project, content).await?;
        let cut = if bytes.len() > TEXT_BYTES { "\n[The rest is cut.]" } else { "" };
        Ok(head(&String::from_utf8_lossy(&bytes), TEXT_BYTES).to_owned() + cut)
    }
}
