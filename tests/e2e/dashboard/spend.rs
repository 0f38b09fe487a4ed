//! Spend and budgets on the page, against what the command line says.

use serde_json::json;

use super::browser::Browser;
use super::{HOLD, Site, start, submit};
use crate::steering::claude;
use crate::support::{Fleet, REMUDA, Sandbox, Vendor, beside_stub, loopback_address};

/// Gives each later controller a clock that starts at the time in the file `time`.
fn fake_the_controllers_clock(sandbox: &mut Sandbox, time: &str) {
    let script = format!(
        r#"[ "$1" != controller ] || export LD_PRELOAD="$(echo /usr/lib/*/faketime/libfaketime.so.1)" \
            FAKETIME="@$(cat $SANDBOX/time)" FAKETIME_DONT_FAKE_MONOTONIC=1 TZ=UTC
        exec {REMUDA} "$@""#
    );
    sandbox.use_binary(sandbox.script("remuda", &script));
    sandbox.write("time", time);
}

fn flat_agent(sandbox: &Sandbox, script: &str, dollars: f64) {
    sandbox.agent("agent", script);
    sandbox.configure(&format!("flat_usd = {dollars}"));
}

/// A line of the stand-in for Claude that reports so many output tokens of a model.
fn uses(model: &str, tokens: u64) -> String {
    let message = json!({"id": model, "model": model, "usage": {"output_tokens": tokens}, "content": []});
    format!(r#"frame '"type":"assistant","message":{message}'"#)
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_cap_that_holds_a_run_is_reached_and_only_an_administrator_can_raise_it() {
    let site = Site::start_secure(|sandbox| {
        flat_agent(sandbox, "echo done", 0.4);
        sandbox.configure("[[budgets]]\nproject = 'default'\nprovider = 'agent'\nusd = 0.75");
    });
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let run = submit(sandbox, "# Nightly\n\n1. one\n2. two\n", &[]);
    sandbox.run(&["watch", &run]).exits(3);
    sandbox.run(&["budget", "list"]).says("(reached)");
    site.open("spend");

    for role in ["viewer", "submitter"] {
        site.sign_in(role, &[]);
        browser.wait_for_text("td .badge.bad", "reached");
        browser.wait_for_text("td", "project default, provider agent");
        browser.wait_for_text("td", "$0.40 of $0.75 spent");
        browser.wait_for_text("td", "Waiting: Nightly. An administrator can raise the cap.");
        assert_eq!((browser.actions().len(), browser.texts(".meter .good").len()), (0, 0));
        let raise =
            json!({"scope": {"project": "default", "provider": "agent"}, "limit": {"usdMicros": "9000000"}});
        assert!(browser.refusal_of("SetBudget", raise).contains("role"));
    }

    site.sign_in("admin", &[]);
    browser.click("nav a[href='#/needs']");
    browser.press("Raise: the cap on project default, provider agent");
    browser.wait_until(
        "(field => field.min === '0.8' && field.value === '0.8')(document.querySelector('[name=usd]'))",
    );
    browser.fill("dialog [name=usd]", "1.10");
    browser.confirm();
    browser.wait_for_text("main", "Nothing needs you");
    sandbox.run(&["watch", &run]).exits(0);
    sandbox.run(&["budget", "list"]).says("$1.10");
    assert_eq!(sandbox.json(&["budget", "list", "--run", "last"])["ledger"].as_array().unwrap().len(), 2);

    // Raising the dollars must not lift a cap on tokens.
    sandbox.run(&["budget", "set", "--usd", "5", "--tokens", "9000000", "--period", "total"]).exits(0);
    site.open("spend");
    browser.press("Raise: the cap on the whole fleet");
    browser.fill("dialog [name=usd]", "6");
    browser.confirm();
    sandbox.run(&["budget", "list"]).says("$6.00, 9000000 tokens");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn spend_and_reservations_show_during_a_turn_and_totals_are_those_of_the_command_line() {
    let site = Site::start(|sandbox| {
        let (priced, unpriced) = (uses("claude-haiku-4-5", 1_040_000), uses("home-made", 7));
        claude(
            sandbox,
            &format!("if heard priced; then hold; {priced}; sleep 999; fi; {unpriced}; reply ok"),
        );
        flat_agent(sandbox, "echo done", 1.5);
    });
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    sandbox.run(&["step", "x", "--provider", "agent", "--project", "red"]).exits(0);
    site.open("spend");
    browser.wait_for_text(".legend", "agent");
    let colour = || browser.script("return document.querySelector('.legend').className", json!([]));
    let first_colour = colour();

    let metered = start(sandbox, &["step", "priced", "--budget", "100"]);
    browser.wait_for_text(".standing", " reserved");
    sandbox.write("go", "");
    browser.wait_for_text(".standing", "$5.20 of $100.00 spent");
    browser.wait_for_text("[data-key=Model] [data-key=claude-haiku-4-5]", "$5.20none1.04M tokens");
    browser.wait_for_text("[data-label='Kind of cap']", "estimated for claude");
    sandbox.run(&["cancel", &metered]).exits(0);

    let unpriced = sandbox.json(&["step", "x"])["run_id"].as_str().unwrap().to_owned();
    browser.wait_for_text("[data-key=home-made] [data-label=Cost]", "unknown");
    let printed = sandbox.run(&["budget", "list"]).stdout;
    for (heading, name, amount) in
        [("Provider", "agent", "$1.50"), ("Project", "red", "$1.50"), ("Model", "claude-haiku-4-5", "$5.20")]
    {
        assert_eq!(
            browser.text(&format!("[data-key={heading}] [data-key={name}] [data-label=Cost]")),
            amount
        );
        assert!(printed.lines().any(|line| line.contains(name) && line.contains(amount)), "{printed}");
    }
    assert!(browser.text(".tile strong").ends_with("+ unknown"));
    assert_eq!(colour(), first_colour);

    site.open(&format!("runs/{unpriced}/1"));
    browser.wait_for_text(".attempt", "cost unknown");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn what_a_lost_turn_is_charged_is_marked_as_an_estimate() {
    let mut site = Site::launch(|sandbox| flat_agent(sandbox, HOLD, 1.5), Fleet::start, &["--lease", "3s"])
        .with_node("a");
    let run = submit(&site.sandbox, "# Plan\n\n- work\n", &[]);
    site.sandbox.wait_for_lines("held", 1);
    site.fleet.nodes[0].kill();
    site.open(&format!("runs/{run}"));
    site.browser.wait_for_text(".tile strong", "$1.50 ($1.50 estimated)");
    site.open("spend");
    site.browser.wait_for_text("[data-key=agent] [data-label='Of it estimated']", "$1.50");
}

#[test]
#[ignore = "needs Chromium, chromedriver and libfaketime"]
fn a_budgets_history_counts_every_project_and_the_whole_of_a_month_that_began_before_it() {
    let mut site = Site::start_secure(|sandbox| {
        fake_the_controllers_clock(sandbox, "2026-01-02 12:00:00");
        flat_agent(sandbox, "echo done", 1.5);
        sandbox.configure("[[budgets]]\nusd = 20\nperiod = 'month'");
    });
    let spend = |sandbox: &Sandbox, project| {
        sandbox.run(&["step", "x", "--provider", "agent", "--project", project]).exits(0)
    };
    spend(&site.sandbox, "red");
    spend(&site.sandbox, "blue");
    site.sandbox.write("time", "2026-02-15 12:00:00");
    site.fleet.restart_controller(&site.sandbox);
    spend(&site.sandbox, "blue");

    site.open("spend");
    site.sign_in("viewer", &["--projects", "red"]);
    site.browser.wait_for_text(".caller", "project red");
    site.browser.wait_for_text(".standing", "$1.50 of $20.00 spent");
    let days = site.browser.texts(".history title");
    let expected = ["Jan 16 · $3.00", "Jan 31 · $3.00", "Feb 1 · $0.00", "Feb 15 · $1.50"];
    assert_eq!([0, 15, 16, 30].map(|day| days[day].as_str()), expected);
    assert!(
        site.browser.text("main").contains("Nothing has been spent"),
        "the other project's totals are its own"
    );
}

#[test]
#[ignore = "needs Chromium, chromedriver and libfaketime"]
fn a_daily_budget_resets_at_midnight_before_the_readers_eyes() {
    let mut site = Site::start(|sandbox| {
        fake_the_controllers_clock(sandbox, "2026-03-04 21:01:00");
        flat_agent(sandbox, "echo done", 0.4);
        sandbox.configure("[[budgets]]\nusd = 0.75\nperiod = 'day'");
    });
    let run = submit(&site.sandbox, "# Nightly\n\n1. one\n2. two\n", &[]);
    site.open("spend");
    site.browser.wait_for_text("td", "Waiting: Nightly. Raise the cap to go on, or it resets in 2h 5");

    site.sandbox.write("time", "2026-03-04 23:59:52");
    site.fleet.restart_controller(&site.sandbox);
    site.browser.wait_for_text(".history title", "Mar 5 · $0.40");
    site.browser.wait_for_text(".history title", "Mar 4 · $0.40");
    site.browser.wait_for_text("[data-label=Resets]", "in 23h 5");
    site.browser.wait_until_gone(".badge.bad");
    site.browser.wait_until(
        "[...document.querySelectorAll('.tile strong')].map((tile) => tile.textContent).join() === '$0.40,$0.80,$0.80'",
    );
    site.sandbox.run(&["watch", &run]).exits(0);
}

#[test]
#[ignore = "needs the real CLIs, Chromium and chromedriver"]
fn a_real_clis_activity_and_spend_are_shown_while_it_works() {
    if !beside_stub() {
        return;
    }
    let (vendor, http) = (Vendor::open(json!({})), loopback_address());
    let mut sandbox = vendor.sandbox("");
    sandbox.configure("[node]\ntranscripts = true");
    let mut fleet = Fleet::start(&mut sandbox, &["--http", &http]);
    fleet.add_node(&sandbox, "a", &[]);
    let browser = Browser::start(&sandbox);
    let prompt = format!("[[run: echo red | tee colour]] [[run: {HOLD}]] [[say: It is red.]]");
    let run = start(&sandbox, &["step", &prompt, "--repo", ".", "--budget", "50"]);

    browser.open(&format!("http://{http}/#/runs/{run}/1"));
    browser.wait_for_text(".call", "Bash echo red | tee colour → red");
    browser.wait_for_text(".call .badge", "running");
    browser.wait_for_text(".line.added", "+red");
    browser.click("nav a[href='#/spend']");
    browser.wait_for_text("[data-label='Kind of cap']", "hard for claude");
    browser.wait_for_text("[data-key=claude]", "2 requests");

    sandbox.write("go", "");
    sandbox.run(&["watch", &run]).exits(0);
    let billed = vendor.bill().usd();
    browser.wait_for_text("[data-key=claude]", "3 requests");
    let shown: f64 = browser.text("[data-key=claude] [data-label=Cost]")[1..].parse().unwrap();
    assert!(billed > 0.001 && (shown - billed).abs() < 0.0001, "{shown} against {billed}");
    browser.back();
    browser.wait_for_text(".passage", "It is red.");
}
