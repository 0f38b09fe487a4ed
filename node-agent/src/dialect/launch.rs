//! What a dialect builds its command from, and the command that it builds.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::Dialect;
use crate::provider::Binding;
use crate::turn::TurnRequest;

/// Everything that a command is built from.
pub(crate) struct Call<'a> {
    pub(crate) request: &'a TurnRequest,
    pub(crate) binding: &'a Binding,
    pub(crate) resume: Option<&'a str>,
    pub(crate) capped: bool,
    /// Where the launch's files go.
    pub(crate) scratch: &'a Path,
    pub(crate) now: Timestamp,
    pub(crate) entropy: u128,
}

impl Call<'_> {
    pub(super) fn model(&self) -> Option<&str> {
        self.binding.model(self.request)
    }

    pub(super) fn effort(&self) -> Option<&str> {
        self.request.effort.as_deref()
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.binding.environment.get(name)
    }

    pub(super) fn system_prompt(&self) -> Option<&str> {
        Some(self.request.system_prompt.as_str()).filter(|text| !text.is_empty())
    }

    pub(super) fn tools(&self) -> Option<String> {
        Some(self.request.allowed_tools.join(",")).filter(|tools| !tools.is_empty())
    }

    /// The user's prompt, led by whichever of the system prompt and the schema the CLI has no flag for.
    pub(super) fn prompt(&self, with_system: bool, with_schema: bool) -> String {
        let system = self.system_prompt().filter(|_| with_system);
        let schema = self.request.schema.as_ref().filter(|_| with_schema).map(|schema| {
            format!("End your answer with one JSON value that is valid against this JSON Schema:\n{schema}")
        });
        let parts = [system, schema.as_deref(), Some(self.request.prompt.as_str())];
        parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
    }

    pub(super) fn directory(&self) -> String {
        self.request.directory.to_string_lossy().into_owned()
    }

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
    pub(crate) answer_file: Option<PathBuf>,
    /// A script for the CLI to use as its `SHELL`.
    pub(crate) shell: Option<&'static str>,
    pub(crate) dialect: Box<dyn Dialect>,
}

impl Launch {
    pub(super) fn new(dialect: impl Dialect + 'static, words: &str) -> Self {
        let args = words.split_whitespace().map(str::to_owned).collect();
        Self {
            args,
            env: Vec::new(),
            files: Vec::new(),
            stdin: None,
            answer_file: None,
            shell: None,
            dialect: Box::new(dialect),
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
