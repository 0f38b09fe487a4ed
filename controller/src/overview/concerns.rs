//! Finds what waits for a person.

use std::collections::BTreeSet;

use prost::Message;
use remuda_common::failure::{Cause, Failure};
use remuda_common::limits::MESSAGE_BYTES;
use remuda_proto::v1 as pb;
use remuda_proto::v1::ConcernKind;

use super::budgets::Budgets;
use super::{Sees, fleet};
use crate::model::{Hold, NodeName, Pause, Remedy, RunSpec, RunState, RunStatus, StepIndex, StepStatus};
use crate::scheduler::{Run, Scheduler};
use crate::view;

const LISTED: usize = 100;
const LISTED_BYTES: usize = MESSAGE_BYTES / 4;
/// So that one run with thousands of waiting steps does not hide the others.
const STEPS_OF_ONE_RUN: usize = 20;

/// The concerns that fit one answer, and a count of all.
#[derive(Default)]
pub(crate) struct Concerns {
    listed: Vec<pb::Concern>,
    total: u32,
    bytes: usize,
    /// Each sidelined binding, with its node, that has been counted. Mending it frees every run that it holds.
    sidelinings: BTreeSet<(NodeName, String)>,
}

impl Concerns {
    /// Those of the nodes and of every unfinished run. `content` is as for [`view::step`].
    pub(crate) fn of_fleet(scheduler: &Scheduler, sees: Sees<'_>, content: bool) -> Self {
        let mut concerns = Self::default();
        let runs: Vec<_> = scheduler.live_runs().filter(|run| sees(&run.spec.project)).collect();
        concerns.add_budgets(scheduler, sees, None);
        runs.iter().rev().for_each(|run| concerns.add_holds(run));
        concerns.add_sidelinings(scheduler, sees);
        runs.iter().rev().for_each(|run| concerns.add_steps(run, Some(scheduler), content));
        concerns
    }

    /// Those of one run that no later one follows. An ended run has no `scheduler`.
    pub(crate) fn of_run(run: &Run, scheduler: Option<&Scheduler>, sees: Sees<'_>, content: bool) -> Self {
        let mut concerns = Self::default();
        if let Some(scheduler) = scheduler {
            concerns.add_budgets(scheduler, sees, Some(run));
            concerns.add_holds(run);
        }
        concerns.add_steps(run, scheduler, content);
        concerns
    }

    /// For a run whose steps have not been read.
    pub(crate) fn add_failed_run(&mut self, spec: &RunSpec, state: &RunState) {
        let others = match state.failed_step.as_ref().map_or(0, |step| step.others) {
            0 => String::new(),
            1 => ". Another step of the run failed too".to_owned(),
            count => format!(". {count} other steps of the run failed too"),
        };
        self.add(|| pb::Concern {
            step: state.failed_step.as_ref().map(|step| pb::Step {
                id: step.id.clone(),
                title: step.title.clone(),
                state: pb::StepState::Failed.into(),
                has_agent: step.has_agent,
                ..pb::Step::default()
            }),
            detail: state.reason.clone() + &others,
            run_has_ended: true,
            ..about(spec, ConcernKind::Failure)
        });
    }

    pub(crate) fn into_answer(self) -> pb::ListConcernsResponse {
        pb::ListConcernsResponse { concerns: self.listed, total: self.total }
    }

    fn add(&mut self, describe: impl FnOnce() -> pb::Concern) {
        self.total += 1;
        if self.listed.len() < LISTED && self.bytes < LISTED_BYTES {
            let concern = describe();
            self.bytes += concern.encoded_len();
            self.listed.push(concern);
        }
    }

    fn add_budgets(&mut self, scheduler: &Scheduler, sees: Sees<'_>, only: Option<&Run>) {
        let budgets = Budgets::new(scheduler, sees);
        let is_wanted = |run: &Run| only.is_none_or(|only| only.spec.id == run.spec.id);
        for budget in budgets.visible() {
            if budgets.waiting_for(&budget).any(is_wanted) {
                self.add(|| pb::Concern {
                    kind: ConcernKind::Budget.into(),
                    budget: Some(budgets.describe(budget)),
                    ..pb::Concern::default()
                });
            }
        }
    }

    /// One for each thing that an operator must mend, however many of the run's steps it holds.
    fn add_holds(&mut self, run: &Run) {
        let mut seen = Vec::new();
        for index in run.waiting_for_people() {
            let Some(remedy) = run.step(index).state.hold.as_ref().and_then(Hold::remedy) else { continue };
            if matches!(remedy, Remedy::RaiseBudget { .. }) || seen.contains(&remedy) {
                continue;
            }
            seen.push(remedy);
            match remedy {
                Remedy::RepairBinding { binding, node, failure } => {
                    self.add_sidelining(node, binding, *failure, about(&run.spec, ConcernKind::Repair));
                }
                _ => self.add(|| pb::Concern {
                    detail: remedy.to_string(),
                    ..about(&run.spec, ConcernKind::Repair)
                }),
            }
        }
    }

    fn add_sidelinings(&mut self, scheduler: &Scheduler, sees: Sees<'_>) {
        let nodes = scheduler.nodes().filter(|node| node.record.offline_since.is_none());
        for node in nodes.filter(|node| fleet::is_visible(node, sees)) {
            for (binding, sidelining) in &node.record.sidelined {
                self.add_sidelining(&node.name, binding, sidelining.failure, pb::Concern::default());
            }
        }
    }

    /// `held` names a run that waits for it, if there is one.
    fn add_sidelining(&mut self, node: &NodeName, binding: &str, failure: Failure, held: pb::Concern) {
        let is_new = self.sidelinings.insert((node.clone(), binding.to_owned()));
        if !is_new {
            return;
        }
        let is_login = failure.cause() == Some(Cause::Authentication);
        self.add(|| pb::Concern {
            kind: if is_login { ConcernKind::Login } else { ConcernKind::Repair }.into(),
            node: node.to_string(),
            provider: binding.to_owned(),
            detail: Remedy::RepairBinding { binding: binding.to_owned(), node: node.clone(), failure }
                .to_string(),
            ..held
        });
    }

    fn add_steps(&mut self, run: &Run, scheduler: Option<&Scheduler>, content: bool) {
        if run.state.status == RunStatus::Paused && run.state.pause == Some(Pause::Requested) {
            self.add(|| about(&run.spec, ConcernKind::Pause));
        }
        let steps = run.waiting_for_people().chain(run.failed_steps());
        for (place, (index, kind)) in
            steps.filter_map(|index| Some((index, kind_of_step(run, index)?))).enumerate()
        {
            if place >= STEPS_OF_ONE_RUN {
                self.total += 1;
                continue;
            }
            self.add(|| {
                let mut step = view::step(run, index, scheduler, content);
                step.attempts.drain(..step.attempts.len().saturating_sub(1));
                let step =
                    pb::Step { saved_work: None, changed_files: Vec::new(), after: Vec::new(), ..step };
                pb::Concern {
                    run_has_ended: run.state.status.has_ended(),
                    detail: step.reason.clone(),
                    step: Some(step),
                    ..about(&run.spec, kind)
                }
            });
        }
    }
}

fn about(run: &RunSpec, kind: ConcernKind) -> pb::Concern {
    pb::Concern {
        kind: kind.into(),
        run_id: run.id.to_string(),
        run_title: run.title.clone(),
        project: run.project.clone(),
        ..pb::Concern::default()
    }
}

fn kind_of_step(run: &Run, index: StepIndex) -> Option<ConcernKind> {
    match run.step(index).state.status {
        StepStatus::Failed => Some(ConcernKind::Failure),
        StepStatus::AwaitingApproval if run.work_to_sign_off(index).is_some() => Some(ConcernKind::SignOff),
        StepStatus::AwaitingApproval => Some(ConcernKind::Approval),
        _ => run.open_question(index).map(|_| ConcernKind::Question),
    }
}
