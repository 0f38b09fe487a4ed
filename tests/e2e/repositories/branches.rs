//! Tests the delivery of branches: each plan gets its own, the printed merge command works, pull requests have the
//! right target, and a repository URL with a secret in it is refused.

use std::fs;

use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use serde_json::Value;

use crate::local::plan;
use crate::support::{Fleet, Outcome, Process, Sandbox, each, locally_and_on_a_fleet};

const LOGIN: &str = "specs/login/tasks.md";
const EXPORT: &str = "specs/export/tasks.md";
const ORIGIN_URL: &str = "file://$SANDBOX/origin.git";

/// Writes a plan whose one step makes `file`, and notes that it ran.
fn write_plan(sandbox: &Sandbox, path: &str, file: &str) {
    let script = format!("echo made > {file}; echo {file} >> $SANDBOX/ran");
    sandbox.write(&format!("repo/{path}"), &plan(&[("- [ ]", &[(&format!("make {file}"), &script)])]));
}

fn with_origin(sandbox: &Sandbox) {
    sandbox.configure("[bindings.shell]\n[node]\nrepositories = ['file://$SANDBOX/*']");
    sandbox.git(&["clone", "--quiet", "--bare", ".", "$SANDBOX/origin.git"]);
    sandbox.git(&["remote", "add", "origin", "$SANDBOX/origin.git"]);
    write_plan(sandbox, LOGIN, "login");
    write_plan(sandbox, EXPORT, "export");
}

fn sandbox_with_origin() -> Sandbox {
    let sandbox = Sandbox::new();
    with_origin(&sandbox);
    sandbox
}

fn run(sandbox: &Sandbox, path: &str, flags: &[&str]) -> Outcome {
    sandbox.run(&[&["run", path, "--provider", "shell", "--json"], flags].concat())
}

#[track_caller]
fn branch_of(sandbox: &Sandbox, path: &str, flags: &[&str]) -> String {
    run(sandbox, path, flags).exits(0).json()["branch"].as_str().unwrap().to_owned()
}

fn id_of(run: &Value) -> &str {
    run["run_id"].as_str().unwrap()
}

#[track_caller]
fn at_origin(sandbox: &Sandbox, arguments: &[&str]) -> String {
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
fn submit_together(fleet: &Fleet, requests: Vec<pb::SubmitRunRequest>) -> Vec<tonic::Result<pb::Run>> {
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

fn api_request(url: &str, key: &str, branch: &str) -> pb::SubmitRunRequest {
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

/// Runs a plan from `folder`, and then the last line that the run printed.
#[track_caller]
fn run_and_merge(sandbox: &Sandbox, folder: &str, arguments: &[&str]) -> String {
    let mut remuda = sandbox.remuda(&[&["run", "--provider", "shell"], arguments].concat());
    let printed = Process::spawn(remuda.current_dir(sandbox.path(folder))).wait().exits(0).stdout;
    let command = printed.lines().last().unwrap().trim().to_owned();
    Process::spawn(sandbox.command("sh").args(["-c", &command]).current_dir(sandbox.path(folder)))
        .wait()
        .exits(0);
    command
}

#[test]
fn the_printed_command_merges_a_plan_that_is_untracked_staged_modified_or_ignored() {
    locally_and_on_a_fleet(with_origin, |sandbox| {
        sandbox.write("repo/.gitignore", "ignored.md\n");
        sandbox.write("repo/modified.md", "An older plan.\n");
        write_plan(sandbox, "committed.md", "committed");
        sandbox.commit_all();
        assert_eq!(run_and_merge(sandbox, "repo", &["committed.md"]), "git merge remuda/committed");

        for state in ["untracked", "staged", "modified", "ignored"] {
            let path = format!("{state}.md");
            write_plan(sandbox, &path, state);
            if state == "staged" {
                sandbox.git(&["add", &path]);
            }

            let command = run_and_merge(sandbox, "repo", &[&path]);

            assert!(command.contains(&format!("-- {path} && ")), "{command}");
            assert_eq!(sandbox.read(&format!("repo/{state}")), "made\n");
            assert_eq!(sandbox.git(&["status", "--porcelain"]), "", "{state}");
        }
    });
}

#[test]
fn the_printed_command_takes_any_included_file_and_keeps_the_users_other_work() {
    let sandbox = sandbox_with_origin();
    let lines = "1\n2\n3\n4\n5\n6\n7\n8\n";
    sandbox.write("repo/shared", lines);
    sandbox.commit_all();
    let names = ["it's $(touch hacked).txt", "[a].txt", ":odd", "new\nline\x1b[31m"];
    for name in names.map(String::from).into_iter().chain((0..20).map(|number| format!("data/{number}"))) {
        sandbox.write(&format!("repo/{name}"), "included\n");
    }
    sandbox.write("repo/README.md", "Included too.\n");
    sandbox.write("repo/shared", &lines.replace('8', "mine"));
    sandbox.write("repo/a.txt", "mine\n");
    sandbox.write(
        "repo/specs/plan.md",
        &plan(&[("-", &[("edit", "sed -i s/1/step/ shared; echo more >> data/0")])]),
    );
    let includes = names.iter().chain(&["data", "README.md"]).map(|name| format!("--include=../{name}"));
    let arguments: Vec<_> = includes.chain(["plan.md".to_owned()]).collect();

    let command =
        run_and_merge(&sandbox, "repo/specs", &arguments.iter().map(String::as_str).collect::<Vec<_>>());

    assert!(command.contains(" data/ "), "{command}");
    assert_eq!(sandbox.git(&["rev-parse", "HEAD"]), sandbox.git(&["rev-parse", "remuda/plan"]));
    assert_eq!(sandbox.read("repo/data/0"), "included\nmore\n");
    assert_eq!(sandbox.read("repo/shared"), lines.replace('1', "step").replace('8', "mine"));
    assert_eq!(sandbox.git(&["status", "--porcelain"]), "M shared\n?? a.txt");
}

#[test]
fn the_printed_command_merges_into_the_base_and_loses_no_later_edit_of_the_plan() {
    let sandbox = sandbox_with_origin();
    sandbox.git(&["branch", "release-2"]);
    let main = sandbox.git(&["rev-parse", "main"]);
    let edit = "touch made; echo 'An afterthought.' >> $SANDBOX/edited; until [ -e $SANDBOX/go ]; do sleep 0.05; done";
    sandbox.write("repo/plan.md", &plan(&[("-", &[("wait", edit)])]));

    std::thread::scope(|scope| {
        scope.spawn(|| {
            sandbox.wait_for_lines("edited", 1);
            sandbox.write("repo/plan.md", "Rewritten meanwhile.\n");
            sandbox.write("go", "");
        });
        run_and_merge(&sandbox, "repo", &["plan.md", "--base", "release-2"]);
    });

    assert_eq!(sandbox.git(&["rev-parse", "main"]), main);
    assert_eq!(sandbox.git(&["rev-parse", "release-2"]), sandbox.git(&["rev-parse", "remuda/plan"]));
    assert_eq!(sandbox.git(&["show", "stash^3:plan.md"]), "Rewritten meanwhile.");
}

#[test]
fn the_command_that_fetch_prints_merges_past_newer_commits_and_staged_work_or_warns_of_a_conflict() {
    let sandbox = sandbox_with_origin();
    let [login, export] = [LOGIN, EXPORT].map(|path| run(&sandbox, path, &[]).exits(0).json());
    sandbox.write("repo/export", "Written by hand.\n");
    sandbox.git(&["add", "export"]);
    sandbox.git(&["commit", "--quiet", "--message=Newer"]);
    sandbox.write("repo/staged", "mine\n");
    sandbox.git(&["add", "staged"]);
    sandbox.run(&["fetch", id_of(&export)]).exits(0).says("conflicts with your newer commits");

    let printed = sandbox.run(&["fetch", id_of(&login)]).exits(0).stdout;
    Process::spawn(sandbox.command("sh").args(["-c", printed.lines().last().unwrap()])).wait().exits(0);

    assert_eq!(sandbox.git(&["show", "HEAD:login"]), "made");
    assert_eq!(sandbox.git(&["status", "--porcelain"]), "A  staged\n?? specs/export/");
    assert!(!sandbox.run(&["fetch", id_of(&login)]).exits(0).stdout.contains("git merge"));
}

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

const URLS_WITH_SECRETS: [&str; 6] = [
    "me:s3cret@example.invalid/r.git",
    "https://s3cret@example.invalid/r.git",
    "https://me:s3cret@example.invalid/r.git",
    "HTTP://s3cret:@example.invalid/r.git",
    "https://example.invalid/r.git?private_token=s3cret",
    "ssh://me:s3cret@example.invalid/r.git",
];

#[test]
fn a_url_with_a_token_or_a_password_is_refused_and_not_repeated() {
    locally_and_on_a_fleet(with_origin, |sandbox| {
        for url in URLS_WITH_SECRETS {
            let refused = run(sandbox, LOGIN, &["--repo", url]).exits(2).says("holds a password or a token");
            assert!(!format!("{refused:?}").contains("s3cret"), "{refused:?}");
        }
        assert_eq!(each(&sandbox.json(&["status"])["runs"], "run_id"), [""; 0]);
    });
}

#[test]
fn the_api_refuses_a_url_with_a_token_or_a_password_and_keeps_no_trace_of_it() {
    let mut sandbox = sandbox_with_origin();
    let fleet = Fleet::start(&mut sandbox, &[]);

    for answer in submit_together(&fleet, URLS_WITH_SECRETS.map(|url| api_request(url, "", "")).into()) {
        let refusal = answer.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
        assert!(!refusal.message().contains("s3cret"), "{refusal}");
    }

    assert!(!fleet.controller.stderr().contains("s3cret"));
    Process::spawn(sandbox.command("grep").args(["-r", "s3cret"]).arg(sandbox.path("state"))).wait().exits(1);
}
