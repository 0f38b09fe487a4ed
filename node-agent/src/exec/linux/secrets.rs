//! Keeping the node's API keys from the processes that it starts, which run as the same user.

use std::{env, fs, io};

use remuda_common::variables::names_a_credential;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::sys;

/// Takes this process's keys out of `/proc/PID/environ`, which shows the environment that it started with. They
/// stay in the environment itself. It does nothing once a second thread has started.
pub(super) fn hide_keys_from_proc() {
    let keys: Vec<_> =
        env::vars_os().filter(|(name, _)| name.to_str().is_some_and(names_a_credential)).collect();
    if !keys.is_empty() && fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        keys.iter().for_each(|(name, value)| sys::move_variable_to_heap(name, value));
    }
}

/// Stops other processes of the same user from reading this one's memory, unless that user is root.
pub(crate) fn hide_own_memory() -> io::Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
