//! What an attempt has found that its submitter should know.

use std::path::Path;

use remuda_common::note::{Note, NoteKind};
use remuda_proto::v1 as pb;

/// Enough to see the pattern, and few enough that one kind cannot crowd out the others.
const NOTES_OF_A_KIND: usize = 10;

#[derive(Default)]
pub(crate) struct Notes(Vec<Note>);

impl Notes {
    pub(crate) fn add(&mut self, kind: NoteKind, subject: impl AsRef<Path>) {
        self.push(Note::new(kind, &subject.as_ref().to_string_lossy()));
    }

    pub(crate) fn push(&mut self, note: Note) {
        if self.0.iter().filter(|known| known.kind == note.kind).count() < NOTES_OF_A_KIND
            && !self.0.contains(&note)
        {
            self.0.push(note);
        }
    }

    pub(crate) fn has(&self, kind: NoteKind) -> bool {
        self.0.iter().any(|note| note.kind == kind)
    }

    pub(crate) fn to_wire(&self) -> Vec<pb::Note> {
        self.0.iter().map(Into::into).collect()
    }
}
