//! The user of the fleet, who submits plans and then steers their runs at random.

use fastrand::Rng;
use remuda_controller::simulation::{Disk, Leader, Plan};
use remuda_proto::v1 as pb;

use super::conversations::MESSAGE;
use super::fairness::TEAMS;
use super::node::BINDING;
use super::world::Scenario;

const PLANS: usize = 2;

pub(super) struct User {
    plans: Vec<Plan>,
    /// How many of the plans have a run in the store.
    submitted: usize,
    last_run_number: u32,
}

/// The key of the plan that a run is of.
pub(super) fn plan_of(run: &str) -> &str {
    run.split('r').next().unwrap()
}

pub(super) fn waits_for_a_person(step: &pb::Step) -> bool {
    step.state() == pb::StepState::AwaitingApproval || !step.question.is_empty()
}

fn run_id(plan: &Plan, number: u32) -> String {
    format!("{}r{number:04}", plan.key)
}

impl User {
    pub(super) fn new(scenario: &Scenario, rng: &mut Rng) -> Self {
        let plan = |number: usize| {
            let prerequisites = |step| Vec::from_iter((step > 0 && rng.bool()).then(|| rng.usize(..step)));
            Plan {
                key: format!("p{number}"),
                project: if scenario.has_teams { TEAMS[number].0 } else { "default" }.to_owned(),
                binding: BINDING.to_owned(),
                after: (0..scenario.steps / PLANS).map(prerequisites).collect(),
                version: 0,
                is_attended: scenario.attended,
            }
        };
        Self { plans: (0..PLANS).map(plan).collect(), submitted: 0, last_run_number: 0 }
    }

    pub(super) fn has_submitted_all(&self) -> bool {
        self.submitted == PLANS
    }

    /// A client repeats its submission until the store has it, since a leader may crash before it commits.
    pub(super) fn submit_next_plan(&mut self, leader: &mut Leader, disk: &Disk) {
        let unsubmitted = &self.plans[self.submitted..];
        self.submitted +=
            unsubmitted.iter().take_while(|plan| disk.latest_run_of(&plan.key).is_some()).count();
        if let Some(plan) = self.plans.get(self.submitted) {
            leader.submit(disk, &run_id(plan, 0), plan, false);
        }
    }

    /// Answers one question, or signs off one piece of work. With `meddles`, it may do anything to any step instead.
    pub(super) fn attend(&self, leader: &mut Leader, disk: &Disk, meddles: bool, rng: &mut Rng) {
        let Some(run) = disk.latest_run_of(&self.plans[rng.usize(..PLANS)].key) else { return };
        let steps = disk.steps(&run.id);
        let any = &steps[rng.usize(..steps.len())].id;
        match (rng.u32(..12), steps.iter().find(|step| waits_for_a_person(step))) {
            (0..4, _) if meddles => leader.tell(&run.id, any, MESSAGE),
            (4, _) if meddles => leader.approve(&run.id, any),
            (5, _) if meddles && rng.bool() => leader.stop_step(&run.id, any),
            (_, Some(step)) if step.question.is_empty() => leader.approve(&run.id, &step.id),
            (_, Some(step)) => leader.tell(&run.id, &step.id, MESSAGE),
            (_, None) => {}
        }
    }

    /// Does something to the latest run of one of the plans, whether or not its state allows that.
    pub(super) fn give_command(&mut self, leader: &mut Leader, disk: &Disk, rng: &mut Rng) {
        let plan = &mut self.plans[rng.usize(..PLANS)];
        let Some(run) = disk.latest_run_of(&plan.key) else { return };
        self.last_run_number += 1;
        let new_id = run_id(plan, self.last_run_number);
        match rng.u32(..16) {
            0..3 => leader.pause(&run.id),
            3..5 => leader.resume(&run.id),
            5 => leader.cancel(&run.id),
            6..10 => {
                let steps = disk.steps(&run.id);
                let failed = steps.iter().find(|step| step.state() == pb::StepState::Failed);
                let step = failed.unwrap_or(&steps[rng.usize(..steps.len())]);
                leader.retry(disk, &plan.key, &step.id, &new_id);
            }
            10 => _ = leader.submit(disk, &new_id, plan, false),
            11 => _ = leader.submit(disk, &new_id, plan, true),
            12 => {
                // More steps than the project may queue, so this is always refused.
                let after = vec![Vec::new(); PLANS * plan.after.len() + 1];
                leader.submit(disk, &new_id, &Plan { after, version: u32::MAX, ..plan.clone() }, false);
            }
            _ => {
                let edited = Plan { version: plan.version + 1, ..plan.clone() };
                let is_taken = leader.submit(disk, &new_id, &edited, false);
                if is_taken {
                    *plan = edited;
                }
            }
        }
    }
}
