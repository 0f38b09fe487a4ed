//! `backup`: finds the store that is meant, copies it, and says what is in the copy.

use std::path::Path;

use remuda_controller::Database;
use serde_json::json;

use super::serve;
use crate::exit::{Exit, Failure, Result};
use crate::local::STORE_FOLDER;
use crate::output;
use crate::settings::Settings;

pub(super) fn run(settings: &Settings, url: Option<String>, folder: &Path) -> Result<Exit> {
    let state = settings.state_dir()?;
    let local = state.join(STORE_FOLDER).join(Database::FILE_NAME);
    let has_fleet_store =
        url.as_ref().is_some_and(|url| !url.is_empty()) || state.join(Database::FILE_NAME).exists();
    if !has_fleet_store && !settings.is_local() {
        return Err(Failure::usage(format!(
            "a backup is made from files, and {} holds no controller's store; run this where the controller \
             runs, with its --state-dir or --database, or unset REMUDA_CONTROLLER to back up your local runs",
            state.display()
        )));
    }
    let (kind, copied) = if !has_fleet_store && local.exists() {
        ("local", Database::sqlite(local).back_up_and_summarize(&folder.join(STORE_FOLDER)))
    } else {
        ("controller's", serve::database(settings, url)?.back_up_and_summarize(folder))
    };
    let copy = copied.map_err(Failure::usage)?;
    if settings.global.json {
        output::print(json!({
            "source": copy.source.to_string_lossy(),
            "folder": folder.to_string_lossy(),
            "runs": copy.runs,
            "unfinished_runs": copy.unfinished_runs,
            "blobs": copy.blobs,
            "last_event_at": copy.last_event.map(|at| at.to_string()),
        }));
        return Ok(Exit::Done);
    }
    output::print(format_args!(
        "Backed up to {folder}. To restore it, use `--state-dir {folder}`.\n\
         It is a copy of the {kind} store at {}.\n\
         Runs: {} ({} unfinished). Blobs: {}. Last event: {}.",
        copy.source.display(),
        copy.runs,
        copy.unfinished_runs,
        copy.blobs,
        copy.last_event.map_or("none".to_owned(), |at| format!("{at:.0}")),
        folder = folder.display(),
    ));
    Ok(Exit::Done)
}
