//! What must work on every system. None of it needs git or a shell, which Wine lacks.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::fleet::Fleet;
use crate::machine::{Machine, PATIENCE, wait_for};

/// The arguments that run `prompt` as one step, with the binding `toy` and no repository.
pub(crate) fn step<'a>(prompt: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    [&["step", prompt, "--provider", "toy", "--repo", "none", "--attempts", "1"], more].concat()
}

/// Where the toy agent's `hold` connects, which shows for how long that process lives.
struct Witness(TcpListener);

impl Witness {
    fn new() -> (Self, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        (Self(listener), address)
    }

    fn sees_it_start(&self) -> TcpStream {
        let (connection, _) = wait_for("the agent to connect", || self.0.accept().ok());
        connection.set_nonblocking(false).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    }
}

#[track_caller]
fn assert_dies(mut holder: TcpStream) {
    let end = holder.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

pub(crate) fn a_plan_is_submitted_over_tls_and_followed(
    client: &Machine,
    controller: &Machine,
    node: &Machine,
) {
    node.bind(&node.toy_agent(), &["read", "{prompt_file}"], "");
    let fleet = Fleet::start(controller);
    let (_node, listed) = fleet.add_node(node);
    assert_eq!(listed["system"], node.system);

    // As Notepad used to save it.
    let plan = client.write("plan.md", "\u{feff}# Menu\r\n\r\n1. Order a café\r\n2. Pay\r\n");
    let arguments = ["run", &plan, "--provider", "toy", "--repo", "none", "--os", node.system, "--json"];
    let run = fleet.ask(client, &arguments).exits(0).json();
    assert_eq!([&run["state"], &run["system"]], ["succeeded", node.system]);
    assert_eq!([&run["steps"][0]["title"], &run["steps"][1]["state"]], ["Order a café", "done"]);
    // More than fits in a message, so it goes through the node's spool and the controller's blobs.
    let long = "é".repeat(12_000);
    fleet.ask(client, &step(&long, &["--os", node.system])).exits(0).says(&long);
}

pub(crate) fn the_self_test_passes(machine: &Machine) {
    let mut doctor = machine.start(&["doctor", "--json"]);
    // Its exit code also depends on git and on the agents that are installed.
    wait_for("doctor", || doctor.has_ended().then_some(()));
    doctor.says("passed: exit status, grandchild, new process group, stall, agent's death");
}

pub(crate) fn a_local_turn_gets_its_arguments_whole_and_its_exit_code_counts(machine: &Machine) {
    let words = ["two words", r#"a "quote" \" and \\"#, "%PATH% $HOME & *", "é\nsecond line", r"ends in \"];
    machine.bind(&machine.toy_agent(), &[&["say"], &words[..]].concat(), "");
    assert_eq!(machine.run(&step("Go", &[]), 0).stdout().trim_end(), words.join("|"));
    machine.bind(&machine.toy_agent(), &["fail"], "");
    machine.run(&step("Go", &["--json"]), 1).says("provider_runtime");
}

pub(crate) fn a_stalled_turn_is_ended_with_its_grandchild(machine: &Machine) {
    let (witness, address) = Witness::new();
    // Long enough for three programs to start on a busy machine.
    machine.bind(&machine.toy_agent(), &["stall", &address], "stall_timeout = '10s'");
    let controller = Machine::native();
    let fleet = Fleet::start(&controller);
    let _node = fleet.add_node(machine);
    let client = fleet.ask(&controller, &step("Go", &["--os", machine.system, "--json"]));
    let grandchild = witness.sees_it_start();
    client.exits(1).says("stall_timeout");
    assert_dies(grandchild);
}

pub(crate) fn a_killed_node_leaves_nothing_running(machine: &Machine) {
    let (witness, address) = Witness::new();
    machine.bind(&machine.toy_agent(), &["stall", &address], "");
    let local_run = machine.start(&step("Go", &[]));
    let grandchild = witness.sees_it_start();
    drop(local_run);
    assert_dies(grandchild);
}

pub(crate) fn a_detached_run_goes_on_and_other_commands_join_it(machine: &Machine) {
    let (witness, address) = Witness::new();
    machine.bind(&machine.toy_agent(), &["hold", &address], "");
    machine.run(&step("Go", &["--detach"]), 0);
    let mut agent = witness.sees_it_start();
    let run = machine.run(&["status", "last", "--json"], 0).json();
    assert_eq!(run["steps"][0]["state"], "running");
    agent.write_all(b"!").unwrap();
    assert_eq!(machine.run(&["watch", "last", "--json"], 0).json()["state"], "succeeded");
}

pub(crate) fn a_turn_that_passes_its_memory_limit_fails(machine: &Machine) {
    machine.bind(&machine.toy_agent(), &["hoard"], "memory_limit = '64M'");
    machine.run(&step("Go", &["--json"]), 1).says("out_of_memory");
}

pub(crate) fn a_local_run_cannot_ask_for_another_system(machine: &Machine) {
    machine.bind(&machine.toy_agent(), &["say", "hi"], "");
    let other = if machine.system == "macos" { "linux" } else { "macos" };
    machine.run(&step("Go", &["--os", other]), 2).says(&format!("this machine does not run {other}"));
    machine.run(&step("Go", &["--os", machine.system]), 0);
}

/// For macOS and Windows.
pub(crate) fn isolation_that_is_asked_for_fails_closed(machine: &Machine) {
    machine.bind(&machine.toy_agent(), &["say", "hi"], "");
    machine.run(&step("Go", &["--sandbox"]), 2).says("this machine cannot make a sandbox");
    for setting in ["sandbox = true", "confine = true"] {
        machine.bind(&machine.toy_agent(), &["say", "hi"], setting);
        let mut refused = machine.start(&step("Go", &["--json"]));
        wait_for("the step", || refused.has_ended().then_some(()));
        assert_ne!(refused.says("confinement").json()["state"], "succeeded", "{setting}");
    }
}

/// For Windows.
#[cfg(not(target_os = "macos"))]
pub(crate) fn an_argument_to_a_cmd_launcher_stays_text(machine: &Machine) {
    let launcher = machine.write("toy.cmd", &format!("@\"{}\" %*\r\n", machine.toy_agent()));
    // It is found as a shell would find it, without its extension.
    machine.bind(launcher.trim_end_matches(".cmd"), &["say", "{user_prompt}"], "");
    let prompt = "one & echo two | more > three";
    assert_eq!(machine.run(&step(prompt, &[]), 0).stdout().trim_end(), prompt);
    machine.run(&step("one\necho two", &["--json"]), 1).says("invalid_request");
}

/// For Windows.
#[cfg(not(target_os = "macos"))]
pub(crate) fn a_fleet_s_node_takes_only_runs_that_ask_for_it(machine: &Machine) {
    machine.bind(&machine.toy_agent(), &["say", "hi"], "");
    let controller = Machine::native();
    let fleet = Fleet::start(&controller);
    let (_node, listed) = fleet.add_node(machine);
    assert_eq!(listed["containment"], serde_json::json!(["job_object"]));
    let waiting = fleet.ask(&controller, &step("Go", &["--detach"])).exits(0).says("--os windows");
    fleet.ask(&controller, &step("Go", &["--os", "windows", "--sandbox"])).exits(2).says("windows has none");
    // The later run is done while the earlier one has not been tried.
    fleet.ask(&controller, &step("Go", &["--os", "windows"])).exits(0);
    let run = fleet.ask(&controller, &["status", waiting.stdout().trim(), "--json"]).exits(0).json();
    assert_eq!(run["steps"][0]["attempts"], serde_json::json!([]));
}
