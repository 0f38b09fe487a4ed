//! The cost of workspaces and merges on a repository of 5,000 files.

use std::time::Instant;

use serde_json::Value;

use crate::support::{Fleet, Sandbox};
use crate::{figure, percentile};

const FILES: usize = 5000;
const SEQUENTIAL_STEPS: usize = 15;

fn seconds_between(object: &Value, from: &str, to: &str) -> f64 {
    let [from, to] =
        [from, to].map(|field| object[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    to.duration_since(from).as_secs_f64()
}

pub(crate) fn measure() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    (0..FILES).for_each(|file| {
        _ = sandbox.write(&format!("repo/d{}/f{file}", file % 100), &format!("line {file}\n").repeat(100))
    });
    sandbox.commit_all();
    sandbox.git(&["gc", "--quiet"]);
    let bare = |clone: usize| {
        let (began, clone) = (Instant::now(), format!("$SANDBOX/clone{clone}"));
        sandbox.git(&["clone", "--quiet", "--shared", ".", &clone]);
        std::fs::write(sandbox.expand(&format!("{clone}/new")), "x").unwrap();
        sandbox.git(&["-C", &clone, "add", "--all"]);
        sandbox.git(&["-C", &clone, "commit", "--quiet", "--message=Work"]);
        began.elapsed().as_secs_f64()
    };
    let floor = percentile((0..SEQUENTIAL_STEPS).map(bare).collect(), 50);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "8"]);
    let run = |name: &str, marker: &str, script: &str, steps: usize| {
        let step = format!("{marker} step\n   ```sh\n   {script}echo x > $REMUDA_STEP_ID\n   ```\n");
        sandbox.write(name, &format!("# Plan\n{}", step.repeat(steps)));
        sandbox.json(&["run", &format!("$SANDBOX/{name}"), "--provider", "shell"])
    };

    let sequential = run("sequential.md", "1.", "", SEQUENTIAL_STEPS);
    let attempts = sequential["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| seconds_between(&step["attempts"][0], "started_at", "ended_at"));
    let each = percentile(attempts.collect(), 50);
    figure(
        "a step, 5,000 files",
        format_args!("{:.0} ms, clone and commit {:.0} ms: {:.2}x", each * 1e3, floor * 1e3, each / floor),
        "2x",
    );

    ["b", "c", "d"].iter().for_each(|name| fleet.add_node(&sandbox, name, &["--slots", "8"]));
    for (name, slots) in [("cold.md", "cold"), ("warm.md", "warm")] {
        let took = seconds_between(&run(name, "-", "sleep 10; ", 32), "created_at", "ended_at");
        figure(
            &format!("32 steps of 10 s, {slots} slots"),
            format_args!("{took:.1} s: {:.2}x", took / 10.0),
            "1.5x",
        );
    }
}
