//! The calls that several commands make.

use remuda_common::wire::SANDBOX;
use remuda_proto::v1 as pb;
use tonic::Status;

use super::{Client, Services};
use crate::exit::{Failure, Result};

const RUN_ID_CHARS: usize = 14;
/// A prefix is looked for among this many of the latest runs.
const RUNS_SEARCHED: u32 = 200;

impl Client {
    pub(crate) async fn submit(&mut self, request: &pb::SubmitRunRequest) -> Result<pb::SubmitRunResponse> {
        if request.options.as_ref().is_some_and(|options| options.sandbox) {
            // An earlier controller would ignore the request, and run the work with no sandbox.
            let info = self.call(async |c| c.clone().server_info().await).await?;
            if !info.capabilities.iter().any(|name| name == SANDBOX) {
                return Err(Failure::usage("the controller is of a release that has no sandbox; upgrade it"));
            }
        }
        self.ask(async |c| c.client.submit_run(request.clone()).await).await
    }

    pub(crate) async fn run(&mut self, id: &str) -> Result<pb::Run> {
        let request = pb::GetRunRequest { run_id: id.to_owned() };
        let answer = self.ask(async |c| c.client.get_run(request.clone()).await).await?;
        Ok(answer.run.unwrap_or_default())
    }

    /// The id of the run that the user calls `name`: its id, a prefix of that, or `last`.
    pub(crate) async fn run_id(&mut self, name: &str) -> Result<String> {
        if name.len() >= RUN_ID_CHARS || name.is_empty() {
            return Ok(name.to_owned());
        }
        let page_size = if name == "last" { 1 } else { RUNS_SEARCHED };
        let latest = pb::ListRunsRequest { project: self.project.clone(), page_size, ..Default::default() };
        let ids = self.runs(latest).await?.into_iter().map(|run| run.id);
        match &ids.filter(|id| name == "last" || id.starts_with(name)).collect::<Vec<_>>()[..] {
            // The name is passed on as it is, so that the controller says there is no such run.
            [] => Ok(name.to_owned()),
            [only] => Ok(only.clone()),
            [one, other, ..] => {
                Err(Failure::usage(format!("{name} could be run {one} or {other}; give more of its id")))
            }
        }
    }

    pub(crate) async fn named_run(&mut self, name: &str) -> Result<pb::Run> {
        let id = self.run_id(name).await?;
        self.run(&id).await
    }

    /// The first page of runs, newest first.
    pub(crate) async fn runs(&mut self, request: pb::ListRunsRequest) -> Result<Vec<pb::Run>> {
        Ok(self.ask(async |c| c.client.list_runs(request.clone()).await).await?.runs)
    }

    /// A run's summary, in Markdown.
    pub(crate) async fn report(&mut self, id: &str) -> Result<String> {
        let request = pb::GetReportRequest { run_id: id.to_owned() };
        Ok(self.ask(async |c| c.client.get_report(request.clone()).await).await?.markdown)
    }

    pub(crate) async fn steps(&mut self, run: &str) -> Result<Vec<pb::Step>> {
        self.all(async |c, page_token| {
            let request = pb::ListStepsRequest { run_id: run.to_owned(), page_token, page_size: 0 };
            let page = c.client.list_steps(request).await?.into_inner();
            Ok((page.steps, page.next_page_token))
        })
        .await
    }

    pub(crate) async fn nodes(&mut self) -> Result<Vec<pb::Node>> {
        self.all(async |c, page_token| {
            let request = pb::ListNodesRequest { page_token, page_size: 0 };
            let page = c.admin.list_nodes(request).await?.into_inner();
            Ok((page.nodes, page.next_page_token))
        })
        .await
    }

    /// Collects every page of a list. `page` gives a page's items and the token of the next.
    pub(crate) async fn all<T>(
        &mut self,
        mut page: impl AsyncFnMut(&mut Services, String) -> std::result::Result<(Vec<T>, String), Status>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        let mut token = String::new();
        loop {
            let (more, next) = self.call(async |services| page(services, token.clone()).await).await?;
            items.extend(more);
            if next.is_empty() {
                return Ok(items);
            }
            token = next;
        }
    }
}
