//! The projects in a tree, and the folders that hold their dependencies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use remuda_common::content::sha256;
use remuda_common::failure::Failure;
use remuda_common::project::{Ecosystem, Manifests, Project, is_manifest};

use super::checkout::Checkout;
use super::files;
use super::git::{self, Entry};

/// The entries of the index that decide how a tree is readied, each with its object's id.
#[derive(Default)]
pub(super) struct TrackedFiles {
    manifests: BTreeMap<PathBuf, String>,
    pub(super) gitlinks: BTreeMap<PathBuf, String>,
}

impl Checkout {
    /// Notes the manifests and submodules in the index and, if detection is on, the projects' dependency folders.
    pub(crate) async fn read_tracked_files(&mut self) -> Result<(), Failure> {
        let listing = self.git.call(&["ls-files", "-z", "--stage"]).run().await?;
        self.tracked = TrackedFiles::default();
        for Entry { mode, id, path } in git::fields(&listing).filter_map(Entry::parse) {
            if mode == git::GITLINK {
                self.tracked.gitlinks.insert(path.to_owned(), id.to_owned());
            } else if is_manifest(path) {
                self.tracked.manifests.insert(path.to_owned(), id.to_owned());
            }
        }
        if self.spec.detects {
            let manifests = self.manifests();
            let expected =
                self.projects().iter().flat_map(|project| manifests.dependency_folders(project)).collect();
            self.add_dependencies(expected).await?;
        }
        Ok(())
    }

    pub(crate) fn detects(&self) -> bool {
        self.spec.detects
    }

    pub(crate) fn manifests(&self) -> Manifests {
        self.tracked.manifests.keys().collect()
    }

    pub(crate) fn projects(&self) -> Vec<Project> {
        self.manifests().projects(&self.spec.dir)
    }

    /// Changes whenever a file that lists the project's dependencies does.
    pub(crate) fn digest_of(&self, project: &Project) -> String {
        let own = self.tracked.manifests.iter().filter(|(file, _)| lists_dependencies(project, file));
        sha256(own.map(|(file, id)| format!("{id} {}\n", file.display())).collect::<String>().as_bytes())
    }

    /// Whether the run has changed what the project depends on.
    pub(crate) async fn has_new_dependencies(&self, project: &Project) -> Result<bool, Failure> {
        if self.spec.base.is_empty() || self.spec.base == self.current {
            return Ok(false);
        }
        let changes = self.changes(&self.spec.base, &self.current).await?;
        Ok(changes.iter().any(|change| lists_dependencies(project, &change.path)))
    }

    /// Whether the submitter brings this path along with `copy`, so that nothing is to be installed there.
    pub(crate) fn is_copied(&self, path: &Path) -> bool {
        self.users_checkout().is_some()
            && path.strip_prefix(&self.root).is_ok_and(|inside| files::is_under(inside, &self.spec.copy))
    }

    /// The folders that may hold installed packages, grouped by the installation that fills them.
    pub(crate) fn package_folders(&self) -> Vec<(Ecosystem, Vec<PathBuf>)> {
        let manifests = self.manifests();
        let in_tree = self.projects().into_iter().filter(|project| project.ecosystem != Ecosystem::Rust);
        let in_tree = in_tree.map(|project| {
            let places = manifests.dependency_folders(&project).into_iter();
            let folders = places.filter(|place| files::is_reachable(&self.root, place));
            let folders = folders.map(|place| self.root.join(place)).filter(|folder| !self.is_copied(folder));
            (project.ecosystem, folders.collect())
        });
        let virtualenvs = files::children(&self.tools).filter(|folder| folder.join("pyvenv.cfg").is_file());
        in_tree.chain(virtualenvs.map(|folder| (Ecosystem::Python, vec![folder]))).collect()
    }

    /// Whether `folder`, which is in the tree, holds dependencies and no tracked file.
    pub(crate) fn holds_dependencies(&self, folder: &Path) -> bool {
        let is_one = |place: &Path| {
            files::is_under(place, &self.dependencies) && files::is_reachable(&self.root, place)
        };
        folder.strip_prefix(&self.root).is_ok_and(is_one)
    }

    /// Keeps what an installation that nobody asked for did to the tree out of the step's commit. Says
    /// whether it made files that git does not ignore.
    pub(crate) async fn disown_installation(&mut self) -> Result<bool, Failure> {
        self.restore_tracked_files().await?;
        self.prepare_own_git_directory()?;
        let unignored =
            ["ls-files", "-z", "--others", "--exclude-standard", "--directory", "--no-empty-directory"];
        let made = self.git.call(&unignored).paths().await?;
        let has_made = !made.is_empty();
        self.add_dependencies(made.iter().map(|path| path.components().collect()).collect()).await?;
        Ok(has_made)
    }

    /// Keeps these paths out of every commit, and spares them when the tree is cleaned. A folder with
    /// tracked files in it is the repository's own, whatever it is called.
    pub(crate) async fn add_dependencies(&mut self, mut paths: Vec<PathBuf>) -> Result<(), Failure> {
        paths.retain(|path| !files::is_under(path, &self.dependencies));
        // A command line has a limit.
        for paths in paths.chunks(1000) {
            let tracked = self.git.call(&["ls-files", "-z", "--"]).args(paths).paths().await?;
            let is_untracked = |path: &&PathBuf| !tracked.iter().any(|file| file.starts_with(path));
            self.dependencies.extend(paths.iter().filter(is_untracked).cloned());
        }
        Ok(())
    }
}

fn lists_dependencies(project: &Project, file: &Path) -> bool {
    file.starts_with(&project.folder) && project.ecosystem.lists_dependencies(file)
}
