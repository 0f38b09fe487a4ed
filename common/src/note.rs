//! What a node finds or does during an attempt that the submitter, and the next turn, should know.
//!
//! A note's subject can be a name that a turn chose. So notes are content: they go into reports and
//! prompts, and never into a failure, an event or a log.

use std::fmt;

use remuda_proto::v1 as pb;
use serde::{Deserialize, Serialize};

use crate::text::first_chars;

const SUBJECT_CHARS: usize = 300;

/// Declares the kinds, each with its stable name and its sentence.
macro_rules! kinds {
    ($($variant:ident = $name:literal, $sentence:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum NoteKind {
            $(#[serde(rename = $name)] $variant,)+
        }

        impl NoteKind {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }

        impl fmt::Display for Note {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.kind { $(NoteKind::$variant => write!(f, $sentence, self.subject)),+ }
            }
        }
    };
}

kinds! {
    Readied = "readied", "the workspace was readied for {}";
    InstallFailed = "install_failed",
        "`{}` failed, so dependencies may be missing; `setup` under `[workspace]` takes its place";
    Reinstalled = "reinstalled",
        "the turn changed {}, so it was made afresh for the checks, with only the packages that the project lists";
    MissingProgram = "missing_program",
        "`{}` runs in your shell and not in the workspace; install it on the node or with `setup`, \
         or bring it along with `copy`, both under `[workspace]`";
    MissingVariable = "missing_variable",
        "{0} is set in your shell and not in the workspace; pass `--env {0}`, or name it in `pass_env` \
         under `[workspace]`";
    MissingFile = "missing_file",
        "`{}` is in your checkout and not in the commit; commit it, or make it with `setup` or bring it \
         along with `copy`, both under `[workspace]`";
    MissingSubmodule = "missing_submodule",
        "submodule `{}` is empty, since its commit is not at hand; run `git submodule update --init` first";
    FlakyCheck = "flaky_check", "`{}` is flaky: it failed, and passed when it was run again alone";
    CheckChangedFile = "check_changed_file",
        "a check changed `{}`, so what passed is not what is delivered; make the check leave it alone";
    Protected = "protected", "`{}` is protected, so the change to it was undone";
    TooLarge = "too_large", "`{}` is over the limit on a file's size, and was left out";
    FilledDisk = "filled_disk", "`{}` filled the disk, and was removed";
    SpecialFile = "special_file", "`{}` is a pipe, a socket or a device, and was left out";
    RefusedByGit = "refused_by_git", "git cannot take `{}`, so it was left out";
    Unfiltered = "unfiltered", "`{}` could not go through its git filter, and was left out";
    MadeReadable = "made_readable", "`{}` could not be read, so its permissions were mended";
    LinkMadeRelative = "link_made_relative", "the link `{}` named the workspace's own path, and was made relative";
    NestedRepository = "nested_repository", "`{}` was a repository of its own, and is committed as plain files";
    SubmoduleChanged = "submodule_changed",
        "submodule `{}` has changes that are in no published commit of it, so the branch cannot carry them";
    HostRefused = "host_refused",
        "the sandbox refused a connection to `{0}`; to allow it, add `allow_hosts = [\"{0}\"]` to the binding in \
         the node's config.toml, or pass `--allow-host {0}` to a local run";
    Sandboxed = "sandboxed",
        "{} ran in a sandbox; if it needs a file from outside, list that in the binding's `read_paths`, and a \
         server on this machine in `allow_hosts`, as `localhost:PORT`";
    ClosedFolder = "closed_folder",
        "this host has no user namespaces, so hiding Remuda's state keeps commands from making files directly in \
         `{}`; make the file beforehand, move the state with --state-dir, or set `confine = false`";
    SchemaMismatch = "schema_mismatch", "the output does not match the schema: {}";
    ScriptEnded = "script_ended", "the script ended with {}";
    WorktreeMerged = "worktree_merged", "the work in the worktree `{}` was merged into the step's";
    WorktreeLeft = "worktree_left",
        "the work in the worktree `{}` cannot be merged; do it in the workspace itself, with no worktree";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub kind: NoteKind,
    subject: String,
}

impl Note {
    pub fn new(kind: NoteKind, subject: &str) -> Self {
        Self { kind, subject: first_chars(subject, SUBJECT_CHARS).replace(char::is_control, "\u{fffd}") }
    }

    /// `None` for a kind from a later release.
    pub fn from_wire(note: &pb::Note) -> Option<Self> {
        let kind = NoteKind::ALL.iter().find(|kind| kind.name() == note.kind)?;
        Some(Self::new(*kind, &note.subject))
    }
}

impl From<&Note> for pb::Note {
    fn from(note: &Note) -> Self {
        Self { kind: note.kind.name().to_owned(), subject: note.subject.clone(), message: note.to_string() }
    }
}
