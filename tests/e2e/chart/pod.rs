//! Does for one container what a kubelet would, from the objects in the API server: its files at their
//! paths and modes, its variables, its user, its own PID 1 and a read-only root. This host's `/usr`
//! and the built binary stand in for the image.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::cluster::Cluster;
use crate::support::{Process, REMUDA, tool, wait_until};
use crate::web;

/// Every pod shares the test's network namespace.
const POD_IP: &str = "127.0.0.1";
/// All that is on the image's PATH, so that no provider of this machine's is found.
const PROGRAMS: [&str; 8] = ["cat", "git", "id", "ls", "sh", "sleep", "test", "touch"];

pub(super) struct Pod {
    pub process: Process,
    container: Value,
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn data_of(cluster: &Cluster, kind: &str, name: &Value) -> BTreeMap<String, String> {
    let data: BTreeMap<String, String> =
        serde_json::from_value(cluster.get(kind, text(name))["data"].take()).unwrap();
    let decode = |value: String| {
        if kind == "secret" { String::from_utf8(BASE64.decode(value).unwrap()).unwrap() } else { value }
    };
    data.into_iter().map(|(key, value)| (key, decode(value))).collect()
}

/// Replaces `$(NAME)`.
fn expand(text: &str, environment: &BTreeMap<String, String>) -> String {
    environment.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value))
}

fn environment(cluster: &Cluster, container: &Value, pod: &str) -> BTreeMap<String, String> {
    let mut environment = BTreeMap::from([("PATH".to_owned(), "/usr/local/bin".to_owned())]);
    for source in items(&container["envFrom"]) {
        environment.extend(data_of(cluster, "secret", &source["secretRef"]["name"]));
    }
    for variable in items(&container["env"]) {
        let (source, secret) = (&variable["valueFrom"], &variable["valueFrom"]["secretKeyRef"]);
        let value = match source["fieldRef"]["fieldPath"].as_str() {
            Some("metadata.name") => pod.to_owned(),
            Some("status.podIP") => POD_IP.to_owned(),
            _ if source.is_null() => expand(text(&variable["value"]), &environment),
            _ => data_of(cluster, "secret", &secret["name"]).remove(text(&secret["key"])).unwrap(),
        };
        environment.insert(text(&variable["name"]).to_owned(), value);
    }
    environment
}

/// Volumes belong to root and the pod's `fsGroup`.
fn share(path: &Path, mode: u64, spec: &Value) {
    chown(path, Some(0), spec["securityContext"]["fsGroup"].as_u64().map(|group| group as u32)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode as u32)).unwrap();
}

/// Makes what a mount shows. What a pod of this name wrote there earlier stays, as on a claim.
fn prepare(cluster: &Cluster, workload: &Value, mount: &Value, folder: &Path) -> PathBuf {
    let spec = &workload["template"]["spec"];
    let path = folder.join(text(&mount["name"])).join(mount["subPath"].as_str().unwrap_or_default());
    fs::create_dir_all(&path).unwrap();
    share(&path, 0o2775, spec);
    let Some(volume) = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"]) else {
        assert!(
            items(&workload["volumeClaimTemplates"]).any(|claim| claim["metadata"]["name"] == mount["name"])
        );
        return path;
    };
    for (kind, field, name) in [("secret", "secret", "secretName"), ("configmap", "configMap", "name")] {
        let Some(source) = volume.get(field) else { continue };
        let data = data_of(cluster, kind, &source[name]);
        let files: Vec<_> = match source.get("items") {
            Some(chosen) => {
                items(chosen).map(|item| (text(&item["path"]), &data[text(&item["key"])])).collect()
            }
            None => data.iter().map(|(key, content)| (key.as_str(), content)).collect(),
        };
        for (file, content) in files {
            fs::write(path.join(file), content).unwrap();
            share(&path.join(file), source["defaultMode"].as_u64().unwrap(), spec);
        }
    }
    path
}

/// The image's files, and a name for each Service.
fn add_image(command: &mut Command, cluster: &Cluster, folder: &Path) {
    let bin = folder.join("image-bin");
    if fs::create_dir_all(folder).and_then(|()| fs::create_dir(&bin)).is_ok() {
        PROGRAMS.iter().for_each(|name| symlink(format!("/usr/bin/{name}"), bin.join(name)).unwrap());
        fs::write(bin.join("remuda"), "").unwrap();
    }
    let services = cluster.get("services", "");
    let host = |service: &Value| {
        format!(
            "{POD_IP} {}.{}.svc\n",
            text(&service["metadata"]["name"]),
            text(&service["metadata"]["namespace"])
        )
    };
    fs::write(folder.join("hosts"), items(&services["items"]).map(host).collect::<String>()).unwrap();
    command.args("--ro-bind /usr /usr --tmpfs /usr/local --proc /proc --dev /dev".split(' '));
    command.args("--dir /etc/remuda --dir /var/lib --dir /home".split(' '));
    for name in ["bin", "lib", "lib64"] {
        command.args(["--symlink", &format!("usr/{name}"), &format!("/{name}")]);
    }
    command.arg("--ro-bind").arg(bin).arg("/usr/local/bin").args([
        "--ro-bind",
        REMUDA,
        "/usr/local/bin/remuda",
    ]);
    command.arg("--ro-bind").arg(folder.join("hosts")).arg("/etc/hosts");
}

impl Pod {
    /// Starts the workload's first pod, and waits for its probes.
    pub(super) fn start(cluster: &Cluster, kind: &str, name: &str) -> Self {
        let workload = cluster.get(kind, name)["spec"].take();
        let spec = &workload["template"]["spec"];
        let (container, pod) = (spec["containers"][0].clone(), format!("{name}-0"));
        let (folder, environment) =
            (cluster.sandbox.path("pods").join(&pod), environment(cluster, &container, &pod));

        let mut command = Command::new(tool("bwrap"));
        command.env_clear().envs(&environment).args([
            "--unshare-pid",
            "--as-pid-1",
            "--die-with-parent",
            "--chdir",
            "/",
        ]);
        add_image(&mut command, cluster, &folder);
        for mount in items(&container["volumeMounts"]) {
            command.arg(if mount["readOnly"] == true { "--ro-bind" } else { "--bind" });
            command.arg(prepare(cluster, &workload, mount, &folder)).arg(text(&mount["mountPath"]));
        }
        assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
        command.args([
            "--remount-ro",
            "/",
            "/usr/bin/setpriv",
            "--no-new-privs",
            "--bounding-set=-all",
            "--pdeathsig=KILL",
        ]);
        for (flag, field) in [("reuid", "runAsUser"), ("regid", "runAsGroup"), ("groups", "fsGroup")] {
            command.arg(format!("--{flag}={}", spec["securityContext"][field]));
        }
        command.args(
            items(&container["command"])
                .chain(items(&container["args"]))
                .map(|word| expand(text(word), &environment)),
        );

        let mut pod = Self { process: Process::spawn(&mut command), container };
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            wait_until(probe, || {
                assert!(!pod.process.has_ended(), "{}", pod.process.stderr());
                pod.passes(probe)
            });
        }
        pod
    }

    pub(super) fn passes(&self, probe: &str) -> bool {
        let request = &self.container[probe]["httpGet"];
        let port = items(&self.container["ports"]).find(|port| port["name"] == request["port"]).unwrap();
        let url = format!("http://{POD_IP}:{}{}", port["containerPort"], text(&request["path"]));
        web::get(&url).is_some_and(|reply| reply.status == 200)
    }

    pub(super) fn terminate(&self) {
        kill(self.init().unwrap(), Signal::SIGTERM).unwrap();
    }

    /// Its PID 1, which is bubblewrap's only child.
    fn init(&self) -> Option<Pid> {
        let id = self.process.id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).ok()?;
        children.trim().parse().ok().map(Pid::from_raw)
    }
}

/// Killing bubblewrap alone would leave the pod running, since that has changed user.
impl Drop for Pod {
    fn drop(&mut self) {
        if !self.process.has_ended()
            && let Some(init) = self.init()
        {
            let _ = kill(init, Signal::SIGKILL);
            wait_until("the pod to end", || self.process.has_ended());
        }
    }
}
