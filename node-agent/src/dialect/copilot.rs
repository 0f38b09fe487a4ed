//! How to call GitHub Copilot CLI, and what each line of its JSON output means.

use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::Tokens;

use super::cause::ErrorFields;
use super::{
    Answer, Call, Dialect, Facts, Frame, Kind, Launch, Login, Observation, Routing, STREAMING_CEILING_BYTES,
    Shipped, ToolCall, ToolResult, UsageLog, Vendor,
};
use crate::exec::{ExitStatus, Flush};
use crate::spend::{Reading, without_cached_input};

pub(super) const KIND: Kind = Kind {
    name: "copilot",
    launch,
    ceiling_bytes: STREAMING_CEILING_BYTES,
    // `GH_TOKEN` and `GITHUB_TOKEN` can also push, so they need `pass_env`.
    variables: "COPILOT_MODEL COPILOT_GITHUB_TOKEN GH_HOST COPILOT_HOME GH_CONFIG_DIR \
        DBUS_SESSION_BUS_ADDRESS",
    shipped: Some(Shipped {
        verified_version: [1, 0, 102],
        metering: Metering::Tokens,
        limits_tools: true,
        model_variable: Some("COPILOT_MODEL"),
        keys: &["COPILOT_PROVIDER_API_KEY", "COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"],
        subscription_keys: &["COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"],
        reroutes: "COPILOT_PROVIDER_*",
        routing: Routing {
            vendors: &[Vendor {
                name: "",
                keys: &["COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN"],
                url_variable: "COPILOT_PROVIDER_BASE_URL",
                default_url: None,
                version: "/v1",
            }],
            cloud: "$COPILOT_PROVIDER_TYPE=azure",
            ..Routing::NONE
        },
        login: Login::File("config.json", "\"login\""),
        how_to_sign_in: "run `copilot login`",
        state: |environment| {
            let cache = environment.directory("XDG_CACHE_HOME", ".cache").join("copilot");
            vec![environment.directory("COPILOT_HOME", ".copilot"), cache]
        },
        hosts: "@copilot",
        ..Shipped::DEFAULT
    }),
    ..Kind::DEFAULT
};

const TELEMETRY_FILE: &str = "telemetry.jsonl";

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    // It names its session only at the end, which a killed turn never reaches.
    let session = call.resume.map_or_else(|| uuid(call.entropy), str::to_owned);
    let usage_log = Some(UsageLog::new(call.scratch, TELEMETRY_FILE, false));
    let dialect = Copilot { session: session.clone(), usage_log, ..Copilot::default() };
    let mut launch =
        Launch::new(dialect, "--output-format json --no-color --allow-all --no-ask-user --no-auto-update");
    launch.option("--model", call.model);
    launch.option("--reasoning-effort", call.effort);
    launch.option("--available-tools", call.tools());
    launch.option("--excluded-tools", call.capped.then_some("task"));
    launch.option("--deny-tool", call.read_only.then_some("write"));
    match call.resume {
        // A resumed session would otherwise work where it began.
        Some(_) => launch.args.extend([format!("--resume={session}"), "-C".into(), call.directory_text()]),
        None => launch.option("--session-id", Some(session)),
    }
    launch.args.extend_from_slice(call.args());
    launch.stdin = Some(call.whole_prompt());
    let telemetry = launch.file(call, TELEMETRY_FILE, "");
    launch.env.push(("COPILOT_OTEL_FILE_EXPORTER_PATH", telemetry));
    Ok(launch)
}

/// A version 4 UUID.
fn uuid(entropy: u128) -> String {
    let hex = format!("{entropy:032x}");
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

#[derive(Default)]
struct Copilot {
    session: String,
    /// The file in which Copilot records usage. It becomes `None` once it is followed.
    usage_log: Option<UsageLog>,
    answer: Option<String>,
    /// Replies seen on the terminal. Each is metered only once its tools have ended.
    replies: u64,
    is_calling: bool,
    /// Why the latest request failed. The error that ends the session often says less.
    failed_call: Option<Failure>,
    failure: Option<Failure>,
}

impl Dialect for Copilot {
    fn previews(&self) -> &'static [&'static str] {
        &[
            r#"{"type":"assistant.message_delta","#,
            r#"{"type":"assistant.tool_call_delta","#,
            r#"{"type":"tool.execution_partial_result","#,
        ]
    }

    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        let log = self.usage_log.take();
        if let Some(log) = log {
            facts.observe(Observation::Follow(log));
        }
        let data = frame.object("data");
        match &*frame.word("type") {
            "user.message" => facts.observe(Observation::Session(&self.session)),
            "model.call_start" => {
                self.is_calling = true;
                facts.observe(Observation::RequestStarted);
            }
            "model.call_finished" => self.is_calling = false,
            "model.call_failure" => {
                self.is_calling = false;
                if matches!(&*data.word("source"), "top_level" | "") {
                    let text = format!("{} {}", data.word("errorCode"), data.word("errorMessage"));
                    let failure = facts.reject(ErrorFields {
                        status: data.number("statusCode"),
                        ..ErrorFields::text(&text)
                    });
                    self.failed_call =
                        Some(failure).filter(|failure| failure.cause() != Some(Cause::Generic));
                    // It would go on retrying a spent quota for a minute.
                    if data.count("retryAttempt") >= 2 && failure.cause() == Some(Cause::Quota) {
                        return Err(failure);
                    }
                }
            }
            "assistant.message" => {
                self.replies += 1;
                if data.raw("parentToolCallId").is_none() && frame.raw("agentId").is_none() {
                    facts.observe(Observation::Model(&data.word("model")));
                    let is_last = data.raw("toolRequests").is_none_or(|requests| requests == "[]");
                    facts.observe(Observation::ReplyEnded { is_last });
                    let text = data.word("content");
                    facts.observe(Observation::Said(&text));
                    self.answer = Some(text.into_owned());
                    self.failed_call = None;
                    self.failure = None;
                }
            }
            "tool.execution_start" => {
                let id = &data.word("toolCallId");
                facts.observe(Observation::ToolStarted(id));
                facts.observe(Observation::ToolCalled(ToolCall::new(
                    id,
                    &data.word("toolName"),
                    data.raw("arguments"),
                )));
            }
            "tool.execution_complete" => {
                let id = &data.word("toolCallId");
                facts.observe(Observation::ToolEnded(id));
                let text =
                    data.object("result").text("content").unwrap_or(data.object("error").word("message"));
                // A command's result ends with the number of its shell, which differs each time.
                let result =
                    ToolResult::Text(text.rsplit_once("<shellId: ").map_or(&text, |(output, _)| output));
                let failed = data.flag("success") == Some(false)
                    || data.object("shellExecution").count("exitCode") > 0;
                facts.observe(Observation::ToolAnswered { id, result, failed });
                if data.object("error").word("code") == "denied" {
                    facts.observe(Observation::ToolDenied);
                }
            }
            "session.error" => {
                let typed = match &*data.word("errorType") {
                    "authentication" => Some(Cause::Authentication),
                    "quota" => Some(Cause::Quota),
                    "rate_limit" => Some(Cause::RateLimit),
                    "context_limit" => Some(Cause::ContextWindow),
                    _ => self.failed_call.and_then(Failure::cause),
                };
                let error =
                    ErrorFields { text: &data.word("message"), typed, status: data.number("statusCode") };
                self.failure = Some(facts.reject(error));
            }
            "result" => {
                facts.observe(Observation::Session(&frame.word("sessionId")));
                let succeeded = frame.number("exitCode") == Some(0) && self.failure.is_none();
                facts.observe(Observation::Result { succeeded });
                if !succeeded {
                    return Err(self
                        .failure
                        .or(self.failed_call)
                        .unwrap_or(Category::ProviderRuntime.into()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn record(&mut self, record: &Frame<'_>, facts: &mut Facts) {
        let span = record.object("attributes");
        if record.word("type") == "span" && span.word("gen_ai.operation.name") == "chat" {
            let tokens = without_cached_input(Tokens {
                input: span.count("gen_ai.usage.input_tokens"),
                cache_read: span.count("gen_ai.usage.cache_read.input_tokens"),
                cache_write: span
                    .count("gen_ai.usage.cache_write.input_tokens")
                    .max(span.count("gen_ai.usage.cache_creation.input_tokens")),
                output: span.count("gen_ai.usage.output_tokens"),
            });
            let id = record.text("spanId");
            let model = span.text("gen_ai.response.model").or(span.text("gen_ai.request.model"));
            facts.observe(Observation::Billed(Reading::unpriced(id.as_deref(), model.as_deref(), tokens)));
        }
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        match self.answer.take() {
            Some(answer) if status == ExitStatus::SUCCESS && facts.is_finished() => Ok(Answer::Text(answer)),
            _ => Err(self.failure.or(self.failed_call).unwrap_or_else(|| facts.unexplained(status))),
        }
    }

    fn unreported_requests(&self, facts: &Facts) -> u64 {
        let is_requesting = self.is_calling || (facts.may_be_requesting() && !facts.was_flushed());
        self.replies.saturating_sub(facts.meter().requests()) + u64::from(is_requesting)
    }

    /// It writes out what it holds when it is asked to stop.
    fn flush(&self, facts: &Facts) -> Option<Flush> {
        (self.replies > facts.meter().requests()).then_some(Flush::Terminate)
    }
}
