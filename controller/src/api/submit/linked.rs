//! Going on from an earlier run. One that has ended is final, so the new one is linked to it.

use std::collections::HashMap;

use remuda_proto::v1 as pb;
use tonic::Status;

use crate::access::Caller;
use crate::api::Api;
use crate::model::{Origin, Place, RunSpec, RunState, RunStatus, StepSpec, StepState, StepStatus, Task};
use crate::scheduler::{BudgetTarget, LocalCaller, Refusal, Run, RunImage};
use crate::store::RunSummary;
use crate::view;

/// What a person asks for a step that did not finish.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::api) enum Amendment {
    Retry,
    Skip,
}

impl Amendment {
    /// Stored with the linked run, to tell a repeat of the request.
    fn request_digest(self, step: &str) -> String {
        match self {
            Self::Retry => format!("Retry {step}"),
            Self::Skip => format!("Skip {step}"),
        }
    }
}

/// What became of a plan's last run when the plan was submitted again.
#[derive(PartialEq)]
enum Fate {
    HadEnded,
    Joined,
    Superseded,
}

/// Where a linked run starts.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    /// At its own base, which already holds the earlier run's commits.
    OwnBase,
    EarlierHead,
}

/// What a step keeps from its life in the earlier run. `fresh` is what it would be without one.
fn carried(earlier: &StepState, fresh: &StepState) -> StepState {
    // A box that someone has unticked since is theirs to have done again.
    let was_only_ticked =
        earlier.status == StepStatus::Done && earlier.attempts.is_empty() && !earlier.carried;
    if earlier.status.is_finished() && !was_only_ticked {
        return StepState {
            attempts: Vec::new(),
            carried: earlier.status == StepStatus::Done,
            ..earlier.clone()
        };
    }
    if fresh.status.is_finished() {
        return fresh.clone();
    }
    let session = earlier.session.clone().filter(|session| session.required || earlier.saved.is_some());
    StepState { session, saved: earlier.saved.clone(), approved: earlier.approved, ..fresh.clone() }
}

impl Api {
    /// For a plan with a key: the run that it joins, or else `image` linked to the one before it.
    pub(super) async fn join_or_link(
        &self,
        caller: &Caller,
        image: &mut RunImage,
        fresh: bool,
        continues: &str,
        guest: Option<LocalCaller>,
    ) -> Result<Option<pb::Run>, Status> {
        let Some(plan) = image.spec.plan() else { return Ok(None) };
        let Some(key) = &plan.key else { return Ok(None) };
        let Some(earlier) = self.store.latest_run_of_plan(&image.spec.project, key).await? else {
            return Ok(None);
        };
        // Another plan under the same key may well share a step's words, and means other work by them.
        let fresh = fresh || (earlier.state.status.has_ended() && earlier.spec.title != image.spec.title);
        let same = !fresh && earlier.spec.plan().is_some_and(|theirs| theirs.work_digest == plan.work_digest);
        let start = if *earlier.spec.id == *continues { Start::OwnBase } else { Start::EarlierHead };
        let has_new_commits = start == Start::OwnBase && image.state.head != earlier.state.head;
        let (id, actor, terms) = (earlier.spec.id.clone(), caller.name().to_owned(), image.state.clone());
        let fate = self.engine.call(move |term| {
            let scheduler = &mut term.scheduler;
            let Some(run) = scheduler.run(&id).filter(|run| !run.state.status.has_ended()) else {
                return Ok(Fate::HadEnded);
            };
            let is_working = !run.running.is_empty();
            if same && (is_working || !has_new_commits) {
                scheduler.set_caller(&id, guest);
                scheduler.set_terms(&id, terms.fail_on_budget, terms.deadline)?;
                if terms.budget.is_set() {
                    scheduler.set_budget(&BudgetTarget::Run(id.clone()), terms.budget, &actor)?;
                }
                return scheduler.resume(&id, &actor).map(|()| Fate::Joined);
            }
            if is_working {
                let remedy = format!("`remuda pause {id}` or `remuda cancel {id}` first");
                return Err(Refusal::WrongState(format!("run {id} is still working on this plan; {remedy}")));
            }
            scheduler.cancel(&id, &actor, "its plan was run again with changes");
            Ok(Fate::Superseded)
        });
        let fate = fate.await??;
        let earlier = self.visible_run(caller, &earlier.spec.id).await?;
        if fate == Fate::Joined || (same && earlier.state.status == RunStatus::Succeeded) {
            return Ok(Some(view::run(&earlier.spec, &earlier.state)));
        }
        if fate == Fate::Superseded && !fresh {
            // To its submitter this is the same run going on, so its cap must not start again.
            let given = Some(image.state.budget).filter(|given| given.is_set());
            image.state.budget = given.unwrap_or(earlier.state.budget).less(earlier.state.spent);
        }
        if !fresh && earlier.spec.git().is_some() == image.spec.git().is_some() {
            link(image, self.ended_image(earlier).await?, start);
        }
        Ok(None)
    }

    /// Its steps no longer change, though a lost attempt's charge still may.
    async fn ended_image(&self, run: RunSummary) -> Result<RunImage, Status> {
        let mut image = self.store.image(run).await?;
        // Work that clashed with the head is no place to start from.
        let stored = Run::stored(RunImage { history: Vec::new(), ..image.clone() });
        for (index, (_, state)) in image.steps.iter_mut().enumerate() {
            state.saved = stored.work_to_resume(index).cloned();
        }
        Ok(image)
    }

    /// Retries or skips a step of a run that has ended, in a linked run.
    pub(in crate::api) async fn go_on_from(
        &self,
        caller: &Caller,
        id: &str,
        step: &str,
        amendment: Amendment,
        guest: Option<LocalCaller>,
    ) -> Result<pb::Run, Status> {
        let ended = self.visible_run(caller, id).await?;
        let (project, plan_key) = (ended.spec.project.clone(), ended.spec.series_key().map(str::to_owned));
        let key = format!("after {id}");
        let _plan = self.names.lock(&project, plan_key.as_deref()).await;
        let _request = self.idempotency_keys.lock(&project, Some(&key)).await;
        let request_digest = amendment.request_digest(step);
        let later = match &plan_key {
            Some(plan_key) => self.store.latest_run_of_plan(&project, plan_key).await?,
            None => self.store.run_with_key(&project, &key).await?,
        };
        match later.filter(|later| later.spec.id != ended.spec.id) {
            Some(later) if later.spec.request_digest == request_digest => {
                return Ok(view::run(&later.spec, &later.state));
            }
            Some(later) => {
                return Err(Status::failed_precondition(format!(
                    "run {} has gone on from this one; steer that",
                    later.spec.id
                )));
            }
            None => {}
        }

        let earlier = self.ended_image(ended).await?;
        let (amended, state) = earlier.steps.iter().find(|(spec, _)| spec.id == step).ok_or_else(|| {
            Status::not_found(format!("run {id} has no such step; `remuda status {id}` lists them"))
        })?;
        if state.status.is_finished() {
            return Err(Status::failed_precondition(format!("step {step} is {}", state.status.name())));
        }
        let (new_id, created) = self.new_run_id();
        let mut spec = RunSpec {
            id: new_id,
            created,
            idempotency_key: plan_key.is_none().then_some(key),
            request_digest,
            actor: caller.name().to_owned(),
            ..earlier.spec.clone()
        };
        match &amended.task {
            _ if amendment == Amendment::Retry => {}
            Task::Baseline => spec.options.require_passing_base = false,
            Task::FinalCheck => spec.options.final_check = None,
            Task::Push => spec.options.push = false,
            task if task.is_review() => spec.options.review = None,
            _ => {}
        }
        let skipped = (amendment == Amendment::Skip).then_some(step);
        let steps = submitted_steps(&earlier, skipped, caller.name());
        // The budget is for the work as a whole, so the linked run gets what is left of it.
        let state = RunState {
            budget: earlier.state.budget.less(earlier.state.spent),
            fail_on_budget: earlier.state.fail_on_budget,
            base: earlier.state.base.clone(),
            ..RunState::default()
        };
        let mut image = RunImage { spec, state, steps, ..RunImage::default() };
        link(&mut image, earlier, Start::EarlierHead);
        if skipped == Some("@base") {
            // Skipping the trial on the base also waives what it found missing.
            image.spec.shell = None;
        }
        self.start(image, guest).await
    }
}

/// The submitter's own steps of `earlier`, as they would be if submitted now with one perhaps `skipped`.
fn submitted_steps(earlier: &RunImage, skipped: Option<&str>, actor: &str) -> Vec<(StepSpec, StepState)> {
    let count = earlier.steps.iter().take_while(|(spec, _)| spec.task.is_submitted()).count();
    let renewed = earlier.steps[..count].iter().map(|(spec, state)| {
        let mut spec = spec.clone();
        spec.after.retain(|&index| index < count);
        let (status, reason) = match state.status {
            _ if skipped == Some(&spec.id) => (StepStatus::Skipped, format!("skipped by {actor}")),
            StepStatus::Done => (StepStatus::Done, state.reason.clone()),
            _ => (StepStatus::Pending, String::new()),
        };
        (spec, StepState { status, reason, budget: state.budget, ..StepState::default() })
    });
    renewed.collect()
}

/// Gives `image` the finished steps of `earlier` and, unless its own base already holds them, their commits.
fn link(image: &mut RunImage, earlier: RunImage, start: Start) {
    image.spec.previous = Some(earlier.spec.id.clone());
    let own = earlier.steps.iter().filter(|(spec, _)| spec.task.is_submitted());
    let states: HashMap<_, _> = own.map(|(spec, state)| (&spec.fingerprint, state)).collect();
    for (spec, state) in &mut image.steps {
        if let Some(earlier) = states.get(&spec.fingerprint) {
            *state = carried(earlier, state);
        }
    }
    let (Place::Git(git), Some(theirs)) = (&mut image.spec.place, earlier.spec.git()) else { return };
    image.state.pushed = earlier.state.pushed.filter(|_| git.branch == theirs.branch);
    if start == Start::EarlierHead && !earlier.state.head.is_empty() {
        git.key.clone_from(&theirs.key);
        git.origin.clone_from(&theirs.origin);
        git.source_commit.clone_from(&theirs.source_commit);
        if git.origin == Origin::Bundle {
            // Only the earlier bundle is at hand, and it holds what the earlier description names.
            git.description.clone_from(&theirs.description);
            git.submodule_bundles.clone_from(&theirs.submodule_bundles);
        }
        image.state.base = earlier.state.base;
        image.state.head = earlier.state.head;
        image.history = earlier.history;
        // The earlier bundle holds only what the earlier review compared against.
        if let Some(review) = image.spec.options.review.as_mut().filter(|_| git.origin == Origin::Bundle) {
            review.against_commit = earlier.spec.options.review.and_then(|theirs| theirs.against_commit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amendment_keeps_the_digest_of_the_first_release() {
        assert_eq!(Amendment::Retry.request_digest("0.1"), "Retry 0.1");
        assert_eq!(Amendment::Skip.request_digest("@base"), "Skip @base");
    }
}
