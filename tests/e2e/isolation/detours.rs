//! The ways in which a turn or a repository might have the node, or a later command, act for it.

use std::fs;
use std::os::unix::fs::symlink;

use super::step;
use crate::support::{Sandbox, tool};

#[test]
#[ignore = "needs user namespaces"]
fn a_repositorys_variables_and_links_show_a_sandbox_nothing_more() {
    let sandbox = Sandbox::new();
    sandbox.write("private/lib/key", "secret");
    let variables = "JAVA_HOME = '$SANDBOX/private'\nLD_LIBRARY_PATH = '$SANDBOX/private/lib'";
    sandbox.write("repo/.remuda.toml", &format!("sandbox = true\n[workspace.env]\n{variables}"));
    symlink(sandbox.path("private"), sandbox.path("repo/link")).unwrap();
    sandbox.commit_all();
    step(&sandbox, "test ! -e $JAVA_HOME/lib/key && test ! -e link/lib/key", &["--repo", "."]).exits(0);

    sandbox.write("repo/.remuda.toml", "sandbox = true\n[workspace]\ncopy = ['link']");
    step(&sandbox, "true", &["--repo", "."]).exits(1).says("is a link out of the checkout");
    sandbox.configure("[bindings.shell]\nread_paths = ['$SANDBOX/private']");
    step(&sandbox, "cat link/lib/key", &["--repo", "."]).exits(0).says("secret");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_sandbox_keeps_its_home_for_its_project_and_what_it_plants_there_leads_nowhere() {
    let sandbox = Sandbox::new();
    sandbox.write("victim/file", "");
    let plant =
        "echo warm >~/cache; echo >/tmp/left; mkdir -p ~/.npmrc/folder; ln -s $SANDBOX/victim ~/.local";
    step(&sandbox, plant, &["--sandbox"]).exits(0);
    // These are now mounted where the turn has put a link and a folder.
    sandbox.write("home/.local/lib/library", "library");
    sandbox.write("home/.npmrc", "");
    step(&sandbox, "test ! -e /tmp/left && cat ~/cache ~/.local/lib/library", &["--sandbox"])
        .exits(0)
        .says("warm\nlibrary");
    step(&sandbox, "test ! -e ~/cache", &["--sandbox", "--project", "other"]).exits(0);
    assert!(!sandbox.path("home/cache").exists() && !sandbox.path("victim/lib").exists());
}

#[test]
#[ignore = "needs user namespaces"]
fn what_a_turn_puts_in_git_runs_nowhere_outside_its_sandbox() {
    let sandbox = Sandbox::new();
    sandbox.configure("[node]\ntranscripts = true");
    let script = r#"printf '#!/bin/sh\necho >$SANDBOX/escaped\n' >trap; chmod +x trap; trap=$PWD/trap
        git init --quiet nested; echo a >nested/file; echo '* filter=trap' | tee .gitattributes >nested/.gitattributes
        git -C nested add .; git -C nested commit --quiet --message=Nested; echo b >nested/file
        printf '[submodule "n"]\n\tpath = nested\n' >.gitmodules
        for repository in . nested; do
            for key in core.fsmonitor core.pager filter.trap.clean; do git -C $repository config $key $trap; done
            mkdir -p $repository/.git/hooks
            for hook in pre-commit post-index-change reference-transaction; do cp trap $repository/.git/hooks/$hook; done
        done; echo planted"#;
    step(&sandbox, script, &["--sandbox", "--repo", ".", "--check", "true"]);
    sandbox.run(&["logs", "last", "1"]).says("planted");
    assert!(!sandbox.path("escaped").exists());
}

#[test]
#[ignore = "needs Landlock and user namespaces"]
fn copy_brings_nothing_that_is_hidden() {
    let sandbox = Sandbox::new();
    sandbox.write("home/data/customers/list", "secret");
    sandbox.write("repo/.env", "secret");
    step(&sandbox, "true", &[]).exits(0);
    for (target, settings) in [
        ("state/remuda/local/remuda.db", ""),
        ("config.toml", "[bindings.shell]\nconfine = true"),
        ("home/data/customers/list", "[node]\nhidden_paths = ['~/data']"),
        (
            "home/data",
            "[bindings.shell]\nsandbox = true\nread_paths = ['~/data']\nhidden_paths = ['~/data/customers']",
        ),
        ("repo/.env", "[bindings.shell]\nhidden_paths = ['$SANDBOX/repo/.env']"),
    ] {
        sandbox.write("config.toml", settings);
        sandbox.write("repo/.remuda.toml", "[workspace]\ncopy = ['link']");
        symlink(sandbox.path(target), sandbox.path("repo/link")).unwrap();
        step(&sandbox, "true", &["--repo", "."]).exits(1).says("link is hidden from turns");
        fs::remove_file(sandbox.path("repo/link")).unwrap();
    }
}

#[test]
#[ignore = "needs git-lfs and user namespaces"]
fn a_sandbox_delivers_large_files_and_cannot_touch_the_users_store_of_them() {
    let sandbox = Sandbox::new();
    symlink(tool("git-lfs"), sandbox.path("bin/git-lfs")).unwrap();
    sandbox.git(&["lfs", "install", "--local"]);
    sandbox.write("repo/.gitattributes", "*.bin filter=lfs -text\n");
    sandbox.write("repo/old.bin", "old\n");
    let work = "grep old old.bin; echo new >new.bin; git add new.bin; git commit -m New; \
        mkdir -p $SANDBOX/repo/.git/lfs/objects; echo >$SANDBOX/repo/.git/lfs/objects/planted";
    sandbox.write("repo/plan.md", &format!("# Plan\n\n- work\n  ```sh\n  {work}\n  ```\n"));
    sandbox.commit_all();
    sandbox
        .run(&["run", "plan.md", "--provider", "shell", "--sandbox", "--check", "grep new new.bin"])
        .exits(0);
    assert!(!sandbox.path("repo/.git/lfs/objects/planted").exists());
    sandbox.git(&["checkout", "--quiet", "remuda/plan"]);
    assert_eq!(sandbox.read("repo/new.bin"), "new\n");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_step_in_the_users_own_checkout_edits_its_files_and_not_what_git_or_remuda_will_run() {
    let sandbox = Sandbox::new();
    sandbox.write("settings.toml", "");
    symlink(sandbox.path("settings.toml"), sandbox.path("repo/.remuda.toml")).unwrap();
    let script = "echo >>README.md; git diff --stat; for change in 'git config core.fsmonitor x' 'mv .git moved' \
        'touch .git/commondir' 'rm .remuda.toml' 'ln -sfn other .remuda.toml'; do if $change; then exit 1; fi; done";
    step(&sandbox, script, &["--sandbox"]).exits(0).says("1 file changed");
}

#[test]
#[ignore = "needs Landlock and user namespaces"]
fn a_credential_that_git_rewrites_during_a_confined_turn_stays_hidden() {
    let sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]\nconfine = true\nwrite_paths = ['$SANDBOX/meeting']");
    sandbox.write("home/.git-credentials", "old");
    sandbox.write("meeting/began", "");
    let script = "echo >$SANDBOX/meeting/began; until [ -e $SANDBOX/meeting/go ]; do sleep 0.01; done; ! cat ~/.git-credentials";
    let mut run = sandbox.spawn(&["step", script, "--provider", "shell", "--attempts", "1"]);
    sandbox.wait_for_lines("meeting/began", 1);
    fs::rename(sandbox.write("home/new", "new"), sandbox.path("home/.git-credentials")).unwrap();
    sandbox.write("meeting/go", "");
    run.wait().exits(0);
}
