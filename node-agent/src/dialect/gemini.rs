//! How to call Gemini CLI, and what each line of its JSON output means.

use std::path::PathBuf;

use jiff::Timestamp;
use remuda_common::binding::Metering;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::Tokens;

use super::cause::ErrorFields;
use super::{
    Answer, Call, Dialect, Facts, Frame, Kind, Launch, Login, Observation, Routing, STREAMING_CEILING_BYTES,
    Shipped, ToolCall, ToolResult, USUAL_SEARCHES, UsageLog, Vendor, append, rejected,
};
use crate::exec::{Environment, ExitStatus};
use crate::spend::{Reading, without_cached_input};

pub(super) const KIND: Kind = Kind {
    name: "gemini",
    launch,
    ceiling_bytes: STREAMING_CEILING_BYTES,
    variables: "GEMINI_MODEL GEMINI_CLI_HOME GOOGLE_CLOUD_PROJECT GOOGLE_CLOUD_PROJECT_ID \
        GOOGLE_CLOUD_LOCATION DBUS_SESSION_BUS_ADDRESS",
    shipped: Some(Shipped {
        verified_version: [0, 72, 0],
        metering: Metering::Tokens,
        model_variable: Some("GEMINI_MODEL"),
        keys: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        reroutes: "GOOGLE_GEMINI_BASE_URL GOOGLE_GENAI_USE_* GOOGLE_APPLICATION_CREDENTIALS",
        routing: Routing {
            vendors: &[Vendor::GOOGLE],
            settings: |environment| {
                let home = home(environment);
                vec![home.join("settings.json"), home.join(".env"), "/etc/gemini-cli/settings.json".into()]
            },
            other_server: "baseUrl GOOGLE_GEMINI_BASE_URL",
            subscription: "oauth-personal $GOOGLE_GENAI_USE_GCA",
            cloud: "vertex-ai compute-default-credentials cloud-shell $GOOGLE_GENAI_USE_VERTEXAI",
            ..Routing::NONE
        },
        login: Login::File("oauth_creds.json", "token"),
        how_to_sign_in: "run `gemini` and sign in",
        state: |environment| vec![home(environment)],
        hosts: "@google",
        ..Shipped::DEFAULT
    }),
    ..Kind::DEFAULT
};

const NO_SUBAGENTS: &str = "[[rule]]\ntoolName = \"invoke_agent\"\ndecision = \"deny\"\npriority = 999\n";
const EXIT_NO_KEY: ExitStatus = ExitStatus::Exited(41);

fn home(environment: &Environment) -> PathBuf {
    environment.directory("GEMINI_CLI_HOME", "").join(".gemini")
}

fn launch(call: &Call<'_>) -> Result<Launch, Failure> {
    let dialect = Gemini {
        projects: Some(home(call.environment).join("tmp")),
        resumed: call.resume.map(|id| (id.to_owned(), call.now)),
        ..Gemini::default()
    };
    let mut launch = Launch::new(dialect, "--output-format stream-json --approval-mode yolo --skip-trust");
    launch.option("--model", call.model);
    launch.option("--resume", call.resume);
    launch.args.extend_from_slice(call.args());
    // Its own flag would replace the whole system prompt, tool instructions included.
    launch.stdin = Some(call.whole_prompt());

    if call.capped {
        // The flag replaces the user's own policies, so they are named again.
        let policy = launch.file(call, "policy.toml", NO_SUBAGENTS);
        launch.option("--policy", Some(policy));
        launch.option("--policy", Some(home(call.environment).join("policies").to_string_lossy()));
    }
    launch.default_variable(call, "GEMINI_CLI_NO_RELAUNCH", true);
    Ok(launch)
}

#[derive(Default)]
struct Gemini {
    /// Taken once its chat file is being followed.
    projects: Option<PathBuf>,
    /// The session that was asked for, and when: its file holds earlier runs too.
    resumed: Option<(String, Timestamp)>,
    /// What it has said since the last tool result.
    text: String,
    /// It gave up on a loop, which it reports as success.
    has_looped: bool,
}

impl Dialect for Gemini {
    fn frame(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        match &*frame.word("type") {
            "init" => return self.start(frame, facts),
            "message" if frame.word("role") == "assistant" => {
                let text = frame.word("content");
                facts.observe(Observation::SaidPart(&text));
                append(&mut self.text, &text)?;
            }
            "tool_use" => {
                let id = &frame.word("tool_id");
                let tool = frame.word("tool_name");
                facts.observe(Observation::ToolStarted(id));
                facts.observe(Observation::ToolCalled(ToolCall::new(id, &tool, frame.raw("parameters"))));
                match &*tool {
                    "google_web_search" => {
                        facts.observe(Observation::SideRequest { searches: USUAL_SEARCHES })
                    }
                    "web_fetch" => facts.observe(Observation::SideRequest { searches: 0 }),
                    _ => {}
                }
            }
            "tool_result" => {
                let id = &frame.word("tool_id");
                let result = ToolResult::Json(frame.raw("output").or(frame.object("error").raw("message")));
                facts.observe(Observation::ToolEnded(id));
                facts.observe(Observation::ToolAnswered {
                    id,
                    result,
                    failed: frame.word("status") == "error",
                });
                self.text.clear();
                if matches!(&*frame.object("error").word("type"), "tool_not_registered" | "policy_violation")
                {
                    facts.observe(Observation::ToolDenied);
                }
            }
            "error" if frame.word("message").starts_with("Loop detected") && !self.has_looped => {
                self.has_looped = true;
                // The two replies that it cuts off are billed, and recorded nowhere.
                facts.observe(Observation::Unrecorded { requests: 2 });
            }
            "result" => {
                facts.observe(Observation::AllToolsEnded);
                for (model, used) in frame.object("stats").object("models").objects() {
                    let input = used.count("input_tokens");
                    let cache_read = used.count("cached");
                    // Thoughts are billed as output, and appear only in the total.
                    let output =
                        used.count("output_tokens").max(used.count("total_tokens").saturating_sub(input));
                    let tokens = without_cached_input(Tokens { input, cache_read, cache_write: 0, output });
                    facts.observe(Observation::TotalAfterLogs { model: Some(model), tokens });
                }
                let succeeded = frame.word("status") == "success" && !self.has_looped;
                facts.observe(Observation::Result { succeeded });
                if !succeeded {
                    let error = frame.object("error");
                    if error.word("type") == "FatalTurnLimitedError" {
                        return Err(rejected(Cause::MaxTurns));
                    }
                    let message = error.word("message");
                    let status = printed_status(&facts.terminal_text());
                    return Err(facts.reject(ErrorFields { text: &message, typed: None, status }));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn record(&mut self, record: &Frame<'_>, facts: &mut Facts) {
        if record.word("type") == "gemini" && record.is_since(self.resumed.as_ref().map(|resumed| resumed.1))
        {
            let used = record.object("tokens");
            let tokens = without_cached_input(Tokens {
                input: used.count("input").saturating_add(used.count("tool")),
                cache_read: used.count("cached"),
                cache_write: 0,
                output: used.count("output").saturating_add(used.count("thoughts")),
            });
            let id = record.text("id");
            let model = record.text("model");
            facts.observe(Observation::Billed(Reading::unpriced(id.as_deref(), model.as_deref(), tokens)));
        }
    }

    fn verdict(&mut self, status: ExitStatus, facts: &mut Facts) -> Result<Answer, Failure> {
        match status {
            ExitStatus::SUCCESS if facts.is_finished() => Ok(Answer::Text(std::mem::take(&mut self.text))),
            EXIT_NO_KEY => Err(rejected(Cause::Authentication)),
            _ if facts.is_finished() => Err(Category::ProviderRuntime.into()),
            _ => Err(facts.unexplained(status)),
        }
    }
}

impl Gemini {
    fn start(&mut self, frame: &Frame<'_>, facts: &mut Facts) -> Result<(), Failure> {
        let session = frame.word("session_id");
        // It also takes `latest` or a number, and would resume somebody else's session.
        if self.resumed.as_ref().is_some_and(|(asked, _)| *asked != session) {
            return Err(facts.reject_session());
        }
        facts.observe(Observation::Session(&session));
        facts.observe(Observation::Model(&frame.word("model")));
        let projects = self.projects.take();
        if let Some((session, projects)) = facts.session_in_path().zip(projects) {
            let short = session.get(..8).unwrap_or(session);
            for pattern in [format!("*/chats/session-*-{short}.jsonl"), format!("*/chats/{session}/*.jsonl")]
            {
                facts.observe(Observation::Follow(UsageLog::new(&projects, &pattern, true)));
            }
        }
        Ok(())
    }
}

/// The HTTP status of its last error, which only the dump before the `result` frame has.
fn printed_status(terminal_text: &str) -> Option<u64> {
    terminal_text.lines().rev().take(3).find_map(|line| line.strip_prefix("  status: ")?.parse().ok())
}
