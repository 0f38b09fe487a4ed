//! Finds the runs that a `ListRuns` request asks for.

use remuda_proto::v1 as pb;
use tonic::Status;

use super::Api;
use super::paging::{PageBytes, PageSize, page_number};
use crate::access::Caller;
use crate::bad_request::invalid;
use crate::store::RunFilter;
use crate::view;

/// No column holds a run's state or title, so runs are read and then judged. One call reads at most this many.
const RUNS_SEARCHED: usize = 2000;

impl Api {
    pub(super) async fn find_runs(
        &self,
        caller: &Caller,
        request: pb::ListRunsRequest,
    ) -> Result<pb::ListRunsResponse, Status> {
        let is_unfinished = |state| matches!(state, pb::RunState::Running | pb::RunState::Paused);
        let only_unfinished =
            request.unfinished || (!request.states.is_empty() && request.states().all(is_unfinished));
        let filter = match (request.plan_key.as_str(), only_unfinished) {
            ("", false) => RunFilter::All,
            ("", true) => RunFilter::Open,
            (key, _) => RunFilter::PlanKey(key),
        };
        let search = request.search.to_lowercase();
        let is_wanted = |run: &pb::Run| {
            caller.sees(&run.project)
                && (!only_unfinished || is_unfinished(run.state()))
                && (request.states.is_empty() || request.states.contains(&run.state))
                && (request.batch.is_empty() || run.batch == request.batch)
                && request.metadata.iter().all(|(key, value)| run.metadata.get(key) == Some(value))
                && search.split_whitespace().all(|word| mentions(run, word))
        };

        let project = caller.project_filter(&request.project)?;
        let size = PageSize::RUNS.given(request.page_size);
        let mut before = page_number(&request.page_token, u64::MAX)?;
        let mut runs = Vec::new();
        let mut bytes = PageBytes::default();
        let mut searched = 0;
        'pages: while searched < RUNS_SEARCHED {
            let found = self.store.runs(&filter, &project, before, size + 1).await?;
            for summary in &found {
                let run = view::run(&summary.spec, &summary.state);
                if is_wanted(&run) {
                    let has_room = runs.len() < size && bytes.admit(&run);
                    if !has_room {
                        break 'pages;
                    }
                    runs.push(run);
                }
                before = summary.serial;
            }
            // The runs of a project that is no longer declared can still be listed.
            if found.is_empty()
                && request.page_token.is_empty()
                && searched == 0
                && !request.project.is_empty()
            {
                self.config.check_project(&project).map_err(|problem| invalid("project", problem))?;
            }
            if found.len() <= size {
                return Ok(pb::ListRunsResponse { runs, next_page_token: String::new() });
            }
            searched += found.len();
        }
        Ok(pb::ListRunsResponse { runs, next_page_token: before.to_string() })
    }
}

/// `word` is in lower case.
fn mentions(run: &pb::Run, word: &str) -> bool {
    let metadata = run.metadata.iter().map(|(name, value)| format!("{name}={value}"));
    let mut texts = [&run.title, &run.id, &run.branch, &run.batch].into_iter().cloned().chain(metadata);
    texts.any(|text| text.to_lowercase().contains(word))
}
