//! Steps that get nowhere: how little they waste, and what the user is told afterwards.

use super::{GIVE_UP, claude, plan};
use crate::faults::attempts;
use crate::support::{Process, Sandbox};

#[test]
fn giving_up_twice_with_nothing_changed_ends_the_step_and_the_report_says_why() {
    let sandbox = Sandbox::new();
    claude(
        &sandbox,
        &format!("echo half >parser.py; reply 'The fixture data/orders.csv is missing. {GIVE_UP}'"),
    );
    plan(&sandbox, "1. Parse the orders");
    sandbox.run(&["run", "plan.md"]).exits(1).says("Step 1 said:\n  The fixture data/orders.csv is missing.");

    let run = sandbox.json(&["status", "last"]);
    assert_eq!(attempts(&run, "failure_category").len(), 2);
    let next =
        format!("remuda retry --note 'what to do differently' {} 1\n", run["run_id"].as_str().unwrap());
    sandbox
        .run(&["report", "last"])
        .says("data/orders.csv is missing")
        .says("It changed: parser.py (added)")
        .says(&next);

    claude(&sandbox, &format!("echo more >>parser.py; reply '{GIVE_UP}'"));
    let progressing = sandbox.run(&["run", "plan.md", "--json"]).exits(1).json();
    assert_eq!(attempts(&progressing, "failure_category").len(), 4);
}

#[test]
fn escalate_gives_later_attempts_stronger_models_and_each_gets_its_chance() {
    for (setting, models) in
        [("'opus'", &["none", "opus"][..]), ("['sonnet', 'opus:max']", &["none", "sonnet", "opus"])]
    {
        let sandbox = Sandbox::new();
        claude(
            &sandbox,
            &format!(
                "echo \"$* --model none\" | grep -o 'model [a-z]*' | head -1 >>$SANDBOX/models; reply '{GIVE_UP}'"
            ),
        );
        sandbox.write("repo/.remuda.toml", &format!("escalate = {setting}"));
        plan(&sandbox, "1. Try");
        sandbox.run(&["run", "plan.md"]).exits(1);
        assert_eq!(sandbox.read("models").replace("model ", "").lines().collect::<Vec<_>>(), models);
    }
    let sandbox = Sandbox::new();
    sandbox.configure("escalate = 3");
    sandbox.run(&["status"]).exits(2).says("config.toml:2: write a string, or a list of strings");
}

#[test]
fn a_turn_that_repeats_one_call_is_ended_and_told_so() {
    // Past the limit it holds, so that only being ended lets the run go on.
    for (setting, calls, is_ended) in
        [("", 50, true), ("", 49, false), ("max_repeats = 5", 5, true), ("max_repeats = 0", 60, false)]
    {
        let sandbox = Sandbox::new();
        sandbox.configure(setting);
        let then = if is_ended { "hold" } else { "reply ok" };
        claude(
            &sandbox,
            &format!(
                "heard 'kept repeating' && reply ok; for n in $(seq {calls}); do call make; result same; done; {then}"
            ),
        );
        let run = sandbox.json(&["step", "x"]);
        let expected: &[_] = if is_ended { &[r#"["repetition"]"#, "[]"] } else { &["[]"] };
        assert_eq!(attempts(&run, "failure_causes"), expected, "{setting} {calls}");
    }
}

#[test]
fn a_schema_failure_names_the_field_to_the_user_and_the_model_and_quotes_nothing_of_the_answer() {
    let sandbox = Sandbox::new();
    let schema = r#"{"required": ["total"], "properties": {"items": {"items": {"properties": {"price": {"type": "number"}},
        "additionalProperties": {"type": "number"}}}}}"#;
    sandbox.write("schema.json", schema);
    sandbox.configure("[node]\ntranscripts = false");
    sandbox.agent("plain", r#"cat >$SANDBOX/prompt; echo '{"items": [{"price": "SECRET", "SECRET": "x"}]}'"#);
    let outcome = sandbox
        .run(&["step", "x", "--provider", "plain", "--schema", "$SANDBOX/schema.json", "--attempts", "2"])
        .exits(1);
    for told in [outcome.stderr, sandbox.read("prompt"), sandbox.run(&["report", "last"]).stdout] {
        let named = ["`total` is missing", "`items.0.price` breaks the rule `type`", "`items.0.*`"];
        assert!(named.iter().all(|field| told.contains(field)) && !told.contains("SECRET"), "{told}");
    }
}

#[test]
fn a_script_gives_its_exit_status_and_no_hint_in_a_report_leads_to_the_report() {
    let sandbox = Sandbox::new();
    let step = |script, more: &[&str]| {
        sandbox.run(&[&["step", script, "--provider", "shell", "--attempts", "1"], more].concat())
    };
    step("exit 7", &[]).exits(1).says("exit status 7");
    sandbox.run(&["report", "last"]).says("exit status 7");
    step("true", &["--check", "seq 100; false"]).exits(1);
    assert!(!sandbox.run(&["report", "last"]).says("99\n100\n").stdout.contains("remuda report"));
}

#[test]
fn the_commands_in_a_report_work_as_pasted_whatever_a_steps_id_is() {
    for id in ["two words", "-x", "$(touch pwned)", "`touch pwned`'", "**a** <b> | [c](d)"] {
        let sandbox = Sandbox::new();
        std::os::unix::fs::symlink(sandbox.binary(), sandbox.path("bin/remuda")).unwrap();
        claude(&sandbox, &format!("touch work; reply '{GIVE_UP}'"));
        plan(&sandbox, &format!("- Try\n  ```ralph-task\n  {}\n  ```", serde_json::json!({"id": id})));
        sandbox.run(&["run", "plan.md", "--attempts", "1"]).exits(1);
        let report = sandbox.run(&["report", "last"]).stdout;
        for verb in ["remuda diff", "remuda retry --note"] {
            let command = report.lines().find(|line| line.starts_with(verb)).unwrap();
            Process::spawn(sandbox.command("bash").args(["-c", command])).wait().exits(0);
        }
        assert!(!sandbox.path("repo/pwned").exists());
    }
}
