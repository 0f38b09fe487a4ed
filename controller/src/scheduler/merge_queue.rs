//! A run's attempts whose commits wait to be merged with its head, and when the next merge may start.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::{Attempt, AttemptIndex, Moment, Standing, Work};

/// Merges that fail for the node's reasons, in a row, before the first attempt in the queue is sent back.
const MAX_FAILURES: u32 = 5;
/// The wait after such a failure grows by this much each time.
const BACKOFF: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct MergeQueue {
    waiting: VecDeque<AttemptIndex>,
    /// A merge is on a node. A run has one at a time.
    is_merging: bool,
    /// Merges in a row that failed without judging their attempts.
    failures: u32,
    not_before: Moment,
}

/// What follows a merge that failed without judging its attempts.
pub(super) struct Backoff {
    pub until: Moment,
    /// So many have failed in a row that the first attempt should be sent back.
    pub is_exhausted: bool,
}

impl MergeQueue {
    /// The queue of a run that has these attempts.
    pub(super) fn stored(attempts: &[Attempt]) -> Self {
        let waiting =
            attempts.iter().enumerate().filter(|(_, attempt)| attempt.standing == Standing::Merging);
        let is_merge_on_node =
            |attempt: &Attempt| attempt.standing.is_on_node() && matches!(attempt.work, Work::Merge(_));
        Self {
            waiting: waiting.map(|(place, _)| AttemptIndex(place)).collect(),
            is_merging: attempts.iter().any(is_merge_on_node),
            ..Self::default()
        }
    }

    pub(super) fn push(&mut self, position: AttemptIndex) {
        self.waiting.push_back(position);
    }

    pub(super) fn remove(&mut self, position: AttemptIndex) {
        self.waiting.retain(|&queued| queued != position);
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = AttemptIndex> {
        self.waiting.iter().copied()
    }

    pub(super) fn first(&self) -> Option<AttemptIndex> {
        self.waiting.front().copied()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn is_merging(&self) -> bool {
        self.is_merging
    }

    pub(super) fn may_start_merge(&self, now: Moment) -> bool {
        !self.is_empty() && !self.is_merging && self.not_before <= now
    }

    pub(super) fn merge_started(&mut self) {
        self.is_merging = true;
    }

    /// The merge landed its attempts, or found them to conflict or to fail a check.
    pub(super) fn merge_judged(&mut self) {
        self.is_merging = false;
        self.failures = 0;
    }

    /// The merge was cancelled or lost with its node, so it may start again at once.
    pub(super) fn merge_interrupted(&mut self) {
        self.is_merging = false;
    }

    pub(super) fn merge_failed(&mut self, now: Moment) -> Backoff {
        self.is_merging = false;
        self.failures += 1;
        self.not_before = now + BACKOFF * self.failures;
        let is_exhausted = self.failures >= MAX_FAILURES;
        if is_exhausted {
            self.failures = 0;
        }
        Backoff { until: self.not_before, is_exhausted }
    }
}
