//! What is known of each node, and the indexes that follow from it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Bound;

use remuda_common::binding::Offer;

use super::resolve::account_of;
use super::sidelining::Strikes;
use super::{Fleet, Refusal, Scheduler};
use crate::model::{AttemptId, Event, EventKind, Moment, NodeName, NodeRecord, NodeStatus};

#[derive(Default)]
pub(crate) struct Node {
    pub name: NodeName,
    pub record: NodeRecord,
    pub status: NodeStatus,
    pub last_heard: Moment,
    /// The attempts that take up its slots.
    pub attempts: BTreeSet<AttemptId>,
    /// Those that it held when its lease ended, whose spend it may yet report.
    pub(super) lost: BTreeSet<AttemptId>,
    pub(super) connected: bool,
    pub(super) silent: bool,
    /// When its timer is set for.
    pub(super) next_check: Option<Moment>,
    /// By binding.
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
}

impl Scheduler {
    pub(crate) fn handle_status(&mut self, name: &NodeName, status: NodeStatus) {
        let before = self.fleet.update_node(name, |node| mem::replace(&mut node.status, status));
        if status.unavailable.is_some()
            && before.is_some_and(|before| before.unavailable != status.unavailable)
        {
            self.fleet.emit(Event { failure: status.unavailable, ..EventKind::NodeUnavailable.about(name) });
        }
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
        self.fleet.emit(Event { actor: actor.to_owned(), ..kind.about(name) });
        self.fleet.nodes.get(name).ok_or_else(unknown)
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.fleet.nodes.get(name)
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.fleet.nodes.values()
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

impl Fleet {
    /// Changes a node, keeping the lanes in step.
    pub(super) fn update_node<T>(
        &mut self,
        name: &NodeName,
        change: impl FnOnce(&mut Node) -> T,
    ) -> Option<T> {
        let node = self.nodes.get_mut(name)?;
        self.lanes.remove_node(node);
        let result = change(node);
        self.lanes.add_node(node);
        Some(result)
    }

    /// Changes what a node offers or whether it has a lease, keeping the other indexes in step too.
    pub(super) fn replace_record(&mut self, name: &NodeName, record: NodeRecord) {
        self.nodes.entry(name.clone()).or_insert_with(|| Node { name: name.clone(), ..Node::default() });
        if let Some(before) = self.update_node(name, |node| mem::replace(&mut node.record, record.clone())) {
            self.withdraw_offers(name, &before);
        }
        for offer in &record.profile.offers {
            self.offered.entry(offer.name.clone()).or_default().insert(name.clone());
            if record.offline_since.is_none() {
                self.accounts.entry(account_of(offer).to_owned()).or_default().add_offer(offer);
            }
        }
    }

    fn withdraw_offers(&mut self, name: &NodeName, record: &NodeRecord) {
        for offer in &record.profile.offers {
            if let Some(nodes) = self.offered.get_mut(&offer.name) {
                nodes.remove(name);
            }
            if record.offline_since.is_none()
                && let Some(account) = self.accounts.get_mut(account_of(offer))
            {
                account.remove_offer(offer);
            }
        }
    }

    pub(super) fn remove_node(&mut self, name: &NodeName) {
        if let Some(node) = self.nodes.remove(name) {
            self.lanes.remove_node(&node);
            self.withdraw_offers(name, &node.record);
            self.save_node(name);
        }
    }

    /// Has the node's row written, or deleted if the node is gone.
    pub(super) fn save_node(&mut self, name: &NodeName) {
        self.out.records.nodes.insert(name.clone(), self.nodes.get(name).map(|node| node.record.clone()));
    }
}
