//! Explains what a step waits for, and until when.

use remuda_common::shell::step_command;

use super::lanes::EligibleNodes;
use super::nodes::Presence;
use super::resolve::account_of;
use super::{Run, Scheduler};
use crate::model::{Hold, Moment, NodeName, StepIndex, StepStatus};

/// How many of the steps that a step waits for are named.
const NAMES_SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitReason {
    Steps,
    Approval,
    Backoff,
    Node,
    Account,
    /// A budget is spent.
    Budget,
    /// A budget is reserved for running turns, which may give some of it back.
    ReservedBudget,
    Operator,
    Merge,
    Pause,
    SignOff,
    Answer,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wait {
    pub reason: WaitReason,
    pub detail: String,
    pub until: Option<Moment>,
}

/// The step's wait, if it is for an approval, a sign-off or an answer.
pub(super) fn for_a_person(run: &Run, index: StepIndex) -> Option<Wait> {
    let command = |verb| step_command(verb, &run.spec.id, &run.step(index).spec.id);
    let (reason, detail) = if run.work_to_sign_off(index).is_some() {
        (WaitReason::SignOff, format!("sign-off: `{}`", command("approve")))
    } else if run.step(index).state.status == StepStatus::AwaitingApproval {
        (WaitReason::Approval, format!("approval: `{}`", command("approve")))
    } else {
        run.open_question(index)?;
        (WaitReason::Answer, format!("an answer: `{} TEXT`", command("answer")))
    };
    Some(Wait { reason, detail, until: None })
}

impl Scheduler {
    pub(crate) fn wait_of(&self, run: &Run, index: StepIndex) -> Option<Wait> {
        let step = run.step(index);
        let wait = |reason, detail: &str, until| Some(Wait { reason, detail: detail.to_owned(), until });
        match (step.state.status, &step.state.hold) {
            (StepStatus::Merging, _) => wait(WaitReason::Merge, "its merge with the run's branch", None),
            _ if let Some(wait) = for_a_person(run, index) => Some(wait),
            (StepStatus::Pending, Some(Hold::Backoff(until))) => {
                wait(WaitReason::Backoff, "its next attempt", Some(*until))
            }
            (StepStatus::Pending, Some(Hold::Path(path))) => {
                wait(WaitReason::Steps, &format!("another step that writes {path}"), None)
            }
            (StepStatus::Pending, Some(Hold::Budget { remedy, until })) => {
                wait(WaitReason::Budget, &remedy.to_string(), *until)
            }
            (StepStatus::Pending, Some(Hold::Operator { remedy })) => {
                wait(WaitReason::Operator, &remedy.to_string(), None)
            }
            (StepStatus::Pending, None) if step.waiting_on > 0 => {
                let prerequisites = step.spec.prerequisites().map(|earlier| run.step(earlier));
                let before = prerequisites.filter(|earlier| !earlier.passed);
                let ids: Vec<_> = before.take(NAMES_SHOWN).map(|earlier| earlier.spec.id.as_str()).collect();
                let more = if step.waiting_on > NAMES_SHOWN { " and others" } else { "" };
                wait(WaitReason::Steps, &format!("step {}{more}", ids.join(", ")), None)
            }
            (StepStatus::Pending, None) if run.state.pause.is_some() => {
                wait(WaitReason::Pause, "the run to go on", None)
            }
            (StepStatus::Pending, None) => Some(self.wait_in_line(run, index)),
            _ => None,
        }
    }

    fn wait_in_line(&self, run: &Run, index: StepIndex) -> Wait {
        let wait = |reason, detail: String, until| Wait { reason, detail, until };
        let need = self.fleet.need_of(run, index);
        let eligible = self.fleet.nodes.lanes().get(&need).map(|lane| &lane.eligible[..]).unwrap_or_default();
        if run.spec.options.jobs.is_some_and(|jobs| run.running_turns >= jobs) {
            return wait(WaitReason::Node, "one of the run's jobs to end".to_owned(), None);
        }
        if need.is_for_turn() && self.fleet.is_at_turn_limit(&need.project) {
            let detail =
                format!("a turn of project `{}` to end, since it is at `max_concurrent`", need.project);
            return wait(WaitReason::Node, detail, None);
        }
        if !run.throttled && eligible.iter().all(|nodes| nodes.usable.is_empty()) {
            return wait(WaitReason::Node, need.wanted_node().to_string(), None);
        }
        let accounts = eligible.iter().zip(&need.bindings).filter_map(|(eligible, binding)| {
            let offer =
                need.offer(&self.fleet.nodes.get(eligible.usable.first()?)?.record.profile, binding)?;
            self.fleet.accounts.get_key_value(account_of(offer))
        });
        let (open, closed): (Vec<_>, Vec<_>) =
            accounts.partition(|(_, account)| account.is_open(self.fleet.now));
        let soonest =
            closed.into_iter().min_by_key(|(_, account)| account.parking.map(|parking| parking.until));
        let awaited = if open.is_empty() { soonest } else { None };
        match awaited.map(|(name, account)| (name, account.parking)) {
            Some((name, Some(parking))) => {
                let detail = format!("account `{name}`, which is parked: {}", parking.failure);
                wait(WaitReason::Account, detail, Some(parking.until))
            }
            Some((name, None)) => {
                wait(WaitReason::Account, format!("account `{name}`, which is at `max_concurrent`"), None)
            }
            None if run.throttled || eligible.iter().any(|nodes| !nodes.free.is_empty()) => {
                wait(WaitReason::ReservedBudget, "budget that is reserved for running turns".to_owned(), None)
            }
            None => wait(WaitReason::Node, self.wanted_slot(eligible), None),
        }
    }

    /// A slot will not come free on a node that takes no work.
    fn wanted_slot(&self, eligible: &[EligibleNodes]) -> String {
        let mut names = eligible.iter().flat_map(|nodes| &nodes.usable);
        let is_ready = |name: &NodeName| {
            self.fleet.nodes.get(name).is_some_and(|node| node.presence() == Presence::Ready)
        };
        if names.any(is_ready) {
            "a free slot".to_owned()
        } else {
            "a node that takes work; `remuda nodes` says why none does".to_owned()
        }
    }

    /// Steps that could start if there were room. It reads every live run, so it is for metrics only.
    pub(crate) fn queued_steps(&self) -> usize {
        let in_line = |run: &Run| {
            run.tickets.keys().filter_map(|need| run.ready.get(need)).map(|steps| steps.len()).sum::<usize>()
        };
        self.runs.values().map(in_line).sum()
    }

    pub(crate) fn live_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| !run.state.status.has_ended())
    }
}
