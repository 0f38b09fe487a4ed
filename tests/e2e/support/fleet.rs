//! A controller and nodes as processes of their own.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use super::{Process, Sandbox, each, wait_for, wait_until};

/// A loopback address that no other test has, so that a server can restart on the same port.
pub(crate) fn loopback_address() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let (process, count) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    format!("127.{}.{}.{}:{}", 1 + process % 250, process / 250 % 250, 1 + count % 250, 17420 + count / 250)
}

pub(crate) struct Fleet {
    /// `host:port`.
    pub address: String,
    pub url: String,
    pub controller: Process,
    /// In the order that they were added.
    pub nodes: Vec<Process>,
    /// The first start's token for nodes, when the controller is not `--insecure`.
    pub node_token: Option<String>,
    arguments: Vec<String>,
}

impl Fleet {
    /// Starts `remuda controller --insecure`, and points the sandbox's later commands at it.
    pub(crate) fn start(sandbox: &mut Sandbox, arguments: &[&str]) -> Self {
        Self::launch(sandbox, "http", loopback_address(), &[&["--insecure"], arguments].concat())
    }

    /// As [`Self::start`], with TLS and tokens. Later commands use the administrator's.
    pub(crate) fn start_secure(sandbox: &mut Sandbox, arguments: &[&str]) -> Self {
        Self::start_secure_at(sandbox, loopback_address(), arguments)
    }

    pub(crate) fn start_secure_at(sandbox: &mut Sandbox, address: String, arguments: &[&str]) -> Self {
        let mut fleet = Self::launch(sandbox, "https", address, &[&["--json"], arguments].concat());
        let tokens: Value =
            wait_for("the first tokens", || serde_json::from_str(&fleet.controller.stdout()).ok());
        sandbox.set_env("REMUDA_TOKEN", tokens["admin_token"].as_str().unwrap());
        fleet.node_token = tokens["node_token"].as_str().map(str::to_owned);
        fleet
    }

    fn launch(sandbox: &mut Sandbox, scheme: &str, address: String, arguments: &[&str]) -> Self {
        let url = format!("{scheme}://{address}");
        let arguments: Vec<_> =
            ["controller", "--listen", &address].iter().chain(arguments).map(|&a| a.to_owned()).collect();
        let controller = serve(sandbox, &address, &arguments);
        sandbox.set_env("REMUDA_CONTROLLER", &url);
        Self { address, url, controller, nodes: Vec::new(), node_token: None, arguments }
    }

    /// Kills the controller if it still runs, and starts it again as it was.
    pub(crate) fn restart_controller(&mut self, sandbox: &Sandbox) {
        self.controller.kill();
        self.controller = serve(sandbox, &self.address, &self.arguments);
    }

    /// Starts a node with a state directory of its own, and waits until it is ready.
    pub(crate) fn add_node(&mut self, sandbox: &Sandbox, name: &str, arguments: &[&str]) {
        let state = format!("$SANDBOX/state-{name}");
        let mut command =
            sandbox.remuda(&[&["node", "--name", name, "--state-dir", &state], arguments].concat());
        command.envs(self.node_token.iter().map(|token| ("REMUDA_TOKEN", token)));
        let mut node = Process::spawn(&mut command);
        wait_until(&format!("node {name}"), || {
            assert!(!node.has_ended(), "{}", node.stderr());
            Self::state_of(sandbox, name).as_deref() == Some("ready")
        });
        self.nodes.push(node);
    }

    pub(crate) fn state_of(sandbox: &Sandbox, name: &str) -> Option<String> {
        let nodes = &sandbox.json(&["nodes"])["nodes"];
        each(nodes, "name")
            .into_iter()
            .zip(each(nodes, "state"))
            .find(|(own, _)| own == name)
            .map(|(_, state)| state)
    }
}

/// Runs `test` locally and then on a fleet, each time in a sandbox that `prepare` has configured.
pub(crate) fn locally_and_on_a_fleet(prepare: impl Fn(&Sandbox), test: impl Fn(&Sandbox)) {
    for has_fleet in [false, true] {
        let mut sandbox = Sandbox::new();
        prepare(&sandbox);
        let mut fleet = has_fleet.then(|| Fleet::start(&mut sandbox, &[]));
        fleet.iter_mut().for_each(|fleet| fleet.add_node(&sandbox, "a", &["--slots", "2"]));
        test(&sandbox);
    }
}

fn serve(sandbox: &Sandbox, address: &str, arguments: &[String]) -> Process {
    let mut controller = sandbox.spawn(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    wait_until("the controller", || {
        assert!(!controller.has_ended(), "{}", controller.stderr());
        TcpStream::connect(address).is_ok()
    });
    controller
}
