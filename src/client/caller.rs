//! What a command sends along when another process hosts its run.

use std::env;

use remuda_common::binding::SHELL;
use remuda_node_agent::provider::Providers;
use remuda_proto::v1 as pb;
use remuda_system::paths::RealPath;

use super::{Client, Peer};
use crate::exit::{Failure, Result};

impl Client {
    /// This command's environment and bindings. `None` where the run would get them anyway, or cannot.
    pub(crate) fn caller(&self) -> Result<Option<pb::LocalCaller>> {
        let Peer::Local { config, host: None, .. } = &self.peer else { return Ok(None) };
        let mut bindings = config.bindings.clone();
        bindings.entry(SHELL.to_owned()).or_default();
        let providers = Providers::new(&bindings, env::vars_os()).map_err(Failure::usage)?;
        let variables = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let isolation = serde_json::json!({
            "sandbox": config.node.sandbox,
            "allow_hosts": config.node.allow_hosts,
            "hidden_paths": config.node.hidden_paths,
            "memory_limit": config.node.memory_limit,
        });
        let config_path = config.source.as_ref().and_then(|file| file.real_path().ok()).unwrap_or_default();
        Ok(Some(pb::LocalCaller {
            environment: variables.map(|(name, value)| (name, value.into_encoded_bytes().into())).collect(),
            bindings_json: serde_json::to_string(&bindings).map_err(Failure::usage)?,
            offers: providers.offers().into_iter().map(Into::into).collect(),
            isolation_json: isolation.to_string(),
            config_path: config_path.to_string_lossy().into_owned(),
        }))
    }
}
