//! The shim: this same program, run as the parent of one turn or command.
//!
//! It is a subreaper, so every descendant comes back to it, and it kills them all when the command
//! exits, when told to, at the deadline, or when the agent stops renewing its lifeline. Its stdin
//! is a socket to the agent; its stdout, stderr, environment and arguments are the command's.

pub(crate) mod protocol;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use self::protocol::{Ending, Lifeline, NAME, Order, Outcome, Terms};
use crate::platform::{self, Family, StartError, Status, uptime};

/// Sleeps do not count a suspend, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

/// Runs the shim and exits if this process was started as one; otherwise returns at once.
/// Call it first in `main`, before any thread starts.
pub fn enter() {
    let mut arguments = std::env::args_os();
    if arguments.next().is_some_and(|name| name == NAME) {
        platform::close_inherited_descriptors();
        std::process::exit(i32::from(serve(arguments).is_err()));
    }
}

fn serve(mut arguments: impl Iterator<Item = OsString>) -> io::Result<()> {
    let mut next = || arguments.next().ok_or(io::ErrorKind::InvalidInput);
    let terms: Terms = serde_json::from_slice(next()?.as_encoded_bytes())?;
    let mut command = Command::new(next()?);
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdin = if terms.has_stdin { platform::receive_descriptor(&socket)?.into() } else { Stdio::null() };
    command.args(arguments).stdin(stdin);

    let outcome = match Family::start(command, terms.has_terminal, terms.cgroup.as_ref(), &terms.sandbox) {
        Ok(family) => supervise(family, &terms, &socket),
        Err(StartError::NotRunnable) => Outcome { ending: Ending::NotRunnable, clean: true },
        Err(StartError::Confinement) => Outcome { ending: Ending::NotConfined, clean: true },
    };
    socket.write_all(&serde_json::to_vec(&outcome)?)
}

/// The one place that decides between a natural exit and a forced end.
fn supervise(family: Family, terms: &Terms, socket: &UnixStream) -> Outcome {
    let watched = watch(&family, terms, socket);
    let out_of_memory = family.was_out_of_memory();
    let (status, clean) = family.reclaim();
    let ending = match (&watched, status) {
        _ if out_of_memory => Ending::OutOfMemory,
        (Ok(Some(reason)), None | Some(Status::KILLED)) => *reason,
        // Whatever we meant to do, the command got there first.
        (_, Some(status)) => Ending::Natural(status),
        (_, None) => Ending::Lost,
    };
    Outcome { ending, clean: clean && watched.is_ok() }
}

/// Waits for a reason to end the command, or gives `None` once it has exited by itself.
fn watch(family: &Family, terms: &Terms, mut socket: &UnixStream) -> io::Result<Option<Ending>> {
    let mut lifeline: Lifeline = terms.lifeline;
    let mut frozen = false;
    let mut next_sample =
        terms.sampled_memory_limit.map_or(Duration::MAX, |_| uptime() + MEMORY_SAMPLE_INTERVAL);
    loop {
        let freeze_at = if frozen { Duration::MAX } else { lifeline.freeze_at };
        let wake_at = terms.deadline.min(lifeline.end_at).min(freeze_at).min(next_sample);
        let has_order = family.wait(socket.as_fd(), wake_at.saturating_sub(uptime()).min(LONGEST_SLEEP))?;
        if family.leader_has_exited()? {
            return Ok(None);
        }
        if has_order {
            let mut message = [0; Order::BYTES];
            match socket.read_exact(&mut message).ok().and_then(|()| Order::decode(message)) {
                Some(Order::Renew(renewed)) => lifeline = renewed,
                Some(Order::KillTools) => family.kill_tools(),
                Some(Order::Terminate) => family.terminate(),
                Some(Order::End) => return Ok(Some(Ending::Ordered)),
                None => return Ok(Some(Ending::Lifeline)),
            }
        }

        let now = uptime();
        if now >= terms.deadline {
            return Ok(Some(Ending::Deadline));
        }
        // A later renewal may be queued behind this order.
        if now >= lifeline.end_at && !has_order {
            return Ok(Some(Ending::Lifeline));
        }
        if frozen != (now >= lifeline.freeze_at) {
            frozen = !frozen;
            family.set_frozen(frozen);
        }
        if now >= next_sample {
            if terms.sampled_memory_limit.is_some_and(|limit| family.private_bytes() > limit) {
                return Ok(Some(Ending::OutOfMemory));
            }
            next_sample = uptime() + MEMORY_SAMPLE_INTERVAL;
        }
    }
}
