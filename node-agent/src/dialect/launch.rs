//! What a dialect builds its command from, and the command that it builds.

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use remuda_common::binding::BindingConfig;

use super::{Dialect, GatewayAccess};
use crate::exec::Environment;

/// Everything that a command is built from. It has no `Debug`, so that a prompt cannot reach a log.
pub(crate) struct Call<'a> {
    /// The binding, as its operator wrote it.
    pub(crate) config: &'a BindingConfig,
    pub(crate) environment: &'a Environment,
    pub(crate) directory: &'a Path,
    /// The folder for the launch's own files.
    pub(crate) scratch: &'a Path,

    pub(crate) prompt: &'a str,
    pub(crate) system_prompt: Option<&'a str>,
    /// What the `shell` binding runs.
    pub(crate) script: Option<&'a str>,
    /// A JSON Schema for the answer.
    pub(crate) schema: Option<&'a str>,
    pub(crate) model: Option<&'a str>,
    pub(crate) effort: Option<&'a str>,
    /// If this is empty, every tool is allowed.
    pub(crate) allowed_tools: &'a [String],
    pub(crate) tool_timeout: Duration,
    /// The id of the session to resume.
    pub(crate) resume: Option<&'a str>,

    /// The turn has a spend cap and no gateway, so whatever the CLI does not report must be turned off.
    pub(crate) capped: bool,
    /// Where its requests must go. The environment's keys and base URLs already lead there.
    pub(crate) gateway: Option<&'a GatewayAccess>,
    /// The CLI's files are confined.
    pub(crate) confined: bool,
    /// The prompt asks for subagents.
    pub(crate) subagents: bool,
    pub(crate) read_only: bool,
    pub(crate) pass_claude_md: bool,

    pub(crate) now: Timestamp,
    /// Random bits, for a dialect that has to make up an id.
    pub(crate) entropy: u128,
}

impl Call<'_> {
    /// The operator's own arguments.
    pub(super) fn args(&self) -> &[String] {
        self.config.args.as_deref().unwrap_or_default()
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name)
    }

    /// The allowed tools, separated by commas, if they are limited.
    pub(super) fn tools(&self) -> Option<String> {
        (!self.allowed_tools.is_empty()).then(|| self.allowed_tools.join(","))
    }

    /// The user's prompt, led by a system prompt and a schema that the CLI has no flag for.
    pub(super) fn prompt_after(&self, system_prompt: Option<&str>, schema: Option<&str>) -> String {
        let schema = schema.map(|schema| {
            format!("End your answer with one JSON value that is valid against this JSON Schema:\n{schema}")
        });
        let parts = [system_prompt, schema.as_deref(), Some(self.prompt)];
        parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
    }

    /// Everything that the model is to be told, for a CLI that takes only one text.
    pub(super) fn whole_prompt(&self) -> String {
        self.prompt_after(self.system_prompt, self.schema)
    }

    pub(super) fn directory_text(&self) -> String {
        self.directory.to_string_lossy().into_owned()
    }

    /// The path of a file in the scratch folder.
    pub(super) fn file(&self, name: &str) -> String {
        self.scratch.join(name).to_string_lossy().into_owned()
    }
}

/// A command, and the dialect that reads its output.
pub(crate) struct Launch {
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<(&'static str, String)>,
    /// To be written before it starts.
    pub(crate) files: Vec<(PathBuf, String)>,
    pub(crate) stdin: Option<String>,
    /// The file in which the CLI leaves its answer.
    pub(crate) answer_file: Option<PathBuf>,
    /// A script for the CLI to use as its `SHELL`.
    pub(crate) shell: Option<&'static str>,
    pub(crate) parsing: Parsing,
}

/// What a [`Reader`](super::Reader) needs to know of a launch.
pub(crate) struct Parsing {
    pub(crate) dialect: Box<dyn Dialect>,
    /// The prompt is an argument and starts with a dash. If the CLI then complains of a flag, that is no
    /// fault of the binding's.
    pub(super) prompt_looks_like_flag: bool,
}

impl Launch {
    /// `words` are the first arguments, separated by spaces.
    pub(super) fn new(dialect: impl Dialect + 'static, words: &str) -> Self {
        let args = words.split_whitespace().map(str::to_owned).collect();
        Self {
            args,
            env: Vec::new(),
            files: Vec::new(),
            stdin: None,
            answer_file: None,
            shell: None,
            parsing: Parsing { dialect: Box::new(dialect), prompt_looks_like_flag: false },
        }
    }

    pub(super) fn arg(&mut self, arg: impl Into<String>) {
        self.args.push(arg.into());
    }

    /// Adds `flag` and its value, if there is one.
    pub(super) fn option(&mut self, flag: &str, value: Option<impl Into<String>>) {
        if let Some(value) = value {
            self.args.extend([flag.to_owned(), value.into()]);
        }
    }

    /// Sets a variable, unless the operator has.
    pub(super) fn default_variable(&mut self, call: &Call<'_>, name: &'static str, value: impl ToString) {
        if call.variable(name).is_none() {
            self.env.push((name, value.to_string()));
        }
    }

    /// Adds a file, and gives its path.
    pub(super) fn file(&mut self, call: &Call<'_>, name: &str, content: impl Into<String>) -> String {
        self.files.push((call.scratch.join(name), content.into()));
        call.file(name)
    }
}
