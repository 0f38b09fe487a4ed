//! A controller with TLS and tokens, and its nodes, each on whichever machine a test chooses.

use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use crate::machine::{Machine, Running, wait_for};

pub(crate) struct Fleet {
    url: String,
    tokens: Value,
    _controller: Running,
}

impl Fleet {
    pub(crate) fn start(machine: &Machine) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut controller = machine.start(&["controller", "--json", "--listen", &address]);
        let tokens = wait_for("the controller", || {
            assert!(!controller.has_ended());
            let tokens = serde_json::from_str(&controller.stdout()).ok()?;
            TcpStream::connect(&address).ok().map(|_| tokens)
        });
        Self { url: format!("https://{address}"), tokens, _controller: controller }
    }

    fn start_as(&self, token: &str, machine: &Machine, arguments: &[&str]) -> Running {
        let token = self.tokens[token].as_str().unwrap();
        machine.start(&[arguments, &["--controller", &self.url, "--token", token]].concat())
    }

    /// Starts a client's command.
    pub(crate) fn ask(&self, machine: &Machine, arguments: &[&str]) -> Running {
        self.start_as("admin_token", machine, arguments)
    }

    /// Starts a node that is named after its system. Gives it, and how the controller lists it once it is ready.
    pub(crate) fn add_node(&self, machine: &Machine) -> (Running, Value) {
        let mut node = self.start_as("node_token", machine, &["node", "--name", machine.system]);
        let listed = wait_for("the node", || {
            assert!(!node.has_ended());
            let nodes = self.ask(&Machine::native(), &["nodes", "--json"]).exits(0).json();
            let is_it = |node: &&Value| node["name"] == machine.system && node["state"] == "ready";
            nodes["nodes"].as_array()?.iter().find(is_it).cloned()
        });
        (node, listed)
    }
}
