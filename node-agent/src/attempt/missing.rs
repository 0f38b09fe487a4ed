//! Telling a command that cannot run in a workspace from one that fails. No turn can mend the first, so
//! none is paid for.

use std::path::Path;

use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::note::NoteKind;
use remuda_common::{shell, variables};

use super::Attempt;
use crate::workspace::{Workspace, files};

/// Variables that a shell or a terminal sets for itself, and that no project depends on.
const SESSION_VARIABLES: [&str; 16] = [
    "SHELL",
    "SHLVL",
    "PWD",
    "OLDPWD",
    "TERM",
    "COLORTERM",
    "EDITOR",
    "VISUAL",
    "PAGER",
    "HOSTNAME",
    "COLUMNS",
    "LINES",
    "NO_COLOR",
    "RUST_BACKTRACE",
    "RUST_LOG",
    "DEBUG",
];
/// How programs say that a file is not there.
const NOT_THERE: [&str; 8] = [
    "no such file",
    "not found",
    "cannot find",
    "can't find",
    "could not find",
    "not exist",
    "enoent",
    "missing",
];

pub(super) fn cannot_check() -> Failure {
    Failure::because(Category::Workspace, Cause::CannotCheck)
}

/// How sure it is that a failure is the workspace's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lack {
    Nothing,
    /// It mentions something that only the submitter has, which may also be the step's to supply.
    Likely,
    /// It needs a variable or a program that only the submitter has.
    Certain,
}

impl Attempt<'_> {
    /// Fails if a check of the run needs a program that the submitter has and the workspace lacks.
    pub(super) fn require_programs(&mut self, workspace: &Workspace) -> Result<(), Failure> {
        let required = self.assignment.shell.as_ref().map_or(&[][..], |shell| &shell.required_programs);
        if required.is_empty() {
            return Ok(());
        }
        let environment = self.command_environment(workspace);
        let missing: Vec<_> = required.iter().filter(|name| !environment.has_command(name)).collect();
        missing.iter().for_each(|name| self.findings.notes.add(NoteKind::MissingProgram, name));
        if missing.is_empty() { Ok(()) } else { Err(cannot_check()) }
    }

    /// Notes what a failed command may have missed that the submitter's own shell has.
    pub(super) fn look_for_lack(&mut self, workspace: &Workspace, line: &str, output: &[u8]) -> Lack {
        let Some(theirs) = &self.assignment.shell else { return Lack::Nothing };
        let environment = self.command_environment(workspace);
        let output = String::from_utf8_lossy(output);
        let complaints: Vec<_> = output
            .lines()
            .filter(|line| NOT_THERE.iter().any(|words| line.to_lowercase().contains(words)))
            .collect();
        let mut found = Vec::new();

        let is_absent = |name: &&String| {
            !environment.has_command(name) && complaints.iter().any(|line| has_word(line, name))
        };
        found.extend(
            theirs
                .programs
                .iter()
                .filter(is_absent)
                .map(|name| (NoteKind::MissingProgram, name, Lack::Certain)),
        );

        let is_withheld = |name: &&String| {
            let is_ordinary = name.len() > 2
                && !name.contains(char::is_lowercase)
                && !SESSION_VARIABLES.contains(&name.as_str());
            is_ordinary && !variables::is_reserved(name) && !environment.names().any(|given| given == *name)
        };
        for name in theirs.variables.iter().filter(is_withheld) {
            if line.contains(&format!("${name}")) && has_word(line, name)
                || line.contains(&format!("${{{name}}}"))
            {
                found.push((NoteKind::MissingVariable, name, Lack::Certain));
            } else if has_word(line, name) || has_word(&output, name) {
                found.push((NoteKind::MissingVariable, name, Lack::Likely));
            }
        }

        let words =
            shell::words(&self.checkout_paths().replace_in_command(line, &workspace.root.to_string_lossy()));
        for path in self.assignment.site.uncommitted_paths() {
            let place = workspace.root.join(path);
            let is_argument = words
                .iter()
                .any(|word| word.contains(['/', '.']) && workspace.directory.join(word).starts_with(&place));
            let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
            let is_named = is_argument || complaints.iter().any(|line| has_word(line, &name));
            if !place.exists() && (is_named || is_entry_of_unresolved_package(&place, &output)) {
                found.push((NoteKind::MissingFile, path, Lack::Likely));
            }
        }
        found.iter().for_each(|(kind, subject, _)| self.findings.notes.add(*kind, subject));
        found.into_iter().map(|(.., lack)| lack).max().unwrap_or(Lack::Nothing)
    }
}

/// Whether `place` holds the entry point of a Node package that `output` says could not be imported.
/// Bundlers and compilers name only the package, and not the built file that it lacks.
fn is_entry_of_unresolved_package(place: &Path, output: &str) -> bool {
    let manifest =
        files::read_small(&place.with_file_name("package.json"), MESSAGE_BYTES).unwrap_or_default();
    let package: serde_json::Value = serde_json::from_slice(&manifest).unwrap_or_default();
    let Some(name) = package["name"].as_str() else { return false };
    let built = place.file_name().unwrap_or_default().to_string_lossy();
    let leads_there = |key: &&str| {
        let entries = package[key].to_string();
        entries.split('"').any(|entry| entry.trim_start_matches("./").split('/').next() == Some(&built))
    };
    let is_complaint = |line: &str| {
        let is_imported = |quoted: &str| Path::new(quoted).starts_with(name);
        line.split(['"', '\'']).skip(1).any(is_imported)
            && NOT_THERE.iter().chain(&["resolve"]).any(|words| line.to_lowercase().contains(words))
    };
    ["main", "module", "types", "exports"].iter().any(leads_there) && output.lines().any(is_complaint)
}

fn has_word(text: &str, word: &str) -> bool {
    let is_in_word = |c: char| c.is_alphanumeric() || "_-".contains(c);
    text.match_indices(word)
        .any(|(at, _)| !text[..at].ends_with(is_in_word) && !text[at + word.len()..].starts_with(is_in_word))
}
