//! What the real CLIs printed, what vendors' errors say, and mutations of both.

use std::fs;
use std::sync::LazyLock;

use proptest::prelude::*;
use remuda_common::failure::{Category, Cause};
use remuda_common::usage::Tokens;
use serde_json::Value;

use super::replay::{Replay, Replayed};
use crate::dialect::KINDS;
use crate::exec::{ExitStatus, OutputStream};
use crate::testing::{fixture, seeded};

static RECORDINGS: LazyLock<Vec<Value>> = LazyLock::new(|| cases("transcripts/index.json"));

fn cases(name: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().into_iter().flatten().map(text)
}

fn recorded(name: &str) -> Vec<u8> {
    fs::read(fixture("transcripts").join(name)).unwrap()
}

fn replay(recording: &Value, chunk: usize) -> Replayed {
    replay_output(recording, &recorded(text(&recording["file"])), chunk)
}

fn replay_output(recording: &Value, output: &[u8], chunk: usize) -> Replayed {
    let mut replay = Replay::new(text(&recording["cli"]), "");
    let mut argv = list(&recording["argv"]).flat_map(|arg| arg.split('='));
    replay.resume =
        argv.find(|arg| ["resume", "--resume", "--session"].contains(arg)).and(argv.next()).map(Into::into);
    replay.chunk = chunk;
    replay.answer_file = text(&recording["last_message"]).into();
    replay.records =
        list(&recording["state_files"]).map(|name| String::from_utf8(recorded(name)).unwrap()).collect();
    if recording["file"] == "codex/resume.out" {
        // Between the two runs in its state file.
        replay.now = "2026-12-25T11:28:45Z".parse().unwrap();
    }
    let status =
        recording["exit_code"].as_i64().map_or(ExitStatus::KILLED, |code| ExitStatus::Exited(code as i32));
    replay.play(&[(OutputStream::Shared, output)], status)
}

/// The cause that a recording's true cause has in the contract's terms, where its output shows it.
fn required_cause(recording: &Value) -> Option<Cause> {
    Some(match text(&recording["expected"]["cause"]) {
        _ if recording["file"] == "claude/root.out" => Cause::RunningAsRoot,
        _ if recording["file"] == "opencode/unknown-model.out" => Cause::ProviderService,
        _ if recording["signal_sent"].is_string() => return None,
        "authentication" => Cause::Authentication,
        "rate_limit" => Cause::RateLimit,
        "quota" => Cause::Quota,
        "context_overflow" => Cause::ContextWindow,
        "provider_error" | "overloaded" => Cause::ProviderService,
        "model_not_found" => Cause::ModelAccess,
        "network" | "no_response" => Cause::Network,
        "invalid_request" | "unknown_session" | "refusal" | "prompt_not_sent" | "prompt_too_large" => {
            Cause::InvalidRequest
        }
        "max_turns" | "budget" => Cause::MaxTurns,
        _ => return None,
    })
}

#[test]
fn every_recording_gives_its_outcome_whatever_the_chunking() {
    let mut wrong = Vec::new();
    for (recording, chunk) in
        RECORDINGS.iter().flat_map(|recording| [1, 61, 4096, usize::MAX].map(|chunk| (recording, chunk)))
    {
        let (file, expected) = (text(&recording["file"]), &recording["expected"]);
        let Replayed { result, facts, .. } = replay(recording, chunk);
        let is_right = match (file, &result) {
            // Codex starts a new thread in silence; the request was to resume one.
            ("codex/resume-unknown-name.out", _) => result.is_err() && facts.unknown_session,
            // Every text frame is part of its answer.
            ("opencode/aside.out", _) => result.as_deref() == Ok("Let me check.\nFinal answer."),
            (_, Ok(output)) => {
                expected["outcome"] == "success"
                    && expected["text"] == **output
                    && facts.session.as_deref() == expected["session_id"].as_str()
            }
            (_, Err(failure)) => {
                expected["outcome"] == "failure"
                    && [Category::ProviderRejected, Category::ProviderRuntime].contains(&failure.category)
                    && required_cause(recording).is_none_or(|cause| failure.cause() == Some(cause))
                    && facts.unknown_session == (expected["cause"] == "unknown_session")
                    && facts.false_start == (file == "opencode/database-race.out")
            }
        };
        if !is_right {
            wrong.push(format!("{file} in chunks of {chunk}: {result:?}"));
        }
    }
    assert_eq!((wrong, RECORDINGS.len()), (vec![], 133));
}

#[test]
fn skipping_previews_changes_nothing_that_is_learned_from_a_recording() {
    let learned = |Replayed { result, facts, usage, .. }: Replayed| {
        (result, usage, facts.session, facts.model, facts.signal, facts.tool_calls)
    };
    for cli in ["claude", "pi", "copilot"] {
        for start in Replay::new(cli, "").launch().unwrap().parsing.dialect.previews() {
            let mut seen = false;
            for recording in RECORDINGS.iter().filter(|recording| recording["cli"] == cli) {
                let output = String::from_utf8(recorded(text(&recording["file"]))).unwrap();
                seen |= output.contains(start);
                let respelled = output.replace(start, &start.replacen(':', ": ", 1));
                let parsed = replay_output(recording, respelled.as_bytes(), usize::MAX);
                assert_eq!(learned(replay(recording, usize::MAX)), learned(parsed), "{}", recording["file"]);
            }
            assert!(seen, "no recording of {cli} has {start}");
        }
    }
}

#[test]
fn every_recording_that_shows_its_usage_is_counted_once() {
    // Their usage is in state files that were not recorded, or nowhere.
    let unseen = [
        "codex/length.out",
        "codex/sigkill.out",
        "codex/resume-unknown-name.out",
        "opencode/subagent.out",
        "opencode/sigterm.out",
        "opencode/context-then-ok.out",
        "gemini/sigterm.out",
        "gemini/loop-detected.out",
    ];
    let mut wrong = Vec::new();
    for recording in RECORDINGS.iter().filter(|recording| recording["cli"] != "copilot") {
        let (file, expected) = (text(&recording["file"]), &recording["expected"]);
        if unseen.contains(&file) || expected["usage"].is_null() {
            continue;
        }
        let usage = replay(recording, usize::MAX).usage;
        let count = |key| expected["usage"][key].as_u64().unwrap();
        let (input, cache_read, output) =
            (count("input_tokens"), count("cache_read_tokens"), count("output_tokens"));
        let is_priced = match expected["cost_usd"].as_f64() {
            // The CLI's figure is a guess.
            _ if file == "claude/unknown-model.out" => usage.unpriced_model() == Some("house-model-1"),
            cost => cost.is_none_or(|cost| (cost * 1e6).round() as u64 == usage.charge().usd.micros()),
        };
        if usage.tokens() != (Tokens { input, cache_read, cache_write: 0, output }) || !is_priced {
            wrong.push(format!("{file}: {usage:?}"));
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn denied_tool_calls_are_counted() {
    for recording in RECORDINGS.iter().filter(|recording| recording["expected"]["outcome"] == "success") {
        let shows_denial =
            text(&recording["scenario"]).starts_with("permission-den") && recording["cli"] != "codex";
        let denials = replay(recording, usize::MAX).facts.permission_denials;
        assert_eq!(denials, u32::from(shows_denial), "{}", recording["file"]);
    }
}

#[test]
fn every_vendor_error_gives_its_cause_and_reset_time() {
    let cases = cases("vendor-errors.json");
    let mut wrong = Vec::new();
    for case in &cases {
        // That case is Gemini's plain text output, which the shipped binding never asks for.
        let kind = if case["id"] == "gemini-retry-recovers" { "plain-stdout" } else { text(&case["cli"]) };
        let mut replay = Replay::new(kind, &format!("env.TZ = {}", case["tz"]));
        replay.now = text(&case["now"]).parse().unwrap();
        replay.answer_file = "Done.".into();
        let lines: Vec<_> = list(&case["stderr"]).chain(list(&case["stdout"])).collect();
        let failure = replay.lines(&lines, case["exit_code"].as_i64().unwrap() as i32).result.err();
        let found = failure.map(|failure| (failure.cause().map_or("", Cause::name), failure.resets_at));
        let expected =
            (case["failed"] == true).then(|| (text(&case["cause"]), text(&case["resets_at"]).parse().ok()));
        if found != expected {
            wrong.push(format!("{}: {found:?}", case["id"]));
        }
    }
    assert_eq!((wrong, cases.len()), (vec![], 54));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, ..seeded() })]

    #[test]
    fn no_dialect_panics_or_swells_on_a_mutated_recording(
        recording: prop::sample::Index,
        other_kind: Option<prop::sample::Index>,
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..8usize), 0..40),
        code in 0..2i32,
    ) {
        let recording = recording.get(&RECORDINGS);
        let mut parts: Vec<_> = recorded(text(&recording["file"])).split(|&byte| byte == b':').map(<[u8]>::to_vec).collect();
        for (at, choice) in edits {
            let values: [&[u8]; 8] =
                [b"18446744073709551615", b"-1", b"1e999", b"null", b"[{}]", b"\"\\ud83d\"", b"\"\xff\"", b"\n"];
            let part = at.get_mut(&mut parts);
            let end = part.iter().position(|byte| b",}".contains(byte)).unwrap_or(0);
            part.splice(..end, values[choice].iter().copied());
        }
        let bytes = parts.join(&b':');
        let kind = other_kind.map_or(text(&recording["cli"]), |index| index.get(KINDS).name);
        let mut replay = Replay::new(kind, if kind == "last-message-file" { "output_file = 'out'" } else { "" });
        replay.request.script = Some(String::new());
        replay.records = String::from_utf8_lossy(&bytes).into();
        let stream = if ["claude-wrapper", "plain-stdout"].contains(&kind) { OutputStream::Stdout } else { OutputStream::Shared };
        let played = replay.play(&[(stream, &bytes)], ExitStatus::Exited(code));
        prop_assert!(played.result.unwrap_or_default().len() <= 3 * bytes.len());
        prop_assert!(played.usage.models.len() <= remuda_common::usage::Usage::MAX_MODELS);
    }
}
