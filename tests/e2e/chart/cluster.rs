//! A real API server and its etcd, with nothing to run pods. Start it in a network namespace.

use serde_json::{Value, json};

use crate::support::{Outcome, Process, Sandbox, tool, wait_until};

pub(super) const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/remuda");
const TOKEN: &str = "a-token-for-this-test";

pub(super) struct Cluster {
    _servers: [Process; 2],
    pub sandbox: Sandbox,
}

/// Runs a program on arguments that hold no spaces.
fn spawn(sandbox: &Sandbox, program: &str, arguments: &str) -> Process {
    Process::spawn(sandbox.command(tool(program)).args(sandbox.expand(arguments).split_whitespace()))
}

impl Cluster {
    pub(super) fn start() -> Self {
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
        let mut servers = [spawn(&sandbox, "etcd", etcd), spawn(&sandbox, "kube-apiserver", api)];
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
        let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
        let metadata = json!({"name": "fleet", "labels": labels});
        cluster.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        cluster
    }

    #[track_caller]
    pub(super) fn kubectl(&self, arguments: &str) -> Outcome {
        spawn(&self.sandbox, "kubectl", arguments).wait().exits(0)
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
