//! Recognising the projects in a repository from the names of its tracked files.
//!
//! A node uses this to ready a workspace that has no `setup`. The command line uses it to say what the
//! node will do, and `remuda init` to write that down.

mod recipe;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use self::recipe::{Host, Recipe};

/// Projects that are readied in one workspace.
const MAX_PROJECTS: usize = 8;
/// How far below the root a project with a lock file of its own is looked for.
const MAX_DEPTH: usize = 2;
/// Folders whose manifests are samples or other people's, and not projects to build.
const ASIDES: [&str; 15] = [
    "example",
    "examples",
    "sample",
    "samples",
    "template",
    "templates",
    "docs",
    "doc",
    "test",
    "tests",
    "testdata",
    "fixtures",
    "vendor",
    "third_party",
    "node_modules",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ecosystem {
    Python,
    Node,
    Rust,
    Go,
}

impl Ecosystem {
    const ALL: [Self; 4] = [Self::Python, Self::Node, Self::Rust, Self::Go];

    /// Any of these makes a folder a project.
    fn manifests(self) -> &'static [&'static str] {
        match self {
            Self::Python => &["pyproject.toml", "setup.py", "setup.cfg", "requirements.txt"],
            Self::Node => &["package.json"],
            Self::Rust => &["Cargo.toml"],
            Self::Go => &["go.mod", "go.work"],
        }
    }

    /// With one of these a project stands alone, rather than being a member of the one above it.
    fn lock_files(self) -> &'static [&'static str] {
        match self {
            Self::Python => &["uv.lock", "poetry.lock", "requirements.txt"],
            Self::Node => &["package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml", "yarn.lock"],
            Self::Rust => &["Cargo.lock"],
            Self::Go => &["go.sum"],
        }
    }

    /// Whether a change to this file can change what is installed.
    pub fn lists_dependencies(self, file: &Path) -> bool {
        let name = file.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_other = match self {
            Self::Python => name.ends_with(".txt") && file.to_string_lossy().contains("requirements"),
            Self::Node => ["pnpm-workspace.yaml", ".yarnrc.yml", ".npmrc"].contains(&name),
            Self::Rust | Self::Go => false,
        };
        is_other || self.manifests().contains(&name) || self.lock_files().contains(&name)
    }
}

/// Whether recognising a project, or installing for it, depends on this file.
pub fn is_manifest(file: &Path) -> bool {
    Ecosystem::ALL.iter().any(|ecosystem| ecosystem.lists_dependencies(file))
}

/// Whether `path` is inside a folder of samples, tests or other people's code.
pub fn is_aside(path: &Path) -> bool {
    let mut parts = path.iter().filter_map(|part| part.to_str());
    // Go's tools pass over a folder that starts with an underscore, so its projects write `_examples`.
    parts.any(|part| ASIDES.contains(&part.trim_matches('_')) || part.starts_with('.'))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Project {
    pub ecosystem: Ecosystem,
    /// Empty for the repository's root.
    pub folder: PathBuf,
}

impl Project {
    /// The virtualenv that a Python project has in the user's `checkout`, as a path from its root.
    pub fn virtualenv_in(&self, checkout: &Path) -> Option<PathBuf> {
        if self.ecosystem != Ecosystem::Python {
            return None;
        }
        let mut places = [".venv", "venv"].into_iter().map(|name| self.folder.join(name));
        places.find(|place| checkout.join(place).join("pyvenv.cfg").is_file())
    }
}

/// The Python environment that is active in a shell with these variables.
pub fn active_python(variable: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    // Conda activates its own environment in every shell, and that was made for no project.
    let is_condas_own = variable("CONDA_DEFAULT_ENV").as_deref() == Some("base");
    let conda = if is_condas_own { None } else { variable("CONDA_PREFIX") };
    let mut prefixes = variable("VIRTUAL_ENV").into_iter().chain(conda).map(PathBuf::from);
    prefixes.find(|prefix| prefix.is_absolute() && prefix.join("bin/python").exists())
}

/// A repository's tracked manifests and lock files.
#[derive(Clone, Default)]
pub struct Manifests(BTreeSet<PathBuf>);

impl<P: AsRef<Path>> FromIterator<P> for Manifests {
    fn from_iter<I: IntoIterator<Item = P>>(files: I) -> Self {
        let manifests = files.into_iter().filter(|file| is_manifest(file.as_ref()));
        Self(manifests.map(|file| file.as_ref().to_owned()).collect())
    }
}

impl Manifests {
    fn has(&self, folder: &Path, name: &str) -> bool {
        self.0.contains(&folder.join(name))
    }

    /// The folders that hold one of the ecosystem's manifests, outermost first.
    fn folders_of(&self, ecosystem: Ecosystem) -> BTreeSet<&Path> {
        let is_own = |file: &&PathBuf| ecosystem.manifests().iter().any(|name| file.ends_with(name));
        self.0.iter().filter(is_own).filter_map(|file| file.parent()).collect()
    }

    /// The projects that work in the folder `dir` may need: those around it, and those not far inside it.
    /// The ones around it come first, the nearest leading.
    pub fn projects(&self, dir: &Path) -> Vec<Project> {
        let mut projects = Vec::<Project>::new();
        for ecosystem in Ecosystem::ALL {
            for folder in self.folders_of(ecosystem) {
                let is_near = match folder.strip_prefix(dir) {
                    Ok(below) => below.iter().count() <= MAX_DEPTH && !is_aside(below),
                    Err(_) => dir.starts_with(folder),
                };
                let is_member = projects
                    .iter()
                    .any(|outer| outer.ecosystem == ecosystem && folder.starts_with(&outer.folder));
                let has_lock_file = ecosystem.lock_files().iter().any(|name| self.has(folder, name));
                if is_near && (has_lock_file || !is_member) {
                    projects.push(Project { ecosystem, folder: folder.to_owned() });
                }
            }
        }
        projects.sort_by_key(|project| {
            dir.ancestors().position(|around| around == project.folder).unwrap_or(usize::MAX)
        });
        projects.truncate(MAX_PROJECTS);
        projects
    }

    /// Where a project's tools put its dependencies and what they build.
    pub fn dependency_folders(&self, project: &Project) -> Vec<PathBuf> {
        match project.ecosystem {
            Ecosystem::Python => vec![project.folder.join(".venv")],
            // Each member of a workspace gets a folder of its own.
            Ecosystem::Node => {
                let is_inside =
                    |folder: &&Path| folder.strip_prefix(&project.folder).is_ok_and(|below| !is_aside(below));
                let members = self.folders_of(Ecosystem::Node).into_iter().filter(is_inside);
                members.map(|folder| folder.join("node_modules")).collect()
            }
            Ecosystem::Rust => vec![project.folder.join("target")],
            // Its caches are in the user's home.
            Ecosystem::Go => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &str, dir: &str) -> Vec<String> {
        let projects = Manifests::from_iter(files.split(' ')).projects(Path::new(dir));
        projects
            .iter()
            .map(|project| format!("{:?} {}", project.ecosystem, project.folder.display()))
            .collect()
    }

    #[test]
    fn members_of_a_workspace_and_samples_are_not_projects() {
        let files = "package.json pnpm-lock.yaml packages/a/package.json examples/b/package.json \
                     examples/b/yarn.lock docs/requirements.txt Cargo.toml crates/c/Cargo.toml";
        assert_eq!(found(files, ""), ["Node ", "Rust "]);
        let files = "go.mod _examples/rest/go.mod _examples/rest/go.sum __tests__/package.json";
        assert_eq!(found(files, ""), ["Go "]);
    }

    #[test]
    fn a_monorepo_has_a_project_in_each_part_and_a_folder_narrows_them() {
        let files =
            "package.json apps/api/pyproject.toml apps/web/package.json apps/web/yarn.lock a/b/c/go.mod";
        assert_eq!(found(files, ""), ["Node ", "Python apps/api", "Node apps/web"]);
        assert_eq!(found(files, "apps/api/src"), ["Python apps/api", "Node "]);
        assert_eq!(found(files, "a/b"), ["Node ", "Go a/b/c"]);
    }
}
