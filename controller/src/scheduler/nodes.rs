//! What is known of one node, and the commands that read, drain and resume nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use remuda_common::binding::Offer;

use super::lanes::Need;
use super::resolve::account_of;
use super::sidelining::Strikes;
use super::{Fleet, Refusal, Scheduler};
use crate::model::{AttemptId, Event, EventKind, Moment, NodeName, NodeRecord, NodeStatus, RunSpec};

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
        let unavailable = status.unavailable;
        let before = self.fleet.nodes.update(name, |node| mem::replace(&mut node.status, status));
        if unavailable.is_some() && before.is_some_and(|before| before.unavailable != unavailable) {
            self.fleet.emit(Event { failure: unavailable, ..EventKind::NodeUnavailable.about(name) });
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
        self.fleet.nodes.update(name, |node| node.record.drained = drained).ok_or_else(unknown)?;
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

    /// A connected node that may fetch the run's repository and can make patches. One of `preferred` will have
    /// a mirror of it already.
    pub(crate) fn node_for_patches(&self, run: &RunSpec, preferred: &[NodeName]) -> Option<NodeName> {
        let need = Need {
            project: run.project.clone(),
            labels: run.options.labels.clone(),
            system: run.options.system.clone(),
            url: run.url().map(str::to_owned),
            local_paths: run.needs_local_paths(),
            steering: true,
            ..Need::default()
        };
        let mut nodes = preferred.iter().filter_map(|name| self.node(name)).chain(self.nodes());
        let found = nodes.find(|node| node.connected && need.admits_node(&node.name, &node.record.profile));
        found.map(|node| node.name.clone())
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.fleet.nodes.iter()
    }

    /// Nodes whose names sort after `name`.
    pub(crate) fn nodes_after(&self, name: &str) -> impl Iterator<Item = &Node> {
        self.fleet.nodes.after(name)
    }

    /// Each binding that a known node offers, as one such node does. Nodes with a lease come first.
    pub(crate) fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.fleet.nodes.offers()
    }
}

impl Fleet {
    /// Changes what a node offers or whether it has a lease, and the accounts' limits with it.
    pub(super) fn replace_record(&mut self, name: &NodeName, record: NodeRecord) {
        for offer in leased_offers(&record) {
            self.accounts.entry(account_of(offer).to_owned()).or_default().add_offer(offer);
        }
        let before = self.nodes.replace_record(name, record);
        self.withdraw_from_accounts(&before);
    }

    pub(super) fn remove_node(&mut self, name: &NodeName) {
        if let Some(record) = self.nodes.remove(name) {
            self.withdraw_from_accounts(&record);
            self.save_node(name);
        }
    }

    fn withdraw_from_accounts(&mut self, record: &NodeRecord) {
        for offer in leased_offers(record) {
            if let Some(account) = self.accounts.get_mut(account_of(offer)) {
                account.remove_offer(offer);
            }
        }
    }

    /// Has the node's row written, or deleted if the node is gone.
    pub(super) fn save_node(&mut self, name: &NodeName) {
        self.out.records.nodes.insert(name.clone(), self.nodes.get(name).map(|node| node.record.clone()));
    }
}

/// A node's offers count towards their accounts only while it has a lease.
fn leased_offers(record: &NodeRecord) -> &[Offer] {
    if record.offline_since.is_none() { &record.profile.offers } else { &[] }
}
