//! The work that a command was asked for, as it stands before it becomes a request.

use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use super::place::Place;
use crate::args::{ReviewArgs, WorkArgs};

/// Something to submit, before a controller has been found.
pub(super) struct Work {
    pub source: Source,
    pub place: Place,
    pub args: WorkArgs,
    pub review: Option<ReviewArgs>,
}

impl Work {
    pub(super) fn plan(&self) -> Option<&pb::PlanSource> {
        match &self.source {
            Source::Plan(plan) => Some(plan),
            _ => None,
        }
    }
}
