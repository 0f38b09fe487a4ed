//! One controller and a large fleet of simulated nodes, each on a real gRPC connection of its own.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use remuda_common::content::Content;
use remuda_common::transport::Endpoint;
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message as Up;
use remuda_proto::v1::link_response::Message as Down;
use remuda_proto::v1::node_service_client::NodeServiceClient;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{interval_at, sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::api::{Client, endpoint};
use crate::support::{Fleet, Sandbox};
use crate::{figure, percentile, usage};

const NODES: usize = 2000;
const SLOTS: usize = 10;
const PLAN: usize = 10_000;
const BINDING: &str = "claude";
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Turns that end each second while dispatch is timed: as if each of 20,000 lasted 40 seconds.
const ENDINGS: usize = 500;
const TIMED: usize = 4000;

#[derive(Default)]
struct Tally {
    welcomes: AtomicUsize,
    assignments: AtomicUsize,
    /// Assignments sent again and attempts cancelled: either would be a turn lost.
    disturbed: AtomicUsize,
    /// From a report to the assignment that fills its slot, in milliseconds.
    dispatches: Mutex<Vec<f64>>,
}

/// Holds its turns until it is told to end one.
async fn node(name: String, endpoint: Endpoint, tally: Arc<Tally>, mut endings: mpsc::Receiver<()>) {
    let (mut running, mut reported) = (BTreeSet::new(), Vec::new());
    loop {
        let (up, outbound) = mpsc::channel(64);
        let send = |message| _ = up.try_send(pb::LinkRequest { message: Some(message) });
        send(Up::Hello(pb::Hello {
            name: name.clone(),
            secret: format!("{name:>20}"),
            min_protocol: 1,
            max_protocol: 1,
            slots: SLOTS as u32,
            offers: vec![pb::Offer { name: BINDING.to_owned(), ..Default::default() }],
            attempt_ids: running.iter().cloned().collect(),
            ..Default::default()
        }));
        if let Ok(mut down) =
            NodeServiceClient::new(endpoint.connect()).link(ReceiverStream::new(outbound)).await
        {
            let mut beats =
                interval_at(tokio::time::Instant::now() + HEARTBEAT.mul_f64(fastrand::f64()), HEARTBEAT);
            loop {
                tokio::select! {
                    _ = beats.tick() => send(Up::Heartbeat(pb::Heartbeat { sequence: 1 })),
                    Some(()) = endings.recv(), if !running.is_empty() => {
                        let (attempt_id, output) = (running.pop_first().unwrap(), Some(Content::from("ok".to_owned()).into()));
                        reported.insert(0, Instant::now());
                        send(Up::Report(pb::Report { attempt_id, succeeded: true, output, ..Default::default() }));
                    }
                    message = down.get_mut().message() => match message.ok().flatten().and_then(|message| message.message) {
                        Some(Down::Welcome(_)) => _ = tally.welcomes.fetch_add(1, Relaxed),
                        Some(Down::Assignment(assignment)) if !running.contains(&assignment.attempt_id) => {
                            running.insert(assignment.attempt_id);
                            tally.dispatches.lock().unwrap().extend(reported.pop().map(|at| at.elapsed().as_secs_f64() * 1e3));
                            tally.assignments.fetch_add(1, Relaxed);
                        }
                        Some(Down::Assignment(_) | Down::Cancel(_)) => _ = tally.disturbed.fetch_add(1, Relaxed),
                        Some(_) => {}
                        None => break,
                    },
                }
            }
        }
        sleep(Duration::from_millis(fastrand::u64(200..2000))).await;
    }
}

async fn until(counter: &AtomicUsize, count: usize) {
    let began = Instant::now();
    while counter.load(Relaxed) < count {
        assert!(began.elapsed() < crate::support::PATIENCE, "stuck at {counter:?} of {count}");
        sleep(Duration::from_millis(10)).await;
    }
}

/// Ends turns at a steady rate. Gives the dispatch times, and the controller's CPU for each step.
async fn churn(fleet: &Fleet, tally: &Tally, nodes: &[mpsc::Sender<()>]) -> (Vec<f64>, f64) {
    let (assigned, cpu) = (tally.assignments.load(Relaxed), usage::cpu(fleet.controller.id())[0]);
    let mut pace = tokio::time::interval(Duration::from_secs(1) / ENDINGS as u32);
    for node in nodes.iter().cycle().take(TIMED) {
        pace.tick().await;
        node.send(()).await.unwrap();
    }
    until(&tally.assignments, assigned + TIMED).await;
    (
        std::mem::take(&mut tally.dispatches.lock().unwrap()),
        (usage::cpu(fleet.controller.id())[0] - cpu) / TIMED as f64,
    )
}

pub(crate) async fn measure() {
    let mut sandbox = Sandbox::new();
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    let (tally, mut tasks, mut client) = (Arc::<Tally>::default(), JoinSet::new(), Client::of(&fleet));
    let start = |number| {
        let (end_one, endings) = mpsc::channel(TIMED);
        tasks.spawn(node(format!("n{number}"), endpoint(&fleet), tally.clone(), endings));
        end_one
    };
    let nodes: Vec<_> = (0..NODES).map(start).collect();
    until(&tally.welcomes, NODES).await;
    for _ in 0..=NODES * SLOTS / PLAN {
        client.submit_plan(BINDING, "-", PLAN).await;
    }
    until(&tally.assignments, NODES * SLOTS).await;

    let (dispatches, at_ten_thousand) = churn(&fleet, &tally, &nodes).await;
    figure(
        "2,000 nodes, 20,000 turns",
        format_args!("{:.0} MiB resident", usage::resident(fleet.controller.id())),
        "500 MiB",
    );
    figure(
        "dispatch, p99",
        format_args!("{:.1} ms at {ENDINGS} turns a second", percentile(dispatches, 99)),
        "100 ms",
    );

    let began = Instant::now();
    tokio::task::block_in_place(|| fleet.restart_controller(&sandbox));
    until(&tally.welcomes, 2 * NODES).await;
    let (took, lost) = (
        began.elapsed().as_secs_f64(),
        tally.disturbed.load(Relaxed) + tally.assignments.load(Relaxed) - NODES * SLOTS - TIMED,
    );
    figure(
        "all reconnected after SIGKILL",
        format_args!("in {took:.1} s, with {lost} turns lost"),
        "none lost",
    );

    let mut client = Client::of(&fleet);
    for steps in [PLAN; 9].into_iter().chain([TIMED]) {
        client.submit_plan(BINDING, "-", steps).await;
    }
    let (_, at_hundred_thousand) = churn(&fleet, &tally, &nodes).await;
    let growth = at_hundred_thousand / at_ten_thousand;
    figure(
        "CPU a step, 10k and 100k queued",
        format_args!("{at_ten_thousand:.2} ms to {at_hundred_thousand:.2} ms: {growth:.2}x"),
        "1.5x",
    );
    drop((tasks, fleet));
    start_up().await;
}

async fn start_up() {
    const RUNS: usize = 5000;
    let mut sandbox = Sandbox::new();
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    let restart = |fleet: &mut Fleet| {
        let timed = |_| {
            fleet.controller.kill();
            let began = Instant::now();
            fleet.controller = sandbox.spawn(&["controller", "--insecure", "--listen", &fleet.address]);
            while !fleet.controller.stderr().contains("leading") {
                std::thread::sleep(Duration::from_micros(200));
            }
            began.elapsed().as_secs_f64() * 1e3
        };
        percentile((0..9).map(timed).collect(), 50)
    };
    let empty = restart(&mut fleet);
    let (tally, (end_one, endings), mut client) =
        (Arc::<Tally>::default(), mpsc::channel(RUNS), Client::of(&fleet));
    let worker = tokio::spawn(node("n".to_owned(), endpoint(&fleet), tally, endings));
    for _ in 0..RUNS {
        end_one.send(()).await.unwrap();
        let run = client.submit_step(BINDING).await;
        client.finish(&run).await;
    }
    worker.abort();
    // An orderly stop folds the write-ahead log in, as the empty store's was.
    fleet.controller.signal(nix::sys::signal::Signal::SIGTERM);
    fleet.controller.wait();
    figure(
        "start-up, 0 and 5,000 ended runs",
        format_args!("{empty:.0} ms and {:.0} ms", restart(&mut fleet)),
        "the same",
    );
}
