//! Running processes on Windows: a [`relay`] shim that holds its turn in a job object.
//!
//! The shim starts a [`launcher`] in the job and on a [`console`] of its own, and the launcher starts the command.
//! [`job_tree`] is the shim's hold on them all.

#![allow(unsafe_code)]

mod console;
pub(super) mod files;
mod job_object;
mod job_tree;
mod launcher;
mod spawn;

use std::os::windows::io::{FromRawHandle, OwnedHandle};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::SystemInformation::GetTickCount64;
use windows_sys::Win32::System::Threading::DETACHED_PROCESS;
use windows_sys::core::BOOL;

pub(super) use super::relay::Host;
use super::{Containment, UnsupportedPlatform, relay};

pub(crate) fn own_executable() -> io::Result<PathBuf> {
    env::current_exe()
}

pub(super) fn enter_shim() {
    launcher::enter();
    if relay::is_shim() {
        // Its pipes to the agent must not reach the command.
        remuda_system::process::prepare();
        relay::serve_and_exit(job_tree::start);
    }
}

/// With no console, a shim is beyond the reach of Ctrl-C and of a closed window.
pub(super) fn prepare_shim(command: &mut tokio::process::Command) {
    command.creation_flags(DETACHED_PROCESS);
    command.envs(env::var_os("SYSTEMROOT").map(|folder| ("SYSTEMROOT", folder)));
}

/// Windows documents no such id.
pub(crate) fn boot_id() -> Option<&'static str> {
    None
}

/// Time since boot. It runs on through a sleep, as a lease must.
pub(crate) fn uptime() -> Duration {
    // SAFETY: it takes no arguments.
    Duration::from_millis(unsafe { GetTickCount64() })
}

/// No CLI refuses an administrator, as some refuse root.
pub(crate) fn is_root() -> bool {
    false
}

/// Nothing is done, so a process of the same user can read this one's memory.
pub(crate) fn hide_own_memory() -> io::Result<()> {
    Ok(())
}

pub(super) fn containment() -> Result<Containment, UnsupportedPlatform> {
    Ok(Containment::with_only("job_object"))
}

fn check(succeeded: BOOL) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
///
/// `handle` must be the result of a call that gives a new handle, or one of the two values that mean failure.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the caller vouches that the handle is open, and that nothing else owns it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}
