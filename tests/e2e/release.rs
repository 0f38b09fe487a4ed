//! Today's binary beside the last release's: it takes over what the release stored, and works with its peers.

use std::collections::BTreeSet;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::faults::{attempts, metered_agent, submit};
use crate::local::plan;
use crate::support::{
    Fleet, Postgres, REMUDA, Sandbox, each, is_alive, loopback_address, of_steps, wait_until,
};
use crate::web::{Received, Server};

/// Has several options, since they are part of what makes a second command the same run.
const RUN: [&str; 13] = [
    "run",
    "plan.md",
    "--provider",
    "shell",
    "--check",
    "test -f README.md",
    "--final-check",
    "test -s three",
    "--attempts",
    "2",
    "--budget",
    "5",
    "--json",
];

/// A turn that writes a line and then waits for `$SANDBOX/go`. A second line shows that the first was saved.
const WRITE_AND_WAIT: &str =
    "echo saved >> two; echo $$ >> $SANDBOX/pids; until [ -e $SANDBOX/go ]; do sleep 0.05; done";

fn release() -> PathBuf {
    std::env::var_os("REMUDA_TEST_RELEASE")
        .expect("REMUDA_TEST_RELEASE is what .ci/build-release printed")
        .into()
}

fn sandbox_with(binary: impl Into<PathBuf>) -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.use_binary(binary);
    sandbox.configure("[bindings.shell]");
    sandbox
}

/// Writes a plan of three steps in order, of which the second is given.
fn write_plan(sandbox: &Sandbox, title: &str, script: &str) {
    let steps = [
        ("one `accept: test -s one`", "echo one >> $SANDBOX/ran; echo 1 > one"),
        (title, script),
        ("three `accept-file: three`", "cat one two > three"),
    ];
    sandbox.write("repo/plan.md", &plan(&[("1.", &steps)]));
    sandbox.write("repo/.remuda.toml", "[workspace]\nsetup = ['mkdir -p built']\ncache = ['built']\n");
    sandbox.commit_all();
}

fn id_of(run: &Value) -> &str {
    run["run_id"].as_str().unwrap()
}

fn pause_for_approval(sandbox: &Sandbox) -> Value {
    write_plan(sandbox, "two [approval]", "echo 2 > two");
    let paused = sandbox.run(&RUN).exits(3).json();
    assert_eq!(of_steps(&paused, "state"), ["done", "awaiting_approval", "pending"]);
    paused
}

/// The same command must find the same run, and finish it without doing the first step again.
fn approve_and_finish(sandbox: &Sandbox, paused: &Value) {
    let joined = sandbox.run(&RUN).exits(3).json();
    assert_eq!(id_of(&joined), id_of(paused));
    assert_eq!(of_steps(&joined, "state"), of_steps(paused, "state"));

    sandbox.json(&["approve", id_of(paused), &of_steps(paused, "id")[1]]);
    let finished = sandbox.run(&RUN).exits(0).json();

    assert_eq!(id_of(&finished), id_of(paused));
    assert_eq!(of_steps(&finished, "verified"), ["true"; 3]);
    assert_eq!(sandbox.lines("ran"), ["one"]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:three"]), "1\n2");
}

#[test]
#[ignore = "needs the released binary"]
fn a_local_run_that_the_release_left_waiting_for_approval_is_joined_and_finished() {
    let mut sandbox = sandbox_with(release());
    let paused = pause_for_approval(&sandbox);

    sandbox.use_binary(REMUDA);
    approve_and_finish(&sandbox, &paused);

    assert_eq!(each(&sandbox.json(&["status"])["runs"], "run_id"), [id_of(&paused)]);
}

#[test]
#[ignore = "needs the released binary"]
fn a_local_run_that_the_release_finished_is_not_done_again() {
    let mut sandbox = sandbox_with(release());
    write_plan(&sandbox, "two", "echo 2 > two");
    let finished = sandbox.run(&RUN).exits(0).json();

    sandbox.use_binary(REMUDA);
    let again = sandbox.run(&RUN).exits(0).json();

    assert_eq!(id_of(&again), id_of(&finished));
    assert_eq!(sandbox.lines("ran"), ["one"]);
    assert_eq!(finished["head"], sandbox.git(&["rev-parse", "remuda/plan"]));
}

#[test]
#[ignore = "needs the released binary"]
fn a_local_turn_that_was_interrupted_under_the_release_goes_on_from_its_saved_work() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut sandbox = sandbox_with(release());
        write_plan(&sandbox, "two", WRITE_AND_WAIT);
        let mut interrupted = sandbox.spawn(&RUN);
        let turn = sandbox.wait_for_lines("pids", 1).remove(0);
        let ids = each(&sandbox.json(&["status"])["runs"], "run_id");
        interrupted.signal(signal);
        interrupted.wait();
        wait_until("the turn to end", || !is_alive(&turn));

        sandbox.use_binary(REMUDA);
        sandbox.write("go", "");
        let finished = sandbox.run(&RUN).exits(0).json();

        assert_eq!(ids, [id_of(&finished)], "{signal}");
        assert_eq!(each(&sandbox.json(&["status"])["runs"], "run_id"), ids, "{signal}");
        assert_eq!(sandbox.lines("ran"), ["one"], "{signal}");
        assert_eq!(sandbox.git(&["show", "remuda/plan:three"]), "1\nsaved\nsaved", "{signal}");
    }
}

fn is_held(received: &Received) -> bool {
    received.json()["data"]["metadata"]["held"] == "yes" && received.json()["type"] == "agent.invoked"
}

/// Events go out in order, so once the held one arrives, the controller has stored that the earlier ones did.
fn take_all_but_the_first_held(received: &Received, earlier: &[Received]) -> Option<u16> {
    (!is_held(received) || earlier.iter().any(is_held)).then_some(200)
}

/// The receiver has every lifecycle event, and only the one that it left unanswered came more than once.
fn assert_each_event_arrives_once(sandbox: &Sandbox, receiver: &Server) {
    let is_lifecycle = |event: &Value| event["agent_id"].is_string();
    let logged: Vec<_> = sandbox.events().into_iter().filter(is_lifecycle).collect();
    wait_until("the last event", || {
        receiver.received().iter().any(|received| Some(&received.json()["data"]) == logged.last())
    });
    let mut received = receiver.received();
    let tries: Vec<_> = received.iter().filter(|received| is_held(received)).collect();
    assert!(tries.len() >= 2, "the unanswered event was not sent again");
    assert!(tries.iter().all(|again| again.headers["webhook-id"] == tries[0].headers["webhook-id"]));
    received.dedup_by(|later, earlier| is_held(later) && is_held(earlier));
    let ids: BTreeSet<_> = received.iter().map(|received| &received.headers["webhook-id"]).collect();
    assert_eq!(ids.len(), received.len(), "an event was sent again: {received:#?}");
    let events = received.iter().map(|received| received.json()["data"].clone());
    assert_eq!(events.filter(is_lifecycle).collect::<Vec<_>>(), logged);
}

/// The release runs a fleet and is killed mid-turn. Today's binary then starts on the same store and folders.
fn upgrade_a_fleet(controller_arguments: &[&str]) {
    const KEYED_STEP: [&str; 6] = ["step", "hello", "--provider", "metered", "--key", "ticket-7"];
    let (mut sandbox, hook) = (sandbox_with(release()), loopback_address());
    metered_agent(&sandbox, "echo done");
    sandbox.configure(&format!("[[webhooks]]\nurl = \"http://{hook}/hook\""));
    let receiver = Server::start(&hook, take_all_but_the_first_held);
    let mut fleet = Fleet::start_secure(&mut sandbox, controller_arguments);
    fleet.add_node(&sandbox, "a", &[]);

    let [viewer, revoked] = ["kept", "revoked"].map(|name| {
        sandbox.run(&["token", "create", name, "--role", "viewer"]).exits(0).stdout.trim().to_owned()
    });
    sandbox.json(&["token", "revoke", "revoked"]);
    sandbox.json(&["budget", "set", "--provider", "metered", "--usd", "7"]);
    let keyed = sandbox.json(&KEYED_STEP);
    let paused = pause_for_approval(&sandbox);
    let interrupted = submit(
        &sandbox,
        &[
            "step",
            WRITE_AND_WAIT,
            "--provider",
            "shell",
            "--repo",
            ".",
            "--branch",
            "work",
            "--meta",
            "held=yes",
        ],
    );
    let turn = sandbox.wait_for_lines("pids", 1).remove(0);
    wait_until("the held event", || receiver.received().iter().any(is_held));
    fleet.controller.kill();
    fleet.nodes[0].kill();
    wait_until("the turn to end", || !is_alive(&turn));

    sandbox.use_binary(REMUDA);
    sandbox.write("go", "");
    fleet.restart_controller(&sandbox);
    fleet.add_node(&sandbox, "a", &[]);

    sandbox.json(&["watch", &interrupted]);
    assert_eq!(sandbox.git(&["show", "work:two"]), "saved\nsaved");
    approve_and_finish(&sandbox, &paused);
    assert_eq!(id_of(&sandbox.json(&KEYED_STEP)), id_of(&keyed));
    assert_eq!(sandbox.lines("billed").len(), 1);

    let runs = sandbox.json(&["status", "--token", &viewer]);
    assert_eq!(each(&runs["runs"], "state"), ["succeeded"; 3]);
    sandbox.run(&["status", "--token", &revoked]).exits(4);
    sandbox.run(&["budget", "set", "--usd", "1", "--token", &viewer]).exits(4);
    let budgets = sandbox.json(&["budget", "list"]);
    let budget = budgets["budgets"].as_array().unwrap().iter().find(|budget| budget["usd"] == 7.0);
    assert_eq!(budget.map(|budget| &budget["spent_usd"]), Some(&0.001.into()), "{budgets}");
    assert_each_event_arrives_once(&sandbox, &receiver);
}

#[test]
#[ignore = "needs the released binary"]
fn a_fleet_on_sqlite_keeps_its_runs_tokens_budget_and_webhook_through_an_upgrade() {
    upgrade_a_fleet(&[]);
}

#[test]
#[ignore = "needs the released binary and PostgreSQL"]
fn a_fleet_on_postgresql_keeps_its_runs_tokens_budget_and_webhook_through_an_upgrade() {
    let postgres = Postgres::start(&[]);
    upgrade_a_fleet(&["--database", &postgres.url]);
}

/// Runs parallel steps with every kind of check on today's controller, and then a step whose check fails.
fn run_on_todays_controller(client: PathBuf, node: PathBuf) {
    let mut sandbox = sandbox_with(REMUDA);
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    sandbox.use_binary(node);
    fleet.add_node(&sandbox, "a", &["--slots", "1"]);
    fleet.add_node(&sandbox, "b", &["--slots", "1"]);
    sandbox.use_binary(client);
    // Each waits for the other, so that both start from the base and must be merged.
    let meet = "echo >> $SANDBOX/met; until [ $(wc -l < $SANDBOX/met) -ge 2 ]; do sleep 0.05; done";
    let (one, two) = (format!("{meet}; echo 1 > one"), format!("{meet}; echo 2 > two"));
    let parallel = [("one `accept: test -s one`", one.as_str()), ("two `accept-file: two`", two.as_str())];
    sandbox.write("repo/plan.md", &plan(&[("-", &parallel), ("1.", &[("three", "cat one two > three")])]));

    let run = sandbox.run(&RUN).exits(0).json();

    assert_eq!(of_steps(&run, "verified"), ["true"; 3]);
    assert_eq!(attempts(&run, "failure_category"), ["null"; 3]);
    assert_eq!(BTreeSet::from_iter(attempts(&run, "node")), ["a", "b"].map(String::from).into());
    assert_eq!(sandbox.git(&["show", "remuda/plan:three"]), "1\n2");
    assert_eq!(sandbox.events().last().unwrap()["outcome"], "ok");

    sandbox.write(
        "repo/wrong.md",
        &plan(&[("-", &[("wrong `accept: echo want $((6 * 7)); false`", "touch x")])]),
    );
    let failed =
        sandbox.run(&["run", "wrong.md", "--provider", "shell", "--attempts", "1", "--json"]).exits(1).json();
    assert_eq!(attempts(&failed, "failure_category"), ["check_failed"]);
    sandbox.run(&["report", id_of(&failed)]).exits(0).says("want 42");
}

#[test]
#[ignore = "needs the released binary"]
fn todays_client_runs_a_plan_on_released_nodes() {
    run_on_todays_controller(REMUDA.into(), release());
}

#[test]
#[ignore = "needs the released binary"]
fn the_released_client_runs_a_plan_on_todays_nodes() {
    run_on_todays_controller(release(), REMUDA.into());
}

#[test]
#[ignore = "needs the released binary"]
fn the_released_client_runs_a_plan_on_released_nodes_through_todays_controller() {
    run_on_todays_controller(release(), release());
}

#[test]
#[ignore = "needs the released binary"]
fn two_plans_that_the_release_gave_one_branch_get_one_each_with_no_step_done_again() {
    let mut sandbox = sandbox_with(release());
    let run = |sandbox: &Sandbox, name: &str| {
        let script = format!("touch {name}.txt; echo {name} >> $SANDBOX/ran");
        sandbox.write(&format!("repo/{name}/tasks.md"), &plan(&[("-", &[(name, &script)])]));
        sandbox.json(&["run", &format!("{name}/tasks.md"), "--provider", "shell"])["branch"].clone()
    };
    assert_eq!(["login", "export"].map(|name| run(&sandbox, name)), ["remuda/tasks"; 2]);

    sandbox.use_binary(REMUDA);

    assert_eq!(["login", "export"].map(|name| run(&sandbox, name)), ["remuda/login-tasks", "remuda/tasks"]);
    assert_eq!(sandbox.lines("ran"), ["login", "export"]);
    assert_eq!(sandbox.git(&["show", "remuda/login-tasks:login.txt", "remuda/tasks:export.txt"]), "");
}

#[test]
#[ignore = "needs the released binary"]
fn todays_client_builds_on_an_earlier_run_of_the_released_controller() {
    let mut sandbox = sandbox_with(release());
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    sandbox.use_binary(REMUDA);
    write_plan(&sandbox, "two", "cp fix two");
    sandbox.run(&RUN).exits(1);

    sandbox.write("repo/fix", "2\n");
    sandbox.commit_all();
    sandbox.run(&RUN).exits(0);

    assert_eq!(sandbox.lines("ran"), ["one"]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:three"]), "1\n2");
}
