//! The core with a store in memory, for simulations. Not an API: it may change in any release.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::binding::BindingSettings;
use remuda_common::usage::{Amount, Cap};
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;

use crate::api::view;
use crate::link;
use crate::model::{
    AttemptId, GitSpec, LedgerEntry, Member, Moment, Options, Origin, Place, RunId, RunSpec, RunState, Scope,
    StepSpec,
};
use crate::plan::Check;
use crate::scheduler::{Batch, Effect, Policy, Records, Run, RunImage, Scheduler};

/// What has been committed.
#[derive(Default)]
pub struct Disk {
    epoch: u64,
    records: Records,
    runs: BTreeMap<RunId, (RunImage, bool)>,
    ledger: BTreeMap<AttemptId, LedgerEntry>,
    pub events: Vec<pb::Event>,
}

fn put<T>(rows: &mut Vec<T>, position: usize, row: T) {
    match rows.get_mut(position) {
        Some(stored) => *stored = row,
        None => rows.push(row),
    }
}

impl Disk {
    pub fn is_led_by(&self, leader: &Leader) -> bool {
        self.epoch == leader.epoch
    }

    /// Stores a decision without asking who made it; the fence is [`Self::is_led_by`].
    pub fn commit(&mut self, decision: &Decision) {
        self.apply(&decision.batch);
    }

    pub(crate) fn apply(&mut self, batch: &Batch) {
        for rows in &batch.runs {
            let new = || (RunImage { spec: (*rows.spec).clone(), ..RunImage::default() }, true);
            let (image, open) = self.runs.entry(rows.spec.id.clone()).or_insert_with(new);
            if let Some(state) = &rows.state {
                (image.state, *open) = (state.clone(), rows.open);
            }
            rows.step_specs
                .iter()
                .for_each(|(at, spec)| put(&mut image.steps, *at, (spec.clone(), Default::default())));
            rows.steps.iter().for_each(|(at, state)| image.steps[*at].1 = state.clone());
            rows.attempts.iter().for_each(|(at, attempt)| put(&mut image.attempts, *at, attempt.clone()));
            rows.history.iter().for_each(|(at, landing)| put(&mut image.history, *at, landing.clone()));
            self.ledger.extend(rows.ledger.iter().map(|entry| (entry.attempt.clone(), entry.clone())));
        }
        let Records { nodes, parkings, budgets, spend } = batch.records.clone();
        self.records.nodes.extend(nodes);
        self.records.parkings.extend(parkings);
        self.records.budgets.extend(budgets);
        self.records.spend.extend(spend);
        self.events.extend(batch.events.iter().map(pb::Event::from));
    }

    pub(crate) fn restore(&mut self, policy: Policy, now: Moment) -> Scheduler {
        self.epoch += 1;
        let open = self.runs.values().filter(|(_, open)| *open).map(|(image, _)| image.clone()).collect();
        let last_event = self.events.last().map_or(0, |event| event.sequence);
        Scheduler::restore(policy, now, self.records.clone(), open, last_event)
    }

    #[cfg(test)]
    pub(crate) fn image(&self, id: &str) -> &RunImage {
        &self.runs[id].0
    }

    pub fn runs(&self) -> Vec<pb::Run> {
        self.runs.values().map(|(image, _)| view::run(&image.spec, &image.state)).collect()
    }

    pub fn steps(&self, run: &str) -> Vec<pb::Step> {
        let run = Run::stored(self.runs[run].0.clone());
        (0..run.steps().len()).map(|index| view::step(&run, index, None, true)).collect()
    }

    /// Whether the store still has an attempt as running on its node.
    pub fn awaits(&self, attempt: &str) -> bool {
        let mut attempts =
            self.runs.get(&AttemptId::from(attempt).run()).into_iter().flat_map(|(image, _)| &image.attempts);
        attempts.any(|stored| *stored.id == *attempt && stored.standing.is_on_node())
    }

    /// The ledger's total, and that of the daily spend that budgets are counted from.
    pub fn totals(&self) -> [Amount; 2] {
        let ledger = self.ledger.values().map(|entry| entry.usage.charge()).sum();
        [ledger, self.records.spend.values().flatten().copied().sum()]
    }
}

/// A run on a repository whose steps each wait for the listed earlier ones, and each have a check.
pub(crate) fn graph(id: &str, pool: &[&str], after: &[Vec<usize>], now: Moment) -> RunImage {
    let step = |(index, after): (usize, &Vec<usize>)| {
        let checks = vec![Check::Command("true".to_owned())];
        (
            StepSpec { id: index.to_string(), after: after.clone(), checks, ..StepSpec::default() },
            Default::default(),
        )
    };
    let member = |&name: &&str| {
        (name.to_owned(), Member { binding: name.to_owned(), settings: BindingSettings::default() })
    };
    let git = GitSpec {
        key: "key".to_owned(),
        origin: Origin::Bundle,
        branch: "work".to_owned(),
        author_name: String::new(),
        author_email: String::new(),
        source_commit: String::new(),
    };
    let options = Options {
        pool: pool.iter().map(|&name| name.to_owned()).collect(),
        members: pool.iter().map(member).collect(),
        attempts: 4,
        ..Options::default()
    };
    RunImage {
        spec: RunSpec {
            id: id.into(),
            project: "default".to_owned(),
            created: now,
            place: Place::Git(git),
            options,
            ..RunSpec::default()
        },
        state: RunState { base: "0".repeat(40), head: "0".repeat(40), ..RunState::default() },
        steps: after.iter().enumerate().map(step).collect(),
        ..RunImage::default()
    }
}

/// One term of one controller.
pub struct Leader {
    scheduler: Scheduler,
    epoch: u64,
}

/// What a leader wants committed, and then sent. A message of `None` ends the node's stream.
pub struct Decision {
    batch: Batch,
    pub messages: Vec<(String, Option<pb::LinkResponse>)>,
}

impl Decision {
    pub fn writes(&self) -> bool {
        let Batch { runs, records: Records { nodes, parkings, budgets, spend }, events, .. } = &self.batch;
        runs.len() + nodes.len() + parkings.len() + budgets.len() + spend.len() + events.len() > 0
    }
}

impl Leader {
    /// Takes the lead from whoever has it. `cap` is the fleet's budget.
    pub fn elect(disk: &mut Disk, now_millis: u64, lease: Duration, cap: Cap) -> Self {
        let budgets = cap.is_set().then_some((Scope::default(), cap)).into_iter().collect();
        let policy = Policy { lease, budgets, max_queued_steps: usize::MAX, ..Policy::default() };
        Self { scheduler: disk.restore(policy, Moment(now_millis)), epoch: disk.epoch }
    }

    pub fn set_time(&mut self, now_millis: u64) {
        self.scheduler.set_time(Moment(now_millis));
    }

    pub fn submit(&mut self, id: &str, binding: &str, after: &[Vec<usize>]) -> bool {
        self.scheduler.submit(graph(id, &[binding], after, self.scheduler.now())).is_ok()
    }

    /// False when a hello is refused.
    pub fn receive(&mut self, node: &str, message: Message) -> bool {
        match message {
            Message::Hello(hello) => {
                link::read_hello(hello, &[]).is_ok_and(|hello| self.scheduler.handle_hello(hello).is_ok())
            }
            message => {
                link::apply(&mut self.scheduler, &node.into(), message);
                true
            }
        }
    }

    pub fn disconnect(&mut self, node: &str) {
        self.scheduler.handle_disconnect(&node.into());
    }

    pub fn decide(&mut self) -> Decision {
        let mut batch = self.scheduler.advance();
        let messages =
            std::mem::take(&mut batch.effects).into_iter().filter_map(|(node, effect)| match effect {
                Effect::Disconnect => Some((node.to_string(), None)),
                effect => Some((
                    node.to_string(),
                    Some(link::message_for(&self.scheduler, &link::Prices::new(), effect)?),
                )),
            });
        Decision { messages: messages.collect(), batch }
    }

    /// Spent and reserved against the fleet's budget.
    pub fn budget(&self) -> Option<(Amount, Amount)> {
        self.scheduler.shared_budgets().next().map(|budget| (budget.spent, budget.reserved))
    }
}
