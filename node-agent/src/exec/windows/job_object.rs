//! A job object. Every process that a member starts is a member, and none may break away.

use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::{io, ptr};

use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, IsProcessInJob, JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION,
    JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, JOBOBJECT_BASIC_ACCOUNTING_INFORMATION,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JOBOBJECTINFOCLASS, JobObjectBasicAccountingInformation,
    JobObjectBasicProcessIdList, JobObjectExtendedLimitInformation, QueryInformationJobObject,
    SetInformationJobObject, TerminateJobObject,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::Threading::{
    GetProcessIdOfThread, OpenProcess, OpenThread, PROCESS_QUERY_INFORMATION, ResumeThread, SuspendThread,
    THREAD_QUERY_LIMITED_INFORMATION, THREAD_SUSPEND_RESUME,
};

use super::{check, owned};

/// Freezing and measuring stop at this many members. Killing has no such bound.
const MAX_LISTED: usize = 4096;

/// `JOBOBJECT_BASIC_PROCESS_ID_LIST`, with room for its ids.
#[repr(C)]
struct IdList {
    _assigned: u32,
    listed: u32,
    ids: [usize; MAX_LISTED],
}

/// Closing it, as the death of its holder does, kills every member.
pub(super) struct JobObject(OwnedHandle);

/// A thread that stays suspended until this is dropped.
pub(super) struct Suspended(OwnedHandle);

impl Drop for Suspended {
    fn drop(&mut self) {
        // SAFETY: the handle is open.
        unsafe { ResumeThread(self.0.as_raw_handle()) };
    }
}

impl JobObject {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: null asks for no name and the default security, and the handle is new.
        let job = unsafe { owned(CreateJobObjectW(ptr::null(), ptr::null())) }?;
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        // Without the second, a member that crashes would wait behind a dialog.
        limits.BasicLimitInformation.LimitFlags =
            JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
        let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        // SAFETY: the handle is open, and `limits` is the struct of that class.
        check(unsafe {
            SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size)
        })?;
        Ok(Self(job))
    }

    pub(super) fn add(&self, process: &OwnedHandle) -> io::Result<()> {
        // SAFETY: both handles are open.
        check(unsafe { AssignProcessToJobObject(self.0.as_raw_handle(), process.as_raw_handle()) })
    }

    /// It does not wait for the members to go.
    pub(super) fn kill(&self, exit_code: u32) -> io::Result<()> {
        // SAFETY: the handle is open.
        check(unsafe { TerminateJobObject(self.0.as_raw_handle(), exit_code) })
    }

    pub(super) fn is_empty(&self) -> io::Result<bool> {
        let mut totals = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION::default();
        self.query(JobObjectBasicAccountingInformation, &mut totals)?;
        Ok(totals.ActiveProcesses == 0)
    }

    /// The memory that the members have committed.
    pub(super) fn private_bytes(&self) -> u64 {
        let committed = |(_, process): (u32, OwnedHandle)| {
            let mut counters = PROCESS_MEMORY_COUNTERS::default();
            // SAFETY: the handle is open, and the call writes at most the given number of bytes to `counters`.
            unsafe {
                K32GetProcessMemoryInfo(
                    process.as_raw_handle(),
                    &raw mut counters,
                    size_of_val(&counters) as u32,
                )
            };
            counters.PagefileUsage as u64
        };
        self.members().into_iter().map(committed).sum()
    }

    /// Windows documents a way to suspend a thread, and none for a process or a job.
    pub(super) fn suspend(&self) -> Vec<Suspended> {
        let members = self.members();
        let is_member = |pid: u32| members.iter().any(|&(member, _)| member == pid);
        let suspend = |id: u32| {
            // SAFETY: the handle is new, and stays open for the other two calls.
            unsafe {
                let thread =
                    owned(OpenThread(THREAD_SUSPEND_RESUME | THREAD_QUERY_LIMITED_INFORMATION, 0, id))
                        .ok()?;
                // Asked again now that it is open, since its id may have gone to a stranger's thread.
                let is_ours = is_member(GetProcessIdOfThread(thread.as_raw_handle()));
                (is_ours && SuspendThread(thread.as_raw_handle()) != u32::MAX).then(|| Suspended(thread))
            }
        };
        let own = all_threads().into_iter().filter(|thread| is_member(thread.th32OwnerProcessID));
        own.filter_map(|thread| suspend(thread.th32ThreadID)).collect()
    }

    /// Each member's id, with a handle that keeps the id from being reused.
    fn members(&self) -> Vec<(u32, OwnedHandle)> {
        let mut list = IdList { _assigned: 0, listed: 0, ids: [0; MAX_LISTED] };
        // With more members than there is room for, it fails and still fills the list.
        let _ = self.query(JobObjectBasicProcessIdList, &mut list);
        let open = |&id: &usize| {
            let (id, mut is_member) = (id as u32, 0);
            // SAFETY: the first handle is new, and the second call writes one number to `is_member`.
            unsafe {
                let process = owned(OpenProcess(PROCESS_QUERY_INFORMATION, 0, id)).ok()?;
                IsProcessInJob(process.as_raw_handle(), self.0.as_raw_handle(), &raw mut is_member);
                (is_member != 0).then_some((id, process))
            }
        };
        list.ids.iter().take(list.listed as usize).filter_map(open).collect()
    }

    /// `T` must be the struct of numbers that belongs to `class`.
    fn query<T>(&self, class: JOBOBJECTINFOCLASS, answer: &mut T) -> io::Result<()> {
        let (answer, size) = (ptr::from_mut(answer).cast(), size_of::<T>() as u32);
        // SAFETY: the handle is open, and the call writes at most `size` bytes to `answer`.
        check(unsafe {
            QueryInformationJobObject(self.0.as_raw_handle(), class, answer, size, ptr::null_mut())
        })
    }
}

fn all_threads() -> Vec<THREADENTRY32> {
    let mut threads = Vec::new();
    let mut entry = THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..THREADENTRY32::default() };
    // SAFETY: the handle is new, and the other calls write at most `dwSize` bytes to `entry`.
    unsafe {
        let Ok(snapshot) = owned(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0)) else { return threads };
        let mut has_entry = Thread32First(snapshot.as_raw_handle(), &raw mut entry);
        while has_entry != 0 {
            threads.push(entry);
            has_entry = Thread32Next(snapshot.as_raw_handle(), &raw mut entry);
        }
    }
    threads
}
