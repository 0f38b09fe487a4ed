//! Decides which project gets the next free slot.
//!
//! It is the one that uses the fewest slots for its weight. On a small fleet that is often a tie at none, and
//! then projects take turns in proportion to their weights, as in stride scheduling.

use std::collections::BTreeMap;

use super::Fleet;

/// Divided by a weight, so that the arithmetic stays whole.
const SCALE: u64 = 1 << 20;

/// What the operator allows a project.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProjectTerms {
    pub weight: u32,
    pub max_turns: Option<u32>,
}

#[derive(Default)]
pub(super) struct Shares {
    by_project: BTreeMap<String, Share>,
    /// The `due` of the project that was served last. One that was idle starts from here, so that it cannot
    /// save up turns.
    latest: u64,
}

#[derive(Clone, Copy, Default)]
struct Share {
    slots: u32,
    turns: u32,
    /// Rises with each attempt that it starts, and the more slowly the greater its weight.
    due: u64,
}

/// The lowest goes first. A project's rank only rises while attempts start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    load: u64,
    due: u64,
}

impl Shares {
    fn of(&self, project: &str) -> Share {
        self.by_project.get(project).copied().unwrap_or_default()
    }

    pub(super) fn take_slot(&mut self, project: &str, is_turn: bool) {
        let share = self.by_project.entry(project.to_owned()).or_default();
        share.slots += 1;
        share.turns += u32::from(is_turn);
    }

    pub(super) fn free_slot(&mut self, project: &str, is_turn: bool) {
        if let Some(share) = self.by_project.get_mut(project) {
            share.slots -= 1;
            share.turns -= u32::from(is_turn);
        }
    }

    pub(super) fn forget_idle(&mut self) {
        self.by_project.retain(|_, share| share.slots > 0);
    }
}

impl Fleet {
    fn stride_of(&self, project: &str) -> u64 {
        SCALE / self.policy.projects.get(project).map_or(1, |terms| u64::from(terms.weight.max(1)))
    }

    pub(super) fn rank_of(&self, project: &str) -> Rank {
        let share = self.shares.of(project);
        Rank {
            load: u64::from(share.slots) * self.stride_of(project),
            due: share.due.max(self.shares.latest),
        }
    }

    /// Notes that an attempt of the project starts.
    pub(super) fn note_served(&mut self, project: &str) {
        let (due, stride) = (self.rank_of(project).due, self.stride_of(project));
        self.shares.latest = due;
        self.shares.by_project.entry(project.to_owned()).or_default().due = due + stride;
    }

    /// Whether the project has as many turns running as the operator allows it.
    pub(super) fn is_at_turn_limit(&self, project: &str) -> bool {
        let limit = self.policy.projects.get(project).and_then(|terms| terms.max_turns);
        limit.is_some_and(|limit| self.shares.of(project).turns >= limit)
    }
}
