//! What a folder holds, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

#[derive(PartialEq, Eq)]
pub(crate) enum Entry {
    Folder,
    /// Of a file's mode, git keeps only whether its owner may run it.
    File {
        executable: bool,
        content: Vec<u8>,
    },
    Link(PathBuf),
    /// A FIFO, a socket or a device.
    Special,
}

impl fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder => write!(formatter, "a folder"),
            Self::File { executable, content } => {
                let kind = if *executable { "an executable file" } else { "a file" };
                write!(
                    formatter,
                    "{kind} that begins \"{}\"",
                    content[..content.len().min(60)].escape_ascii()
                )
            }
            Self::Link(target) => write!(formatter, "a link to {target:?}"),
            Self::Special => write!(formatter, "a special file"),
        }
    }
}

/// Everything under a folder apart from its own `.git`, by relative path.
pub(crate) struct Tree(pub BTreeMap<PathBuf, Entry>);

impl Tree {
    pub(crate) fn read(root: &Path) -> Self {
        let (mut entries, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
        while let Some(folder) = folders.pop() {
            for found in fs::read_dir(&folder).unwrap_or_else(|error| panic!("{folder:?}: {error}")) {
                let path = found.unwrap().path();
                if path == root.join(".git") {
                    continue;
                }
                let metadata =
                    fs::symlink_metadata(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
                let entry = if metadata.is_dir() {
                    folders.push(path.clone());
                    Entry::Folder
                } else if metadata.is_symlink() {
                    Entry::Link(fs::read_link(&path).unwrap())
                } else if metadata.is_file() {
                    let content = fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
                    Entry::File { executable: metadata.permissions().mode() & 0o100 != 0, content }
                } else {
                    Entry::Special
                };
                entries.insert(path.strip_prefix(root).unwrap().to_owned(), entry);
            }
        }
        Self(entries)
    }

    /// A line for each path at which the two differ, with this tree's entry first.
    pub(crate) fn differences(&self, other: &Self) -> Vec<String> {
        let paths: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        let pairs = paths.into_iter().map(|path| (path, self.0.get(path), other.0.get(path)));
        pairs
            .filter(|(_, ours, theirs)| ours != theirs)
            .map(|(path, ours, theirs)| format!("{path:?}: {ours:?} against {theirs:?}"))
            .collect()
    }
}
