//! One fleet that many teams and programs share.

mod batches;
mod conventions;
mod data;
mod growth;
mod operating;
mod postgres;
mod rotation;
mod teams;

use serde_json::Value;

use crate::support::{Fleet, Sandbox, wait_until};

/// An agent that notes its prompt in `started`, and ends once the test has made a file of that name in `go`.
const GATED: &str = r#"prompt=$(cat); echo "$prompt" >>$SANDBOX/started
    until test -e "$SANDBOX/go/$prompt" || test -e $SANDBOX/go/all; do sleep 0.02; done; echo done"#;

/// A fleet with one node, `a`.
fn fleet_of_one(sandbox: &mut Sandbox, slots: &str) -> Fleet {
    let mut fleet = Fleet::start(sandbox, &[]);
    fleet.add_node(sandbox, "a", &["--slots", slots]);
    fleet
}

/// Starts a step on the binding `agent`, and gives its run's id.
fn start_step(sandbox: &Sandbox, prompt: &str, flags: &[&str]) -> String {
    let arguments = [&["step", prompt, "--provider", "agent", "--detach"], flags].concat();
    id_of(&sandbox.json(&arguments))
}

/// Runs a script as a step on the repository, and gives its run.
fn run_script(sandbox: &Sandbox, script: &str, flags: &[&str]) -> Value {
    sandbox
        .json(&[&["step", script, "--provider", "shell", "--repo", ".", "--attempts", "1"], flags].concat())
}

fn id_of(run: &Value) -> String {
    run["run_id"].as_str().unwrap().to_owned()
}

fn wait_for_state(sandbox: &Sandbox, run: &str, state: &str) {
    wait_until(state, || sandbox.run(&["--json", "status", run]).json()["state"] == state);
}

/// Commits a file that does not compress.
fn commit_noise(sandbox: &Sandbox, name: &str, bytes: usize) {
    let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(bytes).collect();
    std::fs::write(sandbox.path(&format!("repo/{name}")), noise).unwrap();
    sandbox.commit_all();
}

/// The files in a folder of the sandbox.
fn files_in(sandbox: &Sandbox, folder: &str) -> Vec<std::path::PathBuf> {
    std::fs::read_dir(sandbox.path(folder)).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}
