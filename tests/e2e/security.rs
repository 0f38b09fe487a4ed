//! Tests who may call a controller, by token, role, project and certificate, and its limits against overload.

use std::collections::BTreeMap;

use prost::Message;
use remuda_common::transport::tls::ClientFiles;
use remuda_common::transport::{Connection, Endpoint};
use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use remuda_proto::v1::link_request::Message as Up;
use remuda_proto::v1::link_response::Message as Down;
use remuda_proto::v1::node_service_client::NodeServiceClient;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};

use crate::faults::{WAIT, metered_agent, submit};
use crate::support::{Fleet, Process, Sandbox, each, loopback_address, of_steps, tool, wait_until};

const ROLES: [&str; 4] = ["viewer", "submitter", "admin", "node"];
const ANY: &[&str] = &ROLES;
const VIEWER: &[&str] = &["viewer", "submitter", "admin"];
const SUBMITTER: &[&str] = &["submitter", "admin"];
const ADMIN: &[&str] = &["admin"];
const NODE: &[&str] = &["node"];

/// Who may make each call with an empty request.
const RPCS: [(&str, &[&str]); 51] = [
    ("AdminService/CleanNode", ADMIN),
    ("AdminService/CreateToken", ADMIN),
    ("AdminService/DrainNode", ADMIN),
    ("AdminService/GetServerInfo", ANY),
    ("AdminService/ListAccounts", VIEWER),
    ("AdminService/ListBudgets", VIEWER),
    ("AdminService/ListLedger", VIEWER),
    ("AdminService/ListNodes", VIEWER),
    ("AdminService/ListSpend", VIEWER),
    ("AdminService/ListTokens", ADMIN),
    ("AdminService/ResumeAccount", ADMIN),
    ("AdminService/ResumeNode", ADMIN),
    ("AdminService/RevokeToken", ADMIN),
    ("AdminService/SetBudget", ADMIN),
    ("ClientService/AnswerStep", SUBMITTER),
    ("ClientService/ApproveStep", SUBMITTER),
    ("ClientService/CancelBatch", SUBMITTER),
    ("ClientService/CancelRun", SUBMITTER),
    ("ClientService/GetDraft", SUBMITTER),
    ("ClientService/GetReport", VIEWER),
    ("ClientService/GetRun", VIEWER),
    ("ClientService/ListBaseBundles", SUBMITTER),
    ("ClientService/ListHistory", SUBMITTER),
    ("ClientService/ListRuns", VIEWER),
    ("ClientService/ListSteps", VIEWER),
    ("ClientService/ParsePlan", SUBMITTER),
    ("ClientService/PauseRun", SUBMITTER),
    ("ClientService/ReadActivity", SUBMITTER),
    ("ClientService/ReadBlob", SUBMITTER),
    ("ClientService/ReadDiff", SUBMITTER),
    ("ClientService/ReadTranscript", SUBMITTER),
    ("ClientService/ResumeRun", SUBMITTER),
    ("ClientService/RetryStep", SUBMITTER),
    ("ClientService/SkipStep", SUBMITTER),
    ("ClientService/StopStep", SUBMITTER),
    ("ClientService/StreamEvents", VIEWER),
    ("ClientService/SubmitRun", SUBMITTER),
    ("ClientService/TellStep", SUBMITTER),
    ("ClientService/WatchRun", VIEWER),
    ("ClientService/WriteBlob", SUBMITTER),
    ("NodeService/Link", NODE),
    ("NodeService/ListAttemptHistory", NODE),
    ("NodeService/ReadAttemptBlob", NODE),
    ("NodeService/SaveCheckpoint", NODE),
    ("NodeService/WriteAttemptBlob", NODE),
    ("OverviewService/GetGraph", VIEWER),
    ("OverviewService/GetOverview", VIEWER),
    ("OverviewService/GetStep", VIEWER),
    ("OverviewService/ListConcerns", VIEWER),
    ("OverviewService/SummarizeSpend", VIEWER),
    ("OverviewService/WatchChanges", VIEWER),
];

pub(crate) fn token(sandbox: &Sandbox, name: &str, role: &str, more: &[&str]) -> String {
    sandbox
        .run(&[&["token", "create", name, "--role", role], more].concat())
        .exits(0)
        .stdout
        .trim()
        .to_owned()
}

pub(crate) fn connect(sandbox: &Sandbox, fleet: &Fleet, token: Option<&str>) -> Connection {
    let files = ClientFiles { ca: Some(sandbox.path("state/remuda/ca.pem")), identity: None };
    wait_until("the CA", || sandbox.read("state/remuda/ca.pem").contains("END"));
    Endpoint::new(&fleet.url, token, &files).unwrap().connect()
}

async fn call_with_nothing(connection: Connection, rpc: &str) -> Code {
    let mut client = tonic::client::Grpc::new(connection);
    client.ready().await.unwrap();
    let (request, path) =
        (tonic::Request::new(tokio_stream::once(())), format!("/remuda.v1.{rpc}").parse().unwrap());
    match client.streaming(request, path, tonic_prost::ProstCodec::<(), ()>::default()).await {
        Ok(mut replies) => replies.get_mut().message().await.err().map_or(Code::Ok, |status| status.code()),
        Err(status) => status.code(),
    }
}

#[tokio::test]
async fn every_rpc_refuses_no_token_a_revoked_one_and_each_role_that_is_not_its_own() {
    let files = prost_types::FileDescriptorSet::decode(remuda_proto::DESCRIPTORS).unwrap().file;
    let services = files.iter().flat_map(|file| &file.service);
    let mut declared: Vec<_> = services
        .flat_map(|service| service.method.iter().map(|rpc| format!("{}/{}", service.name(), rpc.name())))
        .collect();
    declared.sort();
    assert_eq!(declared, RPCS.map(|(rpc, _)| rpc), "every RPC needs a row");

    let mut sandbox = Sandbox::new();
    let fleet = Fleet::start_secure(&mut sandbox, &[]);
    let tokens = BTreeMap::from(ROLES.map(|role| (role, token(&sandbox, &format!("a-{role}"), role, &[]))));
    let revoked = token(&sandbox, "gone", "admin", &[]);
    sandbox.json(&["token", "revoke", "gone"]);

    for (rpc, allowed) in RPCS {
        for token in [None, Some(revoked.as_str()), Some("remuda_madeup")] {
            assert_eq!(
                call_with_nothing(connect(&sandbox, &fleet, token), rpc).await,
                Code::Unauthenticated,
                "{rpc}"
            );
        }
        for (role, token) in &tokens {
            let code = call_with_nothing(connect(&sandbox, &fleet, Some(token)), rpc).await;
            let expected: &[_] = if allowed.contains(role) {
                &[Code::Ok, Code::InvalidArgument, Code::NotFound]
            } else {
                &[Code::PermissionDenied]
            };
            assert!(expected.contains(&code), "{rpc} as {role}: {code:?}");
        }
    }
}

/// A node that says what the test tells it to.
struct FakeNode {
    client: NodeServiceClient<Connection>,
    secret: String,
    up: mpsc::Sender<pb::LinkRequest>,
    down: Streaming<pb::LinkResponse>,
}

impl FakeNode {
    async fn join(connection: Connection, name: &str, binding: &str) -> Self {
        let (mut client, secret, (up, outbound)) =
            (NodeServiceClient::new(connection), format!("{name:>20}"), mpsc::channel(8));
        let offers = vec![pb::Offer { name: binding.to_owned(), ..Default::default() }];
        let hello = pb::Hello {
            name: name.to_owned(),
            secret: secret.clone(),
            min_protocol: 1,
            max_protocol: 1,
            slots: 1,
            offers,
            ..Default::default()
        };
        up.send(pb::LinkRequest { message: Some(Up::Hello(hello)) }).await.unwrap();
        let down = client.link(ReceiverStream::new(outbound)).await.unwrap().into_inner();
        let mut node = Self { client, secret, up, down };
        assert!(matches!(node.next().await, Down::Welcome(_)));
        node
    }

    async fn next(&mut self) -> Down {
        self.down.message().await.unwrap().unwrap().message.unwrap()
    }

    async fn assigned(&mut self) -> (String, String) {
        let Down::Assignment(pb::Assignment {
            attempt_id, work: Some(pb::assignment::Work::Turn(turn)), ..
        }) = self.next().await
        else {
            panic!()
        };
        let Some(pb::content::Source::Blob(prompt)) = turn.prompt[0].source.clone() else { panic!() };
        (attempt_id, prompt.sha256)
    }

    async fn report(&mut self, attempt: &str, output: pb::Content) {
        let report = pb::Report {
            attempt_id: attempt.to_owned(),
            succeeded: true,
            output: Some(output),
            ..Default::default()
        };
        self.up.send(pb::LinkRequest { message: Some(Up::Report(report)) }).await.unwrap();
        assert!(matches!(self.next().await, Down::ReportAck(_)));
    }

    async fn read(&mut self, attempt: &str, sha256: &str) -> Code {
        let credential =
            Some(pb::AttemptCredential { attempt_id: attempt.to_owned(), node_secret: self.secret.clone() });
        let read = self
            .client
            .read_attempt_blob(pb::ReadAttemptBlobRequest { credential, sha256: sha256.to_owned() })
            .await;
        read.err().map_or(Code::Ok, |status| status.code())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_cannot_report_on_or_read_anothers_attempt_and_a_missing_blob_is_no_success() {
    let mut sandbox = Sandbox::new();
    let fleet = Fleet::start_secure(&mut sandbox, &[]);
    let connection = || connect(&sandbox, &fleet, fleet.node_token.as_deref());
    let (mut owner, mut other) = (
        FakeNode::join(connection(), "owner", "mine").await,
        FakeNode::join(connection(), "other", "yours").await,
    );
    let run = submit(&sandbox, &["step", &"a".repeat(20_000), "--provider", "mine", "--attempts", "1"]);
    submit(&sandbox, &["step", &"b".repeat(20_000), "--provider", "yours"]);
    let ((attempt, prompt), (own_attempt, _)) = (owner.assigned().await, other.assigned().await);

    assert_eq!(owner.read(&attempt, &prompt).await, Code::Ok);
    assert_eq!(
        [other.read(&attempt, &prompt).await, other.read(&own_attempt, &prompt).await],
        [Code::NotFound; 2]
    );
    other.report(&attempt, pb::Content { source: Some(pb::content::Source::Inline("forged".into())) }).await;
    assert_eq!(of_steps(&sandbox.json(&["status", &run]), "state"), ["running"]);

    let unstored = pb::Blob { sha256: "0".repeat(64), size_bytes: 20_000 };
    owner.report(&attempt, pb::Content { source: Some(pb::content::Source::Blob(unstored)) }).await;
    assert_eq!(
        each(&sandbox.json(&["status", &run])["steps"][0]["attempts"], "failure_category"),
        ["workspace"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn one_projects_token_cannot_see_steer_or_spend_for_another() {
    let mut sandbox = Sandbox::new();
    metered_agent(&sandbox, "echo 'session: s-123'; seq 30000");
    sandbox.configure("session_id_regex = 'session: (\\S+)'\n[node]\nprojects = ['red']");
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let [red, blue] =
        ["red", "blue"].map(|project| token(&sandbox, project, "admin", &["--projects", project]));
    let viewer = token(&sandbox, "viewer", "viewer", &[]);
    let step = ["step", "x", "--provider", "metered", "--key", "shared"];
    let run = sandbox.json(&[&step[..], &["--token", &red]].concat());
    let id = run["run_id"].as_str().unwrap();
    assert_eq!((&run["project"], &run["steps"][0]["session_id"]), (&"red".into(), &"s-123".into()));
    assert_eq!(
        of_steps(&sandbox.json(&["status", id, "--token", &viewer]), "output"),
        ["null"],
        "a viewer gets no content"
    );
    sandbox.set_env("REMUDA_TOKEN", &blue);

    let about_the_run: [&[&str]; 13] = [
        &["diff", id],
        &["stop", id, "1"],
        &["tell", id, "1", "x"],
        &["answer", id, "1", "x"],
        &["status", id],
        &["watch", id],
        &["report", id],
        &["fetch", id],
        &["cancel", id],
        &["pause", id],
        &["retry", id, "1"],
        &["logs", id, "1"],
        &["budget", "set", "--run", id, "--usd", "1"],
    ];
    about_the_run.iter().for_each(|command| drop(sandbox.run(command).exits(2).says("there is no run")));
    let beyond_the_project: [&[&str]; 6] = [
        &["step", "x", "--project", "red"],
        &["budget", "set", "--project", "red", "--usd", "1"],
        &["budget", "set", "--usd", "1"],
        &["events", "--project", "red"],
        &["nodes", "drain", "a"],
        &["token", "create", "wider", "--role", "viewer", "--projects", "red"],
    ];
    beyond_the_project.iter().for_each(|command| drop(sandbox.run(command).exits(4)));
    // `clean --nodes` would not find the node, which works for another project.
    let mut admin = pb::admin_service_client::AdminServiceClient::new(connect(&sandbox, &fleet, Some(&blue)));
    let cleaning = admin.clean_node(pb::CleanNodeRequest { name: "a".to_owned(), remove: true }).await;
    assert_eq!(cleaning.unwrap_err().code(), Code::PermissionDenied);
    sandbox.run(&["token", "revoke", "red"]).exits(2);
    sandbox.run(&["step", "x", "--session", "s-123"]).exits(2).says("is not a session of project `blue`");
    let lists = [
        sandbox.json(&["status"]),
        sandbox.json(&["budget", "list"]),
        sandbox.json(&["token", "list"]),
        sandbox.events().into(),
    ];
    assert!(
        lists.iter().all(|list| !list.to_string().contains("\"red\"") && !list.to_string().contains(id)),
        "{lists:?}"
    );

    let own = submit(&sandbox, &step);
    assert_ne!(own, id, "a key belongs to its project");
    sandbox.run(&["status", &own]).exits(0).says("works for project `blue`");
    let sha256 = remuda_common::content::sha256(run["steps"][0]["output"].as_str().unwrap().as_bytes());
    for (token, project, expected) in
        [(&red, "", Code::Ok), (&blue, "", Code::NotFound), (&blue, "red", Code::PermissionDenied)]
    {
        let mut client = ClientServiceClient::new(connect(&sandbox, &fleet, Some(token)));
        let read = async {
            client
                .read_blob(pb::ReadBlobRequest { project: project.to_owned(), sha256: sha256.clone() })
                .await?
                .into_inner()
                .message()
                .await
        };
        assert_eq!(read.await.err().map_or(Code::Ok, |status| status.code()), expected);
    }
}

#[test]
fn revocation_and_expiry_end_open_streams_and_each_change_is_audited() {
    let mut sandbox = Sandbox::new();
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let watcher = token(&sandbox, "watcher", "viewer", &[]);
    let mut following = sandbox.spawn(&["events", "--follow", "--token", &watcher]);
    wait_until("the stream", || following.stdout().contains("node.joined"));
    let mut expiring = sandbox.spawn(&[
        "events",
        "--follow",
        "--token",
        &token(&sandbox, "brief", "viewer", &["--ttl", "3s"]),
    ]);

    sandbox.json(&["token", "revoke", "watcher"]);
    sandbox.json(&["token", "revoke", "node"]);

    for process in [&mut following, &mut expiring, &mut fleet.nodes[0]] {
        process.wait().exits(4).says("revoked or has expired");
    }
    fleet.restart_controller(&sandbox);
    sandbox.run(&["nodes", "--token", &watcher]).exits(4);
    let revocations: Vec<_> = sandbox
        .events()
        .into_iter()
        .filter(|event| event["type"] == "token.revoked" && event["actor"] == "admin")
        .collect();
    assert_eq!(each(&revocations.into(), "subject"), ["watcher", "node"]);
    let stored = ["remuda.db", "remuda.db-wal"]
        .map(|file| std::fs::read(sandbox.path("state/remuda").join(file)).unwrap())
        .concat();
    assert!(
        !String::from_utf8_lossy(&stored).contains(watcher.split('.').next().unwrap()),
        "tokens are stored hashed"
    );
}

#[test]
fn a_first_start_prints_commands_that_work_and_a_token_trusts_only_its_own_controller() {
    let sandbox = Sandbox::new();
    let controller = sandbox.spawn(&["controller", "--listen", &loopback_address()]);
    wait_until("the instructions", || controller.stdout().contains("export"));
    let printed = controller.stdout();
    let line = |start: &str| printed.lines().map(str::trim).find(|line| line.starts_with(start)).unwrap();
    std::os::unix::fs::symlink(crate::support::REMUDA, sandbox.path("bin/remuda")).unwrap();
    let shell = |script: String| Process::spawn(sandbox.command("sh").args(["-c", &script]));

    let _node = shell(format!("exec {}", line("remuda node")));
    wait_until("the node", || {
        shell(format!("{}; remuda nodes", line("export"))).wait().exits(0).stdout.contains("ready")
    });

    let mut elsewhere = Sandbox::new();
    let impostor = Fleet::start_secure(&mut elsewhere, &[]);
    shell(format!("{}; remuda nodes --controller {}", line("export"), impostor.url))
        .wait()
        .exits(4)
        .says("made by another controller");
}

fn openssl(sandbox: &Sandbox, name: &str, more: &str) {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -keyout {name}.key -out {name}.pem{more}"
    );
    Process::spawn(sandbox.command(tool("openssl")).current_dir(sandbox.path("")).args(arguments.split(' ')))
        .wait()
        .exits(0);
}

pub(crate) fn make_ca(sandbox: &Sandbox, name: &str) {
    openssl(sandbox, name, "");
}

pub(crate) fn issue(sandbox: &Sandbox, ca: &str, name: &str, ip: &str) {
    openssl(
        sandbox,
        name,
        &format!(
            " -CA {ca}.pem -CAkey {ca}.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ip}"
        ),
    );
}

#[test]
#[ignore = "needs openssl"]
fn given_certificates_are_reloaded_and_client_certificates_can_be_required() {
    let mut sandbox = Sandbox::new();
    let address = loopback_address();
    let host = address.split(':').next().unwrap();
    ["old", "new"].iter().for_each(|ca| make_ca(&sandbox, ca));
    ["server", "client"].iter().for_each(|name| issue(&sandbox, "old", name, host));
    let flags = [
        "--tls-cert",
        "$SANDBOX/server.pem",
        "--tls-key",
        "$SANDBOX/server.key",
        "--client-ca",
        "$SANDBOX/old.pem",
    ];
    let _fleet = Fleet::start_secure_at(&mut sandbox, address.clone(), &flags);
    let identity = ["--client-cert", "$SANDBOX/client.pem", "--client-key", "$SANDBOX/client.key"];
    let trusting = |ca: &str| sandbox.run(&[&["nodes", "--ca", ca], &identity[..]].concat());

    trusting("$SANDBOX/old.pem").exits(0);
    trusting("$SANDBOX/new.pem").exits(4);
    sandbox.run(&["nodes", "--ca", "$SANDBOX/old.pem"]).exits(4);

    issue(&sandbox, "new", "server", host);
    wait_until("the new certificate", || trusting("$SANDBOX/new.pem").code == Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_guard_refuses_with_a_status_that_names_its_limit() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[controller]\nrequests_per_second = 20\nmax_streams = 3\nmax_queued_steps = 2");
    metered_agent(&sandbox, WAIT);
    let fleet = Fleet::start_secure(&mut sandbox, &[]);
    let client = |name: &str| {
        ClientServiceClient::new(connect(&sandbox, &fleet, Some(&token(&sandbox, name, "submitter", &[]))))
    };
    let refused = |status: tonic::Status, key: &str| {
        assert!(status.code() == Code::ResourceExhausted && status.message().contains(key), "{status}")
    };
    let step = |prompt: String| pb::SubmitRunRequest {
        source: Some(pb::submit_run_request::Source::Step(pb::StepSource { prompt, ..Default::default() })),
        ..Default::default()
    };

    let mut submitter = client("queue");
    assert_eq!(submitter.submit_run(step("x".repeat(10 << 20))).await.unwrap_err().code(), Code::OutOfRange);
    for _ in 0..2 {
        submitter.submit_run(step("x".into())).await.unwrap();
    }
    refused(submitter.submit_run(step("x".into())).await.unwrap_err(), "max_queued_steps");

    let (mut streamer, mut open) = (client("streams"), Vec::new());
    let follow = pb::StreamEventsRequest { follow: true, ..Default::default() };
    for _ in 0..3 {
        open.push(streamer.stream_events(follow.clone()).await.unwrap());
    }
    refused(streamer.stream_events(follow).await.unwrap_err(), "max_streams");

    let mut hasty = client("rate");
    for _ in 0..10_000 {
        if let Err(status) = hasty.list_runs(pb::ListRunsRequest::default()).await {
            return refused(status, "requests_per_second");
        }
    }
    panic!("the rate was never limited");
}
