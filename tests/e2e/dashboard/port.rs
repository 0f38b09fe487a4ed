//! The guards of the dashboard's port.

use serde_json::{Value, json};

use super::browser::Browser;
use super::{JSON, call, status, submit, token};
use crate::support::{
    Fleet, Postgres, Process, Sandbox, in_namespaces, loopback_address, of_steps, tool, wait_for, wait_until,
};
use crate::web::{self, Server};

/// A run whose one step awaits approval, and the request that would give it.
fn awaiting_approval(sandbox: &Sandbox) -> (String, Value) {
    let run = submit(sandbox, "# Release\n\n- publish [approval]\n", &[]);
    (run.clone(), json!({"runId": run, "stepId": of_steps(&status(sandbox, &run), "id")[0]}))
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
    browser.open(&format!("http://{http}/"));
    browser.wait_for_text("main", "Open the link that remuda printed");
    assert!(!browser.text("main").contains("token"));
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

    // PostgreSQL finds the failed runs too, and only those of the token's projects that no run follows.
    let failed = submit(&sandbox, "# Broken\n\n- try `accept: false`\n", &["--attempts", "1"]);
    sandbox.run(&["watch", &failed]).exits(1);
    let concerns_of = |name: &str, project: &str| {
        let header =
            format!("Bearer {}", token(&sandbox, name, &["--role", "viewer", "--projects", project]));
        call(&http, "ListConcerns", &[JSON, ("authorization", &header)], &json!({})).json()["total"].take()
    };
    assert_eq!([concerns_of("own", "default"), concerns_of("other", "defaul")], [1, 0]);
    sandbox.run(&["skip", &failed, "0.0"]).exits(0);
    assert_eq!(concerns_of("later", "default"), 0);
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
