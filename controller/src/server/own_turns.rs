//! Telling this process's own turns from the user's commands, on the socket of a local run.

use std::fs;

use remuda_common::limits::SHIM_NAME;

/// A longer line of parents is taken for a turn's attempt to hide.
const MAX_ANCESTORS: usize = 1024;

/// Whether `pid` runs under a shim that this process started. A shim adopts its turn's orphans, so a turn cannot
/// leave that line.
pub(super) fn is_own_turn(mut pid: i32) -> bool {
    let mut is_under_shim = false;
    for _ in 0..MAX_ANCESTORS {
        if u32::try_from(pid) == Ok(std::process::id()) {
            return is_under_shim;
        } else if pid <= 1 {
            return false;
        }
        // A process that has gone may have left its connection to a child.
        let Some((name, parent)) = name_and_parent(pid) else { return true };
        is_under_shim |= name == SHIM_NAME.as_bytes();
        if parent == 0 || name_and_parent(parent).is_some() {
            pid = parent;
        } else if name_and_parent(pid).is_some_and(|(_, same)| same == parent) {
            // The parent has not ended, so it is another user's, which `/proc` can be set to hide.
            return false;
        }
    }
    true
}

fn name_and_parent(pid: i32) -> Option<(Vec<u8>, i32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, which is in parentheses, may hold any byte.
    let start = stat.iter().position(|&byte| byte == b'(')? + 1;
    let end = stat.iter().rposition(|&byte| byte == b')')?;
    let parent = str::from_utf8(&stat[end + 1..]).ok()?.split_whitespace().nth(1)?.parse().ok()?;
    Some((stat[start..end].to_owned(), parent))
}
