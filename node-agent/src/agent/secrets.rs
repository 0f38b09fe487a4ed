//! The files of Remuda's own that a node hides from its turns.

use std::path::{Path, PathBuf};

use super::NodeOptions;
use crate::exec::{Environment, Secrets};

/// What SQLite and the controller add to the name of a store's file, for the files beside it.
const STORE_SUFFIXES: [&str; 6] = ["", "-wal", "-shm", "-journal", ".blobs", ".lock"];
/// What a state directory holds, besides a controller's store.
const STATE_FOLDERS: [&str; 3] = ["local", "local-node", "nodes"];

pub(super) fn of_node(options: &NodeOptions, state_dir: &Path, environment: &Environment) -> Secrets {
    let mut from_guarded = options.hidden.clone();
    from_guarded.push(state_dir.join("spool"));
    from_guarded.extend(options.config.node.hidden_paths.iter().map(|path| environment.expand(path)));

    // Other nodes and local runs share this node's state directory, or have the usual one.
    let above = state_dir.parent().unwrap_or(state_dir);
    let shared = if above.ends_with("nodes") { above.parent() } else { options.local.then_some(above) };
    let usual = environment.directory("XDG_STATE_HOME", ".local/state").join("remuda");
    let mut from_confined = vec![state_dir.join("workspaces"), state_dir.join("trash")];
    for folder in shared.into_iter().chain([usual.as_path()]) {
        from_confined.extend(STATE_FOLDERS.map(|name| folder.join(name)));
        from_confined.extend(store_files(&folder.join("remuda.db")));
    }
    from_confined.extend(options.config.source.clone());
    from_confined.push(environment.directory("XDG_CONFIG_HOME", ".config").join("remuda/config.toml"));
    Secrets { from_guarded, from_confined }
}

/// The files and folders of the SQLite store at `database`.
pub(super) fn store_files(database: &Path) -> Vec<PathBuf> {
    let with_suffix = |suffix| {
        let mut name = database.as_os_str().to_owned();
        name.push(suffix);
        PathBuf::from(name)
    };
    STORE_SUFFIXES.map(with_suffix).into()
}
