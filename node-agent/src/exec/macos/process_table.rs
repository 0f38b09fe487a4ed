//! Every call that is particular to macOS. What each does is as in XNU's `bsd/kern/proc_info.c` and
//! `libsyscall/wrappers/libproc/libproc.c`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::process::{self, Command, Stdio};
use std::sync::LazyLock;
use std::{io, mem, ptr};

use nix::libc;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, getsid};

use crate::exec::tracking::{Identity, Listed, ProcessTable};

/// `PROC_PIDT_SHORTBSDINFO` and `PROC_PIDUNIQIDENTIFIERINFO`. Both may be asked about any user's process.
const SHORT_INFO: c_int = 13;
const UNIQUE_INFO: c_int = 17;
/// No pid is as large, so a list with this much room is never cut short.
const MAX_PIDS: usize = 100_000;

/// `struct proc_bsdshortinfo`.
#[derive(Default)]
#[repr(C)]
struct ShortInfo {
    _pid: u32,
    parent: u32,
    _rest: [u32; 14],
}

/// `struct proc_uniqidentifierinfo`.
#[derive(Default)]
#[repr(C)]
struct UniqueInfo {
    _program_uuid: [u8; 16],
    /// Counts up from boot, is never reused, and stays across an exec.
    unique_id: u64,
    _parent_unique_id: u64,
    /// Changes with each fork and each exec.
    pid_version: u32,
    _rest: [u32; 5],
}

const _: () = assert!(size_of::<ShortInfo>() == 64 && size_of::<UniqueInfo>() == 56);

/// `audit_token_t`. To find a process, the kernel reads only its pid and the pid's version.
#[repr(C)]
pub(super) struct AuditToken([u32; 8]);

type SignalByToken = unsafe extern "C" fn(*mut AuditToken, c_int) -> c_int;

/// It is looked up when needed, so that the client and the controller start on a macOS that lacks it.
static SIGNAL_BY_TOKEN: LazyLock<Option<SignalByToken>> = LazyLock::new(|| {
    // SAFETY: the name ends in a NUL, and `libproc.h` declares the function with this type. Null becomes `None`.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"proc_signal_with_audittoken".as_ptr());
        mem::transmute::<*mut c_void, Option<SignalByToken>>(address)
    }
});

pub(super) fn can_signal_safely() -> bool {
    SIGNAL_BY_TOKEN.is_some()
}

#[derive(Default)]
pub(super) struct Libproc;

impl ProcessTable for Libproc {
    type Token = AuditToken;

    fn pids(&self) -> io::Result<Vec<i32>> {
        let mut pids = vec![0; MAX_PIDS];
        // SAFETY: the call writes at most the given number of bytes to `pids`.
        let count = unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), size_of_val(&*pids) as c_int) };
        if count <= 0 {
            return Err(io::Error::last_os_error());
        }
        pids.truncate(count as usize);
        Ok(pids)
    }

    fn describe(&self, pid: i32) -> Option<Listed> {
        // The kernel's own entry has the pid 0, which to `getsid` would mean the caller.
        let checked = Pid::from_raw(pid.max(0))?;
        let birth = || Some(info::<UniqueInfo>(pid, UNIQUE_INFO)?.unique_id);
        let identity = Identity { birth: birth()?, pid };
        let parent = info::<ShortInfo>(pid, SHORT_INFO)?.parent.cast_signed();
        let session = getsid(Some(checked)).ok()?.as_raw_pid();
        // Only if the pid has stayed with one process are the three answers about the same one.
        (birth()? == identity.birth).then_some(Listed { identity, parent, session })
    }

    fn token(&self, pid: i32) -> Option<AuditToken> {
        let version = info::<UniqueInfo>(pid, UNIQUE_INFO)?.pid_version;
        Some(AuditToken([0, 0, 0, 0, 0, pid.cast_unsigned(), 0, version]))
    }

    fn signal(&self, mut token: AuditToken, signal: Signal) -> Result<(), Errno> {
        let send = SIGNAL_BY_TOKEN.ok_or(Errno::NOSYS)?;
        // SAFETY: the call only reads the token. It gives an error's number, and not -1.
        match unsafe { send(&raw mut token, signal.as_raw()) } {
            0 => Ok(()),
            number => Err(Errno::from_raw_os_error(number)),
        }
    }

    fn private_bytes(&self, pid: i32) -> u64 {
        // SAFETY: the struct holds only numbers, for which zero is valid, and is the one that this version fills.
        unsafe {
            let mut usage: libc::rusage_info_v0 = mem::zeroed();
            libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V0, (&raw mut usage).cast());
            usage.ri_phys_footprint
        }
    }

    fn keep_awake(&self) {
        // It exits when this process does. It is in the shim's session, and so no member of the turn.
        let mut caffeinate = Command::new("/usr/bin/caffeinate");
        caffeinate.args(["-i", "-w", &process::id().to_string()]).current_dir("/");
        let _ = caffeinate.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
    }
}

/// `None` if the process has exited. `T` must be the struct of numbers that `flavor` fills.
fn info<T: Default>(pid: i32, flavor: c_int) -> Option<T> {
    let (mut answer, size) = (T::default(), size_of::<T>() as c_int);
    // SAFETY: the call writes at most `size` bytes to `answer`, and any bytes are valid there.
    let written = unsafe { libc::proc_pidinfo(pid, flavor, 0, (&raw mut answer).cast(), size) };
    (written == size).then_some(answer)
}

pub(super) fn boot_session() -> Option<String> {
    let mut text = [0_u8; 64];
    let mut size = text.len();
    let name = c"kern.bootsessionuuid";
    // SAFETY: the name ends in a NUL, and the call writes at most `size` bytes to `text`.
    let status = unsafe {
        libc::sysctlbyname(name.as_ptr(), text.as_mut_ptr().cast(), &raw mut size, ptr::null_mut(), 0)
    };
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?;
    (status == 0 && !text.is_empty()).then(|| text.to_owned())
}
