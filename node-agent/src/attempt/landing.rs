//! Committing and checking what a finished turn left.

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_proto::v1 as pb;

use super::checks::command_of;
use super::{Attempt, attach_commits, delivery, describe_changes};
use crate::disk::disk_failure;
use crate::workspace::{Checkout, Snapshot, Workspace, ticks};

impl Attempt<'_> {
    pub(super) async fn land(
        &mut self,
        workspace: &mut Workspace,
        work: &pb::TurnWork,
    ) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Committing);
        let checks: Vec<_> = work.steps.iter().flat_map(|step| &step.checks).collect();
        let Some(checkout) = &mut workspace.checkout else {
            self.check_outputs(workspace, &work.steps)?;
            self.check(workspace, &checks).await?;
            let mut ticked = work.ticks.iter().map(|tick| ticks::apply(&workspace.root, tick));
            return ticked.try_for_each(|ticked| ticked.map(drop)).map_err(disk_failure);
        };
        let mut deadline = None;
        let snapshot = loop {
            let committed = self.commit(checkout, work, &checks).await;
            if !self.has_room_again(&committed, &mut deadline).await {
                break committed?;
            }
        };
        let checked = self.check_commit(workspace, work, &snapshot, &checks).await;
        if let Some(checkout) =
            workspace.checkout.as_mut().filter(|_| checked.is_err() && !work.ticks.is_empty())
        {
            // Ticked boxes would tell the next attempt that there is nothing to do.
            self.report.commits = None;
            if checkout.commit(&snapshot, &work.commit_message, &[]).await.is_ok() {
                let _ = attach_commits(self.services, checkout, &mut self.report).await;
            }
        }
        checked
    }

    /// Bundles before any check runs, so that no check can change what is delivered.
    async fn commit(
        &mut self,
        checkout: &mut Checkout,
        work: &pb::TurnWork,
        checks: &[&pb::Check],
    ) -> Result<Snapshot, Failure> {
        let mut snapshot = checkout.snapshot(work, &mut self.notes).await?;
        if let Some(files) = snapshot.unresolved.take() {
            self.report.conflicts =
                vec![pb::Conflict { attempt_id: self.assignment.attempt_id.clone(), files }];
            return Err(Category::MergeConflict.into());
        }
        let all = checks.iter().copied().chain(&self.assignment.project_checks);
        let commands: Vec<_> = all.filter_map(command_of).collect();
        describe_changes(checkout, &snapshot, &commands, &mut self.report).await?;
        checkout.commit(&snapshot, &work.commit_message, &work.ticks).await?;
        attach_commits(self.services, checkout, &mut self.report).await?;
        Ok(snapshot)
    }

    async fn check_commit(
        &mut self,
        workspace: &mut Workspace,
        work: &pb::TurnWork,
        snapshot: &Snapshot,
        checks: &[&pb::Check],
    ) -> Result<(), Failure> {
        self.refusal(work).map_or(Ok(()), Err)?;
        self.check_outputs(workspace, &work.steps)?;
        if checks.is_empty() && self.assignment.project_checks.is_empty() {
            return Ok(());
        }
        let finished = pb::Report { succeeded: true, notes: self.notes.to_wire(), ..self.report.clone() };
        delivery::save_checkpoint(self.services, finished, &mut self.blobs).await;
        self.set_up_for_checks(workspace, snapshot).await?;
        self.check(workspace, checks).await
    }

    /// Why the commit is not what the turn meant to deliver, if it is not.
    fn refusal(&self, work: &pb::TurnWork) -> Option<Failure> {
        let has = |kind| self.notes.has(kind);
        let (category, cause) = if has(NoteKind::Unfiltered) {
            (Category::Workspace, Cause::Filter)
        } else if has(NoteKind::Protected) {
            (Category::CheckFailed, Cause::ProtectedPath)
        } else if has(NoteKind::SubmoduleChanged) || has(NoteKind::WorktreeLeft) {
            (Category::CheckFailed, Cause::Undeliverable)
        } else if has(NoteKind::TooLarge) && !work.may_leave_out_files {
            (Category::CheckFailed, Cause::FileTooLarge)
        } else {
            return None;
        };
        Some(Failure::because(category, cause))
    }
}
