//! Keeps work away from a binding that is broken on one node, as by a bad login or a bad binary.

use std::collections::BTreeSet;
use std::time::Duration;

use remuda_common::binding::SHELL;
use remuda_common::failure::{Category, Cause};

use super::holds::Release;
use super::lanes::Need;
use super::retry::Blame;
use super::{Fleet, Run};
use crate::model::{AttemptIndex, Event, EventKind, Moment, NodeName, Report, RunId, Sidelining, StepIndex};

const SIDELINED_FOR: Duration = Duration::from_mins(15);
/// A provider that dies this soon, having used nothing, never got as far as the step.
const INSTANT: Duration = Duration::from_secs(2);
/// So many steps in a row must fail instantly before the binding is blamed rather than a step.
const INSTANT_FAILURE_STEPS: usize = 4;

/// The evidence so far against one binding on one node.
#[derive(Default)]
pub(super) struct Strikes {
    /// When a login was first refused, with no success since.
    refused_at: Option<Moment>,
    /// The steps that have failed instantly, with no success since.
    instant: BTreeSet<(RunId, StepIndex)>,
}

impl Fleet {
    pub(super) fn lift_sidelinings(&mut self, name: &NodeName, lift: impl Fn(&String, &Sidelining) -> bool) {
        if self.nodes.get(name).is_some_and(|node| node.record.sidelined.iter().any(|(b, s)| lift(b, s))) {
            self.nodes.update(name, |node| {
                node.record.sidelined.retain(|binding, sidelining| !lift(binding, sidelining))
            });
            self.save_node(name);
            self.holds.release_all(Release::Operator);
        }
    }

    pub(super) fn lift_sidelinings_for(&mut self, need: &Need) {
        let sidelined: Vec<_> = self
            .nodes
            .eligible_for(need, self.now)
            .iter()
            .flat_map(|nodes| nodes.sidelined.clone())
            .collect();
        for name in sidelined {
            self.lift_sidelinings(&name, |binding, _| need.bindings.contains(binding));
        }
    }

    /// Sidelines the attempt's binding on its node if the failure is the binding's.
    pub(super) fn update_sidelining(&mut self, run: &Run, position: AttemptIndex, report: &Report) -> Blame {
        let attempt = run.attempt(position);
        let (Some(turn), Some(by_binding)) = (attempt.turn(), self.nodes.strikes_mut(&attempt.node)) else {
            return Blame::Step;
        };
        let Some(failure) = report.failure.filter(|failure| failure.category != Category::CheckFailed) else {
            by_binding.remove(&turn.binding);
            return Blame::Step;
        };
        let strikes = by_binding.entry(turn.binding.clone()).or_default();
        let instant = failure.category == Category::ProviderRuntime
            && turn.kind != SHELL
            && report.usage.models.is_empty()
            && report.turn_duration.is_some_and(|duration| duration < INSTANT);
        let event = |kind: EventKind| Event {
            provider: turn.binding.clone(),
            failure: Some(failure),
            ..kind.about(&attempt.node)
        };
        let broken = match failure.cause() {
            Some(Cause::NotRunnable | Cause::RunningAsRoot | Cause::Confinement | Cause::RejectedFlag) => {
                true
            }
            // Parallel turns can race to refresh one login, so only a turn begun after a refusal confirms it.
            Some(Cause::Authentication) => match strikes.refused_at {
                Some(refused_at) => attempt.started >= refused_at,
                None => {
                    strikes.refused_at = Some(self.now);
                    self.emit(event(EventKind::ProviderNeedsSignIn));
                    return Blame::Step;
                }
            },
            None | Some(Cause::Generic) if instant => {
                if strikes.instant.len() < INSTANT_FAILURE_STEPS {
                    strikes.instant.insert((run.spec.id.clone(), attempt.steps[0]));
                }
                strikes.instant.len() >= INSTANT_FAILURE_STEPS
            }
            _ => false,
        };
        let is_sidelined = self
            .nodes
            .get(&attempt.node)
            .is_some_and(|node| node.record.sidelined.contains_key(&turn.binding));
        if broken && !is_sidelined {
            let sidelining = Sidelining { failure, until: self.now + SIDELINED_FOR };
            self.nodes
                .update(&attempt.node, |node| node.record.sidelined.insert(turn.binding.clone(), sidelining));
            self.save_node(&attempt.node);
            self.set_node_timer(&attempt.node);
            self.emit(Event { until: Some(sidelining.until), ..event(EventKind::ProviderSidelined) });
        }
        if broken { Blame::Binding } else { Blame::Step }
    }
}
