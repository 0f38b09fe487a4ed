//! `--detach` with no fleet: the same command goes on in a session of its own, past a hang-up.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, io};

use crate::args::WorkArgs;
use crate::exit::{Exit, Failure, Result};
use crate::settings::Settings;

/// Marks the end of what the background process has to say, on its stdout.
const LET_GO: u8 = 0;

pub(super) fn is_needed(settings: &Settings, args: &WorkArgs) -> bool {
    if args.in_background {
        // It fails only for a group's leader, which a fresh child is not.
        let _ = nix::unistd::setsid();
    }
    args.detach && !args.in_background && settings.global.controller.is_none()
}

/// Starts the background process, and passes on what it prints until it has submitted or failed.
pub(super) fn relaunch() -> Result<Exit> {
    let failed = |cause: io::Error| Failure::failed(format!("cannot start the background process: {cause}"));
    let mut arguments: Vec<_> = env::args_os().collect();
    let end_of_flags = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    arguments.insert(end_of_flags, "--in-background".into());
    let mut command = Command::new(env::current_exe().map_err(failed)?);
    let mut child =
        command.arg0(&arguments[0]).args(&arguments[1..]).stdout(Stdio::piped()).spawn().map_err(failed)?;
    let mut printed = Vec::new();
    if let Some(mut stdout) = child.stdout.take() {
        io::Read::read_to_end(&mut stdout, &mut printed).map_err(failed)?;
    }
    let went_on = printed.pop_if(|last| *last == LET_GO).is_some();
    crate::output::print_content(&printed);
    if went_on {
        return Ok(Exit::Done);
    }
    let code = child.wait().map_err(failed)?.code();
    Ok([Exit::Usage, Exit::Unreachable]
        .into_iter()
        .find(|&exit| code == Some(exit as i32))
        .unwrap_or(Exit::Failed))
}

/// Closes the background process's ties to the terminal, which lets the foreground one return.
pub(super) fn let_go() -> Result<()> {
    let sever = || -> io::Result<()> {
        io::Write::write_all(&mut io::stdout(), &[LET_GO])?;
        io::Write::flush(&mut io::stdout())?;
        let nowhere = File::options().read(true).write(true).open("/dev/null")?;
        nix::unistd::dup2_stdin(&nowhere)?;
        nix::unistd::dup2_stderr(&nowhere)?;
        Ok(nix::unistd::dup2_stdout(&nowhere)?)
    };
    sever().map_err(|cause| Failure::failed(format!("cannot go into the background: {cause}")))
}
