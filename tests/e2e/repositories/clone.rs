//! A workspace has the refs and the history that the user's own clone has, however that was made.

use super::agent::{commit, delivered, everywhere, run, sandbox, shell, turn};
use crate::support::Sandbox;

const COMPARISONS: &str = "git diff --quiet main...HEAD -- README.md && git merge-base origin/main HEAD";

fn passes(sandbox: &Sandbox, check: &str, flags: &[&str]) {
    run(sandbox, &[&["--check", check, "--require-passing-base", "--attempts", "1"], flags].concat())
        .exits(0);
}

#[test]
fn the_base_branch_its_twin_and_its_tags_are_there() {
    everywhere(|sandbox| {
        shell(sandbox, "git tag -a -m One v1; git commit -q --allow-empty -m Later; git tag light");
        commit(sandbox, &[("plan.md", "# Plan\n- work\n")]);
        passes(
            sandbox,
            &format!("{COMPARISONS} && git describe | grep ^v1- && git describe --tags | grep ^light-"),
            &[],
        );

        // The same base, which the node has by now, with a tag that it has not.
        shell(sandbox, "git tag -a -m Two v2");
        passes(sandbox, "git describe | grep ^v2", &[]);

        shell(
            sandbox,
            "git update-ref refs/remotes/origin/main v1^{}; git checkout -qb feature/x; git commit -q --allow-empty -m X",
        );
        passes(
            sandbox,
            &format!(
                "{COMPARISONS} && git log main..feature/x | grep X && git describe origin/main | grep -x v1"
            ),
            &[],
        );

        shell(sandbox, "git checkout -q --detach");
        passes(sandbox, COMPARISONS, &[]);
    });
}

#[test]
fn origin_has_the_users_address_without_its_secret_and_takes_no_push() {
    everywhere(|sandbox| {
        shell(sandbox, "git remote add origin https://me:secret@git.invalid/acme/app.git");
        passes(sandbox, "test $(git remote get-url origin) = https://git.invalid/acme/app.git", &[]);

        shell(sandbox, "git remote set-url origin 'https://git.invalid/acme/app.git?token=secret'");
        passes(sandbox, "test -z \"$(git remote)\"", &[]);

        shell(sandbox, "git init -q --bare ../origin; git remote set-url origin $SANDBOX/origin");
        passes(sandbox, "git ls-remote origin && ! git push origin HEAD:refs/heads/pushed", &[]);
        assert_eq!(sandbox.git(&["ls-remote", "origin"]), "");
    });
}

#[test]
fn a_repository_at_a_url_has_its_branches_and_tags() {
    let sandbox = sandbox();
    shell(
        &sandbox,
        "git tag -a -m One v1; git branch release; git commit -q --allow-empty -m Later; git tag -a -m Two v2",
    );
    let url = ["--repo", "file://$SANDBOX/repo"];

    passes(&sandbox, &format!("{COMPARISONS} && git describe | grep ^v2"), &url);
    let of_release = format!("{COMPARISONS} && git rev-parse origin/release && git describe | grep ^v1");
    passes(&sandbox, &of_release, &[&url[..], &["--base", "release"]].concat());
}

/// Replaces the repository with a clone of it that was made with these flags.
fn clone_with(sandbox: &Sandbox, flags: &str) {
    for version in ["one", "two", "three"] {
        commit(sandbox, &[("data/file", version)]);
        sandbox.git(&["tag", "-a", "-m", version, version]);
    }
    shell(
        sandbox,
        &format!(
            "git config uploadpack.allowFilter true; git config uploadpack.allowAnySHA1InWant true; cd $SANDBOX
             mv repo origin; git clone -q {flags} file://$SANDBOX/origin repo; cp origin/plan.md repo"
        ),
    );
}

#[test]
fn a_partial_clone_works() {
    for flags in ["--filter=blob:none", "--filter=tree:0", "--filter=blob:none --sparse"] {
        everywhere(|sandbox| {
            clone_with(sandbox, flags);
            sandbox.write("repo/plan.md", "# Plan\n1. one\n2. two\n");
            turn(sandbox, "cat data/file >> made");

            passes(sandbox, "git describe", &[]);
            assert_eq!(
                (sandbox.git(&["show", "remuda/plan:made"]), delivered(sandbox)),
                ("threethree".into(), vec!["made".into()])
            );

            // Its commit is on the node by now, and its files are not even in the user's clone.
            passes(sandbox, "git describe", &["--base", "one", "--branch", "older"]);
            assert_eq!(sandbox.git(&["show", "older:made"]), "oneone", "{flags}");
        });
    }
}

#[test]
fn a_shallow_clone_and_a_linked_worktree_work() {
    let sandbox = sandbox();
    clone_with(&sandbox, "--depth=2");
    passes(&sandbox, "git describe | grep ^three", &[]);

    shell(&sandbox, "echo scratch > .git/info/exclude; mv $SANDBOX/repo $SANDBOX/first; cd $SANDBOX/first");
    let add = ["-C", "$SANDBOX/first", "worktree", "add", "-q", "-b", "side", "$SANDBOX/repo"];
    std::fs::create_dir(sandbox.path("repo")).unwrap();
    sandbox.git(&add);
    sandbox.write("repo/plan.md", "# Plan\n- work\n");
    turn(&sandbox, "touch made scratch");
    passes(&sandbox, "git rev-parse side main", &[]);
    assert_eq!(delivered(&sandbox), ["made"]);
}
