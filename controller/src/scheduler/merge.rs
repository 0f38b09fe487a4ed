//! Lands checked work on a run's head, through a merge on a node when the head has moved. The head moves
//! only to a commit that was checked, and only from the head that the commit was built on.

use std::sync::Arc;

use remuda_common::content::Commits;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::{INLINE_BYTES, MESSAGE_BYTES, NOTES};
use remuda_common::note::Note;
use remuda_common::usage::Cap;

use super::lanes::Need;
use super::retry::Blame;
use super::run::Ready;
use super::{Fleet, Run, Timer};
use crate::model::{
    Attempt, AttemptId, AttemptIndex, Event, EventKind, FailedCheck, Landing, NodeName, Report, Standing,
    StepIndex, TurnResult, Work,
};

const MAX_BATCH: usize = 64;

impl Fleet {
    /// Lands a queued attempt that was built on the current head. Nothing lands while a merge runs, or quick
    /// steps could keep outdating that merge for ever.
    pub(super) fn land_what_needs_no_merge(&mut self, run: &mut Run) {
        let on_head = |&position: &AttemptIndex| {
            let attempt = run.attempt(position);
            attempt.head == run.state.head && !attempt.unchecked
        };
        if run.merge_queue.is_merging() {
            return;
        }
        let landable = run.merge_queue.iter().find(on_head);
        if let Some(position) = landable {
            let commits = run.attempt(position).commits().cloned();
            self.land(run, commits, &[position]);
        }
    }

    /// Moves the head, and finishes the steps of the attempts whose work that takes in.
    fn land(&mut self, run: &mut Run, commits: Option<Commits>, attempts: &[AttemptIndex]) {
        if let Some(commits) = commits {
            run.state.head.clone_from(&commits.tip);
            self.emit_for(run, Event { commit: commits.tip.clone(), ..EventKind::RunHeadMoved.event() });
            run.history.push(Landing { commits, at: self.now });
        }
        for &position in attempts {
            let result = leave_queue(run, position);
            self.complete_steps(run, position, result);
        }
    }

    /// Queues a step's saved work as if a turn had made it. A turn follows only if that fails.
    pub(super) fn merge_saved_work(&mut self, run: &mut Run, index: StepIndex) {
        let position = run.next_position();
        let id = AttemptId::new(&run.spec.id, position, self.now);
        let attempt = Attempt::new(id, NodeName::default(), Work::Chore, run.state.head.clone(), self.now);
        run.push_attempt(Attempt { steps: vec![index], ended: Some(self.now), unchecked: true, ..attempt });
        run.state_mut(index).attempts.push(position);
        let commits = run.step(index).state.saved.clone();
        self.submit_work(run, position, TurnResult { commits, changed: true, ..TurnResult::default() });
    }

    /// Asks for a node when there is something to merge.
    pub(super) fn queue_merge(&mut self, run: &mut Run) {
        if run.merge_queue.may_start_merge(self.now) {
            run.ready.entry(Arc::new(Need::of_run(run))).or_default().insert(Ready::Merge);
        } else {
            run.ready.values_mut().for_each(|work| _ = work.remove(&Ready::Merge));
        }
    }

    pub(super) fn start_merge(&mut self, run: &mut Run, node: NodeName) {
        let batch = next_batch(run);
        let merge = Some(run.next_position());
        batch.iter().for_each(|&position| run.attempt_mut(position).merge = merge);
        run.merge_queue.merge_started();
        self.queue_merge(run);
        self.start_attempt(run, node, Vec::new(), Work::Merge(batch), Cap::NONE);
    }

    pub(super) fn conclude_merge(&mut self, run: &mut Run, candidates: &[AttemptIndex], mut report: Report) {
        let judged = report.succeeded || report.failed_check.is_some() || !report.conflicts.is_empty();
        if !judged {
            return self.merge_again(run, candidates, report.failure.unwrap_or(Category::Workspace.into()));
        }
        run.merge_queue.merge_judged();
        let mut merged = Vec::new();
        let mut conflicts = Vec::new();
        for &position in candidates {
            match report.conflicts.remove(&run.attempt(position).id) {
                Some(files) => conflicts.push((position, files)),
                None => merged.push(position),
            }
        }
        if report.succeeded || merged.len() == 1 {
            merged.iter().for_each(|&position| add_notes(run, position, &report.notes));
        }
        match (report.succeeded, report.failed_check, &merged[..]) {
            (true, _, _) => self.land(run, report.result.commits, &merged),
            (false, Some(check), &[only]) => {
                let cannot_check =
                    report.failure.filter(|failure| failure.cause() == Some(Cause::CannotCheck));
                let failure = cannot_check.unwrap_or(Category::CheckFailed.into());
                self.send_back(run, only, failure, report.moved_files, Some(check));
            }
            // Any of the merged attempts may be at fault, so they are merged again in halves.
            (false, _, _) => {
                let half = merged.len().div_ceil(2);
                merged.iter().for_each(|&position| run.attempt_mut(position).batch_limit = Some(half));
                // A conflict may be with work in this batch, which did not land. Only the first candidate's
                // is surely with the head.
                conflicts.retain(|(position, _)| merged.is_empty() || Some(position) == candidates.first());
            }
        }
        for (position, files) in conflicts {
            self.send_back(run, position, Category::MergeConflict.into(), files, None);
        }
    }

    /// The merge itself went wrong, which says nothing about its candidates.
    fn merge_again(&mut self, run: &mut Run, candidates: &[AttemptIndex], failure: Failure) {
        if matches!(failure.category, Category::NodeLost | Category::Canceled) {
            return run.merge_queue.merge_interrupted();
        }
        let backoff = run.merge_queue.merge_failed(self.now);
        run.last_node = None;
        self.timers.insert((backoff.until, Timer::Run(run.spec.id.clone())));
        if backoff.is_exhausted
            && let Some(&first) = candidates.first()
        {
            self.send_back(run, first, failure, Vec::new(), None);
        }
    }

    /// Gives an attempt's steps another turn on the new head, and keeps its commits for that turn.
    pub(super) fn send_back(
        &mut self,
        run: &mut Run,
        position: AttemptIndex,
        failure: Failure,
        files: Vec<String>,
        check: Option<FailedCheck>,
    ) {
        let result = leave_queue(run, position);
        let attempt = run.attempt_mut(position);
        attempt.failure = Some(failure);
        attempt.clashing_files = files;
        attempt.failed_check = check;
        attempt.batch_limit = Some(1);
        for index in attempt.steps.clone() {
            run.state_mut(index).saved.clone_from(&result.commits);
            self.retry_or_fail(run, position, index, failure, Blame::Step);
        }
    }
}

/// As much of the queue as its first attempt allows, and as fits one assignment.
fn next_batch(run: &Run) -> Vec<AttemptIndex> {
    let limit = run.merge_queue.first().and_then(|first| run.attempt(first).batch_limit);
    let mut batch = Vec::new();
    let mut bytes = 0;
    for position in run.merge_queue.iter().take(limit.unwrap_or(MAX_BATCH)) {
        if bytes >= MESSAGE_BYTES / 4 {
            break;
        }
        let steps = run.attempt(position).steps.iter();
        bytes += INLINE_BYTES + steps.map(|&index| run.step(index).spec.weight()).sum::<usize>();
        batch.push(position);
    }
    batch
}

/// Gives a merged attempt, and its steps, what the merge found that they do not already have.
fn add_notes(run: &mut Run, position: AttemptIndex, found: &[Note]) {
    let attempt = run.attempt(position);
    let new: Vec<_> = found.iter().filter(|note| !attempt.notes.contains(note)).cloned().collect();
    if new.is_empty() {
        return;
    }
    let attempt = run.attempt_mut(position);
    attempt.notes.extend(new);
    attempt.notes.truncate(NOTES);
    let notes = attempt.notes.clone();
    for index in attempt.steps.clone() {
        run.state_mut(index).notes.clone_from(&notes);
    }
}

fn leave_queue(run: &mut Run, position: AttemptIndex) -> TurnResult {
    run.merge_queue.remove(position);
    let attempt = run.attempt_mut(position);
    attempt.standing = Standing::Settled;
    attempt.result.take().map(|result| *result).unwrap_or_default()
}
