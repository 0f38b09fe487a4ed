//! The agent's side of a shim: its descriptors, its lifeline and its end.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::pin::Pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use remuda_common::failure::{Category, Cause, Failure};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::Leash;
use super::pace::Pace;
use crate::platform::{self, Cgroup, CgroupPlan, Sandbox, Source, uptime};
use crate::provider::Environment;
use crate::shim::protocol::{Ending, Job, Order, Outcome, Terms};
use crate::shim::{Shim, Spawner};

pub(super) const READ_BUFFER_BYTES: usize = 64 * 1024;
/// Reads in a row before the clocks and the caller get a look in.
const READ_BURST: u32 = 16;
/// More than a terminal and two pipes can hold, so only a surviving writer reaches it.
const DRAIN_BYTES: usize = 4 * 1024 * 1024;
const OUTCOME_BYTES: u64 = 256;
/// Longer than the shim's own limit on reclaiming.
const SHIM_PATIENCE: Duration = Duration::from_secs(20);
const CGROUP_POLLS: u32 = 500;
const CGROUP_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Where a process's stdout and stderr go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wiring {
    Terminal,
    /// Stdout to a pipe, the rest to a terminal.
    PipeAndTerminal,
    OnePipe,
    TwoPipes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// Stderr, and stdout unless that has a pipe of its own.
    Shared,
    Stdout,
}

#[derive(Default)]
pub(super) struct Fence {
    pub(super) cgroup: Option<CgroupPlan>,
    pub(super) sampled_memory_limit: Option<u64>,
    pub(super) sandbox: Sandbox,
}

pub(super) struct Spawn<'a> {
    pub(super) spawner: &'a Spawner,
    pub(super) argv: Vec<OsString>,
    pub(super) directory: &'a Path,
    pub(super) environment: &'a Environment,
    pub(super) stdin: Option<Bytes>,
    pub(super) wiring: Wiring,
    pub(super) deadline: Duration,
    pub(super) pace: Pace,
    pub(super) fence: Fence,
}

pub(super) enum Event {
    /// That many bytes are in the caller's buffer.
    Read(Stream, usize),
    /// The shim has spoken or died.
    Over,
    /// The process must be ended, for this reason.
    Interrupted(Category),
}

/// Dropping this cuts the lifeline, upon which the shim kills everything.
pub(super) struct Process {
    shim: Shim,
    sources: [Source; 2],
    /// Which sources may hold more.
    unread: [bool; 2],
    burst: u32,
    drained: usize,
    stdin: Option<(pipe::Sender, Bytes)>,
    leash: Leash,
    pace: Pace,
    renewal: Pin<Box<Sleep>>,
    deadline: Duration,
    cgroup: Option<CgroupPlan>,
}

impl Process {
    pub(super) async fn start(spawn: Spawn<'_>, leash: &Leash) -> Result<Self, Failure> {
        let cannot_start = |error: io::Error| {
            tracing::warn!(%error, "cannot start a shim");
            Failure::because(Category::ProviderRuntime, Cause::NotRunnable)
        };
        let time_left = spawn.deadline.saturating_sub(uptime());
        let shim = leash.cancel.run_until_cancelled(timeout(time_left, spawn.spawner.shim())).await;
        let shim =
            shim.ok_or(Category::Canceled)?.map_err(|_| Category::TurnDeadline)?.map_err(cannot_start)?;
        match interruption(leash, spawn.deadline) {
            Some(category) => Err(category.into()),
            None => Self::under(shim, spawn, leash).await.map_err(cannot_start),
        }
    }

    async fn under(mut shim: Shim, spawn: Spawn<'_>, leash: &Leash) -> io::Result<Self> {
        let has_terminal = matches!(spawn.wiring, Wiring::Terminal | Wiring::PipeAndTerminal);
        let (shared, stderr) = if has_terminal { platform::open_terminal()? } else { open_pipe()? };
        let (own, stdout) = match spawn.wiring {
            Wiring::Terminal | Wiring::OnePipe => (Source::CLOSED, stderr.try_clone()?),
            Wiring::PipeAndTerminal | Wiring::TwoPipes => {
                let (reader, writer) = open_pipe()?;
                (Source::new(reader)?, writer)
            }
        };
        let sources = [Source::new(shared)?, own];
        let (stdin, feeder) = spawn.stdin.map(open_stdin).transpose()?.unzip();

        let mut leash = leash.clone();
        let lease_end = *leash.lease.borrow_and_update();
        let terms = Terms {
            has_terminal,
            deadline: spawn.deadline,
            lifeline: spawn.pace.lifeline(lease_end),
            cgroup: spawn.fence.cgroup,
            sampled_memory_limit: spawn.fence.sampled_memory_limit,
            sandbox: spawn.fence.sandbox,
        };
        let job = Job::new(spawn.argv, spawn.environment, spawn.directory, &terms)?;
        let stdio: Vec<_> = [&stdout, &stderr].into_iter().chain(&stdin).map(AsFd::as_fd).collect();
        shim.give(&job, &stdio).await?;
        let first_renewal = spawn.pace.until_renewal(lease_end.min(spawn.deadline));
        Ok(Self {
            shim,
            sources,
            unread: [false; 2],
            burst: 0,
            drained: 0,
            stdin: feeder,
            leash,
            pace: spawn.pace,
            renewal: Box::pin(sleep(first_renewal)),
            deadline: spawn.deadline,
            cgroup: terms.cgroup,
        })
    }

    /// Feeds stdin and renews the lifeline until something happens. Cancel safe.
    pub(super) async fn next(&mut self, buffer: &mut [u8]) -> Event {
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
            let Leash { cancel, lease } = &mut self.leash;
            let (source, ready) = tokio::select! {
                biased;
                () = cancel.cancelled() => return Event::Interrupted(Category::Canceled),
                () = due(&mut self.renewal, lease) => match self.renew() {
                    Some(category) => return Event::Interrupted(category),
                    None => continue,
                },
                () = has_spoken(&self.shim.socket) => return Event::Over,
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
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(Stream, usize)>> {
        let first = self.burst as usize % 2;
        for index in [first, 1 - first] {
            if self.unread[index] {
                let count = self.sources[index].read(buffer)?;
                if count > 0 {
                    self.burst = self.burst.saturating_add(1);
                    return Ok(Some(([Stream::Shared, Stream::Stdout][index], count)));
                }
                self.unread[index] = false;
            }
        }
        self.burst = 0;
        Ok(None)
    }

    /// Reads what the kernel holds now, without waiting.
    pub(super) fn read_now(&mut self, buffer: &mut [u8]) -> Option<(Stream, usize)> {
        self.unread = [true; 2];
        self.read(buffer).ok().flatten()
    }

    /// Gives what is left in the kernel, and stops even if something goes on writing.
    pub(super) fn drain(&mut self, buffer: &mut [u8]) -> Option<(Stream, usize)> {
        let (stream, count) = self.read_now(buffer).filter(|_| self.drained < DRAIN_BYTES)?;
        self.drained += count;
        Some((stream, count))
    }

    fn renew(&mut self) -> Option<Category> {
        let lease_end = *self.leash.lease.borrow_and_update();
        self.renewal.as_mut().reset(Instant::now() + self.pace.until_renewal(lease_end.min(self.deadline)));
        let interrupted = interruption(&self.leash, self.deadline);
        if interrupted.is_none() {
            self.order(Order::Renew(self.pace.lifeline(lease_end)));
        }
        interrupted
    }

    pub(super) fn set_pace(&mut self, pace: Pace) {
        if std::mem::replace(&mut self.pace, pace) != pace {
            // Anything that is due is found again by `next`.
            self.renew();
        }
    }

    /// Gives `order` to a process that is about to be ended, unless the lease ends within `patience`.
    /// From then on a cancel no longer interrupts [`Process::next`].
    pub(super) fn prod(&mut self, order: Order, patience: Duration) -> bool {
        let has_time = uptime() + patience < *self.leash.lease.borrow();
        if has_time {
            self.leash.cancel = Default::default();
            self.order(order);
        }
        has_time
    }

    fn order(&self, order: Order) {
        // A shim that cannot take an order is dead or stuck, and `finish` finds that out.
        let flags = rustix::net::SendFlags::NOSIGNAL;
        let _ = rustix::net::send(&self.shim.socket, &order.encode(), flags);
    }

    /// Ends the process if it still runs, and waits until everything is reclaimed.
    pub(super) async fn finish(&mut self) -> Outcome {
        self.order(Order::End);
        let mut message = Vec::new();
        let mut last_word = (&mut self.shim.socket).take(OUTCOME_BYTES);
        // Orders that it left unread turn its hang-up into an error, after the message.
        if timeout(SHIM_PATIENCE, last_word.read_to_end(&mut message)).await.is_err() {
            self.shim.kill();
        }
        self.stdin = None;
        let mut outcome =
            serde_json::from_slice(&message).unwrap_or(Outcome { ending: Ending::Lost, clean: false });
        if !outcome.clean
            && let Some(plan) = self.cgroup.take()
        {
            outcome.clean = empty(Cgroup::adopt(plan)).await;
        }
        outcome
    }
}

fn interruption(leash: &Leash, deadline: Duration) -> Option<Category> {
    let now = uptime();
    if leash.cancel.is_cancelled() {
        Some(Category::Canceled)
    } else if now >= *leash.lease.borrow() {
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

/// Readiness alone may be spurious, and taking it for an exit would kill a healthy turn.
async fn has_spoken(socket: &UnixStream) {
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
