//! What a well-formed configuration may say, and what only the operator's may.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use toml::de::DeTable;

use super::{Config, WebhookConfig};
use crate::binding::BindingSettings;
use crate::binding::SHIPPED;
use crate::limits::{MAX_CHECK_RETRIES, NAME_RULE, NODE_SLOTS, is_name, parse_memory_limit};
use crate::{hosts, variables};

/// Who wrote a file, which decides what it may say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Operator,
    /// A repository's file, which anyone who can commit may have written.
    Shared,
}

const MAX_WEIGHT: u32 = 1000;
const OPERATOR_TABLES: [&str; 7] =
    ["budgets", "prices", "price_table", "webhooks", "controller", "node", "projects"];
/// Listed, so that a key added to bindings later is the operator's until someone decides otherwise.
const SHARED_BINDING_KEYS: [&str; 16] = [
    "type",
    "sandbox",
    "model",
    "effort",
    "haiku_model",
    "sonnet_model",
    "opus_model",
    "low_effort",
    "medium_effort",
    "high_effort",
    "max_effort",
    "turn_timeout",
    "stall_timeout",
    "tool_timeout",
    "native_fanout",
    "allowed_tools",
];

/// A broken rule.
pub(super) struct Fault {
    /// The parts of the dotted key that breaks it.
    pub key: Vec<String>,
    pub problem: String,
}

fn fault(key: &[&str], problem: impl Into<String>) -> Result<(), Fault> {
    Err(Fault { key: key.iter().map(|&part| part.to_owned()).collect(), problem: problem.into() })
}

impl Config {
    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.provider.is_some() && self.providers.is_some() {
            return fault(&["providers"], "`provider` and `providers` cannot both be set; keep one");
        }
        if let Some(pool) = &self.providers
            && (pool.is_empty() || BTreeSet::from_iter(pool).len() < pool.len())
        {
            return fault(&["providers"], "`providers` needs at least one binding, and none twice");
        }
        for (key, value) in [("attempts", self.attempts), ("jobs", self.jobs)] {
            if value == Some(0) {
                return fault(&[key], format!("`{key}` must be at least 1"));
            }
        }
        if self.check_retries.is_some_and(|retries| retries > MAX_CHECK_RETRIES) {
            return fault(&["check_retries"], format!("`check_retries` must be at most {MAX_CHECK_RETRIES}"));
        }
        if self.max_repeats == Some(1) {
            return fault(&["max_repeats"], "`max_repeats` must be at least 2, or 0 for no limit");
        }
        for model in self.escalate.iter().flatten() {
            let checked = BindingSettings::for_model(model).validate();
            checked.or_else(|invalid| fault(&["escalate"], format!("`escalate`: {invalid}")))?;
        }
        self.check_workspace()?;
        self.check_isolation()?;
        self.defaults().validate().or_else(|invalid| fault(&[invalid.key], invalid.to_string()))?;
        for (name, binding) in &self.bindings {
            let at = |key: &str, problem: String| {
                fault(&["bindings", name, key], format!("binding `{name}`: {problem}"))
            };
            if !is_name(name) || !binding.account.as_deref().is_none_or(is_name) {
                return at("account", format!("its name or account is not valid: {NAME_RULE}"));
            }
            if binding.max_concurrent == Some(0) {
                return at("max_concurrent", "`max_concurrent` must be at least 1".to_owned());
            }
            binding.settings().validate().or_else(|invalid| at(invalid.key, invalid.to_string()))?;
        }
        for (index, budget) in self.budgets.iter().enumerate() {
            if !budget.cap().is_set() {
                return fault(&["budgets", &index.to_string()], "a budget needs `usd`, `tokens` or both");
            }
        }
        check_webhooks(&[], &self.webhooks)?;
        self.check_projects()?;
        if self.node.slots.is_some_and(|slots| !(1..=NODE_SLOTS).contains(&slots)) {
            return fault(&["node", "slots"], format!("`slots` must be from 1 to {NODE_SLOTS}"));
        }
        Ok(())
    }

    fn check_workspace(&self) -> Result<(), Fault> {
        let workspace = &self.workspace;
        for (name, value) in &workspace.env {
            variables::check_assignment(name, value)
                .or_else(|problem| fault(&["workspace", "env", name], problem))?;
        }
        for pattern in &workspace.pass_env {
            variables::check_pattern(pattern)
                .or_else(|problem| fault(&["workspace", "pass_env"], problem))?;
        }
        if workspace.max_file_bytes == Some(0) {
            return fault(&["workspace", "max_file_bytes"], "`max_file_bytes` must be at least 1");
        }
        Ok(())
    }

    fn check_isolation(&self) -> Result<(), Fault> {
        for (name, binding) in &self.bindings {
            let table = ["bindings", name];
            check_key(&table, "allow_hosts", hosts::parse_rules(&binding.allow_hosts))?;
            check_key(&table, "hidden_paths", check_paths(&binding.hidden_paths))?;
            check_key(&table, "read_paths", check_paths(&binding.read_paths))?;
            if binding.read_paths.iter().any(|path| path == Path::new("~")) {
                let problem =
                    "a sandbox has a home folder of its own; list the folders in yours that it needs";
                return fault(&["bindings", name, "read_paths"], problem);
            }
            if binding.confine == Some(false) && !binding.hidden_paths.is_empty() {
                let problem = "nothing can be hidden with `confine = false`; remove that, or `hidden_paths`";
                return fault(&["bindings", name, "hidden_paths"], problem);
            }
        }
        let node = &self.node;
        check_key(&["node"], "allow_hosts", hosts::parse_rules(&node.allow_hosts))?;
        check_key(&["node"], "hidden_paths", check_paths(&node.hidden_paths))?;
        if let Some(Err(problem)) = node.memory_limit.as_deref().map(parse_memory_limit) {
            return fault(&["node", "memory_limit"], problem);
        }
        Ok(())
    }

    fn check_projects(&self) -> Result<(), Fault> {
        for (name, project) in &self.projects {
            if !is_name(name) {
                return fault(&["projects", name], format!("{name:?} cannot name a project: {NAME_RULE}"));
            }
            if !(1..=MAX_WEIGHT).contains(&project.weight) {
                return fault(
                    &["projects", name, "weight"],
                    format!("`weight` must be from 1 to {MAX_WEIGHT}"),
                );
            }
            if project.max_concurrent == Some(0) {
                return fault(&["projects", name, "max_concurrent"], "`max_concurrent` must be at least 1");
            }
            check_webhooks(&["projects", name], &project.webhooks)?;
        }
        for (index, budget) in self.budgets.iter().enumerate() {
            if let Some(Err(problem)) = budget.project.as_deref().map(|name| self.check_project(name)) {
                return fault(&["budgets", &index.to_string(), "project"], format!("`project` {problem}"));
            }
        }
        Ok(())
    }

    /// Refuses what a repository may not say. `table` is the file as written, since a key that is
    /// there with its default value counts too.
    pub(super) fn check_shared(&self, table: &DeTable<'_>) -> Result<(), Fault> {
        let refusal =
            |key: &str| format!("`{key}` may be set only in the operator's own config.toml; move it there");
        if let Some(key) = OPERATOR_TABLES.into_iter().find(|&key| table.contains_key(key)) {
            return fault(&[key], refusal(key));
        }
        let only_turns_on = "a repository can only turn the sandbox on; remove `sandbox = false`";
        if self.sandbox == Some(false) {
            return fault(&["sandbox"], only_turns_on);
        }
        if is_written(table, "workspace", "pass_env") {
            return fault(&["workspace", "pass_env"], refusal("pass_env") + ", or pass `--env NAME`");
        }
        // Such a variable could send the user's key, or their prompts, to another server.
        if let Some(name) = self.workspace.env.keys().find(|name| variables::steers_a_provider(name)) {
            return fault(&["workspace", "env", name], refusal(&format!("env.{name}")));
        }
        for (name, binding) in &self.bindings {
            let kind = binding.kind.as_deref().unwrap_or(name);
            let shipped = SHIPPED.contains(&kind);
            if binding.kind.is_some() && !shipped {
                return fault(&["bindings", name, "type"], refusal(&format!("type = \"{kind}\"")));
            }
            if binding.sandbox == Some(false) {
                return fault(&["bindings", name, "sandbox"], only_turns_on);
            }
            let written = subtable(table, "bindings").and_then(|bindings| subtable(bindings, name));
            for key in written.into_iter().flat_map(DeTable::keys).map(|key| key.get_ref().as_ref()) {
                let names_shipped_binary =
                    key == "binary" && shipped && binding.binary.as_deref() == Some(kind);
                if !SHARED_BINDING_KEYS.contains(&key) && !names_shipped_binary {
                    return fault(&["bindings", name, key], refusal(key));
                }
            }
        }
        Ok(())
    }
}

fn check_webhooks(table: &[&str], webhooks: &[WebhookConfig]) -> Result<(), Fault> {
    for (index, webhook) in webhooks.iter().enumerate() {
        let url = webhook.url.parse::<http::Uri>().ok().filter(|url| url.host().is_some());
        if !url.is_some_and(|url| matches!(url.scheme_str(), Some("http" | "https"))) {
            let index = index.to_string();
            return fault(
                &[table, &["webhooks", &index, "url"]].concat(),
                "`url` must be an http:// or https:// URL",
            );
        }
    }
    Ok(())
}

fn check_key<T>(table: &[&str], key: &str, checked: Result<T, String>) -> Result<(), Fault> {
    checked.map(drop).or_else(|problem| fault(&[table, &[key]].concat(), format!("`{key}`: {problem}")))
}

/// Refuses the paths that would be taken and then do nothing.
fn check_paths(paths: &[PathBuf]) -> Result<(), String> {
    for path in paths {
        if !path.is_absolute() && !path.starts_with("~") {
            return Err(format!("{path:?} must begin with / or ~/"));
        } else if path.to_string_lossy().contains('*') {
            return Err(format!("{path:?} cannot have a wildcard; name the folder"));
        } else if path.parent().is_none() {
            return Err("the root cannot be listed; name the folders in it".to_owned());
        }
    }
    Ok(())
}

pub(super) fn is_written(table: &DeTable<'_>, section: &str, key: &str) -> bool {
    subtable(table, section).is_some_and(|section| section.contains_key(key))
}

fn subtable<'a, 'i>(table: &'a DeTable<'i>, name: &str) -> Option<&'a DeTable<'i>> {
    table.get(name)?.get_ref().as_table()
}
