//! Clients that share no code with Remuda: the Python example, the manual's grpcurl recipes, and buf.

use std::os::unix::fs::symlink;

use crate::support::{Fleet, Outcome, Process, Sandbox, tool, wait_until};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const MANUAL: &str = include_str!("../../docs/api.md");

fn secure_fleet() -> (Sandbox, Fleet) {
    let mut sandbox = Sandbox::new();
    sandbox.agent(
        "agent",
        r#"p=$(cat)
        case $p in
            *fail*) echo '<<<RALPHEX:TASK_FAILED>>>' ;;
            *long*) seq 20000 ;;
            *) echo "heard: $p" ;;
        esac"#,
    );
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    wait_until("the CA's file", || sandbox.read("state/remuda/ca.pem").contains("END CERTIFICATE"));
    sandbox.set_env("REMUDA_CA", &sandbox.expand("$SANDBOX/state/remuda/ca.pem"));
    (sandbox, fleet)
}

fn python(sandbox: &Sandbox, arguments: &[&str]) -> Outcome {
    Process::spawn(sandbox.command(tool("python3")).args(arguments)).wait()
}

/// Copies the example into the working directory, and generates its stubs there.
fn generate_stubs(sandbox: &Sandbox) {
    sandbox.write("repo/submit_step.py", include_str!("../../examples/python/submit_step.py"));
    let protoc = r#""$0" -m grpc_tools.protoc -I "$1" --python_out=. --pyi_out=. \
        --grpc_python_out=. "$1"/remuda/v1/*.proto"#;
    Process::spawn(
        sandbox.command("sh").args(["-c", protoc]).arg(tool("python3")).arg(format!("{ROOT}/proto")),
    )
    .wait()
    .exits(0);
}

#[test]
#[ignore = "needs Python with grpcio-tools"]
fn the_python_example_runs_a_step_over_tls() {
    let (mut sandbox, _fleet) = secure_fleet();
    generate_stubs(&sandbox);

    let short = python(&sandbox, &["submit_step.py", "agent", "Say hello"]).exits(0).says("agent.completed");
    assert_eq!(short.stdout.trim(), "heard: Say hello");
    let long = python(&sandbox, &["submit_step.py", "agent", "long"]).exits(0);
    assert_eq!(long.stdout.lines().count(), 20000);
    python(&sandbox, &["submit_step.py", "agent", "fail"]).exits(1).says("RUN_STATE_FAILED");
    sandbox.set_env("REMUDA_TOKEN", "not-a-token");
    python(&sandbox, &["submit_step.py", "agent", "Say hello"]).exits(1).says("UNAUTHENTICATED");
}

#[test]
#[ignore = "needs Python with grpcio-tools, mypy and ruff"]
fn the_python_files_pass_ruff_and_mypy() {
    let sandbox = Sandbox::new();
    generate_stubs(&sandbox);
    let tools = ["otlp_receiver.py", "verify_webhook.py"].map(|name| format!("{ROOT}/tests/tools/{name}"));
    let check = |arguments: &str| {
        let files = ["submit_step.py", &tools[0], &tools[1]];
        python(&sandbox, &arguments.split(' ').chain(files).collect::<Vec<_>>()).exits(0)
    };
    check("-m ruff check --no-cache --isolated --line-length=110");
    check("-m ruff format --no-cache --isolated --line-length=110 --check");
    // The generated code is not strict, and its service stubs have no types.
    sandbox.write("repo/mypy.ini", "[mypy]\n[mypy-remuda.*]\nignore_errors = True\n");
    check("-m mypy --strict --allow-untyped-calls");
}

#[test]
#[ignore = "needs grpcurl and jq"]
fn the_grpcurl_recipes_work_as_they_are_written() {
    let (sandbox, fleet) = secure_fleet();
    for name in ["grpcurl", "jq"] {
        symlink(tool(name), sandbox.path("bin").join(name)).unwrap();
    }
    let recipes =
        MANUAL.split("```").find(|block| block.starts_with("sh\nrpc()")).unwrap().trim_start_matches("sh");
    let mut shell = sandbox.command("bash");
    shell.args(["-euo", "pipefail", "-c", recipes]).env("ADDRESS", &fleet.address).env("PROVIDER", "agent");

    let outcome = Process::spawn(&mut shell).wait().exits(0);
    outcome
        .says("SERVING")
        .says("NODE_STATE_READY")
        .says("RUN_STATE_SUCCEEDED")
        .says("heard: Say hello")
        .says("PERIOD_DAY");
}

#[test]
#[ignore = "needs buf"]
fn the_api_passes_buf_lint() {
    let sandbox = Sandbox::new();
    Process::spawn(sandbox.command(tool("buf")).args(["lint", &format!("{ROOT}/proto")])).wait().exits(0);
}

#[test]
fn the_manual_lists_every_call() {
    let services = [
        include_str!("../../proto/remuda/v1/client.proto"),
        include_str!("../../proto/remuda/v1/admin.proto"),
    ];
    let lines = services.iter().flat_map(|service| service.lines());
    let calls: Vec<_> = lines.filter_map(|line| line.strip_prefix("  rpc ")?.split('(').next()).collect();
    assert!(calls.contains(&"SubmitRun"));
    assert_eq!(calls.iter().find(|call| !MANUAL.contains(&format!("`{call}`"))), None);
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let sandbox = Sandbox::new();
    let script = sandbox.write("completions", &sandbox.run(&["completions", "bash"]).exits(0).stdout);
    let complete = r#"source "$0"; COMP_WORDS=(remuda "$@") COMP_CWORD=$#
        _remuda remuda "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (words, offered) in [(&["appr"][..], "approve"), (&["run", "--final"], "--final-check")] {
        Process::spawn(sandbox.command("bash").args(["-c", complete]).arg(&script).args(words))
            .wait()
            .exits(0)
            .says(offered);
    }
}
