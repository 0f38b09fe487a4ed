//! ralphex's flags and wrapper scripts.

mod import;

use crate::support::{Sandbox, of_steps};

const PLAN: &str = "# Notes\n\n## Validation Commands\n- `test -e README.md`\n\n\
    ### Task 1: First\n- [ ] write a note\n\n### Task 2: Second\n- [ ] write another\n";

/// A wrapper of the minimal kind: deltas, then an empty `result`.
fn wrapped(body: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let delta = r#"delta() { echo "{\"type\":\"content_block_delta\",\"delta\":{\"type\":\"text_delta\",\"text\":\"$1\"}}"; }"#;
    let result = r#"echo '{"type":"result","result":""}'"#;
    sandbox
        .script("wrapper", &format!("{delta}\nprintf '[%s]' \"$@\" >$SANDBOX/arguments\n{body}\n{result}"));
    sandbox.write("repo/plan.md", PLAN);
    sandbox.commit_all();
    sandbox
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[test]
fn a_minimal_wrapper_runs_a_tasks_plan_unchanged() {
    let sandbox = wrapped("grep -o '^- . . write.*' >>notes.txt; delta 'Wrote '; delta 'it.'");
    let run = sandbox.json(&["run", "plan.md", "--claude-command", "../bin/wrapper"]);
    assert_eq!(of_steps(&run, "output"), ["Wrote it."; 2]);
    assert_eq!(of_steps(&run, "verified"), ["true"; 2]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:notes.txt"]), "- [ ] write a note\n- [ ] write another");
    assert_eq!(sandbox.git(&["show", "remuda/plan:plan.md"]), PLAN.replace("[ ]", "[x]").trim());
    let defaults = "[--dangerously-skip-permissions][--output-format][stream-json][--verbose][--print]";
    assert_eq!(sandbox.read("arguments"), defaults);

    let again = words("run plan.md --fresh --branch other --claude-command wrapper");
    sandbox.json(
        &[&again[..], &["--claude-args", "--say 'two words' --model old", "--model", "new:high"]].concat(),
    );
    assert_eq!(sandbox.read("arguments"), "[--say][two words][--model][new][--effort][high][--print]");
    sandbox.json(&words("run plan.md --fresh --branch third --claude-command wrapper --claude-args="));
    assert_eq!(sandbox.read("arguments"), "[--print]");
}

#[test]
fn a_signal_counts_when_split_across_deltas_and_never_on_stderr() {
    let arguments = words("--json run plan.md --claude-command wrapper --attempts 1");
    let split = wrapped("delta 'No. <<<RALPH'; delta 'EX:TASK_FA'; delta 'ILED>>>'");
    assert_eq!(
        split.run(&arguments).exits(1).json()["steps"][0]["attempts"][0]["failure_causes"][0],
        "gave_up"
    );
    wrapped("delta 'Done.'; echo '<<<RALPHEX:TASK_FAILED>>>' >&2").run(&arguments).exits(0);

    let reviewed = [&arguments[..], &["--review", "--external-review-tool", "none"]].concat();
    let split = wrapped("delta '<<<RALPHEX:REVIEW'; delta '_DONE>>>'");
    assert_eq!(split.run(&reviewed).exits(0).json()["review"], "passed");
    let on_stderr = wrapped("delta 'Hm.'; echo '<<<RALPHEX:REVIEW_DONE>>>' >&2");
    assert_eq!(on_stderr.run(&reviewed).exits(0).json()["review"], "unresolved");
}

#[test]
fn the_two_timeouts_are_the_turns_clocks() {
    let sandbox = wrapped("sleep 600");
    for (flag, category) in [("--session-timeout", "turn_deadline"), ("--idle-timeout", "stall_timeout")] {
        let line = format!("--json run plan.md --claude-command wrapper --attempts 1 {flag} 300ms");
        assert_eq!(
            sandbox.run(&words(&line)).exits(1).json()["steps"][0]["attempts"][0]["failure_category"],
            category
        );
    }
}

#[test]
fn flags_that_exclude_each_other_are_errors_at_start() {
    let sandbox = wrapped("delta ran");
    sandbox.script("claude", "echo >$SANDBOX/arguments");
    sandbox.git(&["switch", "--quiet", "--create", "feature"]);
    sandbox.commit_all();
    for (flags, named) in [
        ("--codex --external-only", "--codex --external-only"),
        ("--codex -c", "--codex --external-only"),
        ("--codex --external-review-tool codex", "--codex --external-review-tool"),
        ("--codex --external-review-tool custom", "--codex --external-review-tool"),
        ("--codex --custom-review-script wrapper", "--codex --custom-review-script"),
        ("--codex --claude-command wrapper", "--codex --claude-command"),
        ("--codex --claude-args=x", "--codex --claude-args"),
        ("--codex --provider claude", "--codex --provider"),
        ("--pass-claude-md", "--pass-claude-md --codex"),
        ("--external-review-tool custom", "--custom-review-script"),
        ("--external-review-tool none --custom-review-script wrapper", "--custom-review-script"),
        ("--external-review-tool none --external-only", "--external-only"),
        ("--external-review-tool codex --external-provider pi", "--external-review-tool --external-provider"),
        ("--session-timeout 1m --turn-timeout 1m", "--session-timeout --turn-timeout"),
        ("--idle-timeout 1m --stall-timeout 1m", "--idle-timeout --stall-timeout"),
        ("--claude-command missing", "--claude-command `missing`"),
        ("--custom-review-script missing", "--custom-review-script `missing`"),
        ("--claude-args='", "--claude-args quote"),
        ("--claude-command wrapper --controller http://127.0.0.1:1", "--claude-command local"),
    ] {
        for command in ["run plan.md", "review"] {
            let outcome = sandbox.run(&words(&format!("{command} {flags}"))).exits(2);
            assert!(
                named.split(' ').all(|word| outcome.stderr.contains(word)),
                "{flags}: {}",
                outcome.stderr
            );
        }
    }
    assert!(sandbox.events().iter().all(|event| event["type"] != "agent.invoked"));
    assert!(!sandbox.path("arguments").exists());
}

#[test]
fn the_flags_have_a_heading_of_their_own_in_the_help() {
    let sandbox = Sandbox::new();
    for command in ["run", "review"] {
        let help = sandbox.run(&[command, "--help"]).exits(0).stdout;
        let section = help.split("Coming from ralphex:").nth(1).unwrap().split("Everywhere:").next().unwrap();
        let flags: Vec<_> =
            section.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect();
        let expected = "claude-command claude-args codex pass-claude-md external-review-tool custom-review-script \
            session-timeout idle-timeout";
        assert_eq!(flags, words(expected));
    }
}

#[test]
fn codex_drops_a_configured_external_review_and_hints_once_at_the_users_claude_md() {
    let sandbox = wrapped("");
    sandbox.script(
        "codex",
        r#"[ "$1" != --version ] || { echo "codex-cli $(cat $SANDBOX/version)"; exit; }
        while [ "$1" != --output-last-message ]; do shift; done
        echo '<<<RALPHEX:REVIEW_DONE>>>' >"$2"; echo '{"type":"turn.completed"}'"#,
    );
    sandbox.configure("[review]\nexternal_provider = 'gemini'");
    sandbox.write("home/.claude/CLAUDE.md", "Be brief.\n");
    sandbox.write("version", "0.177.3");
    let arguments = words("--json run plan.md --fresh --review --codex --pass-claude-md");
    let run = sandbox
        .run(&arguments)
        .exits(0)
        .says("ln -s ~/.claude/CLAUDE.md")
        .says("skips the configured")
        .json();
    assert_eq!(of_steps(&run, "id"), ["1", "2", "@review", "@second.1"]);
    assert!(!sandbox.path("home/.codex").exists());

    sandbox.write("version", "0.129.0");
    let old = sandbox.run(&arguments).exits(1);
    assert!(!old.stderr.contains("ln -s"), "{}", old.stderr);
    assert_eq!(old.json()["steps"][0]["attempts"][0]["failure_causes"][0], "unsupported");
}

#[test]
fn a_wrapper_is_never_mixed_up_with_another_commands_claude_nor_escapes_its_budget() {
    let sandbox = wrapped("echo >>$SANDBOX/turns; until [ -e $SANDBOX/go ]; do sleep 0.05; done; delta done");
    let mut first = sandbox.spawn(&words("run plan.md --claude-command wrapper"));
    sandbox.wait_for_lines("turns", 1);
    sandbox.run(&["step", "go"]).exits(2).says("another command for `claude`");
    sandbox
        .run(&words("run plan.md --claude-command wrapper --claude-args=-x"))
        .exits(2)
        .says("another command");
    sandbox.write("go", "");
    first.wait().exits(0);

    sandbox.configure("[[budgets]]\nprovider = 'claude'\nusd = 5");
    sandbox.run(&words("run plan.md --fresh --claude-command wrapper")).exits(2).says("flat_usd");
}
