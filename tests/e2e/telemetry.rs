//! Traces at a real OTLP receiver, metrics and alert rules under promtool, and JSON logs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Fleet, Outcome, Process, Sandbox, loopback_address, tool, wait_for};
use crate::web;

/// In the prompt, and in everything that the provider and the check print.
const PRIVATE: &str = "zebra-crossing";
const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/remuda/alerts.yaml");

/// A provider that reports its usage, and fails its first turn.
fn with_metered_agent() -> Sandbox {
    let sandbox = Sandbox::new();
    let turn = format!(
        r#"echo '{{"text": "{PRIVATE}", "in": 700, "cached": 300, "out": 50, "usd": 0.25}}' >&2
        echo {PRIVATE} | tee work.txt
        mkdir $SANDBOX/tried 2>/dev/null && exit 1 || true"#
    );
    sandbox.agent("agent", &turn);
    sandbox.configure(
        "usage.input_tokens = '/in'\nusage.cache_read_tokens = '/cached'\n\
         usage.output_tokens = '/out'\nusage.cost_usd = '/usd'",
    );
    sandbox
}

fn run_a_step(sandbox: &Sandbox) -> Outcome {
    let check = format!("echo {PRIVATE}; test -f work.txt");
    sandbox
        .run(&["step", PRIVATE, "--provider", "agent", "--model", "small", "--repo", ".", "--check", &check])
        .exits(0)
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// A span's or a resource's attributes, as text.
fn attributes(owner: &Value) -> BTreeMap<String, String> {
    let pair = |attribute: &Value| {
        let value = attribute["value"].as_object()?.values().next()?;
        Some((
            attribute["key"].as_str()?.to_owned(),
            value.as_str().map_or_else(|| value.to_string(), str::to_owned),
        ))
    };
    items(&owner["attributes"]).filter_map(pair).collect()
}

/// Every span that the receiver wrote, each with its `service`.
fn spans(exports: &str) -> Vec<Value> {
    let mut spans = Vec::new();
    for export in exports.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        for resource in items(&export["resourceSpans"]) {
            for span in items(&resource["scopeSpans"]).flat_map(|scope| items(&scope["spans"])) {
                let mut span = span.clone();
                span["service"] = json!(attributes(&resource["resource"])["service.name"]);
                spans.push(span);
            }
        }
    }
    spans
}

/// The way from the root to `span`, which must be unbroken.
fn ancestry(span: &Value, all: &[Value]) -> String {
    let own = format!("{}: {}", span["service"].as_str().unwrap(), span["name"].as_str().unwrap());
    let Some(parent) = span.get("parentSpanId") else { return own };
    let parent =
        all.iter().find(|other| other["spanId"] == *parent).unwrap_or_else(|| panic!("{own} has no parent"));
    format!("{} > {own}", ancestry(parent, all))
}

#[test]
#[ignore = "needs Python with grpcio and opentelemetry-proto"]
fn a_run_is_one_trace_from_the_client_to_its_turns_and_checks_with_no_provider_text() {
    let mut sandbox = with_metered_agent();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/otlp_receiver.py");
    let mut receiver =
        Process::spawn(sandbox.command(tool("python3")).arg(script).arg(sandbox.path("exports")));
    let port: u16 = wait_for("the receiver", || {
        assert!(!receiver.has_ended(), "{}", receiver.stderr());
        receiver.stdout().trim().parse().ok()
    });
    sandbox.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://127.0.0.1:{port}"));
    sandbox.set_env("OTEL_BSP_SCHEDULE_DELAY", "100");
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);

    run_a_step(&sandbox).says(PRIVATE);
    // Stopping sends the last spans.
    for process in [&mut fleet.nodes[0], &mut fleet.controller] {
        process.signal(nix::sys::signal::Signal::SIGTERM);
        process.wait().exits(0);
    }

    let exports = sandbox.read("exports");
    assert!(!exports.contains(PRIVATE), "{exports}");
    let spans = spans(&exports);
    assert_eq!(
        spans.iter().map(|span| span["traceId"].to_string()).collect::<BTreeSet<_>>().len(),
        1,
        "{exports}"
    );
    let paths: BTreeSet<_> = spans.iter().map(|span| ancestry(span, &spans)).collect();
    for leaf in ["turn", "check"] {
        let path = format!(
            "remuda: remuda step > remuda-controller: submit run > remuda-node: attempt > remuda-node: {leaf}"
        );
        assert!(paths.contains(&path), "{paths:#?}");
    }
    let turns: Vec<_> = spans.iter().filter(|span| span["name"] == "turn").map(attributes).collect();
    let errors: Vec<_> = turns.iter().map(|turn| turn.get("error.type").map(String::as_str)).collect();
    assert_eq!(errors, [Some("provider_runtime"), None]);
    let usage =
        ["request.model", "usage.input_tokens", "usage.cache_read.input_tokens", "usage.output_tokens"];
    assert_eq!(
        usage.map(|name| turns[1][&format!("gen_ai.{name}")].as_str()),
        ["small", "1000", "300", "50"]
    );
}

#[test]
fn a_collector_that_never_answers_holds_up_nothing() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", collector.local_addr().unwrap()));
    sandbox.set_env("OTEL_BSP_SCHEDULE_DELAY", "10");
    // Anything that waited for even one export would take this long.
    let export_timeout = Duration::from_secs(60);
    sandbox.set_env("OTEL_EXPORTER_OTLP_TIMEOUT", &export_timeout.as_millis().to_string());

    let began = Instant::now();
    let outcome = sandbox.run(&["step", "hello", "--provider", "agent"]).exits(0);
    assert!(began.elapsed() < export_timeout / 2, "{:?}", began.elapsed());
    assert_eq!(outcome.stdout.trim(), "done");
    collector.set_nonblocking(true).unwrap();
    collector.accept().expect("an export was tried");
}

#[test]
fn an_otlp_protocol_that_is_not_spoken_draws_a_warning() {
    let mut sandbox = Sandbox::new();
    sandbox.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", loopback_address()));
    sandbox.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
    sandbox.run(&["status"]).exits(0).says("traces are off");
}

#[test]
fn json_logs_are_one_object_a_line_with_no_provider_text_even_at_debug() {
    let mut sandbox = with_metered_agent();
    sandbox.set_env("REMUDA_LOG", "debug");
    let mut fleet = Fleet::start(&mut sandbox, &["--log-format", "json"]);
    fleet.add_node(&sandbox, "a", &["--log-format", "json"]);
    run_a_step(&sandbox);

    for (process, message) in [(&mut fleet.nodes[0], "the attempt ended"), (&mut fleet.controller, "leading")]
    {
        process.signal(nix::sys::signal::Signal::SIGTERM);
        let log = process.wait().stderr;
        let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
        assert!(lines.iter().any(|line| line["message"] == message && line["level"] == "INFO"), "{log}");
        assert!(!log.contains(PRIVATE), "{log}");
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_they_hold_what_the_alerts_and_the_manual_name() {
    let (mut sandbox, http) = (with_metered_agent(), loopback_address());
    sandbox.configure("[[budgets]]\nusd = 20\nperiod = \"day\"");
    let mut fleet = Fleet::start(&mut sandbox, &["--http", &http]);
    fleet.add_node(&sandbox, "a", &["--slots", "3"]);
    run_a_step(&sandbox);
    sandbox.run(&["nodes", "drain", "a"]).exits(0);
    let queued = sandbox.json(&["step", "wait", "--provider", "agent", "--detach"]);

    let metrics = web::get(&format!("http://{http}/metrics")).unwrap().body;
    let file = std::fs::File::open(sandbox.write("metrics", &metrics)).unwrap();
    Process::spawn(sandbox.command(tool("promtool")).args(["check", "metrics"]).stdin(file)).wait().exits(0);
    for sample in [
        "remuda_leader 1",
        "remuda_queued_steps 1",
        "remuda_wanted_slots 1",
        "remuda_nodes{state=\"draining\"} 1",
        "remuda_account_parked{account=\"agent\"} 0",
        "remuda_runs_total{outcome=\"ok\"} 1",
        "remuda_turns_total{category=\"provider_runtime\",provider=\"agent\"} 1",
        "remuda_turns_total{category=\"success\",provider=\"agent\"} 1",
        "remuda_budget_limit{budget=\"fleet/day\",unit=\"usd\"} 20",
        "remuda_budget_spent{budget=\"fleet/day\",unit=\"usd\"} 0.5",
    ] {
        assert!(metrics.lines().any(|line| line == sample), "no {sample} in\n{metrics}");
    }
    assert!(!metrics.contains(PRIVATE) && !metrics.contains(queued["run_id"].as_str().unwrap()));

    let served: BTreeSet<_> =
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let named = |text: &'static str| -> BTreeSet<_> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("remuda_") && *word != "remuda_node_agent").collect()
    };
    assert_eq!(named(include_str!("../../docs/observability.md")), served);
    assert!(named(include_str!("../../charts/remuda/alerts.yaml")).is_subset(&served));
}

#[test]
#[ignore = "needs promtool"]
fn each_alert_fires_when_it_should_and_not_before() {
    let sandbox = Sandbox::new();
    let promtool = |arguments: [&str; 3]| {
        Process::spawn(sandbox.command(tool("promtool")).args(arguments)).wait().exits(0)
    };
    promtool(["check", "rules", ALERTS]).says("7 rules found");
    promtool(["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/alerts-test.yaml")]);
}
