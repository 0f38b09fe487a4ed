//! A turn is paid for only when the agent has something to do.

use nix::sys::signal::Signal;

use super::agent::{RUN, commit, delivered, everywhere, failures, notes, report, run, sandbox, turn, turns};
use crate::faults::{attempts, small_disk, submit};
use crate::plans::meet;
use crate::support::{Fleet, Sandbox, in_namespaces, of_steps, wait_until};

#[test]
fn packages_that_the_agent_installs_are_there_for_the_check_and_in_no_commit() {
    let cases = [
        ("package.json", "node_modules/left-pad/index.js"),
        ("Cargo.toml", "target/debug/app"),
        ("README.md", "web/node_modules/a/index.js"),
        ("README.md", "env/pyvenv.cfg"),
        ("README.md", "out/CACHEDIR.TAG"),
    ];
    for (manifest, installed) in cases {
        everywhere(|sandbox| {
            commit(sandbox, &[(manifest, r#"{"dependencies": {"left-pad": "1"}}"#)]);
            turn(
                sandbox,
                &format!(
                    "mkdir -p $(dirname {installed}); touch {installed} made; git add -A; git commit -qm All"
                ),
            );
            sandbox.write("repo/plan.md", &format!("# Plan\n- work `accept: test -e {installed}`\n"));

            run(sandbox, &[]).exits(0);

            assert_eq!((delivered(sandbox), turns(sandbox)), (vec!["made".into()], 1), "{installed}");
            assert!(!sandbox.git(&["log", "--stat", "remuda/plan"]).contains(installed));
        });
    }
}

#[test]
fn packages_that_a_repository_tracks_are_its_own_files() {
    let sandbox = sandbox();
    commit(&sandbox, &[("package.json", "{}"), ("node_modules/a/index.js", "")]);
    turn(&sandbox, "touch node_modules/a/more.js");
    run(&sandbox, &[]).exits(0).says("Workspace: Node (nothing to install)");
    assert_eq!(delivered(&sandbox), ["node_modules/a/more.js"]);
}

/// Holds a lock for a while, as a test server holds its port, and fails if another has it.
const NEEDS_THE_PORT: &str = "flock -n $SANDBOX/port sleep 1";

#[test]
fn steps_whose_checks_cannot_run_together_get_one_turn_each() {
    let mut sandbox = sandbox();
    sandbox.write("repo/plan.md", "# Plan\n- one\n- two\n- three\n- four\n");
    let test = |sandbox: &Sandbox, meeting: &str| {
        turn(sandbox, &format!("{}; touch $REMUDA_STEP_ID", meet(meeting, 4)));
        let run = run(sandbox, &["--check", NEEDS_THE_PORT]).exits(0).json();
        assert_eq!((of_steps(&run, "verified"), turns(sandbox)), (vec!["true".into(); 4], 4));
    };
    test(&sandbox, "locally");

    let mut fleet = Fleet::start(&mut sandbox, &[]);
    ["a", "b"].iter().for_each(|name| fleet.add_node(&sandbox, name, &["--slots", "2"]));
    test(&sandbox, "on-one-host");
}

/// Fails its first `times` runs after a turn.
fn fails_at_first(sandbox: &Sandbox, times: usize) {
    sandbox.write("runs", "");
    sandbox.write(
        "repo/plan.md",
        &format!(
            "# Plan\n- work `accept: echo >> $SANDBOX/runs; test $(wc -l < $SANDBOX/runs) -gt {times}`\n"
        ),
    );
    turn(sandbox, "echo once >> made");
}

#[test]
fn a_check_that_fails_once_is_run_again_and_reported_as_flaky() {
    everywhere(|sandbox| {
        fails_at_first(sandbox, 1);

        let run = run(sandbox, &[]).exits(0).json();

        assert_eq!((sandbox.git(&["show", "remuda/plan:made"]), turns(sandbox)), ("once".into(), 1));
        assert!(notes(&run["steps"][0])[0].starts_with("flaky_check echo"));
        assert!(report(sandbox).contains("is flaky"));
    });
}

#[test]
fn check_retries_sets_how_often() {
    let sandbox = sandbox();
    for (retries, failing_runs, expected_turns) in [(0, 1, 2), (3, 3, 1), (1, 2, 2)] {
        sandbox.write("repo/.remuda.toml", &format!("check_retries = {retries}\n"));
        fails_at_first(&sandbox, failing_runs);
        run(&sandbox, &[]).exits(0);
        assert_eq!(turns(&sandbox), expected_turns, "{retries} retries");
    }
}

#[test]
fn a_check_does_not_pass_the_second_time_on_what_it_wrote_the_first() {
    let sandbox = sandbox();
    let check = "test -e snapshot || { touch snapshot; false; }";
    assert_eq!(
        failures(&run(&sandbox, &["--check", check, "--attempts", "1"]).exits(1).json()),
        ["check_failed"]
    );
}

fn with_a_check_that_waits(sandbox: &Sandbox, verdict: &str) {
    let check =
        format!("echo >> $SANDBOX/checking; until [ -e $SANDBOX/go ]; do sleep 0.05; done; {verdict}");
    sandbox.write("repo/plan.md", &format!("# Plan\n- work `accept: {check}`\n"));
}

#[test]
fn a_run_that_is_interrupted_in_its_checks_goes_on_at_the_checks() {
    // The last turn leaves a bundle too large to go in a message, and the one before it leaves nothing.
    let cases = [
        (Signal::SIGINT, "echo once >> made"),
        (Signal::SIGTERM, "true"),
        (Signal::SIGKILL, "head -c 99999 /dev/urandom > made"),
    ];
    for (signal, script) in cases {
        let sandbox = sandbox();
        with_a_check_that_waits(&sandbox, "true");
        turn(&sandbox, script);
        let mut running = sandbox.spawn(&RUN);
        sandbox.wait_for_lines("checking", 1);
        running.signal(signal);
        running.wait();
        sandbox.write("go", "");

        let run = sandbox.run(&RUN).exits(0).json();

        assert_eq!((turns(&sandbox), sandbox.lines("checking").len()), (1, 2), "{signal}");
        assert_eq!(
            (of_steps(&run, "verified"), of_steps(&run, "output")),
            (vec!["true".into()], vec!["finished\n".into()])
        );
        assert_eq!(delivered(&sandbox).len(), usize::from(script != "true"));
    }
}

#[test]
fn checks_that_fail_after_an_interruption_send_the_agent_back_to_its_work() {
    let sandbox = sandbox();
    with_a_check_that_waits(&sandbox, "test $(wc -l < made) = 2");
    turn(&sandbox, "echo line >> made");
    let mut running = sandbox.spawn(&RUN);
    sandbox.wait_for_lines("checking", 1);
    running.signal(Signal::SIGINT);
    running.wait().exits(3);
    sandbox.write("go", "");

    let run = sandbox.run(&RUN).exits(0).json();

    assert_eq!(failures(&run), ["check_failed", "none"]);
    assert!(sandbox.read("prompt-2").contains("This did not hold"));
}

#[test]
fn another_node_runs_the_checks_of_a_node_that_died() {
    let mut sandbox = sandbox();
    with_a_check_that_waits(&sandbox, "test -e made");
    let mut fleet = Fleet::start(&mut sandbox, &["--lease", "3s"]);
    fleet.add_node(&sandbox, "a", &[]);
    let id = submit(&sandbox, &RUN[..4]);
    sandbox.wait_for_lines("checking", 1);
    fleet.add_node(&sandbox, "b", &[]);

    fleet.nodes[0].kill();
    sandbox.write("go", "");

    let run = sandbox.json(&["watch", &id]);
    assert_eq!((attempts(&run, "node"), of_steps(&run, "verified")), (vec!["a".into()], vec!["true".into()]));
    assert_eq!((delivered(&sandbox), turns(&sandbox)), (vec!["made".into()], 1));
}

#[test]
fn a_conflict_goes_back_to_the_agent_with_its_work() {
    everywhere(|sandbox| {
        sandbox.write("repo/plan.md", "# Plan\n- one\n- two\n");
        let work =
            format!("{}; echo $REMUDA_STEP_ID >> list; echo costly >> own-$REMUDA_STEP_ID", meet("both", 2));
        let resolve = "git status --porcelain > $SANDBOX/status; sed -i '/^[<=>]/d' list";
        turn(sandbox, &format!("if [ $REMUDA_ATTEMPT = 1 ]; then {work}; else {resolve}; fi"));

        run(sandbox, &["--attempts", "1", "--check", "true"]).exits(0);

        assert!(sandbox.read("status").contains("AA list"));
        assert!(sandbox.read("prompt-2").contains("these files conflict:\n- list\n"));
        assert!(["0.0\n0.1", "0.1\n0.0"].contains(&sandbox.git(&["show", "remuda/plan:list"]).as_str()));
        assert_eq!(sandbox.git(&["show", "remuda/plan:own-0.0", "remuda/plan:own-0.1"]), "costly\ncostly");
    });
}

#[test]
fn work_that_fails_only_beside_anothers_is_mended_rather_than_redone() {
    let sandbox = sandbox();
    sandbox.write("repo/plan.md", "# Plan\n- one\n- two\n");
    let work = format!("{}; echo 80 > $REMUDA_STEP_ID.port", meet("both", 2));
    turn(
        &sandbox,
        &format!("if [ $REMUDA_ATTEMPT = 1 ]; then {work}; else sed -i s/80/81/ $REMUDA_STEP_ID.port; fi"),
    );

    run(&sandbox, &["--attempts", "1", "--check", "test $(cat *.port | grep -c 80) -lt 2"]).exits(0);

    assert_eq!((delivered(&sandbox).len(), turns(&sandbox)), (2, 3));
    assert!(sandbox.read("prompt-2").contains("Do not do the step again"));
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_turn_that_fills_the_disk_uses_an_attempt_and_frees_its_slot() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = sandbox();
    commit(&sandbox, &[(".gitignore", "*.log\n")]);
    drop(small_disk(&sandbox, "state-a"));
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    for (script, filler) in [
        ("cat /dev/zero > dump", "dump"),
        ("yes > out.log || true", "out.log"),
        ("yes > .git/x || true", ".git/x"),
    ] {
        turn(&sandbox, &format!("echo made > made; {script}"));

        let run = run(&sandbox, &["--attempts", "1"]).exits(1).says("disk is full").json();

        assert_eq!((failures(&run), turns(&sandbox)), (vec!["disk_full"], 1), "{script}");
        assert_eq!(notes(&run["steps"][0]), [format!("filled_disk {filler}")]);
        assert_eq!(
            sandbox.git(&["show", &format!("{}:made", run["steps"][0]["saved_commit"].as_str().unwrap())]),
            "made"
        );
        wait_until("the node to take work", || Fleet::state_of(&sandbox, "a").as_deref() == Some("ready"));
    }
}

#[test]
fn an_agent_is_told_of_the_ignored_files_that_a_failed_check_did_not_see() {
    let sandbox = sandbox();
    commit(&sandbox, &[(".gitignore", "*.local\n__pycache__/\nbuilt\n")]);
    turn(&sandbox, "mkdir -p __pycache__; touch work settings.local __pycache__/a built");

    run(&sandbox, &["--attempts", "2", "--check", "touch built; test -f settings.local"]).exits(1);

    let remark = "checks do not see what git ignores or the commit lacks: settings.local]";
    assert!(sandbox.read("prompt-2").contains(remark), "{}", sandbox.read("prompt-2"));
}
