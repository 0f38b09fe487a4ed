//! Linux's process table in the terms of macOS's, so that the tests can run [`tracking`](crate::exec::tracking) on
//! real processes.

use std::os::fd::OwnedFd;
use std::{fs, io};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::descendants;
use crate::exec::tracking::{Identity, Listed, ProcessTable};

#[derive(Default)]
pub(super) struct Proc;

impl ProcessTable for Proc {
    type Token = OwnedFd;

    fn pids(&self) -> io::Result<Vec<i32>> {
        Ok(fs::read_dir("/proc")?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect())
    }

    fn describe(&self, pid: i32) -> Option<Listed> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        if ["Z", "X"].contains(&fields[0]) {
            return None;
        }
        let identity = Identity { birth: fields[19].parse().ok()?, pid };
        Some(Listed { identity, parent: fields[1].parse().ok()?, session: fields[3].parse().ok()? })
    }

    fn token(&self, pid: i32) -> Option<OwnedFd> {
        pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()
    }

    fn signal(&self, token: OwnedFd, signal: Signal) -> rustix::io::Result<()> {
        pidfd_send_signal(token, signal)
    }

    fn private_bytes(&self, pid: i32) -> u64 {
        descendants::private_bytes(pid)
    }
}
