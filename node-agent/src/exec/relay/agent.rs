//! The agent's side of a relaying shim.

use std::collections::VecDeque;
use std::io;
use std::process::Stdio;

use bytes::{Buf, Bytes};
use remuda_common::failure::Failure;
use remuda_common::limits::SHIM_NAME;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Frame, JobSettings};
use crate::exec::process::{Clocks, cannot_start};
use crate::exec::shim::{
    DRAIN_BYTES, EncodedJob, Instruction, Limits, OUTCOME_PATIENCE, Pending, Shim, Woken, sized,
};
use crate::exec::{CancelScope, Job, Outcome, OutputStream, Process, system};

/// Beyond these the shim waits, and then the command does.
const QUEUED_FRAMES: usize = 4;
/// Renewals for far longer than a shim waits for one.
const QUEUED_INSTRUCTIONS: usize = 1024;

pub(in crate::exec) fn start(job: Job<'_>, scope: &CancelScope) -> Result<Process, Failure> {
    let clocks = Clocks::of(&job, scope)?;
    Ok(Process::new(RelayingShim::start(&job, scope).map_err(cannot_start)?, clocks))
}

/// Each pipe is served by a task, which ends when this is dropped.
struct RelayingShim {
    child: Child,
    instructions: mpsc::Sender<Instruction>,
    frames: mpsc::Receiver<Frame>,
    unread: VecDeque<(OutputStream, Bytes)>,
    outcome: Option<Outcome>,
}

impl RelayingShim {
    fn start(job: &Job<'_>, scope: &CancelScope) -> io::Result<Self> {
        let memory_limit = job.isolation.as_ref().and_then(|isolation| isolation.memory_limit);
        let limits = Limits::new(job, scope, memory_limit);
        let settings = JobSettings { wiring: job.wiring, keeps_awake: job.isolation.is_some(), limits };
        let input = job.stdin.as_deref().unwrap_or_default();
        let opening = [EncodedJob::new(job, &settings)?.to_message(), sized(input)].concat();

        let mut command = Command::new(system::own_executable()?);
        command.arg(SHIM_NAME).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        #[cfg(windows)]
        system::prepare_shim(&mut command);
        let mut child = command.spawn()?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let (instructions, unsent) = mpsc::channel(QUEUED_INSTRUCTIONS);
        let (received, frames) = mpsc::channel(QUEUED_FRAMES);
        tokio::spawn(send(stdin, opening, unsent));
        tokio::spawn(receive(stdout, received));
        Ok(Self { child, instructions, frames, unread: VecDeque::new(), outcome: None })
    }

    /// `None` is the end of the frames.
    fn take(&mut self, frame: Option<Frame>) {
        match frame {
            Some(Frame::Output(stream, bytes)) => self.unread.push_back((stream, bytes)),
            Some(Frame::Outcome(outcome)) => self.outcome = Some(outcome),
            None => self.outcome = self.outcome.or(Some(Outcome::LOST)),
        }
    }

    fn read_unread(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)> {
        let (stream, mut bytes) = self.unread.pop_front()?;
        let count = bytes.len().min(buffer.len());
        bytes.copy_to_slice(&mut buffer[..count]);
        if !bytes.is_empty() {
            self.unread.push_front((stream, bytes));
        }
        Some((stream, count))
    }

    async fn take_last_frames(&mut self) {
        let mut kept = 0;
        while self.outcome.is_none() {
            let frame = self.frames.recv().await;
            if let Some(Frame::Output(_, bytes)) = &frame {
                if kept >= DRAIN_BYTES {
                    continue;
                }
                kept += bytes.len();
            }
            self.take(frame);
        }
    }
}

impl Shim for RelayingShim {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(OutputStream, usize)>> {
        Ok(self.read_unread(buffer))
    }

    fn read_now(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)> {
        if self.unread.is_empty() {
            let frame = self.frames.try_recv().ok()?;
            self.take(Some(frame));
        }
        self.read_unread(buffer)
    }

    fn wait(&mut self) -> Pending<'_, io::Result<Woken>> {
        Box::pin(async {
            if self.outcome.is_some() {
                return Ok(Woken::Over);
            }
            let frame = self.frames.recv().await;
            self.take(frame);
            Ok(Woken::ToRead)
        })
    }

    fn instruct(&self, instruction: Instruction) {
        let _ = self.instructions.try_send(instruction);
    }

    fn outcome(&mut self) -> Pending<'_, Outcome> {
        Box::pin(async {
            // It is waited for too, since on Windows a folder that a process is in cannot be removed.
            let ended = timeout(OUTCOME_PATIENCE, async {
                self.take_last_frames().await;
                self.child.wait().await
            });
            if ended.await.is_err() {
                let _ = self.child.start_kill();
            }
            self.outcome.unwrap_or(Outcome::LOST)
        })
    }
}

async fn send(
    mut shim: ChildStdin,
    opening: Vec<u8>,
    mut unsent: mpsc::Receiver<Instruction>,
) -> io::Result<()> {
    shim.write_all(&opening).await?;
    drop(opening);
    while let Some(instruction) = unsent.recv().await {
        shim.write_all(&instruction.encode()).await?;
    }
    Ok(())
}

async fn receive(shim: ChildStdout, received: mpsc::Sender<Frame>) {
    let mut shim = BufReader::with_capacity(Frame::MAX_BYTES, shim);
    while let Ok(frame) = Frame::read(&mut shim).await {
        if received.send(frame).await.is_err() {
            return;
        }
    }
}
