//! Runs the review's phases. Each adds ordinary steps, and the next is chosen when those are done.

use remuda_common::content::Content;
use remuda_common::signal::Signal;

use super::lanes::Need;
use super::{Fleet, Run, Step};
use crate::model::{ReviewOptions, ReviewPhase, StepIndex, StepSpec, StepStatus, Task};
use crate::templates;

impl Fleet {
    /// The steps of the review's next round, or `None` when there is no more.
    pub(super) fn next_review_steps(&mut self, run: &mut Run) -> Option<Vec<StepSpec>> {
        let options = run.spec.options.review.clone()?;
        let step = |id: String, title: String, task| StepSpec { id, title, task, ..StepSpec::default() };
        if run.steps().last().is_some_and(has_findings) {
            let round = run.state.review.round;
            let evaluation =
                step(format!("@evaluate.{round}"), format!("Evaluation, round {round}"), Task::Evaluation);
            return Some(vec![StepSpec { after: vec![StepIndex(run.steps().len() - 1)], ..evaluation }]);
        }
        let before = run.state.review.phase;
        let phase = next_phase(run, &options);
        let review = &mut run.state.review;
        review.round = if phase == before { review.round + 1 } else { 1 };
        review.phase = phase;
        let round = review.round;
        Some(match phase {
            ReviewPhase::NotStarted | ReviewPhase::Over => return None,
            ReviewPhase::First => {
                self.with_reviewers(run, step("@review".into(), "First review".into(), Task::FirstReview))
            }
            ReviewPhase::Second | ReviewPhase::SecondAgain => {
                let (id, title) =
                    if phase == ReviewPhase::Second { ("second", "Second") } else { ("closing", "Closing") };
                let title = format!("{title} review, round {round}");
                self.with_reviewers(run, step(format!("@{id}.{round}"), title, Task::SecondReview))
            }
            ReviewPhase::External => {
                let title = format!("External review, round {round}");
                let review = step(format!("@external.{round}"), title, Task::ExternalReview);
                vec![StepSpec { pool: options.external_provider.map(|provider| vec![provider]), ..review }]
            }
            ReviewPhase::Finalize => {
                vec![step("@finalize".into(), "Finalize the branch".into(), Task::Finalize)]
            }
        })
    }

    /// Reviewers are the lead's own subagents where every provider has them and no cap turns them off.
    /// Otherwise each is a step, and the lead waits for their findings.
    fn with_reviewers(&mut self, run: &Run, mut lead: StepSpec) -> Vec<StepSpec> {
        let options = &run.spec.options;
        let members = || options.pool.iter().filter_map(|name| options.members.get(name));
        let allowed = members().all(|member| {
            member.settings.native_fanout != Some(false)
                && self.budgets_over_run(run, &member.binding).is_empty()
        });
        let need = Need {
            bindings: members().map(|member| member.binding.clone()).collect(),
            requires: vec![StepSpec::SUBAGENTS.to_owned()],
            ..Need::of_run(run)
        };
        if allowed && self.nodes.eligible_for(&need, self.now).iter().all(|nodes| !nodes.usable.is_empty()) {
            lead.requires = need.requires;
            return vec![lead];
        }
        let reviewer = |name: String| StepSpec {
            id: format!("{}.{name}", lead.id),
            title: format!("{}: {name}", lead.title),
            task: Task::Reviewer(name),
            ..StepSpec::default()
        };
        let mut steps: Vec<_> =
            templates::reviewers_of(options, &lead.task).into_iter().map(reviewer).collect();
        lead.after = (run.steps().len()..).take(steps.len()).map(StepIndex).collect();
        steps.push(lead);
        steps
    }
}

/// Whether a step is an external review that left something to evaluate.
fn has_findings(step: &Step) -> bool {
    step.spec.task == Task::ExternalReview && !step.state.output.as_ref().is_none_or(Content::is_blank)
}

/// Reads the verdict of the round that has just ended.
fn next_phase(run: &mut Run, options: &ReviewOptions) -> ReviewPhase {
    let finalize = if options.finalize { ReviewPhase::Finalize } else { ReviewPhase::Over };
    let external = if options.external_provider.is_some() { ReviewPhase::External } else { finalize };
    let last = run.steps().last().map(|step| &step.state);
    let (signal, changed) = last.map_or((None, false), |state| (state.signal, state.changed));
    let skipped = last.is_some_and(|state| state.status == StepStatus::Skipped);
    // Findings would have been followed by an evaluation.
    let nothing_found =
        !skipped && run.steps().last().is_some_and(|step| step.spec.task == Task::ExternalReview);
    let review = &mut run.state.review;
    let (next, unresolved) = match review.phase {
        ReviewPhase::NotStarted if options.external_only => (external, None),
        ReviewPhase::NotStarted => (ReviewPhase::First, None),
        ReviewPhase::First => (ReviewPhase::Second, None),
        phase @ (ReviewPhase::Second | ReviewPhase::SecondAgain) => {
            let after = if phase == ReviewPhase::Second { external } else { finalize };
            match (signal, changed) {
                _ if skipped => (after, Some("a review was skipped")),
                (Some(Signal::ReviewDone), false) => (after, None),
                (_, false) => (after, Some("a review ended with no verdict and no change")),
                (_, true) if review.round >= options.max_iterations => {
                    (after, Some("the second review was still finding things at its last round"))
                }
                (_, true) => (phase, None),
            }
        }
        ReviewPhase::External => {
            let agreed = nothing_found || signal == Some(Signal::ExternalReviewDone);
            review.needs_another_look |= changed || !agreed;
            review.idle_rounds = if changed { 0 } else { review.idle_rounds + 1 };
            let after = if review.needs_another_look { ReviewPhase::SecondAgain } else { finalize };
            match options.patience {
                _ if agreed => (after, None),
                _ if skipped => (after, Some("a round of the external review was skipped")),
                Some(patience) if review.idle_rounds >= patience => {
                    (after, Some("the external review ended in a stalemate"))
                }
                _ if review.round >= options.max_external_iterations => {
                    (after, Some("the external review still had findings at its last round"))
                }
                _ => (ReviewPhase::External, None),
            }
        }
        ReviewPhase::Finalize | ReviewPhase::Over => (ReviewPhase::Over, None),
    };
    if let Some(why) = unresolved {
        review.unresolved = true;
        run.state.warnings.push(format!("the review is unresolved: {why}"));
    }
    next
}
