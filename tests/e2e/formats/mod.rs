//! The plans that other tools write: how they are read, run, stopped and written back.

mod reading;

use nix::sys::signal::Signal;

use crate::support::{Sandbox, of_steps};

const KIRO: &str = "# Seeds\n\n- [x] 1. Sow\n- [-] 2. Water\n- [~] 2.1 Fill the can\n- [ ]* 2.2 Sing to them\n\
                    - [ ] 3. Checkpoint\n- [ ]* 4. Paint the pots\n- [ ] 5. Checkpoint\n";
const SPEC_KIT: &str = "# Tasks: Tides\n\n## Phase 1: Setup\n\n- [ ] T001 [P] Moon\n- [ ] T002 [P] Sun\n\
                        - [ ] T003 [P] Wind\n\n## Final Phase\n\n- [ ] T004 Tide\n\n## Notes\n\n- Be exact\n";

/// Its agent keeps each prompt, and waits in the step that the file `hold` names.
fn sandbox_with(path: &str, plan: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.agent(
        "agent",
        "cat > $SANDBOX/prompt-$REMUDA_STEP_ID; echo $REMUDA_STEP_ID >> $SANDBOX/ran\n\
         while grep -qsxF $REMUDA_STEP_ID $SANDBOX/hold; do sleep 0.05; done\n\
         touch made-$REMUDA_STEP_ID; echo done",
    );
    sandbox.write(&format!("repo/{path}"), plan);
    sandbox
}

fn run_arguments<'a>(path: &'a str, flags: &[&'a str]) -> Vec<&'a str> {
    [&["run", path, "--provider", "agent", "--branch", "work", "--json"], flags].concat()
}

/// The plan on the delivered branch, byte for byte.
fn delivered(sandbox: &Sandbox, path: &str) -> String {
    let shown = sandbox.command("git").args(["show", &format!("work:{path}")]).output().unwrap();
    String::from_utf8(shown.stdout).unwrap()
}

/// Stops the run in the second of the `open` steps, runs it again, and gives the delivered plan.
#[track_caller]
fn stop_and_go_on(sandbox: &Sandbox, path: &str, format: &str, open: &[&str]) -> String {
    sandbox.commit_all();
    let arguments = run_arguments(path, &[]);
    sandbox.write("hold", open[1]);
    let mut first = sandbox.spawn(&arguments);
    sandbox.wait_for_lines("ran", 2);
    first.signal(Signal::SIGINT);
    first.wait().exits(3).says(&format!("read as {format}"));

    sandbox.write("hold", "");
    sandbox.run(&arguments).exits(0);

    assert_eq!(sandbox.lines("ran"), [&open[..2], &open[1..]].concat());
    delivered(sandbox, path)
}

#[test]
fn a_kiro_plan_comes_back_with_its_required_boxes_ticked() {
    let (path, plan) = (".kiro/specs/seeds/tasks.md", format!("\u{feff}{}", KIRO.replace('\n', "\r\n")));
    let sandbox = sandbox_with(path, &plan);
    sandbox.write("repo/.kiro/specs/seeds/requirements.md", "Grow.");

    let after = stop_and_go_on(&sandbox, path, "kiro", &["2", "3", "5"]);

    assert_eq!(after, plan.replace("[-]", "[x]").replace("[~]", "[x]").replace("[ ] ", "[x] "));
    let prompt = sandbox.read("prompt-2");
    assert!(prompt.contains("`.kiro/specs/seeds/requirements.md`") && prompt.contains("Fill the can"));
    assert!(!prompt.contains("design.md") && !prompt.contains("Sing"), "{prompt}");
}

#[test]
fn optional_tasks_that_were_skipped_run_once_they_are_asked_for() {
    let sandbox = sandbox_with("tasks.md", KIRO);
    let first = sandbox.run(&run_arguments("tasks.md", &[])).exits(0).says("left out: 2").json();
    assert_eq!(of_steps(&first, "state"), ["done", "done", "done", "skipped", "done"]);

    sandbox.run(&run_arguments("tasks.md", &["--optional"])).exits(0);

    assert_eq!(sandbox.lines("ran"), ["2", "3", "5", "2", "4"]);
    assert!(!delivered(&sandbox, "tasks.md").contains("[ ]"));
}

#[test]
fn a_spec_kit_plan_comes_back_ticked() {
    let sandbox = sandbox_with("specs/1/tasks.md", SPEC_KIT);
    sandbox.write("repo/specs/1/spec.md", "Tides.");
    let after = stop_and_go_on(&sandbox, "specs/1/tasks.md", "spec-kit", &["1", "2"]);
    assert_eq!(after, SPEC_KIT.replace("[ ]", "[x]"));
    assert!(sandbox.read("prompt-1").contains("`specs/1/spec.md`"));
}

#[test]
fn split_tasks_run_together_and_their_neighbouring_ticks_do_not_conflict() {
    let sandbox = sandbox_with("tasks.md", SPEC_KIT);
    sandbox.write("hold", "T001\nT002\nT003\n");
    let mut run =
        sandbox.spawn(&run_arguments("tasks.md", &["--split-tasks", "--check", "test -f tasks.md"]));
    sandbox.wait_for_lines("ran", 3);
    sandbox.write("hold", "");
    run.wait().exits(0);

    assert_eq!(sandbox.lines("ran")[3..], ["T004"], "no task is done twice");
    assert_eq!(delivered(&sandbox, "tasks.md"), SPEC_KIT.replace("[ ]", "[x]"));
    assert_eq!(sandbox.git(&["ls-tree", "--name-only", "work"]).matches("made-").count(), 4);
}

#[test]
fn an_openspec_plan_comes_back_ticked() {
    let plan = "## 1. Moon\n\n-\u{a0}[ ] 1.1 Phase\n- [-] 1.2 Cache\n\n## Sun\n\n- [ ] 2.1 Rise\n";
    let sandbox = sandbox_with("change/tasks.md", plan);
    sandbox.write("repo/change/proposal.md", "Sky.");
    let after = stop_and_go_on(&sandbox, "change/tasks.md", "openspec", &["1", "2"]);
    assert_eq!(after, plan.replace("[ ]", "[x]").replace("[-]", "[x]"));
    assert!(sandbox.read("prompt-2").contains("`change/proposal.md`"));
}

#[test]
fn a_prose_plan_goes_on_where_it_stopped_and_is_left_as_it_was() {
    let plan = "# Kiln\n\n## Context\n\nIt overheats.\n\n## Step 1: Probe\n\nPoll it.\n\n## Step 2: Horn\n\n\
                - loud\n\n## Verification\n\n- [ ] Listen\n";
    let sandbox = sandbox_with("plan.md", plan);
    assert_eq!(stop_and_go_on(&sandbox, "plan.md", "prose", &["1", "2"]), plan);
    assert!(sandbox.read("prompt-2").contains("It overheats."));
}

#[test]
fn a_cursor_plan_comes_back_with_its_todos_completed() {
    let plan = "---\nname: Ferry\ntodos:\n  - id: \"1.1\"\n    content: Fetch\n    status: in_progress\n  \
                - id: \"2.1\"\n    content: Draw\n    status: pending\n---\n\n## Phase 1: Read\n\nx\n\n\
                ## Phase 2: Show\n\ny\n";
    let sandbox = sandbox_with("ferry.plan.md", plan);
    let after = stop_and_go_on(&sandbox, "ferry.plan.md", "cursor", &["1", "2"]);
    assert_eq!(after, plan.replace("in_progress", "completed").replace("pending", "completed"));
}

const PRD: &str = r#"{"project": "Bells", "userStories": [
	{"id": "B", "title": "Chime", "acceptanceCriteria": ["It is heard"], "priority": 2, "passes": false},
	{"id": "A", "title": "Hang", "priority": 1, "passes": false}
]}"#;

#[test]
fn a_prd_comes_back_with_its_stories_passing() {
    let sandbox = sandbox_with("prd.json", PRD);
    assert_eq!(stop_and_go_on(&sandbox, "prd.json", "prd", &["A", "B"]), PRD.replace("false", "true"));
    assert!(sandbox.read("prompt-B").contains("- It is heard"));
}

#[test]
fn a_story_passes_in_the_commit_that_is_checked_and_not_if_that_fails() {
    let sandbox = sandbox_with("prd.json", PRD);
    let check = "grep -c true prd.json >> $SANDBOX/passing; ! test -e made-B";
    sandbox.run(&run_arguments("prd.json", &["--check", check, "--attempts", "1"])).exits(1);

    // The first count is the base's, and a check that fails is run again.
    assert_eq!(sandbox.lines("passing"), ["0", "1", "2", "2"]);
    assert_eq!(delivered(&sandbox, "prd.json"), PRD.replace("1, \"passes\": false", "1, \"passes\": true"));
}
