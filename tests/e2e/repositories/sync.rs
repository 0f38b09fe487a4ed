//! `remuda sync`: a run's branch is brought up to date, and an agent is paid only if that needs one.

use serde_json::Value;

use super::agent::{RUN, commit, everywhere, failures, notes, run, sandbox, shell, turn, turns};
use crate::faults::metered_agent;
use crate::local::plan;
use crate::support::{Outcome, Process, Sandbox, of_steps};

/// A finished run whose step copies `name` to `copy`, and checks that they are the same.
fn finish_a_run(sandbox: &Sandbox, flags: &[&str]) -> Value {
    commit(
        sandbox,
        &[
            ("name", "old\n"),
            ("tests/name", "old\n"),
            ("plan.md", "# Plan\n- copy it `accept: cmp name copy`\n"),
        ],
    );
    turn(sandbox, "cp name copy; echo ours >> README.md");
    let run = run(sandbox, flags).exits(0).json();
    sandbox.write("turns", "");
    run
}

fn sync(sandbox: &Sandbox, flags: &[&str]) -> Outcome {
    sandbox.run(&[&["sync", "last", "--json"], flags].concat())
}

fn holds(sandbox: &Sandbox, commit: &str) -> bool {
    sandbox.git(&["rev-list", commit, "--not", "remuda/plan"]).is_empty()
}

#[test]
fn a_clean_merge_is_checked_and_delivered_with_no_turn() {
    everywhere(|sandbox| {
        let first = finish_a_run(sandbox, &["--check", "echo >> $SANDBOX/checked"]);
        sync(sandbox, &[]).exits(0).says("nothing to merge");
        commit(sandbox, &[("news", "")]);
        sandbox
            .run(&[&RUN[..], &["--check", "echo >> $SANDBOX/checked"]].concat())
            .exits(0)
            .says("remuda sync");
        sandbox.write("checked", "");

        let synced = sync(sandbox, &[]).exits(0).json();

        assert_eq!(
            (of_steps(&synced, "verified"), turns(sandbox), sandbox.lines("checked").len()),
            (vec!["true".into()], 0, 1)
        );
        assert_eq!((&synced["branch"], &synced["previous_run_id"]), (&first["branch"], &first["run_id"]));
        assert!(holds(sandbox, "main") && holds(sandbox, first["head"].as_str().unwrap()));
        assert_eq!(sandbox.git(&["log", "-1", "--format=%s", "remuda/plan"]), "Merge main into remuda/plan");
    });
}

#[test]
fn the_last_run_is_the_last_one_here_that_had_steps() {
    let sandbox = sandbox();
    let first = finish_a_run(&sandbox, &[]);
    commit(&sandbox, &[("news", "")]);
    sandbox.run(&["init", "--check", "true"]).exits(0);
    shell(
        &sandbox,
        "git init -q ../other; cp plan.md ../other; cd ../other; git add .; git commit -qm Other",
    );
    turn(&sandbox, "touch name copy");
    let mut elsewhere = sandbox.remuda(&RUN);
    Process::spawn(elsewhere.current_dir(sandbox.path("other"))).wait().exits(0);

    let synced = sync(&sandbox, &[]).exits(0).json();

    assert_eq!(synced["previous_run_id"], first["run_id"]);
    assert!(holds(&sandbox, "main"));
}

#[test]
fn every_sync_of_a_failed_run_says_that_its_work_is_unfinished() {
    let sandbox = sandbox();
    commit(&sandbox, &[("plan.md", "# Plan\n1. one\n2. two `accept-file: two`\n")]);
    let failed = run(&sandbox, &["--attempts", "1"]).exits(1).json();
    let warning = format!("run {} has not succeeded (1 of 2 steps", failed["run_id"].as_str().unwrap());

    for news in ["first", "second"] {
        commit(&sandbox, &[(news, "")]);
        sync(&sandbox, &[]).exits(0).says(&warning);
    }

    turn(&sandbox, "touch two");
    sandbox.run(&RUN).exits(0);
    for news in ["third", "fourth"] {
        commit(&sandbox, &[(news, "")]);
        let synced = sync(&sandbox, &[]).exits(0);
        assert!(!synced.stderr.contains("has not succeeded"), "{synced:?}");
    }
}

#[test]
fn an_agent_resolves_a_conflict_with_the_base_branch() {
    for commits in ["", "git commit -qam Resolve"] {
        everywhere(|sandbox| {
            finish_a_run(sandbox, &["--protect", "tests/"]);
            commit(sandbox, &[("README.md", "A project.\ntheirs\n"), ("tests/name", "edited on main\n")]);
            turn(sandbox, &format!("sed -i '/^[<=>]/d' README.md; {commits}"));

            let synced = sync(sandbox, &[]).exits(0).json();

            assert_eq!((turns(sandbox), notes(&synced["steps"][0])), (1, vec![]));
            assert!(sandbox.read("prompt-2").contains("these files conflict:\n- README.md\n"));
            assert_eq!(sandbox.git(&["show", "remuda/plan:README.md"]), "A project.\nours\ntheirs");
            assert_eq!(sandbox.git(&["show", "remuda/plan:tests/name"]), "edited on main");
            assert!(holds(sandbox, "main"));
        });
    }
}

#[test]
fn an_agent_mends_what_the_base_branch_broke() {
    everywhere(|sandbox| {
        finish_a_run(sandbox, &[]);
        commit(sandbox, &[("name", "new\n")]);
        turn(sandbox, "cp name copy");

        sync(sandbox, &["--attempts", "1"]).exits(0);

        assert!(sandbox.read("prompt-2").contains("`cmp name copy` exits 0. The end of its output"));
        assert_eq!((sandbox.git(&["show", "remuda/plan:copy"]), turns(sandbox)), ("new".into(), 1));
        assert!(holds(sandbox, "main"));
    });
}

#[test]
fn a_merge_that_is_dropped_or_left_unresolved_is_not_delivered() {
    let sandbox = sandbox();
    let first = finish_a_run(&sandbox, &["--attempts", "1"]);
    commit(&sandbox, &[("README.md", "A project.\ntheirs\n")]);
    for script in ["true", "git commit -qam Markers", "git reset -q --hard"] {
        turn(&sandbox, script);
        sandbox.write("turns", "");

        let failed = sync(&sandbox, &[]).exits(1).json();

        assert_eq!((failures(&failed), turns(&sandbox)), (vec!["merge_conflict"; 2], 1), "{script}");
        assert_eq!(sandbox.git(&["rev-parse", "remuda/plan"]), first["head"].as_str().unwrap());
    }

    turn(&sandbox, "sed -i '/^[<=>]/d' README.md");
    let retried = sandbox.json(&["retry", "last", "sync"]);
    sandbox.json(&["watch", &retried["run_id"].as_str().unwrap()[..12]]);
    assert!(holds(&sandbox, "main"));
}

#[test]
fn a_check_that_a_later_step_outdated_sends_no_agent() {
    let sandbox = sandbox();
    let steps = [
        ("draft `accept: test -e draft`", "echo ours > draft"),
        ("finish `accept: test -e done`", "mv draft done"),
    ];
    commit(&sandbox, &[("plan.md", &plan(&[("1.", &steps)]))]);
    sandbox.run(&["run", "plan.md", "--provider", "shell"]).exits(0);
    shell(
        &sandbox,
        "git checkout -qb release; touch news; git add news; git commit -qm News; git checkout -q main",
    );

    sync(&sandbox, &["--onto", "release"]).exits(0).says("had stopped holding");
    assert!(holds(&sandbox, "release"));

    // A script cannot resolve anything, so the conflict is reported at once.
    commit(&sandbox, &[("done", "theirs\n")]);
    assert_eq!(failures(&sync(&sandbox, &["--onto", "main"]).exits(1).json()), ["merge_conflict"]);
    sync(&sandbox, &["--onto", "nowhere"]).exits(2).says("--onto");
}

#[test]
fn syncs_share_what_the_run_left_of_its_budget() {
    let sandbox = Sandbox::new();
    metered_agent(&sandbox, "cp name copy; echo finished");
    commit(&sandbox, &[("name", "old\n"), ("plan.md", "# Plan\n- copy it `accept: cmp name copy`\n")]);
    let first = sandbox.json(&["run", "plan.md", "--provider", "metered", "--budget", "0.0055"]);
    let sync = |name: &str| {
        commit(&sandbox, &[("name", name)]);
        sandbox.run(&["sync", first["run_id"].as_str().unwrap()]).code
    };

    let codes: Vec<_> =
        ["a", "b", "c", "d", "e", "f"].into_iter().map(sync).take_while(|code| *code != Some(3)).collect();

    assert!((1..5).contains(&codes.len()) && codes.iter().all(|code| *code == Some(0)), "{codes:?}");
    // Each turn costs $0.001, and the sync that the cap paused may have begun one.
    assert!((1 + codes.len()..=5).contains(&sandbox.lines("billed").len()));
}

#[test]
fn a_run_that_conflicts_with_new_commits_names_sync() {
    let sandbox = sandbox();
    commit(&sandbox, &[("plan.md", "# Plan\n1. one\n2. two [approval]\n")]);
    turn(&sandbox, "echo ours >> README.md");
    sandbox.run(&RUN).exits(3);
    commit(&sandbox, &[("README.md", "A project.\ntheirs\n")]);
    sandbox.run(&RUN).exits(3).says("`remuda sync ");

    turn(&sandbox, "sed -i '/^[<=>]/d' README.md");
    sync(&sandbox, &[]).exits(0);

    let again = sandbox.run(&RUN).exits(3);
    assert!(!again.stderr.contains("conflict") && holds(&sandbox, "main"), "{again:?}");
    assert_eq!(of_steps(&again.json(), "state"), ["done", "awaiting_approval"]);
}
