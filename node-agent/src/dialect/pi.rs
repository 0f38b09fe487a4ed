//! How to call Pi, and what each line of its JSON output means.

use std::path::PathBuf;

use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::Tokens;
use serde_json::json;

use super::cause::ErrorFields;
use super::{
    Answer, COMMON_KEYS, Call, Dialect, Facts, Frame, GatewayAccess, GatewayUrl, Kind, Launch, Login,
    Observation, Routing, STREAMING_CEILING_BYTES, Shipped, ToolCall, ToolResult, Vendor, rejected,
};
use crate::exec::{Environment, ExitStatus};
use crate::spend::Reading;

pub(super) const KIND: Kind = Kind {
    name: "pi",
    launch,
    ceiling_bytes: STREAMING_CEILING_BYTES,
    variables: "PI_PROVIDER PI_MODEL PI_THINKING PI_EXTRA_ARGS PI_CODING_AGENT_DIR",
    shipped: Some(Shipped {
        verified_version: [1, 10, 0],
        metering: Metering::TokensAndCost,
        limits_tools: true,
        appends_system_prompt: true,
        model_variable: Some("PI_MODEL"),
        keys: COMMON_KEYS,
        routing: Routing {
            vendors: &[
                Vendor { name: "anthropic", ..Vendor::ANTHROPIC },
                Vendor { name: "openai", ..Vendor::OPENAI },
                Vendor { name: "google", version: "/v1beta", ..Vendor::GOOGLE },
            ],
            vendor_variable: Some("PI_PROVIDER"),
            settings: |environment| vec![home(environment).join("models.json")],
            settings_variables: &["PI_EXTRA_ARGS"],
            // Pi ignores the variables, so it is not clear what an operator who passes one means.
            other_server: "baseUrl apiKey --api-key --provider $ANTHROPIC_BASE_URL $OPENAI_BASE_URL \
                $GOOGLE_GEMINI_BASE_URL",
            subscription: "$ANTHROPIC_OAUTH_TOKEN",
            ..Routing::NONE
        },
        login: Login::File("auth.json", "\"type\""),
        how_to_sign_in: "run `pi` and `/login`",
        state: |environment| vec![home(environment)],
        hosts: "@anthropic @openai @google @openrouter @copilot",
        ..Shipped::DEFAULT
    }),
    ..Kind::DEFAULT
};

fn home(environment: &Environment) -> PathBuf {
    environment.directory("PI_CODING_AGENT_DIR", ".pi/agent")
}

/// An extension that leads each vendor with a route to the gateway. Pi has no setting for one run that does it.
fn gateway_extension(gateway: &GatewayAccess) -> String {
    let register = |route: &GatewayUrl| {
        let options = json!({ "baseUrl": route.url, "apiKey": gateway.token });
        format!("  pi.registerProvider({}, {options});\n", json!(route.vendor))
    };
    format!("export default function (pi) {{\n{}}}\n", gateway.urls.iter().map(register).collect::<String>())
}

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let mut launch = Launch::new(Pi::default(), "-p --mode json");
    launch.option("--provider", call.model.and(call.variable("PI_PROVIDER")));
    launch.option("--model", call.model);
    launch.option("--thinking", call.effort.or(call.variable("PI_THINKING")));
    let system_prompt = call.system_prompt.map(|text| launch.file(call, "system-prompt", text));
    launch.option("--append-system-prompt", system_prompt);
    launch.option("--tools", call.tools().map(|tools| tools.to_lowercase()));
    launch.option("--exclude-tools", call.read_only.then_some("edit,write"));
    // It would open an id with a slash or that suffix as a file.
    if call.resume.is_some_and(|id| id.contains('/') || id.ends_with(".jsonl")) {
        return Err(rejected(Cause::InvalidRequest));
    }
    launch.option("--session", call.resume);
    launch
        .args
        .extend(call.variable("PI_EXTRA_ARGS").unwrap_or_default().split_whitespace().map(str::to_owned));
    launch.args.extend_from_slice(call.args());
    if let Some(gateway) = call.gateway {
        let extension = launch.file(call, "gateway.js", gateway_extension(gateway));
        launch.option("--extension", Some(extension));
        // Only this beats a key that Pi has stored. It is for the vendor of the turn's model, whichever that is.
        let vendor = call.model.and_then(|model| call.variable("PI_PROVIDER").or(model.split('/').next()));
        let has_route = gateway.urls.iter().any(|route| Some(route.vendor) == vendor);
        launch.option("--api-key", has_route.then_some(&gateway.token));
    }
    launch.stdin = Some(call.prompt_after(None, call.schema));
    launch.default_variable(call, "PI_SKIP_VERSION_CHECK", 1);
    Ok(launch)
}

#[derive(Default)]
struct Pi {
    /// What its last assistant message came to. It exits 0 either way.
    last: Option<Result<String, Failure>>,
}

impl Dialect for Pi {
    fn previews(&self) -> &'static [&'static str] {
        &[r#"{"type":"message_update","#, r#"{"type":"tool_execution_update","#]
    }

    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        match &*frame.word("type") {
            "session" => facts.observe(Observation::Session(&frame.word("id"))),
            "turn_start" => facts.observe(Observation::RequestStarted),
            "message_end" => self.message(&frame.object("message"), facts),
            "compaction_end" => bill(&frame.object("result"), facts),
            "tool_execution_start" => {
                let id = &frame.word("toolCallId");
                facts.observe(Observation::ToolStarted(id));
                facts.observe(Observation::ToolCalled(ToolCall::new(
                    id,
                    &frame.word("toolName"),
                    frame.raw("args"),
                )));
            }
            "tool_execution_end" => {
                let id = &frame.word("toolCallId");
                let result = ToolResult::Json(frame.object("result").raw("content"));
                facts.observe(Observation::ToolEnded(id));
                facts.observe(Observation::ToolAnswered {
                    id,
                    result,
                    failed: frame.flag("isError") == Some(true),
                });
            }
            "agent_settled" => match &self.last {
                Some(Err(failure)) => return Err(*failure),
                last => {
                    let succeeded = last.is_some() && frame.flag("aborted") != Some(true);
                    facts.observe(Observation::Result { succeeded });
                }
            },
            _ => {}
        }
        Ok(())
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        match self.last.take() {
            Some(Ok(text)) if status == ExitStatus::SUCCESS => Ok(Answer::Text(text)),
            Some(Ok(_)) => Err(Category::ProviderRuntime.into()),
            Some(Err(failure)) => Err(failure),
            // A session belongs to its directory; from another, it offers a fork and gives up.
            None if facts.session().is_none() && facts.terminal_text().contains("different project") => {
                Err(facts.reject_session())
            }
            None => Err(facts.unexplained(status)),
        }
    }
}

impl Pi {
    fn message(&mut self, message: &Frame<'_>, facts: &mut Facts) {
        if message.word("role") != "assistant" {
            return;
        }
        facts.observe(Observation::Model(&message.word("model")));
        bill(message, facts);
        let text = message.content();
        facts.observe(Observation::Said(&text));
        self.last = match &*message.word("stopReason") {
            "stop" | "length" => Some(Ok(text)),
            "error" => Some(Err(facts.reject(ErrorFields::text(&message.word("errorMessage"))))),
            _ => None,
        };
        facts.observe(Observation::ReplyEnded { is_last: matches!(self.last, Some(Ok(_))) });
    }
}

fn bill(holder: &Frame<'_>, facts: &mut Facts) {
    let used = holder.object("usage");
    let tokens = Tokens {
        input: used.count("input"),
        cache_read: used.count("cacheRead"),
        cache_write: used.count("cacheWrite"),
        output: used.count("output"),
    };
    // For a model that it does not know it warns, and borrows another's price.
    let is_guess = facts.terminal_text().contains("Using custom model id");
    let cost = if is_guess { None } else { used.object("cost").dollars("total") };
    let model = facts.model().map(str::to_owned);
    facts.observe(Observation::Billed(Reading { cost, ..Reading::unpriced(None, model.as_deref(), tokens) }));
}
