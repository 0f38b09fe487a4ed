//! Linux's unsafe calls.

#![allow(unsafe_code)]

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::libc;
use rustix::mount::MountAttrFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same until that is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Runs `child` in a copy of this process, which exits with its result. This process must have one thread,
/// as the spawner, a shim and a trial do.
pub(super) fn fork(child: impl FnOnce() -> i32) -> io::Result<()> {
    // SAFETY: the caller has one thread, so no lock is held across the fork and the child may do anything.
    if unsafe { nix::unistd::fork() }?.is_child() {
        // A panic must not unwind into the caller's own code.
        let code = catch_unwind(AssertUnwindSafe(child)).unwrap_or(1);
        // SAFETY: it takes no pointers, and the child has no buffers to flush.
        unsafe { libc::_exit(code) }
    }
    Ok(())
}

/// Closes all but stdio. Only the spawner may call this, before it opens anything. Whatever the
/// agent holds without close-on-exec would otherwise reach every turn.
pub(super) fn close_inherited_descriptors() {
    // SAFETY: nothing in this process owns a descriptor above 2 yet, and the call takes no pointers.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } != 0 {
        crate::exec::unix::sys::close_listed_descriptors("/proc/self/fd");
    }
}

/// Which of the mounts in a tree are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    Top,
    All,
}

/// Adds `restrictions` to a mount; see mount_setattr(2), which no crate in use wraps.
pub(super) fn restrict_mount(
    mount: BorrowedFd<'_>,
    restrictions: MountAttrFlags,
    depth: Depth,
) -> io::Result<()> {
    // The fields of `struct mount_attr`: what to set, what to clear, a propagation and a user namespace.
    let attributes: [u64; 4] = [restrictions.bits().into(), 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | if depth == Depth::All { libc::AT_RECURSIVE } else { 0 };
    let size = size_of_val(&attributes);
    // SAFETY: the path ends in a NUL, `size` is that of `attributes`, and the kernel only reads them during the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            attributes.as_ptr(),
            size,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A new network namespace has a loopback interface, but it is down; see netdevice(7).
pub(super) fn bring_loopback_up() -> io::Result<()> {
    let socket =
        rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: `ifreq` holds only integers and a raw pointer, for all of which zero is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: this ioctl reads one `ifreq`, which outlives the call.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Gives a variable a new copy of its value, and wipes the one that the process started with. Call it only while
/// the process has one thread, and before anything has set that variable.
pub(super) fn move_variable_to_heap(name: &OsStr, value: &OsStr) {
    let Ok(c_name) = CString::new(name.as_encoded_bytes()) else { return };
    // SAFETY: no other thread can be using the environment. The first value is in writable memory that the kernel
    // gave the process, which is never freed, and the environment no longer points to it when it is wiped.
    unsafe {
        let first = libc::getenv(c_name.as_ptr());
        std::env::set_var(name, value);
        if !first.is_null() && libc::getenv(c_name.as_ptr()) != first {
            first.write_bytes(0, libc::strlen(first));
        }
    }
}

/// The test harness owns `main`, so the test binary becomes the spawner just before it.
// SAFETY: `.init_array` holds pointers to functions of this type, and `enter` needs no runtime.
#[cfg(test)]
#[used]
#[unsafe(link_section = ".init_array")]
static ENTER_SHIM: extern "C" fn() = {
    extern "C" fn enter() {
        crate::exec::enter_shim();
    }
    enter
};
