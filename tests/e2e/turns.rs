//! What the turn contract promises of the whole product, beyond the supervisor's own tests.

use std::fs;
use std::path::Path;

use crate::support::{Fleet, Sandbox, each, is_alive, of_steps, wait_until};

const MARKER: &str = "Zq7MARKERx";

fn files_holding_the_marker(folder: &Path, found: &mut Vec<String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files_holding_the_marker(&path, found);
        } else if fs::read(&path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(MARKER)) {
            found.push(path.display().to_string());
        }
    }
}

/// Stand-ins for every dialect, which fail with the marker in every field but the ids.
fn failing_providers(sandbox: &Sandbox) -> Vec<&'static str> {
    let frames = [
        (
            "claude",
            r#"{"type":"assistant","error":"M","message":{"content":[{"type":"text","text":"M"}]}} {"type":"result","subtype":"M","is_error":true,"result":"M","terminal_reason":"M"}"#,
        ),
        (
            "codex",
            r#"{"type":"error","message":"M"} {"type":"item.completed","item":{"type":"M","text":"M"}} {"type":"turn.failed","error":{"message":"M"}}"#,
        ),
        (
            "opencode",
            r#"{"type":"text","part":{"text":"M"}} {"type":"error","error":{"name":"M","data":{"message":"M"}}}"#,
        ),
        (
            "gemini",
            r#"{"type":"message","role":"assistant","content":"M"} {"type":"result","status":"M","error":{"type":"M","message":"M"}}"#,
        ),
        (
            "copilot",
            r#"{"type":"assistant.message","data":{"content":"M"}} {"type":"session.error","data":{"errorType":"M","message":"M"}}"#,
        ),
        (
            "pi",
            r#"{"type":"message_end","message":{"role":"assistant","content":[{"type":"text","text":"M"}],"stopReason":"error","errorMessage":"M"}}"#,
        ),
    ];
    for (name, frames) in frames {
        let lines = frames.replace("\"M\"", &format!("\"{MARKER}\"")).replace("} {", "}\n{");
        sandbox.script(
            name,
            &format!(
                "echo {MARKER}; echo {MARKER} >&2; echo '{{{MARKER}'; cat <<'END'\n{lines}\nEND\nexit 1"
            ),
        );
    }
    sandbox.agent("plain", &format!("echo {MARKER}; echo {MARKER} >&2; exit 1"));
    sandbox.agent("asking", &format!("echo '{MARKER} continue? (y/n)' >&2; sleep 999"));
    let call = format!(
        r#"{{"message":{{"content":[{{"type":"tool_use","id":"1","name":"{MARKER}","input":{{"command":"{MARKER}"}}}},{{"type":"tool_result","tool_use_id":"1","content":"{MARKER}"}}]}}}}"#
    );
    let looping = sandbox.script("looping", &format!("while :; do echo '{call}'; done"));
    sandbox.configure(&format!("[bindings.looping]\ntype = 'stream-json'\nbinary = {looping:?}"));
    frames.iter().map(|(name, _)| *name).chain(["plain", "asking", "looping"]).collect()
}

#[test]
fn with_transcripts_off_provider_text_reaches_no_reply_event_log_or_file() {
    let mut sandbox = Sandbox::new();
    let providers = failing_providers(&sandbox);
    sandbox.set_env("REMUDA_LOG", "remuda=trace");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);

    let mut seen = String::new();
    for provider in providers {
        let outcome =
            sandbox.run(&["step", "x", "--provider", provider, "--attempts", "1", "--json"]).exits(1);
        let run = outcome.json();
        assert_eq!(of_steps(&run, "output"), ["null"]);
        let id = run["run_id"].as_str().unwrap();
        seen += &format!(
            "{outcome:?} {:?} {:?} {:?}",
            sandbox.run(&["logs", id, "--text"]).exits(2),
            sandbox.run(&["report", id]),
            sandbox.run(&["logs", id, "1"]).exits(2).says("transcripts = true")
        );
    }

    seen += &format!(
        "{:?} {} {} {}",
        sandbox.events(),
        sandbox.json(&["nodes"]),
        fleet.controller.stderr(),
        fleet.nodes[0].stderr()
    );
    assert!(!seen.contains(MARKER), "{seen}");
    let mut files = Vec::new();
    ["state", "state-a", "tmp"]
        .iter()
        .for_each(|folder| files_holding_the_marker(&sandbox.path(folder), &mut files));
    assert_eq!(files, [""; 0]);
}

#[test]
fn a_local_run_keeps_transcripts_unless_they_are_turned_off() {
    for (settings, files) in [("", 2), ("[node]\ntranscripts = false", 0)] {
        let sandbox = Sandbox::new();
        failing_providers(&sandbox);
        sandbox.configure(settings);
        sandbox.run(&["step", "x", "--provider", "claude", "--attempts", "1"]).exits(1);
        let mut found = Vec::new();
        files_holding_the_marker(&sandbox.path("state"), &mut found);
        assert_eq!(found.len(), files, "{found:?}");
    }
}

#[test]
fn with_transcripts_on_logs_shows_what_the_category_hides_and_only_the_node_keeps_it() {
    let mut sandbox = Sandbox::new();
    failing_providers(&sandbox);
    sandbox.configure("[node]\ntranscripts = true");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let run = sandbox.run(&["step", "x", "--provider", "codex", "--attempts", "1", "--json"]).exits(1).json();

    sandbox.run(&["logs", run["run_id"].as_str().unwrap(), "1"]).exits(0).says(MARKER);

    let [mut on_controller, mut on_node] = [Vec::new(), Vec::new()];
    files_holding_the_marker(&sandbox.path("state"), &mut on_controller);
    files_holding_the_marker(&sandbox.path("state-a"), &mut on_node);
    assert_eq!((on_controller.len(), on_node.len()), (0, 2), "the transcript and the activity");
}

#[test]
fn a_turn_that_hangs_after_finishing_is_done_if_its_own_checks_pass() {
    let sandbox = Sandbox::new();
    let result = r#"{"type":"result","subtype":"success","is_error":false,"num_turns":1,"result":"ok"}"#;
    sandbox.script("claude", &format!("echo >> $SANDBOX/paid; touch made; echo '{result}'; sleep 999"));
    sandbox.write("repo/plan.md", "# P\n1. checked `accept-file: made`\n2. unchecked\n");

    let run = sandbox
        .run(&["run", "plan.md", "--stall-timeout", "1s", "--attempts", "1", "--json"])
        .exits(1)
        .json();

    assert_eq!(of_steps(&run, "state"), ["done", "failed"]);
    assert_eq!(each(&run["steps"][1]["attempts"], "failure_category"), ["stall_timeout"]);
    assert_eq!(sandbox.lines("paid").len(), 2);
}

#[test]
fn a_stalled_turn_is_tried_again_and_p9_silence_is_no_success() {
    let sandbox = Sandbox::new();
    sandbox.agent("agent", "case $REMUDA_ATTEMPT in 1) sleep 999 ;; 2) ;; *) echo finally ;; esac");
    let run = sandbox.json(&["step", "x", "--provider", "agent", "--stall-timeout", "1s"]);
    assert_eq!(
        each(&run["steps"][0]["attempts"], "failure_category"),
        ["stall_timeout", "provider_runtime", "null"]
    );
}

#[test]
fn sigkill_of_a_node_agent_leaves_no_process_and_costs_no_attempt() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.shell]");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let script = "[ $REMUDA_ATTEMPT = 1 ] || exit 0; (setsid sh -c 'echo $$ >> $SANDBOX/pids; exec sleep 999' &); sleep 999";
    let mut step = sandbox.spawn(&["step", script, "--provider", "shell", "--attempts", "1", "--json"]);
    let pid = sandbox.wait_for_lines("pids", 1).remove(0);

    fleet.nodes[0].kill();
    wait_until("the grandchild to go", || !is_alive(&pid));
    fleet.add_node(&sandbox, "a", &[]);

    assert_eq!(
        each(&step.wait().exits(0).json()["steps"][0]["attempts"], "failure_category"),
        ["node_lost", "null"]
    );
}
