//! Files, by their owners and modes.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Access, access};

use crate::files::Disk;

/// Makes a folder that only this user can enter, with any that are missing above it. One that exists is left as it is.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Lets this user do everything in a folder that exists, and others nothing.
pub fn make_folder_private(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o700))
}

/// A private folder in one that all users share. `None` if another user got there first.
pub fn own_folder_in(shared: &Path, name: &str) -> Option<PathBuf> {
    let user = rustix::process::getuid().as_raw();
    let folder = shared.join(format!("{name}-{user}"));
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    fs::symlink_metadata(&folder).is_ok_and(|about| about.is_dir() && about.uid() == user).then_some(folder)
}

/// If this makes the file, only this user can read it.
pub fn open_private(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    options.mode(0o600).open(path)
}

/// Adds the permissions `wanted`, and gives the earlier mode if that lacked any of them.
pub fn grant_to_owner(path: &Path, wanted: u32) -> Option<u32> {
    let before = fs::symlink_metadata(path).ok()?.permissions().mode();
    if before & wanted == wanted {
        return None;
    }
    fs::set_permissions(path, Permissions::from_mode(before | wanted)).ok().map(|()| before)
}

/// Whether `path` is a file that this user can run.
pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

pub fn sync_file(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Makes the names in a folder durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    sync_file(path)
}

/// For a file or a folder.
pub fn set_modified(path: &Path, time: SystemTime) -> io::Result<()> {
    File::open(path)?.set_modified(time)
}

pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// Removes a file, read-only or not, or a link.
pub fn remove_entry(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
}

pub fn size_on_disk(about: &Metadata) -> u64 {
    about.blocks() * 512
}

pub fn disk_of(path: &Path) -> io::Result<Disk> {
    let disk = rustix::fs::statvfs(path)?;
    Ok(Disk {
        total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
        available_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
        has_inodes: disk.f_files == 0 || disk.f_favail > 0,
    })
}
