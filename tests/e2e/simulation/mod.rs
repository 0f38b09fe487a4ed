//! The controller's core and the nodes' link logic together, on virtual time, under seeded faults.
//!
//! `REMUDA_TEST_SEEDS=0..10000` runs more seeds, and `=17..18` the one that a failure names.

mod conversations;
mod fairness;
mod invariants;
mod network;
mod node;
mod turns;
mod user;
mod world;

use std::collections::BTreeSet;
use std::ops::Range;

use self::world::{Flaw, Scenario, World};

/// A broken invariant.
type Verdict = Result<(), String>;

fn seeds(default: Range<u64>) -> Range<u64> {
    let given = std::env::var("REMUDA_TEST_SEEDS").ok();
    given.map_or(default, |range| {
        range.split_once("..").map(|(from, to)| from.parse().unwrap()..to.parse().unwrap()).unwrap()
    })
}

fn first_failure(seeds: Range<u64>, scenario: impl Fn(u64) -> Scenario) -> Option<String> {
    seeds.into_iter().find_map(|seed| {
        World::new(seed, scenario(seed)).run().err().map(|broken| format!("seed {seed}: {broken}"))
    })
}

fn small(seed: u64) -> Scenario {
    Scenario {
        nodes: 2 + seed as usize % 3,
        steps: 12,
        capped: seed % 2 == 1,
        gated: false,
        steered: seed % 4 >= 2,
        attended: false,
        has_teams: false,
        flaw: None,
    }
}

#[test]
fn the_invariants_hold_through_crashes_partitions_and_leader_changes() {
    assert_eq!(first_failure(seeds(0..300), small), None);
}

#[test]
fn turns_behind_the_gateway_come_close_to_the_cap_and_never_pass_it() {
    let overshoots = seeds(0..200).map(|seed| {
        let mut world = World::new(seed, Scenario { capped: true, gated: true, ..small(seed) });
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        world.overshoot()
    });
    let closest = overshoots.max().unwrap();
    assert!((-200..=0).contains(&closest), "{closest}");
}

#[test]
fn the_simulated_user_reaches_every_way_of_steering_a_run() {
    let mut seen = BTreeSet::new();
    for seed in 0..20 {
        let mut world = World::new(seed, Scenario { steered: true, ..small(seed) });
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        seen.extend(world.disk().events.iter().map(|event| format!("{} {}", event.actor, event.r#type)));
        let has_linked_run = world.disk().runs().iter().any(|run| !run.previous_run_id.is_empty());
        seen.extend(has_linked_run.then(|| "linked".to_owned()));
    }
    let wanted = [
        "operator run.pause_requested",
        "operator run.resume_requested",
        "operator run.cancel_requested",
        "operator step.retried",
        // A submission resumes the run that it joins, and cancels the run that it supersedes.
        "submitter run.resume_requested",
        "submitter run.cancel_requested",
        "linked",
    ];
    assert_eq!(wanted.iter().find(|&&what| !seen.contains(what)), None);
}

#[test]
fn no_question_sign_off_or_message_is_lost_to_a_crash_or_a_linked_run() {
    let mut seen = BTreeSet::new();
    for seed in seeds(0..200) {
        let mut world = World::new(seed, Scenario { attended: true, ..small(seed) });
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        seen.extend(world.disk().events.iter().map(|event| event.r#type.clone()));
    }
    let wanted = ["step.needs_answer", "step.answered", "step.told", "step.approved", "step.stop_requested"];
    assert_eq!(wanted.iter().find(|&&what| !seen.contains(what)), None);
}

#[test]
fn a_cap_holds_with_up_to_two_hundred_nodes() {
    let large = |seed: u64| {
        let nodes = [10, 25, 50, 200][seed as usize % 4];
        Scenario {
            nodes,
            steps: 3 * nodes,
            capped: true,
            gated: seed >= 8,
            steered: false,
            attended: false,
            has_teams: false,
            flaw: None,
        }
    };
    assert_eq!(first_failure(0..11, large), None);
}

#[test]
fn the_simulation_catches_each_safeguard_being_taken_away() {
    for (flaw, symptoms) in [
        (Flaw::NoEpochFence, &["event log", "two live turns"][..]),
        (Flaw::NoAttemptFence, &["another attempt's result", "two live turns", "was not built on"]),
        (Flaw::AcknowledgeBeforeCommit, &["forgot a report", "the store does not know"]),
    ] {
        let failure = first_failure(0..300, |seed| Scenario { flaw: Some(flaw), ..small(seed) });
        assert!(
            failure.as_ref().is_some_and(|failure| symptoms.iter().any(|symptom| failure.contains(symptom))),
            "{flaw:?}: {failure:?}"
        );
    }
}
