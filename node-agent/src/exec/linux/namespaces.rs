//! Making namespaces, with no privileges. Every function here needs a process with one thread.
//!
//! A sandbox's shim enters its user, network and IPC namespaces, and its children enter the PID namespace. The shim
//! keeps the host's mounts and pids, so it watches and kills a sandboxed command as it does any other.

use std::net::{SocketAddr, TcpListener};
use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Signal, WaitOptions};
use rustix::thread::{self, CapabilitySet};

use super::{forker, sys};

/// With any of these, root could take a cover off, or go round it through another process.
const REVEALING: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::PERFMON)
    .union(CapabilitySet::DAC_READ_SEARCH);

/// Enters a sandbox's namespaces, but for that of its mounts, and listens at `addresses` on its loopback.
pub(super) fn enter_sandbox(addresses: &[SocketAddr]) -> io::Result<Vec<TcpListener>> {
    unshare_as_same_user(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
    sys::bring_loopback_up().map_err(|error| failed("bring up a loopback interface", error))?;
    // Before there is anything to listen on, so that it inherits nothing of the kind.
    start_init().map_err(|error| failed("start a PID namespace", error))?;
    let listen =
        |address| TcpListener::bind(address).map_err(|error| failed(&format!("listen on {address}"), error));
    addresses.iter().map(listen).collect()
}

/// Only root can do this without `new_user_namespace`.
pub(super) fn unshare_mounts(new_user_namespace: bool) -> io::Result<()> {
    if new_user_namespace {
        unshare_as_same_user(CloneFlags::CLONE_NEWNS)
    } else {
        unshare(CloneFlags::CLONE_NEWNS).map_err(|error| failed("make a mount namespace", error))
    }
}

/// Makes a user namespace in which this user and group are themselves, and which owns the namespaces of `others`.
fn unshare_as_same_user(others: CloneFlags) -> io::Result<()> {
    let user = process::geteuid().as_raw();
    let group = process::getegid().as_raw();
    unshare(CloneFlags::CLONE_NEWUSER | others).map_err(|error| failed("make a user namespace", error))?;
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
        .map_err(|error| failed("use a user namespace", error))
}

fn failed(action: &str, error: impl Into<io::Error>) -> io::Error {
    io::Error::other(format!("cannot {action}: {}", error.into()))
}

/// Starts the first process of the PID namespace, which only reaps orphans. When it dies, as it does with the shim,
/// the kernel kills all the others. The command cannot take that place, since the first process ignores signals.
fn start_init() -> io::Result<()> {
    let shim = forker::own_handle().ok_or(Errno::NOSYS)?;
    sys::fork(|| {
        let reap = || -> io::Result<()> {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // It still has the host's files in sight, which `/proc/1/root` must not show.
            process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            let exits = forker::detach()?;
            loop {
                while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {}
                // The shim may have died before the signal was asked for.
                let mut fds = [PollFd::new(&shim, PollFlags::IN), PollFd::new(&exits, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                if !fds[0].revents().is_empty() {
                    return Ok(());
                }
                exits.read_signal()?;
            }
        };
        i32::from(reap().is_err())
    })
}

/// Keeps the program that this process is about to run from having the capabilities that could undo its mounts.
/// In a user namespace it gets none at all.
pub(super) fn drop_capabilities(has_user_namespace: bool) -> io::Result<()> {
    let dropped = if has_user_namespace { CapabilitySet::from_bits_retain(u64::MAX) } else { REVEALING };
    let each = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in each.filter(|&capability| dropped.contains(capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel has no such capability.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    let mut sets = thread::capabilities(None)?;
    sets.inheritable -= dropped;
    thread::set_capabilities(None, sets)?;
    Ok(thread::set_no_new_privs(true)?)
}
