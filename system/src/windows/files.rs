//! Files, by their access lists and attributes.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::windows::fs::{FileTypeExt, OpenOptionsExt, symlink_dir, symlink_file};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use windows_sys::Win32::Storage::FileSystem::{FILE_FLAG_BACKUP_SEMANTICS, FILE_WRITE_ATTRIBUTES};

use super::owner_only::OwnerOnly;
use crate::files::Disk;

/// What can be started without naming an interpreter.
const PROGRAM_EXTENSIONS: [&str; 4] = ["exe", "com", "cmd", "bat"];

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_private_folder)?;
    match fs::create_dir(path) {
        Ok(()) => make_folder_private(path),
        Err(_) if path.is_dir() => Ok(()),
        Err(error) => Err(error),
    }
}

/// What is made in the folder afterwards is private too.
pub fn make_folder_private(path: &Path) -> io::Result<()> {
    OwnerOnly::new()?.protect(path)
}

/// Each user has a temporary folder of their own, so no other can have got there first.
pub fn own_folder_in(shared: &Path, name: &str) -> Option<PathBuf> {
    let folder = shared.join(name);
    create_private_folder(&folder).ok().map(|()| folder)
}

pub fn open_private(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    let is_new = !path.exists();
    let file = options.open(path)?;
    if is_new {
        OwnerOnly::new()?.protect(path)?;
    }
    Ok(file)
}

/// There are no modes, so none can be lacking.
pub fn grant_to_owner(_: &Path, _: u32) -> Option<u32> {
    None
}

pub fn is_executable(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    PROGRAM_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) && path.is_file()
}

/// `FlushFileBuffers` needs the right to write.
pub fn sync_file(path: &Path) -> io::Result<()> {
    File::options().write(true).open(path)?.sync_all()
}

/// NTFS logs its changes of names itself, and documents no way to flush a folder.
pub fn sync_folder(_: &Path) -> io::Result<()> {
    Ok(())
}

pub fn set_modified(path: &Path, time: SystemTime) -> io::Result<()> {
    // Without that flag a folder cannot be opened.
    let file = File::options()
        .access_mode(FILE_WRITE_ATTRIBUTES)
        .custom_flags(FILE_FLAG_BACKUP_SEMANTICS)
        .open(path)?;
    file.set_modified(time)
}

/// It needs Developer Mode, or an administrator.
pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    let is_folder = link.parent().unwrap_or(link).join(target).is_dir();
    if is_folder { symlink_dir(target, link) } else { symlink_file(target, link) }
}

/// A link to a folder is itself a folder, and not every file system removes a read-only file, such as git's objects.
pub fn remove_entry(path: &Path) -> io::Result<()> {
    let about = fs::symlink_metadata(path)?;
    if about.file_type().is_symlink_dir() {
        return fs::remove_dir(path);
    }
    let mut permissions = about.permissions();
    if about.is_file() && permissions.readonly() {
        #[expect(clippy::permissions_set_readonly_false, reason = "on Windows this gives nobody a right")]
        permissions.set_readonly(false);
        fs::set_permissions(path, permissions)?;
    }
    fs::remove_file(path)
}

pub fn size_on_disk(about: &Metadata) -> u64 {
    about.len()
}

pub fn disk_of(path: &Path) -> io::Result<Disk> {
    let disk = fs4::statvfs(path)?;
    Ok(Disk { total_bytes: disk.total_space(), available_bytes: disk.available_space(), has_inodes: true })
}
