//! A process that does nothing but fork, and handles on its children.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io};

use nix::sys::signal::{SigSet, Signal as Masked};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, PidfdFlags, Signal, WaitOptions};

use super::sys;

pub(super) struct Forker {
    exits: SignalFd,
}

impl Forker {
    /// Gives this process `name`. It must have one thread, and start no other.
    pub(super) fn new(name: &str) -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() != 1 {
            return Err(io::Error::other("a process with threads cannot safely fork"));
        }
        nix::sys::prctl::set_name(&CString::new(name)?)?;
        Ok(Self { exits: detach()? })
    }

    /// Runs `child` in a process of its own, which then exits.
    pub(super) fn fork(&self, child: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        sys::fork(|| i32::from(child().is_err()))
    }

    pub(super) fn reap_until_readable(&self, source: impl AsFd) -> io::Result<()> {
        loop {
            let mut fds = [PollFd::new(&source, PollFlags::IN), PollFd::new(&self.exits, PollFlags::IN)];
            retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[1].revents().is_empty() {
                self.exits.read_signal()?;
                while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
            }
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
        }
    }
}

/// Leaves the agent's session and signals behind. What it returns is readable when a child has exited.
pub(super) fn detach() -> io::Result<SignalFd> {
    crate::exec::unix::leave_agent()?;
    Ok(SignalFd::with_flags(&SigSet::from(Masked::SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// A pidfd for this process, with which one that is not its parent can safely kill it.
pub(super) fn own_handle() -> Option<OwnedFd> {
    process::pidfd_open(process::getpid(), PidfdFlags::empty()).ok()
}

pub(super) fn kill(handle: &OwnedFd) {
    // This fails only if it has already gone.
    let _ = process::pidfd_send_signal(handle, Signal::KILL);
}
