//! The keys that name a program, or give one a secret. They become bindings.

use std::path::PathBuf;

use remuda_common::config::Trust;
use toml_edit::Value;

use super::{Translation, flag};
use crate::commands::import::document::Setting;
use crate::commands::import::{Origin, Outcome};
use crate::commands::ralphex::{
    CLAUDE, CODEX, CUSTOM_REVIEW, REVIEW_SCRIPT_TYPE, SKIP_PERMISSIONS, WRAPPER_TYPE,
    without_builtin_arguments,
};

const CLAUDE_KEYS: [&str; 3] = ["claude_command", "claude_args", "preserve_anthropic_api_key"];

pub(super) fn is_command_key(key: &str) -> bool {
    CLAUDE_KEYS.contains(&key) || ["codex_command", "custom_review_script"].contains(&key)
}

impl Translation<'_> {
    /// A relative path meant the folder that ralphex ran in.
    fn program(&self, command: &str) -> String {
        let is_relative = command.contains('/') && !command.starts_with(['/', '~']);
        let path = self.repository.map_or(PathBuf::from(command), |repository| repository.root.join(command));
        let absolute = if is_relative { std::path::absolute(path).ok() } else { None };
        absolute.map_or_else(|| command.to_owned(), |path| path.display().to_string())
    }

    pub(super) fn adopt_commands(&mut self) {
        let file = self.file;
        if let Some(key) = CLAUDE_KEYS.iter().find(|key| file.get(key).is_some()) {
            let from = Origin { file: &file.path, key };
            match self.claude_keys(from) {
                Some(keys) => {
                    self.claude = self.adopt(from, CLAUDE, keys).unwrap_or_else(|| CLAUDE.to_owned())
                }
                None => self.import.note(from, Outcome::NotImported, "`claude_args` has an unclosed quote"),
            }
        }
        if let Some(command) = file.get("codex_command") {
            let keys = (command != CODEX)
                .then(|| vec![("type", CODEX.into()), ("binary", self.program(command).into())]);
            let from = Origin { file: &file.path, key: "codex_command" };
            self.codex =
                self.adopt(from, CODEX, keys.unwrap_or_default()).unwrap_or_else(|| CODEX.to_owned());
        }
        if let Some(script) = file.get("custom_review_script") {
            let keys = vec![("type", REVIEW_SCRIPT_TYPE.into()), ("binary", self.program(script).into())];
            self.script =
                self.adopt(Origin { file: &file.path, key: "custom_review_script" }, CUSTOM_REVIEW, keys);
        }
        // A repository's own bindings are used only where its file selects them.
        let from = Origin { file: &file.path, key: "its commands" };
        let (executor, reviewer) = (self.executor().to_owned(), self.reviewer().map(str::to_owned));
        if ![CLAUDE, CODEX].contains(&executor.as_str()) && file.get("executor").is_none() {
            self.import.set(from, Trust::Shared, &[Setting::new(&[], "provider", executor)]);
        }
        let own = reviewer.filter(|name| !["none", CODEX, CUSTOM_REVIEW].contains(&name.as_str()));
        if file.get("external_review_tool").is_none()
            && let Some(name) = own
        {
            self.import.set(from, Trust::Shared, &[Setting::new(&["review"], "external_provider", name)]);
        }
    }

    fn claude_keys(&mut self, from: Origin<'_>) -> Option<Vec<(&'static str, Value)>> {
        let wrapper = self.effective("claude_command").filter(|&command| command != CLAUDE);
        let mut keys = Vec::new();
        if let Some(command) = wrapper {
            keys.extend([("type", WRAPPER_TYPE.into()), ("binary", self.program(command).into())]);
        }
        if let Some(text) = self.effective("claude_args") {
            let mut args = shlex::split(text)?;
            if wrapper.is_none() {
                if !args.iter().any(|arg| arg == SKIP_PERMISSIONS) {
                    let why =
                        format!("Claude runs with {SKIP_PERMISSIONS} unless its binding has `allowed_tools`");
                    self.import.note(Origin { key: "claude_args", ..from }, Outcome::NoEquivalent, why);
                }
                args = without_builtin_arguments(args);
            }
            keys.extend((wrapper.is_some() || !args.is_empty()).then(|| ("args", Value::from_iter(args))));
        }
        if self.effective("preserve_anthropic_api_key").map(flag) == Some(Ok(true)) {
            keys.push(("pass_env", Value::from_iter(["ANTHROPIC_API_KEY"])));
        }
        if wrapper.is_none() && self.repository.is_some() && !keys.is_empty() {
            keys.extend([("type", CLAUDE.into()), ("binary", CLAUDE.into())]);
        }
        Some(keys)
    }

    /// Gives the binding's name, if the operator's file now has it. A repository's gets a name of its
    /// own, so that accepting it does not make it run for other repositories.
    fn adopt(&mut self, from: Origin<'_>, base: &str, keys: Vec<(&str, Value)>) -> Option<String> {
        if keys.is_empty() {
            self.note_default(from);
            return None;
        }
        let name = self.repository.map_or(base.to_owned(), |repository| {
            let folder = repository.root.file_name().unwrap_or_default().to_string_lossy();
            format!("{base}-{:.60}", folder.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
        });
        let settings: Vec<_> =
            keys.into_iter().map(|(key, value)| Setting::new(&["bindings", &name], key, value)).collect();
        let adopted = match self.repository {
            Some(_) => self.import.propose(from, &settings),
            None => self.import.set(from, Trust::Operator, &settings),
        };
        adopted.then_some(name)
    }
}
