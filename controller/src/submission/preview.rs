//! Answers `ParsePlan`: reads a plan as a submission would, and starts nothing.

use std::collections::BTreeMap;

use remuda_proto::v1 as pb;

use super::plan::Read;
use super::{Mode, Submissions, SubmitError};
use crate::model::{RunImage, RunSpec, RunState, StepSpec, StepState};
use crate::scheduler::{Run, may_share_turn};
use crate::succession::{self, Differences, Earlier, Succession};
use crate::view;

impl Submissions {
    /// With no `project`, it does not look for an earlier run of the plan.
    pub(crate) async fn preview(
        &self,
        project: Option<String>,
        request: pb::ParsePlanRequest,
    ) -> Result<pb::ParsePlanResponse, SubmitError> {
        let options = request.options.unwrap_or_default();
        let guest = self.read_guest(request.caller)?;
        let mut submission = self.begin(RunSpec::default(), &options, guest.as_ref(), Mode::Preview).await?;
        let plan = request.plan.unwrap_or_default();
        let fresh = plan.fresh;
        let Read { format, reading, optional } = submission.read_plan(plan).await?;
        let fans_out = submission.fans_out();
        let RunImage { mut spec, steps, .. } = submission.finish()?;
        let (succession, earlier_run) = match project {
            Some(project) => {
                spec.project = project;
                self.forecast(&spec, fresh).await?
            }
            None => (pb::Succession::Unspecified, None),
        };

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
                ..view::planned_step(step, state.status, |index| &steps[index.0].0)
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
            succession: succession.into(),
            earlier_run,
        })
    }

    /// How a run of this plan would follow the plan's latest run, and that run. A preview has no
    /// repository, so it takes the options, the branch and the commits to be unchanged.
    async fn forecast(
        &self,
        spec: &RunSpec,
        fresh: bool,
    ) -> Result<(pb::Succession, Option<pb::Run>), SubmitError> {
        let Some(earlier) = self.earlier_run(spec).await? else { return Ok((pb::Succession::Fresh, None)) };
        let id = earlier.spec.id.clone();
        let is_working =
            self.engine.read(move |scheduler| scheduler.run(&id).is_some_and(Run::is_working)).await?;
        let text_of =
            |spec: &RunSpec| spec.plan().map(|plan| (plan.sha256.clone(), plan.reading_digest.clone()));
        let differences = Differences {
            fresh,
            title: spec.title != earlier.spec.title,
            work: text_of(spec) != text_of(&earlier.spec),
            commits: false,
        };
        let decision = match succession::decide(Earlier::new(earlier.state.status, is_working), differences) {
            Succession::Join => pb::Succession::Join,
            Succession::Supersede { .. } => pb::Succession::Supersede,
            Succession::Link => pb::Succession::Link,
            Succession::Fresh => pb::Succession::Fresh,
            Succession::Refuse => pb::Succession::Refuse,
        };
        Ok((decision, Some(view::run(&earlier.spec, &earlier.state))))
    }
}
