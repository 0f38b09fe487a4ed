//! The branch holds what the user would have committed, and nothing that a turn leaves loses the rest.

use nix::sys::signal::Signal;

use super::agent::{
    RUN, commit, delivered, everywhere, failures, notes, report, run, sandbox, shell, turn, turns, with_agent,
};
use crate::support::{Fleet, Sandbox, as_ordinary_user, is_alive, tool, wait_until};

/// Like git-crypt, it finds its key through the repository that it runs in.
fn with_cipher(sandbox: &Sandbox, scope: &str) {
    sandbox.script(
        "cipher",
        "test -e \"$(git rev-parse --git-dir)/key\" -o -e $SANDBOX/node-key && tr a-z n-za-m",
    );
    sandbox.write("repo/.git/key", "");
    for (key, value) in [("clean", "cipher"), ("smudge", "cipher"), ("required", "true")] {
        sandbox.git(&["config", scope, &format!("filter.cipher.{key}"), value]);
    }
    commit(sandbox, &[(".gitattributes", "vault/** filter=cipher\n"), ("vault/old.env", "old\n")]);
}

fn history(sandbox: &Sandbox) -> String {
    sandbox.git(&["log", "--all", "--patch", "--no-textconv"])
}

#[test]
fn the_users_filters_apply_in_both_directions() {
    let sandbox = sandbox();
    with_cipher(&sandbox, "--local");
    for script in
        ["echo secret > vault/new.env", "echo secret > vault/new.env; git add -A; git commit -qm Add"]
    {
        turn(&sandbox, &format!("grep -qx old vault/old.env; {script}"));

        run(&sandbox, &["--check", "grep -qx old vault/old.env && grep -qx secret vault/new.env"]).exits(0);

        assert_eq!(sandbox.git(&["cat-file", "blob", "remuda/plan:vault/new.env"]), "frperg");
        assert!(!history(&sandbox).contains("secret"));
    }
}

#[test]
fn a_file_whose_filter_fails_or_is_not_on_the_node_is_never_committed() {
    let mut sandbox = sandbox();
    with_cipher(&sandbox, "--local");
    let assert_refused = |sandbox: &Sandbox, script: &str| {
        turn(sandbox, &format!("echo made > made; {script}"));
        let outcome = run(sandbox, &[]).exits(1);
        assert_eq!(failures(&outcome.json()), ["filter"], "{script}");
        assert!(notes(&outcome.json()["steps"][0])[0].starts_with("unfiltered vault/"), "{script}");
        assert!(!history(sandbox).contains("secret") && history(sandbox).contains("+made"), "{script}");
        outcome
    };
    turn(&sandbox, "echo secret > vault/new.env; rm $SANDBOX/repo/.git/key");
    assert_eq!(failures(&run(&sandbox, &[]).exits(1).json()), ["filter"]);
    assert!(!history(&sandbox).contains("secret"));
    sandbox.write("repo/.git/key", "");

    sandbox.git(&["config", "filter.cipher.clean", "test %f != vault/new.env && cipher"]);
    assert_refused(&sandbox, "echo secret > vault/new.env");

    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    assert_refused(&sandbox, "echo secret > vault/new.env").says("your git filter `cipher`");
    assert_refused(&sandbox, "echo secret > vault/old.env; git commit -qam Edit");

    // A file that was committed and removed again is in no file of the tree, and must be in no commit.
    turn(
        &sandbox,
        "echo secret > vault/x; git add -A; git commit -qm Add; git rm -q vault/x; echo made > made",
    );
    run(&sandbox, &[]).exits(0);
    assert!(!history(&sandbox).contains("secret"));
}

#[test]
fn a_node_runs_a_filter_of_its_own_configuration() {
    everywhere(|sandbox| {
        with_cipher(sandbox, "--global");
        sandbox.write("node-key", "");
        turn(sandbox, "echo secret > vault/new.env");
        run(sandbox, &["--check", "grep -qx old vault/old.env"]).exits(0);
        assert_eq!(sandbox.git(&["cat-file", "blob", "remuda/plan:vault/new.env"]), "frperg");
    });
}

#[test]
#[ignore = "needs git-lfs"]
fn a_local_run_reads_and_writes_the_users_large_files() {
    let sandbox = sandbox();
    std::os::unix::fs::symlink(tool("git-lfs"), sandbox.path("bin/git-lfs")).unwrap();
    sandbox.git(&["lfs", "install", "--local"]);
    commit(&sandbox, &[(".gitattributes", "*.bin filter=lfs -text\n"), ("old.bin", "old\n")]);
    commit(&sandbox, &[(".remuda.toml", "[workspace]\nmax_file_bytes = 1000\n")]);
    turn(&sandbox, "seq 5000 >> old.bin");

    run(&sandbox, &["--check", "grep -qx old old.bin"]).exits(0);

    assert!(sandbox.git(&["cat-file", "blob", "remuda/plan:old.bin"]).starts_with("version https://git-lfs"));
    sandbox.git(&["checkout", "--quiet", "remuda/plan", "--", "old.bin"]);
    assert_eq!(sandbox.lines("repo/old.bin").len(), 5001);
}

#[test]
fn the_submitters_ignore_rules_apply_and_the_nodes_do_not() {
    let mut sandbox = sandbox();
    sandbox.write("my-ignore", "\u{feff}.env\r\n*.swp");
    sandbox.git(&["config", "core.excludesFile", "$SANDBOX/my-ignore"]);
    sandbox.write("repo/.git/info/exclude", "scratch/\n!kept.swp\n");
    sandbox.write("home/.config/git/ignore", "wanted\n");
    let write = "mkdir scratch; touch .env a.swp kept.swp scratch/x wanted";
    let test = |sandbox: &Sandbox| {
        for script in [write.to_owned(), format!("{write}; git add -A; git commit -qm All")] {
            turn(sandbox, &script);
            run(sandbox, &["--check", "test ! -e .env"]).exits(0);
            assert_eq!(delivered(sandbox), ["kept.swp", "wanted"], "{script}");
        }
    };
    test(&sandbox);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    test(&sandbox);

    // With no file named, git reads the user's default one.
    sandbox.git(&["config", "--unset", "core.excludesFile"]);
    run(&sandbox, &[]).exits(0);
    assert_eq!(delivered(&sandbox), [".env", "a.swp", "kept.swp"]);
}

#[test]
fn line_ends_are_converted_as_the_user_has_them() {
    everywhere(|sandbox| {
        sandbox.git(&["config", "core.autocrlf", "input"]);
        turn(sandbox, r"printf 'a\r\nb\r\n' > made");
        run(sandbox, &["--check", "test ! -e made || test $(wc -c < made) = 4"]).exits(0);
        assert_eq!(sandbox.git(&["cat-file", "-s", "remuda/plan:made"]), "4");
    });
}

#[test]
fn a_file_over_a_hundred_megabytes_stays_out_and_both_are_told() {
    let sandbox = sandbox();
    turn(&sandbox, "echo made > made; dd if=/dev/zero of=dump bs=1 count=1 seek=106000000 2> /dev/null");

    let run = run(&sandbox, &[]).exits(0).json();

    assert_eq!(failures(&run), ["file_too_large", "none"]);
    assert!(sandbox.read("prompt-2").contains("`dump` is over the limit"));
    assert_eq!(notes(&run["steps"][0]), ["too_large dump"]);
    assert!(report(&sandbox).contains("dump"));
    assert_eq!(delivered(&sandbox), ["made"]);
}

#[test]
fn a_file_over_the_limit_is_in_no_commit_however_it_came() {
    let cases = [
        "seq 9999 > big; git add -A; git commit -qm Big",
        "seq 9999 > big; git add -A; git commit -qm Big; git rm -q big; git commit -qm Gone",
        "seq 9999 >> README.md",
    ];
    everywhere(|sandbox| {
        commit(sandbox, &[(".remuda.toml", "[workspace]\nmax_file_bytes = 10000\n")]);
        for script in cases {
            turn(sandbox, &format!("echo made > made; {script}"));
            run(sandbox, &["--attempts", "1", "--check", "test ! -e big && ! grep -q 9999 README.md"])
                .exits(0);
            assert_eq!(delivered(sandbox), ["made"], "{script}");
            assert!(!history(sandbox).contains("+9999"), "{script}");
        }
    });
}

const HOOK: &str = "#!/bin/sh\n! git diff --cached | grep -q '^+.*SECRET'\n";

#[test]
fn a_run_says_once_that_hooks_do_not_run_and_init_makes_one_a_check() {
    everywhere(|sandbox| {
        commit(sandbox, &[("scripts/hooks/pre-commit", HOOK)]);
        sandbox.git(&["config", "core.hooksPath", "scripts/hooks"]);
        turn(sandbox, "echo SECRET > made");
        let said = run(sandbox, &[]).exits(0).stderr;
        assert_eq!(
            said.matches("git hooks, such as scripts/hooks/pre-commit, do not run").count(),
            1,
            "{said}"
        );

        sandbox.run(&["init"]).exits(0).says("--hook makes scripts/hooks/pre-commit a check");
        sandbox.run(&["init", "--hook"]).exits(0).says("pass on the base");

        let refused = run(sandbox, &["--attempts", "1"]).exits(1);
        assert!(!refused.stderr.contains("do not run"));
        turn(sandbox, "echo harmless > made");
        run(sandbox, &[]).exits(0);
    });
}

#[test]
fn each_way_of_keeping_a_hook_is_noticed() {
    for (path, remedy) in [
        (".husky/pre-commit", "init --hook"),
        (".githooks/pre-commit", "init --hook"),
        (".pre-commit-config.yaml", "init --hook"),
        (".git/hooks/pre-commit", "commit it"),
    ] {
        let sandbox = sandbox();
        sandbox.write(&format!("repo/{path}"), HOOK);
        shell(&sandbox, &format!("chmod +x {path}; git add -A; git commit -qnm Hook"));
        run(&sandbox, &[]).exits(0).says(path).says(remedy);
    }
}

#[test]
fn what_cannot_be_read_or_committed_is_named_and_the_rest_is_kept() {
    if !as_ordinary_user() {
        return;
    }
    let cases: [(&str, &str, &[&str]); 7] = [
        ("echo x > shut; chmod 000 shut", "made_readable shut", &["made", "shut"]),
        ("mkdir -p a/b; echo x > a/b/c; chmod 000 a/b a", "made_readable a", &["a/b/c", "made"]),
        ("mkfifo .gitignore", "special_file .gitignore", &["made"]),
        ("mkdir a; mkfifo a/.gitattributes; touch a/b", "special_file a/.gitattributes", &["a/b", "made"]),
        ("mkdir .GIT; touch .GIT/x", "refused_by_git .GIT/x", &["made"]),
        ("ln -s made .gitmodules", "refused_by_git .gitmodules", &["made"]),
        (
            "git init -q app; touch app/x; rm .git/HEAD; mkfifo .git/HEAD .git/objects/info/http-alternates",
            "nested_repository app",
            &["app/x", "made"],
        ),
    ];
    everywhere(|sandbox| {
        for (script, note, files) in cases {
            turn(sandbox, &format!("echo made > made; {script}"));

            let run = run(sandbox, &["--check", "true", "--attempts", "1"]).exits(0).json();

            assert_eq!(notes(&run["steps"][0])[0], note);
            assert_eq!(delivered(sandbox), files, "{script}");
        }
    });
}

#[test]
fn a_link_to_the_workspaces_own_path_works_in_any_clone() {
    let sandbox = sandbox();
    turn(&sandbox, "mkdir docs; ln -s \"$PWD/README.md\" docs/index.md");
    run(&sandbox, &["--check", "true"]).exits(0);
    assert_eq!(sandbox.git(&["show", "remuda/plan:docs/index.md"]), "../README.md");
}

#[test]
fn a_git_call_that_never_ends_does_not_keep_a_cancelled_run() {
    let sandbox = Sandbox::new();
    with_agent(&sandbox);
    sandbox.script("hang", "echo $$ >> $SANDBOX/pids; exec sleep 999");
    sandbox.git(&["config", "filter.hang.clean", "hang"]);
    commit(&sandbox, &[(".gitattributes", "made filter=hang\n")]);
    let mut running = sandbox.spawn(&RUN);
    let pid = sandbox.wait_for_lines("pids", 1).remove(0);

    running.signal(Signal::SIGINT);

    running.wait().exits(3);
    wait_until("the filter to end", || !is_alive(&pid));
    assert_eq!(turns(&sandbox), 1);
}
