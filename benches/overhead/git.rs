//! The cost of workspaces and merges on a repository of 5,000 files.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Fleet, Sandbox, wait_until};
use crate::{figure, percentile};

const FILES: usize = 5000;
const NODES: [&str; 4] = ["a", "b", "c", "d"];
const SEQUENTIAL_STEPS: usize = 15;
const PARALLEL_STEPS: usize = 32;
const WORK: Duration = Duration::from_secs(10);

fn seconds_between(object: &Value, from: &str, to: &str) -> f64 {
    let [from, to] =
        [from, to].map(|field| object[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    to.duration_since(from).as_secs_f64()
}

/// What a step comes to with no Remuda: clone, work and commit. Gives the seconds that it took.
fn bare_step(sandbox: &Sandbox, name: &str, work: Duration) -> f64 {
    let (began, clone) = (Instant::now(), format!("$SANDBOX/{name}"));
    sandbox.git(&["clone", "--quiet", "--shared", ".", &clone]);
    std::thread::sleep(work);
    fs::write(sandbox.expand(&format!("{clone}/new")), "x").unwrap();
    sandbox.git(&["-C", &clone, "add", "--all"]);
    sandbox.git(&["-C", &clone, "commit", "--quiet", "--message=Work"]);
    began.elapsed().as_secs_f64()
}

/// `marker` is `-` for parallel steps and `1.` for sequential ones.
fn run_plan(sandbox: &Sandbox, name: &str, marker: &str, work: Duration, steps: usize) -> Value {
    let script = format!("sleep {}; echo x > $REMUDA_STEP_ID", work.as_secs());
    let step = format!("{marker} step\n   ```sh\n   {script}\n   ```\n");
    sandbox.write(name, &format!("# Plan\n{}", step.repeat(steps)));
    sandbox.json(&["run", &format!("$SANDBOX/{name}"), "--provider", "shell"])
}

pub(crate) fn measure() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    for file in 0..FILES {
        sandbox.write(&format!("repo/d{}/f{file}", file % 100), &format!("line {file}\n").repeat(100));
    }
    sandbox.commit_all();
    sandbox.git(&["gc", "--quiet"]);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    for name in NODES {
        fleet.add_node(&sandbox, name, &["--slots", "8"]);
    }
    in_parallel(&sandbox);
    in_sequence(&sandbox);
}

fn in_parallel(sandbox: &Sandbox) {
    settle();
    let floor = std::thread::scope(|scope| {
        let start = |step| scope.spawn(move || bare_step(sandbox, &format!("parallel{step}"), WORK));
        let steps: Vec<_> = (0..PARALLEL_STEPS).map(start).collect();
        steps.into_iter().map(|step| step.join().unwrap()).fold(0.0, f64::max)
    });
    settle();
    let run = run_plan(sandbox, "parallel.md", "-", WORK, PARALLEL_STEPS);
    let took = seconds_between(&run, "created_at", "ended_at");
    figure(
        "32 steps of 10 s",
        format_args!(
            "{took:.1} s: {:.2}x; 32 bare clones and commits {floor:.1} s",
            took / WORK.as_secs_f64()
        ),
        "1.5x",
    );
}

fn in_sequence(sandbox: &Sandbox) {
    wait_until("the last run's trees to go", || {
        let is_empty = |node| {
            fs::read_dir(sandbox.path(&format!("state-{node}/nodes/{node}/trash"))).unwrap().count() == 0
        };
        NODES.into_iter().all(is_empty)
    });
    settle();
    let bare =
        (0..SEQUENTIAL_STEPS).map(|step| bare_step(sandbox, &format!("sequential{step}"), Duration::ZERO));
    let floor = percentile(bare.collect(), 50);
    settle();
    let run = run_plan(sandbox, "sequential.md", "1.", Duration::ZERO, SEQUENTIAL_STEPS);
    let steps = run["steps"].as_array().unwrap().iter();
    let each = percentile(
        steps.map(|step| seconds_between(&step["attempts"][0], "started_at", "ended_at")).collect(),
        50,
    );
    figure(
        "a step, 5,000 files",
        format_args!("{:.0} ms, clone and commit {:.0} ms: {:.2}x", each * 1e3, floor * 1e3, each / floor),
        "2x",
    );
}

/// Writes out what came before, so that no figure pays for it.
fn settle() {
    nix::unistd::sync();
}
