//! Reads and sets budgets of every kind: the operator's, a batch's, a run's and a step's.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::binding::Offer;
use remuda_common::usage::{Amount, Cap};

use super::allowances::demands_hard_cap;
use super::holds::Release;
use super::{Fleet, Refusal, Run, Scheduler};
use crate::model::{Alert, Attempt, BudgetTarget, Event, EventKind, Member, Moment, StepIndex};

/// A budget of any kind, as it stands.
#[derive(Clone, Debug)]
pub(crate) struct BudgetView {
    pub target: BudgetTarget,
    /// The one project that it covers, if it covers only one.
    pub project: Option<String>,
    pub cap: Cap,
    /// Only turns that go through a gateway may spend it.
    pub is_hard: bool,
    pub spent: Amount,
    pub reserved: Amount,
    pub resets: Option<Moment>,
}

impl BudgetView {
    pub(crate) fn name(&self) -> String {
        self.target.to_string()
    }

    /// What is neither spent nor promised.
    pub(super) fn room(&self) -> Cap {
        self.cap.less(self.spent + self.reserved)
    }
}

fn set_event(budget: &BudgetView, actor: &str) -> Event {
    Event { subject: budget.name(), actor: actor.to_owned(), ..EventKind::BudgetSet.event() }
}

fn run_budget(run: &Run) -> BudgetView {
    BudgetView {
        target: BudgetTarget::Run(run.spec.id.clone()),
        project: Some(run.spec.project.clone()),
        cap: run.state.budget,
        is_hard: run.state.is_budget_hard,
        spent: run.state.spent,
        reserved: run.reserved,
        resets: None,
    }
}

fn step_budget(run: &Run, index: StepIndex) -> BudgetView {
    let step = run.step(index);
    BudgetView {
        target: BudgetTarget::Step(run.spec.id.clone(), step.spec.id.clone()),
        cap: step.state.budget,
        spent: run.spent_on(index),
        reserved: run.attempts_of(index).map(Attempt::reserved).sum(),
        ..run_budget(run)
    }
}

impl Scheduler {
    /// Every budget that is set: the operator's, those of batches, then those of unfinished runs and their steps.
    pub(crate) fn budgets(&self) -> impl Iterator<Item = BudgetView> {
        let own = self.live_runs().flat_map(|run| {
            let capped = run.indexes().filter(|&index| run.step(index).state.budget.is_set());
            let own = run.state.budget.is_set().then(|| run_budget(run));
            own.into_iter().chain(capped.map(|index| step_budget(run, index)))
        });
        self.shared_budgets().chain(self.fleet.batch_budgets.capped()).chain(own)
    }

    /// For each binding that a node with a lease offers and that costs anything, whether a cap on it would be
    /// hard on all of them.
    pub(crate) fn caps(&self) -> Vec<(String, bool)> {
        let nodes = self.nodes().filter(|node| node.record.offline_since.is_none());
        let mut caps = BTreeMap::new();
        for offer in
            nodes.flat_map(|node| &node.record.profile.offers).filter(|offer| !offer.metering.is_free())
        {
            let is_hard = self.fleet.has_hard_cap(offer, offer.settings.resolved_model(), false);
            *caps.entry(&offer.name).or_insert(true) &= is_hard;
        }
        caps.into_iter().map(|(name, is_hard)| (name.clone(), is_hard)).collect()
    }

    /// For each of a run's providers that a budget covers and a node offers, whether the cap is hard.
    pub(crate) fn caps_of(&self, run: &Run) -> Vec<(String, bool)> {
        let has_step_budget = run.indexes().any(|index| run.step(index).state.budget.is_set());
        let cap_of = |(name, member): (&String, &Member)| {
            let budgets = self.fleet.budgets_over_run(run, &member.binding);
            let offers: Vec<_> = match &run.caller {
                Some(caller) => {
                    caller.offers.all.iter().filter(|offer| offer.name == member.binding).collect()
                }
                None => self.nodes().filter_map(|node| node.record.profile.offer(&member.binding)).collect(),
            };
            if (budgets.is_empty() && !has_step_budget) || offers.iter().all(|offer| offer.metering.is_free())
            {
                return None;
            }
            let is_demanded = demands_hard_cap(run, &budgets);
            let is_hard = |offer: &&Offer| {
                let settings = member.settings.clone().or(&offer.settings);
                self.fleet.has_hard_cap(offer, settings.resolved_model(), is_demanded)
            };
            // A budget that demands it keeps the turns from the other nodes.
            Some((
                name.clone(),
                if is_demanded { offers.iter().any(is_hard) } else { offers.iter().all(is_hard) },
            ))
        };
        run.spec.options.members.iter().filter_map(cap_of).collect()
    }

    pub(crate) fn set_budget(
        &mut self,
        target: &BudgetTarget,
        cap: Cap,
        actor: &str,
    ) -> Result<BudgetView, Refusal> {
        self.set_budget_and_hardness(target, cap, None, actor)
    }

    /// With no `is_hard`, the budget goes on demanding a hard cap if it did.
    pub(crate) fn set_budget_and_hardness(
        &mut self,
        target: &BudgetTarget,
        cap: Cap,
        is_hard: Option<bool>,
        actor: &str,
    ) -> Result<BudgetView, Refusal> {
        let (id, step) = match target {
            BudgetTarget::Run(id) => (id, None),
            BudgetTarget::Step(id, step) => (id, Some(step)),
            BudgetTarget::Shared(scope) => {
                let view = self.fleet.set_shared_budget(scope, cap, is_hard);
                return Ok(self.announce_to_all_runs(view, actor));
            }
            BudgetTarget::Batch(key) => {
                let view = self.fleet.set_batch_budget(key, cap, is_hard)?;
                return Ok(self.announce_to_all_runs(view, actor));
            }
        };
        self.steer(id, |fleet, run| {
            let view = match step.map(|step| run.step_index(step)).transpose()? {
                Some(index) => {
                    run.state_mut(index).budget = cap;
                    step_budget(run, index)
                }
                None => {
                    run.state.budget = cap;
                    run.state.is_budget_hard = is_hard.unwrap_or(run.state.is_budget_hard);
                    run.state.alert = Alert::None;
                    run_budget(run)
                }
            };
            fleet.emit_for(run, set_event(&view, actor));
            fleet.stop_turns_outside_budgets(run);
            fleet.release(run, Release::Budget);
            fleet.release(run, Release::Operator);
            run.throttled = false;
            Ok(view)
        })
    }

    fn announce_to_all_runs(&mut self, view: BudgetView, actor: &str) -> BudgetView {
        self.fleet
            .emit(Event { project: view.project.clone().unwrap_or_default(), ..set_event(&view, actor) });
        self.apply_changed_budgets();
        view
    }

    /// Lets held steps be judged again, and brings running turns under the budgets as they now are.
    pub(super) fn apply_changed_budgets(&mut self) {
        self.fleet.holds.release_all(Release::Budget);
        self.fleet.holds.release_all(Release::Operator);
        let running: BTreeSet<_> = self.fleet.unsettled.values().map(|(run, _)| run.clone()).collect();
        for id in running {
            self.with_run(&id, Fleet::stop_turns_outside_budgets);
        }
    }
}

impl Fleet {
    /// The budgets over every turn of a run on a binding.
    pub(super) fn budgets_over_run(&self, run: &Run, binding: &str) -> Vec<BudgetView> {
        let own = run.state.budget.is_set().then(|| run_budget(run));
        self.budgets
            .over(&run.spec.project, binding)
            .chain(self.batch_budgets.over(&run.spec))
            .chain(own)
            .collect()
    }

    /// The budgets over a step's turn on a binding, from the widest to the step's own.
    pub(super) fn budgets_over(&self, run: &Run, index: StepIndex, binding: &str) -> Vec<BudgetView> {
        let mut budgets = self.budgets_over_run(run, binding);
        if run.step(index).state.budget.is_set() {
            budgets.push(step_budget(run, index));
        }
        budgets
    }
}
