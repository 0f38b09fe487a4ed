//! Stores, mirrors and blobs that are lost, damaged or restored, and a clock that leaps.

use std::fs;
use std::path::{Path, PathBuf};

use super::{GATED, commit_noise, files_in, fleet_of_one, id_of, run_script, start_step, wait_for_state};
use crate::support::{Fleet, REMUDA, Sandbox, loopback_address, wait_until};
use crate::web::Server;

#[test]
fn a_backup_says_which_store_it_copied_and_never_takes_local_runs_for_a_fleets() {
    let mut sandbox = Sandbox::new();
    sandbox.run(&["step", "true", "--provider", "shell"]).exits(0);
    sandbox
        .run(&["backup", "$SANDBOX/own"])
        .exits(0)
        .says("the local store at")
        .says("Runs: 1 (0 unfinished)");

    sandbox.agent("agent", "echo done");
    let _fleet = Fleet::start(&mut sandbox, &["--state-dir", "$SANDBOX/controller"]);
    (0..2).for_each(|_| drop(start_step(&sandbox, "x", &[])));
    sandbox.run(&["backup", "$SANDBOX/wrong"]).exits(2).says("holds no controller's store");
    assert!(!sandbox.path("wrong").exists());

    let copy = sandbox.json(&["backup", "$SANDBOX/right", "--state-dir", "$SANDBOX/controller"]);
    assert_eq!(copy["source"], sandbox.expand("$SANDBOX/controller/remuda.db"));
    assert_eq!((&copy["runs"], &copy["unfinished_runs"]), (&2.into(), &2.into()));
}

#[test]
fn reading_events_from_beyond_the_end_of_the_log_is_an_error() {
    let sandbox = Sandbox::new();
    sandbox.run(&["step", "true", "--provider", "shell"]).exits(0);
    let last = sandbox.events().last().unwrap()["sequence"].as_u64().unwrap();

    sandbox.run(&["events", "--after", &last.to_string()]).exits(0);
    for flags in [&[][..], &["--follow"]] {
        let beyond = (last + 1000).to_string();
        sandbox
            .run(&[&["events", "--after", &beyond], flags].concat())
            .exits(2)
            .says("restored from a backup");
    }
}

#[test]
fn a_local_database_that_is_cut_short_is_not_taken_for_a_new_one() {
    for length in [0, 1, 100, 4096] {
        let sandbox = Sandbox::new();
        sandbox.run(&["step", "true", "--provider", "shell"]).exits(0);
        let database = sandbox.path("state/remuda/local/remuda.db");
        fs::File::options().write(true).open(&database).unwrap().set_len(length).unwrap();
        let _ = fs::remove_file(sandbox.path("state/remuda/local/remuda.db-wal"));

        sandbox.run(&["step", "echo >$SANDBOX/ran", "--provider", "shell"]).exits(2).says("database");
        assert!(!sandbox.path("ran").exists(), "{length}");

        fs::remove_file(database).unwrap();
        sandbox.run(&["status"]).exits(0).says("no runs yet");
    }
}

type Damage = fn(&Path);

fn packs_of(mirror: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(mirror.join("objects/pack")).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|kind| kind == "pack")).collect()
}

#[test]
fn a_node_heals_its_mirrors() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    sandbox.git(&["clone", "--quiet", ".", "$SANDBOX/library"]);
    sandbox.git(&["-c", "protocol.file.allow=always", "submodule", "--quiet", "add", "$SANDBOX/library"]);
    commit_noise(&sandbox, "data", 100_000);
    let mut fleet = fleet_of_one(&mut sandbox, "2");
    run_script(&sandbox, "echo 0 >work", &[]);
    let folder = files_in(&sandbox, "state-a/nodes/a/workspaces/default").remove(0);
    let truncate: Damage = |mirror| {
        for pack in packs_of(mirror) {
            let start = fs::read(&pack).unwrap()[..20].to_vec();
            fs::remove_file(&pack).and_then(|()| fs::write(pack, start)).unwrap();
        }
    };
    let damages: [(Damage, bool); 5] = [
        (|mirror| fs::remove_dir_all(mirror).unwrap(), false),
        (|mirror| packs_of(mirror).iter().for_each(|pack| fs::remove_file(pack).unwrap()), false),
        (|mirror| fs::remove_dir_all(mirror.join("objects")).unwrap(), true),
        (truncate, false),
        (truncate, true),
    ];

    let cases =
        ["mirror.git", "modules.git"].into_iter().flat_map(|name| damages.map(|damage| (name, damage)));
    for (round, (mirror, (damage, restarts))) in cases.enumerate() {
        damage(&folder.join(mirror));
        if restarts {
            fleet.nodes.pop().unwrap().kill();
            wait_until("the node to be missed", || {
                Fleet::state_of(&sandbox, "a").as_deref() != Some("ready")
            });
            fleet.add_node(&sandbox, "a", &[]);
        }
        let run = run_script(
            &sandbox,
            &format!("test -s data && test -s library/README.md && echo {round} >work"),
            &[],
        );
        assert_eq!(
            sandbox.git(&["show", &format!("{}:work", run["head"].as_str().unwrap())]).trim(),
            round.to_string()
        );
    }
}

#[test]
fn after_the_controller_loses_its_blobs_a_plan_goes_on_or_says_how_to_start_over() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    let step = |title, check| {
        format!("1. {title} `accept: {check}`\n   ```sh\n   head -c 200000 /dev/urandom >{title}\n   ```\n")
    };
    sandbox.write(
        "repo/plan.md",
        &format!("# Plan\n{}{}", step("one", "true"), step("two", "test -e $SANDBOX/mended")),
    );
    sandbox.commit_all();
    sandbox.git(&["clone", "--quiet", ".", "$SANDBOX/spare"]);
    let _fleet = fleet_of_one(&mut sandbox, "2");
    let lose_blobs = || fs::remove_dir_all(sandbox.path("state/remuda/remuda.db.blobs")).unwrap();
    let run = ["run", "plan.md", "--provider", "shell", "--attempts", "1"];
    sandbox.run(&run).exits(1);

    // The clone has the finished work, so nothing but the unfinished work is lost.
    lose_blobs();
    sandbox.run(&run).exits(1).says("a check failed");

    lose_blobs();
    fs::remove_dir_all(sandbox.path("repo")).unwrap();
    fs::rename(sandbox.path("spare"), sandbox.path("repo")).unwrap();
    sandbox.write("mended", "");
    sandbox.run(&run).exits(2).says("has lost it").says("--fresh");
    sandbox.run(&[&run[..], &["--fresh"]].concat()).exits(0);
}

#[test]
fn a_webhook_keeps_its_backlog_when_its_events_are_edited() {
    let (mut sandbox, address) = (Sandbox::new(), loopback_address());
    sandbox.agent("agent", "echo done");
    sandbox.configure(&format!("[[webhooks]]\nurl = 'http://{address}/'\nevents = ['agent.completed']"));
    let mut fleet = fleet_of_one(&mut sandbox, "1");
    let run = id_of(&sandbox.json(&["step", "x", "--provider", "agent"]));
    wait_until("a failed delivery", || fleet.controller.stderr().contains("did not take an event"));

    fleet.controller.kill();
    sandbox.write(
        "config.toml",
        &sandbox.read("config.toml").replace("['agent.completed']", "['agent.completed', 'budget.*']"),
    );
    let receiver = Server::start(&address, |_, _| Some(200));
    fleet.restart_controller(&sandbox);

    wait_until("the backlog", || {
        receiver.received().iter().any(|received| received.json()["subject"] == *run)
    });
}

#[test]
#[ignore = "needs libfaketime"]
fn the_controllers_clock_follows_the_wall_clock_forward_and_no_turn_is_lost_by_it() {
    let mut sandbox = Sandbox::new();
    let script = format!(
        r#"[ "$1" != controller ] || export LD_PRELOAD="$(echo /usr/lib/*/faketime/libfaketime.so.1)" \
            FAKETIME_TIMESTAMP_FILE=$SANDBOX/offset FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1
        exec {REMUDA} "$@""#
    );
    sandbox.use_binary(sandbox.script("remuda", &script));
    sandbox.write("offset", "+0h");
    sandbox.agent("agent", GATED);
    let _fleet = fleet_of_one(&mut sandbox, "2");
    let lasting = start_step(&sandbox, "lasting", &[]);
    let limited = start_step(&sandbox, "limited", &["--deadline", "4h"]);
    sandbox.wait_for_lines("started", 2);

    fs::rename(sandbox.write("next", "+8h"), sandbox.path("offset")).unwrap();

    wait_for_state(&sandbox, &limited, "failed");
    sandbox.write("go/all", "");
    let run = sandbox.json(&["watch", &lasting]);
    let [began, ended] =
        ["created_at", "ended_at"].map(|at| run[at].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!(ended.duration_since(began).as_hours(), 8);
    assert_eq!(sandbox.lines("started").len(), 2);
    assert!(sandbox.events().iter().all(|event| event["type"] != "node.lost"));
}
