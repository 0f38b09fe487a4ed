//! A command and everything that it starts, as a shim on Windows holds them.

use std::io::{self, Read};
use std::os::windows::io::{AsHandle, AsRawHandle, OwnedHandle};
use std::thread;
use std::time::Instant;

use windows_sys::Win32::Foundation::{WAIT_OBJECT_0, WAIT_TIMEOUT};
use windows_sys::Win32::System::Power::{ES_CONTINUOUS, ES_SYSTEM_REQUIRED, SetThreadExecutionState};
use windows_sys::Win32::System::Threading::{GetExitCodeProcess, INFINITE, WaitForSingleObject};

use super::console::Console;
use super::job_object::{JobObject, Suspended};
use super::{check, launcher, spawn};
use crate::exec::outcome::StartError;
use crate::exec::relay::{JobSettings, Started};
use crate::exec::shim::{EncodedJob, KILL_TRIES, ProcessTree, RECLAIM_LIMIT, RECLAIM_PAUSE, sized};
use crate::exec::{EndReason, ExitStatus, Flush, OutputStream};

/// A process that has left its job's count is signalled a moment later.
const EXIT_PATIENCE_MILLIS: u32 = 3000;

pub(super) struct JobTree {
    job: JobObject,
    launcher: OwnedHandle,
    console: Option<Console>,
    suspended: Vec<Suspended>,
}

pub(super) fn start(
    command: &EncodedJob,
    settings: &JobSettings,
    input: Vec<u8>,
) -> io::Result<Started<JobTree>> {
    let job = JobObject::new()?;
    let (console, screen) = settings.wiring.has_terminal().then(Console::open).transpose()?.unzip();
    let ((stdin, feeder), (shared_reader, stderr)) = (io::pipe()?, io::pipe()?);
    let (stdout_reader, stdout) = settings.wiring.has_own_stdout().then(io::pipe).transpose()?.unzip();
    let stdio = [stdin.as_handle(), stdout.as_ref().unwrap_or(&stderr).as_handle(), stderr.as_handle()];
    let launcher = spawn::own_program(launcher::NAME, stdio, console.as_ref())?;
    // If this fails the launcher's stdin closes, and it exits without having started anything.
    job.add(&launcher)?;
    if settings.keeps_awake {
        // SAFETY: it takes no pointers. The request lasts as long as this thread, which is the shim's first.
        unsafe { SetThreadExecutionState(ES_CONTINUOUS | ES_SYSTEM_REQUIRED) };
    }

    let mut outputs: Vec<(_, Box<dyn Read + Send>)> = vec![(OutputStream::Shared, Box::new(shared_reader))];
    outputs.extend(screen.map(|screen| (OutputStream::Shared, Box::new(screen) as _)));
    outputs.extend(stdout_reader.map(|reader| (OutputStream::Stdout, Box::new(reader) as _)));
    let watched = launcher.try_clone()?;
    Ok(Started {
        tree: JobTree { job, launcher, console, suspended: Vec::new() },
        input: Some((Box::new(feeder), [command.to_message(), sized(&input)].concat())),
        outputs,
        wait_for_exit: Box::new(move || drop(has_exited(&watched, INFINITE))),
    })
}

fn has_exited(process: &OwnedHandle, patience_millis: u32) -> io::Result<bool> {
    // SAFETY: the handle is open.
    match unsafe { WaitForSingleObject(process.as_raw_handle(), patience_millis) } {
        WAIT_OBJECT_0 => Ok(true),
        WAIT_TIMEOUT => Ok(false),
        _ => Err(io::Error::last_os_error()),
    }
}

impl JobTree {
    /// Kills every member, and says whether none is left.
    fn empty(&self) -> io::Result<bool> {
        let (started, mut failed_kills) = (Instant::now(), 0);
        while !self.job.is_empty()? {
            if failed_kills == KILL_TRIES || started.elapsed() > RECLAIM_LIMIT {
                return Ok(false);
            }
            failed_kills += u32::from(self.job.kill(launcher::KILLED).is_err());
            thread::sleep(RECLAIM_PAUSE);
        }
        Ok(true)
    }

    fn how_command_ended(&self) -> Option<EndReason> {
        has_exited(&self.launcher, EXIT_PATIENCE_MILLIS).ok().filter(|&has_exited| has_exited)?;
        let mut code = 0;
        // SAFETY: the handle is open, and the call writes one number to `code`.
        check(unsafe { GetExitCodeProcess(self.launcher.as_raw_handle(), &raw mut code) }).ok()?;
        Some(match code {
            launcher::NOT_RUNNABLE => EndReason::NotStarted(StartError::NotRunnable),
            launcher::BAD_ARGUMENTS => EndReason::NotStarted(StartError::Arguments),
            launcher::KILLED => EndReason::Natural(ExitStatus::KILLED),
            code => EndReason::Natural(ExitStatus::Exited(code.cast_signed())),
        })
    }
}

impl ProcessTree for JobTree {
    fn leader_has_exited(&self) -> io::Result<bool> {
        has_exited(&self.launcher, 0)
    }

    fn set_frozen(&mut self, frozen: bool) {
        self.suspended = if frozen { self.job.suspend() } else { Vec::new() };
    }

    /// Ctrl-C is the only request to stop that a console program gets, and no session tells a CLI from its tools.
    fn flush(&mut self, flush: Flush) {
        if let Some(console) = self.console.as_mut().filter(|_| flush != Flush::KillTools) {
            console.press_ctrl_c();
        }
    }

    fn private_bytes(&mut self) -> u64 {
        self.job.private_bytes()
    }

    fn reclaim(self) -> (Option<EndReason>, bool) {
        let clean = self.empty().unwrap_or(false);
        (self.how_command_ended(), clean)
    }
}
