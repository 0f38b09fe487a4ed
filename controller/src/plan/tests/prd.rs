use super::*;

pub(super) const PLAN: &str = r#"{
  "project": "Bell tower",
  "description": "Ring on time.",
  "userStories": [
    {"id": "US-3", "title": "Chime", "priority": 10, "passes": false, "notes": "Mind the owls."},
    {"id": "US-1", "title": "Hang the bell", "priority": 1, "passes": true},
    {"id": "US-2", "title": "Wind the clock", "description": "As a warden, I want the time.",
     "acceptanceCriteria": ["It ticks", "`accept: make tick`"], "priority": 2, "passes": false}
  ]
}
"#;

#[test]
fn stories_run_by_priority_with_their_criteria() {
    let plan = plan(PLAN);
    assert_eq!((plan.title.as_str(), plan.context.as_str()), ("Bell tower", "Ring on time."));
    assert_eq!(ids(&plan), ["US-1", "US-2", "US-3"]);
    assert_eq!(each(&plan, |step| (step.line, step.done)), [(6, true), (7, false), (5, false)]);
    assert!(plan.steps[1].text.contains("I want the time.\n\nAcceptance criteria:\n- It ticks"));
    assert_eq!(commands(&plan.steps[1]), ["make tick"]);
    assert!(plan.steps[2].text.contains("Mind the owls."));
    assert_eq!(marked(PLAN, &plan, 1), PLAN.replace("2, \"passes\": false", "2, \"passes\": true"));
}

#[test]
fn notes_priorities_and_passing_keep_a_fingerprint() {
    let edited = PLAN.replace("the owls", "the bats").replace("10,", "11,").replace("false", "true");
    let prints = |text: &str| each(&plan(text), |step| step.fingerprint.clone());
    assert_eq!(prints(&edited), prints(PLAN));
}

#[test]
fn stories_with_no_priority_go_last_and_repeated_ids_give_way_to_positions() {
    let text = r#"{"user_stories": [{"id": 1, "title": "a"}, {"id": 1, "title": "b", "Priority": "2"}]}"#;
    let plan = plan(text);
    assert_eq!((titles(&plan), ids(&plan)), (vec!["b", "a"], vec!["1", "2"]));
    assert_warns(&plan, 1, "no `priority`");
    assert_eq!(each(&super::plan(&marked(text, &plan, 0)), |step| step.done), [true, false]);
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_fix() {
    assert_refused(&PLAN.replace("true}", "true,}"), 6, "trailing comma");
    assert_refused(&PLAN.replace("true", "\"yes\""), 6, "true or false");
    assert_refused(&PLAN.replace("10", "\"soon\""), 5, "write a number");
    assert_refused(&PLAN.replace("\"title\": \"Chime\",", ""), 5, "no `title`");
    assert_refused("{\"userStories\": [\n7]}", 2, "not an object");
    for text in ["{}", "{\"userStories\": []}", "{\"userStories\": 1}"] {
        assert!(try_bytes(text.as_bytes()).unwrap_err().message.contains("`userStories`"));
    }
}

#[test]
fn a_story_waits_for_those_that_it_depends_on_whatever_its_priority() {
    let text = r#"{"userStories": [
        {"id": "ring", "title": "a", "priority": "critical", "dependsOn": ["rope", "gone"]},
        {"id": "paint", "title": "b", "priority": "low"},
        {"id": "rope", "title": "c", "priority": "Medium", "depends_on": 7},
        {"id": 7, "title": "d", "priority": "medium"}]}"#;
    let plan = plan(text);
    assert_eq!(ids(&plan), ["7", "rope", "ring", "paint"]);
    assert_warns(&plan, 2, "depends on `gone`");
    assert_refused(&text.replace("\"depends_on\": 7", "\"blockedBy\": [\"ring\"]"), 2, "cycle");
}

#[test]
fn a_bare_list_is_read_and_written_back_under_its_own_key() {
    let text =
        r#"[{"description": "Oil it", "complete": true}, {"description": "Ring it", "complete": false}]"#;
    let plan = plan(text);
    assert_eq!(each(&plan, |step| (step.title.as_str(), step.done)), [("Oil it", true), ("Ring it", false)]);
    assert_eq!(marked(text, &plan, 1), text.replace("false", "true"));
}

#[test]
fn a_status_counts_only_where_a_story_has_no_flag() {
    let text = r#"{"tasks": [{"name": "a", "status": "Done"}, {"name": "b", "status": "open"},
        {"name": "c", "status": "done", "passes": false}]}"#;
    let done = |text: &str| each(&plan(text), |step| step.done);
    assert_eq!(done(text), [true, false, false]);
    assert_eq!(done(&marked(text, &plan(text), 1)), [true, true, false]);
}

#[test]
fn the_fix_for_a_file_that_is_no_json_suits_the_file() {
    assert!(try_with("# Bells\n- ring\n", &as_format("prd")).unwrap_err().message.contains("--format"));
    assert!(try_at("prd.json", "\n").unwrap_err().message.contains("`userStories`"));
}

#[test]
fn a_story_whose_status_calls_it_off_is_skipped_and_never_marked() {
    let plan = plan(r#"[{"name": "a", "status": "Cancelled"}, {"name": "b", "status": "passed"}]"#);
    let states = each(&plan, |step| (step.skipped, step.done, step.tick.is_some()));
    assert_eq!(states, [(true, false, false), (false, true, false)]);
}

#[test]
fn the_check_of_every_criterion_is_run() {
    let story =
        r#"{"title": "A", "passes": false, "acceptanceCriteria": ["`accept: one`", "`accept: two`"]}"#;
    assert_eq!(each(&plan(&format!("[{story}]")), commands), [["one", "two"]]);
}
