//! Removes every trace of an attempt from a tree that is kept only to save a checkout.
//!
//! Git notices changed content, but not a changed mode, a hard link or a restored time. The kernel's change
//! time notices all of them, and no turn can set it. So whatever has changed since the tree was filled goes, and
//! git writes it again.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use remuda_common::failure::Failure;

use super::checkout::Checkout;
use super::files;
use crate::disk::off_thread;

/// Files are stamped by a clock that ticks only every few milliseconds.
const TICK: Duration = Duration::from_millis(20);
/// The most that Linux lists of the names of a file's extended attributes.
const ATTRIBUTE_NAMES_BYTES: usize = 64 * 1024;

impl Checkout {
    /// Its time is that from which changes count. It is in the node's git directory, out of a confined turn's reach.
    fn scrub_mark(&self) -> PathBuf {
        self.own.join("scrub-since")
    }

    /// False if the tree cannot be made clean again.
    pub(super) fn mark_for_scrubbing(&self) -> bool {
        let mark = |since| File::create(self.scrub_mark())?.set_modified(since);
        self.filled_at.is_some_and(|filled_at| mark(filled_at - TICK).is_ok())
    }

    /// Says whether the tree was marked.
    pub(super) async fn scrub_if_marked(&self) -> Result<bool, Failure> {
        let Ok(since) = fs::metadata(self.scrub_mark()).and_then(|mark| mark.modified()) else {
            return Ok(false);
        };
        let (root, own) = (self.root.clone(), self.own.clone());
        off_thread(move || {
            let in_slot = root.parent().into_iter().flat_map(files::children);
            in_slot.filter(|path| *path != root && *path != own).try_for_each(|path| files::remove(&path))?;
            scrub(&root, since, &fs::metadata(own)?)?;
            Ok(true)
        })
        .await
    }
}

/// `fresh` is a folder as the node makes them.
fn scrub(root: &Path, since: SystemTime, fresh: &Metadata) -> io::Result<()> {
    let since = since.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let since = (since.as_secs() as i64, i64::from(since.subsec_nanos()));
    let has_changed = |about: &Metadata| (about.ctime(), about.ctime_nsec()) >= since;
    let mut folders = vec![(root.to_owned(), fs::symlink_metadata(root)?)];
    while let Some((folder, about)) = folders.pop() {
        if has_changed(&about) {
            reset_folder(&folder, fresh)?;
        }
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let about = entry.metadata()?;
            if about.is_dir() && entry.file_name() != ".git" {
                folders.push((entry.path(), about));
            } else if about.is_dir() || has_changed(&about) {
                files::remove(&entry.path())?;
            }
        }
    }
    Ok(())
}

fn reset_folder(folder: &Path, fresh: &Metadata) -> io::Result<()> {
    std::os::unix::fs::lchown(folder, Some(fresh.uid()), Some(fresh.gid()))?;
    fs::set_permissions(folder, fresh.permissions())?;
    let mut names = vec![0; ATTRIBUTE_NAMES_BYTES];
    // Not every file system has extended attributes.
    let length = rustix::fs::llistxattr(folder, &mut names[..]).unwrap_or(0);
    // A security module's labels are not the turn's.
    let is_settable = |name: &&[u8]| !name.is_empty() && !name.starts_with(b"security.");
    for name in names[..length].split(|&byte| byte == 0).filter(is_settable) {
        rustix::fs::lremovexattr(folder, name)?;
    }
    Ok(())
}
