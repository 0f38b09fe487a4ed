//! The dashboard in a real browser, and the guards of its port.

mod browser;

use serde_json::{Value, json};

use self::browser::Browser;
use crate::support::{
    Fleet, Postgres, Process, Sandbox, in_namespaces, loopback_address, of_steps, tool, wait_for, wait_until,
};
use crate::web::{self, Reply, Server};

const MARKUP: &str = r#"<img src=x onerror="document.title='ran'"><script>document.title='ran'</script>"#;
const JSON: (&str, &str) = ("content-type", "application/json");

fn call(http: &str, method: &str, headers: &[(&str, &str)], request: &Value) -> Reply {
    web::request("POST", &format!("http://{http}/api/{method}"), headers, &request.to_string()).unwrap()
}

fn token(sandbox: &Sandbox, name: &str, arguments: &[&str]) -> String {
    sandbox.json(&[&["token", "create", name], arguments].concat())["token"].as_str().unwrap().to_owned()
}

fn submit(sandbox: &Sandbox, plan: &str, arguments: &[&str]) -> String {
    sandbox.write("repo/plan.md", plan);
    let run = ["run", "plan.md", "--provider", "agent", "--repo", "none", "--fresh", "--detach"];
    sandbox.json(&[&run, arguments].concat())["run_id"].as_str().unwrap().to_owned()
}

/// A run whose one step awaits approval, and the request that would give it.
fn awaiting_approval(sandbox: &Sandbox) -> (String, Value) {
    let run = submit(sandbox, "# Release\n\n- publish [approval]\n", &[]);
    (run.clone(), json!({"runId": run, "stepId": of_steps(&status(sandbox, &run), "id")[0]}))
}

fn status(sandbox: &Sandbox, run: &str) -> Value {
    sandbox.run(&["--json", "status", run]).json()
}

fn sign_in(browser: &Browser, token: &str) {
    browser.fill("#token", token);
    browser.click("form button");
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn a_run_is_followed_live_and_approved_by_a_submitter_but_not_by_a_viewer() {
    let (mut sandbox, http) = (Sandbox::new(), loopback_address());
    sandbox.write("markup", MARKUP);
    sandbox.agent("agent", "until test -e $SANDBOX/go; do sleep 0.05; done; cat $SANDBOX/markup");
    let mut fleet = Fleet::start_secure(&mut sandbox, &["--http", &http]);
    fleet.add_node(&sandbox, "a", &[]);
    let [viewer, submitter] = ["viewer", "submitter"].map(|role| token(&sandbox, role, &["--role", role]));
    let browser = Browser::start(&sandbox);

    browser.open(&format!("http://{http}/"));
    sign_in(&browser, "a-wrong-token");
    browser.wait_for_text("form", "not one of this controller's");
    sign_in(&browser, &viewer);
    browser.wait_for_text("main", "No runs yet");
    // With the page's polling stopped, only the stream of events can bring what follows.
    let stop_polling = "const wait = setTimeout;
        window.setTimeout = (wake, ms) => [1000, 10000, 30000].includes(ms) || wait(wake, ms);
        window.neverReloaded = true";
    browser.script(stop_polling, json!([]));

    let run =
        submit(&sandbox, &format!("# Ship `{MARKUP}`\n\n1. build `{MARKUP}`\n2. publish [approval]\n"), &[]);
    browser.click("table a.name");
    browser.wait_for_text(".box.active", "build");
    browser.wait_for_text(".timeline .node", "a");
    sandbox.write("go", "");
    browser.wait_for_text(".box.good", "build");
    browser.wait_for_text(".box.warn", "awaiting approval");

    // The viewer gets no button and no output, and is refused when it calls without one.
    assert_eq!(browser.texts("main button"), [""; 0]);
    let steps = of_steps(&status(&sandbox, &run), "id");
    let approve = "return import('./api.js').then((api) => api.call('ApproveStep', arguments[0]))
        .catch((error) => error.status)";
    assert_eq!(browser.script(approve, json!([{"runId": run, "stepId": steps[1]}])), 403);
    browser.click(".box.good");
    browser.wait_for_text(".attempt", "on a");
    assert_eq!(browser.texts("pre"), [""; 0]);

    browser.click("#bar button");
    sign_in(&browser, &submitter);
    for selector in ["pre", "h1", "p.title", "td a", ".box title", ".bar title"] {
        browser.wait_for_text(selector, MARKUP);
    }
    assert_eq!(browser.texts("main img, main script"), [""; 0]);
    assert_eq!(of_steps(&status(&sandbox, &run), "state"), ["done", "awaiting_approval"]);

    browser.click(".box.warn");
    browser.click("[data-call=ApproveStep]");
    browser.wait_for_text(".heading .badge", "succeeded");
    let approval = sandbox.events().into_iter().find(|event| event["type"] == "step.approved").unwrap();
    assert_eq!(approval["actor"], "submitter");
    assert_eq!(browser.script("return window.neverReloaded", json!([])), true);

    sandbox.run(&["token", "revoke", "submitter"]).exits(0);
    browser.wait_for_text("form", "revoked");
    assert_eq!(browser.errors(), [Value::Null; 0]);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn failures_spend_and_parked_accounts_are_shown_and_runs_can_be_retried_and_cancelled() {
    let (mut sandbox, http) = (Sandbox::new(), loopback_address());
    sandbox.agent("agent", "echo done");
    sandbox.configure("flat_usd = 1.5\n[[budgets]]\nprovider = \"agent\"\nusd = 20\nperiod = \"week\"");
    let limited =
        sandbox.script("limited", r#"echo '{"type": "result", "is_error": true, "api_error_status": 429}'"#);
    sandbox.configure(&format!("[bindings.limited]\ntype = \"stream-json\"\nbinary = {limited:?}"));
    let mut fleet = Fleet::start(&mut sandbox, &["--http", &http]);
    fleet.add_node(&sandbox, "a", &["--label", "zone=west"]);
    let browser = Browser::start(&sandbox);
    let open = |page: &str| browser.open(&format!("http://{http}/#/{page}"));

    let failed = submit(
        &sandbox,
        &sandbox.expand("# Fix\n\n- mend `accept: cat $SANDBOX/mended`\n"),
        &["--attempts", "1"],
    );
    open(&format!("runs/{failed}"));
    browser.wait_for_text(".heading .badge", "failed");
    browser.wait_for_text(".attempt pre", "No such file");
    let remedy = call(&http, "ListSteps", &[JSON], &json!({"runId": failed})).json()["steps"][0]["attempts"]
        [0]["failure"]["hint"]
        .take();
    browser.wait_for_text(".attempt .failure", &remedy.as_str().unwrap()[1..].replace('`', ""));
    sandbox.write("mended", "");
    browser.click("[data-call=RetryStep]");
    browser.wait_for_text(".heading .badge", "succeeded");
    browser.wait_for_text(".heading", &format!("goes on from {failed}"));

    open("spend");
    browser.wait_for_text("td", "$3.00 of $20.00");
    browser.wait_for_text(".chart rect title", "agent · $3.00");
    browser.wait_for_text(".history rect title", "$3.00");

    let parked = sandbox.json(&["step", "hello", "--provider", "limited", "--detach"])["run_id"]
        .as_str()
        .unwrap()
        .to_owned();
    open("fleet");
    browser.wait_for_text(".badge", "parked");
    browser.wait_for_text(".chip", "zone=west");
    browser.click("[data-call=DrainNode]");
    browser.wait_for_text(".badge", "draining");

    open(&format!("runs/{parked}"));
    browser.click("[data-call=CancelRun]");
    browser.confirm();
    browser.wait_for_text(".heading .badge", "canceled");

    fleet.controller.kill();
    open("");
    browser.wait_for_text("#bar", "reconnecting");
    fleet.restart_controller(&sandbox);
    browser.wait_for_text("#bar", "live");
    open("runs/missing");
    browser.wait_for_text("main", "There is no run");
    assert_eq!(browser.errors(), [Value::Null; 0]);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn another_site_cannot_act_even_on_a_controller_with_no_tokens() {
    let (mut sandbox, http, other) = (Sandbox::new(), loopback_address(), loopback_address());
    sandbox.agent("agent", "echo done");
    let mut fleet = Fleet::start(&mut sandbox, &["--http", &http]);
    fleet.add_node(&sandbox, "a", &[]);
    let (run, approval) = awaiting_approval(&sandbox);
    let _other_site = Server::start(&other, |_, _| Some(200));
    let browser = Browser::start(&sandbox);
    let approve = |mode: &str| {
        let script = "const [url, body, mode] = arguments, headers = {'content-type': 'application/json'};
            return fetch(url, {method: 'POST', headers, body, mode})
                .then((reply) => reply.status, () => 'refused')";
        browser.script(script, json!([format!("http://{http}/api/ApproveStep"), approval.to_string(), mode]))
    };

    browser.open(&format!("http://{other}/"));
    assert_eq!([approve("cors"), approve("no-cors")], ["refused", "refused"]);
    assert_eq!(of_steps(&status(&sandbox, &run), "state"), ["awaiting_approval"]);

    browser.open(&format!("http://{http}/"));
    assert_eq!(approve("cors"), 200);
    sandbox.run(&["watch", &run]).exits(0);
}

#[test]
fn the_port_refuses_other_origins_other_hosts_and_bad_requests() {
    let (mut sandbox, http) = (Sandbox::new(), loopback_address());
    let _fleet = Fleet::start(&mut sandbox, &["--http", &http]);
    let list = |headers: &[(&str, &str)], request: Value| call(&http, "ListRuns", headers, &request).status;

    wait_until("the dashboard", || list(&[JSON, ("origin", &format!("http://{http}"))], json!({})) == 200);
    assert_eq!(list(&[JSON, ("origin", "http://other.test")], json!({})), 403);
    assert_eq!(list(&[JSON, ("sec-fetch-site", "cross-site")], json!({})), 403);
    assert_eq!(list(&[JSON, ("host", "rebound.test"), ("origin", "http://rebound.test")], json!({})), 403);
    assert_eq!(list(&[("content-type", "text/plain")], json!({})), 400);
    for request in
        [json!({"misspelt": 1}), json!({"pageSize": -1}), json!([]), json!({"project": "x".repeat(20_000)})]
    {
        assert_eq!(list(&[JSON], request), 400);
    }
    assert_eq!(call(&http, "SubmitRun", &[JSON], &json!({"step": {"prompt": "hello"}})).status, 404);
    let page = web::get(&format!("http://{http}/")).unwrap();
    assert!(page.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    assert_eq!(web::get(&format!("http://{http}/missing.js")).unwrap().status, 404);
}

#[test]
#[ignore = "needs Chromium and chromedriver"]
fn the_demo_s_dashboard_opens_only_with_the_link_that_it_printed() {
    let (sandbox, http) = (Sandbox::new(), loopback_address());
    let mut demo = sandbox.spawn(&["demo", "--http", &http]);
    let link = wait_for("the link", || {
        demo.stderr().split_whitespace().find(|word| word.contains(&http)).map(str::to_owned)
    });
    for headers in [&[JSON][..], &[JSON, ("authorization", "Bearer a-guess")]] {
        assert_eq!(call(&http, "ListRuns", headers, &json!({})).status, 401);
    }

    let browser = Browser::start(&sandbox);
    browser.open(&link);
    browser.wait_for_text("td .badge", "succeeded");
    assert_eq!(browser.script("return location.hash", json!([])), "#/");
    wait_until("the demo's end", || demo.stderr().contains("until Ctrl-C"));
    demo.signal(nix::sys::signal::Signal::SIGINT);
    demo.wait().exits(0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_standby_forwards_calls_with_the_caller_s_own_rights() {
    let (mut sandbox, postgres) = (Sandbox::new(), Postgres::start(&[]));
    sandbox.agent("agent", "echo done");
    let mut leader =
        Fleet::start_secure(&mut sandbox, &["--database", &postgres.url, "--http", &loopback_address()]);
    leader.add_node(&sandbox, "a", &[]);
    let http = loopback_address();
    let _standby = sandbox.spawn(&[
        "controller",
        "--listen",
        &loopback_address(),
        "--database",
        &postgres.url,
        "--http",
        &http,
    ]);
    wait_until("the standby", || {
        web::get(&format!("http://{http}/readyz")).is_some_and(|reply| reply.body == "standby\n")
    });
    let (run, approval) = awaiting_approval(&sandbox);
    let approve_as = |name: &str, arguments: &[&str]| {
        let header = format!("Bearer {}", token(&sandbox, name, arguments));
        call(&http, "ApproveStep", &[JSON, ("authorization", &header)], &approval).status
    };

    assert_eq!(call(&http, "ApproveStep", &[JSON], &approval).status, 401);
    assert_eq!(approve_as("viewer", &["--role", "viewer"]), 403);
    assert_eq!(approve_as("stranger", &["--role", "submitter", "--projects", "another"]), 404);
    assert_eq!(approve_as("submitter", &["--role", "submitter"]), 200);
    sandbox.run(&["watch", &run]).exits(0);
    let reader = format!("Bearer {}", token(&sandbox, "reader", &["--role", "viewer"]));
    let log = call(&http, "StreamEvents", &[JSON, ("authorization", &reader)], &json!({})).body;
    let last: Value = serde_json::from_str(log.lines().last().unwrap()).unwrap();
    assert_eq!(last["event"]["type"], "agent.completed");
}

#[test]
#[ignore = "needs root and openssl"]
fn where_client_certificates_are_required_the_dashboard_answers_only_on_loopback() {
    if !in_namespaces() {
        return;
    }
    let mut sandbox = Sandbox::new();
    let run = |program: &str, arguments: &str| {
        Process::spawn(sandbox.command(tool(program)).args(arguments.split(' '))).wait().exits(0)
    };
    run("ip", "address add 192.0.2.1/32 dev lo");
    run("openssl", "req -x509 -newkey ed25519 -nodes -subj /CN=clients -keyout ca.key -out ca.crt");
    let fleet = Fleet::start_secure(&mut sandbox, &["--client-ca", "ca.crt", "--http", "0.0.0.0:7421"]);
    let tokens: Value = serde_json::from_str(&fleet.controller.stdout()).unwrap();
    let admin = format!("Bearer {}", tokens["admin_token"].as_str().unwrap());

    let list = |http: &str| call(http, "ListRuns", &[JSON, ("authorization", &admin)], &json!({})).status;
    assert_eq!([list("127.0.0.1:7421"), list("192.0.2.1:7421")], [200, 403]);
}
