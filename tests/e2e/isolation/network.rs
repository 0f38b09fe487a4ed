//! Real package managers and git behind the sandbox's proxy.

use std::net::TcpStream;
use std::path::Path;

use super::{PYTHON, step};
use crate::support::{Fleet, Process, Sandbox, each, loopback_address, wait_until};

/// Serves the working folder at the address in its arguments, with TLS if it is given a certificate.
const SERVER: &str = "import http.server, ssl, sys
host, port = sys.argv[1].split(':')
server = http.server.ThreadingHTTPServer((host, int(port)), http.server.SimpleHTTPRequestHandler)
if sys.argv[2:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[2:])
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()";

struct Server {
    /// `host:port`, on an address of the host's loopback that no other server has.
    address: String,
    process: Process,
}

impl Server {
    /// Serves `served/`. With `tls`, it adds its certificate to `trusted.pem`.
    fn start(sandbox: &Sandbox, tls: bool) -> Self {
        let address = loopback_address();
        let mut command = sandbox.command(PYTHON);
        command.args(["-c", SERVER, &address]).current_dir(sandbox.path("served"));
        if tls {
            let ip = address.split(':').next().unwrap();
            // Through a proxy, npm takes a server that has only an address for `localhost`.
            let issue = format!(
                "cd $SANDBOX; new='openssl req -x509 -newkey rsa:2048 -nodes -days 2'
                $new -subj /CN=ca-{ip} -keyout ca.key -out ca.pem; cat ca.pem >>trusted.pem
                $new -subj /CN={ip} -keyout {ip}.key -out {ip}.pem -CA ca.pem -CAkey ca.key \\
                    -addext subjectAltName=IP:{ip},DNS:localhost -addext basicConstraints=CA:FALSE"
            );
            shell(sandbox, &issue);
            command.args(["pem", "key"].map(|kind| sandbox.path(&format!("{ip}.{kind}"))));
        }
        let process = Process::spawn(&mut command);
        wait_until("the server", || TcpStream::connect(&address).is_ok());
        Self { address, process }
    }

    fn host(&self) -> &str {
        self.address.split(':').next().unwrap()
    }

    fn requests(&self) -> usize {
        self.process.stderr().matches("\"GET ").count()
    }
}

#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) {
    let mut command = sandbox.command("/bin/sh");
    Process::spawn(command.args(["-ec", &sandbox.expand(script)]).env("PATH", "/usr/bin:/bin"))
        .wait()
        .exits(0);
}

/// A sandbox with the ecosystems' tools, and something for each of them to fetch in `served/`.
fn with_packages() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[node]\ntranscripts = true");
    let installed = std::env::var("REMUDA_TEST_ECOSYSTEMS").unwrap();
    let clis = std::env::var("REMUDA_TEST_CLI_PATH").unwrap();
    let npm = crate::support::tool("npm");
    let path = format!(
        "{installed}/rust/cargo/bin:{installed}/python/bin:{clis}:{}",
        npm.parent().unwrap().display()
    );
    sandbox.set_env("PATH", &path);
    sandbox.set_env("RUSTUP_HOME", &format!("{installed}/rust/rustup"));
    let trusted = sandbox.write("trusted.pem", "");
    for name in ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "CARGO_HTTP_CAINFO"] {
        sandbox.set_env(name, trusted.to_str().unwrap());
    }
    sandbox.write("package/package.json", r#"{"name": "tiny", "version": "1.0.0"}"#);
    sandbox.write("tiny-1.0.0/Cargo.toml", "[package]\nname = 'tiny'\nversion = '1.0.0'\n");
    sandbox.write("tiny-1.0.0/src/lib.rs", "");
    let publish = r#"cd $SANDBOX; mkdir -p served/ti/ny; cp -R "$WHEELS"/colorama served/
        tar -czf served/tiny.tgz package; tar -czf served/tiny.crate tiny-1.0.0
        printf '{"name":"tiny","vers":"1.0.0","deps":[],"features":{},"cksum":"%s"}' \
            $(sha256sum <served/tiny.crate | cut -c1-64) >served/ti/ny/tiny
        git clone --quiet --bare repo served/repo.git; git -C served/repo.git update-server-info"#;
    shell(&sandbox, &publish.replace("$WHEELS", Path::new(&installed).join("wheels").to_str().unwrap()));
    sandbox
}

/// For each program, a script that fetches from the server at `$URL`.
const FETCHES: [&str; 4] = [
    "npm install --no-audit --fetch-retries=0 --no-update-notifier $URL/tiny.tgz && test -e node_modules/tiny",
    "pip download --no-cache-dir --retries 0 --disable-pip-version-check --index-url $URL colorama",
    r#"cargo init --quiet --name app --vcs none && echo 'tiny = { version = "1", registry = "ours" }' >>Cargo.toml &&
        CARGO_NET_RETRY=0 CARGO_REGISTRIES_OURS_INDEX=sparse+$URL/ cargo fetch"#,
    "GIT_SSL_CAINFO=$SSL_CERT_FILE git clone $URL/repo.git && test -e repo/README.md",
];

#[test]
#[ignore = "needs user namespaces, openssl and the ecosystems' tools"]
fn npm_pip_cargo_and_git_reach_a_server_that_is_allowed_and_not_one_that_is_not() {
    let sandbox = with_packages();
    let [allowed, other] = [(); 2].map(|()| Server::start(&sandbox, true));
    sandbox
        .write("served/config.json", &format!(r#"{{"dl": "https://{}/{{crate}}.crate"}}"#, allowed.address));
    for fetch in FETCHES {
        let from = |server: &Server| {
            let script = fetch.replace("$URL", &format!("https://{}", server.address));
            step(&sandbox, &script, &["--allow-host", allowed.host(), "--repo", "none"])
        };
        let before = allowed.requests();
        let fetched = from(&allowed);
        assert_eq!(fetched.code, Some(0), "{}", sandbox.run(&["logs", "last", "1"]).stdout);
        assert!(allowed.requests() > before, "{fetch}");
        from(&other).exits(1).says(&format!(r#"allow_hosts = ["{}"]"#, other.address));
    }
    assert_eq!(other.requests(), 0);
}

fn with_page() -> (Sandbox, Server) {
    let mut sandbox = Sandbox::new();
    sandbox.set_env("PATH", "/usr/bin:/bin");
    sandbox.write("served/page", "the page");
    let server = Server::start(&sandbox, false);
    (sandbox, server)
}

#[test]
#[ignore = "needs user namespaces, Python and curl"]
fn a_refused_host_is_counted_for_everyone_and_named_only_to_submitters() {
    let (mut sandbox, server) = with_page();
    sandbox.configure("[bindings.shell]");
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let fetch =
        format!("curl -s http://{0}/page; curl -s --proxytunnel http://{0}/page || true", server.address);
    // On a fleet, a submitter's own list never admits a private address.
    let run = step(&sandbox, &fetch, &["--allow-host", server.host(), "--json"]).exits(0).json();
    let attempt = &run["steps"][0]["attempts"][0];
    assert_eq!((&attempt["refused_connections"], server.requests()), (&2.into(), 0));
    assert_eq!(each(&attempt["notes"], "subject"), [server.address.as_str()]);
    sandbox.run(&["report", "last"]).says("refused 2 connections").says(&server.address);

    let viewer = sandbox.json(&["token", "create", "viewer", "--role", "viewer"]);
    let report = sandbox.run(&["report", "last", "--token", viewer["token"].as_str().unwrap()]).exits(0);
    assert!(
        !report.says("refused 2 connections").stdout.contains(&format!("connection to '{}", server.host()))
    );
    let logged =
        [fleet.nodes[0].stderr(), fleet.controller.stderr(), sandbox.run(&["events"]).stdout].concat();
    assert!(!logged.contains(&server.address), "{logged}");
}

#[test]
#[ignore = "needs user namespaces and curl"]
fn a_name_for_a_private_address_is_refused_until_the_operator_lists_it() {
    let (sandbox, _) = with_page();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    // The tunnel's status, from a client that asks the proxy even for `localhost`.
    let tunnel =
        format!("curl -s -m 1 -p --noproxy '' -w 'status %{{http_connect}}' http://localhost:{port} || true");
    step(&sandbox, &tunnel, &["--allow-host", "*"]).exits(0).says("status 403");
    step(&sandbox, &tunnel, &["--allow-host", &format!("localhost:{}", port ^ 1)])
        .exits(0)
        .says("status 403");
    step(&sandbox, &tunnel, &["--allow-host", "localhost"]).exits(0).says("status 200");
    step(&sandbox, &tunnel, &["--allow-host", "*", "--allow-host", "127.0.0.0/8"])
        .exits(0)
        .says("status 200");
}

#[test]
#[ignore = "needs user namespaces, Python and curl"]
fn plain_requests_are_judged_one_by_one_and_a_client_that_avoids_the_proxy_gets_nowhere() {
    let (sandbox, server) = with_page();
    let other = Server::start(&sandbox, false);
    let script = format!(
        "curl -s http://{0}/page http://{1}/page http://{0}/page; curl -s --noproxy '*' http://{0}/page || echo ' no'",
        server.address, other.address
    );
    let refusal = format!("remuda: {} is not among the sandbox's `allow_hosts`\n", other.address);
    step(&sandbox, &script, &["--allow-host", server.host()])
        .exits(0)
        .says(&format!("the page{refusal}the page no"));
    assert_eq!((server.requests(), other.requests()), (2, 0));
}

#[test]
#[ignore = "needs root, user namespaces, Python and curl"]
fn an_allowed_host_is_reached_through_the_nodes_own_proxy() {
    // Here no name can be looked up, as behind a company's proxy.
    if !crate::support::in_namespaces() {
        return;
    }
    let (mut sandbox, proxy) = with_page();
    for name in ["HTTP_PROXY", "HTTPS_PROXY"] {
        sandbox.set_env(name, &format!("http://{}", proxy.address));
    }
    let script =
        "curl -s http://allowed.test/a http://other.test/b https://allowed.test https://other.test || true";
    step(&sandbox, script, &["--allow-host", "allowed.test"]).exits(0).says("connection to `other.test`");
    let asked = proxy.process.stderr();
    assert!(
        asked.contains("GET http://allowed.test/a") && asked.contains("CONNECT allowed.test:443"),
        "{asked}"
    );
    assert!(!asked.contains("other.test"), "{asked}");
}

#[test]
#[ignore = "needs user namespaces and curl"]
fn a_port_of_localhost_is_reached_whichever_address_its_server_has() {
    let (sandbox, _) = with_page();
    let listener = std::net::TcpListener::bind("[::1]:0").unwrap();
    let address = format!("localhost:{}", listener.local_addr().unwrap().port());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        assert!(std::io::Read::read(&mut stream, &mut [0; 4096]).unwrap() > 0);
        std::io::Write::write_all(&mut stream, b"HTTP/1.0 200 OK\r\n\r\nanswered").unwrap();
    });
    step(&sandbox, &format!("curl -s http://{address}"), &["--allow-host", &address])
        .exits(0)
        .says("answered");
    server.join().unwrap();
}
