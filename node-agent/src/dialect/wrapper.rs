//! Scripts that make another CLI look like Claude, as written for ralphex.

use remuda_common::failure::{Category, Cause, Failure};

use super::cause::ErrorFields;
use super::declarative::settle_totals;
use super::facts::ERROR_TEXT_BYTES;
use super::{Answer, Call, Dialect, Facts, Frame, Framing, Kind, Launch, Observation, append, rejected};
use crate::exec::ExitStatus;

pub(super) const KIND: Kind = Kind {
    name: "claude-wrapper",
    launch,
    framing: Framing::Pipe,
    variables: "COPILOT_MODEL COPILOT_GITHUB_TOKEN GH_TOKEN GITHUB_TOKEN GH_HOST \
        OPENCODE_MODEL OPENCODE_VARIANT OPENCODE_EFFORT OPENCODE_REASONING OPENCODE_VERBOSE OPENCODE_CONFIG_CONTENT \
        GEMINI_MODEL AGY_PRINT_TIMEOUT PI_PROVIDER PI_MODEL PI_THINKING PI_VERBOSE PI_EXTRA_ARGS \
        CODEX_MODEL CODEX_SANDBOX CODEX_VERBOSE OLLAMA_MODEL OLLAMA_HOST OPENROUTER_* \
        CLAUDE_CONFIG_DIR CLAUDE_CODE_OAUTH_TOKEN CODEX_HOME COPILOT_HOME GEMINI_CLI_HOME GOOGLE_CLOUD_PROJECT \
        OPENCODE_CONFIG OPENCODE_CONFIG_DIR PI_CODING_AGENT_DIR",
    knows_tiers: true,
    ..Kind::DEFAULT
};

const DEFAULT_ARGS: &str = "--dangerously-skip-permissions --output-format stream-json --verbose";
/// Any other text after a colon is part of the model's name, as in `llama3:8b`.
const EFFORTS: [&str; 7] = ["off", "minimal", "low", "medium", "high", "xhigh", "max"];

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let dialect = Wrapper { reads_totals: call.config.usage.is_none(), text: String::new() };
    let mut launch = Launch::new(dialect, DEFAULT_ARGS);
    if let Some(args) = &call.config.args {
        let fill_in = |arg: &String| call.gateway.map_or_else(|| arg.clone(), |gateway| gateway.fill_in(arg));
        launch.args = args.iter().map(fill_in).collect();
    }
    let (model, effort) = match call.model.and_then(|model| model.rsplit_once(':')) {
        Some((model, effort)) if EFFORTS.contains(&effort) => (Some(model), Some(effort)),
        Some((model, "")) => (Some(model), call.effort),
        _ => (call.model, call.effort),
    };
    for (flag, value) in [("--model", model), ("--effort", effort)] {
        if value.is_some() {
            remove_flag(&mut launch.args, flag);
        }
        launch.option(flag, value);
    }
    launch.arg("--print");
    launch.stdin = Some(call.whole_prompt());
    Ok(launch)
}

fn remove_flag(args: &mut Vec<String>, flag: &str) {
    let mut follows_flag = false;
    args.retain(|arg| {
        let is_value = std::mem::replace(&mut follows_flag, arg == flag) && !arg.starts_with('-');
        !(follows_flag || is_value || arg.strip_prefix(flag).is_some_and(|rest| rest.starts_with('=')))
    });
}

struct Wrapper {
    reads_totals: bool,
    text: String,
}

impl Wrapper {
    fn add(&mut self, text: &str, facts: &mut Facts) -> Result<(), Failure> {
        facts.observe(Observation::SaidPart(text));
        append(&mut self.text, text)
    }

    /// A whole message, which may repeat what has just come in pieces.
    fn add_message(&mut self, message: &str, facts: &mut Facts) -> Result<(), Failure> {
        if self.text.trim_end().ends_with(message.trim_end()) {
            return Ok(());
        }
        if !self.text.is_empty() && !self.text.ends_with('\n') {
            append(&mut self.text, "\n")?;
        }
        self.add(message, facts)
    }

    fn failure(&self, facts: &Facts) -> Failure {
        let tail =
            &self.text[self.text.ceil_char_boundary(self.text.len().saturating_sub(ERROR_TEXT_BYTES))..];
        facts.classify(ErrorFields::text(&format!("{}\n{tail}", facts.terminal_text())))
    }
}

impl Dialect for Wrapper {
    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        match &*frame.word("type") {
            "content_block_delta" => self.add(&frame.object("delta").word("text"), facts),
            "assistant" | "message_stop" => self.add_message(&frame.object("message").content(), facts),
            "result" => {
                if self.reads_totals {
                    settle_totals(frame, facts);
                }
                let text = frame.text("result").or_else(|| frame.object("result").text("output"));
                self.add_message(&text.unwrap_or_default(), facts)?;
                if frame.flag("is_error") == Some(true) { Err(self.failure(facts)) } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }

    fn text(&mut self, line: &str, facts: &mut Facts) -> Result<(), Failure> {
        self.add(line, facts).and_then(|()| self.add("\n", facts))
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        match status {
            ExitStatus::SUCCESS if !self.text.trim().is_empty() => {
                Ok(Answer::Text(std::mem::take(&mut self.text)))
            }
            ExitStatus::Exited(1..) if facts.startup().rejects_flag() => Err(rejected(Cause::RejectedFlag)),
            ExitStatus::Exited(_) => Err(self.failure(facts)),
            ExitStatus::Signaled(_) => Err(Category::ProviderRuntime.into()),
        }
    }
}
