//! The activity feed, as `logs` prints it.

use super::{claude, plan};
use crate::support::{Sandbox, locally_and_on_a_fleet, wait_until};

#[test]
fn logs_shows_speech_each_call_with_its_result_and_the_checks_as_they_happen() {
    let prepare = |sandbox: &Sandbox| {
        sandbox.configure("[node]\ntranscripts = true");
        claude(
            sandbox,
            r"call ls; result 'a\nb'; call 'make test'; hold; result 'no rule' true; touch made; reply Done.",
        );
        plan(sandbox, "1. Make it `accept: test -e made`");
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let mut run = sandbox.spawn(&["run", "plan.md"]);
        sandbox.wait_for_lines("held", 1);
        let mut follower = sandbox.spawn(&["logs", "last", "1", "--follow", "--text"]);
        let mut raw = sandbox.spawn(&["logs", "last", "--follow"]);
        wait_until("the running call", || follower.stdout().contains("  Bash: make test …\n"));
        sandbox.write("go", "");
        follower.wait().exits(0).says("Done.\n  $ test -e made");
        run.wait().exits(0);

        let text = sandbox.run(&["logs", "last", "1", "--text"]).exits(0).stdout;
        let expected = "Starting.\n  Bash: ls → … b\n  Bash: make test → failed\n      no rule\nDone.\n  $ test -e made → ok\n";
        assert_eq!(text.split_once('\n').unwrap().1, expected);
        let bytes = sandbox.run(&["logs", "last", "1"]).exits(0).stdout;
        assert!(bytes.starts_with(r#"{"session_id":"#), "{bytes}");
        assert_eq!(raw.wait().exits(0).stdout, bytes);
    });
}

#[test]
fn the_checks_of_a_merge_and_what_a_script_prints_are_in_the_feed() {
    let sandbox = Sandbox::new();
    let step = |name| {
        format!(
            "- {name}\n  ```sh\n  echo {name} | tee {name}; echo >>$SANDBOX/began; until [ $(wc -l <$SANDBOX/began) = 2 ]; do sleep 0.05; done\n  ```\n"
        )
    };
    plan(&sandbox, &(step("one") + &step("two")));
    sandbox.run(&["run", "plan.md", "--provider", "shell", "--check", "ls"]).exits(0);
    let logs = sandbox.run(&["logs", "last", "--text"]).exits(0);
    logs.says("step 0.0, attempt 1 on local\none\n").says("merged with the branch\n  $ ls → ok");
}

#[test]
fn a_flood_is_cut_its_checks_still_show_and_a_reader_that_stops_reading_delays_nothing() {
    let sandbox = Sandbox::new();
    let script = "seq 400000; echo >$SANDBOX/held; until [ -e $SANDBOX/go ]; do sleep 0.05; done; seq 800000";
    let mut step = sandbox.spawn(&["step", script, "--provider", "shell", "--check", "true"]);
    sandbox.wait_for_lines("held", 1);
    let mut follow = sandbox.remuda(&["logs", "last", "--follow", "--text"]);
    let mut stuck = follow.stdout(std::process::Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(stuck.stdout.as_mut().unwrap(), &mut [0; 100]).unwrap();
    sandbox.write("go", "");
    wait_until("the run", || sandbox.json(&["status"])["runs"][0]["state"] == "succeeded");
    stuck.kill().and_then(|()| stuck.wait()).unwrap();
    step.wait().exits(0);

    let text = sandbox.run(&["logs", "last", "--text"]).exits(0).stdout;
    assert!(
        text.len() < 5 << 20 && text.ends_with("The transcript may have more.\n  $ true → ok\n"),
        "{}",
        &text[text.len() - 200..]
    );
}
