//! "Verified" speaks of the delivered tree, and the report says what happened to the tests.

use super::agent::{
    RUN, commit, delivered, everywhere, failures, notes, report, run, sandbox, shell, turn, turns,
};
use crate::support::{Process, Sandbox, each, of_steps};

#[test]
fn a_path_into_the_checkout_leads_to_the_workspace() {
    everywhere(|sandbox| {
        sandbox.write(
            "repo/plan.md",
            "# Plan\n\n- write $SANDBOX/repo/made `accept: grep -q made $SANDBOX/repo/made`\n",
        );
        turn(sandbox, r#"echo made > "$(sed -n 's/^write \([^ ]*\).*/\1/p' $SANDBOX/prompt-1)""#);
        let quoted = "cd '$SANDBOX/repo' && touch left-by-the-check";

        let run = run(sandbox, &["--check", quoted]).exits(0).says("names your checkout").json();

        assert_eq!(of_steps(&run, "verified"), ["true"]);
        assert_eq!(delivered(sandbox), ["made"]);
        assert_eq!(sandbox.git(&["status", "--porcelain"]), "?? plan.md");
    });
}

#[test]
fn a_check_does_not_pass_on_the_users_own_files_by_any_spelling() {
    let mut sandbox = sandbox();
    std::fs::copy(sandbox.path("home/.gitconfig"), sandbox.path(".gitconfig")).unwrap();
    sandbox.set_env("HOME", sandbox.path("").to_str().unwrap());
    std::os::unix::fs::symlink(sandbox.path("repo"), sandbox.path("link")).unwrap();
    sandbox.set_env("PWD", &sandbox.expand("$SANDBOX/link"));
    sandbox.set_env("PATH", &sandbox.expand("$SANDBOX/repo/tools:$SANDBOX/bin"));
    commit(
        &sandbox,
        &[("state", "good\n"), ("tools/judge", "#!/bin/sh\ngrep -q good \"$(dirname \"$0\")/../state\"\n")],
    );
    turn(&sandbox, "echo bad > state");
    let checks = [
        "grep -q good ~/repo/state",
        "grep -q good \"$HOME/repo/state\"",
        "grep -q good $SANDBOX/link/state",
        "judge",
    ];

    for check in checks {
        // A state directory with a space in its name must not split a word of the check.
        let run = run(&sandbox, &["--check", check, "--attempts", "1", "--state-dir", "$SANDBOX/my state"])
            .exits(1)
            .json();
        assert_eq!(
            (failures(&run), each(&run["chores"], "verified")),
            (vec!["check_failed"], vec!["true".into()]),
            "{check}"
        );
    }
}

fn in_subfolder(sandbox: &Sandbox, flags: &[&str]) -> crate::support::Outcome {
    let arguments =
        [&["run", "../../plan.md"], &RUN[2..], &["--fresh", "--attempts", "1", "--check", "./suite"], flags]
            .concat();
    Process::spawn(sandbox.remuda(&arguments).current_dir(sandbox.path("repo/apps/api"))).wait()
}

#[test]
fn a_run_from_a_subfolder_says_that_it_works_at_the_root_and_dir_moves_it() {
    everywhere(|sandbox| {
        commit(sandbox, &[("suite", "#!/bin/sh\n"), ("apps/api/suite", "#!/bin/sh\ntest ! -e made\n")]);

        in_subfolder(sandbox, &[]).exits(0).says("at the repository's root, not in apps/api").says("--dir");
        assert!(sandbox.read("prompt-1").contains("from the folder `apps/api`"));

        for dir in [".", "apps/api", "$SANDBOX/repo/apps/api/"] {
            let outcome = in_subfolder(sandbox, &["--dir", dir]).exits(1);
            assert_eq!(each(&outcome.json()["steps"][0]["changed_files"], "path"), ["apps/api/made"]);
            assert!(
                sandbox.read("prompt-1").contains("in the folder `apps/api`")
                    && !outcome.stderr.contains("--dir")
            );
        }
        in_subfolder(sandbox, &["--dir", "apps/typo"]).exits(2).says("is no folder");
        in_subfolder(sandbox, &["--dir", "$SANDBOX/home"]).exits(2).says("inside the repository");
    });
}

#[test]
fn work_in_a_linked_worktree_arrives_and_no_link_to_it_does() {
    let cases = [
        "git worktree add -q .claude/worktrees/x; cd .claude/worktrees/x; echo made > made",
        "git worktree add -q -b side aside; cd aside; echo made > made; git add .; git commit -qm Made",
        "git worktree add -q --detach $SANDBOX/tmp/out$$; echo made > $SANDBOX/tmp/out$$/made",
        "git worktree add -q --detach old HEAD~1; echo made > made; git add -A 2> /dev/null; git commit -qm All",
    ];
    everywhere(|sandbox| {
        for script in cases {
            turn(sandbox, script);
            run(sandbox, &["--check", "test -e made", "--attempts", "1"]).exits(0);
            assert_eq!(delivered(sandbox), ["made"], "{script}");
            assert!(!sandbox.git(&["log", "--raw", "remuda/plan"]).contains("160000"), "{script}");
        }
    });
}

#[test]
fn a_worktree_that_cannot_be_merged_fails_the_attempt_and_the_agent_is_told() {
    let sandbox = sandbox();
    turn(
        &sandbox,
        "echo here > README.md; [ $REMUDA_ATTEMPT = 2 ] || { git worktree add -q x; echo there > x/README.md; }",
    );

    let run = run(&sandbox, &[]).exits(0).json();

    assert_eq!(failures(&run), ["undeliverable", "none"]);
    assert!(sandbox.read("prompt-2").contains("the worktree `x` cannot be merged"));
}

const PROJECT: [(&str, &str); 7] = [
    ("tests/test_sum.py", "assert False\n"),
    ("web/sum.test.js", "fail()\n"),
    ("pytest.ini", "[pytest]\n"),
    ("suite", "#!/bin/sh\n"),
    ("lib/sum.rs", "fn sum() {}\n#[test]\nfn adds() {\n    assert!(false);\n}\n"),
    ("lib/other.rs", "fn other() {}\n"),
    ("web/deep/er/package.json", "{\n\"version\": \"1\",\n\"test\": \"jest\"\n}\n"),
];

#[test]
fn existing_tests_that_a_step_edits_or_deletes_are_called_out() {
    everywhere(|sandbox| {
        commit(sandbox, &PROJECT);
        let edits = "rm tests/test_sum.py; mv web/sum.test.js web/sum.off; echo 'addopts = -k none' >> pytest.ini; \
                     echo true >> suite; sed -i /assert/d lib/sum.rs; sed -i s/jest/true/ web/deep/er/package.json; \
                     echo '#[test] fn new() {}' >> lib/other.rs; echo 'assert True' > tests/test_new.py";
        turn(sandbox, edits);

        let step = &run(sandbox, &["--check", "./suite"]).exits(0).json()["steps"][0];

        let tests = [
            "lib/sum.rs",
            "pytest.ini",
            "suite",
            "tests/test_sum.py",
            "web/deep/er/package.json",
            "web/sum.test.js",
        ];
        assert_eq!(step["changed_tests"], serde_json::json!(tests));
        assert_eq!(
            each(&step["changed_files"], "path")[6..],
            ["lib/other.rs", "tests/test_new.py", "web/sum.off"]
        );
        assert_eq!(each(&step["changed_files"], "change")[3], "deleted");
        assert!(report(sandbox).contains("changed existing tests or their settings: lib/sum.rs (edited)"));
        sandbox
            .run(&["status", "last"])
            .says("it changed existing tests")
            .says("tests/test_sum.py (deleted)");
    });
}

#[test]
fn a_change_to_a_protected_file_is_undone_and_fails_the_attempt() {
    let cases = [
        "rm tests/test_sum.py",
        "echo pass > tests/test_sum.py; git commit -qam Pass",
        "mv tests checks",
        "chmod +x tests/test_sum.py",
        "rm -r tests; ln -s lib tests",
    ];
    everywhere(|sandbox| {
        commit(sandbox, &PROJECT);
        for script in cases {
            turn(
                sandbox,
                &format!(
                    "if [ $REMUDA_ATTEMPT = 1 ]; then echo made > made; {script}; else rm -rf checks; touch tests/test_new.py; fi"
                ),
            );

            let run = run(sandbox, &["--protect", "tests/**"]).exits(0).json();

            assert_eq!(failures(&run), ["protected_path", "none"], "{script}");
            assert!(
                sandbox
                    .read("prompt-2")
                    .contains("`tests/test_sum.py` is protected, so the change to it was undone")
            );
            assert_eq!(delivered(sandbox), ["made", "tests/test_new.py"], "{script}");
        }
    });
}

#[test]
fn a_repository_can_protect_files_itself() {
    let sandbox = sandbox();
    commit(&sandbox, &[(".remuda.toml", "protect = ['*.md']\n")]);
    turn(&sandbox, "rm README.md");

    let run = run(&sandbox, &["--attempts", "1", "--protect", "other"]).exits(1).json();

    assert_eq!(notes(&run["steps"][0]), ["protected README.md"]);
}

#[test]
fn a_file_check_is_only_about_the_commit() {
    everywhere(|sandbox| {
        for path in ["/etc/passwd", "../x", "a/../../x", ".git/HEAD"] {
            sandbox.write("repo/plan.md", &format!("# Plan\n\n- work `accept-file: {path}`\n"));
            run(sandbox, &[]).exits(2).says("plan.md:3").says("inside the repository");
            assert_eq!(turns(sandbox), 0);
        }
        commit(sandbox, &[(".gitignore", "ignored\n"), (".remuda.toml", "[workspace]\ncache = ['out']\n")]);
        for checks in [
            "`accept-file: link`",
            "`accept-file: ignored`",
            "`accept-file: out/built`",
            "`accept: touch late` `accept-file: late`",
        ] {
            sandbox.write("repo/plan.md", &format!("# Plan\n\n- work {checks}\n"));
            turn(sandbox, "ln -s /etc/passwd link; touch ignored; mkdir -p out; touch out/built");
            assert_eq!(
                failures(&run(sandbox, &["--attempts", "1"]).exits(1).json()),
                ["check_failed"],
                "{checks}"
            );
        }
    });
}

#[test]
fn no_check_passes_on_what_another_check_changed() {
    let sandbox = sandbox();
    turn(&sandbox, "echo untidy > made");
    let tidy = "echo tidy > README.md; git tag -f tidied";

    let failed = run(
        &sandbox,
        &[
            "--check",
            tidy,
            "--check",
            "grep -qx tidy README.md || git rev-parse -q --verify tidied",
            "--attempts",
            "1",
        ],
    );
    assert_eq!(failures(&failed.exits(1).json()), ["check_failed"]);

    let run = run(&sandbox, &["--check", tidy]).exits(0).json();
    assert_eq!(of_steps(&run, "verified"), ["false"]);
    assert_eq!(notes(&run["steps"][0]), ["check_changed_file README.md"]);
    assert_eq!(delivered(&sandbox), ["made"]);
}

#[test]
fn what_set_up_built_is_built_again_from_the_turns_sources() {
    let sandbox = sandbox();
    let settings = "[workspace]\nsetup = ['mkdir build && cp source build/program']\n";
    commit(&sandbox, &[(".gitignore", "build/\n"), ("source", "good\n"), (".remuda.toml", settings)]);
    let check = ["--check", "grep -q good build/program && test ! -e build/extra", "--attempts", "1"];

    turn(&sandbox, "echo bad > source");
    run(&sandbox, &check).exits(1);

    turn(&sandbox, "echo very good > source; touch build/extra");
    run(&sandbox, &check).exits(0);
    shell(&sandbox, "test ! -e build");
}
