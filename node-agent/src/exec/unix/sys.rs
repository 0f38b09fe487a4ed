//! The unsafe calls that Linux and macOS share.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use nix::libc;

/// Runs `prepare` between fork and exec. Only a shim may call this, and only while it has one thread.
pub(in crate::exec) fn before_exec(
    command: &mut Command,
    prepare: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: the shim has one thread, so no lock is held across the fork and the child may allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Closes every descriptor that `folder` lists, but for stdio. Only a process that has opened nothing may call this.
pub(in crate::exec) fn close_listed_descriptors(folder: &str) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let open: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: nothing in this process owns it. The listing's own is already closed, which only gives EBADF.
        unsafe { libc::close(fd) };
    }
}
