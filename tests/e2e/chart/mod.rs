//! The Helm chart: what it renders, what an API server makes of that, and its pods on a real cluster.

mod cluster;
mod fleet;
mod pods;
mod servers;

use serde_json::json;

use self::cluster::{CHART, Cluster};
use crate::support::{Process, Sandbox, each, in_namespaces, tool};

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
    let cluster = Cluster::without_pods();
    define_custom_resources(&cluster);
    let everything = json!({
        "postgres": {"existingSecret": "database"},
        "controller": {"replicas": 3},
        "pools": {"scaled": {
            "autoscaling": {"enabled": true},
            "providerSecrets": ["keys"],
            "sandbox": {"enabled": true},
            "appArmorProfile": {"type": "Localhost", "localhostProfile": "remuda"},
            "extraEnv": [{"name": "REMUDA_CONFIG", "value": "/also/set/by/the/chart"}],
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
    let certificate = cluster.secret("remuda-tls", "tls.crt");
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

/// The value of a variable in the default pool's pods.
fn node_variable(values: &str, name: &str) -> Option<String> {
    let sandbox = Sandbox::new();
    let values = sandbox.write("values.yaml", values);
    let mut helm = sandbox.command(tool("helm"));
    let rendered =
        Process::spawn(helm.args(["template", CHART, "--values"]).arg(values)).wait().exits(0).stdout;
    let (_, rest) = rendered.split_once(&format!("{{name: {name}, value: \""))?;
    Some(rest.split_once('"').unwrap().0.to_owned())
}

#[test]
#[ignore = "needs helm"]
fn a_turn_gets_a_share_of_its_pod_s_memory() {
    for (pool, limit) in [
        ("{}", Some("3686M")),
        ("{slots: 1, resources: {limits: {memory: 1000Mi}}}", Some("900M")),
        ("{slots: 3, resources: {limits: {memory: 1.5Gi}}}", Some("460M")),
        ("{resources: {limits: {memory: 4G}}}", Some("1716M")),
        ("{resources: {limits: {memory: 4000000000}}}", Some("1716M")),
        ("{resources: {limits: {memory: '4e9'}}}", Some("1716M")),
        ("{resources: {limits: null}}", None),
        ("{turnMemoryLimit: 6G}", Some("6G")),
        ("{turnMemoryLimit: none}", None),
        ("{config: {node: {memory_limit: 5G}}}", None),
    ] {
        let found = node_variable(&format!("poolDefaults: {pool}"), "REMUDA_MEMORY_LIMIT");
        assert_eq!(found.as_deref(), limit, "{pool}");
    }
}

#[test]
#[ignore = "needs helm"]
fn a_pool_hides_its_secrets_unless_it_is_told_not_to() {
    let hidden = |pool| node_variable(&format!("pools: {{default: {pool}}}"), "REMUDA_HIDDEN_PATHS");
    assert_eq!(hidden("{}").unwrap(), "/etc/remuda/token,/etc/remuda/git,/etc/remuda/ssh");
    assert_eq!(hidden("{hideSecrets: false}"), None);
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
        ("pools.web.turnMemoryLimit=lots", "turnMemoryLimit"),
        ("pools.web.resources.limits.memory=8GB", "write it like 8Gi"),
        ("controller.storeFolder=../tmp", "storeFolder"),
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
