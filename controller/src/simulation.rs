//! The core with a store in memory, for simulations. Not an API: it may change in any release.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use remuda_common::binding::BindingSettings;
use remuda_common::usage::{Amount, Cap};
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;

use crate::link;
use crate::model::{
    AttemptId, Check, GitSpec, LedgerEntry, Member, Moment, Options, Origin, Place, RunId, RunImage, RunSpec,
    RunState, Scope, StepSpec, StepState,
};
use crate::scheduler::{Batch, Effect, Policy, Records, Run, RunRows, Scheduler};
use crate::view;

/// What has been committed. A test in `store` holds it to what the databases do with the same batches.
#[derive(Default)]
pub struct Disk {
    epoch: u64,
    records: Records,
    runs: BTreeMap<RunId, RunImage>,
    open: BTreeSet<RunId>,
    ledger: BTreeMap<AttemptId, LedgerEntry>,
    pub events: Vec<pb::Event>,
}

/// Replaces rows by position, or adds them at the end.
fn put<T: Clone>(stored: &mut Vec<T>, rows: &[(usize, T)]) {
    for (position, row) in rows.iter().cloned() {
        match stored.get_mut(position) {
            Some(stored) => *stored = row,
            None => stored.push(row),
        }
    }
}

fn put_records<K: Clone + Ord, V: Clone>(stored: &mut BTreeMap<K, Option<V>>, rows: &BTreeMap<K, Option<V>>) {
    for (key, body) in rows {
        match body {
            Some(_) => stored.insert(key.clone(), body.clone()),
            None => stored.remove(key),
        };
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
        batch.runs.iter().for_each(|rows| self.apply_run(rows));
        let Records { nodes, parkings, budgets, spend } = &batch.records;
        put_records(&mut self.records.nodes, nodes);
        put_records(&mut self.records.parkings, parkings);
        put_records(&mut self.records.budgets, budgets);
        put_records(&mut self.records.spend, spend);
        self.events.extend(batch.events.iter().map(pb::Event::from));
    }

    fn apply_run(&mut self, rows: &RunRows) {
        let RunRows { spec, is_new, open, state, step_specs, steps, attempts, history, ledger } = rows;
        let image = self.runs.entry(spec.id.clone()).or_default();
        if *is_new {
            image.spec = RunSpec::clone(spec);
        }
        if let Some(state) = state {
            image.state = state.clone();
            if *open {
                self.open.insert(spec.id.clone());
            } else {
                self.open.remove(&spec.id);
            }
        }
        image.steps.extend(step_specs.iter().map(|(_, spec)| (spec.clone(), StepState::default())));
        for (index, state) in steps {
            image.steps[*index].1 = state.clone();
        }
        put(&mut image.attempts, attempts);
        put(&mut image.history, history);
        self.ledger.extend(ledger.iter().map(|entry| (entry.attempt.clone(), entry.clone())));
    }

    /// As `Store::load`.
    pub(crate) fn load(&self) -> (Records, Vec<RunImage>, u64) {
        let open = self.open.iter().map(|id| self.runs[id].clone()).collect();
        (self.records.clone(), open, self.events.last().map_or(0, |event| event.sequence))
    }

    pub(crate) fn restore(&mut self, policy: Policy, now: Moment) -> Scheduler {
        self.epoch += 1;
        let (records, runs, last_event) = self.load();
        Scheduler::restore(policy, now, records, runs, last_event)
    }

    #[cfg(test)]
    pub(crate) fn image(&self, id: &str) -> &RunImage {
        &self.runs[id]
    }

    #[cfg(test)]
    pub(crate) fn ledger(&self) -> Vec<LedgerEntry> {
        self.ledger.values().cloned().collect()
    }

    pub fn runs(&self) -> Vec<pb::Run> {
        self.runs.values().map(|image| view::run(&image.spec, &image.state)).collect()
    }

    pub fn steps(&self, run: &str) -> Vec<pb::Step> {
        let run = Run::stored(self.runs[run].clone());
        (0..run.steps().len()).map(|index| view::step(&run, index, None, true)).collect()
    }

    /// Whether the store still has an attempt as running on its node.
    pub fn awaits(&self, attempt: &str) -> bool {
        let mut attempts =
            self.runs.get(&AttemptId::from(attempt).run()).into_iter().flat_map(|image| &image.attempts);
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
        let spec = StepSpec { id: index.to_string(), after: after.clone(), checks, ..StepSpec::default() };
        (spec, StepState::default())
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
        base_branch: String::new(),
        description: None,
        submodule_bundles: Vec::new(),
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
        let mut messages = Vec::new();
        for (node, effect) in std::mem::take(&mut batch.effects) {
            let ends = effect == Effect::Disconnect;
            let message = link::message_for(&self.scheduler, &link::Prices::new(), effect);
            if ends || message.is_some() {
                messages.push((node.to_string(), message));
            }
        }
        Decision { batch, messages }
    }

    /// Spent and reserved against the fleet's budget.
    pub fn budget(&self) -> Option<(Amount, Amount)> {
        self.scheduler.shared_budgets().next().map(|budget| (budget.spent, budget.reserved))
    }
}
