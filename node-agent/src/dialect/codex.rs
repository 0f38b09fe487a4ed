//! How to call Codex, and what each line of the output of `codex exec --json` means.
//!
//! That output gives usage only at the end, so each request's usage is read from Codex's session files.

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Causes, Failure};
use remuda_common::usage::Tokens;

use super::cause::{self, ErrorFields};
use super::{
    ARGUMENT_BYTES, Answer, Call, Dialect, Facts, Frame, Kind, Launch, Login, MIB, Observation, Routing,
    Shipped, ToolCall, ToolResult, UsageLog, Vendor, rejected,
};
use crate::exec::{Environment, ExitStatus};
use crate::spend::{Extras, Reading, Tier, fingerprint, without_cached_input};

pub(super) const KIND: Kind = Kind {
    name: "codex",
    launch,
    line_bytes: 4 * MIB,
    variables: "CODEX_HOME DBUS_SESSION_BUS_ADDRESS",
    shipped: Some(Shipped {
        verified_version: [0, 177, 3],
        takes_overrides_since: Some([0, 130, 0]),
        metering: Metering::Tokens,
        has_subagents: true,
        appends_system_prompt: true,
        keys: &["CODEX_API_KEY", "OPENAI_API_KEY"],
        reroutes: "OPENAI_BASE_URL",
        routing: Routing {
            vendors: &[Vendor { keys: &["CODEX_API_KEY"], ..Vendor::OPENAI }],
            key_for_other_servers: Some("OPENAI_API_KEY"),
            settings: |environment| {
                let home = home(environment);
                vec![home.join("config.toml"), home.join("auth.json"), "/etc/codex/config.toml".into()]
            },
            // Earlier versions followed the variable, and this one does not.
            other_server: "model_provider openai_base_url --oss --local-provider --profile $OPENAI_BASE_URL",
            stored_key: r#""auth_mode":"apikey""#,
            ..Routing::NONE
        },
        login: Login::Command { args: &["login", "status"], file: "auth.json" },
        how_to_sign_in: "run `codex login`",
        state: |environment| vec![home(environment)],
        hosts: "@openai",
        sandbox_trial: Some(&["sandbox", "--", "/bin/sh", "-c", ":"]),
        ..Shipped::DEFAULT
    }),
    ..Kind::DEFAULT
};

const DIAGNOSTIC_FRAMES: usize = 64;
const DIAGNOSTIC_BYTES: usize = 256 * 1024;
const DIAGNOSTIC_FRAME_BYTES: usize = 64 * 1024;
const PROMPT_CHARS: usize = 1 << 20;
/// The most subagents at once under a spending cap, which must allow for a request from each. It leaves room for
/// the five built-in reviewers.
const CAPPED_SUBAGENTS: u32 = 6;
const MAX_SUBAGENTS: usize = 256;
const TOKEN_VARIABLE: &str = "REMUDA_GATEWAY_TOKEN";
const REVIEWER: &str = "Reviews a change as its task describes, edits nothing, and reports what it finds.";

fn home(environment: &Environment) -> PathBuf {
    environment.directory("CODEX_HOME", ".codex")
}

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let dialect = Codex {
        sessions: home(call.environment).join("sessions"),
        resumed: call.resume.map(|id| (id.to_owned(), call.now)),
        ..Codex::default()
    };
    let mut launch = Launch::new(dialect, "exec --json --color never --skip-git-repo-check");
    // Its own sandbox cannot start inside ours.
    if call.read_only && !call.confined {
        launch.option("--sandbox", Some("read-only"));
    } else {
        launch.arg("--dangerously-bypass-approvals-and-sandbox");
    }
    launch.option("--output-last-message", Some(call.file("last-message")));
    launch.answer_file = Some(call.scratch.join("last-message"));
    launch.option("--model", call.model);
    // A resumed thread would otherwise work where it began, which may be another attempt's workspace.
    launch.option("--cd", call.resume.map(|_| call.directory_text()));

    // Overrides add to the user's configuration, whose folder is never written to.
    let mut overrides = vec![
        "features.unbounded_connection_retries=false".to_owned(),
        "check_for_update_on_startup=false".into(),
    ];
    overrides.extend(call.effort.map(|effort| format!("model_reasoning_effort={}", quote(effort))));
    // A resumed thread keeps its first instructions, so new ones go in the prompt.
    let instructions =
        call.system_prompt.map(quote).filter(|text| call.resume.is_none() && text.len() <= ARGUMENT_BYTES);
    overrides.extend(instructions.as_ref().map(|text| format!("developer_instructions={text}")));
    if call.subagents {
        overrides.extend(["agents.enabled=true".into(), "features.multi_agent=true".into()]);
        overrides.push(format!("agents.reviewer.description={}", quote(REVIEWER)));
        if call.capped {
            overrides.extend([format!("agents.max_threads={CAPPED_SUBAGENTS}"), "agents.max_depth=1".into()]);
        }
    } else if call.capped {
        overrides.extend(["agents.enabled=false".into(), "features.multi_agent=false".into()]);
    }
    if call.pass_claude_md {
        overrides.push(r#"project_doc_fallback_filenames=["CLAUDE.md"]"#.into());
    }
    overrides.into_iter().for_each(|setting| launch.option("-c", Some(setting)));

    // The vendor refuses a schema that is not strict, so any other is only described.
    let is_accepted = |schema: &&str| serde_json::from_str(schema).is_ok_and(|schema| is_strict(&schema));
    let schema_file = call.schema.filter(is_accepted).map(|schema| launch.file(call, "schema.json", schema));
    launch.option("--output-schema", schema_file);
    launch.args.extend_from_slice(call.args());
    // These come after the operator's arguments, since the last setting of a key wins.
    if let Some(gateway) = call.gateway {
        launch.env.push((TOKEN_VARIABLE, gateway.token.clone()));
        launch.option("-c", Some(r#"model_provider="remuda""#));
        launch.option("-c", Some(gateway_provider(gateway.url())));
    }
    launch.option("resume", call.resume);
    launch.arg("-");
    let system_prompt = if instructions.is_some() { None } else { call.system_prompt };
    let prompt = call.prompt_after(system_prompt, call.schema.filter(|schema| !is_accepted(schema)));
    if prompt.chars().count() > PROMPT_CHARS {
        return Err(rejected(Cause::InvalidRequest));
    }
    launch.stdin = Some(prompt);
    Ok(launch)
}

/// The setting that defines the gateway as a provider. It has the headers that Codex's own provider has.
fn gateway_provider(url: &str) -> String {
    let headers = r#"{OpenAI-Organization="OPENAI_ORGANIZATION",OpenAI-Project="OPENAI_PROJECT"}"#;
    format!(
        r#"model_providers.remuda={{name="remuda",base_url={},env_key="{TOKEN_VARIABLE}",wire_api="responses",env_http_headers={headers}}}"#,
        quote(url)
    )
}

/// Quotes `text` as a TOML string. JSON's escapes are valid TOML, but TOML also needs DEL escaped.
fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// Whether a schema describes an object, and each object in it requires all of its properties and allows no others.
fn is_strict(schema: &serde_json::Value) -> bool {
    fn is_closed(value: &serde_json::Value) -> bool {
        let count = |key| value[key].as_object().map(|map| map.len()).or(value[key].as_array().map(Vec::len));
        match value {
            serde_json::Value::Object(map) => {
                (value["type"] != "object"
                    || value["additionalProperties"] == false && count("required") == count("properties"))
                    && map.values().all(is_closed)
            }
            serde_json::Value::Array(items) => items.iter().all(is_closed),
            _ => true,
        }
    }
    schema["type"] == "object" && is_closed(schema)
}

/// Collects the causes of failure from `error` and `turn.failed` frames, up to the `DIAGNOSTIC_*` limits.
#[derive(Default)]
struct Diagnostics {
    frames: usize,
    bytes: usize,
    /// A limit was passed. Some errors went unread, so the cause is reported as unknown.
    is_spent: bool,
    seen: Causes,
    latest: Option<Failure>,
}

impl Diagnostics {
    /// Whether every cause from the start of `Cause::ALL` up to `Generic` has been seen.
    fn has_seen_all(&self) -> bool {
        Cause::ALL
            .iter()
            .take_while(|&&cause| cause <= Cause::Generic)
            .all(|&cause| self.seen.contains(cause))
    }

    /// `holder` is the object with the `message`.
    fn inspect(&mut self, frame: &Frame<'_>, holder: &Frame<'_>, facts: &mut Facts) {
        self.frames += 1;
        self.bytes += frame.source().len();
        self.is_spent |= self.frames > DIAGNOSTIC_FRAMES
            || self.bytes > DIAGNOSTIC_BYTES
            || frame.source().len() > DIAGNOSTIC_FRAME_BYTES;
        if !self.is_spent {
            self.note(holder, facts);
        }
    }

    fn note(&mut self, holder: &Frame<'_>, facts: &mut Facts) {
        if let Some(message) = holder.text("message") {
            let failure = facts.reject(ErrorFields::text(&message));
            failure.causes.iter().for_each(|cause| self.seen.insert(cause));
            self.latest = Some(failure);
        }
    }

    /// The failure so far. The cause of the latest error message is the deciding one.
    fn failure(&self) -> Failure {
        match self.latest {
            Some(latest) if !self.is_spent => {
                Failure { causes: latest.causes.iter().chain(self.seen.iter()).collect(), ..latest }
            }
            _ => rejected(Cause::Generic),
        }
    }
}

#[derive(Default)]
struct Codex {
    sessions: PathBuf,
    /// The thread that this turn resumes, and when the turn began. The thread's file includes its earlier turns.
    resumed: Option<(String, Timestamp)>,
    /// The thread's session file is already being read for usage.
    is_following: bool,
    follows_subagents: bool,
    /// Turns of subagents that have started and not ended.
    subagent_turns: BTreeSet<u64>,
    /// The thread's service tier, which its usage records do not repeat.
    tier: Tier,
    diagnostics: Diagnostics,
    /// The cause that the error code in Codex's usage log gives.
    recorded_cause: Option<Cause>,
}

impl Dialect for Codex {
    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        if frame.is_repeated("type") {
            return Err(Category::ProviderRuntime.into());
        }
        match &*frame.word("type") {
            "thread.started" => return self.start(frame, facts),
            "item.started" => self.item(&frame.object("item"), true, facts),
            "item.completed" => self.item(&frame.object("item"), false, facts),
            "turn.completed" => {
                facts.observe(Observation::Result { succeeded: true });
                facts.observe(Observation::AllToolsEnded);
                // A resumed thread's total holds its earlier runs too.
                if self.resumed.is_none() {
                    facts.observe(Observation::TotalAfterLogs {
                        model: None,
                        tokens: tokens(&frame.object("usage")),
                    });
                }
            }
            "error" if !self.diagnostics.has_seen_all() => self.diagnostics.inspect(frame, frame, facts),
            "turn.failed" => {
                facts.observe(Observation::Result { succeeded: false });
                if self.diagnostics.has_seen_all() {
                    self.diagnostics.note(&frame.object("error"), facts);
                } else {
                    self.diagnostics.inspect(frame, &frame.object("error"), facts);
                }
                return Err(self.diagnostics.failure());
            }
            _ => {}
        }
        Ok(())
    }

    fn too_long(&mut self, prefix: &[u8]) -> Result<(), Failure> {
        let opening: [&[u8]; 4] = [b"{", br#""type""#, b":", br#""turn.failed""#];
        if opening
            .iter()
            .try_fold(prefix, |rest, token| rest.trim_ascii_start().strip_prefix(*token))
            .is_some()
        {
            return Err(rejected(Cause::Generic));
        }
        match prefix.trim_ascii_start().first() {
            // The unseen part could hide a failure.
            None | Some(b'{') => Err(Category::OutputLimit.into()),
            Some(_) => Ok(()),
        }
    }

    fn record(&mut self, record: &Frame<'_>, facts: &mut Facts) {
        let kind = record.word("type");
        if !matches!(&*kind, "token_usage_record" | "event_msg")
            || !record.is_since(self.resumed.as_ref().map(|resumed| resumed.1))
        {
            return;
        }
        let payload = record.object("payload");
        if kind == "token_usage_record" {
            let id = payload.text("response_id");
            let model = payload.text("model");
            let tokens = tokens(&payload.object("usage"));
            let extras = Extras { tier: self.tier, ..Extras::default() };
            let reading = Reading { extras, ..Reading::unpriced(id.as_deref(), model.as_deref(), tokens) };
            return facts.observe(Observation::Billed(reading));
        }
        let turn = payload.word("turn_id");
        let is_subagent = payload.text("root_turn_id").is_some_and(|root| root != turn);
        match &*payload.word("type") {
            "task_started" if is_subagent && self.subagent_turns.len() < MAX_SUBAGENTS => {
                self.subagent_turns.insert(fingerprint(&turn));
            }
            "task_complete" | "turn_aborted" if is_subagent => {
                self.subagent_turns.remove(&fingerprint(&turn));
            }
            "thread_settings_applied" => {
                // A tier that is not known is not taken for the cheap one.
                let name = payload.object("thread_settings").word("service_tier");
                self.tier = Tier::named(&name).unwrap_or(Tier::Fast);
            }
            "task_complete" => self.recorded_cause = cause_of_code(&payload.object("error")),
            _ => {}
        }
        facts.observe(Observation::Subagents(self.subagent_turns.len()));
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        match status {
            ExitStatus::SUCCESS => Ok(Answer::File { may_be_empty: facts.is_finished() }),
            ExitStatus::Exited(_) if self.diagnostics.frames > 0 && !facts.is_finished() => {
                Err(self.diagnostics.failure())
            }
            _ => Err(facts.unexplained(status)),
        }
    }

    fn explain(&self, failure: Failure) -> Failure {
        match self.recorded_cause {
            Some(cause) if failure.cause() == Some(Cause::Generic) => {
                let others = failure.causes.iter().filter(|&other| other != Cause::Generic);
                Failure { causes: std::iter::once(cause).chain(others).collect(), ..failure }
            }
            _ => failure,
        }
    }
}

impl Codex {
    fn start(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        let thread = frame.word("thread_id");
        // Asked to resume an id that is not a UUID, Codex silently starts a new thread.
        if self.resumed.as_ref().is_some_and(|(asked, _)| !asked.eq_ignore_ascii_case(&thread)) {
            return Err(facts.reject_session());
        }
        facts.observe(Observation::Session(&thread));
        if !self.is_following
            && let Some(thread) = facts.session_in_path().map(str::to_owned)
        {
            self.is_following = true;
            let days = if self.resumed.is_some() { vec!["*/*/*".into()] } else { days_around(facts.now()) };
            for day in days {
                let log = UsageLog::new(&self.sessions, &format!("{day}/rollout-*-{thread}.jsonl"), false);
                facts.observe(Observation::Follow(log));
            }
        }
        Ok(())
    }

    fn item(&mut self, item: &Frame<'_>, has_started: bool, facts: &mut Facts) {
        match &*item.word("type") {
            "agent_message" => {
                // A command that it has stopped waiting for may never complete.
                facts.observe(Observation::AllToolsEnded);
                facts.observe(Observation::Said(&item.word("text")));
            }
            "reasoning" | "todo_list" | "error" => {}
            kind => {
                if has_started {
                    facts.observe(Observation::ToolStarted(&item.word("id")));
                } else {
                    facts.observe(Observation::ToolEnded(&item.word("id")));
                }
                describe_call(item, has_started, facts);
                if kind == "collab_tool_call" {
                    self.follow_subagents(facts);
                }
            }
        }
    }

    /// A subagent has a file of its own, which names the root thread as its session.
    fn follow_subagents(&mut self, facts: &mut Facts) {
        if !self.follows_subagents
            && let Some(thread) = facts.session()
        {
            self.follows_subagents = true;
            let head = format!(r#""session_id":"{thread}""#);
            for day in days_around(facts.now()) {
                let log = UsageLog::new(&self.sessions, &format!("{day}/rollout-*.jsonl"), true);
                facts.observe(Observation::Follow(UsageLog { head: Some(head.clone()), ..log }));
            }
        }
    }
}

/// Says what an item that is a tool call asks for and, once it has ended, what it came to.
fn describe_call(item: &Frame<'_>, has_started: bool, facts: &mut Facts) {
    let id = &item.word("id");
    let kind = item.word("type");
    let tool = item.text("tool").unwrap_or(kind.clone());
    let (call, result) = match &*kind {
        "command_execution" => {
            let command = without_shell(&item.word("command"));
            (ToolCall::of_command(id, "shell", command.into()), item.raw("aggregated_output"))
        }
        "mcp_tool_call" => {
            (ToolCall::new(id, &tool, item.raw("arguments")), item.object("result").raw("content"))
        }
        // The item does not show all that was asked for. Its id keeps two of them from seeming the same.
        _ => {
            let mut call = ToolCall::new(id, &tool, Some(item.source()));
            let mut paths = Vec::new();
            item.each("changes", |change| paths.push(change.word("path")));
            if !paths.is_empty() {
                call.subject = paths.join(", ").into();
            }
            (call, None)
        }
    };
    facts.observe(Observation::ToolCalled(call));
    if !has_started {
        let failed = item.word("status") == "failed" || item.count("exit_code") > 0;
        facts.observe(Observation::ToolAnswered { id, result: ToolResult::Json(result), failed });
    }
}

/// Codex gives a command as `/bin/bash -lc 'COMMAND'`.
fn without_shell(line: &str) -> String {
    match shlex::split(line).as_deref() {
        Some([_, flag, command]) if flag == "-lc" || flag == "-c" => command.clone(),
        _ => line.to_owned(),
    }
}

/// The folders that a file made during this turn can be in, whatever the time zone.
fn days_around(now: Timestamp) -> Vec<String> {
    let times = (-1..=2).filter_map(|days| now.checked_add(SignedDuration::from_hours(24 * days)).ok());
    times.map(|time| TimeZone::UTC.to_datetime(time).date().to_string().replace('-', "/")).collect()
}

fn tokens(usage: &Frame<'_>) -> Tokens {
    without_cached_input(Tokens {
        input: usage.count("input_tokens"),
        cache_read: usage.count("cached_input_tokens"),
        cache_write: usage.count("cache_write_input_tokens"),
        output: usage.count("output_tokens"),
    })
}

/// The cause that an error's `codex_error_info` stands for. That is a code, or an object whose one key is the code.
fn cause_of_code(error: &Frame<'_>) -> Option<Cause> {
    let detailed = error.object("codex_error_info");
    let status =
        detailed.objects().find_map(|(_, details)| cause::of_status(details.number("http_status_code")?));
    status.or(match detailed.first_key().unwrap_or(&error.word("codex_error_info")) {
        "unauthorized" => Some(Cause::Authentication),
        "usage_limit_exceeded" => Some(Cause::Quota),
        "context_window_exceeded" => Some(Cause::ContextWindow),
        "internal_server_error" | "server_overloaded" => Some(Cause::ProviderService),
        "model_not_found" => Some(Cause::ModelAccess),
        "http_connection_failed" | "response_stream_connection_failed" | "response_stream_disconnected" => {
            Some(Cause::Network)
        }
        "bad_request" => Some(Cause::InvalidRequest),
        _ => None,
    })
}
