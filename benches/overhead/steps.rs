//! Throughput, latency and memory, against `xargs -P` running the same provider.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::{Instant, SystemTime};

use crate::api::Client;
use crate::support::{Fleet, Sandbox, wait_until};
use crate::{figure, percentile, usage};

const PARALLEL_STEPS: usize = 2000;
/// Of the floor and Remuda by turns, since a shared machine's speed drifts.
const ROUNDS: usize = 5;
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

pub(crate) fn median_gap(starts: &[u128]) -> f64 {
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
    let mut client = Client::of(&fleet);
    idle_memory(&fleet, &mut client).await;
    throughput(&sandbox, &fleet, &mut client).await;
    latency(&sandbox, &mut client).await;
    sequential_gap(&sandbox, &mut client).await;

    fleet.nodes.clear();
    fleet.add_node(&sandbox, "b", &["--slots", &SLEEPERS.to_string()]);
    memory_per_turn(&sandbox, fleet.nodes[0].id(), &mut client).await;
}

async fn idle_memory(fleet: &Fleet, client: &mut Client) {
    let show = |name: &str| {
        let [resident, proportional] = [usage::resident, usage::proportional]
            .map(|kind| usage::fleet_processes(fleet).into_iter().map(kind).sum::<f64>());
        figure(name, format_args!("{resident:.1} MiB resident, {proportional:.1} proportional"), "40 MiB");
    };
    show("idle memory, at the start");
    let run = client.submit_step("clock").await;
    client.finish(&run).await;
    wait_until("the shim to go", || usage::node_processes(fleet.nodes[0].id()).len() == 2);
    show("idle memory, after a step");
}

async fn throughput(sandbox: &Sandbox, fleet: &Fleet, client: &mut Client) {
    let agent = fleet.nodes[0].id();
    let cpu = || {
        let [spawner, shims_and_providers] = usage::cpu(usage::children(agent)[0]);
        [usage::cpu(fleet.controller.id())[0], usage::cpu(agent)[0], spawner + shims_and_providers]
    };
    let (mut floors, mut rates, before) = (Vec::new(), Vec::new(), cpu());
    for _ in 0..ROUNDS {
        let began = Instant::now();
        through_xargs(sandbox, "8", PARALLEL_STEPS);
        floors.push(PARALLEL_STEPS as f64 / began.elapsed().as_secs_f64());
        let began = Instant::now();
        let run = client.submit_plan("clock", "-", PARALLEL_STEPS).await;
        client.finish(&run).await;
        rates.push(PARALLEL_STEPS as f64 / began.elapsed().as_secs_f64());
    }
    let (rate, floor, after) = (percentile(rates, 50), percentile(floors, 50), cpu());
    figure(
        "steps a second, 8 at once",
        format_args!("{rate:.0}, xargs {floor:.0}: 1/{:.1}", floor / rate),
        "1/3",
    );
    let [controller, agent, turns] =
        [0, 1, 2].map(|part| (after[part] - before[part]) / (ROUNDS * PARALLEL_STEPS) as f64);
    figure(
        "  CPU ms a step",
        format_args!("controller {controller:.2}, agent {agent:.2}, shim and provider {turns:.2}"),
        "none",
    );
}

async fn latency(sandbox: &Sandbox, client: &mut Client) {
    let mut latencies = Vec::new();
    for _ in 0..SAMPLES {
        let submitted = now();
        let run = client.submit_step("clock").await;
        client.finish(&run).await;
        latencies.push(millis(submitted, client.numbers(&run).await[0]));
    }
    against_xargs("submit to start, p50", percentile(latencies, 50), xargs_latency(sandbox), "8x");
}

async fn sequential_gap(sandbox: &Sandbox, client: &mut Client) {
    let run = client.submit_plan("clock", "1.", SAMPLES).await;
    client.finish(&run).await;
    let gap = median_gap(&client.numbers(&run).await);
    against_xargs(
        "gap between sequential steps",
        gap,
        median_gap(&through_xargs(sandbox, "1", SAMPLES)),
        "10x",
    );
}

fn against_xargs(name: &str, millis: f64, floor: f64, target: &str) {
    figure(name, format_args!("{millis:.2} ms, xargs {floor:.2} ms: {:.1}x", millis / floor), target);
}

async fn memory_per_turn(sandbox: &Sandbox, agent: u32, client: &mut Client) {
    let memory = || usage::node_processes(agent).into_iter().map(usage::proportional).sum::<f64>();
    let before = memory();
    let run = client.submit_plan("sleeper", "-", SLEEPERS).await;
    wait_until("the providers", || {
        let shims = usage::children(agent).into_iter().flat_map(usage::children);
        shims.flat_map(usage::children).count() == SLEEPERS
    });
    let each = (memory() - before) / SLEEPERS as f64;
    figure("memory a turn", format_args!("{each:.2} MiB proportional, shim included"), "1 MiB");
    sandbox.json(&["cancel", &run]);
}
