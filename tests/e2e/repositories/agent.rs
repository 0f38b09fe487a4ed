//! An agent whose turns a test scripts, and the questions that these tests ask of a run.

use serde_json::Value;

use crate::support::{Outcome, Sandbox, each, locally_and_on_a_fleet};

pub(super) const RUN: [&str; 5] = ["run", "plan.md", "--provider", "agent", "--json"];

/// Defines `agent`, which keeps its prompt, counts its turn and runs `turn.sh`. The plan has one step.
pub(super) fn with_agent(sandbox: &Sandbox) {
    let keep = "cat > $SANDBOX/prompt-$REMUDA_ATTEMPT; echo $REMUDA_STEP_ID >> $SANDBOX/turns";
    sandbox.agent("agent", &format!("{keep}\nsh -e $SANDBOX/turn.sh && echo finished"));
    sandbox.write("repo/plan.md", "# Plan\n\n- work\n");
    turn(sandbox, "echo made > made");
}

pub(super) fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    with_agent(&sandbox);
    sandbox
}

pub(super) fn everywhere(test: impl Fn(&Sandbox)) {
    locally_and_on_a_fleet(with_agent, test);
}

/// Sets what the agent's turns do from now on.
pub(super) fn turn(sandbox: &Sandbox, script: &str) {
    sandbox.write("turn.sh", script);
}

/// Commits these files, and nothing else.
pub(super) fn commit(sandbox: &Sandbox, files: &[(&str, &str)]) {
    for (path, text) in files {
        sandbox.write(&format!("repo/{path}"), text);
        if text.starts_with("#!") {
            shell(sandbox, &format!("chmod +x '{path}'"));
        }
        sandbox.git(&["add", "--force", "--", path]);
    }
    sandbox.git(&["commit", "--quiet", "--message=Work"]);
}

/// Runs a line in the user's checkout, as they would.
#[track_caller]
pub(super) fn shell(sandbox: &Sandbox, line: &str) {
    let output = sandbox.command("sh").args(["-ec", &sandbox.expand(line)]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Runs the plan from its start, and counts turns from nought.
pub(super) fn run(sandbox: &Sandbox, flags: &[&str]) -> Outcome {
    sandbox.write("turns", "");
    sandbox.run(&[&RUN[..], &["--fresh"], flags].concat())
}

pub(super) fn turns(sandbox: &Sandbox) -> usize {
    sandbox.lines("turns").len()
}

/// The files that the plan's branch has and `main` lacks or has otherwise, apart from the plan.
pub(super) fn delivered(sandbox: &Sandbox) -> Vec<String> {
    let changed = sandbox.git(&["diff", "--name-only", "--no-renames", "main", "remuda/plan"]);
    changed.lines().filter(|path| *path != "plan.md").map(str::to_owned).collect()
}

/// Each note of a step or a chore, as its kind and its subject.
pub(super) fn notes(step: &Value) -> Vec<String> {
    let both = each(&step["notes"], "kind").into_iter().zip(each(&step["notes"], "subject"));
    let mut notes: Vec<_> = both
        .filter(|(kind, _)| kind != "readied")
        .map(|(kind, subject)| format!("{kind} {subject}"))
        .collect();
    notes.sort();
    notes
}

/// The deciding cause of each attempt at the first step, or else its category.
pub(super) fn failures(run: &Value) -> Vec<&str> {
    let attempts = run["steps"][0]["attempts"].as_array().unwrap().iter();
    attempts
        .map(|attempt| {
            attempt["failure_causes"][0].as_str().or(attempt["failure_category"].as_str()).unwrap_or("none")
        })
        .collect()
}

pub(super) fn report(sandbox: &Sandbox) -> String {
    sandbox.run(&["report", "last"]).exits(0).stdout
}
