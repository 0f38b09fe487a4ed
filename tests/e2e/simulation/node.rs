//! A node: the real link machine, with a pretend disk, pretend turns and a clock that drifts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use remuda_common::content::Content;
use remuda_common::failure::{Category, Failure};
use remuda_common::wire::STEERING;
use remuda_node_agent::simulation::{Action, Input, Link, Recovered, failed};
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;
use remuda_proto::v1::link_request::Message;

use super::Verdict;
use super::invariants::Truth;
use super::turns::{Estimated, Gated, REQUEST, Step, Turn};

pub(super) const BINDING: &str = "agent";

/// What a node needs from the world around it.
pub(super) struct Surroundings<'a> {
    pub now: u64,
    pub rng: &'a mut Rng,
    pub truth: &'a mut Truth,
    /// Requests vary in cost, and now and then one is far dearer than any before.
    pub surprises: bool,
    pub sent: Vec<Message>,
    pub forgotten: Vec<String>,
    pub started: Vec<String>,
    pub hung_up: bool,
}

pub(super) struct Node {
    pub name: String,
    link: Option<Link>,
    journal: BTreeMap<String, Recovered>,
    turns: BTreeMap<String, (pb::Assignment, Box<dyn Turn>)>,
    has_gateway: bool,
    lease_end: Duration,
    /// Its milliseconds to a thousand true ones.
    rate: u64,
    starts: u32,
}

impl Node {
    pub(super) fn new(index: usize, has_gateway: bool, rng: &mut Rng) -> Self {
        Self {
            name: format!("n{index}"),
            link: None,
            journal: BTreeMap::new(),
            turns: BTreeMap::new(),
            has_gateway,
            lease_end: Duration::ZERO,
            rate: rng.u64(950..1050),
            starts: 0,
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.link.is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.journal.is_empty()
    }

    /// The shim takes the turns down with the agent. If the machine stops too, what was not flushed is lost.
    pub(super) fn crash(&mut self, truth: &mut Truth, loses_power: bool) {
        self.link = None;
        for (id, (assignment, _)) in std::mem::take(&mut self.turns) {
            truth.turn_ended(&assignment);
            if loses_power && self.has_gateway && matches!(assignment.work, Some(Work::Turn(_))) {
                self.journal.insert(id.clone(), Recovered { attempt_id: id, ..Recovered::default() });
            }
        }
    }

    pub(super) fn boot(&mut self, around: &mut Surroundings<'_>) -> Verdict {
        self.starts += 1;
        let offer = pb::Offer {
            name: BINDING.to_owned(),
            metering: pb::Metering::Tokens.into(),
            first_request_usd_micros: Some(2 * REQUEST as i64),
            gateway_models: Vec::from_iter(self.has_gateway.then(|| "*".to_owned())),
            ..Default::default()
        };
        let hello = pb::Hello {
            name: self.name.clone(),
            secret: format!("{:>20}", self.name),
            incarnation: self.starts.to_string(),
            min_protocol: 1,
            max_protocol: 1,
            slots: 2,
            offers: vec![offer],
            capabilities: vec![STEERING.to_owned()],
            ..Default::default()
        };
        let (link, actions) = Link::new(hello, self.journal.values().cloned().collect());
        self.link = Some(link);
        self.carry_out(actions.into(), around)
    }

    fn clock(&self, now: u64) -> Duration {
        Duration::from_millis(now * self.rate / 1000)
    }

    pub(super) fn handle(&mut self, input: Input, around: &mut Surroundings<'_>) -> Verdict {
        let now = self.clock(around.now);
        let actions = self.link.as_mut().map(|link| link.handle(now, input)).unwrap_or_default();
        self.carry_out(actions.into(), around)
    }

    fn carry_out(&mut self, mut actions: VecDeque<Action>, around: &mut Surroundings<'_>) -> Verdict {
        while let Some(action) = actions.pop_front() {
            let answer = match action {
                Action::Journal(assignment) => {
                    let id = assignment.attempt_id.clone();
                    let usage_complete = !matches!(assignment.work, Some(Work::Turn(_)));
                    self.journal.insert(
                        id.clone(),
                        Recovered { attempt_id: id.clone(), usage_complete, ..Default::default() },
                    );
                    Some(Input::Journalled(id))
                }
                Action::Cancel { attempt_id, category } => {
                    self.end(&attempt_id, Some(category.into()), around)
                }
                Action::Conclude(report) => Some(self.spool(*report)),
                action => {
                    self.obey(action, around)?;
                    None
                }
            };
            let now = self.clock(around.now);
            if let (Some(input), Some(link)) = (answer, &mut self.link) {
                actions.extend(link.handle(now, input));
            }
        }
        Ok(())
    }

    fn obey(&mut self, action: Action, around: &mut Surroundings<'_>) -> Verdict {
        match action {
            Action::Send(message) => around.sent.push(*message),
            Action::Reconnect => around.hung_up = true,
            Action::SetLease(end) => self.lease_end = end,
            Action::SetAllowance { attempt_id, allowance } => {
                if let Some((_, turn)) = self.turns.get_mut(&attempt_id) {
                    turn.set_allowance(allowance);
                }
            }
            Action::Answer { attempt_id, answer } => {
                let now = self.clock(around.now);
                if let Some((_, turn)) = self.turns.get_mut(&attempt_id) {
                    turn.take_answer(now, answer);
                }
            }
            Action::Forget(id) => around.forgotten.extend(self.journal.remove(&id).map(|_| id)),
            Action::Start(assignment) => {
                around.truth.turn_began(&assignment)?;
                around.started.push(assignment.attempt_id.clone());
                let id = assignment.attempt_id.clone();
                let turn: Box<dyn Turn> = match &assignment.work {
                    Some(Work::Turn(work)) if work.checks_only => {
                        Box::new(Estimated::start(&id, None, around))
                    }
                    Some(Work::Turn(work)) if self.has_gateway => Box::new(Gated::start(&id, work, around)),
                    Some(Work::Turn(work)) => Box::new(Estimated::start(&id, Some(work), around)),
                    _ => Box::new(Estimated::start(&id, None, around)),
                };
                self.turns.insert(id, (*assignment, turn));
            }
            _ => {}
        }
        Ok(())
    }

    fn spool(&mut self, report: pb::Report) -> Input {
        self.journal.entry(report.attempt_id.clone()).and_modify(|entry| entry.report = Some(report.clone()));
        Input::Reported(Box::new(report))
    }

    fn end(&mut self, id: &str, failure: Option<Failure>, around: &mut Surroundings<'_>) -> Option<Input> {
        let (assignment, mut turn) = self.turns.remove(id)?;
        around.truth.turn_ended(&assignment);
        let (usage, shortfall) = turn.end();
        let mut report = failure
            .map_or_else(|| around.truth.success(&assignment, around.rng), |failure| failed(id, failure));
        report.usage = Some((&usage).into());
        report.shortfall = Some(shortfall.into());
        report.output = report.succeeded.then(|| Content::from(id.to_owned()).into());
        Some(self.spool(report))
    }

    /// Lets each turn get on.
    pub(super) fn work(&mut self, around: &mut Surroundings<'_>) -> Verdict {
        for id in self.turns.keys().cloned().collect::<Vec<_>>() {
            if let Some(input) = self.advance(&id, around) {
                self.handle(input, around)?;
            }
        }
        self.handle(Input::Tick, around)
    }

    /// Enforces the lease, as a real supervisor does, and journals what the turn has spent.
    fn advance(&mut self, id: &str, around: &mut Surroundings<'_>) -> Option<Input> {
        let now = self.clock(around.now);
        if now >= self.lease_end {
            return self.end(id, Some(Category::NodeLost.into()), around);
        }
        let attempt_id = id.to_owned();
        match self.turns.get_mut(id)?.1.advance(now, around) {
            Step::Waited => None,
            Step::Ended(failure) => self.end(id, failure, around),
            Step::Used { usage, wanted } => {
                self.journal.get_mut(id)?.usage = usage.clone();
                Some(Input::Usage { attempt_id, usage, wanted })
            }
            Step::Demanded(demand) => {
                let entry = self.journal.get_mut(id)?;
                entry.usage = demand.usage_at_worst();
                entry.usage_complete = true;
                Some(Input::Demand { attempt_id, demand: demand.into() })
            }
        }
    }
}
