//! How each provider is called and understood. A dialect does no I/O: it builds a command from a
//! request, and folds lines into usage and a verdict. A new provider is one file and one row of [`KINDS`].

mod cause;
mod claude;
mod codex;
mod copilot;
mod declarative;
mod facts;
mod frame;
mod gemini;
mod launch;
mod opencode;
mod opening;
mod pi;
mod reset;
mod review_script;
mod shell;
mod template;
mod usage_fields;
mod wrapper;

use std::path::{Path, PathBuf};

use remuda_common::binding::{BindingConfig, Metering};
use remuda_common::failure::{Category, Cause, Causes, Failure};
use remuda_common::limits::OUTPUT_BYTES;

pub(crate) use self::facts::Facts;
pub(crate) use self::frame::Frame;
pub(crate) use self::launch::{Call, Launch};
pub(crate) use self::opening::Opening;
pub(crate) use self::template::uses_token;
pub(crate) use self::usage_fields::UsageReader;
use crate::platform::Status;
use crate::provider::Environment;
use crate::shim::protocol::Order;

const MIB: usize = 1024 * 1024;
pub(crate) const MAX_LINE_BYTES: usize = 8 * MIB;
const DEFAULT_LINE_BYTES: usize = MIB;
const DEFAULT_CEILING_BYTES: u64 = 16 * MIB as u64;
/// For CLIs that print a frame per token.
const STREAMING_CEILING_BYTES: u64 = 256 * MIB as u64;
/// Linux refuses an argument of 128 KiB.
const ARGUMENT_BYTES: usize = 120 * 1024;

pub(crate) const WRAPPER: &str = "claude-wrapper";
/// The keys of CLIs that can talk to any vendor.
pub(crate) const COMMON_KEYS: &[&str] =
    &["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"];

pub(crate) const KINDS: [&Kind; 12] = [
    &claude::KIND,
    &codex::KIND,
    &opencode::KIND,
    &gemini::KIND,
    &copilot::KIND,
    &pi::KIND,
    &shell::KIND,
    &declarative::STREAM_JSON,
    &declarative::PLAIN_STDOUT,
    &declarative::LAST_MESSAGE_FILE,
    &wrapper::KIND,
    &review_script::KIND,
];

/// A binding's `type`.
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    pub(crate) launch: fn(&Call<'_>) -> Result<Launch, Failure>,
    pub(crate) framing: Framing,
    /// `args` hold tokens to expand.
    pub(crate) has_template: bool,
    pub(crate) line_bytes: usize,
    pub(crate) ceiling_bytes: u64,
    /// Variables that it gets without `pass_env`, between blanks.
    pub(crate) variables: &'static str,
    pub(crate) shipped: Option<Shipped>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Frames and stderr share the terminal.
    Terminal,
    /// Frames and text come through a pipe.
    Pipe,
    /// What comes through a pipe is the answer.
    Raw,
    /// Stdout and stderr share a pipe, and together are the answer.
    Merged,
}

/// What is known about a CLI that needs no configuration.
pub(crate) struct Shipped {
    pub(crate) verified_version: [u32; 3],
    pub(crate) metering: Metering,
    pub(crate) fans_out: bool,
    pub(crate) has_subagents: bool,
    pub(crate) limits_tools: bool,
    pub(crate) appends_system_prompt: bool,
    /// It resumes a session in the directory where that began, and cannot be told otherwise.
    pub(crate) stays_where_it_began: bool,
    /// The variables that may hold its API key.
    pub(crate) keys: &'static [&'static str],
    /// The variables that send it to another server or account. Like its keys, they need `pass_env`.
    pub(crate) reroutes: &'static str,
    pub(crate) login: Login,
    pub(crate) how_to_sign_in: &'static str,
    /// Where it writes, apart from its working directory.
    pub(crate) state: fn(&Environment) -> Vec<PathBuf>,
}

/// How to tell, for free, that a CLI is signed in.
#[derive(Clone, Copy)]
pub(crate) enum Login {
    /// It exits 0 when given these arguments.
    Command(&'static [&'static str]),
    /// This file in its state holds this text.
    File(&'static str, &'static str),
}

/// Files in which a CLI records its usage.
pub(crate) struct Trail {
    pub(crate) root: PathBuf,
    /// Path segments beneath `root`, each with at most one `*`.
    pub(crate) pattern: Vec<String>,
    /// Text with which a file shows, near its start, that it belongs to this turn.
    pub(crate) head: Option<String>,
    /// More files may appear, so the search goes on after the first.
    pub(crate) many: bool,
}

impl Trail {
    fn new(root: &Path, pattern: &str, many: bool) -> Self {
        Self {
            root: root.to_owned(),
            pattern: pattern.split('/').map(str::to_owned).collect(),
            head: None,
            many,
        }
    }
}

/// Where a successful turn's output is.
pub(crate) enum Answer {
    Text(String),
    Stdout,
    File { may_be_empty: bool },
}

/// Reads one run of a CLI. An error from any method ends the turn at once.
pub(crate) trait Dialect: Send + Sync {
    /// How the CLI begins the frames that only repeat, token by token, what a later frame says whole.
    /// They are most of its output, and are skipped unparsed. Spelled another way, they are parsed.
    fn previews(&self) -> &'static [&'static str] {
        &[]
    }

    fn frame(&mut self, _frame: &Frame<'_>, _facts: &mut Facts) -> Result<(), Failure> {
        Ok(())
    }

    /// A line of a piped stdout that is not a frame.
    fn text(&mut self, _line: &str, _facts: &mut Facts) -> Result<(), Failure> {
        Ok(())
    }

    /// The start of a line that is over the limit.
    fn too_long(&mut self, _prefix: &[u8]) -> Result<(), Failure> {
        Err(Category::OutputLimit.into())
    }

    /// A line of one of the [`Trail`]s that it named.
    fn record(&mut self, _record: &Frame<'_>, _facts: &mut Facts) {}

    /// Judges a run that exited by itself.
    fn verdict(&mut self, status: Status, facts: &mut Facts) -> Result<Answer, Failure>;

    /// A failure, with whatever the CLI's records have since added to it.
    fn explain(&self, failure: Failure) -> Failure {
        failure
    }

    /// How many requests may have been billed and not reported, were the CLI killed now.
    fn unreported_requests(&self, facts: &Facts) -> u64 {
        facts.subagents + u64::from(!facts.in_tool() && !facts.finished && !facts.said_last_word)
    }

    /// What makes the CLI report a request that it is holding back.
    fn flush(&self, _facts: &Facts) -> Option<Order> {
        None
    }
}

/// Checks the keys that only some types take.
pub(crate) fn validate(kind: &Kind, config: &BindingConfig) -> Result<(), String> {
    config.usage.iter().try_for_each(usage_fields::validate)?;
    if kind.has_template {
        declarative::validate(kind, config)
    } else if config.output_file.is_some() || config.supports_resume == Some(true) && kind.shipped.is_none() {
        Err(format!("`output_file` and `supports_resume` do not apply to a `{}` binding", kind.name))
    } else {
        Ok(())
    }
}

pub(crate) fn rejected(cause: Cause) -> Failure {
    Failure::because(Category::ProviderRejected, cause)
}

/// The binding cannot honour the request, and never will.
pub(crate) fn unsupported() -> Failure {
    let causes = Causes::from_iter([Cause::Unsupported, Cause::InvalidRequest]);
    Failure { causes, ..Category::ProviderRejected.into() }
}

/// Adds to an answer, within the limit on output.
fn append(answer: &mut String, text: &str) -> Result<(), Failure> {
    if answer.len() + text.len() > OUTPUT_BYTES {
        return Err(Category::OutputLimit.into());
    }
    answer.push_str(text);
    Ok(())
}
