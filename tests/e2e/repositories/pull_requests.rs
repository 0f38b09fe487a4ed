//! A pull request goes to the right branch of the right repository.

use super::branches::{EXPORT, LOGIN, ORIGIN_URL, at_origin, id_of, run, with_origin};
use crate::support::{Fleet, Sandbox, locally_and_on_a_fleet};

/// GitHub cannot be reached from a test, so a script stands in for `gh` and records its arguments.
fn with_gh(sandbox: &Sandbox) {
    with_origin(sandbox);
    sandbox.script("gh", "[ $1 = --version ] && exit; printf '%s\\n' \"$@\" > $SANDBOX/gh; echo pull/1");
    sandbox.git(&["branch", "release-2"]);
    sandbox.git(&["tag", "v1"]);
    sandbox.git(&["push", "--quiet", "origin", "release-2", "v1"]);
}

/// The arguments that say where the pull request goes.
#[track_caller]
fn pull_request(sandbox: &Sandbox, branch: &str, flags: &[&str]) -> String {
    run(sandbox, LOGIN, &[&["--pr", "--branch", branch], flags].concat()).exits(0).says("Opened pull/1");
    let arguments = sandbox.lines("gh");
    [&arguments[2..3], &arguments[6..]].concat().join(" ")
}

#[test]
fn a_pull_request_targets_the_branch_that_the_work_is_for() {
    locally_and_on_a_fleet(with_gh, |sandbox| {
        assert_eq!(pull_request(sandbox, "a", &["--base", "release-2"]), "--head=a --base=release-2");
        assert_eq!(pull_request(sandbox, "b", &["--base", "origin/release-2"]), "--head=b --base=release-2");
        assert_eq!(pull_request(sandbox, "c", &["--base", "v1"]), "--head=c");
        sandbox.git(&["switch", "--quiet", "release-2"]);
        assert_eq!(pull_request(sandbox, "d", &[]), "--head=d --base=release-2");
        sandbox.git(&["switch", "--quiet", "--create", "mine", "--track", "origin/release-2"]);
        assert_eq!(pull_request(sandbox, "e", &["--fresh"]), "--head=e --base=release-2");

        sandbox.git(&["switch", "--quiet", "--create", "unpushed"]);
        run(sandbox, EXPORT, &["--pr"]).says("will target unpushed, which origin does not have");
    });
}

#[test]
fn a_pull_request_that_is_opened_later_from_another_branch_still_targets_the_runs_base() {
    locally_and_on_a_fleet(with_gh, |sandbox| {
        sandbox.git(&["switch", "--quiet", "release-2"]);
        let finished = run(sandbox, LOGIN, &[]).exits(0).json();
        sandbox.git(&["switch", "--quiet", "main"]);

        sandbox.run(&["fetch", id_of(&finished), "--pr"]).exits(0);

        assert_eq!(sandbox.lines("gh")[6..], ["--base=release-2"]);
    });
}

#[test]
fn a_pull_request_for_a_url_targets_its_base_if_that_is_a_branch() {
    let mut sandbox = Sandbox::new();
    with_gh(&sandbox);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let url = sandbox.expand(ORIGIN_URL);
    let from = |branch, base| pull_request(&sandbox, branch, &["--repo", &url, "--base", base]);

    assert_eq!(from("a", "release-2"), format!("--head=a --repo={url} --base=release-2"));
    assert_eq!(from("b", "v1"), format!("--head=b --repo={url}"));
}

#[test]
fn a_pull_request_from_a_fork_goes_to_its_parent() {
    const FORK: &str = "git@git.example.invalid:me/app.git";
    const PARENT: &str = "https://git.example.invalid/acme/app";
    let sandbox = Sandbox::new();
    with_gh(&sandbox);
    sandbox.git(&["clone", "--quiet", "--bare", ".", "$SANDBOX/parent.git"]);
    sandbox.git(&["config", "url.$SANDBOX/origin.git.insteadOf", FORK]);
    sandbox.git(&["config", "url.$SANDBOX/parent.git.insteadOf", PARENT]);
    sandbox.git(&["remote", "set-url", "origin", FORK]);
    sandbox.git(&["remote", "add", "--fetch", "upstream", PARENT]);
    let to_parent =
        |branch, base| format!("--head=me:{branch} --repo=git.example.invalid/acme/app --base={base}");

    assert_eq!(pull_request(&sandbox, "a", &[]), to_parent("a", "main"));
    assert_eq!(pull_request(&sandbox, "b", &["--base", "upstream/release-2"]), to_parent("b", "release-2"));
    let stacked = pull_request(&sandbox, "c", &["--base", "a"]);
    assert_eq!(stacked, "--head=c --repo=git.example.invalid/me/app --base=a");

    sandbox.git(&["remote", "rename", "origin", "fork"]);
    sandbox.git(&["remote", "rename", "upstream", "origin"]);
    sandbox.git(&["config", "remote.pushDefault", "fork"]);
    assert_eq!(pull_request(&sandbox, "d", &[]), to_parent("d", "main"));
    assert_eq!(at_origin(&sandbox, &["show", "d:login"]), "made");
}
