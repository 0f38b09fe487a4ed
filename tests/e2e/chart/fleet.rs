//! The chart's release `remuda` on a whole cluster, and a client that is signed in to it.

use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::Value;

use super::cluster::Cluster;
use crate::support::{Outcome, Process, REMUDA, each, tool, wait_for, wait_until};

pub(super) struct Fleet {
    pub cluster: Cluster,
}

impl Fleet {
    /// Waits until every pod is ready.
    pub(super) fn install(mut cluster: Cluster, chart: &Path, values: &Value) -> Self {
        for (name, program) in
            [("kubectl", tool("kubectl")), ("base64", tool("base64")), ("remuda", REMUDA.into())]
        {
            symlink(program, cluster.sandbox.path("bin").join(name)).unwrap();
        }
        cluster.sandbox.write("values.json", &values.to_string());
        cluster.helm(&format!("install remuda {} --values=$SANDBOX/values.json", chart.display()));

        // The client uses the Service itself, since a port-forward would end with the controller's pod.
        let ca = cluster.sandbox.write("ca.crt", &cluster.secret("remuda-tls", "ca.crt"));
        let token = cluster.secret("remuda-tokens", "admin-token");
        cluster.sandbox.set_env("REMUDA_CONTROLLER", "https://remuda.fleet.svc:7420");
        cluster.sandbox.set_env("REMUDA_CA", ca.to_str().unwrap());
        cluster.sandbox.set_env("REMUDA_TOKEN", &token);
        let fleet = Self { cluster };
        fleet.wait_until_settled();
        fleet
    }

    /// Upgrades to today's chart, changing only these values, and waits for the new pods.
    pub(super) fn upgrade(&self, changes: &Value) {
        self.cluster.sandbox.write("changes.json", &changes.to_string());
        self.cluster.helm("upgrade remuda CHART --reuse-values --values=$SANDBOX/changes.json");
        self.wait_until_settled();
    }

    /// Waits until every pod is up to date and ready, and the controller can give work to every node.
    pub(super) fn wait_until_settled(&self) {
        let is_rolled_out = |workload: &Value| {
            let (wanted, status) = (&workload["spec"]["replicas"], &workload["status"]);
            status["observedGeneration"] == workload["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|count| status[count] == *wanted)
        };
        wait_until("the pods", || {
            self.cluster.get("statefulsets,deployments", "")["items"]
                .as_array()
                .unwrap()
                .iter()
                .all(is_rolled_out)
        });
        let pods = self.cluster.kubectl("get pods --selector=app.kubernetes.io/component=node --output=name");
        wait_until("the nodes", || {
            let listed = self.cluster.sandbox.run(&["nodes", "--json"]);
            listed.code == Some(0)
                && each(&listed.json()["nodes"], "state") == vec!["ready"; pods.stdout.lines().count()]
        });
    }

    /// Runs `remuda --json`, which must succeed.
    #[track_caller]
    pub(super) fn json(&self, arguments: &[&str]) -> Value {
        self.cluster.sandbox.json(arguments)
    }

    pub(super) fn run_ids(&self) -> Vec<String> {
        each(&self.json(&["status"])["runs"], "run_id")
    }

    /// Starts a shell script as a step.
    pub(super) fn start_step(&self, script: &str, flags: &[&str]) -> Process {
        self.cluster.sandbox.spawn(&[&["step", script, "--provider=shell", "--repo=none"], flags].concat())
    }

    /// Runs a shell script as a step, with one attempt.
    pub(super) fn step(&self, script: &str, flags: &[&str]) -> Outcome {
        self.start_step(script, &[&["--attempts=1"], flags].concat()).wait()
    }

    /// For each step of the latest run, the nodes of its attempts.
    pub(super) fn nodes_of_last_run(&self) -> Vec<Vec<String>> {
        let run = self.json(&["status", &self.run_ids()[0]]);
        run["steps"].as_array().unwrap().iter().map(|step| each(&step["attempts"], "node")).collect()
    }

    /// Waits until one of these pods has the file, and names that pod.
    #[track_caller]
    pub(super) fn wait_for_file<'a>(&self, client: &mut Process, pods: &[&'a str], file: &str) -> &'a str {
        wait_for(file, || {
            assert!(!client.has_ended(), "{}", client.stderr());
            pods.iter()
                .copied()
                .find(|pod| self.cluster.exec(pod, &format!("test -e {file}")).code == Some(0))
        })
    }
}

/// The cluster ends with the test, so a failing test shows what it held.
impl Drop for Fleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for arguments in [
                "get pods",
                "get events --field-selector=type=Warning",
                "logs --selector=app.kubernetes.io/name=remuda --all-containers --prefix --tail=15 --ignore-errors",
            ] {
                eprintln!("--- kubectl {arguments}\n{}", self.cluster.try_kubectl(arguments).stdout);
            }
        }
    }
}
