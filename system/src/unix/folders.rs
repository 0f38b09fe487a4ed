//! The user's folders, by the XDG rules.
//!
//! They hold on macOS too, as they do for git. Workspaces lie in the state folder, and the space in
//! `Application Support` would break many a project's build.

use std::env;
use std::path::PathBuf;

pub fn config_folder() -> Option<PathBuf> {
    xdg("XDG_CONFIG_HOME", ".config")
}

pub fn state_folder() -> Option<PathBuf> {
    xdg("XDG_STATE_HOME", ".local/state")
}

/// The variable counts even for a user with no home, as in a pod.
fn xdg(variable: &str, default: &str) -> Option<PathBuf> {
    let set = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    set.or_else(|| Some(env::home_dir()?.join(default)))
}
