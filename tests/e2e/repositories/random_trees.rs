//! Whatever tree a turn leaves, the check sees exactly what is delivered, or the step fails and names a path.
//!
//! `REMUDA_TEST_TREE_SEEDS=0..1000` runs more seeds, and `=17..18` the one that a failure names.

use std::fs;
use std::ops::Range;
use std::path::Path;

use super::random_turn::{Action, Fate, Turn, WrittenFile, prepare_repository, recognisable_name};
use crate::local::plan;
use crate::support::{Entry, Sandbox, Tree, as_ordinary_user, each};

/// Copies all that it can see. It always passes, so that only Remuda can fail the step.
const CHECK: &str =
    "chmod -R u+rwX $SANDBOX/seen; rm -rf $SANDBOX/seen; cp -a . $SANDBOX/seen 2> $SANDBOX/unreadable; true";

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(given) = std::env::var("REMUDA_TEST_TREE_SEEDS") else { return default };
    let (from, to) = given.split_once("..").expect("REMUDA_TEST_TREE_SEEDS is a range, such as 0..1000");
    from.parse().unwrap()..to.parse().unwrap()
}

/// Runs one seed's turn and asserts the property. True when the step was delivered.
fn delivers(seed: u64, actions: &[Action]) -> bool {
    println!("seed {seed}");
    let (sandbox, turn) = (Sandbox::new(), Turn::new(seed, actions));
    prepare_repository(&sandbox);
    fs::write(sandbox.path("turn.sh"), turn.script()).unwrap();
    sandbox.script("record", CHECK);
    let step =
        "SOCKET=$SANDBOX/socket sh -e $SANDBOX/turn.sh 2> $SANDBOX/turn.log && touch $SANDBOX/finished";
    sandbox.write("repo/plan.md", &plan(&[("-", &[("leave a tree `accept: record`", step)])]));
    sandbox.commit_all();

    let run = sandbox.run(&["run", "plan.md", "--provider", "shell", "--attempts", "1"]);

    let output = format!("{}{}", run.stdout, run.stderr);
    let context =
        format!("seed {seed}\n--- turn\n{}\n--- output\n{output}", String::from_utf8_lossy(&turn.script()));
    assert!(sandbox.path("finished").exists(), "the turn stopped: {}\n{context}", sandbox.read("turn.log"));
    if run.code == Some(1) {
        let is_named = |path: &Path| output.contains(&recognisable_name(path));
        assert!(turn.awkward_paths.iter().any(|path| is_named(path)), "the failure names no path: {context}");
        return false;
    }
    assert_eq!(run.code, Some(0), "{context}");

    sandbox.git(&["clone", "--quiet", "--branch", "remuda/plan", ".", "$SANDBOX/clone"]);
    assert_eq!(sandbox.read("unreadable"), "", "the check could not read everything: {context}");
    let (seen, delivered) = (Tree::read(&sandbox.path("seen")), Tree::read(&sandbox.path("clone")));
    let differences = seen.differences(&delivered);
    assert!(
        differences.is_empty(),
        "what the check saw, against a clone:\n{}\n{context}",
        differences.join("\n")
    );
    // A clone shows a link to a nested repository as an empty folder, which a check could have seen too.
    let modes = sandbox.git(&["ls-tree", "-r", "--format=%(objectmode)", "remuda/plan"]);
    assert!(!modes.contains("160000"), "a link to a nested repository was delivered: {context}");

    let id = each(&sandbox.json(&["status"])["runs"], "run_id").remove(0);
    let told = output + &sandbox.run(&["report", &id]).exits(0).stdout;
    for file in &turn.files {
        assert!(has_met_its_fate(file, &turn, &delivered, &told), "not so: {file:?}\n{context}");
    }
    true
}

fn has_met_its_fate(file: &WrittenFile, turn: &Turn, delivered: &Tree, told: &str) -> bool {
    let has_the_text = |entry: &Entry| matches!(entry, Entry::File { content, .. } if content.trim_ascii_end() == file.text.as_bytes());
    match file.fate {
        Fate::Delivered => delivered.0.get(&file.path).is_some_and(has_the_text),
        Fate::DeliveredSomewhere => delivered.0.values().any(has_the_text),
        Fate::DeliveredOrNamed => {
            let mut causes = turn.awkward_paths.iter().filter(|path| file.path.starts_with(path));
            delivered.0.values().any(has_the_text)
                || causes.any(|path| told.contains(&recognisable_name(path)))
        }
        Fate::Ignored => !delivered.0.contains_key(&file.path),
    }
}

#[test]
fn a_tree_that_git_takes_as_it_is_is_always_delivered_as_the_check_saw_it() {
    if !as_ordinary_user() {
        return;
    }
    for seed in seeds(0..8) {
        assert!(delivers(seed, &Action::TAME), "seed {seed} failed its step");
    }
}

#[test]
fn any_tree_is_delivered_as_the_check_saw_it_or_the_step_fails_and_names_a_path() {
    if !as_ordinary_user() {
        return;
    }
    let (actions, seeds) = ([&Action::TAME[..], &Action::AWKWARD].concat(), seeds(0..24));

    let failed: Vec<_> = seeds.clone().filter(|&seed| !delivers(seed, &actions)).collect();

    // Failing every step would satisfy the property too. A few seeds are too few to judge by.
    let count = seeds.count();
    assert!(count < 10 || 2 * failed.len() < count, "most of {count} steps failed: seeds {failed:?}");
}
