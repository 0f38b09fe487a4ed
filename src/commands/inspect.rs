//! `status`, `report` and `events`.

use std::time::Duration;

use remuda_common::wire;
use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use crate::args::{RunState, StatusArgs};
use crate::client::Client;
use crate::exit::{Exit, Result};
use crate::local::Hosting;
use crate::output::{self, json, status};
use crate::settings::Settings;

/// How often a local log is looked at while no process is running anything.
const LOG_POLL: Duration = Duration::from_millis(500);

/// What stands for a run on stdout.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Printed {
    Table,
    Json,
    /// The output of its one step.
    Output,
}

impl Printed {
    pub(super) fn json_or_table(as_json: bool) -> Self {
        if as_json { Self::Json } else { Self::Table }
    }

    /// A line for people, which goes to stderr where a program may be reading stdout.
    pub(super) fn remark(self, line: &str) {
        match self {
            Self::Table => output::print(line),
            Self::Json | Self::Output => output::note(line),
        }
    }
}

pub(super) async fn status(client: &mut Client, args: StatusArgs, as_json: bool) -> Result<()> {
    if let Some(id) = &args.run {
        let run = client.run(id).await?;
        return show(client, &run, Printed::json_or_table(as_json)).await;
    }
    let filter = pb::ListRunsRequest {
        states: args.state.iter().map(|&state| pb::RunState::from(state).into()).collect(),
        metadata: args.meta.into_iter().collect(),
        batch: args.batch.unwrap_or_default(),
        ..Default::default()
    };
    let is_wanted = |run: &pb::Run| {
        (filter.states.is_empty() || filter.states.contains(&run.state))
            && filter.metadata.iter().all(|(key, value)| run.metadata.get(key) == Some(value))
            && (filter.batch.is_empty() || run.batch == filter.batch)
            // Ids sort by time.
            && args.before.as_ref().is_none_or(|before| run.id < *before)
    };
    let limit = args.limit as usize;
    let mut runs = client.find_runs(filter.clone(), limit + 1, is_wanted).await?;
    let has_more = runs.len() > limit;
    runs.truncate(limit);
    let next = runs.last().filter(|_| has_more).map(|last| &last.id);
    if as_json {
        output::print(json!({"runs": runs.iter().map(json::run).collect::<Value>(), "next_before": next}));
    } else if !runs.is_empty() {
        output::print_styled(status::runs(&runs));
        if let Some(id) = next {
            output::note(format_args!("There are more; add `--before {id}` to see them."));
        }
    } else if filter == pb::ListRunsRequest::default() && args.before.is_none() {
        output::print("There are no runs yet. Start one with `remuda run plan.md`.");
    } else {
        output::print("No run matches.");
    }
    Ok(())
}

impl From<RunState> for pb::RunState {
    fn from(state: RunState) -> Self {
        match state {
            RunState::Running => Self::Running,
            RunState::Paused => Self::Paused,
            RunState::Succeeded => Self::Succeeded,
            RunState::Failed => Self::Failed,
            RunState::Canceled => Self::Canceled,
        }
    }
}

pub(super) async fn show(client: &mut Client, run: &pb::Run, printed: Printed) -> Result<()> {
    let steps = client.steps(&run.id).await?;
    print_run(client, run, &steps, printed).await
}

pub(super) async fn print_run(
    client: &mut Client,
    run: &pb::Run,
    steps: &[pb::Step],
    printed: Printed,
) -> Result<()> {
    let paragraphs = steps
        .iter()
        .flat_map(|step| [status::last_words(step), status::failed_check(step), status::remarks(step)])
        .flatten();
    match printed {
        Printed::Json => output::print(as_json(client, run, steps).await?),
        Printed::Table => {
            output::print_styled(status::steps(steps));
            for paragraph in paragraphs.chain(status::next_commands(run, steps)) {
                output::print(format_args!("\n{paragraph}"));
            }
            output::print_styled(format_args!("\n{}", status::headline(run)));
        }
        Printed::Output => {
            if let Some(content) = steps.first().and_then(|step| step.output.as_ref()) {
                let mut text = client.read(&run.project, content).await?;
                if !text.is_empty() && !text.ends_with(b"\n") {
                    text.push(b'\n');
                }
                output::print_content(&text);
            }
            paragraphs.for_each(output::note);
            output::note_styled(status::headline(run));
        }
    }
    Ok(())
}

async fn as_json(client: &mut Client, run: &pb::Run, steps: &[pb::Step]) -> Result<Value> {
    let (mut work, mut chores) = (Vec::new(), Vec::new());
    for step in steps {
        let output = match &step.output {
            Some(content) => {
                Some(String::from_utf8_lossy(&client.read(&run.project, content).await?).into_owned())
            }
            None => None,
        };
        let list = if step.kind() == pb::StepKind::Chore { &mut chores } else { &mut work };
        list.push(json::step(step, output));
    }
    let mut whole = json::run(run);
    whole["steps"] = work.into();
    whole["chores"] = chores.into();
    Ok(whole)
}

pub(super) async fn report(client: &mut Client, id: &str, as_json: bool) -> Result<()> {
    let markdown = client.report(id).await?;
    if as_json {
        output::print(json!({"run_id": id, "markdown": markdown}));
    } else {
        output::print_content(markdown.as_bytes());
    }
    Ok(())
}

pub(super) async fn events(settings: &Settings, mut after: u64, follow: bool) -> Result<Exit> {
    let mut client = Client::open(settings, Hosting::controller_only()).await?;
    let project = client.project.clone();
    loop {
        // Hosting the controller while it waits would lock out the commands whose events it waits for.
        let waits_here = follow && client.host().is_none();
        let request =
            pb::StreamEventsRequest { after_sequence: after, follow: waits_here, project: project.clone() };
        let read = async {
            let mut events = client.services().client.stream_events(request).await?.into_inner();
            client.recovered();
            while let Some(event) = events.message().await?.and_then(|message| message.event) {
                after = event.sequence;
                if output::try_print(wire::event_json(&event)).is_err() {
                    return Ok(false);
                }
            }
            Ok(follow)
        };
        match read.await {
            Err(status) => client.recover(status).await?,
            Ok(again) => {
                client.stop_hosting().await;
                if !again {
                    return Ok(Exit::Done);
                }
                tokio::time::sleep(LOG_POLL).await;
            }
        }
    }
}
