//! What the targets in `.fuzz/` run. Each function takes any bytes, and panics if a rule is broken.

use std::convert::Infallible;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use remuda_common::binding::BindingConfig;
use remuda_common::failure::Failure;
use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, Usage};

use crate::dialect::{Call, Framing, KINDS, Reader};
use crate::exec::{ExitStatus, OutputStream};
use crate::lines::{Assembler, Piece};
use crate::provider::{Binding, Providers};
use crate::spend::{Guard, Reservations, Tariff};
use crate::turn::TurnRequest;
use crate::vendor::{Anchors, Limits, Operation, ReplyReader, Request};

/// A binding of each kind, named for its kind.
static PROVIDERS: LazyLock<Providers> = LazyLock::new(|| {
    let configs = KINDS.iter().map(|kind| {
        let config = serde_json::json!({ "type": kind.name, "binary": "/bin/true" });
        let mut config: BindingConfig = serde_json::from_value(config).expect("the keys are a binding's");
        if kind.has_template {
            config.args = Some(vec!["{prompt}".to_owned()]);
        }
        if kind.name == "last-message-file" {
            config.output_file = Some("answer".to_owned());
        }
        (kind.name.to_owned(), config)
    });
    Providers::new(&configs.collect(), []).expect("every kind can be configured")
});

/// However a stream is cut into reads, it gives the lines that splitting it whole gives.
/// The first two bytes choose the limit on a line and the size of a read.
pub fn lines(input: &[u8]) {
    let [limit, read_size, stream @ ..] = input else { return };
    let limit = usize::from(*limit);
    let mut assembler = Assembler::new(limit);
    let mut found = Vec::new();
    for read in stream.chunks(usize::from(*read_size) + 1).chain([&b"\n"[..]]) {
        let Ok(()) = assembler.push(read, |piece| {
            found.push(match piece {
                Piece::Line(line) => Ok(line.to_vec()),
                Piece::TooLong(start) => Err(start.to_vec()),
            });
            Ok::<_, Infallible>(())
        });
    }
    let lines = stream.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let expected =
        lines.map(|line| if line.len() > limit { Err(line[..limit].to_vec()) } else { Ok(line.to_vec()) });
    assert_eq!(found, expected.collect::<Vec<_>>());
}

/// Every dialect reads any output without a panic, and comes to the same answer and usage however the
/// output is cut into reads. What follows a zero byte is taken for the CLI's usage log.
pub fn dialects(input: &[u8]) {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let output = parts.next().unwrap_or_default();
    let log = parts.next().unwrap_or_default();
    for kind in KINDS {
        let binding = PROVIDERS.require(kind.name).expect("each kind has a binding");
        let whole = replay(binding, output, usize::MAX, log);
        assert!(whole == replay(binding, output, 7, log), "{} depends on how its output is cut", kind.name);
    }
}

fn replay(
    binding: &Binding,
    output: &[u8],
    read_size: usize,
    log: &[u8],
) -> (Result<String, Failure>, Usage) {
    let now = Timestamp::UNIX_EPOCH;
    let request =
        TurnRequest { prompt: "Do it.".into(), script: Some("true".into()), ..TurnRequest::default() };
    let call = Call { now, entropy: 0, capped: true, ..request.call(binding, Path::new("/scratch")) };
    let launch = (binding.kind.launch)(&call).expect("every kind takes a plain request");
    let stream = match binding.output.framing {
        Framing::Pipe | Framing::Raw => OutputStream::Stdout,
        Framing::Terminal | Framing::Merged => OutputStream::Shared,
    };
    let mut guard = Guard::new(Tariff::default(), Cap::NONE, Amount::ZERO, false);
    let mut reader = Reader::new(&binding.output, launch.parsing, &mut guard, now);
    let read = output.chunks(read_size).try_for_each(|bytes| reader.push(stream, bytes, now));
    log.split(|&byte| byte == b'\n').for_each(|line| reader.record(line));
    reader.end_records();
    let status = ExitStatus::Exited(i32::from(output.ends_with(b"!")));
    let result = read.and_then(|()| reader.verdict(status, || Ok(Vec::new())));
    let result = result.map_err(|failure| reader.explain(failure));
    drop(reader);
    (result, guard.take_stock())
}

/// Each vendor's reader takes any body without a panic. A request that the gateway would send fits its allowance,
/// and reads back with the limit that it was given and the same input. The same bytes are then read as a reply,
/// which must not depend on how they are cut.
pub fn requests(input: &[u8]) {
    let allowance = Cap { usd: Some(Usd::from_micros(50_000_000)), tokens: None };
    for path in ["/messages", "/responses", "/chat/completions", "/models/gemini-2.5-flash:generateContent"] {
        let Operation::Generate { api, model } = Operation::of("POST", path) else { unreachable!("{path}") };
        let request = Request::read(api, model, Bytes::copy_from_slice(input));
        let is_bounded = request.is_bounded();
        let size = request.size(&Anchors::default());

        let mut reservations = Reservations::new(Tariff::default(), allowance);
        let _ = reservations.hold(&size);
        let in_flight = reservations.decide(Duration::ZERO).demand.unwrap_or_default().in_flight;
        assert!(allowance.covers(in_flight), "{path}");

        let (limited, _) = request.limit(Limits { output: Some(4321), is_capped: true });
        if is_bounded {
            let again = Request::read(api, model, limited).size(&Anchors::default());
            assert_eq!((again.output_limit, &again.model), (Some(4321), &size.model), "{path}");
            assert_eq!((again.input.is_some(), again.extras), (size.input.is_some(), size.extras), "{path}");
        }

        for is_stream in [false, true] {
            let usage_in_reads_of = |bytes: usize| {
                let mut reader = ReplyReader::new(api, &size, is_stream);
                input.chunks(bytes).for_each(|read| reader.push(read));
                reader.finish();
                (reader.reply().tokens, reader.reply().extras, reader.reply().has_final_usage())
            };
            assert_eq!(usage_in_reads_of(usize::MAX), usage_in_reads_of(7), "{path}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_do_not_depend_on_how_a_stream_is_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let stream = (0..rng.usize(..40)).map(|_| b"ab\r\n"[rng.usize(..4)]).collect::<Vec<_>>();
            lines(&[&[rng.u8(..6), rng.u8(..6)], &stream[..]].concat());
        }
    }

    #[test]
    fn dialects_do_not_depend_on_how_output_is_cut() {
        dialects(br#"{"type":"result","subtype":"success","result":"Done.","usage":{"output_tokens":5}}"#);
        dialects(b"\x1b[31mError: 429\r\n{\"type\":\n\0{}!");
    }
}
