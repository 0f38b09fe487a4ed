//! Holding a turn on a Unix that has no subreaper, as macOS has none.
//!
//! An orphan there goes to the system's first process, so the shim has to keep track of the turn's processes itself.
//! [`roster`] says who belongs to a turn and kills them, and [`tree`] starts the command. All that they need of the
//! system is a [`ProcessTable`].

mod roster;
mod tree;

use std::io;

use rustix::process::Signal;

use super::{Containment, relay, unix};

/// Tells a process from every other that has had its pid. The older of two sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Identity {
    /// A number that the process got at its start, and that grows with time.
    pub(super) birth: u64,
    pub(super) pid: i32,
}

/// A process as it was at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Listed {
    pub(super) identity: Identity,
    pub(super) parent: i32,
    pub(super) session: i32,
}

pub(super) trait ProcessTable {
    /// Stands for one process, and never for a later one with the same pid.
    type Token;

    /// Every process of the machine.
    fn pids(&self) -> io::Result<Vec<i32>>;
    /// `None` once the process has exited, reaped or not.
    fn describe(&self, pid: i32) -> Option<Listed>;
    fn token(&self, pid: i32) -> Option<Self::Token>;
    /// `ESRCH` if the token is no longer good.
    fn signal(&self, token: Self::Token, signal: Signal) -> rustix::io::Result<()>;
    fn private_bytes(&self, pid: i32) -> u64;
    /// Keeps the machine from sleeping for as long as this process lives.
    fn keep_awake(&self) {}
}

pub(super) fn containment() -> Containment {
    Containment { descendants_may_escape: true, ..Containment::with_only("process_tracking") }
}

/// Serves as a shim and exits if this process was started as one; otherwise returns at once.
pub(super) fn enter_shim<T: ProcessTable + Default>() {
    if relay::is_shim() {
        // macOS cannot open a pipe close-on-exec in one step, so another turn's lifeline may have come along.
        unix::sys::close_listed_descriptors("/dev/fd");
        relay::serve_and_exit(|job, settings, input| tree::start(T::default(), job, settings, input));
    }
}
