//! Giving this process a [`View`], in a mount namespace of its own.
//!
//! Every mount is first made detached, while the host's files are still in sight. They are attached only once a
//! sandbox has left the host's root, and no link is followed then, because an earlier turn may have planted one.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};

use super::sys::{self, Depth};
use super::view::{Content, Mount, View};
use super::{is_root, namespaces};

/// Through these, root's uid could change the whole machine even with no capabilities.
const KERNEL_CONTROLS: [&str; 7] =
    ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi", "/proc/scsi"];
const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;

/// Afterwards this process has no means to undo the mounts. It must have one thread.
pub(super) fn enter(view: &View) -> io::Result<()> {
    let directory = std::env::current_dir()?;
    let mounts = view.mounts();
    let has_user_namespace = view.is_sandbox || !is_root();
    // A sandbox's shim has made one already.
    namespaces::unshare_mounts(has_user_namespace && !view.is_sandbox)?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .map_err(|error| failed("keep mounts from spreading to", Path::new("/"), error))?;

    let detach = |mount: &Mount| detached(mount).map_err(|error| failed("prepare", &mount.place, error));
    let sources = mounts.iter().map(detach).collect::<io::Result<Vec<_>>>()?;
    let root = view.is_sandbox.then(enter_empty_root).transpose();
    let root = root.map_err(|error| failed("replace", Path::new("/"), error))?;
    for (mount, source) in mounts.iter().zip(&sources) {
        attach(mount, source.as_ref()).map_err(|error| failed("mount", &mount.place, error))?;
    }
    // These had to stay writable until the places in them were made.
    let covers = mounts.iter().zip(&sources).filter(|(mount, _)| mount.content == Content::Hidden);
    for empty in covers.filter_map(|(_, source)| source.as_ref()).chain(&root) {
        sys::restrict_mount(empty.as_fd(), READ_ONLY, Depth::Top)?;
    }
    if view.is_sandbox && is_root() {
        freeze_kernel_controls()?;
    }
    // The old working directory still leads to what has been covered.
    std::env::set_current_dir(&directory).map_err(|error| failed("enter", &directory, error))?;
    namespaces::drop_capabilities(has_user_namespace)
}

fn failed(action: &str, path: &Path, error: impl Into<io::Error>) -> io::Error {
    io::Error::other(format!("cannot {action} {}: {}", path.display(), error.into()))
}

/// `None` for a link, which needs no mount.
fn detached(Mount { place, content, .. }: &Mount) -> io::Result<Option<OwnedFd>> {
    Ok(Some(match content {
        Content::Link(_) => return Ok(None),
        Content::Writable => copy_of(place, MountAttrFlags::empty())?,
        Content::Readable | Content::Frozen => copy_of(place, READ_ONLY)?,
        Content::StandIn(folder) => {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            // An earlier turn may have locked itself out.
            fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
            copy_of(folder, MountAttrFlags::empty())?
        }
        Content::Hidden if place.is_dir() => new_file_system("tmpfs", &[("mode", "755")])?,
        // Not even root can open a device where devices are forbidden.
        Content::Hidden => copy_of(Path::new("/dev/null"), MountAttrFlags::MOUNT_ATTR_NODEV)?,
        // Linux refuses a new one where parts of the old are masked, as they are in a container.
        Content::Processes => {
            new_file_system("proc", &[]).or_else(|_| copy_of(place, MountAttrFlags::empty()))?
        }
        Content::Terminals => new_file_system("devpts", &[("ptmxmode", "666"), ("mode", "620")])?,
        Content::SharedMemory => new_file_system("tmpfs", &[])?,
    }))
}

fn copy_of(path: &Path, restrictions: MountAttrFlags) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let copy = mount::open_tree(CWD, path, flags)?;
    if !restrictions.is_empty() {
        sys::restrict_mount(copy.as_fd(), restrictions, Depth::All)?;
    }
    Ok(copy)
}

fn new_file_system(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        mount::fsconfig_set_string(&context, *key, *value)?;
    }
    mount::fsconfig_create(&context)?;
    let mut restrictions = MountAttrFlags::MOUNT_ATTR_NOSUID;
    restrictions.set(MountAttrFlags::MOUNT_ATTR_NODEV, kind != "devpts");
    restrictions.set(MountAttrFlags::MOUNT_ATTR_NOEXEC, kind != "tmpfs");
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, restrictions)?)
}

/// Makes an empty file system the root, and lets go of the host's.
fn enter_empty_root() -> io::Result<OwnedFd> {
    let root = new_file_system("tmpfs", &[("mode", "755")])?;
    // A new root has to be attached somewhere first, and every node has this folder.
    mount::move_mount(&root, "", CWD, "/proc", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    rustix::process::fchdir(&root)?;
    // This stacks the old root on the new one; see pivot_root(2).
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(root)
}

fn attach(mount: &Mount, source: Option<&OwnedFd>) -> io::Result<()> {
    let (parent, name) = mount.place.parent().zip(mount.place.file_name()).ok_or(Errno::INVAL)?;
    let mut folder = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    for part in parent.iter().skip(1) {
        folder = open_place(&folder, part, FileType::Directory, mount.may_make_place)?;
    }
    let Some(source) = source else {
        return match &mount.content {
            Content::Link(target) => make_link(&folder, name, target),
            _ => Ok(()),
        };
    };
    let place = open_place(&folder, name, kind_of(source)?, mount.may_make_place)?;
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(source, "", &place, "", by_descriptor)?)
}

fn kind_of(entry: &OwnedFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(entry)?.st_mode))
}

/// Opens an entry of `folder` on which something of that `kind` can be mounted, without following it. With
/// `may_make`, it replaces one that is missing or does not fit.
fn open_place(folder: &OwnedFd, name: &OsStr, kind: FileType, may_make: bool) -> io::Result<OwnedFd> {
    let open = || {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let place = rustix::fs::openat(folder, name, flags, Mode::empty())?;
        let found = kind_of(&place)?;
        let fits = found.is_dir() == kind.is_dir() && found.is_symlink() == kind.is_symlink();
        if fits { Ok(place) } else { Err(io::Error::from(Errno::EXIST)) }
    };
    // Sandboxes share their home, so another may be doing the same. The last `open` says whether it worked.
    match open() {
        Err(error) if may_make && error.kind() == io::ErrorKind::AlreadyExists => {
            let _ = rustix::fs::renameat(
                folder,
                name,
                folder,
                format!("moved-aside-{:x}", super::uptime().as_nanos()),
            );
        }
        Err(_) if may_make => {}
        opened => return opened,
    }
    let _ = match kind {
        FileType::Directory => rustix::fs::mkdirat(folder, name, Mode::from_raw_mode(0o755)),
        _ => rustix::fs::mknodat(folder, name, FileType::RegularFile, Mode::from_raw_mode(0o600), 0),
    };
    open()
}

fn make_link(folder: &OwnedFd, name: &OsStr, target: &Path) -> io::Result<()> {
    let existing = rustix::fs::readlinkat(folder, name, Vec::new());
    if existing.is_ok_and(|existing| existing.as_bytes() != target.as_os_str().as_encoded_bytes()) {
        let _ = rustix::fs::unlinkat(folder, name, AtFlags::empty());
    }
    match rustix::fs::symlinkat(target, folder, name) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn freeze_kernel_controls() -> io::Result<()> {
    for path in KERNEL_CONTROLS.map(Path::new).into_iter().filter(|path| path.exists()) {
        let copy = copy_of(path, READ_ONLY)?;
        mount::move_mount(&copy, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    Ok(())
}
