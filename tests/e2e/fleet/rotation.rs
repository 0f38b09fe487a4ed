//! Tokens and certificates that are replaced while turns run.

use serde_json::Value;

use super::{GATED, start_step};
use crate::security::{issue, make_ca, token};
use crate::support::{Fleet, Process, Sandbox, loopback_address, wait_until};

fn node_of(sandbox: &Sandbox) -> Value {
    sandbox.json(&["nodes"])["nodes"][0].clone()
}

fn last_use(sandbox: &Sandbox, name: &str) -> Value {
    let tokens = sandbox.json(&["token", "list"]);
    tokens["tokens"].as_array().unwrap().iter().find(|token| token["name"] == name).unwrap()["last_used_at"]
        .clone()
}

fn with_token_file(sandbox: &Sandbox, file: &str, arguments: &[&str]) -> Process {
    let mut command = sandbox.remuda(&[arguments, &["--token-file", file]].concat());
    Process::spawn(command.env_remove("REMUDA_TOKEN"))
}

#[test]
fn a_token_in_a_file_is_replaced_with_no_turn_lost_and_a_bad_one_is_not_taken() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    let fleet = Fleet::start_secure(&mut sandbox, &[]);
    sandbox.write("node-token", fleet.node_token.as_ref().unwrap());
    sandbox.write("client-token", &token(&sandbox, "old-client", "submitter", &[]));
    let node = with_token_file(&sandbox, "$SANDBOX/node-token", &["node", "--name", "a"]);
    let run = start_step(&sandbox, "work", &[]);
    let mut watcher = with_token_file(&sandbox, "$SANDBOX/client-token", &["watch", &run]);
    sandbox.wait_for_lines("started", 1);
    wait_until("the watcher", || last_use(&sandbox, "old-client").is_string());
    assert_eq!(node_of(&sandbox)["token"], "node");

    sandbox.write("node-token", "not-a-token");
    wait_until("the refusal", || node.stderr().contains("trying the other"));
    let second = token(&sandbox, "second", "node", &[]);
    assert_eq!(last_use(&sandbox, "second"), Value::Null);
    sandbox.write("node-token", &format!("{second}\r\n"));
    wait_until("the new token", || node_of(&sandbox)["token"] == "second");
    sandbox.write("client-token", &token(&sandbox, "new-client", "submitter", &[]));
    for name in ["node", "old-client"] {
        sandbox.run(&["token", "revoke", name]).exits(0);
    }

    sandbox.write("go/all", "");
    watcher.wait().exits(0);
    assert_eq!(sandbox.lines("started").len(), 1);
    assert!(last_use(&sandbox, "second").is_string());
    sandbox.run(&["nodes"]).says("second").says(env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_node_may_be_given_a_token_before_the_controller_is() {
    let [old, new] = ["old-token-of-enough-characters", "new-token-of-enough-characters"];
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    sandbox.set_env("REMUDA_NODE_TOKEN", old);
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    sandbox.write("node-token", old);
    let ca = "--ca=$SANDBOX/state/remuda/ca.pem";
    wait_until("the CA's file", || sandbox.read("state/remuda/ca.pem").contains("END CERTIFICATE"));
    let node = with_token_file(&sandbox, "$SANDBOX/node-token", &["node", "--name", "a", ca]);
    let run = start_step(&sandbox, "work", &[]);
    sandbox.wait_for_lines("started", 1);

    sandbox.write("node-token", new);
    wait_until("the old token again", || {
        node.stderr().split("trying the other").nth(1).is_some_and(|rest| rest.contains("connected"))
    });
    sandbox.set_env("REMUDA_NODE_TOKEN", new);
    fleet.restart_controller(&sandbox);

    sandbox.write("go/all", "");
    sandbox.run(&["watch", &run]).exits(0);
    assert_eq!(sandbox.lines("started").len(), 1);
}

#[test]
#[ignore = "needs openssl"]
fn both_sides_certificates_and_their_ca_are_replaced_with_no_turn_lost() {
    let (mut sandbox, address) = (Sandbox::new(), loopback_address());
    sandbox.agent("agent", GATED);
    let renew = |sandbox: &Sandbox| {
        make_ca(sandbox, "ca");
        ["server", "client"]
            .iter()
            .for_each(|name| issue(sandbox, "ca", name, address.split(':').next().unwrap()));
    };
    renew(&sandbox);
    let flags = "--tls-cert $SANDBOX/server.pem --tls-key $SANDBOX/server.key --client-ca $SANDBOX/ca.pem";
    let mut fleet =
        Fleet::start_secure_at(&mut sandbox, address.clone(), &flags.split(' ').collect::<Vec<_>>());
    for (name, file) in
        [("REMUDA_CA", "ca.pem"), ("REMUDA_CLIENT_CERT", "client.pem"), ("REMUDA_CLIENT_KEY", "client.key")]
    {
        sandbox.set_env(name, &sandbox.expand(&format!("$SANDBOX/{file}")));
    }
    fleet.add_node(&sandbox, "a", &[]);
    let run = start_step(&sandbox, "work", &[]);
    sandbox.wait_for_lines("started", 1);

    renew(&sandbox);
    fleet.restart_controller(&sandbox);

    sandbox.write("go/all", "");
    sandbox.run(&["watch", &run]).exits(0);
    assert_eq!(sandbox.lines("started").len(), 1);
}
