//! Committing and checking what a finished turn left.

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_proto::v1 as pb;

use super::assignment::{Check, TurnWork};
use super::findings::Conflict;
use super::{Attempt, delivery};
use crate::disk::disk_failure;
use crate::workspace::{Checkout, Snapshot, Workspace, ticks};

impl Attempt<'_> {
    /// Commits what the turn left, with the plan's boxes ticked, and runs the checks on that commit.
    pub(super) async fn land(&mut self, workspace: &mut Workspace, work: &TurnWork) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Committing);
        let checks: Vec<_> = work.steps.iter().flat_map(|step| &step.checks).collect();
        let Some(checkout) = &mut workspace.checkout else {
            self.check_outputs(workspace, &work.steps)?;
            self.check(workspace, &checks).await?;
            let mut ticked = work.commit.ticks.iter().map(|tick| ticks::apply(&workspace.root, tick));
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
        if checked.is_err()
            && !work.commit.ticks.is_empty()
            && let Some(checkout) = &mut workspace.checkout
        {
            // Ticked boxes would tell the next attempt that there is nothing to do.
            self.findings.work.commits = None;
            if checkout.commit(&snapshot, &work.commit.message, &[]).await.is_ok() {
                let _ = self.attach_commits(checkout).await;
            }
        }
        checked
    }

    /// Bundles before any check runs, so that no check can change what is delivered.
    async fn commit(
        &mut self,
        checkout: &mut Checkout,
        work: &TurnWork,
        checks: &[&Check],
    ) -> Result<Snapshot, Failure> {
        let mut snapshot = checkout.snapshot(&work.commit, &mut self.findings.notes).await?;
        if let Some(files) = snapshot.unresolved.take() {
            self.findings.conflicts =
                vec![Conflict { attempt_id: self.assignment.attempt_id.clone(), files }];
            return Err(Category::MergeConflict.into());
        }
        let all = checks.iter().copied().chain(&self.assignment.project_checks);
        let commands: Vec<_> = all.filter_map(Check::command).collect();
        self.findings.work.changes = checkout.change_list(&snapshot, &commands).await?;
        checkout.commit(&snapshot, &work.commit.message, &work.commit.ticks).await?;
        self.attach_commits(checkout).await?;
        Ok(snapshot)
    }

    async fn check_commit(
        &mut self,
        workspace: &mut Workspace,
        work: &TurnWork,
        snapshot: &Snapshot,
        checks: &[&Check],
    ) -> Result<(), Failure> {
        if let Some(failure) = self.refusal(work) {
            return Err(failure);
        }
        self.check_outputs(workspace, &work.steps)?;
        if checks.is_empty() && self.assignment.project_checks.is_empty() {
            return Ok(());
        }
        let finished = self.findings.to_report(&self.assignment.attempt_id, None);
        delivery::save_checkpoint(self.services, finished, self.blobs).await;
        self.set_up_for_checks(workspace, snapshot).await?;
        self.check(workspace, checks).await
    }

    /// Why the commit is not what the turn meant to deliver, if it is not.
    fn refusal(&self, work: &TurnWork) -> Option<Failure> {
        let has = |kind| self.findings.notes.has(kind);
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
