//! Every page, wide and narrow, in light and dark. With `REMUDA_TEST_SCREENSHOTS`, a picture of each is left in
//! that folder.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::browser::{Browser, TAB};
use super::{Site, button, start};
use crate::steering::{ASK, claude, plan};
use crate::support::{Sandbox, tool};

const AGENT: &str = r#"
frame '"type":"assistant","message":{"id":"work","model":"claude-sonnet-4-5","usage":{"input_tokens":90000,"output_tokens":9000},"content":[]}'
say 'I will look at the tests first.'; call 'ls tests'; result 'test_reader.py\ntest_schema.py'; sleep 0.5
case $REMUDA_STEP_ID in
2) heard Postgres || reply 'ASK Should prices be stored in cents, or as decimals?' ;;
3) printf 'def parse(line):\n    return line.split(",")\n' >reader.py; echo 'It imports CSV.' >>README.md
   call 'pytest -q'; result 'FAILED test_quotes\n1 failed, 41 passed' true; reply 'The reader is in place, but quoted commas still fail.' ;;
4) echo 'import orders.csv' >usage.md; reply 'I described the new command in usage.md.' ;;
5) call 'cargo test --workspace'; hold ;;
esac
touch done-$REMUDA_STEP_ID; reply Done."#;

const PLAN: &str = "- Add the sample files\n- Write the schema\n\
    - Write the CSV reader `accept: sh test.sh`\n\
    - Document the import command [sign-off]\n- Speed up the importer\n- Drop the old orders table [approval]";

/// A run with a step in each state, and another that waits for its budget.
fn busy_fleet() -> (Site, String) {
    let site = Site::start_secure(|sandbox: &mut Sandbox| {
        sandbox.configure("[node]\ntranscripts = true\n[[budgets]]\nusd = 50\nperiod = 'week'");
        claude(sandbox, &AGENT.replace("ASK", ASK));
        sandbox.agent("scribe", "echo done");
        sandbox.configure("flat_usd = 0.4");
        plan(sandbox, PLAN);
        let later = "\n## Finish\n\n1. Wire it into the import command\n2. Update the changelog\n";
        let text = sandbox.read("repo/plan.md").replace("# Plan\n", "# CSV import\n\n## Parts\n") + later;
        sandbox.write("repo/plan.md", &text);
        let tests =
            "seq -f 'PASSED test_row_%g' 30; echo 'FAILED test_quotes: expected 3 fields, got 4'; false";
        sandbox.write("repo/test.sh", tests);
        sandbox.write("repo/notes.md", "# Release notes\n\n1. Draft them\n2. Shorten them\n");
        sandbox.commit_all();
    });
    let site = site.with_node("a-builder-with-a-long-name.eu-west-1.example.test");
    site.sandbox.run(&["run", "notes.md", "--provider", "scribe", "--budget", "0.75"]).exits(3);
    let run = start(&site.sandbox, &["run", "plan.md", "--ask", "--attempts", "1"]);
    (site, run)
}

#[test]
#[ignore = "needs Chromium, chromedriver and axe-core"]
fn every_page_fits_a_phone_works_by_keyboard_and_has_no_serious_violation() {
    let (site, run) = busy_fleet();
    let browser = &site.browser;
    site.open("");
    browser.wait_for_text("h1", "Sign in");
    examine(browser, "sign-in");
    site.sign_in("admin", &[]);
    browser.wait_for_text("nav .count", "5");

    for (name, page, selector, text) in [
        ("runs", "runs".to_owned(), "td", "CSV import"),
        ("run", format!("runs/{run}"), ".box.good", "sample"),
        ("failed-step", format!("runs/{run}/3"), ".line.added", "def parse"),
        ("running-step", format!("runs/{run}/5"), ".call", "cargo test"),
        ("spend", "spend".to_owned(), "[data-key=Model]", "sonnet"),
        ("fleet", "fleet".to_owned(), "td a", "Speed up"),
        ("needs", "needs".to_owned(), ".concern", "in cents"),
    ] {
        site.open(&page);
        browser.wait_for_text(selector, text);
        examine(browser, name);
        tab_through(browser, name);
    }
    browser.press("Retry");
    examine(browser, "retry");
    assert!(browser.is_in_view("dialog button.primary"));
    browser.click("dialog button[type=button]");

    site.open("fleet");
    browser.wait_for_text("td", "version");
    let (name, drain) = ("tr[data-key=a] .name", button("Drain: node a"));
    assert!(browser.is_in_view(name) && browser.is_in_view(&drain));
    site.open("spend");
    browser.click("main summary");
    browser.wait_for_text("details[open] td", "scribe $0.40");
}

/// It leaves the screen narrow.
fn examine(browser: &Browser, name: &str) {
    if browser.script("return typeof axe", json!([])) == "undefined" {
        browser.devtools(
            "Runtime.evaluate",
            json!({"expression": fs::read_to_string(tool("axe.min.js")).unwrap()}),
        );
    }
    for (width, scheme) in [(1280, "light"), (1280, "dark"), (390, "dark"), (390, "light")] {
        browser.set_screen(width, 844, scheme);
        save_picture(browser, &format!("{name}-{width}-{scheme}"));
        let violations = "return axe.run({ resultTypes: ['violations'], preload: false }).then(({ violations }) => violations
            .filter(({ impact }) => impact === 'serious' || impact === 'critical')
            .map(({ id, nodes }) => [id, nodes.map((node) => node.html)]))";
        assert_eq!(browser.script(violations, json!([])), json!([]), "{name} at {width} in {scheme}");
        // Nothing scrolls sideways, and no title is squeezed to a few letters a line.
        let misfits = "const { scrollWidth, clientWidth } = document.documentElement;
            const isSqueezed = (title) => title.getClientRects().length > 1 && title.getBoundingClientRect().width < 150;
            return [scrollWidth - clientWidth, [...document.querySelectorAll('.name')].filter(isSqueezed).length]";
        assert_eq!(browser.script(misfits, json!([])), json!([0, 0]), "{name} at {width}");
    }
}

/// Tab must reach every control, and each must then be in view.
fn tab_through(browser: &Browser, name: &str) {
    let begin = "scrollTo(0, 0); document.querySelector('main').focus();
        const controls = document.querySelectorAll('main :is(a, button, input, select, summary):not(svg *)');
        window.unreached = new Set([...controls].filter((control) => control.checkVisibility()));
        return unreached.size";
    let count = browser.script(begin, json!([])).as_u64().unwrap();
    let arrive = "const { top, bottom } = document.activeElement.getBoundingClientRect();
        if (top < innerHeight && bottom > document.querySelector('header').offsetHeight) unreached.delete(document.activeElement);
        return [...unreached].filter((control) => control.isConnected).map((control) => control.outerHTML)";
    let mut unreached = json!([]);
    for _ in 0..2 * count + 5 {
        browser.key(TAB);
        unreached = browser.script(arrive, json!([]));
        if unreached == json!([]) {
            break;
        }
    }
    assert_eq!(unreached, json!([]), "{name}");
}

fn save_picture(browser: &Browser, name: &str) {
    let Some(folder) = std::env::var_os("REMUDA_TEST_SCREENSHOTS") else { return };
    let size = browser.devtools("Page.getLayoutMetrics", json!({}))["cssContentSize"].take();
    let clip = json!({"x": 0, "y": 0, "width": size["width"], "height": size["height"], "scale": 1});
    let picture =
        browser.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
    let bytes = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
    fs::write(Path::new(&folder).join(format!("{name}.png")), bytes).unwrap();
}
