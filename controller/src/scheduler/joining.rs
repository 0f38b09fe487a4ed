//! Handles a node's hello: admits or refuses the node, and reconciles its attempts with the controller's.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::binding::Offer;
use remuda_common::failure::Category;
use remuda_common::usage::{Amount, Usage};

use super::holds::Release;
use super::{Effect, Fleet, Refusal, Scheduler};
use crate::model::{AttemptId, EventKind, NodeName, NodeProfile, NodeRecord, NodeStatus, Report, Standing};

pub(crate) struct Hello {
    pub name: NodeName,
    pub profile: NodeProfile,
    pub status: NodeStatus,
    /// Every attempt in its journal.
    pub attempts: BTreeSet<AttemptId>,
}

impl Scheduler {
    /// Accepts a node, and tells it what should exist.
    pub(crate) fn handle_hello(&mut self, mut hello: Hello) -> Result<(), Refusal> {
        let name = hello.name.clone();
        if let Some(other) = self.fleet.nodes.get(&name)
            && other.record.profile.secret_sha256 != hello.profile.secret_sha256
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
        hello.profile.offers.iter_mut().for_each(|offer| self.fleet.apply_binding_terms(offer));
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
                    let usage = Usage { estimate: Amount::ZERO, ..run.attempt(position).usage.clone() };
                    fleet.end_attempt(run, position, Report { usage, ..Report::failed(Category::Canceled) });
                }),
            }
        }
    }
}

impl Fleet {
    /// The controller's settings for a binding override the node's, except that the lower `max_concurrent`
    /// holds.
    fn apply_binding_terms(&self, offer: &mut Offer) {
        let Some(ours) = self.policy.binding_terms.get(&offer.name).cloned() else { return };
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
            // If the welcome is lost, the node goes on with the length of lease that it was told before.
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
        self.nodes.update(name, |node| {
            node.connected = true;
            node.silent = false;
            node.last_heard = now;
            node.status = status;
            if restarted {
                node.strikes.clear();
            }
        });
        self.set_node_timer(name);
        if joined {
            self.emit(EventKind::NodeJoined.about(name));
            self.holds.release_all(Release::Operator);
        }
    }
}
