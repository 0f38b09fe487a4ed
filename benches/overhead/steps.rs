//! Throughput, latency and memory, against `xargs -P` running the same provider.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::{Instant, SystemTime};

use crate::api::Client;
use crate::support::{Fleet, Sandbox, wait_until};
use crate::{figure, percentile, usage};

const PARALLEL_STEPS: usize = 3000;
const SAMPLES: usize = 300;
const SLEEPERS: usize = 50;
/// The provider prints the time at which it ran.
pub(crate) const PROVIDER: &str =
    "[bindings.clock]\ntype = 'plain-stdout'\nbinary = 'date'\nargs = ['+%s%N']";

fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos()
}

fn millis(from: u128, to: u128) -> f64 {
    (to - from) as f64 / 1e6
}

fn median_gap(starts: &[u128]) -> f64 {
    percentile(starts.windows(2).map(|pair| millis(pair[0], pair[1])).collect(), 50)
}

fn xargs(sandbox: &Sandbox, at_once: &str) -> Child {
    sandbox
        .command("xargs")
        .args(["-P", at_once, "-n", "1", "date"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

fn through_xargs(sandbox: &Sandbox, at_once: &str, count: usize) -> Vec<u128> {
    let mut xargs = xargs(sandbox, at_once);
    xargs.stdin.take().unwrap().write_all("+%s%N\n".repeat(count).as_bytes()).unwrap();
    String::from_utf8(xargs.wait_with_output().unwrap().stdout)
        .unwrap()
        .lines()
        .map(|line| line.parse().unwrap())
        .collect()
}

fn xargs_latency(sandbox: &Sandbox) -> f64 {
    let mut xargs = xargs(sandbox, "8");
    let (mut stdin, mut lines) =
        (xargs.stdin.take().unwrap(), BufReader::new(xargs.stdout.take().unwrap()).lines());
    let sample = |_| {
        let submitted = now();
        stdin.write_all(b"+%s%N\n").unwrap();
        millis(submitted, lines.next().unwrap().unwrap().parse().unwrap())
    };
    let median = percentile((0..SAMPLES).map(sample).collect(), 50);
    drop(stdin);
    xargs.wait().unwrap();
    median
}

pub(crate) async fn measure(controller_arguments: &[&str]) {
    let mut sandbox = Sandbox::new();
    sandbox.configure(PROVIDER);
    sandbox.configure("[bindings.sleeper]\ntype = 'plain-stdout'\nbinary = 'sleep'\nargs = ['60']");
    let mut fleet = Fleet::start(&mut sandbox, controller_arguments);
    fleet.add_node(&sandbox, "a", &["--slots", "8"]);
    let pids = [fleet.controller.id(), fleet.nodes[0].id()];
    let idle: f64 = pids.map(usage::resident).iter().sum();
    let mut client = Client::of(&fleet);

    let began = Instant::now();
    through_xargs(&sandbox, "8", PARALLEL_STEPS);
    let floor = PARALLEL_STEPS as f64 / began.elapsed().as_secs_f64();
    let (began, before) = (Instant::now(), pids.map(usage::cpu));
    let run = client.submit_plan("clock", "-", PARALLEL_STEPS).await;
    client.finish(&run).await;
    let (rate, after) = (PARALLEL_STEPS as f64 / began.elapsed().as_secs_f64(), pids.map(usage::cpu));
    figure(
        "steps a second, 8 at once",
        format_args!("{rate:.0}, xargs {floor:.0}: 1/{:.1}", floor / rate),
        "1/4",
    );
    let [controller, node, turns] = [(0, 0), (1, 0), (1, 1)]
        .map(|(pid, part)| (after[pid][part] - before[pid][part]) / PARALLEL_STEPS as f64);
    figure(
        "  CPU ms a step",
        format_args!("controller {controller:.2}, node {node:.2}, shim and provider {turns:.2}"),
        "none",
    );

    let mut latencies = Vec::new();
    for _ in 0..SAMPLES {
        let submitted = now();
        let run = client.submit_step("clock").await;
        client.finish(&run).await;
        latencies.push(millis(submitted, client.numbers(&run).await[0]));
    }
    let (latency, floor) = (percentile(latencies, 50), xargs_latency(&sandbox));
    figure(
        "submit to start, p50",
        format_args!("{latency:.2} ms, xargs {floor:.2} ms: {:.1}x", latency / floor),
        "8x",
    );

    let run = client.submit_plan("clock", "1.", SAMPLES).await;
    client.finish(&run).await;
    let (gap, floor) =
        (median_gap(&client.numbers(&run).await), median_gap(&through_xargs(&sandbox, "1", SAMPLES)));
    figure(
        "gap between sequential steps",
        format_args!("{gap:.2} ms, xargs {floor:.2} ms: {:.1}x", gap / floor),
        "10x",
    );
    figure("idle memory, controller and node", format_args!("{idle:.1} MiB resident"), "40 MiB");

    fleet.nodes.clear();
    fleet.add_node(&sandbox, "b", &["--slots", &SLEEPERS.to_string()]);
    let node = fleet.nodes[0].id();
    let before = usage::proportional_with_children(node);
    let run = client.submit_plan("sleeper", "-", SLEEPERS).await;
    let in_turn = || sandbox.json(&["nodes"])["nodes"][1]["running"] == SLEEPERS;
    wait_until("the turns", in_turn);
    // The shims are started just after their attempts are assigned.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    let each = (usage::proportional_with_children(node) - before) / SLEEPERS as f64;
    figure("memory a turn", format_args!("{each:.2} MiB proportional, shim included"), "1 MiB");
    sandbox.json(&["cancel", &run]);
}
