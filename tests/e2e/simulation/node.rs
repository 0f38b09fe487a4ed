//! A node: the real link machine and the real spend rule, with a pretend disk, pretend turns and a clock that drifts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use remuda_common::content::Content;
use remuda_common::failure::{Category, Failure};
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Tokens, Usage};
use remuda_node_agent::simulation::{
    self as real, Action, Guard, Input, Link, Reading, Recovered, Stage, Tariff, failed,
};
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;
use remuda_proto::v1::link_request::Message;

use super::Verdict;
use super::invariants::Truth;

pub(super) const BINDING: &str = "agent";
/// An ordinary request costs up to this many micro-dollars.
pub(super) const REQUEST: u64 = 1000;

struct Turn {
    assignment: pb::Assignment,
    guard: Guard,
    first_allowance: Amount,
    estimate: Amount,
    requests_left: u32,
    /// Billed, and not yet seen by the meter.
    in_flight: Option<u64>,
    due: u64,
}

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
    turns: BTreeMap<String, Turn>,
    lease_end: Duration,
    /// Its milliseconds to a thousand true ones.
    rate: u64,
    starts: u32,
}

impl Node {
    pub(super) fn new(index: usize, rng: &mut Rng) -> Self {
        Self {
            name: format!("n{index}"),
            link: None,
            journal: BTreeMap::new(),
            turns: BTreeMap::new(),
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

    /// The shim takes the turns down with the agent.
    pub(super) fn crash(&mut self, truth: &mut Truth) {
        self.link = None;
        std::mem::take(&mut self.turns).values().for_each(|turn| truth.turn_ended(&turn.assignment));
    }

    pub(super) fn boot(&mut self, around: &mut Surroundings<'_>) -> Verdict {
        self.starts += 1;
        let offer = pb::Offer {
            name: BINDING.to_owned(),
            metering: pb::Metering::Tokens.into(),
            first_request_usd_micros: Some(2 * REQUEST as i64),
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
                if let Some(turn) = self.turns.get_mut(&attempt_id) {
                    turn.guard.set_allowance(allowance);
                }
            }
            Action::Forget(id) => around.forgotten.extend(self.journal.remove(&id).map(|_| id)),
            Action::Start(assignment) => {
                around.truth.turn_began(&assignment)?;
                around.started.push(assignment.attempt_id.clone());
                let (allowance, estimate, requests_left) = match &assignment.work {
                    Some(Work::Turn(work)) => {
                        (work.allowance.into(), work.request_estimate.into(), around.rng.u32(1..8))
                    }
                    _ => (Cap::NONE, Amount::ZERO, 0),
                };
                let mut turn = Turn {
                    assignment: *assignment,
                    guard: Guard::new(Tariff::default(), allowance, estimate, true),
                    first_allowance: allowance.amount(),
                    estimate,
                    requests_left,
                    in_flight: None,
                    due: 0,
                };
                turn.ask_model(around);
                self.turns.insert(turn.assignment.attempt_id.clone(), turn);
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
        let mut turn = self.turns.remove(id)?;
        around.truth.turn_ended(&turn.assignment);
        if turn.in_flight.is_some() {
            turn.guard.charge_cut_off(1, Amount { usd: Usd::from_micros(REQUEST), tokens: 0 });
        }
        let mut report = failure.map_or_else(
            || around.truth.success(&turn.assignment, around.rng),
            |failure| failed(id, failure),
        );
        report.usage = Some((&turn.guard.usage()).into());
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

    /// Enforces the lease and the spend rule, as a real supervisor does. A turn that passes both may then
    /// get its next reply, or end.
    fn advance(&mut self, id: &str, around: &mut Surroundings<'_>) -> Option<Input> {
        let now = self.clock(around.now);
        if now >= self.lease_end {
            return self.end(id, Some(Category::NodeLost.into()), around);
        }
        let turn = self.turns.get_mut(id)?;
        match turn.guard.decide(now, turn.stage()).verdict {
            real::Verdict::Stop(failure) => return self.end(id, Some(failure), around),
            real::Verdict::HoldUntil(_) => return None,
            real::Verdict::Go if around.now < turn.due => return None,
            real::Verdict::Go => {}
        }
        let Some(cost) = turn.in_flight else {
            let stalls = turn.guard.usage() != Usage::default() && around.rng.u32(..25) == 0;
            return self.end(id, stalls.then(|| Category::StallTimeout.into()), around);
        };
        turn.meter(cost, around);
        let usage = turn.guard.decide(now, turn.stage()).usage?;
        let wanted = real::wanted(&usage, turn.guard.needed(), turn.estimate, turn.first_allowance);
        let wanted = turn.guard.allowance().with(wanted);
        self.journal.entry(id.to_owned()).and_modify(|entry| entry.usage = usage.clone());
        Some(Input::Usage { attempt_id: id.to_owned(), usage, wanted })
    }
}

impl Turn {
    fn largest(&self) -> Amount {
        self.guard.usage().largest_request.max(self.estimate)
    }

    fn stage(&self) -> Stage {
        if self.in_flight.is_some() { Stage::Working } else { Stage::Finished }
    }

    fn ask_model(&mut self, around: &mut Surroundings<'_>) {
        self.due = around.now + around.rng.u64(200..2500);
        self.in_flight = self.requests_left.checked_sub(1).map(|left| {
            self.requests_left = left;
            let cost = match around.rng.u32(..40) {
                _ if !around.surprises => REQUEST,
                0 => around.rng.u64(REQUEST..4 * REQUEST),
                _ => around.rng.u64(1..=REQUEST),
            };
            around.truth.bill(&self.assignment.attempt_id, cost, self.largest().usd.micros());
            cost
        });
    }

    /// A reply's usage is seen only when the next request is already on its way.
    fn meter(&mut self, cost: u64, around: &mut Surroundings<'_>) {
        let tokens = Tokens { output: 1, ..Tokens::default() };
        self.guard.bill(Reading {
            id: None,
            model: Some("model"),
            tokens,
            cost: Some(Usd::from_micros(cost)),
        });
        self.ask_model(around);
    }
}
