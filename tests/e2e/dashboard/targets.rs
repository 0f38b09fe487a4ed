//! A control acts on what it was shown for, and only once.

use serde_json::json;

use super::browser::{ENTER, TAB};
use super::{HOLD, Site, button, start, status, submit};
use crate::steering::{ASK, claude, plan};
use crate::support::{Fleet, of_steps, wait_until};

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_click_that_lands_on_another_step_approves_nothing_until_that_step_is_named_and_confirmed() {
    let site = Site::start(|sandbox| sandbox.agent("agent", "echo done"));
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let run = submit(sandbox, "# Release\n\n- harmless [approval]\n- dangerous [approval]\n", &[]);
    site.open("needs");
    browser.wait_for_text(".concern", "dangerous");
    let aim = "window.aimedAt = document.querySelector(arguments[0]);
        const box = aimedAt.getBoundingClientRect(); return [box.x + 9, box.y + 9].map(Math.round)";
    let point = browser.script(aim, json!([button("Approve: step 0.0")]));

    sandbox.run(&["approve", &run, "0.0"]).exits(0);
    browser.wait_until("!aimedAt.isConnected && aimedAt.ariaLabel.includes('harmless')");
    browser.click_at(point[0].as_i64().unwrap(), point[1].as_i64().unwrap());
    browser.wait_for_text("dialog h2", "Approve: step 0.1, “dangerous”, of Release");
    assert_eq!(of_steps(&status(sandbox, &run), "state")[1], "awaiting_approval");

    browser.confirm();
    browser.wait_for_text("#notice", "Approved step 0.1, “dangerous”");
    sandbox.run(&["watch", &run]).exits(0);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_sign_off_or_an_answer_is_refused_once_the_step_has_moved_on() {
    let site = Site::start(|sandbox| {
        claude(
            sandbox,
            &format!("echo >>work; heard Write && reply ok; reply \"{ASK} Question $REMUDA_ATTEMPT?\""),
        );
        plan(sandbox, "- Write [sign-off]\n- Ask");
    });
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let run = start(sandbox, &["run", "plan.md", "--ask"]);
    sandbox.run(&["watch", &run]).exits(3);
    site.open("needs");

    for (name, step) in [("Sign off", "1"), ("Answer", "2")] {
        browser.press(name);
        sandbox.run(&["tell", &run, step, if step == "1" { "Write more" } else { "Blue" }]).exits(0);
        sandbox.run(&["watch", &run]).exits(3);
        browser.script("document.querySelector('dialog textarea')?.append('Red')", json!([]));
        browser.click("dialog button.primary");
        browser.wait_for_text("dialog [role=alert]", "has moved on since you looked at it");
        browser.click("dialog button[type=button]");
    }
    assert_eq!(of_steps(&status(sandbox, &run), "state"), ["awaiting_approval", "pending"]);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_focus_stays_with_its_node_when_another_joins_and_after_the_action() {
    let mut site = Site::launch(|_| (), Fleet::start, &[]).with_node("beta");
    site.open("fleet");
    site.browser.wait_until(&format!("document.querySelector({:?})", button("Drain: node beta")));
    site.browser.script("document.querySelector('[data-call=DrainNode]').focus()", json!([]));
    site.fleet.add_node(&site.sandbox, "alpha", &[]);
    let browser = &site.browser;
    browser.wait_for_text("td", "alpha");

    for key in [ENTER, TAB, ENTER] {
        browser.key(key);
    }
    browser.wait_for_text("tr[data-key=beta] .badge", "draining");
    assert_eq!(Fleet::state_of(&site.sandbox, "alpha").unwrap(), "ready");
    browser.wait_until("document.activeElement.closest('tr')?.dataset.key === 'beta'");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn two_quick_clicks_make_one_action() {
    let site = Site::start(|sandbox| sandbox.agent("agent", HOLD));
    let browser = &site.browser;
    // The page's own timers keep their order, however busy the machine is.
    let click_twice = |selector: &str| {
        browser.wait_until(&format!("document.querySelector({selector:?})"));
        let script = "const box = document.querySelector(arguments[0]).getBoundingClientRect();
            const click = () => document.elementFromPoint(box.right - 9, box.y + 9).click();
            click(); return new Promise((done) => setTimeout(() => done(click()), 290))";
        browser.script(script, json!([selector]));
    };
    let run = submit(&site.sandbox, "# Plan\n\n- work\n", &[]);
    site.open(&format!("runs/{run}"));
    click_twice(&button("Pause"));
    click_twice(&button("Resume"));
    browser.wait_for_text(".heading .badge", "running");

    site.open("fleet");
    click_twice(&button("Drain"));
    click_twice("dialog button.primary");
    browser.press("Resume: node a");
    click_twice("dialog button.primary");
    wait_until("the node", || Fleet::state_of(&site.sandbox, "a").unwrap() == "ready");
    for kind in ["run.pause_requested", "run.resume_requested", "node.drained", "node.resumed"] {
        assert_eq!(site.events_of(kind).len(), 1, "{kind}");
    }
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn with_the_controller_down_another_address_says_that_it_cannot_load() {
    let mut site = Site::start(|sandbox| sandbox.agent("agent", "echo done"));
    let [first, second] = ["First", "Second"]
        .map(|title| submit(&site.sandbox, &format!("# {title}\n\n- go [approval]\n"), &[]));
    site.open(&format!("runs/{first}"));
    site.browser.wait_for_text("main button", "Approve");

    site.fleet.controller.kill();
    site.browser.wait_for_text("main button[aria-disabled]", "Approve");
    for page in [
        format!("runs/{first}?q=go"),
        format!("runs/{first}/0.0"),
        "fleet".to_owned(),
        format!("runs/{second}"),
    ] {
        site.open(&page);
        site.browser.wait_for_text("main h1", "This page cannot load");
        assert_eq!(site.browser.actions(), [""; 0]);
    }
    site.fleet.restart_controller(&site.sandbox);
    site.browser.wait_for_text("main h1", "Second");

    for (page, message) in
        [("runs/missing".to_owned(), "There is no run"), (format!("runs/{first}/9"), "has no step \"9\"")]
    {
        site.open(&page);
        site.browser.wait_for_text("main", message);
        site.browser.wait_for_text("#connection", "live");
    }
}
