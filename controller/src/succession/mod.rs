//! Decides how a run follows the earlier run of its plan, and what it takes over from that run.
//!
//! Nothing here reads a clock or does I/O. `Scheduler::submit_after` carries the decision out.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod amendment;
mod linking;

pub(crate) use self::amendment::{Amendment, AmendmentError, amend};
pub(crate) use self::linking::{Start, link};
use crate::model::RunStatus;

/// What happens when a plan that already has a run is submitted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Succession {
    /// The earlier run is the answer, and no run is made. It is resumed if it has not ended.
    Join,
    /// The earlier run is cancelled. Unless the new run starts over, it is linked to the earlier one and
    /// gets what is left of its budget.
    Supersede { starts_over: bool },
    /// The earlier run has ended, and the new run keeps its finished steps and their commits.
    Link,
    /// The earlier run has ended, and the new run takes nothing from it.
    Fresh,
    /// The earlier run is in the middle of other work, so the submission is refused.
    Refuse,
}

/// How far the earlier run is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Earlier {
    /// It has an attempt on a node.
    Working,
    /// It has not ended, and has no attempt on a node: it is paused, or waits in the queue.
    Idle,
    Succeeded,
    FailedOrCanceled,
}

impl Earlier {
    pub(crate) fn new(status: RunStatus, is_working: bool) -> Self {
        match status {
            RunStatus::Running | RunStatus::Paused if is_working => Self::Working,
            RunStatus::Running | RunStatus::Paused => Self::Idle,
            RunStatus::Succeeded => Self::Succeeded,
            RunStatus::Failed | RunStatus::Canceled => Self::FailedOrCanceled,
        }
    }
}

/// How the new submission differs from the earlier run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Differences {
    /// The submitter asked to start over.
    pub fresh: bool,
    pub title: bool,
    /// The plan's text, its branch, or any option but the budget and the deadline.
    pub work: bool,
    /// The submitter has put new commits on top of the earlier run's head.
    pub commits: bool,
}

pub(crate) fn decide(earlier: Earlier, differs: Differences) -> Succession {
    let is_same_work = !differs.fresh && !differs.work;
    // A plan with a new title is another plan. Its steps may have the same words and mean other work.
    let is_unrelated = differs.fresh || differs.title;
    match earlier {
        Earlier::Working if is_same_work => Succession::Join,
        Earlier::Working => Succession::Refuse,
        Earlier::Idle if is_same_work && !differs.commits => Succession::Join,
        Earlier::Idle => Succession::Supersede { starts_over: differs.fresh },
        Earlier::Succeeded | Earlier::FailedOrCanceled if is_unrelated => Succession::Fresh,
        Earlier::Succeeded if is_same_work => Succession::Join,
        Earlier::Succeeded | Earlier::FailedOrCanceled => Succession::Link,
    }
}

#[cfg(test)]
mod tests {
    use super::Succession::{Fresh, Join, Link, Refuse, Supersede};
    use super::*;

    #[test]
    fn each_difference_and_state_of_the_earlier_run_gives_its_decision() {
        let (goes_on, starts_over) = (Supersede { starts_over: false }, Supersede { starts_over: true });
        let none = Differences::default();
        let states = [Earlier::Working, Earlier::Idle, Earlier::Succeeded, Earlier::FailedOrCanceled];
        let table = [
            (none, [Join, Join, Join, Link]),
            (Differences { commits: true, ..none }, [Join, goes_on, Join, Link]),
            (Differences { work: true, ..none }, [Refuse, goes_on, Link, Link]),
            (Differences { work: true, commits: true, ..none }, [Refuse, goes_on, Link, Link]),
            // A plan with no heading takes its title from its file's name.
            (Differences { title: true, ..none }, [Join, Join, Fresh, Fresh]),
            (Differences { title: true, work: true, ..none }, [Refuse, goes_on, Fresh, Fresh]),
            (Differences { fresh: true, ..none }, [Refuse, starts_over, Fresh, Fresh]),
            (Differences { fresh: true, work: true, ..none }, [Refuse, starts_over, Fresh, Fresh]),
        ];
        for (differs, expected) in table {
            assert_eq!(states.map(|earlier| decide(earlier, differs)), expected, "{differs:?}");
        }
    }
}
