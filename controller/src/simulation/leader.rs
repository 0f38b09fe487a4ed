//! One term of one controller: the engine's real [`Term`], with the commands that a simulation gives it.

use std::time::Duration;

use remuda_common::usage::{Amount, Cap};
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;

use super::{Disk, graph};
use crate::engine::{Delivery, StreamId, Term};
use crate::link::{self, Prices};
use crate::model::{self, Moment, PlanOrigin, Purpose, Retry, RunSpec, Scope};
use crate::scheduler::{Batch, Policy, ProjectTerms, Refusal, Resubmission, Resubmitted, WaitReason};
use crate::succession::{self, Amendment};

/// The actor of every event that a submission causes.
pub const SUBMITTER: &str = "submitter";
const OPERATOR: &str = "operator";

/// What the operator has configured.
pub struct Rules {
    pub lease: Duration,
    /// The fleet's budget.
    pub cap: Cap,
    pub max_queued_steps: usize,
    /// Each declared project with its weight.
    pub weights: Vec<(String, u32)>,
}

/// What a project has of the fleet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    pub slots: usize,
    /// One of its steps waits for nothing but a slot.
    pub is_waiting: bool,
}

#[derive(Clone)]
pub struct Plan {
    pub key: String,
    pub project: String,
    pub binding: String,
    /// For each step, the earlier steps that it waits for.
    pub after: Vec<Vec<usize>>,
    /// Two submissions ask for the same work when their versions are equal.
    pub version: u32,
    /// Its agents may ask questions, and every third step is to be signed off.
    pub is_attended: bool,
}

pub struct Leader {
    term: Term,
    epoch: u64,
}

/// What a leader wants committed, and then sent.
pub struct Decision {
    batch: Batch,
    /// Nothing may be sent until the store has taken a commit, even an empty one.
    pub must_commit: bool,
}

impl Decision {
    pub fn has_rows(&self) -> bool {
        self.batch.has_rows()
    }

    /// Whether it starts a step of the project.
    pub fn serves(&self, project: &str) -> bool {
        self.batch
            .events
            .iter()
            .any(|event| event.kind == model::EventKind::StepStarted && event.project == project)
    }
}

impl Leader {
    /// Takes the lead from whoever has it.
    pub fn elect(disk: &mut Disk, now_millis: u64, rules: &Rules) -> Self {
        let Rules { lease, cap, max_queued_steps, .. } = *rules;
        let terms = |(name, weight): &(String, u32)| {
            (name.clone(), ProjectTerms { weight: *weight, max_turns: None })
        };
        let projects = rules.weights.iter().map(terms).collect();
        let budgets = cap.is_set().then_some((Scope::default(), cap)).into_iter().collect();
        let policy = Policy { lease, budgets, max_queued_steps, projects, ..Policy::default() };
        let scheduler = disk.restore(policy, Moment(now_millis));
        Self { term: Term::new(scheduler, Prices::default(), true), epoch: disk.epoch() }
    }

    /// Whether a real store would refuse this leader's commits.
    pub fn is_deposed(&self, disk: &Disk) -> bool {
        self.epoch != disk.epoch()
    }

    /// Counted from the runs, and not from the figures that the dispatcher keeps.
    pub fn occupancy(&self, project: &str) -> Occupancy {
        let scheduler = self.term.scheduler();
        let mut occupancy = Occupancy::default();
        for run in scheduler.live_runs().filter(|run| run.spec.project == project) {
            occupancy.slots += run.running.len();
            let mut waits = run.indexes().filter_map(|index| scheduler.wait_of(run, index));
            occupancy.is_waiting |=
                run.state.ending.is_none() && waits.any(|wait| wait.reason == WaitReason::Node);
        }
        occupancy
    }

    pub fn set_time(&mut self, now_millis: u64) {
        self.term.scheduler_mut().set_time(Moment(now_millis));
    }

    /// Submits a run of `plan`, after the plan's latest run if it has one. `id` must sort after the ids of
    /// its earlier runs. False when no run was started or joined.
    pub fn submit(&mut self, disk: &Disk, id: &str, plan: &Plan, fresh: bool) -> bool {
        let scheduler = self.term.scheduler_mut();
        let mut image = graph(id, &[&plan.binding], &plan.after, scheduler.now());
        image.spec.actor = SUBMITTER.to_owned();
        image.spec.project.clone_from(&plan.project);
        image.spec.purpose = Purpose::Plan(PlanOrigin {
            key: Some(plan.key.clone()),
            work_digest: plan.version.to_string(),
            ..PlanOrigin::default()
        });
        image.steps.iter_mut().for_each(|(step, _)| step.fingerprint = step.id.clone());
        image.spec.options.ask = plan.is_attended;
        image.steps.iter_mut().step_by(3).for_each(|(step, _)| step.needs_sign_off = plan.is_attended);
        let Some(earlier) = disk.latest_image_of(&plan.key) else { return scheduler.submit(image).is_ok() };
        let new = Resubmission { image, fresh, continues: None, caller: None };
        let outcome = scheduler.submit_after(earlier.clone(), new);
        matches!(outcome, Ok(Resubmitted::Started | Resubmitted::Joined))
    }

    /// Like the other commands that steer a run, it may be refused. The event log shows whether it was.
    pub fn pause(&mut self, run: &str) {
        let _ = self.term.scheduler_mut().pause(run, OPERATOR);
    }

    pub fn resume(&mut self, run: &str) {
        let _ = self.term.scheduler_mut().resume(run, OPERATOR);
    }

    pub fn cancel(&mut self, run: &str) {
        self.term.scheduler_mut().cancel(run, OPERATOR, "it was cancelled");
    }

    pub fn approve(&mut self, run: &str, step: &str) {
        let _ = self.term.scheduler_mut().approve(run, step, OPERATOR);
    }

    pub fn stop_step(&mut self, run: &str, step: &str) {
        let _ = self.term.scheduler_mut().stop_step(run, step, OPERATOR);
    }

    /// It answers the step's question, if it has one.
    pub fn tell(&mut self, run: &str, step: &str, text: &str) {
        let message = model::Message { text: text.to_owned(), ..Default::default() };
        let _ = self.term.scheduler_mut().tell(run, step, message, OPERATOR);
    }

    /// Retries a step of a plan's latest run: in that run while it lasts, and afterwards in the run `new_id`.
    pub fn retry(&mut self, disk: &Disk, plan: &str, step: &str, new_id: &str) {
        let Some(run) = disk.latest_image_of(plan) else { return };
        let scheduler = self.term.scheduler_mut();
        let in_place = scheduler.retry(&run.spec.id, step, Retry::default(), OPERATOR);
        if !matches!(in_place, Err(Refusal::Ended)) {
            return;
        }
        let spec = RunSpec { id: new_id.into(), created: scheduler.now(), ..run.spec.clone() };
        if let Ok(image) = succession::amend(run.clone(), spec, step, Amendment::Retry(Retry::default())) {
            let _ = scheduler.submit(image);
        }
    }

    /// Takes the first message of the stream with this serial number. False when it is refused.
    pub fn connect(&mut self, serial: u64, hello: pb::Hello) -> bool {
        let Ok(hello) = link::read_hello(hello, &[]) else { return false };
        self.term.connect(hello, serial).is_ok()
    }

    pub fn receive(&mut self, node: &str, serial: u64, message: Message) {
        self.term.receive(&StreamId { node: node.into(), serial }, message);
    }

    pub fn disconnect(&mut self, node: &str, serial: u64) {
        self.term.disconnect(&StreamId { node: node.into(), serial });
    }

    /// Applies a report as if `node` had sent it, which no real stream allows. It is for injecting a flaw.
    pub fn forge_report(&mut self, node: &str, report: pb::Report) {
        link::apply(self.term.scheduler_mut(), &node.into(), Message::Report(report));
    }

    pub fn decide(&mut self) -> Decision {
        let batch = self.term.decide();
        Decision { must_commit: self.term.must_commit(&batch, self.term.scheduler().now()), batch }
    }

    /// Stores a decision even if this leader is deposed. It is for the simulation to refuse that.
    pub fn commit(&mut self, disk: &mut Disk, decision: &Decision) {
        disk.apply(&decision.batch);
        let now = self.term.scheduler().now();
        self.term.committed(now);
    }

    /// Takes the decision's messages, each with its stream's serial number. `None` closes that stream.
    pub fn take_messages(&mut self, decision: &mut Decision) -> Vec<(u64, Option<pb::LinkResponse>)> {
        let deliveries = self.term.deliveries(std::mem::take(&mut decision.batch.effects));
        let plain = deliveries.into_iter().map(|delivery| match delivery {
            Delivery::Send(stream, message) => (stream.serial, Some(*message)),
            Delivery::Close(stream) => (stream.serial, None),
        });
        plain.collect()
    }

    /// Spent and reserved against the fleet's budget.
    pub fn budget(&self) -> Option<(Amount, Amount)> {
        self.term.scheduler().shared_budgets().next().map(|budget| (budget.spent, budget.reserved))
    }
}
