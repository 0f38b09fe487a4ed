//! ralphex's `config`, key by key.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use remuda_common::binding::BindingSettings;
use remuda_common::config::Trust;
use toml_edit::Value;

use super::document::Setting;
use super::{Import, Origin, Outcome};
use crate::commands::ralphex::{
    CLAUDE, CODEX, CUSTOM_REVIEW, REVIEW_SCRIPT_TYPE, SKIP_PERMISSIONS, WRAPPER_TYPE, beyond_remudas_own,
};
use crate::exit::{Failure, Result};
use crate::settings::read_text;

/// The keys that name a program, or give one a secret.
const COMMAND_KEYS: [&str; 5] =
    ["claude_command", "claude_args", "preserve_anthropic_api_key", "codex_command", "custom_review_script"];
const MAX_ROUNDS: i64 = 100;

#[derive(Default)]
pub(super) struct File {
    path: PathBuf,
    values: BTreeMap<String, String>,
}

impl File {
    /// A folder may hold templates and no `config`.
    pub(super) fn read(path: &Path) -> Result<Self> {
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
            let value = value.trim();
            let unquoted =
                |quote| value.strip_prefix(quote)?.strip_suffix(quote).filter(|v: &&str| !v.contains(quote));
            values
                .insert(key.trim().to_owned(), unquoted('"').or(unquoted('\'')).unwrap_or(value).to_owned());
        }
        // An empty value inherits.
        values.retain(|_, value| !value.is_empty());
        Ok(Self { path: path.to_owned(), values })
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Repository<'a> {
    pub root: &'a Path,
    /// The global file, under this one.
    pub inherited: &'a File,
}

struct Translation<'a> {
    import: &'a mut Import,
    file: &'a File,
    repository: Option<Repository<'a>>,
    /// The bindings that stand for Claude, Codex and the review script.
    claude: String,
    codex: String,
    script: Option<String>,
}

/// What a key becomes, or why it does not.
type Mapped = std::result::Result<Vec<Setting>, (Outcome, &'static str)>;

pub(super) fn translate(import: &mut Import, file: &File, repository: Option<Repository<'_>>) {
    let script = import.operators.binding_names().into_iter().find(|name| name == CUSTOM_REVIEW);
    let mut translation =
        Translation { import, file, repository, claude: CLAUDE.to_owned(), codex: CODEX.to_owned(), script };
    translation.adopt_commands();
    let trust = if repository.is_some() { Trust::Shared } else { Trust::Operator };
    for (key, value) in file.values.iter().filter(|(key, _)| !COMMAND_KEYS.contains(&key.as_str())) {
        let from = Origin { file: &file.path, key };
        match translation.map(key, value) {
            Ok(settings) if settings.is_empty() => translation.note_default(from),
            Ok(settings) => _ = translation.import.set(from, trust, &settings),
            Err((outcome, why)) => translation.import.note(from, outcome, why),
        }
    }
}

fn flag(value: &str) -> std::result::Result<bool, (Outcome, &'static str)> {
    match value.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err((Outcome::NotImported, "it must be true or false")),
    }
}

impl<'a> Translation<'a> {
    /// This file's value, or else the one that it inherits.
    fn effective(&self, key: &str) -> Option<&'a str> {
        self.file.get(key).or_else(|| self.repository?.inherited.get(key))
    }

    /// Writing nothing gives the default, unless the global file has set something else.
    fn note_default(&mut self, from: Origin<'_>) {
        let global = self.repository.and_then(|repository| repository.inherited.get(from.key));
        if global.is_some_and(|global| Some(global) != self.file.get(from.key)) {
            self.import.note(from, Outcome::NotImported, "a repository cannot undo the global value");
        } else {
            self.import.note(from, Outcome::AlreadyThere, "this is the default");
        }
    }

    fn codex_executes(&self) -> bool {
        self.effective("executor") == Some(CODEX)
    }

    fn executor(&self) -> &str {
        if self.codex_executes() { &self.codex } else { &self.claude }
    }

    fn reviewer(&self) -> Option<&str> {
        match self.effective("external_review_tool") {
            _ if self.codex_executes() || self.effective("codex_enabled").map(flag) == Some(Ok(false)) => {
                Some("none")
            }
            Some("none") => Some("none"),
            Some("custom") => self.script.as_deref(),
            Some(CODEX) | None => Some(&self.codex),
            Some(_) => None,
        }
    }

    /// A relative path meant the folder that ralphex ran in.
    fn program(&self, command: &str) -> String {
        let is_relative = command.contains('/') && !command.starts_with(['/', '~']);
        let path = self.repository.map_or(PathBuf::from(command), |repository| repository.root.join(command));
        let absolute = std::path::absolute(path).ok().filter(|_| is_relative);
        absolute.map_or_else(|| command.to_owned(), |path| path.display().to_string())
    }

    fn adopt_commands(&mut self) {
        let file = self.file;
        if let Some(key) = COMMAND_KEYS[..3].iter().find(|key| file.get(key).is_some()) {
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
        if let Some(name) = own.filter(|_| file.get("external_review_tool").is_none()) {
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
                args = beyond_remudas_own(args);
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

    fn map(&self, key: &str, value: &str) -> Mapped {
        let one = |tables: &[&str], key: &str, value: Value| Ok(vec![Setting::new(tables, key, value)]);
        let number = || {
            value.parse::<u32>().map(i64::from).or(Err((Outcome::NotImported, "it must be a whole number")))
        };
        let rounds = |key, rounds: i64| Setting::new(&["review"], key, rounds.min(MAX_ROUNDS));
        let codex = ["bindings", self.codex.as_str()];
        let task = BindingSettings::for_model(self.file.get("task_model").unwrap_or_default());
        let outranked = Err((Outcome::NotImported, "`task_model` outranks it"));
        match key {
            "executor" if [CLAUDE, CODEX].contains(&value) => one(&[], "provider", self.executor().into()),
            "executor" => Err((Outcome::NotImported, "it must be claude or codex")),
            "pass_claude_md" if !flag(value)? => Ok(Vec::new()),
            "pass_claude_md" if self.repository.is_none() => one(&codex, key, true.into()),
            "pass_claude_md" if self.codex_executes() => one(&[], key, true.into()),
            "pass_claude_md" => Err((Outcome::NotImported, "it needs `executor = codex`")),
            "task_model" => {
                let halves = [("model", task.model), ("effort", task.effort)].into_iter();
                let table = ["bindings", self.executor()];
                Ok(halves.filter_map(|(key, half)| Some(Setting::new(&table, key, half?))).collect())
            }
            "review_model" => one(&["review"], "model", value.into()),
            "plan_model" | "plans_dir" => one(&[], key, value.into()),
            "codex_enabled" if flag(value)? => Ok(Vec::new()),
            "codex_enabled" | "external_review_tool" => match self.reviewer() {
                // Named, it would be an error where Codex is not installed; by default it is skipped.
                Some(CODEX) if self.repository.is_none() => Ok(Vec::new()),
                Some(name) => one(&["review"], "external_provider", name.into()),
                None if value == "custom" => Err((Outcome::NotImported, "its script has not been adopted")),
                None => Err((Outcome::NotImported, "it must be codex, custom or none")),
            },
            "codex_model" if self.codex_executes() && task.model.is_some() => outranked,
            "codex_reasoning_effort" if self.codex_executes() && task.effort.is_some() => outranked,
            "codex_model" => one(&codex, "model", value.into()),
            "codex_reasoning_effort" => one(&codex, "effort", value.into()),
            "codex_timeout_ms" => {
                one(&codex, "stall_timeout", format!("{}s", (number()? + 999) / 1000).into())
            }
            "max_iterations" => {
                let derives_external = self.effective("max_external_iterations").is_none_or(|own| own == "0");
                let external =
                    derives_external.then_some(rounds("max_external_iterations", (number()? / 5).max(3)));
                Ok([rounds(key, (number()? / 10).max(3))].into_iter().chain(external).collect())
            }
            "max_external_iterations" | "session_timeout" | "idle_timeout"
                if ["0", "0s"].contains(&value) =>
            {
                Ok(Vec::new())
            }
            "max_external_iterations" => Ok(vec![rounds(key, number()?)]),
            "review_patience" => Ok(vec![rounds("patience", number()?)]),
            "task_retry_count" => one(&[], "attempts", (number()? + 1).min(MAX_ROUNDS).into()),
            "session_timeout" => one(&[], "turn_timeout", value.into()),
            "idle_timeout" => one(&[], "stall_timeout", value.into()),
            "finalize_enabled" => one(&["review"], "finalize", flag(value)?.into()),
            "default_branch" => one(&["review"], key, value.into()),
            _ => Err((Outcome::NoEquivalent, why_there_is_none(key))),
        }
    }
}

/// The value is never shown: some are secrets.
fn why_there_is_none(key: &str) -> &'static str {
    match key {
        "codex_sandbox" => "Codex is read-only as a reviewer; `confine` limits what any binding may write",
        "iteration_delay_ms" => "a step starts as soon as it can",
        "wait_on_limit" => "an account is parked until the vendor's own reset time",
        "use_worktree" => "every attempt has a clone of its own",
        "move_plan_on_completion" => "the plan stays where it is, with its boxes ticked",
        "vcs_command" => "only git is supported",
        "commit_trailer" => "commits carry Remuda-Run and Remuda-Step trailers",
        "watch_dirs" => "the dashboard shows every run",
        _ if key.ends_with("_patterns") => "failures are read from each provider's error fields",
        _ if key.starts_with("notify_") => "events are pushed to `[[webhooks]]`",
        _ if key.starts_with("color_") => "colours are fixed; NO_COLOR turns them off",
        _ => "it is not a known key of ralphex",
    }
}
