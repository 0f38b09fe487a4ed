//! Who can ask for a sandbox, where it is placed, and what it leaves behind.

use std::fs;

use super::{PYTHON, remuda_without, step};
use crate::support::{Fleet, Sandbox, each, of_steps, wait_until};

/// Says whether it runs in a sandbox.
const WHERE: &str = "[ -e $SANDBOX/config.toml ] && echo outside || echo sandboxed";

#[test]
#[ignore = "needs user namespaces and Python"]
fn a_run_or_a_project_that_needs_a_sandbox_waits_for_a_node_that_can_make_one() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]\n[projects.default]\n[projects.strict]\nsandbox = true");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    let whole = sandbox.binary().to_owned();
    let lesser = remuda_without(&sandbox, "namespaces");
    sandbox.use_binary(lesser);
    fleet.add_node(&sandbox, "lesser", &[]);
    sandbox.use_binary(whole);
    step(&sandbox, WHERE, &[]).exits(0).says("outside");

    let spawn =
        |flags: &[&str]| sandbox.spawn(&[&["--json", "step", WHERE, "--provider", "shell"], flags].concat());
    let mut waiting = [spawn(&["--sandbox"]), spawn(&["--project", "strict"])];
    wait_until("both to wait", || {
        waiting.iter().all(|run| run.stderr().contains("no node can make a sandbox"))
    });
    fleet.add_node(&sandbox, "whole", &[]);
    for run in &mut waiting {
        let run = run.wait().exits(0).json();
        assert_eq!(of_steps(&run, "output").concat().trim(), "sandboxed");
        assert_eq!(each(&run["steps"][0]["attempts"], "node"), ["whole"]);
    }
    let containment = each(&sandbox.json(&["nodes"])["nodes"], "containment");
    assert_eq!(containment.iter().map(|names| names.contains("sandbox")).collect::<Vec<_>>(), [false, true]);
    step(&sandbox, "true", &["--project", "strict", "--allow-host", "example.test"])
        .exits(2)
        .says("cannot widen");
}

#[test]
#[ignore = "needs Python"]
fn where_no_sandbox_can_be_made_nothing_runs_and_doctor_says_why() {
    let mut sandbox = Sandbox::new();
    let lesser = remuda_without(&sandbox, "namespaces");
    sandbox.use_binary(lesser);
    let script = "echo >$SANDBOX/ran";
    step(&sandbox, script, &["--sandbox"]).exits(2).says("`remuda doctor` says why");
    sandbox.configure("provider = 'shell'");
    sandbox.run(&["doctor"]).exits(0).says("sandbox: none can be made");

    sandbox.configure("[bindings.shell]\nsandbox = true");
    sandbox.run(&["doctor"]).exits(1).says("cannot make a user namespace");
    let outcome = step(&sandbox, script, &[]).says("cannot isolate the turn");
    assert_ne!(outcome.code, Some(0));
    assert!(!sandbox.path("ran").exists());
}

#[test]
#[ignore = "needs user namespaces"]
fn init_offers_the_sandbox_and_a_repository_can_turn_it_on() {
    let sandbox = Sandbox::new();
    sandbox.configure("provider = 'shell'");
    sandbox.run(&["doctor"]).exits(0).says("its own processes and network");
    let check = "test ! -e $SANDBOX/config.toml";
    sandbox.run(&["init", "--check", check]).exits(1).says("remuda init --sandbox");
    sandbox.run(&["init", "--sandbox"]).exits(0).says("sandbox = true");
    step(&sandbox, WHERE, &[]).exits(0).says("sandboxed");
    sandbox.write("repo/.remuda.toml", "[bindings.claude]\nsandbox = true\n");
    step(&sandbox, WHERE, &[]).exits(0).says("sandboxed");
}

#[test]
fn a_repository_cannot_widen_a_sandbox_and_bad_settings_are_named() {
    let sandbox = Sandbox::new();
    for (file, text, complaint) in [
        ("repo/.remuda.toml", "sandbox = false", ":1: a repository can only turn the sandbox on"),
        ("repo/.remuda.toml", "[bindings.claude]\nsandbox = false", ":2: a repository can only turn"),
        ("repo/.remuda.toml", "[bindings.claude]\nallow_hosts = ['*']", ":2: `allow_hosts` may be set only"),
        ("repo/.remuda.toml", "[bindings.claude]\nread_paths = ['/']", ":2: `read_paths` may be set only"),
        ("repo/.remuda.toml", "[projects.default]", "`projects` may be set only"),
        ("config.toml", "[bindings.claude]\nallow_hosts = ['https://a.test/']", ":2: `allow_hosts`: \"https"),
        ("config.toml", "[node]\nallow_hosts = ['@nmp']", "the presets are @anthropic"),
        ("config.toml", "[node]\nhidden_paths = ['secrets']", "must begin with / or ~/"),
        ("config.toml", "[node]\nhidden_paths = ['~/secrets/*']", "cannot have a wildcard"),
        ("config.toml", "[node]\nhidden_paths = ['/']", "the root cannot be listed"),
        ("config.toml", "[bindings.claude]\nread_paths = ['~/']", "a home folder of its own"),
        ("config.toml", "[node]\nmemory_limit = 'lots'", ":2: `memory_limit` cannot be"),
        (
            "config.toml",
            "[bindings.claude]\nconfine = false\nhidden_paths = ['/a']",
            ":3: nothing can be hidden",
        ),
    ] {
        sandbox.write(file, text);
        step(&sandbox, "true", &[]).exits(2).says(complaint);
        sandbox.write(file, "");
    }
    step(&sandbox, "true", &["--allow-host", "a b"]).exits(2).says("is not a host");
}

#[test]
#[ignore = "needs user namespaces and Python"]
fn parallel_steps_listen_on_one_port_and_their_branch_is_delivered() {
    let sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]\nsandbox = true\nwrite_paths = ['$SANDBOX/meeting']");
    sandbox.write("meeting/listening", "");
    let listen = "import socket, time; server = socket.create_server(('127.0.0.1', 8080))\n\
        print(file=open('$SANDBOX/meeting/listening', 'a'), flush=True)\n\
        while len(open('$SANDBOX/meeting/listening').read()) < 2: time.sleep(0.01)\n\
        socket.create_connection(('localhost', 8080))";
    sandbox.write("repo/listen.py", listen);
    let item = format!(
        "- listen\n  ```sh\n  {PYTHON} listen.py && touch $REMUDA_STEP_ID && git add . && git commit -m x\n  ```\n"
    );
    sandbox.write("repo/plan.md", &format!("# Plan\n\n{item}{item}"));
    sandbox.commit_all();
    let check = "test ! -e $SANDBOX/config.toml";
    sandbox
        .run(&["run", "plan.md", "--provider", "shell", "--check", check, "--final-check", check])
        .exits(0);
    assert_eq!(sandbox.git(&["diff", "--name-only", "main", "remuda/plan"]), "0.0\n0.1");
}

/// The ids of the processes whose command line holds `mark`.
fn processes_with(mark: &str) -> Vec<String> {
    let has_mark = |pid: &String| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| String::from_utf8_lossy(&line).contains(mark))
    };
    let names = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(has_mark).collect()
}

/// How many processes are in the namespace of that kind which `link` names.
fn processes_in(kind: &str, link: &std::path::Path) -> usize {
    let is_inside =
        |entry: &fs::DirEntry| fs::read_link(entry.path().join("ns").join(kind)).is_ok_and(|own| own == link);
    fs::read_dir("/proc").unwrap().flatten().filter(is_inside).count()
}

#[test]
#[ignore = "needs root and user namespaces"]
fn killing_the_node_leaves_no_process_and_no_mount() {
    for also_the_shim in [false, true] {
        let mut sandbox = Sandbox::new();
        sandbox.configure("[bindings.shell]\nsandbox = true");
        let mut fleet = Fleet::start(&mut sandbox, &[]);
        fleet.add_node(&sandbox, "a", &[]);
        let sleeper = sandbox.script("sleeper", "trap '' TERM HUP; while sleep 1; do :; done");
        let _run =
            sandbox.spawn(&["step", "(setsid sleeper &); nohup sleeper & sleeper", "--provider", "shell"]);
        let mark = sleeper.to_str().unwrap();
        wait_until("the turn", || processes_with(mark).len() >= 3);
        let member = processes_with(mark).remove(0);
        // An open descriptor keeps each namespace's number from being used again.
        let kinds = ["user", "mnt", "pid", "net"].map(|kind| {
            let path = format!("/proc/{member}/ns/{kind}");
            (kind, fs::read_link(&path).unwrap(), fs::File::open(path).unwrap())
        });
        assert!(
            kinds
                .iter()
                .all(|(kind, link, _)| fs::read_link(format!("/proc/self/ns/{kind}")).unwrap() != *link)
        );
        let has_mounts =
            || fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&sandbox.expand("$SANDBOX"));
        assert!(!has_mounts());

        if also_the_shim {
            let only_child = |pid: &str| {
                let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
                let children: String = threads
                    .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
                    .collect();
                children.trim().parse::<i32>().ok()
            };
            let spawner = only_child(&fleet.nodes[0].id().to_string()).unwrap();
            let shim = crate::support::wait_for("one shim", || only_child(&spawner.to_string()));
            fleet.nodes[0].signal(nix::sys::signal::Signal::SIGSTOP);
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(shim), nix::sys::signal::Signal::SIGKILL)
                .unwrap();
        }
        fleet.nodes[0].kill();
        wait_until("the sandbox to empty", || {
            kinds.iter().all(|(kind, link, _)| processes_in(kind, link) == 0)
        });
        assert!(processes_with(mark).is_empty() && !has_mounts());
    }
}

#[test]
fn the_nodes_memory_limit_holds_a_binding_that_has_none() {
    let sandbox = Sandbox::new();
    sandbox.configure("[node]\nmemory_limit = '32M'");
    // `tail` keeps a line with no end in memory.
    let hog = "{ head -c 300000000 /dev/zero; sleep 999; } | tail -n 1";
    step(&sandbox, hog, &[]).exits(1).says("passed its memory limit");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_command_that_joins_another_brings_its_own_isolation() {
    let sandbox = Sandbox::new();
    sandbox.write("home/secret", "secret");
    let _first = sandbox.spawn(&["step", "echo >$SANDBOX/began; sleep 600", "--provider", "shell"]);
    sandbox.wait_for_lines("began", 1);
    let second = ["--config", "$SANDBOX/second.toml"];
    sandbox.write("second.toml", "[node]\nhidden_paths = ['~/secret']\n[bindings.shell]\nconfine = true");
    step(&sandbox, "! cat ~/secret && ! cat $SANDBOX/second.toml", &second).exits(0);
    sandbox.write("second.toml", "[node]\nsandbox = true");
    assert_eq!(step(&sandbox, WHERE, &second).exits(0).stdout.trim(), "sandboxed");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_plan_that_was_begun_in_a_sandbox_goes_on_in_one_until_it_starts_afresh() {
    let sandbox = Sandbox::new();
    sandbox.write("repo/plan.md", "# Plan\n\n- look\n  ```sh\n  cp $SANDBOX/config.toml .\n  ```\n");
    sandbox.commit_all();
    let run = |flags: &[&str]| {
        sandbox.run(&[&["run", "plan.md", "--provider", "shell", "--attempts", "1"], flags].concat())
    };
    run(&["--sandbox"]).exits(1).says("list that in the binding's `read_paths`");
    run(&[]).exits(1).says(", in a sandbox");
    assert_eq!(sandbox.json(&["status", "last"])["sandbox"], true);
    run(&["--fresh"]).exits(0);

    sandbox.write("repo/.remuda.toml", "sandbox = true");
    sandbox.commit_all();
    assert_eq!(sandbox.json(&["sync", "last"])["sandbox"], true);
}

#[test]
#[ignore = "needs Landlock and Python"]
fn without_namespaces_caches_can_be_made_and_a_failure_says_what_cannot() {
    let mut sandbox = Sandbox::new();
    let lesser = remuda_without(&sandbox, "namespaces");
    sandbox.use_binary(lesser);
    let state = ["--state-dir", "$SANDBOX/home/.local/state/remuda"];
    step(&sandbox, "mkdir -p ~/.cache/tool && echo >~/.cache/tool/file && mktemp", &state).exits(0);
    let check = [&state[..], &["--check", "mkdir ~/.unusual"]].concat();
    step(&sandbox, "true", &check).exits(1).says("this host has no user namespaces");
}
