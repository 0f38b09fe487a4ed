//! The agent's hold on its spawner, and on the shims that come from it.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::NAME;
use crate::exec::linux::{OWN_EXECUTABLE, channel, forker};
use crate::exec::shim::EncodedJob;

/// A spawner or a new shim that is silent for this long has been stopped by somebody.
const PATIENCE: Duration = Duration::from_secs(20);
/// One may be lost with a dying spawner, and one more to learning of its death.
const TRIES: u32 = 3;

/// Starts its process when the first shim is needed, and again if that has died.
#[derive(Default)]
pub(in crate::exec::linux) struct Spawner(Mutex<Option<Arc<Running>>>);

struct Running {
    socket: UnixStream,
    /// Killed when dropped.
    _process: Child,
}

/// The way to one shim. Dropping this closes its socket, upon which the shim kills everything.
pub(in crate::exec::linux) struct Connection {
    pub(in crate::exec::linux) socket: UnixStream,
    /// A pidfd, where the kernel gives them.
    handle: Option<OwnedFd>,
}

impl Spawner {
    /// A shim that waits for its job. It has run nothing yet, so asking again, or giving up, is safe.
    pub(in crate::exec::linux) async fn shim(&self) -> io::Result<Connection> {
        for _ in 1..TRIES {
            if let Ok(shim) = self.ask().await {
                return Ok(shim);
            }
        }
        self.ask().await
    }

    async fn ask(&self) -> io::Result<Connection> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut};
        let running = self.running()?;
        let shim = patiently(running.fork()).await;
        // A want of descriptors or pids is not the spawner's fault, and it has shims to reap.
        if shim.as_ref().is_err_and(|error| matches!(error.kind(), BrokenPipe | ConnectionReset | TimedOut)) {
            self.current().take_if(|current| Arc::ptr_eq(current, &running));
        }
        shim
    }

    fn current(&self) -> MutexGuard<'_, Option<Arc<Running>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn running(&self) -> io::Result<Arc<Running>> {
        let mut current = self.current();
        match &*current {
            Some(running) => Ok(running.clone()),
            None => Ok(current.insert(Arc::new(Running::start()?)).clone()),
        }
    }
}

impl Running {
    fn start() -> io::Result<Self> {
        let (socket, theirs) = socket_pair()?;
        // No `pre_exec` here: it would force a fork of the agent.
        let process = Command::new(OWN_EXECUTABLE)
            .arg0(NAME)
            .env_clear()
            .current_dir("/")
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { socket, _process: process })
    }

    async fn fork(&self) -> io::Result<Connection> {
        let (socket, theirs) = socket_pair()?;
        send_descriptors(&self.socket, &[theirs.as_fd()]).await?;
        drop(theirs);
        let mut greeting =
            socket.async_io(Interest::READABLE, || channel::receive_descriptors(&socket)).await?;
        Ok(Connection { socket, handle: greeting.pop() })
    }
}

impl Connection {
    /// `stdio` is the command's stdout, its stderr and, unless that is `/dev/null`, its stdin.
    pub(in crate::exec::linux) async fn give(
        &mut self,
        job: &EncodedJob,
        stdio: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let message = job.to_message();
        patiently(async {
            send_descriptors(&self.socket, stdio).await?;
            self.socket.write_all(&message).await
        })
        .await
    }

    /// The listeners of a sandbox with `count` addresses. There are none if the shim could not make it.
    pub(in crate::exec::linux) async fn take_listeners(&self, count: usize) -> io::Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        for _ in 0..count {
            let receive =
                self.socket.async_io(Interest::READABLE, || channel::receive_descriptors(&self.socket));
            listeners.extend(patiently(receive).await?.into_iter().map(TcpListener::from));
        }
        Ok(listeners)
    }

    /// Kills a shim that no longer answers.
    pub(in crate::exec::linux) fn kill(&self) {
        self.handle.iter().for_each(forker::kill);
    }
}

/// Our end, and a blocking one for the other process.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

async fn send_descriptors(socket: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    socket.async_io(Interest::WRITABLE, || channel::send_descriptors(socket, descriptors)).await
}

async fn patiently<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(PATIENCE, work).await?
}
