//! Unix sockets. The folder that one lies in keeps other users from it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};

/// Names the sockets of a folder in a way that fits a socket's address, which has about a hundred bytes.
pub struct SocketFolder {
    short_path: PathBuf,
    #[cfg(target_os = "linux")]
    _descriptor: fs::File,
}

impl SocketFolder {
    #[cfg(target_os = "linux")]
    pub fn open(folder: &Path) -> io::Result<Self> {
        use std::os::fd::AsRawFd;
        let descriptor = fs::File::open(folder)?;
        Ok(Self {
            short_path: format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into(),
            _descriptor: descriptor,
        })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn open(folder: &Path) -> io::Result<Self> {
        /// Leaves room for a socket's name in the 104 bytes of an address.
        const FOLDER_BYTES: usize = 85;
        let folder = folder.canonicalize()?;
        if folder.as_os_str().len() <= FOLDER_BYTES {
            return Ok(Self { short_path: folder });
        }
        // Not under `TMPDIR`, which may differ from one command to the next.
        let own = crate::files::own_folder_in(Path::new("/tmp"), "remuda")
            .ok_or_else(|| io::Error::other("its path is too long for a socket"))?;
        let short_path = own.join(crate::local_socket::short_name(&folder));
        crate::files::create_private_folder(&short_path)?;
        Ok(Self { short_path })
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        self.short_path.join(name)
    }
}

pub struct Listener(UnixListener);

impl Listener {
    /// The caller must know that nobody listens there, since a socket that is there is replaced.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let _ = fs::remove_file(path);
        UnixListener::bind(path).map(Self)
    }

    /// Cancel safe.
    pub async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.0.accept().await?.0)
    }
}

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(path).await
}
