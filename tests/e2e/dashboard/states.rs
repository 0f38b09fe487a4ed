//! The page says what is so: of runs, attempts, nodes and its own connection.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{HOLD, Site, start, submit};
use crate::support::Fleet;

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_run_is_pausing_until_its_turn_ends_and_a_cancelled_attempt_has_not_failed() {
    let site = Site::start(|sandbox| sandbox.agent("agent", HOLD));
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let run = submit(sandbox, "# Plan\n\n1. one\n2. two\n", &[]);
    sandbox.wait_for_lines("held", 1);
    site.open(&format!("runs/{run}"));

    browser.press("Pause");
    browser.wait_for_text(".heading .badge", "pausing");
    sandbox.run(&["status", &run]).says("pausing");
    browser.press("Resume");
    browser.wait_for_text(".heading .badge", "running");

    browser.press("Cancel run");
    browser.confirm();
    browser.wait_for_text(".heading .badge", "cancelled");
    browser.wait_for_text(".tile", "0 failed · 1 cancelled");
    browser.click("td a");
    browser.wait_for_text(".attempt .badge", "cancelled");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn no_line_passes_behind_a_box_and_the_final_check_is_last() {
    let site = Site::start(|sandbox| sandbox.agent("agent", "echo done"));
    let step = |(id, after): (&str, &[&str])| {
        format!("- {id}\n  ```ralph-task\n  {}\n  ```\n", json!({"id": id, "after": after}))
    };
    let steps = [("A", &[][..]), ("B", &[]), ("C", &["A"]), ("D", &["A"]), ("E", &["B", "C"])].map(step);
    site.sandbox.write("repo/plan.md", &format!("# Plan\n\n{}", steps.concat()));
    site.sandbox.write("repo/.remuda.toml", "final_check = 'true'");
    site.sandbox.commit_all();
    site.open(&format!("runs/{}", start(&site.sandbox, &["run", "plan.md", "--provider", "agent"])));
    site.browser.wait_for_text(".box.good", "Final check");

    // Each line as the boxes that it touches, in order, going by what is really drawn.
    let script = "const boxes = [...document.querySelectorAll('.box')];
        const touched = (path) => {
            const names = [];
            for (let along = 0; along < path.getTotalLength() + 2; along += 2) {
                const { x, y } = path.getPointAtLength(along).matrixTransform(path.getScreenCTM());
                const isHit = ({ left, right, top, bottom }) => left - 1 < x && x < right + 1 && top < y && y < bottom;
                const hit = boxes.filter((box) => isHit(box.querySelector('rect').getBoundingClientRect()));
                names.push(...hit.map((box) => box.querySelector('title').textContent));
            }
            return [...new Set(names)].join(' > ');
        };
        return [...document.querySelectorAll('.edge')].map(touched).sort()";
    let expected = ["A > C", "A > D", "B > E", "C > E", "D > Final check", "E > Final check"];
    assert_eq!(site.browser.script(script, json!([])), json!(expected));
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_frozen_or_killed_controller_makes_the_page_stale_until_it_is_back() {
    let mut site = Site::start(|sandbox| sandbox.agent("agent", "echo done"));
    let run = submit(&site.sandbox, &format!("# Plan\n\n{}", "- step [approval]\n".repeat(60)), &[]);
    site.open(&format!("runs/{run}"));
    site.browser.wait_for_text("td", "step");
    site.browser.script("scrollTo(0, 2000)", json!([]));

    site.fleet.controller.signal(Signal::SIGSTOP);
    // Measured by the page's own timers, which keep their order however busy the machine is.
    let later = "return new Promise((done) => setTimeout(() => done(document.querySelector('#connection').textContent), 5000))";
    assert_eq!(site.browser.script(later, json!([])), "stale");
    assert!(site.browser.is_in_view("#outage") && site.browser.text("#outage").contains("does not answer"));
    site.fleet.controller.signal(Signal::SIGCONT);
    site.browser.wait_for_text("#connection", "live");

    site.fleet.controller.kill();
    assert_eq!(site.browser.script(later, json!([])), "stale");
    site.fleet.restart_controller(&site.sandbox);
    site.browser.wait_for_text("#connection", "live");
    site.browser.wait_until("!document.querySelector('#outage').textContent && scrollY === 2000");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn times_go_by_the_controllers_clock() {
    let site = Site::start(|sandbox| sandbox.agent("agent", HOLD));
    let five_minutes_slow = "const real = Date.now; Date.now = () => real() - 300_000";
    site.browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": five_minutes_slow}));
    site.open(&format!("runs/{}", submit(&site.sandbox, "# Plan\n\n- work\n", &[])));
    site.browser.wait_for_text(".tile", "started");
    let started = site.browser.text(".tile time");
    assert!(started == "just now" || started.ends_with(" ago"), "{started}");

    let in_a_while = "return Promise.all([import('./format.js'), import('./connection.js')])
        .then(([{ relative }, { now }]) => relative(new Date(now() + 178.5 * 60_000).toISOString()))";
    assert_eq!(site.browser.script(in_a_while, json!([])), "in 2h 58m");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_fleet_shows_what_each_node_runs_and_follows_nodes_that_stop_or_die() {
    let mut site = Site::launch(|sandbox| sandbox.agent("agent", HOLD), Fleet::start, &[]);
    let labels = ["zone=west", "arch=x86", "gpu=no", "disk=ssd"].map(|label| format!("--label={label}"));
    site.fleet.add_node(&site.sandbox, "a", &labels.each_ref().map(String::as_str));
    let run = submit(&site.sandbox, "# Plan\n\n- Paint the wall\n", &[]);
    site.open("fleet");
    site.browser.wait_for_text(&format!("td a[href='#/runs/{run}/0.0']"), "Paint the wall");
    site.browser.wait_for_text("td", &format!("version {}", env!("CARGO_PKG_VERSION")));
    site.browser.wait_for_text("[data-label=Isolation]", "subreaper");
    assert_eq!(site.browser.texts("td:first-child .chip"), ["arch=x86", "disk=ssd", "gpu=no", "zone=west"]);
    assert_eq!(site.browser.text("tr[data-key=agent] .badge"), "ready");

    site.sandbox.wait_for_lines("held", 1);
    site.fleet.nodes[0].signal(Signal::SIGTERM);
    site.browser.wait_for_text("tr[data-key=a]", "ends once its turns have");
    assert_eq!(site.browser.actions(), [""; 0]);

    site.fleet.nodes[0].kill();
    site.browser.wait_for_text("tr[data-key=a] .badge", "silent");
    site.browser.wait_for_text("tr[data-key=agent] .badge", "no node is ready");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn an_expired_login_needs_a_person_and_a_parked_account_can_be_resumed() {
    let site = Site::start(|sandbox| {
        for (name, status) in [("agent", 401), ("limited", 429)] {
            let result = |rest: &str| format!(r#"echo '{{"type": "result", {rest}}}'"#);
            let refusal = result(&format!(r#""is_error": true, "api_error_status": {status}"#));
            let script = format!(
                "if test -e $SANDBOX/{name}-mended; then {}; else {refusal}; fi",
                result(r#""subtype": "success", "result": "ok""#)
            );
            let binary = sandbox.script(name, &script);
            sandbox.configure(&format!("[bindings.{name}]\ntype = 'stream-json'\nbinary = {binary:?}"));
        }
    });
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let run = submit(sandbox, "# Nightly\n\n- work\n", &[]);
    site.open("fleet");
    browser.wait_for_text("td .failure", "agent is sidelined, and is tried again in 1");

    browser.click("nav a[href='#/needs']");
    browser.wait_for_text(".concern", "agent on node a");
    assert_eq!(browser.texts(".concern .badge"), ["login"]);
    browser.wait_for_text(".concern", "sign in on the node");
    sandbox.write("agent-mended", "");
    browser.press("Resume: run Nightly");
    browser.wait_for_text("main", "Nothing needs you");
    sandbox.run(&["watch", &run]).exits(0);

    start(sandbox, &["step", "hello", "--provider", "limited"]);
    site.open("fleet");
    browser.press("Resume: account limited");
    browser.confirm();
    assert!(site.events_of("account.resumed").iter().any(|event| event["subject"] == "limited"));
}
