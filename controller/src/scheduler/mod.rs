//! Decides what runs where and when. It is a pure state machine, with no clock and no I/O: commands and the
//! time go in, and rows, events and effects come out.
//!
//! Call [`Scheduler::set_time`], then any commands, then [`Scheduler::advance`]. Commit the batch that
//! it returns before sending any of its effects or answering any of those commands.
//!
//! A run comes in through `submitting`. Each of its steps then passes through `steps` (its prerequisites
//! finish), `lanes`, `shares` and `dispatch` (it gets a node), `metering` (and an allowance), `attempts` (it runs),
//! `outcome`, and then `merge` or `retry`. People act on a run through `steering`, and talk to a step's agent
//! through `guidance`.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod accounts;
mod alerts;
mod allowances;
mod attempts;
mod batch;
mod batch_budgets;
mod budgets;
mod callers;
mod dispatch;
mod guidance;
mod history;
mod holds;
mod joining;
mod lanes;
mod leases;
mod lifecycle;
mod merge;
mod merge_queue;
mod metering;
mod node_table;
mod nodes;
mod outcome;
mod resolve;
mod restore;
mod retry;
mod review;
mod run;
mod shared_budgets;
mod shares;
mod sidelining;
mod steering;
mod steps;
mod submitting;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use remuda_common::binding::BindingTerms;
use remuda_common::prices::PriceList;
use remuda_common::usage::{Amount, Cap};

pub(crate) use self::accounts::Account;
pub(crate) use self::allowances::Ask;
pub(crate) use self::batch::{Batch, Effect, Records, RunRows};
use self::batch_budgets::BatchBudgets;
pub(crate) use self::budgets::BudgetView;
pub(crate) use self::callers::{LocalCaller, Offers};
pub(crate) use self::dispatch::may_share_turn;
use self::holds::Holds;
pub(crate) use self::joining::Hello;
use self::node_table::Nodes;
pub(crate) use self::nodes::{Node, Presence};
pub(crate) use self::run::{Progress, Run, Step};
use self::shared_budgets::SharedBudgets;
pub(crate) use self::shares::ProjectTerms;
use self::shares::Shares;
pub(crate) use self::submitting::{Resubmission, Resubmitted};
pub(crate) use self::waits::{Wait, WaitReason};
use crate::model::{AttemptId, AttemptIndex, Event, Moment, NodeName, RunId, Scope, StepIndex};

/// What the operator decided. It is fixed for a leader's term.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub lease: Duration,
    /// The controller and its one node live in a user's own process.
    pub local: bool,
    pub budgets: BTreeMap<Scope, Cap>,
    /// Those of `budgets` that demand a hard cap.
    pub hard_budgets: Vec<Scope>,
    pub prices: PriceList,
    /// The operator's settings for each binding, which override what a node says.
    pub binding_terms: BTreeMap<String, BindingTerms>,
    pub max_queued_steps: usize,
    pub projects: BTreeMap<String, ProjectTerms>,
    /// The SQLite file, which nodes hide from their turns. Empty for another kind of store.
    pub store_path: String,
}

impl Policy {
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        (self.lease / 6).min(Duration::from_secs(5))
    }
}

/// Why a command was not carried out. Nothing has changed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The run is not in memory: it has ended, or never existed.
    #[error("the run has ended")]
    Ended,
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    WrongState(String),
    #[error("{0}")]
    Taken(String),
    #[error("{0}")]
    Full(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Node(NodeName),
    Step(RunId, StepIndex),
    Run(RunId),
    /// An account's parking may have ended. It only wakes the dispatcher.
    Account,
    Midnight,
}

pub(crate) struct Scheduler {
    runs: BTreeMap<RunId, Run>,
    fleet: Fleet,
}

/// The state that all runs share. It is kept apart from them so that one run and this can be borrowed
/// together.
#[derive(Default)]
struct Fleet {
    policy: Policy,
    now: Moment,
    nodes: Nodes,
    accounts: BTreeMap<String, Account>,
    budgets: SharedBudgets,
    batch_budgets: BatchBudgets,
    shares: Shares,
    /// Attempts that a node may still report on, and where they are in their runs.
    unsettled: BTreeMap<AttemptId, (RunId, AttemptIndex)>,
    holds: Holds,
    /// Steps of unfinished runs, by project.
    queued_steps: BTreeMap<String, usize>,
    /// A timer may be stale when it fires, so each checks what it is for.
    timers: BTreeSet<(Moment, Timer)>,
    /// Runs that have changed since `advance_run` last worked out what follows.
    needs_advance: BTreeSet<RunId>,
    /// Runs that may have rows to write in the next batch.
    dirty: BTreeSet<RunId>,
    last_event: u64,
    batches_with_rows: u64,
    out: Batch,
}

impl Scheduler {
    pub(crate) fn set_time(&mut self, now: Moment) {
        self.fleet.now = self.fleet.now.max(now);
    }

    pub(crate) fn now(&self) -> Moment {
        self.fleet.now
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.fleet.policy
    }

    /// When [`Self::advance`] next has something to do by itself.
    pub(crate) fn next_timer(&self) -> Option<Moment> {
        self.fleet.timers.first().map(|(at, _)| *at)
    }

    /// Fires timers, starts whatever can start, and hands over everything that changed. Timers come
    /// after the commands, so that a leader which was frozen reads its heartbeats before it expires leases.
    pub(crate) fn advance(&mut self) -> Batch {
        while self.next_timer().is_some_and(|at| at <= self.fleet.now) {
            if let Some((_, timer)) = self.fleet.timers.pop_first() {
                self.fire(timer);
            }
        }
        loop {
            self.advance_changed_runs();
            self.dispatch();
            if self.fleet.needs_advance.is_empty() && !self.fleet.holds.has_releases() {
                return self.take_batch();
            }
        }
    }

    fn advance_changed_runs(&mut self) {
        while !self.fleet.needs_advance.is_empty() || self.fleet.holds.has_releases() {
            for (id, release) in self.fleet.holds.take_releases() {
                self.with_run(&id, |fleet, run| fleet.release(run, release));
            }
            for id in mem::take(&mut self.fleet.needs_advance) {
                if let Some(run) = self.runs.get_mut(&id) {
                    self.fleet.advance_run(run);
                    self.fleet.dirty.insert(id);
                }
            }
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Node(name) => self.check_node(&name),
            Timer::Step(id, index) => _ = self.with_run(&id, |fleet, run| fleet.end_backoff(run, index)),
            Timer::Run(id) => _ = self.with_run(&id, |_, _| ()),
            Timer::Account => {}
            Timer::Midnight => {
                self.fleet.begin_day();
                self.fleet.forget_unused_names();
                self.forget_old_batches();
            }
        }
    }

    /// Changes a run that is in memory, and marks it for the next [`Self::advance`].
    fn with_run<T>(&mut self, id: &str, change: impl FnOnce(&mut Fleet, &mut Run) -> T) -> Option<T> {
        let run = self.runs.get_mut(id)?;
        self.fleet.needs_advance.insert(run.spec.id.clone());
        Some(change(&mut self.fleet, run))
    }

    pub(crate) fn run(&self, id: &str) -> Option<&Run> {
        self.runs.get(id)
    }

    /// Appends an event that is about nothing that the scheduler holds, such as a token.
    pub(crate) fn record(&mut self, event: Event) {
        self.fleet.emit(event);
    }
}

impl Fleet {
    /// Submitters and nodes choose the keys of these maps, so unused entries must not pile up.
    fn forget_unused_names(&mut self) {
        self.accounts.retain(|_, account| account.is_in_use());
        self.shares.forget_idle();
        self.queued_steps.retain(|_, steps| *steps > 0);
        self.budgets.reserved.retain(|_, amount| *amount != Amount::ZERO);
    }

    fn emit(&mut self, event: Event) {
        self.last_event += 1;
        self.out.events.push(Event { sequence: self.last_event, at: self.now, ..event });
    }

    /// Emits an event about `run`.
    fn emit_for(&mut self, run: &mut Run, event: Event) {
        self.emit(Event { project: run.spec.project.clone(), run: Some(run.spec.id.clone()), ..event });
        run.state.last_event = self.last_event;
    }
}
