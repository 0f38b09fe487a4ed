//! Making a workspace ready to build: with the submitter's set-up, or for the projects that are recognised.

mod install;
mod python;

use std::collections::BTreeMap;
use std::path::PathBuf;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_proto::v1 as pb;
use tracing::Instrument;

use self::install::Installation;
use super::Attempt;
use super::missing::{Lack, cannot_check};
use crate::workspace::{Snapshot, Workspace};

/// What has been done to ready a workspace in this attempt.
#[derive(Default)]
pub(super) struct Readiness {
    /// The virtualenv that commands and turns run in.
    pub(super) active_virtualenv: Option<PathBuf>,
    /// By project.
    installations: BTreeMap<String, Installation>,
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    BeforeTurn,
    AfterTurn,
}

impl<'a> Attempt<'a> {
    fn setup_commands(&self) -> &'a [String] {
        self.settings().map_or(&[], |settings| &settings.setup)
    }

    /// `only_reads` is for a turn that builds nothing, and so needs no dependencies.
    pub(super) async fn set_up(
        &mut self,
        workspace: &mut Workspace,
        only_reads: bool,
    ) -> Result<(), Failure> {
        self.readiness = Readiness::default();
        if let Some(checkout) = &mut workspace.checkout {
            checkout.take_stock().await?;
            checkout.present()?;
            checkout
                .fill_submodules(self.services.workspaces.policy(), self.downloads(), &mut self.notes)
                .await?;
        }
        workspace.ensure_directory()?;
        let has_installed = !only_reads && self.ready_projects(workspace, Moment::BeforeTurn).await?;
        self.run_setup(workspace).await?;
        if let Some(checkout) =
            workspace.checkout.as_mut().filter(|_| has_installed || !self.setup_commands().is_empty())
        {
            checkout.note_prepared().await?;
            install::distrust_if_generated(checkout)?;
            // Its ignore rules have grown.
            checkout.present()?;
        }
        if only_reads { Ok(()) } else { self.require_programs(workspace) }
    }

    /// Makes the tree that of the turn's commit, and brings up to date whatever set-up made of the old one.
    pub(super) async fn set_up_for_checks(
        &mut self,
        workspace: &mut Workspace,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let Some(checkout) = &mut workspace.checkout else { return Ok(()) };
        let is_outdated =
            snapshot.changes_dependencies() || (snapshot.changed && checkout.has_generated_files());
        let runs_again = is_outdated && !self.setup_commands().is_empty();
        if runs_again {
            checkout.forget_generated_files();
        }
        checkout.match_commit(snapshot).await?;
        if snapshot.changes_dependencies() {
            checkout.take_stock().await?;
        }
        workspace.ensure_directory()?;
        let has_installed = self.ready_projects(workspace, Moment::AfterTurn).await?;
        if runs_again {
            self.run_setup(workspace).await.map_err(as_failed_check)?;
        }
        match &workspace.checkout {
            Some(checkout) if has_installed || runs_again => checkout.restore_tracked_files().await,
            _ => Ok(()),
        }
    }

    async fn run_setup(&mut self, workspace: &mut Workspace) -> Result<(), Failure> {
        if self.setup_commands().is_empty() {
            return Ok(());
        }
        self.controls.enter(pb::Phase::Setup);
        // Set-up may want to make a virtualenv of its own there.
        self.unlink_active_virtualenv(workspace);
        for line in self.setup_commands() {
            if let Err(failed) =
                self.run_line(workspace, line).instrument(tracing::info_span!("setup")).await?
            {
                let failure = match self.look_for_lack(workspace, line, &failed.output) {
                    Lack::Certain => cannot_check(),
                    Lack::Likely if self.is_on_base() => cannot_check(),
                    Lack::Likely | Lack::Nothing => Failure::because(Category::Workspace, Cause::Setup),
                };
                return Err(self.blame_command(line, failed, failure));
            }
        }
        self.link_active_virtualenv(workspace).await
    }
}

/// Set-up worked before the change that is being checked, so its failure is that change's.
pub(super) fn as_failed_check(failure: Failure) -> Failure {
    match failure.cause() {
        Some(Cause::Setup) => Failure { category: Category::CheckFailed, ..failure },
        _ => failure,
    }
}
