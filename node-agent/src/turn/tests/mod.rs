//! Turns from end to end: real processes, with scripts or real CLIs as their programs.

mod bindings;
mod bounds;
mod containment;
mod dialects;
mod lifecycle;
mod real_clis;
mod recordings;
mod replay;
mod spawner;
mod spend;

use std::process::Command;
use std::time::Duration;

/// Set in a test binary that was started in order to run one test.
const ALONE: &str = "REMUDA_TEST_ALONE";

/// Claude's frame for a turn that succeeded.
const DONE: &str = r#"{"type":"result","subtype":"success","is_error":false,"result":"done"}"#;
/// A clock that a test means to run out.
const BRIEF: Duration = Duration::from_millis(200);

fn is_alone() -> bool {
    std::env::var_os(ALONE).is_some()
}

/// The arguments with which the test binary runs only the calling test.
fn only_this_test() -> [String; 4] {
    let name = std::thread::current().name().unwrap().to_owned();
    [name, "--exact".into(), "--include-ignored".into(), "--nocapture".into()]
}

/// A command that runs only the calling test, in a process of its own.
fn alone() -> Command {
    let mut command = Command::new(crate::exec::own_executable().unwrap());
    command.args(only_this_test()).env_clear().env(ALONE, "1").current_dir("/");
    command
}

fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}
