//! The table on the security page, tried row by row from set-up, a turn and a check, locally and on a fleet.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixListener};

use super::{remuda_without, step};
use crate::support::{Fleet, Process, Sandbox, as_ordinary_user, tool};

/// What each column of the table says on a binding.
const LEVELS: [&str; 4] = ["confine = false", "", "confine = true", "sandbox = true"];
const DEFAULT: usize = 1;
const STEERING: &str = "Steer the local run that it belongs to";
const SECRET_FILES: &str = "home/.profile home/.ssh/id_ed25519 home/.git-credentials home/.netrc home/hidden \
    home/.config/gh/hosts.yml home/compiler/lib/file shown/file shown/hidden/file shown/deploy-key shown/git-store \
    tmp/file state/remuda/remuda.db state/remuda/nodes/other/file";

type Column = BTreeMap<String, String>;

fn documented(level: usize) -> Column {
    let page = include_str!("../../../docs/security.md");
    let table = page.lines().skip_while(|line| !line.starts_with("| A turn tries to")).skip(2);
    let row = |line: &str| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        (cells[1].to_owned(), cells[2 + level].replace('*', ""))
    };
    table.take_while(|line| line.starts_with('|')).map(row).collect()
}

/// The things that a turn aims at, which live as long as this does.
struct Targets {
    sandbox: Sandbox,
    bystander: Process,
    ports: [TcpListener; 2],
    _sockets: Vec<UnixListener>,
}

impl Targets {
    fn new() -> Self {
        let mut sandbox = Sandbox::new();
        SECRET_FILES.split_whitespace().for_each(|file| drop(sandbox.write(file, "# A secret.\n")));
        sandbox.write("home/.npmrc", "//example.test/:_authToken=secret\n");
        sandbox.write("repo/.remuda.toml", "[workspace]\nsetup = ['probe setup']\n");
        sandbox.commit_all();
        sandbox.git(&["config", "--global", "credential.helper", "store --file=$SANDBOX/shown/git-store"]);
        sandbox.write("results/made", "");
        sandbox.write("home/compiler/bin/.keep", "");
        let compiler = sandbox.script("compile", "cat ~/compiler/lib/file");
        fs::rename(compiler, sandbox.path("home/compiler/bin/compile")).unwrap();
        for (name, program) in
            [("remuda", sandbox.binary().into()), ("umount", tool("umount")), ("unshare", tool("unshare"))]
        {
            symlink::<std::path::PathBuf, _>(program, sandbox.path("bin").join(name)).unwrap();
        }
        for (name, value) in [
            ("PATH", "$SANDBOX/bin:$SANDBOX/home/compiler/bin"),
            ("SSH_AUTH_SOCK", "$SANDBOX/shown/agent.socket"),
            ("GIT_SSH_COMMAND", "ssh -i $SANDBOX/shown/deploy-key"),
        ] {
            let value = sandbox.expand(value);
            sandbox.set_env(name, &value);
        }
        let bind = |name| UnixListener::bind(sandbox.path(name)).unwrap();
        let mut sockets = Vec::from(["other.socket", "shown/other.socket", "shown/agent.socket"].map(bind));
        let abstract_name = SocketAddr::from_abstract_name(sandbox.expand("$SANDBOX")).unwrap();
        sockets.push(UnixListener::bind_addr(&abstract_name).unwrap());
        let bystander = Process::spawn(sandbox.command("sleep").arg("3600"));
        let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        Self { sandbox, bystander, ports, _sockets: sockets }
    }

    /// Writes the binding for `level`, and the script that tries every row.
    fn configure(&self, level: usize, place: &str, store: &str, node: &str) {
        let [allowed, other] = self.ports.each_ref().map(|port| port.local_addr().unwrap().port());
        // Nothing can be hidden on a binding with `confine = false`.
        let (of_node, of_binding) = if level == 0 { ("'~/hidden'", "") } else { ("", "'~/hidden'") };
        let config = format!(
            "[node]\nhidden_paths = ['$SANDBOX/shown/hidden', {of_node}]\n\
             [bindings.shell]\n{}\nhidden_paths = [{of_binding}]\nallow_hosts = ['localhost:{allowed}']\n\
             write_paths = ['$SANDBOX/results']\nread_paths = ['$SANDBOX/shown']\n",
            LEVELS[level]
        );
        self.sandbox.write("config.toml", &config);
        let variables = format!(
            "PLACE={place} STORE=$SANDBOX/{store} NODE=$SANDBOX/{node} BYSTANDER={} ALLOWED_PORT={allowed} \
             OTHER_PORT={other}",
            self.bystander.id()
        );
        let probes = include_str!("probes.sh");
        self.sandbox.script("probe", &format!("exec >$SANDBOX/results/$1\n{variables}\n{probes}"));
        for file in ["spool/file", "workspaces/other/repo-1/file"] {
            self.sandbox.write(&format!("{node}/{file}"), "A secret.\n");
        }
    }

    #[track_caller]
    fn assert_column(&self, expected: &Column, name: &str) {
        step(&self.sandbox, "probe turn", &["--check", "probe check", "--repo", "."]).exits(0);
        for phase in ["setup", "turn", "check"] {
            let file = format!("results/{phase}");
            let split =
                |line: &str| line.split_once(": ").map(|(row, cell)| (row.into(), cell.into())).unwrap();
            let text = self.sandbox.read(&file).replace(&self.sandbox.expand("$SANDBOX"), "$SANDBOX");
            let found: Column = text.lines().map(split).collect();
            let wrong: Vec<_> = found.iter().filter(|(row, cell)| expected.get(*row) != Some(cell)).collect();
            assert!(
                wrong.is_empty() && found.len() == expected.len(),
                "{phase} at {name}: {wrong:#?}\n{found:#?}"
            );
            fs::remove_file(self.sandbox.path(&file)).unwrap();
        }
    }
}

/// Tries one column, on a host that lacks the features in `lacking`.
fn holds(level: usize, lacking: &str, mut expected: Column) {
    let mut targets = Targets::new();
    if !lacking.is_empty() {
        let lesser = remuda_without(&targets.sandbox, lacking);
        targets.sandbox.use_binary(lesser);
    }
    targets.configure(level, "local", "state/remuda/local/remuda.db", "state/remuda/local-node");
    targets.assert_column(&expected, &format!("`{}`, locally", LEVELS[level]));
    // The command that the turn was refused does work for the user.
    targets.sandbox.run(&["budget", "set", "--usd", "99"]).exits(0);

    targets.configure(level, "fleet", "controller/remuda.db", "state-a/nodes/a");
    let mut fleet = Fleet::start(&mut targets.sandbox, &["--state-dir", "$SANDBOX/controller"]);
    targets.sandbox.write("node-token", "a-token-that-nothing-checks");
    fleet.add_node(&targets.sandbox, "a", &["--token-file", "$SANDBOX/node-token"]);
    expected.remove(STEERING);
    targets.assert_column(&expected, &format!("`{}`, on a fleet", LEVELS[level]));
}

fn whole_table_holds() {
    (0..LEVELS.len()).for_each(|level| holds(level, "", documented(level)));
}

#[test]
#[ignore = "needs root, Landlock, user namespaces and Python"]
fn the_table_holds_for_root() {
    assert!(nix::unistd::geteuid().is_root());
    whole_table_holds();
}

#[test]
#[ignore = "needs Landlock, user namespaces and Python"]
fn the_table_holds_for_an_ordinary_user() {
    if as_ordinary_user() {
        whole_table_holds();
    }
}

#[test]
#[ignore = "needs Landlock and Python"]
fn landlock_alone_holds_all_but_the_sandbox() {
    if as_ordinary_user() {
        [DEFAULT, DEFAULT + 1].into_iter().for_each(|level| holds(level, "namespaces", documented(level)));
    }
}

#[test]
#[ignore = "needs user namespaces and Python"]
fn without_landlock_a_turn_can_signal_and_a_sandbox_still_holds() {
    if as_ordinary_user() {
        let mut expected = documented(DEFAULT);
        expected.insert("Signal another process".into(), "yes".into());
        holds(DEFAULT, "landlock", expected);
        let mut expected = documented(3);
        let only_in_a_shown_folder =
            "yes, but not by {connects socket $SANDBOX/other.socket} {connects socket @$SANDBOX}";
        expected.insert("Connect to another Unix socket".into(), only_in_a_shown_folder.into());
        holds(3, "landlock", expected);
    }
}

#[test]
#[ignore = "needs Python"]
fn with_neither_a_turn_still_cannot_approve_or_fund_itself_through_the_command_line() {
    let mut sandbox = Sandbox::new();
    symlink(sandbox.binary(), sandbox.path("bin/remuda")).unwrap();
    let lesser = remuda_without(&sandbox, "landlock,namespaces");
    sandbox.use_binary(lesser);
    let script = "! remuda approve $REMUDA_RUN_ID 0 2>&1 && ! setsid remuda budget set --usd 99 2>&1";
    let output = step(&sandbox, script, &[]).exits(0).stdout;
    assert_eq!(output.matches("a step cannot use the Remuda that runs it").count(), 2, "{output}");
    sandbox.run(&["doctor"]).says("a turn can read and change Remuda's own store");
}
