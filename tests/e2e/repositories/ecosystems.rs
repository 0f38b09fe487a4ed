//! First contact with a project of each ecosystem: with no configuration, and as an ordinary user, a right
//! change is verified in one turn and a wrong one is not.
//!
//! Every test here runs beside the model stub, even with no model to call, because that cuts off the network.

use std::path::Path;

use serde_json::{Value, json};

use super::sample_projects::{self, Project};
use crate::faults::attempts;
use crate::support::{Fleet, Sandbox, Tree, beside_stub_as_ordinary_user, model_requests, of_steps};

#[derive(Clone, Copy)]
pub(super) enum Agent {
    Claude,
    Shell,
}

impl Agent {
    fn provider(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Shell => "shell",
        }
    }

    /// A plan of one step, in which this agent runs a command.
    fn plan(self, title: &str, command: &str) -> String {
        match self {
            Self::Claude => {
                format!("# {title}\n\n- change the code\n\n  [[run: {command}]] [[say: changed]]\n")
            }
            Self::Shell => format!("# {title}\n\n- change the code\n  ```sh\n  {command}\n  ```\n"),
        }
    }
}

/// Points Claude at the stub in its own settings, so that Remuda needs to pass it nothing.
fn sign_in_to_claude() {
    let is_claudes =
        |name: &str| ["ANTHROPIC_", "CLAUDE_", "DISABLE_"].iter().any(|start| name.starts_with(start));
    let variables: Value = std::env::vars().filter(|(name, _)| is_claudes(name)).collect();
    let folder = Path::new(&std::env::var("HOME").unwrap()).join(".claude");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("settings.json"), json!({"env": variables}).to_string()).unwrap();
}

/// The developer's files, dependencies included, and where git stands.
fn checkout(sandbox: &Sandbox) -> (Tree, String) {
    let mut files = Tree::read(&sandbox.path("repo"));
    // Python caches bytecode beside whichever installed module it imports.
    files.0.retain(|path, _| !(path.starts_with(".venv") && path.iter().any(|part| part == "__pycache__")));
    (files, sandbox.git(&["status", "--porcelain=v2", "--branch"]))
}

pub(super) fn assert_only_the_right_change_is_verified(project: &Project, agent: Agent) {
    assert_only_the_right_change_is_verified_with(project, agent, &["--check", &project.check]);
}

pub(super) fn assert_only_the_right_change_is_verified_with(project: &Project, agent: Agent, flags: &[&str]) {
    let (sandbox, changes) = (&project.sandbox, &project.changes);
    for (name, script) in [("right", changes.right), ("wrong", changes.wrong)] {
        sandbox.write(&format!("{name}.sh"), script);
        sandbox.write(&format!("repo/{name}.md"), &agent.plan(name, &format!("sh -e $SANDBOX/{name}.sh")));
    }
    sandbox.commit_all();
    project.shell(&project.check).exits(0);
    let (files_before, status_before) = checkout(sandbox);
    let run = |plan: &str| {
        sandbox.run(
            &[&["run", plan, "--provider", agent.provider(), "--attempts", "1", "--json"], flags].concat(),
        )
    };

    let right = run("right.md").exits(0).json();
    assert_eq!(of_steps(&right, "verified"), ["true"]);
    assert_eq!(attempts(&right, "failure_category"), ["null"]);
    // No dependency or build folder came along.
    assert_eq!(sandbox.git(&["diff", "--name-only", "main", "remuda/right"]), changes.right_files.join("\n"));

    let wrong = run("wrong.md").exits(1).json();
    assert_eq!(of_steps(&wrong, "verified"), ["false"]);
    assert_eq!(attempts(&wrong, "failure_category"), ["check_failed"]);
    // The check failed for the change, and not for want of a tool or a package.
    sandbox.run(&["logs", "last", "0.0"]).exits(0).says(changes.complaint);

    let (files, status) = checkout(sandbox);
    assert_eq!(files_before.differences(&files), [""; 0], "the developer's checkout changed");
    assert_eq!(status, status_before);
}

fn with_claude(project: &Project) {
    sign_in_to_claude();
    assert_only_the_right_change_is_verified(project, Agent::Claude);
    // A turn begins with a request that offers tools and holds no result of one.
    let begins_a_turn = |request: &&Value| {
        let messages = request["body"]["messages"].to_string();
        request["body"]["tools"][0].is_object()
            && messages.contains("[[run:")
            && !messages.contains("\"tool_result\"")
    };
    assert_eq!(model_requests().iter().filter(begins_a_turn).count(), 2, "one turn for each change");
}

/// Start it before a virtualenv is activated, so that the node has none.
fn start_fleet(project: &mut Project) -> Fleet {
    let mut fleet = Fleet::start(&mut project.sandbox, &[]);
    // A node runs the `shell` provider only if its operator says so.
    project.sandbox.write("node.toml", "[bindings.shell]\n");
    fleet.add_node(&project.sandbox, "a", &["--config", "$SANDBOX/node.toml"]);
    fleet
}

#[test]
#[ignore = "needs the real CLIs and the ecosystems' tools"]
fn claude_is_checked_on_its_own_changes_to_itsdangerous_in_an_active_virtualenv() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::itsdangerous();
    project.activate_virtualenv();
    with_claude(&project);
}

#[test]
#[ignore = "needs the real CLIs and the ecosystems' tools"]
fn claude_is_checked_on_its_own_changes_to_an_npm_project_with_a_dependency() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    with_claude(&sample_projects::node("npm"));
}

#[test]
#[ignore = "needs the real CLIs and the ecosystems' tools"]
fn claude_is_checked_on_its_own_changes_to_a_crate_under_rustup() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    with_claude(&sample_projects::rust());
}

#[test]
#[ignore = "needs the real CLIs, the ecosystems' tools and user namespaces"]
fn the_same_three_projects_pass_in_a_sandbox() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    sign_in_to_claude();
    let stub = std::env::var("MODEL_STUB_URL").unwrap().replace("http://", "");
    let mut itsdangerous = sample_projects::itsdangerous();
    itsdangerous.activate_virtualenv();
    for project in [itsdangerous, sample_projects::node("npm"), sample_projects::rust()] {
        // No registry can be reached from here, so npm gets the developer's own cache.
        project.sandbox.configure(&format!(
            "[bindings.claude]\nallow_hosts = ['{stub}']\nwrite_paths = ['~/.npm']\n\
             read_paths = ['$SANDBOX/right.sh', '$SANDBOX/wrong.sh']"
        ));
        let check = format!("test ! -e $SANDBOX/config.toml && {}", project.check);
        assert_only_the_right_change_is_verified_with(
            &project,
            Agent::Claude,
            &["--sandbox", "--check", &check],
        );
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn what_claude_writes_in_a_worktree_of_its_own_arrives_on_the_branch() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    sign_in_to_claude();
    let sandbox = Sandbox::new();
    let step = r#"[[tool: EnterWorktree {"name": "aside"}]] [[run: echo kept > note.txt]] [[say: wrote it]]"#;
    sandbox.write("repo/plan.md", &format!("# Note\n\n- write a note\n\n  {step}\n"));
    sandbox.commit_all();

    sandbox.run(&["run", "plan.md", "--provider", "claude", "--attempts", "1"]).exits(0);

    let tree = sandbox.git(&["ls-tree", "-r", "--format=%(objectmode) %(path)", "remuda/plan"]);
    assert_eq!(tree, "100644 README.md\n100644 note.txt\n100644 plan.md");
    assert_eq!(sandbox.git(&["show", "remuda/plan:note.txt"]), "kept");
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_uv_project_needs_no_configuration() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    assert_only_the_right_change_is_verified(&sample_projects::uv("uv run pytest -q"), Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_poetry_project_needs_no_configuration() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    assert_only_the_right_change_is_verified(&sample_projects::poetry(), Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_pnpm_project_needs_no_configuration() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    assert_only_the_right_change_is_verified(&sample_projects::node("pnpm"), Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_yarn_project_needs_no_configuration() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    assert_only_the_right_change_is_verified(&sample_projects::node("yarn"), Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_go_module_needs_no_configuration() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    assert_only_the_right_change_is_verified(&sample_projects::go(), Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_node_installs_a_uv_project_from_its_lock_file() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::uv("pytest -q");
    let _fleet = start_fleet(&mut project);
    project.activate_virtualenv();
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_node_installs_a_pip_project_from_its_requirements() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::pip();
    let _fleet = start_fleet(&mut project);
    project.activate_virtualenv();
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}

#[test]
#[ignore = "needs the ecosystems' tools"]
fn a_node_installs_an_npm_project_from_its_lock_file() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let mut project = sample_projects::node("npm");
    let _fleet = start_fleet(&mut project);
    assert_only_the_right_change_is_verified(&project, Agent::Shell);
}
