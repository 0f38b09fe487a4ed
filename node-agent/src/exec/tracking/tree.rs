//! A command and everything that it starts, as a shim without a subreaper holds them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, WaitId, WaitIdOptions};

use super::ProcessTable;
use super::roster::Roster;
use crate::exec::relay::{JobSettings, Started};
use crate::exec::shim::{EncodedJob, ProcessTree, RECLAIM_PAUSE};
use crate::exec::unix::outputs::Outputs;
use crate::exec::unix::{self, has_exited, signals};
use crate::exec::{EndReason, ExitStatus, Flush, OutputStream};

/// The pause between two looks. Within these bounds it is [`PAUSE_PER_LOOK`] times as long as a look takes, so
/// that a shim costs little on a machine with many processes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_PER_LOOK: u32 = 50;
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct TrackedTree<T> {
    leader: Child,
    roster: Roster<T>,
    next_look: Instant,
    /// Held so that a command which closes its terminal is not hung up on, and what it wrote is not dropped.
    _stderr: OwnedFd,
}

/// Starts the command in a session of its own. Where it has a terminal, that is the session's.
pub(super) fn start<T: ProcessTable>(
    table: T,
    job: &EncodedJob,
    settings: &JobSettings,
    input: Vec<u8>,
) -> io::Result<Started<TrackedTree<T>>> {
    unix::leave_agent()?;
    let Outputs { shared_reader, stdout_reader, stdout, stderr } = Outputs::open(settings.wiring)?;
    let mut command = job.command();
    command.stdin(if input.is_empty() { Stdio::null() } else { Stdio::piped() });
    command.stdout(stdout).stderr(stderr.try_clone()?);
    let has_terminal = settings.wiring.has_terminal();
    unix::sys::before_exec(&mut command, move || {
        process::setsid()?;
        if has_terminal {
            process::ioctl_tiocsctty(io::stderr())?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    });
    let mut leader = command.spawn()?;
    if settings.keeps_awake {
        table.keep_awake();
    }

    let pid = Pid::from_child(&leader);
    let readers = [(OutputStream::Shared, Some(shared_reader)), (OutputStream::Stdout, stdout_reader)];
    let boxed = |reader: OwnedFd| Box::new(File::from(reader)) as Box<dyn Read + Send>;
    Ok(Started {
        input: leader.stdin.take().map(|stdin| (Box::new(stdin) as _, input)),
        outputs: readers.into_iter().filter_map(|(stream, reader)| Some((stream, boxed(reader?)))).collect(),
        wait_for_exit: Box::new(move || wait_for_exit(pid)),
        tree: TrackedTree {
            leader,
            roster: Roster::new(table, pid.as_raw_pid()),
            next_look: Instant::now() + SHORTEST_PAUSE,
            _stderr: stderr,
        },
    })
}

fn wait_for_exit(leader: Pid) {
    let wait = || process::waitid(WaitId::Pid(leader), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
    // On macOS the wait does not block while the leader is stopped.
    while retry_on_intr(wait).is_ok() && has_exited(leader) == Ok(false) {
        thread::sleep(RECLAIM_PAUSE);
    }
}

impl<T: ProcessTable> ProcessTree for TrackedTree<T> {
    fn leader_has_exited(&self) -> io::Result<bool> {
        Ok(has_exited(Pid::from_child(&self.leader))?)
    }

    fn keep_up(&mut self) -> Duration {
        let now = Instant::now();
        if now >= self.next_look {
            // If it keeps failing, reclaiming says so.
            let _ = self.roster.look();
            self.next_look =
                Instant::now() + (now.elapsed() * PAUSE_PER_LOOK).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
        self.next_look.saturating_duration_since(Instant::now())
    }

    fn set_frozen(&mut self, frozen: bool) {
        signals::set_frozen(&mut self.roster, frozen);
    }

    fn flush(&mut self, flush: Flush) {
        signals::flush(&mut self.roster, flush);
    }

    fn private_bytes(&mut self) -> u64 {
        self.roster.private_bytes()
    }

    fn reclaim(mut self) -> (Option<EndReason>, bool) {
        let mut clean = self.roster.reclaim(|| thread::sleep(RECLAIM_PAUSE));
        // The table leaves a process out as soon as it begins to exit, which may be before it can be reaped.
        let started = Instant::now();
        while clean && self.leader_has_exited().is_ok_and(|has_exited| !has_exited) {
            thread::sleep(RECLAIM_PAUSE);
            clean = started.elapsed() < EXIT_PATIENCE;
        }
        let status = self.leader.try_wait().ok().flatten();
        let status = status.and_then(|status| {
            status.code().map(ExitStatus::Exited).or(status.signal().map(ExitStatus::Signaled))
        });
        (status.map(EndReason::Natural), clean)
    }
}
