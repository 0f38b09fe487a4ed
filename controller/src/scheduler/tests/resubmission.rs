//! Submitting a plan that already has a run.

use super::*;
use crate::model::{PlanOrigin, Purpose};
use crate::scheduler::{Refusal, Resubmission, Resubmitted};

/// A run of `count` parallel steps. Its work differs from that of a plan with another count.
fn plan(id: &str, count: usize) -> RunImage {
    let mut image = parallel(id, &["a"], count);
    image.spec.purpose =
        Purpose::Plan(PlanOrigin { work_digest: count.to_string(), ..PlanOrigin::default() });
    image.steps.iter_mut().for_each(|(step, _)| step.fingerprint = step.id.clone());
    image
}

fn resubmit(bench: &mut Bench, earlier: RunImage, image: RunImage) -> Result<Resubmitted, Refusal> {
    let new = Resubmission { image, fresh: false, continues: None, caller: None };
    let outcome = bench.scheduler.submit_after(earlier, new);
    bench.commit();
    outcome
}

fn with_paused_run(steps: usize) -> (Bench, RunImage) {
    let mut bench = Bench::new();
    bench.submit(plan("r", steps));
    bench.scheduler.pause("r", "").unwrap();
    bench.commit();
    let stored = bench.disk.image("r").clone();
    (bench, stored)
}

#[test]
fn a_refused_resubmission_leaves_the_earlier_run_as_it_was() {
    let (mut bench, earlier) = with_paused_run(2);
    bench.submit(parallel("taken", &["a"], 1));

    let too_large = resubmit(&mut bench, earlier.clone(), plan("s", 1000));
    let under_a_taken_id = resubmit(&mut bench, earlier.clone(), plan("taken", 3));

    assert!(matches!(too_large, Err(Refusal::Full(_))));
    assert!(matches!(under_a_taken_id, Err(Refusal::Taken(_))));
    assert_eq!(bench.disk.image("r"), &earlier);
}

#[test]
fn the_steps_of_a_superseded_run_do_not_count_against_the_run_that_replaces_it() {
    let (mut bench, earlier) = with_paused_run(999);

    let outcome = resubmit(&mut bench, earlier, plan("s", 1000));

    assert!(matches!(outcome, Ok(Resubmitted::Started)));
    assert_eq!([bench.status("r"), bench.status("s")], [RunStatus::Canceled, RunStatus::Running]);
}

#[test]
fn nothing_is_copied_from_an_outdated_reading_of_the_earlier_run() {
    let (mut bench, outdated) = with_paused_run(2);
    bench.scheduler.skip("r", "0", "").unwrap();

    let outcome = resubmit(&mut bench, outdated.clone(), plan("s", 3));
    assert!(matches!(outcome, Ok(Resubmitted::Outdated(_))));
    assert_eq!(bench.status("r"), RunStatus::Paused);

    bench.scheduler.cancel("r", "", "");
    bench.commit();
    assert!(matches!(resubmit(&mut bench, outdated, plan("s", 3)), Ok(Resubmitted::Outdated(_))));
}

#[test]
fn work_that_waits_for_its_merge_goes_with_the_run_that_supersedes() {
    let mut bench = Bench::new();
    bench.join("n", 2, &[offer("a")]);
    bench.submit(plan("r", 2));
    bench.scheduler.pause("r", "").unwrap();
    for (attempt, tip) in bench.running("r").iter().zip(["landed", "queued"]) {
        bench.succeed_with_commit(attempt, tip);
    }
    assert_eq!(bench.statuses("r"), [StepStatus::Done, StepStatus::Merging]);
    let earlier = bench.disk.image("r").clone();

    resubmit(&mut bench, earlier, plan("s", 3)).unwrap();

    let linked = bench.disk.image("s");
    assert_eq!((linked.state.head.as_str(), linked.steps[0].1.status), ("landed", StepStatus::Done));
    assert_eq!(linked.steps[1].1.saved.as_ref().unwrap().tip, "queued");
}
