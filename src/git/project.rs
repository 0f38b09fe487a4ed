//! What kind of project a commit holds, and whether it has a hook that judges commits.

use std::path::Path;

use remuda_common::project::{Host, Manifests};
use remuda_system::files::is_executable;
use remuda_system::paths::{RealPath, to_text};

use super::Repository;
use crate::exit::Result;
use crate::programs;

/// A commit's files, on the user's own machine.
pub(crate) struct Tree<'a> {
    pub repository: &'a Repository,
    pub commit: &'a str,
}

/// A pre-commit hook. Remuda's own commits do not run it.
pub(crate) struct Hook {
    /// As the user knows it.
    pub name: String,
    /// A check that runs it on a step's changes. There is none for a hook that is not committed.
    pub check: Option<String>,
}

impl Host for Tree<'_> {
    fn read(&self, file: &Path) -> String {
        let object = format!("{}:{}", self.commit, to_text(file));
        self.repository.git(&["cat-file", "blob", &object]).answer().unwrap_or_default()
    }

    fn has_program(&self, name: &str) -> bool {
        programs::is_on_path(name)
    }
}

impl Tree<'_> {
    pub(crate) fn manifests(&self) -> Result<Manifests> {
        let files = self.repository.git(&["ls-tree", "-r", "-z", "--name-only", self.commit]).run()?;
        Ok(files.split_terminator('\0').collect())
    }

    pub(crate) fn hook(&self) -> Option<Hook> {
        let is_tracked = |file: &str| !self.read(Path::new(file)).is_empty();
        if is_tracked(".pre-commit-config.yaml") {
            let check = r#"pre-commit run --from-ref "$REMUDA_BASE" --to-ref HEAD"#.to_owned();
            return Some(Hook { name: ".pre-commit-config.yaml".to_owned(), check: Some(check) });
        }
        let installed = self.repository.git_path("hooks/pre-commit").ok().filter(|hook| {
            // Git for Windows runs any script, since files there have no modes.
            is_executable(hook) || (cfg!(windows) && hook.is_file())
        });
        // An installed hook is often a link to a tracked script.
        let script = installed.as_ref().and_then(|hook| self.repository.relative(&hook.real_path().ok()?));
        let usual = [".husky/pre-commit", ".githooks/pre-commit"].map(str::to_owned);
        let Some(name) = script.into_iter().chain(usual).find(|script| is_tracked(script)) else {
            return installed.map(|hook| Hook { name: hook.display().to_string(), check: None });
        };
        // Husky runs its scripts with `sh`, so they need not be executable.
        let shell = if name.starts_with(".husky/") { "PATH=node_modules/.bin:$PATH sh -e " } else { "./" };
        let script = shlex::try_quote(&name).ok()?;
        // A hook looks at what is staged, so the run's commits are staged again for it.
        let stage = r#"cd "$(git rev-parse --show-toplevel)" && git reset -q --soft "$REMUDA_BASE""#;
        Some(Hook { check: Some(format!("{stage} && {shell}{script}")), name })
    }
}
