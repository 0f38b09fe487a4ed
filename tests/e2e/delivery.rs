//! Getting the branch out: fetch, sign, push, pull requests, and repositories that nodes fetch.

use crate::local::plan;
use crate::support::{Fleet, Sandbox, each, tool};

fn with_plan_and_origin() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(
        "repo/plan.md",
        &plan(&[("-", &[("one", "seq 20000 | sort -R > one"), ("two", "echo 2 > two")])]),
    );
    sandbox.git(&["clone", "--quiet", "--bare", ".", "$SANDBOX/origin.git"]);
    sandbox.git(&["remote", "add", "origin", "$SANDBOX/origin.git"]);
    sandbox
}

fn on_origin(sandbox: &Sandbox) -> String {
    sandbox.git(&["--git-dir=$SANDBOX/origin.git", "rev-parse", "remuda/plan"])
}

#[test]
fn a_pull_request_is_pushed_and_opened_with_the_report_as_its_body() {
    let sandbox = with_plan_and_origin();
    sandbox.run(&["run", "plan.md", "--provider", "shell", "--pr"]).exits(2).says("--pr needs GitHub's `gh`");
    // GitHub cannot be reached from a test, so this stands in for `gh` and records how it was called.
    sandbox.script(
        "gh",
        "[ $1 = --version ] && exit; echo \"$@\" > $SANDBOX/gh
        cp \"$6\" $SANDBOX/body; echo https://example.invalid/pull/1",
    );

    sandbox
        .run(&["run", "plan.md", "--provider", "shell", "--pr"])
        .exits(0)
        .says("Opened https://example.invalid/pull/1");

    assert_eq!(on_origin(&sandbox), sandbox.git(&["rev-parse", "remuda/plan"]));
    assert!(sandbox.read("gh").starts_with("pr create --head=remuda/plan --title=Plan --body-file"));
    assert!(sandbox.read("body").contains("2 of 2 steps done"));
}

#[test]
#[ignore = "needs ssh-keygen"]
fn fetch_signs_the_runs_commits_and_changes_no_file() {
    let sandbox = with_plan_and_origin();
    std::os::unix::fs::symlink(tool("ssh-keygen"), sandbox.path("bin/ssh-keygen")).unwrap();
    assert!(
        sandbox
            .command("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(sandbox.path("key"))
            .status()
            .unwrap()
            .success()
    );
    sandbox.write("signers", &format!("test@example.invalid {}", sandbox.read("key.pub")));
    for (key, value) in [
        ("gpg.format", "ssh"),
        ("user.signingKey", "$SANDBOX/key"),
        ("gpg.ssh.allowedSignersFile", "$SANDBOX/signers"),
    ] {
        sandbox.git(&["config", key, value]);
    }
    let run = sandbox.json(&["run", "plan.md", "--provider", "shell"]);
    let signatures = || sandbox.git(&["log", "--format=%G?", "main..remuda/plan"]).replace('\n', "");
    assert_eq!(signatures(), "NNNN");

    sandbox.run(&["fetch", run["run_id"].as_str().unwrap(), "--sign"]).exits(0);

    assert_eq!(signatures(), "GGGG");
    assert_eq!(sandbox.git(&["diff", run["head"].as_str().unwrap(), "remuda/plan"]), "");
}

#[test]
fn a_branch_with_the_users_own_commits_is_never_overwritten() {
    let sandbox = with_plan_and_origin();
    let own = sandbox.git(&["commit-tree", "-p", "HEAD", "-m", "Mine", "HEAD^{tree}"]);
    sandbox.git(&["branch", "remuda/plan", &own]);

    let outcome = sandbox
        .run(&["run", "plan.md", "--provider", "shell", "--json"])
        .exits(1)
        .says("has commits that are not the run's");

    assert_eq!(sandbox.git(&["rev-parse", "remuda/plan"]), own);
    assert_eq!(
        sandbox
            .git(&["show", &format!("refs/remuda/{}/head:two", outcome.json()["run_id"].as_str().unwrap())]),
        "2"
    );
}

#[test]
fn only_a_node_that_lists_a_url_fetches_and_pushes_it() {
    let mut sandbox = with_plan_and_origin();
    sandbox.configure("[bindings.shell]");
    sandbox.write("listed.toml", "[bindings.shell]\n[node]\nrepositories = ['file://$SANDBOX/*']\n");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "unlisted", &[]);
    let run = sandbox.json(&[
        "run",
        "plan.md",
        "--provider",
        "shell",
        "--repo",
        "file://$SANDBOX/origin.git",
        "--push",
        "--detach",
    ]);
    let id = run["run_id"].as_str().unwrap();
    sandbox.run(&["status", id]).exits(0).says("list it under `[node] repositories`");

    fleet.add_node(&sandbox, "listed", &["--config", "$SANDBOX/listed.toml"]);
    let run = sandbox.json(&["watch", id]);

    assert_eq!(each(&run["chores"], "id"), ["@base", "@push"]);
    assert_eq!(on_origin(&sandbox), run["head"]);
    assert_eq!(sandbox.git(&["show", "remuda/plan:one"]).lines().count(), 20_000);
}
