//! `logs`: what a run's attempts said and did, as text or as the bytes that they printed.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

use console::style;
use remuda_proto::v1 as pb;
use tonic::{Code, Status};

use crate::args::LogsArgs;
use crate::client::{Client, Services};
use crate::exit::{Failure, Result};
use crate::output::{self, activity, harmless};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(300);
/// An attempt that has only just been assigned has no transcript yet either.
const READS_BEFORE_WARNING: u32 = 5;

/// An attempt, or the merge of its work.
struct Source<'a> {
    id: &'a str,
    heading: String,
    /// `None` for a merge.
    attempt: Option<&'a pb::Attempt>,
    has_ended: bool,
}

#[derive(Clone, Copy, Default)]
struct Place {
    offset: u64,
    is_finished: bool,
    /// Its node has no activity for it, as an older one has not. Its transcript stands in.
    lacks_activity: bool,
}

struct Printer {
    as_text: bool,
    places: HashMap<String, Place>,
    /// The source of the last thing that was printed.
    current: Option<String>,
    has_found_any: bool,
    /// Why the latest source could not be read.
    missing: Option<Status>,
}

pub(super) async fn run(client: &mut Client, args: &LogsArgs) -> Result<()> {
    let as_text = args.text || !args.raw && io::stdout().is_terminal();
    let mut printer =
        Printer { as_text, places: HashMap::new(), current: None, has_found_any: false, missing: None };
    let mut fruitless_reads = 0;
    loop {
        // Read first, so that the steps are at least as far on as it is.
        let is_going = args.follow && client.run(&args.run).await?.state() == pb::RunState::Running;
        let steps = chosen_steps(client, args).await?;
        for step in &steps {
            for source in sources(step, args.step.is_none(), as_text) {
                printer.print_news(client, &source).await?;
            }
        }
        let is_settled = args.step.is_some() && steps.iter().all(is_settled);
        if !is_going || is_settled || output::has_lost_reader() {
            break;
        }
        if let Some(status) = printer.missing.as_ref().filter(|_| !printer.has_found_any) {
            fruitless_reads += 1;
            if fruitless_reads == READS_BEFORE_WARNING {
                output::note(format_args!("warning: so far, {}", status.message()));
            }
        }
        tokio::time::sleep(FOLLOW_INTERVAL).await;
    }
    match printer.missing {
        _ if printer.has_found_any => Ok(()),
        Some(status) => Err(status.into()),
        None => {
            let name = args.step.as_ref().map_or(format!("run {}", args.run), |step| format!("step {step}"));
            let earlier = match client.run(&args.run).await?.previous_run_id.as_str() {
                "" => String::new(),
                earlier => format!(" in this run; `remuda logs {earlier}` has those of the run before"),
            };
            Err(Failure::usage(format!("{name} has had no attempt yet{earlier}")))
        }
    }
}

async fn chosen_steps(client: &mut Client, args: &LogsArgs) -> Result<Vec<pb::Step>> {
    let mut steps = client.steps(&args.run).await?;
    if let Some(id) = &args.step {
        steps.retain(|step| step.id == *id);
        if steps.is_empty() {
            return Err(Failure::usage(format!(
                "run {0} has no step {id:?}; `remuda status {0}` lists them",
                args.run
            )));
        }
    }
    // Remuda's trial of the base is listed after the steps that wait for it.
    steps.sort_by_key(|step| {
        step.attempts.first().and_then(|first| first.start_time).map(|time| (time.seconds, time.nanos))
    });
    Ok(steps)
}

/// It does no more until a person acts.
fn is_settled(step: &pb::Step) -> bool {
    !matches!(step.state(), pb::StepState::Pending | pb::StepState::Running) || !step.question.is_empty()
}

fn sources(step: &pb::Step, names_step: bool, with_merges: bool) -> Vec<Source<'_>> {
    let name = if names_step { format!("step {}, ", step.id) } else { String::new() };
    let mut sources = Vec::new();
    for (number, attempt) in (1..).zip(&step.attempts) {
        let outcome =
            attempt.failure.as_ref().map(|failure| format!(": {}", failure.summary)).unwrap_or_default();
        let heading = format!("--- {name}attempt {number} on {}{outcome}", attempt.node);
        sources.push(Source {
            id: &attempt.id,
            heading,
            attempt: Some(attempt),
            has_ended: attempt.end_time.is_some(),
        });
        if with_merges && !attempt.merge_attempt_id.is_empty() {
            let heading = format!("--- {name}attempt {number}, merged with the branch");
            let has_ended = step.state() != pb::StepState::Running;
            sources.push(Source { id: &attempt.merge_attempt_id, heading, attempt: None, has_ended });
        }
    }
    sources
}

/// Whether the node has nothing to give, rather than the connection having broken.
fn is_missing(status: &Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::FailedPrecondition | Code::Unimplemented)
}

impl Printer {
    /// Prints what the source has gained since the last call.
    async fn print_news(&mut self, client: &mut Client, source: &Source<'_>) -> Result<()> {
        let mut place = self.places.get(source.id).copied().unwrap_or_default();
        if place.is_finished {
            return Ok(());
        }
        let is_guest = client.is_local() && client.host().is_none();
        let read = client.call(async |services| match self.read(services, source, &mut place).await {
            // The process that hosts stops its node first. This one then takes over, and can read the rest.
            Err(status) if is_guest && status.code() == Code::FailedPrecondition => {
                Err(Status::unavailable(status.message()))
            }
            Err(status) if !is_missing(&status) => Err(status),
            read => Ok(read),
        });
        match (read.await?, source.attempt) {
            (Ok(()), Some(_)) => {
                self.has_found_any = true;
                if source.has_ended && place.offset == 0 {
                    self.introduce(source);
                }
            }
            (Err(status), Some(attempt)) if attempt.failed_check.is_some() => {
                self.has_found_any = true;
                self.introduce(source);
                output::note(format_args!("({}; this is the failed check's output)", status.message()));
                self.print_bytes(&attempt.check_output);
            }
            (Err(status), Some(_)) if source.has_ended && place.offset > 0 => {
                output::note(format_args!("warning: the rest cannot be read: {}", status.message()));
            }
            (Err(status), Some(_)) => self.missing = Some(status),
            (_, None) => {}
        }
        self.places.insert(source.id.to_owned(), Place { is_finished: source.has_ended, ..place });
        Ok(())
    }

    async fn read(
        &mut self,
        services: &mut Services,
        source: &Source<'_>,
        place: &mut Place,
    ) -> tonic::Result<()> {
        if self.as_text && !place.lacks_activity {
            match self.read_activity(services, source, place).await {
                Err(status) if is_missing(&status) && source.has_ended && place.offset == 0 => {
                    place.lacks_activity = true
                }
                read => return read,
            }
        }
        let request = pb::ReadTranscriptRequest { attempt_id: source.id.to_owned(), offset: place.offset };
        let mut pieces = services.client.read_transcript(request).await?.into_inner();
        // Gathered first, since a piece may end in the middle of a character or an escape sequence.
        let mut bytes = Vec::new();
        while let Some(piece) = pieces.message().await? {
            bytes.extend_from_slice(&piece.data);
        }
        if !bytes.is_empty() {
            self.introduce(source);
            self.print_bytes(&bytes);
            place.offset += bytes.len() as u64;
        }
        Ok(())
    }

    async fn read_activity(
        &mut self,
        services: &mut Services,
        source: &Source<'_>,
        place: &mut Place,
    ) -> tonic::Result<()> {
        let request =
            pb::ReadActivityRequest { attempt_id: source.id.to_owned(), offset: place.offset, follow: false };
        let mut pieces = services.client.read_activity(request).await?.into_inner();
        while let Some(piece) = pieces.message().await? {
            self.introduce(source);
            activity::paragraphs(&piece.entries).for_each(output::print_styled);
            place.offset = piece.next_offset;
        }
        Ok(())
    }

    /// Prints the source's heading, unless the last lines were its own. Raw bytes have stdout to themselves.
    fn introduce(&mut self, source: &Source<'_>) {
        if self.current.as_deref() == Some(source.id) {
            return;
        }
        if self.as_text {
            let gap = if self.current.is_some() { "\n" } else { "" };
            output::print_styled(format_args!("{gap}{}", style(harmless(&source.heading)).bold()));
        } else {
            output::note(&source.heading);
        }
        self.current = Some(source.id.to_owned());
    }

    fn print_bytes(&self, bytes: &[u8]) {
        if self.as_text {
            output::print(harmless(String::from_utf8_lossy(bytes).trim_end()));
        } else {
            output::print_content(bytes);
        }
    }
}
