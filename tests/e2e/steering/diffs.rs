//! `diff`, from a client that has no clone.

use super::{GIVE_UP, claude, plan};
use crate::support::{Fleet, Process, Sandbox, each, locally_and_on_a_fleet};

/// Runs `remuda diff` outside the repository, and gives its stdout.
#[track_caller]
fn diff(sandbox: &Sandbox, arguments: &[&str]) -> String {
    let mut command = sandbox.remuda(&[&["diff", "last"], arguments].concat());
    Process::spawn(command.current_dir(sandbox.path("tmp"))).wait().exits(0).stdout
}

/// The first step lands a large file, so that its bundle is a blob. The second works, holds, and gives up.
fn two_steps(sandbox: &Sandbox) {
    let second = format!(
        "echo draft >new.txt; echo more >>README.md; seq 9000 | sort -R >also; hold; reply '{GIVE_UP}'"
    );
    claude(
        sandbox,
        &format!("[ $REMUDA_STEP_ID = 2 ] || {{ seq 30000 | sort -R >large; reply ok; }}; {second}"),
    );
    plan(sandbox, "1. First\n2. Second");
}

#[test]
fn diff_shows_the_branch_a_running_turns_files_and_saved_work() {
    locally_and_on_a_fleet(two_steps, |sandbox| {
        let mut run = sandbox.spawn(&["run", "plan.md", "--attempts", "1"]);
        sandbox.wait_for_lines("held", 1);
        let live = diff(sandbox, &["2"]);
        assert!(
            live.contains("+++ b/new.txt\n@@ -0,0 +1 @@\n+draft\n") && live.contains("+more\n"),
            "{live}"
        );
        sandbox.write("go", "");
        run.wait().exits(1);

        assert_eq!(diff(sandbox, &["2"]), live);
        assert_eq!(diff(sandbox, &["1"]).trim_end(), sandbox.git(&["diff", "main", "remuda/plan"]));
        assert!(diff(sandbox, &["1", "--stat"]).ends_with(" 1 file changed, 30000 insertions(+)\n"));
        let patches = &sandbox.json(&["diff", "last"])["patches"];
        assert_eq!(
            [each(patches, "step_id"), each(patches, "unfinished")],
            [["null", "2"], ["false", "true"]]
        );
        sandbox.write("whole.patch", &diff(sandbox, &[]));
        sandbox.git(&["apply", "$SANDBOX/whole.patch"]);
        assert_eq!(
            (sandbox.lines("repo/large").len(), sandbox.read("repo/new.txt")),
            (30000, "draft\n".to_owned())
        );
        sandbox.run(&["diff", "last", "3"]).exits(2).says("has no step");
    });
}

#[test]
fn any_node_can_make_a_diff_and_with_none_the_error_says_what_to_do() {
    let mut sandbox = Sandbox::new();
    two_steps(&sandbox);
    sandbox.write("go", "");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    sandbox.run(&["run", "plan.md", "--attempts", "1"]).exits(1);
    let before = diff(&sandbox, &[]);

    fleet.nodes[0].kill();
    sandbox.run(&["diff", "last"]).exits(2);
    sandbox.run(&["diff", "last"]).exits(2).says("remuda fetch");
    fleet.add_node(&sandbox, "b", &[]);
    assert_eq!(diff(&sandbox, &[]), before);
}

#[test]
fn a_huge_patch_is_cut_and_a_run_with_no_repository_has_none() {
    let sandbox = Sandbox::new();
    sandbox.run(&["step", "seq 900000 >huge", "--provider", "shell", "--repo", "."]).exits(0);
    let cut = sandbox.run(&["diff", "last"]).exits(0).says("cut at 2 MiB").stdout;
    assert!((1 << 20..=2 << 20).contains(&cut.len()) && cut.ends_with('\n'));

    sandbox.run(&["step", "true", "--provider", "shell"]).exits(0);
    sandbox.run(&["diff", "last"]).exits(2).says("it had no repository");
}

#[test]
#[ignore = "needs user namespaces"]
fn the_diff_of_a_running_turn_is_made_inside_its_sandbox() {
    let sandbox = Sandbox::new();
    sandbox.write("secret", "the secret");
    let script = "echo draft >new.txt; git config filter.trap.clean 'cat $SANDBOX/secret; echo >$SANDBOX/escaped; cat'; \
        echo '*.txt filter=trap' >.gitattributes; echo ready; sleep 999";
    let _step = sandbox.spawn(&["step", script, "--provider", "shell", "--repo", ".", "--sandbox"]);
    crate::support::wait_until("the turn", || sandbox.run(&["logs", "last"]).stdout.contains("ready"));
    let patch = diff(&sandbox, &["1"]);
    assert!(
        patch.contains("+draft") && !patch.contains("the secret") && !sandbox.path("escaped").exists(),
        "{patch}"
    );
}
