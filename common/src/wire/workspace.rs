//! A workspace's settings, between a configuration file and a message.

use remuda_proto::v1 as pb;

use crate::config::WorkspaceConfig;

impl From<WorkspaceConfig> for pb::WorkspaceSettings {
    fn from(config: WorkspaceConfig) -> Self {
        let WorkspaceConfig { setup, cache, copy, env, pass_env, dir, detect, max_file_bytes } = config;
        Self {
            setup,
            cache,
            copy,
            env,
            pass_env,
            dir: dir.unwrap_or_default(),
            no_detection: detect == Some(false),
            max_file_bytes: max_file_bytes.unwrap_or_default(),
        }
    }
}

impl From<pb::WorkspaceSettings> for WorkspaceConfig {
    fn from(settings: pb::WorkspaceSettings) -> Self {
        let pb::WorkspaceSettings { setup, cache, copy, env, pass_env, dir, no_detection, max_file_bytes } =
            settings;
        Self {
            setup,
            cache,
            copy,
            env,
            pass_env,
            dir: Some(dir).filter(|dir| !dir.is_empty()),
            detect: no_detection.then_some(false),
            max_file_bytes: Some(max_file_bytes).filter(|&bytes| bytes > 0),
        }
    }
}
