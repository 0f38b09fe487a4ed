//! What an operator reads in logs and lists, and waits for.

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{GATED, fleet_of_one, id_of, start_step, wait_for_state};
use crate::support::{Fleet, Sandbox, wait_for, wait_until};

fn logged(log: &str, message: &str) -> Option<Value> {
    log.lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find(|line| line["message"] == message)
}

#[test]
fn log_lines_about_work_name_its_run_step_and_project_and_the_controller_logs_what_it_decides() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "echo zebra; exit 1");
    let mut fleet = Fleet::start(&mut sandbox, &["--log-format", "json"]);
    fleet.add_node(&sandbox, "a", &["--log-format", "json"]);

    let step = ["--json", "step", "zebra", "--provider", "agent", "--attempts", "1", "--project", "web"];
    let run = id_of(&sandbox.run(&step).exits(1).json());

    let ended = wait_for("the node's line", || logged(&fleet.nodes[0].stderr(), "the attempt ended"));
    let failed = wait_for("the controller's line", || logged(&fleet.controller.stderr(), "step.failed"));
    let started = logged(&fleet.controller.stderr(), "step.started").unwrap();
    for names in [&ended["span"], &failed, &started] {
        assert_eq!([&names["run_id"], &names["step_id"], &names["project"]], [&*run, "1", "web"], "{names}");
    }
    assert_eq!([&started["node"], &failed["failure"]], ["a", "provider_runtime"]);
    assert!(!(fleet.controller.stderr() + &fleet.nodes[0].stderr()).contains("zebra"));
}

#[test]
fn drain_can_wait_until_the_node_runs_nothing() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    let _fleet = fleet_of_one(&mut sandbox, "2");
    let run = start_step(&sandbox, "work", &[]);
    sandbox.wait_for_lines("started", 1);

    let mut drain = sandbox.spawn(&["--json", "nodes", "drain", "a", "--wait"]);
    wait_until("the wait", || drain.stderr().contains("attempts left: 1"));
    assert!(!drain.has_ended());
    sandbox.write("go/all", "");

    assert_eq!(drain.wait().exits(0).json()["nodes"][0]["running"], 0);
    assert_eq!(sandbox.json(&["status", &run])["state"], "succeeded");
}

#[test]
fn a_run_on_a_url_that_no_node_allows_pauses_and_goes_on_when_one_does() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    let mut fleet = fleet_of_one(&mut sandbox, "1");
    let url = sandbox.expand("file://$SANDBOX/repo");

    let run = start_step(&sandbox, "x", &["--repo", &url]);
    sandbox.run(&["watch", &run]).exits(3).says("[node] repositories");

    sandbox.configure(&format!("[node]\nrepositories = [{url:?}]"));
    fleet.add_node(&sandbox, "b", &[]);
    wait_for_state(&sandbox, &run, "succeeded");
}

#[test]
fn a_node_says_which_clis_have_no_login_until_they_have_one() {
    let mut sandbox = Sandbox::new();
    ["claude", "codex"].iter().for_each(|cli| drop(sandbox.script(cli, "exit 1")));
    sandbox.configure("[bindings.codex]\nenv.CODEX_API_KEY = 'key'");
    let _fleet = fleet_of_one(&mut sandbox, "1");

    let listed = sandbox.run(&["nodes"]).says("claude has no login or key");
    assert!(!listed.stdout.contains("codex has no login"), "{listed:?}");

    sandbox.write("home/.claude/.credentials.json", "{}");
    wait_until("the login", || !sandbox.run(&["nodes"]).stdout.contains("has no login"));
}

#[test]
fn status_says_when_the_local_run_that_holds_the_store_is_stopped() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    let mut step = sandbox.spawn(&["step", "work", "--provider", "agent"]);
    sandbox.wait_for_lines("started", 1);

    step.signal(Signal::SIGSTOP);
    let status = sandbox.run(&["status"]);
    step.signal(Signal::SIGCONT);

    status.exits(4).says("Ctrl-Z");
    sandbox.write("go/all", "");
    step.wait().exits(0);
}
