//! Retries or skips a step of a run that has ended. An ended run is final, so this makes a linked one.

use remuda_common::content::sha256;
use serde_json::json;

use super::linking::{Start, link};
use crate::model::{Guidance, Retry, RunImage, RunSpec, RunState, StepSpec, StepState, StepStatus, Task};

/// What a person asks for a step that did not finish.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Amendment {
    Retry(Retry),
    Skip,
}

impl Amendment {
    /// Stored with the linked run, to tell a repeat of the request.
    pub(crate) fn request_digest(&self, step: &str) -> String {
        match self {
            Self::Retry(retry) if *retry == Retry::default() => format!("Retry {step}"),
            Self::Retry(Retry { note, provider, model, checks_only }) => {
                let note = note.as_ref().map(|note| &note.text);
                let asked = json!([note, provider.as_ref().map(|chosen| &chosen.name), model, checks_only]);
                format!("Retry {step} {}", sha256(asked.to_string().as_bytes()))
            }
            Self::Skip => format!("Skip {step}"),
        }
    }
}

#[derive(Debug)]
pub(crate) enum AmendmentError {
    NoSuchStep,
    /// The step is done or skipped.
    Finished(StepStatus),
    /// The retry makes no sense for this step, for the reason given.
    Unfit(&'static str),
}

/// The run that goes on from `earlier` with `step` amended. `spec` is the earlier run's, with the new
/// run's own id, time, key and submitter.
pub(crate) fn amend(
    earlier: RunImage,
    mut spec: RunSpec,
    step: &str,
    amendment: Amendment,
) -> Result<RunImage, AmendmentError> {
    let (amended, state) =
        earlier.steps.iter().find(|(spec, _)| spec.id == step).ok_or(AmendmentError::NoSuchStep)?;
    if state.status.is_finished() {
        return Err(AmendmentError::Finished(state.status));
    }
    if let Amendment::Retry(retry) = &amendment {
        retry.check(&earlier.spec, amended, state).map_err(AmendmentError::Unfit)?;
        if *retry != Retry::default() && !amended.task.is_submitted() {
            return Err(AmendmentError::Unfit(
                "is part of a review, which starts afresh now that its run has ended; retry it plainly",
            ));
        }
    }
    let skipped = (amendment == Amendment::Skip).then_some(step);
    if skipped.is_some() {
        // The steps that Remuda adds are skipped by turning off the option that adds them.
        match &amended.task {
            Task::Baseline => {
                spec.options.require_passing_base = false;
                // This also waives the programs that the trial on the base found missing.
                spec.shell = None;
            }
            Task::FinalCheck => spec.options.final_check = None,
            Task::Push => spec.options.push = false,
            task if task.is_review() => spec.options.review = None,
            _ => {}
        }
    }
    let steps = submitted_steps(&earlier, skipped, &spec.actor);
    // The budget is for the work as a whole, so the linked run gets what is left of it.
    let state = RunState {
        budget: earlier.state.budget.less(earlier.state.spent),
        is_budget_hard: earlier.state.is_budget_hard,
        fail_on_budget: earlier.state.fail_on_budget,
        base: earlier.state.base.clone(),
        ..RunState::default()
    };
    let was_stopped: Vec<_> = earlier.steps.iter().map(|(_, state)| state.guidance.was_stopped).collect();
    let mut image = RunImage { spec, state, steps, ..RunImage::default() };
    link(&mut image, earlier, Start::EarlierHead);
    // Every unfinished step goes on in a linked run, but one that a person stopped must not do so unasked.
    for ((spec, state), was_stopped) in image.steps.iter_mut().zip(was_stopped) {
        if was_stopped && spec.id != step && !state.status.is_finished() {
            spec.needs_approval = true;
            state.approved = false;
        }
    }
    if let Amendment::Retry(retry) = amendment
        && let Some((_, state)) = image.steps.iter_mut().find(|(spec, _)| spec.id == step)
    {
        state.guidance.apply(retry);
    }
    Ok(image)
}

/// The submitter's own steps of `earlier`, as they would be if submitted now with one perhaps `skipped`.
fn submitted_steps(earlier: &RunImage, skipped: Option<&str>, actor: &str) -> Vec<(StepSpec, StepState)> {
    let count = earlier.steps.iter().take_while(|(spec, _)| spec.task.is_submitted()).count();
    let renewed = earlier.steps[..count].iter().map(|(spec, state)| {
        let mut spec = spec.clone();
        spec.after.retain(|index| index.0 < count);
        let (status, reason) = match state.status {
            _ if skipped == Some(&spec.id) => (StepStatus::Skipped, format!("skipped by {actor}")),
            StepStatus::Done => (StepStatus::Done, state.reason.clone()),
            _ => (StepStatus::Pending, String::new()),
        };
        let Guidance { provider, model, .. } = state.guidance.clone();
        let guidance = Guidance { provider, model, ..Guidance::default() };
        (spec, StepState { status, reason, budget: state.budget, guidance, ..StepState::default() })
    });
    renewed.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amendment_keeps_the_digest_of_the_first_release() {
        assert_eq!(Amendment::Retry(Retry::default()).request_digest("0.1"), "Retry 0.1");
        assert_eq!(Amendment::Skip.request_digest("@base"), "Skip @base");
    }
}
