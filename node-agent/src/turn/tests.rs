//! The turn contract, rule by rule. Tests are named for the rule or failure case that they protect.

mod real_clis;

use std::process::Command;

/// Set in a test binary that was started in order to run one test.
const ALONE: &str = "REMUDA_TEST_ALONE";

fn is_alone() -> bool {
    std::env::var_os(ALONE).is_some()
}

/// The arguments with which the test binary runs only the calling test.
fn only_this_test() -> [String; 4] {
    let name = std::thread::current().name().unwrap().to_owned();
    [name, "--exact".into(), "--include-ignored".into(), "--nocapture".into()]
}

fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}
