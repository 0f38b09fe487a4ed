//! Merging finished attempts onto the head, and checking the result once.

use remuda_common::failure::{Category, Failure};
use remuda_proto::v1 as pb;

use super::Attempt;
use super::assignment::{Candidate, Check};
use super::findings::Conflict;
use super::setup::as_failed_check;
use crate::workspace::{Merge, Workspace};

/// Later conflicts name no files, so that the report fits in one message.
const CONFLICTS_WITH_FILES: usize = 48;

impl Attempt<'_> {
    pub(super) async fn merge(
        &mut self,
        workspace: &mut Workspace,
        candidates: &[Candidate],
    ) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Merging);
        let checkout = workspace.checkout.as_mut().ok_or(Category::Workspace)?;
        let mut checks = Vec::new();
        let mut first_tip = None;
        for candidate in candidates {
            let Some(commits) = &candidate.commits else {
                checks.extend(&candidate.checks);
                first_tip.get_or_insert_with(|| checkout.head().to_owned());
                continue;
            };
            match checkout
                .merge(commits, &candidate.message, &self.assignment.plan_path, self.downloads())
                .await?
            {
                Merge::Clean => {
                    checks.extend(&candidate.checks);
                    first_tip.get_or_insert_with(|| commits.tip.clone());
                }
                Merge::Conflict(files) => {
                    let files =
                        if self.findings.conflicts.len() < CONFLICTS_WITH_FILES { files } else { Vec::new() };
                    self.findings
                        .conflicts
                        .push(Conflict { attempt_id: candidate.attempt_id.clone(), files });
                }
            }
        }
        let Some(first_tip) = first_tip else { return Ok(()) };
        let checked = self.check_merged(workspace, &checks).await;
        let checkout = workspace.checkout.as_ref().ok_or(Category::Workspace)?;
        match checked {
            Ok(()) => self.attach_commits(checkout).await,
            Err(failure) if failure.category == Category::CheckFailed => {
                self.findings.moved_files = checkout.moved_since(&first_tip).await.unwrap_or_default();
                Err(failure)
            }
            Err(failure) => Err(failure),
        }
    }

    async fn check_merged(&mut self, workspace: &mut Workspace, checks: &[&Check]) -> Result<(), Failure> {
        if checks.is_empty() && self.assignment.project_checks.is_empty() {
            return Ok(());
        }
        workspace.checkout.as_ref().ok_or(Category::Workspace)?.check_out_merged().await?;
        self.set_up(workspace, false).await.map_err(as_failed_check)?;
        self.check(workspace, checks).await
    }
}
