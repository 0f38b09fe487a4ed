//! `stop`, `tell`, `retry` with advice, sign-offs and questions.

use super::{ASK, GIVE_UP, claude, delivered, once, plan};
use crate::faults::{attempts, submit};
use crate::support::{Fleet, Sandbox, each, locally_and_on_a_fleet, of_steps};

#[test]
fn tell_interrupts_a_turn_and_resumes_its_session_with_only_the_message() {
    let prepare = |sandbox: &Sandbox| {
        claude(sandbox, "if heard 'use blue'; then echo blue >>colour; reply ok; fi; echo red >colour; hold");
        plan(sandbox, "1. Paint the wall");
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let mut run = sandbox.spawn(&["run", "plan.md", "--attempts", "1"]);
        sandbox.wait_for_lines("held", 1);
        sandbox.run(&["tell", "last", "1", " "]).exits(2).says("is blank");
        sandbox.run(&["answer", "last", "1", "yes"]).exits(2).says("has no open question");
        sandbox.run(&["tell", "last", "1", "use blue"]).exits(0);
        run.wait().exits(0);

        assert_eq!(delivered(sandbox, "colour"), "red\nblue");
        assert!(sandbox.read("turns/1-2.args").contains("--resume session-1"));
        assert!(!sandbox.read("turns/1-2").contains("Paint the wall"));
        assert!(!format!("{:?}", sandbox.events()).contains("use blue"));
    });
}

#[test]
fn an_agent_that_cannot_resume_gets_its_whole_prompt_and_a_message_during_the_checks_is_not_lost() {
    let sandbox = Sandbox::new();
    sandbox.agent("plain", "cat >prompt; echo ok");
    plan(
        &sandbox,
        "1. Paint the wall `accept: grep 'use bl.e$' prompt || { echo >$SANDBOX/held; sleep 999; }`",
    );
    let mut run = sandbox.spawn(&["run", "plan.md", "--provider", "plain", "--attempts", "1"]);
    sandbox.wait_for_lines("held", 1);
    sandbox.run(&["tell", "last", "1", "use blue"]).exits(0);
    run.wait().exits(0);
    let prompt = delivered(&sandbox, "prompt");
    assert!(prompt.contains("Paint the wall") && prompt.ends_with("use blue"), "{prompt}");
}

#[test]
fn stop_ends_one_step_and_keeps_its_work_while_the_others_go_on() {
    let prepare = |sandbox: &Sandbox| {
        sandbox.configure("native_fanout = false");
        claude(sandbox, "echo $REMUDA_ATTEMPT >>file-$REMUDA_STEP_ID; hold; reply ok");
        plan(sandbox, "- One\n- Two");
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let mut run = sandbox.spawn(&["run", "plan.md"]);
        sandbox.wait_for_lines("held", 2);
        sandbox.run(&["stop", "last", "1"]).exits(0);
        let stopped = once(sandbox, "the stop", |run| run["steps"][0]["state"] == "failed");
        assert_eq!(of_steps(&stopped, "state"), ["failed", "running"]);
        sandbox.run(&["tell", "last", "1", "x"]).exits(2).says("retry --note");
        sandbox.run(&["diff", "last", "1"]).exits(0).says("+++ b/file-1");

        sandbox.run(&["retry", "last", "1"]).exits(0);
        sandbox.write("go", "");
        run.wait().exits(0);
        assert_eq!(delivered(sandbox, "file-1"), "1\n2");
    });
}

#[test]
fn retry_takes_a_note_a_model_and_a_provider_and_goes_on_from_the_saved_work() {
    let prepare = |sandbox: &Sandbox| {
        claude(sandbox, &format!("echo claude >>work; reply '{GIVE_UP}'"));
        sandbox.agent("other", "grep 'look in data' >>work; echo ok");
        plan(sandbox, "1. Find it");
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        sandbox.run(&["run", "plan.md", "--attempts", "1"]).exits(1);
        sandbox.run(&["retry", "last", "1", "--provider", "claud"]).exits(2).says("the nearest is `claude`");
        sandbox.run(&["retry", "last", "1", "--model", "a b"]).exits(2);

        sandbox.run(&["retry", "last", "1", "--note", "look in data", "--model", "opus:high"]).exits(0);
        sandbox.run(&["watch", "last"]).exits(1);
        assert!(sandbox.read("turns/1-1").contains("look in data"));
        assert!(sandbox.read("turns/1-1.args").contains("--model opus --effort high --resume"));

        sandbox.run(&["retry", "last", "1", "--provider", "other"]).exits(0);
        assert_eq!(attempts(&sandbox.json(&["watch", "last"]), "provider"), ["other"]);
        assert_eq!(delivered(sandbox, "work"), "claude\nclaude\nlook in data");
    });
}

#[test]
fn checks_only_lands_the_saved_work_with_its_boxes_ticked_and_never_pays_for_a_turn() {
    let prepare = |sandbox: &Sandbox| {
        claude(sandbox, "echo >>$SANDBOX/paid; echo work >work; reply 'I made it.'");
        plan(sandbox, "### Task 1: Work\n- [ ] do it `accept: test -e work -a -e $SANDBOX/database`");
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        sandbox.run(&["run", "plan.md", "--attempts", "1"]).exits(1);
        sandbox.run(&["retry", "last", "1", "--checks-only"]).exits(0);
        sandbox.run(&["watch", "last"]).exits(1).says("a check failed");

        sandbox.write("database", "");
        sandbox.run(&["retry", "last", "1", "--checks-only"]).exits(0);
        let run = sandbox.json(&["watch", "last"]);
        assert_eq!([of_steps(&run, "verified"), of_steps(&run, "output")], [["true"], ["I made it."]]);
        assert!(delivered(sandbox, "plan.md").contains("- [x] do it"));
        assert_eq!((delivered(sandbox, "work").as_str(), sandbox.lines("paid").len()), ("work", 1));
    });
}

#[test]
fn a_failed_step_that_is_edited_keeps_its_work_even_if_its_number_changes() {
    for edited in [
        "### Task 1: Reworded\n- [ ] a better text",
        "### Task 1: New\n- [ ] first\n### Task 2: Work\n- [ ] a better text",
    ] {
        let sandbox = Sandbox::new();
        let body = format!(
            "heard '] first' && reply ok; heard better && {{ echo end >>work; reply ok; }}; echo start >work; reply '{GIVE_UP}'"
        );
        claude(&sandbox, &body);
        plan(&sandbox, "### Task 1: Work\n- [ ] a vague text");
        sandbox.run(&["run", "plan.md", "--attempts", "1"]).exits(1);
        sandbox.write("repo/plan.md", &format!("# Plan\n\n{edited}\n"));
        sandbox.run(&["run", "plan.md"]).exits(0).says("goes on from its unfinished work");
        assert_eq!(delivered(&sandbox, "work"), "start\nend");
    }
}

/// Step 1 asks which port. Step 2, which is to be signed off, writes what it has heard. Step 3 needs nobody.
fn steps_that_need_a_person(sandbox: &Sandbox) {
    claude(
        sandbox,
        &format!(
            "case $REMUDA_STEP_ID in
            1) heard 8080 && {{ echo 8080 >>port; reply ok; }}; echo port: >port; reply 'I looked. {ASK} Which port?' ;;
            2) if heard shorter; then echo short; else echo long; fi >text; reply 'I wrote it.' ;;
            3) touch other; reply ok ;;
            esac"
        ),
    );
    plan(sandbox, "- Serve it\n- Write it `accept-file: text` [sign-off]\n- Other");
}

#[test]
fn questions_sign_offs_and_notes_survive_restarts_of_the_controller_and_the_node() {
    let mut sandbox = Sandbox::new();
    steps_that_need_a_person(&sandbox);
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "1"]);
    let id = submit(&sandbox, &["run", "plan.md", "--ask"]);
    let waiting = once(&sandbox, "the pause", |run| run["state"] == "paused");
    assert_eq!(of_steps(&waiting, "state"), ["pending", "awaiting_approval", "done"]);
    assert_eq!(waiting["steps"][0]["question"], "Which port?");
    assert!(each(&sandbox.events().into(), "type").contains(&"step.needs_answer".to_owned()));

    fleet.nodes[0].kill();
    fleet.restart_controller(&sandbox);
    assert_eq!(sandbox.json(&["status", &id])["steps"], waiting["steps"]);
    sandbox.run(&["fetch", &id]).exits(0);
    assert_eq!(sandbox.git(&["ls-tree", "--name-only", "remuda/plan"]), "README.md\nother\nplan.md");
    sandbox.run(&["answer", &id, "1", "8080"]).exits(0);
    sandbox.run(&["tell", &id, "2", "make it shorter"]).exits(0);
    sandbox.run(&["approve", &id, "2"]).exits(2).says("no checked work to sign off yet");

    fleet.restart_controller(&sandbox);
    fleet.add_node(&sandbox, "a", &["--slots", "1"]);
    sandbox.run(&["watch", &id]).exits(3).says("step 2 needs sign-off");
    assert!(sandbox.read("turns/1-2.args").contains("--resume session-1"));
    fleet.restart_controller(&sandbox);
    sandbox.run(&["approve", &id, "2"]).exits(0);
    sandbox.run(&["watch", &id]).exits(0);
    assert_eq!([delivered(&sandbox, "port"), delivered(&sandbox, "text")], ["port:\n8080", "short"]);
}

#[test]
fn a_question_and_work_that_awaits_its_sign_off_cost_nothing_more_when_the_plan_runs_again() {
    let sandbox = Sandbox::new();
    steps_that_need_a_person(&sandbox);
    let first = sandbox.run(&["run", "plan.md", "--ask", "--json"]).exits(3).json();
    std::fs::remove_dir_all(sandbox.path("turns")).unwrap();
    sandbox.write("repo/mine", "");
    sandbox.commit_all();

    let second = sandbox.run(&["run", "plan.md", "--ask", "--json"]).exits(3).json();
    assert_eq!(second["previous_run_id"], first["run_id"]);
    assert_eq!(of_steps(&second, "state"), ["pending", "awaiting_approval", "done"]);
    assert!(!sandbox.path("turns").exists());

    sandbox.run(&["answer", "last", "1", "8080"]).exits(0);
    assert!(
        !sandbox
            .run(&["approve", "last", "2"])
            .exits(0)
            .says("ready to go on")
            .stdout
            .contains("interrupted")
    );
    sandbox.run(&["watch", "last"]).exits(0);
    assert_eq!([delivered(&sandbox, "port"), delivered(&sandbox, "text")], ["port:\n8080", "long"]);
}

#[test]
fn without_ask_nobody_is_invited_to_ask_and_a_question_is_only_a_reply() {
    let sandbox = Sandbox::new();
    claude(&sandbox, &format!("reply '{ASK} Which port?'"));
    plan(&sandbox, "1. Serve it");
    sandbox.run(&["run", "plan.md"]).exits(0);
    assert!(
        sandbox.read("turns/1-1").contains("Nobody is there")
            && !sandbox.read("turns/1-1").contains("QUESTION")
    );
    sandbox.run(&["run", "plan.md", "--ask", "--fresh"]).exits(3).says("Step 1 asks:\n  Which port?");
    assert!(
        !sandbox.read("turns/1-1").contains("Nobody is there")
            && sandbox.read("turns/1-1").contains("QUESTION")
    );
}

#[test]
fn retrying_one_step_of_an_ended_run_does_not_restart_another_that_was_stopped() {
    let sandbox = Sandbox::new();
    sandbox.configure("native_fanout = false");
    claude(
        &sandbox,
        &format!("heard Danger && hold; heard better && reply ok; touch half; reply '{GIVE_UP}'"),
    );
    plan(&sandbox, "- Danger\n- Other");
    let mut run = sandbox.spawn(&["run", "plan.md", "--attempts", "1"]);
    sandbox.wait_for_lines("held", 1);
    sandbox.run(&["stop", "last", "1"]).exits(0).says("Stopping step 1 of “Plan”");
    run.wait().exits(1);

    sandbox.run(&["retry", "last", "2", "--checks-only"]).exits(2).says("has no checks");
    sandbox.run(&["retry", "last", "2", "--note", "do better"]).exits(0).says("a new run goes on");
    sandbox.run(&["logs", "last", "1"]).exits(2).says("has those of the run before");
    sandbox.run(&["watch", "last"]).exits(3).says("step 1 needs approval");
    assert_eq!(sandbox.lines("held").len(), 1);
}

#[test]
fn a_sign_off_that_would_hold_nothing_stops_the_run_before_it_starts() {
    let sandbox = Sandbox::new();
    claude(&sandbox, "reply ok");
    for steps in [
        "- Write [sign-off] `accept: true`",
        "- Write [sign-off]\n  and more",
        "- Write [signoff]",
        "- Write [Sign off] [approval]",
        "### Task 1: Write\n- [ ] it [sign-off]",
    ] {
        sandbox.write("repo/plan.md", &format!("# Plan\n\n{steps}\n"));
        sandbox.run(&["run", "plan.md"]).exits(2).says("`[sign-off]`");
    }
    assert!(!sandbox.path("turns").exists());
}
