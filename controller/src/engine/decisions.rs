//! Writes what the controller has decided to its log, once that is committed.

use crate::model::{Event, EventKind};

/// An event has no field for content, so all of it is safe to log.
pub(super) fn log(event: &Event) {
    let is_routine = match event.kind {
        EventKind::StepAdded | EventKind::StepMerging | EventKind::RunHeadMoved => true,
        EventKind::AttemptEnded => event.failure.is_none(),
        _ => false,
    };
    if is_routine {
        return;
    }
    tracing::info!(
        project = given(&event.project),
        run_id = event.run.as_deref(),
        step_id = given(&event.step),
        attempt_id = event.attempt.as_deref(),
        node = event.node.as_deref(),
        provider = given(&event.provider),
        subject = given(&event.subject),
        actor = given(&event.actor),
        outcome = given(event.outcome),
        failure = event.failure.map(|failure| failure.category.name()),
        cause = event.failure.and_then(|failure| failure.cause()).map(|cause| cause.name()),
        "{}",
        event.kind.name()
    );
}

fn given(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
