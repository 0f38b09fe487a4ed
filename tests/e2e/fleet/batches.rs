//! Runs that share a budget, and are listed and cancelled together.

use super::{GATED, fleet_of_one, start_step, wait_for_state};
use crate::support::{Sandbox, each, wait_until};

fn in_state(sandbox: &Sandbox, state: &str) -> usize {
    each(&sandbox.json(&["status", "--batch", "nightly", "--state", state])["runs"], "run_id").len()
}

#[test]
fn a_batch_shares_one_budget_through_a_restart_and_holds_up_no_other_run() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    sandbox.configure("flat_usd = 0.4");
    let mut fleet = fleet_of_one(&mut sandbox, "8");
    sandbox.run(&["budget", "set", "--batch", "nightly", "--usd", "1"]).exits(0).says("batch nightly");
    (0..5).for_each(|_| drop(start_step(&sandbox, "member", &["--batch", "nightly"])));
    sandbox.wait_for_lines("started", 2);

    fleet.restart_controller(&sandbox);
    sandbox.write("go/other", "");
    wait_for_state(&sandbox, &start_step(&sandbox, "other", &[]), "succeeded");
    assert_eq!(sandbox.lines("started"), ["member", "member", "other"]);

    sandbox.write("go/all", "");
    wait_until("the rest to pause", || in_state(&sandbox, "paused") == 3);
    fleet.restart_controller(&sandbox);
    let budget = &sandbox.json(&["budget", "list"])["budgets"][0];
    assert_eq!((&budget["batch"], &budget["spent_usd"]), (&"nightly".into(), &0.8.into()));
    let paused = each(&sandbox.json(&["status", "--state", "paused"])["runs"], "run_id");
    sandbox.run(&["status", &paused[0]]).says("budget set --project default --batch nightly --usd N");

    sandbox.run(&["budget", "set", "--batch", "nightly", "--usd", "2"]).exits(0);
    wait_until("the whole batch", || in_state(&sandbox, "succeeded") == 5);
}

#[test]
fn cancelling_a_batch_ends_its_runs_and_no_namesake_in_another_project() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    let _fleet = fleet_of_one(&mut sandbox, "2");
    let members = [(); 3].map(|()| start_step(&sandbox, "member", &["--batch", "nightly"]));
    let others = [
        start_step(&sandbox, "x", &[]),
        start_step(&sandbox, "x", &["--batch", "nightly", "--project", "b"]),
    ];

    sandbox.run(&["cancel", "--batch", "nightly"]).exits(0).says("Cancelled 3 runs");

    members.iter().for_each(|run| wait_for_state(&sandbox, run, "canceled"));
    sandbox.write("go/all", "");
    others.iter().for_each(|run| wait_for_state(&sandbox, run, "succeeded"));
    sandbox.run(&["cancel", "--batch", "nightly"]).exits(0).says("no unfinished run");
    sandbox.run(&["step", "x", "--provider", "agent", "--batch", "a b"]).exits(2).says("batch");
}
