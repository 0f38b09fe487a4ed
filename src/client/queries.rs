//! The calls that several commands make.

use remuda_common::wire::{SANDBOX, STEERING, SYSTEMS, TEAMS};
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;
use tonic::Status;

use super::{Client, Services};
use crate::exit::{Failure, Result};

const RUN_ID_CHARS: usize = 14;
/// A prefix is looked for among this many of the latest runs.
const RUNS_SEARCHED: u32 = 200;

impl Client {
    pub(crate) async fn submit(&mut self, request: &pb::SubmitRunRequest) -> Result<pb::SubmitRunResponse> {
        let options = request.options.as_ref();
        if options.is_some_and(|options| options.sandbox) {
            self.require(SANDBOX, "sandbox").await?;
        }
        if options.is_some_and(|options| options.ask) {
            self.require(STEERING, "--ask").await?;
        }
        if options.is_some_and(|options| !options.system.is_empty()) {
            self.require(SYSTEMS, "--os").await?;
        }
        if !request.batch.is_empty() {
            self.require(TEAMS, "--batch").await?;
        }
        if let Some(Source::Plan(plan)) = &request.source
            && String::from_utf8_lossy(&plan.markdown).to_lowercase().contains("[sign-off]")
        {
            self.require(STEERING, "[sign-off]").await?;
        }
        self.ask(async |c| c.client.submit_run(request.clone()).await).await
    }

    pub(crate) async fn has_capability(&mut self, capability: &str) -> Result<bool> {
        let info = self.call(async |c| c.clone().server_info().await).await?;
        Ok(info.capabilities.iter().any(|name| name == capability))
    }

    /// Refuses to go on with a controller that would ignore `feature`, and do the work without it.
    pub(crate) async fn require(&mut self, capability: &str, feature: &str) -> Result<()> {
        if self.has_capability(capability).await? {
            return Ok(());
        }
        Err(Failure::usage(format!("the controller is of a release that has no {feature}; upgrade it")))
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

    /// The newest `limit` runs of the project that pass `filter` and are `wanted`. An older controller ignores
    /// parts of a filter, so `wanted` must say the same.
    pub(crate) async fn find_runs(
        &mut self,
        filter: pb::ListRunsRequest,
        limit: usize,
        wanted: impl Fn(&pb::Run) -> bool,
    ) -> Result<Vec<pb::Run>> {
        let mut request =
            pb::ListRunsRequest { project: self.project.clone(), page_size: RUNS_SEARCHED, ..filter };
        let mut found = Vec::new();
        loop {
            let page = self.ask(async |c| c.client.list_runs(request.clone()).await).await?;
            found.extend(page.runs.into_iter().filter(&wanted).take(limit - found.len()));
            if found.len() == limit || page.next_page_token.is_empty() {
                return Ok(found);
            }
            request.page_token = page.next_page_token;
        }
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
