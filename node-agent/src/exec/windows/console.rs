//! A pseudoconsole (ConPTY), which is a turn's terminal.
//!
//! What a pseudoconsole gives back is a picture of a screen, with lines wrapped and redrawn, and no JSON survives
//! that. So a command's stdout and stderr are pipes. The console carries Ctrl-C, and whatever a program writes to
//! the console by name, such as a question that nobody will answer.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::windows::io::AsRawHandle;
use std::thread;

use anstream::adapter::StripBytes;
use windows_sys::Win32::System::Console::{COORD, ClosePseudoConsole, CreatePseudoConsole, HPCON};

use crate::exec::job::{TERMINAL_COLUMNS, TERMINAL_ROWS};

const CTRL_C: u8 = 3;

pub(super) struct Console {
    pub(super) handle: HPCON,
    keyboard: PipeWriter,
}

impl Console {
    pub(super) fn open() -> io::Result<(Self, ConsoleText)> {
        let ((typed, keyboard), (screen, drawn)) = (io::pipe()?, io::pipe()?);
        let size = COORD { X: TERMINAL_COLUMNS.cast_signed(), Y: TERMINAL_ROWS.cast_signed() };
        let mut handle = 0;
        // SAFETY: both pipes are open, the call makes its own copies of them, and it writes one handle to `handle`.
        match unsafe {
            CreatePseudoConsole(size, typed.as_raw_handle(), drawn.as_raw_handle(), 0, &raw mut handle)
        } {
            0.. => Ok((Self { handle, keyboard }, ConsoleText { screen, escapes: StripBytes::new() })),
            failure => Err(io::Error::from_raw_os_error(failure)),
        }
    }

    pub(super) fn press_ctrl_c(&mut self) {
        let _ = self.keyboard.write_all(&[CTRL_C]);
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let handle = self.handle;
        // Before Windows 11 24H2 this waits until the console's output has been read, and the outcome must not.
        // SAFETY: the console is open, and nothing uses it afterwards.
        let _ = thread::Builder::new().spawn(move || unsafe { ClosePseudoConsole(handle) });
    }
}

/// The words on a console, without what only paints it.
pub(super) struct ConsoleText {
    screen: PipeReader,
    escapes: StripBytes,
}

impl Read for ConsoleText {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.screen.read(buffer)?;
            let text = self.escapes.strip_next(&buffer[..count]).collect::<Vec<_>>().concat();
            if count == 0 || !text.trim_ascii().is_empty() {
                buffer[..text.len()].copy_from_slice(&text);
                return Ok(text.len());
            }
        }
    }
}
