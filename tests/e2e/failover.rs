//! Two controllers on PostgreSQL: a standby takes over, and a fleet comes through chaos.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::faults::{WAIT, attempts, metered_agent, submit};
use crate::support::{
    CONTROLLER_HOST, Fleet, Hosts, Postgres, Process, Sandbox, in_namespaces, is_alive, loopback_address,
    of_steps, wait_until,
};

const TAKEOVER: Duration = Duration::from_secs(10);

fn controller(sandbox: &Sandbox, address: &str, arguments: &[&str]) -> Process {
    let controller = sandbox.spawn(&[&["controller", "--listen", address], arguments].concat());
    wait_until("a controller", || TcpStream::connect(address).is_ok());
    controller
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_standby_forwards_then_leads_when_the_leader_is_killed_or_frozen() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let (postgres, mut sandbox) = (Postgres::start(&[]), Sandbox::new());
        metered_agent(&sandbox, &format!("{WAIT}; seq 30000"));
        let database = ["--database", &postgres.url];
        let mut fleet = Fleet::start_secure(&mut sandbox, &database);
        let address = loopback_address();
        let standby = controller(&sandbox, &address, &database);
        wait_until("the standby", || standby.stderr().contains("standing by"));
        let through_standby = format!("https://{address}");
        fleet.add_node(&sandbox, "a", &["--controller", &format!("{},{through_standby}", fleet.url)]);
        sandbox.set_env("REMUDA_CONTROLLER", &through_standby);
        let id = submit(&sandbox, &["step", "x", "--provider", "metered"]);
        let pid = sandbox.wait_for_lines("pids", 1).remove(0);

        fleet.controller.signal(signal);
        let struck = Instant::now();
        wait_until("the takeover", || standby.stderr().contains("leading"));
        assert!(struck.elapsed() < TAKEOVER, "{signal}: {:?}", struck.elapsed());
        let epoch = postgres.query("SELECT epoch, address FROM leader");

        if signal == Signal::SIGSTOP {
            fleet.controller.signal(Signal::SIGCONT);
            wait_until("the old leader to step down", || fleet.controller.stderr().contains("standing by"));
            sandbox.json(&["budget", "set", "--project", "other", "--usd", "1", "--controller", &fleet.url]);
        }
        assert!(is_alive(&pid));
        sandbox.write("go", "");
        let run = sandbox.json(&["watch", &id]);
        assert_eq!(
            (attempts(&run, "failure_category"), of_steps(&run, "output")[0].lines().count()),
            (vec!["null".into()], 30_001)
        );
        assert_eq!(
            (postgres.query("SELECT epoch, address FROM leader"), &epoch),
            (format!("2|{address}"), &format!("2|{address}"))
        );
        assert_eq!(postgres.query("SELECT count(*) = max(sequence) FROM events"), "t");
    }
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn postgresql_is_reached_over_tls_and_its_certificate_is_checked() {
    let (certificates, mut sandbox) = (Sandbox::new(), Sandbox::new());
    crate::security::make_ca(&certificates, "ca");
    crate::security::make_ca(&certificates, "other");
    let postgres = Postgres::start(&[]);
    let host = postgres.url.split(['@', ':']).nth(2).unwrap();
    crate::security::issue(&certificates, "ca", "server", host);
    for (name, file) in [("server.crt", "server.pem"), ("server.key", "server.key")] {
        let copy = format!("cat > {name}; chmod 600 {name}");
        postgres.query(&format!(
            "COPY (SELECT unnest(string_to_array('{}', E'\\n'))) TO PROGRAM '{copy}'",
            certificates.read(file)
        ));
    }
    postgres.query("ALTER SYSTEM SET ssl = on");
    postgres.query("SELECT pg_reload_conf()");
    let url = |ca: &str| {
        format!("{}?sslmode=verify-full&sslrootcert={}", postgres.url, certificates.path(ca).display())
    };

    let distrusting =
        controller(&sandbox, &loopback_address(), &["--insecure", "--database", &url("other.pem")]);
    wait_until("the refusal", || distrusting.stderr().contains("invalid peer certificate"));
    let _fleet = Fleet::start(&mut sandbox, &["--database", &url("ca.pem")]);

    sandbox.json(&["nodes"]);
    let all_use_tls = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) \
                       WHERE application_name = 'remuda'";
    assert_eq!(postgres.query(all_use_tls), "t");
}

/// `REMUDA_TEST_CHAOS_STEPS=500` is the long form.
#[test]
#[ignore = "needs root and PostgreSQL"]
fn chaos_loses_no_step_runs_none_twice_at_once_and_undercharges_nothing() {
    if !in_namespaces() {
        return;
    }
    let steps: usize = std::env::var("REMUDA_TEST_CHAOS_STEPS").map_or(160, |steps| steps.parse().unwrap());
    let (mut postgres, mut sandbox) = (Postgres::start(&[]), Sandbox::new());
    metered_agent(
        &sandbox,
        "exec 9>> $SANDBOX/lock-$REMUDA_STEP_ID; flock -n 9 || echo $REMUDA_STEP_ID >> $SANDBOX/twice
        sleep 0.5; echo ok",
    );
    sandbox.write("repo/plan.md", &format!("# Chaos\n{}", "- step\n".repeat(steps)));
    let url = postgres.url.clone();
    let arguments = ["--database", &url, "--lease", "6s"];
    let (hosts, fleet) = Hosts::with_fleet(3, &mut sandbox, &arguments);
    let addresses = [7420, 7421].map(|port| format!("{CONTROLLER_HOST}:{port}"));
    let mut controllers = [fleet.controller, controller(&sandbox, &addresses[1], &arguments)];
    sandbox.set_env("REMUDA_CONTROLLER", &format!("https://{},https://{}", addresses[0], addresses[1]));
    let mut nodes = [0, 1, 2].map(|host| hosts.start_node(host, &sandbox, "2"));
    let id =
        submit(&sandbox, &["run", "plan.md", "--provider", "metered", "--repo", "none", "--budget", "100"]);

    // Each fault lasts until the rest of the fleet has got on without what it struck.
    let finished = |postgres: &Postgres| {
        postgres.query("SELECT count(*) FROM run_states WHERE state LIKE '%succeeded%'") == "1"
    };
    let go_on = |postgres: &Postgres, turns: usize| {
        let target = sandbox.lines("billed").len() + turns;
        wait_until("the fleet to go on", || sandbox.lines("billed").len() >= target || finished(postgres));
    };
    let leader =
        |postgres: &Postgres| usize::from(postgres.query("SELECT address FROM leader") == addresses[1]);
    let epoch = |postgres: &Postgres| postgres.query("SELECT epoch FROM leader");
    let mut faults = 0;
    while !finished(&postgres) {
        go_on(&postgres, 5);
        let (host, lead, term) = (faults % 3, leader(&postgres), epoch(&postgres));
        match faults % 7 {
            0 => nodes[host].kill(),
            1 => controllers[lead].kill(),
            2 => hosts.cut(host),
            3 => postgres.restart(),
            4 => nodes[host].signal(Signal::SIGSTOP),
            5 => controllers[lead].signal(Signal::SIGSTOP),
            _ => controllers[1 - lead].kill(),
        }
        if matches!(faults % 7, 1 | 3 | 5) {
            wait_until("a new leader", || epoch(&postgres) != term);
        }
        go_on(&postgres, if faults % 14 < 7 { 6 } else { 40 });
        hosts.heal(host);
        nodes.iter_mut().chain(&mut controllers).for_each(|process| process.signal(Signal::SIGCONT));
        if nodes[host].has_ended() {
            nodes[host] = hosts.spawn_node(host, &sandbox, "2");
        }
        for (process, address) in controllers.iter_mut().zip(&addresses) {
            if process.has_ended() {
                *process = controller(&sandbox, address, &arguments);
            }
        }
        faults += 1;
    }

    assert!(faults >= 7, "only {faults} faults fitted into the run");
    wait_until("every lost attempt to be reported", || {
        postgres.query("SELECT count(*) FROM run_states WHERE closed_at = 0") == "0"
    });
    let (run, billed) = (sandbox.json(&["watch", &id]), sandbox.lines("billed"));
    assert_eq!(of_steps(&run, "state"), vec!["done"; steps]);
    assert_eq!(sandbox.read("twice"), "");
    let ledger = sandbox.json(&["budget", "list", "--run", &id])["ledger"].as_array().unwrap().clone();
    for step in of_steps(&run, "id") {
        let lines = || ledger.iter().filter(|line| line["step_id"] == step);
        let charged: f64 = lines().map(|line| (line["cost_usd"].as_f64().unwrap() * 1000.0).round()).sum();
        let (logged, estimated) = (
            billed.iter().filter(|own| **own == step).count() as f64,
            lines().any(|line| line["estimated"] == true),
        );
        assert!(
            charged == logged || (estimated && charged > logged),
            "step {step}: {charged} requests charged, {logged} logged"
        );
    }
    println!("{steps} steps, {faults} faults, {} turns", billed.len());
}
