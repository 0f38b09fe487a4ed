//! Reads a request for a sync, which is a run of one step that merges newer commits into an earlier run's
//! branch.

use remuda_common::content::Commits;
use remuda_common::git::is_branch_name;
use remuda_common::limits::CHECKS;
use remuda_proto::v1 as pb;

use super::error::{invalid, malformed};
use super::plan::STEP_WEIGHT;
use super::{Submission, Submissions, SubmitError};
use crate::access::Caller;
use crate::model::{
    Check, Options, Purpose, RunImage, RunStatus, StepSpec, StepState, StepStatus, SyncOrigin, Task,
};

impl Submissions {
    /// Names the syncs of the run that `source` names, which may itself be one of them.
    pub(super) async fn sync_key(
        &self,
        caller: &Caller,
        source: &pb::SyncSource,
    ) -> Result<String, SubmitError> {
        let named = caller.visible_run(&self.store, &source.run_id).await?.spec;
        Ok(named.sync().map_or_else(|| format!("sync {}", named.id), |sync| sync.key.clone()))
    }
}

impl Submission<'_> {
    pub(super) async fn read_sync(
        &mut self,
        caller: &Caller,
        source: pb::SyncSource,
        key: String,
        request: &pb::RunOptions,
    ) -> Result<(), SubmitError> {
        let earlier = self.run_to_sync(caller, &source.run_id, &key).await?;
        if !is_branch_name(&source.onto_name) {
            return Err(invalid("sync.onto_name", "must be a name that a branch could have"));
        }
        let onto = Commits::try_from(source.onto.unwrap_or_default())
            .map_err(|error| malformed(error.within("sync.onto")))?;
        if let Some(blob) = onto.bundle.blob() {
            self.stored_blob("sync.onto.bundle", blob.clone().into()).await?;
        }
        let branch = earlier.spec.git().map(|git| git.branch.as_str()).unwrap_or_default();
        let title = format!("Merge {} into {branch}", source.onto_name);
        let task = format!(
            "The work on this branch, \"{}\", was finished before `{}` moved on. That is now being merged in. \
             Resolve any conflicts so that the intent of both sides survives, and mend whatever the merge \
             breaks. Change nothing else.",
            earlier.spec.title, source.onto_name
        );
        let step = StepSpec {
            id: "sync".to_owned(),
            title: title.clone(),
            text: self.keep(task).await?,
            checks: self.checks_of(&earlier),
            ..StepSpec::default()
        };
        let plan_name = earlier.spec.plan_name();
        let origin = SyncOrigin { key, onto: onto.tip.clone(), onto_name: source.onto_name, plan_name };
        self.image.steps.push((step, StepState { saved: Some(onto), ..StepState::default() }));
        if !self.image.state.budget.is_set() {
            self.image.state.budget = earlier.state.budget.less(earlier.state.spent);
            self.image.state.is_budget_hard |= earlier.state.is_budget_hard;
        }
        let spec = &mut self.image.spec;
        spec.title = title;
        spec.purpose = Purpose::Sync(origin);
        spec.previous = Some(earlier.spec.id);
        spec.options = options_after(earlier.spec.options, std::mem::take(&mut spec.options), request);
        Ok(())
    }

    /// The named run's latest sync, or else the run itself. So all of them share one budget.
    async fn run_to_sync(&self, caller: &Caller, id: &str, key: &str) -> Result<RunImage, SubmitError> {
        let (store, project) = (&self.service.store, &self.image.spec.project);
        let named = caller.visible_run(&self.service.store, id).await?;
        if named.spec.project != *project || named.spec.git().is_none() {
            return Err(invalid(
                "sync.run_id",
                format!("must be a run of project `{project}` that has a branch"),
            ));
        }
        let earlier = store.latest_run_of_plan(project, key).await?.unwrap_or(named);
        let (id, status) = (&earlier.spec.id, earlier.state.status);
        if status == RunStatus::Running || (earlier.spec.sync().is_some() && !status.has_ended()) {
            return Err(SubmitError::WrongState(format!(
                "run {id} is still working on this branch; follow it with `remuda watch {id}`, or cancel it"
            )));
        }
        Ok(store.image(earlier).await?)
    }

    /// What the earlier run's finished steps were held to, as far as one step can hold it.
    fn checks_of(&mut self, earlier: &RunImage) -> Vec<Check> {
        let was_met = |(step, state): &&(StepSpec, StepState)| match step.task {
            Task::Work => state.status == StepStatus::Done || earlier.spec.sync().is_some(),
            _ => step.task == Task::FinalCheck && state.status == StepStatus::Done,
        };
        let mut kept = StepSpec::default();
        // The latest steps' checks are the likeliest to hold still.
        for check in earlier.steps.iter().filter(was_met).flat_map(|(step, _)| &step.checks).rev() {
            if kept.checks.len() == CHECKS || kept.weight() > STEP_WEIGHT {
                self.warn(format!(
                    "the run had too many checks to repeat, so the last {} are",
                    kept.checks.len()
                ));
                break;
            }
            if !kept.checks.contains(check) && !earlier.state.lapsed_checks.contains(check) {
                kept.checks.push(check.clone());
            }
        }
        kept.checks.reverse();
        kept.checks
    }
}

/// The earlier run's options, with whatever the request itself gives.
fn options_after(earlier: Options, new: Options, request: &pb::RunOptions) -> Options {
    let (pool, members) = match request.providers.is_empty() {
        true => (earlier.pool.clone(), earlier.members.clone()),
        false => (new.pool, new.members),
    };
    let mut workspace = earlier.workspace.clone();
    workspace.env.extend(request.workspace.iter().flat_map(|asked| asked.env.clone()));
    workspace.pass_env.extend(new.workspace.pass_env);
    Options {
        members: members.into_iter().filter(|(name, _)| pool.contains(name)).collect(),
        pool,
        checks: if request.checks.is_empty() { earlier.checks.clone() } else { new.checks },
        attempts: if request.attempts == 0 { earlier.attempts } else { new.attempts },
        protect: if request.protect.is_empty() { earlier.protect.clone() } else { new.protect },
        sandbox: earlier.sandbox || new.sandbox,
        system: new.system.or(earlier.system.clone()),
        workspace,
        // It is among the step's checks, where an agent can mend it.
        final_check: None,
        push: false,
        review: None,
        require_passing_base: false,
        ..earlier
    }
}
