//! Runs the fleet one tick at a time. The decisions are the real controller's; the store, the network and the
//! faults are simulated here.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use remuda_common::money::Usd;
use remuda_common::usage::Cap;
use remuda_controller::simulation::{Disk, Leader, Rules};
use remuda_node_agent::simulation::Input;
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message as Up;
use remuda_proto::v1::link_response::Message as Down;

use super::Verdict;
use super::fairness;
use super::invariants::{Truth, ensure};
use super::network::Stream;
use super::node::{Node, Surroundings};
use super::turns::REQUEST;
use super::user::{User, waits_for_a_person};

const TICK: u64 = 200;
const LEASE: Duration = Duration::from_secs(6);
const FAULTS_UNTIL: u64 = 60_000;
/// With no more faults, everything must have come to rest by then.
const LIVENESS_LIMIT: u64 = 1_200_000;
/// Noon on some day, so that no period ends meanwhile.
const EPOCH: u64 = 20_000 * 86_400_000 + 43_200_000;
/// A user who steers gives a command in one tick out of this many.
const TICKS_PER_COMMAND: u32 = 10;

/// A safeguard to take away, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    NoEpochFence,
    NoAttemptFence,
    AcknowledgeBeforeCommit,
    NoWeights,
}

#[derive(Clone, Copy)]
pub(super) struct Scenario {
    pub nodes: usize,
    pub steps: usize,
    pub capped: bool,
    /// Every turn goes through the gateway.
    pub gated: bool,
    /// The user also pauses, resumes, cancels, retries and resubmits runs, and some turns fail for good.
    pub steered: bool,
    /// Agents ask questions and steps need sign-offs. The user sees to those, and also tells and stops steps.
    pub attended: bool,
    /// Each plan is of another project.
    pub has_teams: bool,
    pub flaw: Option<Flaw>,
}

struct Term {
    /// `None` once it has crashed or learnt that it is deposed.
    leader: Option<Leader>,
    frozen_until: u64,
}

/// Where a node stands in the network.
#[derive(Clone, Default)]
struct Site {
    stream: Option<u64>,
    down_until: u64,
    cut_off_until: u64,
}

pub(super) struct World {
    scenario: Scenario,
    rng: Rng,
    now: u64,
    cap: Option<u64>,
    surprises: bool,
    disk: Disk,
    terms: Vec<Term>,
    next_election: Option<u64>,
    nodes: Vec<Node>,
    sites: Vec<Site>,
    streams: BTreeMap<u64, Stream>,
    streams_opened: u64,
    user: User,
    truth: Truth,
}

impl World {
    pub(super) fn new(seed: u64, scenario: Scenario) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            cap: scenario.capped.then(|| REQUEST * scenario.steps as u64 * rng.u64(1..8)),
            surprises: rng.bool(),
            user: User::new(&scenario, &mut rng),
            nodes: (0..scenario.nodes).map(|index| Node::new(index, scenario.gated, &mut rng)).collect(),
            sites: vec![Site::default(); scenario.nodes],
            now: 0,
            disk: Disk::default(),
            terms: Vec::new(),
            next_election: Some(0),
            streams: BTreeMap::new(),
            streams_opened: 0,
            truth: Truth::new(scenario.steered),
            scenario,
            rng,
        }
    }

    pub(super) fn run(&mut self) -> Verdict {
        while !self.is_at_rest() {
            ensure(self.now < LIVENESS_LIMIT, || format!("it never came to rest: {:?}", self.disk.runs()))?;
            self.now += TICK;
            if self.has_faults() {
                self.inject_faults();
            }
            if self.next_election.is_some_and(|due| due <= self.now) {
                self.elect();
            }
            (0..self.terms.len()).try_for_each(|term| self.serve(term))?;
            (0..self.nodes.len()).try_for_each(|node| self.tend(node))?;
            self.streams.retain(|_, stream| !(stream.closed_by_node && stream.closed_by_controller));
        }
        let reserved = self
            .terms
            .last()
            .and_then(|term| term.leader.as_ref()?.budget())
            .map(|(_, reserved)| reserved.usd);
        ensure(reserved.is_none_or(|reserved| reserved == Usd::ZERO), || {
            format!("{reserved:?} is still reserved")
        })?;
        self.truth.check_outcome(&self.disk, self.cap)
    }

    pub(super) fn disk(&self) -> &Disk {
        &self.disk
    }

    /// By how many micro-dollars the bill has passed the cap, or else fallen short of it.
    pub(super) fn overshoot(&self) -> i64 {
        self.truth.billed() as i64 - self.cap.unwrap() as i64
    }

    fn elect(&mut self) {
        self.next_election = None;
        let cap = Cap { usd: self.cap.map(Usd::from_micros), tokens: None };
        let teams = if self.scenario.flaw == Some(Flaw::NoWeights) { &[][..] } else { &fairness::TEAMS };
        let weights = teams.iter().map(|&(project, weight)| (project.to_owned(), weight)).collect();
        let rules = Rules { lease: LEASE, cap, max_queued_steps: self.scenario.steps, weights };
        let leader = Some(Leader::elect(&mut self.disk, EPOCH + self.now, &rules));
        self.terms.push(Term { leader, frozen_until: 0 });
    }

    fn has_faults(&self) -> bool {
        self.now < FAULTS_UNTIL
    }

    fn is_at_rest(&self) -> bool {
        let settled = |site: &Site| {
            site.stream.is_some_and(|id| {
                self.streams[&id].welcomed && self.streams[&id].term + 1 == self.terms.len()
            })
        };
        self.now.is_multiple_of(2000)
            && self.user.has_submitted_all()
            && !(self.scenario.steered && self.has_faults())
            && self.truth.paused_runs().next().is_none()
            && self.next_election.is_none()
            && self.nodes.iter().all(Node::is_idle)
            && self.sites.iter().all(settled)
            && self.disk.runs().iter().all(|run| run.state() != pb::RunState::Running)
            && !self.disk.runs().iter().any(|run| self.disk.steps(&run.id).iter().any(waits_for_a_person))
    }

    /// Whether a fault with these odds strikes now.
    fn one_in(&mut self, chances: u32) -> bool {
        self.has_faults() && self.rng.u32(..chances) == 0
    }

    fn inject_faults(&mut self) {
        for node in 0..self.nodes.len() {
            if self.one_in(300) {
                self.nodes[node].crash(&mut self.truth, self.now.is_multiple_of(2 * TICK));
                self.hang_up(node);
                self.sites[node].down_until = self.now + self.rng.u64(..20_000);
            } else if self.one_in(150) {
                self.sites[node].cut_off_until = self.now + self.rng.u64(..25_000);
            }
        }
        // A frozen leader is replaced if it stays so for long. One that loses its lock never notices by itself.
        if self.next_election.is_some() {
            return;
        }
        let Some(term) = self.terms.len().checked_sub(1) else { return };
        if self.one_in(200) {
            let frozen = self.rng.u64(..20_000);
            self.terms[term].frozen_until = self.now + frozen;
            self.next_election = (frozen > 5000).then_some(self.now + 5000);
        } else if self.one_in(300) {
            self.next_election = Some(self.now);
        }
    }

    fn end_term(&mut self, term: usize) {
        self.terms[term].leader = None;
        self.streams
            .values_mut()
            .filter(|stream| stream.term == term)
            .for_each(|stream| stream.closed_by_controller = true);
        if term + 1 == self.terms.len() {
            self.next_election.get_or_insert(self.now + self.rng.u64(..8000));
        }
    }

    /// One pass of a controller's loop, which may crash before, during or after its commit.
    fn serve(&mut self, term: usize) -> Verdict {
        if self.terms[term].frozen_until > self.now {
            return Ok(());
        }
        let Some(mut leader) = self.terms[term].leader.take() else { return Ok(()) };
        leader.set_time(EPOCH + self.now);
        self.read_streams(term, &mut leader);
        self.user.submit_next_plan(&mut leader, &self.disk);
        if self.scenario.steered && !leader.is_deposed(&self.disk) {
            self.steer(&mut leader);
        }
        if self.scenario.attended
            && !leader.is_deposed(&self.disk)
            && self.rng.u32(..TICKS_PER_COMMAND / 2) == 0
        {
            self.user.attend(&mut leader, &self.disk, self.has_faults(), &mut self.rng);
        }

        let mut decision = leader.decide();
        fairness::check(&leader, &decision)?;
        if self.scenario.flaw == Some(Flaw::AcknowledgeBeforeCommit) {
            self.send(leader.take_messages(&mut decision));
        }
        if decision.must_commit {
            let is_fenced_off =
                leader.is_deposed(&self.disk) && self.scenario.flaw != Some(Flaw::NoEpochFence);
            let crashes_before_commit = decision.has_rows() && self.one_in(120);
            if is_fenced_off || crashes_before_commit {
                self.end_term(term);
                return Ok(());
            }
            leader.commit(&mut self.disk, &decision);
        }
        self.truth.check_new_events(&self.disk)?;
        if let (Some(cap), Some((spent, reserved))) = (self.cap, leader.budget()) {
            let promised = (spent + reserved).usd.micros();
            ensure(promised <= cap + self.truth.worst_case(), || {
                format!("{spent:?} and {reserved:?} pass a cap of {cap}")
            })?;
        }
        let crashes_after_commit = decision.has_rows() && self.one_in(120);
        if crashes_after_commit {
            self.end_term(term);
            return Ok(());
        }
        self.send(leader.take_messages(&mut decision));
        self.terms[term].leader = Some(leader);
        Ok(())
    }

    /// Once the faults have stopped, the user only resumes what they paused, so that everything can end.
    fn steer(&mut self, leader: &mut Leader) {
        if !self.has_faults() {
            return self.truth.paused_runs().for_each(|run| leader.resume(run));
        }
        let gives_command = self.one_in(TICKS_PER_COMMAND);
        if gives_command {
            self.user.give_command(leader, &self.disk, &mut self.rng);
        }
    }

    fn read_streams(&mut self, term: usize, leader: &mut Leader) {
        for (&serial, stream) in &mut self.streams {
            let is_cut_off = self.sites[stream.node].cut_off_until > self.now;
            if stream.term != term || stream.closed_by_controller || is_cut_off {
                continue;
            }
            let name = &self.nodes[stream.node].name;
            while let Some(message) = stream.up.receive(self.now) {
                if let (Some(Flaw::NoAttemptFence), Up::Report(report)) = (self.scenario.flaw, &message) {
                    credit_to_latest_attempt(report, leader, &self.truth, &self.disk);
                }
                match message {
                    Up::Hello(hello) if !stream.greeted => {
                        stream.greeted = true;
                        let is_accepted = leader.connect(serial, hello);
                        stream.closed_by_controller = !is_accepted;
                    }
                    message => leader.receive(name, serial, message),
                }
            }
            if stream.closed_by_node {
                leader.disconnect(name, serial);
                stream.closed_by_controller = true;
            }
        }
    }

    fn send(&mut self, messages: Vec<(u64, Option<pb::LinkResponse>)>) {
        let faulty = self.has_faults();
        for (serial, message) in messages {
            let Some(stream) = self.streams.get_mut(&serial) else { continue };
            match message.and_then(|message| message.message) {
                Some(message) => {
                    stream.welcomed |= matches!(message, Down::Welcome(_));
                    stream.down.send(message, self.now, faulty.then_some(&mut self.rng));
                }
                None => stream.closed_by_controller = true,
            }
        }
    }

    fn hang_up(&mut self, node: usize) {
        if let Some(stream) = self.sites[node].stream.take().and_then(|id| self.streams.get_mut(&id)) {
            stream.closed_by_node = true;
        }
    }

    /// One tick of a node: it boots, connects, reads what has arrived, and works.
    fn tend(&mut self, node: usize) -> Verdict {
        if self.sites[node].down_until > self.now {
            return Ok(());
        }
        if !self.nodes[node].is_up() {
            self.act(node, Node::boot)?;
        }
        let reachable = self.sites[node].cut_off_until <= self.now;
        if let Some(term) = self.terms.len().checked_sub(1).filter(|&term| self.terms[term].leader.is_some())
            && self.sites[node].stream.is_none()
            && reachable
        {
            self.streams_opened += 1;
            self.streams.insert(self.streams_opened, Stream::new(node, term, &mut self.rng));
            self.sites[node].stream = Some(self.streams_opened);
            self.act(node, |node, around| node.handle(Input::Connected, around))?;
        }
        while reachable && let Some(stream) = self.sites[node].stream.and_then(|id| self.streams.get_mut(&id))
        {
            let input = match stream.down.receive(self.now) {
                Some(message) => Input::Message(Box::new(message)),
                None if stream.has_ended_for_node() => {
                    self.hang_up(node);
                    Input::Disconnected
                }
                None => break,
            };
            self.act(node, |node, around| node.handle(input, around))?;
        }
        self.act(node, Node::work)
    }

    /// Lets a node do something, sends what it said, and checks what it started and forgot.
    fn act(
        &mut self,
        node: usize,
        action: impl FnOnce(&mut Node, &mut Surroundings<'_>) -> Verdict,
    ) -> Verdict {
        let faulty = self.has_faults();
        let mut around = Surroundings {
            now: self.now,
            rng: &mut self.rng,
            truth: &mut self.truth,
            surprises: self.surprises,
            sent: Vec::new(),
            forgotten: Vec::new(),
            started: Vec::new(),
            hung_up: false,
        };
        action(&mut self.nodes[node], &mut around)?;
        let Surroundings { sent, forgotten, started, hung_up, .. } = around;
        if let Some(stream) = self.sites[node].stream.and_then(|id| self.streams.get_mut(&id)) {
            sent.into_iter()
                .for_each(|message| stream.up.send(message, self.now, faulty.then_some(&mut self.rng)));
        }
        if hung_up {
            self.hang_up(node);
        }
        started.iter().try_for_each(|id| {
            ensure(self.disk.awaits(id), || format!("attempt {id} started, and the store does not know it"))
        })?;
        forgotten.iter().try_for_each(|id| {
            ensure(!self.disk.awaits(id), || format!("a node forgot a report that the store lacks: {id}"))
        })
    }
}

/// The flaw of matching a report by its step, whichever attempt it came from.
fn credit_to_latest_attempt(report: &pb::Report, leader: &mut Leader, truth: &Truth, disk: &Disk) {
    let Some((run, step)) = truth.steps.get(&report.attempt_id) else { return };
    let step = disk.steps(run).into_iter().find(|own| own.id == *step);
    let Some(latest) = step.and_then(|mut step| step.attempts.pop()) else { return };
    if latest.id != report.attempt_id {
        leader.forge_report(&latest.node, pb::Report { attempt_id: latest.id, ..report.clone() });
    }
}
