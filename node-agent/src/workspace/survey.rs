//! A walk over whatever a turn left, before git is let near it. Git waits for ever on a pipe, and
//! passes over a folder that it cannot read.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::failure::Failure;
use remuda_common::note::NoteKind;
use remuda_system::files::grant_to_owner;

use super::checkout::Checkout;
use super::files;
use crate::disk::off_thread;
use crate::notes::Notes;

/// A folder with one of these in it is a virtualenv, or a tool's cache such as Cargo's.
const DEPENDENCY_MARKS: [&str; 2] = ["pyvenv.cfg", "CACHEDIR.TAG"];
const OWNER_READS: u32 = 0o400;
const OWNER_LISTS: u32 = 0o500;
const OWNER_DOES_ALL: u32 = 0o700;

/// Its paths are relative to the tree's root.
#[derive(Default)]
pub(super) struct Survey {
    /// Folders that package managers fill.
    pub(super) dependencies: Vec<PathBuf>,
    /// Folders below the root that have a `.git` of their own.
    pub(super) repositories: Vec<PathBuf>,
    mended: Vec<(NoteKind, PathBuf)>,
}

impl Checkout {
    /// Removes special files from `tree`, and opens its folders to their owner.
    pub(super) async fn survey(&self, tree: &Path, notes: &mut Notes) -> Result<Survey, Failure> {
        let walk = Walk {
            root: tree.to_owned(),
            skipped: self.spec.private_paths(),
            finds_dependencies: self.spec.detects,
            survey: Survey::default(),
        };
        let survey = off_thread(move || Ok(walk.run())).await?;
        // The turn's git directory is made afresh, so there is nothing to report about it.
        for (kind, path) in survey.mended.iter().filter(|(_, path)| !path.starts_with(".git")) {
            notes.add(*kind, path);
        }
        Ok(survey)
    }
}

struct Walk {
    root: PathBuf,
    skipped: Vec<PathBuf>,
    finds_dependencies: bool,
    survey: Survey,
}

impl Walk {
    fn run(mut self) -> Survey {
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            folders.extend(self.visit(&folder));
        }
        self.survey
    }

    /// Gives the folders inside `folder`.
    fn visit(&mut self, folder: &Path) -> Vec<PathBuf> {
        let place = self.root.join(folder);
        let is_root = folder.as_os_str().is_empty();
        if grant_to_owner(&place, OWNER_DOES_ALL).is_some_and(|before| before & OWNER_LISTS != OWNER_LISTS) {
            self.survey
                .mended
                .push((NoteKind::MadeReadable, if is_root { ".".into() } else { folder.to_owned() }));
        }
        let entries: Vec<_> = fs::read_dir(&place).into_iter().flatten().flatten().collect();
        let is_marked =
            || entries.iter().any(|entry| DEPENDENCY_MARKS.iter().any(|mark| entry.file_name() == *mark));
        if self.finds_dependencies && !is_root && (folder.ends_with("node_modules") || is_marked()) {
            self.survey.dependencies.push(folder.to_owned());
            return Vec::new();
        }
        let mut inner = Vec::new();
        for entry in entries {
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            let path = folder.join(&name);
            if name == ".git" && !is_root && !folder.starts_with(".git") {
                self.survey.repositories.push(folder.to_owned());
            }
            if kind.is_dir() {
                inner.extend(Some(path).filter(|path| !self.skipped.contains(path)));
            } else if !kind.is_file() && !kind.is_symlink() {
                let _ = files::remove(&entry.path());
                self.survey.mended.push((NoteKind::SpecialFile, path));
            } else if kind.is_file() && is_read_by_git(folder, &name) && make_readable(&entry.path()) {
                self.survey.mended.push((NoteKind::MadeReadable, path));
            }
        }
        inner
    }
}

/// Other files are mended only once git has said that they changed.
fn is_read_by_git(folder: &Path, name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".git") || folder.starts_with(".git")
}

/// Whether the file had to be changed for its owner to read it.
pub(super) fn make_readable(file: &Path) -> bool {
    grant_to_owner(file, OWNER_READS).is_some()
}
