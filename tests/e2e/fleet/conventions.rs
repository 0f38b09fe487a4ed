//! Proxies, ingresses, Standard Webhooks, OTLP and the Ralph tools, as their own documents describe them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;

use super::{GATED, fleet_of_one, start_step};
use crate::security::{issue, make_ca};
use crate::support::{Fleet, Process, Sandbox, in_namespaces, loopback_address, tool, wait_for, wait_until};
use crate::web::Server;

/// A proxy that joins every `CONNECT` to `onward`. Gives its address, and the head of each request.
fn start_proxy(onward: String) -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, heads) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (address, log) = (listener.local_addr().unwrap().to_string(), heads.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            log.lock().unwrap().push(lines.collect::<Vec<_>>().join("\n"));
            let Ok(server) = TcpStream::connect(&onward) else { continue };
            let _ = client.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    (address, heads)
}

#[test]
#[ignore = "needs root"]
fn nodes_clients_and_webhooks_use_https_proxy_unless_no_proxy_names_the_host() {
    if !in_namespaces() {
        return;
    }
    let (mut sandbox, address) = (Sandbox::new(), loopback_address());
    let (proxy, heads) = start_proxy(address.clone());
    let asked_for = |host: &str| {
        heads.lock().unwrap().iter().filter(|head| head.starts_with(&format!("CONNECT {host} "))).count()
    };
    sandbox.agent("agent", "echo done");
    sandbox.configure("[[webhooks]]\nurl = 'https://hooks.test/path'");
    sandbox.set_env("HTTPS_PROXY", &format!("http://user:secret@{proxy}"));
    let mut fleet = Fleet::start_secure_at(&mut sandbox, address, &[]);

    // Only the proxy knows this name.
    sandbox.set_env("REMUDA_CONTROLLER", "https://fleet.test:7420");
    fleet.add_node(&sandbox, "a", &[]);
    sandbox.run(&["step", "x", "--provider", "agent"]).exits(0);
    wait_until("the webhook", || asked_for("hooks.test:443") > 0);
    assert!(heads.lock().unwrap().iter().all(|head| head.contains("Basic dXNlcjpzZWNyZXQ=")));

    let before = asked_for("fleet.test:7420");
    sandbox.set_env("NO_PROXY", "example.test,.test");
    sandbox.run(&["status"]).exits(4);
    assert_eq!(asked_for("fleet.test:7420"), before);
}

#[test]
#[ignore = "needs root"]
fn a_url_with_no_port_reaches_a_controller_on_its_own_port_or_else_on_an_ingresss() {
    if !in_namespaces() {
        return;
    }
    let (mut behind_ingress, mut direct) = (Sandbox::new(), Sandbox::new());
    let _on_443 = Fleet::start_secure_at(&mut behind_ingress, "127.0.0.1:443".to_owned(), &[]);
    behind_ingress.run(&["status", "--controller", "https://127.0.0.1"]).exits(0);

    let _on_7420 = Fleet::start_secure_at(&mut direct, "127.0.0.1:7420".to_owned(), &[]);
    direct.run(&["status", "--controller", "https://127.0.0.1"]).exits(0);
}

/// A fleet whose one webhook has `url`, in which `ADDRESS` stands for the address that is returned.
fn with_webhook(url: &str, settings: &str) -> (Sandbox, Fleet, String) {
    let (mut sandbox, address) = (Sandbox::new(), loopback_address());
    sandbox.agent("agent", "echo done");
    sandbox.configure(&format!("[[webhooks]]\nurl = '{}'\n{settings}", url.replace("ADDRESS", &address)));
    let fleet = fleet_of_one(&mut sandbox, "1");
    (sandbox, fleet, address)
}

#[test]
fn a_webhook_that_is_gone_gets_nothing_more_and_a_login_in_its_url_is_sent() {
    let witness = loopback_address();
    let (sandbox, fleet, address) =
        with_webhook("http://me:p%40ss@ADDRESS/", &format!("[[webhooks]]\nurl = 'http://{witness}/'"));
    let (gone, witness) =
        (Server::start(&address, |_, _| Some(410)), Server::start(&witness, |_, _| Some(200)));

    (0..2).for_each(|_| drop(sandbox.json(&["step", "x", "--provider", "agent"])));

    wait_until("every event", || witness.received().len() == 4);
    wait_until("the complaint", || fleet.controller.stderr().contains("answered 410"));
    let [only] = &gone.received()[..] else { panic!("{:?}", gone.received()) };
    assert_eq!((&*only.headers["authorization"], &only.headers["host"]), ("Basic bWU6cEBzcw==", &address));
    assert!(!fleet.controller.stderr().contains("p%40ss"));
}

#[test]
fn a_webhook_is_left_alone_for_as_long_as_it_asks() {
    let (sandbox, _fleet, address) = with_webhook("http://ADDRESS/", "");
    let listener = TcpListener::bind(address).unwrap();
    start_step(&sandbox, "x", &[]);
    let in_four_seconds =
        || (jiff::Timestamp::now() + Duration::from_secs(4)).strftime("%a, %d %b %Y %T GMT").to_string();

    let mut stream = listener.accept().unwrap().0;
    for value in [&|| "3".to_owned(), &in_four_seconds] as [&dyn Fn() -> String; 2] {
        BufReader::new(&stream).read_line(&mut String::new()).unwrap();
        let refused = Instant::now();
        write!(
            stream,
            "HTTP/1.1 429 -\r\nretry-after: {}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
            value()
        )
        .unwrap();
        let next = listener.accept().unwrap().0;
        assert!(refused.elapsed() >= Duration::from_millis(2900));
        stream = next;
    }
}

#[test]
#[ignore = "needs Python with standardwebhooks"]
fn the_standard_webhooks_library_accepts_a_secret_with_no_prefix() {
    let secret = "c2VjcmV0LWZvci10aGUtdGVzdHMtb25seQ==";
    let (sandbox, _fleet, address) = with_webhook("http://ADDRESS/", &format!("secret = '{secret}'"));
    let receiver = Server::start(&address, |_, _| Some(200));
    start_step(&sandbox, "x", &[]);
    let delivery = wait_for("a delivery", || receiver.received().pop());

    // A receiver that was written for the first release takes the secret as it is written.
    let as_written =
        format!("whsec_{}", base64::Engine::encode(&base64::engine::general_purpose::STANDARD, secret));
    for secret in [secret, &as_written] {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/verify_webhook.py");
        let headers = json!(delivery.headers).to_string();
        Process::spawn(sandbox.command(tool("python3")).args([script, secret, &headers, &delivery.body]))
            .wait()
            .exits(0);
    }
}

/// Prints its port, and then the names of the spans that it is sent.
const COLLECTOR: &str = "import http.server, ssl
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers['content-length'])))
        print(self.path, [s.name for r in request.resource_spans for c in r.scope_spans for s in c.spans], flush=True)
        self.send_response(200)
        self.end_headers()
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('../server.pem', '../server.key')
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()";

#[test]
#[ignore = "needs openssl, and Python with opentelemetry-proto"]
fn traces_reach_a_collector_that_speaks_http_under_its_own_ca_and_a_loss_is_logged() {
    for (protocol, ca, arrives) in [("", "ca", true), ("http/protobuf", "ca", true), ("", "other", false)] {
        let mut sandbox = Sandbox::new();
        sandbox.agent("agent", "echo done");
        ["ca", "other"].iter().for_each(|name| make_ca(&sandbox, name));
        issue(&sandbox, "ca", "server", "127.0.0.1");
        let collector = Process::spawn(sandbox.command(tool("python3")).args(["-c", COLLECTOR]));
        let port: u16 = wait_for("the collector", || collector.stdout().trim().parse().ok());
        sandbox.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("https://127.0.0.1:{port}"));
        sandbox.set_env("OTEL_EXPORTER_OTLP_CERTIFICATE", &sandbox.expand(&format!("$SANDBOX/{ca}.pem")));
        sandbox.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        sandbox.set_env("OTEL_BSP_SCHEDULE_DELAY", "100");
        let fleet = Fleet::start(&mut sandbox, &[]);

        start_step(&sandbox, "x", &[]);

        if arrives {
            wait_until("the span", || collector.stdout().contains("/v1/traces ['submit run']"));
        } else {
            wait_until("the warning", || fleet.controller.stderr().contains("traces are being lost"));
        }
    }
}

#[test]
fn a_review_script_may_be_silent_and_a_wrapper_gets_the_variables_of_ralphexs_examples() {
    let mut sandbox = Sandbox::new();
    let script = sandbox.script("slow", "sleep 3; echo findings");
    let wrapper = sandbox
        .script("wrapper", r#"echo "$OLLAMA_MODEL $OPENROUTER_MODEL $OPENROUTER_API_KEY" >$SANDBOX/seen"#);
    sandbox.configure(&format!(
        "[bindings.slow]\ntype = 'review-script'\nbinary = {script:?}\n\
         [bindings.watched]\ntype = 'review-script'\nbinary = {script:?}\nstall_timeout = '1s'\n\
         [bindings.wrapper]\ntype = 'claude-wrapper'\nbinary = {wrapper:?}"
    ));
    ["OLLAMA_MODEL", "OPENROUTER_MODEL", "OPENROUTER_API_KEY"]
        .iter()
        .for_each(|name| sandbox.set_env(name, "set"));

    sandbox.run(&["step", "x", "--provider", "slow", "--stall-timeout", "1s"]).exits(0);
    sandbox.run(&["step", "x", "--provider", "watched", "--attempts", "1"]).exits(1);
    sandbox.run(&["step", "x", "--provider", "wrapper", "--attempts", "1"]);
    assert_eq!(sandbox.lines("seen"), ["set set set"]);
}

#[test]
fn watch_takes_its_time_limit_from_the_variable_of_radioactive_ralphs_observer() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    let _fleet = Fleet::start(&mut sandbox, &[]);
    let run = start_step(&sandbox, "x", &[]);

    sandbox.set_env("RALPH_TERMINAL_OBSERVER_TIMEOUT_MS", "300");
    sandbox.run(&["watch", &run]).exits(5);
    sandbox.set_env("RALPH_TERMINAL_OBSERVER_TIMEOUT_MS", "soon");
    sandbox.run(&["watch", &run]).exits(2).says("RALPH_TERMINAL_OBSERVER_TIMEOUT_MS");
    sandbox.run(&["watch", &run, "--timeout", "300ms"]).exits(5);
}
