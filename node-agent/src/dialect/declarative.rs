//! CLIs that need only configuration.

use remuda_common::binding::BindingConfig;
use remuda_common::failure::{Category, Cause, Failure};

use super::cause::ErrorFields;
use super::template::{self, TOKENS, uses_token};
use super::{Answer, Call, Dialect, Facts, Frame, Framing, Kind, Launch, MIB, Observation, claude};
use crate::exec::ExitStatus;
use crate::spend::Reading;

pub(super) const STREAM_JSON: Kind = Kind {
    name: "stream-json",
    launch: |call| {
        let reads_totals = call.config.usage.is_none();
        Ok(launch(call, StreamJson { reads_totals, answer: None, result: None }, AnswerIn::Output))
    },
    has_template: true,
    line_bytes: MIB,
    ..Kind::DEFAULT
};

pub(super) const PLAIN_STDOUT: Kind = Kind {
    name: "plain-stdout",
    launch: |call| Ok(launch(call, PlainStdout, AnswerIn::Output)),
    framing: Framing::Raw,
    ..STREAM_JSON
};

pub(super) const LAST_MESSAGE_FILE: Kind = Kind {
    name: "last-message-file",
    launch: |call| Ok(launch(call, LastMessageFile, AnswerIn::File)),
    ..STREAM_JSON
};

pub(super) fn validate(kind: &Kind, config: &BindingConfig) -> Result<(), String> {
    let args = config.args.as_deref().unwrap_or_default();
    let mut tokens = args.iter().chain(&config.output_file).flat_map(|text| template::tokens(text));
    if let Some(unknown) = tokens.find(|token| !TOKENS.contains(token)) {
        return Err(format!("`{{{unknown}}}` is not a token; use one of {}", TOKENS.join(", ")));
    }
    // The file is removed before each turn, so a submitter must have no say in its name.
    if config.output_file.iter().flat_map(|text| template::tokens(text)).any(|token| token != "working_dir") {
        return Err("`output_file` takes no token but `{working_dir}`".into());
    }
    if kind.name == LAST_MESSAGE_FILE.name && config.output_file.is_none() && !uses_token(args, "output_file")
    {
        return Err("it needs `output_file`, or `{output_file}` in `args`".into());
    }
    if config.supports_resume == Some(true) && !uses_token(args, "session_id") {
        return Err("`supports_resume` needs `{session_id}` in `args`".into());
    }
    Ok(())
}

#[derive(PartialEq, Eq)]
enum AnswerIn {
    Output,
    File,
}

fn launch(call: &Call<'_>, dialect: impl Dialect + 'static, answer: AnswerIn) -> Launch {
    let uses = |token| uses_token(call.args(), token);
    let mut launch = Launch::new(dialect, "");

    let output_file = match &call.config.output_file {
        Some(name) => call.directory.join(template::expand(name, &|_| Some(call.directory_text()))),
        None => call.scratch.join("last-message"),
    };
    // What has no token of its own goes in the prompt.
    let schema = if uses("schema_file") { None } else { call.schema };
    let system_prompt = if uses("system_prompt") { None } else { call.system_prompt };
    let value = |token: &str| match token {
        "model" => call.model.map(str::to_owned),
        "effort" => call.effort.map(str::to_owned),
        "prompt_file" => Some(call.file("prompt")),
        "schema_file" => call.schema.map(|_| call.file("schema.json")),
        "working_dir" => Some(call.directory_text()),
        "allowed_tools" => call.tools(),
        "output_file" => Some(output_file.to_string_lossy().into_owned()),
        "session_id" => call.resume.map(str::to_owned),
        "prompt" => Some(call.prompt_after(call.system_prompt, schema)),
        "system_prompt" => call.system_prompt.map(str::to_owned),
        "user_prompt" => Some(call.prompt_after(None, schema)),
        "gateway_url" => call.gateway.map(|gateway| gateway.url().to_owned()),
        "gateway_token" => call.gateway.map(|gateway| gateway.token.clone()),
        _ => None,
    };
    launch.args = template::expand_arguments(call.args(), &value);
    if uses("prompt_file") {
        launch.file(call, "prompt", call.prompt_after(system_prompt, schema));
    } else if !uses("prompt") && !uses("user_prompt") {
        launch.stdin = Some(call.prompt_after(system_prompt, schema));
    }
    if uses("schema_file")
        && let Some(schema) = call.schema
    {
        launch.file(call, "schema.json", schema);
    }
    if answer == AnswerIn::File || uses("output_file") {
        launch.answer_file = Some(output_file);
    }
    launch.parsing.prompt_looks_like_flag = ["prompt", "user_prompt", "system_prompt"].into_iter().any(uses)
        && call.system_prompt.into_iter().chain([call.prompt]).any(|text| text.starts_with('-'));
    launch
}

/// Passes a clean exit. Otherwise stderr may name a cause; it is the only error field there is.
pub(super) fn require_success(status: ExitStatus, facts: &mut Facts) -> Result<(), Failure> {
    if status == ExitStatus::SUCCESS {
        return Ok(());
    }
    let failure = facts.unexplained(status);
    Err(if failure.cause() == Some(Cause::Generic) { Category::ProviderRuntime.into() } else { failure })
}

/// Counts the totals of a Claude-like `result` frame. They come too late for a cap, but they were spent.
pub(super) fn settle_totals(result: &Frame<'_>, facts: &mut Facts) {
    let cost = result.dollars("total_cost_usd");
    let model = facts.model().map(str::to_owned);
    facts.observe(Observation::Total(Reading { cost, ..claude::reading_of(None, model.as_deref(), result) }));
}

struct PlainStdout;

impl Dialect for PlainStdout {
    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        require_success(status, facts).map(|()| Answer::Stdout)
    }
}

struct LastMessageFile;

impl Dialect for LastMessageFile {
    /// The answer is not in these lines, so one that is too long loses nothing.
    fn too_long(&mut self, _: &[u8]) -> Result<(), Failure> {
        Ok(())
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        require_success(status, facts).map(|()| Answer::File { may_be_empty: true })
    }
}

struct StreamJson {
    reads_totals: bool,
    answer: Option<String>,
    /// The text of a `result` frame, for a CLI that gives no other.
    result: Option<String>,
}

impl Dialect for StreamJson {
    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        if facts.session().is_none() {
            facts.observe(Observation::Session(&frame.word("session_id")));
        }
        facts.observe(Observation::Model(&frame.word("model")));
        let kind = frame.word("type");
        let message = frame.object("message");
        message.each("content", |block| match &*block.word("type") {
            "tool_use" => claude::start_tool(&block, facts),
            "tool_result" => claude::end_tool(&block, facts),
            _ => {}
        });
        if kind == "result" {
            if self.reads_totals {
                settle_totals(frame, facts);
            }
            if frame.flag("is_error") == Some(true) || frame.word("subtype").starts_with("error") {
                let text = frame.raw("error").map(Into::into).or(frame.text("result")).unwrap_or_default();
                return Err(facts.reject(ErrorFields {
                    status: frame.number("api_error_status"),
                    ..ErrorFields::text(&text)
                }));
            }
            facts.observe(Observation::Result { succeeded: true });
            facts.observe(Observation::AllToolsEnded);
            self.result = frame.text("result").filter(|text| !text.is_empty()).map(Into::into);
        } else if [kind, frame.word("role"), message.word("role")].iter().any(|word| word == "assistant") {
            let texts =
                [message.content(), frame.content(), frame.word("text").into(), frame.word("message").into()];
            if let Some(text) = texts.into_iter().find(|text| !text.is_empty()) {
                facts.observe(Observation::Said(&text));
                facts.observe(Observation::StillWorking);
                self.answer = Some(text);
            }
        }
        Ok(())
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        require_success(status, facts)?;
        self.answer.take().or(self.result.take()).map(Answer::Text).ok_or(Category::ProviderRuntime.into())
    }
}
