//! Sections 7 to 9 and 11 of the contract, and signals.

use remuda_common::failure::Category::{OutputLimit, ProviderRejected, ProviderRuntime};
use remuda_common::failure::Cause;
use remuda_common::signal::Signal;
use serde_json::{Value, json};

use super::DONE;
use super::replay::{Replay, Replayed};
use crate::exec::{ExitStatus, OutputStream};
use crate::testing::Rig;

const COMPLETED: &str = r#"{"type":"turn.completed"}"#;
const FAILED: &str = r#"{"type":"turn.failed","error":{"message":"Quota exceeded."}}"#;

fn codex() -> Replay {
    let mut replay = Replay::new("codex", "");
    replay.answer_file = "answer".into();
    replay
}

/// An `error` frame of at least `bytes`.
fn codex_error(message: &str, bytes: usize) -> String {
    let start = format!(r#"{{"type":"error","message":"{message}","pad":""#);
    format!("{start}{}\"}}", "x".repeat(bytes.saturating_sub(start.len() + 2)))
}

fn causes(played: Replayed) -> Vec<Cause> {
    played.result.unwrap_err().causes.into()
}

#[test]
fn claude_succeeds_only_on_a_result_of_the_right_shape() {
    let claude = Replay::new("claude", "");
    assert_eq!(claude.lines(&[DONE], 0).result.unwrap(), "done");
    for (shape, cause) in [
        (r#""subtype":"success""#, Cause::Generic),
        (r#""is_error":false,"result":"rate limit""#, Cause::Generic),
        (r#""subtype":"success","is_error":"false""#, Cause::Generic),
        (r#""subtype":"error_max_turns","is_error":false"#, Cause::MaxTurns),
        (r#""subtype":"success","is_error":false,"num_turns":0"#, Cause::InvalidRequest),
    ] {
        let played = claude.lines(&[&format!(r#"{{"type":"result",{shape}}}"#)], 0);
        assert_eq!(played.failed(), (ProviderRejected, Some(cause)), "{shape}");
    }
}

#[test]
fn success_is_provisional_and_the_last_result_counts() {
    let claude = Replay::new("claude", "");
    assert_eq!(claude.lines(&[DONE], 1).failed(), (ProviderRuntime, None));
    assert_eq!(claude.lines(&[DONE, &DONE.replace("done", "later")], 0).result.unwrap(), "later");
    assert_eq!(claude.lines(&[DONE, &DONE.replace("false", "true")], 0).failed().0, ProviderRejected);
}

#[test]
fn exit_0_with_no_terminal_frame_is_a_failure() {
    for kind in ["claude", "codex", "opencode", "gemini", "copilot", "pi", "stream-json"] {
        assert_eq!(
            Replay::new(kind, "").lines(&[r#"{"type":"hello"}"#], 0).failed(),
            (ProviderRuntime, None),
            "{kind}"
        );
    }
}

#[test]
fn an_answer_that_quotes_a_limit_is_a_success() {
    let answer = "You've hit your weekly limit · resets 3pm. Continue? (y/n)";
    assert_eq!(Replay::new("claude", "").lines(&[&DONE.replace("done", answer)], 0).result.unwrap(), answer);
}

#[test]
fn claude_runs_with_background_tasks_off_and_its_tool_clock_matched() {
    let mut claude = Replay::new("claude", "");
    claude.request.clocks.tool = std::time::Duration::from_secs(7);
    let env = claude.launch().unwrap().env;
    for (name, value) in [("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1"), ("BASH_DEFAULT_TIMEOUT_MS", "7000")]
    {
        assert!(env.contains(&(name, value.into())), "{name}");
    }
}

#[test]
fn only_claude_is_given_a_tier_s_name() {
    for kind in ["claude", "codex", "opencode", "gemini", "copilot", "pi"] {
        let mut replay = Replay::new(kind, "");
        replay.request.model = Some("opus".into());
        assert_eq!(replay.command_line().contains("--model"), kind == "claude", "{kind}");
        replay.request.model = Some("x-1".into());
        assert!(replay.command_line().contains("--model x-1"), "{kind}");
    }
}

fn step_finish(reason: &str, input: &str) -> String {
    format!(
        r#"{{"type":"step_finish","part":{{"reason":"{reason}","tokens":{{"input":{input}}},"cost":0.5}}}}"#
    )
}

#[test]
fn opencode_is_read_to_its_exit_and_summed() {
    let text = r#"{"type":"text","part":{"text":"ab"}}"#;
    let played = Replay::new("opencode", "")
        .lines(&[text, &step_finish("tool-calls", "1"), text, &step_finish("stop", "2")], 0);
    let charge = played.usage.charge();
    assert_eq!((played.result.unwrap().as_str(), charge.tokens, charge.usd.micros()), ("abab", 3, 1_000_000));
}

#[test]
fn opencode_must_finish_well() {
    let opencode = Replay::new("opencode", "");
    assert!(opencode.lines(&[&step_finish("length", "1")], 0).result.is_ok());
    for (reason, input, code) in
        [("tool-calls", "1", 0), ("stop", "-1", 0), ("stop", "1e999", 0), ("stop", "1", 1)]
    {
        assert_eq!(
            opencode.lines(&[&step_finish(reason, input)], code).failed().0,
            ProviderRuntime,
            "{reason} {input}"
        );
    }
    assert!(opencode.lines(&[&step_finish("stop", "1").replace("0.5", "-0.5")], 0).result.is_err());
    assert!(opencode.lines(&[r#"{"type":"error"}"#, &step_finish("stop", "1")], 0).ended_early);
}

#[test]
fn opencode_s_inline_configuration_is_merged_in_order() {
    let theirs = r#"env.OPENCODE_CONFIG_CONTENT = '{"z":1,"permission":{"task":"allow","bash":{"b":"deny","a":"allow"}}}'"#;
    let mut opencode = Replay::new("opencode", &format!("{theirs}\nenv.OPENCODE_EFFORT = 'high'"));
    opencode.capped = true;
    let merged = r#"{"z":1,"instructions":[],"permission":{"bash":{"b":"deny","a":"allow"},"task":"deny"}}"#;
    assert!(opencode.launch().unwrap().env.contains(&("OPENCODE_CONFIG_CONTENT", merged.into())));
    assert!(opencode.command_line().contains("--variant high"));
    assert!(Replay::new("opencode", "env.OPENCODE_CONFIG_CONTENT = '{'").launch().is_err());
}

#[tokio::test]
async fn codexs_output_is_its_file_and_only_on_a_clean_exit() {
    let script = |ending| {
        let said = r#"{"type":"item.completed","item":{"type":"agent_message","text":"stream"}}"#;
        let find_file = r#"echo "$*" >args; until [ "$1" = --output-last-message ]; do shift; done"#;
        Rig::script("codex", &format!("{find_file}; echo '{said}'; echo '{COMPLETED}'; {ending}"), "")
    };
    let rig = script(r#"printf file >"$2""#);
    assert_eq!(rig.run(|_| {}).await.output(), "file");
    assert!(rig.read("args").starts_with("exec --json --color never "));
    // Were this file read, the failure would be `output_limit`.
    for ending in [r#"truncate -s 17M "$2"; exit 1"#, r#"ln -s "$PWD/args" "$2""#] {
        assert_eq!(script(ending).run(|_| {}).await.failed(), (ProviderRuntime, None));
    }
}

#[test]
fn only_turn_failed_is_fatal() {
    let reconnecting = codex_error("Reconnecting... waiting for network", 0);
    let mut lines = vec![reconnecting.as_str(); 100];
    assert_eq!(codex().lines(&[&lines[..], &[COMPLETED]].concat(), 0).result.unwrap(), "answer");
    assert_eq!(codex().lines(&lines[..5], 1).failed(), (ProviderRejected, Some(Cause::Network)));
    lines.extend([FAILED, COMPLETED]);
    let played = codex().lines(&lines, 0);
    assert!(played.ended_early && played.failed().0 == ProviderRejected);
}

#[test]
fn causes_come_from_two_fields_and_the_failures_comes_first() {
    let elsewhere = r#"{"type":"error","text":"not logged in","error":{"message":"not logged in"}}"#;
    let (limited, lost) = (codex_error("rate limit", 0), codex_error("timed out", 0));
    let played = codex().lines(&[&lost, &limited, &lost, elsewhere, FAILED], 1);
    assert_eq!(causes(played), [Cause::Quota, Cause::RateLimit, Cause::Network]);

    let mut replay = codex();
    let error = json!({ "codex_error_info": "server_overloaded" });
    replay.records =
        json!({ "type": "event_msg", "payload": { "type": "task_complete", "error": error } }).to_string();
    assert_eq!(causes(replay.lines(&[&FAILED.replace("Quota exceeded", "Oh")], 1)), [Cause::ProviderService]);
    assert_eq!(causes(replay.lines(&[FAILED], 1)), [Cause::Quota]);
}

#[test]
fn the_diagnostic_budget_holds_exactly() {
    let after = |sizes: &[usize]| {
        let errors: Vec<_> = sizes.iter().map(|&bytes| codex_error("quota", bytes)).collect();
        causes(codex().lines(&errors.iter().map(String::as_str).chain([FAILED]).collect::<Vec<_>>(), 1))
    };
    for (over, cause) in [(0, Cause::Quota), (1, Cause::Generic)] {
        assert_eq!(after(&vec![0; 63 + over]), [cause]);
        assert_eq!(after(&[65_536 + over]), [cause]);
        assert_eq!(after(&[65_536, 65_536, 65_536, 65_536 - FAILED.len() + over]), [cause]);
    }
}

#[test]
fn inspection_stops_once_every_cause_is_seen() {
    let messages = [
        "login",
        "rate limit",
        "quota",
        "context window",
        "overloaded",
        "forbidden",
        "dns",
        "malformed",
        "eh",
    ];
    let errors: Vec<_> = messages.iter().cycle().take(200).map(|message| codex_error(message, 0)).collect();
    let found =
        causes(codex().lines(&errors.iter().map(String::as_str).chain([FAILED]).collect::<Vec<_>>(), 1));
    assert_eq!((found[0], found.len()), (Cause::Quota, 9));
}

#[test]
fn only_a_single_top_level_type_counts() {
    let late = |bytes: usize| format!(r#"{{"pad":"{}","type":"turn.failed"}}"#, "x".repeat(bytes - 31));
    assert_eq!(late(4 << 20).len(), 4 << 20);
    assert_eq!(codex().lines(&[&late(4 << 20)], 0).failed().0, ProviderRejected);
    assert_eq!(codex().lines(&[&late((4 << 20) + 1)], 0).failed().0, OutputLimit);
    assert_eq!(
        codex().lines(&[r#"{"type":"turn.failed","type":"turn.completed"}"#], 0).failed().0,
        ProviderRuntime
    );
    for noise in [
        r#"{"Type":"turn.failed"}"#,
        r#"{"type":["turn.failed"]}"#,
        r#"{"type":"item.completed","item":{"type":"turn.failed"}}"#,
        r#"{"type":"turn.failed","cut":"#,
    ] {
        assert!(codex().lines(&[noise, COMPLETED], 0).result.is_ok(), "{noise}");
    }
}

#[test]
fn an_overlong_line_is_judged_by_its_first_4_kib() {
    let long =
        |start: &str| codex().lines(&[&(start.to_owned() + &"x".repeat(4 << 20) + FAILED), COMPLETED], 0);
    assert_eq!(long(r#" { "type" : "turn.failed","#).failed(), (ProviderRejected, Some(Cause::Generic)));
    assert_eq!(long(r#"{"type":"item.completed","#).failed().0, OutputLimit);
    assert_eq!(long(&" ".repeat(4096)).failed().0, OutputLimit);
    assert_eq!(long(&" ".repeat(4095)).result.unwrap(), "answer");
}

#[tokio::test]
async fn codex_gets_its_overrides_unless_it_is_too_old_to_honour_them() {
    let mut replay = codex();
    replay.request.subagents = true;
    replay.request.pass_claude_md = true;
    for wanted in ["agents.enabled=true", "agents.reviewer.description=", r#"filenames=["CLAUDE.md"]"#] {
        assert!(
            replay.command_line().contains(wanted) && !codex().command_line().contains(wanted),
            "{wanted}"
        );
    }
    for (version, cause) in [("0.129.9", Some(Cause::Unsupported)), ("0.130.0", None)] {
        let rig = Rig::script("codex", &format!("echo codex-cli {version}"), "");
        assert_eq!(rig.run(|request| request.subagents = true).await.failed().1, cause);
    }
}

fn wrapper(stdout: &[Value], stderr: &str, code: i32) -> Replayed {
    let line = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned) + "\n";
    let stdout: String = stdout.iter().map(line).collect();
    let output = [(OutputStream::Shared, stderr.as_bytes()), (OutputStream::Stdout, stdout.as_bytes())];
    Replay::new("claude-wrapper", "").play(&output, ExitStatus::Exited(code))
}

fn delta(text: &str) -> Value {
    json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": text } })
}

#[test]
fn a_wrapper_is_called_as_ralphex_calls_it() {
    let line = |args: &str, model: Option<&str>| {
        let mut replay = Replay::new("claude-wrapper", args);
        replay.request.model = model.map(Into::into);
        assert_eq!(replay.launch().unwrap().stdin.unwrap(), "Do it.");
        replay.command_line()
    };
    assert_eq!(
        line("", None),
        "--dangerously-skip-permissions --output-format stream-json --verbose --print"
    );
    assert_eq!(line("args = []", Some("llama3:8b")), "--model llama3:8b --print");
    let args = "args = ['--model', 'old', '-v', '--effort=low']";
    assert_eq!(line(args, Some("opus:high")), "-v --model opus --effort high --print");
    assert_eq!(line(args, None), "--model old -v --effort=low --print");
}

#[test]
fn a_wrappers_text_comes_from_each_kind_of_line() {
    let message =
        |kind, text| json!({ "type": kind, "message": { "content": [{ "type": "text", "text": text }] } });
    let result = |result| json!({ "type": "result", "result": result });
    let lines = [
        json!("plain"),
        delta("a"),
        delta(""),
        delta("b"),
        result(json!("")),
        message("assistant", "c"),
        message("message_stop", "d"),
        result(json!("d")),
        result(json!("e")),
        result(json!({ "output": "f" })),
    ];
    assert_eq!(wrapper(&lines, "stderr\n", 0).result.unwrap(), "plain\nab\nc\nd\ne\nf");
}

#[test]
fn a_signal_is_found_across_deltas_and_never_on_stderr() {
    let pieces = "<<<RALPHEX:ALL_TASKS_DONE>>> bye".chars().map(|piece| delta(&piece.to_string()));
    let stderr = format!("<<<RALPHEX:TASK_FAILED>>>\n{}\n", delta("<<<RALPHEX:TASK_FAILED>>>"));
    assert_eq!(wrapper(&pieces.collect::<Vec<_>>(), &stderr, 0).facts.signal, Some(Signal::AllTasksDone));
    assert_eq!(wrapper(&[delta("hi")], &stderr, 0).facts.signal, None);
}

#[test]
fn a_wrappers_result_proves_nothing() {
    let error = json!({ "type": "result", "is_error": true });
    assert_eq!(wrapper(&[delta("hi")], "Not logged in\n", 1).failed().1, Some(Cause::Authentication));
    assert_eq!(wrapper(&[delta("usage limit"), error], "", 0).failed().1, Some(Cause::Quota));
    assert_eq!(wrapper(&[json!({ "type": "result", "result": "" })], "", 0).failed().1, Some(Cause::Generic));
    for (padding, cause) in [(4096 - 5, Cause::Quota), (4096 - 4, Cause::Generic)] {
        assert_eq!(wrapper(&[delta("quota"), delta(&" ".repeat(padding))], "", 1).failed().1, Some(cause));
    }
}

#[test]
fn every_cli_s_signals_come_from_its_assistant_text_alone() {
    for (kind, said, quoted) in [
        (
            "claude",
            r#"{"type":"assistant","message":{"content":[{"type":"text","text":"@"}]}}"#,
            r#"{"type":"assistant","parent_tool_use_id":"t","message":{"content":[{"type":"text","text":"@"}]}}"#,
        ),
        (
            "codex",
            r#"{"type":"item.completed","item":{"type":"agent_message","text":"@"}}"#,
            r#"{"type":"item.completed","item":{"type":"reasoning","text":"@"}}"#,
        ),
        ("opencode", r#"{"type":"text","part":{"text":"@"}}"#, r#"{"type":"reasoning","part":{"text":"@"}}"#),
        (
            "gemini",
            r#"{"type":"message","role":"assistant","content":"@"}"#,
            r#"{"type":"message","role":"user","content":"@"}"#,
        ),
        (
            "copilot",
            r#"{"type":"assistant.message","data":{"content":"@"}}"#,
            r#"{"type":"user.message","data":{"content":"@"}}"#,
        ),
        (
            "pi",
            r#"{"type":"message_end","message":{"role":"assistant","content":"@"}}"#,
            r#"{"type":"message_end","message":{"role":"user","content":"@"}}"#,
        ),
        ("stream-json", r#"{"type":"assistant","text":"@"}"#, r#"{"type":"user","text":"@"}"#),
    ] {
        let failed = "<<<RALPHEX:FAILED>>>";
        let lines = [
            &said.replace('@', "<<<RALPHEX:REV"),
            &said.replace('@', "IEW_DONE>>>"),
            &quoted.replace('@', failed),
            failed,
        ];
        assert_eq!(Replay::new(kind, "").lines(&lines, 0).facts.signal, Some(Signal::ReviewDone), "{kind}");
    }
}

#[test]
fn a_cli_that_refuses_its_command_line_has_rejected_a_flag() {
    let help = "  --login  Sign in with an API key, or show the usage limit\n".repeat(200);
    for kind in ["claude", "codex", "opencode", "gemini", "copilot", "pi", "plain-stdout", "claude-wrapper"] {
        for complaint in [
            "error: unknown option '--verbose'",
            "\x1b[31merror:\x1b[0m unexpected argument '--json' found",
            "Unknown arguments: output-format, outputFormat",
            "agent: error: unrecognized arguments: --yes",
            "flag provided but not defined: -print",
            "error: option '--output-format <format>' argument 'stream-json' is invalid.",
        ] {
            let played = Replay::new(kind, "").lines(&["Updated to 9.0.0", complaint, &help], 2);
            assert_eq!(played.failed(), (ProviderRejected, Some(Cause::RejectedFlag)), "{kind}: {complaint}");
        }
    }
}

#[test]
fn a_complaint_about_a_flag_is_not_the_bindings_fault_when_a_tool_or_the_run_caused_it() {
    const COMPLAINT: &str = "error: unknown option '--frozen'";
    let claude = Replay::new("claude", "");
    let mut takes_prompt = Replay::new("plain-stdout", "args = ['{prompt}']");
    takes_prompt.request.prompt = "--frozen".into();
    let after_work =
        [(OutputStream::Stdout, b"Building.\n".as_slice()), (OutputStream::Shared, COMPLAINT.as_bytes())];
    for played in [
        claude.lines(&[r#"{"type":"system","subtype":"init"}"#, COMPLAINT], 1),
        Replay::new("plain-stdout", "").play(&after_work, ExitStatus::Exited(1)),
        takes_prompt.lines(&[COMPLAINT], 1),
        claude.lines(&["error: invalid value 'huge' for '--effort <EFFORT>'"], 2),
    ] {
        assert_eq!(played.failed(), (ProviderRejected, Some(Cause::InvalidRequest)));
    }
    let warned = claude.lines(&["warning: unknown option 'theme' in settings", "Not logged in"], 1);
    assert_eq!(warned.failed(), (ProviderRejected, Some(Cause::Authentication)));
}

#[test]
fn copilots_failed_request_gives_the_cause_that_its_last_error_leaves_out() {
    let call = |code: &str| {
        let data =
            json!({"source": "top_level", "statusCode": 400, "errorCode": code, "errorMessage": "No."});
        json!({"type": "model.call_failure", "data": data}).to_string()
    };
    let error = |message: &str| {
        json!({"type": "session.error", "data": {"errorType": "query", "message": message}}).to_string()
    };
    let cause = |lines: &[&str]| {
        let lines = [lines, &[r#"{"type":"result","exitCode":1}"#]].concat();
        Replay::new("copilot", "").lines(&lines, 1).failed().1
    };
    let (too_long, vague) = (error("The provider rejected the prompt as too long."), error("It failed."));
    let overflow = call("context_length_exceeded");

    for lines in [&[&*overflow, &too_long][..], &[&overflow, &vague], &[&overflow], &[&too_long]] {
        assert_eq!(cause(lines), Some(Cause::ContextWindow), "{lines:?}");
    }
    assert_eq!(cause(&[&call("insufficient_quota"), &vague]), Some(Cause::Quota));
    assert_eq!(cause(&[&call("model_not_found"), &vague]), Some(Cause::ModelAccess));
    let recovered = r#"{"type":"assistant.message","data":{"content":"Compacted."}}"#;
    assert_eq!(cause(&[&overflow, recovered, &vague]), Some(Cause::Generic));
}
