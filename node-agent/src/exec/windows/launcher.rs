//! The first process of a job, which starts the command and exits with its code.
//!
//! It does nothing until its stdin brings the job, and by then it is in the job object, so the command never runs
//! outside that. It also lets the standard library start the command, which quotes safely for a `.cmd` file or refuses.

use std::io::{self, Write};
use std::os::windows::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::{env, fs, mem, thread};

use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::core::BOOL;

use crate::exec::command_line::{NpmLauncher, quoted_for_git_shell};
use crate::exec::outcome::StartError;
use crate::exec::shim::{EncodedJob, read_sized};

/// The argument that makes this program a launcher.
pub(super) const NAME: &str = "turn-launcher";
/// Exit codes from the range that Windows leaves to applications, which no command is likely to use.
pub(super) const NOT_RUNNABLE: u32 = 0xE052_4D01;
pub(super) const BAD_ARGUMENTS: u32 = 0xE052_4D02;
pub(super) const KILLED: u32 = 0xE052_4D09;

/// Serves as a launcher and exits if this process was started as one; otherwise returns at once.
pub(super) fn enter() {
    if env::args_os().nth(1).is_some_and(|argument| argument == NAME) {
        process::exit(launch().unwrap_or_else(|error| match StartError::of(&error) {
            StartError::Arguments => BAD_ARGUMENTS.cast_signed(),
            _ => {
                // A failure carries no text, so the reason goes into the transcript.
                let _ = writeln!(io::stderr(), "remuda: cannot start the command: {error}");
                NOT_RUNNABLE.cast_signed()
            }
        }));
    }
}

fn launch() -> io::Result<i32> {
    remuda_system::process::prepare();
    let job = EncodedJob::read(io::stdin())?;
    let input = read_sized(io::stdin())?;
    leave_ctrl_c_to_command();
    let mut child =
        command(&job)?.stdin(if input.is_empty() { Stdio::null() } else { Stdio::piped() }).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        thread::Builder::new().spawn(move || stdin.write_all(&input))?;
    }
    Ok(child.wait()?.code().unwrap_or(1))
}

fn leave_ctrl_c_to_command() {
    extern "system" fn ignore(_: u32) -> BOOL {
        true.into()
    }
    // SAFETY: the handler does nothing, and lives as long as the process.
    unsafe {
        // A child inherits deafness to Ctrl-C, which the node's own parent may have set, and inherits no handler.
        SetConsoleCtrlHandler(None, false.into());
        SetConsoleCtrlHandler(Some(ignore), true.into());
    }
}

fn command(job: &EncodedJob) -> io::Result<Command> {
    let mut argv = job.argv().into_iter();
    let program = PathBuf::from(argv.next().unwrap_or_default());
    let mut command = behind_npm_launcher(job, &program).unwrap_or_else(|| job.command_for(&program));
    if ["sh", "bash"]
        .iter()
        .any(|shell| program.file_stem().is_some_and(|name| name.eq_ignore_ascii_case(shell)))
    {
        let mut is_script = false;
        for mut argument in argv {
            // The shell mangles an argument that is long, or that starts with a drive's letter, and no variable.
            if mem::replace(&mut is_script, argument == "-c") {
                command.env("REMUDA_SCRIPT", argument);
                argument = r#"eval "unset REMUDA_SCRIPT; $REMUDA_SCRIPT""#.into();
            }
            command.raw_arg(
                argument.to_str().and_then(quoted_for_git_shell).ok_or(io::ErrorKind::InvalidInput)?,
            );
        }
    } else {
        command.args(argv);
    }
    Ok(command)
}

fn behind_npm_launcher(job: &EncodedJob, program: &Path) -> Option<Command> {
    let folder = program
        .parent()
        .filter(|_| program.extension().is_some_and(|end| end.eq_ignore_ascii_case("cmd")))?;
    let file = fs::read_to_string(program).ok()?;
    let NpmLauncher { node_flags, target } = NpmLauncher::parse(&file)?;
    let Some(flags) = node_flags else { return Some(job.command_for(&folder.join(target))) };
    let node =
        Some(folder.join("node.exe")).filter(|beside| beside.is_file()).unwrap_or_else(|| "node".into());
    let mut command = job.command_for(&node);
    command.args(flags).arg(folder.join(target));
    Some(command)
}
