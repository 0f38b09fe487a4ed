//! Finds the state directory, the controller and the configuration files, and reads those files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use remuda_common::config::{Config, Trust};
use remuda_common::transport::Endpoint;
use remuda_common::transport::tls::ClientFiles;
use remuda_system::paths::{config_folder, state_folder};

use crate::args::Global;
use crate::exit::{Failure, Result};
use crate::files::read_text;

pub(crate) const REPOSITORY_FILE: &str = ".remuda.toml";
pub(crate) const REPOSITORY_FOLDER: &str = ".remuda";

/// The global flags, with the operator's configuration read.
#[derive(Clone)]
pub(crate) struct Settings {
    pub global: Global,
    pub config: Config,
}

impl Global {
    pub(crate) fn config_path(&self) -> Option<PathBuf> {
        // Systemd sets this for a unit with `ConfigurationDirectory=remuda`.
        let of_unit =
            env::var_os("CONFIGURATION_DIRECTORY").map(PathBuf::from).filter(|path| path.ends_with("remuda"));
        let folder = of_unit.or_else(|| Some(config_folder()?.join("remuda")));
        self.config.clone().or(folder.map(|folder| folder.join("config.toml")))
    }
}

impl Settings {
    pub(crate) fn load(mut global: Global) -> Result<Self> {
        global.controller.take_if(|url| url.is_empty());
        let config = match global.config_path().filter(|path| global.config.is_some() || path.exists()) {
            Some(path) => Config::load(&path, Trust::Operator)?,
            None => Config::default(),
        };
        Ok(Self { global, config })
    }

    pub(crate) fn state_dir(&self) -> Result<PathBuf> {
        let found = self.global.state_dir.clone().or_else(|| Some(state_folder()?.join("remuda")));
        let path = found
            .ok_or_else(|| Failure::usage("there is no home folder to keep state in; pass --state-dir"))?;
        std::path::absolute(&path)
            .map_err(|cause| Failure::usage(format!("cannot use --state-dir {}: {cause}", path.display())))
    }

    /// No fleet is named, so everything runs on this machine.
    pub(crate) fn is_local(&self) -> bool {
        self.global.controller.is_none()
    }

    pub(crate) fn project(&self) -> String {
        self.global.project.clone().unwrap_or_default()
    }

    /// The fleet's controller, if one is named.
    pub(crate) fn endpoint(&self) -> Result<Option<Endpoint>> {
        let Global { controller, token, token_file, ca, client_cert, client_key, .. } = &self.global;
        let Some(url) = controller else { return Ok(None) };
        let token_file = token_file.as_ref().filter(|_| token.is_none());
        let token = match token_file {
            Some(path) => Some(read_text(path, "token")?),
            None => token.clone(),
        };
        let files = ClientFiles { ca: ca.clone(), identity: client_cert.clone().zip(client_key.clone()) };
        let endpoint = Endpoint::new(url, token.as_deref(), &files)?;
        if let Some(path) = token_file {
            endpoint.follow_token_file(path);
        }
        Ok(Some(endpoint))
    }

    /// The templates in `kind` (`prompts` or `agents`): the repository's over the operator's, by name.
    pub(crate) fn templates(
        &self,
        repository: Option<&Path>,
        kind: &str,
    ) -> Result<BTreeMap<String, String>> {
        let operators = self.global.config_path().and_then(|path| Some(path.parent()?.join(kind)));
        let folders =
            operators.into_iter().chain(repository.map(|root| root.join(REPOSITORY_FOLDER).join(kind)));
        let mut templates = BTreeMap::new();
        let entries = folders.filter_map(|folder| fs::read_dir(folder).ok()).flatten();
        for path in entries.filter_map(|entry| Some(entry.ok()?.path())) {
            let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".txt")) else {
                continue;
            };
            if !path.is_file() {
                return Err(Failure::usage(format!("the template {} is not a regular file", path.display())));
            }
            let text = read_text(&path, "template")?;
            if !is_placeholder(&text) {
                templates.insert(name.to_owned(), text);
            }
        }
        Ok(templates)
    }
}

/// A template of nothing but comments counts as absent.
pub(crate) fn is_placeholder(template: &str) -> bool {
    template.lines().all(|line| line.trim().is_empty() || line.starts_with('#'))
}

/// A repository's own settings, which are empty when it has none.
pub(crate) fn repository_config(root: Option<&Path>) -> Result<Config> {
    match root.map(|root| root.join(REPOSITORY_FILE)).filter(|path| path.exists()) {
        Some(path) => Ok(Config::load(&path, Trust::Shared)?),
        None => Ok(Config::default()),
    }
}
