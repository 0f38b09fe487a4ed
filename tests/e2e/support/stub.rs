//! Running a test again in surroundings of its own: beside the scripted model, or in new namespaces.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use serde_json::Value;

use super::tool;
use super::user::{NOBODY, ReadableCopies};

const MODEL_LOG: &str = "REMUDA_TEST_MODEL_LOG";
const IN_NAMESPACES: &str = "REMUDA_TEST_IN_NAMESPACES";

/// The operator's tables that let three real CLIs reach the stub, also as root.
pub(crate) const REAL_BINDINGS: &str = r#"
[bindings.claude]
model = "sonnet"
pass_env = ["ANTHROPIC_*", "CLAUDE_*", "DISABLE_*", "DO_NOT_TRACK"]
env.IS_SANDBOX = "1"

[bindings.codex]
pass_env = ["OPENAI_*", "DO_NOT_TRACK"]

[bindings.opencode]
model = "anthropic/claude-sonnet-4-5"
pass_env = ["ANTHROPIC_*", "OPENCODE_*", "DO_NOT_TRACK", "npm_config_offline"]
"#;

pub(super) fn is_beside_stub() -> bool {
    env::var_os(MODEL_LOG).is_some()
}

/// Runs the calling test again under `with-model-stub`. True in that copy, which does the work:
/// begin a test with `if !beside_stub() { return; }`. `REMUDA_TEST_*` variables are passed on.
pub(crate) fn beside_stub() -> bool {
    run_beside_stub(false)
}

/// As [`beside_stub`], and as `nobody` when the tests run as root.
pub(crate) fn beside_stub_as_ordinary_user() -> bool {
    run_beside_stub(nix::unistd::geteuid().is_root())
}

fn run_beside_stub(as_nobody: bool) -> bool {
    // Real CLIs are heavy, so these tests take turns.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if !is_beside_stub() {
        let _turn = ONE_AT_A_TIME.lock();
        let path = env::var("REMUDA_TEST_CLI_PATH")
            .expect("REMUDA_TEST_CLI_PATH is what tests/tools/install-clis printed");
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tools/with-model-stub"));
        command
            .args(["--path", &path, "--log"])
            .arg(log.path())
            .arg("--env")
            .arg(format!("{MODEL_LOG}={}", log.path().display()));
        for (name, value) in env::vars().filter(|(name, _)| name.starts_with("REMUDA_TEST_")) {
            command.args(["--env", &format!("{name}={value}")]);
        }
        if as_nobody {
            let copies = ReadableCopies::new();
            fs::set_permissions(log.path(), fs::Permissions::from_mode(0o644)).unwrap();
            let (name, binary) = copies.variable();
            command.args(["--user", &NOBODY.to_string(), "--env", &format!("{name}={}", binary.display())]);
            run_this_test(command.arg(copies.tests()).current_dir("/"));
        } else {
            run_this_test(command.arg(env::current_exe().unwrap()));
        }
    }
    is_beside_stub()
}

/// The requests in the model server's own log that ask for a reply.
pub(crate) fn model_requests() -> Vec<Value> {
    let log = fs::read_to_string(env::var(MODEL_LOG).unwrap()).unwrap();
    let requests = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    requests.filter(|request| !request["path"].as_str().unwrap().to_lowercase().ends_with("tokens")).collect()
}

/// As [`beside_stub`], in new network and mount namespaces, so that links and mounts vanish with the test.
pub(crate) fn in_namespaces() -> bool {
    let inside = env::var_os(IN_NAMESPACES).is_some();
    if inside {
        assert!(Command::new(tool("ip")).args(["link", "set", "lo", "up"]).status().unwrap().success());
    } else {
        let mut command = Command::new(tool("unshare"));
        command.args(["--net", "--mount", "--"]).arg(env::current_exe().unwrap());
        run_this_test(command.env(IN_NAMESPACES, "1"));
    }
    inside
}

/// `tests` is a command line that ends with the test program.
pub(super) fn run_this_test(tests: &mut Command) {
    let name = std::thread::current().name().unwrap().to_owned();
    let output = tests.args([&name, "--exact", "--include-ignored", "--nocapture"]).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    // Indented, so that the inner run's summary is not taken for the outer one's.
    stdout.lines().chain(stderr.lines()).for_each(|line| println!("  | {line}"));
    assert!(output.status.success() && stdout.contains("1 passed"), "the test failed inside its wrapper");
}
