//! A shim's life: it takes one command from the agent, runs it, and says how it ended.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use prost::Message;

use super::protocol::{EncodedJob, Instruction, JobSettings};
use crate::exec::linux::process_tree::{ProcessTree, explain_failure_to_isolate};
use crate::exec::linux::{channel, forker, namespaces, uptime};
use crate::exec::outcome::{EndReason, ExitStatus, Outcome, StartError};

/// Sleeps do not count a suspend, so the clock is read at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

pub(super) fn serve(mut socket: &UnixStream) -> io::Result<()> {
    let handle = forker::own_handle();
    channel::send_descriptors(socket, handle.as_ref().map(AsFd::as_fd).as_slice())?;
    drop(handle);

    let descriptors = channel::receive_descriptors(socket)?;
    let job = read_job(socket)?;
    let settings: JobSettings = serde_json::from_slice(&job.settings)?;
    let stdin = adopt_stdio(descriptors)?;
    let entered = match &settings.enforcement.sandbox_addresses {
        Some(addresses) => enter_sandbox(addresses, socket)?,
        None => Ok(()),
    };
    let outcome = match entered.and_then(|()| start(&job, &settings, stdin)) {
        Ok(tree) => supervise(tree, &settings, socket),
        Err(error) => Outcome { reason: EndReason::NotStarted(error), clean: true },
    };
    socket.write_all(&serde_json::to_vec(&outcome)?)
}

fn read_job(mut socket: &UnixStream) -> io::Result<EncodedJob> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut encoded = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut encoded)?;
    Ok(EncodedJob::decode(&*encoded)?)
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

fn start(job: &EncodedJob, settings: &JobSettings, stdin: Stdio) -> Result<ProcessTree, StartError> {
    std::env::set_current_dir(job.directory()).map_err(|_| StartError::Directory)?;
    let mut command = job.command();
    command.stdin(stdin);
    ProcessTree::start(command, settings.has_terminal, &settings.enforcement)
}

/// The one place that decides between a natural exit and a forced end.
fn supervise(tree: ProcessTree, settings: &JobSettings, socket: &UnixStream) -> Outcome {
    let watched = watch(&tree, settings, socket);
    let out_of_memory = tree.was_out_of_memory();
    let (status, clean) = tree.reclaim();
    let reason = match (&watched, status) {
        _ if out_of_memory => EndReason::OutOfMemory,
        (Ok(Some(reason)), None | Some(ExitStatus::KILLED)) => *reason,
        // Whatever we meant to do, the command got there first.
        (_, Some(status)) => EndReason::Natural(status),
        (_, None) => EndReason::Lost,
    };
    Outcome { reason, clean: clean && watched.is_ok() }
}

/// Waits for a reason to end the command, or gives `None` once it has exited by itself.
fn watch(
    tree: &ProcessTree,
    settings: &JobSettings,
    mut socket: &UnixStream,
) -> io::Result<Option<EndReason>> {
    let mut timer = settings.timer;
    let mut frozen = false;
    let memory_limit = settings.enforcement.sampled_memory_limit;
    let mut next_sample =
        if memory_limit.is_some() { uptime() + MEMORY_SAMPLE_INTERVAL } else { Duration::MAX };
    loop {
        let freeze_at = if frozen { Duration::MAX } else { timer.freeze_at };
        let wake_at = settings.deadline.min(timer.end_at).min(freeze_at).min(next_sample);
        let has_instruction =
            tree.wait(socket.as_fd(), wake_at.saturating_sub(uptime()).min(LONGEST_SLEEP))?;
        if tree.leader_has_exited()? {
            return Ok(None);
        }
        if has_instruction {
            let mut message = [0; Instruction::BYTES];
            match socket.read_exact(&mut message).ok().and_then(|()| Instruction::decode(message)) {
                Some(Instruction::Renew(renewed)) => timer = renewed,
                Some(Instruction::KillTools) => tree.kill_tools(),
                Some(Instruction::Terminate) => tree.terminate(),
                Some(Instruction::Interrupt) => tree.interrupt(),
                Some(Instruction::End) => return Ok(Some(EndReason::Stopped)),
                None => return Ok(Some(EndReason::AgentSilent)),
            }
        }

        let now = uptime();
        if now >= settings.deadline {
            return Ok(Some(EndReason::Deadline));
        }
        // A later renewal may be queued behind this instruction.
        if now >= timer.end_at && !has_instruction {
            return Ok(Some(EndReason::AgentSilent));
        }
        if frozen != (now >= timer.freeze_at) {
            frozen = !frozen;
            tree.set_frozen(frozen);
        }
        if now >= next_sample {
            if memory_limit.is_some_and(|limit| tree.private_bytes() > limit) {
                return Ok(Some(EndReason::OutOfMemory));
            }
            next_sample = uptime() + MEMORY_SAMPLE_INTERVAL;
        }
    }
}
