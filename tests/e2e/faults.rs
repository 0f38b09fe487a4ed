//! Crashes, partitions, drains and full disks, with real processes.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::local::plan;
use crate::support::{Fleet, Hosts, Sandbox, each, in_namespaces, is_alive, of_steps, tool, wait_until};

/// Defines `metered`, which bills a tenth of a cent and then runs `body`.
pub(crate) fn metered_agent(sandbox: &Sandbox, body: &str) {
    let bill = r#"echo $REMUDA_STEP_ID >> $SANDBOX/billed; echo '{"in": 100, "out": 10, "usd": 0.001}' >&2"#;
    sandbox.agent("metered", &format!("{bill}\n{body}"));
    sandbox.configure("first_request_usd = 0.002\nusage = { input_tokens = '/in', output_tokens = '/out', cost_usd = '/usd' }");
}

pub(crate) const WAIT: &str =
    "echo $$ >> $SANDBOX/pids; until [ -e $SANDBOX/go ]; do sleep 0.05; done; echo finished";

pub(crate) fn submit(sandbox: &Sandbox, arguments: &[&str]) -> String {
    sandbox.json(&[arguments, &["--detach"]].concat())["run_id"].as_str().unwrap().to_owned()
}

pub(crate) fn attempts(run: &Value, field: &str) -> Vec<String> {
    run["steps"].as_array().unwrap().iter().flat_map(|step| each(&step["attempts"], field)).collect()
}

fn wait_for_state(sandbox: &Sandbox, node: &str, state: &str) {
    wait_until(&format!("{node} to be {state}"), || Fleet::state_of(sandbox, node).as_deref() == Some(state));
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_turn_that_ends_while_its_node_is_cut_off_is_delivered_and_ran_once() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = Sandbox::new();
    metered_agent(&sandbox, &format!("seq 30000 | sort -R > work; {WAIT}"));
    let (hosts, _fleet) = Hosts::with_fleet(1, &mut sandbox, &[]);
    let _node = hosts.start_node(0, &sandbox, "1");
    let id = submit(&sandbox, &["step", "x", "--provider", "metered", "--repo", ".", "--branch", "work"]);
    let pid = sandbox.wait_for_lines("pids", 1).remove(0);

    hosts.cut(0);
    sandbox.write("go", "");
    wait_until("the turn to end", || !is_alive(&pid));
    wait_for_state(&sandbox, "h0", "silent");
    hosts.heal(0);

    assert_eq!(attempts(&sandbox.json(&["watch", &id]), "failure_category"), ["null"]);
    assert_eq!(sandbox.lines("billed").len(), 1);
    assert_eq!(sandbox.git(&["show", "work:work"]).lines().count(), 30_000);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_node_out_of_lease_ends_its_own_turn_and_its_spend_is_still_recorded() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = Sandbox::new();
    metered_agent(&sandbox, &format!("exec 9>> $SANDBOX/lock; flock -n 9 || touch $SANDBOX/twice; {WAIT}"));
    let (hosts, _fleet) = Hosts::with_fleet(2, &mut sandbox, &["--lease", "4s"]);
    let _first = hosts.start_node(0, &sandbox, "1");
    let id = submit(&sandbox, &["step", "x", "--provider", "metered", "--budget", "1", "--attempts", "1"]);
    sandbox.wait_for_lines("pids", 1);
    let _second = hosts.start_node(1, &sandbox, "1");

    hosts.cut(0);
    assert!(!is_alive(&sandbox.wait_for_lines("pids", 2)[0]) && !sandbox.path("twice").exists());
    sandbox.write("go", "");
    let run = sandbox.json(&["watch", &id]);
    assert_eq!(
        (attempts(&run, "node"), attempts(&run, "failure_category")),
        (vec!["h0".into(), "h1".into()], vec!["node_lost".into(), "null".into()])
    );
    let while_lost = run["cost_usd"].as_f64().unwrap();
    assert!(while_lost >= 0.005, "a lost attempt is charged its whole allowance: {run}");

    hosts.heal(0);
    wait_until("the late report", || {
        sandbox.json(&["status", &id])["cost_usd"].as_f64().unwrap() < while_lost
    });
    let run = sandbox.json(&["status", &id]);
    assert_eq!(attempts(&run, "failure_category"), ["node_lost", "null"]);
    assert_eq!(run["steps"][0]["attempts"][0]["usage"]["input_tokens"], 100);
}

#[test]
fn turns_carry_on_through_a_controller_that_is_killed_or_hands_over() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let mut sandbox = Sandbox::new();
        metered_agent(&sandbox, &format!("echo x > $REMUDA_STEP_ID; {WAIT}"));
        sandbox.write("repo/plan.md", &format!("# P\n{}", "- step\n".repeat(5)));
        let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
        fleet.add_node(&sandbox, "a", &["--slots", "2"]);
        let mut client = sandbox.spawn(&["run", "plan.md", "--provider", "metered", "--json"]);
        let pids = sandbox.wait_for_lines("pids", 2);

        fleet.controller.signal(signal);
        assert_eq!(fleet.controller.wait().code, (signal == Signal::SIGTERM).then_some(0));
        assert!(pids.iter().all(|pid| is_alive(pid)));
        sandbox.write("go", "");
        wait_until("the turns to end", || !pids.iter().any(|pid| is_alive(pid)));
        fleet.restart_controller(&sandbox);

        assert_eq!(attempts(&client.wait().exits(0).json(), "failure_category"), ["null"; 5]);
        assert_eq!(sandbox.lines("billed").len(), 5);
        assert_eq!(fleet.controller.stdout(), "", "tokens are printed on the first start only");
    }
}

#[test]
fn a_draining_node_finishes_its_turn_and_takes_no_more() {
    let mut sandbox = Sandbox::new();
    metered_agent(&sandbox, WAIT);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let step = ["step", "x", "--provider", "metered"];
    sandbox.json(&["nodes", "drain", "a"]);
    let first = submit(&sandbox, &step);
    assert_eq!(of_steps(&sandbox.json(&["status", &first]), "state"), ["pending"]);
    sandbox.json(&["nodes", "resume", "a"]);
    sandbox.wait_for_lines("pids", 1);

    fleet.nodes[0].signal(Signal::SIGTERM);
    wait_for_state(&sandbox, "a", "draining");
    let second = submit(&sandbox, &step);
    sandbox.write("go", "");

    fleet.nodes[0].wait().exits(0);
    assert_eq!(attempts(&sandbox.json(&["watch", &first]), "failure_category"), ["null"]);
    assert_eq!(of_steps(&sandbox.json(&["status", &second]), "attempts"), ["[]"]);
}

#[test]
fn a_frozen_node_leaves_no_turn_running_and_a_second_agent_cannot_take_its_name() {
    let mut sandbox = Sandbox::new();
    metered_agent(&sandbox, WAIT);
    let mut fleet = Fleet::start(&mut sandbox, &["--lease", "4s"]);
    fleet.add_node(&sandbox, "a", &[]);
    let id = submit(&sandbox, &["step", "x", "--provider", "metered"]);
    let pid = sandbox.wait_for_lines("pids", 1).remove(0);
    let twin = sandbox.spawn(&["node", "--name", "a", "--state-dir", "$SANDBOX/twin"]);
    wait_until("the refusal", || twin.stderr().contains("another agent holds the name"));

    fleet.nodes[0].signal(Signal::SIGSTOP);
    wait_until("the shim to end the turn", || !is_alive(&pid));
    sandbox.write("go", "");

    assert_eq!(attempts(&sandbox.json(&["watch", &id]), "failure_category"), ["node_lost", "null"]);
}

/// Mounts a small file system at `folder`, and gives a function that fills it.
pub(crate) fn small_disk(sandbox: &Sandbox, folder: &str) -> impl Fn() + use<> {
    let path = sandbox.path(folder);
    fs::create_dir(&path).unwrap();
    assert!(
        Command::new(tool("mount"))
            .args(["-t", "tmpfs", "-o", "size=256m", "tmpfs"])
            .arg(&path)
            .status()
            .unwrap()
            .success()
    );
    move || {
        let mut filler = File::create(path.join("filler")).unwrap();
        while filler.write_all(&[1; 65_536]).is_ok() {}
    }
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_full_disk_on_the_controller_is_said_plainly_and_loses_nothing() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = Sandbox::new();
    metered_agent(&sandbox, &format!("{WAIT}; seq 30000"));
    let fill = small_disk(&sandbox, "disk");
    let mut fleet = Fleet::start(&mut sandbox, &["--state-dir", "$SANDBOX/disk"]);
    fleet.add_node(&sandbox, "a", &[]);
    let step = ["step", "x", "--provider", "metered"];
    let id = submit(&sandbox, &step);
    let pid = sandbox.wait_for_lines("pids", 1).remove(0);

    fill();
    sandbox.run(&step).exits(4).says("the controller's disk is full");
    sandbox.write("go", "");
    wait_until("the turn to end", || !is_alive(&pid));
    sandbox.run(&step).exits(4).says("the controller's disk is full");
    fs::remove_file(sandbox.path("disk/filler")).unwrap();

    wait_until("the controller to recover", || sandbox.run(&["nodes"]).code == Some(0));
    let run = sandbox.json(&["watch", &id]);
    assert_eq!(
        (attempts(&run, "failure_category"), of_steps(&run, "output")[0].lines().count()),
        (vec!["null".into()], 30_001)
    );
    assert_eq!(
        each(&sandbox.json(&["status"])["runs"], "run_id"),
        [id],
        "a refused submission starts nothing"
    );
    assert_eq!(sandbox.lines("billed").len(), 1);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_node_with_a_full_disk_says_so_and_works_again_when_there_is_room() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    sandbox.write("repo/plan.md", &plan(&[("1.", &[("one", WAIT), ("two", "echo 2 > two")])]));
    let fill = small_disk(&sandbox, "state-a");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let id = submit(&sandbox, &["run", "plan.md", "--provider", "shell", "--attempts", "1"]);
    sandbox.wait_for_lines("pids", 1);

    fill();
    wait_for_state(&sandbox, "a", "unavailable");
    sandbox.run(&["nodes"]).exits(0).says("the node's disk is full");
    sandbox.write("go", "");
    fs::remove_file(sandbox.path("state-a/filler")).unwrap();

    assert_eq!(of_steps(&sandbox.json(&["watch", &id]), "state"), ["done"; 2]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:two"]), "2");
}

#[test]
fn a_backup_of_a_live_store_restores_with_its_blobs_and_tokens() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let run = sandbox.json(&["step", "seq 30000", "--provider", "shell"]);

    sandbox.run(&["backup", "$SANDBOX/copy"]).exits(0);
    sandbox.run(&["backup", "$SANDBOX/copy"]).exits(2).says("name a new folder");
    fleet.controller.kill();
    fs::remove_dir_all(sandbox.path("state/remuda"))
        .and_then(|()| fs::rename(sandbox.path("copy"), sandbox.path("state/remuda")))
        .unwrap();
    fleet.restart_controller(&sandbox);

    assert_eq!(sandbox.json(&["status", run["run_id"].as_str().unwrap()]), run);
}

#[test]
fn ended_runs_go_after_the_retention_period_and_their_spend_stays() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[controller]\nretention = '2s'");
    metered_agent(&sandbox, "echo ok");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let id = submit(&sandbox, &["step", "x", "--provider", "metered"]);

    wait_until("the run to go", || sandbox.run(&["status", &id]).code == Some(2));
    wait_until("its events to go", || sandbox.events().len() == 1);

    assert_eq!(each(&sandbox.json(&["budget", "list"])["ledger"], "cost_usd"), ["0.001"]);
}
