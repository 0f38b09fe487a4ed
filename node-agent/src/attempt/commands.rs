//! Running one of the submitter's commands, and saying how it failed.

use std::ffi::OsString;
use std::path::Path;

use remuda_common::duration;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::CHECK_OUTPUT_BYTES;
use remuda_proto::v1::Activity;

use super::Attempt;
use super::assignment::Check;
use super::findings::FailedCheck;
use crate::activity;
use crate::exec::{Capture, Command, Environment};
use crate::workspace::Workspace;

/// A command that ran, and did not succeed.
pub(super) struct Failed {
    /// The end of what it printed, and a line on how it ended.
    pub(super) output: Vec<u8>,
    pub(super) cleanup_failed: bool,
}

impl Failed {
    /// Ends the output with a line of Remuda's own.
    pub(super) fn remark(&mut self, text: &str) {
        let output = &mut self.output;
        if output.last().is_some_and(|&last| last != b'\n') {
            output.push(b'\n');
        }
        output.extend(format!("[remuda: {text}]\n").bytes());
        output.drain(..output.len().saturating_sub(CHECK_OUTPUT_BYTES));
    }
}

/// The inner error is the command's own. The outer one is the node's, or a cancel.
pub(super) type Outcome = Result<Result<(), Failed>, Failure>;

impl Attempt<'_> {
    /// Runs a check or a set-up command.
    pub(super) async fn run_line(&self, workspace: &Workspace, line: &str) -> Outcome {
        let line = self.checkout_paths().replace_in_command(line, &workspace.root.to_string_lossy());
        self.run_line_in(workspace, &line, &workspace.directory, self.command_environment(workspace)).await
    }

    pub(super) async fn run_line_in(
        &self,
        workspace: &Workspace,
        line: &str,
        folder: &Path,
        environment: Environment,
    ) -> Outcome {
        let heading = format!("\n$ {line}\n");
        self.services.runner.transcripts().append(&self.assignment.attempt_id, heading.as_bytes());
        self.show(activity::command(line));
        let argv = vec![self.shell(&environment).into(), "-c".into(), line.into()];
        let outcome = self.run_program(workspace, argv, folder, environment).await?;
        let output = outcome.as_ref().err().map(|failed| String::from_utf8_lossy(&failed.output));
        self.show(activity::ended(
            activity::command(line),
            output.as_deref().unwrap_or_default(),
            outcome.is_err(),
        ));
        Ok(outcome)
    }

    /// Adds to the attempt's activity.
    pub(super) fn show(&self, entry: Activity) {
        self.services.runner.transcripts().add_activity(&self.assignment.attempt_id, entry);
    }

    pub(super) async fn run_program(
        &self,
        workspace: &Workspace,
        argv: Vec<OsString>,
        folder: &Path,
        environment: Environment,
    ) -> Outcome {
        let timeout = self.assignment.check_timeout;
        let request = Command {
            isolation: Some(self.isolation_in(workspace)),
            capture: Capture::Tail(CHECK_OUTPUT_BYTES),
            transcript: Some(self.assignment.attempt_id.clone()),
            ..Command::new(argv, folder, timeout, environment)
        };
        let report = self.services.runner.run_command(request, &self.controls.turn.scope).await;
        let (ending, cleanup_failed) = match report.result {
            Ok(0) => return Ok(Ok(())),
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
        let mut failed = Failed { output: report.output, cleanup_failed };
        failed.remark(&ending);
        Ok(Err(failed))
    }

    /// Puts a command's failure in the report.
    pub(super) fn blame_command(&mut self, line: &str, failed: Failed, failure: Failure) -> Failure {
        self.blame(Check::Command(line.to_owned()), failed.output);
        Failure { cleanup_failed: failed.cleanup_failed, ..failure }
    }

    pub(super) fn blame_file(&mut self, path: &str, problem: &str, failure: Failure) -> Failure {
        self.blame(Check::File(path.to_owned()), format!("{path} {problem}\n").into_bytes());
        failure
    }

    fn blame(&mut self, check: Check, output: Vec<u8>) {
        self.findings.failed_check = Some(FailedCheck { check, output });
    }
}
