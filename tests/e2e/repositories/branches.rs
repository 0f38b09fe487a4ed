//! Each plan gets a branch of its own, and never takes another's.

use std::fs;

use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use serde_json::Value;

use crate::local::plan;
use crate::support::{Fleet, Outcome, Sandbox, locally_and_on_a_fleet};

pub(super) const LOGIN: &str = "specs/login/tasks.md";
pub(super) const EXPORT: &str = "specs/export/tasks.md";
pub(super) const ORIGIN_URL: &str = "file://$SANDBOX/origin.git";

/// Writes a plan whose one step makes `file`, and notes that it ran.
pub(super) fn write_plan(sandbox: &Sandbox, path: &str, file: &str) {
    let script = format!("echo made > {file}; echo {file} >> $SANDBOX/ran");
    sandbox.write(&format!("repo/{path}"), &plan(&[("- [ ]", &[(&format!("make {file}"), &script)])]));
}

pub(super) fn with_origin(sandbox: &Sandbox) {
    sandbox.configure("[bindings.shell]\n[node]\nrepositories = ['file://$SANDBOX/*']");
    sandbox.git(&["clone", "--quiet", "--bare", ".", "$SANDBOX/origin.git"]);
    sandbox.git(&["remote", "add", "origin", "$SANDBOX/origin.git"]);
    write_plan(sandbox, LOGIN, "login");
    write_plan(sandbox, EXPORT, "export");
}

pub(super) fn sandbox_with_origin() -> Sandbox {
    let sandbox = Sandbox::new();
    with_origin(&sandbox);
    sandbox
}

pub(super) fn run(sandbox: &Sandbox, path: &str, flags: &[&str]) -> Outcome {
    sandbox.run(&[&["run", path, "--provider", "shell", "--json"], flags].concat())
}

#[track_caller]
fn branch_of(sandbox: &Sandbox, path: &str, flags: &[&str]) -> String {
    run(sandbox, path, flags).exits(0).json()["branch"].as_str().unwrap().to_owned()
}

pub(super) fn id_of(run: &Value) -> &str {
    run["run_id"].as_str().unwrap()
}

#[track_caller]
pub(super) fn at_origin(sandbox: &Sandbox, arguments: &[&str]) -> String {
    sandbox.git(&[&["--git-dir=$SANDBOX/origin.git"], arguments].concat())
}

/// Deletes Remuda's state, as if the next command ran on another machine.
fn forget_runs(sandbox: &Sandbox) {
    fs::remove_dir_all(sandbox.path("state")).unwrap();
}

/// Replaces the repository with a new clone of the origin's `main`, with the same plans.
fn clone_afresh(sandbox: &Sandbox) {
    sandbox.git(&["clone", "--quiet", "--single-branch", ORIGIN_URL, "$SANDBOX/clone"]);
    fs::rename(sandbox.path("repo/specs"), sandbox.path("clone/specs")).unwrap();
    fs::remove_dir_all(sandbox.path("repo")).unwrap();
    fs::rename(sandbox.path("clone"), sandbox.path("repo")).unwrap();
}

/// Makes `branch` at the origin with a person's commit on `parent`, and gives that commit.
fn commit_at_origin(sandbox: &Sandbox, branch: &str, parent: &str) -> String {
    let commit = at_origin(sandbox, &["commit-tree", "-p", parent, "-m", "Theirs", "main^{tree}"]);
    at_origin(sandbox, &["update-ref", &format!("refs/heads/{branch}"), &commit]);
    commit
}

#[test]
fn plans_with_one_file_name_get_a_branch_each_and_keep_it() {
    locally_and_on_a_fleet(with_origin, |sandbox| {
        write_plan(sandbox, "old/export/tasks.md", "older");
        write_plan(sandbox, "../tasks.md", "outside");
        let paths = [LOGIN, EXPORT, "old/export/tasks.md", "../tasks.md"];

        let branches = paths.map(|path| branch_of(sandbox, path, &["--push"]));

        assert_eq!(branches[..2], ["remuda/tasks", "remuda/export-tasks"]);
        for (branch, file) in branches.iter().zip(["login", "export", "older", "outside"]) {
            assert_eq!(at_origin(sandbox, &["show", &format!("{branch}:{file}")]), "made");
        }
        let trailer = ["log", "-1", "--format=%(trailers:key=Remuda-Plan,valueonly)", "remuda/export-tasks"];
        assert_eq!(sandbox.git(&trailer), EXPORT);

        // The plain name is free again, which must not make the second plan other work.
        sandbox.git(&["branch", "-D", "remuda/tasks"]);
        run(sandbox, EXPORT, &["--push"]).exits(0).says("already done");
        assert_eq!(paths.map(|path| branch_of(sandbox, path, &["--push"])), branches);
        assert_eq!(sandbox.lines("ran").len(), 4);
    });
}

#[test]
fn a_plan_with_a_new_title_replaces_its_own_branch_here_and_at_the_origin() {
    let sandbox = sandbox_with_origin();
    branch_of(&sandbox, LOGIN, &["--push"]);
    branch_of(&sandbox, EXPORT, &["--push"]);
    write_plan(&sandbox, EXPORT, "pdf");
    let file = format!("repo/{EXPORT}");
    sandbox.write(&file, &sandbox.read(&file).replace("# Plan", "# PDF"));

    assert_eq!(branch_of(&sandbox, EXPORT, &["--push"]), "remuda/export-tasks");

    assert_eq!(
        at_origin(&sandbox, &["ls-tree", "--name-only", "remuda/export-tasks"]),
        "README.md\npdf\nspecs"
    );
}

#[test]
fn a_branch_shows_whose_it_is_when_no_run_is_remembered() {
    let sandbox = sandbox_with_origin();
    branch_of(&sandbox, LOGIN, &["--push"]);
    let login = sandbox.git(&["rev-parse", "remuda/tasks"]);

    forget_runs(&sandbox);
    assert_eq!(branch_of(&sandbox, EXPORT, &[]), "remuda/export-tasks");

    forget_runs(&sandbox);
    clone_afresh(&sandbox);
    run(&sandbox, EXPORT, &["--push", "--branch", "remuda/tasks"])
        .exits(2)
        .says("remuda/tasks at origin belongs to another plan, specs/login/tasks.md");
    assert_eq!(branch_of(&sandbox, EXPORT, &["--push"]), "remuda/export-tasks");
    assert_eq!(at_origin(&sandbox, &["rev-parse", "remuda/tasks"]), login);
}

#[test]
fn another_plans_branch_cannot_be_named_until_it_is_built_on_or_deleted() {
    locally_and_on_a_fleet(with_origin, |sandbox| {
        // It commits by itself, so no trailer marks the branch.
        sandbox
            .write("repo/own.md", &plan(&[("-", &[("own", "touch own; git add own; git commit -qm Own")])]));
        branch_of(sandbox, "own.md", &["--branch", "work"]);

        run(sandbox, EXPORT, &["--branch", "work"]).exits(2).says("work belongs to another plan, own.md");
        let step = ["step", "touch step", "--provider", "shell", "--repo", ".", "--branch", "work"];
        sandbox.run(&step).exits(2).says("work belongs to another plan");
        assert_eq!(sandbox.read("ran"), "");

        branch_of(sandbox, EXPORT, &["--branch", "work", "--base", "work"]);
        assert_eq!(sandbox.git(&["show", "work:own", "work:export"]), "made");
        sandbox.git(&["branch", "-D", "work"]);
        assert_eq!(branch_of(sandbox, LOGIN, &["--branch", "work"]), "work");
    });
}

#[test]
fn a_steps_branch_that_was_made_from_a_plans_is_not_the_plans() {
    let sandbox = sandbox_with_origin();
    let plans = branch_of(&sandbox, LOGIN, &[]);
    let step = |script, base| {
        sandbox.json(&[
            "step",
            script,
            "--provider",
            "shell",
            "--repo",
            ".",
            "--base",
            base,
            "--branch",
            "work",
        ])
    };
    step("true", &plans);

    let again = step("touch again", "main");

    assert_eq!(sandbox.git(&["rev-parse", "work"]), again["head"]);
}

#[test]
fn a_persons_branch_at_the_origin_is_avoided_refused_and_never_overwritten() {
    let sandbox = sandbox_with_origin();
    let theirs = commit_at_origin(&sandbox, "remuda/tasks", "main");

    run(&sandbox, LOGIN, &["--push", "--branch", "remuda/tasks"]).exits(2).says("belongs to somebody else");
    assert_eq!(sandbox.read("ran"), "");
    assert_eq!(branch_of(&sandbox, LOGIN, &["--push"]), "remuda/login-tasks");
    assert_eq!(at_origin(&sandbox, &["rev-parse", "remuda/tasks"]), theirs);

    let reviewed = commit_at_origin(&sandbox, "remuda/login-tasks", "remuda/login-tasks");
    run(&sandbox, LOGIN, &["--push", "--fresh"])
        .exits(1)
        .says("at origin has commits that are not the run's");
    assert_eq!(at_origin(&sandbox, &["rev-parse", "remuda/login-tasks"]), reviewed);
}

#[test]
fn fetching_a_run_takes_no_branch_from_the_plan_that_has_it_now() {
    let sandbox = sandbox_with_origin();
    let login = run(&sandbox, LOGIN, &["--branch", "work"]).exits(0).json();
    sandbox.git(&["branch", "-D", "work"]);
    let export = run(&sandbox, EXPORT, &["--branch", "work", "--push"]).exits(0).json();

    sandbox.run(&["fetch", id_of(&login)]).exits(1).says("work belongs to another plan");
    assert_eq!(sandbox.git(&["rev-parse", "work"]), export["head"]);

    sandbox.git(&["branch", "-D", "work"]);
    sandbox.run(&["fetch", id_of(&login), "--push"]).exits(1).says("so it was left alone");
    assert_eq!(at_origin(&sandbox, &["rev-parse", "work"]), export["head"]);
}

#[test]
fn plans_that_nodes_push_get_a_branch_each() {
    let mut sandbox = sandbox_with_origin();
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let flags = ["--repo", ORIGIN_URL, "--push"];
    let theirs = commit_at_origin(&sandbox, "remuda/tasks", "main");

    let branches = [LOGIN, EXPORT].map(|path| branch_of(&sandbox, path, &flags));

    assert_eq!(branches, ["remuda/login-tasks", "remuda/export-tasks"]);
    assert_eq!(at_origin(&sandbox, &["rev-parse", "remuda/tasks"]), theirs);
    run(&sandbox, EXPORT, &[&flags[..], &["--branch", &branches[0]]].concat()).exits(2).says("another plan");
    assert_eq!(branch_of(&sandbox, LOGIN, &flags), branches[0]);
    assert_eq!(sandbox.lines("ran"), ["login", "export"]);
}

/// Submits all the requests at once through the API, and gives each one's run or refusal.
pub(super) fn submit_together(
    fleet: &Fleet,
    requests: Vec<pb::SubmitRunRequest>,
) -> Vec<tonic::Result<pb::Run>> {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = tonic::transport::Channel::from_shared(fleet.url.clone()).unwrap();
        let client = ClientServiceClient::new(channel.connect().await.unwrap());
        let mut calls = tokio::task::JoinSet::new();
        for request in requests {
            let mut client = client.clone();
            calls.spawn(async move { Ok(client.submit_run(request).await?.into_inner().run.unwrap()) });
        }
        calls.join_all().await
    })
}

pub(super) fn api_request(url: &str, key: &str, branch: &str) -> pb::SubmitRunRequest {
    let markdown = plan(&[("-", &[("one", "touch one")])]).into();
    let plan =
        pb::PlanSource { markdown, file_name: "tasks.md".into(), key: key.into(), ..Default::default() };
    let source = Some(pb::repository::Source::Url(url.into()));
    pb::SubmitRunRequest {
        source: Some(pb::submit_run_request::Source::Plan(plan)),
        repository: Some(pb::Repository { source, branch: branch.into(), ..Default::default() }),
        options: Some(pb::RunOptions { providers: vec!["shell".into()], ..Default::default() }),
        ..Default::default()
    }
}

fn assert_plans_submitted_at_once_get_a_branch_each(controller_arguments: &[&str]) {
    let mut sandbox = sandbox_with_origin();
    let (fleet, url) = (Fleet::start(&mut sandbox, controller_arguments), sandbox.expand(ORIGIN_URL));
    let keys = ["tickets/billing/1", "tickets/billing/2", "tickets/billing/3", "", "", ""];

    let runs = submit_together(&fleet, keys.map(|key| api_request(&url, key, "")).into());

    let mut branches: Vec<_> = runs.into_iter().map(|run| run.unwrap().branch).collect();
    branches.sort();
    branches.dedup();
    assert_eq!((branches.len(), branches[0].as_str()), (keys.len(), "remuda/tasks"), "{branches:?}");

    let named = submit_together(&fleet, ["a", "b"].map(|key| api_request(&url, key, "a\"100%")).into());
    let refusals: Vec<_> = named.iter().filter_map(|run| Some(run.as_ref().err()?.code())).collect();
    assert_eq!(refusals, [tonic::Code::FailedPrecondition]);

    let elsewhere = submit_together(&fleet, vec![api_request(&format!("{url}2"), "c", "")]).remove(0);
    assert_eq!(elsewhere.unwrap().branch, "remuda/tasks", "another repository's branches do not count");
}

#[test]
fn plans_submitted_at_once_through_the_api_get_a_branch_each() {
    assert_plans_submitted_at_once_get_a_branch_each(&[]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn plans_submitted_at_once_to_postgresql_get_a_branch_each() {
    let postgres = crate::support::Postgres::start(&[]);
    assert_plans_submitted_at_once_get_a_branch_each(&["--database", &postgres.url]);
}
