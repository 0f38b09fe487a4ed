//! The agent's side of a shim: reading the process's output, renewing the watchdog, and ending it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use remuda_common::failure::{Category, Cause, Failure};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::cgroup::{Cgroup, CgroupPlan};
use super::channel::{Source, open_terminal};
use super::shim::{EncodedJob, Instruction, JobSettings, Shim, Spawner};
use super::{Enforcement, uptime};
use crate::exec::{CancelScope, EndReason, Event, Flush, Job, Outcome, OutputStream, Watchdog, Wiring};

/// Reads in a row before the clocks and the caller get a look in.
const READ_BURST: u32 = 16;
/// More than a terminal and two pipes can hold, so only a surviving writer reaches it.
const DRAIN_BYTES: usize = 4 * 1024 * 1024;
const OUTCOME_BYTES: u64 = 256;
/// Longer than the shim's own limit on reclaiming.
const SHIM_PATIENCE: Duration = Duration::from_secs(20);
const CGROUP_POLLS: u32 = 500;
const CGROUP_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A running process. Dropping this closes the shim's socket, upon which the shim kills everything.
pub(crate) struct Process {
    shim: Shim,
    sources: [Source; 2],
    /// For each of the two output streams, whether it may have more to read.
    unread: [bool; 2],
    burst: u32,
    drained: usize,
    stdin: Option<(pipe::Sender, Bytes)>,
    scope: CancelScope,
    watchdog: Watchdog,
    renewal: Pin<Box<Sleep>>,
    deadline: Duration,
    cgroup: Option<CgroupPlan>,
    /// The tasks that serve a sandbox's ways out.
    _network: Option<JoinSet<()>>,
}

impl Process {
    pub(super) async fn start(
        spawner: &Spawner,
        job: Job<'_>,
        enforcement: Enforcement,
        scope: &CancelScope,
    ) -> Result<Self, Failure> {
        let cannot_start = |error: io::Error| {
            tracing::warn!(%error, "cannot start a shim");
            Failure::because(Category::ProviderRuntime, Cause::NotRunnable)
        };
        let time_left = job.deadline.saturating_sub(uptime());
        let shim = scope.token.run_until_cancelled(timeout(time_left, spawner.shim())).await;
        let shim =
            shim.ok_or(Category::Canceled)?.map_err(|_| Category::TurnDeadline)?.map_err(cannot_start)?;
        match interruption(scope, job.deadline) {
            Some(category) => Err(category.into()),
            None => Self::under(shim, job, enforcement, scope).await.map_err(cannot_start),
        }
    }

    async fn under(
        mut shim: Shim,
        job: Job<'_>,
        enforcement: Enforcement,
        scope: &CancelScope,
    ) -> io::Result<Self> {
        let has_terminal = matches!(job.wiring, Wiring::Terminal | Wiring::PipeAndTerminal);
        let (shared, stderr) = if has_terminal { open_terminal()? } else { open_pipe()? };
        let (own, stdout) = match job.wiring {
            Wiring::Terminal | Wiring::OnePipe => (Source::CLOSED, stderr.try_clone()?),
            Wiring::PipeAndTerminal | Wiring::TwoPipes => {
                let (reader, writer) = open_pipe()?;
                (Source::new(reader)?, writer)
            }
        };
        let sources = [Source::new(shared)?, own];
        let (stdin, feeder) = job.stdin.map(open_stdin).transpose()?.unzip();

        let mut scope = scope.clone();
        let lease_end = *scope.lease.borrow_and_update();
        let settings = JobSettings {
            has_terminal,
            deadline: job.deadline,
            timer: job.watchdog.timer(lease_end),
            enforcement,
        };
        let encoded = EncodedJob::new(job.argv, &job.environment, job.directory, &settings)?;
        let stdio: Vec<_> = [&stdout, &stderr].into_iter().chain(&stdin).map(AsFd::as_fd).collect();
        shim.give(&encoded, &stdio).await?;
        let network = match job.isolation.zip(settings.enforcement.sandbox_addresses) {
            Some((isolation, addresses)) => {
                Some(isolation.sandbox.network.serve(shim.take_listeners(addresses.len()).await?)?)
            }
            None => None,
        };
        let first_renewal = job.watchdog.until_renewal(lease_end.min(job.deadline));
        Ok(Self {
            shim,
            sources,
            unread: [false; 2],
            burst: 0,
            drained: 0,
            stdin: feeder,
            scope,
            watchdog: job.watchdog,
            renewal: Box::pin(sleep(first_renewal)),
            deadline: job.deadline,
            cgroup: settings.enforcement.cgroup,
            _network: network,
        })
    }

    /// Feeds stdin and renews the watchdog until something happens. Cancel safe.
    pub(crate) async fn next(&mut self, buffer: &mut [u8]) -> Event {
        loop {
            if self.burst < READ_BURST {
                match self.read(buffer) {
                    Ok(Some((stream, count))) => return Event::Read(stream, count),
                    Ok(None) => {}
                    Err(_) => return Event::Interrupted(Category::ProviderRuntime),
                }
            }
            let has_more = self.unread.contains(&true);
            let [shared, own] = &mut self.sources;
            let CancelScope { token, lease } = &mut self.scope;
            let (source, ready) = tokio::select! {
                biased;
                () = token.cancelled() => return Event::Interrupted(Category::Canceled),
                () = due(&mut self.renewal, lease) => match self.renew() {
                    Some(category) => return Event::Interrupted(category),
                    None => continue,
                },
                () = has_replied(&self.shim.socket) => return Event::Over,
                () = feed(&mut self.stdin) => continue,
                ready = shared.ready(), if !self.unread[0] => (0, ready),
                ready = own.ready(), if !self.unread[1] => (1, ready),
                () = tokio::task::consume_budget(), if has_more => {
                    self.burst = 0;
                    continue;
                }
            };
            if ready.is_err() {
                return Event::Interrupted(Category::ProviderRuntime);
            }
            self.unread[source] = true;
        }
    }

    /// Takes the sources in turn, so that a flood on one cannot starve the other.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(OutputStream, usize)>> {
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

    /// Reads what the kernel holds now, without waiting.
    pub(crate) fn read_now(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)> {
        self.unread = [true; 2];
        self.read(buffer).ok().flatten()
    }

    /// Gives what is left in the kernel, and stops even if something goes on writing.
    pub(crate) fn drain(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)> {
        if self.drained >= DRAIN_BYTES {
            return None;
        }
        let (stream, count) = self.read_now(buffer)?;
        self.drained += count;
        Some((stream, count))
    }

    fn renew(&mut self) -> Option<Category> {
        let lease_end = *self.scope.lease.borrow_and_update();
        self.renewal
            .as_mut()
            .reset(Instant::now() + self.watchdog.until_renewal(lease_end.min(self.deadline)));
        let interrupted = interruption(&self.scope, self.deadline);
        if interrupted.is_none() {
            self.instruct(Instruction::Renew(self.watchdog.timer(lease_end)));
        }
        interrupted
    }

    pub(crate) fn set_watchdog(&mut self, watchdog: Watchdog) {
        if self.watchdog != watchdog {
            self.watchdog = watchdog;
            // Anything that is due is found again by `next`.
            self.renew();
        }
    }

    /// Applies `flush` to a process that is about to be ended, and says whether it did. It does not if the
    /// lease ends within `patience`. Afterwards a cancel no longer interrupts [`Process::next`].
    pub(crate) fn flush(&mut self, flush: Flush, patience: Duration) -> bool {
        let has_time = uptime() + patience < *self.scope.lease.borrow();
        if has_time {
            self.scope.token = CancellationToken::new();
            self.instruct(match flush {
                Flush::KillTools => Instruction::KillTools,
                Flush::Terminate => Instruction::Terminate,
                Flush::Interrupt => Instruction::Interrupt,
            });
        }
        has_time
    }

    fn instruct(&self, instruction: Instruction) {
        // A shim that cannot take an instruction is dead or stuck, and `finish` finds that out.
        let flags = rustix::net::SendFlags::NOSIGNAL;
        let _ = rustix::net::send(&self.shim.socket, &instruction.encode(), flags);
    }

    /// Ends the process if it still runs, and waits until everything is reclaimed.
    pub(crate) async fn finish(&mut self) -> Outcome {
        self.instruct(Instruction::End);
        let mut message = Vec::new();
        let mut reply = (&mut self.shim.socket).take(OUTCOME_BYTES);
        // Instructions that it left unread turn its hang-up into an error, after the message.
        if timeout(SHIM_PATIENCE, reply.read_to_end(&mut message)).await.is_err() {
            self.shim.kill();
        }
        self.stdin = None;
        let mut outcome =
            serde_json::from_slice(&message).unwrap_or(Outcome { reason: EndReason::Lost, clean: false });
        if !outcome.clean
            && let Some(plan) = &self.cgroup
        {
            outcome.clean = empty(Cgroup::adopt(plan)).await;
        }
        outcome
    }
}

fn interruption(scope: &CancelScope, deadline: Duration) -> Option<Category> {
    let now = uptime();
    if scope.token.is_cancelled() {
        Some(Category::Canceled)
    } else if now >= *scope.lease.borrow() {
        Some(Category::NodeLost)
    } else {
        (now >= deadline).then_some(Category::TurnDeadline)
    }
}

async fn due(renewal: &mut Pin<Box<Sleep>>, lease: &mut watch::Receiver<Duration>) {
    tokio::select! {
        biased;
        () = renewal => {}
        Ok(()) = lease.changed() => {}
    }
}

/// Waits for the shim to reply or to die. Readiness alone may be spurious, and taking it for an exit
/// would kill a healthy turn.
async fn has_replied(socket: &UnixStream) {
    let peek = || Ok(rustix::net::recv(socket, &mut [0; 1], rustix::net::RecvFlags::PEEK)?);
    let _ = socket.async_io(tokio::io::Interest::READABLE, peek).await;
}

fn open_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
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
