//! What really happened, and what must hold of it.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Failure};
use remuda_common::usage::{Amount, Usage};
use remuda_controller::simulation::Disk;
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;

use super::Verdict;

pub(super) fn ensure(holds: bool, broken: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(broken()) }
}

#[derive(Default)]
pub(super) struct Truth {
    /// The attempt that is running each step.
    live: BTreeMap<(String, String), String>,
    started: BTreeSet<String>,
    /// Each attempt's step, so that a flawed controller can mistake one attempt for another.
    pub steps: BTreeMap<String, (String, String)>,
    /// The head that each checked commit was built on.
    built_on: BTreeMap<String, String>,
    heads: BTreeMap<String, String>,
    billed: BTreeMap<String, u64>,
    /// By attempt, its dearest request that cost more than any that it knew of.
    surprises: BTreeMap<String, u64>,
    events_checked: usize,
}

fn step_of(assignment: &pb::Assignment) -> Option<(String, String)> {
    match &assignment.work {
        Some(Work::Turn(turn)) => Some((assignment.run_id.clone(), turn.steps[0].id.clone())),
        _ => None,
    }
}

impl Truth {
    pub(super) fn turn_began(&mut self, assignment: &pb::Assignment) -> Verdict {
        let id = &assignment.attempt_id;
        ensure(self.started.insert(id.clone()), || format!("attempt {id} was started twice"))?;
        let Some(step) = step_of(assignment) else { return Ok(()) };
        self.steps.insert(id.clone(), step.clone());
        let other = self.live.insert(step.clone(), id.clone());
        ensure(other.is_none(), || format!("two live turns of step {step:?}: {other:?} and {id}"))
    }

    pub(super) fn turn_ended(&mut self, assignment: &pb::Assignment) {
        if let Some(step) = step_of(assignment) {
            self.live.remove(&step);
        }
    }

    pub(super) fn bill(&mut self, attempt: &str, cost: u64, largest_known: u64) {
        *self.billed.entry(attempt.to_owned()).or_default() += cost;
        let expected = if largest_known == 0 { super::node::REQUEST } else { largest_known };
        if cost > expected {
            let surprise = self.surprises.entry(attempt.to_owned()).or_default();
            *surprise = cost.max(*surprise);
        }
    }

    /// The documented worst case: each turn may end on an unexpectedly large request, and on the one
    /// that was sent before that was seen.
    pub(super) fn worst_case(&self) -> u64 {
        2 * self.surprises.values().sum::<u64>()
    }

    fn billed(&self) -> u64 {
        self.billed.values().sum()
    }

    /// The report of work that ran to its end. Some merges conflict, and some fail their checks.
    pub(super) fn success(&mut self, assignment: &pb::Assignment, rng: &mut Rng) -> pb::Report {
        let Some(pb::workspace::Place::Git(git)) = assignment.workspace.clone().unwrap().place else {
            panic!("no repository")
        };
        let tip = format!("{:040x}", self.built_on.len() + 1);
        let commits = Some(Commits { tip: tip.clone(), bundle: Content::default() }.into());
        let mut report = pb::Report {
            attempt_id: assignment.attempt_id.clone(),
            succeeded: true,
            changed: true,
            commits,
            ..Default::default()
        };
        if let Some(Work::Merge(merge)) = &assignment.work {
            let conflicting = merge.candidates.iter().filter(|_| rng.u32(..12) == 0);
            report.conflicts = conflicting
                .map(|c| pb::Conflict { attempt_id: c.attempt_id.clone(), files: vec!["f".into()] })
                .collect();
            if report.conflicts.len() == merge.candidates.len() {
                report.commits = None;
            } else if rng.u32(..8) == 0 {
                let failure = Some(Failure::from(Category::CheckFailed).into());
                return pb::Report {
                    succeeded: false,
                    failure,
                    failed_check: Some(Default::default()),
                    commits: None,
                    ..report
                };
            }
        }
        self.built_on.insert(tip, git.head);
        report
    }

    pub(super) fn check_new_events(&mut self, disk: &Disk) -> Verdict {
        for (place, event) in disk.events.iter().enumerate().skip(self.events_checked) {
            ensure(event.sequence == place as u64 + 1, || {
                format!("the event log has {} in place {}", event.sequence, place + 1)
            })?;
            if event.r#type == "run.head_moved" {
                let before = self
                    .heads
                    .insert(event.run_id.clone(), event.commit.clone())
                    .unwrap_or_else(|| "0".repeat(40));
                ensure(self.built_on.get(&event.commit) == Some(&before), || {
                    format!("head {} was not built on {before}", event.commit)
                })?;
            }
        }
        self.events_checked = disk.events.len();
        Ok(())
    }

    /// Once the faults have stopped and everything has come to rest.
    pub(super) fn check_outcome(&self, disk: &Disk, cap: Option<u64>) -> Verdict {
        let mut charged = Amount::ZERO;
        for run in disk.runs() {
            let completions = disk
                .events
                .iter()
                .filter(|event| event.run_id == run.id && event.r#type == "agent.completed")
                .count();
            ensure(completions == usize::from(run.end_time.is_some()), || {
                format!("run {} completed {completions} times", run.id)
            })?;
            let is_paused = run.state() == pb::RunState::Paused;
            ensure(!is_paused || (cap.is_some() && run.reason.contains("budget")), || {
                format!("run {} is stuck: {}", run.id, run.reason)
            })?;
            charged += run.spent.into();
            disk.steps(&run.id).iter().try_for_each(|step| self.check_step(&run, step))?;
        }
        let totals = disk.totals();
        ensure(totals == [charged; 2], || {
            format!("the ledger and the days have {totals:?}, and the runs {charged:?}")
        })?;
        // With no cap there is no allowance, so nothing bounds what a lost attempt was billed.
        let Some(cap) = cap else { return Ok(()) };
        let (billed, charged, slack) = (self.billed(), charged.usd.micros(), self.worst_case());
        ensure(billed <= charged + slack, || format!("{billed} was billed, and only {charged} charged"))?;
        ensure(billed <= cap + slack, || format!("{billed} was billed under a cap of {cap}"))
    }

    fn check_step(&self, run: &pb::Run, step: &pb::Step) -> Verdict {
        let last = step.attempts.last().map(|attempt| Content::from(attempt.id.clone()).into());
        match step.state() {
            pb::StepState::Done => {
                ensure(step.output == last, || format!("step {} has another attempt's result", step.id))?
            }
            pb::StepState::Failed => {
                let stalls = step.attempts.iter().filter(|attempt| {
                    attempt
                        .failure
                        .as_ref()
                        .is_some_and(|f| f.category() == pb::FailureCategory::StallTimeout)
                });
                ensure(stalls.count() == 4, || format!("step {} failed with attempts to spare", step.id))?;
            }
            state => ensure(run.state() != pb::RunState::Succeeded, || {
                format!("step {} was lost as {state:?}", step.id)
            })?,
        }
        step.attempts.iter().try_for_each(|attempt| {
            let (usage, billed) =
                (Usage::from(attempt.usage.as_ref()), self.billed.get(&attempt.id).copied().unwrap_or(0));
            let is_exact = usage.estimate == Amount::ZERO && attempt.cost_usd_micros.is_some();
            ensure(!is_exact || usage.charge().usd.micros() == billed, || {
                format!("attempt {} was billed {billed} and charged {usage:?}", attempt.id)
            })
        })
    }
}
