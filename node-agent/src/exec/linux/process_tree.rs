//! A command and everything that it starts, as the shim holds them.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::cgroup::Cgroup;
use super::containment::Enforcement;
use super::{descendants, forker, mounts};
use crate::exec::Flush;
use crate::exec::outcome::{EndReason, ExitStatus, StartError};
use crate::exec::shim::{KILL_TRIES, ProcessTree, RECLAIM_LIMIT, RECLAIM_PAUSE};
use crate::exec::unix::signals::{self, Member, Members};
use crate::exec::unix::{has_exited, sys};

/// How long the killed may take to go, counted from the last one that went.
const RECLAIM_PATIENCE: Duration = Duration::from_secs(5);
/// Carries a failure to confine out of the forked child; exec never gives this error.
const CONFINEMENT_FAILED: Errno = Errno::NOTRECOVERABLE;

pub(super) struct ReapedTree {
    /// Unreaped until [`ReapedTree::reclaim`], so its pid cannot be reused before then.
    leader: Pid,
    exits: SignalFd,
    cgroup: Option<Cgroup>,
}

impl ReapedTree {
    /// Makes this process a subreaper and starts `command` in a session of its own.
    /// With `terminal`, stderr becomes its controlling terminal.
    pub(super) fn start(
        mut command: Command,
        terminal: bool,
        enforcement: &Enforcement,
    ) -> Result<Self, StartError> {
        let exits = become_reaper().map_err(|_| StartError::NotRunnable)?;
        let landlock = enforcement.landlock.clone();
        let view = enforcement.view.clone();
        let cgroup = enforcement
            .cgroup
            .as_ref()
            .map(Cgroup::create)
            .transpose()
            .map_err(|_| StartError::Confinement)?;
        let entrance = cgroup.as_ref().map(Cgroup::entrance);
        sys::before_exec(&mut command, move || {
            process::setsid()?;
            if terminal {
                process::ioctl_tiocsctty(io::stderr())?;
            }
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if let Some(entrance) = &entrance {
                std::fs::write(entrance, "0").map_err(|_| CONFINEMENT_FAILED)?;
            }
            // Landlock forbids mounting, so it comes last.
            view.iter().try_for_each(mounts::enter).and_then(|()| landlock.enforce()).map_err(|error| {
                explain_failure_to_isolate(&error);
                CONFINEMENT_FAILED
            })?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
        match command.spawn() {
            Ok(child) => Ok(Self { leader: Pid::from_child(&child), exits, cgroup }),
            Err(error) if Errno::from_io_error(&error) == Some(CONFINEMENT_FAILED) => {
                Err(StartError::Confinement)
            }
            Err(error) => Err(StartError::of(&error)),
        }
    }

    /// Sleeps until a child exits, `socket` is readable or `timeout` passes. True if `socket` is readable.
    pub(super) fn wait(&self, socket: BorrowedFd<'_>, timeout: Duration) -> io::Result<bool> {
        let mut fds =
            [PollFd::from_borrowed_fd(socket, PollFlags::IN), PollFd::new(&self.exits, PollFlags::IN)];
        let timeout = Timespec::try_from(timeout).unwrap_or_default();
        retry_on_intr(|| poll(&mut fds, Some(&timeout)))?;
        let has_child_exited = self.exits.read_signal()?.is_some();
        if has_child_exited && !self.leader_has_exited()? {
            for orphan in
                descendants::children(process::getpid()).into_iter().filter(|&pid| pid != self.leader)
            {
                retry_on_intr(|| process::waitpid(Some(orphan), WaitOptions::NOHANG))?;
            }
        }
        Ok(!fds[0].revents().is_empty())
    }
}

impl Members for ReapedTree {
    fn leader(&self) -> i32 {
        self.leader.as_raw_pid()
    }

    fn walk(&mut self, mut visit: impl FnMut(&dyn Member)) {
        descendants::walk(|member| visit(member));
    }
}

impl ProcessTree for ReapedTree {
    fn leader_has_exited(&self) -> io::Result<bool> {
        Ok(has_exited(self.leader)?)
    }

    fn set_frozen(&mut self, frozen: bool) {
        signals::set_frozen(self, frozen);
    }

    fn flush(&mut self, flush: Flush) {
        signals::flush(self, flush);
    }

    fn private_bytes(&mut self) -> u64 {
        let mut bytes = 0;
        descendants::walk(|member| bytes += descendants::private_bytes(member.pid()));
        bytes
    }

    fn was_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::was_out_of_memory)
    }

    fn reclaim(self) -> (Option<EndReason>, bool) {
        if let Some(cgroup) = &self.cgroup {
            cgroup.kill();
        }
        let mut children = Children { tree: &self, leader_status: None };
        let clean = reclaim(&mut children);
        (children.leader_status.map(EndReason::Natural), clean)
    }
}

/// A failure carries no text, so the reason goes where the command's own errors would have, into its transcript.
pub(super) fn explain_failure_to_isolate(error: &io::Error) {
    let _ = writeln!(io::stderr(), "remuda: cannot isolate the command: {error}");
}

fn become_reaper() -> io::Result<SignalFd> {
    process::set_child_subreaper(Some(process::getpid()))?;
    forker::detach()
}

/// What reclaiming needs of the kernel. Tests stand in for the failures that it cannot be made to give.
trait Reap {
    /// Reaps one child: `Ok(false)` if none has exited, `ECHILD` if there is none.
    fn reap(&mut self) -> Result<bool, Errno>;
    /// Kills every child, and fails if any could not be signalled.
    fn kill(&mut self) -> Result<(), Errno>;
    fn pause(&mut self);
}

/// Each death hands the dead one's children to this process, so only direct children are ever killed.
fn reclaim(children: &mut impl Reap) -> bool {
    let started = Instant::now();
    let mut last_death = started;
    let mut failed_kills = 0;
    while failed_kills < KILL_TRIES && last_death.elapsed() < RECLAIM_PATIENCE {
        if started.elapsed() > RECLAIM_LIMIT {
            break;
        }
        match children.reap() {
            Err(error) => return error == Errno::CHILD,
            Ok(true) => {
                last_death = Instant::now();
                failed_kills = 0;
            }
            Ok(false) => {
                failed_kills += u32::from(children.kill().is_err());
                children.pause();
            }
        }
    }
    children.reap() == Err(Errno::CHILD)
}

struct Children<'a> {
    tree: &'a ReapedTree,
    leader_status: Option<ExitStatus>,
}

impl Reap for Children<'_> {
    fn reap(&mut self) -> Result<bool, Errno> {
        let Some((pid, status)) = retry_on_intr(|| process::wait(WaitOptions::NOHANG))? else {
            return Ok(false);
        };
        if pid == self.tree.leader && self.leader_status.is_none() {
            self.leader_status = status
                .exit_status()
                .map(ExitStatus::Exited)
                .or(status.terminating_signal().map(ExitStatus::Signaled));
        }
        Ok(true)
    }

    fn kill(&mut self) -> Result<(), Errno> {
        let mut result = Ok(());
        for child in descendants::children(process::getpid()) {
            // Only we can reap a child of ours, so neither its pid nor a group of that id can be reused.
            let killed = has_exited(child).and_then(|_| {
                let _ = process::kill_process_group(child, Signal::KILL);
                process::kill_process(child, Signal::KILL)
            });
            result = result.and(killed);
        }
        result
    }

    fn pause(&mut self) {
        let exits = &self.tree.exits;
        let timeout = Timespec::try_from(RECLAIM_PAUSE).unwrap_or_default();
        let _ = poll(&mut [PollFd::from_borrowed_fd(exits.as_fd(), PollFlags::IN)], Some(&timeout));
        let _ = exits.read_signal();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One child, which the first `refusals` kills miss.
    struct Stubborn {
        refusals: u32,
        kills: u32,
        observer: Result<bool, Errno>,
    }

    impl Reap for Stubborn {
        fn reap(&mut self) -> Result<bool, Errno> {
            if self.kills > self.refusals { Err(Errno::CHILD) } else { self.observer }
        }

        fn kill(&mut self) -> Result<(), Errno> {
            self.kills += 1;
            if self.kills > self.refusals { Ok(()) } else { Err(Errno::PERM) }
        }

        fn pause(&mut self) {}
    }

    #[test]
    fn a_failing_kill_is_tried_three_times() {
        for (refusals, clean) in [(2, true), (3, false)] {
            let mut child = Stubborn { refusals, kills: 0, observer: Ok(false) };
            assert_eq!((reclaim(&mut child), child.kills), (clean, 3));
        }
    }

    #[test]
    fn a_broken_observer_proves_nothing() {
        assert!(!reclaim(&mut Stubborn { refusals: 0, kills: 0, observer: Err(Errno::INVAL) }));
    }
}
