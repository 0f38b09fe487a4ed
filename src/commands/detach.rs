//! Implements `--detach` with no fleet: starts the same command again in the background, where a hang-up
//! does not reach it.

use std::io::{Read, Write};
use std::process::Stdio;
use std::{env, io};

use remuda_system::process::{release_stdio, same_program, spawn_to_outlive};

use crate::exit::{Exit, Failure, Result};

/// Marks the end of what the background process has to say, on its stdout.
const END_OF_OUTPUT: u8 = 0;

/// Starts the background process, and passes on what it prints until it has submitted or failed.
pub(super) fn relaunch() -> Result<Exit> {
    let failed = |cause: io::Error| Failure::failed(format!("cannot start the background process: {cause}"));
    let mut arguments: Vec<_> = env::args_os().collect();
    let end_of_flags = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    arguments.insert(end_of_flags, "--in-background".into());
    let mut command = same_program().map_err(failed)?;
    let mut child = spawn_to_outlive(command.args(&arguments[1..]).stdout(Stdio::piped())).map_err(failed)?;
    let mut printed = Vec::new();
    if let Some(mut stdout) = child.stdout.take() {
        stdout.read_to_end(&mut printed).map_err(failed)?;
    }
    let went_on = printed.pop_if(|last| *last == END_OF_OUTPUT).is_some();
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
pub(super) fn release_terminal() -> Result<()> {
    let sever = || -> io::Result<()> {
        io::stdout().write_all(&[END_OF_OUTPUT])?;
        io::stdout().flush()?;
        release_stdio()
    };
    sever().map_err(|cause| Failure::failed(format!("cannot go into the background: {cause}")))
}
