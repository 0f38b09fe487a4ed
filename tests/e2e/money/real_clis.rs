//! Caps on real CLIs without the gateway, judged by the model server's own log.

use std::time::{Duration, Instant};

use super::{attempts, cents, write_plan};
use crate::support::{
    Fleet, REAL_BINDINGS, Sandbox, beside_stub, each, model_requests, of_steps, wait_until,
};

/// Longer than a node waits for a grant before it ends a turn.
const QUIET: Duration = Duration::from_secs(4);

/// Eight steps that never end, on models whose every request costs a cent.
fn looping() -> Sandbox {
    let sandbox = Sandbox::new();
    let bindings = REAL_BINDINGS.replace("[bindings.codex]", "[bindings.codex]\nmodel = 'gpt-5.5'");
    sandbox.configure(&bindings.replace("pass_env", "gateway = false\npass_env"));
    for model in ["sonnet", "gpt-5.5"] {
        sandbox.configure(&format!("[prices.'{model}']\ninput = 10\noutput = 0"));
    }
    write_plan(&sandbox, 8, "[[loop]]");
    sandbox
}

#[test]
#[ignore = "needs the real CLIs"]
fn real_claude_stays_within_fifty_cents() {
    if !beside_stub() {
        return;
    }
    let run = looping().run(&["--json", "run", "plan.md", "--budget", "0.50"]).exits(3).json();
    let billed = model_requests().len();
    println!("billed {billed} of 50 cents");
    assert!((30..=50).contains(&billed) && cents(&run["cost_usd"]) >= billed, "{billed} cents: {run:#}");
    assert!(each(&attempts(&run), "failure_category").iter().all(|category| category == "spend_cap"));
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_real_turn_stopped_at_the_cap_goes_on_in_its_own_session() {
    if !beside_stub() {
        return;
    }
    for provider in ["claude", "codex"] {
        let before = model_requests().len();
        let sandbox = looping();
        write_plan(&sandbox, 1, "[[loop: echo line >>work.txt; echo earlier-$REMUDA_ATTEMPT]]");
        let run =
            |budget| sandbox.run(&["--json", "run", "plan.md", "--provider", provider, "--budget", budget]);
        let paused = run("0.25").exits(3).json();
        let first = model_requests().len();
        let again = run("0.35").exits(3).json();

        assert_eq!(of_steps(&again, "session_id"), of_steps(&paused, "session_id"));
        assert!(model_requests()[first].to_string().contains("earlier-1"), "{provider} has its history");
        let billed = model_requests().len() - before;
        assert!((billed..=35).contains(&cents(&again["cost_usd"])), "{billed} cents: {again:#}");
        let saved = of_steps(&again, "saved_commit").concat();
        assert!(sandbox.git(&["show", &format!("{saved}:work.txt")]).lines().count() > first - before);
    }
}

/// `REMUDA_TEST_CAP_ROUNDS` repeats it.
#[test]
#[ignore = "needs the real CLIs"]
fn eight_real_turns_on_two_nodes_use_most_of_a_cap_and_never_pass_it() {
    if beside_stub() {
        (0..rounds()).for_each(|_| spend_a_dollar(false));
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_the_controller_killed_half_way() {
    if beside_stub() {
        (0..rounds()).for_each(|_| spend_a_dollar(true));
    }
}

fn rounds() -> u32 {
    std::env::var("REMUDA_TEST_CAP_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

fn spend_a_dollar(kill_controller: bool) {
    let before = model_requests().len();
    let billed = || model_requests().len() - before;
    let mut sandbox = looping();
    sandbox.configure("[[budgets]]\nusd = 1");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    for name in ["a", "b"] {
        fleet.add_node(&sandbox, name, &["--slots", "4"]);
    }
    let mut follower = sandbox.spawn(&["--json", "run", "plan.md", "--provider", "claude,codex"]);
    if kill_controller {
        wait_until("half of the cap", || billed() >= 50);
        fleet.controller.kill();
        let mut last = (billed(), Instant::now());
        wait_until("the nodes to stop their turns by themselves", || {
            let now = billed();
            assert!(now <= 100, "{now}% was billed with no controller");
            if now != last.0 {
                last = (now, Instant::now());
            }
            last.1.elapsed() > QUIET
        });
        fleet.restart_controller(&sandbox);
    }
    let run = follower.wait().exits(3).json();
    let (billed, charged, attempts) = (billed(), cents(&run["cost_usd"]), attempts(&run));
    println!(
        "billed {billed}% of the cap, charged {charged}%, of which estimated {}%",
        cents(&run["estimated_usd"])
    );

    assert!((70..=100).contains(&billed) && charged >= billed, "{run:#}");
    assert!(of_steps(&run, "attempts").iter().all(|attempts| attempts != "[]"), "{run:#}");
    for (field, value) in [("provider", "claude"), ("provider", "codex"), ("node", "a"), ("node", "b")] {
        assert!(each(&attempts, field).iter().any(|seen| seen == value), "no turn had {field} {value}");
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn claudes_default_model_has_a_shipped_price_that_agrees_with_its_own_figure() {
    if !beside_stub() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.configure(&REAL_BINDINGS.replace("model = \"sonnet\"\n", ""));

    let capped = sandbox.json(&["step", "hello", "--budget", "5"]);

    assert_eq!(capped["cost_usd"], sandbox.json(&["step", "hello"])["cost_usd"]);
}
