//! Projects get slots by their weights, through every fault.

use remuda_controller::simulation::{Decision, Leader};

use super::world::{Flaw, Scenario};
use super::{Verdict, first_failure, seeds, small};

/// The project of each plan, with its weight.
pub(super) const TEAMS: [(&str, u32); 2] = [("light", 1), ("heavy", 3)];

/// No project gets a slot while another waits that has fewer for its weight.
pub(super) fn check(leader: &Leader, decision: &Decision) -> Verdict {
    for ((served, own_weight), (other, other_weight)) in [(TEAMS[0], TEAMS[1]), (TEAMS[1], TEAMS[0])] {
        if !decision.serves(served) {
            continue;
        }
        let (own, others) = (leader.occupancy(served), leader.occupancy(other));
        let before_its_last = own.slots.saturating_sub(1);
        if others.is_waiting && before_its_last * other_weight as usize > others.slots * own_weight as usize {
            return Err(format!("{served} was served, with {own:?}, while {other} had {others:?}"));
        }
    }
    Ok(())
}

fn contended(seed: u64) -> Scenario {
    Scenario { steps: 40, capped: false, has_teams: true, ..small(seed) }
}

#[test]
fn no_project_gets_a_slot_while_one_with_a_smaller_share_waits() {
    assert_eq!(first_failure(seeds(0..60), contended), None);
}

#[test]
fn weights_that_are_ignored_are_noticed() {
    let failure = first_failure(0..60, |seed| Scenario { flaw: Some(Flaw::NoWeights), ..contended(seed) });
    assert!(failure.as_ref().is_some_and(|failure| failure.contains("was served")), "{failure:?}");
}
