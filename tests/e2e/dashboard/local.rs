//! The dashboard of a local run.

use serde_json::Value;

use super::browser::Browser;
use crate::support::{Sandbox, Terminal, loopback_address};

fn run_with_dashboard(sandbox: &Sandbox, browser: &Browser) -> Terminal {
    let arguments =
        ["run", "plan.md", "--provider", "agent", "--attempts", "1", "--http", &loopback_address()];
    let mut terminal = Terminal::open(sandbox, &arguments);
    browser.open(terminal.expect("Dashboard: ").rest_of_line().trim());
    terminal
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn on_a_terminal_the_page_outlasts_an_approval_and_a_failure_and_what_is_done_there_runs() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "echo work >work; echo done");
    sandbox.write("repo/plan.md", "# Plan\n\n1. Publish `accept: test -e $SANDBOX/mended` [approval]\n");
    sandbox.commit_all();
    let browser = Browser::start(&sandbox);
    let mut terminal = run_with_dashboard(&sandbox, &browser);

    browser.click("td a");
    browser.press("Approve");
    browser.confirm();
    terminal.expect("The dashboard stays up");
    sandbox.write("mended", "");
    browser.press("Retry");
    browser.confirm();
    assert_eq!(terminal.exit_code(), Some(0));
    assert_eq!(sandbox.git(&["show", "remuda/plan:work"]), "work");
    browser.wait_for_text("#outage", "The command that served this page has ended");
    assert_eq!(browser.errors(), [Value::Null; 0]);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn ctrl_c_ends_the_wait_with_the_runs_own_exit_code_and_with_no_terminal_there_is_no_wait() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    let browser = Browser::start(&sandbox);
    for (step, state, code) in [("Publish [approval]", "paused", 3), ("Try `accept: false`", "failed", 1)] {
        sandbox.write("repo/plan.md", &format!("# Plan\n\n1. {step}\n"));
        sandbox.commit_all();
        let mut terminal = run_with_dashboard(&sandbox, &browser);
        browser.wait_for_text("td .badge", state);
        terminal.expect(if code == 1 { "Ctrl-C ends it" } else { "waits for approval" }).interrupt();
        assert_eq!(terminal.exit_code(), Some(code));
        sandbox
            .run(&["run", "plan.md", "--provider", "agent", "--attempts", "1", "--http", &loopback_address()])
            .exits(code);
    }
}
