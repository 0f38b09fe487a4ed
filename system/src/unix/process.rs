//! Signals, sessions and terminals.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{env, io, mem, ptr};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::termios::{FlushArg, tcflush};
use nix::{libc, unistd};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Enough for every connection and turn of a large fleet.
const OPEN_FILES: u64 = 65_536;

/// Call it early in `main`.
pub fn prepare() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If this fails, the lower limit only means fewer connections and turns at once.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_FILES.min(hard)), hard);
    }
}

/// The signals that ask a program to stop.
pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
    /// `None` when hang-ups are ignored, as under nohup.
    hangup: Option<Signal>,
}

impl StopSignals {
    /// From here on, these signals no longer end the process by themselves.
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!ignores_hangup()).then(|| signal(SignalKind::hangup())).transpose()?,
        })
    }

    /// Cancel safe.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            Some(()) = async { self.hangup.as_mut()?.recv().await } => {}
        }
    }
}

#[allow(unsafe_code)]
fn ignores_hangup() -> bool {
    // SAFETY: zero is a valid value for each field of `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGHUP, ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether this is a shell's background job, which would be stopped if it read the terminal.
pub fn is_in_background() -> bool {
    unistd::tcgetpgrp(io::stdin()).is_ok_and(|front| front != unistd::getpgrp())
}

pub fn discard_typed_input() {
    let _ = tcflush(io::stdin(), FlushArg::TCIFLUSH);
}

/// Whether stdout is a pipe that nobody reads any more, as after `| head`.
pub fn has_lost_reader() -> bool {
    let stdout = io::stdout();
    // macOS reports nothing at all about a descriptor for which no event is asked.
    let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::POLLOUT)];
    let gone = PollFlags::POLLERR | PollFlags::POLLHUP;
    poll(&mut watched, PollTimeout::ZERO).is_ok()
        && watched[0].revents().is_some_and(|events| events.intersects(gone))
}

/// A command that runs this program again, under the name that it was called by.
pub fn same_program() -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg0(env::args_os().next().unwrap_or_default());
    Ok(command)
}

/// Starts a process that is to go on after this one. It must call [`leave_session`].
pub fn spawn_to_outlive(command: &mut Command) -> io::Result<Child> {
    command.spawn()
}

/// Puts this process beyond its terminal's signals.
pub fn leave_session() {
    // It fails only for a group's leader, which a fresh child is not.
    let _ = unistd::setsid();
}

/// Closes stdin, stdout and stderr, so that whoever waits for them to close can go on.
pub fn release_stdio() -> io::Result<()> {
    let nowhere = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&nowhere)?;
    unistd::dup2_stderr(&nowhere)?;
    Ok(unistd::dup2_stdout(&nowhere)?)
}

/// Only Windows opens one for a command.
pub fn open_no_window(_: &mut Command) {}
