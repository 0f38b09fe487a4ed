//! `status`, `report`, `logs` and `events`.

use std::time::Duration;

use remuda_common::wire;
use remuda_proto::v1 as pb;
use serde_json::{Value, json};
use tonic::Code;

use crate::args::StepRef;
use crate::exit::{Exit, Failure, Result};
use crate::local::Hosting;
use crate::output::{self, json, status};
use crate::session::Session;
use crate::settings::Settings;

/// How often a local log is looked at while no process is running anything.
const LOG_POLL: Duration = Duration::from_millis(500);
const RUNS_LISTED: u32 = 50;

pub(super) async fn status(session: &mut Session, id: Option<String>, as_json: bool) -> Result<()> {
    if let Some(id) = id {
        let run = session.run(&id).await?;
        return show(session, &run, as_json).await;
    }
    let runs = session
        .runs(pb::ListRunsRequest {
            project: session.project.clone(),
            page_size: RUNS_LISTED,
            ..Default::default()
        })
        .await?;
    match (as_json, runs.is_empty()) {
        (true, _) => output::print(json!({"runs": runs.iter().map(json::run).collect::<Value>()})),
        (false, true) => output::print("There are no runs yet. Start one with `remuda run plan.md`."),
        (false, false) => output::print(status::runs(&runs)),
    };
    Ok(())
}

pub(super) async fn show(session: &mut Session, run: &pb::Run, json: bool) -> Result<()> {
    let steps = session.steps(&run.id).await?;
    if json {
        output::print(as_json(session, run, &steps).await?);
    } else {
        print_table(run, &steps);
    }
    Ok(())
}

/// The whole run as JSON, or else only its id, for a script to keep.
pub(super) async fn show_briefly(session: &mut Session, run: &pb::Run, json: bool) -> Result<()> {
    if json {
        return show(session, run, true).await;
    }
    output::print(&run.id);
    Ok(())
}

pub(super) fn print_table(run: &pb::Run, steps: &[pb::Step]) {
    output::print(status::steps(steps));
    steps
        .iter()
        .filter_map(status::failed_check)
        .for_each(|check| _ = output::print(format_args!("\n{check}")));
    output::print(format_args!("\n{}", status::headline(run)));
}

pub(super) async fn as_json(session: &mut Session, run: &pb::Run, steps: &[pb::Step]) -> Result<Value> {
    let (mut work, mut chores) = (Vec::new(), Vec::new());
    for step in steps {
        let output = match &step.output {
            Some(content) => {
                Some(String::from_utf8_lossy(&session.read_all(&run.project, content).await?).into_owned())
            }
            None => None,
        };
        if step.kind() == pb::StepKind::Chore { &mut chores } else { &mut work }
            .push(json::step(step, output));
    }
    let mut whole = json::run(run);
    (whole["steps"], whole["chores"]) = (work.into(), chores.into());
    Ok(whole)
}

pub(super) async fn report(session: &mut Session, id: &str, as_json: bool) -> Result<()> {
    let markdown = session
        .call(async |c| c.client.get_report(pb::GetReportRequest { run_id: id.to_owned() }).await)
        .await?
        .into_inner()
        .markdown;
    if as_json {
        output::print(json!({"run_id": id, "markdown": markdown}));
    } else {
        output::print_content(markdown.as_bytes());
    }
    Ok(())
}

pub(super) async fn logs(session: &mut Session, at: &StepRef) -> Result<()> {
    let step = session.steps(&at.run).await?.into_iter().find(|step| step.id == at.step);
    let step = step.ok_or_else(|| {
        Failure::usage(format!("run {0} has no step {1:?}; `remuda status {0}` lists them", at.run, at.step))
    })?;
    let mut missing = Failure::usage(format!("step {} has had no attempt yet", at.step));
    let mut shown = false;
    for (number, attempt) in (1..).zip(&step.attempts) {
        let outcome =
            attempt.failure.as_ref().map(|failure| format!(": {}", failure.summary)).unwrap_or_default();
        output::note(format_args!("--- attempt {number} on {}{outcome}", attempt.node));
        let read = session.call(async |c| {
            let mut pieces = c
                .client
                .read_transcript(pb::ReadTranscriptRequest { attempt_id: attempt.id.clone() })
                .await?
                .into_inner();
            let mut whole = Vec::new();
            loop {
                match pieces.message().await {
                    Ok(Some(piece)) => whole.extend_from_slice(&piece.data),
                    Ok(None) => return Ok(Ok(whole)),
                    Err(status) if matches!(status.code(), Code::NotFound | Code::FailedPrecondition) => {
                        return Ok(Err(status));
                    }
                    Err(status) => return Err(status),
                }
            }
        });
        match read.await? {
            Ok(transcript) => output::print_content(&transcript),
            Err(status) if attempt.failed_check.is_some() => {
                output::note(format_args!("({}; this is the failed check's output)", status.message()));
                output::print_content(&attempt.check_output);
            }
            Err(status) => {
                missing = status.into();
                continue;
            }
        }
        shown = true;
    }
    if shown { Ok(()) } else { Err(missing) }
}

pub(super) async fn events(settings: &Settings, mut after: u64, follow: bool) -> Result<Exit> {
    let mut session = Session::open(settings, Hosting::default()).await?;
    let project = session.project.clone();
    loop {
        // Waiting as the host would keep out the very commands whose events are awaited.
        let waits_here = follow && session.host().is_none();
        let request =
            pb::StreamEventsRequest { after_sequence: after, follow: waits_here, project: project.clone() };
        let read = async {
            let mut events = session.clients().client.stream_events(request).await?.into_inner();
            session.recovered();
            while let Some(event) = events.message().await?.and_then(|message| message.event) {
                after = event.sequence;
                if !output::print(wire::event_json(&event)) {
                    return Ok(false);
                }
            }
            Ok(follow)
        };
        match read.await {
            Err(status) => session.recover(status).await?,
            Ok(again) => {
                session.stop_hosting().await;
                if !again {
                    return Ok(Exit::Done);
                }
                tokio::time::sleep(LOG_POLL).await;
            }
        }
    }
}
