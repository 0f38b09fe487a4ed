//! The API from a client that knows nothing but what reflection tells it.

use serde_json::Value;

use crate::support::{Fleet, Process, Sandbox, tool};

#[test]
#[ignore = "needs grpcurl"]
fn grpcurl_submits_a_step_and_watches_it_to_the_end() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let call = |method: &str, body: &str| {
        Process::spawn(sandbox.command(tool("grpcurl")).args([
            "-plaintext",
            "-d",
            body,
            &fleet.address,
            method,
        ]))
        .wait()
    };

    let submitted = call(
        "remuda.v1.ClientService/SubmitRun",
        r#"{"step": {"prompt": "sleep 1; echo hi"}, "options": {"providers": ["shell"]}}"#,
    );
    let run = format!(r#"{{"run_id": {}}}"#, submitted.exits(0).json()["run"]["id"]);
    let watched = call("remuda.v1.ClientService/WatchRun", &run).exits(0).stdout;

    let updates: Vec<Value> =
        serde_json::Deserializer::from_str(&watched).into_iter().map(Result::unwrap).collect();
    let events: Vec<_> = updates.iter().filter_map(|update| update["event"]["type"].as_str()).collect();
    assert_eq!(events, ["agent.invoked", "step.started", "attempt.ended", "step.done", "agent.completed"]);
    assert_eq!(updates.last().unwrap()["run"]["state"], "RUN_STATE_SUCCEEDED");
    assert_eq!(
        call("remuda.v1.ClientService/ListSteps", &run).exits(0).json()["steps"][0]["output"]["inline"],
        "aGkK"
    );
    call("grpc.health.v1.Health/Check", "{}").exits(0).says("SERVING");
    call("remuda.v1.ClientService/SubmitRun", r#"{"step": {}}"#)
        .says("InvalidArgument")
        .says(r#""field": "step.prompt""#);
}
