//! Feeding bytes to a dialect, with no process.

use std::path::Path;

use jiff::Timestamp;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::usage::{Amount, Cap, Usage};

use crate::dialect::{Call, Launch, Reader, Summary};
use crate::exec::{ExitStatus, OutputStream};
use crate::provider::{Binding, Providers};
use crate::spend::{Guard, Tariff};
use crate::testing::providers;
use crate::turn::TurnRequest;

pub(super) struct Replay {
    providers: Providers,
    pub(super) request: TurnRequest,
    pub(super) resume: Option<String>,
    pub(super) capped: bool,
    pub(super) now: Timestamp,
    pub(super) chunk: usize,
    /// Lines of the CLI's own records.
    pub(super) records: String,
    pub(super) answer_file: String,
}

pub(super) struct Replayed {
    pub(super) result: Result<String, Failure>,
    /// A line ended the turn before its exit.
    pub(super) ended_early: bool,
    pub(super) facts: Summary,
    pub(super) usage: Usage,
}

impl Replayed {
    #[track_caller]
    pub(super) fn failed(&self) -> (Category, Option<Cause>) {
        let failure = self.result.as_ref().map(String::len).unwrap_err();
        (failure.category, failure.cause())
    }
}

impl Replay {
    pub(super) fn new(kind: &str, more: &str) -> Self {
        Self {
            providers: providers(&format!("[it]\ntype = {kind:?}\nbinary = '/bin/true'\n{more}"), &[])
                .unwrap(),
            request: TurnRequest {
                prompt: "Do it.".into(),
                directory: "/work".into(),
                ..TurnRequest::default()
            },
            resume: None,
            capped: false,
            now: Timestamp::UNIX_EPOCH,
            chunk: usize::MAX,
            records: String::new(),
            answer_file: String::new(),
        }
    }

    fn binding(&self) -> &Binding {
        self.providers.binding("it").unwrap()
    }

    pub(super) fn launch(&self) -> Result<Launch, Failure> {
        (self.binding().kind.launch)(&Call {
            resume: self.resume.as_deref(),
            capped: self.capped,
            now: self.now,
            entropy: 7,
            ..self.request.call(self.binding(), Path::new("/scratch"))
        })
    }

    pub(super) fn command_line(&self) -> String {
        self.launch().unwrap().args.join(" ")
    }

    /// Lines on the terminal, then an exit code.
    pub(super) fn lines(&self, lines: &[&str], code: i32) -> Replayed {
        self.play(
            &[(OutputStream::Shared, (lines.join("\r\n") + "\r\n").as_bytes())],
            ExitStatus::Exited(code),
        )
    }

    pub(super) fn play(&self, output: &[(OutputStream, &[u8])], status: ExitStatus) -> Replayed {
        let tariff = Tariff { requested_model: self.request.model.clone(), ..Tariff::default() };
        let mut guard = Guard::new(tariff, Cap::NONE, Amount::ZERO, false);
        let mut reader =
            Reader::new(&self.binding().output, self.launch().unwrap().parsing, &mut guard, self.now);
        let read = output.iter().try_for_each(|&(stream, bytes)| {
            bytes.chunks(self.chunk).try_for_each(|chunk| reader.push(stream, chunk, self.now))
        });
        self.records.lines().for_each(|line| reader.record(line.as_bytes()));
        reader.end_records();
        let result = read.and_then(|()| reader.verdict(status, || Ok(self.answer_file.clone().into())));
        let result = result.map_err(|failure| reader.explain(failure));
        Replayed { result, ended_early: read.is_err(), facts: reader.into_summary(), usage: guard.usage() }
    }
}
