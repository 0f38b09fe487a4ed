//! A shim's life: it takes one command from the agent, runs it, and says how it ended.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use prost::Message;

use super::protocol::{Ending, Job, Lifeline, Order, Outcome, Terms};
use crate::platform::{self, Family, StartError, Status, uptime};

/// Sleeps do not count a suspend, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

pub(super) fn serve(mut socket: &UnixStream) -> io::Result<()> {
    let handle = platform::own_handle();
    platform::send_descriptors(socket, handle.as_ref().map(AsFd::as_fd).as_slice())?;
    drop(handle);

    let descriptors = platform::receive_descriptors(socket)?;
    let job = read_job(socket)?;
    let terms: Terms = serde_json::from_slice(&job.terms)?;
    let stdin = adopt_stdio(descriptors)?;
    let outcome = match start(&job, &terms, stdin) {
        Ok(family) => supervise(family, &terms, socket),
        Err(error) => Outcome { ending: Ending::NotStarted(error), clean: true },
    };
    socket.write_all(&serde_json::to_vec(&outcome)?)
}

fn read_job(mut socket: &UnixStream) -> io::Result<Job> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut encoded = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut encoded)?;
    Ok(Job::decode(&*encoded)?)
}

/// Takes the command's stdout and stderr as the shim's own, so that a command which closes its
/// terminal is not hung up on. Gives the command's stdin.
fn adopt_stdio(descriptors: Vec<OwnedFd>) -> io::Result<Stdio> {
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next().ok_or(io::ErrorKind::InvalidData);
    nix::unistd::dup2_stdout(next()?)?;
    nix::unistd::dup2_stderr(next()?)?;
    Ok(next().map_or_else(|_| Stdio::null(), Stdio::from))
}

fn start(job: &Job, terms: &Terms, stdin: Stdio) -> Result<Family, StartError> {
    std::env::set_current_dir(job.directory()).map_err(|_| StartError::Directory)?;
    let mut command = job.command();
    command.stdin(stdin);
    Family::start(command, terms.has_terminal, terms.cgroup.as_ref(), &terms.sandbox)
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
