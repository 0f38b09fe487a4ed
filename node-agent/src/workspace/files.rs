//! File operations in folders that a turn has had its hands on.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use remuda_common::content::{Blob, Hasher};
use remuda_system::files::{make_folder_private, remove_entry, set_modified, symlink};
use remuda_system::paths::RealPath;

/// How many symbolic links one path may lead through. The kernel has the same limit.
const MAX_LINKS: usize = 40;

pub(crate) fn is_real_directory(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|about| about.is_dir())
}

/// Removes whatever is at `path`, read-only folders included, and follows no link.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    let removed = if is_real_directory(path) { fs::remove_dir_all(path) } else { remove_entry(path) };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && is_real_directory(path) => {
            let mut folders = vec![path.to_owned()];
            while let Some(folder) = folders.pop() {
                make_folder_private(&folder)?;
                for child in children(&folder) {
                    if is_real_directory(&child) {
                        folders.push(child);
                    } else {
                        remove_entry(&child)?;
                    }
                }
            }
            fs::remove_dir_all(path)
        }
        other => other,
    }
}

/// Writes a file in place of whatever is at `path`. A link there could lead to any file of the node's user.
pub(crate) fn write_afresh(path: &Path, content: &str) -> io::Result<()> {
    remove(path)?;
    io::Write::write_all(&mut fs::File::create_new(path)?, content.as_bytes())
}

/// Removes `paths`, but for those that are in, or hold, one of `spared`, and gives what it removed. All
/// are relative to `root`.
pub(super) fn remove_all_but(
    root: &Path,
    mut paths: Vec<PathBuf>,
    spared: &BTreeSet<PathBuf>,
) -> io::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    while let Some(path) = paths.pop() {
        // Without a trailing slash, which would follow a link.
        let path: PathBuf = path.components().collect();
        if path.ancestors().any(|around| spared.contains(around)) {
            continue;
        }
        let holds_spared = spared.range(path.clone()..).next().is_some_and(|next| next.starts_with(&path));
        if holds_spared && is_real_directory(&root.join(&path)) {
            paths.extend(children(&root.join(&path)).filter_map(|child| Some(path.join(child.file_name()?))));
        } else {
            remove(&root.join(&path))?;
            removed.push(path);
        }
    }
    Ok(removed)
}

/// Everything under `folder`, with what is known of it. No link is followed.
pub(crate) fn descendants(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> + use<> {
    let mut pending: Vec<_> = children(folder).collect();
    std::iter::from_fn(move || {
        loop {
            let path = pending.pop()?;
            let Ok(about) = fs::symlink_metadata(&path) else { continue };
            if about.is_dir() {
                pending.extend(children(&path));
            }
            return Some((path, about));
        }
    })
}

pub(super) fn is_under(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

pub(super) fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Whether the way to `path` passes through no link. `root` must be canonical.
pub(crate) fn is_reachable(root: &Path, path: &Path) -> bool {
    let folder = root.join(path.parent().unwrap_or(Path::new("")));
    folder.real_path().is_ok_and(|real| real == folder)
}

/// Makes sure that `path` is a folder, and not a link to one.
pub(super) fn ensure_directory(path: &Path) -> io::Result<()> {
    if is_real_directory(path) {
        return Ok(());
    }
    remove(path)?;
    fs::create_dir_all(path)
}

/// `path` in its shortest form, if it names something below a root and outside `.git`.
pub(crate) fn plain_relative(path: &str) -> Option<PathBuf> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    let plain: PathBuf = parts.collect();
    let is_plain = |part| matches!(part, Component::Normal(name) if name != ".git");
    (plain.components().all(is_plain) && !plain.as_os_str().is_empty() && !path.contains('\0'))
        .then_some(plain)
}

/// Where `path` leads with links followed, if that is inside `root`. It need not exist.
pub(crate) fn resolve_inside(root: &Path, path: impl AsRef<Path>) -> Option<PathBuf> {
    let root = root.real_path().ok()?;
    let parts =
        |path: &Path| path.components().rev().map(|part| PathBuf::from(part.as_os_str())).collect::<Vec<_>>();
    let mut resolved = root.clone();
    let mut remaining = parts(path.as_ref());
    let mut links = 0;
    while let Some(part) = remaining.pop() {
        if part == Path::new("..") {
            resolved.pop();
        } else if let Ok(target) = fs::read_link(resolved.join(&part)) {
            links += 1;
            remaining.extend(parts(&target));
        } else if part != Path::new(".") {
            resolved.push(part);
        }
        if links > MAX_LINKS {
            return None;
        }
    }
    resolved.starts_with(&root).then_some(resolved)
}

/// As [`resolve_inside`], but a link at the very end is not followed.
pub(super) fn entry_inside(root: &Path, path: &Path) -> Option<PathBuf> {
    Some(resolve_inside(root, path.parent()?)?.join(path.file_name()?))
}

/// Copies a file or a folder. Links inside a folder are copied as links.
pub(super) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut pending = vec![(from.real_path()?, to.to_owned())];
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    while let Some((from, to)) = pending.pop() {
        let kind = fs::symlink_metadata(&from)?.file_type();
        if kind.is_dir() {
            ensure_directory(&to)?;
            pending.extend(
                children(&from).filter_map(|child| Some((child.clone(), to.join(child.file_name()?)))),
            );
            continue;
        }
        remove(&to)?;
        if kind.is_symlink() {
            symlink(&fs::read_link(&from)?, &to)?;
        } else if kind.is_file() {
            copy_with_time(&from, &to)?;
        }
    }
    Ok(())
}

/// Git and build tools judge a file by its time, so a copy must keep it.
pub(super) fn copy_with_time(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    set_modified(to, fs::metadata(from)?.modified()?)
}

/// Refuses anything but a regular file, since reading a pipe would never end.
pub(crate) fn hash_file(path: &Path) -> io::Result<Blob> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut file = fs::File::open(path)?;
    let mut hasher = Hasher::default();
    let mut buffer = vec![0; 64 * 1024];
    loop {
        match io::Read::read(&mut file, &mut buffer)? {
            0 => return Ok(hasher.finish()),
            count => hasher.update(&buffer[..count]),
        }
    }
}

/// A regular file of at most `limit` bytes.
pub(crate) fn read_small(path: &Path, limit: usize) -> Option<Vec<u8>> {
    fs::symlink_metadata(path).ok().filter(|about| about.is_file() && about.len() <= limit as u64)?;
    fs::read(path).ok()
}
