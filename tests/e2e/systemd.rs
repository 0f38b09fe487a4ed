//! The systemd units: as systemd reads them, and the processes that they describe.

use crate::support::{Process, REMUDA, Sandbox, in_namespaces, tool, wait_for};
use crate::web;

const CONTROLLER: &str = include_str!("../../deploy/systemd/remuda-controller.service");
const NODE: &str = include_str!("../../deploy/systemd/remuda-node.service");

fn values<'a>(unit: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    unit.lines()
        .filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='))
        .flat_map(str::split_whitespace)
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_reads_the_node_s_unit_as_delegated_and_surviving_a_turn_out_of_memory() {
    let sandbox = Sandbox::new();
    let verify = |name: &str, unit: &str, level: &str| {
        let path = sandbox.write(name, &unit.replace("/usr/local/bin/remuda", REMUDA));
        let mut command = sandbox.command(tool("systemd-analyze"));
        Process::spawn(command.arg("verify").arg(path).env("SYSTEMD_LOG_LEVEL", level)).wait().exits(0)
    };
    for (name, unit) in [("remuda-controller.service", CONTROLLER), ("remuda-node.service", NODE)] {
        let complaints = verify(name, unit, "warning").stderr;
        // Before version 254, systemd does not know this one key.
        assert_eq!(
            complaints.lines().find(|line| line.contains(name) && !line.contains("DelegateSubgroup")),
            None
        );
    }
    // At this level it prints the settings as it understood them.
    verify("remuda-node.service", NODE, "debug")
        .says("Delegate: yes")
        .says("OOMPolicy: continue")
        .says("KillMode: mixed");
}

#[test]
#[ignore = "needs root"]
fn the_units_commands_and_variables_make_a_working_fleet() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    sandbox.write("etc/remuda/config.toml", &sandbox.read("config.toml"));
    let start = |sandbox: &Sandbox, unit: &str, file: &[(&str, &str)]| {
        let mut command = sandbox.remuda(&values(unit, "ExecStart").skip(1).collect::<Vec<_>>());
        let variables = values(unit, "Environment")
            .filter_map(|pair| pair.split_once('='))
            .filter(|(name, _)| *name != "PATH");
        for (name, value) in variables {
            command
                .env(name, value.strip_prefix('/').map_or_else(|| value.into(), |path| sandbox.path(path)));
        }
        let folders = values(unit, "ConfigurationDirectory").map(|name| sandbox.path("etc").join(name));
        command.envs(folders.map(|folder| ("CONFIGURATION_DIRECTORY", folder)));
        assert!(!unit.contains("XDG_CONFIG_HOME"), "git would lose the user's own settings");
        Process::spawn(command.env_remove("REMUDA_CONFIG").envs(file.iter().copied()))
    };

    let controller = start(&sandbox, CONTROLLER, &[]);
    let tokens: Vec<_> = wait_for("the first tokens", || {
        let printed = controller.stdout();
        let tokens: Vec<_> = printed
            .split([' ', '=', '\n'])
            .filter(|word| word.starts_with("remuda_"))
            .map(str::to_owned)
            .collect();
        (tokens.len() == 2 && printed.ends_with('\n')).then_some(tokens)
    });
    sandbox.set_env("REMUDA_CONTROLLER", "https://127.0.0.1:7420");
    let _node = start(&sandbox, NODE, &[("REMUDA_TOKEN", &tokens[0])]);
    sandbox.set_env("REMUDA_TOKEN", &tokens[1]);
    wait_for("the node", || sandbox.json(&["nodes"])["nodes"].get(0).cloned());

    sandbox.run(&["step", "hello", "--provider", "agent"]).exits(0).says("done");
    assert_eq!(web::get("http://127.0.0.1:7421/readyz").unwrap().status, 200);
    for folder in values(CONTROLLER, "StateDirectory").chain(values(NODE, "StateDirectory")) {
        assert!(sandbox.path("var/lib").join(folder).is_dir(), "{folder}");
    }
}
