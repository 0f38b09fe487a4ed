//! What Linux and macOS do alike.

pub(super) mod outputs;
pub(super) mod signals;
pub(super) mod sys;

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use nix::sys::signal::SigSet;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, WaitId, WaitIdOptions};

pub(crate) fn is_root() -> bool {
    process::geteuid().is_root()
}

/// Leaves the agent's session and blocks every signal, so that neither a terminal nor a careless
/// kill by name can strand a turn's processes.
pub(super) fn leave_agent() -> io::Result<()> {
    process::setsid()?;
    Ok(SigSet::all().thread_block()?)
}

/// This does not reap the child, so its pid stays ours.
pub(super) fn has_exited(child: Pid) -> Result<bool, Errno> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = retry_on_intr(|| process::waitid(WaitId::Pid(child), options))?;
    // macOS also reports a child that has only been stopped.
    Ok(status.is_some_and(|status| status.exited() || status.killed() || status.dumped()))
}

/// Never follows a link, and never waits for a FIFO's writer.
pub(super) fn open_unfollowed(path: &Path) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).ok().map(File::from)
}

/// What tells the regular file at `path` from every other. `None` for anything else, a link included.
pub(super) fn identity_at(path: &Path) -> Option<(u64, u64)> {
    identity(fs::symlink_metadata(path))
}

pub(super) fn identity_of(file: &File) -> Option<(u64, u64)> {
    identity(file.metadata())
}

fn identity(about: io::Result<Metadata>) -> Option<(u64, u64)> {
    about.ok().filter(Metadata::is_file).map(|about| (about.dev(), about.ino()))
}
