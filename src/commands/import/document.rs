//! A configuration file that is added to, with its comments and order kept.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use remuda_common::binding::{SHELL, SHIPPED};
use remuda_common::config::{Config, Trust};
use remuda_node_agent::provider::Providers;
use remuda_system::paths::RealPath;
use toml_edit::{DocumentMut, Item, Table, Value};

use super::Outcome;
use crate::exit::{Failure, Result};
use crate::files::read_text;

pub(super) struct Setting {
    tables: Vec<String>,
    key: String,
    value: Value,
}

impl Setting {
    pub(super) fn new(tables: &[&str], key: &str, value: impl Into<Value>) -> Self {
        let tables = tables.iter().map(|&table| table.to_owned()).collect();
        Self { tables, key: key.to_owned(), value: value.into().decorated(" ", "") }
    }

    fn name(&self) -> String {
        self.tables.iter().chain([&self.key]).map(String::as_str).collect::<Vec<_>>().join(".")
    }
}

/// On one line, with anything invisible spelled out, since the operator may be judging a command by it.
pub(super) fn describe(settings: &[Setting]) -> String {
    fn show(value: &Value) -> String {
        match value {
            Value::String(text) => format!("{:?}", text.value()),
            Value::Array(items) => format!("[{}]", items.iter().map(show).collect::<Vec<_>>().join(", ")),
            other => other.clone().decorated("", "").to_string(),
        }
    }
    let each = settings.iter().map(|setting| format!("{} = {}", setting.name(), show(&setting.value)));
    each.collect::<Vec<_>>().join(", ")
}

/// The value itself, whatever quotes or spacing it was written with.
fn meaning(value: &Value) -> Option<toml::Value> {
    value.clone().decorated("", "").to_string().parse().ok()
}

pub(super) struct Document {
    path: PathBuf,
    trust: Trust,
    content: DocumentMut,
    config: Config,
    changed: bool,
}

impl Document {
    pub(super) fn open(path: &Path, trust: Trust) -> Result<Self> {
        if trust == Trust::Shared && path.is_symlink() {
            return Err(Failure::usage(format!("{} is a link; make it a file of its own", path.display())));
        }
        let text = if path.exists() { read_text(path, "configuration")? } else { String::new() };
        let config = Config::parse(&text, path, trust)?;
        let content = text.parse().map_err(|cause| Failure::usage(format!("{}: {cause}", path.display())))?;
        Ok(Self { path: path.to_owned(), trust, content, config, changed: false })
    }

    pub(super) fn binding_names(&self) -> Vec<String> {
        self.config.bindings.keys().cloned().collect()
    }

    fn existing(&self, setting: &Setting) -> Option<&Item> {
        setting
            .tables
            .iter()
            .chain([&setting.key])
            .try_fold(self.content.as_item(), |item, key| item.get(key))
    }

    fn has(&self, setting: &Setting) -> bool {
        self.existing(setting)
            .and_then(Item::as_value)
            .is_some_and(|own| meaning(own) == meaning(&setting.value))
    }

    pub(super) fn holds(&self, settings: &[Setting]) -> bool {
        settings.iter().all(|setting| self.has(setting))
    }

    /// `defined` names the operator's bindings.
    pub(super) fn add(&mut self, settings: &[Setting], defined: &[String]) -> (Outcome, String) {
        let place = self.path.display().to_string();
        if let Some(taken) = settings.iter().find(|s| self.existing(s).is_some() && !self.has(s)) {
            return (Outcome::NotImported, format!("{place} has its own `{}`, which is kept", taken.name()));
        }
        if self.holds(settings) {
            return (Outcome::AlreadyThere, format!("{} in {place}", describe(settings)));
        }
        let mut content = self.content.clone();
        for setting in settings.iter().filter(|setting| !self.has(setting)) {
            insert(&mut content, setting);
        }
        match self.check(&content, settings, defined) {
            Ok(config) => {
                self.content = content;
                self.config = config;
                self.changed = true;
                (Outcome::Imported, format!("{} in {place}", describe(settings)))
            }
            Err(problem) => (Outcome::NotImported, problem),
        }
    }

    /// Checks that the file would still load, since a bad setting would stop every later command.
    fn check(
        &self,
        content: &DocumentMut,
        added: &[Setting],
        defined: &[String],
    ) -> std::result::Result<Config, String> {
        let config = Config::parse(&content.to_string(), &self.path, self.trust)
            .map_err(|error| error.problem().to_owned())?;
        let mut touched = config.bindings.clone();
        touched.retain(|name, _| added.iter().any(|setting| setting.tables.get(1) == Some(name)));
        if self.trust == Trust::Operator {
            Providers::new(&touched, std::env::vars_os()).map_err(|error| error.to_string())?;
        }
        let pool = config.pool().filter(|pool| Some(pool) != self.config.pool().as_ref());
        let is_known =
            |name: &String| SHIPPED.contains(&name.as_str()) || name == SHELL || defined.contains(name);
        match pool.into_iter().flatten().find(|name| !is_known(name)) {
            Some(name) => Err(format!("there is no binding {name:?}")),
            None => Ok(config),
        }
    }

    /// Replaces the file in one step, through a link if it is one.
    pub(super) fn save(&self) -> Result<()> {
        let write = || -> io::Result<()> {
            let path = self.path.real_path().or_else(|_| std::path::absolute(&self.path))?;
            let folder = path.parent().unwrap_or(Path::new("/"));
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(self.content.to_string().as_bytes())?;
            #[cfg(unix)]
            {
                use std::os::unix::fs::PermissionsExt;
                let fresh =
                    fs::Permissions::from_mode(if self.trust == Trust::Shared { 0o644 } else { 0o600 });
                file.as_file().set_permissions(path.metadata().map_or(fresh, |old| old.permissions()))?;
            }
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(Into::into)
        };
        let written = if self.changed { write() } else { Ok(()) };
        written.map_err(|cause| Failure::failed(format!("cannot write {}: {cause}", self.path.display())))
    }
}

fn insert(content: &mut DocumentMut, setting: &Setting) {
    let mut item = content.as_item_mut();
    for name in &setting.tables {
        if item.is_table() && item.get(name).is_none() {
            let mut table = Table::new();
            table.set_implicit(true);
            item[name] = Item::Table(table);
        }
        // The file has been read as a `Config`, so whatever has one of these names is a table.
        item = &mut item[name];
    }
    item[&setting.key] = Item::Value(setting.value.clone());
}
