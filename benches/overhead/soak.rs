//! 50,000 steps: memory, descriptors and, once retention has run, disk.

use std::path::Path;

use crate::api::Client;
use crate::support::{Fleet, Sandbox, wait_until};
use crate::{figure, steps, usage};

const PLANS: usize = 50;
const STEPS: usize = 1000;
const SAMPLED_EVERY: usize = 10;

fn bytes_in(path: &Path) -> u64 {
    let inside = std::fs::read_dir(path).into_iter().flatten().flatten();
    inside.map(|entry| bytes_in(&entry.path())).sum::<u64>()
        + path.symlink_metadata().map_or(0, |about| about.len())
}

pub(crate) async fn measure() {
    let mut sandbox = Sandbox::new();
    sandbox.configure(&format!("[controller]\nretention = '2s'\n{}", steps::PROVIDER));
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "8"]);
    let mut client = Client::of(&fleet);
    for plan in 1..=PLANS {
        let run = client.submit_plan("clock", "-", STEPS).await;
        client.finish(&run).await;
        if plan % SAMPLED_EVERY == 0 {
            wait_until("retention", || sandbox.json(&["status"])["runs"] == serde_json::json!([]));
            let processes = usage::fleet_processes(&fleet);
            let [resident, anonymous] = [usage::resident, usage::anonymous]
                .map(|kind| processes.iter().copied().map(kind).sum::<f64>());
            let descriptors: usize = processes.into_iter().map(usage::descriptors).sum();
            let disk =
                (bytes_in(&sandbox.path("state")) + bytes_in(&sandbox.path("state-a"))) as f64 / 1_048_576.0;
            figure(
                &format!("after {} steps", plan * STEPS),
                format_args!(
                    "{resident:.1} MiB ({anonymous:.1} anonymous), {descriptors} fds, disk {disk:.1} MiB"
                ),
                "flat",
            );
        }
    }
}
