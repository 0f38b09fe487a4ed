//! `import`: another tool's settings, added to Remuda's. Nothing that is there is changed.

mod document;
mod radioactive;
mod ralphex;
mod templates;

use std::path::{Path, PathBuf};

use remuda_common::config::Trust;
use serde::Serialize;

use self::document::{Document, Setting};
use crate::args::{Global, ImportArgs};
use crate::exit::{Exit, Failure, Result};
use crate::git::{current_dir, current_repository};
use crate::output::{self, harmless};
use crate::settings::{REPOSITORY_FILE, REPOSITORY_FOLDER};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Imported,
    AlreadyThere,
    NotImported,
    NoEquivalent,
    NeedsAcceptance,
}

/// What became of one key or template.
#[derive(Serialize)]
struct Entry {
    file: String,
    key: String,
    outcome: Outcome,
    detail: String,
}

/// Where a key was read.
#[derive(Clone, Copy)]
struct Origin<'a> {
    file: &'a Path,
    key: &'a str,
}

struct Import {
    operators: Document,
    /// The repository's `.remuda.toml`, once there is something for it.
    shared: Option<Document>,
    /// Templates to create, with their text.
    copies: Vec<(PathBuf, String)>,
    entries: Vec<Entry>,
    accepts_commands: bool,
}

pub(super) fn run(global: &Global, args: &ImportArgs) -> Result<Exit> {
    let config =
        global.config_path().ok_or_else(|| Failure::usage("there is no home folder; pass --config"))?;
    let mut import = Import {
        operators: Document::open(&config, Trust::Operator)?,
        shared: None,
        copies: Vec::new(),
        entries: Vec::new(),
        accepts_commands: args.accept_commands,
    };
    match &args.radioactive_ralph {
        Some(file) => radioactive::read(&mut import, file)?,
        None => import.read_ralphex(args.ralphex_dir.as_deref(), config.parent().unwrap_or(Path::new("")))?,
    }
    if !args.dry_run {
        [&import.operators].into_iter().chain(&import.shared).try_for_each(Document::save)?;
        import.copies.iter().try_for_each(|(path, text)| templates::create(path, text))?;
    }
    if global.json {
        output::print(serde_json::json!({"dry_run": args.dry_run, "entries": import.entries}));
    } else {
        import.print(args.dry_run);
    }
    Ok(Exit::Done)
}

impl Import {
    fn read_ralphex(&mut self, named: Option<&Path>, config_folder: &Path) -> Result<()> {
        if let Some(named) = named.filter(|named| !named.is_dir()) {
            return Err(Failure::usage(format!("--ralphex-dir {} is not a folder", named.display())));
        }
        let global =
            named.map(Path::to_owned).or_else(|| Some(std::env::home_dir()?.join(".config/ralphex")));
        let global = global.filter(|folder| folder.is_dir());
        let root = current_repository().map_or_else(current_dir, |repository| Ok(repository.root))?;
        let local = Some(root.join(".ralphex")).filter(|folder| folder.is_dir());
        if global.is_none() && local.is_none() {
            return Err(Failure::usage(
                "there is no ~/.config/ralphex and no .ralphex here; pass --ralphex-dir or --radioactive-ralph",
            ));
        }
        let mut inherited = ralphex::File::default();
        if let Some(folder) = global {
            inherited = ralphex::File::read(&folder.join("config"))?;
            ralphex::translate(self, &inherited, None);
            templates::gather(self, &folder, config_folder, None);
        }
        if let Some(folder) = local {
            self.shared = Some(Document::open(&root.join(REPOSITORY_FILE), Trust::Shared)?);
            let repository = ralphex::Repository { root: &root, inherited: &inherited };
            ralphex::translate(self, &ralphex::File::read(&folder.join("config"))?, Some(repository));
            templates::gather(self, &folder, &root.join(REPOSITORY_FOLDER), Some(&root));
        }
        Ok(())
    }

    fn note(&mut self, from: Origin<'_>, outcome: Outcome, detail: impl Into<String>) {
        let (file, key) = (from.file.display().to_string(), from.key.to_owned());
        self.entries.push(Entry { file, key, outcome, detail: detail.into() });
    }

    /// Adds all of `settings` or none, and says whether the file now holds them.
    fn set(&mut self, from: Origin<'_>, trust: Trust, settings: &[Setting]) -> bool {
        let defined = self.operators.binding_names();
        let document = match &mut self.shared {
            Some(shared) if trust == Trust::Shared => shared,
            _ => &mut self.operators,
        };
        let (outcome, detail) = document.add(settings, &defined);
        self.note(from, outcome, detail);
        outcome != Outcome::NotImported
    }

    /// As [`Self::set`], for what a file that others may have written wants to run or to be given.
    fn propose(&mut self, from: Origin<'_>, settings: &[Setting]) -> bool {
        if !self.accepts_commands && !self.operators.holds(settings) {
            self.note(from, Outcome::NeedsAcceptance, document::describe(settings));
            return false;
        }
        self.set(from, Trust::Operator, settings)
    }

    fn print(&self, dry_run: bool) {
        let sections = [
            (Outcome::Imported, if dry_run { "Would be imported" } else { "Imported" }),
            (Outcome::AlreadyThere, "Already so"),
            (Outcome::NotImported, "Not imported"),
            (Outcome::NoEquivalent, "No equivalent"),
            (
                Outcome::NeedsAcceptance,
                "Commands not adopted; if you trust them, run `remuda import` again with --accept-commands",
            ),
        ];
        for (outcome, title) in sections {
            let mut file = None;
            for entry in self.entries.iter().filter(|entry| entry.outcome == outcome) {
                if file.is_none() {
                    output::print(format_args!("{title}:"));
                }
                if file != Some(&entry.file) {
                    file = Some(&entry.file);
                    output::print(format_args!("  from {}", harmless(&entry.file)));
                }
                output::print(harmless(&format!("    {}: {}", entry.key, entry.detail)));
            }
        }
        if self.entries.is_empty() {
            output::print("Everything there is at its default, so there is nothing to import.");
        }
    }
}
