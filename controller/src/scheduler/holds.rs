//! Keeping a step out of the queue, for a while, a path, a budget or an operator, and letting it back in.

use super::{Fleet, Run, Timer};
use crate::model::Hold;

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

impl Fleet {
    pub(super) fn hold(&mut self, run: &mut Run, index: usize, hold: Hold) {
        self.withdraw(run, index);
        self.index_hold(run, index, &hold);
        run.state_mut(index).hold = Some(hold);
    }

    /// Arranges for whatever lifts this kind of hold to find the step.
    pub(super) fn index_hold(&mut self, run: &mut Run, index: usize, hold: &Hold) {
        let id = run.spec.id.clone();
        let held = if hold.remedy().is_some() { &mut run.stuck } else { &mut run.resting };
        held.insert(index);
        match hold {
            Hold::Backoff(until) => _ = self.timers.insert((*until, Timer::Step(id, index))),
            // `path_in_use` has put the run on the path's waiting list.
            Hold::Path(_) => {}
            Hold::Budget { .. } => _ = self.held.entry(Release::Budget).or_default().insert(id),
            Hold::Operator { .. } => _ = self.held.entry(Release::Operator).or_default().insert(id),
        }
    }

    pub(super) fn end_backoff(&mut self, run: &mut Run, index: usize) {
        if matches!(run.steps()[index].state.hold, Some(Hold::Backoff(until)) if until <= self.now) {
            self.make_ready(run, index);
        }
    }

    /// Puts the run's steps that have this kind of hold back in the queue, to be judged again.
    pub(super) fn release(&mut self, run: &mut Run, release: Release) {
        let held = if release == Release::Path { &run.resting } else { &run.stuck };
        let kind_of = |index: usize| run.steps()[index].state.hold.as_ref().and_then(Release::of);
        let released: Vec<_> =
            held.iter().copied().filter(|&index| kind_of(index) == Some(release)).collect();
        for index in released {
            self.make_ready(run, index);
        }
    }

    pub(super) fn release_everywhere(&mut self, release: Release) {
        let runs = self.held.remove(&release).unwrap_or_default();
        self.releases.extend(runs.into_iter().map(|run| (run, release)));
    }

    /// Declared outputs are exclusive within the project, and contested files within the run.
    fn lock_names(run: &Run, index: usize) -> impl Iterator<Item = (String, &String)> {
        let step = &run.steps()[index];
        let outputs =
            step.spec.outputs.iter().map(|path| (format!("project {} {path}", run.spec.project), path));
        outputs.chain(step.state.contested.iter().map(|path| (format!("run {} {path}", run.spec.id), path)))
    }

    /// The hold for a step that needs a locked path. Its run joins those that wait for the path.
    pub(super) fn path_in_use(&mut self, run: &Run, index: usize) -> Option<Hold> {
        Self::lock_names(run, index).find_map(|(name, path)| {
            self.locks.get_mut(&name)?.insert(run.spec.id.clone());
            Some(Hold::Path(path.clone()))
        })
    }

    pub(super) fn lock_paths(&mut self, run: &Run, index: usize) {
        Self::lock_names(run, index).for_each(|(name, _)| _ = self.locks.entry(name).or_default());
    }

    pub(super) fn unlock_paths(&mut self, run: &Run, index: usize) {
        let waiting = Self::lock_names(run, index).filter_map(|(name, _)| self.locks.remove(&name)).flatten();
        self.releases.extend(waiting.map(|run| (run, Release::Path)));
    }
}
