//! Merging finished attempts onto the head, and checking the result once.

use remuda_common::content::Commits;
use remuda_common::failure::{Category, Failure};
use remuda_proto::v1 as pb;

use super::setup::as_failed_check;
use super::{Attempt, attach_commits};
use crate::workspace::{Merge, Workspace};

/// Later conflicts name no files, so that the report fits in one message.
const CONFLICTS_WITH_FILES: usize = 48;

impl Attempt<'_> {
    pub(super) async fn merge(
        &mut self,
        workspace: &mut Workspace,
        work: &pb::MergeWork,
    ) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Merging);
        let checkout = workspace.checkout.as_mut().ok_or(Category::Workspace)?;
        let (mut checks, mut first_tip) = (Vec::new(), None);
        for candidate in &work.candidates {
            let Some(commits) = candidate.commits.clone() else {
                checks.extend(&candidate.checks);
                first_tip.get_or_insert_with(|| checkout.head().to_owned());
                continue;
            };
            let commits = Commits::try_from(commits).map_err(|_| Category::Workspace)?;
            match checkout
                .merge(&commits, &candidate.message, &self.assignment.plan_path, self.downloads())
                .await?
            {
                Merge::Clean => {
                    checks.extend(&candidate.checks);
                    first_tip.get_or_insert(commits.tip);
                }
                Merge::Conflict(files) => {
                    let files =
                        if self.report.conflicts.len() < CONFLICTS_WITH_FILES { files } else { Vec::new() };
                    self.report
                        .conflicts
                        .push(pb::Conflict { attempt_id: candidate.attempt_id.clone(), files });
                }
            }
        }
        let Some(first_tip) = first_tip else { return Ok(()) };
        let checked = self.check_merged(workspace, &checks).await;
        let checkout = workspace.checkout.as_ref().ok_or(Category::Workspace)?;
        match checked {
            Ok(()) => attach_commits(self.services, checkout, &mut self.report).await,
            Err(failure) if failure.category == Category::CheckFailed => {
                self.report.moved_files = checkout.moved_since(&first_tip).await.unwrap_or_default();
                Err(failure)
            }
            Err(failure) => Err(failure),
        }
    }

    async fn check_merged(
        &mut self,
        workspace: &mut Workspace,
        checks: &[&pb::Check],
    ) -> Result<(), Failure> {
        if checks.is_empty() && self.assignment.project_checks.is_empty() {
            return Ok(());
        }
        workspace.checkout.as_ref().ok_or(Category::Workspace)?.check_out_merged().await?;
        self.set_up(workspace, false).await.map_err(as_failed_check)?;
        self.check(workspace, checks).await
    }
}
