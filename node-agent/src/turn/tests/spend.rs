//! Metering, prices and the allowance.

use std::sync::Arc;

use remuda_common::failure::Category::{Canceled, SpendCap};
use remuda_common::failure::Cause;
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, CostBasis, Price, Usage};
use tokio::sync::watch;

use super::DONE;
use super::replay::Replay;
use crate::testing::{Rig, state_of, until};
use crate::turn::{Control, TurnRequest};

/// Shell functions that print Claude's frames. Each request is 1000 tokens and, from the table, $0.002.
const CLAUDE: &str = r#"echo $$ >pid
    reply() { echo '{"type":"assistant","message":{"id":"m'$1'","model":"'${3:-claude-sonnet-5}'","usage":{"input_tokens":1000},"content":['$2']}}'; }
    tool() { reply $1 '{"type":"tool_use","id":"t'$1'","name":"'${2:-Bash}'"}'; }
    result() { echo '{"type":"user","message":{"content":[{"tool_use_id":"t'$1'"}]}}'; }
    wait_for() { until [ -e $1 ]; do sleep 0.01; done; }"#;
const REQUEST: Amount = Amount { usd: Usd::from_micros(2000), tokens: 1000 };

fn claude(script: &str, more: &str) -> Rig {
    Rig::script("claude", &format!("{CLAUDE}\n{script}"), more)
}

fn dollars_for(requests: u64) -> Cap {
    Cap { usd: Some(REQUEST.usd.times(requests)), tokens: None }
}

fn allowed(cap: Cap) -> (watch::Sender<Cap>, Control) {
    let (grants, allowance) = watch::channel(cap);
    (grants, Control { allowance, ..Control::default() })
}

/// The usage of a turn that is cancelled once `script` has run.
async fn killed_after(script: &str) -> Usage {
    let rig = claude(&format!("{script}; echo >ready; sleep 999"), "");
    let control = Control::default();
    let cancel = async {
        rig.line_in("ready").await;
        control.scope.cancel();
    };
    let (report, ()) = tokio::join!(rig.steer(control.clone(), |_| {}), cancel);
    assert_eq!((report.failed().0, &report.usage), (Canceled, &*control.usage.borrow()));
    report.usage
}

#[tokio::test]
async fn a_killed_turn_is_charged_for_its_requests_and_for_one_in_flight() {
    let five = "for n in 1 2 3 4; do tool $n; result $n; done; tool 5";
    let in_tool = killed_after(five).await;
    assert_eq!((in_tool.charge(), in_tool.models[0].requests), (REQUEST.times(5), 5));
    let in_request = killed_after(&format!("{five}; result 5")).await;
    assert_eq!((in_request.tokens().total(), in_request.estimate), (5000, REQUEST));
}

#[tokio::test]
async fn tokens_are_priced_from_the_table_and_an_unpriced_model_cannot_run_under_a_dollar_cap() {
    let priced =
        claude(&format!("reply 1; echo '{DONE}'"), "").steer(allowed(dollars_for(9)).1, |_| {}).await;
    assert_eq!((priced.usage.charge(), priced.usage.models[0].basis), (REQUEST, CostBasis::ShippedPrice));

    let unpriced = |ending: &str| claude(&format!("reply 1 '' house-model; {ending}"), "");
    let report = unpriced("sleep 999").steer(allowed(dollars_for(9)).1, |_| {}).await;
    assert_eq!(report.failed(), (SpendCap, Some(Cause::UnpricedModel)));
    assert_eq!(report.usage.unpriced_model(), Some("house-model"));
    let in_tokens = allowed(Cap { usd: None, tokens: Some(9000) }).1;
    assert_eq!(unpriced(&format!("echo '{DONE}'")).steer(in_tokens, |_| {}).await.output(), "done");
}

#[tokio::test]
async fn a_cli_that_hangs_at_its_own_budget_is_ended() {
    let rig =
        claude(r#"echo '{"type":"result","subtype":"error_max_budget_usd","is_error":true}'; sleep 999"#, "");
    assert_eq!(rig.steer(allowed(dollars_for(9)).1, |_| {}).await.failed(), (SpendCap, None));
}

#[tokio::test]
async fn the_operators_price_beats_a_flat_charge_which_beats_the_clis_figure() {
    let script = format!("reply 1; echo '{}'", DONE.replace('}', r#","total_cost_usd":0.008}"#));
    let price = Price { input: Usd::from_micros(1_000_000), ..Price::default() };
    for (more, priced_as, micros, basis) in [
        ("", "other", 8000, CostBasis::Provider),
        ("flat_usd = 0.5", "other", 500_000, CostBasis::FlatCharge),
        ("flat_usd = 0.5", "claude-sonnet-5", 1000, CostBasis::OperatorPrice),
        ("", "sonnet", 1000, CostBasis::OperatorPrice),
    ] {
        let adjust = |request: &mut TurnRequest| {
            request.model = Some("sonnet".into());
            request.prices = Arc::new([(priced_as.into(), price.into())].into_iter().collect());
        };
        let usage = claude(&script, more).run(adjust).await.usage;
        assert_eq!((usage.charge().usd.micros(), usage.models[0].basis), (micros, basis));
    }
}

#[tokio::test]
async fn a_subscription_that_turns_out_to_use_a_key_is_charged() {
    for (source, more, usd) in [
        ("none", "", Usd::ZERO),
        ("apiKeyHelper", "", REQUEST.usd),
        ("none", "env.ANTHROPIC_API_KEY = 'k'", REQUEST.usd),
    ] {
        let init = format!(r#"{{"type":"system","subtype":"init","apiKeySource":"{source}"}}"#);
        let rig = claude(
            &format!("echo '{init}'; reply 1; echo '{DONE}'"),
            &format!("subscription = true\n{more}"),
        );
        assert_eq!(rig.run(|_| {}).await.usage.charge(), Amount { usd, tokens: 1000 }, "{source} {more}");
    }
}

#[tokio::test]
async fn a_turn_goes_on_exactly_while_two_more_requests_fit() {
    let rig = claude(&format!("tool 1; tool 2; tool 3; sleep 0.3; echo '{DONE}'"), "");
    assert_eq!(rig.steer(allowed(dollars_for(5)).1, |_| {}).await.output(), "done");

    let rig = claude("tool 1; tool 2; tool 3; sleep 999", "");
    let short = Cap { usd: Some(REQUEST.usd.times(5) - Usd::from_micros(1)), tokens: None };
    let expects_more = |request: &mut TurnRequest| request.request_estimate = REQUEST.times(2);
    let (by_own, by_estimate) =
        tokio::join!(rig.steer(allowed(short).1, |_| {}), rig.steer(allowed(dollars_for(6)).1, expects_more));
    assert_eq!([by_own.failed(), by_estimate.failed()], [(SpendCap, None); 2]);
    assert_eq!(by_own.usage.charge(), REQUEST.times(3));
}

#[tokio::test]
async fn a_turn_that_is_short_is_frozen_until_a_grant_arrives() {
    // It forks nothing: a shell whose child is stopped before exec does not itself show as stopped.
    let rig = claude(&format!("tool 1; until [ -e go ]; do :; done; echo '{DONE}'"), "");
    let (grants, control) = allowed(dollars_for(2));
    let grant = async {
        let pid = rig.line_in("pid").await;
        until(|| state_of(&pid) == Some('T') && control.usage.borrow().charge() == REQUEST).await;
        assert_eq!(control.progress.borrow().needed, REQUEST.times(3));
        grants.send_replace(dollars_for(3));
        rig.write("go", "");
    };
    let (report, ()) = tokio::join!(rig.steer(control.clone(), |_| {}), grant);
    assert_eq!(report.output(), "done");
}

#[tokio::test]
async fn a_lowered_allowance_is_applied_without_waiting_for_a_request() {
    let rig = claude("tool 1; sleep 999", "");
    let (grants, control) = allowed(dollars_for(9));
    let lower = async {
        until(|| control.usage.borrow().charge() == REQUEST).await;
        grants.send_replace(dollars_for(2));
    };
    let (report, ()) = tokio::join!(rig.steer(control.clone(), |_| {}), lower);
    assert_eq!(report.failed(), (SpendCap, None));
}

#[tokio::test]
async fn subagents_hold_back_their_own_requests_and_are_metered_from_their_files() {
    let script = r#"echo '{"type":"system","subtype":"init","session_id":"s"}'; tool 1 Agent
        mkdir -p ~/.claude/projects/p/s/subagents; { reply 2; reply 2; } >~/.claude/projects/p/s/subagents/a.jsonl; sleep 999"#;
    // Enough for one stream after both requests, and for two streams after the first only.
    let (_grants, control) = allowed(dollars_for(5));
    let report = claude(script, "").steer(control, |request| request.subagents = true).await;
    assert_eq!((report.failed(), report.usage.tokens().total()), ((SpendCap, None), 2000));
    assert_eq!(report.usage.estimate, REQUEST);
}

#[test]
fn subagents_that_were_not_asked_for_are_off_under_a_cap() {
    for (kind, off) in
        [("claude", "Agent,Task"), ("codex", "agents.enabled=false"), ("copilot", "--excluded-tools task")]
    {
        let mut replay = Replay::new(kind, "");
        assert!(!replay.command_line().contains(off), "{kind}");
        replay.capped = true;
        assert!(replay.command_line().contains(off), "{kind}");
    }
}

#[tokio::test]
async fn what_cannot_be_metered_cannot_run_under_a_cap() {
    let unmetered = (SpendCap, Some(Cause::Unmetered));
    let run = async |kind, script, more| {
        Rig::script(kind, script, more).steer(allowed(dollars_for(9)).1, |_| {}).await
    };
    assert_eq!(run("plain-stdout", "echo hi", "").await.failed(), unmetered);
    assert_eq!(run("plain-stdout", "echo hi", "flat_usd = 0.002").await.usage.charge().usd, REQUEST.usd);
    // A Codex whose state file is nowhere to be found.
    let calls =
        r#"for n in $(seq 99); do echo '{"type":"item.started","item":{"id":"'$n'"}}'; done; sleep 999"#;
    assert_eq!(run("codex", calls, "").await.failed(), unmetered);
}

#[tokio::test]
async fn every_run_of_a_retried_turn_is_charged() {
    let rig = claude("reply 1; exit 1", "max_retries = 2");
    assert_eq!(rig.run(|_| {}).await.usage.charge(), REQUEST.times(3));
}

#[test]
fn a_declarative_bindings_usage_is_counted_once() {
    let lines = [
        r#"{"id":1,"u":{"in":10,"hit":4}}"#,
        r#"{"id":1,"u":{"in":10,"hit":4}}"#,
        r#"{"id":2,"u":{"in":30,"hit":4}}"#,
    ];
    for (more, input, cache_read) in
        [("", 38, 12), ("request_id = '/id'", 32, 8), ("cumulative = true", 26, 4)]
    {
        let fields = "input_tokens = '/u/in'\ncache_read_tokens = '/u/hit'\ninput_includes_cached = true";
        let tokens = Replay::new("plain-stdout", &format!("[it.usage]\n{fields}\n{more}"))
            .lines(&lines, 0)
            .usage
            .tokens();
        assert_eq!((tokens.input, tokens.cache_read), (input, cache_read), "{more}");
    }
}

#[test]
fn a_flood_of_models_is_bounded_and_all_counted() {
    let lines: Vec<_> = (0..2000).map(|n| format!(r#"{{"id":{n},"model":"m{n}","n":1}}"#)).collect();
    let replay =
        Replay::new("plain-stdout", "usage = { input_tokens = '/n', model = '/model', request_id = '/id' }");
    let usage = replay.lines(&lines.iter().map(String::as_str).collect::<Vec<_>>(), 0).usage;
    assert_eq!((usage.models.len(), usage.tokens().input), (Usage::MAX_MODELS, 2000));
}
