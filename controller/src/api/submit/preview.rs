//! Reading a plan as a submission would, and starting nothing.

use std::collections::BTreeMap;

use remuda_proto::v1 as pb;
use tonic::Status;

use super::Mode;
use super::plan::Read;
use crate::api::Api;
use crate::model::{RunSpec, RunState, StepSpec, StepState};
use crate::scheduler::{RunImage, may_share_turn};
use crate::view;

impl Api {
    pub(in crate::api) async fn preview(
        &self,
        request: pb::ParsePlanRequest,
    ) -> Result<pb::ParsePlanResponse, Status> {
        let options = request.options.unwrap_or_default();
        let guest = self.read_guest(request.caller)?;
        let mut submission = self.begin(RunSpec::default(), &options, guest.as_ref(), Mode::Preview).await?;
        let Read { format, reading, optional } =
            submission.read_plan(request.plan.unwrap_or_default()).await?;
        let fans_out = submission.fans_out();
        let RunImage { spec, steps, .. } = submission.finish()?;

        let is_shareable = |step: &StepSpec, state: &StepState| {
            fans_out
                && step.pool.is_none()
                && !state.status.is_finished()
                && may_share_turn(&spec.groups, step, state)
        };
        let mut shareable_in_group = BTreeMap::new();
        for (step, _) in steps.iter().filter(|(step, state)| is_shareable(step, state)) {
            *shareable_in_group.entry(step.group).or_insert(0) += 1;
        }
        let described =
            steps.iter().zip(optional).map(|((step, state), (optional, skipped_parts))| pb::Step {
                optional,
                skipped_parts,
                may_share_turn: is_shareable(step, state) && shareable_in_group[&step.group] > 1,
                ..view::planned_step(step, state.status, |index| &steps[index].0)
            });
        let outside_pool = spec.options.members.keys().filter(|name| !spec.options.pool.contains(name));
        Ok(pb::ParsePlanResponse {
            format: format.name().to_owned(),
            steps: described.collect(),
            providers: outside_pool.cloned().collect(),
            warnings: view::run(&spec, &RunState::default()).warnings,
            title: spec.title,
            read_as: reading.name.to_owned(),
            reading: reading.to_string(),
            doubts: reading
                .doubts
                .into_iter()
                .map(|doubt| pb::Warning { line: doubt.line, message: doubt.message })
                .collect(),
            documents: reading.documents.iter().map(|&name| name.to_owned()).collect(),
        })
    }
}
