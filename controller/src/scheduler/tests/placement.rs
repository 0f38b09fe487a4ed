//! Which binding, which node, which run, and which steps together.

use remuda_common::binding::BindingSettings;
use remuda_common::money::Usd;

use super::*;
use crate::model::{Check, FailedCheck, Group, Session, StepIndex, Work};

fn fanning_out(name: &str) -> Offer {
    Offer { fans_out: true, ..offer(name) }
}

fn one_group(pool: &[&str], count: usize) -> RunImage {
    let mut image = parallel("r", pool, count);
    image.spec.groups.push(Group { parallel: true, ..Group::default() });
    image.steps.iter_mut().for_each(|(step, _)| step.group = Some(0));
    image
}

fn shares(bench: &Bench) -> Vec<usize> {
    bench.running("r").iter().map(|attempt| attempt.steps.len()).collect()
}

#[test]
fn a_pool_is_dealt_round_robin_one_step_a_turn() {
    let mut bench = Bench::new();
    bench.join("n", 8, &[fanning_out("a"), fanning_out("b"), offer("c")]);
    bench.submit(one_group(&["a", "b", "c"], 5));
    assert_eq!(bench.places("r"), ["a@n", "b@n", "c@n", "a@n", "b@n"]);
}

#[test]
fn a_parallel_group_is_shared_among_the_nodes_eight_at_most() {
    for (steps, expected) in [(5, vec![3, 2]), (20, vec![8, 8, 4])] {
        let mut bench = Bench::new();
        ["m", "n"].iter().for_each(|node| bench.join(node, 4, &[fanning_out("a")]));
        bench.submit(one_group(&["a"], steps));
        assert_eq!(shares(&bench), expected);
        assert_eq!(bench.places("r")[..2], ["a@m", "a@n"]);
    }
}

#[test]
fn a_setting_a_cap_or_a_steps_own_budget_gives_one_turn_a_step() {
    let changes: [fn(&mut RunImage); 3] = [
        |image| image.spec.options.members.get_mut("a").unwrap().settings.native_fanout = Some(false),
        |image| image.state.budget.usd = Some(Usd::from_micros(9_000_000)),
        |image| {
            image.steps.iter_mut().for_each(|(_, state)| state.budget.usd = Some(Usd::from_micros(9_000_000)))
        },
    ];
    for change in changes {
        let (mut bench, mut image) = (Bench::new(), one_group(&["a"], 3));
        change(&mut image);
        bench.join("n", 4, &[fanning_out("a")]);
        bench.submit(image);
        assert_eq!(shares(&bench), [1, 1, 1]);
    }
}

#[test]
fn a_shared_turn_lands_whole_or_not_at_all_and_then_each_step_runs_alone() {
    let (mut bench, mut image) = (Bench::new(), one_group(&["a"], 3));
    image.spec.options.attempts = 1;
    bench.join("n", 4, &[fanning_out("a")]);
    bench.submit(image);
    assert_eq!(shares(&bench), [3]);

    bench.fail("r", Category::CheckFailed);

    assert_eq!(shares(&bench), [1, 1, 1]);
    assert_eq!(bench.disk.image("r").state.head, "0".repeat(40));
}

#[test]
fn runs_share_the_fleet_fairly_and_jobs_bounds_one() {
    let mut bench = Bench::new();
    bench.join("n", 6, &[offer("a")]);
    bench.submit(parallel("big", &["a"], 100));
    bench.submit(parallel("late", &["a"], 100));
    let mut bounded = parallel("one", &["a"], 100);
    bounded.spec.options.jobs = Some(1);
    bench.submit(bounded);

    bench.running("big").iter().for_each(|attempt| bench.succeed(attempt));

    assert_eq!(["big", "late", "one"].map(|run| bench.running(run).len()), [3, 2, 1]);
}

#[test]
fn a_retry_resumes_its_session_only_where_it_lives_and_only_if_the_binding_can() {
    for (resumes, drained, expected) in [(true, false, Some("s1")), (false, false, None), (true, true, None)]
    {
        let mut bench = Bench::new();
        ["m", "n"].iter().for_each(|node| bench.join(node, 2, &[Offer { resumes, ..offer("a") }]));
        bench.submit(parallel("r", &["a"], 1));
        let first = bench.running("r").remove(0);
        bench.scheduler.set_drained(&first.node, drained, "").unwrap();

        bench.report(
            &first,
            Report { session: Some("s1".to_owned()), ..Report::failed(Category::CheckFailed) },
        );
        bench.wait(Duration::from_secs(1));

        let second = bench.running("r").remove(0);
        assert_eq!(
            (second.turn().unwrap().session.as_deref(), second.node == first.node),
            (expected, !drained)
        );
    }
}

#[test]
fn a_step_waits_for_its_sessions_node_only_until_that_is_lost() {
    for paused in [false, true] {
        let (mut bench, mut image) = (Bench::new(), parallel("r", &["a"], 1));
        let session = Session { id: "s1".to_owned(), node: Some("m".into()), binding: None, required: true };
        image.steps[0].1.session = Some(session);
        ["m", "n"].iter().for_each(|node| bench.join(node, 1, &[offer("a")]));
        bench.nodes.remove("m");
        bench.wait(LEASE / 2);
        bench.submit(image);
        assert_eq!(bench.places("r"), [""; 0]);

        if paused {
            bench.scheduler.pause("r", "").unwrap();
            bench.commit();
            bench.wait(LEASE);
            bench.scheduler.resume("r", "").unwrap();
        }
        bench.wait(LEASE);

        assert_eq!(bench.places("r"), ["a@n"]);
        assert_eq!(bench.running("r")[0].turn().unwrap().session, None);
    }
}

#[test]
fn rules_2_1_to_2_4_clocks_fall_back_from_the_run_to_the_node_to_the_defaults() {
    let minutes = |count| Some(Duration::from_mins(count));
    let clocks = |stall_of_run, stall_of_node| {
        let (mut bench, mut image) = (Bench::new(), parallel("r", &["a"], 1));
        image.spec.options.members.get_mut("a").unwrap().settings.stall_timeout = stall_of_run;
        bench.join(
            "n",
            1,
            &[Offer {
                settings: BindingSettings { stall_timeout: stall_of_node, ..Default::default() },
                ..offer("a")
            }],
        );
        bench.submit(image);
        let turn = bench.running("r")[0].turn().unwrap().clone();
        [turn.turn_timeout, turn.stall_timeout, turn.tool_timeout].map(|clock| clock.as_secs() / 60)
    };
    assert_eq!(
        [clocks(None, None), clocks(None, minutes(7)), clocks(minutes(1), minutes(7))],
        [[30, 3, 15], [30, 7, 7], [30, 1, 1]]
    );
}

#[test]
fn steps_with_one_output_never_run_together_even_across_runs() {
    let mut bench = Bench::new();
    bench.join("n", 4, &[offer("a")]);
    for id in ["r", "s"] {
        let mut image = parallel(id, &["a"], 1);
        image.steps[0].0.outputs.push("schema.sql".to_owned());
        bench.submit(image);
    }
    assert_eq!((bench.running("s").len(), bench.status("s")), (0, RunStatus::Running));
    bench.succeed(&bench.running("r")[0]);
    assert_eq!(bench.running("s").len(), 1);
}

#[test]
fn a_step_waits_for_a_binding_that_differs_from_its_peers_or_has_what_it_requires() {
    let (mut bench, mut image) = (Bench::new(), parallel("r", &["a", "b"], 3));
    image.steps[1].0.different_from.push(StepIndex(0));
    image.steps[2].0.requires.push("native_fanout".to_owned());
    bench.join("m", 4, &[offer("a")]);
    bench.submit(image);
    bench.succeed(&bench.running("r")[0]);
    assert_eq!(bench.places("r"), [""; 0]);

    bench.join("n", 4, &[fanning_out("b")]);

    assert_eq!(bench.places("r"), ["b@n", "b@n"]);
}

#[test]
fn a_silent_node_gets_no_new_work_and_keeps_its_own_until_the_lease_and_grace_are_over() {
    let mut bench = Bench::new();
    bench.join("n", 4, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 1));
    let first = bench.running("r").remove(0);
    bench.nodes.clear();
    bench.wait(Duration::from_secs(15));
    bench.submit(parallel("s", &["a"], 1));
    assert_eq!(bench.places("s"), [""; 0]);

    bench.join("other", 4, &[offer("a")]);
    bench.wait(LEASE + Duration::from_secs(14));
    assert_eq!(bench.places("r"), ["a@n"]);
    bench.wait(Duration::from_secs(1));
    assert_eq!(bench.places("r"), ["a@other"]);

    bench.succeed(&first);
    assert_eq!(bench.statuses("r"), [StepStatus::Running], "a late result is refused");
    assert_eq!(bench.effects.last(), Some(&(first.node, Effect::ReportAck(first.id))));
}

#[test]
fn a_failed_merge_is_split_until_the_step_that_breaks_it_is_found() {
    let mut bench = Bench::new();
    bench.join("n", 6, &[offer("a")]);
    bench.submit(parallel("r", &["a"], 5));
    for (number, attempt) in bench.running("r").iter().enumerate() {
        let commits = Some(Commits { tip: number.to_string(), bundle: Content::default() });
        let report = Report {
            succeeded: true,
            result: TurnResult { commits, ..TurnResult::default() },
            ..Report::default()
        };
        bench.scheduler.handle_report(&attempt.node, attempt.id.clone(), report);
    }
    bench.commit();

    let mut batches = Vec::new();
    while let Some((merge, Work::Merge(batch))) =
        bench.running("r").into_iter().map(|a| (a.clone(), a.work)).find(|(a, _)| a.turn().is_none())
    {
        let batch: Vec<_> = batch.iter().map(|position| position.0).collect();
        if batch.contains(&3) {
            let failed_check =
                Some(FailedCheck { check: Check::Command("build".to_owned()), output: Content::default() });
            bench.report(&merge, Report { failed_check, ..Report::failed(Category::CheckFailed) });
        } else {
            bench.succeed_with_commit(&merge, &format!("{batch:?}"));
        }
        batches.push(batch);
    }

    assert_eq!(batches, [vec![1, 2, 3, 4], vec![1, 2], vec![3, 4], vec![3], vec![4]]);
    let heads: Vec<_> =
        bench.disk.image("r").history.iter().map(|landing| landing.commits.tip.as_str()).collect();
    assert_eq!(heads, ["0", "[1, 2]", "[4]"]);
    assert_eq!(bench.running("r").iter().map(|attempt| attempt.steps.clone()).collect::<Vec<_>>(), [[3]]);
}
