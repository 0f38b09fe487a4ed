//! What the shims of every system have in common.
//!
//! A shim is the parent of one turn or command. It kills all that the command started when the command exits, when
//! it is told to, at the deadline, or when the agent stops renewing its watchdog. [`Shim`] is the agent's hold on
//! one, and [`supervise`] is what one does.

mod protocol;
mod supervise;

use std::io;
use std::pin::Pin;
use std::time::Duration;

pub(super) use self::protocol::{EncodedJob, Instruction, Limits};
#[cfg(any(test, not(target_os = "linux")))]
pub(super) use self::protocol::{read_sized, sized};
pub(super) use self::supervise::{Heard, KILL_TRIES, ProcessTree, RECLAIM_LIMIT, RECLAIM_PAUSE, supervise};
use super::{Outcome, OutputStream};

/// More than a terminal and two pipes can hold, so only a surviving writer reaches it.
pub(super) const DRAIN_BYTES: usize = 4 * 1024 * 1024;
/// How long the agent waits for an outcome. It is longer than the shim's own limit on reclaiming.
pub(super) const OUTCOME_PATIENCE: Duration = Duration::from_secs(20);

pub(super) type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Why [`Shim::wait`] returned.
pub(super) enum Woken {
    /// There may be output to read.
    ToRead,
    /// The process has ended, or its shim has.
    Over,
}

/// Dropping one makes its shim kill everything.
pub(super) trait Shim: Send + Sync {
    /// Output that is at hand. Now and then it gives `None` although there is more, so that the caller's clocks
    /// get a look in.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<(OutputStream, usize)>>;

    /// Output that has arrived, whether or not [`Shim::wait`] has told of it.
    fn read_now(&mut self, buffer: &mut [u8]) -> Option<(OutputStream, usize)>;

    /// Call it once [`Shim::read`] has given `None`. Cancel safe.
    fn wait(&mut self) -> Pending<'_, io::Result<Woken>>;

    /// A shim that cannot take an instruction is dead or stuck, and [`Shim::outcome`] finds that out.
    fn instruct(&self, instruction: Instruction);

    /// Waits until everything is reclaimed. Output that is left can be read afterwards.
    fn outcome(&mut self) -> Pending<'_, Outcome>;
}
