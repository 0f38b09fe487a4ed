//! Opening a file without being led elsewhere. The Unix side documents each function.

use std::fs::File;
use std::os::windows::fs::OpenOptionsExt;
use std::path::Path;

use same_file::Handle;
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_OPEN_REPARSE_POINT;

pub(in crate::exec) fn open_unfollowed(path: &Path) -> Option<File> {
    let file = File::options().read(true).custom_flags(FILE_FLAG_OPEN_REPARSE_POINT).open(path).ok()?;
    // That flag opens a link itself, where Unix would refuse.
    file.metadata().ok()?.is_file().then_some(file)
}

pub(in crate::exec) fn identity_at(path: &Path) -> Option<Handle> {
    Handle::from_file(open_unfollowed(path)?).ok()
}

pub(in crate::exec) fn identity_of(file: &File) -> Option<Handle> {
    Handle::from_file(file.try_clone().ok()?).ok()
}
