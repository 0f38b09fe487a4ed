//! `plan new`.

use std::fs::{self, File};

use crate::support::{Outcome, Process, Sandbox, Terminal, of_steps};

const QUESTION: &str =
    r#"<<<RALPHEX:QUESTION>>>{"question": "Which format?", "options": ["CSV", "JSON"]}<<<RALPHEX:END>>>"#;

fn draft(task: &str) -> String {
    format!("<<<RALPHEX:PLAN_DRAFT>>>\n# Export data\n\n### Task 1: {task}\n- [ ] do it\n<<<RALPHEX:END>>>")
}

/// Its agent gives these replies in turn, and then the last one for ever.
fn replying(replies: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.configure("provider = 'planner'");
    (1..).zip(replies).for_each(|(turn, reply)| drop(sandbox.write(&format!("reply-{turn}"), reply)));
    sandbox.agent(
        "planner",
        &format!(
            "echo >>$SANDBOX/turns; turn=$(wc -l <$SANDBOX/turns); cat >$SANDBOX/prompt-$turn; touch scribble
            cat $SANDBOX/reply-$turn 2>/dev/null || cat $SANDBOX/reply-{}",
            replies.len()
        ),
    );
    sandbox
}

fn piped(sandbox: &Sandbox, input: &str, flags: &[&str]) -> Outcome {
    let input = File::open(sandbox.write("input", input)).unwrap();
    Process::spawn(sandbox.remuda(&[&["plan", "new", "export the data"], flags].concat()).stdin(input)).wait()
}

#[test]
fn a_plan_drafted_on_a_terminal_is_one_that_plan_check_accepts() {
    let sandbox = replying(&[QUESTION, &draft("Write it"), &draft("Write and test it")]);
    let mut terminal = Terminal::open(&sandbox, &["plan", "new", "export the data"]);
    terminal.expect("Which format?").expect("2. JSON").expect("your own answer: ").enter("2");
    terminal.expect("Task 1: Write it").expect("re[j]ect? ").enter("what?");
    terminal.expect("re[j]ect? ").enter("r");
    terminal.expect("What should change? ").enter("add tests");
    terminal.expect("Write and test it").expect("re[j]ect? ").enter("a");
    terminal.expect("Run it now? [y/N] ").enter("");
    assert_eq!(terminal.exit_code(), Some(0));

    let last_prompt = sandbox.read("prompt-3");
    assert!(
        ["export the data", "ANSWER: JSON", "FEEDBACK: add tests"]
            .iter()
            .all(|said| last_prompt.contains(said))
    );
    let status = sandbox.git(&["status", "--porcelain", "--untracked-files=all"]);
    let path = status.strip_prefix("?? ").unwrap();
    assert!(
        path.starts_with("docs/plans/2") && path.ends_with("-export-data.md") && !path.contains('\n'),
        "{path}"
    );
    let checked = sandbox.json(&["plan", "check", path]);
    assert_eq!(checked["format"], "tasks");
    assert!(of_steps(&checked, "title").concat().contains("Write and test it"));
    assert_eq!(sandbox.lines("turns").len(), 3);
}

#[test]
fn an_accepted_plan_can_be_run_at_once_on_what_is_left_of_the_budget() {
    let sandbox = replying(&[&draft("Write it"), "Done."]);
    sandbox.configure("flat_usd = 1");
    let mut terminal =
        Terminal::open(&sandbox, &["plan", "new", "export", "-o", "export.md", "--budget", "3"]);
    terminal.expect("re[j]ect? ").enter("a");
    terminal.expect("within the $2.00 that is left? [y/N] ").enter("y");
    assert_eq!(terminal.exit_code(), Some(0));
    assert!(sandbox.git(&["show", "remuda/export:export.md"]).contains("- [x] do it"));
}

#[test]
fn an_unusable_reply_is_sent_back_and_a_script_is_offered_no_run() {
    let sandbox =
        replying(&["<<<RALPHEX:PLAN_READY>>>", "<<<RALPHEX:PLAN_DRAFT>>> <<<RALPHEX:END>>>", &draft("Go")]);
    let outcome = piped(&sandbox, "a\ny\n", &["--output", "plan.md"]).exits(0).says("asking again");
    assert_eq!(outcome.stdout, "plan.md\n");
    assert!(sandbox.read("prompt-3").contains("This draft cannot be run"));
    piped(&sandbox, "a\n", &["--output", "plan.md"]).exits(2).says("plan.md exists");
    assert_eq!(sandbox.lines("turns").len(), 3);
}

#[test]
fn drafting_that_comes_to_nothing_says_why_and_writes_nothing() {
    let gave_up = format!("{} <<<RALPHEX:TASK_FAILED>>>", draft("Go"));
    for (reply, input, why, turns) in [
        (draft("Go").as_str(), "j\n".to_owned(), "rejected", 1),
        (&gave_up, "a\n".to_owned(), "could not do", 1),
        (QUESTION, String::new(), "the input ended", 1),
        ("just prose", String::new(), "no usable question or draft", 3),
        (QUESTION, "1\n".repeat(40), "in 30 rounds", 30),
    ] {
        let sandbox = replying(&[reply]);
        piped(&sandbox, &input, &[]).exits(1).says(why);
        assert_eq!(sandbox.lines("turns").len(), turns, "{why}");
        assert!(!fs::exists(sandbox.path("repo/docs")).unwrap());
    }
}

#[test]
fn one_budget_covers_every_round() {
    let sandbox = replying(&[QUESTION]);
    sandbox.configure("flat_usd = 1");
    piped(&sandbox, &"1\n".repeat(9), &["--budget", "2"]).exits(1).says("budget");
    assert_eq!(sandbox.lines("turns").len(), 2);
}
