//! Running processes on macOS: a [`relay`](super::relay) shim that holds its turn by [`tracking`].

mod process_table;

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, io};

use nix::time::{ClockId, clock_gettime};

pub(super) use super::relay::Host;
pub(crate) use super::unix::is_root;
use super::{Containment, UnsupportedPlatform, tracking};

pub(crate) fn own_executable() -> io::Result<PathBuf> {
    env::current_exe()
}

pub(super) fn enter_shim() {
    tracking::enter_shim::<process_table::Libproc>();
}

/// It differs after each start of the machine. `None` if the system does not say.
pub(crate) fn boot_id() -> Option<&'static str> {
    static ID: LazyLock<Option<String>> = LazyLock::new(process_table::boot_session);
    ID.as_deref()
}

/// Time since boot. Unlike `Instant` it runs on through a sleep, as a lease must.
pub(crate) fn uptime() -> Duration {
    clock_gettime(ClockId::from_raw(nix::libc::CLOCK_MONOTONIC_RAW)).map(Duration::from).unwrap_or_default()
}

/// macOS lets no process read another's memory unless a debugger has been authorised.
pub(crate) fn hide_own_memory() -> io::Result<()> {
    Ok(())
}

pub(super) fn containment() -> Result<Containment, UnsupportedPlatform> {
    if process_table::can_signal_safely() {
        Ok(tracking::containment())
    } else {
        Err(UnsupportedPlatform("its macOS cannot signal a process by audit token; use macOS 14.2 or later"))
    }
}
