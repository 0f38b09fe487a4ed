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
    assert_refused(&PLAN.replace("10", "\"high\""), 5, "write a number");
    assert_refused(&PLAN.replace("\"title\": \"Chime\",", ""), 5, "no `title`");
    assert_refused("{\"userStories\": [\n7]}", 2, "not an object");
    for text in ["{}", "{\"userStories\": []}", "{\"userStories\": 1}"] {
        assert!(try_bytes(text.as_bytes()).unwrap_err().message.contains("`userStories`"));
    }
}
