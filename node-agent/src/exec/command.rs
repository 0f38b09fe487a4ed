//! Running a command to its end and keeping its output. Checks, set-up and git are run this way.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use remuda_common::failure::{Category, Failure};
use remuda_common::limits::{CHECK_OUTPUT_BYTES, OUTPUT_BYTES};

use super::{
    CancelScope, EndReason, Environment, Event, ExitStatus, Isolation, Job, OutputStream, READ_BUFFER_BYTES,
    Runner, Transcript, Watchdog, Wiring, uptime,
};
use crate::lines::Tail;

pub(crate) struct Command {
    /// The program is looked up on the command's own `PATH`.
    pub(crate) argv: Vec<OsString>,
    pub(crate) directory: PathBuf,
    pub(crate) timeout: Duration,
    pub(crate) environment: Environment,
    /// `None` gives it an empty input.
    pub(crate) stdin: Option<Bytes>,
    /// `None` for a program of the node's own.
    pub(crate) isolation: Option<Isolation>,
    pub(crate) capture: Capture,
    /// The attempt whose transcript also gets the output.
    pub(crate) transcript: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Capture {
    /// Keep that many bytes from the end of stdout and stderr together.
    Tail(usize),
    /// Keep all of stdout, failing if it passes `stdout` bytes, and the last `stderr` bytes of stderr.
    Separate { stdout: usize, stderr: usize },
}

pub(crate) struct CommandReport {
    /// The exit code, or 128 plus the signal. A timeout is `turn_deadline`.
    pub(crate) result: Result<i32, Failure>,
    /// Stdout, or the end of both streams. It is kept on failure too.
    pub(crate) output: Vec<u8>,
    /// Empty unless it was captured separately.
    pub(crate) stderr: Vec<u8>,
}

impl Command {
    /// A command with no isolation, whose stdout is kept whole.
    pub(crate) fn new<S: Into<OsString>>(
        argv: impl IntoIterator<Item = S>,
        directory: impl Into<PathBuf>,
        timeout: Duration,
        environment: Environment,
    ) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            directory: directory.into(),
            timeout,
            environment,
            stdin: None,
            isolation: None,
            capture: Capture::Separate { stdout: OUTPUT_BYTES, stderr: CHECK_OUTPUT_BYTES },
            transcript: None,
        }
    }
}

/// The output of a command so far.
struct Output {
    stdout: Vec<u8>,
    stdout_limit: usize,
    shared: Tail,
    transcript: Option<Transcript>,
}

impl Output {
    fn push(&mut self, stream: OutputStream, bytes: &[u8]) -> Result<(), Failure> {
        if let Some(transcript) = &mut self.transcript {
            transcript.write(bytes);
        }
        match stream {
            OutputStream::Shared => self.shared.push(bytes),
            OutputStream::Stdout if self.stdout.len() + bytes.len() > self.stdout_limit => {
                return Err(Category::OutputLimit.into());
            }
            OutputStream::Stdout => self.stdout.extend_from_slice(bytes),
        }
        Ok(())
    }
}

impl Runner {
    /// A program of the node's own, such as git. It gets the node's environment, credentials included.
    pub(crate) fn own_command<S: Into<OsString>>(
        &self,
        argv: impl IntoIterator<Item = S>,
        directory: impl Into<PathBuf>,
        timeout: Duration,
    ) -> Command {
        Command::new(argv, directory, timeout, self.environment.clone())
    }

    pub(crate) async fn run_command(&self, command: Command, scope: &CancelScope) -> CommandReport {
        let capture = command.capture;
        let (stdout_limit, shared_limit, wiring) = match capture {
            Capture::Tail(bytes) => (0, bytes, Wiring::OnePipe),
            Capture::Separate { stdout, stderr } => (stdout, stderr, Wiring::TwoPipes),
        };
        let transcript = command.transcript.as_deref().and_then(|attempt| self.transcripts.open(attempt));
        let mut output =
            Output { stdout: Vec::new(), stdout_limit, shared: Tail::new(shared_limit), transcript };
        let job = Job {
            argv: command.argv,
            directory: &command.directory,
            environment: command.environment,
            stdin: command.stdin,
            wiring,
            deadline: uptime().saturating_add(command.timeout),
            watchdog: Watchdog::RELAXED,
            isolation: command.isolation,
        };
        let result = self.run_to_end(job, scope, &mut output).await;
        let shared = output.shared.bytes().to_vec();
        match capture {
            Capture::Tail(_) => CommandReport { result, output: shared, stderr: Vec::new() },
            Capture::Separate { .. } => CommandReport { result, output: output.stdout, stderr: shared },
        }
    }

    async fn run_to_end(
        &self,
        job: Job<'_>,
        scope: &CancelScope,
        output: &mut Output,
    ) -> Result<i32, Failure> {
        let mut scratch = self.scratch();
        let mut process = self.start(job, &mut scratch, scope).await?;
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        let mut kept = Ok(());
        let mut interruption = None;
        while kept.is_ok() && interruption.is_none() {
            match process.next(&mut buffer).await {
                Event::Read(stream, count) => kept = output.push(stream, &buffer[..count]),
                Event::Interrupted(category) => interruption = Some(category.into()),
                Event::Over => break,
            }
        }
        let outcome = process.finish().await;
        while kept.is_ok() {
            let Some((stream, count)) = process.drain(&mut buffer) else { break };
            kept = output.push(stream, &buffer[..count]);
        }
        outcome.qualify(kept.and_then(|()| match outcome.reason {
            EndReason::Natural(ExitStatus::Exited(code)) => Ok(code),
            EndReason::Natural(ExitStatus::Signaled(signal)) => Ok(128 + signal),
            forced => Err(forced.failure(interruption)),
        }))
    }
}
