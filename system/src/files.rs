//! Private files, durable files, links and room on a disk.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

pub use crate::os::files::{
    create_private_folder, disk_of, grant_to_owner, is_executable, make_folder_private, open_private,
    own_folder_in, remove_entry, set_modified, size_on_disk, symlink, sync_file, sync_folder,
};

/// The room on one file system.
pub struct Disk {
    pub total_bytes: u64,
    /// What this user may still write.
    pub available_bytes: u64,
    /// False once the file system can name no more files.
    pub has_inodes: bool,
}

/// Up to `limit` bytes from `offset` on. It moves the file's position.
pub fn read_at(mut file: &File, offset: u64, limit: usize) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(limit);
    file.seek(SeekFrom::Start(offset))?;
    file.take(limit as u64).read_to_end(&mut piece)?;
    Ok(piece)
}

/// It moves the file's position.
pub fn write_at(mut file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_private_file_is_written_flushed_and_read_in_pieces() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("one/two");
        create_private_folder(&folder).unwrap();
        create_private_folder(&folder).unwrap();
        let path = folder.join("file");
        open_private(File::options().append(true).create(true), &path).unwrap().write_all(b"abcde").unwrap();
        sync_file(&path).and_then(|()| sync_folder(&folder)).unwrap();
        let file = File::open(&path).unwrap();
        assert_eq!([3, 1, 9].map(|offset| read_at(&file, offset, 3).unwrap()), [&b"de"[..], b"bcd", b""]);
        assert!(!is_executable(&path) && !is_executable(&folder));
        assert!(is_executable(&std::env::current_exe().unwrap()));
    }

    #[test]
    fn the_time_of_a_folder_or_of_a_read_only_file_can_be_set_and_the_file_removed() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, "").unwrap();
        let mut permissions = file.metadata().unwrap().permissions();
        permissions.set_readonly(true);
        fs::set_permissions(&file, permissions).unwrap();
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        for path in [&file, folder.path()] {
            set_modified(path, time).unwrap();
            assert_eq!(path.metadata().unwrap().modified().unwrap(), time);
        }
        remove_entry(&file).unwrap();
        assert!(!file.exists());
    }
}
