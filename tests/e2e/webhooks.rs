//! Lifecycle events on their way to a receiver that is down, slow or refusing.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::{Fleet, Postgres, Process, Sandbox, loopback_address, tool, wait_for, wait_until};
use crate::web::{self, Received, Server};

const SECRET: &str = "whsec_c2VjcmV0LWZvci10aGUtdGVzdHMtb25seQ==";
const AGENT: &str =
    r#"case $(cat) in *fail*) exit 1 ;; *linger*) echo >>$SANDBOX/lingering; sleep 600 ;; esac; echo done"#;

fn with_webhook(settings: &str) -> (Sandbox, String) {
    let (sandbox, address) = (Sandbox::new(), loopback_address());
    sandbox.agent("agent", AGENT);
    sandbox.configure(&format!("[[webhooks]]\nurl = \"http://{address}/hook\"\n{settings}"));
    (sandbox, address)
}

/// Runs a step, and gives its run's id.
fn step(sandbox: &Sandbox, arguments: &[&str], exit: i32) -> String {
    let arguments = [&["--json", "step", "--provider", "agent", "--attempts", "1"], arguments].concat();
    sandbox.run(&arguments).exits(exit).json()["run_id"].as_str().unwrap().to_owned()
}

fn is_completion(received: &Received) -> bool {
    received.json()["type"] == "agent.completed"
}

fn taken(receiver: &Server) -> Vec<Received> {
    receiver.received().into_iter().filter(|received| received.answered == Some(200)).collect()
}

/// Never answers the first completion, and refuses each of the others once.
fn reluctantly(received: &Received, earlier: &[Received]) -> Option<u16> {
    if !is_completion(received) || earlier.iter().any(|earlier| earlier.body == received.body) {
        return Some(200);
    }
    earlier.iter().any(is_completion).then_some(503)
}

#[test]
fn each_completion_arrives_under_one_id_through_an_outage_and_two_crashes() {
    let (mut sandbox, address) = with_webhook("");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);

    // Nothing listens yet, and the runs end all the same.
    let mut runs = vec![
        (step(&sandbox, &["succeed", "--meta", "ticket=7"], 0), "ok"),
        (step(&sandbox, &["fail"], 1), "error"),
    ];
    let lingering = step(&sandbox, &["linger", "--detach"], 0);
    sandbox.wait_for_lines("lingering", 1);
    sandbox.run(&["cancel", &lingering]).exits(0);
    sandbox.run(&["watch", &lingering]).exits(1);
    runs.push((lingering, "cancelled"));
    wait_until("a failed delivery", || fleet.controller.stderr().contains("did not take an event"));

    fleet.controller.kill();
    let receiver = Server::start(&address, reluctantly);
    fleet.restart_controller(&sandbox);
    wait_until("a delivery left waiting", || receiver.received().iter().any(is_completion));
    let meanwhile = step(&sandbox, &["succeed", "--detach"], 0);
    assert!(!taken(&receiver).iter().any(is_completion), "the submission waited for the receiver");
    runs.push((meanwhile, "ok"));
    fleet.restart_controller(&sandbox);
    wait_until("every completion", || {
        taken(&receiver).into_iter().filter(is_completion).count() >= runs.len()
    });

    let completions: Vec<_> = receiver.received().into_iter().filter(is_completion).collect();
    let mut ids = BTreeSet::new();
    for (run, outcome) in &runs {
        let tries: Vec<_> =
            completions.iter().filter(|received| received.json()["subject"] == **run).collect();
        let event = tries[0].json();
        assert!(
            tries.len() >= 2 && tries.iter().all(|again| event["id"] == again.headers["webhook-id"]),
            "{tries:?}"
        );
        assert!(ids.insert(event["id"].to_string()));
        let data = &event["data"];
        assert_eq!(
            json!([
                event["specversion"],
                data["invocation_id"],
                data["agent_id"],
                data["outcome"],
                data["duration_ms"].is_u64()
            ]),
            json!(["1.0", run, "default-ralph-worker", outcome, true])
        );
    }
    assert_eq!(completions[0].json()["data"]["metadata"], json!({"ticket": "7"}));
    let logged: Vec<_> = sandbox.events().into_iter().filter(|event| event["agent_id"].is_string()).collect();
    assert_eq!(
        taken(&receiver).iter().map(|received| received.json()["data"].clone()).collect::<Vec<_>>(),
        logged
    );
}

#[test]
#[ignore = "needs Python with standardwebhooks"]
fn the_standard_webhooks_library_accepts_the_signature() {
    let (sandbox, address) = with_webhook(&format!("secret = {SECRET:?}"));
    let receiver = Server::start(&address, |_, _| Some(200));
    let _controller = sandbox.spawn(&["step", "linger", "--provider", "agent"]);
    let delivery = wait_for("a delivery", || receiver.received().pop());

    let verify = |body: &str| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/verify_webhook.py");
        Process::spawn(sandbox.command(tool("python3")).args([
            script,
            SECRET,
            &json!(delivery.headers).to_string(),
            body,
        ]))
        .wait()
    };
    verify(&delivery.body).exits(0);
    verify(&delivery.body.replace("default", "another")).exits(1).says("WebhookVerificationError");
}

#[test]
fn a_local_run_delivers_its_completion_before_it_exits() {
    let (sandbox, address) = with_webhook("");
    let receiver = Server::start(&address, |_, _| {
        // A receiver at some distance.
        std::thread::sleep(std::time::Duration::from_millis(200));
        Some(200)
    });
    step(&sandbox, &["succeed"], 0);
    assert_eq!(receiver.received().iter().map(is_completion).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn what_a_local_run_could_not_deliver_goes_with_the_next_command() {
    let (sandbox, address) = with_webhook("");
    let run = step(&sandbox, &["succeed"], 0);
    let receiver = Server::start(&address, |_, _| Some(200));
    sandbox.run(&["status"]).exits(0);
    assert_eq!(receiver.received().pop().filter(is_completion).unwrap().json()["subject"], run);
}

#[test]
fn slack_is_told_of_whatever_needs_a_person() {
    let (mut sandbox, address) = with_webhook("format = \"slack\"");
    sandbox.agent("dear", "echo done");
    sandbox.configure("flat_usd = 5");
    let signed_out = sandbox
        .script("signed-out", r#"echo '{"type": "result", "is_error": true, "api_error_status": 401}'"#);
    sandbox.configure(&format!("[bindings.signed-out]\ntype = \"stream-json\"\nbinary = {signed_out:?}"));
    sandbox.write("repo/plan.md", "# Release\n\n- publish [approval]\n");
    let receiver = Server::start(&address, |_, _| Some(200));
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);

    let run = sandbox.json(&["run", "plan.md", "--provider", "agent", "--repo", "none", "--detach"]);
    sandbox.json(&["step", "hello", "--provider", "dear", "--budget", "1", "--detach"]);
    sandbox.json(&["step", "hello", "--provider", "signed-out", "--detach"]);

    let approve = format!(
        "`remuda approve {} {}`",
        run["run_id"].as_str().unwrap(),
        run["steps"][0]["id"].as_str().unwrap()
    );
    for wanted in [approve.as_str(), "is reached", "`signed-out` needs to be signed in on node `a`"] {
        wait_until(wanted, || {
            receiver
                .received()
                .iter()
                .any(|message| message.json()["text"].as_str().unwrap().contains(wanted))
        });
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn only_the_leader_delivers_and_its_successor_goes_on_from_there() {
    let (mut sandbox, address) = with_webhook("events = [\"agent.completed\"]");
    let receiver = Server::start(&address, |_, earlier| (earlier.len() != 1).then_some(200));
    let postgres = Postgres::start(&[]);
    let mut first = Fleet::start(&mut sandbox, &["--database", &postgres.url]);
    first.add_node(&sandbox, "a", &[]);
    let http = loopback_address();
    let _second = Fleet::start(&mut sandbox, &["--database", &postgres.url, "--http", &http]);
    wait_until("the standby", || {
        web::get(&format!("http://{http}/readyz")).is_some_and(|reply| reply.body == "standby\n")
    });

    let (answered, unanswered) = (step(&sandbox, &["succeed"], 0), step(&sandbox, &["succeed"], 0));
    wait_until("two deliveries", || receiver.received().len() >= 2);
    first.controller.kill();
    wait_until("the successor's delivery", || receiver.received().len() >= 3);

    let subjects: Vec<_> =
        receiver.received().iter().map(|received| received.json()["subject"].clone()).collect();
    assert_eq!(json!(subjects), json!([answered, unanswered, unanswered]));
}

#[test]
fn the_manual_lists_every_type_of_event() {
    let source = include_str!("../../controller/src/model/event.rs");
    let types: Vec<_> =
        source.lines().filter_map(|line| line.split_once("=> \"")?.1.strip_suffix("\",")).collect();
    let manual = include_str!("../../docs/events.md");
    assert!(types.contains(&"agent.completed"));
    assert_eq!(types.iter().find(|name| !manual.contains(&format!("`{name}`"))), None);
}
