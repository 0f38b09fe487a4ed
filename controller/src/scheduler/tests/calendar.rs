//! Rules that take hours or days to show.

use remuda_common::config::Period;
use remuda_common::usage::{Amount, Usage};

use super::*;
use crate::model::{BudgetTarget, Scope, SpendKey};

/// What a turn is first allowed.
const ALLOWANCE: u64 = 100_000;

fn with_daily_budget(limit: u64) -> Bench {
    let mut bench = Bench::new();
    let daily = BudgetTarget::Shared(Scope { period: Period::Day, ..Scope::default() });
    bench.scheduler.set_budget(&daily, tokens(limit), "").unwrap();
    bench.join("n", 1, &[offer("a")]);
    bench
}

fn success_costing(tokens: u64) -> Report {
    let usage = Usage { estimate: Amount { tokens, ..Amount::ZERO }, ..Usage::default() };
    Report { succeeded: true, usage, ..Report::default() }
}

fn daily_spend(bench: &Bench) -> Vec<u64> {
    bench.scheduler.spend_from(SpendKey::default()).map(|(_, spent)| spent.tokens).collect()
}

#[test]
fn a_daily_budget_pays_and_alerts_again_after_midnight_even_if_no_leader_saw_it() {
    for restarts in [false, true] {
        let mut bench = with_daily_budget(ALLOWANCE);
        bench.submit(parallel("r", &["a"], 3));
        bench.report(&bench.running("r")[0], success_costing(ALLOWANCE));
        assert_eq!(bench.status("r"), RunStatus::Paused);

        if restarts {
            bench.scheduler =
                bench.disk.restore(bench.scheduler.policy().clone(), bench.scheduler.now() + DAY);
            bench.join("n", 1, &[offer("a")]);
        } else {
            bench.wait(DAY);
        }
        bench.report(&bench.running("r")[0], success_costing(ALLOWANCE));

        let alerts = bench.disk.events.iter().filter(|event| event.r#type == "budget.reached");
        assert_eq!((alerts.count(), daily_spend(&bench)), (2, vec![ALLOWANCE; 2]));
    }
}

#[test]
fn a_late_report_corrects_the_day_that_the_estimate_was_booked_on() {
    let mut bench = with_daily_budget(10 * ALLOWANCE);
    bench.submit(parallel("r", &["a"], 1));
    let lost = bench.running("r").remove(0);
    bench.nodes.clear();
    bench.wait(2 * LEASE);
    assert_eq!(daily_spend(&bench), [ALLOWANCE]);

    bench.wait(DAY);
    bench.report(&lost, success_costing(7));

    assert_eq!(daily_spend(&bench), [7]);
    assert_eq!(bench.scheduler.shared_budgets().next().unwrap().spent, Amount::ZERO);
}

#[test]
fn after_a_week_a_lost_attempts_estimate_is_final() {
    let mut bench = with_daily_budget(10 * ALLOWANCE);
    bench.submit(parallel("r", &["a"], 1));
    let lost = bench.running("r").remove(0);
    bench.nodes.clear();
    bench.wait(2 * LEASE);

    bench.wait(7 * DAY);
    bench.report(&lost, success_costing(7));

    assert_eq!(daily_spend(&bench), [ALLOWANCE]);
}

#[test]
fn a_parked_account_gets_one_probe_after_each_wait_which_doubles_to_six_hours() {
    let mut bench = Bench::new();
    bench.join("n", 2, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 2));
    bench.fail("r", rejected(Cause::Quota));
    for minutes in [5, 10, 20, 40, 80, 160, 320, 360, 360] {
        bench.fail("r", rejected(Cause::Quota));
        bench.wait(Duration::from_mins(minutes - 1));
        assert_eq!(bench.running("r").len(), 0, "{minutes}");
        bench.wait(Duration::from_mins(1));
        assert_eq!(bench.running("r").len(), 1, "{minutes}");
    }
}
