//! Translates ralphex's `config` into Remuda's settings: first the programs that it names, and then key by
//! key.

mod commands;
mod file;
mod keys;

use std::path::Path;

use remuda_common::config::Trust;

pub(super) use self::file::File;
use super::{Import, Origin, Outcome};
use crate::commands::ralphex::{CLAUDE, CODEX, CUSTOM_REVIEW};

#[derive(Clone, Copy)]
pub(super) struct Repository<'a> {
    pub root: &'a Path,
    /// The global file, under this one.
    pub inherited: &'a File,
}

struct Translation<'a> {
    import: &'a mut Import,
    file: &'a File,
    repository: Option<Repository<'a>>,
    /// The bindings that stand for Claude, Codex and the review script.
    claude: String,
    codex: String,
    script: Option<String>,
}

/// What became of a key that was not imported, and why.
type Refusal = (Outcome, &'static str);

pub(super) fn translate(import: &mut Import, file: &File, repository: Option<Repository<'_>>) {
    let script = import.operators.binding_names().into_iter().find(|name| name == CUSTOM_REVIEW);
    let mut translation =
        Translation { import, file, repository, claude: CLAUDE.to_owned(), codex: CODEX.to_owned(), script };
    translation.adopt_commands();
    let trust = if repository.is_some() { Trust::Shared } else { Trust::Operator };
    for (key, value) in file.values.iter().filter(|(key, _)| !commands::is_command_key(key)) {
        let from = Origin { file: &file.path, key };
        match translation.map(key, value) {
            Ok(settings) if settings.is_empty() => translation.note_default(from),
            Ok(settings) => _ = translation.import.set(from, trust, &settings),
            Err((outcome, why)) => translation.import.note(from, outcome, why),
        }
    }
}

fn flag(value: &str) -> Result<bool, Refusal> {
    match value.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err((Outcome::NotImported, "it must be true or false")),
    }
}

impl<'a> Translation<'a> {
    /// This file's value, or else the one that it inherits.
    fn effective(&self, key: &str) -> Option<&'a str> {
        self.file.get(key).or_else(|| self.repository?.inherited.get(key))
    }

    /// Writing nothing gives the default, unless the global file has set something else.
    fn note_default(&mut self, from: Origin<'_>) {
        let global = self.repository.and_then(|repository| repository.inherited.get(from.key));
        if global.is_some_and(|global| Some(global) != self.file.get(from.key)) {
            self.import.note(from, Outcome::NotImported, "a repository cannot undo the global value");
        } else {
            self.import.note(from, Outcome::AlreadyThere, "this is the default");
        }
    }

    fn codex_executes(&self) -> bool {
        self.effective("executor") == Some(CODEX)
    }

    fn executor(&self) -> &str {
        if self.codex_executes() { &self.codex } else { &self.claude }
    }

    fn reviewer(&self) -> Option<&str> {
        match self.effective("external_review_tool") {
            _ if self.codex_executes() || self.effective("codex_enabled").map(flag) == Some(Ok(false)) => {
                Some("none")
            }
            Some("none") => Some("none"),
            Some("custom") => self.script.as_deref(),
            Some(CODEX) | None => Some(&self.codex),
            Some(_) => None,
        }
    }
}
