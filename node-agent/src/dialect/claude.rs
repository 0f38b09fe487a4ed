//! Claude Code.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Tokens, Usage};

use super::cause::{self, Complaint};
use super::{
    ARGUMENT_BYTES, Answer, Call, Dialect, Facts, Frame, Framing, Kind, Launch, Login, MAX_LINE_BYTES,
    STREAMING_CEILING_BYTES, Shipped, Trail, rejected, reset,
};
use crate::platform::Status;
use crate::provider::Environment;
use crate::turn::meter::{Reading, fingerprint};

pub(super) const KIND: Kind = Kind {
    name: "claude",
    launch,
    framing: Framing::Terminal,
    has_template: false,
    line_bytes: MAX_LINE_BYTES,
    ceiling_bytes: STREAMING_CEILING_BYTES,
    variables: "CLAUDE_CONFIG_DIR CLAUDE_CODE_OAUTH_TOKEN",
    shipped: Some(Shipped {
        verified_version: [2, 1, 358],
        // Its own figure comes only at the end, too late for a cap.
        metering: Metering::Tokens,
        fans_out: true,
        has_subagents: true,
        limits_tools: true,
        appends_system_prompt: true,
        stays_where_it_began: false,
        keys: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
        reroutes: "ANTHROPIC_BASE_URL CLAUDE_CODE_USE_*",
        login: Login::Command(&["auth", "status"]),
        how_to_sign_in: "run `claude auth login`",
        state: |environment| vec![home(environment), environment.directory("", ".claude.json")],
    }),
};

/// A login that is being refreshed may fail once or twice; a bad key would be tried for three minutes.
const HOPELESS_RETRY: u64 = 3;
const MAX_SUBAGENTS: usize = 256;

fn home(environment: &Environment) -> PathBuf {
    environment.directory("CLAUDE_CONFIG_DIR", ".claude")
}

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let request = call.request;
    let dialect = Claude {
        projects: Some(home(&call.binding.environment).join("projects")),
        resumed_at: call.resume.map(|_| call.now),
        capped: call.capped,
        ..Claude::default()
    };
    let mut launch =
        Launch::new(dialect, "-p --output-format stream-json --verbose --include-partial-messages");
    if request.allowed_tools.is_empty() {
        launch.arg("--dangerously-skip-permissions");
    } else {
        // One flag approves calls; the other keeps tools that need no approval from being offered.
        let names = request.allowed_tools.iter().filter_map(|tool| tool.split('(').next());
        launch.option("--permission-mode", Some("dontAsk"));
        launch.option("--allowed-tools", call.tools());
        launch.option(
            "--tools",
            Some(names.filter(|name| !name.starts_with("mcp__")).collect::<Vec<_>>().join(",")),
        );
    }
    let denied = [
        (call.capped, "Workflow"),
        (call.capped && !request.subagents, "Agent,Task"),
        (request.read_only, "Edit,Write,NotebookEdit"),
    ];
    let denied: Vec<_> = denied.into_iter().filter_map(|(applies, tools)| applies.then_some(tools)).collect();
    launch.option("--disallowed-tools", (!denied.is_empty()).then(|| denied.join(",")));
    launch.option("--model", call.model());
    launch.option("--effort", call.effort());
    let system_prompt = call.system_prompt().map(|text| launch.file(call, "system-prompt", text));
    launch.option("--system-prompt-snapshot", call.resume.and(system_prompt.as_ref()).map(|_| "off"));
    launch.option("--append-system-prompt-file", system_prompt);
    launch.option("--resume", call.resume);
    let schema = request.schema.as_deref().filter(|schema| schema.len() <= ARGUMENT_BYTES);
    launch.option("--json-schema", schema);
    launch.args.extend_from_slice(call.binding.args());
    launch.stdin = Some(call.prompt(false, schema.is_none()));

    for name in
        ["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "CLAUDE_CODE_NO_MODEL_FALLBACK", "DISABLE_AUTOUPDATER"]
    {
        launch.default_variable(call, name, 1);
    }
    for name in ["BASH_DEFAULT_TIMEOUT_MS", "BASH_MAX_TIMEOUT_MS"] {
        launch.default_variable(call, name, request.clocks.tool.as_millis());
    }
    Ok(launch)
}

#[derive(Default)]
struct Claude {
    /// Taken once subagents' files are being followed.
    projects: Option<PathBuf>,
    /// Totals and files of a resumed session hold earlier runs too.
    resumed_at: Option<Timestamp>,
    capped: bool,
    /// The message that is being streamed.
    open_message: Option<String>,
    /// The tool calls that are subagents.
    subagents: Vec<u64>,
    /// The sum of the CLI's own figures for this run, by model.
    totals: BTreeMap<String, (Tokens, Option<Usd>)>,
    error_code: Option<Cause>,
    /// A limit that the vendor says is spent, and when it lifts.
    spent_limit: Option<Option<Timestamp>>,
    is_retrying: bool,
    answer: Option<String>,
}

impl Dialect for Claude {
    fn previews(&self) -> &'static [&'static str] {
        &[r#"{"type":"stream_event","event":{"type":"content_block_delta","#]
    }

    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        facts.set_session(frame.text("session_id").as_deref());
        match &*frame.word("type") {
            "system" => return self.system(frame, facts),
            "result" => return self.result(frame, facts),
            "stream_event" => self.stream_event(&frame.object("event"), facts),
            "assistant" => self.assistant(frame, facts),
            "user" => frame.object("message").each("content", |block| {
                let id = block.word("tool_use_id");
                facts.end_tool(&id);
                self.subagents.retain(|&subagent| subagent != fingerprint(&id));
                facts.set_subagents(self.subagents.len());
            }),
            "rate_limit_event" => {
                let limit = frame.object("rate_limit_info");
                let resets_at = || Timestamp::from_second(limit.number("resetsAt")?.try_into().ok()?).ok();
                let resets_at = resets_at().filter(|&time| reset::is_plausible(time, facts.now));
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

    fn verdict(&mut self, status: Status, facts: &mut Facts) -> Result<Answer, Failure> {
        match self.answer.take() {
            Some(answer) if status == Status::SUCCESS => Ok(Answer::Text(answer)),
            Some(_) => Err(Category::ProviderRuntime.into()),
            None if facts.session.is_none() && facts.terminal_text().contains("root/sudo privileges") => {
                Err(Failure::because(Category::ProviderRuntime, Cause::RunningAsRoot))
            }
            None => Err(facts.unexplained(status)),
        }
    }

    fn unreported_requests(&self, facts: &Facts) -> u64 {
        let is_idle = facts.in_tool() || facts.finished || facts.said_last_word || self.is_retrying;
        facts.subagents + u64::from(self.open_message.is_some() || !is_idle)
    }
}

impl Claude {
    fn system(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        match &*frame.word("subtype") {
            "init" => {
                facts.set_model(frame.text("model").as_deref());
                if !matches!(&*frame.word("apiKeySource"), "" | "none") {
                    facts.meter.tariff.subscription = false;
                }
            }
            "status" if frame.word("status") == "requesting" => self.begin_request(facts),
            "task_started" => self.follow_subagents(facts),
            "permission_denied" => facts.count_denial(),
            "api_retry" => {
                self.is_retrying = true;
                let cause = typed(&frame.word("error")).filter(|_| frame.count("attempt") >= HOPELESS_RETRY);
                if let Some(cause @ (Cause::Authentication | Cause::Quota)) = cause {
                    return Err(rejected(cause));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// A reply that was let through as the last, or one that broke off, turns out to have a successor.
    fn begin_request(&mut self, facts: &mut Facts) {
        facts.allowance_due |= facts.said_last_word || self.open_message.take().is_some();
        (facts.said_last_word, facts.finished, self.is_retrying) = (false, false, false);
    }

    fn stream_event(&mut self, event: &Frame<'_>, facts: &mut Facts) {
        match &*event.word("type") {
            "message_start" => {
                self.begin_request(facts);
                let message = event.object("message");
                let (id, model) = (message.text("id"), message.text("model"));
                let tokens = tokens(&message.object("usage"));
                facts.set_model(model.as_deref());
                // Without an id the opening usage could not be told from the rest, and would count twice.
                if let Some(id) = id {
                    let reading = Reading { id: Some(&id), model: model.as_deref(), tokens, cost: None };
                    facts.open_request = facts.meter.record(reading);
                    self.open_message = Some(id.into_owned());
                }
            }
            "message_delta" => {
                let (id, model) = (self.open_message.take(), facts.model.clone());
                let tokens = tokens(&event.object("usage"));
                facts.open_request = Amount::ZERO;
                facts.said_last_word = event.object("delta").word("stop_reason") == "end_turn";
                facts.bill(Reading { id: id.as_deref(), model: model.as_deref(), tokens, cost: None });
            }
            _ => {}
        }
    }

    fn assistant(&mut self, frame: &Frame<'_>, facts: &mut Facts) {
        if let Some(code) = frame.text("error") {
            let is_network = matches!(&*frame.word("api_error"), "connection_failed" | "request_timeout");
            self.error_code = if is_network { Some(Cause::Network) } else { typed(&code) };
            return;
        }
        let message = frame.object("message");
        // A streamed message is billed when it ends; this frame only repeats its opening usage.
        if !facts.meter.has_seen(&message.word("id")) {
            (facts.finished, facts.said_last_word) = (false, false);
            bill(&message, facts);
        }
        let is_main = frame.raw("parent_tool_use_id").is_none();
        message.each("content", |block| match &*block.word("type") {
            "text" if is_main => facts.hear(&block.word("text")),
            "tool_use" => {
                let id = block.word("id");
                facts.start_tool(&id);
                if matches!(&*block.word("name"), "Agent" | "Task") && self.subagents.len() < MAX_SUBAGENTS {
                    self.subagents.push(fingerprint(&id));
                    facts.set_subagents(self.subagents.len());
                    self.follow_subagents(facts);
                }
            }
            _ => {}
        });
    }

    /// The stream has only a subagent's opening usage, if that; the true counts are in its file.
    fn follow_subagents(&mut self, facts: &mut Facts) {
        if let Some(session) = facts.session_in_path()
            && let Some(projects) = self.projects.take()
        {
            let trail = Trail::new(&projects, &format!("*/{session}/subagents/*.jsonl"), true);
            facts.new_trails.push(trail);
        }
    }

    fn result(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        self.settle(frame, facts);
        facts.end_all_tools();
        facts.set_subagents(0);
        (self.open_message, facts.open_request) = (None, Amount::ZERO);
        let mut denials = 0_u32;
        frame.each("permission_denials", |_| denials = denials.saturating_add(1));
        facts.permission_denials = facts.permission_denials.max(denials);

        let subtype = frame.word("subtype");
        facts.finished = subtype == "success" && frame.flag("is_error") == Some(false);
        self.answer = None;
        if facts.finished && frame.number("num_turns") != Some(0) {
            let structured = frame.raw("structured_output").map(str::to_owned);
            self.answer = Some(structured.unwrap_or_else(|| frame.word("result").into_owned()));
            facts.hear(&frame.word("result"));
            return Ok(());
        }
        Err(match &*subtype {
            // The prompt ran as a slash command, and no model saw it.
            _ if std::mem::take(&mut facts.finished) => rejected(Cause::InvalidRequest),
            "error_max_turns" => rejected(Cause::MaxTurns),
            "error_max_budget_usd" if self.capped => Category::SpendCap.into(),
            "error_max_budget_usd" => rejected(Cause::MaxTurns),
            "error_max_structured_output_retries" => {
                Failure::because(Category::ProviderRuntime, Cause::SchemaMismatch)
            }
            _ => self.complaint(frame, facts),
        })
    }

    fn complaint(&self, frame: &Frame<'_>, facts: &mut Facts) -> Failure {
        let errors = frame.raw("errors").unwrap_or_default();
        if frame.word("startup_failure_reason") == "resume_target_not_found"
            || cause::is_unknown_session(errors)
        {
            return facts.reject_session();
        }
        // Without `is_error`, `result` is what the model said.
        let message = frame.text("result").filter(|_| frame.flag("is_error") == Some(true));
        let too_long = (frame.word("terminal_reason") == "prompt_too_long").then_some(Cause::ContextWindow);
        let failure = facts.reject(Complaint {
            text: message.as_deref().unwrap_or(errors),
            typed: too_long.or(self.spent_limit.map(|_| Cause::Quota)).or(self.error_code),
            status: frame.number("api_error_status"),
        });
        let is_limit = matches!(failure.cause(), Some(Cause::Quota | Cause::RateLimit));
        Failure {
            resets_at: self.spent_limit.flatten().filter(|_| is_limit).or(failure.resets_at),
            ..failure
        }
    }

    fn settle(&mut self, frame: &Frame<'_>, facts: &mut Facts) {
        let is_fresh = self.resumed_at.is_none();
        let by_model = if frame.raw("model_usage_since_last_result").is_some() {
            frame.object("model_usage_since_last_result")
        } else if is_fresh && frame.raw("modelUsage").is_some() {
            self.totals.clear();
            frame.object("modelUsage")
        } else {
            let model = facts.meter.first_model().or(facts.model.as_deref()).map(str::to_owned);
            let cost = frame.dollars("total_cost_usd").filter(|_| is_fresh);
            let tokens = tokens(&frame.object("usage"));
            return facts.meter.settle(Reading { id: None, model: model.as_deref(), tokens, cost });
        };
        for (model, used) in by_model.objects() {
            // A request names the model without the suffix that asks for a longer context.
            let model = model.split('[').next().unwrap_or(model);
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
            let reported = used.dollars("costUSD").filter(|_| used.word("costBasis") != "unknown");
            *cost = cost.zip(reported).map(|(sum, more)| sum + more);
            facts.meter.settle(Reading { id: None, model: Some(model), tokens: *tokens, cost: *cost });
        }
    }
}

fn bill(message: &Frame<'_>, facts: &mut Facts) {
    let (id, model) = (message.text("id"), message.text("model").or(facts.model.clone().map(Into::into)));
    let tokens = tokens(&message.object("usage"));
    facts.bill(Reading { id: id.as_deref(), model: model.as_deref(), tokens, cost: None });
}

pub(super) fn tokens(usage: &Frame<'_>) -> Tokens {
    Tokens {
        input: usage.count("input_tokens"),
        cache_read: usage.count("cache_read_input_tokens"),
        cache_write: usage.count("cache_creation_input_tokens"),
        output: usage.count("output_tokens"),
    }
}

fn typed(code: &str) -> Option<Cause> {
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
