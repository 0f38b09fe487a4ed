//! Which files a process sees, as a list of mounts. [`mounts`](super::mounts) carries it out.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::containment::absolute;
use crate::exec::{Isolation, StandIn};

/// What every sandbox can read, where it exists.
const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /nix/store /gnu/store /snap";
/// Only root can read these, but a sandbox may be root's.
const SYSTEM_SECRETS: &str = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private \
    /etc/pki/tls/private /etc/krb5.keytab /etc/remuda";
/// In a user namespace root's files seem to be nobody's, and `ssh` refuses to run if it includes such a file.
const SSH_INCLUDES: &str = "/etc/ssh/ssh_config.d";
const DEVICES: &str = "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty";
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

/// What is at a path. Where one path is given twice, the later variant wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Content {
    /// The host's files, read-only, unless a folder above already shows them.
    Readable,
    /// This folder of the host's, in place of what the host has there.
    StandIn(PathBuf),
    Writable,
    /// The host's files, read-only, where a folder above would let them be written.
    Frozen,
    /// An empty folder, or a file that cannot be opened.
    Hidden,
    Link(PathBuf),
    Processes,
    Terminals,
    SharedMemory,
}

pub(super) struct Mount {
    pub(super) place: PathBuf,
    pub(super) content: Content,
    /// The place lies in a folder of the view's own, so it can be made without touching the host's files.
    pub(super) may_make_place: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct View {
    /// It starts from an empty root, rather than from all that the host has.
    pub(super) is_sandbox: bool,
    wanted: Vec<(PathBuf, Content)>,
}

impl View {
    /// The host's files, but for `hidden`.
    pub(super) fn covering(isolation: &Isolation, hidden: Vec<PathBuf>) -> Self {
        let mut view = Self { is_sandbox: false, wanted: Vec::new() };
        view.add(absolute(&isolation.readable), &Content::Readable);
        view.add(absolute(&isolation.writable), &Content::Writable);
        view.add(hidden, &Content::Hidden);
        if !super::is_root() {
            view.add([SSH_INCLUDES], &Content::Hidden);
        }
        view
    }

    /// The system, and what `isolation` names.
    pub(super) fn sandbox(isolation: &Isolation, hidden: Vec<PathBuf>) -> Self {
        let mut view = Self { is_sandbox: true, ..Self::covering(isolation, hidden) };
        view.add(SYSTEM.split_whitespace(), &Content::Readable);
        view.add(SYSTEM_SECRETS.split_whitespace(), &Content::Hidden);
        view.add(DEVICES.split_whitespace(), &Content::Writable);
        view.add(&isolation.sandbox.frozen, &Content::Frozen);
        for StandIn { place, folder } in &isolation.sandbox.stand_ins {
            view.add([place], &Content::StandIn(folder.clone()));
        }
        view
    }

    fn add(&mut self, paths: impl IntoIterator<Item: Into<PathBuf>>, content: &Content) {
        self.wanted.extend(paths.into_iter().map(|path| (path.into(), content.clone())));
    }

    /// The mounts that give this view, with each folder before what it holds. It reads the host's files.
    pub(super) fn mounts(&self) -> Vec<Mount> {
        let root = if self.is_sandbox { Content::Hidden } else { Content::Writable };
        let mut mounts: Vec<Mount> = Vec::new();
        for (place, content) in self.by_real_place() {
            let enclosing = mounts.iter().rfind(|mount| place.starts_with(&mount.place));
            let around = enclosing.map_or(&root, |mount| &mount.content);
            let is_own = matches!(around, Content::Hidden | Content::StandIn(_));
            let is_needed = match content {
                Content::Readable | Content::Link(_) => is_own,
                // In a stand-in too: `remuda` would start a second node there, which would sweep the workspace away.
                Content::Hidden => !is_own || *around != Content::Hidden && place.is_dir(),
                Content::Writable => *around != Content::Writable,
                Content::Frozen => *around == Content::Writable,
                Content::StandIn(_) => is_own || place.is_dir(),
                Content::Processes | Content::Terminals | Content::SharedMemory => true,
            };
            if is_needed {
                mounts.push(Mount { place, content, may_make_place: is_own });
            }
        }
        mounts
    }

    /// What is wanted at each place that exists, and the links that lead to those places.
    fn by_real_place(&self) -> BTreeMap<PathBuf, Content> {
        let mut places = BTreeMap::new();
        for (path, content) in &self.wanted {
            // A turn could have planted a frozen link, in order to be shown what it leads to.
            let resolved = if *content == Content::Frozen { resolve_folder_of(path) } else { resolve(path) };
            let Some((place, links)) = resolved else { continue };
            let is_usable = matches!(content, Content::StandIn(_)) || place.symlink_metadata().is_ok();
            // The root cannot be mounted over, and the kernel's own folders are not the host's to give.
            if !is_usable || place.parent().is_none() || place.starts_with("/proc") {
                continue;
            }
            if *content != Content::Hidden {
                places.extend(links.into_iter().map(|(link, target)| (link, Content::Link(target))));
            }
            let known = places.entry(place).or_insert(Content::Readable);
            *known = content.clone().max(known.clone());
        }
        if self.is_sandbox {
            places.extend(DEVICE_LINKS.map(|(link, target)| (link.into(), Content::Link(target.into()))));
            places.insert("/proc".into(), Content::Processes);
            places.insert("/dev/pts".into(), Content::Terminals);
            places.insert("/dev/shm".into(), Content::SharedMemory);
        }
        places
    }
}

/// A real place, and each link on the way there with its target.
type Resolved = (PathBuf, Vec<(PathBuf, PathBuf)>);

/// As [`resolve`], but a link at the very end is not followed.
fn resolve_folder_of(path: &Path) -> Option<Resolved> {
    let (folder, links) = resolve(path.parent()?)?;
    Some((folder.join(path.file_name()?), links))
}

/// Where `path` really is. It need not exist.
fn resolve(path: &Path) -> Option<Resolved> {
    let mut place = PathBuf::new();
    let mut links = Vec::new();
    let mut rest = path.to_owned();
    while links.len() <= MAX_LINKS {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Some((place, links)) };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::ParentDir => _ = place.pop(),
            Component::CurDir => {}
            _ => place.push(part),
        }
        if let Ok(target) = fs::read_link(&place) {
            after = target.join(after);
            links.push((place.clone(), target));
            place.pop();
        }
        rest = after;
    }
    None
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_innermost_path_decides_and_links_lead_where_they_did() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for name in ["tools/bin", "tools/key", "state/work/bin", "state/work/hooks", "elsewhere"] {
            fs::create_dir_all(root.join(name)).unwrap();
        }
        for (link, target) in
            [("link", "state/../tools"), ("state/work/planted", "../../elsewhere"), ("loop", "loop")]
        {
            symlink(target, root.join(link)).unwrap();
        }
        let paths = |names: &str| names.split(' ').map(|name| root.join(name)).collect::<Vec<_>>();
        let mut isolation = Isolation {
            readable: paths("link tools/bin state/work/bin missing loop"),
            writable: paths("state/work"),
            ..Isolation::default()
        };
        isolation.sandbox.frozen = paths("state/work/hooks state/work/planted");
        let shown = |view: View| -> Vec<_> {
            let show = |mount: Mount| {
                let inside = mount.place.strip_prefix(&root).ok()?;
                Some(format!("{} {:?}", inside.display(), mount.content))
            };
            view.mounts().into_iter().filter_map(show).collect()
        };
        let hidden = paths("state link/key");
        assert_eq!(
            shown(View::covering(&isolation, hidden.clone())),
            ["state Hidden", "state/work Writable", "tools/key Hidden"]
        );
        assert_eq!(
            shown(View::sandbox(&isolation, hidden)),
            [
                r#"link Link("state/../tools")"#,
                "state/work Writable",
                "state/work/hooks Frozen",
                "state/work/planted Frozen",
                "tools Readable",
                "tools/key Hidden",
            ]
        );
    }
}
