//! Finding a run among many, and a step in a long run.

use serde_json::json;

use super::browser::{ENTER, TAB};
use super::{JSON, Site, call, start, submit};

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn runs_are_searched_filtered_and_paged_in_the_address_and_back_returns_to_the_place() {
    let site = Site::start(|sandbox| sandbox.agent("agent", "! grep -q Needle && echo done"));
    let (browser, sandbox) = (&site.browser, &site.sandbox);
    let step = |title: &str, project| {
        start(sandbox, &["step", title, "--provider", "agent", "--project", project, "--attempts", "1"])
    };
    let needle = step("Find the Needle", "red");
    (1..120).for_each(|number| drop(step(&format!("hay {number}"), "blue")));
    let first_title = |title: &str| {
        browser.wait_until(&format!("document.querySelector('td a')?.textContent === {title:?}"))
    };

    site.open("runs");
    for (link, title) in [("Older", "hay 69"), ("Older", "hay 19"), ("Newer", "hay 69")] {
        browser.click(&format!(".pager [data-key={link}]"));
        first_title(title);
    }
    browser.script("scrollTo(0, 1500); document.querySelectorAll('td a')[30].click()", json!([]));
    browser.wait_for_text("h1", "hay 39");
    browser.back();
    first_title("hay 69");
    browser.wait_until("scrollY === 1500");

    browser.fill("[name=q]", &format!("needle FIND{ENTER}"));
    first_title("Find the Needle");
    browser.wait_until("location.hash === '#/runs?q=needle+FIND' && document.activeElement.name === 'q'");
    browser.click("option[value=blue]");
    browser.wait_for_text("main", "No run matches");
    browser.back();
    browser.wait_until("document.querySelector('[name=project]').value === ''");

    for query in ["state=failed", "project=red", &format!("q={needle}")] {
        site.open(&format!("runs?{query}"));
        browser.script("location.reload()", json!([]));
        first_title("Find the Needle");
        assert_eq!(browser.texts("td a").len(), 1);
    }
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_long_run_opens_on_what_needs_a_person_which_a_few_tabs_reach() {
    let site = Site::start(|sandbox| sandbox.agent("agent", "echo done"));
    let browser = &site.browser;
    let plan =
        format!("# Long\n\n{}1. Publish [approval]\n{}", "1. before\n".repeat(39), "1. after\n".repeat(20));
    let run = submit(&site.sandbox, &plan, &[]);
    site.sandbox.run(&["watch", &run]).exits(3);
    site.open(&format!("runs/{run}"));
    browser.wait_for_text(".box.warn", "Publish");
    assert!(browser.is_in_view(".box.warn"));
    assert_eq!(browser.actions(), ["Cancel run", "Approve", "Tell", "Skip"], "Resume would do nothing");

    let is_on_approve =
        || browser.script("return document.activeElement.dataset.call", json!([])) == "ApproveStep";
    let tabs = (1..100).find(|_| {
        browser.key(TAB);
        is_on_approve()
    });
    assert!(tabs.unwrap() <= 10, "{tabs:?}");

    browser.click(".box.warn");
    browser.wait_for_text("h1", "Publish");
    assert!(browser.is_in_view("h1"));
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn every_step_of_a_very_long_run_and_its_whole_text_can_be_reached_and_only_changes_are_sent() {
    let site = Site::start(|sandbox| sandbox.agent("agent", "echo done"));
    let browser = &site.browser;
    let long_title = format!("Delete {}but only in staging", "many things, ".repeat(60));
    let plan: String = (1..1200).map(|number| format!("1. step {number}\n")).collect();
    let run = submit(
        &site.sandbox,
        &format!("# Long\n\n1. {long_title} [approval]\n1. Stop here [approval]\n{plan}"),
        &[],
    );
    let count_steps = "window.stepsSent = 0; const parse = JSON.parse;
        JSON.parse = (text) => { const message = parse(text); stepsSent += message?.steps?.length ?? 0; return message }";
    browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": count_steps}));

    site.open(&format!("runs/{run}?page=12"));
    browser.click(".pager [data-key=Next]");
    browser.wait_for_text("td a", "step 1199");
    browser.fill("[name=q]", &format!("step 777{ENTER}"));
    browser.wait_until("document.querySelectorAll('td a').length === 1");

    browser.press("Approve: step 0.0,");
    browser.wait_for_text("dialog .passage", &long_title);
    browser.confirm();
    browser.wait_for_text(".concern", "Stop here");
    browser.click(".concern h3 a");
    browser.wait_for_text("h1", "Stop here");
    let sent = browser.script("return stepsSent", json!([])).as_u64().unwrap();
    assert!((1202..1220).contains(&sent), "{sent} steps were sent");

    site.open(&format!("runs/{run}/0.0"));
    browser.wait_for_text(".passage", &long_title);
    assert_eq!(call(&site.http, "GetGraph", &[JSON], &json!({"runId": run})).json()["boxes"], json!([]));
}
