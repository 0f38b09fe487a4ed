//! What must not grow with the size of a repository or of a run, and what a kept tree may pass on.

use std::fs;
use std::os::unix::fs::symlink;

use super::{commit_noise, files_in, fleet_of_one, run_script};
use crate::support::{Fleet, Sandbox, locally_and_on_a_fleet, wait_until};

fn stored_bytes(sandbox: &Sandbox) -> u64 {
    let blobs = files_in(sandbox, "state/remuda/remuda.db.blobs/default");
    blobs.iter().map(|blob| fs::metadata(blob).unwrap().len()).sum()
}

#[test]
fn history_is_sent_once_from_any_clone_and_a_new_node_still_gets_all_of_it() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    commit_noise(&sandbox, "large", 1_000_000);
    let mut fleet = fleet_of_one(&mut sandbox, "1");
    // The first base is a commit that only this clone will ever have.
    sandbox.write("repo/draft", "");
    run_script(&sandbox, "test -s large", &["--include", "draft"]);
    let after_first = stored_bytes(&sandbox);

    sandbox.git(&["clone", "--quiet", "--no-local", ".", "$SANDBOX/other"]);
    for round in 0..20 {
        sandbox.git(&["-C", "$SANDBOX/other", "commit", "--quiet", "--allow-empty", "--message", "More"]);
        sandbox.git(&["-C", "$SANDBOX/other", "tag", "--annotate", "--message", "Tag", &format!("v{round}")]);
        let script = format!("test $(git describe) = v{round}");
        sandbox.json(&[
            "step",
            &script,
            "--provider",
            "shell",
            "--repo",
            "$SANDBOX/other",
            "--attempts",
            "1",
        ]);
    }
    sandbox.git(&["-C", "$SANDBOX/other", "tag", "--annotate", "--message", "Tag", "late"]);
    let whole = "git fsck --full && git rev-parse late v0 && test -s large && echo x >new";
    let step = ["step", whole, "--provider", "shell", "--repo", "$SANDBOX/other", "--attempts", "1"];
    sandbox.json(&step);
    sandbox.run(&["nodes", "drain", "a"]).exits(0);
    fleet.add_node(&sandbox, "b", &[]);
    let run = sandbox.json(&step);

    assert!(after_first > 1_000_000 && stored_bytes(&sandbox) < after_first + 100_000);
    // The first clone lacks the later history, and gets it with the branch.
    sandbox.run(&["fetch", run["run_id"].as_str().unwrap()]).exits(0);
    sandbox.git(&["fsck", "--full"]);
}

#[test]
fn people_who_each_start_from_a_commit_of_their_own_share_the_history_before_it() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    commit_noise(&sandbox, "large", 1_000_000);
    let _fleet = fleet_of_one(&mut sandbox, "1");

    for (person, branch) in [("one", "feature"), ("two", "main"), ("three", "feature")] {
        let clone = format!("$SANDBOX/{person}");
        sandbox.git(&["clone", "--quiet", "--no-local", ".", &clone]);
        sandbox.git(&["-C", &clone, "checkout", "--quiet", "-B", branch]);
        sandbox.git(&["-C", &clone, "commit", "--quiet", "--allow-empty", "--message", person]);
        let script = format!("test -s large && test $(git log -1 --format=%s) = {person}");
        sandbox.json(&["step", &script, "--provider", "shell", "--repo", &clone, "--attempts", "1"]);
    }
    run_script(&sandbox, "test -s large", &[]);

    assert!(stored_bytes(&sandbox) < 1_100_000);
}

#[test]
fn many_steps_are_delivered_in_few_packs_even_when_they_undo_one_another() {
    for (format, undoes) in [("sha1", true), ("sha256", false)] {
        let sandbox = Sandbox::new();
        fs::remove_dir_all(sandbox.path("repo/.git")).unwrap();
        sandbox.git(&["init", "--quiet", "--initial-branch=main", &format!("--object-format={format}")]);
        sandbox.commit_all();
        let step = |number| {
            let toggle = if undoes && number % 10 == 0 {
                format!("seq 500 >long; echo {} >>long; ", number % 20)
            } else {
                String::new()
            };
            format!("1. Step\n   ```sh\n   {toggle}echo {number} >>list\n   ```\n")
        };
        sandbox.write("plan.md", &format!("# Plan\n{}", (0..40).map(step).collect::<String>()));

        sandbox.run(&["run", "$SANDBOX/plan.md", "--provider", "shell"]).exits(0);

        let packs = files_in(&sandbox, "repo/.git/objects/pack");
        assert!(packs.len() <= 3, "a pack and its two indexes at most: {packs:?}");
        assert!(undoes || !packs.is_empty());
        assert!(sandbox.git(&["count-objects", "-v"]).contains("garbage: 0\n"));
        assert_eq!(sandbox.git(&["show", "remuda/plan:list"]).lines().count(), 40);
        sandbox.git(&["fsck", "--full"]);
        sandbox.git(&["gc", "--quiet"]);
    }
}

#[test]
fn a_slots_tree_is_kept_and_nothing_of_one_attempt_reaches_the_next() {
    let prepare = |sandbox: &Sandbox| {
        sandbox.configure("[bindings.shell]");
        for file in ["src/kept", "src/mode", "src/timed", "src/linked", "docs/page", "moved/file"] {
            sandbox.write(&format!("repo/{file}"), "text\n");
        }
        sandbox.write("repo/.gitignore", "ignored\n");
        sandbox.commit_all();
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let describe = "git status --short --ignored; git stash list; git config mark.left; ls .. ../tools; \
            find . -path ./.git -prune -o -type f -printf '%p %m %n\n' -o -printf '%p %m\n' | sort; cat src/*";
        let describe = format!("set +e; exec 2>/dev/null; {describe}");
        let output = |script: &str| run_script(sandbox, script, &[])["steps"][0]["output"].clone();
        let fresh = output(&describe);
        let mess = "chmod 600 src/mode; chmod 700 docs; ln src/linked $SANDBOX/link; mkdir -p ../tools empty src/.git; \
            echo x >../tools/left; echo x >../left; echo x >ignored; echo x >src/ignored; git config mark.left yes; \
            cp -p src/timed $SANDBOX/timed; echo TEXT >src/timed; touch -r $SANDBOX/timed src/timed; \
            mv moved elsewhere; ln -s $SANDBOX moved; echo x >new; pwd >$SANDBOX/tree";
        run_script(sandbox, mess, &[]);

        let tree = sandbox.read("tree");
        let has_room = has_ample_room(sandbox);
        assert_eq!(std::path::Path::new(tree.trim()).join("src/kept").exists(), has_room);
        let folder = std::path::Path::new(tree.trim()).join("docs");
        let is_marked =
            rustix::fs::setxattr(&folder, "user.left", b"x", rustix::fs::XattrFlags::empty()).is_ok();
        assert_eq!(output(&describe), fresh);
        assert!(!is_marked || rustix::fs::getxattr(&folder, "user.left", &mut [0; 1][..]).is_err());
    });
}

/// A tree with no caches is kept only while 8 GiB are free.
fn has_ample_room(sandbox: &Sandbox) -> bool {
    let disk = nix::sys::statvfs::statvfs(&sandbox.path("")).unwrap();
    disk.blocks_available() * disk.fragment_size() >= 8 << 30
}

#[test]
fn a_repositorys_configuration_that_never_ends_is_refused() {
    for file in [".remuda.toml", ".remuda/prompts/task.txt"] {
        for target in ["/dev/zero", "pipe"] {
            let sandbox = Sandbox::new();
            nix::unistd::mkfifo(&sandbox.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
            fs::create_dir_all(sandbox.path("repo/.remuda/prompts")).unwrap();
            symlink(sandbox.path("").join(target), sandbox.path("repo").join(file)).unwrap();
            sandbox
                .run(&["step", "true", "--provider", "shell", "--repo", "."])
                .exits(2)
                .says("not a regular file");
        }
    }
    Sandbox::new().run(&["status", "--config", "/dev/zero"]).exits(2).says("over 8 MiB");
}

#[test]
fn a_client_that_is_killed_before_its_upload_ends_leaves_no_bundle() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    let _fleet = Fleet::start(&mut sandbox, &[]);
    // Git is held once it has written the bundle.
    let real = fs::read_link(sandbox.path("bin/git")).unwrap();
    fs::remove_file(sandbox.path("bin/git")).unwrap();
    let hold = "echo >$SANDBOX/held; while test -e $SANDBOX/held; do sleep 0.02; done";
    sandbox.script(
        "git",
        &format!(r#"case "$*" in *pack-objects*) {real:?} "$@"; {hold} ;; *) exec {real:?} "$@" ;; esac"#),
    );
    let mut client = sandbox.spawn(&["step", "true", "--provider", "shell", "--repo", "."]);
    wait_until("the bundle", || sandbox.path("held").exists());

    client.kill();

    assert_eq!(files_in(&sandbox, "tmp"), [] as [std::path::PathBuf; 0]);
}
