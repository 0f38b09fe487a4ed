//! The fleet, one tick at a time. Its controllers drive the core as the real engine does.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use remuda_common::money::Usd;
use remuda_common::usage::Cap;
use remuda_controller::simulation::{Disk, Leader};
use remuda_node_agent::simulation::Input;
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message as Up;
use remuda_proto::v1::link_response::Message as Down;

use super::Verdict;
use super::invariants::{Truth, ensure};
use super::network::Stream;
use super::node::{BINDING, Node, REQUEST, Surroundings};

const TICK: u64 = 200;
const LEASE: Duration = Duration::from_secs(6);
const PROOF_INTERVAL: u64 = 1000;
const FAULTS_UNTIL: u64 = 60_000;
/// With no more faults, everything must have come to rest by then.
const LIVENESS_LIMIT: u64 = 1_200_000;
/// Noon on some day, so that no period ends meanwhile.
const EPOCH: u64 = 20_000 * 86_400_000 + 43_200_000;
const RUNS: usize = 2;

/// A safeguard to take away, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    NoEpochFence,
    NoAttemptFence,
    AcknowledgeBeforeCommit,
}

#[derive(Clone, Copy)]
pub(super) struct Scenario {
    pub nodes: usize,
    pub steps: usize,
    pub capped: bool,
    pub flaw: Option<Flaw>,
}

struct Term {
    /// `None` once it has crashed or learnt that it is deposed.
    leader: Option<Leader>,
    frozen_until: u64,
    proven_at: u64,
    /// Each node's current stream.
    links: BTreeMap<usize, usize>,
}

/// Where a node stands in the network.
#[derive(Clone, Default)]
struct Site {
    stream: Option<usize>,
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
    streams: BTreeMap<usize, Stream>,
    streams_opened: usize,
    unsubmitted: Vec<(String, Vec<Vec<usize>>)>,
    truth: Truth,
}

impl World {
    pub(super) fn new(seed: u64, scenario: Scenario) -> Self {
        let mut rng = Rng::with_seed(seed);
        let graph = |rng: &mut Rng| {
            (0..scenario.steps / RUNS)
                .map(|step| Vec::from_iter((step > 0 && rng.bool()).then(|| rng.usize(..step))))
                .collect()
        };
        Self {
            cap: scenario.capped.then(|| REQUEST * scenario.steps as u64 * rng.u64(1..8)),
            surprises: rng.bool(),
            unsubmitted: (0..RUNS).map(|run| (format!("r{run}"), graph(&mut rng))).collect(),
            nodes: (0..scenario.nodes).map(|index| Node::new(index, &mut rng)).collect(),
            sites: vec![Site::default(); scenario.nodes],
            now: 0,
            disk: Disk::default(),
            terms: Vec::new(),
            next_election: Some(0),
            streams: BTreeMap::new(),
            streams_opened: 0,
            truth: Truth::default(),
            scenario,
            rng,
        }
    }

    pub(super) fn run(mut self) -> Verdict {
        while !self.is_at_rest() {
            ensure(self.now < LIVENESS_LIMIT, || format!("it never came to rest: {:?}", self.disk.runs()))?;
            self.now += TICK;
            if self.has_faults() {
                self.inject_faults();
            }
            if self.next_election.take_if(|due| *due <= self.now).is_some() {
                let cap = Cap { usd: self.cap.map(Usd::from_micros), tokens: None };
                let leader = Some(Leader::elect(&mut self.disk, EPOCH + self.now, LEASE, cap));
                self.terms.push(Term {
                    leader,
                    frozen_until: 0,
                    proven_at: self.now,
                    links: BTreeMap::new(),
                });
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
            && self.unsubmitted.is_empty()
            && self.next_election.is_none()
            && self.nodes.iter().all(Node::is_idle)
            && self.sites.iter().all(settled)
            && self.disk.runs().iter().all(|run| run.state() != pb::RunState::Running)
    }

    /// Whether a fault with these odds strikes now.
    fn one_in(&mut self, chances: u32) -> bool {
        self.has_faults() && self.rng.u32(..chances) == 0
    }

    fn inject_faults(&mut self) {
        for node in 0..self.nodes.len() {
            if self.one_in(300) {
                self.nodes[node].crash(&mut self.truth);
                self.hang_up(node);
                self.sites[node].down_until = self.now + self.rng.u64(..20_000);
            } else if self.one_in(150) {
                self.sites[node].cut_off_until = self.now + self.rng.u64(..25_000);
            }
        }
        // A frozen leader is replaced if it stays so for long. One that loses its lock never notices by itself.
        let Some(term) = self.terms.len().checked_sub(1).filter(|_| self.next_election.is_none()) else {
            return;
        };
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
        let frozen = self.terms[term].frozen_until > self.now;
        let Some(mut leader) = self.terms[term].leader.take_if(|_| !frozen) else { return Ok(()) };
        leader.set_time(EPOCH + self.now);
        self.read_streams(term, &mut leader);
        // A client repeats its submission until it has an answer, and its key makes that harmless.
        let known: Vec<_> = if self.unsubmitted.is_empty() { Vec::new() } else { self.disk.runs() };
        self.unsubmitted.retain(|(id, _)| known.iter().all(|run| run.id != *id));
        self.unsubmitted.iter().take(1).for_each(|(id, graph)| _ = leader.submit(id, BINDING, graph));

        let mut decision = leader.decide();
        let messages = std::mem::take(&mut decision.messages);
        let early = self.scenario.flaw == Some(Flaw::AcknowledgeBeforeCommit);
        if early {
            self.send(term, &mut leader, messages.clone());
        }
        let asks_the_store = decision.writes() || self.now >= self.terms[term].proven_at + PROOF_INTERVAL;
        let fenced =
            asks_the_store && !self.disk.is_led_by(&leader) && self.scenario.flaw != Some(Flaw::NoEpochFence);
        if fenced || (decision.writes() && self.one_in(120)) {
            self.end_term(term);
            return Ok(());
        }
        self.disk.commit(&decision);
        self.truth.check_new_events(&self.disk)?;
        if let (Some(cap), Some((spent, reserved))) = (self.cap, leader.budget()) {
            let promised = (spent + reserved).usd.micros();
            ensure(promised <= cap + self.truth.worst_case(), || {
                format!("{spent:?} and {reserved:?} pass a cap of {cap}")
            })?;
        }
        if decision.writes() && self.one_in(120) {
            self.end_term(term);
            return Ok(());
        }
        if asks_the_store {
            self.terms[term].proven_at = self.now;
        }
        self.send(term, &mut leader, if early { Vec::new() } else { messages });
        self.terms[term].leader = Some(leader);
        Ok(())
    }

    fn read_streams(&mut self, term: usize, leader: &mut Leader) {
        let links = &mut self.terms[term].links;
        for (&id, stream) in
            self.streams.iter_mut().filter(|(_, stream)| stream.term == term && !stream.closed_by_controller)
        {
            let name = &self.nodes[stream.node].name;
            if self.sites[stream.node].cut_off_until > self.now {
                continue;
            }
            while let Some(mut message) = stream.up.receive(self.now) {
                match &mut message {
                    Up::Hello(_) if std::mem::replace(&mut stream.greeted, true) => continue,
                    Up::Hello(_) => _ = links.insert(stream.node, id),
                    _ if links.get(&stream.node) != Some(&id) => continue,
                    Up::Report(report) if self.scenario.flaw == Some(Flaw::NoAttemptFence) => {
                        // As if a report were matched by its step, whoever sent it.
                        let step = self.truth.steps.get(&report.attempt_id);
                        let current = step.and_then(|(run, step)| {
                            self.disk.steps(run).into_iter().find(|own| own.id == *step)?.attempts.pop()
                        });
                        if let Some(current) = current.filter(|current| current.id != report.attempt_id) {
                            leader.receive(
                                &current.node,
                                Up::Report(pb::Report { attempt_id: current.id, ..report.clone() }),
                            );
                        }
                    }
                    _ => {}
                }
                stream.closed_by_controller |= !leader.receive(name, message);
            }
            let replaced = stream.greeted && links.get(&stream.node) != Some(&id);
            if stream.closed_by_node && links.get(&stream.node) == Some(&id) {
                links.remove(&stream.node);
                leader.disconnect(name);
            }
            stream.closed_by_controller |= stream.closed_by_node || replaced;
        }
    }

    fn send(&mut self, term: usize, leader: &mut Leader, messages: Vec<(String, Option<pb::LinkResponse>)>) {
        let faulty = self.has_faults();
        for (name, message) in messages {
            let node: usize = name[1..].parse().unwrap();
            let Some(stream) = self.terms[term].links.get(&node).and_then(|id| self.streams.get_mut(id))
            else {
                continue;
            };
            let message = message.and_then(|message| message.message);
            // A stream gets one welcome, and nothing before it.
            if stream.welcomed == matches!(message, Some(Down::Welcome(_))) {
                continue;
            }
            stream.welcomed = true;
            match message {
                Some(message) => stream.down.send(message, self.now, faulty.then_some(&mut self.rng)),
                None => {
                    stream.closed_by_controller = true;
                    self.terms[term].links.remove(&node);
                    leader.disconnect(&name);
                }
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
            self.streams.insert(self.streams_opened, Stream::new(node, term));
            self.sites[node].stream = Some(self.streams_opened);
            self.act(node, |node, around| node.handle(Input::Connected, around))?;
        }
        while let Some(stream) =
            self.sites[node].stream.filter(|_| reachable).and_then(|id| self.streams.get_mut(&id))
        {
            let input = match stream.down.receive(self.now) {
                Some(message) => Input::Message(Box::new(message)),
                None if stream.closed_by_controller => {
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
