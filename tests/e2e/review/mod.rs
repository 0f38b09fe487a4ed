//! The review's phases, signals, limits and templates.

mod real_clis;
mod templates;

use serde_json::Value;

use crate::support::{Outcome, Sandbox, each, of_steps};

/// Agents act by step id. A test's `cases` come first; otherwise nobody finds anything.
fn reviewing(cases: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.configure("provider = 'author'\n[review]\nexternal_provider = 'outsider'");
    let body = format!(
        "cat >\"$SANDBOX/prompt-$REMUDA_STEP_ID\"
        signal() {{ echo \"<<<RALPHEX:$1>>>\"; }}
        fix() {{ echo \"$REMUDA_STEP_ID\" >>fixes.txt; echo 'Fixed.'; }}
        case $REMUDA_STEP_ID in
            {cases}
            @review | @second.? | @closing.?) signal REVIEW_DONE ;;
            @evaluate.*) signal CODEX_REVIEW_DONE ;;
            @*) echo 'NO ISSUES FOUND' ;;
            *) echo work >work.txt; echo 'Done.' ;;
        esac"
    );
    sandbox.agent("author", &body);
    sandbox.agent("outsider", &body);
    sandbox.write("repo/plan.md", "# Greeting\n\n- write it `accept-file: work.txt`\n");
    sandbox.commit_all();
    sandbox
}

fn review(sandbox: &Sandbox, flags: &[&str]) -> Outcome {
    sandbox.run(&[&["--json", "run", "plan.md", "--review"], flags].concat())
}

/// The review's steps, less the reviewers'.
fn phases(run: &Value) -> String {
    let is_phase = |id: &String| id.starts_with('@') && (!id.contains('.') || id.ends_with(char::is_numeric));
    of_steps(run, "id").into_iter().filter(is_phase).collect::<Vec<_>>().join(" ")
}

fn step<'a>(run: &'a Value, id: &str) -> &'a Value {
    run["steps"].as_array().unwrap().iter().find(|step| step["id"] == id).unwrap_or_else(|| panic!("{run:#}"))
}

#[track_caller]
fn assert_unresolved(run: &Value, why: &str) {
    assert_eq!(run["review"], "unresolved");
    assert!(each(&run["warnings"], "message").iter().any(|warning| warning.contains(why)), "{run:#}");
}

#[test]
fn findings_are_fixed_and_checked_again_and_appear_in_the_report() {
    let sandbox = reviewing(
        "@review.testing) echo 'work.txt:1 has no test'; seq 1000; echo stray >stray.txt ;;
        @review | @second.1) fix ;;",
    );
    let run = review(&sandbox, &[]).exits(0).json();
    assert_eq!(phases(&run), "@review @second.1 @second.2 @external.1 @evaluate.1");
    assert_eq!(run["review"], "passed");
    let reviewers = |lead: &str| {
        of_steps(&run, "id").iter().filter_map(|id| id.strip_prefix(lead)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(reviewers("@review."), "quality implementation testing simplification documentation");
    assert_eq!(reviewers("@second.1."), "quality implementation");
    assert_eq!(step(&run, "@external.1")["attempts"][0]["provider"], "outsider");
    assert!(sandbox.read("prompt-@review").contains("work.txt:1 has no test"));
    assert_eq!(sandbox.git(&["show", "remuda/plan:fixes.txt"]), "@review\n@second.1");
    assert!(
        !sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]).contains("stray"),
        "reviewers only read"
    );
    let report = sandbox.run(&["report", run["run_id"].as_str().unwrap()]).exits(0);
    report.says("The review **passed**").says("work.txt:1 has no test");
}

#[test]
fn giving_up_fails_the_attempt_in_a_task_and_in_each_review() {
    for (id, signal, more) in [
        ("0.0", "TASK_FAILED", ""),
        ("0.0", "FAILED", ""),
        ("@review", "TASK_FAILED", ""),
        ("@second.1", "FAILED", ""),
        ("@closing.1", "TASK_FAILED", "@evaluate.1) fix ;;"),
    ] {
        let sandbox = reviewing(&format!("{id}) touch work.txt; signal {signal} ;; {more}"));
        let run = review(&sandbox, &["--attempts", "1"]).exits(1).json();
        assert_eq!(step(&run, id)["attempts"][0]["failure_causes"][0], "gave_up", "{id}");
        assert!(run["review"].is_null());
    }
}

#[test]
fn giving_up_settles_nothing_in_an_evaluation_and_only_skips_finalize() {
    let sandbox =
        reviewing("@external.1) signal TASK_FAILED ;; @evaluate.1 | @finalize) fix; signal TASK_FAILED ;;");
    let run = review(&sandbox, &["--external-only", "--finalize", "--attempts", "1"])
        .exits(0)
        .says("not finalized")
        .json();
    assert_eq!(phases(&run), "@external.1 @evaluate.1 @external.2 @evaluate.2 @closing.1 @finalize");
    assert_eq!(step(&run, "@finalize")["state"], "skipped");
    assert!(!sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]).contains("fixes"));
}

#[test]
fn no_signal_outranks_a_failed_check() {
    for (id, signal) in [
        ("0.0", "ALL_TASKS_DONE"),
        ("0.0", "COMPLETED"),
        ("@review", "REVIEW_DONE"),
        ("@evaluate.1", "CODEX_REVIEW_DONE"),
    ] {
        let sandbox = reviewing(&format!("{id}) touch work.txt broken; signal {signal} ;;"));
        let run = review(&sandbox, &["--attempts", "1", "--check", "test ! -e broken"]).exits(1).json();
        assert_eq!(step(&run, id)["attempts"][0]["failure_category"], "check_failed", "{id}");
    }
}

#[test]
fn a_signal_counts_only_in_its_own_phase() {
    for signal in ["ALL_TASKS_DONE", "COMPLETED", "REVIEW_DONE", "CODEX_REVIEW_DONE", "PLAN_READY"] {
        let sandbox = reviewing(&format!("*) touch work.txt; signal {signal} ;;"));
        let run = review(&sandbox, &["--max-external-iterations", "1", "--finalize"]).exits(0).json();
        let closing = if signal == "CODEX_REVIEW_DONE" { "" } else { " @closing.1" };
        assert_eq!(
            phases(&run),
            format!("@review @second.1 @external.1 @evaluate.1{closing} @finalize"),
            "{signal}"
        );
        let warnings = run["warnings"].to_string();
        assert_eq!(warnings.contains("no verdict"), signal != "REVIEW_DONE", "{signal}: {warnings}");
        assert_eq!(
            warnings.contains("still had findings"),
            signal != "CODEX_REVIEW_DONE",
            "{signal}: {warnings}"
        );
    }
}

#[test]
fn a_second_review_that_reaches_its_limit_is_unresolved_whatever_it_signals() {
    let sandbox = reviewing("@second.?) fix; signal REVIEW_DONE ;;");
    let outcome = review(&sandbox, &["--max-review-iterations", "2", "--external-provider", "none"]);
    let run = outcome.exits(0).json();
    assert_eq!(phases(&run), "@review @second.1 @second.2");
    assert_unresolved(&run, "still finding things at its last round");
    sandbox.run(&["report", run["run_id"].as_str().unwrap()]).exits(0).says("The review is **unresolved**");
}

#[test]
fn an_external_review_that_reaches_its_limit_is_unresolved() {
    let sandbox = reviewing("@evaluate.*) fix ;;");
    let flags = ["--external-only", "--max-external-iterations", "2", "--review-patience", "1"];
    let run = review(&sandbox, &flags).exits(0).json();
    assert_eq!(phases(&run), "@external.1 @evaluate.1 @external.2 @evaluate.2 @closing.1");
    assert_unresolved(&run, "still had findings at its last round");
}

#[test]
fn rounds_in_a_row_that_change_nothing_are_a_stalemate() {
    let sandbox =
        reviewing("@evaluate.2) fix ;; @evaluate.*) echo \"It is meant so, says $REMUDA_STEP_ID\" ;;");
    let run = review(&sandbox, &["--external-only", "--review-patience", "2"]).exits(0).json();
    assert!(phases(&run).ends_with("@evaluate.4 @closing.1"), "{}", phases(&run));
    assert_unresolved(&run, "stalemate");
    assert!(sandbox.read("prompt-@external.4").contains("It is meant so, says @evaluate.3"));
}

#[test]
fn a_scripts_stdout_and_stderr_are_the_findings_and_its_silence_ends_the_phase() {
    let sandbox = reviewing("@evaluate.1) fix ;;");
    sandbox.script(
        "lint",
        "[ $# = 1 ] && grep -q 'second opinion' \"$1\" || exit 9
        [ -e fixes.txt ] || { echo 'on stdout'; echo 'Should we continue? (y/n)' >&2; echo 'last'; }",
    );
    let run = review(&sandbox, &["--external-only", "--custom-review-script", "lint"]).exits(0).json();
    assert_eq!(phases(&run), "@external.1 @evaluate.1 @external.2 @closing.1");
    assert_eq!(run["review"], "passed");
    assert!(sandbox.read("prompt-@evaluate.1").contains("on stdout\nShould we continue? (y/n)\nlast\n"));
}

#[test]
fn a_script_that_exits_nonzero_fails_the_run() {
    let sandbox = reviewing("");
    sandbox.script("lint", "exit 1");
    let flags = ["--external-only", "--custom-review-script", "lint", "--attempts", "1"];
    let run = review(&sandbox, &flags).exits(1).json();
    assert_eq!(step(&run, "@external.1")["state"], "failed");
}

#[test]
fn a_finalized_branch_is_checked_like_any_other_head() {
    let squash = "git reset -q --soft remuda-base && git commit -qm 'One tidy commit'; echo tidied";
    let sandbox = reviewing(&format!("@evaluate.1) fix ;; @finalize) {squash} ;;"));
    review(&sandbox, &["--external-only", "--finalize", "--check", "test -e README.md"]).exits(0);
    assert_eq!(sandbox.git(&["log", "--format=%s", "main..remuda/plan"]), "One tidy commit");

    let sandbox = reviewing(&format!("@finalize) git rm -q README.md; {squash} ;;"));
    let flags = ["--external-only", "--finalize", "--check", "test -e README.md", "--attempts", "1"];
    let run = review(&sandbox, &flags).exits(0).json();
    assert_eq!(step(&run, "@finalize")["attempts"][0]["failure_category"], "check_failed");
    assert_eq!(sandbox.git(&["show", "remuda/plan:README.md"]), "A project.");
}

#[test]
fn review_takes_the_current_branch_and_delivers_its_fixes_on_another() {
    let sandbox = reviewing("@review) git diff --name-only main...HEAD >$SANDBOX/diff; fix ;;");
    sandbox.run(&["review"]).exits(2).says("nothing to review");
    sandbox.git(&["switch", "--quiet", "--create", "feature"]);
    sandbox.write("repo/feature.txt", "new\n");
    sandbox.commit_all();
    let before = sandbox.git(&["rev-parse", "feature"]);
    let run = sandbox.json(&["review"]);
    assert_eq!(phases(&run), "@review @second.1 @external.1 @evaluate.1");
    assert_eq!(sandbox.lines("diff"), ["feature.txt"]);
    assert_eq!(
        sandbox.git(&["rev-parse", "feature", "remuda/review-feature^"]),
        format!("{before}\n{before}")
    );
    sandbox
        .run(&["review", "--external-only", "--external-provider", "none"])
        .exits(2)
        .says("--external-only");
}

#[test]
fn a_review_is_capped_and_goes_on_like_any_other_step() {
    let sandbox = reviewing("");
    let flat = sandbox.read("config.toml").replace("type =", "flat_usd = 1\ntype =");
    sandbox.write("config.toml", &flat);
    let paused = review(&sandbox, &["--budget", "7"]).exits(3).json();
    assert_eq!((phases(&paused), &paused["cost_usd"]), ("@review @second.1".to_owned(), &7.0.into()));
    let done = review(&sandbox, &["--budget", "20"]).exits(0).json();
    assert_eq!((&done["review"], &done["cost_usd"]), (&"passed".into(), &12.0.into()));
}
