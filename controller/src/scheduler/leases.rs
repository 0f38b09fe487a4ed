//! Tracks each node's lease. Heartbeats renew it. Without them the node counts as silent, then as offline,
//! and is at last forgotten.

use std::time::Duration;

use super::{Effect, Fleet, Node, Scheduler, Timer};
use crate::model::{EventKind, Moment, NodeName, NodeRecord};

/// A node that is quiet for this long gets no new work.
const SILENCE: Duration = Duration::from_secs(15);
/// The least that is waited past a lease. It covers the time that a deposed leader may go on
/// acknowledging heartbeats, and the time that a node takes to kill its turns.
const MIN_GRACE: Duration = Duration::from_secs(5);
/// After this long offline a node is forgotten, and its lost attempts' estimates are final.
const FORGET_AFTER: Duration = Duration::from_hours(7 * 24);

impl Node {
    /// When the node has certainly ended its own turns.
    fn expiry(&self) -> Moment {
        self.last_heard + self.record.lease + (self.record.lease / 4).max(MIN_GRACE)
    }

    fn silence_begins(&self) -> Moment {
        self.last_heard + SILENCE.min(self.record.lease)
    }
}

impl Scheduler {
    pub(crate) fn handle_heartbeat(&mut self, name: &NodeName, sequence: u64) {
        let now = self.fleet.now;
        let Some(node) = self.fleet.nodes.get(name).filter(|node| node.connected) else { return };
        if node.silent {
            self.fleet.nodes.update(name, |node| node.silent = false);
        }
        self.fleet.nodes.set_last_heard(name, now);
        self.fleet.out.effects.push((name.clone(), Effect::HeartbeatAck(sequence)));
    }

    /// Counts every lease from now. When the controller's clock leaps, a node's does not, and it is still at work.
    pub(crate) fn restart_leases(&mut self) {
        let names: Vec<_> = self.fleet.nodes.iter().map(|node| node.name.clone()).collect();
        for name in names {
            if self.fleet.has_lease(&name) {
                self.fleet.nodes.set_last_heard(&name, self.fleet.now);
            }
        }
    }

    /// The node keeps its lease and its turns, since reconnecting is routine.
    pub(crate) fn handle_disconnect(&mut self, name: &NodeName) {
        self.fleet.nodes.update(name, |node| node.connected = false);
    }

    /// Does whatever is due when the node's timer fires.
    pub(super) fn check_node(&mut self, name: &NodeName) {
        let now = self.fleet.now;
        self.fleet.nodes.replace_next_check(name, None);
        let Some(node) = self.fleet.nodes.get(name) else { return };
        match node.record.offline_since {
            Some(since) if since + FORGET_AFTER <= now => {
                self.forget_lost_attempts(name);
                return self.fleet.remove_node(name);
            }
            Some(_) => {}
            None if node.expiry() <= now => self.expire(name),
            None if !node.silent && node.silence_begins() <= now => {
                self.fleet.nodes.update(name, |node| node.silent = true);
            }
            None => {}
        }
        self.fleet.lift_sidelinings(name, |_, sidelining| sidelining.until <= now);
        self.fleet.set_node_timer(name);
    }

    fn expire(&mut self, name: &NodeName) {
        let Some(node) = self.fleet.nodes.get(name) else { return };
        let record = NodeRecord { offline_since: Some(self.fleet.now), ..node.record.clone() };
        self.fleet.replace_record(name, record);
        self.handle_disconnect(name);
        self.fleet.save_node(name);
        self.fleet.emit(EventKind::NodeLost.about(name));
        self.fleet.out.effects.push((name.clone(), Effect::Disconnect));
        self.lose_attempts(name);
        self.fleet.needs_advance.extend(self.fleet.nodes.lanes().runs_tied_to(name).cloned());
    }

    pub(super) fn lose_attempts(&mut self, name: &NodeName) {
        for id in self.fleet.nodes.get(name).map(|node| node.attempts.clone()).unwrap_or_default() {
            self.with_attempt(name, &id, Fleet::lose_attempt);
        }
    }

    pub(super) fn forget_lost_attempts(&mut self, name: &NodeName) {
        for id in self.fleet.nodes.get(name).map(|node| node.lost.clone()).unwrap_or_default() {
            self.with_attempt(name, &id, Fleet::forget_lost);
        }
    }
}

impl Fleet {
    pub(super) fn has_lease(&self, name: &NodeName) -> bool {
        self.nodes.get(name).is_some_and(|node| node.record.offline_since.is_none())
    }

    /// A new leader grants a full lease, since it cannot know when the last one heard from the node.
    pub(super) fn restore_node(&mut self, name: &NodeName, record: NodeRecord) {
        let last_heard = record.offline_since.unwrap_or(self.now);
        self.replace_record(name, record);
        self.nodes.update(name, |node| node.last_heard = last_heard);
        self.set_node_timer(name);
    }

    /// Sets the node's one timer. Heartbeats leave it alone; when it fires early it is set again.
    pub(super) fn set_node_timer(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.get(name) else { return };
        let own = match node.record.offline_since {
            Some(since) => since + FORGET_AFTER,
            None if node.silent => node.expiry().min(self.now + SILENCE),
            None => node.silence_begins(),
        };
        let at = node.record.sidelined.values().map(|sidelining| sidelining.until).fold(own, Moment::min);
        let before = self.nodes.replace_next_check(name, Some(at));
        if let Some(before) = before {
            self.timers.remove(&(before, Timer::Node(name.clone())));
        }
        self.timers.insert((at, Timer::Node(name.clone())));
    }
}
