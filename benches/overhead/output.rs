//! Supervising a noisy provider, against a bare reader draining the same terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Instant;

use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

use crate::support::Sandbox;
use crate::{figure, percentile};

const BYTES: usize = 200_000_000;
const ROUNDS: usize = 5;
/// Lines in the shapes that Claude Code prints.
const NOISES: [(&str, &str); 3] = [
    (
        "a frame for each few tokens",
        r#"{"type":"stream_event","event":{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"a few words "}},IDS}"#,
    ),
    (
        "tool results of 4 KB",
        r#"{"type":"user","message":{"role":"user","content":[{"tool_use_id":"toolu_1","type":"tool_result","content":"TEXT"}]},IDS}"#,
    ),
    (
        "lines of terminal text",
        "   Compiling serde_json v1.0.157 (/home/agent/work/vendor/serde_json), 37 of 212",
    ),
];
const IDS: &str = r#""session_id":"dd22af67-7b96-4fae-97b5-a7b998524faf","parent_tool_use_id":null,"uuid":"66b79ef2-7cd3-4c90-b2c4-f9811031bf34""#;
const RESULT: &str = r#"{"type":"result","subtype":"success","is_error":false,"num_turns":1,"result":"ok"}"#;

fn drain(sandbox: &Sandbox) -> f64 {
    let pty = nix::pty::openpty(None, None).unwrap();
    let mut mode = tcgetattr(&pty.slave).unwrap();
    cfmakeraw(&mut mode);
    tcsetattr(&pty.slave, SetArg::TCSANOW, &mode).unwrap();
    let began = Instant::now();
    let mut provider = sandbox.command("claude").stdout(pty.slave).spawn().unwrap();
    let (mut master, mut buffer) = (File::from(pty.master), vec![0; 64 * 1024]);
    while master.read(&mut buffer).is_ok_and(|count| count > 0) {}
    provider.wait().unwrap();
    began.elapsed().as_secs_f64()
}

fn supervise(sandbox: &Sandbox) -> f64 {
    let attempt = &sandbox.json(&["step", "go"])["steps"][0]["attempts"][0];
    let [from, to] = ["started_at", "ended_at"]
        .map(|field| attempt[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    to.duration_since(from).as_secs_f64()
}

pub(crate) fn measure() {
    let sandbox = Sandbox::new();
    sandbox.script("claude", "exec cat $SANDBOX/noise");
    let source_code =
        r#"    let total = items.iter().map(|item| item.price(\"net\")).sum::<u64>();\n"#.repeat(52);
    for (name, shape) in NOISES {
        let line = shape.replace("IDS", IDS).replace("TEXT", &source_code) + "\n";
        let mut noise = File::create(sandbox.path("noise")).unwrap();
        noise.write_all((line.repeat(BYTES / line.len()) + RESULT).as_bytes()).unwrap();
        // Otherwise the kernel would be writing it out during the first rounds.
        noise.sync_all().unwrap();

        let (bare, supervised): (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| (drain(&sandbox), supervise(&sandbox))).unzip();
        let [floor, speed] = [bare, supervised].map(|seconds| BYTES as f64 / 1e6 / percentile(seconds, 50));
        let share = 100.0 * speed / floor;
        figure(name, format_args!("{speed:.0} MB/s, bare reader {floor:.0} MB/s: {share:.0}%"), "80%");
    }
}
