//! Submodules are in a workspace as the user has them, and a change that the branch cannot carry is no success.

use super::agent::{commit, delivered, everywhere, failures, notes, run, sandbox, shell, turn};
use crate::support::Sandbox;

const GIT: &str = "git -c protocol.file.allow=always";

/// Adds `lib`, which has two commits and a submodule of its own.
fn add_submodules(sandbox: &Sandbox) {
    shell(
        sandbox,
        &format!(
            "cd $SANDBOX; git init -q inner; echo inner > inner/file; git -C inner add .; git -C inner commit -qm Inner
             git init -q lib; cd lib; echo old > code; echo '*.o' > .gitignore
             {GIT} submodule -q add $SANDBOX/inner deep; git add .; git commit -qm Old
             echo new > code; git commit -qam New
             cd $SANDBOX/repo; {GIT} submodule -q add $SANDBOX/lib lib; {GIT} submodule -q update --init --recursive
             git commit -qm Submodule"
        ),
    );
}

#[test]
fn submodules_come_from_the_users_own_clone() {
    everywhere(|sandbox| {
        add_submodules(sandbox);
        // Nothing else has this commit, and the origins are gone.
        shell(
            sandbox,
            "cd lib; echo unpushed > code; git commit -qam Local; cd ..; git commit -qam Move; rm -rf ../lib ../inner",
        );
        turn(sandbox, "cat lib/code lib/deep/file > made; touch lib/built.o");
        let check = "grep -q unpushed lib/code && test ! -e lib/built.o && test -z \"$(git status --porcelain)\" \
                     && git submodule status | grep -q '^ .* lib'";

        run(sandbox, &["--check", check, "--require-passing-base", "--attempts", "1"]).exits(0);

        assert_eq!(sandbox.git(&["show", "remuda/plan:made"]), "unpushed\ninner");
        assert_eq!(delivered(sandbox), ["made"]);
    });
}

#[test]
fn a_change_inside_a_submodule_fails_the_step_and_is_named() {
    let cases = [
        ("echo fixed > lib/code", "lib"),
        ("echo fixed > lib/more", "lib"),
        (
            "cd lib; echo fixed > code; git -c user.name=A -c user.email=a@b commit -qam Fix; cd ..; git commit -qam Move",
            "lib",
        ),
        ("echo fixed > lib/deep/file", "lib/deep"),
        ("rm -rf lib/.git; echo fixed > lib/code", "lib"),
    ];
    everywhere(|sandbox| {
        add_submodules(sandbox);
        for (script, path) in cases {
            turn(sandbox, script);

            let run = run(sandbox, &["--check", "true"]).exits(1).json();

            // It is told once, and then not paid to try again.
            assert_eq!(failures(&run), ["undeliverable"; 2], "{script}");
            assert_eq!(notes(&run["steps"][0]), [format!("submodule_changed {path}")], "{script}");
            assert!(sandbox.read("prompt-2").contains("the branch cannot carry"));
        }
    });
}

#[test]
fn a_submodule_that_the_user_has_not_checked_out_is_empty_and_takes_no_change() {
    everywhere(|sandbox| {
        add_submodules(sandbox);
        sandbox.git(&["submodule", "deinit", "--quiet", "--force", "lib"]);
        assert_eq!(notes(&run(sandbox, &[]).exits(0).json()["steps"][0]), ["missing_submodule lib"]);

        turn(sandbox, "echo fixed > lib/code");
        let run = run(sandbox, &["--check", "test -e lib/code", "--attempts", "1"]).exits(1).json();
        assert_eq!(failures(&run), ["undeliverable"]);
    });
}

#[test]
fn a_submodule_can_move_to_a_published_commit_or_be_removed() {
    let sandbox = sandbox();
    add_submodules(&sandbox);

    turn(&sandbox, "git -C lib checkout -q HEAD~1");
    run(&sandbox, &["--check", "grep -q old lib/code"]).exits(0);
    assert_eq!(
        sandbox.git(&["rev-parse", "remuda/plan:lib"]),
        sandbox.git(&["-C", "lib", "rev-parse", "HEAD~1"])
    );

    turn(&sandbox, "rm -rf lib .gitmodules");
    run(&sandbox, &["--check", "test ! -e lib"]).exits(0);
    assert_eq!(delivered(&sandbox), [".gitmodules", "lib"]);
}

#[test]
fn a_change_inside_a_submodule_of_a_repository_at_a_url_fails_the_step() {
    let sandbox = sandbox();
    add_submodules(&sandbox);
    sandbox.git(&["config", "--global", "protocol.file.allow", "always"]);
    commit(&sandbox, &[("other", "")]);
    let from_url = ["--repo", "file://$SANDBOX/repo", "--check", "test -e lib/deep/file", "--attempts", "1"];
    run(&sandbox, &from_url).exits(0);

    turn(&sandbox, "echo fixed > lib/code");
    assert_eq!(failures(&run(&sandbox, &from_url).exits(1).json()), ["undeliverable"]);
}
