//! The settings that `init` proposes for a repository.

use std::iter;
use std::path::{Path, PathBuf};

use remuda_common::project::{Ecosystem, Host, Project, Recipe};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::commands::first_contact::has_virtualenv;
use crate::exit::Result;
use crate::git::Tree;

const HEADING: &str =
    "# How Remuda readies a workspace for this repository, and what every step must pass.\n";

#[derive(Default)]
pub(super) struct Proposal {
    dir: PathBuf,
    setup: Vec<String>,
    cache: Vec<String>,
    pub checks: Vec<String>,
    pub hook: Option<String>,
    pub sandbox: bool,
    /// The presets of `allow_hosts` that installing needs. Only the operator can allow them.
    pub registries: Vec<&'static str>,
}

impl Proposal {
    /// `dir` is the folder in which its commands run.
    pub(super) fn for_tree(tree: &Tree<'_>, dir: &Path) -> Result<Self> {
        let manifests = tree.manifests()?;
        let projects = manifests.projects(dir);
        // The user's own virtualenv needs no download. Writing any `setup` would turn its use off.
        let is_left_to_detection = projects.iter().any(|project| has_virtualenv(project, tree.repository));
        let mut proposal = Self { dir: dir.to_owned(), ..Self::default() };
        let pythons = projects.iter().filter(|project| project.ecosystem == Ecosystem::Python).count();
        for project in &projects {
            proposal.registries.push(match project.ecosystem {
                Ecosystem::Python => "@pypi",
                Ecosystem::Node => "@npm",
                Ecosystem::Rust => "@crates",
                Ecosystem::Go => "@go",
            });
            let mut recipe = project.recipe(&manifests, tree);
            if is_left_to_detection && pythons == 1 && project.ecosystem == Ecosystem::Python {
                // Its virtualenv is active in every workspace, wherever the project's tool would look for one.
                recipe.test = recipe.test.map(|_| "python -m pytest -q".to_owned());
            } else if recipe.needs_virtualenv() {
                recipe = in_own_virtualenv(recipe, project, tree);
            }
            if project.ecosystem == Ecosystem::Python
                && let Some(test) = &mut recipe.test
            {
                *test += &ignore_submodules(project, tree)?;
            }
            let command = |line: String| run_in(&project.folder, dir, &line);
            proposal.checks.extend(recipe.test.map(command));
            if !is_left_to_detection {
                proposal.setup.extend(recipe.install.map(command));
                let folders = manifests.dependency_folders(project).into_iter();
                proposal.cache.extend(folders.map(|folder| folder.to_string_lossy().into_owned()));
            }
        }
        proposal.registries.sort_unstable();
        proposal.registries.dedup();
        if proposal.checks.is_empty() {
            let makefile = tree.read(&dir.join("Makefile"));
            let has_target =
                |target: &&str| makefile.lines().any(|line| line.starts_with(&format!("{target}:")));
            proposal.checks.extend(
                ["test", "check"].into_iter().find(has_target).map(|target| format!("make {target}")),
            );
        }
        // A large monorepo has more packages than a list may name. Installing brings the others back.
        proposal.cache.truncate(remuda_common::limits::CHECKS);
        Ok(proposal)
    }

    /// Fills in what the file does not say, and leaves the rest as its owner wrote it.
    pub(super) fn add_to(&self, document: &mut DocumentMut, replaces_checks: bool) {
        let is_new = document.as_table().is_empty() && document.trailing().as_str().is_none_or(str::is_empty);
        if replaces_checks || !document.contains_key("checks") {
            document["checks"] = list(&self.checks);
        }
        if let Some((hook, checks)) = self.hook.as_ref().zip(document["checks"].as_array_mut())
            && !checks.iter().any(|check| check.as_str() == Some(hook))
        {
            checks.push(hook);
        }
        if is_new && let Some(mut key) = document.key_mut("checks") {
            key.leaf_decor_mut().set_prefix(HEADING);
        }
        if self.sandbox {
            document["sandbox"] = value(true);
        }
        let dir = self.dir.to_string_lossy();
        let wanted = [
            ("dir", (!dir.is_empty()).then(|| value(&*dir))),
            ("setup", (!self.setup.is_empty()).then(|| list(&self.setup))),
            ("cache", (!self.cache.is_empty()).then(|| list(&self.cache))),
        ];
        for (key, item) in wanted {
            let Some(item) = item else { continue };
            let workspace = document.entry("workspace").or_insert(Item::Table(Table::new()));
            if let Some(workspace) = workspace.as_table_like_mut() {
                workspace.entry(key).or_insert(item);
            }
        }
    }
}

fn list(items: &[String]) -> Item {
    value(items.iter().collect::<Array>())
}

/// Flags that keep pytest out of submodules, whose own tests need other projects' packages.
fn ignore_submodules(project: &Project, tree: &Tree<'_>) -> Result<String> {
    let mut flags = String::new();
    for submodule in tree.repository.direct_submodules(tree.commit, "")? {
        if let Ok(inside) = Path::new(&submodule.path).strip_prefix(&project.folder)
            && let Ok(word) = shlex::try_quote(&inside.to_string_lossy())
            && inside != Path::new("")
        {
            flags += &format!(" --ignore={word}");
        }
    }
    Ok(flags)
}

/// Has a recipe for pip name its virtualenv, where no active one can be counted on.
fn in_own_virtualenv(recipe: Recipe, project: &Project, tree: &Tree<'_>) -> Recipe {
    let existing = project.virtualenv_in(&tree.repository.root);
    let folder = match existing.as_ref().and_then(|path| path.file_name()) {
        Some(name) => name.to_string_lossy().into_owned(),
        None if has_virtualenv(project, tree.repository) => return recipe,
        None => ".venv".to_owned(),
    };
    Recipe {
        install: recipe.install.map(|install| format!("python3 -m venv {folder} && {folder}/bin/{install}")),
        test: recipe.test.map(|test| format!("{folder}/bin/{test}")),
        ..recipe
    }
}

/// `line`, for running in `folder` when commands start in `dir`.
fn run_in(folder: &Path, dir: &Path, line: &str) -> String {
    let way = match (folder.strip_prefix(dir), dir.strip_prefix(folder)) {
        (Ok(below), _) => below.to_owned(),
        (_, Ok(above)) => iter::repeat_n("..", above.iter().count()).collect(),
        _ => folder.to_owned(),
    };
    match way.to_string_lossy() {
        way if way.is_empty() => line.to_owned(),
        way => format!("cd {} && {line}", shlex::try_quote(&way).unwrap_or_default()),
    }
}
