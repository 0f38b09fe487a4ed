//! A gRPC client, so that no figure includes starting the command line.

use remuda_common::transport::{Connection, Endpoint};
use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use remuda_proto::v1::submit_run_request::Source;

use crate::support::Fleet;

pub(crate) fn endpoint(fleet: &Fleet) -> Endpoint {
    Endpoint::new(&fleet.url, None, &Default::default()).unwrap()
}

pub(crate) struct Client(ClientServiceClient<Connection>);

impl Client {
    pub(crate) fn of(fleet: &Fleet) -> Self {
        Self(ClientServiceClient::new(endpoint(fleet).connect()))
    }

    async fn submit(&mut self, provider: &str, source: Source) -> String {
        let options = Some(pb::RunOptions { providers: vec![provider.to_owned()], ..Default::default() });
        let request = pb::SubmitRunRequest { source: Some(source), options, ..Default::default() };
        self.0.submit_run(request).await.unwrap().into_inner().run.unwrap().id
    }

    pub(crate) async fn submit_step(&mut self, provider: &str) -> String {
        self.submit(provider, Source::Step(pb::StepSource { prompt: "go".to_owned(), ..Default::default() }))
            .await
    }

    /// `marker` is `-` for parallel steps and `1.` for sequential ones.
    pub(crate) async fn submit_plan(&mut self, provider: &str, marker: &str, steps: usize) -> String {
        let markdown = format!("# Plan\n{}", format!("{marker} step\n").repeat(steps)).into();
        self.submit(provider, Source::Plan(pb::PlanSource { markdown, ..Default::default() })).await
    }

    /// Waits for the run to succeed.
    pub(crate) async fn finish(&mut self, run: &str) {
        let request = pb::WatchRunRequest { run_id: run.to_owned(), after_sequence: 0 };
        let mut updates = self.0.watch_run(request).await.unwrap().into_inner();
        let mut last = None;
        while let Some(message) = updates.message().await.unwrap() {
            last = message.update;
        }
        assert!(
            matches!(&last, Some(pb::watch_run_response::Update::Run(run)) if run.state() == pb::RunState::Succeeded),
            "{last:?}"
        );
    }

    /// Each step's output, read as a number.
    pub(crate) async fn numbers(&mut self, run: &str) -> Vec<u128> {
        let steps = self
            .0
            .list_steps(pb::ListStepsRequest { run_id: run.to_owned(), ..Default::default() })
            .await
            .unwrap();
        let number = |step: pb::Step| match step.output.and_then(|output| output.source) {
            Some(pb::content::Source::Inline(bytes)) => {
                str::from_utf8(&bytes).unwrap().trim().parse().unwrap()
            }
            _ => panic!("a step has no output"),
        };
        steps.into_inner().steps.into_iter().map(number).collect()
    }
}
