//! Supervising a noisy provider, against a bare reader draining the same terminal.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::time::Instant;

use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

use crate::support::Sandbox;
use crate::{figure, percentile};

const BYTES: usize = 200_000_000;
const ROUNDS: usize = 3;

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
    let delta = r#"{"type":"stream_event","event":{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"TEXT"}}}"#;
    let frame = delta.replace("TEXT", &"a word ".repeat(20)) + "\n";
    let mut noise = BufWriter::new(File::create(sandbox.path("noise")).unwrap());
    (0..BYTES / frame.len()).for_each(|_| noise.write_all(frame.as_bytes()).unwrap());
    writeln!(
        noise,
        r#"{{"type":"result","subtype":"success","is_error":false,"num_turns":1,"result":"ok"}}"#
    )
    .unwrap();
    noise.flush().unwrap();
    sandbox.script("claude", "exec cat $SANDBOX/noise");

    let (bare, supervised): (Vec<_>, Vec<_>) =
        (0..ROUNDS).map(|_| (drain(&sandbox), supervise(&sandbox))).unzip();

    let [floor, speed] = [bare, supervised].map(|seconds| BYTES as f64 / 1e6 / percentile(seconds, 50));
    figure(
        "a noisy provider",
        format_args!("{speed:.0} MB/s, bare reader {floor:.0} MB/s: {:.0}%", 100.0 * speed / floor),
        "80%",
    );
}
