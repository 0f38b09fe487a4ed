//! A real node and real git, against a controller that the test plays by hand.

mod controller;
mod lifecycle;
mod remote;
mod work;

use std::fs;
use std::process::Command;

use remuda_common::content::Content;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_proto::v1::assignment::Work;
use tempfile::TempDir;

use self::controller::Controller;
use super::*;
use crate::testing::until;

const BRANCH: &str = "remuda/it's;$(x)";

/// A node, its controller, and a submitter's repository with one commit.
struct Rig {
    node: Node,
    controller: Controller,
    root: TempDir,
    base: String,
    attempts: u32,
}

fn environment(root: &Path) -> Vec<(OsString, OsString)> {
    vec![("PATH".into(), "/usr/bin:/bin".into()), ("HOME".into(), root.into())]
}

fn options(root: &Path) -> NodeOptions {
    let config = format!("[bindings.shell]\n[node]\nrepositories = [\"file://{}/served/*\"]", root.display());
    let endpoint = Endpoint::unix(&root.join("socket"));
    let options =
        NodeOptions::new("n".into(), endpoint, 8, root.join("the state"), toml::from_str(&config).unwrap());
    NodeOptions { local: true, environment: environment(root), ..options }
}

fn sh(root: &Path, script: &str) -> String {
    let mut command = Command::new("/bin/sh");
    let output =
        command.args(["-ec", script]).current_dir(root).env_clear().envs(environment(root)).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn command(line: &str) -> pb::Check {
    pb::Check { condition: Some(pb::check::Condition::Command(line.into())) }
}

fn turn(assignment: &mut pb::Assignment) -> &mut pb::TurnWork {
    let Some(Work::Turn(turn)) = &mut assignment.work else { panic!("not a turn") };
    turn
}

fn git(assignment: &mut pb::Assignment) -> &mut pb::GitWorkspace {
    let Some(pb::workspace::Place::Git(git)) = &mut assignment.workspace.as_mut().unwrap().place else {
        panic!("no git")
    };
    git
}

fn settings(assignment: &mut pb::Assignment) -> &mut pb::WorkspaceSettings {
    assignment.workspace.as_mut().unwrap().settings.get_or_insert_default()
}

fn failure(report: &pb::Report) -> Option<(Category, Option<Cause>)> {
    report.failure.as_ref().map(Failure::from).map(|failure| (failure.category, failure.cause()))
}

#[track_caller]
fn assert_succeeded(report: &pb::Report) {
    assert!(report.succeeded, "{:?} {:?}", failure(report), report.failed_check);
}

impl Rig {
    async fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let base = sh(
            root.path(),
            "git config --global user.name Other; git config --global user.email other@example.com
             git init -q -b main repo; cd repo; echo one >a; echo '*.log' >.gitignore
             printf '### Task 1: A\\r\\n- [ ] do\\r\\n' >plan.md; git add -A; git commit -qm base; git rev-parse HEAD",
        );
        let mut controller = Controller::serve(&root.path().join("socket"));
        let node = Node::start(options(root.path())).unwrap();
        controller.accept().await;
        node.connected().wait_for(|&connected| connected).await.unwrap();
        Self { node, controller, root, base, attempts: 0 }
    }

    fn sh(&self, script: &str) -> String {
        sh(self.root.path(), script)
    }

    /// A turn of the `shell` binding on the base.
    fn step(&mut self, script: &str) -> pb::Assignment {
        self.attempts += 1;
        let git = pb::GitWorkspace {
            key: "k".into(),
            origin: Some(pb::git_workspace::Origin::LocalPath(
                self.root.path().join("repo").display().to_string(),
            )),
            base: self.base.clone(),
            head: self.base.clone(),
            branch: BRANCH.into(),
            author: Some(pb::GitIdentity {
                name: "Ann \"A\" O'Neil".into(),
                email: "ann@example.com".into(),
            }),
            ..Default::default()
        };
        let turn = pb::TurnWork {
            steps: vec![pb::AssignedStep { id: "1".into(), ..Default::default() }],
            number: 1,
            binding: "shell".into(),
            script: Some(Content::from(format!("set -e\n{script}\necho done")).into()),
            commit_message: "--amend $(step)".into(),
            ..Default::default()
        };
        pb::Assignment {
            attempt_id: format!("a{}", self.attempts),
            project: "default".into(),
            workspace: Some(pb::Workspace { place: Some(pb::workspace::Place::Git(git)), settings: None }),
            work: Some(Work::Turn(turn)),
            ..Default::default()
        }
    }

    async fn run(&mut self, assignment: pb::Assignment) -> pb::Report {
        self.controller.assign(assignment);
        self.controller.report().await
    }

    async fn run_script(&mut self, script: &str) -> pb::Report {
        let step = self.step(script);
        self.run(step).await
    }

    /// Brings the report's commits into the submitter's repository, and runs `script` there with `$tip` set.
    fn inspect(&self, report: &pb::Report, script: &str) -> String {
        let commits = report.commits.clone().unwrap();
        fs::write(self.root.path().join("bundle"), self.controller.bytes(commits.bundle.unwrap())).unwrap();
        self.sh(&format!("cd repo; git bundle unbundle ../bundle >/dev/null; tip={}; {script}", commits.tip))
    }

    /// The files that differ from the base, joined by commas.
    fn changes(&self, report: &pb::Report) -> String {
        self.inspect(report, "git diff --name-only main $tip").replace('\n', ",")
    }

    async fn wait_for_file(&self, name: &str) {
        until(|| self.root.path().join(name).exists()).await;
    }
}
