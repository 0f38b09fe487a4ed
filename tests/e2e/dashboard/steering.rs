//! A step's page and its actions, for a submitter and for a viewer.

use serde_json::{Value, json};

use super::browser::Browser;
use super::{Site, start, status};
use crate::steering::{ASK, GIVE_UP, claude, plan};
use crate::support::{Sandbox, of_steps};

const MARKUP: &str = "<img src=x onerror=window.ran=1><script>window.ran=1</script>";

impl Browser {
    /// Makes a call as the page would, with no button, and gives the message that it is refused with.
    pub(super) fn refusal_of(&self, method: &str, request: Value) -> String {
        let script = "return import('./api.js').then((api) => api.command(...arguments))
            .then(() => 'it was not refused', (error) => error.message)";
        self.script(script, json!([method, request])).as_str().unwrap().to_owned()
    }

    fn send_message(&self, button: &str, text: &str) {
        self.press(button);
        self.fill("dialog textarea", text);
        self.confirm();
    }
}

/// Step 1 holds until it is told of blue, step 2 asks, and step 3 is to be signed off.
fn three_steps(sandbox: &Sandbox) {
    sandbox.configure("[node]\ntranscripts = true");
    let script = format!(
        "case $REMUDA_STEP_ID in
        1) heard blue && {{ echo blue >colour; reply ok; }}; echo SECRET >colour; call 'paint SECRET'; hold ;;
        2) heard 8080 && {{ echo 8080 >port; reply ok; }}; reply '{ASK} Which SECRET port?' ;;
        3) if heard shorter; then echo short; else echo long; fi >text; reply 'I wrote the SECRET.' ;;
        esac"
    );
    claude(sandbox, &script);
    plan(sandbox, "- Paint\n- Serve\n- Write [sign-off]");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_submitter_stops_retries_tells_answers_and_signs_off_and_a_viewer_can_do_and_read_none_of_it() {
    let site = Site::start_secure(|sandbox| three_steps(sandbox));
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let run = start(sandbox, &["run", "plan.md", "--ask"]);
    site.open("needs");
    site.sign_in("viewer", &[]);
    browser.wait_for_text("nav .count", "2");
    for (page, text) in [
        ("needs".to_owned(), "sign-off"),
        (format!("runs/{run}"), "question"),
        (format!("runs/{run}/1"), "A viewer"),
        (format!("runs/{run}/3"), "awaiting sign-off"),
    ] {
        site.open(&page);
        browser.wait_for_text("main", text);
        assert!(browser.actions().is_empty() && !browser.text("main").contains("SECRET"), "{page}");
    }
    let step = |id: &str| json!({"runId": run, "stepId": id});
    let words = |id: &str| json!({"runId": run, "stepId": id, "text": "hello"});
    let attempt = json!({"attemptId": status(sandbox, &run)["steps"][0]["attempts"][0]["id"]});
    for (method, request) in [
        ("StopStep", step("1")),
        ("TellStep", words("1")),
        ("RetryStep", step("1")),
        ("AnswerStep", words("2")),
        ("ApproveStep", step("3")),
        ("SkipStep", step("3")),
        ("ReadDiff", step("3")),
        ("ReadActivity", attempt),
    ] {
        assert!(browser.refusal_of(method, request).contains("needs the `submitter` role"), "{method}");
    }
    assert!(
        !browser
            .script(
                "return import('./api.js').then((api) => api.call('GetStep', arguments[0]))",
                json!([step("3")])
            )
            .to_string()
            .contains("SECRET")
    );

    site.sign_in("submitter", &[]);
    browser.wait_for_text(".line.added", "+long");
    browser.wait_for_text(".passage", "I wrote the SECRET.");
    browser.send_message("Send back", "make it shorter");
    browser.wait_for_text(".line.added", "+short");
    browser.wait_for_text(".speech", "make it shorter");
    browser.press("Sign off");
    browser.wait_for_text("dialog", "It changed 1 file: text.");
    browser.confirm();

    site.open("needs");
    browser.wait_for_text(".concern .passage", "Which SECRET port?");
    browser.send_message("Answer", "8080");

    site.open(&format!("runs/{run}/1"));
    browser.wait_for_text(".call", "Bash paint SECRET running");
    browser.wait_for_text(".line.added", "+SECRET");
    browser.press("Stop");
    browser.confirm();
    browser.wait_for_text(".reason", "It was stopped by a-submitter");
    // By now the run may have ended, in which case the page moves on to the linked one.
    browser.press("Retry");
    browser.fill("dialog textarea", "be quick");
    browser.fill("dialog [name=model]", "a b");
    browser.click("dialog button.primary");
    browser.wait_for_text("dialog [role=alert]", "odel");
    browser.fill("dialog [name=model]", "opus");
    browser.confirm();
    sandbox.wait_for_lines("held", 2);
    let retried = sandbox.json(&["status", "last"])["run_id"].as_str().unwrap().to_owned();
    site.open(&format!("runs/{retried}/1"));
    browser.wait_for_text(".attempt", "claude opus");
    browser.wait_for_text(".speech", "be quick");
    browser.send_message("Tell", "use blue");

    sandbox.run(&["watch", "last"]).exits(0);
    assert_eq!(
        sandbox.git(&["show", "remuda/plan:colour", "remuda/plan:port", "remuda/plan:text"]),
        "blue\n8080\nshort"
    );
    assert_eq!(site.events_of("step.approved")[0]["actor"], "a-submitter");
    sandbox.run(&["token", "revoke", "a-submitter"]).exits(0);
    browser.wait_for_text("form [role=alert]", "revoked");
    browser.fill("#token", "a-wrong-token");
    browser.click("form button");
    browser.wait_for_text("form [role=alert]", "not one of this controller's");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_failed_check_opens_at_its_end_and_a_retried_run_links_to_the_next_and_offers_nothing_more() {
    let site = Site::start(|sandbox| {
        claude(sandbox, "echo >>$SANDBOX/paid; echo work >work; reply ok");
        plan(sandbox, "1. Mend `accept: seq 400; cat $SANDBOX/mended`");
    });
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let failed = start(sandbox, &["run", "plan.md", "--attempts", "1"]);
    site.open("needs");
    browser.wait_for_text(".concern", "a check failed");
    sandbox.run(&["watch", &failed]).exits(1);
    browser.wait_until("document.title.startsWith('(1) ')");
    browser.click(".concern h3 a");
    browser.wait_for_text(".output", "No such file");
    let shows_its_end =
        "const box = document.querySelector('.output'), text = box.firstChild.getBoundingClientRect();
        return text.height > 2 * box.clientHeight && text.bottom <= box.getBoundingClientRect().bottom";
    assert_eq!(browser.script(shows_its_end, json!([])), true);
    let page = browser.text("main");
    assert!(page.contains("advice with Retry") && !page.contains("remuda re"), "{page}");

    sandbox.write("mended", "");
    browser.press("Retry");
    browser.click("dialog [name=checksOnly]");
    browser.confirm();
    browser.wait_for_text(".heading .badge", "succeeded");
    assert_eq!(sandbox.lines("paid").len(), 1);

    browser.click(&format!(".heading a[href='#/runs/{failed}']"));
    browser.wait_for_text(".heading a", "goes on in");
    assert_eq!(browser.actions(), [""; 0]);
    browser.click("td a");
    browser.wait_for_text(".heading a", "its run goes on in");
    assert_eq!(browser.actions(), [""; 0]);
    site.open("needs");
    browser.wait_for_text("main", "Nothing needs you");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn every_failure_of_an_ended_run_is_counted_and_a_step_done_in_the_run_before_shows_its_changes() {
    let site = Site::start(|sandbox| {
        claude(sandbox, "heard Write && echo kept >kept; reply ok");
        plan(sandbox, "- Write\n- Mend `accept: false`\n- Tune `accept: false`");
    });
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let failed = start(sandbox, &["run", "plan.md", "--attempts", "1"]);
    sandbox.run(&["watch", &failed]).exits(1);
    site.open("needs");
    browser.wait_for_text(".concern", "Another step of the run failed too");

    let next = sandbox.json(&["skip", &failed, "2"])["run_id"].as_str().unwrap().to_owned();
    site.open(&format!("runs/{next}/1"));
    browser.wait_for_text(".line.added", "kept");
    browser.wait_for_text(&format!(".empty a[href='#/runs/{failed}']"), "the run before");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_run_that_no_node_takes_says_so_and_a_silent_nodes_changes_are_not_called_none() {
    let mut site = Site::start(|sandbox| {
        claude(sandbox, "echo draft >draft; echo >$SANDBOX/held; sleep 999");
        plan(sandbox, "- Write");
    });
    site.sandbox.run(&["nodes", "drain", "a"]).exits(0);
    let run = start(&site.sandbox, &["run", "plan.md", "--meta", "ticket=ABC-77"]);
    site.open("runs?q=ticket%3Dabc-77");
    site.browser.click("td a");
    site.browser.wait_for_text(".reason", "waits for a node");

    site.sandbox.run(&["nodes", "resume", "a"]).exits(0);
    site.browser.wait_until_gone(".reason");
    site.sandbox.wait_for_lines("held", 1);
    site.fleet.nodes[0].kill();
    site.open(&format!("runs/{run}/1"));
    site.browser.wait_for_text(".reason", "Its node is not answering");
    let diff = site.sandbox.run(&["diff", &run]).exits(0).says("is not answering");
    assert!(!diff.stderr.contains("Nothing has changed"), "{diff:?}");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn markup_in_a_plan_an_agents_words_a_check_or_a_diff_stays_text() {
    let site = Site::start(|sandbox| {
        sandbox.configure("[node]\ntranscripts = true");
        sandbox.write("markup", &format!("\x1b[31m{MARKUP}\u{202e}\n"));
        let script = format!(
            "heard Ask && reply '{ASK} {MARKUP}'; heard Quit && reply '{MARKUP} {GIVE_UP}'
            call '{MARKUP}'; result '{MARKUP}' true; cp $SANDBOX/markup '<img src=x onerror=window.ran=1>'; reply '{MARKUP}'"
        );
        claude(sandbox, &script);
        plan(sandbox, &format!("- Try `{MARKUP}` `accept: cat $SANDBOX/markup; false`\n- Ask\n- Quit"));
    });
    let browser = &site.browser;
    let run = start(&site.sandbox, &["run", "plan.md", "--ask", "--attempts", "1"]);
    site.sandbox.run(&["watch", &run]).exits(3);
    assert_eq!(of_steps(&status(&site.sandbox, &run), "state"), ["failed", "pending", "failed"]);

    let pages: [(&str, &[&str]); 3] = [
        ("", &[".concern h3", ".concern .passage", ".concern .output", "td a", ".box title", ".bar title"]),
        ("/1", &["h1", ".passage", ".output", ".speech", ".call summary", ".call pre", ".line.added"]),
        ("/2", &[".passage"]),
    ];
    for (page, selectors) in pages {
        site.open(&format!("runs/{run}{page}"));
        selectors.iter().for_each(|selector| browser.wait_for_text(selector, MARKUP));
        if page == "/1" {
            browser.wait_for_text(".file summary", "<img src=x");
            browser.wait_for_text(".line.added", &format!("+⟨U+001B⟩[31m{MARKUP}⟨U+202E⟩"));
        }
        assert_eq!(browser.texts("main img, main script"), [""; 0]);
    }
    browser.press("Answer");
    browser.wait_for_text("dialog", MARKUP);
    assert_eq!(
        browser.script("return [window.ran, document.querySelector('dialog img')]", json!([])),
        json!([null, null])
    );
}
