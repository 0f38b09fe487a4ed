//! The projects in a tree, and the folders that hold their dependencies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use remuda_common::content::sha256;
use remuda_common::failure::Failure;
use remuda_common::project::{Manifests, Project, is_manifest};

use super::checkout::Checkout;
use super::files;
use super::git::{self, Entry};

/// The entries of the index that decide how a tree is readied, each with its object's id.
#[derive(Default)]
pub(super) struct Stock {
    manifests: BTreeMap<PathBuf, String>,
    pub(super) gitlinks: BTreeMap<PathBuf, String>,
}

impl Checkout {
    pub(crate) async fn take_stock(&mut self) -> Result<(), Failure> {
        let listing = self.git.call(&["ls-files", "-z", "--stage"]).run().await?;
        self.stock = Stock::default();
        for Entry { mode, id, path } in git::fields(&listing).filter_map(Entry::parse) {
            if mode == git::GITLINK {
                self.stock.gitlinks.insert(path.to_owned(), id.to_owned());
            } else if is_manifest(path) {
                self.stock.manifests.insert(path.to_owned(), id.to_owned());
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
        self.stock.manifests.keys().collect()
    }

    pub(crate) fn projects(&self) -> Vec<Project> {
        self.manifests().projects(&self.spec.dir)
    }

    /// Changes whenever a file that lists the project's dependencies does.
    pub(crate) fn digest_of(&self, project: &Project) -> String {
        let own = self.stock.manifests.iter().filter(|(file, _)| lists_dependencies(project, file));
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
