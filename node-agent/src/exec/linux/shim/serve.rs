//! A shim's life: it takes one command from the agent, runs it, and says how it ended.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use super::JobSettings;
use crate::exec::linux::process_tree::{ReapedTree, explain_failure_to_isolate};
use crate::exec::linux::{channel, forker, namespaces};
use crate::exec::outcome::{Outcome, StartError};
use crate::exec::shim::{EncodedJob, Heard, supervise};

pub(super) fn serve(mut socket: &UnixStream) -> io::Result<()> {
    let handle = forker::own_handle();
    channel::send_descriptors(socket, handle.as_ref().map(AsFd::as_fd).as_slice())?;
    drop(handle);

    let descriptors = channel::receive_descriptors(socket)?;
    let job = EncodedJob::read(socket)?;
    let settings: JobSettings = job.settings()?;
    let stdin = adopt_stdio(descriptors)?;
    let entered = match &settings.enforcement.sandbox_addresses {
        Some(addresses) => enter_sandbox(addresses, socket)?,
        None => Ok(()),
    };
    let outcome = match entered.and_then(|()| start(&job, &settings, stdin)) {
        Ok(tree) => supervise(tree, settings.limits, |tree, timeout| {
            Ok(if tree.wait(socket.as_fd(), timeout)? { Heard::read(socket) } else { Heard::Nothing })
        }),
        Err(error) => Outcome::not_started(error),
    };
    socket.write_all(&serde_json::to_vec(&outcome)?)
}

/// Takes the command's stdout and stderr as the shim's own, so that a command which closes its
/// terminal is not hung up on. Gives the command's stdin.
fn adopt_stdio(descriptors: Vec<OwnedFd>) -> io::Result<Stdio> {
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next().ok_or(io::ErrorKind::InvalidData);
    nix::unistd::dup2_stdout(next()?)?;
    nix::unistd::dup2_stderr(next()?)?;
    Ok(next().map_or_else(|_| Stdio::null(), Stdio::from))
}

/// Sends the agent one message for each address: with its listener, or with none if there is no sandbox.
fn enter_sandbox(addresses: &[SocketAddr], socket: &UnixStream) -> io::Result<Result<(), StartError>> {
    let entered = namespaces::enter_sandbox(addresses).inspect_err(explain_failure_to_isolate);
    let listeners = entered.as_deref().unwrap_or_default();
    for index in 0..addresses.len() {
        channel::send_descriptors(socket, listeners.get(index).map(AsFd::as_fd).as_slice())?;
    }
    Ok(entered.map(drop).map_err(|_| StartError::Confinement))
}

fn start(job: &EncodedJob, settings: &JobSettings, stdin: Stdio) -> Result<ReapedTree, StartError> {
    std::env::set_current_dir(job.directory()).map_err(|_| StartError::Directory)?;
    let mut command = job.command();
    command.stdin(stdin);
    ReapedTree::start(command, settings.has_terminal, &settings.enforcement)
}
