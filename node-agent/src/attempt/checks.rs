//! The submitter's own commands and conditions: set-up, checks, inputs and outputs.

use std::collections::HashSet;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::{CHECK_OUTPUT_BYTES, DEFAULT_CHECK_TIMEOUT};
use remuda_common::{duration, wire};
use remuda_proto::v1 as pb;
use remuda_proto::v1::check::Condition;
use tracing::Instrument;
use tracing::field::Empty;

use super::{Attempt, record_failure};
use crate::disk::off_thread;
use crate::turn::{Access, CommandRequest};
use crate::workspace::{Workspace, hash_file, resolve_inside};

impl Attempt<'_> {
    /// Makes the workspace ready to build.
    pub(super) async fn set_up(&mut self, workspace: &mut Workspace) -> Result<(), Failure> {
        if let Some(checkout) = &workspace.checkout {
            checkout.present()?;
            checkout
                .check_out_submodules(self.services.workspaces.policy(), &self.controls.turn.leash)
                .await?;
        }
        let settings = self.assignment.workspace.as_ref().and_then(|workspace| workspace.settings.as_ref());
        let Some(commands) = settings.map(|settings| &settings.setup).filter(|setup| !setup.is_empty())
        else {
            return Ok(());
        };
        self.controls.enter(pb::Phase::Setup);
        for command in commands {
            let span = tracing::info_span!("setup");
            self.run_command(workspace, command, Failure::because(Category::Workspace, Cause::Setup))
                .instrument(span)
                .await?;
        }
        match &mut workspace.checkout {
            Some(checkout) => checkout.note_prepared().await,
            None => Ok(()),
        }
    }

    /// Runs each distinct one of `own` and then of the project's checks, up to the first that fails.
    pub(super) async fn check(&mut self, workspace: &Workspace, own: &[&pb::Check]) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Checking);
        let mut seen = HashSet::new();
        let checks = own.iter().copied().chain(&self.assignment.project_checks);
        for (position, check) in checks.filter(|check| seen.insert(*check)).enumerate() {
            let span = tracing::info_span!("check", position, error.type = Empty, otel.status_code = Empty);
            let failure = Category::CheckFailed.into();
            let result = match &check.condition {
                Some(Condition::Command(command)) => {
                    self.run_command(workspace, command, failure).instrument(span.clone()).await
                }
                Some(Condition::File(path)) if workspace.directory.join(path).exists() => Ok(()),
                Some(Condition::File(path)) => {
                    Err(self.blame_file(path, "does not exist, or git ignores it", failure))
                }
                // A kind of check from a later release must not pass by default.
                None => Err(Failure::because(Category::ProviderRuntime, Cause::Unsupported)),
            };
            record_failure(&span, result.err());
            result?;
        }
        Ok(())
    }

    /// Fails with `failure` when the command itself is to blame.
    async fn run_command(
        &mut self,
        workspace: &Workspace,
        command: &str,
        failure: Failure,
    ) -> Result<(), Failure> {
        let (supervisor, attempt_id) = (&self.services.supervisor, &self.assignment.attempt_id);
        let timeout = wire::positive_duration("", self.assignment.check_timeout).ok().flatten();
        let timeout = timeout.unwrap_or(DEFAULT_CHECK_TIMEOUT);
        let mut environment = supervisor.providers().check_environment(&self.assignment.bindings);
        environment.extend(self.identity.variables());
        let binding = supervisor.providers().limits_for(self.binding.as_deref()).cloned().map(Box::new);
        let access = Access::Submitter { binding, environment, writable: workspace.writable() };
        let mut request = CommandRequest::shell(command, &workspace.directory, timeout, access);
        request.transcript = Some(attempt_id.clone());
        supervisor.transcripts().append(attempt_id, format!("\n$ {command}\n").as_bytes());
        let report = supervisor.run_command(request, &self.controls.turn.leash).await;
        let (note, cleanup_failed) = match report.result {
            Ok(0) => return Ok(()),
            Ok(_) if !self.services.workspaces.has_room() => {
                return Err(Failure::because(Category::Workspace, Cause::DiskFull));
            }
            Ok(code) => (format!("exit status {code}"), false),
            Err(ended) if ended.category == Category::TurnDeadline => (
                format!("ended after {}, its `check_timeout`", duration::show(timeout)),
                ended.cleanup_failed,
            ),
            Err(ended) if ended.causes.contains(Cause::OutOfMemory) => {
                ("passed its memory limit".to_owned(), ended.cleanup_failed)
            }
            Err(ended) => return Err(ended),
        };
        let mut output = report.output;
        output.extend(output.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
        output.extend(format!("[remuda: {note}]\n").bytes());
        output.drain(..output.len().saturating_sub(CHECK_OUTPUT_BYTES));
        self.blame(Condition::Command(command.to_owned()), output);
        Err(Failure { cleanup_failed, ..failure })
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
        resolve_inside(&workspace.directory, path)
            .ok_or_else(|| self.mismatch(path, "leads out of the workspace"))
    }

    fn mismatch(&mut self, path: &str, problem: &str) -> Failure {
        self.blame_file(path, problem, Failure::because(Category::CheckFailed, Cause::InputMismatch))
    }

    fn blame_file(&mut self, path: &str, problem: &str, failure: Failure) -> Failure {
        self.blame(Condition::File(path.to_owned()), format!("{path} {problem}\n").into_bytes());
        failure
    }

    fn blame(&mut self, condition: Condition, output: Vec<u8>) {
        let check = Some(pb::Check { condition: Some(condition) });
        self.report.failed_check = Some(pb::FailedCheck { check, output: output.into() });
    }
}
