//! The merge command that a run prints works, whatever state the user's checkout is in.

use super::branches::{EXPORT, LOGIN, id_of, run, sandbox_with_origin, with_origin, write_plan};
use crate::local::plan;
use crate::support::{Process, Sandbox, locally_and_on_a_fleet};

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
