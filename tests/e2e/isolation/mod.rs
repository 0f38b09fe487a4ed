//! What set-up, a turn and a check can reach at each level of isolation, and the sandbox at work.
//!
//! Every file, process and server that a turn tries here is the test's own.

mod detours;
mod network;
mod real_clis;
mod sandbox;
mod table;

use crate::support::{Outcome, Sandbox};

const PYTHON: &str = "/usr/bin/python3";

/// Gives a `remuda` that runs as on a host without `features`: `landlock`, `namespaces` or both.
fn remuda_without(sandbox: &Sandbox, features: &str) -> std::path::PathBuf {
    sandbox.write("without_calls.py", include_str!("../../tools/without_calls.py"));
    let binary = sandbox.binary().display();
    sandbox.script(
        "lesser-remuda",
        &format!(r#"exec {PYTHON} $SANDBOX/without_calls.py {features} {binary} "$@""#),
    )
}

/// Runs a script as one step, with one attempt.
fn step(sandbox: &Sandbox, script: &str, flags: &[&str]) -> Outcome {
    sandbox.run(&[&["step", script, "--provider", "shell", "--attempts", "1"], flags].concat())
}
