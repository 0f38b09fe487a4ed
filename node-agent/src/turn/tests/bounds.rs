//! Sections 2, 3 and 5 of the contract: clocks, output bounds and prompts, on real terminals.

use std::time::Duration;

use remuda_common::failure::Category::{
    InteractivePrompt, OutputLimit, ProviderRejected, ProviderRuntime, StallTimeout, TurnDeadline,
};
use remuda_common::failure::Cause;
use remuda_common::limits::{MAX_STALL_TIMEOUT, MAX_TURN_TIMEOUT, OUTPUT_BYTES};

use super::replay::Replay;
use super::{BRIEF, DONE, alone, assert_passes, is_alone};
use crate::testing::{Rig, providers, until};
use crate::turn::{Clocks, Control};

/// A stall clock that a test means not to run out, and a script that outlasts it.
const ROOMY: Duration = Duration::from_secs(2);
const OUTLAST: &str = "sleep 2.5";
const TOOL_USE: &str = r#"{"type":"assistant","message":{"content":[{"type":"tool_use","id":"t"}]}}"#;
const TOOL_RESULT: &str =
    r#"{"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"t"}]}}"#;

/// Prints that many bytes, with no line ending.
fn xs(bytes: usize) -> String {
    format!("head -c {bytes} /dev/zero | tr '\\0' x")
}

#[tokio::test]
async fn the_deadline_is_absolute_and_covers_retries() {
    let chatty = Rig::script("claude", "while :; do echo working; done", "max_output_bytes = 0");
    assert_eq!(chatty.run(|request| request.clocks.turn = BRIEF).await.failed(), (TurnDeadline, None));
    // No single run is as long as the deadline.
    let retried = Rig::script("plain-stdout", "sleep 0.15; exit 1", "max_retries = 10");
    assert_eq!(retried.run(|request| request.clocks.turn = BRIEF * 5).await.failed(), (TurnDeadline, None));
}

#[tokio::test]
async fn any_byte_renews_the_lease_even_of_a_discarded_line() {
    let trickle = r#"for i in $(seq 30); do printf x; sleep 0.1; done; printf answer >"$1""#;
    let rig = Rig::script("last-message-file", trickle, "args = ['{output_file}']\nmax_line_bytes = 4");
    assert_eq!(rig.run(|request| request.clocks.stall = ROOMY).await.output(), "answer");
}

#[tokio::test]
async fn a_slow_agent_does_not_mistake_itself_for_a_stall() {
    let script = "echo >started; until [ -e go ]; do sleep 0.01; done; echo a; echo >said; sleep 3; echo b";
    let rig = Rig::script("plain-stdout", script, "");
    let block_the_agent = async {
        rig.line_in("started").await;
        rig.write("go", "");
        std::thread::sleep(ROOMY + BRIEF);
    };
    let (report, ()) = tokio::join!(rig.run(|request| request.clocks.stall = ROOMY), block_the_agent);
    assert_eq!(report.output(), "a\nb\n");
}

#[tokio::test]
async fn clocks_out_of_range_are_refused() {
    let rig = Rig::script("plain-stdout", "echo ran", "");
    let longest = Clocks { turn: MAX_TURN_TIMEOUT, stall: MAX_STALL_TIMEOUT, tool: MAX_TURN_TIMEOUT };
    assert_eq!(rig.run(|request| request.clocks = longest).await.output(), "ran\n");
    for clocks in [
        Clocks { turn: Duration::MAX, ..longest },
        Clocks { stall: MAX_STALL_TIMEOUT + Duration::from_millis(1), ..longest },
        Clocks { stall: Duration::ZERO, ..longest },
    ] {
        let report = rig.run(|request| request.clocks = clocks).await;
        assert_eq!(report.failed(), (ProviderRejected, Some(Cause::InvalidRequest)));
    }
}

#[tokio::test]
async fn a_silent_tool_is_on_the_tool_clock() {
    let rig = Rig::script(
        "claude",
        &format!("echo '{TOOL_USE}'; {OUTLAST}; echo '{TOOL_RESULT}'; echo '{DONE}'"),
        "",
    );
    let control = Control::default();
    assert_eq!(rig.steer(control.clone(), |request| request.clocks.stall = ROOMY).await.output(), "done");
    assert_eq!(control.progress.borrow().tool_calls, 1);
    assert_eq!(rig.run(|request| request.clocks.tool = BRIEF).await.failed(), (StallTimeout, None));
    let step = Rig::script("opencode", r#"echo '{"type":"step_start"}'; sleep 999"#, "");
    assert_eq!(step.run(|request| request.clocks.tool = BRIEF).await.failed(), (StallTimeout, None));
}

#[tokio::test]
async fn silence_after_a_tool_is_a_stall_and_is_tried_again() {
    let script = format!(
        "[ -e once ] && echo '{DONE}' && exit; : >once; echo '{TOOL_USE}'; echo '{TOOL_RESULT}'; sleep 999"
    );
    let (plain, retried) =
        (Rig::script("claude", &script, ""), Rig::script("claude", &script, "max_retries = 1"));
    let (stalled, recovered) = tokio::join!(
        plain.run(|request| request.clocks.stall = BRIEF),
        retried.run(|request| request.clocks.stall = ROOMY)
    );
    assert_eq!((stalled.failed(), stalled.finished_before_stall), ((StallTimeout, None), false));
    assert_eq!(recovered.output(), "done");
}

#[tokio::test]
async fn a_success_frame_with_no_exit_is_a_stall_that_says_so() {
    let rig = Rig::script("claude", &format!("echo '{DONE}'; sleep 999"), "");
    let report = rig.run(|request| request.clocks.stall = ROOMY).await;
    assert_eq!((report.failed(), report.finished_before_stall), ((StallTimeout, None), true));
    assert_eq!(report.usage.estimate.tokens, 0);
}

#[tokio::test]
async fn the_prompt_goes_in_on_a_pipe_that_is_closed() {
    let prompt = "p".repeat(300_000);
    let checks =
        r#"[ -p /dev/stdin ] && [ -t 1 ] && [ -t 2 ] && : >/dev/tty && echo "$*" >args && wc -c >count"#;
    let reads = Rig::script("claude", &format!("{checks} && echo '{DONE}' >&2"), "");
    assert_eq!(reads.run(|request| request.prompt.clone_from(&prompt)).await.output(), "done");
    assert!(reads.read("count").trim() == "300000" && !reads.read("args").contains("ppp"));

    let never_reads = Rig::script("claude", &format!("{}; echo; echo '{DONE}'", xs(300_000)), "");
    assert_eq!(never_reads.run(|request| request.prompt.clone_from(&prompt)).await.output(), "done");
    let echoes = Rig::script("plain-stdout", "cat", "");
    assert!(echoes.run(|request| request.prompt.clone_from(&prompt)).await.output() == prompt);
}

#[tokio::test]
async fn a_line_may_be_exactly_the_limit() {
    for (kind, more, limit) in [
        ("claude", "", 8 << 20),
        ("stream-json", "", 1 << 20),
        ("plain-stdout", "", 1 << 20),
        ("claude-wrapper", "max_line_bytes = 99", 99),
    ] {
        let line_of =
            |bytes| Rig::script(kind, &format!("{}; printf '\\r\\n'; echo '{DONE}'", xs(bytes)), more);
        assert!(line_of(limit).run(|_| {}).await.result.is_ok(), "{kind}");
        assert_eq!(line_of(limit + 1).run(|_| {}).await.failed(), (OutputLimit, None), "{kind}");
    }
    let with_limit = |bytes: usize| providers(&format!("shell.max_line_bytes = {bytes}"), &[]).is_ok();
    assert!(with_limit(8 << 20) && !with_limit((8 << 20) + 1));
}

#[tokio::test]
async fn exactly_the_ceiling_passes_and_discarded_bytes_count() {
    for (more, ceiling) in [("", 16 << 20), ("max_output_bytes = 1000", 1000)] {
        let printing =
            |bytes: usize| Rig::script("plain-stdout", &format!("echo hi; {} >&2", xs(bytes - 3)), more);
        assert_eq!(printing(ceiling).run(|_| {}).await.output(), "hi\n");
        assert_eq!(printing(ceiling + 1).run(|_| {}).await.failed(), (OutputLimit, None));
    }
    let line = "x".repeat(1 << 20);
    let lines = [&[line.as_str(); 17][..], &[DONE]].concat();
    assert!(Replay::new("claude", "").lines(&lines, 0).result.is_ok());
    assert!(Replay::new("stream-json", "max_output_bytes = 0").lines(&lines, 0).result.is_ok());
}

#[tokio::test]
async fn output_and_session_id_together_are_at_most_16_mib() {
    let more = "max_output_bytes = 0\nsession_id_regex = 'id=(\\w+)'";
    let printing =
        |bytes| Rig::script("plain-stdout", &format!("echo id=abc >&2; yes | head -c {bytes}"), more);
    assert_eq!(printing(OUTPUT_BYTES - 3).run(|_| {}).await.output().len(), OUTPUT_BYTES - 3);
    for bytes in [OUTPUT_BYTES - 2, OUTPUT_BYTES + 1] {
        assert_eq!(printing(bytes).run(|_| {}).await.failed(), (OutputLimit, None));
    }
}

#[tokio::test]
async fn unfinished_and_discarded_lines_are_never_read() {
    for unfinished in ["Continue? (y/n)", r#"{"type":"result","is_error":true}"#] {
        let rig = Rig::script("claude", &format!("printf '{unfinished}'; sleep 999"), "");
        let control = Control::default();
        let cancel = async {
            until(|| control.progress.borrow().bytes > 0).await;
            control.scope.cancel();
        };
        let (report, ()) = tokio::join!(rig.steer(control.clone(), |_| {}), cancel);
        assert_eq!(report.failed(), (remuda_common::failure::Category::Canceled, None));
    }
    let discarded = Rig::script(
        "plain-stdout",
        "echo 'Not logged in. Continue? (y/n)' >&2; exit 1",
        "max_line_bytes = 29",
    );
    assert_eq!(discarded.run(|_| {}).await.failed(), (ProviderRuntime, None));
}

fn peak_memory_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse().unwrap()
}

async fn assert_memory_is_flat(rigs: &[Rig], expected: remuda_common::failure::Category) {
    let before = peak_memory_kib();
    for rig in rigs {
        assert_eq!(rig.run(|request| request.clocks.turn *= 10).await.failed().0, expected);
    }
    let growth = peak_memory_kib() - before;
    assert!(growth < 20 * 1024, "{growth} KiB");
}

#[tokio::test]
async fn a_gigabyte_with_no_newline_is_stopped_in_flat_memory() {
    if !is_alone() {
        return assert_passes(&mut alone());
    }
    let kinds = ["claude", "codex", "plain-stdout", "claude-wrapper"];
    assert_memory_is_flat(&kinds.map(|kind| Rig::script(kind, &xs(1_000_000_000), "")), OutputLimit).await;
}

#[tokio::test]
#[ignore = "reads a gigabyte through a terminal"]
async fn with_no_ceiling_a_gigabyte_is_drained_in_flat_memory() {
    if !is_alone() {
        return assert_passes(&mut alone());
    }
    let rig = Rig::script("codex", "head -c 1000000000 /dev/zero", "max_output_bytes = 0");
    assert_memory_is_flat(&[rig], ProviderRuntime).await;
}

#[tokio::test]
async fn only_terminal_text_can_be_a_prompt() {
    let asks = Rig::script("claude", "echo 'Do you want to proceed? (y/n)'; read answer </dev/tty", "");
    assert_eq!(asks.run(|_| {}).await.failed(), (InteractivePrompt, None));
    for kind in ["plain-stdout", "claude-wrapper"] {
        assert_eq!(
            Rig::script(kind, "echo 'Continue? (y/n)'", "").run(|_| {}).await.output(),
            "Continue? (y/n)\n"
        );
        let on_stderr = Rig::script(kind, "echo 'Continue? (y/n)' >&2; sleep 999", "");
        assert_eq!(
            on_stderr.run(|request| request.clocks.stall = ROOMY).await.failed(),
            (InteractivePrompt, None)
        );
    }
}

#[tokio::test]
async fn a_question_that_more_output_or_the_exit_follows_is_no_prompt() {
    for line in
        ["the installer asks [y/N] first", "waiting for user service", "Press Enter to skip", "Continue?"]
    {
        let exits = Rig::script("plain-stdout", &format!("echo done; echo '{line}' >&2"), "");
        assert_eq!(exits.run(|_| {}).await.output(), "done\n", "{line}");
        let goes_on = Rig::script("claude", &format!("echo '{line}' >&2; sleep 0.2; echo '{DONE}'"), "");
        assert_eq!(goes_on.run(|_| {}).await.output(), "done", "{line}");
    }
}

#[tokio::test]
async fn silence_is_a_prompt_only_when_the_question_was_the_last_thing_printed() {
    let silent_after = async |kind, printed: &str| {
        let script = format!("echo 'Continue? (y/n)' >&2; sleep 0.2; {printed}; sleep 999");
        Rig::script(kind, &script, "").run(|request| request.clocks.stall = ROOMY).await.failed().0
    };
    let success = format!("echo '{DONE}'; echo 'Continue?'");
    let found = tokio::join!(
        silent_after("claude", r"printf '\n\033[?25h> '"),
        silent_after("claude", "echo installing"),
        silent_after("claude", "printf ..."),
        silent_after("claude", r#"echo '{"type":"system"}'"#),
        silent_after("plain-stdout", "echo answer"),
        silent_after("claude", &success),
    );
    assert_eq!(
        found,
        (InteractivePrompt, StallTimeout, StallTimeout, StallTimeout, StallTimeout, StallTimeout)
    );
}
