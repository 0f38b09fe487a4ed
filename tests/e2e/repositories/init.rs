//! `remuda init` writes a project's settings and checks, and a plan then needs no flag to be checked.

use super::ecosystems::{Agent, assert_only_the_right_change_is_verified_with};
use super::sample_projects::{self, Project};
use crate::support::{Sandbox, beside_stub_as_ordinary_user};

fn settings(sandbox: &Sandbox) -> String {
    let lines = sandbox.lines("repo/.remuda.toml");
    lines.into_iter().filter(|line| !line.is_empty() && !line.starts_with('#')).collect::<Vec<_>>().join("\n")
}

fn assert_init_writes(project: &Project, expected: &[&str]) {
    project.sandbox.commit_all();

    project.sandbox.run(&["init"]).exits(0).says("pass on the base");

    assert_eq!(settings(&project.sandbox), expected.join("\n"));
    assert_eq!(project.sandbox.git(&["status", "--porcelain"]), "?? .remuda.toml");
    assert_eq!(project.sandbox.git(&["branch", "--format=%(refname:short)"]), "main");
    assert_only_the_right_change_is_verified_with(project, Agent::Shell, &[]);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn init_leaves_the_users_virtualenv_in_use_for_itsdangerous() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::itsdangerous();
    project.activate_virtualenv();
    assert_init_writes(&project, &[r#"checks = ["python -m pytest -q"]"#]);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn init_makes_a_virtualenv_for_a_python_project_that_has_none() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::pip_into("$SANDBOX/elsewhere");
    project.check = "$SANDBOX/elsewhere/bin/pytest -q".to_owned();
    let expected = [
        r#"checks = [".venv/bin/python -m pytest -q"]"#,
        "[workspace]",
        r#"setup = ["python3 -m venv .venv && .venv/bin/python -m pip install --quiet -r requirements.txt -e . pytest"]"#,
        r#"cache = [".venv"]"#,
    ];
    assert_init_writes(&project, &expected);

    // A plan's own check finds the virtualenv active, as it did before there were settings.
    project.sandbox.write("repo/own.md", "# Own\n\n- look\n  ```sh\n  pytest -q > result\n  ```\n");
    project.sandbox.run(&["run", "own.md", "--provider", "shell", "--attempts", "1"]).exits(0);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn init_keeps_pytest_out_of_a_submodule() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::pip();
    project.activate_virtualenv();
    project.check = "pytest -q tests".to_owned();
    project.sandbox.write("suite/test_theirs.py", "import a_package_of_theirs\n");
    let add = "(cd $SANDBOX/suite; git init -q; git add .; git commit -qm Suite)
        git -c protocol.file.allow=always submodule -q add $SANDBOX/suite suite";
    project.shell(add).exits(0);
    assert_init_writes(&project, &[r#"checks = ["python -m pytest -q --ignore=suite"]"#]);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn init_writes_the_installation_and_the_tests_of_an_npm_project() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let expected = [
        r#"checks = ["npm test"]"#,
        "[workspace]",
        r#"setup = ["npm ci --prefer-offline --no-audit --no-fund"]"#,
        r#"cache = ["node_modules"]"#,
    ];
    assert_init_writes(&sample_projects::node("npm"), &expected);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn init_writes_the_tests_and_the_cache_of_a_crate() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let expected = [r#"checks = ["cargo test"]"#, "[workspace]", r#"cache = ["target"]"#];
    assert_init_writes(&sample_projects::rust(), &expected);
}

#[test]
fn init_shows_a_check_that_fails_on_the_base_and_keeps_what_the_owner_wrote() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/.remuda.toml", "# Ours.\n[workspace]\nenv.MODE = 'test'\n");

    let failing = sandbox.run(&["init", "--check", "echo broken in $MODE; false"]);
    failing.exits(1).says("broken in test").says("do not pass on the base");
    sandbox.run(&["init", "--check", "test $MODE = test"]).exits(0);
    sandbox.run(&["init"]).exits(0).says("left as it is");

    let written = sandbox.read("repo/.remuda.toml");
    assert_eq!(written, "checks = [\"test $MODE = test\"]\n# Ours.\n[workspace]\nenv.MODE = 'test'\n");
}

#[test]
fn init_advises_only_flags_that_it_has() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/draft.txt", "");

    let failing = sandbox.run(&["init", "--check", "false"]).exits(1);

    let failing =
        failing.says("uncommitted changes to draft.txt; commit them").says("remuda init --check CMD");
    for useless in ["--include", "remuda retry", "remuda skip"] {
        assert!(!failing.stderr.contains(useless) && !failing.stdout.contains(useless), "{failing:?}");
    }
}
