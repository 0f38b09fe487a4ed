//! Chooses a binding and a node for each piece of ready work, and starts its attempt.

use std::collections::BTreeSet;
use std::sync::Arc;

use remuda_common::config::allows_repository;
use remuda_common::limits::FANOUT_STEPS;
use remuda_common::usage::Cap;

use super::allowances::{NoAllowance, demands_hard_cap};
use super::lanes::{EligibleNodes, Need};
use super::run::Ready;
use super::{Fleet, Run, Scheduler, resolve, retry};
use crate::model::{Group, Guidance, Hold, NodeName, Remedy, StepIndex, StepSpec, StepState, Work};

/// Why one member of a pool cannot take a step now.
enum Obstacle {
    /// No node or account has room. That is so for every run in the lane, and ends by itself.
    Busy,
    /// The run's own budget is promised to its running turns.
    Throttled,
    Held(Hold),
}

/// Whether a step is the kind that native fan-out may put in one turn with others.
pub(crate) fn may_share_turn(groups: &[Group], spec: &StepSpec, state: &StepState) -> bool {
    spec.group.and_then(|group| groups.get(group)).is_some_and(|group| group.parallel)
        && spec.outputs.is_empty()
        && spec.different_from.is_empty()
        && !spec.needs_sign_off
        && state.guidance == Guidance::default()
        && state.attempts.is_empty()
        && state.saved.is_none()
        && !state.budget.is_set()
}

impl Scheduler {
    /// Serves the project that is owed a slot, and of its runs the one that has waited longest, again and again.
    pub(super) fn dispatch(&mut self) {
        // A project's merges and chores go before its turns, since finished work is worth more than new work.
        let priority_of = |fleet: &Fleet, need: &Arc<Need>| {
            let (ticket, _) = fleet.nodes.lanes().head(need)?;
            Some((fleet.rank_of(&need.project), need.is_for_turn(), *ticket, need.clone()))
        };
        let mut order: BTreeSet<_> =
            self.fleet.nodes.lanes().busy().filter_map(|need| priority_of(&self.fleet, need)).collect();
        while let Some((rank, _, _, need)) = order.pop_first() {
            if rank != self.fleet.rank_of(&need.project) {
                // Attempts have started since it was put in order.
                order.extend(priority_of(&self.fleet, &need));
                continue;
            }
            if need.is_for_turn() && self.fleet.is_at_turn_limit(&need.project) {
                continue;
            }
            let Some((ticket, id)) = self.fleet.nodes.lanes().head(&need).cloned() else { continue };
            let Some(run) = self.runs.get_mut(&id) else { continue };
            let is_served = self.fleet.serve(run, &need);
            if is_served {
                self.fleet.nodes.leave_lane(&need, &run.spec.id, ticket);
                run.tickets.remove(&need);
                self.fleet.update_lanes(run);
                self.fleet.needs_advance.insert(run.spec.id.clone());
                order.extend(priority_of(&self.fleet, &need));
            }
        }
    }
}

impl Fleet {
    /// Makes the run's places in the lanes match the work that it may start.
    pub(super) fn update_lanes(&mut self, run: &mut Run) {
        let going = run.state.ending.is_none() && run.state.pause.is_none();
        let more_turns = !run.throttled && run.spec.options.jobs.is_none_or(|jobs| run.running_turns < jobs);
        let wanted = |need: &Need| going && (more_turns || !need.is_for_turn());
        run.ready.retain(|_, steps| !steps.is_empty());
        run.tickets.retain(|need, ticket| {
            let keep = wanted(need) && run.ready.contains_key(need);
            if !keep {
                self.nodes.leave_lane(need, &run.spec.id, *ticket);
            }
            keep
        });
        for need in run.ready.keys().filter(|need| wanted(need)) {
            if !run.tickets.contains_key(need) {
                run.tickets.insert(need.clone(), self.nodes.join_lane(need, &run.spec.id, self.now));
            }
        }
    }

    /// Starts or sets aside the run's first piece of work in a lane. False when the lane must wait.
    fn serve(&mut self, run: &mut Run, need: &Arc<Need>) -> bool {
        let Some(&work) = run.ready.get(need).and_then(BTreeSet::first) else { return true };
        match work {
            Ready::Step(index) if need.is_for_turn() => self.serve_turn(run, need, index),
            Ready::Step(_) | Ready::Merge => self.serve_without_turn(run, need, work),
        }
    }

    fn serve_turn(&mut self, run: &mut Run, need: &Arc<Need>, index: StepIndex) -> bool {
        let path_hold = self.holds.wait_for_locked_path(run, index);
        if let Some(hold) = path_hold {
            self.hold(run, index, hold);
            return true;
        }
        let members = need.bindings.len();
        let first = self.first_choice(run, need, index);
        let mut obstacles = Vec::new();
        for member in (first..members).chain(0..first) {
            match self.try_member(run, need, index, member) {
                Ok(()) => return true,
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
        // The step is set aside only if no member is merely busy.
        let mildest = obstacles.into_iter().min_by_key(|obstacle| match obstacle {
            Obstacle::Busy => 0,
            Obstacle::Throttled => 1,
            Obstacle::Held(Hold::Budget { .. }) => 2,
            Obstacle::Held(_) => 3,
        });
        match mildest {
            Some(Obstacle::Busy) | None => return false,
            Some(Obstacle::Throttled) => run.throttled = true,
            Some(Obstacle::Held(hold)) => self.hold(run, index, hold),
        }
        true
    }

    fn serve_without_turn(&mut self, run: &mut Run, need: &Arc<Need>, work: Ready) -> bool {
        let Some(eligible) = self.nodes.lanes().get(need).map(|lane| &lane.eligible[0]) else { return false };
        match (self.pick_node(run, work, eligible), work) {
            (Some(node), Ready::Merge) => self.start_merge(run, node),
            (Some(node), Ready::Step(index)) => {
                self.start_attempt(run, node, vec![index], Work::Chore, Cap::NONE)
            }
            (None, Ready::Merge) => return false,
            (None, Ready::Step(index)) => match self.why_no_node(need, 0) {
                Obstacle::Held(hold) => self.hold(run, index, hold),
                Obstacle::Busy | Obstacle::Throttled => return false,
            },
        }
        true
    }

    /// A step goes back to the binding that holds its session. Otherwise the pool's bindings are used
    /// round-robin.
    fn first_choice(&self, run: &Run, need: &Need, index: StepIndex) -> usize {
        let session = run.step(index).state.session.as_ref().and_then(|session| session.binding.as_ref());
        let holder = need.bindings.iter().position(|binding| Some(binding) == session);
        holder.unwrap_or_else(|| {
            self.nodes.lanes().get(need).map_or(0, |lane| lane.dealt % need.bindings.len())
        })
    }

    /// Starts the step's turn on one binding of its pool.
    fn try_member(
        &mut self,
        run: &mut Run,
        need: &Arc<Need>,
        index: StepIndex,
        member: usize,
    ) -> Result<(), Obstacle> {
        let eligible = &self.nodes.lanes().get(need).ok_or(Obstacle::Busy)?.eligible[member];
        let usable_nodes = eligible.usable.len();
        let needs_hard_cap = demands_hard_cap(run, &self.budgets_over(run, index, &need.bindings[member]));
        let node = if needs_hard_cap && usable_nodes > 0 {
            let with_gateway = self.with_hard_cap(run, index, need, member, eligible)?;
            self.pick_node(run, Ready::Step(index), &with_gateway)
        } else {
            self.pick_node(run, Ready::Step(index), eligible)
        };
        let node = node.ok_or_else(|| self.why_no_node(need, member))?;
        let offer =
            self.nodes.get(&node).and_then(|node| need.offer(&node.record.profile, &need.bindings[member]));
        let offer = offer.ok_or(Obstacle::Busy)?;
        let provider = &run.pool_of(index)[member];
        let mut turn = resolve::turn_for(run, index, provider, &node, offer);
        turn.has_hard_cap = self.has_hard_cap(offer, turn.model.as_deref(), needs_hard_cap);
        turn.needs_hard_cap = needs_hard_cap && !offer.metering.is_free();
        let fans_out = need.bindings.len() == 1
            && run.spec.options.pool.len() == 1
            // A question would hold up every step of a shared turn.
            && !run.spec.options.ask
            && offer.fans_out
            && resolve::settings_for(run, index, provider, offer).native_fanout != Some(false);
        let allowance = match self.first_allowance(run, index, offer, &turn) {
            Ok(allowance) => allowance,
            Err(NoAllowance::Promised { own: true }) => return Err(Obstacle::Throttled),
            Err(NoAllowance::Promised { own: false }) => return Err(Obstacle::Busy),
            Err(NoAllowance::Unmetered(hold)) => return Err(Obstacle::Held(hold)),
            Err(NoAllowance::Spent { budget, needed, is_measured }) => {
                return Err(Obstacle::Held(self.budget_reached(run, &budget, needed, is_measured)));
            }
        };
        // A shared turn lands whole or not at all, so one that stopped at a cap would lose its work.
        let steps =
            if fans_out && !allowance.is_set() { share(run, need, index, usable_nodes) } else { vec![index] };
        turn.probe = self.accounts.get(&turn.account).is_some_and(|account| account.parking.is_some());
        self.nodes.deal_next_after(need, member, self.now);
        self.start_attempt(run, node, steps, Work::Turn(Box::new(turn)), allowance);
        Ok(())
    }

    /// Those of `eligible` on which the step's turn could not pass a cap. If there are none, an operator must act.
    fn with_hard_cap(
        &self,
        run: &Run,
        index: StepIndex,
        need: &Need,
        member: usize,
        eligible: &EligibleNodes,
    ) -> Result<EligibleNodes, Obstacle> {
        let binding = &need.bindings[member];
        let is_hard = |name: &NodeName| {
            let offer = self.nodes.get(name).and_then(|node| need.offer(&node.record.profile, binding));
            offer.is_some_and(|offer| {
                let settings = resolve::settings_for(run, index, &run.pool_of(index)[member], offer);
                offer.metering.is_free() || offer.has_hard_cap(settings.resolved_model())
            })
        };
        if !eligible.usable.iter().any(is_hard) {
            return Err(Obstacle::Held(Hold::for_operator(Remedy::HardenBinding {
                binding: binding.clone(),
            })));
        }
        let mut free = eligible.free.clone();
        free.values_mut().for_each(|nodes| nodes.retain(|(_, name)| is_hard(name)));
        Ok(EligibleNodes { free, ..EligibleNodes::default() })
    }

    /// The node with the step's session, or else the least loaded. A tie goes to the node that last
    /// held the repository, and the node that just failed the step is the last resort.
    fn pick_node(&self, run: &Run, work: Ready, eligible: &EligibleNodes) -> Option<NodeName> {
        let (holder, avoided) = match work {
            Ready::Merge => (None, None),
            Ready::Step(index) => {
                let session = run.step(index).state.session.as_ref();
                let blamed = run.attempts_of(index).next_back().filter(|last| retry::blames_node(last));
                (session.and_then(|session| session.node.as_ref()), blamed.map(|last| &last.node))
            }
        };
        let with_load = |name: &NodeName| Some((self.nodes.get(name)?.attempts.len(), name.clone()));
        let preferred: Vec<_> = holder.into_iter().chain(&run.last_node).filter_map(with_load).collect();
        let open = eligible.free.iter().filter(|(account, _)| self.account_is_open(account));
        // The two least loaded of an account are enough, since only one node is avoided.
        let candidates = open.flat_map(|(_, free)| {
            free.iter().take(2).chain(preferred.iter().filter_map(|node| free.get(node)))
        });
        let best = candidates.min_by_key(|(load, name)| {
            (Some(name) == avoided, Some(name) != holder, *load, Some(name) != run.last_node.as_ref())
        });
        best.map(|(_, name)| name.clone())
    }

    fn why_no_node(&self, need: &Need, member: usize) -> Obstacle {
        let Some(eligible) = self.nodes.lanes().get(need).map(|lane| &lane.eligible[member]) else {
            return Obstacle::Busy;
        };
        if !eligible.usable.is_empty() {
            return Obstacle::Busy;
        }
        let sidelined =
            eligible.sidelined.first().zip(need.bindings.get(member)).and_then(|(name, binding)| {
                let failure = self.nodes.get(name)?.record.sidelined.get(binding)?.failure;
                Some(Remedy::RepairBinding { binding: binding.clone(), node: name.clone(), failure })
            });
        // On a fleet another node may join. A local run has only the one that it has.
        let alone = self.policy.local && self.nodes.iter().any(|node| node.connected);
        let remedy = sidelined
            .or_else(|| alone.then(|| Remedy::UseAnotherMachine(need.wanted_node())))
            .or_else(|| self.is_url_refused(need).then_some(Remedy::AllowRepository));
        remedy.map_or(Obstacle::Busy, |remedy| Obstacle::Held(Hold::for_operator(remedy)))
    }

    /// Whether the project has nodes, and none of them may use the URL, not even one that is offline now.
    fn is_url_refused(&self, need: &Need) -> bool {
        let Some(url) = &need.url else { return false };
        let profiles = self.nodes.iter().map(|node| &node.record.profile);
        let mut serving = profiles.filter(|profile| profile.serves(&need.project)).peekable();
        serving.peek().is_some() && !serving.any(|profile| allows_repository(&profile.repositories, url))
    }
}

/// One node's share of the ready steps of `first`'s group.
fn share(run: &Run, need: &Need, first: StepIndex, usable_nodes: usize) -> Vec<StepIndex> {
    let shareable =
        |&index: &StepIndex| may_share_turn(&run.spec.groups, &run.step(index).spec, &run.step(index).state);
    if !shareable(&first) {
        return vec![first];
    }
    let Some(ready) = run.ready.get(need) else { return vec![first] };
    let nodes = usable_nodes.saturating_sub(run.running_turns as usize).max(1);
    let steps = ready.iter().filter_map(|work| work.step());
    let group = steps.take_while(|&index| run.step(index).spec.group == run.step(first).spec.group);
    let mut share: Vec<_> = group.take(nodes * FANOUT_STEPS).filter(shareable).collect();
    share.truncate(share.len().div_ceil(nodes));
    share
}
