//! The agent's side of a shim on Linux. The agent holds the command's terminal and pipes itself, so output does not
//! pass through the shim.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Enforcement;
use super::cgroup::{Cgroup, CgroupPlan};
use super::channel::Source;
use super::shim::{Connection, JobSettings};
use crate::exec::shim::{EncodedJob, Instruction, Limits, OUTCOME_PATIENCE, Pending, Shim, Woken};
use crate::exec::unix::outputs::{Outputs, open_pipe};
use crate::exec::{CancelScope, Job, Outcome, OutputStream};

/// Reads in a row before the clocks and the caller get a look in.
const READ_BURST: u32 = 16;
const OUTCOME_BYTES: u64 = 256;
const CGROUP_POLLS: u32 = 500;
const CGROUP_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct ForkedShim {
    connection: Connection,
    sources: [Source; 2],
    /// For each of the two output streams, whether it may have more to read.
    unread: [bool; 2],
    burst: u32,
    stdin: Option<(pipe::Sender, Bytes)>,
    cgroup: Option<CgroupPlan>,
    /// The tasks that serve a sandbox's ways out.
    _network: Option<JoinSet<()>>,
}

impl ForkedShim {
    pub(super) async fn start(
        mut connection: Connection,
        mut job: Job<'_>,
        enforcement: Enforcement,
        scope: &CancelScope,
    ) -> io::Result<Self> {
        let Outputs { shared_reader, stdout_reader, stdout, stderr } = Outputs::open(job.wiring)?;
        let sources = [Source::new(shared_reader)?, stdout_reader.map_or(Ok(Source::CLOSED), Source::new)?];
        let (stdin, feeder) = job.stdin.take().map(open_stdin).transpose()?.unzip();

        let limits = Limits::new(&job, scope, enforcement.sampled_memory_limit);
        let settings = JobSettings { has_terminal: job.wiring.has_terminal(), limits, enforcement };
        let stdio: Vec<_> = [&stdout, &stderr].into_iter().chain(&stdin).map(AsFd::as_fd).collect();
        connection.give(&EncodedJob::new(&job, &settings)?, &stdio).await?;
        let network = match job.isolation.zip(settings.enforcement.sandbox_addresses) {
            Some((isolation, addresses)) => {
                Some(isolation.sandbox.network.serve(connection.take_listeners(addresses.len()).await?)?)
            }
            None => None,
        };
        let cgroup = settings.enforcement.cgroup;
        Ok(Self {
            connection,
            sources,
            unread: [false; 2],
            burst: 0,
            stdin: feeder,
            cgroup,
            _network: network,
        })
    }

    /// Takes the sources in turn, so that a flood on one cannot starve the other.
    fn read_unread(&mut self, buffer: &mut [u8]) -> io::Result<Option<(OutputStream, usize)>> {
        let first = self.burst as usize % 2;
        for index in [first, 1 - first] {
            if self.unread[index] {
                let count = self.sources[index].read(buffer)?;
                if count > 0 {
                    self.burst = self.burst.saturating_add(1);
                    return Ok(Some(([OutputStream::Shared, OutputStream::Stdout][index], count)));
                }
                self.unread[index] = false;
            }
        }
        self.burst = 0;
        Ok(None)
    }
}

impl Shim for ForkedShim {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(OutputStream, usize)>> {
        if self.burst < READ_BURST { self.read_unread(buffer) } else { Ok(None) }
    }

    fn read_now(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)> {
        self.unread = [true; 2];
        self.read_unread(buffer).ok().flatten()
    }

    fn wait(&mut self) -> Pending<'_, io::Result<Woken>> {
        Box::pin(async {
            let has_more = self.unread.contains(&true);
            let [shared, own] = &mut self.sources;
            tokio::select! {
                biased;
                () = has_replied(&self.connection.socket) => return Ok(Woken::Over),
                () = feed(&mut self.stdin) => {}
                ready = shared.ready(), if !self.unread[0] => ready.map(|()| self.unread[0] = true)?,
                ready = own.ready(), if !self.unread[1] => ready.map(|()| self.unread[1] = true)?,
                () = tokio::task::consume_budget(), if has_more => self.burst = 0,
            }
            Ok(Woken::ToRead)
        })
    }

    fn instruct(&self, instruction: Instruction) {
        let flags = rustix::net::SendFlags::NOSIGNAL;
        let _ = rustix::net::send(&self.connection.socket, &instruction.encode(), flags);
    }

    fn outcome(&mut self) -> Pending<'_, Outcome> {
        Box::pin(async {
            let mut message = Vec::new();
            let mut reply = (&mut self.connection.socket).take(OUTCOME_BYTES);
            // Instructions that it left unread turn its hang-up into an error, after the message.
            if timeout(OUTCOME_PATIENCE, reply.read_to_end(&mut message)).await.is_err() {
                self.connection.kill();
            }
            self.stdin = None;
            let mut outcome = serde_json::from_slice(&message).unwrap_or(Outcome::LOST);
            if !outcome.clean
                && let Some(plan) = &self.cgroup
            {
                outcome.clean = empty(Cgroup::adopt(plan)).await;
            }
            outcome
        })
    }
}

/// Waits for the shim to reply or to die. Readiness alone may be spurious, and taking it for an exit
/// would kill a healthy turn.
async fn has_replied(socket: &UnixStream) {
    let peek = || Ok(rustix::net::recv(socket, &mut [0; 1], rustix::net::RecvFlags::PEEK)?);
    let _ = socket.async_io(tokio::io::Interest::READABLE, peek).await;
}

/// The command's end, and ours with what is still to be written.
fn open_stdin(bytes: Bytes) -> io::Result<(OwnedFd, (pipe::Sender, Bytes))> {
    let (reader, writer) = open_pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    Ok((reader, (pipe::Sender::from_owned_fd_unchecked(writer)?, bytes)))
}

/// Writes some of stdin, and closes it at its end or when nobody reads it any more.
async fn feed(stdin: &mut Option<(pipe::Sender, Bytes)>) {
    let Some((pipe, rest)) = stdin else { return std::future::pending().await };
    match pipe.writable().await.and_then(|()| pipe.try_write(rest)) {
        Ok(count) if count < rest.len() => rest.advance(count),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
        _ => *stdin = None,
    }
}

async fn empty(cgroup: Cgroup) -> bool {
    cgroup.kill();
    for _ in 0..CGROUP_POLLS {
        if cgroup.is_empty() {
            return true;
        }
        sleep(CGROUP_POLL_INTERVAL).await;
    }
    false
}
