//! Through the gateway, the ledger is the vendor's bill, however a turn goes.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{ASK_VENDOR, assert_equals_bill, attempts, charged, dollars};
use crate::support::{Bill, Sandbox, Vendor, beside_stub, each, of_steps, wait_until};

/// Saves the id of the ancestor that the turn's shim started.
const NAME_THE_CLI: &str = r#"
parent=$$
until [ "$(cat /proc/$parent/comm)" = turn-shim ]; do
    pid=$parent
    parent=$(sed 's/.*) . //; s/ .*//' /proc/$pid/stat)
done
echo $pid >$SANDBOX/cli"#;

/// Runs one step under a cap, and checks what it was charged against a new bill.
#[track_caller]
fn step(sandbox: &Sandbox, provider: &str, prompt: &str, more: &[&str]) -> (Value, Bill) {
    let vendor = Vendor::open(json!({ "rename": true }));
    let run = sandbox
        .json(&[&["step", prompt, "--provider", provider, "--budget", "30", "--hard-budget"], more].concat());
    let bill = vendor.bill();
    assert_equals_bill(dollars(&run, "cost_usd"), &bill, prompt);
    assert_eq!(dollars(&run, "estimated_usd"), 0.0, "{prompt}");
    (run, bill)
}

/// `subagent` is the prompt with which the CLI starts one, if it can.
fn is_charged_what_is_billed(provider: &str, subagent: Option<&str>) {
    if !beside_stub() {
        return;
    }
    let sandbox = Vendor::open(json!({})).sandbox("");
    let (first, bill) = step(&sandbox, provider, "[[run: seq 500]] [[say: first]]", &[]);
    assert_eq!((of_steps(&first, "output"), bill.count("cache_read")), (vec!["first".to_owned()], 1));

    let session = of_steps(&first, "session_id").concat();
    let (resumed, _) = step(&sandbox, provider, "[[say: second]]", &["--session", &session]);
    assert_eq!(of_steps(&resumed, "session_id"), [session]);

    if let Some(prompt) = subagent {
        assert!(step(&sandbox, provider, prompt, &[]).1.requests.len() >= 3, "no subagent ran");
    }
    is_charged_for_a_killed_turn(provider);
    is_charged_for_a_stream_that_the_cli_drops(provider);
    is_charged_no_less_for_a_stream_that_the_vendor_drops(&sandbox, provider);
}

fn is_charged_for_a_killed_turn(provider: &str) {
    let vendor = Vendor::open(json!({}));
    let sandbox = vendor.sandbox("");
    let mut run = sandbox.spawn(&[
        "step",
        "[[slow: 3]] [[say: a long answer]]",
        "--provider",
        provider,
        "--budget",
        "30",
    ]);
    wait_until("a request", || vendor.bill_so_far().in_flight > 0);
    run.signal(Signal::SIGINT);
    run.wait().exits(3);
    assert_equals_bill(charged(&sandbox), &vendor.bill(), "a killed turn");
}

/// The CLI alone is killed while a reply streams, so its connection closes under the gateway.
fn is_charged_for_a_stream_that_the_cli_drops(provider: &str) {
    let vendor = Vendor::open(json!({}));
    let sandbox = vendor.sandbox("");
    sandbox.script("name-the-cli", NAME_THE_CLI);
    let prompt = "[[run: $SANDBOX/bin/name-the-cli]] [[slow: 3]] [[say: a long answer]]";
    let mut run =
        sandbox.spawn(&["step", prompt, "--provider", provider, "--budget", "30", "--attempts", "1"]);
    let cli = sandbox.wait_for_lines("cli", 1)[0].parse().unwrap();
    wait_until("the second request", || vendor.bill_so_far().requests.len() == 2);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(cli), Signal::SIGKILL).unwrap();
    run.wait();
    assert_equals_bill(charged(&sandbox), &vendor.bill(), "a stream that the CLI drops");
}

/// Such a stream never says what it cost, so it is charged its reservation, marked as an estimate.
fn is_charged_no_less_for_a_stream_that_the_vendor_drops(sandbox: &Sandbox, provider: &str) {
    let vendor = Vendor::open(json!({}));
    let run = sandbox.json(&[
        "step",
        "[[drop]] [[times: 1]] [[say: again]]",
        "--provider",
        provider,
        "--budget",
        "30",
    ]);
    let bill = vendor.bill();
    let dropped = dollars(&bill.requests[0], "usd_micros") / 1e6;
    let metered = dollars(&run, "cost_usd") - dollars(&run, "estimated_usd");
    assert!(bill.count("abandoned") == 1 && dollars(&run, "cost_usd") >= bill.usd(), "{run:#} {bill:#?}");
    assert!((bill.usd() - dropped - 1e-5..=bill.usd()).contains(&metered), "{run:#} {bill:#?}");
}

#[test]
#[ignore = "needs the real CLIs"]
fn claude_is_charged_what_is_billed() {
    let subagent =
        r#"[[tool: Agent {"description":"d","prompt":"say ok","subagent_type":"general-purpose"}]]"#;
    is_charged_what_is_billed("claude", Some(subagent));
}

#[test]
#[ignore = "needs the real CLIs"]
fn codex_is_charged_what_is_billed() {
    let subagent = r#"[[tool: collaboration.spawn_agent {"task_name":"sub","message":"say ok","fork_turns":"none"}]]
        [[tool: collaboration.wait_agent {"timeout_ms":10000}]]"#;
    is_charged_what_is_billed("codex", Some(subagent));
}

#[test]
#[ignore = "needs the real CLIs"]
fn opencode_is_charged_what_is_billed() {
    let subagent = r#"[[tool: task {"description":"sub","prompt":"say ok","subagent_type":"general"}]]"#;
    is_charged_what_is_billed("opencode", Some(subagent));
}

#[test]
#[ignore = "needs the real CLIs"]
fn gemini_is_charged_what_is_billed() {
    let subagent = r#"[[tool: invoke_agent {"agent_name":"generalist",
        "prompt":"[[tool: complete_task {\"result\":{\"response\":\"ok\"}}]\u005d"}]]"#;
    is_charged_what_is_billed("gemini", Some(subagent));
}

#[test]
#[ignore = "needs the real CLIs"]
fn copilot_is_charged_what_is_billed() {
    let subagent = r#"[[tool: task {"name":"sub","description":"d","prompt":"say ok","agent_type":"general-purpose","mode":"sync"}]]"#;
    is_charged_what_is_billed("copilot", Some(subagent));
}

#[test]
#[ignore = "needs the real CLIs"]
fn pi_is_charged_what_is_billed() {
    is_charged_what_is_billed("pi", None);
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_hour_cache_searches_compaction_and_tiers_are_charged_as_billed() {
    if !beside_stub() {
        return;
    }
    let sandbox = Vendor::open(json!({})).sandbox("");
    let (_, bill) = step(&sandbox, "claude", "[[run: true]]", &["--env", "ENABLE_PROMPT_CACHING_1H=1"]);
    assert_eq!(bill.count("cache_write_1h"), 2);
    let compact = ["--env", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE=3"];
    assert_eq!(step(&sandbox, "claude", "[[run: seq 3000]] [[run: seq 3000]]", &compact).1.requests.len(), 4);
    for (provider, prompt, more) in [
        ("claude", r#"[[tool: WebSearch {"query":"news"}]]"#, &[][..]),
        ("gemini", r#"[[tool: google_web_search {"query":"news"}]]"#, &[]),
        ("codex", "[[search]]", &["--model", "gpt-5.4"]),
    ] {
        assert_eq!(step(&sandbox, provider, prompt, more).1.count("searches"), 1, "{provider}");
    }

    let fast = Vendor::open(json!({})).sandbox("args = ['-c', 'service_tier=\"fast\"']");
    let [usual, fast] =
        [&sandbox, &fast].map(|sandbox| step(sandbox, "codex", "[[output: 100]]", &[]).1.usd());
    assert!(fast > 1.9 * usual, "{fast} against {usual}");

    sandbox.script(
        "ask",
        &ASK_VENDOR.replace(r#"{\"model"#, r#"{\"speed\":\"fast\",\"inference_geo\":\"us\",\"model"#),
    );
    let (_, bill) = step(&sandbox, "claude", "[[run: ask]]", &[]);
    assert_eq!(bill.requests[1]["model"], "claude-opus-5-6");
}

#[test]
#[ignore = "needs the real CLIs"]
fn no_cli_passes_off_a_refusal_or_an_answer_that_was_cut_short_as_success() {
    if !beside_stub() {
        return;
    }
    // Each budget pays for one request with a limit below 30,000 tokens.
    for (provider, budget) in [
        ("claude", "0.35"),
        ("codex", "1"),
        ("opencode", "0.45"),
        ("gemini", "0.05"),
        ("copilot", "0.2"),
        ("pi", "0.3"),
    ] {
        for (budget, cut) in [("0.001", 0), (budget, 1)] {
            let vendor = Vendor::open(json!({}));
            let arguments =
                ["--json", "step", "[[output: 30000]]", "--provider", provider, "--budget", budget];
            let run = vendor.sandbox("").run(&arguments).exits(3).json();
            let bill = vendor.bill();
            assert_eq!((bill.requests.len(), bill.count("cut")), (cut, cut), "{provider}: {bill:#?}");
            assert_eq!(each(&attempts(&run), "failure_category"), ["spend_cap"], "{provider}: {run:#}");
            assert!(bill.usd() <= budget.parse().unwrap());
        }
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn with_no_cap_a_request_keeps_its_own_limit_or_none() {
    if !beside_stub() {
        return;
    }
    for (provider, limit) in [("claude", json!(128_000)), ("codex", Value::Null)] {
        let vendor = Vendor::open(json!({}));
        let run = vendor.sandbox("").json(&["step", "[[output: 70000]]", "--provider", provider]);
        let bill = vendor.bill();
        assert_eq!((&bill.requests[0]["limit"], bill.count("cut")), (&limit, 0));
        assert_equals_bill(dollars(&run, "cost_usd"), &bill, provider);
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_model_with_no_price_stops_a_turn_only_if_the_turn_cannot_do_without_it() {
    if !beside_stub() {
        return;
    }
    let vendor = Vendor::open(json!({}));
    let mut sandbox = vendor.sandbox("");
    sandbox.script("ask", &ASK_VENDOR.replace("claude-opus-5-6", "novel-9"));
    assert_eq!(step(&sandbox, "claude", "[[run: ask]]", &[]).1.requests.len(), 2);

    sandbox.set_env("ANTHROPIC_DEFAULT_SONNET_MODEL", "novel-9");
    sandbox.run(&["step", "hello", "--budget", "1"]).exits(3).says("model `novel-9`").says("[prices]");
    assert_eq!(vendor.bill().requests.len(), 2);
}
