//! Lanes: for each kind of waiting work, the runs in line and the nodes that could take it.
//!
//! Steps that need the same things share a lane, and each change to a node updates the lanes. So
//! placing a step looks at no other step, run or node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use remuda_common::binding::Offer;
use remuda_common::config::allows_repository;
use remuda_common::wire::{LOCAL_PATHS, PLAN_MARKS, SANDBOX, STEERING, WORKSPACE_RULES};

use super::resolve::{account_of, domain_of};
use super::{Node, Offers, Run};
use crate::model::{Moment, NodeName, NodeProfile, RunId, StepSpec, WantedNode};

/// An empty lane is kept this long, since making one reads every node.
const IDLE_LANE_TTL: Duration = Duration::from_mins(1);

/// Everything that decides which nodes can take a piece of work.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Need {
    /// Any of these; none for work without a turn.
    pub bindings: Vec<String>,
    pub project: String,
    /// A batch has lanes of its own, so that it holds up no other run while its budget is all reserved.
    pub batch: String,
    pub labels: BTreeMap<String, String>,
    pub system: Option<String>,
    pub url: Option<String>,
    pub local_paths: bool,
    pub plan_marks: bool,
    pub workspace_rules: bool,
    pub sandbox: bool,
    pub steering: bool,
    /// A local caller's, which take the place of the node's.
    pub offers: Option<Offers>,
    pub requires: Vec<String>,
    /// The only node that will do, since it holds a session that must be resumed.
    pub node: Option<NodeName>,
    /// Nodes, each with a binding, that lack the model.
    pub excluded: Vec<(NodeName, String)>,
    /// Independence domains that it must stay out of.
    pub other_domains: Vec<String>,
}

impl Need {
    /// What any work of `run` needs, and so all that a merge does.
    pub(super) fn of_run(run: &Run) -> Self {
        Self {
            project: run.spec.project.clone(),
            batch: run.spec.batch.clone(),
            labels: run.spec.options.labels.clone(),
            system: run.spec.options.system.clone(),
            url: run.spec.url().map(str::to_owned),
            local_paths: run.spec.needs_local_paths(),
            plan_marks: run.spec.sets_marks(),
            workspace_rules: run.spec.needs_workspace_rules(),
            sandbox: run.spec.options.sandbox,
            offers: run.caller.as_ref().map(|caller| caller.offers.clone()),
            ..Self::default()
        }
    }

    pub(super) fn is_for_turn(&self) -> bool {
        !self.bindings.is_empty()
    }

    pub(super) fn wanted_node(&self) -> WantedNode {
        WantedNode {
            bindings: self.bindings.clone(),
            requires: self.requires.clone(),
            other_domains: self.other_domains.clone(),
            labels: self.labels.clone(),
            system: self.system.clone(),
            allows_url: self.url.is_some(),
            follows_workspace_rules: self.workspace_rules,
            has_sandbox: self.sandbox,
            can_be_steered: self.steering,
            session_holder: self.node.clone(),
            project: self.project.clone(),
        }
    }

    pub(super) fn offer<'a>(&'a self, profile: &'a NodeProfile, binding: &str) -> Option<&'a Offer> {
        match &self.offers {
            Some(offers) => offers.all.iter().find(|offer| offer.name == binding),
            None => profile.offer(binding),
        }
    }

    pub(super) fn admits_node(&self, name: &NodeName, profile: &NodeProfile) -> bool {
        profile.serves(&self.project)
            && self.node.as_ref().is_none_or(|only| only == name)
            && self.labels.iter().all(|(key, value)| profile.labels.get(key) == Some(value))
            && profile.suits(self.system.as_deref())
            && self.url.as_ref().is_none_or(|url| allows_repository(&profile.repositories, url))
            && (!self.local_paths || profile.can(LOCAL_PATHS))
            && (!self.workspace_rules || profile.can(WORKSPACE_RULES))
            && (!self.plan_marks || profile.can(PLAN_MARKS))
            && (!self.sandbox || profile.can(SANDBOX))
            && (!self.steering || profile.can(STEERING))
    }

    fn admits_offer(&self, node: &NodeName, offer: &Offer) -> bool {
        let has = |required: &String| match required.as_str() {
            "native_fanout" => offer.fans_out,
            "resume" => offer.resumes,
            "append_system_prompt" => offer.appends_system_prompt,
            StepSpec::SUBAGENTS => offer.has_subagents,
            _ => false,
        };
        self.requires.iter().all(has)
            && !self.excluded.iter().any(|(name, binding)| name == node && *binding == offer.name)
            && !self.other_domains.iter().any(|domain| domain == domain_of(offer))
    }
}

/// The nodes for one of a lane's bindings.
#[derive(Default)]
pub(super) struct EligibleNodes {
    /// Nodes that can start it now, by account and then by load.
    pub free: BTreeMap<String, BTreeSet<(usize, NodeName)>>,
    /// Nodes with a lease that could, given a slot.
    pub usable: BTreeSet<NodeName>,
    pub sidelined: BTreeSet<NodeName>,
}

pub(super) struct Lane {
    /// One for each of the need's bindings, or one in all for work without a turn.
    pub eligible: Vec<EligibleNodes>,
    /// Runs by their tickets, which rise.
    queue: BTreeSet<(u64, RunId)>,
    /// How many steps have been dealt to the pool's members.
    pub dealt: usize,
    last_used: Moment,
}

impl Lane {
    /// Adds a node to, or removes it from, every set that it belongs in as it now is.
    fn edit(&mut self, need: &Need, node: &Node, edit: Edit) {
        let profile = &node.record.profile;
        if node.record.offline_since.is_some() || !need.admits_node(&node.name, profile) {
            return;
        }
        for (member, eligible) in self.eligible.iter_mut().enumerate() {
            let (account, sidelined) = match need.bindings.get(member) {
                None => ("", false),
                Some(binding) => {
                    match need.offer(profile, binding).filter(|offer| need.admits_offer(&node.name, offer)) {
                        Some(offer) => (account_of(offer), node.record.sidelined.contains_key(binding)),
                        None => continue,
                    }
                }
            };
            let set = if sidelined { &mut eligible.sidelined } else { &mut eligible.usable };
            edit.apply(set, node.name.clone());
            if !sidelined && node.has_room() {
                let free = eligible.free.entry(account.to_owned()).or_default();
                edit.apply(free, (node.attempts.len(), node.name.clone()));
                if free.is_empty() {
                    eligible.free.remove(account);
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Edit {
    Add,
    Remove,
}

impl Edit {
    fn apply<T: Ord>(self, set: &mut BTreeSet<T>, value: T) {
        match self {
            Self::Add => set.insert(value),
            Self::Remove => set.remove(&value),
        };
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    lanes: BTreeMap<Arc<Need>, Lane>,
    /// The lanes with a run in line.
    busy: BTreeSet<Arc<Need>>,
    last_ticket: u64,
    last_sweep: Moment,
}

impl Lanes {
    pub(super) fn get(&self, need: &Need) -> Option<&Lane> {
        self.lanes.get(need)
    }

    /// The lane for `need`, made if there is none.
    pub(super) fn open(
        &mut self,
        need: &Arc<Need>,
        nodes: &BTreeMap<NodeName, Node>,
        now: Moment,
    ) -> &mut Lane {
        if now.since(self.last_sweep) > IDLE_LANE_TTL {
            self.last_sweep = now;
            self.lanes.retain(|_, lane| !lane.queue.is_empty() || now.since(lane.last_used) < IDLE_LANE_TTL);
        }
        let lane = self.lanes.entry(need.clone()).or_insert_with(|| {
            let eligible = (0..need.bindings.len().max(1)).map(|_| EligibleNodes::default()).collect();
            let mut lane = Lane { eligible, queue: BTreeSet::new(), dealt: 0, last_used: now };
            nodes.values().for_each(|node| lane.edit(need, node, Edit::Add));
            lane
        });
        lane.last_used = now;
        lane
    }

    /// Call it before the node changes, since the node's state says which sets it is in.
    pub(super) fn remove_node(&mut self, node: &Node) {
        self.lanes.iter_mut().for_each(|(need, lane)| lane.edit(need, node, Edit::Remove));
    }

    pub(super) fn add_node(&mut self, node: &Node) {
        self.lanes.iter_mut().for_each(|(need, lane)| lane.edit(need, node, Edit::Add));
    }

    /// Puts `run` at the back of the line, and returns its ticket.
    pub(super) fn join(
        &mut self,
        need: &Arc<Need>,
        run: &RunId,
        nodes: &BTreeMap<NodeName, Node>,
        now: Moment,
    ) -> u64 {
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        self.open(need, nodes, now).queue.insert((ticket, run.clone()));
        self.busy.insert(need.clone());
        ticket
    }

    pub(super) fn leave(&mut self, need: &Need, run: &RunId, ticket: u64) {
        if let Some(lane) = self.lanes.get_mut(need) {
            lane.queue.remove(&(ticket, run.clone()));
            if lane.queue.is_empty() {
                self.busy.remove(need);
            }
        }
    }

    pub(super) fn busy(&self) -> impl Iterator<Item = &Arc<Need>> {
        self.busy.iter()
    }

    /// The runs in line for work that no other node may take.
    pub(super) fn runs_tied_to(&self, node: &NodeName) -> impl Iterator<Item = &RunId> {
        let tied = self.busy.iter().filter(move |need| need.node.as_ref() == Some(node));
        tied.filter_map(|need| self.get(need)).flat_map(|lane| &lane.queue).map(|(_, run)| run)
    }

    pub(super) fn head(&self, need: &Need) -> Option<&(u64, RunId)> {
        self.lanes.get(need)?.queue.first()
    }
}
