//! Finding this process's descendants.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use crate::exec::unix::signals::Member;

/// Each level holds a descriptor. Reclaiming does not walk, so it has no such bound.
const MAX_DEPTH: usize = 256;

/// A descendant, pinned by a pidfd so that a signal cannot reach a reused pid.
pub(super) struct Descendant {
    pid: Pid,
    handle: OwnedFd,
    session: i32,
}

impl Member for Descendant {
    fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    fn session(&self) -> i32 {
        self.session
    }

    fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.handle, signal);
    }
}

impl Descendant {
    fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
}

/// Resident memory that no file backs.
pub(super) fn private_bytes(pid: i32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kib = status.lines().filter_map(|line| {
        let value = line.strip_prefix("RssAnon:").or_else(|| line.strip_prefix("VmSwap:"))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    });
    kib.sum::<u64>() * 1024
}

/// Visits every descendant, parents first.
pub(super) fn walk(mut visit: impl FnMut(&Descendant)) {
    walk_below(None, 0, &mut visit);
}

fn walk_below(parent: Option<&Descendant>, depth: usize, visit: &mut dyn FnMut(&Descendant)) {
    let parent_pid = parent.map_or_else(getpid, |parent| parent.pid);
    for pid in children(parent_pid) {
        let Ok(handle) = pidfd_open(pid, PidfdFlags::empty()) else { continue };
        // Checked after the pidfd is open: only then is the pid known to be the child that was listed.
        let Some((its_parent, session)) = parent_and_session(pid) else { continue };
        if its_parent != parent_pid.as_raw_pid() || parent.is_some_and(Descendant::has_exited) {
            continue;
        }
        let child = Descendant { pid, handle, session };
        visit(&child);
        if depth < MAX_DEPTH {
            walk_below(Some(&child), depth + 1, visit);
        }
    }
}

pub(super) fn children(parent: Pid) -> Vec<Pid> {
    if Path::new("/proc/thread-self/children").exists() {
        listed_children(parent)
    } else {
        scanned_children(parent)
    }
}

fn listed_children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().filter_map(parse_pid).collect()
}

/// For kernels built without the `children` file.
fn scanned_children(parent: Pid) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| parse_pid(entry.file_name().to_str()?))
        .filter(|&pid| {
            parent_and_session(pid).is_some_and(|(its_parent, _)| its_parent == parent.as_raw_pid())
        })
        .collect()
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&pid: &i32| pid > 0)?)
}

fn parent_and_session(pid: Pid) -> Option<(i32, i32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name in parentheses may hold any byte, a parenthesis included.
    let after_name = str::from_utf8(&stat[memchr::memrchr(b')', &stat)? + 1..]).ok()?;
    let mut fields = after_name.split_whitespace();
    Some((fields.nth(1)?.parse().ok()?, fields.nth(1)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn both_ways_of_listing_find_a_child() {
        let mut child = Command::new("/bin/cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_child(&child);
        assert!(scanned_children(getpid()).contains(&pid));
        assert!(!scanned_children(pid).contains(&pid));
        // The kernel's list may skip an entry while other tests' children come and go.
        assert!((0..100).any(|_| children(getpid()).contains(&pid)));
        child.wait().unwrap();
    }
}
