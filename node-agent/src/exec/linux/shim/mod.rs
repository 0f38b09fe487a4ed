//! Linux's shim. It is a subreaper, so every descendant comes back to it.
//!
//! Loading this program costs several times what a fork does, and forking the agent is unsafe and
//! grows with its memory. So the agent runs the program once more, as the *spawner*, which has one
//! thread and holds nothing, and which forks a shim for each socket that it is sent.
//!
//! On that socket:
//!
//! 1. The shim sends a pidfd for itself.
//! 2. The agent sends the command's stdio, and then the job.
//! 3. For a sandbox, the shim sends the listeners that it has bound inside it.
//! 4. The agent sends any number of instructions.
//! 5. Once it has killed all that it can, the shim sends an [`Outcome`](crate::exec::Outcome) as JSON.

mod serve;
mod spawner;

use std::io;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

pub(super) use self::spawner::{Connection, Spawner};
use super::forker::Forker;
use super::{Enforcement, channel, sys};
use crate::exec::shim::Limits;

/// The `argv[0]` that makes the program the spawner, and the name that it and its shims go by.
const NAME: &str = remuda_common::limits::SHIM_NAME;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct JobSettings {
    /// Stderr is a terminal.
    pub(super) has_terminal: bool,
    pub(super) limits: Limits,
    pub(super) enforcement: Enforcement,
}

/// Serves as the spawner and exits if this process was started as one; otherwise returns at once.
pub(super) fn enter() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        sys::close_inherited_descriptors();
        std::process::exit(i32::from(fork_shims().is_err()));
    }
}

/// Stdin is a socket to the agent, whose hang-up ends the spawner and none of its shims.
fn fork_shims() -> io::Result<()> {
    let forker = Forker::new(NAME)?;
    loop {
        forker.reap_until_readable(io::stdin())?;
        for socket in channel::receive_descriptors(io::stdin())? {
            // If the fork fails the socket closes, which tells the agent.
            let _ = forker.fork(|| {
                // Closes the shim's copy of the spawner's socket, which would hide the spawner's death.
                nix::unistd::dup2_stdin(&socket)?;
                serve::serve(&UnixStream::from(socket))
            });
        }
    }
}
