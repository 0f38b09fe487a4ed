//! The Python package, installed from its wheel, and the examples that automate a fleet.

use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Fleet, Outcome, Process, Sandbox, each, tool, wait_until};

const PACKAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/python");
const SCENARIOS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/python/tests/scenarios.py");
const BATCH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/python/batch.py");
const CRON_JOB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/kubernetes/cronjob.yaml");
const WORKFLOW: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ci/ticket-to-pr.yml");

const AGENT: &str = r#"p=$(cat)
    case $p in
        numbers) seq 20000; exit ;;
        gated) echo >> $SANDBOX/started; until [ -e $SANDBOX/go ]; do sleep 0.1; done ;;
    esac
    printf '%s\n' "$p" >> prompts
    echo '{"summary": "fixed"}'"#;

/// A fleet over TLS with one node, whose only binding is `provider`.
fn fleet_with(provider: &str) -> (Sandbox, Fleet) {
    let mut sandbox = Sandbox::new();
    sandbox.agent(provider, AGENT);
    sandbox.configure("flat_usd = 0.25\n[node]\nrepositories = ['file://$SANDBOX/*']");
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    wait_until("the CA's file", || sandbox.read("state/remuda/ca.pem").contains("END CERTIFICATE"));
    sandbox.set_env("REMUDA_CA", &sandbox.expand("$SANDBOX/state/remuda/ca.pem"));
    (sandbox, fleet)
}

/// It finds the installed package, and writes nothing into the checkout.
fn python(sandbox: &Sandbox) -> Command {
    let mut command = sandbox.command(tool("python3"));
    command.env("PYTHONPATH", sandbox.path("site")).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

#[track_caller]
fn passes(command: &mut Command) -> Outcome {
    Process::spawn(command).wait().exits(0)
}

fn install(sandbox: &Sandbox) {
    let pip = |arguments: &str, source: &str| {
        let arguments = arguments.split(' ').map(|argument| sandbox.expand(argument));
        let offline = ["--no-index", "--no-deps", source];
        passes(python(sandbox).args(["-m", "pip"]).args(arguments).args(offline));
    };
    pip("wheel --no-build-isolation --wheel-dir=$SANDBOX/wheels", PACKAGE);
    pip("install --find-links=$SANDBOX/wheels --target=$SANDBOX/site", "remuda-client");
}

fn fleet_and_package() -> (Sandbox, Fleet) {
    let (sandbox, fleet) = fleet_with("agent");
    install(&sandbox);
    (sandbox, fleet)
}

fn scenario(sandbox: &Sandbox, arguments: &[&str]) -> Process {
    Process::spawn(python(sandbox).arg(SCENARIOS).args(arguments))
}

#[test]
#[ignore = "needs Python with grpcio-tools, hatchling, mypy and ruff"]
fn the_wheel_is_typed_and_passes_ruff_and_mypy() {
    let sandbox = Sandbox::new();
    install(&sandbox);

    assert!(sandbox.path("site/remuda/py.typed").exists());
    let metadata =
        sandbox.read(&format!("site/remuda_client-{}.dist-info/METADATA", env!("CARGO_PKG_VERSION")));
    assert!(metadata.contains("grpcio>=") && metadata.contains("protobuf>="), "{metadata}");
    for check in [&["check"][..], &["format", "--check"][..]] {
        let mut ruff = python(&sandbox);
        ruff.args(["-m", "ruff"]).args(check).args(["--no-cache", "--config=pyproject.toml", ".", BATCH]);
        passes(ruff.current_dir(PACKAGE));
    }
    let mut mypy = python(&sandbox);
    mypy.args(["-m", "mypy", "--strict", "--python-version=3.10", "remuda", BATCH, SCENARIOS]);
    passes(mypy.env_remove("PYTHONPATH").current_dir(sandbox.path("site")));
}

#[test]
#[ignore = "needs Python with grpcio-tools and hatchling"]
fn a_short_program_runs_a_hundred_steps_on_one_upload_and_one_budget() {
    assert!(std::fs::read_to_string(BATCH).unwrap().lines().count() < 30);
    let (sandbox, _fleet) = fleet_and_package();

    // The scenario runs the file as it is, and counts what it uploads.
    let printed = scenario(&sandbox, &["example", BATCH]).wait().exits(0).stdout;

    let branches: Vec<_> = printed.lines().filter_map(|line| line.strip_suffix(" fixed")).collect();
    assert_eq!(branches.len(), 100, "{printed}");
    assert_eq!(sandbox.git(&["branch", "--no-merged=main"]).lines().count(), 100);
    assert!(sandbox.git(&["show", &format!("{}:prompts", branches[99])]).contains("tickets/100.md"));
    let budgets = &sandbox.json(&["budget", "list"])["budgets"];
    assert_eq!(each(budgets, "batch"), ["tickets"]);
    assert_eq!(budgets[0]["spent_usd"].as_f64(), Some(25.0));
}

#[test]
#[ignore = "needs Python with grpcio-tools and hatchling"]
fn the_client_pauses_at_a_budget_sends_history_once_and_spares_the_users_branches() {
    let (sandbox, _fleet) = fleet_and_package();
    scenario(&sandbox, &["history", sandbox.binary().to_str().unwrap()]).wait().exits(0);
    for name in ["budget", "branches", "plans", "mistakes"] {
        scenario(&sandbox, &[name]).wait().exits(0);
    }
}

#[test]
#[ignore = "needs Python with grpcio-tools and hatchling"]
fn a_wait_outlasts_a_restart_but_not_its_patience() {
    let (sandbox, mut fleet) = fleet_and_package();
    let [mut patient, mut impatient] = ["restart", "outage"].map(|name| scenario(&sandbox, &[name]));
    for waiter in [&mut patient, &mut impatient] {
        wait_until("the wait", || {
            assert!(!waiter.has_ended(), "{}", waiter.stderr());
            waiter.stdout().contains("waiting")
        });
    }
    sandbox.wait_for_lines("started", 2);

    fleet.controller.kill();
    impatient.wait().exits(0);
    fleet.restart_controller(&sandbox);
    sandbox.write("go", "");

    patient.wait().exits(0).says("succeeded");
}

/// The examples ask for `claude`, and check with `make test`.
fn fleet_for_examples() -> (Sandbox, Fleet) {
    let (sandbox, fleet) = fleet_with("claude");
    sandbox.script("make", "[ \"$1\" = test ]");
    sandbox.git(&["clone", "--quiet", "--bare", ".", "$SANDBOX/origin.git"]);
    sandbox.git(&["remote", "add", "origin", "$SANDBOX/origin.git"]);
    (sandbox, fleet)
}

fn yaml_documents(sandbox: &Sandbox, path: &str) -> Value {
    let convert = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(open(sys.argv[1])))))";
    passes(python(sandbox).args(["-c", convert, path])).json()
}

fn on_origin(sandbox: &Sandbox, branch: &str) -> String {
    sandbox.git(&["--git-dir=$SANDBOX/origin.git", "show", &format!("{branch}:prompts")])
}

fn run_count(sandbox: &Sandbox) -> usize {
    each(&sandbox.json(&["status", "--state", "succeeded"])["runs"], "run_id").len()
}

#[test]
#[ignore = "needs Python with PyYAML"]
fn the_cron_job_runs_its_plan_once_a_night() {
    let (sandbox, _fleet) = fleet_for_examples();
    let documents = yaml_documents(&sandbox, CRON_JOB);
    assert_eq!(documents[1]["spec"]["concurrencyPolicy"], "Forbid");
    let pod = &documents[1]["spec"]["jobTemplate"]["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    // What the `restricted` level demands.
    assert_eq!(pod["securityContext"]["runAsNonRoot"], true);
    assert_eq!(pod["securityContext"]["seccompProfile"]["type"], "RuntimeDefault");
    assert_eq!(container["securityContext"]["allowPrivilegeEscalation"], false);
    assert_eq!(container["securityContext"]["capabilities"], json!({"drop": ["ALL"]}));
    sandbox.write("nightly/plan/nightly.md", documents[0]["data"]["nightly.md"].as_str().unwrap());

    // The first night's pod is replaced once.
    for job in ["nightly-1", "nightly-1", "nightly-2"] {
        let arguments = container["args"].as_array().unwrap().iter().map(|argument| {
            let argument = argument.as_str().unwrap().replace("$(JOB_NAME)", job);
            let argument = argument.replace("https://git.example.com/acme/app", "file://$SANDBOX/origin");
            sandbox.expand(&argument.replace("/etc/nightly", "$SANDBOX/nightly"))
        });
        // The controller's image has no git, and the pod no clone.
        let mut command = sandbox.remuda(&[]);
        passes(command.args(arguments).env("PATH", sandbox.path("nightly")).current_dir(sandbox.path("tmp")));
        assert!(on_origin(&sandbox, &format!("remuda/{job}")).contains("Fix the linter's warnings"));
    }
    assert_eq!(run_count(&sandbox), 2);
}

#[test]
#[ignore = "needs Python with PyYAML"]
fn the_workflow_opens_a_pull_request_and_keeps_the_ticket_as_text() {
    let (sandbox, _fleet) = fleet_for_examples();
    symlink(sandbox.binary(), sandbox.path("bin/remuda")).unwrap();
    sandbox.script("gh", "echo \"$@\" > $SANDBOX/gh; echo https://example.invalid/pull/1");
    let documents = yaml_documents(&sandbox, WORKFLOW);
    let script = documents[0]["jobs"]["implement"]["steps"][1]["run"].as_str().unwrap();
    assert!(!script.contains("${{"), "{script}");
    let (title, body) = ("--help \"$(touch ran)\" %s", "'; touch ran; '\n`touch ran`");

    // The second time is a re-run of the job.
    for _ in 0..2 {
        let mut shell = sandbox.command("bash");
        shell.args(["-eo", "pipefail", "-c", script]);
        shell.envs([("TITLE", title), ("BODY", body), ("NUMBER", "7"), ("GITHUB_RUN_ID", "99")]);
        passes(&mut shell).says("https://example.invalid/pull/1");
    }

    assert!(on_origin(&sandbox, "remuda/issue-7-99").contains(&format!("{title}\n\n{body}")));
    assert!(sandbox.read("gh").starts_with("pr create --head=remuda/issue-7-99 "));
    assert!(!sandbox.path("repo/ran").exists());
    assert_eq!(run_count(&sandbox), 1);
}
