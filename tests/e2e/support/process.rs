//! Processes that a test started, and how they ended.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::wait_for;

#[derive(Debug)]
pub(crate) struct Outcome {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n--- stdout\n{}\n--- stderr\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text) || self.stdout.contains(text), "no {text:?} in {self:#?}");
        self
    }
}

/// Killed when dropped. If the test is failing, its stderr is shown then.
pub(crate) struct Process {
    child: Child,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
    label: String,
}

fn contents(path: PathBuf) -> String {
    let (mut file, mut bytes) = (File::open(path).unwrap(), Vec::new());
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let label: String =
            format!("{:?}", command.get_args().collect::<Vec<_>>()).chars().take(200).collect();
        Self {
            child: command.spawn().unwrap_or_else(|error| panic!("{label}: {error}")),
            stdout,
            stderr,
            label,
        }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far.
    pub(crate) fn stdout(&self) -> String {
        contents(self.stdout.path().to_owned())
    }

    pub(crate) fn stderr(&self) -> String {
        contents(self.stderr.path().to_owned())
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Only while it is unreaped, when its pid cannot be another's.
    pub(crate) fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill(Pid::from_raw(self.child.id().try_into().unwrap()), signal).unwrap();
        }
    }

    /// SIGKILL, and waits until it has gone.
    pub(crate) fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> Outcome {
        let status = wait_for(&format!("{} to end", self.label), || self.child.try_wait().unwrap());
        Outcome { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let was_running = !self.has_ended();
        self.kill();
        if std::thread::panicking() && was_running {
            let stderr = self.stderr();
            let lines: Vec<_> = stderr.lines().collect();
            eprintln!("--- stderr of {}\n{}", self.label, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

/// Whether a process exists and is not a zombie.
pub(crate) fn is_alive(pid: &str) -> bool {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.trim())).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}
