//! Checks, set-up commands and git, under the same shim as a turn.

use std::ffi::OsString;
use std::iter;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use remuda_common::failure::{Category, Failure};
use remuda_common::limits::CHECK_OUTPUT_BYTES;

use super::lines::Tail;
use super::pace::Pace;
use super::process::{Event, Fence, Process, READ_BUFFER_BYTES, Spawn, Stream, Wiring};
use super::scratch::Scratch;
use super::{Leash, Supervisor};
use crate::platform::{Status, uptime};
use crate::provider::{Binding, Environment};
use crate::shim::protocol::Ending;

pub(crate) struct CommandRequest {
    /// The program is looked up on the command's own `PATH`.
    pub(crate) argv: Vec<OsString>,
    pub(crate) directory: PathBuf,
    pub(crate) timeout: Duration,
    /// Set on top of what `access` gives.
    pub(crate) env: Vec<(OsString, OsString)>,
    /// `None` is `/dev/null`.
    pub(crate) stdin: Option<Bytes>,
    pub(crate) access: Access,
    pub(crate) capture: Capture,
    /// The attempt whose transcript also gets the output.
    pub(crate) transcript: Option<String>,
}

/// Whose code a command is.
#[derive(Clone)]
pub(crate) enum Access {
    /// The node's own: it gets the node's environment, credentials included, but for the variables
    /// that would point git at another repository.
    Node,
    /// A submitter's: it is held in by the confinement and the memory limit of `binding`.
    Submitter { binding: Option<Box<Binding>>, environment: Environment, writable: Vec<PathBuf> },
    /// A provider's CLI, asked about itself in the environment of its turns.
    Provider(Environment),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Capture {
    /// The last bytes of stdout and stderr together.
    Tail(usize),
    /// All of stdout, of which more than `stdout` bytes is `output_limit`, and the tail of stderr.
    Separate { stdout: usize, stderr: usize },
}

pub(crate) struct CommandReport {
    /// The exit code, or 128 plus the signal. A timeout is `turn_deadline`.
    pub(crate) result: Result<i32, Failure>,
    /// Stdout, or the merged tail. Kept on failure too.
    pub(crate) output: Vec<u8>,
    /// Empty unless captured separately.
    pub(crate) stderr: Vec<u8>,
}

impl CommandRequest {
    /// A program of the node's own, such as git, with up to 16 MiB of stdout.
    pub(crate) fn argv<S: Into<OsString>>(
        argv: impl IntoIterator<Item = S>,
        directory: impl Into<PathBuf>,
        timeout: Duration,
    ) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            directory: directory.into(),
            timeout,
            env: Vec::new(),
            stdin: None,
            access: Access::Node,
            capture: Capture::Separate {
                stdout: remuda_common::limits::OUTPUT_BYTES,
                stderr: CHECK_OUTPUT_BYTES,
            },
            transcript: None,
        }
    }

    /// A line for `sh -c`.
    #[cfg(test)]
    pub(crate) fn shell(
        line: &str,
        directory: impl Into<PathBuf>,
        timeout: Duration,
        access: Access,
    ) -> Self {
        let capture = Capture::Tail(CHECK_OUTPUT_BYTES);
        Self { access, capture, ..Self::argv(["/bin/sh", "-c", line], directory, timeout) }
    }
}

impl Supervisor {
    pub(crate) async fn run_command(&self, request: CommandRequest, leash: &Leash) -> CommandReport {
        let (stdout_limit, tail_bytes, wiring) = match request.capture {
            Capture::Tail(bytes) => (0, bytes, Wiring::OnePipe),
            Capture::Separate { stdout, stderr } => (stdout, stderr, Wiring::TwoPipes),
        };
        let (mut stdout, mut tail) = (Vec::new(), Tail::new(tail_bytes));
        let mut transcript = request.transcript.as_deref().and_then(|attempt| self.transcripts.open(attempt));
        let keep = |stream, bytes: &[u8]| {
            transcript.iter_mut().for_each(|transcript| transcript.write(bytes));
            match stream {
                Stream::Shared => tail.push(bytes),
                Stream::Stdout if stdout.len() + bytes.len() <= stdout_limit => {
                    stdout.extend_from_slice(bytes)
                }
                Stream::Stdout => return Err(Category::OutputLimit.into()),
            }
            Ok(())
        };
        let result = self.execute(request, wiring, leash, keep).await;
        let tail = tail.bytes().to_vec();
        match wiring {
            Wiring::OnePipe => CommandReport { result, output: tail, stderr: Vec::new() },
            _ => CommandReport { result, output: stdout, stderr: tail },
        }
    }

    async fn execute(
        &self,
        request: CommandRequest,
        wiring: Wiring,
        leash: &Leash,
        mut keep: impl FnMut(Stream, &[u8]) -> Result<(), Failure>,
    ) -> Result<i32, Failure> {
        let mut scratch = Scratch::under(&self.scratch_root);
        let (mut environment, fence) = self.surroundings(&request, &mut scratch)?;
        environment.extend(request.env);
        let spawn = Spawn {
            spawner: &self.spawner,
            argv: request.argv,
            directory: &request.directory,
            environment: &environment,
            stdin: request.stdin,
            wiring,
            deadline: uptime().saturating_add(request.timeout),
            pace: Pace::FREE,
            fence,
        };
        let mut process = Process::start(spawn, leash).await?;
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        let (mut kept, mut asked) = (Ok(()), None);
        while kept.is_ok() && asked.is_none() {
            match process.next(&mut buffer).await {
                Event::Read(stream, count) => kept = keep(stream, &buffer[..count]),
                Event::Interrupted(category) => asked = Some(category.into()),
                Event::Over => break,
            }
        }
        let outcome = process.finish().await;
        while kept.is_ok()
            && let Some((stream, count)) = process.drain(&mut buffer)
        {
            kept = keep(stream, &buffer[..count]);
        }
        outcome.qualify(kept.and_then(|()| match outcome.ending {
            Ending::Natural(Status::Exited(code)) => Ok(code),
            Ending::Natural(Status::Signaled(signal)) => Ok(128 + signal),
            forced => Err(forced.failure(asked)),
        }))
    }

    fn surroundings(
        &self,
        request: &CommandRequest,
        scratch: &mut Scratch,
    ) -> Result<(Environment, Fence), Failure> {
        match &request.access {
            Access::Node => Ok((self.providers.node_environment().clone(), Fence::default())),
            Access::Provider(environment) => Ok((environment.clone(), Fence::default())),
            Access::Submitter { binding, environment, writable } => {
                let writable = iter::once(&request.directory).chain(writable).map(PathBuf::as_path);
                let fence = self.fence(binding.as_deref(), scratch, writable)?;
                let mut environment = environment.clone();
                if fence.sandbox.confinement.is_some() {
                    environment.set("TMPDIR", scratch.path());
                }
                Ok((environment, fence))
            }
        }
    }
}
