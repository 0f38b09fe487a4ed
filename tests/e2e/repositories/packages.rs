//! What a check finds installed: the packages that the delivered commit lists, around the workspace's code.

use super::ecosystems::{Agent, assert_only_the_right_change_is_verified};
use super::sample_projects::{self, Project};
use crate::support::{Outcome, beside_stub_as_ordinary_user, of_steps};

/// Runs a plan with a shell step for each script, one after the other and with one attempt each.
fn run_steps(project: &Project, name: &str, scripts: &[&str]) -> Outcome {
    let steps =
        scripts.iter().enumerate().map(|(n, script)| format!("1. step {n}\n   ```sh\n   {script}\n   ```\n"));
    let plan = format!("{name}.md");
    project.sandbox.write(&format!("repo/{plan}"), &format!("# {name}\n\n{}", steps.collect::<String>()));
    project.sandbox.commit_all();
    let flags = ["--provider", "shell", "--check", &project.check, "--attempts", "1", "--json"];
    project.sandbox.run(&[&["run", &plan], &flags[..]].concat())
}

/// The last run's only step failed with `complaint` from its check, and its report has `remark`.
fn assert_failed_with(project: &Project, complaint: &str, remark: &str) {
    project.sandbox.run(&["logs", "last", "0.0"]).exits(0).says(complaint);
    project.sandbox.run(&["report", "last"]).exits(0).says(remark);
}

fn delivered(project: &Project, name: &str) -> String {
    project.sandbox.git(&["diff", "--name-only", "main", &format!("remuda/{name}")])
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn an_editable_install_through_the_finder_of_setuptools_leads_to_the_workspace() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::setuptools();
    project.shell("ls .venv/lib/*/site-packages/__editable___sample_*_finder.py").exits(0);
    project.activate_virtualenv();
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn an_active_virtualenv_outside_the_checkout_leads_to_the_workspace() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::pip_into("'$SANDBOX/my envs/sample'");
    project.activate("my envs/sample");
    project.stop_serving_wheels();
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_check_may_name_a_program_of_a_virtualenv_that_is_not_active() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::pip();
    project.check = ".venv/bin/pytest -q".to_owned();
    project.stop_serving_wheels();
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn explicit_setup_installs_into_the_workspace_and_not_into_the_active_virtualenv() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    for setup in ["pip install -e .", "python3 -m venv .venv && .venv/bin/pip install -r requirements.txt"] {
        let mut project = sample_projects::pip();
        project.activate_virtualenv();
        project.sandbox.write("repo/.remuda.toml", &format!("[workspace]\nsetup = [{setup:?}]\n"));
        assert_only_the_right_change_is_verified(&project, Agent::Shell);
    }
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_python_package_counts_only_once_the_project_lists_it() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::pip();
    project.activate_virtualenv();
    let uses = "echo 'import freezegun' >> src/sample/__init__.py";

    let unlisted = run_steps(&project, "unlisted", &[&format!("pip install -q freezegun && {uses}")]);
    unlisted.exits(1);
    assert_failed_with(&project, "No module named 'freezegun'", "the turn changed the virtualenv");

    let lists = format!("echo freezegun >> requirements.txt && {uses}");
    let listed = run_steps(&project, "listed", &[&lists, "echo more >> README.md"]).exits(0).json();
    assert_eq!(of_steps(&listed, "verified"), ["true", "true"]);
    project.shell("python -c 'import freezegun'").exits(1);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn an_npm_package_counts_only_once_the_project_lists_it() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let project = sample_projects::node("npm");
    project.sandbox.write("package/package.json", r#"{"name": "two", "version": "1.0.0"}"#);
    project.sandbox.write("package/index.js", "module.exports = 2;\n");
    project.shell("tar -czf two.tgz -C $SANDBOX package").exits(0);
    let uses = r#"sed -i "s/2 \*/require('two') */" index.js"#;

    let unlisted = run_steps(&project, "unlisted", &[&format!("npm install --no-save ./two.tgz && {uses}")]);
    unlisted.exits(1);
    assert_failed_with(&project, "Cannot find module 'two'", "the turn changed node_modules");

    let lists = format!("npm install ./two.tgz && {uses}");
    let listed = run_steps(&project, "listed", &[&lists, "echo more >> README.md"]).exits(0).json();
    assert_eq!(of_steps(&listed, "verified"), ["true", "true"]);
    assert_eq!(delivered(&project, "listed"), "README.md\nindex.js\npackage-lock.json\npackage.json");
    assert!(!project.sandbox.path("repo/node_modules/two").exists());
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn an_edit_in_node_modules_verifies_nothing_and_reaches_nobody() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    const EXPLICIT: &str = "[workspace]\nsetup = ['yarn install']\ncache = ['node_modules']\n";
    const EDITS: &str = "echo 'module.exports.two = 2;' >> node_modules/is-number/index.js";
    const USES: &str = "sed -i 's/2 \\*/isNumber.two */' index.js";
    for (manager, settings) in [("npm", ""), ("pnpm", ""), ("yarn", ""), ("yarn", EXPLICIT)] {
        let project = sample_projects::node(manager);
        project.sandbox.write("repo/.remuda.toml", settings);

        run_steps(&project, "edit", &[&format!("{EDITS} && {USES}")]).exits(1);

        assert_failed_with(&project, "NaN == 6", "the turn changed node_modules");
        project.shell("grep two node_modules/is-number/index.js").exits(1);
    }
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn an_edit_in_a_package_that_uv_installed_does_not_reach_uvs_cache() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    const MODULE: &str = ".venv/lib/*/site-packages/pytest/__init__.py";
    let project = sample_projects::uv("uv run pytest -q");
    project.shell("rm -r .venv").exits(0);

    run_steps(&project, "edit", &[&format!("echo '# edited' | tee -a {MODULE} > note")]).exits(0);

    project.shell(&format!("uv sync && grep edited {MODULE}")).exits(1);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn later_steps_in_a_slot_use_what_the_first_installed() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let project = sample_projects::node("npm");
    project.shell("npm pkg set scripts.postinstall='echo installed >> $SANDBOX/installs'").exits(0);

    let run = run_steps(&project, "three", &["echo 1 > one", "echo 2 > two", "echo 3 > three"]);

    let run = run.exits(0).says("Workspace: Node (installs with npm)").json();
    assert_eq!(of_steps(&run, "verified"), ["true"; 3]);
    assert_eq!(project.sandbox.lines("installs"), ["installed"]);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn what_an_installation_builds_is_built_again_from_the_turns_sources() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let project = sample_projects::node("npm");
    // The second file is one that git does not ignore.
    let builds =
        "npm pkg set main=dist/index.js scripts.prepare='mkdir -p dist && cp index.js dist && date > built'
        echo dist/ >> .gitignore
        mkdir dist && cp index.js dist";
    project.shell(builds).exits(0);
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}
