//! Keeps a step out of the queue while it waits for a back-off, a path, a budget or an operator, and lets it
//! back in.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::{Fleet, Run, Timer};
use crate::model::{Hold, RunId, StepIndex};

/// The holds that something outside the run can lift.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Release {
    Path,
    Budget,
    Operator,
}

impl Release {
    fn of(hold: &Hold) -> Option<Self> {
        match hold {
            Hold::Backoff(_) => None,
            Hold::Path(_) => Some(Self::Path),
            Hold::Budget { .. } => Some(Self::Budget),
            Hold::Operator { .. } => Some(Self::Operator),
        }
    }
}

/// Which runs to look at when a path, a budget or an operator lets their steps go.
#[derive(Default)]
pub(super) struct Holds {
    /// Paths being written, and the runs with a step that waits for each.
    locks: BTreeMap<String, Lock>,
    /// Runs with a step that is held for a budget, or for an operator.
    held: BTreeMap<Release, BTreeSet<RunId>>,
    /// Holds to lift. They wait here because a change to one run cannot reach into another.
    releases: Vec<(RunId, Release)>,
}

#[derive(Default)]
struct Lock {
    /// One, unless signed-off work is being merged while another step writes the path.
    holders: usize,
    waiting: BTreeSet<RunId>,
}

impl Holds {
    fn note_held(&mut self, run: RunId, until: Release) {
        self.held.entry(until).or_default().insert(run);
    }

    pub(super) fn forget_run(&mut self, run: &RunId) {
        for runs in self.held.values_mut() {
            runs.remove(run);
        }
    }

    /// Has every step with this kind of hold judged again, in whichever run.
    pub(super) fn release_all(&mut self, release: Release) {
        let runs = self.held.remove(&release).unwrap_or_default();
        self.releases.extend(runs.into_iter().map(|run| (run, release)));
    }

    pub(super) fn has_releases(&self) -> bool {
        !self.releases.is_empty()
    }

    pub(super) fn take_releases(&mut self) -> Vec<(RunId, Release)> {
        mem::take(&mut self.releases)
    }

    /// If the step needs a path that is locked, puts its run on that path's waiting list and gives its hold.
    pub(super) fn wait_for_locked_path(&mut self, run: &Run, index: StepIndex) -> Option<Hold> {
        let (name, path) = lock_names(run, index).find(|(name, _)| self.locks.contains_key(name))?;
        self.locks.entry(name).or_default().waiting.insert(run.spec.id.clone());
        Some(Hold::Path(path.clone()))
    }

    pub(super) fn lock_paths(&mut self, run: &Run, index: StepIndex) {
        for (name, _) in lock_names(run, index) {
            self.locks.entry(name).or_default().holders += 1;
        }
    }

    pub(super) fn unlock_paths(&mut self, run: &Run, index: StepIndex) {
        for (name, _) in lock_names(run, index) {
            let Entry::Occupied(mut lock) = self.locks.entry(name) else { continue };
            lock.get_mut().holders -= 1;
            if lock.get().holders == 0 {
                self.releases.extend(lock.remove().waiting.into_iter().map(|run| (run, Release::Path)));
            }
        }
    }

    #[cfg(test)]
    pub(super) fn locked_paths(&self) -> usize {
        self.locks.len()
    }
}

/// The name of each lock that a step needs, with its path. Declared outputs are exclusive within the project,
/// and contested files within the run.
fn lock_names(run: &Run, index: StepIndex) -> impl Iterator<Item = (String, &String)> {
    let step = run.step(index);
    let outputs = step.spec.outputs.iter().map(|path| (format!("project {} {path}", run.spec.project), path));
    outputs.chain(step.state.contested.iter().map(|path| (format!("run {} {path}", run.spec.id), path)))
}

impl Fleet {
    pub(super) fn hold(&mut self, run: &mut Run, index: StepIndex, hold: Hold) {
        self.withdraw(run, index);
        self.index_hold(run, index, &hold);
        run.state_mut(index).hold = Some(hold);
    }

    /// Arranges for whatever lifts this kind of hold to find the step.
    pub(super) fn index_hold(&mut self, run: &mut Run, index: StepIndex, hold: &Hold) {
        let id = run.spec.id.clone();
        let held = if hold.remedy().is_some() { &mut run.stuck } else { &mut run.delayed };
        held.insert(index);
        match hold {
            Hold::Backoff(until) => _ = self.timers.insert((*until, Timer::Step(id, index))),
            // `Holds::wait_for_locked_path` has put the run on the path's waiting list.
            Hold::Path(_) => {}
            Hold::Budget { .. } => self.holds.note_held(id, Release::Budget),
            Hold::Operator { .. } => self.holds.note_held(id, Release::Operator),
        }
    }

    pub(super) fn end_backoff(&mut self, run: &mut Run, index: StepIndex) {
        if matches!(run.step(index).state.hold, Some(Hold::Backoff(until)) if until <= self.now) {
            self.make_ready(run, index);
        }
    }

    /// Puts the run's steps that have this kind of hold back in the queue, to be judged again.
    pub(super) fn release(&mut self, run: &mut Run, release: Release) {
        let held = if release == Release::Path { &run.delayed } else { &run.stuck };
        let kind_of = |index: StepIndex| run.step(index).state.hold.as_ref().and_then(Release::of);
        let released: Vec<_> =
            held.iter().copied().filter(|&index| kind_of(index) == Some(release)).collect();
        for index in released {
            self.make_ready(run, index);
        }
    }
}
