//! The self-test, on a host that passes it and on one that cannot.

use std::fs;
use std::path::PathBuf;

use crate::support::{Fleet, Process, Sandbox, tool};

/// Gives a `remuda` that can open no terminal.
fn remuda_without_terminals(sandbox: &Sandbox) -> PathBuf {
    let [unshare, mount] = ["unshare", "mount"].map(|name| tool(name).display().to_string());
    let binary = sandbox.binary().display();
    let inner = format!(r#"{mount} --bind /dev/null /dev/ptmx && exec "$0" "$@""#);
    sandbox.script("lesser-remuda", &format!(r#"exec {unshare} --mount /bin/sh -c '{inner}' {binary} "$@""#))
}

#[test]
#[ignore = "needs root"]
fn a_host_that_fails_is_refused_and_told_which_part() {
    let mut sandbox = Sandbox::new();
    let remuda = remuda_without_terminals(&sandbox);
    let part = r#"the part "exit status" failed: no process can be started on a terminal"#;
    let run = |sandbox: &Sandbox, arguments: &[&str]| {
        Process::spawn(sandbox.command(&remuda).args(arguments)).wait()
    };
    run(&sandbox, &["step", "true", "--provider", "shell"]).exits(2).says(part);
    run(&sandbox, &["doctor"]).exits(1).says(part);
    let _fleet = Fleet::start(&mut sandbox, &[]);
    run(&sandbox, &["node"]).exits(2).says(part);
    assert_eq!(sandbox.json(&["nodes"])["nodes"], serde_json::json!([]));
}

#[test]
fn a_node_tests_itself_only_at_its_first_start_with_a_version() {
    let sandbox = Sandbox::new();
    let record = sandbox.path("state/local-node/self-test");
    let tested_at = || {
        sandbox.run(&["step", "true", "--provider", "shell", "--state-dir", "$SANDBOX/state"]).exits(0);
        record.metadata().unwrap().modified().unwrap()
    };
    assert_eq!(tested_at(), tested_at());
    fs::write(&record, "0.0.1 subreaper\n").unwrap();
    tested_at();
    assert!(fs::read_to_string(&record).unwrap().starts_with(env!("CARGO_PKG_VERSION")));
}
