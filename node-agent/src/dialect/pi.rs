//! Pi.

use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::Tokens;

use super::cause::Complaint;
use super::{
    Answer, COMMON_KEYS, Call, Dialect, Facts, Frame, Framing, Kind, Launch, Login, MAX_LINE_BYTES,
    STREAMING_CEILING_BYTES, Shipped, rejected,
};
use crate::platform::Status;
use crate::turn::meter::Reading;

pub(super) const KIND: Kind = Kind {
    name: "pi",
    launch,
    framing: Framing::Terminal,
    has_template: false,
    line_bytes: MAX_LINE_BYTES,
    ceiling_bytes: STREAMING_CEILING_BYTES,
    variables: "PI_PROVIDER PI_MODEL PI_THINKING PI_EXTRA_ARGS PI_CODING_AGENT_DIR",
    shipped: Some(Shipped {
        verified_version: [1, 10, 0],
        metering: Metering::TokensAndCost,
        fans_out: false,
        has_subagents: false,
        limits_tools: true,
        appends_system_prompt: true,
        stays_where_it_began: false,
        keys: COMMON_KEYS,
        reroutes: "",
        login: Login::File("auth.json", "\"type\""),
        how_to_sign_in: "run `pi` and `/login`",
        state: |environment| vec![environment.directory("PI_CODING_AGENT_DIR", ".pi/agent")],
    }),
};

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let mut launch = Launch::new(Pi::default(), "-p --mode json");
    launch.option("--provider", call.model().and(call.variable("PI_PROVIDER")));
    launch.option("--model", call.model());
    launch.option("--thinking", call.effort().or(call.variable("PI_THINKING")));
    let system_prompt = call.system_prompt().map(|text| launch.file(call, "system-prompt", text));
    launch.option("--append-system-prompt", system_prompt);
    launch.option("--tools", call.tools().map(|tools| tools.to_lowercase()));
    launch.option("--exclude-tools", call.request.read_only.then_some("edit,write"));
    // It would open an id with a slash or that suffix as a file.
    if call.resume.is_some_and(|id| id.contains('/') || id.ends_with(".jsonl")) {
        return Err(rejected(Cause::InvalidRequest));
    }
    launch.option("--session", call.resume);
    launch
        .args
        .extend(call.variable("PI_EXTRA_ARGS").unwrap_or_default().split_whitespace().map(str::to_owned));
    launch.args.extend_from_slice(call.binding.args());
    launch.stdin = Some(call.prompt(false, true));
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
            "session" => facts.set_session(frame.text("id").as_deref()),
            "turn_start" => {
                facts.allowance_due |= facts.said_last_word;
                (facts.finished, facts.said_last_word) = (false, false);
            }
            "message_end" => self.message(&frame.object("message"), facts),
            "compaction_end" => bill(&frame.object("result"), facts),
            "tool_execution_start" => facts.start_tool(&frame.word("toolCallId")),
            "tool_execution_end" => facts.end_tool(&frame.word("toolCallId")),
            "agent_settled" => match &self.last {
                Some(Err(failure)) => return Err(*failure),
                last => facts.finished = last.is_some() && frame.flag("aborted") != Some(true),
            },
            _ => {}
        }
        Ok(())
    }

    fn verdict(&mut self, status: Status, facts: &mut Facts) -> Result<Answer, Failure> {
        match self.last.take() {
            Some(Ok(text)) if status == Status::SUCCESS => Ok(Answer::Text(text)),
            Some(Ok(_)) => Err(Category::ProviderRuntime.into()),
            Some(Err(failure)) => Err(failure),
            // A session belongs to its directory; from another, it offers a fork and gives up.
            None if facts.session.is_none() && facts.terminal_text().contains("different project") => {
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
        facts.set_model(message.text("model").as_deref());
        bill(message, facts);
        let text = message.content();
        facts.hear(&text);
        self.last = match &*message.word("stopReason") {
            "stop" | "length" => Some(Ok(text)),
            "error" => Some(Err(facts.reject(Complaint::text(&message.word("errorMessage"))))),
            _ => None,
        };
        facts.said_last_word = matches!(self.last, Some(Ok(_)));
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
    let (model, cost) = (facts.model.clone(), used.object("cost").dollars("total").filter(|_| !is_guess));
    facts.bill(Reading { id: None, model: model.as_deref(), tokens, cost });
}
