//! Console events, consoles and standard handles.

use std::fs::File;
use std::os::windows::io::IntoRawHandle;
use std::os::windows::process::CommandExt;
use std::process::{Child, Command};
use std::{env, io, ptr};

use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose, CtrlShutdown};
use windows_sys::Win32::Foundation::{CloseHandle, HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE_PIPE, GetFileType, WriteFile};
use windows_sys::Win32::System::Console::{
    FlushConsoleInputBuffer, FreeConsole, GetConsoleCP, GetStdHandle, STD_ERROR_HANDLE, STD_HANDLE,
    STD_INPUT_HANDLE, STD_OUTPUT_HANDLE, SetStdHandle,
};
use windows_sys::Win32::System::Threading::{CREATE_BREAKAWAY_FROM_JOB, CREATE_NO_WINDOW};

const STDIO: [STD_HANDLE; 3] = [STD_INPUT_HANDLE, STD_OUTPUT_HANDLE, STD_ERROR_HANDLE];

/// Every child inherits every inheritable handle, whatever its own stdio is. One that outlived this process would
/// keep our caller waiting for the end of our output. A child that is to share a stream still gets a copy.
pub fn prepare() {
    for stream in STDIO {
        // SAFETY: neither call takes a pointer, and a missing handle only makes the second fail.
        unsafe { SetHandleInformation(GetStdHandle(stream), HANDLE_FLAG_INHERIT, 0) };
    }
}

pub struct StopSignals {
    interrupt: CtrlC,
    ctrl_break: CtrlBreak,
    close: CtrlClose,
    shutdown: CtrlShutdown,
    is_doomed: bool,
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: windows::ctrl_c()?,
            ctrl_break: windows::ctrl_break()?,
            close: windows::ctrl_close()?,
            shutdown: windows::ctrl_shutdown()?,
            is_doomed: false,
        })
    }

    /// After a close or a shutdown, Windows ends the process within about five seconds. So from then on this returns
    /// at once, and a node that would drain stops and saves its work instead.
    pub async fn next(&mut self) {
        if !self.is_doomed {
            self.is_doomed = tokio::select! {
                _ = self.interrupt.recv() => false,
                _ = self.ctrl_break.recv() => false,
                _ = self.close.recv() => true,
                _ = self.shutdown.recv() => true,
            };
        }
    }
}

/// A console has no background jobs.
pub fn is_in_background() -> bool {
    false
}

pub fn discard_typed_input() {
    // SAFETY: neither call takes a pointer, and a handle that is no console's only makes the second fail.
    unsafe { FlushConsoleInputBuffer(GetStdHandle(STD_INPUT_HANDLE)) };
}

/// Writing nothing to a pipe fails once its reader has gone.
pub fn has_lost_reader() -> bool {
    let mut written = 0;
    // SAFETY: no bytes are read from the buffer, and the call writes one number to `written`.
    unsafe {
        let stdout = GetStdHandle(STD_OUTPUT_HANDLE);
        GetFileType(stdout) == FILE_TYPE_PIPE
            && WriteFile(stdout, [0].as_ptr(), 0, &raw mut written, ptr::null_mut()) == 0
    }
}

pub fn same_program() -> io::Result<Command> {
    env::current_exe().map(Command::new)
}

/// An SSH session keeps its processes in a job, and kills that when it ends. Not every job lets a process leave.
pub fn spawn_to_outlive(command: &mut Command) -> io::Result<Child> {
    command.creation_flags(CREATE_BREAKAWAY_FROM_JOB).spawn().or_else(|_| command.creation_flags(0).spawn())
}

/// The console is left by [`release_stdio`], since it is needed until then.
pub fn leave_session() {}

pub fn release_stdio() -> io::Result<()> {
    for stream in STDIO {
        let nowhere = File::options().read(true).write(true).open("NUL")?.into_raw_handle();
        // SAFETY: the standard library looks each handle up at every use, so nothing keeps the one that is closed.
        unsafe {
            let old = GetStdHandle(stream);
            SetStdHandle(stream, nowhere);
            CloseHandle(old);
        }
    }
    // SAFETY: it takes no arguments. It fails only for a process that has no console to leave.
    unsafe { FreeConsole() };
    Ok(())
}

/// A console program that is started by a process with no console would get a window of its own.
pub fn open_no_window(command: &mut Command) {
    // SAFETY: it takes no arguments.
    if unsafe { GetConsoleCP() } == 0 {
        command.creation_flags(CREATE_NO_WINDOW);
    }
}
