//! `cancel`, `pause`, `resume`, `approve`, `stop`, `tell`, `answer`, `retry` and `skip`.

use remuda_common::wire::STEERING;
use remuda_proto::v1 as pb;

use super::inspect::{self, Printed};
use super::options::Layers;
use crate::args::RetryArgs;
use crate::client::{Client, Services};
use crate::exit::{Failure, Result};
use crate::files;
use crate::git::current_root;
use crate::output::{self, status};
use crate::settings::Settings;

#[derive(Clone)]
pub(super) enum Steering {
    Cancel,
    Pause,
    Resume,
    /// `seen` is the latest attempt that the person was shown, if they were shown the step.
    Approve {
        step: String,
        seen: Option<String>,
    },
    Stop(String),
    Tell {
        step: String,
        text: String,
    },
    Answer {
        step: String,
        text: String,
        seen: Option<String>,
    },
    /// The request lacks its run, its caller and its key.
    Retry(Box<pb::RetryStepRequest>),
    Skip(String),
}

impl Steering {
    /// What was done, in words that a step's id completes.
    fn done_to_step(&self) -> Option<(&'static str, &str)> {
        match self {
            Self::Approve { step, .. } => Some(("Approved", step)),
            Self::Stop(step) => Some(("Stopping", step)),
            Self::Tell { step, .. } => Some(("Sent your message to", step)),
            Self::Answer { step, .. } => Some(("Answered", step)),
            Self::Retry(request) => Some(("Retrying", &request.step_id)),
            Self::Skip(step) => Some(("Skipped", step)),
            Self::Cancel | Self::Pause | Self::Resume => None,
        }
    }

    /// These bring the caller's environment, since they can start a run or take one over.
    fn sets_going(&self) -> bool {
        matches!(self, Self::Resume | Self::Retry(_) | Self::Skip(_))
    }
}

/// A message as it was given on the command line.
pub(super) fn read_text(text: String) -> Result<String> {
    if text == "-" { files::read_prompt_from_stdin() } else { Ok(text) }
}

pub(super) async fn cancel_batch(client: &mut Client, batch: String, as_json: bool) -> Result<()> {
    let request = pb::CancelBatchRequest { project: client.project.clone(), batch };
    let run_ids = client.ask(async |c| c.client.cancel_batch(request.clone()).await).await?.run_ids;
    let batch = request.batch;
    output::print(match run_ids.len() {
        _ if as_json => serde_json::json!({"batch": batch, "run_ids": run_ids}).to_string(),
        0 => format!("Batch {batch} has no unfinished run in this project."),
        1 => format!("Cancelled 1 run of batch {batch}."),
        count => format!("Cancelled {count} runs of batch {batch}."),
    });
    Ok(())
}

pub(super) async fn retry(client: &mut Client, settings: &Settings, args: RetryArgs) -> Result<()> {
    let RetryArgs { at, note, model, provider, checks_only } = args;
    if [&note, &model, &provider].into_iter().flatten().any(|given| given.trim().is_empty()) {
        return Err(Failure::usage(
            "--note, --model and --provider cannot be empty; give a value, or leave the flag out",
        ));
    }
    if checks_only || note.is_some() || model.is_some() || provider.is_some() {
        client.require(STEERING, "flags for `retry`").await?;
    }
    let layers = provider.as_ref().map(|_| Layers::load(settings, current_root())).transpose()?;
    let request = pb::RetryStepRequest {
        step_id: at.step,
        note: note.map(read_text).transpose()?.unwrap_or_default(),
        model: model.unwrap_or_default(),
        provider: provider.unwrap_or_default(),
        bindings: layers.map(|layers| layers.bindings()).unwrap_or_default(),
        checks_only,
        ..Default::default()
    };
    steer(client, &at.run, Steering::Retry(request.into()), settings.global.json).await
}

pub(super) async fn steer(client: &mut Client, id: &str, steering: Steering, json: bool) -> Result<()> {
    let caller = if steering.sets_going() { client.caller()? } else { None };
    if client.host().is_some() && steering.sets_going() {
        // This process would cut the run's turns off a moment after it had started them.
        client.go_on_without_nodes().await;
    }
    let run = send_as(client, id, &steering, caller).await?;
    if json {
        inspect::show(client, &run, Printed::Json).await?;
    } else {
        // It names the run, since `last` may have meant another than the user thought.
        if let Some((done, step)) = steering.done_to_step() {
            output::note(format_args!("{done} step {step} of “{}”.", status::title(&run.title)));
        }
        if run.id != id {
            output::note(format_args!(
                "Run {id} had ended, so a new run goes on with all of its unfinished steps."
            ));
        }
        output::print_styled(status::headline(&run));
    }
    if client.host().is_none() || matches!(steering, Steering::Pause) {
        return Ok(());
    }
    if run.end_time.is_none() {
        output::note(format_args!(
            "Nothing is running it now. Go on with `remuda watch {}`, or run the plan again.",
            run.id
        ));
    } else if run.state() == pb::RunState::Succeeded
        && !run.branch.is_empty()
        && !matches!(steering, Steering::Cancel)
    {
        output::note(format_args!("Bring branch {} up to date with `remuda fetch {}`.", run.branch, run.id));
    }
    Ok(())
}

/// For a command that is following the run already. Gives the run as it then stands.
pub(super) async fn send(client: &mut Client, id: &str, steering: &Steering) -> Result<pb::Run> {
    send_as(client, id, steering, None).await
}

async fn send_as(
    client: &mut Client,
    id: &str,
    steering: &Steering,
    caller: Option<pb::LocalCaller>,
) -> Result<pb::Run> {
    // The call is repeated if its connection breaks, and a message must not be given twice.
    let key = format!("{:016x}", fastrand::u64(..));
    let sent =
        client.call(async |c| call(c, id.to_owned(), steering.clone(), caller.clone(), key.clone()).await);
    Ok(sent.await?.unwrap_or_default())
}

async fn call(
    Services { client, .. }: &mut Services,
    run_id: String,
    steering: Steering,
    caller: Option<pb::LocalCaller>,
    idempotency_key: String,
) -> tonic::Result<Option<pb::Run>> {
    Ok(match steering {
        Steering::Cancel => client.cancel_run(pb::CancelRunRequest { run_id }).await?.into_inner().run,
        Steering::Pause => client.pause_run(pb::PauseRunRequest { run_id }).await?.into_inner().run,
        Steering::Resume => {
            let request = pb::ResumeRunRequest { run_id, caller, ..Default::default() };
            client.resume_run(request).await?.into_inner().run
        }
        Steering::Approve { step, seen } => {
            let request = pb::ApproveStepRequest { run_id, step_id: step, seen_attempt_id: seen };
            client.approve_step(request).await?.into_inner().run
        }
        Steering::Stop(step_id) => {
            client.stop_step(pb::StopStepRequest { run_id, step_id }).await?.into_inner().run
        }
        Steering::Tell { step, text } => {
            client
                .tell_step(pb::TellStepRequest { run_id, step_id: step, text, idempotency_key })
                .await?
                .into_inner()
                .run
        }
        Steering::Answer { step, text, seen } => {
            let request =
                pb::AnswerStepRequest { run_id, step_id: step, text, idempotency_key, seen_attempt_id: seen };
            client.answer_step(request).await?.into_inner().run
        }
        Steering::Retry(request) => {
            client
                .retry_step(pb::RetryStepRequest { run_id, caller, idempotency_key, ..*request })
                .await?
                .into_inner()
                .run
        }
        Steering::Skip(step_id) => {
            client.skip_step(pb::SkipStepRequest { run_id, step_id, caller }).await?.into_inner().run
        }
    })
}
