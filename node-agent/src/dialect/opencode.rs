//! How to call OpenCode, and what each line of its JSON output means.

use std::path::PathBuf;

use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::Tokens;
use serde_json::{Value, json};

use super::cause::ErrorFields;
use super::{
    Answer, COMMON_KEYS, Call, Dialect, Facts, Frame, GatewayAccess, Kind, Launch, Login, Observation,
    Routing, Shipped, ToolCall, ToolResult, Vendor, append, rejected,
};
use crate::exec::{Environment, ExitStatus, Flush};
use crate::spend::Reading;

pub(super) const KIND: Kind = Kind {
    name: "opencode",
    launch,
    variables: "OPENCODE_MODEL OPENCODE_VARIANT OPENCODE_EFFORT OPENCODE_REASONING OPENCODE_CONFIG_CONTENT \
        OPENCODE_CONFIG OPENCODE_CONFIG_DIR",
    shipped: Some(Shipped {
        verified_version: [1, 19, 5],
        metering: Metering::TokensAndCost,
        has_subagents: true,
        limits_tools: true,
        appends_system_prompt: true,
        resumes_in_original_directory: true,
        model_variable: Some("OPENCODE_MODEL"),
        keys: COMMON_KEYS,
        reroutes: "ANTHROPIC_BASE_URL OPENAI_BASE_URL",
        routing: Routing {
            vendors: &[
                Vendor { name: "anthropic", version: "/v1", ..Vendor::ANTHROPIC },
                Vendor { name: "openai", ..Vendor::OPENAI },
                Vendor { name: "google", version: "/v1beta", ..Vendor::GOOGLE },
            ],
            settings,
            settings_variables: &["OPENCODE_CONFIG_CONTENT"],
            other_server: r#"baseURL apiKey "api": "npm": $GOOGLE_GEMINI_BASE_URL $GOOGLE_GENERATIVE_AI_API_KEY"#,
            ..Routing::NONE
        },
        login: Login::File("auth.json", "\"type\""),
        how_to_sign_in: "run `opencode auth login`",
        state: |environment| {
            let homes = [
                ("DATA", ".local/share"),
                ("STATE", ".local/state"),
                ("CONFIG", ".config"),
                ("CACHE", ".cache"),
            ];
            homes
                .map(|(name, default)| {
                    environment.directory(&format!("XDG_{name}_HOME"), default).join("opencode")
                })
                .into()
        },
        hosts: "@anthropic @openai @google @openrouter @copilot opencode.ai models.dev",
        ..Shipped::DEFAULT
    }),
    ..Kind::DEFAULT
};

/// Nothing is printed when a tool starts, so a whole step counts as one.
const STEP: &str = "step";
/// OpenCode never ends a step whose shell dies of a signal, so that step's usage would be lost with a
/// killed turn. This shell outlives its command, and exits with a code.
const SHELL: &str = "#!/bin/sh\nSHELL=$(command -v bash || echo /bin/sh)\n\"$SHELL\" \"$@\"\nexit $?\n";

fn settings(environment: &Environment) -> Vec<PathBuf> {
    let own = environment.directory("XDG_CONFIG_HOME", ".config").join("opencode");
    let folders = [own, environment.directory("OPENCODE_CONFIG_DIR", ".opencode")];
    let files = folders
        .iter()
        .flat_map(|folder| ["config.json", "opencode.json", "opencode.jsonc"].map(|name| folder.join(name)));
    files.chain(environment.get("OPENCODE_CONFIG").map(PathBuf::from)).collect()
}

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    // Without a title it makes one more request, and does not report it.
    let mut launch = Launch::new(OpenCode::default(), "run --format json --pure --auto --title remuda");
    launch.option("--model", call.model);
    let variants = ["OPENCODE_VARIANT", "OPENCODE_EFFORT", "OPENCODE_REASONING"];
    launch.option(
        "--variant",
        call.effort.or_else(|| variants.into_iter().find_map(|name| call.variable(name))),
    );
    launch.option("--session", call.resume);

    launch.args.extend_from_slice(call.args());
    launch.stdin = Some(call.prompt_after(None, call.schema));

    let instructions = call.system_prompt.map(|text| launch.file(call, "system-prompt.md", text));
    let config = configuration(call, instructions).ok_or(rejected(Cause::InvalidRequest))?;
    launch.env.push(("OPENCODE_CONFIG_CONTENT", config));
    launch.shell = call.variable("SHELL").is_none().then_some(SHELL);
    launch.default_variable(call, "OPENCODE_DISABLE_AUTOUPDATE", 1);
    launch.default_variable(
        call,
        "OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS",
        call.tool_timeout.as_millis(),
    );
    Ok(launch)
}

/// The user's inline configuration with ours merged in. `None` if theirs is not a JSON object.
/// The last permission rule that matches wins, so the order of their rules is kept, and ours follow.
fn configuration(call: &Call<'_>, instructions: Option<String>) -> Option<String> {
    let theirs = Frame::parse(call.variable("OPENCODE_CONFIG_CONTENT").unwrap_or("{}"))?;
    let mut files: Vec<Value> = serde_json::from_str(theirs.raw("instructions").unwrap_or("[]")).ok()?;
    files.extend(instructions.map(Value::from));

    let allowed = call.allowed_tools;
    let mut ours = Vec::new();
    if !allowed.is_empty() {
        ours.push(("*".to_owned(), "deny"));
        ours.extend(allowed.iter().map(|tool| (tool.to_lowercase(), "allow")));
    }
    // Its subagents' usage is reported nowhere.
    let denied = [(call.capped, "task"), (call.read_only, "edit")];
    for (_, tool) in denied.into_iter().filter(|(applies, _)| *applies) {
        ours.retain(|(name, _)| name != tool);
        ours.push((tool.to_owned(), "deny"));
    }
    let their_rules = theirs.object("permission");
    let for_all = theirs.raw("permission").filter(|rule| rule.starts_with('"')).map(|rule| ("*", rule));
    let kept = for_all
        .into_iter()
        .chain(their_rules.members())
        .filter(|(tool, _)| ours.iter().all(|rule| rule.0 != *tool));
    let rules = kept
        .map(|(tool, rule)| member(tool, rule))
        .chain(ours.iter().map(|(tool, rule)| member(tool, json!(rule))));
    let permission = format!("{{{}}}", rules.collect::<Vec<_>>().join(","));

    let mut settings = vec![("instructions", json!(files).to_string()), ("permission", permission)];
    if let Some(gateway) = call.gateway {
        settings.push(("provider", providers(theirs.raw("provider").unwrap_or("{}"), gateway)?.to_string()));
        if gateway.is_capped {
            let vendors: Vec<_> = gateway.urls.iter().map(|route| route.vendor).collect();
            settings.push(("enabled_providers", json!(vendors).to_string()));
        }
    }
    let others = theirs.members().filter(|(key, _)| settings.iter().all(|(ours, _)| ours != key));
    let mut members: Vec<_> = others.map(|(key, value)| member(key, value)).collect();
    members.extend(settings.iter().map(|(key, value)| member(key, value)));
    Some(format!("{{{}}}", members.join(",")))
}

/// The user's inline providers, with each that has a route led to the gateway.
fn providers(theirs: &str, gateway: &GatewayAccess) -> Option<Value> {
    let mut providers: Value = serde_json::from_str(theirs).ok()?;
    for route in &gateway.urls {
        let provider = providers.as_object_mut()?.entry(route.vendor).or_insert(json!({}));
        let options = provider.as_object_mut()?.entry("options").or_insert(json!({})).as_object_mut()?;
        options.insert("baseURL".to_owned(), json!(route.url));
        options.insert("apiKey".to_owned(), json!(gateway.token));
    }
    Some(providers)
}

fn member(key: &str, value: impl std::fmt::Display) -> String {
    format!("{}:{value}", json!(key))
}

#[derive(Default)]
struct OpenCode {
    text: String,
    /// The next text begins a line, since it belongs to a new step.
    is_new_step: bool,
}

impl Dialect for OpenCode {
    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        facts.observe(Observation::Session(&frame.word("sessionID")));
        let part = frame.object("part");
        match &*frame.word("type") {
            "step_start" => {
                facts.observe(Observation::ToolsMayRun(STEP));
                facts.observe(Observation::RequestStarted);
                self.is_new_step = true;
            }
            "text" => {
                if self.is_new_step && !self.text.is_empty() && !self.text.ends_with('\n') {
                    append(&mut self.text, "\n")?;
                }
                self.is_new_step = false;
                let text = part.word("text");
                facts.observe(Observation::Said(&text));
                append(&mut self.text, &text)?;
            }
            "tool_use" => {
                facts.observe(Observation::ToolRan);
                let state = part.object("state");
                let id = &part.word("callID");
                let result = ToolResult::Json(state.raw("output").or(state.raw("error")));
                let failed = state.word("status") == "error" || state.object("metadata").count("exit") > 0;
                facts.observe(Observation::ToolCalled(ToolCall::new(
                    id,
                    &part.word("tool"),
                    state.raw("input"),
                )));
                facts.observe(Observation::ToolAnswered { id, result, failed });
                if state.word("error").contains("prevents you from using") {
                    facts.observe(Observation::ToolDenied);
                }
            }
            "step_finish" => {
                facts.observe(Observation::ToolEnded(STEP));
                // It has no frame for the end of a turn, so its last reply is its result.
                let is_last = matches!(&*part.word("reason"), "stop" | "length");
                facts.observe(Observation::ReplyEnded { is_last });
                facts.observe(Observation::Result { succeeded: is_last });
                return bill(&part, facts);
            }
            "error" => return Err(failure(&frame.object("error"), facts)),
            _ => {}
        }
        Ok(())
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        if status == ExitStatus::SUCCESS && facts.is_finished() {
            return Ok(Answer::Text(std::mem::take(&mut self.text)));
        }
        // It answers a flag that it does not know with its help, and no complaint.
        if matches!(status, ExitStatus::Exited(1..)) && facts.startup().shows_help() {
            return Err(rejected(Cause::RejectedFlag));
        }
        // Runs that start together on a new HOME race to create its database.
        let text = facts.terminal_text();
        let has_lost_race = ["Failed query", "database is locked"].iter().any(|sign| text.contains(sign));
        if has_lost_race && facts.session().is_none() {
            facts.observe(Observation::FalseStart);
            return Err(Category::ProviderRuntime.into());
        }
        Err(facts.unexplained(status))
    }

    fn unreported_requests(&self, facts: &Facts) -> u64 {
        u64::from(facts.in_tool() || !facts.is_finished() && !facts.was_flushed())
    }

    /// A step's usage is printed when its tools end.
    fn flush(&self, facts: &Facts) -> Option<Flush> {
        facts.in_tool().then_some(Flush::KillTools)
    }
}

fn bill(part: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
    let used = part.object("tokens");
    let cost = part.dollars("cost");
    let cache = used.object("cache");
    let mut is_valid = cost.is_some() || part.raw("cost").is_none();
    let mut count = |holder: &Frame<'_>, key| {
        is_valid &= holder.number(key).is_some() || holder.raw(key).is_none();
        holder.count(key)
    };
    let tokens = Tokens {
        input: count(&used, "input"),
        cache_read: count(&cache, "read"),
        cache_write: count(&cache, "write"),
        output: count(&used, "output").saturating_add(count(&used, "reasoning")),
    };
    facts.observe(Observation::Billed(Reading { tokens, cost, ..Reading::default() }));
    if is_valid { Ok(()) } else { Err(Category::ProviderRuntime.into()) }
}

fn failure(error: &Frame<'_>, facts: &mut Facts) -> Failure {
    let data = error.object("data");
    let typed = match &*error.word("name") {
        "ProviderAuthError" => Some(Cause::Authentication),
        "ContextOverflowError" => Some(Cause::ContextWindow),
        "ProviderModelNotFoundError" => Some(Cause::ModelAccess),
        "APIError" if data.raw("statusCode").is_none() && data.flag("isRetryable") == Some(true) => {
            Some(Cause::Network)
        }
        _ => None,
    };
    facts.reject(ErrorFields { text: &data.word("message"), typed, status: data.number("statusCode") })
}
