//! The Helm chart against a real API server, and the processes that it describes.

mod cluster;
mod pod;

use std::os::unix::fs::symlink;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use self::cluster::{CHART, Cluster};
use self::pod::Pod;
use crate::support::{Postgres, Process, REMUDA, Sandbox, each, in_namespaces, tool, wait_until};

fn made_secrets(cluster: &Cluster, release: &str) -> Vec<String> {
    let secrets = cluster.get("secrets", &format!("{release}-tokens {release}-ca {release}-tls"));
    each(&secrets["items"], "data")
}

/// The operators' own schemas are not at hand, so these accept any fields.
fn define_custom_resources(cluster: &Cluster) {
    for (group, kind) in [
        ("monitoring.coreos.com", "ServiceMonitor"),
        ("monitoring.coreos.com", "PrometheusRule"),
        ("cert-manager.io", "Certificate"),
    ] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        cluster.create(&json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        }));
    }
    cluster.kubectl("wait --for=condition=Established crd --all");
}

#[test]
#[ignore = "needs root, helm, kubectl, kube-apiserver, etcd and promtool"]
fn install_upgrade_and_rollback_keep_the_secrets_and_draw_no_pod_security_warning() {
    if !in_namespaces() {
        return;
    }
    let cluster = Cluster::start();
    define_custom_resources(&cluster);
    let everything = json!({
        "postgres": {"existingSecret": "database"},
        "controller": {"replicas": 3},
        "pools": {"scaled": {
            "autoscaling": {"enabled": true},
            "providerSecrets": ["keys"],
            "git": {"credentialsSecret": "git", "sshSecret": "ssh"},
        }},
        "networkPolicy": {"grpcFrom": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
        "monitoring": {
            "otlpEndpoint": "http://collector.test:4317",
            "serviceMonitor": {"enabled": true},
            "alerts": {"enabled": true},
        },
    });

    for (release, values, kind, replicas) in
        [("remuda", json!({}), "statefulset", 1), ("remuda-ha", everything, "deployment", 3)]
    {
        cluster.sandbox.write("values.json", &values.to_string());
        let has_slots = |slots: u32| {
            let pool = cluster.get("statefulset", &format!("{release}-node-default"));
            pool["spec"]["template"]["spec"]["containers"][0]["args"]
                .as_array()
                .unwrap()
                .contains(&json!(format!("--slots={slots}")))
        };
        cluster.helm(&format!("install {release} CHART --values=$SANDBOX/values.json"));
        assert_eq!(cluster.get(kind, &format!("{release}-controller"))["spec"]["replicas"], replicas);
        let secrets = made_secrets(&cluster, release);

        let changes = "poolDefaults.slots=5,controller.image.tag=next";
        cluster.helm(&format!("upgrade {release} CHART --values=$SANDBOX/values.json --set={changes}"));
        assert!(has_slots(5));
        assert_eq!(made_secrets(&cluster, release), secrets);
        cluster.helm(&format!("rollback {release} 1"));
        assert!(has_slots(2));
        assert_eq!(made_secrets(&cluster, release), secrets);
    }

    let rules = cluster.get("prometheusrule", "remuda-ha")["spec"].to_string();
    assert!(
        rules.contains(r#"namespace=\"fleet\",service=\"remuda-ha-http\""#) && !rules.contains("job="),
        "{rules}"
    );
    let mut promtool = cluster.sandbox.command(tool("promtool"));
    Process::spawn(promtool.args(["check", "rules"]).arg(cluster.sandbox.write("rules.json", &rules)))
        .wait()
        .exits(0);
    let labels = cluster.get("servicemonitor", "remuda-ha")["spec"]["selector"]["matchLabels"].take();
    let selector: Vec<_> = labels
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!("{key}={}", value.as_str().unwrap()))
        .collect();
    assert_eq!(
        cluster.kubectl(&format!("get services --output=name --selector={}", selector.join(","))).stdout,
        "service/remuda-ha-http\n"
    );

    // A new name changes the certificate alone, and a reinstall nothing.
    let before = made_secrets(&cluster, "remuda");
    cluster.helm("upgrade remuda CHART --set=tls.extraNames={fleet.example.test,192.0.2.7}");
    let renamed = made_secrets(&cluster, "remuda");
    assert!(renamed[..2] == before[..2] && renamed[2] != before[2]);
    let certificate = cluster.get("secret", "remuda-tls")["data"]["tls.crt"].take();
    let certificate = String::from_utf8(BASE64.decode(certificate.as_str().unwrap()).unwrap()).unwrap();
    let mut openssl = cluster.sandbox.command(tool("openssl"));
    openssl.args(["x509", "-noout", "-text", "-in"]).arg(cluster.sandbox.write("tls.crt", &certificate));
    Process::spawn(&mut openssl).wait().says("DNS:fleet.example.test").says("IP Address:192.0.2.7");
    cluster.helm("uninstall remuda");
    cluster.helm("install remuda CHART --set=tls.extraNames={fleet.example.test,192.0.2.7}");
    assert_eq!(made_secrets(&cluster, "remuda"), renamed);

    // The longest names that Helm and the schema allow, and a certificate from cert-manager.
    let (release, pool) = ("r".repeat(53), "p".repeat(16));
    let issued = "tls.certManager.enabled=true,tls.certManager.issuerRef.name=ca";
    cluster.helm(&format!("install {release} CHART --set=pools.{pool}.slots=1,{issued}"));
    let name = cluster.get("certificates", "")["items"][0]["spec"]["secretName"].take();
    assert!(cluster.get("statefulsets", "").to_string().contains(&format!("\"secretName\":{name}")));

    // This cluster does warn when there is cause.
    let on_the_host = "controller.extraVolumes[0].name=host,controller.extraVolumes[0].hostPath.path=/";
    cluster.try_helm(&format!("upgrade remuda CHART --set={on_the_host}")).says("would violate PodSecurity");
}

/// Shows what a turn is and can see, and then waits to be let go.
const TURN: &str = r#"id -u; cat /proc/1/comm; echo "$ANTHROPIC_API_KEY" "${UNPASSED_KEY-unset}"
ls /etc/remuda/tls /etc/remuda/token
    touch "$HOME/began"; until test -e "$HOME/go"; do sleep 0.05; done"#;

fn run_a_step_through_the_pods(cluster: &mut Cluster, controller_kind: &str, mut values: Value) {
    cluster.create_secret("keys", json!({"ANTHROPIC_API_KEY": "a-key", "UNPASSED_KEY": "another"}));
    let binding = json!({
        "type": "plain-stdout",
        "binary": "sh",
        "args": ["-c", TURN],
        "pass_env": ["ANTHROPIC_*"],
        "max_concurrent": 4,
        "flat_usd": 0.25,
    });
    let web = json!({
        "labels": {"zone": "west"},
        "projects": ["default"],
        "providerSecrets": ["keys"],
        "config": {"bindings": {"probe": binding}},
    });
    values["pools"] = json!({"default": null, "web": web});
    values["controller"]["config"] =
        json!({"budgets": [{"usd": 12.5, "period": "day"}, {"provider": "claude", "tokens": 50_000_000}]});
    cluster.sandbox.write("values.json", &values.to_string());
    let notes = cluster.helm("install remuda CHART --values=$SANDBOX/values.json").stdout;
    let mut controller = Pod::start(cluster, controller_kind, "remuda-controller");
    let mut node = Pod::start(cluster, "statefulset", "remuda-node-web");

    // The notes' own commands sign in. The shared network stands in for their port-forward.
    let sandbox = &cluster.sandbox;
    for (name, program) in
        [("kubectl", tool("kubectl")), ("base64", tool("base64")), ("remuda", REMUDA.into())]
    {
        symlink(program, sandbox.path("bin").join(name)).unwrap();
    }
    let sign_in: Vec<_> =
        notes.lines().filter(|line| line.contains("get secret") || line.contains("export")).collect();
    let client = |command: &str| {
        Process::spawn(
            sandbox.command("sh").args(["-ec", &format!("{}\nexec remuda {command}", sign_in.join("\n"))]),
        )
    };
    let nodes = client("nodes --json").wait().exits(0).json();
    assert_eq!(each(&nodes["nodes"], "name"), ["remuda-node-web-0"]);
    client("budget list").wait().exits(0).says("12.50");
    client("nodes --token=not-the-admin-token").wait().exits(4);

    // Told to stop in mid-turn, the node finishes it first.
    let mut step = client("step hello --provider=probe --attempts=1 --label=zone=west --label=pool=web");
    let home = "pods/remuda-node-web-0/data/home";
    wait_until("the turn", || {
        assert!(!step.has_ended(), "{}", step.stderr());
        sandbox.path(home).join("began").exists()
    });
    node.terminate();
    wait_until("the drain", || node.process.stderr().contains("draining"));
    sandbox.write(&format!("{home}/go"), "");
    let seen = "10001 tini a-key unset /etc/remuda/tls: ca.crt /etc/remuda/token: node-token";
    assert_eq!(step.wait().exits(0).stdout.split_whitespace().collect::<Vec<_>>().join(" "), seen);
    node.process.wait().exits(0);

    // Both come back with what they had. Without its controller a node is live, but not ready.
    let node = Pod::start(cluster, "statefulset", "remuda-node-web");
    controller.terminate();
    let log = controller.process.wait().exits(0).stderr;
    assert!(
        log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["level"] == "INFO")),
        "{log}"
    );
    wait_until("the node to notice", || !node.passes("readinessProbe"));
    assert!(node.passes("livenessProbe"));
    let _controller = Pod::start(cluster, controller_kind, "remuda-controller");
    client("step hello --provider=probe").wait().exits(0);
    client("budget list").wait().exits(0).says("0.50");
}

#[test]
#[ignore = "needs root, helm, kubectl, kube-apiserver, etcd, bubblewrap and tini"]
fn the_rendered_pods_run_a_step_over_tls_as_a_non_root_user() {
    if in_namespaces() {
        run_a_step_through_the_pods(&mut Cluster::start(), "statefulset", json!({}));
    }
}

#[test]
#[ignore = "needs root, helm, kubectl, kube-apiserver, etcd, bubblewrap, tini and PostgreSQL"]
fn the_rendered_pods_run_a_step_on_postgresql() {
    if in_namespaces() {
        let (mut cluster, postgres) = (Cluster::start(), Postgres::start(&[]));
        cluster.create_secret("database", json!({"url": postgres.url}));
        run_a_step_through_the_pods(
            &mut cluster,
            "deployment",
            json!({"postgres": {"existingSecret": "database"}}),
        );
        assert_ne!(
            postgres.query(
                "select count(*) from pg_tables where tableowner = 'remuda' and schemaname = 'public'"
            ),
            "0"
        );
    }
}

#[test]
#[ignore = "needs helm"]
fn bad_values_are_refused_by_name() {
    let sandbox = Sandbox::new();
    let helm = |arguments: &[&str]| Process::spawn(sandbox.command(tool("helm")).args(arguments)).wait();
    helm(&["lint", "--strict", CHART]).exits(0);
    for (value, complaint) in [
        ("controller.replicas=2", "needs PostgreSQL"),
        ("controller.replica=1", "replica"),
        ("pools.web.slots=0", "slots"),
        ("pools.Web_1.slots=1", "Web_1"),
        ("tls.certManager.enabled=true", "issuerRef.name"),
        ("controller.config.jobs=1,controller.existingConfigSecret=mine", "not both"),
    ] {
        helm(&["template", CHART, "--set", value]).exits(1).says(complaint);
    }
}

#[test]
#[ignore = "needs helm"]
fn git_gets_a_pool_s_credentials_for_their_own_host_only() {
    let sandbox = Sandbox::new();
    let mut helm = sandbox.command(tool("helm"));
    let rendered =
        Process::spawn(helm.args(["template", CHART, "--set=poolDefaults.git.credentialsSecret=git"]))
            .wait()
            .exits(0)
            .stdout;
    let helper = rendered.split('\'').find(|quoted| quoted.contains("credential-store")).unwrap();
    let file = sandbox.write("credentials", "https://builder:a-password@git.example.test\n");
    let ask = |host: &str| {
        let mut git = sandbox.command("git");
        git.arg("-c").arg(format!(
            "credential.helper={}",
            helper.replace("/etc/remuda/git/credentials", file.to_str().unwrap())
        ));
        let question =
            std::fs::File::open(sandbox.write("question", &format!("url=https://{host}/repo\n"))).unwrap();
        Process::spawn(git.args(["credential", "fill"]).env("GIT_TERMINAL_PROMPT", "0").stdin(question))
            .wait()
    };
    ask("git.example.test").exits(0).says("password=a-password");
    ask("other.example.test").exits(128);
}

#[test]
fn the_chart_and_the_images_name_the_versions_that_are_tested() {
    let (chart, dockerfile) =
        (include_str!("../../../charts/remuda/Chart.yaml"), include_str!("../../../Dockerfile"));
    assert!(chart.contains(concat!("appVersion: ", env!("CARGO_PKG_VERSION"), "\n")));
    assert!(dockerfile.contains(concat!("FROM rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
    let packages: Vec<_> = include_str!("../../tools/install-clis")
        .lines()
        .filter_map(|line| Some(line.split_once("]=")?.1))
        .collect();
    assert_eq!(packages.len(), remuda_common::binding::SHIPPED.len());
    assert_eq!(packages.iter().find(|package| !dockerfile.contains(*package)), None);
}
