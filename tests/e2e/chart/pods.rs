//! Images from the Dockerfile, as real pods under the `restricted` Pod Security Standard.
//!
//! Starting a cluster and building the images take a minute, so one test takes one fleet through every stage.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::Receiver;
use std::time::Instant;
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use super::cluster::{CHART, Cluster, beside_whole_cluster};
use super::fleet::Fleet;
use super::{made_secrets, servers};
use crate::local::plan;
use crate::support::{PATIENCE, Postgres, Process, REMUDA, each, tool, wait_until};

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const CONTROLLER: &str = "remuda-controller-0";
const NODES: [&str; 2] = ["remuda-node-web-0", "remuda-node-web-1"];

/// Runs a stage, and prints its name first and its time after.
macro_rules! stage {
    ($name:ident($($argument:expr),*)) => {{
        println!("{}", stringify!($name));
        let began = Instant::now();
        let result = $name($($argument),*);
        println!("  took {:.0?}", began.elapsed());
        result
    }};
}

#[test]
#[ignore = "needs root, the cluster kit, PostgreSQL and the released binary"]
fn a_fleet_of_real_pods_is_upgraded_disturbed_restored_and_sandboxed() {
    if !beside_whole_cluster() {
        return;
    }
    let released: PathBuf = env::var_os("REMUDA_TEST_RELEASE")
        .expect("REMUDA_TEST_RELEASE is what .ci/build-release printed")
        .into();
    let (git_server, passwords) = servers::ask_for_password();

    stage!(build_the_images(&released));
    let fleet = stage!(the_released_chart_is_installed(&released, &git_server));
    stage!(an_upgrade_keeps_runs_and_logins_and_gives_a_node_its_home(&fleet));
    stage!(a_turn_gets_its_provider_s_key_and_no_other_secret(&fleet));
    stage!(the_node_s_own_git_still_gets_the_password(&fleet, &git_server, &passwords));
    stage!(a_turn_that_passes_its_share_of_memory_fails_alone(&fleet));
    stage!(commands_in_a_pod_use_the_pod_s_set_up(&fleet));
    stage!(a_plan_on_two_nodes_outlives_the_controller_s_pod(&fleet));
    stage!(a_deleted_node_finishes_its_step_first(&fleet));
    stage!(a_step_moves_when_its_node_gets_no_time_to_finish(&fleet));
    stage!(a_backup_restores_a_lost_volume(&fleet));
    stage!(steps_run_in_the_sandbox_with_and_without_host_users(&fleet));
    stage!(two_controllers_run_a_step_on_postgresql(&fleet));
}

fn build_the_images(released: &Path) {
    let mut make_images = Command::new(Path::new(SOURCE).join("tests/tools/cluster/make-images"));
    let output = make_images.args([SOURCE, REMUDA]).arg(released).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{stdout}\n{stderr}");
}

fn images(tag: &str) -> Value {
    json!({"controller": {"image": {"tag": tag}}, "poolDefaults": {"image": {"tag": tag}}})
}

fn the_released_chart_is_installed(released: &Path, git_server: &str) -> Fleet {
    let cluster = Cluster::whole();
    cluster.create_secret("keys", json!({"ANTHROPIC_API_KEY": "a-key", "UNPASSED_KEY": "another"}));
    cluster.create_secret("git", json!({"credentials": format!("http://builder:a-password@{git_server}\n")}));
    cluster.create_secret("ssh", json!({"ssh-privatekey": "a-private-key", "known_hosts": ""}));

    let mut values = images("released");
    values["controller"]["config"] = json!({"budgets": [{"usd": 12.5, "period": "day"}]});
    values["poolDefaults"]["slots"] = json!(1);
    values["poolDefaults"]["resources"] =
        json!({"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}});
    values["poolDefaults"]["providerSecrets"] = json!(["keys"]);
    values["poolDefaults"]["git"] = json!({"credentialsSecret": "git", "sshSecret": "ssh"});
    values["poolDefaults"]["config"] = json!({"bindings": {"shell": {"pass_env": ["ANTHROPIC_*"]}}});
    // The kubelet leaves a folder of root's in the home, on the way to this mount point.
    let web = json!({
        "labels": {"zone": "west"},
        "projects": ["default"],
        "repositories": [format!("http://{git_server}/*")],
        "extraVolumes": [{"name": "cache", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "cache", "mountPath": "/home/remuda/.tool/cache"}],
    });
    values["pools"] = json!({"default": null, "web": web});
    let fleet = Fleet::install(cluster, &released.with_file_name("source/charts/remuda"), &values);
    fleet.step("true", &["--label=zone=west", "--label=pool=web"]).exits(0);
    fleet
}

fn an_upgrade_keeps_runs_and_logins_and_gives_a_node_its_home(fleet: &Fleet) {
    let cluster = &fleet.cluster;
    let sign_in = r#"cd; stat -c %u .
        mkdir .claude 'read only'; echo a-login > .claude/login; chmod 600 .claude/login; ln -s .claude link
        echo a-module > 'read only/module'; chmod 555 'read only'"#;
    assert_eq!(cluster.exec(NODES[0], sign_in).exits(0).stdout, "0\n");
    let (runs, secrets) = (fleet.run_ids(), made_secrets(cluster, "remuda"));

    fleet.upgrade(&images("current"));

    assert_eq!((fleet.run_ids(), made_secrets(cluster, "remuda")), (runs, secrets));
    let look = r#"cd; stat -c %u .; chmod 750 .; git init --quiet; git status --short >/dev/null; rm -rf .git
        cat link/login 'read only/module'; stat -c %a .claude/login"#;
    assert_eq!(cluster.exec(NODES[0], look).exits(0).stdout, "10001\na-login\na-module\n600\n");
    the_notes_sign_a_client_in(cluster);
}

fn the_notes_sign_a_client_in(cluster: &Cluster) {
    let notes = cluster.helm("get notes remuda").stdout;
    let shell = |script: &str| {
        let mut shell = cluster.sandbox.command("sh");
        shell.env_remove("REMUDA_CONTROLLER").env_remove("REMUDA_CA").env_remove("REMUDA_TOKEN");
        Process::spawn(shell.current_dir(cluster.sandbox.path("home")).args(["-ec", script]))
    };
    let line_with = |text: &str| notes.lines().find(|line| line.contains(text)).unwrap();
    shell(line_with("rollout status")).wait().exits(0);
    let mut forward = shell(&format!("exec {}", line_with("7420 &").trim_end_matches('&')));
    wait_until("the port-forward", || {
        assert!(!forward.has_ended(), "{}", forward.stderr());
        forward.stdout().contains("Forwarding")
    });

    let sign_in =
        ["remuda-ca.crt", "export REMUDA_CONTROLLER", "export REMUDA_TOKEN"].map(line_with).join("\n");
    let remuda = |command: &str| shell(&format!("{sign_in}\nexec remuda {command}")).wait();
    assert_eq!(each(&remuda("nodes --json").exits(0).json()["nodes"], "name"), NODES);
    remuda("budget list").exits(0).says("12.50");
    remuda("nodes --token=not-the-admin-token").exits(4);
}

/// Prints each of the pod's secrets that it can read. The first process's variables hold every provider's key.
const READ_SECRETS: &str = "for file in /etc/remuda/token/node-token /etc/remuda/git/credentials \
    /etc/remuda/ssh/ssh-privatekey /etc/remuda/git/..data/credentials /proc/1/environ; do
    if cat $file >/dev/null 2>&1; then echo $file; fi; done";

fn a_turn_gets_its_provider_s_key_and_no_other_secret(fleet: &Fleet) {
    assert_eq!(fleet.cluster.exec(NODES[0], READ_SECRETS).exits(0).stdout.lines().count(), 5);
    let mounted = fleet.cluster.exec(NODES[0], "ls /etc/remuda/tls; ls /etc/remuda/token").exits(0);
    assert_eq!(mounted.stdout, "ca.crt\nnode-token\n");

    let script = format!(
        r#"echo $(id -u) $(cat /proc/1/comm) $ANTHROPIC_API_KEY ${{UNPASSED_KEY-unset}} ${{REMUDA_TOKEN_FILE-unset}}
        {READ_SECRETS}"#
    );
    let check = format!("--check=test -z \"$({READ_SECRETS})\"");
    assert_eq!(fleet.step(&script, &[&check]).exits(0).stdout.trim(), "10001 tini a-key unset unset");
}

fn the_node_s_own_git_still_gets_the_password(fleet: &Fleet, server: &str, passwords: &Receiver<String>) {
    let repository = format!("--repo=http://{server}/project.git");
    let _client = fleet.cluster.sandbox.spawn(&["step", "true", "--provider=shell", &repository]);
    let sent = passwords.recv_timeout(PATIENCE).unwrap();
    assert_eq!(sent, format!("Basic {}", BASE64.encode("builder:a-password")));
    // The server refuses the password, so the run either has failed or would go on trying.
    fleet.cluster.sandbox.run(&["cancel", &fleet.run_ids()[0]]);
}

fn a_turn_that_passes_its_share_of_memory_fails_alone(fleet: &Fleet) {
    // `tail` keeps the whole of a line in memory. This is below the pod's 256 MiB, and above nine tenths of it.
    fleet.step("{ head -c 245M /dev/zero; sleep 600; } | tail", &["--json"]).exits(1).says("out_of_memory");
    fleet.step("true", &[]).exits(0);
}

fn commands_in_a_pod_use_the_pod_s_set_up(fleet: &Fleet) {
    let listed = fleet.cluster.exec(CONTROLLER, "remuda nodes --json").exits(0).json();
    assert_eq!(each(&listed["nodes"], "name"), NODES);
    assert_eq!(fleet.cluster.exec(CONTROLLER, "find /var/lib/remuda -name local").exits(0).stdout, "");

    let report = fleet.cluster.exec(NODES[0], "remuda doctor --json").exits(0).json();
    assert!(each(&report["providers"], "name").contains(&"shell".to_owned()), "{report}");
    assert!(report["controller"]["detail"].as_str().unwrap().contains("token `node`"), "{report}");
}

/// A script that makes `/tmp/NAME.began` in its pod, and then waits for `/tmp/NAME.go`.
fn held(name: &str) -> String {
    format!("touch /tmp/{name}.began; until test -e /tmp/{name}.go; do sleep 0.1; done")
}

fn a_plan_on_two_nodes_outlives_the_controller_s_pod(fleet: &Fleet) {
    let (cluster, sandbox) = (&fleet.cluster, &fleet.cluster.sandbox);
    let [left, right] = ["left", "right"].map(|file| format!("{}; echo $(uname -n) > {file}", held("plan")));
    let sections: [(&str, &[(&str, &str)]); 2] =
        [("-", &[("left", &left), ("right", &right)]), ("1.", &[("join", "sort left right > both")])];
    sandbox.write("repo/plan.md", &plan(&sections));
    sandbox.commit_all();
    let mut run = sandbox.spawn(&["run", "plan.md", "--provider=shell", "--jobs=2"]);
    for node in NODES {
        fleet.wait_for_file(&mut run, &[node], "/tmp/plan.began");
    }

    cluster.kubectl(&format!("delete pod {CONTROLLER}"));
    for node in NODES {
        cluster.exec(node, "touch /tmp/plan.go").exits(0);
    }

    run.wait().exits(0);
    assert_eq!(sandbox.git(&["show", "remuda/plan:both"]), NODES.join("\n"));
    assert!(fleet.nodes_of_last_run().iter().all(|attempts| attempts.len() == 1));
    fleet.wait_until_settled();
    let log = cluster.kubectl(&format!("logs {CONTROLLER}")).stdout;
    let is_information = |line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["level"] == "INFO");
    assert!(log.lines().all(is_information), "{log}");
}

fn a_deleted_node_finishes_its_step_first(fleet: &Fleet) {
    let cluster = &fleet.cluster;
    let mut step = fleet.start_step(&held("drain"), &[]);
    let node = fleet.wait_for_file(&mut step, &NODES, "/tmp/drain.began");

    cluster.kubectl(&format!("delete pod {node} --wait=false"));
    wait_until("the drain", || cluster.kubectl(&format!("logs {node}")).stdout.contains("draining"));
    // The container may end before this command has returned.
    cluster.exec(node, "touch /tmp/drain.go");

    step.wait().exits(0);
    assert_eq!(fleet.nodes_of_last_run(), [[node]]);
    fleet.wait_until_settled();
}

fn a_step_moves_when_its_node_gets_no_time_to_finish(fleet: &Fleet) {
    let mut step = fleet.start_step(&held("move"), &[]);
    let first = fleet.wait_for_file(&mut step, &NODES, "/tmp/move.began");

    fleet.cluster.kubectl(&format!("delete pod {first} --grace-period=1"));
    let second = fleet.wait_for_file(&mut step, &NODES, "/tmp/move.began");
    fleet.cluster.exec(second, "touch /tmp/move.go").exits(0);

    step.wait().exits(0);
    assert_eq!(fleet.nodes_of_last_run(), [[first, second]]);
    fleet.wait_until_settled();
}

/// Follows the steps in docs/kubernetes.md.
fn a_backup_restores_a_lost_volume(fleet: &Fleet) {
    let cluster = &fleet.cluster;
    symlink(tool("tar"), cluster.sandbox.path("bin/tar")).unwrap();
    let runs = fleet.run_ids();
    cluster.exec(CONTROLLER, "remuda backup /tmp/backup").exits(0);
    cluster.kubectl(&format!("cp {CONTROLLER}:/tmp/backup $SANDBOX/backup"));

    cluster.kubectl(&format!("delete persistentvolumeclaim/data-{CONTROLLER} pod/{CONTROLLER}"));
    fleet.wait_until_settled();
    assert_eq!(fleet.run_ids(), [""; 0]);

    cluster.kubectl(&format!("cp $SANDBOX/backup {CONTROLLER}:/var/lib/remuda/restored"));
    fleet.upgrade(&json!({"controller": {"storeFolder": "restored", "hostUsers": false}}));
    assert_eq!(fleet.run_ids(), runs);
    fleet.step("true", &[]).exits(0);
    assert!(!has_the_machine_s_users(cluster, CONTROLLER));
}

fn steps_run_in_the_sandbox_with_and_without_host_users(fleet: &Fleet) {
    let cluster = &fleet.cluster;
    fs::create_dir_all("/var/lib/kubelet/seccomp").unwrap();
    fs::copy(format!("{CHART}/files/remuda-sandbox.json"), "/var/lib/kubelet/seccomp/remuda-sandbox.json")
        .unwrap();
    let [(allowed, _), (other, _)] = [(); 2].map(|()| servers::ask_for_password());
    // One pool sandboxes the runs that ask for it, and the other every run.
    let profile = json!({"type": "Localhost", "localhostProfile": "remuda-sandbox.json"});
    fleet.upgrade(&json!({"pools": {
        "host": {"replicas": 1, "seccompProfile": profile, "sandbox": {"allowHosts": [allowed]}},
        "mapped": {"replicas": 1, "hostUsers": false, "sandbox": {"enabled": true, "allowHosts": [allowed]}},
    }}));

    // The runtime's default profile, which the pool `web` has, refuses new namespaces.
    let nodes = fleet.json(&["nodes"])["nodes"].take();
    let can_sandbox = |node: &&Value| node["containment"].as_array().unwrap().contains(&json!("sandbox"));
    let able: Value = nodes.as_array().unwrap().iter().filter(can_sandbox).cloned().collect();
    assert_eq!(each(&able, "name"), ["remuda-node-host-0", "remuda-node-mapped-0"], "{nodes}");

    let look = format!(
        r#"{READ_SECRETS}
        cat "$HOME/private" /tmp/private 2>/dev/null || true
        for server in {allowed} {other}; do
            if test "$(curl -s -m 20 -o /dev/null -w '%{{http_code}}' http://$server)" = 401; then echo $server; fi
        done"#
    );
    for (pod, has_host_users) in [("remuda-node-host-0", true), ("remuda-node-mapped-0", false)] {
        assert_eq!(has_the_machine_s_users(cluster, pod), has_host_users);
        cluster.exec(pod, r#"test -O "$HOME"; echo private | tee "$HOME/private" /tmp/private"#).exits(0);
        // Outside a turn, all five secrets, both files and both servers are within reach.
        assert_eq!(cluster.exec(pod, &look).exits(0).stdout.lines().count(), 9);
        cluster.exec(pod, "remuda doctor").exits(0);
    }
    let seen = |flags: &[&str]| fleet.step(&look, flags).exits(0).stdout.trim().to_owned();
    assert_eq!(seen(&["--label=pool=host"]), format!("private\nprivate\n{allowed}\n{other}"));
    assert_eq!(seen(&["--label=pool=host", "--sandbox"]), allowed);
    assert_eq!(seen(&["--label=pool=mapped"]), allowed);

    let commit = ["step", "echo boxed > made", "--provider=shell", "--sandbox", "--check=test -s made"];
    let run = fleet.json(&[&commit[..], &["--repo=.", "--branch=boxed"]].concat());
    assert_eq!(cluster.sandbox.git(&["show", "boxed:made"]), "boxed", "{run}");
}

fn has_the_machine_s_users(cluster: &Cluster, pod: &str) -> bool {
    cluster.exec(pod, "cat /proc/self/uid_map").exits(0).stdout.split_whitespace().nth(1) == Some("0")
}

fn two_controllers_run_a_step_on_postgresql(fleet: &Fleet) {
    let postgres = Postgres::start(&[]);
    let address = postgres.url.split(['@', '/']).nth(3).unwrap();
    let url = postgres.url.replace(address, &servers::forward_to(address.to_owned()));
    fleet.cluster.create_secret("database", json!({"url": url}));

    fleet.upgrade(&json!({"postgres": {"existingSecret": "database"}, "controller": {"replicas": 2}}));
    fleet.cluster.kubectl(&format!("wait --for=delete pod/{CONTROLLER} --timeout=2m"));
    fleet.wait_until_settled();

    fleet.step("true", &[]).exits(0);
    assert_eq!(fleet.run_ids().len(), 1);
    assert_ne!(postgres.query("select count(*) from pg_tables where schemaname = 'public'"), "0");
}
