//! Takes in a new run, by itself or after the earlier run of its plan. A refusal changes nothing.

use super::lifecycle::lifecycle_event;
use super::{Fleet, LocalCaller, Refusal, Run, Scheduler};
use crate::model::{
    BudgetTarget, Check, Event, EventKind, Purpose, RunId, RunImage, RunState, StepIndex, StepSpec,
    StepState, Task,
};
use crate::succession::{self, Differences, Earlier, Start, Succession};

/// A run of a plan that has been submitted before.
pub(crate) struct Resubmission {
    pub image: RunImage,
    /// The submitter asked to start over.
    pub fresh: bool,
    /// The run whose commits the submitter has already put in the base.
    pub continues: Option<RunId>,
    pub caller: Option<LocalCaller>,
}

/// What came of a resubmission that was not refused.
pub(crate) enum Resubmitted {
    /// The earlier run is the answer.
    Joined,
    Started,
    /// The earlier run has changed since it was read, so nothing was done. Read it and submit again.
    Outdated(Box<Resubmission>),
}

impl Scheduler {
    pub(crate) fn submit(&mut self, mut image: RunImage) -> Result<(), Refusal> {
        add_baseline(&mut image);
        self.check_admission(&image, 0)?;
        self.start_run(image);
        Ok(())
    }

    /// Decides how `new` follows the latest run of its plan, and carries that out. `earlier` is that run
    /// as it was read from the store, since memory holds neither ended runs nor any run's commits.
    pub(crate) fn submit_after(
        &mut self,
        earlier: RunImage,
        new: Resubmission,
    ) -> Result<Resubmitted, Refusal> {
        let id = earlier.spec.id.clone();
        let in_memory = self.run(&id);
        if in_memory.is_none() && !earlier.state.status.has_ended() {
            return Ok(Resubmitted::Outdated(Box::new(new)));
        }
        let state = in_memory.map_or(&earlier.state, |run| &run.state).clone();
        let is_working = in_memory.is_some_and(Run::is_working);
        let queued_steps = in_memory.map_or(0, |run| run.admitted_steps);
        let start = if new.continues.as_ref() == Some(&id) { Start::OwnBase } else { Start::EarlierHead };
        let digest_of = |image: &RunImage| image.spec.plan().map(|plan| plan.work_digest.clone());
        let differences = Differences {
            fresh: new.fresh,
            title: new.image.spec.title != earlier.spec.title,
            work: digest_of(&new.image) != digest_of(&earlier),
            commits: start == Start::OwnBase && new.image.state.head != state.head,
        };

        match succession::decide(Earlier::new(state.status, is_working), differences) {
            Succession::Refuse => {
                let remedy = format!("`remuda pause {id}` or `remuda cancel {id}` first");
                Err(Refusal::WrongState(format!("run {id} is still working on this plan; {remedy}")))
            }
            Succession::Join if state.status.has_ended() => Ok(Resubmitted::Joined),
            Succession::Join => self.join(&id, new).map(|()| Resubmitted::Joined),
            Succession::Fresh => self.submit_from(new.image, new.caller).map(|()| Resubmitted::Started),
            // These two copy from `earlier`, so it must be what the run now is.
            Succession::Link | Succession::Supersede { .. }
                if state.last_event != earlier.state.last_event =>
            {
                // This has the store catch up before the caller reads the run again.
                self.fleet.dirty.insert(id);
                Ok(Resubmitted::Outdated(Box::new(new)))
            }
            Succession::Link => {
                let image = linked(new.image, earlier, start);
                self.submit_from(image, new.caller).map(|()| Resubmitted::Started)
            }
            Succession::Supersede { starts_over } => {
                let mut image = new.image;
                if !starts_over {
                    carry_budget(&mut image.state, &state);
                    image = linked(image, earlier, start);
                }
                add_baseline(&mut image);
                self.check_admission(&image, queued_steps)?;
                self.cancel(&id, &image.spec.actor, "its plan was run again with changes");
                // It has no attempt to wait for, so this ends it before the new run begins.
                self.with_run(&id, Fleet::advance_run);
                let new_id = image.spec.id.clone();
                self.start_run(image);
                self.set_caller(&new_id, new.caller);
                Ok(Resubmitted::Started)
            }
        }
    }

    /// As [`Self::submit`], for a run that may have a local caller's environment.
    pub(crate) fn submit_from(
        &mut self,
        image: RunImage,
        caller: Option<LocalCaller>,
    ) -> Result<(), Refusal> {
        let id = image.spec.id.clone();
        self.submit(image)?;
        self.set_caller(&id, caller);
        Ok(())
    }

    /// Resumes a run under the deadline and the budget of the request that joins it.
    fn join(&mut self, id: &RunId, new: Resubmission) -> Result<(), Refusal> {
        let RunImage { spec, state, .. } = new.image;
        self.set_stop_conditions(id, state.fail_on_budget, state.deadline)?;
        self.set_caller(id, new.caller);
        if state.budget.is_set() || state.is_budget_hard {
            let earlier = self.run(id).map(|run| run.state.budget).unwrap_or_default();
            let cap = if state.budget.is_set() { state.budget } else { earlier };
            let is_hard = state.is_budget_hard.then_some(true);
            self.set_budget_and_hardness(&BudgetTarget::Run(id.clone()), cap, is_hard, &spec.actor)?;
        }
        self.resume(id, &spec.actor)
    }

    /// `freed_steps` are those of a run that will be cancelled to make way for this one.
    fn check_admission(&self, image: &RunImage, freed_steps: usize) -> Result<(), Refusal> {
        let (id, project) = (&image.spec.id, &image.spec.project);
        let limit = self.fleet.policy.max_queued_steps;
        let queued = self.fleet.queued_steps.get(project).copied().unwrap_or(0);
        if queued.saturating_sub(freed_steps) + image.steps.len() > limit {
            let fix = match image.steps.len() {
                steps if steps > limit => {
                    format!("this run alone has {steps}, so split it or raise `max_queued_steps`")
                }
                _ => "wait, or raise `max_queued_steps`".to_owned(),
            };
            return Err(Refusal::Full(format!(
                "project `{project}` may have {limit} steps in unfinished runs; {fix}"
            )));
        }
        if self.runs.contains_key(id) {
            return Err(Refusal::Taken(format!("run {id} exists; submit again")));
        }
        Ok(())
    }

    fn start_run(&mut self, image: RunImage) {
        let mut run = Run::submitted(image);
        let event = Event { actor: run.spec.actor.clone(), ..lifecycle_event(&run, EventKind::AgentInvoked) };
        self.fleet.emit_for(&mut run, event);
        self.adopt(run);
    }
}

/// To its submitter, a run that supersedes another is the same run going on, so its cap does not start again.
fn carry_budget(new: &mut RunState, earlier: &RunState) {
    let cap = if new.budget.is_set() { new.budget } else { earlier.budget };
    new.budget = cap.less(earlier.spent);
    new.is_budget_hard |= earlier.is_budget_hard;
}

/// Steps that were done in a repository are not done outside one, nor the other way round.
fn linked(mut image: RunImage, earlier: RunImage, start: Start) -> RunImage {
    if image.spec.git().is_some() == earlier.spec.git().is_some() {
        succession::link(&mut image, earlier, start);
    }
    image
}

/// Puts a step before all others that finds the base of a URL and tries the project's checks on it.
fn add_baseline(image: &mut RunImage) {
    let has_work = image.steps.iter().any(|(_, state)| !state.status.is_finished());
    let project_checks = image.spec.options.checks.iter().cloned().map(Check::Command);
    let checks: Vec<_> = match &image.spec.purpose {
        Purpose::Plan(plan) if has_work => project_checks.chain(plan.validation.iter().cloned()).collect(),
        Purpose::Base => project_checks.collect(),
        // A later step may have outdated an earlier one's check, and no agent must be sent to mend that.
        Purpose::Sync(_) => image.steps.iter().flat_map(|(step, _)| step.checks.clone()).collect(),
        // A lone step's checks are about that step, so they say nothing on the base.
        Purpose::Plan(_) | Purpose::Step { .. } | Purpose::Review | Purpose::Draft => Vec::new(),
    };
    let title = match image.spec.git() {
        Some(_) if !checks.is_empty() => "Try the checks on the base",
        Some(_) if image.spec.purpose == Purpose::Base => "Try the set-up on the base",
        Some(_) if image.state.head.is_empty() => "Fetch the base",
        _ => return,
    };
    let index = StepIndex(image.steps.len());
    for (root, _) in image.steps.iter_mut().filter(|(step, _)| step.after.is_empty()) {
        root.after.push(index);
    }
    let step = StepSpec {
        id: "@base".to_owned(),
        title: title.to_owned(),
        task: Task::Baseline,
        checks,
        ..StepSpec::default()
    };
    image.steps.push((step, StepState::default()));
}
