//! Console events, consoles and standard handles.

use std::fs::File;
use std::os::windows::io::IntoRawHandle;
use std::os::windows::process::CommandExt;
use std::process::Command;
use std::{env, io, ptr};

use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose, CtrlShutdown};
use windows_sys::Win32::Foundation::{CloseHandle, HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE_PIPE, GetFileType, WriteFile};
use windows_sys::Win32::System::Console::{
    FlushConsoleInputBuffer, FreeConsole, GetConsoleCP, GetStdHandle, STD_ERROR_HANDLE, STD_HANDLE,
    STD_INPUT_HANDLE, STD_OUTPUT_HANDLE, SetStdHandle,
};
use windows_sys::Win32::System::Threading::CREATE_NO_WINDOW;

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
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: windows::ctrl_c()?,
            ctrl_break: windows::ctrl_break()?,
            close: windows::ctrl_close()?,
            shutdown: windows::ctrl_shutdown()?,
        })
    }

    /// After a close or a shutdown, Windows ends the process within about five seconds.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.ctrl_break.recv() => {}
            _ = self.close.recv() => {}
            _ = self.shutdown.recv() => {}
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
