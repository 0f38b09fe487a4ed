//! Numbered folders, each used by one attempt at a time.
//!
//! Build caches and providers' sessions are tied to a path, so the lowest free number is reused,
//! and a session goes back to the folder that it was made in.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const REMEMBERED_SESSIONS: usize = 4096;

pub(super) struct Slots {
    folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    taken: BTreeSet<u32>,
    sessions: VecDeque<(String, u32)>,
}

/// A numbered folder for one attempt at a time. Dropping it frees the number.
pub(super) struct Slot {
    slots: Arc<Slots>,
    number: u32,
    folder: PathBuf,
}

impl Slots {
    pub(super) fn new(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { folder, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state().taken.is_empty()
    }

    pub(super) fn take(self: &Arc<Self>, session: Option<&str>) -> Slot {
        let mut state = self.state();
        let home = session
            .and_then(|session| state.sessions.iter().rfind(|(id, _)| id == session))
            .map(|&(_, number)| number);
        let number =
            home.into_iter().chain(0..).find(|number| !state.taken.contains(number)).unwrap_or_default();
        self.claim(&mut state, number)
    }

    /// The slot in which an earlier agent was running this attempt's turn.
    pub(super) fn take_marked(self: &Arc<Self>, attempt_id: &str) -> Option<Slot> {
        let is_marked =
            |folder: &PathBuf| std::fs::read(marker(folder)).is_ok_and(|id| id == attempt_id.as_bytes());
        let number =
            super::files::children(&self.folder).find(is_marked)?.file_name()?.to_str()?.parse().ok()?;
        Some(self.claim(&mut self.state(), number))
    }

    fn claim(self: &Arc<Self>, state: &mut State, number: u32) -> Slot {
        state.taken.insert(number);
        Slot { slots: self.clone(), number, folder: self.folder.join(number.to_string()) }
    }
}

/// Names the attempt whose unsaved work is in a slot's folder.
pub(super) fn marker(folder: &Path) -> PathBuf {
    folder.join("attempt")
}

impl Slot {
    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn tree(&self) -> PathBuf {
        self.folder.join("work")
    }

    pub(super) fn git_directory(&self) -> PathBuf {
        self.folder.join("git")
    }

    pub(super) fn tools(&self) -> PathBuf {
        self.folder.join("tools")
    }

    pub(super) fn note_session(&self, session: &str) {
        let sessions = &mut self.slots.state().sessions;
        if sessions.len() == REMEMBERED_SESSIONS {
            sessions.pop_front();
        }
        sessions.push_back((session.to_owned(), self.number));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.state().taken.remove(&self.number);
    }
}
