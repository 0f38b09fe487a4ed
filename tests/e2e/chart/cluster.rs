//! A Kubernetes of the test's own: only an API server, or a whole one that runs pods.

use std::env;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use crate::support::{Outcome, Process, Sandbox, tool, wait_until};

pub(super) const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/remuda");
const WITH_CLUSTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/cluster/with-cluster");
const IN_CLUSTER: &str = "REMUDA_TEST_IN_CLUSTER";
const TOKEN: &str = "a-token-for-this-test";

pub(super) struct Cluster {
    _servers: Vec<Process>,
    pub sandbox: Sandbox,
}

/// Runs a program on arguments that hold no spaces.
fn spawn(sandbox: &Sandbox, program: &str, arguments: &str) -> Process {
    Process::spawn(sandbox.command(tool(program)).args(sandbox.expand(arguments).split_whitespace()))
}

/// Runs the calling test again under `with-cluster`. True in that copy, which does the work.
pub(super) fn beside_whole_cluster() -> bool {
    if env::var_os(IN_CLUSTER).is_some() {
        return true;
    }
    let kit = env::var("REMUDA_TEST_CLUSTER").expect("REMUDA_TEST_CLUSTER is what .ci/install-tools printed");
    let variables = env::vars().filter(|(name, _)| name.starts_with("REMUDA_TEST_"));
    let output = Command::new(WITH_CLUSTER)
        .args([&kit, "env", &format!("{IN_CLUSTER}=1")])
        .args(variables.map(|(name, value)| format!("{name}={value}")))
        .arg(env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"])
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    // Indented, so that the inner run's summary is not taken for the outer one's.
    stdout.lines().chain(stderr.lines()).for_each(|line| println!("  | {line}"));
    assert!(output.status.success() && stdout.contains("1 passed"), "failed; see also {kit}/last-logs");
    false
}

impl Cluster {
    /// The cluster of [`beside_whole_cluster`], with a namespace that admits only `restricted` pods.
    pub(super) fn whole() -> Self {
        let mut sandbox = Sandbox::new();
        sandbox.set_env("KUBECONFIG", &env::var("KUBECONFIG").unwrap());
        let cluster = Self { _servers: Vec::new(), sandbox };
        cluster.create_namespace(&["enforce", "warn"]);
        cluster.kubectl("config set-context --current --namespace=fleet");
        cluster
    }

    /// An API server and its etcd, with nothing to run pods. Start it in a network namespace.
    pub(super) fn without_pods() -> Self {
        let mut sandbox = Sandbox::new();
        sandbox.write("tokens.csv", &format!("{TOKEN},admin,1,system:masters\n"));
        spawn(&sandbox, "openssl", "genrsa -out $SANDBOX/accounts.key 2048").wait().exits(0);
        let etcd = "--data-dir=$SANDBOX/etcd --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:2380
            --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379";
        let api = "--etcd-servers=http://127.0.0.1:2379 --cert-dir=$SANDBOX/certs --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --token-auth-file=$SANDBOX/tokens.csv --authorization-mode=RBAC
            --service-account-issuer=https://cluster.test
            --service-account-key-file=$SANDBOX/accounts.key
            --service-account-signing-key-file=$SANDBOX/accounts.key";
        let mut servers = vec![spawn(&sandbox, "etcd", etcd), spawn(&sandbox, "kube-apiserver", api)];
        let config = json!({
            "clusters": [{
                "name": "test",
                "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "certs/apiserver.crt"},
            }],
            "users": [{"name": "admin", "user": {"token": TOKEN}}],
            "contexts": [{
                "name": "test",
                "context": {"cluster": "test", "user": "admin", "namespace": "fleet"},
            }],
            "current-context": "test",
        });
        sandbox.set_env("KUBECONFIG", sandbox.write("kubeconfig", &config.to_string()).to_str().unwrap());
        wait_until("the API server", || {
            servers.iter_mut().for_each(|server| assert!(!server.has_ended(), "{}", server.stderr()));
            spawn(&sandbox, "kubectl", "get --raw /readyz").wait().code == Some(0)
        });
        let cluster = Self { _servers: servers, sandbox };
        cluster.create_namespace(&["warn"]);
        cluster
    }

    /// `modes` are how the `restricted` Pod Security Standard applies in it.
    fn create_namespace(&self, modes: &[&str]) {
        let labels: Value =
            modes.iter().map(|mode| (format!("pod-security.kubernetes.io/{mode}"), "restricted")).collect();
        let metadata = json!({"name": "fleet", "labels": labels});
        self.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    }

    pub(super) fn try_kubectl(&self, arguments: &str) -> Outcome {
        spawn(&self.sandbox, "kubectl", arguments).wait()
    }

    /// Runs a shell script in a pod, as `kubectl exec` does for an operator.
    pub(super) fn exec(&self, pod: &str, script: &str) -> Outcome {
        let mut kubectl = self.sandbox.command(tool("kubectl"));
        Process::spawn(kubectl.args(["exec", "--quiet", pod, "--", "sh", "-ec", script])).wait()
    }

    #[track_caller]
    pub(super) fn kubectl(&self, arguments: &str) -> Outcome {
        self.try_kubectl(arguments).exits(0)
    }

    /// `CHART` in the arguments stands for the chart's path.
    pub(super) fn try_helm(&self, arguments: &str) -> Outcome {
        let arguments = self.sandbox.expand(arguments);
        let words = arguments.split_whitespace().map(|word| if word == "CHART" { CHART } else { word });
        Process::spawn(self.sandbox.command(tool("helm")).args(words)).wait()
    }

    /// It must succeed, and draw no warning.
    #[track_caller]
    pub(super) fn helm(&self, arguments: &str) -> Outcome {
        let outcome = self.try_helm(arguments).exits(0);
        assert_eq!(outcome.stderr, "", "helm {arguments}");
        outcome
    }

    #[track_caller]
    pub(super) fn get(&self, kind: &str, name: &str) -> Value {
        self.kubectl(&format!("get {kind} {name} --output=json")).json()
    }

    pub(super) fn secret(&self, name: &str, key: &str) -> String {
        let encoded = self.get("secret", name)["data"][key].take();
        String::from_utf8(BASE64.decode(encoded.as_str().unwrap()).unwrap()).unwrap()
    }

    pub(super) fn create(&self, object: &Value) {
        self.sandbox.write("object.json", &object.to_string());
        self.kubectl("create --filename=$SANDBOX/object.json");
    }

    pub(super) fn create_secret(&self, name: &str, data: Value) {
        self.create(
            &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}),
        );
    }
}
