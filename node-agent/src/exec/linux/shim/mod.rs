//! The shim: the parent of one turn or command.
//!
//! It is a subreaper, so every descendant comes back to it, and it kills them all when the command
//! exits, when told to, at the deadline, or when the agent stops renewing its watchdog.
//!
//! Loading this program costs several times what a fork does, and forking the agent is unsafe and
//! grows with its memory. So the agent runs the program once more, as the *spawner*, which has one
//! thread and holds nothing, and which forks a shim for each socket that it is sent.

mod protocol;
mod spawner;
mod supervise;

use std::io;
use std::os::unix::net::UnixStream;

use self::protocol::NAME;
pub(super) use self::protocol::{EncodedJob, Instruction, JobSettings};
pub(super) use self::spawner::{Shim, Spawner};
use super::forker::Forker;
use super::{channel, sys};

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
                supervise::serve(&UnixStream::from(socket))
            });
        }
    }
}
