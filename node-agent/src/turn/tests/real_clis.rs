//! The six real CLIs on the scripted model. `REMUDA_TEST_CLI_PATH` is the `PATH` that
//! `tests/tools/install-clis` printed. Each test runs itself again under `with-model-stub`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use remuda_common::failure::{Category, Cause};
use remuda_common::usage::{Amount, Cap, Tokens};
use tokio::sync::watch;

use super::{ALONE, assert_passes, is_alone, only_this_test};
use crate::provider::{Health, Providers, diagnose};
use crate::testing::{PATIENCE, Rig, example, state_of, until};
use crate::turn::{Clocks, Control, Session, TurnReport, TurnRequest};

/// What the stub bills for each reply.
const REPLY: Tokens = Tokens { input: 800, cache_read: 200, cache_write: 0, output: 50 };
/// What `with-model-stub` sets.
const PASS_ENV: &str = r#"["ANTHROPIC_*", "OPENAI_*", "GEMINI_*", "GOOGLE_*", "COPILOT_*", "OPENCODE_*", "PI_*",
    "CLAUDE_*", "DISABLE_*", "DO_NOT_TRACK", "npm_config_offline"]"#;

/// True in the copy of the test that runs beside the stub.
fn is_beside_stub() -> bool {
    static FEW_AT_ONCE: Mutex<()> = Mutex::new(());
    if !is_alone() {
        let _turn = FEW_AT_ONCE.lock();
        let path = std::env::var("REMUDA_TEST_CLI_PATH").expect("REMUDA_TEST_CLI_PATH names the CLIs");
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/tools/with-model-stub"));
        command.args(["--path", &path, "--log"]).arg(log.path());
        command.arg("--env").arg(format!("{ALONE}={}", log.path().display()));
        assert_passes(command.arg(std::env::current_exe().unwrap()).args(only_this_test()));
    }
    is_alone()
}

struct Bench {
    cli: &'static str,
    rig: Rig,
}

impl Bench {
    fn new(cli: &'static str, more: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("work")).unwrap();
        // The gateway is off, since these tests are about the usage that each CLI reports itself.
        let table = format!("[{cli}]\ngateway = false\npass_env = {PASS_ENV}\nenv.IS_SANDBOX = '1'\n{more}");
        let providers = Providers::new(&toml::from_str(&table).unwrap(), std::env::vars_os()).unwrap();
        Self { cli, rig: Rig::new(providers, root, |settings| settings.transcripts = true) }
    }

    fn work(&self) -> PathBuf {
        self.rig.path("work")
    }

    fn request(&self, prompt: &str) -> TurnRequest {
        let model = match self.cli {
            "opencode" => Some("anthropic/claude-sonnet-4-5"),
            "pi" => Some("anthropic/claude-sonnet-5-5"),
            "gemini" => Some("gemini-2.5-pro"),
            _ => Some("sonnet"),
        };
        TurnRequest {
            attempt_id: format!("a{}", fastrand::u32(..)),
            isolation: self.rig.providers.isolation_for(Some(self.cli)),
            directory: self.work(),
            prompt: prompt.into(),
            model: model.map(Into::into),
            clocks: Clocks { turn: PATIENCE, ..Clocks::default() },
            ..TurnRequest::default()
        }
    }

    /// Runs a turn, and gives the requests that the model server saw during it.
    async fn run(&self, request: TurnRequest, control: Control) -> (TurnReport, Vec<String>) {
        let log = || fs::read_to_string(std::env::var(ALONE).unwrap()).unwrap();
        let (before, attempt) = (log().len(), request.attempt_id.clone());
        let report = self.rig.run_as(self.cli, request, control).await;
        let transcript = self.rig.runner().transcripts().read(&attempt).unwrap().unwrap_or_default();
        // Shown only when the test fails.
        println!(
            "{:?}\n{}",
            report.result,
            String::from_utf8_lossy(&transcript[transcript.len().saturating_sub(1500)..])
        );
        let is_billed = |line: &&str| {
            !["count_tokens\", \"body", "countTokens\", \"body"].iter().any(|path| line.contains(path))
        };
        (report, log()[before..].lines().filter(is_billed).map(str::to_owned).collect())
    }

    async fn say(&self, prompt: &str) -> (TurnReport, Vec<String>) {
        self.run(self.request(prompt), Control::default()).await
    }
}

fn capped(replies: u64) -> Control {
    let allowance = watch::channel(Cap { usd: None, tokens: Some(replies * REPLY.total()) }).1;
    Control { allowance, ..Control::default() }
}

#[track_caller]
fn assert_billed(report: &TurnReport, replies: usize) {
    let expected = (0..replies).fold(Tokens::default(), |sum, _| sum + REPLY);
    assert_eq!(report.usage.tokens(), expected);
    assert_eq!(report.usage.unpriced_model(), None);
}

async fn names_a_prompt_that_is_too_long(cli: &'static str) {
    let (report, _) = Bench::new(cli, "").say("[[status: context]]").await;
    assert_eq!(report.failed(), (Category::ProviderRejected, Some(Cause::ContextWindow)));
}

async fn rejects_an_unknown_flag(cli: &'static str) {
    let (report, requests) = Bench::new(cli, "args = ['--retired-flag']").say("Hello").await;
    assert_eq!(report.failed(), (Category::ProviderRejected, Some(Cause::RejectedFlag)));
    assert_eq!(requests.len(), 0);
}

/// `subagent_tool` is the tool that must not be offered under a cap.
async fn works_and_is_metered(cli: &'static str, subagent_tool: &str) {
    let bench = Bench::new(cli, "confine = true");
    let request = bench.request("[[run: echo made >made.txt]] [[say: <<<RALPHEX:REVIEW_DONE>>>]]");
    let (first, requests) =
        bench.run(TurnRequest { system_prompt: "FIRST-RULE".into(), ..request }, capped(99)).await;
    assert_eq!(first.output().trim(), "<<<RALPHEX:REVIEW_DONE>>>");
    assert!(first.signal.is_some());
    assert_eq!(fs::read_to_string(bench.work().join("made.txt")).unwrap(), "made\n");
    assert!(
        requests[0].contains("FIRST-RULE") && !requests[0].contains(&format!(r#""name": "{subagent_tool}""#))
    );
    assert_eq!(requests.len(), 2);
    assert_billed(&first, 2);

    let resume = |id: &str, prompt| TurnRequest {
        session: Some(Session { id: id.into(), required: true }),
        system_prompt: "SECOND-RULE".into(),
        ..bench.request(prompt)
    };
    let session = first.session_id.unwrap();
    let (second, requests) = bench.run(resume(&session, "[[say: Resumed.]]"), Control::default()).await;
    assert_eq!((second.output().trim(), second.session_id.as_ref()), ("Resumed.", Some(&session)));
    assert!(requests[0].contains("made.txt") && requests[0].contains("SECOND-RULE"));
    assert_billed(&second, requests.len());

    let control = Control::default();
    let pid_file = bench.work().join("pid");
    let cancel_in_tool = async {
        until(|| fs::read_to_string(&pid_file).is_ok_and(|pid| pid.ends_with('\n'))).await;
        // Metering may trail the tool's start, except where it waits for the tool's end.
        until(|| control.progress.borrow().tool_in_flight).await;
        until(|| ["opencode", "copilot"].contains(&cli) || control.usage.borrow().tokens().output == 50)
            .await;
        control.scope.cancel();
    };
    let request = bench.request("[[run: echo $$ >pid; sleep 999]]");
    let ((killed, requests), ()) = tokio::join!(bench.run(request, control.clone()), cancel_in_tool);
    assert_eq!(killed.failed(), (Category::Canceled, None));
    assert_eq!(state_of(fs::read_to_string(pid_file).unwrap().trim()), None);
    assert!(killed.session_id.is_some());
    assert_eq!((requests.len(), killed.usage.estimate), (1, Amount::ZERO));
    assert_billed(&killed, 1);

    let (refused, _) = bench.say("[[run: true]] [[status: 401]]").await;
    assert_eq!(refused.failed(), (Category::ProviderRejected, Some(Cause::Authentication)));
    assert_billed(&refused, 1);
    let (spent, _) = bench.say("[[status: quota]]").await;
    assert_eq!(spent.failed(), (Category::ProviderRejected, Some(Cause::Quota)));
    assert_billed(&spent, 0);

    // From another directory a session is either resumed there, or unknown and started afresh.
    let elsewhere = bench.rig.path("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    let session = Some(Session { id: session, required: false });
    let request =
        TurnRequest { session, directory: elsewhere.clone(), ..bench.request("[[run: touch moved]]") };
    let (moved, requests) = bench.run(request, Control::default()).await;
    assert!(moved.result.is_ok() && elsewhere.join("moved").exists());
    assert_billed(&moved, requests.len());
}

macro_rules! real {
    ($($name:ident => $body:expr;)+) => {$(
        #[tokio::test]
        #[ignore = "needs the real CLIs"]
        async fn $name() {
            if is_beside_stub() {
                $body.await;
            }
        }
    )+};
}

real! {
    copilot_names_a_prompt_that_is_too_long => names_a_prompt_that_is_too_long("copilot");
    claude_rejects_an_unknown_flag => rejects_an_unknown_flag("claude");
    codex_rejects_an_unknown_flag => rejects_an_unknown_flag("codex");
    gemini_rejects_an_unknown_flag => rejects_an_unknown_flag("gemini");
    copilot_rejects_an_unknown_flag => rejects_an_unknown_flag("copilot");
    pi_rejects_an_unknown_flag => rejects_an_unknown_flag("pi");
    opencode_rejects_an_unknown_flag => rejects_an_unknown_flag("opencode");
    claude_works_and_is_metered => works_and_is_metered("claude", "Agent");
    codex_works_and_is_metered => works_and_is_metered("codex", "spawn_agent");
    opencode_works_and_is_metered => works_and_is_metered("opencode", "task");
    gemini_works_and_is_metered => works_and_is_metered("gemini", "invoke_agent");
    copilot_works_and_is_metered => works_and_is_metered("copilot", "task");
    pi_works_and_is_metered => works_and_is_metered("pi", "task");
    a_looping_turn_stays_within_its_allowance => loops_are_capped();
    the_requests_of_subagents_are_metered => subagents_are_metered();
    schemas_and_tool_lists_reach_the_cli => options_are_honoured();
    opencode_turns_share_a_new_home => opencode_turns_start_together();
    doctor_finds_the_verified_versions_for_free => doctor_spends_nothing();
    the_example_binding_calls_an_http_endpoint => example_calls_an_endpoint();
}

async fn loops_are_capped() {
    for cli in ["claude", "codex", "pi"] {
        let bench = Bench::new(cli, "");
        let (report, requests) = bench.run(bench.request("[[loop]]"), capped(8)).await;
        assert_eq!(report.failed(), (Category::SpendCap, None), "{cli}");
        assert!((7..=8).contains(&requests.len()), "{cli}: {}", requests.len());
        assert!(report.usage.charge().tokens >= requests.len() as u64 * REPLY.total(), "{cli}");
    }
}

async fn subagents_are_metered() {
    let claude = r#"[[tool: Agent {"description":"d","prompt":"say ok","subagent_type":"general-purpose"}]]"#;
    let codex = r#"[[tool: collaboration.spawn_agent {"task_name":"sub","message":"say ok","fork_turns":"none"}]]
        [[tool: collaboration.wait_agent {"timeout_ms":10000}]]"#;
    for (cli, prompt, replies) in [("claude", claude, 3), ("codex", codex, 4)] {
        let bench = Bench::new(cli, "");
        // Ended by a cancel, so that no total of the CLI's own can make up for a missed request.
        let request = TurnRequest {
            subagents: true,
            ..bench.request(&format!("{prompt} [[run: touch ran; sleep 999]]"))
        };
        let control = capped(99);
        let cancel = async {
            until(|| {
                bench.work().join("ran").exists() && control.usage.borrow().tokens().output >= 50 * replies
            })
            .await;
            control.scope.cancel();
        };
        let ((report, requests), ()) = tokio::join!(bench.run(request, control.clone()), cancel);
        assert_eq!(requests.len() as u64, replies, "{cli}");
        assert_billed(&report, requests.len());
    }
}

async fn options_are_honoured() {
    let schema = r#"{"type":"object","properties":{"ok":{"type":"boolean"}},"required":["ok"],"additionalProperties":false}"#;
    for cli in ["claude", "codex", "pi"] {
        let bench = Bench::new(cli, "");
        fs::write(bench.work().join("CLAUDE.md"), "HOUSE-RULE").unwrap();
        let request = TurnRequest {
            schema: Some(schema.into()),
            effort: Some("low".into()),
            allowed_tools: if cli == "codex" { vec![] } else { vec!["Read".into()] },
            pass_claude_md: true,
            read_only: true,
            ..bench.request(r#"[[say: {"ok":true}]]"#)
        };
        let (report, requests) = bench.run(request, Control::default()).await;
        assert_eq!(report.output(), r#"{"ok":true}"#, "{cli}");
        assert!(requests[0].contains("HOUSE-RULE") && requests[0].contains(r#""low""#), "{cli}");
        assert!(!requests[0].to_lowercase().contains(r#""name": "bash""#), "{cli}");
    }
}

async fn opencode_turns_start_together() {
    let bench = Bench::new("opencode", "");
    let say = || bench.say("[[say: hi]]");
    let reports: [_; 4] = tokio::join!(say(), say(), say(), say()).into();
    assert!(reports.iter().all(|(report, _)| report.output() == "hi"));
}

async fn doctor_spends_nothing() {
    let diagnosis = diagnose(Arc::new(Bench::new("claude", "").rig.providers), None).await.unwrap();
    assert_eq!(diagnosis.bindings.len(), 6);
    for binding in &diagnosis.bindings {
        let finding = |check| binding.findings.iter().find(|finding| finding.check == check).unwrap();
        assert!(finding("version").detail.ends_with(", the verified version"), "{binding:?}");
        // Only Claude's binding passes a key on.
        assert_eq!(finding("signed_in").health == Health::Ok, binding.name == "claude", "{binding:?}");
    }
    assert_eq!(fs::read_to_string(std::env::var(ALONE).unwrap()).unwrap(), "");
}

/// It needs `curl` and `jq`.
async fn example_calls_an_endpoint() {
    let mut configs = example("openai-compatible");
    let url = std::env::var("MODEL_STUB_URL").unwrap();
    configs.get_mut("openrouter").unwrap().env.insert("BASE_URL".into(), format!("{url}/v1"));
    let mut bench = Bench::new("claude", "");
    bench.rig.providers = Providers::new(&configs, std::env::vars_os()).unwrap();
    bench.cli = "openrouter";
    let request = |prompt| TurnRequest { model: Some("gpt-5".into()), ..bench.request(prompt) };
    let (answered, _) = bench.run(request("[[say: hi]]"), capped(9)).await;
    assert_eq!(answered.output(), "hi");
    assert_billed(&answered, 1);
    let (refused, _) = bench.run(request("[[status: 401]]"), capped(9)).await;
    assert_eq!(refused.failed(), (Category::ProviderRejected, Some(Cause::Authentication)));
}
