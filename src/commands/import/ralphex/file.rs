//! ralphex's `config`: lines of `key = value`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::exit::{Failure, Result};
use crate::files::read_text;

#[derive(Default)]
pub(crate) struct File {
    pub(super) path: PathBuf,
    pub(super) values: BTreeMap<String, String>,
}

impl File {
    /// A folder may hold templates and no `config`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = if path.is_file() { read_text(path, "configuration")? } else { String::new() };
        let mut values = BTreeMap::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with(['#', ';']) {
                continue;
            }
            let (key, value) = line.split_once('=').ok_or_else(|| {
                Failure::usage(format!(
                    "{}:{number}: expected `key = value`; nothing was imported",
                    path.display()
                ))
            })?;
            values.insert(key.trim().to_owned(), unquoted(value.trim()).to_owned());
        }
        // An empty value inherits.
        values.retain(|_, value| !value.is_empty());
        Ok(Self { path: path.to_owned(), values })
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }
}

/// Quotes go only when one pair holds the whole value: `"a" "b"` is two arguments.
fn unquoted(value: &str) -> &str {
    let within =
        |quote| value.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote));
    within('"').or(within('\'')).unwrap_or(value)
}
