//! The submitter's conditions: checks, inputs and outputs.

use std::collections::HashSet;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_proto::v1 as pb;
use remuda_proto::v1::assignment::Work;
use remuda_proto::v1::check::Condition;
use remuda_proto::v1::workspace::Place;
use tracing::Instrument;
use tracing::field::Empty;

use super::check_locks::{Company, Lock};
use super::missing::{Lack, cannot_check};
use super::{Attempt, record_failure};
use crate::disk::off_thread;
use crate::workspace::{BeforeChecks, Workspace, hash_file, resolve_inside};

pub(super) fn command_of(check: &pb::Check) -> Option<&str> {
    match &check.condition {
        Some(Condition::Command(command)) => Some(command),
        Some(Condition::File(_)) | None => None,
    }
}

impl Attempt<'_> {
    /// Runs each distinct one of `own` and then of the project's checks. If one fails, they are all run
    /// again while no other checks of the repository run.
    pub(super) async fn check(
        &mut self,
        workspace: &mut Workspace,
        own: &[&pb::Check],
    ) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Checking);
        let mut seen = HashSet::new();
        let checks = own.iter().copied().chain(&self.assignment.project_checks).enumerate();
        let mut checks: Vec<_> = checks.filter(|(_, check)| seen.insert(*check)).collect();
        // Files come first, so that none is there only because a command has made it.
        checks.sort_by_key(|(_, check)| command_of(check).is_some());
        if checks.is_empty() {
            return Ok(());
        }
        workspace.ensure_directory()?;
        let before = match &workspace.checkout {
            Some(checkout) => Some(checkout.before_checks().await?),
            None => None,
        };
        let lock = self.lock(Company::WithOthers).await;
        let mut result = self.check_once(workspace, &checks, before.as_ref()).await;
        drop(lock);

        for _ in 0..self.assignment.check_retries {
            let Some(failed) = self.failed_command().filter(|_| result == Err(Category::CheckFailed.into()))
            else {
                break;
            };
            let _alone = self.lock(Company::Alone).await;
            if let Some((checkout, before)) = workspace.checkout.as_mut().zip(before.as_ref()) {
                checkout.undo_all_checks(before).await?;
            }
            self.report.failed_check = None;
            self.report.failed_positions.clear();
            result = self.check_once(workspace, &checks, before.as_ref()).await;
            if result.is_ok() {
                self.notes.add(NoteKind::FlakyCheck, failed);
            }
        }
        result
    }

    fn failed_command(&self) -> Option<String> {
        command_of(self.report.failed_check.as_ref()?.check.as_ref()?).map(str::to_owned)
    }

    pub(super) fn is_on_base(&self) -> bool {
        matches!(self.assignment.work, Some(Work::Verify(pb::VerifyWork { is_base: true })))
    }

    async fn lock(&self, company: Company) -> Option<Lock> {
        let name = match self.assignment.workspace.as_ref().and_then(|workspace| workspace.place.as_ref()) {
            Some(Place::Git(git)) => format!("{} {}", self.assignment.project, git.key),
            Some(Place::Directory(_)) | None => self.assignment.run_id.clone(),
        };
        self.services
            .check_locks
            .take(&name, company, self.check_timeout(), &self.controls.turn.scope.token)
            .await
    }

    /// Stops at the first that fails, except on the base, where a later one may turn out unable to run.
    async fn check_once(
        &mut self,
        workspace: &Workspace,
        checks: &[(usize, &pb::Check)],
        before: Option<&BeforeChecks>,
    ) -> Result<(), Failure> {
        let mut first_failed = None;
        for &(position, check) in checks {
            let span = tracing::info_span!("check", position, error.type = Empty, otel.status_code = Empty);
            let result = match &check.condition {
                Some(Condition::Command(line)) => {
                    self.check_command(workspace, line, before).instrument(span.clone()).await
                }
                Some(Condition::File(path)) => self.check_file(workspace, path).await,
                // A kind of check from a later release must not pass by default.
                None => Err(Failure::because(Category::ProviderRuntime, Cause::Unsupported)),
            };
            record_failure(&span, result.err());
            if self.is_on_base() && result == Err(Category::CheckFailed.into()) {
                self.report.failed_positions.push(position as u32);
                first_failed = first_failed.or(self.report.failed_check.take());
            } else {
                result?;
            }
        }
        self.report.failed_check = first_failed;
        if self.report.failed_check.is_some() { Err(Category::CheckFailed.into()) } else { Ok(()) }
    }

    async fn check_command(
        &mut self,
        workspace: &Workspace,
        line: &str,
        before: Option<&BeforeChecks>,
    ) -> Result<(), Failure> {
        let outcome = self.run_line(workspace, line).await?;
        let mut edited = Vec::new();
        if let Some((checkout, before)) = workspace.checkout.as_ref().zip(before) {
            edited = checkout.undo_check(before).await?;
            workspace.ensure_directory()?;
        }
        let Err(failed) = outcome else {
            edited.iter().for_each(|file| self.notes.add(NoteKind::CheckChangedFile, file));
            return Ok(());
        };
        let least = if self.is_on_base() { Lack::Likely } else { Lack::Certain };
        let cannot_run = self.look_for_lack(workspace, line, &failed.output) >= least;
        Err(self.blame_command(
            line,
            failed,
            if cannot_run { cannot_check() } else { Category::CheckFailed.into() },
        ))
    }

    async fn check_file(&mut self, workspace: &Workspace, path: &str) -> Result<(), Failure> {
        let inside = resolve_inside(&workspace.root, workspace.directory.join(path));
        let problem = match (inside, &workspace.checkout) {
            (None, _) => "leads out of the workspace",
            (Some(file), _) if !file.exists() => "does not exist, or git ignores it",
            (Some(file), Some(checkout)) if !checkout.has_committed(&file).await? => "is not in the commit",
            (Some(_), _) => return Ok(()),
        };
        Err(self.blame_file(path, problem, Category::CheckFailed.into()))
    }

    pub(super) async fn check_inputs(
        &mut self,
        workspace: &Workspace,
        steps: &[pb::AssignedStep],
    ) -> Result<(), Failure> {
        for (path, expected) in steps.iter().flat_map(|step| &step.inputs) {
            let file = self.inside(workspace, path)?;
            if !expected.is_empty() {
                match off_thread(move || Ok(hash_file(&file).ok())).await? {
                    Some(found) if found.sha256 == *expected => {}
                    Some(found) => {
                        return Err(self.mismatch(path, &format!("has the sha256 {}", found.sha256)));
                    }
                    None => return Err(self.mismatch(path, "is not a file that can be read")),
                }
            }
        }
        self.check_outputs(workspace, steps)
    }

    pub(super) fn check_outputs(
        &mut self,
        workspace: &Workspace,
        steps: &[pb::AssignedStep],
    ) -> Result<(), Failure> {
        steps
            .iter()
            .flat_map(|step| &step.outputs)
            .try_for_each(|path| self.inside(workspace, path).map(drop))
    }

    fn inside(&mut self, workspace: &Workspace, path: &str) -> Result<std::path::PathBuf, Failure> {
        resolve_inside(&workspace.root, workspace.directory.join(path))
            .ok_or_else(|| self.mismatch(path, "leads out of the workspace"))
    }

    fn mismatch(&mut self, path: &str, problem: &str) -> Failure {
        self.blame_file(path, problem, Failure::because(Category::CheckFailed, Cause::InputMismatch))
    }
}
