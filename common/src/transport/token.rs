//! The token that calls carry. One from a file can be replaced while they go on.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tonic::metadata::AsciiMetadataValue;

use super::EndpointError;
use crate::text;

#[derive(Default)]
pub(super) struct Token(Mutex<State>);

#[derive(Default)]
struct State {
    file: Option<PathBuf>,
    current: Option<AsciiMetadataValue>,
    /// The one to try if the controller refuses `current`. The file may change before or after the controller does.
    other: Option<AsciiMetadataValue>,
    /// What the file held when it was last read, so that a refused token is not taken up again.
    last_read: Option<AsciiMetadataValue>,
}

fn authorization(token: &str) -> Result<AsciiMetadataValue, EndpointError> {
    let mut header: AsciiMetadataValue =
        format!("Bearer {token}").parse().map_err(|_| EndpointError::Token)?;
    header.set_sensitive(true);
    Ok(header)
}

impl Token {
    pub(super) fn new(token: Option<&str>) -> Result<Self, EndpointError> {
        let current = token.map(authorization).transpose()?;
        Ok(Self(Mutex::new(State { last_read: current.clone(), current, ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn header(&self) -> Option<AsciiMetadataValue> {
        self.state().current.clone()
    }

    pub(super) fn follow(&self, file: PathBuf) {
        // A pipe, such as a shell's `<(...)`, can be read only once.
        self.state().file = Some(file).filter(|file| file.is_file());
    }

    /// Takes up a new token from the file. A file that is missing or empty is taken to be half written.
    pub(super) fn reload(&self) -> bool {
        let mut state = self.state();
        let text = state.file.as_ref().and_then(|file| text::decode(&std::fs::read(file).ok()?).ok());
        let token = text.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let read = token.and_then(|token| authorization(token).ok());
        if read.is_none() || read == state.last_read {
            return false;
        }
        state.last_read.clone_from(&read);
        state.other = std::mem::replace(&mut state.current, read);
        true
    }

    /// Changes to the other of the last two tokens.
    pub(super) fn swap(&self) -> bool {
        let state = &mut *self.state();
        if state.other.is_some() {
            std::mem::swap(&mut state.current, &mut state.other);
        }
        state.other.is_some()
    }
}
