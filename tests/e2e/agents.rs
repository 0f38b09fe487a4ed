//! The main job, with real coding agents on the scripted model.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Fleet, REAL_BINDINGS, Sandbox, beside_stub, each, of_steps};

const FILES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// Four steps in parallel, then two in order that build on them.
fn six_steps(sandbox: &Sandbox) {
    let step = |marker: &str, file: &str, command: &str| {
        format!(
            "{marker} write {file} `accept: test -s {file}.txt`\n\n   \
             [[run: {command} > {file}.txt]] [[say: wrote {file}]]\n\n"
        )
    };
    let parallel: String = FILES[..4].iter().map(|file| step("-", file, &format!("echo {file}"))).collect();
    let ordered = step("1.", "e", "cat a.txt b.txt c.txt d.txt") + &step("2.", "f", "tr -d '\\n' < e.txt");
    sandbox.write("repo/plan.md", &format!("# Six\n\n## Parts\n\n{parallel}## Whole\n\n{ordered}"));
    sandbox.configure(REAL_BINDINGS);
}

fn of_attempts(run: &Value, field: &str) -> BTreeSet<String> {
    run["steps"].as_array().unwrap().iter().flat_map(|step| each(&step["attempts"], field)).collect()
}

fn run_the_pool(sandbox: &Sandbox) -> Value {
    let run = sandbox.json(&[
        "run",
        "plan.md",
        "--provider",
        "claude,codex,opencode",
        "--check",
        "test -f README.md",
    ]);
    assert_eq!(of_steps(&run, "verified"), ["true"; 6]);
    assert_eq!(of_steps(&run, "output"), FILES.map(|file| format!("wrote {file}")));
    assert_eq!(of_attempts(&run, "provider"), ["claude", "codex", "opencode"].map(String::from).into());
    assert_eq!(of_attempts(&run, "failure_category"), ["null".to_owned()].into());
    assert_eq!(sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]).matches(".txt").count(), 6);
    assert_eq!(sandbox.git(&["show", "remuda/plan:f.txt"]), "abcd");
    run
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_pool_of_real_agents_runs_a_plan_on_two_nodes() {
    if !beside_stub() {
        return;
    }
    let mut sandbox = Sandbox::new();
    six_steps(&sandbox);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "2"]);
    fleet.add_node(&sandbox, "b", &["--slots", "2"]);

    assert_eq!(of_attempts(&run_the_pool(&sandbox), "node"), ["a", "b"].map(String::from).into());
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_same_plan_runs_with_no_server_and_leaves_a_dirty_tree_untouched() {
    if !beside_stub() {
        return;
    }
    let sandbox = Sandbox::new();
    six_steps(&sandbox);
    sandbox.write("repo/README.md", "half-written\n");

    run_the_pool(&sandbox);

    assert_eq!(sandbox.git(&["status", "--short", "--branch"]), "## main\n M README.md\n?? plan.md");
    assert_eq!(sandbox.read("repo/README.md"), "half-written\n");
}

#[test]
#[ignore = "needs the real CLIs"]
fn one_provider_with_subagents_takes_a_parallel_group_in_one_turn_and_resumes_a_session() {
    if !beside_stub() {
        return;
    }
    let sandbox = Sandbox::new();
    six_steps(&sandbox);
    assert_eq!(
        each(&sandbox.json(&["plan", "check", "plan.md"])["steps"], "fanout"),
        ["true", "true", "true", "true", "false", "false"]
    );

    let run = sandbox.json(&["run", "plan.md"]);
    assert_eq!(of_steps(&run, "verified"), ["true"; 6]);
    assert_eq!(of_attempts(&run, "id").len(), 3);
    assert_eq!(sandbox.git(&["show", "remuda/plan:f.txt"]), "abcd");

    let session = of_steps(&sandbox.json(&["step", "remember the word quokka"]), "session_id").remove(0);
    assert_eq!(
        of_steps(&sandbox.json(&["step", "which word?", "--session", &session]), "session_id"),
        [session]
    );
    assert!(crate::support::model_requests().last().unwrap().to_string().contains("quokka"));
}

#[test]
#[ignore = "needs the real CLIs"]
fn copilot_works_through_several_tool_calls_unattended() {
    if !beside_stub() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.configure("[bindings.copilot]\npass_env = ['COPILOT_*']");
    let prompt = "[[run: echo 1 >a]] [[run: cp a b]] [[run: cp b c]] [[say: finished]]";

    let run =
        sandbox.json(&["step", prompt, "--provider", "copilot", "--check", "test -s c", "--attempts", "1"]);

    assert_eq!(of_steps(&run, "output"), ["finished"]);
}
