//! The cost of workspaces and merges on a repository of 5,000 files.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::figure;
use crate::support::{Fleet, Sandbox, wait_until};

const FILES: usize = 5000;
const NODES: [&str; 4] = ["a", "b", "c", "d"];
const SEQUENTIAL_STEPS: usize = 50;
const PARALLEL_STEPS: usize = 32;
const WORK: Duration = Duration::from_secs(10);
/// Its merge must check out the tree, and run the check again.
const CHECKED_STEP: &str = "- step `accept: test -e d0/f0`";

pub(crate) fn seconds_between(object: &Value, from: &str, to: &str) -> f64 {
    let [from, to] =
        [from, to].map(|field| object[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    to.duration_since(from).as_secs_f64()
}

/// What a step comes to with no Remuda: clone, work and commit. Gives the seconds that it took.
pub(crate) fn bare_step(sandbox: &Sandbox, name: &str, work: Duration) -> f64 {
    let (began, clone) = (Instant::now(), format!("$SANDBOX/{name}"));
    sandbox.git(&["clone", "--quiet", "--shared", ".", &clone]);
    std::thread::sleep(work);
    fs::write(sandbox.expand(&format!("{clone}/new")), "x").unwrap();
    sandbox.git(&["-C", &clone, "add", "--all"]);
    sandbox.git(&["-C", &clone, "commit", "--quiet", "--message=Work"]);
    began.elapsed().as_secs_f64()
}

/// `item` is each step's line in the plan.
pub(crate) fn run_plan(sandbox: &Sandbox, name: &str, item: &str, work: Duration, steps: usize) -> Value {
    let script = format!("sleep {}; echo x > $REMUDA_STEP_ID", work.as_secs());
    let step = format!("{item}\n   ```sh\n   {script}\n   ```\n");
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
    settle(sandbox);
    let floor = std::thread::scope(|scope| {
        let start = |step| scope.spawn(move || bare_step(sandbox, &format!("parallel{step}"), WORK));
        let steps: Vec<_> = (0..PARALLEL_STEPS).map(start).collect();
        steps.into_iter().map(|step| step.join().unwrap()).fold(0.0, f64::max)
    });
    against_ideal("32 bare clones, 10 s and commits", floor, "none");
    against_ideal("32 steps of 10 s, first run", parallel_plan(sandbox, "first.md", "- step"), "none");
    against_ideal("  a further run", parallel_plan(sandbox, "further.md", "- step"), "1.3x");
    against_ideal("  with a check each", parallel_plan(sandbox, "checked.md", CHECKED_STEP), "1.3x");
}

fn parallel_plan(sandbox: &Sandbox, name: &str, item: &str) -> f64 {
    settle(sandbox);
    seconds_between(&run_plan(sandbox, name, item, WORK, PARALLEL_STEPS), "created_at", "ended_at")
}

fn against_ideal(name: &str, seconds: f64, target: &str) {
    figure(name, format_args!("{seconds:.1} s: {:.2}x", seconds / WORK.as_secs_f64()), target);
}

fn in_sequence(sandbox: &Sandbox) {
    settle(sandbox);
    let bare = |step| bare_step(sandbox, &format!("sequential{step}"), Duration::ZERO);
    let floor = (0..SEQUENTIAL_STEPS).map(bare).sum::<f64>() / SEQUENTIAL_STEPS as f64;
    settle(sandbox);
    let run = run_plan(sandbox, "sequential.md", "1. step", Duration::ZERO, SEQUENTIAL_STEPS);
    let each = seconds_between(&run, "created_at", "ended_at") / SEQUENTIAL_STEPS as f64;
    figure(
        "a step, 5,000 files",
        format_args!("{:.0} ms, clone and commit {:.0} ms: {:.2}x", each * 1e3, floor * 1e3, each / floor),
        "2x",
    );
}

/// Lets what came before be removed or written out, so that no figure pays for it.
pub(crate) fn settle(sandbox: &Sandbox) {
    let trash =
        |node| fs::read_dir(sandbox.path(&format!("state-{node}/nodes/{node}/trash"))).into_iter().flatten();
    wait_until("the last run's trees to go", || NODES.into_iter().flat_map(trash).next().is_none());
    nix::unistd::sync();
}
