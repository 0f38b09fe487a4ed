//! What each level of isolation adds to a step.

use crate::api::Client;
use crate::steps::{PROVIDER, median_gap};
use crate::support::{Fleet, Sandbox};
use crate::{figure, percentile};

const STEPS: usize = 100;
/// The levels take turns, since a shared machine's speed drifts.
const ROUNDS: usize = 5;
/// Each binding's name, its setting, and its target. The first is what the others are compared with.
const LEVELS: [(&str, &str, &str); 4] = [
    ("open", "confine = false", ""),
    ("default", "", "none"),
    ("confine", "confine = true", "none"),
    ("sandbox", "sandbox = true", "20 ms"),
];

pub(crate) async fn measure() {
    let mut sandbox = Sandbox::new();
    for (name, setting, _) in LEVELS {
        sandbox.configure(&format!("{}\n{setting}", PROVIDER.replace("clock", name)));
    }
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let mut client = Client::of(&fleet);
    let mut gaps = LEVELS.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((name, ..), gaps) in LEVELS.iter().zip(&mut gaps) {
            let run = client.submit_plan(name, "1.", STEPS).await;
            client.finish(&run).await;
            gaps.push(median_gap(&client.numbers(&run).await));
        }
    }
    let gaps = gaps.map(|gaps| percentile(gaps, 50));
    for ((name, _, target), gap) in LEVELS.iter().zip(gaps).skip(1) {
        let added = gap - gaps[0];
        figure(
            &format!("added to a step, {name}"),
            format_args!("{added:.1} ms, to {:.1} ms", gaps[0]),
            target,
        );
    }
}
