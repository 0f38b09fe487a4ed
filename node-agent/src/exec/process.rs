//! A running process, as the agent sees it: its output, its watchdog and its end.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use remuda_common::failure::{Category, Cause, Failure};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use super::shim::{DRAIN_BYTES, Instruction, Shim, Woken};
use super::{CancelScope, Event, Flush, Job, Outcome, OutputStream, Watchdog, uptime};

/// What ends a job early. It is taken just before the job goes to its shim.
pub(super) struct Clocks {
    scope: CancelScope,
    watchdog: Watchdog,
    deadline: Duration,
}

impl Clocks {
    /// Fails if the job is over before it has begun.
    pub(super) fn of(job: &Job<'_>, scope: &CancelScope) -> Result<Self, Failure> {
        let mut scope = scope.clone();
        scope.lease.mark_unchanged();
        match interruption(&scope, job.deadline) {
            Some(category) => Err(category.into()),
            None => Ok(Self { scope, watchdog: job.watchdog, deadline: job.deadline }),
        }
    }
}

/// Dropping this hangs up on the shim, upon which the shim kills everything.
pub(crate) struct Process {
    shim: Box<dyn Shim>,
    drained: usize,
    scope: CancelScope,
    watchdog: Watchdog,
    renewal: Pin<Box<Sleep>>,
    deadline: Duration,
}

impl Process {
    pub(super) fn new(shim: impl Shim + 'static, Clocks { scope, watchdog, deadline }: Clocks) -> Self {
        let renewal = Box::pin(sleep(watchdog.until_renewal(deadline.min(*scope.lease.borrow()))));
        Self { shim: Box::new(shim), drained: 0, scope, watchdog, renewal, deadline }
    }

    /// Feeds stdin and renews the watchdog until something happens. Cancel safe.
    pub(crate) async fn next(&mut self, buffer: &mut [u8]) -> Event {
        loop {
            match self.shim.read(buffer) {
                Ok(Some((stream, count))) => return Event::Read(stream, count),
                Ok(None) => {}
                Err(_) => return Event::Interrupted(Category::ProviderRuntime),
            }
            let CancelScope { token, lease } = &mut self.scope;
            let interrupted = tokio::select! {
                biased;
                () = token.cancelled() => Some(Category::Canceled),
                () = due(&mut self.renewal, lease) => self.renew(),
                woken = self.shim.wait() => match woken {
                    Ok(Woken::ToRead) => None,
                    Ok(Woken::Over) => return Event::Over,
                    Err(_) => Some(Category::ProviderRuntime),
                },
            };
            if let Some(category) = interrupted {
                return Event::Interrupted(category);
            }
        }
    }

    /// Reads what has arrived, without waiting.
    pub(crate) fn read_now(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)> {
        self.shim.read_now(buffer)
    }

    /// Gives what is left, and stops even if something goes on writing.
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
            self.shim.instruct(Instruction::Renew(self.watchdog.timer(lease_end)));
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
            self.shim.instruct(Instruction::Flush(flush));
        }
        has_time
    }

    /// Ends the process if it still runs, and waits until everything is reclaimed.
    pub(crate) async fn finish(&mut self) -> Outcome {
        self.shim.instruct(Instruction::End);
        self.shim.outcome().await
    }
}

pub(super) fn cannot_start(error: io::Error) -> Failure {
    tracing::warn!(%error, "cannot start a shim");
    Failure::because(Category::ProviderRuntime, Cause::NotRunnable)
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
