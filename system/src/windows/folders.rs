//! The user's folders.

use std::path::PathBuf;

use etcetera::BaseStrategy;
use etcetera::base_strategy::Windows;

/// `%APPDATA%`.
pub fn config_folder() -> Option<PathBuf> {
    Some(Windows::new().ok()?.config_dir())
}

/// `%LOCALAPPDATA%`, which does not follow the user to other machines.
pub fn state_folder() -> Option<PathBuf> {
    Some(Windows::new().ok()?.cache_dir())
}
