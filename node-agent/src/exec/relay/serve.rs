//! A relaying shim's life. Its first thread supervises, and never waits for the agent or for the command.

use std::io::{self, Read, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use bytes::Bytes;
use remuda_common::limits::SHIM_NAME;

use super::{Frame, JobSettings};
use crate::exec::outcome::StartError;
use crate::exec::shim::{DRAIN_BYTES, EncodedJob, Heard, ProcessTree, read_sized, supervise};
use crate::exec::{Outcome, OutputStream};

const QUEUED: usize = 4;
/// How long the outcome waits in all for the end of the output, which a process that got away could hold open.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

/// A command that is running.
pub(in crate::exec) struct Started<T> {
    pub(in crate::exec) tree: T,
    /// A pipe, and what is to be written to it before it is closed.
    pub(in crate::exec) input: Option<(Box<dyn Write + Send>, Vec<u8>)>,
    /// Each must end once the tree has been reclaimed.
    pub(in crate::exec) outputs: Vec<(OutputStream, Box<dyn Read + Send>)>,
    /// Blocks until the leader has exited, and leaves it unreaped.
    pub(in crate::exec) wait_for_exit: Box<dyn FnOnce() + Send>,
}

/// Whether this process was started as a shim.
pub(in crate::exec) fn is_shim() -> bool {
    env::args_os().nth(1).is_some_and(|argument| argument == SHIM_NAME)
}

/// `start` is given the job, its settings and its input. No other thread is running then.
pub(in crate::exec) fn serve_and_exit<T: ProcessTree>(
    start: impl FnOnce(&EncodedJob, &JobSettings, Vec<u8>) -> io::Result<Started<T>>,
) -> ! {
    process::exit(i32::from(serve(start).is_err()))
}

fn serve<T: ProcessTree>(
    start: impl FnOnce(&EncodedJob, &JobSettings, Vec<u8>) -> io::Result<Started<T>>,
) -> io::Result<()> {
    let job = EncodedJob::read(io::stdin())?;
    let settings: JobSettings = job.settings()?;
    let input = read_sized(io::stdin())?;
    let started = env::set_current_dir(job.directory()).map_err(|_| StartError::Directory);
    let started =
        match started.and_then(|()| start(&job, &settings, input).map_err(|error| StartError::of(&error))) {
            Ok(started) => started,
            Err(error) => return Frame::Outcome(Outcome::not_started(error)).write(io::stdout()),
        };

    let Started { tree, input, outputs, wait_for_exit } = started;
    let (frames, unsent) = sync_channel(QUEUED);
    let (tell, heard) = sync_channel(QUEUED);
    let start_threads = || {
        let writer = spawn(move || send_frames(&unsent))?;
        for (stream, output) in outputs {
            let frames = frames.clone();
            spawn(move || read_output(stream, output, &frames))?;
        }
        // The command need not read all of it.
        input.map(|(mut pipe, bytes)| spawn(move || drop(pipe.write_all(&bytes)))).transpose()?;
        let wake = tell.clone();
        spawn(move || {
            wait_for_exit();
            let _ = wake.send(Heard::Nothing);
        })?;
        spawn(move || while tell.send(Heard::read(io::stdin())).is_ok() {})?;
        Ok(writer)
    };
    let writer = match start_threads() {
        Ok(writer) => writer,
        Err(error) => {
            tree.reclaim();
            return Err(error);
        }
    };
    let listen = move |_: &T, timeout| Ok(heard.recv_timeout(timeout).unwrap_or(Heard::Nothing));
    let _ = frames.send(Frame::Outcome(supervise(tree, settings.limits, listen)));
    drop(frames);
    let _ = writer.join();
    Ok(())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<thread::JoinHandle<()>> {
    thread::Builder::new().spawn(work)
}

fn read_output(stream: OutputStream, mut output: impl Read, frames: &SyncSender<Frame>) {
    let mut buffer = vec![0; Frame::MAX_BYTES];
    // A terminal may report its last writer's departure as an error.
    while let Ok(count @ 1..) = output.read(&mut buffer) {
        if frames.send(Frame::Output(stream, Bytes::copy_from_slice(&buffer[..count]))).is_err() {
            return;
        }
    }
}

/// It goes on when the agent has gone, since a process may be unable to exit until its terminal has been read.
fn send_frames(frames: &Receiver<Frame>) {
    for frame in frames {
        let is_last = matches!(frame, Frame::Outcome(_));
        if is_last {
            send_remaining_output(frames);
        }
        let _ = frame.write(io::stdout());
        if is_last {
            return;
        }
    }
}

fn send_remaining_output(frames: &Receiver<Frame>) {
    let (mut patience, mut sent) = (DRAIN_PATIENCE, 0);
    while sent < DRAIN_BYTES && !patience.is_zero() {
        let asked_at = Instant::now();
        let Ok(Frame::Output(stream, bytes)) = frames.recv_timeout(patience) else { return };
        // The time that a slow agent takes to read does not count.
        patience = patience.saturating_sub(asked_at.elapsed());
        sent += bytes.len();
        let _ = Frame::Output(stream, bytes).write(io::stdout());
    }
}
