//! How to call Claude Code, and what each line of its `stream-json` output means.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::money::Usd;
use remuda_common::usage::{Tokens, Usage};
use serde_json::json;

use super::cause::{self, ErrorFields};
use super::{
    ARGUMENT_BYTES, Answer, Call, Dialect, Facts, Frame, Kind, Launch, Login, Observation, RootRefusal,
    Routing, STREAMING_CEILING_BYTES, Shipped, ToolCall, ToolResult, USUAL_SEARCHES, UsageLog, Vendor,
    rejected, reset,
};
use crate::exec::{Environment, ExitStatus, Flush};
use crate::spend::{Extras, Reading, fingerprint};
use crate::vendor::read_anthropic_usage;

pub(super) const KIND: Kind = Kind {
    name: "claude",
    launch,
    ceiling_bytes: STREAMING_CEILING_BYTES,
    variables: "CLAUDE_CONFIG_DIR CLAUDE_CODE_OAUTH_TOKEN",
    knows_tiers: true,
    shipped: Some(Shipped {
        verified_version: [2, 1, 358],
        // Claude reports a cost in dollars only at the end of the turn, which is too late to enforce a cap.
        metering: Metering::Tokens,
        has_subagents: true,
        limits_tools: true,
        appends_system_prompt: true,
        keys: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
        reroutes: "ANTHROPIC_BASE_URL CLAUDE_CODE_USE_*",
        routing: Routing {
            vendors: &[Vendor { keys: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], ..Vendor::ANTHROPIC }],
            settings: |environment| vec![home(environment).join("settings.json"), MANAGED_SETTINGS.into()],
            other_server: "ANTHROPIC_BASE_URL ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN apiKeyHelper --settings \
                HTTPS_PROXY https_proxy _CERT $CLAUDE_CODE_CLIENT_CERT $ANTHROPIC_UNIX_SOCKET",
            cloud: "CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX CLAUDE_CODE_USE_FOUNDRY $CLAUDE_CODE_USE_BEDROCK \
                $CLAUDE_CODE_USE_VERTEX $CLAUDE_CODE_USE_FOUNDRY $CLAUDE_CODE_USE_MANTLE $CLAUDE_CODE_USE_ANTHROPIC_AWS",
            ..Routing::NONE
        },
        root_refusal: Some(RootRefusal {
            unless: "IS_SANDBOX",
            detail: "Claude refuses to run unattended as root",
        }),
        login: Login::Command { args: &["auth", "status"], file: ".credentials.json" },
        how_to_sign_in: "run `claude auth login`",
        state: |environment| vec![home(environment), environment.directory("", ".claude.json")],
        hosts: "@anthropic",
        ..Shipped::DEFAULT
    }),
    ..Kind::DEFAULT
};

/// The turn fails at this retry of an authentication or billing error. A login that is being refreshed may fail
/// once or twice, but Claude would go on retrying a bad key for three minutes.
const HOPELESS_RETRY: u64 = 3;
const MAX_SUBAGENTS: usize = 256;
const MANAGED_SETTINGS: &str = "/etc/claude-code/managed-settings.json";

fn home(environment: &Environment) -> PathBuf {
    environment.directory("CLAUDE_CONFIG_DIR", ".claude")
}

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let dialect = Claude {
        projects: Some(home(call.environment).join("projects")),
        resumed_at: call.resume.map(|_| call.now),
        capped: call.capped,
        ..Claude::default()
    };
    let mut launch =
        Launch::new(dialect, "-p --output-format stream-json --verbose --include-partial-messages");
    if call.allowed_tools.is_empty() {
        launch.arg("--dangerously-skip-permissions");
    } else {
        // `--allowed-tools` approves calls. `--tools` is needed too, or tools that need no approval stay available.
        let names = call.allowed_tools.iter().filter_map(|tool| tool.split('(').next());
        launch.option("--permission-mode", Some("dontAsk"));
        launch.option("--allowed-tools", call.tools());
        launch.option(
            "--tools",
            Some(names.filter(|name| !name.starts_with("mcp__")).collect::<Vec<_>>().join(",")),
        );
    }
    let denied = [
        (call.capped, "Workflow"),
        (call.capped && !call.subagents, "Agent,Task"),
        (call.read_only, "Edit,Write,NotebookEdit"),
    ];
    let denied: Vec<_> = denied.into_iter().filter_map(|(applies, tools)| applies.then_some(tools)).collect();
    launch.option("--disallowed-tools", (!denied.is_empty()).then(|| denied.join(",")));
    launch.option("--model", call.model);
    launch.option("--effort", call.effort);
    let system_prompt = call.system_prompt.map(|text| launch.file(call, "system-prompt", text));
    if call.resume.is_some() && system_prompt.is_some() {
        // A resumed session would otherwise keep the system prompt with which it began.
        launch.option("--system-prompt-snapshot", Some("off"));
    }
    launch.option("--append-system-prompt-file", system_prompt);
    launch.option("--resume", call.resume);
    let fits_an_argument = |schema: &&str| schema.len() <= ARGUMENT_BYTES;
    launch.option("--json-schema", call.schema.filter(fits_an_argument));
    if let Some(gateway) = call.gateway {
        // A repository's settings beat the environment, and these beat a repository's.
        let value = |name| call.variable(name).unwrap_or_default();
        let env = json!({
            "ANTHROPIC_BASE_URL": gateway.url(),
            "ANTHROPIC_API_KEY": value("ANTHROPIC_API_KEY"),
            "ANTHROPIC_AUTH_TOKEN": value("ANTHROPIC_AUTH_TOKEN"),
        });
        let settings = launch.file(call, "settings.json", json!({ "env": env }).to_string());
        launch.option("--settings", Some(settings));
    }
    launch.args.extend_from_slice(call.args());
    launch.stdin = Some(call.prompt_after(None, call.schema.filter(|schema| !fits_an_argument(schema))));

    for name in
        ["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "CLAUDE_CODE_NO_MODEL_FALLBACK", "DISABLE_AUTOUPDATER"]
    {
        launch.default_variable(call, name, 1);
    }
    for name in ["BASH_DEFAULT_TIMEOUT_MS", "BASH_MAX_TIMEOUT_MS"] {
        launch.default_variable(call, name, call.tool_timeout.as_millis());
    }
    Ok(launch)
}

#[derive(Default)]
struct Claude {
    /// The folder of Claude's session files. It becomes `None` once the subagents' files there are followed.
    projects: Option<PathBuf>,
    /// When this turn began, if it resumes a session. That session's totals and files include its earlier turns.
    resumed_at: Option<Timestamp>,
    capped: bool,
    /// The model as Claude names it, which is how its totals name it too. A reply may name it otherwise.
    asked_model: String,
    /// The id of the message that is being streamed.
    open_message: Option<String>,
    /// Fingerprints of the ids of the tool calls that are running subagents.
    subagents: Vec<u64>,
    /// The sum of the CLI's own figures for this run, by model.
    totals: BTreeMap<String, (Tokens, Option<Usd>)>,
    /// The cause that the latest `assistant` frame with an error gave.
    error_code: Option<Cause>,
    /// `Some` while the vendor says that a usage limit is reached. It holds the time of the reset, if that is known.
    spent_limit: Option<Option<Timestamp>>,
    /// A request failed, and Claude has not yet begun the next try.
    is_retrying: bool,
    /// It has printed its totals, and had no request in flight that they could have left out.
    was_interrupted_in_tool: bool,
    answer: Option<String>,
}

impl Dialect for Claude {
    fn previews(&self) -> &'static [&'static str] {
        &[r#"{"type":"stream_event","event":{"type":"content_block_delta","#]
    }

    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        facts.observe(Observation::Session(&frame.word("session_id")));
        match &*frame.word("type") {
            "system" => return self.system(frame, facts),
            "result" => return self.result(frame, facts),
            "stream_event" => self.stream_event(&frame.object("event"), facts),
            "assistant" => self.assistant(frame, facts),
            "user" => frame.object("message").each("content", |block| {
                let id = block.word("tool_use_id");
                end_tool(&block, facts);
                self.subagents.retain(|&subagent| subagent != fingerprint(&id));
                facts.observe(Observation::Subagents(self.subagents.len()));
            }),
            "rate_limit_event" => {
                let limit = frame.object("rate_limit_info");
                let resets_at = || Timestamp::from_second(limit.number("resetsAt")?.try_into().ok()?).ok();
                let resets_at = resets_at().filter(|&time| reset::is_plausible(time, facts.now()));
                self.spent_limit = (limit.word("status") == "rejected").then_some(resets_at);
            }
            _ => {}
        }
        Ok(())
    }

    fn record(&mut self, record: &Frame<'_>, facts: &mut Facts) {
        if record.word("type") == "assistant" && record.is_since(self.resumed_at) {
            bill(&record.object("message"), facts);
        }
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        match self.answer.take() {
            Some(answer) if status == ExitStatus::SUCCESS => Ok(Answer::Text(answer)),
            Some(_) => Err(Category::ProviderRuntime.into()),
            None if facts.session().is_none() && facts.terminal_text().contains("root/sudo privileges") => {
                Err(Failure::because(Category::ProviderRuntime, Cause::RunningAsRoot))
            }
            None => Err(facts.unexplained(status)),
        }
    }

    fn unreported_requests(&self, facts: &Facts) -> u64 {
        let is_requesting = self.open_message.is_some() || (facts.may_be_requesting() && !self.is_retrying);
        facts.subagents() + u64::from(is_requesting && !self.was_interrupted_in_tool)
    }

    /// It prints its totals when it is interrupted.
    fn flush(&self, facts: &Facts) -> Option<Flush> {
        facts.meter().awaits_totals().then_some(Flush::Interrupt)
    }
}

impl Claude {
    fn system(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        match &*frame.word("subtype") {
            "init" => {
                facts.observe(Observation::Model(&frame.word("model")));
                self.asked_model = without_context_suffix(facts.model().unwrap_or_default()).to_owned();
                if !matches!(&*frame.word("apiKeySource"), "" | "none") {
                    facts.observe(Observation::KeyInUse);
                }
            }
            "status" if frame.word("status") == "requesting" => self.begin_request(facts),
            "compact_boundary" => facts.observe(Observation::SideRequest { searches: 0 }),
            "task_started" => self.follow_subagents(facts),
            "permission_denied" => facts.observe(Observation::ToolDenied),
            "api_retry" => {
                self.is_retrying = true;
                if frame.count("attempt") >= HOPELESS_RETRY
                    && let Some(cause @ (Cause::Authentication | Cause::Quota)) =
                        cause_of_code(&frame.word("error"))
                {
                    return Err(rejected(cause));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn begin_request(&mut self, facts: &mut Facts) {
        if self.open_message.is_some() {
            facts.observe(Observation::RequestBrokeOff);
        }
        self.open_message = None;
        self.is_retrying = false;
        facts.observe(Observation::RequestStarted);
    }

    fn stream_event(&mut self, event: &Frame<'_>, facts: &mut Facts) {
        match &*event.word("type") {
            "message_start" => {
                self.begin_request(facts);
                let message = event.object("message");
                let id = message.text("id");
                let model = message.text("model");
                facts.observe(Observation::Model(&message.word("model")));
                // Without an id the opening usage could not be told from the rest, and would count twice.
                if let Some(id) = id {
                    let reading = reading_of(Some(&id), model.as_deref(), &message);
                    facts.observe(Observation::RequestOpened(reading));
                    self.open_message = Some(id.into_owned());
                }
            }
            "message_delta" => {
                let id = self.open_message.take();
                let model = facts.model().map(str::to_owned);
                let is_last = event.object("delta").word("stop_reason") == "end_turn";
                facts.observe(Observation::ReplyEnded { is_last });
                facts.observe(Observation::Billed(reading_of(id.as_deref(), model.as_deref(), event)));
            }
            _ => {}
        }
    }

    fn assistant(&mut self, frame: &Frame<'_>, facts: &mut Facts) {
        if let Some(code) = frame.text("error") {
            let is_network = matches!(&*frame.word("api_error"), "connection_failed" | "request_timeout");
            self.error_code = if is_network { Some(Cause::Network) } else { cause_of_code(&code) };
            return;
        }
        let message = frame.object("message");
        // A streamed message is billed when it ends; this frame only repeats its opening usage.
        if !facts.meter().has_seen(&message.word("id")) {
            facts.observe(Observation::StillWorking);
            bill(&message, facts);
        }
        let is_main = frame.raw("parent_tool_use_id").is_none();
        message.each("content", |block| match &*block.word("type") {
            "text" if is_main => facts.observe(Observation::Said(&block.word("text"))),
            "tool_use" => {
                let id = block.word("id");
                start_tool(&block, facts);
                match &*block.word("name") {
                    "Agent" | "Task" if self.subagents.len() < MAX_SUBAGENTS => {
                        self.subagents.push(fingerprint(&id));
                        facts.observe(Observation::Subagents(self.subagents.len()));
                        self.follow_subagents(facts);
                    }
                    "WebSearch" => facts.observe(Observation::SideRequest { searches: USUAL_SEARCHES }),
                    // A small model reads the page.
                    "WebFetch" => facts.observe(Observation::SideRequest { searches: 0 }),
                    _ => {}
                }
            }
            _ => {}
        });
    }

    /// Starts reading the subagents' session files. They have the true token counts, whereas the stream has at
    /// most the usage with which a subagent's message opened.
    fn follow_subagents(&mut self, facts: &mut Facts) {
        let Some(session) = facts.session_in_path() else { return };
        let Some(projects) = self.projects.take() else { return };
        let log = UsageLog::new(&projects, &format!("*/{session}/subagents/*.jsonl"), true);
        facts.observe(Observation::Follow(log));
    }

    fn result(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        self.settle(frame, facts);
        facts.observe(Observation::AllToolsEnded);
        facts.observe(Observation::Subagents(0));
        self.open_message = None;
        self.was_interrupted_in_tool = frame.word("terminal_reason") == "aborted_tools";
        let mut denials = 0_u32;
        frame.each("permission_denials", |_| denials = denials.saturating_add(1));
        facts.observe(Observation::DeniedInAll(denials));

        let subtype = frame.word("subtype");
        let claims_success = subtype == "success" && frame.flag("is_error") == Some(false);
        let succeeded = claims_success && frame.number("num_turns") != Some(0);
        facts.observe(Observation::Result { succeeded });
        self.answer = None;
        if succeeded {
            let structured = frame.raw("structured_output").map(str::to_owned);
            self.answer = Some(structured.unwrap_or_else(|| frame.word("result").into_owned()));
            facts.observe(Observation::Said(&frame.word("result")));
            return Ok(());
        }
        Err(match &*subtype {
            // The prompt ran as a slash command, and no model saw it.
            _ if claims_success => rejected(Cause::InvalidRequest),
            "error_max_turns" => rejected(Cause::MaxTurns),
            "error_max_budget_usd" if self.capped => Category::SpendCap.into(),
            "error_max_budget_usd" => rejected(Cause::MaxTurns),
            "error_max_structured_output_retries" => {
                Failure::because(Category::ProviderRuntime, Cause::SchemaMismatch)
            }
            _ => self.failure(frame, facts),
        })
    }

    fn failure(&self, frame: &Frame<'_>, facts: &mut Facts) -> Failure {
        let errors = frame.raw("errors").unwrap_or_default();
        if frame.word("startup_failure_reason") == "resume_target_not_found"
            || cause::is_unknown_session(errors)
        {
            return facts.reject_session();
        }
        // Without `is_error`, `result` is what the model said.
        let message = if frame.flag("is_error") == Some(true) { frame.text("result") } else { None };
        let too_long = (frame.word("terminal_reason") == "prompt_too_long").then_some(Cause::ContextWindow);
        let failure = facts.reject(ErrorFields {
            text: message.as_deref().unwrap_or(errors),
            typed: too_long.or(self.spent_limit.map(|_| Cause::Quota)).or(self.error_code),
            status: frame.number("api_error_status"),
        });
        match (failure.cause(), self.spent_limit) {
            (Some(Cause::Quota | Cause::RateLimit), Some(resets_at @ Some(_))) => {
                Failure { resets_at, ..failure }
            }
            _ => failure,
        }
    }

    /// Takes the turn's total usage from a `result` frame. In a resumed session, `modelUsage` and
    /// `total_cost_usd` include earlier turns, so they are not used.
    fn settle(&mut self, frame: &Frame<'_>, facts: &mut Facts) {
        let is_fresh = self.resumed_at.is_none();
        let by_model = if frame.raw("model_usage_since_last_result").is_some() {
            frame.object("model_usage_since_last_result")
        } else if is_fresh && frame.raw("modelUsage").is_some() {
            self.totals.clear();
            frame.object("modelUsage")
        } else {
            let model = facts.meter().first_model().or(facts.model()).map(str::to_owned);
            let cost = if is_fresh { frame.dollars("total_cost_usd") } else { None };
            return facts
                .observe(Observation::Total(Reading { cost, ..reading_of(None, model.as_deref(), frame) }));
        };
        for (model, used) in by_model.objects() {
            let model = without_context_suffix(model);
            if self.totals.len() == Usage::MAX_MODELS && !self.totals.contains_key(model) {
                continue;
            }
            let (tokens, cost) =
                self.totals.entry(model.to_owned()).or_insert((Tokens::default(), Some(Usd::ZERO)));
            *tokens = *tokens
                + Tokens {
                    input: used.count("inputTokens"),
                    cache_read: used.count("cacheReadInputTokens"),
                    cache_write: used.count("cacheCreationInputTokens"),
                    output: used.count("outputTokens"),
                };
            // For a model that it does not know, the CLI's figure is a guess.
            let reported = if used.word("costBasis") == "unknown" { None } else { used.dollars("costUSD") };
            *cost = cost.zip(reported).map(|(sum, more)| sum + more);
            let was_renamed = model == self.asked_model && !facts.meter().has_used(model);
            let answered = if was_renamed { facts.meter().first_model().map(str::to_owned) } else { None };
            let model = answered.as_deref().unwrap_or(model);
            facts.observe(Observation::Total(Reading {
                cost: *cost,
                ..Reading::unpriced(None, Some(model), *tokens)
            }));
        }
    }
}

/// Takes a `tool_use` block.
pub(super) fn start_tool(block: &Frame<'_>, facts: &mut Facts) {
    let id = block.word("id");
    facts.observe(Observation::ToolStarted(&id));
    facts.observe(Observation::ToolCalled(ToolCall::new(&id, &block.word("name"), block.raw("input"))));
}

/// Takes a `tool_result` block.
pub(super) fn end_tool(block: &Frame<'_>, facts: &mut Facts) {
    let id = &block.word("tool_use_id");
    let result = ToolResult::Json(block.raw("content"));
    facts.observe(Observation::ToolEnded(id));
    facts.observe(Observation::ToolAnswered { id, result, failed: block.flag("is_error") == Some(true) });
}

/// A request names the model without the suffix that asks for a longer context.
fn without_context_suffix(model: &str) -> &str {
    model.split('[').next().unwrap_or(model)
}

fn bill(message: &Frame<'_>, facts: &mut Facts) {
    let id = message.text("id");
    let model = message.text("model").or(facts.model().map(str::to_owned).map(Into::into));
    facts.observe(Observation::Billed(reading_of(id.as_deref(), model.as_deref(), message)));
}

/// `holder` has a `usage` as Anthropic's API writes it.
pub(super) fn reading_of<'a>(id: Option<&'a str>, model: Option<&'a str>, holder: &Frame<'_>) -> Reading<'a> {
    let mut extras = Extras::default();
    let tokens = read_anthropic_usage(&holder.object("usage"), &mut extras);
    Reading { id, model, tokens, extras, cost: None }
}

/// The cause that one of Claude's error codes stands for.
fn cause_of_code(code: &str) -> Option<Cause> {
    match code {
        "authentication_failed" => Some(Cause::Authentication),
        "billing_error" => Some(Cause::Quota),
        "rate_limit" => Some(Cause::RateLimit),
        "model_not_found" => Some(Cause::ModelAccess),
        "server_error" | "overloaded" => Some(Cause::ProviderService),
        "invalid_request" => Some(Cause::InvalidRequest),
        _ => None,
    }
}
