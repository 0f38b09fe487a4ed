//! The terminal and the pipes that a command writes to.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::exec::Wiring;
use crate::exec::job::{TERMINAL_COLUMNS, TERMINAL_ROWS};

pub(in crate::exec) struct Outputs {
    /// The end from which stderr is read, and stdout too unless that has its own.
    pub(in crate::exec) shared_reader: OwnedFd,
    pub(in crate::exec) stdout_reader: Option<OwnedFd>,
    pub(in crate::exec) stdout: OwnedFd,
    pub(in crate::exec) stderr: OwnedFd,
}

impl Outputs {
    pub(in crate::exec) fn open(wiring: Wiring) -> io::Result<Self> {
        let (shared_reader, stderr) = if wiring.has_terminal() { open_terminal()? } else { open_pipe()? };
        let (stdout_reader, stdout) = wiring.has_own_stdout().then(open_pipe).transpose()?.unzip();
        let stdout = stdout.map_or_else(|| stderr.try_clone(), Ok)?;
        Ok(Self { shared_reader, stdout_reader, stdout, stderr })
    }
}

pub(in crate::exec) fn open_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

/// Opens a raw terminal: the end to read, and the end for the child.
fn open_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let master = open_master()?;
    grantpt(&master)?;
    unlockpt(&master)?;
    let name = ptsname(&master, Vec::new())?;
    let slave = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    tcsetwinsize(
        &slave,
        Winsize { ws_row: TERMINAL_ROWS, ws_col: TERMINAL_COLUMNS, ws_xpixel: 0, ws_ypixel: 0 },
    )?;
    let mut modes = tcgetattr(&slave)?;
    modes.make_raw();
    tcsetattr(&slave, OptionalActions::Now, &modes)?;
    Ok((master, slave))
}

#[cfg(target_os = "linux")]
fn open_master() -> io::Result<OwnedFd> {
    Ok(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?)
}

/// There is no flag for this here, but the caller is a shim that starts nothing meanwhile.
#[cfg(target_os = "macos")]
fn open_master() -> io::Result<OwnedFd> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC)?;
    Ok(master)
}
