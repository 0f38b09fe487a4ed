//! What agents said and did is for the submitters of its own project.

use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;
use tonic::Code;

use super::{ASK, GIVE_UP, claude, plan};
use crate::security::{connect, token};
use crate::support::{Fleet, Sandbox};

#[tokio::test(flavor = "multi_thread")]
async fn a_viewer_or_another_project_can_read_no_activity_reply_question_or_diff() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[node]\ntranscripts = true");
    claude(
        &sandbox,
        &format!("echo SECRET >SECRET; heard Ask && reply '{ASK} SECRET?'; reply 'SECRET {GIVE_UP}'"),
    );
    plan(&sandbox, "- Ask\n- Fail");
    let mut fleet = Fleet::start_secure(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let [red, blue] =
        ["red", "blue"].map(|project| token(&sandbox, project, "submitter", &["--projects", project]));
    let viewer = token(&sandbox, "viewer", "viewer", &[]);
    let run = sandbox.run(&["run", "plan.md", "--ask", "--json", "--token", &red]).exits(3).json();
    let id = run["run_id"].as_str().unwrap();

    let commands: [&[&str]; 6] = [
        &["status", id],
        &["status", id, "--json"],
        &["report", id],
        &["logs", id, "--text"],
        &["logs", id],
        &["diff", id],
    ];
    for command in commands {
        let seen =
            |token| format!("{:?}", sandbox.run(&[command, &["--token", token]].concat())).contains("SECRET");
        assert_eq!([seen(&red), seen(&viewer), seen(&blue)], [true, false, false], "{command:?}");
    }
    assert!(!format!("{:?}", sandbox.events()).contains("SECRET"));

    let attempt_id = run["steps"][0]["attempts"][0]["id"].as_str().unwrap().to_owned();
    let request = pb::ReadActivityRequest { attempt_id, ..Default::default() };
    for (token, expected) in [(&red, Code::Ok), (&blue, Code::NotFound), (&viewer, Code::PermissionDenied)] {
        let mut client = ClientServiceClient::new(connect(&sandbox, &fleet, Some(token)));
        let read = async { client.read_activity(request.clone()).await?.into_inner().message().await };
        assert_eq!(read.await.err().map_or(Code::Ok, |status| status.code()), expected);
    }
}
