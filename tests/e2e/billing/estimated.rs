//! Without the gateway, usage is read from what each CLI reports.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{assert_equals_bill, charged, dollars, finding, write_plan};
use crate::support::{Bill, Sandbox, Vendor, beside_stub};

const NO_GATEWAY: &str = "gateway = false";
const GROWING: &str = "[[loop: seq 1500]]";

/// Runs a plan until `budget` stops it. The bill must be within that, and the ledger no less than the bill.
fn stays_within(budget: &str, settings: Value, steps: usize, prompt: &str, more: &[&str]) -> Bill {
    let vendor = Vendor::open(settings);
    let sandbox = vendor.sandbox(NO_GATEWAY);
    write_plan(&sandbox, steps, prompt);
    let run =
        sandbox.run(&[&["--json", "run", "plan.md", "--budget", budget], more].concat()).exits(3).json();
    let bill = vendor.bill();
    let (billed, charged) = (bill.usd(), dollars(&run, "cost_usd"));
    println!("{prompt} {more:?}: of ${budget}, ${billed} billed and ${charged} charged");
    assert!(billed <= budget.parse().unwrap() && charged > 0.9 * billed, "{bill:#?}");
    bill
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_the_hour_cache_and_with_every_cache_lapsing_late() {
    if !beside_stub() {
        return;
    }
    let hour = ["--env", "ENABLE_PROMPT_CACHING_1H=1"];
    assert!(stays_within("1", json!({}), 2, GROWING, &hour).count("cache_write_1h") > 5);
    let steady = stays_within("2", json!({}), 4, GROWING, &[]).requests.len();
    let lapsed = stays_within("2", json!({ "lapse_after": steady * 3 / 4 }), 4, GROWING, &[]);
    assert!(
        lapsed.requests.iter().skip(steady * 3 / 4).any(|request| request["cache_read"] == 0),
        "{lapsed:#?}"
    );
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_requests_that_show_only_in_the_totals() {
    if !beside_stub() {
        return;
    }
    let search = r#"[[loop-tool: WebSearch {"query":"news {n}"}]]"#;
    assert!(stays_within("1", json!({}), 1, search, &[]).count("searches") > 3);
    let search = r#"[[loop-tool: google_web_search {"query":"news {n}"}]]"#;
    assert!(stays_within("0.5", json!({}), 1, search, &["--provider", "gemini"]).count("searches") > 3);
    stays_within("1", json!({}), 1, "[[loop: seq 1000]]", &["--env", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE=3"]);
}

#[test]
#[ignore = "needs the real CLIs"]
fn claude_is_interrupted_for_its_totals_when_it_is_stopped_after_a_search() {
    if !beside_stub() {
        return;
    }
    let vendor = Vendor::open(json!({}));
    let sandbox = vendor.sandbox(NO_GATEWAY);
    let prompt = r#"[[tool: WebSearch {"query":"news"}]] [[run: echo >$SANDBOX/ran; sleep 600]]"#;
    let mut run = sandbox.spawn(&["step", prompt]);
    sandbox.wait_for_lines("ran", 1);
    run.signal(Signal::SIGINT);
    run.wait().exits(3);
    assert_equals_bill(charged(&sandbox), &vendor.bill(), prompt);
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_renamed_model_is_charged_once_and_a_fast_tier_in_full() {
    if !beside_stub() {
        return;
    }
    let is_charged_what_is_billed = |sandbox: &Sandbox, arguments: &[&str]| {
        let vendor = Vendor::open(json!({ "rename": true }));
        let run = sandbox.json(&[&["step", "[[run: true]]"], arguments].concat());
        assert_equals_bill(dollars(&run, "cost_usd"), &vendor.bill(), &arguments.join(" "));
    };
    let sandbox = Vendor::open(json!({})).sandbox(NO_GATEWAY);
    is_charged_what_is_billed(&sandbox, &["--model", "claude-haiku-4-5"]);
    is_charged_what_is_billed(&sandbox, &["--provider", "gemini"]);

    // With a price of the operator's, Claude's own figure is not used.
    sandbox.configure("[prices.sonnet]\ninput = 2\noutput = 10\ncache_read = 0.1");
    is_charged_what_is_billed(&sandbox, &[]);
    is_charged_what_is_billed(&sandbox, &["--env", "ENABLE_PROMPT_CACHING_1H=1"]);

    let fast = Vendor::open(json!({})).sandbox("gateway = false\nargs = ['-c', 'service_tier=\"fast\"']");
    is_charged_what_is_billed(&fast, &["--provider", "codex"]);
}

#[test]
#[ignore = "needs the real CLIs"]
fn doctor_agrees_with_codex_on_which_key_signs_it_in() {
    if !beside_stub() {
        return;
    }
    for (variable, health) in [("OPENAI_API_KEY", "problem"), ("CODEX_API_KEY", "ok")] {
        let mut sandbox = Sandbox::new();
        sandbox.set_env("CODEX_HOME", sandbox.path("home").to_str().unwrap());
        sandbox.set_env(variable, "key");
        sandbox.configure(&format!("[bindings.codex]\npass_env = ['{variable}']"));
        let report = sandbox.run(&["--json", "doctor"]).json();
        assert_eq!(finding(&report, "codex", "signed_in")["health"], health, "{report:#}");
    }
}
