//! Chooses a branch for a plan's run that no other plan has.

use remuda_proto::v1 as pb;
use tokio::sync::MutexGuard;

use super::{Submissions, SubmitError};
use crate::model::{Place, PlanOrigin, RunSpec};
use crate::store::RunSummary;

/// What a request says about its branch.
#[derive(Default)]
pub(super) struct BranchRequest {
    is_named: bool,
    /// Those that the submitter has found to be somebody else's.
    taken: Vec<String>,
}

impl BranchRequest {
    pub(super) fn of(repository: Option<&pb::Repository>) -> Self {
        repository.map_or_else(Self::default, |repository| Self {
            is_named: !repository.branch.is_empty(),
            taken: repository.taken_branches.clone(),
        })
    }
}

impl Submissions {
    /// Settles the branch of a plan's run. Hold the guard until the run is stored, so that the
    /// repository's next plan finds it.
    pub(super) async fn claim_branch(
        &self,
        spec: &mut RunSpec,
        request: BranchRequest,
    ) -> Result<Option<MutexGuard<'_, ()>>, SubmitError> {
        let (Some(plan), Some(git)) = (spec.plan(), spec.git()) else { return Ok(None) };
        let guard = self.repositories.lock(&spec.project, Some(&git.key)).await;
        if request.is_named {
            self.refuse_if_in_use(spec, plan, &git.branch).await?;
            return Ok(guard);
        }
        let branch = match self.earlier_branch(spec, plan).await? {
            Some(branch) => branch,
            None => self.free_branch(spec, plan, &request.taken).await?,
        };
        if let Place::Git(git) = &mut spec.place {
            git.branch = branch;
        }
        Ok(guard)
    }

    /// Refuses a branch that another plan's unfinished run has. An ended run's branch may have been merged
    /// and deleted since, which only a clone can tell.
    async fn refuse_if_in_use(
        &self,
        spec: &RunSpec,
        plan: &PlanOrigin,
        branch: &str,
    ) -> Result<(), SubmitError> {
        match self.holder(spec, branch).await? {
            Some(run) if !run.state.status.has_ended() && is_of_another_plan(&run, plan) => {
                Err(SubmitError::WrongState(format!(
                    "branch {branch} belongs to another plan, whose run {} has not ended; \
                     choose another --branch, or leave it out",
                    run.spec.id
                )))
            }
            _ => Ok(()),
        }
    }

    /// The default branch that the plan had last time, unless another plan has had it since.
    async fn earlier_branch(&self, spec: &RunSpec, plan: &PlanOrigin) -> Result<Option<String>, SubmitError> {
        let Some(key) = &plan.key else { return Ok(None) };
        let Some(earlier) = self.store.latest_run_of_plan(&spec.project, key).await? else {
            return Ok(None);
        };
        let (Some(theirs), Some(git)) = (earlier.spec.plan(), earlier.spec.git()) else { return Ok(None) };
        if !theirs.identity().may_get(&git.branch) {
            return Ok(None);
        }
        let is_lost = earlier.state.status.has_ended()
            && self.holder(spec, &git.branch).await?.is_some_and(|run| stands_in_the_way(&run, plan));
        Ok((!is_lost).then(|| git.branch.clone()))
    }

    async fn free_branch(
        &self,
        spec: &RunSpec,
        plan: &PlanOrigin,
        taken: &[String],
    ) -> Result<String, SubmitError> {
        for branch in plan.identity().branches().into_iter().filter(|branch| !taken.contains(branch)) {
            if !self.holder(spec, &branch).await?.is_some_and(|run| stands_in_the_way(&run, plan)) {
                return Ok(branch);
            }
        }
        Ok(format!("{}-{}", plan.identity().hashed_branch(), spec.id))
    }

    /// The latest run of any plan on that branch of `spec`'s repository.
    async fn holder(&self, spec: &RunSpec, branch: &str) -> Result<Option<RunSummary>, SubmitError> {
        let Some(git) = spec.git() else { return Ok(None) };
        let runs = self.store.runs_on_branch(&spec.project, &git.key, branch).await?;
        Ok(runs.into_iter().find(|run| run.spec.plan().is_some()))
    }
}

fn has_same_key(run: &RunSummary, plan: &PlanOrigin) -> bool {
    plan.key.is_some() && run.spec.plan().is_some_and(|theirs| theirs.key == plan.key)
}

fn is_of_another_plan(run: &RunSummary, plan: &PlanOrigin) -> bool {
    !has_same_key(run, plan) && run.spec.plan_name() != Some(plan.identity().name())
}

/// One plan can also run twice at once: from two clones, or on two bases.
fn stands_in_the_way(run: &RunSummary, plan: &PlanOrigin) -> bool {
    is_of_another_plan(run, plan) || !run.state.status.has_ended() && !has_same_key(run, plan)
}
