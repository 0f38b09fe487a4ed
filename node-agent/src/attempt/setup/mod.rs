//! Making a workspace ready to build: with the submitter's set-up, or for the projects that are recognised.

mod install;
mod inventory;
mod python;

use std::collections::BTreeMap;
use std::path::PathBuf;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_common::project::Ecosystem;
use remuda_proto::v1 as pb;
use tracing::Instrument;

use self::install::Installation;
use self::inventory::Packages;
use super::Attempt;
use super::missing::{Lack, cannot_check};
use crate::disk::disk_failure;
use crate::workspace::{Snapshot, Workspace};

/// What has been done to ready a workspace in this attempt.
#[derive(Default)]
pub(super) struct Readiness {
    /// The virtualenv that commands and turns run in.
    pub(super) active_virtualenv: Option<PathBuf>,
    /// How each project's installation went, by the project's name.
    installations: BTreeMap<String, Installation>,
    /// Folders of packages that were removed because the turn had changed them.
    discarded: Vec<PathBuf>,
    /// What the installations built from the sources is gone, so they must run again.
    must_rebuild: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Timing {
    BeforeTurn,
    AfterTurn,
}

impl<'a> Attempt<'a> {
    fn setup_commands(&self) -> &'a [String] {
        &self.assignment.setup
    }

    /// `only_reads` is for a turn that builds nothing, and so needs no dependencies.
    pub(super) async fn set_up(
        &mut self,
        workspace: &mut Workspace,
        only_reads: bool,
    ) -> Result<(), Failure> {
        self.readiness = Readiness::default();
        if let Some(checkout) = &mut workspace.checkout {
            checkout.read_tracked_files().await?;
            checkout.present()?;
            checkout
                .fill_submodules(
                    self.services.workspaces.policy(),
                    self.downloads(),
                    &mut self.findings.notes,
                )
                .await?;
        }
        workspace.ensure_directory()?;
        let mut has_installed = false;
        if !only_reads {
            for packages in self.packages(workspace) {
                let discarded = packages.discard_if_changed().await?;
                // Some repositories commit their packages.
                if !discarded.is_empty()
                    && let Some(checkout) = &workspace.checkout
                {
                    checkout.restore_tracked_files().await?;
                }
            }
            self.readiness.must_rebuild = workspace.checkout.as_ref().is_some_and(install::built_last_time);
            has_installed = self.ready_projects(workspace, Timing::BeforeTurn).await?;
        }
        self.run_setup(workspace).await?;
        let has_acted = has_installed || !self.setup_commands().is_empty();
        if let Some(checkout) = &mut workspace.checkout {
            let has_made_files = has_installed && checkout.disown_installation().await?;
            if has_acted {
                checkout.note_prepared().await?;
                install::note_built(checkout, has_made_files || checkout.has_generated_files())?;
            }
            if has_acted || self.readiness.active_virtualenv.is_some() {
                // What set-up made is now ignored, so git's rules must be written again.
                checkout.present()?;
            }
        }
        if only_reads {
            return Ok(());
        }
        self.record_packages(workspace, has_acted).await?;
        self.require_programs(workspace)
    }

    /// Makes the tree that of the turn's commit, and brings up to date whatever set-up made of the old one.
    pub(super) async fn set_up_for_checks(
        &mut self,
        workspace: &mut Workspace,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        self.discard_changed_packages(workspace, snapshot).await?;
        let Some(checkout) = &mut workspace.checkout else { return Ok(()) };
        self.readiness.must_rebuild = snapshot.changed && checkout.has_generated_files();
        let is_outdated = snapshot.changes_dependencies()
            || self.readiness.must_rebuild
            || !self.readiness.discarded.is_empty();
        let runs_again = is_outdated && !self.setup_commands().is_empty();
        if runs_again || self.readiness.must_rebuild {
            checkout.forget_generated_files();
        }
        checkout.match_commit(snapshot).await?;
        if snapshot.changes_dependencies() {
            checkout.read_tracked_files().await?;
        }
        workspace.ensure_directory()?;
        let has_installed = self.ready_projects(workspace, Timing::AfterTurn).await?;
        if runs_again {
            self.run_setup(workspace).await.map_err(as_failed_check)?;
        }
        self.record_packages(workspace, has_installed || runs_again).await?;
        match &workspace.checkout {
            Some(checkout) if has_installed || runs_again => checkout.restore_tracked_files().await,
            _ => Ok(()),
        }
    }

    /// None if nothing here could install them again.
    fn packages(&self, workspace: &Workspace) -> Vec<Packages> {
        let checkout = workspace.checkout.as_ref();
        let checkout = checkout.filter(|checkout| checkout.detects() || !self.setup_commands().is_empty());
        checkout.map(Packages::all_in).unwrap_or_default()
    }

    async fn record_packages(&mut self, workspace: &Workspace, has_acted: bool) -> Result<(), Failure> {
        // After a failure, the agent may manage what the node could not.
        let has_failed = self.findings.notes.has(NoteKind::InstallFailed);
        for packages in self.packages(workspace) {
            if has_failed {
                packages.forget().map_err(disk_failure)?;
            } else {
                packages.record(has_acted).await?;
            }
        }
        Ok(())
    }

    async fn discard_changed_packages(
        &mut self,
        workspace: &Workspace,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let is_declared = snapshot.changes_dependencies();
        for packages in self.packages(workspace) {
            let ecosystem = packages.ecosystem;
            if is_declared && ecosystem == Ecosystem::Python {
                // The turn may have listed its package in a group that only the project's own people install.
                packages.forget().map_err(disk_failure)?;
                continue;
            }
            let discarded = packages.discard_if_changed().await?;
            if !is_declared && !discarded.is_empty() {
                let name = if ecosystem == Ecosystem::Node { "node_modules" } else { "the virtualenv" };
                self.findings.notes.add(NoteKind::Reinstalled, name);
            }
            self.readiness.discarded.extend(discarded);
        }
        Ok(())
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
                    Lack::Likely if self.assignment.is_on_base() => cannot_check(),
                    Lack::Likely | Lack::Nothing => Failure::because(Category::Workspace, Cause::Setup),
                };
                return Err(self.blame_command(line, failed, failure));
            }
        }
        self.adopt_virtualenv(workspace);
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
