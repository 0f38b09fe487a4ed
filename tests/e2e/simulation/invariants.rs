//! Records what really happened in the simulated fleet, and checks the controller's account against that.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::{Amount, Usage};
use remuda_controller::simulation::{Disk, SUBMITTER};
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;

use super::Verdict;
use super::conversations::Conversations;
use super::user::plan_of;

pub(super) fn ensure(holds: bool, broken: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(broken()) }
}

#[derive(Default)]
pub(super) struct Truth {
    /// Some turns fail in a way that is never tried again, so that there are steps to retry.
    has_fatal_failures: bool,
    /// The attempt that is running each step of each plan, in whichever run.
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
    /// By plan, its run that has not ended.
    unfinished: BTreeMap<String, String>,
    /// Unfinished runs that the user has paused, and those that have been cancelled.
    paused: BTreeSet<String>,
    cancelled: BTreeSet<String>,
    /// A plan whose run a submission has cancelled, until the run that replaces it begins.
    superseded: Option<String>,
    /// Steps, each with its run, whose counts of failures have started again.
    retried: BTreeSet<(String, String)>,
    conversations: Conversations,
}

fn step_of(assignment: &pb::Assignment) -> Option<(String, String)> {
    match &assignment.work {
        Some(Work::Turn(turn)) => Some((assignment.run_id.clone(), turn.steps[0].id.clone())),
        _ => None,
    }
}

impl Truth {
    pub(super) fn new(has_fatal_failures: bool) -> Self {
        Self { has_fatal_failures, ..Self::default() }
    }

    pub(super) fn paused_runs(&self) -> impl Iterator<Item = &String> {
        self.paused.iter()
    }

    pub(super) fn turn_began(&mut self, assignment: &pb::Assignment) -> Verdict {
        let id = &assignment.attempt_id;
        let is_new = self.started.insert(id.clone());
        ensure(is_new, || format!("attempt {id} was started twice"))?;
        if let Some(Work::Turn(turn)) = &assignment.work {
            self.conversations.turn_began(id, turn);
        }
        let Some(step) = step_of(assignment) else { return Ok(()) };
        self.steps.insert(id.clone(), step.clone());
        let other = self.live.insert((plan_of(&step.0).to_owned(), step.1.clone()), id.clone());
        ensure(other.is_none(), || format!("two live turns of step {step:?}: {other:?} and {id}"))
    }

    pub(super) fn turn_ended(&mut self, assignment: &pb::Assignment) {
        if let Some((run, step)) = step_of(assignment) {
            self.live.remove(&(plan_of(&run).to_owned(), step));
        }
    }

    pub(super) fn bill(&mut self, attempt: &str, cost: u64) {
        *self.billed.entry(attempt.to_owned()).or_default() += cost;
    }

    /// Only a turn without the gateway is forgiven a request that is dearer than any that it knew of.
    pub(super) fn note_if_surprising(&mut self, attempt: &str, cost: u64, largest_known: u64) {
        let expected = if largest_known == 0 { super::turns::REQUEST } else { largest_known };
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

    pub(super) fn billed(&self) -> u64 {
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
        if self.has_fatal_failures && step_of(assignment).is_some() && rng.u32(..12) == 0 {
            let failure = Some(Failure::from(Category::OutputLimit).into());
            return pb::Report { succeeded: false, failure, commits: None, ..report };
        }
        if matches!(&assignment.work, Some(Work::Turn(turn)) if turn.may_ask) && rng.u32(..5) == 0 {
            let failure = Some(Failure::because(Category::InteractivePrompt, Cause::Question).into());
            return pb::Report {
                succeeded: false,
                failure,
                question: "Which?".to_owned(),
                commits: None,
                ..report
            };
        }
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
            self.check_steering(event, disk)?;
            let is_marked = |step: &pb::Step| step.id == event.step_id && step.needs_sign_off;
            self.conversations.check(event, || disk.steps(&event.run_id).iter().any(is_marked))?;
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
        ensure(self.superseded.is_none(), || {
            format!("a run of plan {:?} was superseded, and no run replaced it", self.superseded)
        })
    }

    /// Follows what the user asked of each run, and checks that the run obeys.
    fn check_steering(&mut self, event: &pb::Event, disk: &Disk) -> Verdict {
        let (run, plan) = (&event.run_id, plan_of(&event.run_id));
        match event.r#type.as_str() {
            "agent.invoked" => {
                let other = self.unfinished.insert(plan.to_owned(), run.clone());
                ensure(other.is_none(), || format!("run {run} began before {other:?} had ended"))?;
                self.superseded = None;
                let previous = disk.latest_run_of(plan).unwrap().previous_run_id;
                self.conversations.link(run, &previous);
                if let Some(head) = self.heads.get(&previous).cloned() {
                    self.heads.insert(run.clone(), head);
                }
            }
            "agent.completed" => {
                self.unfinished.remove(plan);
                self.paused.remove(run);
            }
            "run.pause_requested" => _ = self.paused.insert(run.clone()),
            "run.resume_requested" => _ = self.paused.remove(run),
            "run.cancel_requested" => {
                self.cancelled.insert(run.clone());
                if event.actor == SUBMITTER {
                    self.superseded = Some(plan.to_owned());
                }
            }
            "step.retried" => _ = self.retried.insert((run.clone(), event.step_id.clone())),
            "step.started" => ensure(!self.paused.contains(run) && !self.cancelled.contains(run), || {
                format!("run {run} started a step after it was paused or cancelled")
            })?,
            _ => {}
        }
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
            let is_canceled = run.state() == pb::RunState::Canceled;
            ensure(is_canceled == self.cancelled.contains(&run.id), || {
                format!("run {} is {:?}, which is not what was asked", run.id, run.state())
            })?;
            let earlier =
                if run.previous_run_id.is_empty() { Vec::new() } else { disk.steps(&run.previous_run_id) };
            for (place, step) in disk.steps(&run.id).iter().enumerate() {
                match earlier.get(place).filter(|earlier| earlier.state() == pb::StepState::Done) {
                    Some(done) => check_carried(done, step)?,
                    None => self.check_step(&run, step)?,
                }
            }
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
            // Its checks alone were run, on the work of an earlier run.
            pb::StepState::Done if step.attempts.last().is_some_and(|last| last.provider.is_empty()) => {}
            pb::StepState::Failed if step.reason.contains("stopped by") => {}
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
                let was_retried = self.retried.contains(&(run.id.clone(), step.id.clone()));
                let has_used_all = if was_retried { stalls.count() >= 4 } else { stalls.count() == 4 };
                let last_failure = step.attempts.last().and_then(|attempt| attempt.failure.as_ref());
                let was_fatal =
                    last_failure.is_some_and(|f| f.category() == pb::FailureCategory::OutputLimit);
                ensure(has_used_all || was_fatal, || {
                    format!("step {} failed with attempts to spare", step.id)
                })?;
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

/// A step that the earlier run finished is done in the linked run too, with no turn.
fn check_carried(earlier: &pb::Step, step: &pb::Step) -> Verdict {
    let is_kept =
        step.state() == pb::StepState::Done && step.attempts.is_empty() && step.output == earlier.output;
    ensure(is_kept, || format!("step {} was finished, and its linked run did not keep it", step.id))
}
