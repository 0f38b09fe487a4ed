//! radioactive-ralph's provider settings.

use std::path::Path;

use remuda_common::config::Trust;
use toml_edit::{DocumentMut, Item, TableLike};

use super::document::Setting;
use super::{Import, Origin, Outcome};
use crate::exit::{Failure, Result};
use crate::files::read_text;

const BINDINGS: &str = "provider_config";
const TOP_LEVEL: &str = "provider providers turn_timeout stall_timeout";
/// These keys say what is run, and how. The file may be a repository's, so the user must accept them first.
const COMMAND: &str = "type binary args output_file session_id_regex supports_resume write_paths";
const HARMLESS: &str = "haiku_model sonnet_model opus_model low_effort medium_effort high_effort max_effort \
    native_fanout turn_timeout stall_timeout max_retries";

fn is_among(keys: &str, key: &str) -> bool {
    keys.split(' ').any(|known| known == key)
}

pub(super) fn read(import: &mut Import, file: &Path) -> Result<()> {
    let document = read_text(file, "configuration")?.parse::<DocumentMut>();
    let document = document.map_err(|cause| Failure::usage(format!("{}: {cause}", file.display())))?;
    // Bindings come first, so that a pool can name them.
    let bindings = document.get(BINDINGS).and_then(Item::as_table_like);
    for (name, item) in bindings.into_iter().flat_map(TableLike::iter) {
        let key = format!("{BINDINGS}.{name}");
        match item.as_table_like() {
            Some(table) => read_binding(import, Origin { file, key: &key }, name, table),
            None => import.note(Origin { file, key: &key }, Outcome::NotImported, "it must be a table"),
        }
    }
    for (key, item) in document.iter().filter(|(key, _)| *key != BINDINGS || bindings.is_none()) {
        let from = Origin { file, key };
        match (key, item.as_value()) {
            (_, Some(value)) if is_among(TOP_LEVEL, key) => {
                import.set(from, Trust::Operator, &[Setting::new(&[], key, value.clone())]);
            }
            ("projects", _) => {
                import.note(from, Outcome::NoEquivalent, "a project's settings go in its .remuda.toml")
            }
            _ => import.note(from, Outcome::NoEquivalent, "it is not a provider setting"),
        }
    }
    Ok(())
}

fn read_binding(import: &mut Import, from: Origin<'_>, name: &str, table: &dyn TableLike) {
    let setting =
        |key: &str, item: &Item| Some(Setting::new(&["bindings", name], key, item.as_value()?.clone()));
    let command: Vec<_> = table
        .iter()
        .filter(|(key, _)| is_among(COMMAND, key))
        .filter_map(|(key, item)| setting(key, item))
        .collect();
    if !command.is_empty() {
        import.propose(from, &command);
    }
    for (key, item) in table.iter().filter(|(key, item)| !(is_among(COMMAND, key) && item.is_value())) {
        let from = Origin { key: &format!("{}.{key}", from.key), ..from };
        let why = match (key, setting(key, item)) {
            (_, Some(setting)) if is_among(HARMLESS, key) => {
                import.set(from, Trust::Operator, &[setting]);
                continue;
            }
            ("supports_containment", _) => "any binding can be confined, with `confine = true`",
            ("use_append_system_prompt", _) => "the system prompt is appended wherever the CLI allows it",
            _ => "it is not a provider setting",
        };
        import.note(from, Outcome::NoEquivalent, why);
    }
}
