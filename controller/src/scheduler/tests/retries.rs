//! The "tried again" column of the failure table.

use super::*;

/// How many turns a step gets when each ends so, and how it is left.
fn turns_given(failure: Failure) -> (usize, StepStatus) {
    let mut bench = Bench::new();
    bench.join("n", 1, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 1));
    for _ in 0..1000 {
        if !bench.running("r").is_empty() {
            bench.fail("r", failure);
        }
        bench.wait(Duration::from_hours(7));
    }
    (bench.disk.image("r").attempts.len(), bench.statuses("r")[0])
}

#[test]
fn each_failure_is_tried_again_as_the_table_says_and_never_without_bound() {
    let table: [(usize, &[Failure]); 5] = [
        (
            1,
            &[
                Category::InteractivePrompt.into(),
                Category::OutputLimit.into(),
                Category::ProcessCleanup.into(),
                rejected(Cause::InvalidRequest),
                rejected(Cause::ModelAccess),
            ],
        ),
        (3, &[Failure::because(Category::Workspace, Cause::Setup)]),
        (
            4,
            &[
                Category::TurnDeadline.into(),
                Category::StallTimeout.into(),
                Category::ProviderRuntime.into(),
                Category::Workspace.into(),
                Category::CheckFailed.into(),
            ],
        ),
        (
            4,
            &[Cause::ProviderService, Cause::Network, Cause::Generic, Cause::MaxTurns, Cause::ContextWindow]
                .map(rejected),
        ),
        (
            200,
            &[
                Category::NodeLost.into(),
                Category::SpendCap.into(),
                rejected(Cause::RateLimit),
                rejected(Cause::Quota),
                rejected(Cause::Authentication),
            ],
        ),
    ];
    for (turns, failures) in table.into_iter().chain([(20, &[Category::MergeConflict.into()][..])]) {
        failures.iter().for_each(|&failure| {
            assert_eq!(turns_given(failure), (turns, StepStatus::Failed), "{failure:?}")
        });
    }
}

#[test]
fn a_failed_cleanup_is_never_tried_again_whatever_came_first() {
    assert_eq!(
        turns_given(Failure { cleanup_failed: true, ..Category::StallTimeout.into() }),
        (1, StepStatus::Failed)
    );
}

#[test]
fn back_off_triples_and_survives_a_restart() {
    let mut bench = Bench::new();
    bench.join("n", 1, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 1));
    for seconds in [1, 3, 9] {
        bench.fail("r", Category::StallTimeout);
        bench.scheduler = bench.disk.restore(bench.scheduler.policy().clone(), bench.scheduler.now());
        bench.join("n", 1, &[offer("a")]);
        bench.wait(Duration::from_millis(seconds * 1000 - 1));
        assert_eq!(bench.places("r"), [""; 0]);
        bench.wait(Duration::from_millis(1));
        assert_eq!(bench.places("r"), ["a@n"]);
    }
}

#[test]
fn a_closed_model_or_a_broken_workspace_sends_the_step_to_another_node() {
    for failure in [rejected(Cause::ModelAccess), Category::Workspace.into()] {
        let mut bench = Bench::new();
        ["m", "n"].iter().for_each(|node| bench.join(node, 1, &[offer("a")]));
        bench.submit(parallel("r", &["a"], 1));
        bench.fail("r", failure);
        bench.wait(Duration::from_secs(1));
        assert_eq!(bench.places("r"), ["a@n"], "{failure:?}");
    }
}

#[test]
fn a_full_context_is_tried_again_in_a_fresh_session() {
    let mut bench = Bench::new();
    bench.join("n", 1, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 1));
    bench.report(
        &bench.running("r")[0],
        Report { session: Some("s1".to_owned()), ..Report::failed(rejected(Cause::ContextWindow)) },
    );
    bench.wait(Duration::from_secs(1));
    assert_eq!(bench.running("r")[0].turn().unwrap().session, None);
}

#[test]
fn retrying_or_skipping_in_a_live_run_unblocks_only_what_no_other_failure_blocks() {
    use StepStatus::{Blocked, Failed, Pending, Running, Skipped};
    let mut bench = Bench::new();
    bench.join("n", 4, &[offer("a")]);
    bench.submit(graph("r", &["a"], &[vec![], vec![], vec![], vec![0], vec![0, 1]], Moment::default()));
    (0..2).for_each(|_| drop(bench.fail("r", Category::OutputLimit)));
    assert_eq!(bench.statuses("r"), [Failed, Failed, Running, Blocked, Blocked]);

    bench.scheduler.skip("r", "0", "").unwrap();
    bench.commit();
    assert_eq!(bench.statuses("r"), [Skipped, Failed, Running, Running, Blocked]);
    bench.scheduler.retry("r", "1", Default::default(), "").unwrap();
    bench.commit();
    assert_eq!(bench.statuses("r"), [Skipped, Running, Running, Running, Pending]);
}

#[test]
fn a_cancelled_run_ends_when_its_node_has_stopped_and_completes_exactly_once() {
    let mut bench = Bench::new();
    bench.join("n", 1, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 2));
    bench.scheduler.cancel("r", "", "");
    bench.commit();
    assert_eq!(bench.status("r"), RunStatus::Running);

    let stopped = bench.fail("r", Category::Canceled);
    bench.scheduler.cancel("r", "", "");
    bench.commit();

    assert!(bench.effects.contains(&("n".into(), Effect::Cancel(stopped))));
    assert_eq!(
        (bench.status("r"), bench.statuses("r")),
        (RunStatus::Canceled, vec![StepStatus::Canceled; 2])
    );
    let outcomes: Vec<_> = bench
        .disk
        .events
        .iter()
        .filter(|event| event.r#type == "agent.completed")
        .map(|event| &event.outcome)
        .collect();
    assert_eq!(outcomes, ["cancelled"]);
}
