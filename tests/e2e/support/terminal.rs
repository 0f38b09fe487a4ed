//! A command on a terminal, where a test reads the screen and types.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Sandbox, wait_for, wait_until};

/// `remuda` on a pseudo-terminal.
pub(crate) struct Terminal {
    child: Child,
    keyboard: File,
    /// What has been shown and not yet expected.
    screen: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Terminal {
    pub(crate) fn open(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let side = || pty.slave.try_clone().unwrap();
        let child = sandbox.remuda(arguments).stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let keyboard = File::from(pty.master);
        let screen = Arc::new(Mutex::new(String::new()));
        let (mut source, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        let reader = std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = source.read(&mut buffer) {
                shown.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..count]));
            }
        });
        Self { child, keyboard, screen, reader }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, text: &str) -> &mut Self {
        wait_for(text, || {
            let mut screen = self.screen.lock().unwrap();
            screen.find(text).map(|at| screen.replace_range(..at + text.len(), ""))
        });
        self
    }

    pub(crate) fn enter(&mut self, line: &str) {
        write!(self.keyboard, "{line}\r").unwrap();
    }

    /// Waits for the end of the line that is being shown.
    pub(crate) fn rest_of_line(&mut self) -> String {
        wait_for("a line's end", || Some(self.screen.lock().unwrap().split_once('\n')?.0.to_owned()))
    }

    /// Does what Ctrl-C would.
    pub(crate) fn interrupt(&mut self) {
        kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGINT).unwrap();
    }

    /// All that is shown from here to the command's end.
    pub(crate) fn rest(&mut self) -> String {
        wait_until("the terminal to close", || self.reader.is_finished());
        self.screen.lock().unwrap().clone()
    }

    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        wait_for("the command to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // Shown only when the test fails.
        println!("{}", self.screen.lock().unwrap());
    }
}
