//! The channel between the commands of one user on one machine: a Unix socket, or on Windows a named pipe.
//!
//! Either goes by a path in a private folder.

use std::path::Path;

pub use crate::os::local_socket::{Listener, SocketFolder, connect};

/// A short name that stands for `path` where the path itself is too long, or no path is allowed.
#[cfg_attr(target_os = "linux", expect(dead_code))]
pub(crate) fn short_name(path: &Path) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, path.as_os_str().as_encoded_bytes());
    hex::encode(&digest.as_ref()[..16])
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn several_callers_reach_a_listener_in_a_folder_with_a_long_path() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("long ".repeat(25).trim());
        crate::files::create_private_folder(&folder).unwrap();
        let sockets = SocketFolder::open(&folder).unwrap();
        let path = sockets.socket("socket");
        assert!(connect(&path).await.is_err());

        let listener = Listener::bind(&path).unwrap();
        for number in 0..3 {
            let (caller, accepted) = tokio::join!(connect(&path), listener.accept());
            let mut caller = caller.unwrap();
            caller.write_u8(number).await.unwrap();
            assert_eq!(accepted.unwrap().read_u8().await.unwrap(), number);
        }
        assert!(connect(&sockets.socket("another")).await.is_err());
    }
}
