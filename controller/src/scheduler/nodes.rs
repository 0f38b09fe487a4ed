//! Nodes: joining and reconciling, leases and draining.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use remuda_common::binding::Offer;
use remuda_common::failure::Category;

use super::resolve::account_of;
use super::sidelining::Strikes;
use super::steps::Release;
use super::{Effect, Fleet, Refusal, Scheduler, Timer};
use crate::model::{
    AttemptId, Event, EventKind, Moment, NodeName, NodeProfile, NodeRecord, NodeStatus, Report, Standing,
};

/// A node that is quiet for this long gets no new work.
const SILENCE: Duration = Duration::from_secs(15);
/// The least that is waited past a lease. It covers the time that a deposed leader may go on
/// acknowledging heartbeats, and the time that a node takes to kill its turns.
const MIN_GRACE: Duration = Duration::from_secs(5);
/// After this long offline a node is forgotten, and its lost attempts' estimates are final.
const FORGET_AFTER: Duration = Duration::from_hours(7 * 24);

pub(crate) struct Hello {
    pub name: NodeName,
    pub profile: NodeProfile,
    pub status: NodeStatus,
    pub attempts: BTreeSet<AttemptId>,
}

#[derive(Default)]
pub(crate) struct Node {
    pub name: NodeName,
    pub record: NodeRecord,
    pub status: NodeStatus,
    pub last_heard: Moment,
    pub attempts: BTreeSet<AttemptId>,
    pub(super) lost: BTreeSet<AttemptId>,
    pub(super) connected: bool,
    silent: bool,
    next_check: Option<Moment>,
    pub(super) strikes: BTreeMap<String, Strikes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Presence {
    Ready,
    Draining,
    Unavailable,
    Silent,
    Offline,
}

impl Presence {
    pub(crate) const ALL: [Self; 5] =
        [Self::Ready, Self::Draining, Self::Unavailable, Self::Silent, Self::Offline];
}

impl Node {
    pub(crate) fn presence(&self) -> Presence {
        match self {
            _ if self.record.offline_since.is_some() => Presence::Offline,
            _ if self.silent || !self.connected => Presence::Silent,
            _ if self.status.unavailable.is_some() => Presence::Unavailable,
            _ if self.status.draining || self.record.drained => Presence::Draining,
            _ => Presence::Ready,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.presence() == Presence::Ready && self.attempts.len() < self.record.profile.slots as usize
    }

    /// When the node has certainly ended its own turns.
    fn expiry(&self) -> Moment {
        self.last_heard + self.record.lease + (self.record.lease / 4).max(MIN_GRACE)
    }

    fn silence_begins(&self) -> Moment {
        self.last_heard + SILENCE.min(self.record.lease)
    }
}

impl Scheduler {
    /// Accepts a node, and tells it what should exist.
    pub(crate) fn handle_hello(&mut self, mut hello: Hello) -> Result<(), Refusal> {
        let name = hello.name.clone();
        let known = self.fleet.nodes.get(&name);
        if let Some(other) =
            known.filter(|node| node.record.profile.secret_sha256 != hello.profile.secret_sha256)
        {
            // The lock on a local state directory already shows that the other agent is gone.
            if !self.fleet.policy.local && (other.connected || !other.attempts.is_empty()) {
                return Err(Refusal::Taken(format!(
                    "another agent holds the name `{name}`; give this one its own `--name`"
                )));
            }
            self.lose_attempts(&name);
            self.forget_lost_attempts(&name);
        }
        hello.profile.offers.iter_mut().for_each(|offer| self.fleet.apply_terms(offer));
        self.fleet.admit(&name, hello.profile, hello.status);
        self.fleet.out.effects.push((name.clone(), Effect::Welcome));
        self.reconcile(&name, &hello.attempts);
        Ok(())
    }

    fn reconcile(&mut self, name: &NodeName, journalled: &BTreeSet<AttemptId>) {
        let Some(node) = self.fleet.nodes.get(name) else { return };
        let expected: BTreeSet<_> = node.attempts.union(&node.lost).cloned().collect();
        for id in expected.union(journalled) {
            let standing = self.attempt_on(name, id).map(|(_, attempt)| attempt.standing);
            match (standing, journalled.contains(id)) {
                (Some(Standing::Running), true) => {}
                (Some(Standing::Running), false) => {
                    self.fleet.out.effects.push((name.clone(), Effect::Assign(id.clone())))
                }
                (_, true) => self.fleet.out.effects.push((name.clone(), Effect::Cancel(id.clone()))),
                // A node journals before it spawns, so this one never started and cost nothing.
                (_, false) => self.with_attempt(name, id, |fleet, run, position| {
                    let usage = run.attempts()[position].usage.clone();
                    let usage = remuda_common::usage::Usage { estimate: Default::default(), ..usage };
                    fleet.end_attempt(run, position, Report { usage, ..Report::failed(Category::Canceled) });
                }),
            }
        }
    }

    pub(crate) fn handle_heartbeat(&mut self, name: &NodeName, sequence: u64) {
        let now = self.fleet.now;
        let Some(node) = self.fleet.nodes.get_mut(name).filter(|node| node.connected) else { return };
        node.last_heard = now;
        if node.silent {
            self.fleet.update_node(name, |node| node.silent = false);
        }
        self.fleet.out.effects.push((name.clone(), Effect::HeartbeatAck(sequence)));
    }

    pub(crate) fn handle_status(&mut self, name: &NodeName, status: NodeStatus) {
        let before = self.fleet.update_node(name, |node| std::mem::replace(&mut node.status, status));
        if status.unavailable.is_some()
            && before.is_some_and(|before| before.unavailable != status.unavailable)
        {
            self.fleet.emit(Event { failure: status.unavailable, ..about(name, EventKind::NodeUnavailable) });
        }
    }

    /// The lease runs on: reconnecting is routine and costs no turn.
    pub(crate) fn handle_disconnect(&mut self, name: &NodeName) {
        self.fleet.update_node(name, |node| node.connected = false);
    }

    pub(crate) fn set_drained(
        &mut self,
        name: &NodeName,
        drained: bool,
        actor: &str,
    ) -> Result<&Node, Refusal> {
        let unknown =
            || Refusal::NotFound(format!("there is no node {:?}; `remuda nodes` lists them", &**name));
        self.fleet.update_node(name, |node| node.record.drained = drained).ok_or_else(unknown)?;
        if !drained {
            self.fleet.lift_sidelinings(name, |_, _| true);
        }
        self.fleet.save_node(name);
        let kind = if drained { EventKind::NodeDrained } else { EventKind::NodeResumed };
        self.fleet.emit(Event { actor: actor.to_owned(), ..about(name, kind) });
        self.fleet.nodes.get(name).ok_or_else(unknown)
    }

    pub(super) fn check_node(&mut self, name: &NodeName) {
        let now = self.fleet.now;
        let Some(node) = self.fleet.nodes.get_mut(name) else { return };
        node.next_check = None;
        match node.record.offline_since {
            Some(since) if since + FORGET_AFTER <= now => {
                self.forget_lost_attempts(name);
                self.fleet
                    .replace_record(name, NodeRecord { offline_since: Some(since), ..NodeRecord::default() });
                self.fleet.nodes.remove(name);
                self.fleet.save_node(name);
                return;
            }
            Some(_) => {}
            None if node.expiry() <= now => self.expire(name),
            None if !node.silent && node.silence_begins() <= now => {
                _ = self.fleet.update_node(name, |node| node.silent = true)
            }
            None => {}
        }
        self.fleet.lift_sidelinings(name, |_, sidelining| sidelining.until <= now);
        self.fleet.watch_node(name);
    }

    fn expire(&mut self, name: &NodeName) {
        let Some(node) = self.fleet.nodes.get(name) else { return };
        let record = NodeRecord { offline_since: Some(self.fleet.now), ..node.record.clone() };
        self.fleet.replace_record(name, record);
        self.handle_disconnect(name);
        self.fleet.save_node(name);
        self.fleet.emit(about(name, EventKind::NodeLost));
        self.fleet.out.effects.push((name.clone(), Effect::Disconnect));
        self.lose_attempts(name);
    }

    fn lose_attempts(&mut self, name: &NodeName) {
        for id in self.fleet.nodes.get(name).map(|node| node.attempts.clone()).unwrap_or_default() {
            self.with_attempt(name, &id, Fleet::lose_attempt);
        }
    }

    fn forget_lost_attempts(&mut self, name: &NodeName) {
        for id in self.fleet.nodes.get(name).map(|node| node.lost.clone()).unwrap_or_default() {
            self.with_attempt(name, &id, Fleet::forget_lost);
        }
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.fleet.nodes.get(name)
    }

    /// Nodes whose names sort after `name`.
    pub(crate) fn nodes_after(&self, name: &str) -> impl Iterator<Item = &Node> {
        self.fleet.nodes.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, node)| node)
    }

    /// Each binding that a known node offers, as one such node does. Nodes with a lease come first.
    pub(crate) fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.fleet.offered.iter().filter_map(|(binding, names)| {
            let nodes = || names.iter().filter_map(|name| self.fleet.nodes.get(name));
            let node = nodes().find(|node| node.record.offline_since.is_none()).or_else(|| nodes().next())?;
            node.record.profile.offer(binding)
        })
    }
}

pub(super) fn about(name: &NodeName, kind: EventKind) -> Event {
    Event { node: Some(name.clone()), ..kind.event() }
}

impl Fleet {
    /// Changes a node, keeping the lanes in step.
    pub(super) fn update_node<T>(
        &mut self,
        name: &NodeName,
        change: impl FnOnce(&mut Node) -> T,
    ) -> Option<T> {
        let node = self.nodes.get_mut(name)?;
        self.lanes.place(node, false);
        let result = change(node);
        self.lanes.place(node, true);
        Some(result)
    }

    /// Changes what a node offers or whether it has a lease, keeping the other indexes in step too.
    fn replace_record(&mut self, name: &NodeName, record: NodeRecord) {
        let blank = || Node { name: name.clone(), ..Node::default() };
        self.nodes.entry(name.clone()).or_insert_with(blank);
        let before = self.update_node(name, |node| std::mem::replace(&mut node.record, record.clone()));
        for (record, present) in before.iter().map(|before| (before, false)).chain([(&record, true)]) {
            for offer in &record.profile.offers {
                let nodes = self.offered.entry(offer.name.clone()).or_default();
                if present {
                    nodes.insert(name.clone())
                } else {
                    nodes.remove(name)
                };
                if record.offline_since.is_none() {
                    self.accounts.entry(account_of(offer).to_owned()).or_default().declare(offer, present);
                }
            }
        }
    }

    pub(super) fn save_node(&mut self, name: &NodeName) {
        self.out.records.nodes.insert(name.clone(), self.nodes.get(name).map(|node| node.record.clone()));
    }

    /// A new leader grants a full term, since it cannot know when the last one heard from the node.
    pub(super) fn restore_node(&mut self, name: &NodeName, record: NodeRecord) {
        let last_heard = record.offline_since.unwrap_or(self.now);
        self.replace_record(name, record);
        self.update_node(name, |node| node.last_heard = last_heard);
        self.watch_node(name);
    }

    fn apply_terms(&self, offer: &mut Offer) {
        let Some(ours) = self.policy.terms.get(&offer.name).cloned() else { return };
        let terms = &mut offer.terms;
        terms.account = ours.account.or(terms.account.take());
        terms.max_concurrent = ours.max_concurrent.into_iter().chain(terms.max_concurrent).min();
        terms.first_request_usd = ours.first_request_usd.or(terms.first_request_usd);
        terms.first_request_tokens = ours.first_request_tokens.or(terms.first_request_tokens);
        terms.independence_domain = ours.independence_domain.or(terms.independence_domain.take());
    }

    fn admit(&mut self, name: &NodeName, profile: NodeProfile, status: NodeStatus) {
        let before = self.nodes.get(name).map(|node| node.record.clone()).unwrap_or_default();
        let restarted = before.profile.incarnation != profile.incarnation;
        let joined = restarted || before.offline_since.is_some();
        let record = NodeRecord {
            profile,
            // If the welcome is lost, the node goes on under the term that it was told before.
            lease: if joined { self.policy.lease } else { self.policy.lease.max(before.lease) },
            offline_since: None,
            drained: before.drained,
            sidelined: if restarted { BTreeMap::new() } else { before.sidelined.clone() },
        };
        if record != before {
            self.replace_record(name, record);
            self.save_node(name);
        }
        let now = self.now;
        self.update_node(name, |node| {
            (node.connected, node.silent, node.last_heard, node.status) = (true, false, now, status);
            node.strikes.retain(|_, _| !restarted);
        });
        self.watch_node(name);
        if joined {
            self.emit(about(name, EventKind::NodeJoined));
            self.release_everywhere(Release::Operator);
        }
    }

    /// Sets the node's one timer. Heartbeats leave it alone; when it fires early it is set again.
    pub(super) fn watch_node(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let own = match node.record.offline_since {
            Some(since) => since + FORGET_AFTER,
            None if node.silent => node.expiry().min(self.now + SILENCE),
            None => node.silence_begins(),
        };
        let at = node.record.sidelined.values().map(|sidelining| sidelining.until).fold(own, Moment::min);
        if let Some(before) = node.next_check.replace(at) {
            self.timers.remove(&(before, Timer::Node(name.clone())));
        }
        self.timers.insert((at, Timer::Node(name.clone())));
    }
}
