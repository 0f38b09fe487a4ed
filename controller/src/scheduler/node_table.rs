//! The known nodes, with the indexes that must follow every change to one: who offers what, and the lanes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Bound;
use std::sync::Arc;

use remuda_common::binding::Offer;

use super::Node;
use super::lanes::{EligibleNodes, Lanes, Need};
use super::sidelining::Strikes;
use crate::model::{Moment, NodeName, NodeRecord, RunId};

#[derive(Default)]
pub(super) struct Nodes {
    by_name: BTreeMap<NodeName, Node>,
    /// The nodes that offer each binding.
    offered: BTreeMap<String, BTreeSet<NodeName>>,
    lanes: Lanes,
    /// How often a node has changed. Not every change is stored, as the loss of a connection is not.
    updates: u64,
}

impl Nodes {
    pub(super) fn get(&self, name: &str) -> Option<&Node> {
        self.by_name.get(name)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Node> {
        self.by_name.values()
    }

    /// Those whose names sort after `name`.
    pub(super) fn after(&self, name: &str) -> impl Iterator<Item = &Node> {
        self.by_name.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, node)| node)
    }

    /// One offer for each binding that any node offers, from a node with a lease if there is one.
    pub(super) fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.offered.iter().filter_map(|(binding, names)| {
            let nodes = || names.iter().filter_map(|name| self.get(name));
            let node = nodes().find(|node| node.record.offline_since.is_none()).or_else(|| nodes().next())?;
            node.record.profile.offer(binding)
        })
    }

    /// Changes anything about a node but its profile, for which there is [`Self::replace_record`].
    pub(super) fn update<T>(&mut self, name: &NodeName, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        let node = self.by_name.get_mut(name)?;
        self.lanes.remove_node(node);
        self.updates += 1;
        let result = change(node);
        self.lanes.add_node(node);
        Some(result)
    }

    pub(super) fn updates(&self) -> u64 {
        self.updates
    }

    /// Adds the node if it is new. Returns the record that it had.
    pub(super) fn replace_record(&mut self, name: &NodeName, record: NodeRecord) -> NodeRecord {
        self.by_name.entry(name.clone()).or_insert_with(|| Node { name: name.clone(), ..Node::default() });
        let bindings: Vec<_> = record.profile.offers.iter().map(|offer| offer.name.clone()).collect();
        let before = self.update(name, |node| mem::replace(&mut node.record, record)).unwrap_or_default();
        self.withdraw_offers(name, &before);
        for binding in bindings {
            self.offered.entry(binding).or_default().insert(name.clone());
        }
        before
    }

    pub(super) fn remove(&mut self, name: &NodeName) -> Option<NodeRecord> {
        let node = self.by_name.remove(name)?;
        self.lanes.remove_node(&node);
        self.withdraw_offers(name, &node.record);
        Some(node.record)
    }

    fn withdraw_offers(&mut self, name: &NodeName, record: &NodeRecord) {
        for offer in &record.profile.offers {
            if let Some(nodes) = self.offered.get_mut(&offer.name) {
                nodes.remove(name);
                if nodes.is_empty() {
                    self.offered.remove(&offer.name);
                }
            }
        }
    }

    // No lane depends on what the next three change, so they skip the cost of `update`.

    pub(super) fn set_last_heard(&mut self, name: &NodeName, now: Moment) {
        if let Some(node) = self.by_name.get_mut(name) {
            node.last_heard = now;
        }
    }

    /// Returns the time that the node's timer was set for.
    pub(super) fn replace_next_check(&mut self, name: &NodeName, at: Option<Moment>) -> Option<Moment> {
        mem::replace(&mut self.by_name.get_mut(name)?.next_check, at)
    }

    pub(super) fn strikes_mut(&mut self, name: &NodeName) -> Option<&mut BTreeMap<String, Strikes>> {
        self.by_name.get_mut(name).map(|node| &mut node.strikes)
    }

    pub(super) fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    /// The nodes for each of the need's bindings. It makes the need's lane if there is none.
    pub(super) fn eligible_for(&mut self, need: &Need, now: Moment) -> &[EligibleNodes] {
        &self.lanes.open(&Arc::new(need.clone()), &self.by_name, now).eligible
    }

    /// Puts `run` at the back of a lane's queue, and returns its ticket.
    pub(super) fn join_lane(&mut self, need: &Arc<Need>, run: &RunId, now: Moment) -> u64 {
        self.lanes.join(need, run, &self.by_name, now)
    }

    pub(super) fn leave_lane(&mut self, need: &Need, run: &RunId, ticket: u64) {
        self.lanes.leave(need, run, ticket);
    }

    /// Has the lane's next step try the member of the pool after this one first.
    pub(super) fn deal_next_after(&mut self, need: &Arc<Need>, member: usize, now: Moment) {
        self.lanes.open(need, &self.by_name, now).dealt = member + 1;
    }

    #[cfg(test)]
    pub(super) fn offered_bindings(&self) -> usize {
        self.offered.len()
    }
}
