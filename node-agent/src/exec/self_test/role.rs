//! What the self-test's processes do. Each ends by itself in time, so a host that fails is left with none.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use super::{Output, PATIENCE, POLL_INTERVAL, runtime};
use crate::exec::{Runner, system};

/// The argument that makes this program play a role. The role's number and a folder follow it.
const NAME: &str = "turn-self-test";
pub(super) const READY: &str = "ready";
pub(super) const EXIT_CODE: i32 = 7;

#[derive(Clone, Copy)]
pub(super) enum Role {
    Exit,
    /// Exits once a grandchild, whose own parent has gone, holds the lock.
    LeaveGrandchild,
    /// Exits once a child in another process group holds the lock.
    LeaveGroup,
    /// As `LeaveGrandchild`, but then it falls silent and stays.
    Stall,
    /// Runs `Stall` as a node would, until it is killed.
    Agent,
    /// Starts `Hold`, and exits.
    Middle,
    Hold,
}

/// Plays a role and exits if this process was started for one; otherwise returns at once.
pub(in crate::exec) fn enter() {
    let arguments: Vec<_> = env::args_os().skip(1).take(3).collect();
    if let [name, number, folder] = &arguments[..]
        && name == NAME
        && let Some(role) = Role::ALL.into_iter().find(|role| role.number() == *number)
    {
        process::exit(if role.play(folder.as_ref()).is_ok() { EXIT_CODE } else { 1 });
    }
}

pub(super) fn lock_in(folder: &Path) -> PathBuf {
    folder.join("lock")
}

/// Whether the lock has been taken. Trying the lock itself could keep its holder from getting it.
pub(super) fn is_held(folder: &Path) -> bool {
    folder.join("held").exists()
}

impl Role {
    const ALL: [Self; 7] = [
        Self::Exit,
        Self::LeaveGrandchild,
        Self::LeaveGroup,
        Self::Stall,
        Self::Agent,
        Self::Middle,
        Self::Hold,
    ];

    fn number(self) -> OsString {
        (self as u8).to_string().into()
    }

    pub(super) fn argv(self, folder: &Path) -> io::Result<Vec<OsString>> {
        Ok(vec![system::own_executable()?.into(), NAME.into(), self.number(), folder.into()])
    }

    pub(super) fn command(self, folder: &Path) -> io::Result<Command> {
        let argv = self.argv(folder)?;
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).stdin(Stdio::null());
        remuda_system::process::open_no_window(&mut command);
        Ok(command)
    }

    fn play(self, folder: &Path) -> io::Result<()> {
        match self {
            Self::Exit => say_ready(),
            Self::LeaveGrandchild => {
                Self::Middle.command(folder)?.status()?;
                say_ready_once_held(folder)
            }
            Self::LeaveGroup => {
                in_new_group(&mut Self::Hold.command(folder)?).spawn()?;
                say_ready_once_held(folder)
            }
            Self::Stall => Self::LeaveGrandchild.play(folder).map(|()| thread::sleep(PATIENCE)),
            Self::Agent => runtime()?.block_on(async {
                let runner = Runner::without_state(None).map_err(io::Error::other)?;
                let mut process = runner.start_role(Self::Stall, folder).await.map_err(io::Error::other)?;
                while Output::default().follow(&mut process).await {}
                Ok(())
            }),
            Self::Middle => Self::Hold.command(folder)?.spawn().map(drop),
            Self::Hold => {
                // Or the hang-up of its terminal would end it, and prove nothing about the clean-up.
                #[cfg(unix)]
                nix::sys::signal::SigSet::all().thread_block()?;
                let lock = File::create(lock_in(folder))?;
                lock.lock()?;
                fs::write(folder.join("held"), "")?;
                thread::sleep(PATIENCE);
                Ok(())
            }
        }
    }
}

fn say_ready() -> io::Result<()> {
    writeln!(io::stdout(), "{READY}")
}

fn say_ready_once_held(folder: &Path) -> io::Result<()> {
    let started = Instant::now();
    while !is_held(folder) {
        if started.elapsed() > PATIENCE / 2 {
            return Err(io::ErrorKind::TimedOut.into());
        }
        thread::sleep(POLL_INTERVAL);
    }
    say_ready()
}

#[cfg(unix)]
fn in_new_group(command: &mut Command) -> &mut Command {
    std::os::unix::process::CommandExt::process_group(command, 0)
}

#[cfg(windows)]
fn in_new_group(command: &mut Command) -> &mut Command {
    use windows_sys::Win32::System::Threading::{CREATE_NEW_PROCESS_GROUP, DETACHED_PROCESS};
    // Detached too, or the closing of its console would end it, and prove nothing about the clean-up.
    std::os::windows::process::CommandExt::creation_flags(
        command,
        CREATE_NEW_PROCESS_GROUP | DETACHED_PROCESS,
    )
}
