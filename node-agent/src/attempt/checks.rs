//! The submitter's conditions: checks, inputs and outputs.

use std::collections::HashSet;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::note::NoteKind;
use remuda_common::shell;
use remuda_proto::v1 as pb;
use tracing::Instrument;
use tracing::field::Empty;

use super::assignment::{Check, Step};
use super::check_locks::{Lock, LockMode};
use super::missing::{Lack, cannot_check};
use super::{Attempt, record_failure};
use crate::activity;
use crate::disk::off_thread;
use crate::workspace::{BeforeChecks, Checkout, Workspace, hash_file, resolve_inside};

impl Attempt<'_> {
    /// Runs each distinct one of `own` and then of the project's checks. If one fails, they are all run
    /// again while no other checks of the repository run.
    pub(super) async fn check(&mut self, workspace: &mut Workspace, own: &[&Check]) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Checking);
        let mut seen = HashSet::new();
        let checks = own.iter().copied().chain(&self.assignment.project_checks).enumerate();
        let mut checks: Vec<_> = checks.collect();
        checks.retain(|(_, check)| seen.insert(*check));
        // Files come first, so that none is there only because a command has made it.
        checks.sort_by_key(|(_, check)| check.command().is_some());
        if checks.is_empty() {
            return Ok(());
        }
        workspace.ensure_directory()?;
        let before = match &workspace.checkout {
            Some(checkout) => Some(checkout.before_checks().await?),
            None => None,
        };
        let lock = self.lock(LockMode::Shared).await;
        let mut result = self.check_once(workspace, &checks, before.as_ref()).await;
        drop(lock);

        for _ in 0..self.assignment.check_retries {
            if result != Err(Category::CheckFailed.into()) {
                break;
            }
            let Some(failed) = self.failed_command() else { break };
            let _alone = self.lock(LockMode::Exclusive).await;
            if let Some((checkout, before)) = workspace.checkout.as_mut().zip(before.as_ref()) {
                checkout.undo_all_checks(before).await?;
            }
            self.findings.failed_check = None;
            self.findings.failed_positions.clear();
            result = self.check_once(workspace, &checks, before.as_ref()).await;
            if result.is_ok() {
                self.findings.notes.add(NoteKind::FlakyCheck, failed);
            }
        }
        result
    }

    fn failed_command(&self) -> Option<String> {
        self.findings.failed_check.as_ref()?.check.command().map(str::to_owned)
    }

    async fn lock(&self, mode: LockMode) -> Option<Lock> {
        let name = self.assignment.site.repository_name().unwrap_or_else(|| self.assignment.run_id.clone());
        self.services
            .check_locks
            .take(&name, mode, self.assignment.check_timeout, &self.controls.turn.scope.token)
            .await
    }

    /// Stops at the first that fails, except on the base, where a later one may turn out unable to run.
    async fn check_once(
        &mut self,
        workspace: &Workspace,
        checks: &[(usize, &Check)],
        before: Option<&BeforeChecks>,
    ) -> Result<(), Failure> {
        let mut first_failed = None;
        for &(position, check) in checks {
            let span = tracing::info_span!("check", position, error.type = Empty, otel.status_code = Empty);
            let result = match check {
                Check::Command(line) => {
                    self.check_command(workspace, line, before).instrument(span.clone()).await
                }
                Check::File(path) => self.check_file(workspace, path).await,
            };
            record_failure(&span, result.err());
            if self.assignment.is_on_base() && result == Err(Category::CheckFailed.into()) {
                self.findings.failed_positions.push(position as u32);
                first_failed = first_failed.or(self.findings.failed_check.take());
            } else {
                result?;
            }
        }
        self.findings.failed_check = first_failed;
        if self.findings.failed_check.is_some() { Err(Category::CheckFailed.into()) } else { Ok(()) }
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
        let Err(mut failed) = outcome else {
            edited.iter().for_each(|file| self.findings.notes.add(NoteKind::CheckChangedFile, file));
            return Ok(());
        };
        let least = if self.assignment.is_on_base() { Lack::Likely } else { Lack::Certain };
        let cannot_run = self.look_for_lack(workspace, line, &failed.output) >= least;
        let unseen = workspace.checkout.as_ref().map(Checkout::unseen_by_checks).unwrap_or_default();
        if !unseen.is_empty() {
            let names = unseen.join(", ").replace(char::is_control, " ");
            failed.remark(&format!("checks do not see what git ignores or the commit lacks: {names}"));
        }
        Err(self.blame_command(
            line,
            failed,
            if cannot_run { cannot_check() } else { Category::CheckFailed.into() },
        ))
    }

    async fn check_file(&mut self, workspace: &Workspace, path: &str) -> Result<(), Failure> {
        let inside = resolve_inside(&workspace.root, workspace.directory.join(path));
        let problem = match (inside, &workspace.checkout) {
            (None, _) => Some("leads out of the workspace"),
            (Some(file), _) if !file.exists() => Some("does not exist, or git ignores it"),
            (Some(file), Some(checkout)) if !checkout.has_committed(&file).await? => {
                Some("is not in the commit")
            }
            (Some(_), _) => None,
        };
        let entry = activity::command(&format!("test -e {}", shell::word(path)));
        self.show(activity::ended(entry, problem.unwrap_or_default(), problem.is_some()));
        problem.map_or(Ok(()), |problem| Err(self.blame_file(path, problem, Category::CheckFailed.into())))
    }

    pub(super) async fn check_inputs(
        &mut self,
        workspace: &Workspace,
        steps: &[Step],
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

    pub(super) fn check_outputs(&mut self, workspace: &Workspace, steps: &[Step]) -> Result<(), Failure> {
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
