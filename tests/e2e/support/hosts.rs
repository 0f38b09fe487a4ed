//! Nodes on hosts of their own: network namespaces, joined to the test's by links that can be cut.

use std::process::Command;

use super::{Fleet, Process, REMUDA, Sandbox, tool, wait_until};

/// An address of the test's own namespace that every host can reach.
pub(crate) const CONTROLLER_HOST: &str = "10.77.0.1";

/// Make it only inside [`super::in_namespaces`].
pub(crate) struct Hosts {
    node_token: String,
}

fn ip(arguments: &str) {
    assert!(
        Command::new(tool("ip")).args(arguments.split(' ')).status().unwrap().success(),
        "ip {arguments}"
    );
}

impl Hosts {
    /// Makes `count` hosts, and a secure fleet whose controller they can reach.
    pub(crate) fn with_fleet(count: usize, sandbox: &mut Sandbox, arguments: &[&str]) -> (Self, Fleet) {
        // The names of the namespaces are files here, which this keeps private to the test.
        assert!(
            Command::new(tool("mount")).args(["-t", "tmpfs", "tmpfs", "/run"]).status().unwrap().success()
        );
        ip(&format!("address add {CONTROLLER_HOST}/32 dev lo"));
        for host in 0..count {
            let net = format!("10.77.{}", host + 1);
            ip(&format!("netns add h{host}"));
            ip(&format!("link add v{host} type veth peer name eth0 netns h{host}"));
            ip(&format!("address add {net}.1/24 dev v{host}"));
            ip(&format!("link set v{host} up"));
            ip(&format!("-n h{host} address add {net}.2/24 dev eth0"));
            ip(&format!("-n h{host} link set eth0 up"));
            ip(&format!("-n h{host} route add {CONTROLLER_HOST} via {net}.1"));
        }
        let fleet = Fleet::start_secure_at(sandbox, format!("{CONTROLLER_HOST}:7420"), arguments);
        (Self { node_token: fleet.node_token.clone().unwrap() }, fleet)
    }

    /// Starts the node `hN` on host N.
    pub(crate) fn spawn_node(&self, host: usize, sandbox: &Sandbox, slots: &str) -> Process {
        let name = format!("h{host}");
        let mut command = sandbox.command(tool("ip"));
        command.args(["netns", "exec", &name, REMUDA, "node", "--name", &name, "--slots", slots]);
        Process::spawn(command.env("REMUDA_TOKEN", &self.node_token))
    }

    pub(crate) fn start_node(&self, host: usize, sandbox: &Sandbox, slots: &str) -> Process {
        let node = self.spawn_node(host, sandbox, slots);
        wait_until("a node", || Fleet::state_of(sandbox, &format!("h{host}")).as_deref() == Some("ready"));
        node
    }

    /// Neither end is told: packets just stop arriving.
    pub(crate) fn cut(&self, host: usize) {
        ip(&format!("link set v{host} down"));
    }

    pub(crate) fn heal(&self, host: usize) {
        ip(&format!("link set v{host} up"));
    }
}
