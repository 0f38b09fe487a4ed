//! A leader runs for months, so what has gone must leave nothing in its memory.

use super::*;
use crate::scheduler::Timer;

#[test]
fn an_ended_run_leaves_no_timer_however_often_its_deadline_moved() {
    let mut bench = Bench::new();
    let timers = bench.scheduler.fleet.timers.clone();
    let now = bench.scheduler.now();
    let mut image = parallel("r", &["a"], 1);
    image.state.deadline = Some(now + 100 * DAY);
    bench.submit(image);
    for days in [200, 300] {
        bench.scheduler.set_stop_conditions("r", false, Some(now + days * DAY)).unwrap();
    }

    bench.scheduler.cancel("r", "", "");
    bench.commit();

    assert_eq!(bench.scheduler.fleet.timers, timers);
}

#[test]
fn projects_bindings_and_accounts_that_have_gone_are_forgotten() {
    let (mut bench, mut image) = (Bench::new(), parallel("r", &["a"], 1));
    image.state.budget = tokens(1_000_000);
    image.steps[0].0.outputs.push("schema.sql".to_owned());
    bench.join("n", 1, &[offer("a")]);
    bench.submit(image);
    bench.succeed(&bench.running("r")[0]);

    bench.nodes.clear();
    (0..10).for_each(|_| bench.wait(DAY));

    let Scheduler { runs, fleet } = &bench.scheduler;
    let sizes = [
        ("runs", runs.len()),
        ("nodes", fleet.nodes.iter().count()),
        ("offered", fleet.nodes.offered_bindings()),
        ("accounts", fleet.accounts.len()),
        ("unsettled", fleet.unsettled.len()),
        ("locks", fleet.holds.locked_paths()),
        ("queued steps", fleet.queued_steps.len()),
        ("reservations", fleet.budgets.reserved.len()),
        ("timers", fleet.timers.iter().filter(|(_, timer)| *timer != Timer::Midnight).count()),
    ];
    assert_eq!(sizes.into_iter().filter(|&(_, size)| size > 0).collect::<Vec<_>>(), []);
}
