//! What an attempt is called in the node's log and in traces.

use remuda_common::telemetry::WORK_SPAN;
use remuda_proto::v1 as pb;
use tracing::Span;
use tracing::field::Empty;

pub(crate) struct AttemptName {
    attempt_id: String,
    run_id: String,
    /// Several are joined by commas. None for work with no turn.
    step_id: Option<String>,
    project: String,
}

impl AttemptName {
    pub(crate) fn of(assignment: &pb::Assignment) -> Self {
        let step_id = match &assignment.work {
            Some(pb::assignment::Work::Turn(turn)) => {
                Some(turn.steps.iter().map(|step| step.id.as_str()).collect::<Vec<_>>().join(","))
            }
            _ => None,
        };
        Self {
            attempt_id: assignment.attempt_id.clone(),
            run_id: assignment.run_id.clone(),
            step_id,
            project: assignment.project.clone(),
        }
    }

    /// Each line that is logged inside it carries these names.
    pub(crate) fn span(&self) -> Span {
        tracing::info_span!(
            WORK_SPAN,
            attempt_id = self.attempt_id,
            run_id = self.run_id,
            step_id = self.step_id,
            project = self.project,
            error.type = Empty,
            otel.status_code = Empty,
        )
    }
}
