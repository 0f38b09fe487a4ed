//! Builds the commit that a run starts from, with the work of the plan's earlier run if it goes on from one.

use std::path::{Path, PathBuf};

use remuda_common::content::sha256;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use super::history::download_history;
use crate::args::WorkArgs;
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::git::{Overlay, Repository};
use crate::output;

const DIRTY_FILES_NAMED: usize = 3;

pub(super) struct Start<'a> {
    pub repository: &'a Repository,
    /// The user's own commit.
    pub source: &'a str,
    pub args: &'a WorkArgs,
    /// What the controller said of the plan. Empty for work that is not a plan.
    pub parsed: &'a pb::ParsePlanResponse,
}

pub(super) struct Base {
    pub commit: String,
    /// The earlier run whose work the commit holds.
    pub continues: Option<String>,
}

impl Start<'_> {
    /// The user's commit with the plan and the includes on top and, when the plan was run before, that
    /// run's work too.
    pub(super) async fn base(&self, client: &mut Client, request: &mut pb::SubmitRunRequest) -> Result<Base> {
        let Self { repository, source, .. } = *self;
        let workspace = request.options.as_ref().and_then(|options| options.workspace.clone());
        let mut overlay = self.overlay(workspace.unwrap_or_default())?;
        // `init` and `sync` have no --include.
        let can_include = !matches!(request.source, Some(Source::BaseOnly(_) | Source::Sync(_)));
        let mut plan = match &mut request.source {
            Some(Source::Plan(plan)) => Some(plan),
            _ => None,
        };
        overlay.plan = plan.as_ref().map(|plan| plan.repository_path.clone()).filter(|path| !path.is_empty());
        warn_of_uncommitted_changes(&repository.left_behind(&overlay)?, can_include);

        let earlier = match &mut plan {
            Some(plan) if !plan.fresh => self.run_to_build_on(client, plan).await?,
            _ => None,
        };
        let Some((earlier, plan)) = earlier.zip(plan) else {
            return Ok(Base { commit: repository.with_overlay(source, &overlay)?, continues: None });
        };
        download_history(client, repository, &earlier).await.map_err(|mut failure| {
            failure.message = format!(
                "cannot get the work of run {} to go on from: {}; --fresh starts over",
                earlier.id, failure.message
            );
            failure
        })?;
        let head = repository.with_own_commits(&earlier.head, &earlier.branch);
        let start = repository.combine(&head, source, overlay.plan.as_deref())?.unwrap_or_else(|| {
            let why = format!("your new commits conflict with run {}'s work", earlier.id);
            output::note(format_args!("warning: {why}, so they are left out; `remuda sync {}` merges them in, and --fresh starts over", earlier.id));
            head
        });
        overlay.includes = repository.new_among(&overlay, &start)?;
        // The branch's copy of an unedited plan has its boxes ticked.
        if sha256(&plan.markdown) == earlier.plan_sha256 {
            overlay.plan = None;
        }
        Ok(Base { commit: repository.with_overlay(&start, &overlay)?, continues: Some(earlier.id) })
    }

    fn overlay(&self, workspace: pb::WorkspaceSettings) -> Result<Overlay> {
        let never = [workspace.copy, workspace.cache].concat();
        let include = |path: &PathBuf| {
            let refuse = |why: &str| Err(Failure::usage(format!("--include {} {why}", path.display())));
            let exists = path.symlink_metadata().is_ok();
            let inside = if exists { self.repository.relative(path) } else { None };
            match inside {
                None => refuse("is not a path in the repository"),
                Some(inside) if never.iter().any(|kept| Path::new(&inside).starts_with(kept)) => {
                    refuse("is under `copy` or `cache`, which are never committed")
                }
                Some(inside) => Ok(inside),
            }
        };
        let includes = self.args.include.iter().map(include).collect::<Result<_>>()?;
        Ok(Overlay { plan: None, includes, never })
    }

    /// The earlier run whose commits belong in the base. When the plan must start over instead, it is
    /// marked as fresh.
    async fn run_to_build_on(
        &self,
        client: &mut Client,
        plan: &mut pb::PlanSource,
    ) -> Result<Option<pb::Run>> {
        let (earlier, starts_over) = match self.parsed.succession() {
            pb::Succession::Unspecified => self.ask_older_controller(client, plan).await?,
            decision => (self.parsed.earlier_run.clone(), decision == pb::Succession::Fresh),
        };
        let Some(run) = earlier else { return Ok(None) };
        plan.fresh = starts_over || self.has_left_behind(&run, plan);
        // One that is running may move its head at any moment, so the controller goes on from it instead.
        let can_be_built_on = run.state() != pb::RunState::Running && !run.head.is_empty();
        Ok((can_be_built_on && !plan.fresh).then_some(run))
    }

    /// Whether the user asks for more than a succeeded run did, from a commit that does not descend from
    /// the one that the run began at. Only the clone can tell, so the controller cannot decide this.
    fn has_left_behind(&self, run: &pb::Run, plan: &pb::PlanSource) -> bool {
        // An unchanged plan is simply done, wherever its commits have been squashed or rebased to since.
        let asks_for_more = sha256(&plan.markdown) != run.plan_sha256
            || self.args.branch.as_ref().is_some_and(|branch| *branch != run.branch);
        run.state() == pb::RunState::Succeeded
            && asks_for_more
            && !self.repository.is_ancestor(&run.source_commit, self.source)
    }

    /// The plan's latest run, and whether the plan starts over, on a controller whose `ParsePlan` says
    /// neither. Such a controller starts over when that run has ended under another title.
    async fn ask_older_controller(
        &self,
        client: &mut Client,
        plan: &pb::PlanSource,
    ) -> Result<(Option<pb::Run>, bool)> {
        let mut project = client.project.clone();
        if project.is_empty() {
            project = client.call(async |c| c.clone().server_info().await).await?.default_project;
        }
        let latest =
            pb::ListRunsRequest { project, plan_key: plan.key.clone(), page_size: 1, ..Default::default() };
        let run = client.runs(latest).await?.pop();
        let starts_over =
            run.as_ref().is_some_and(|run| run.end_time.is_some() && run.title != self.parsed.title);
        Ok((run, starts_over))
    }
}

fn warn_of_uncommitted_changes(paths: &[String], can_include: bool) {
    if paths.is_empty() {
        return;
    }
    let (named, rest) = paths.split_at(paths.len().min(DIRTY_FILES_NAMED));
    let named = output::harmless(&named.join(", "));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    let (viewers, remedy) = if can_include { ("steps", ", or use --include") } else { ("checks", "") };
    output::note(format_args!(
        "warning: the {viewers} will not see your uncommitted changes to {named}{more}; commit them{remedy}"
    ));
}
