//! Named pipes.
//!
//! All users share one namespace of pipes, so a folder protects none. The listener lets in only its own user, and a
//! caller checks that the pipe is that user's before it says anything.

use std::os::windows::io::AsHandle;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, mem};

use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeClient, NamedPipeServer, ServerOptions};
use tokio::sync::Mutex;
use windows_sys::Win32::Foundation::ERROR_PIPE_BUSY;

use super::owner_only::{OwnerOnly, is_ours};
use crate::local_socket::short_name;

/// A pipe is busy from one caller's arrival until the listener has made the next instance.
const BUSY_TRIES: u32 = 500;
const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub struct SocketFolder(PathBuf);

impl SocketFolder {
    /// Every spelling of the folder must lead to the same pipes.
    pub fn open(folder: &Path) -> io::Result<Self> {
        folder.canonicalize().map(Self)
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

pub struct Listener {
    name: String,
    /// The instance that the next caller gets.
    waiting: Mutex<NamedPipeServer>,
}

impl Listener {
    pub fn bind(path: &Path) -> io::Result<Self> {
        let name = pipe_name(path);
        // Not `first_pipe_instance`: the last listener's connections may still be closing.
        let first = new_instance(&name)?;
        refuse_a_strangers(&first)?;
        Ok(Self { name, waiting: Mutex::new(first) })
    }

    /// Cancel safe.
    pub async fn accept(&self) -> io::Result<NamedPipeServer> {
        let mut waiting = self.waiting.lock().await;
        let connected = waiting.connect().await;
        // An instance that failed is replaced too, or it would fail every later call.
        let instance = mem::replace(&mut *waiting, new_instance(&self.name)?);
        connected.map(|()| instance)
    }
}

pub async fn connect(path: &Path) -> io::Result<NamedPipeClient> {
    let name = pipe_name(path);
    for _ in 0..BUSY_TRIES {
        match ClientOptions::new().open(&name) {
            Ok(pipe) => return refuse_a_strangers(&pipe).map(|()| pipe),
            Err(error) if error.raw_os_error() == Some(ERROR_PIPE_BUSY.cast_signed()) => {
                tokio::time::sleep(BUSY_PAUSE).await;
            }
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn pipe_name(path: &Path) -> String {
    format!(r"\\.\pipe\remuda-{}", short_name(path))
}

fn new_instance(name: &str) -> io::Result<NamedPipeServer> {
    let owner_only = OwnerOnly::new()?;
    let mut attributes = owner_only.attributes();
    let mut options = ServerOptions::new();
    options.reject_remote_clients(true);
    // SAFETY: the attributes, and the descriptor that they point to, outlive the call.
    unsafe { options.create_with_security_attributes_raw(name, (&raw mut attributes).cast()) }
}

fn refuse_a_strangers(pipe: &impl AsHandle) -> io::Result<()> {
    if is_ours(pipe.as_handle())? {
        Ok(())
    } else {
        Err(io::Error::new(io::ErrorKind::PermissionDenied, "another user holds its named pipe"))
    }
}
