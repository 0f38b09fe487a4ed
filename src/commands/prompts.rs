//! Asks the person at the terminal for the approvals, sign-offs and answers that a paused run waits for.

use std::io::{self, IsTerminal, Write};

use remuda_proto::v1 as pb;
use remuda_system::process::{discard_typed_input, is_in_background};

use super::diff;
use super::steer::{self, Steering};
use crate::args::DiffArgs;
use crate::client::Client;
use crate::exit::{Exit, Result};
use crate::output::{self, join, status};

const FILES_NAMED: usize = 10;

/// A job in the background would be stopped if it read the terminal.
pub(super) fn is_attended() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal() && !is_in_background()
}

/// Asks about each step that waits for a person. True if any of them may now go on.
pub(super) async fn ask_about(client: &mut Client, run: &pb::Run) -> Result<bool> {
    for step in client.steps(&run.id).await? {
        let steering = match step.wait.as_ref().map(pb::Wait::reason) {
            Some(pb::WaitReason::Approval) => ask_for_approval(&step).await,
            Some(pb::WaitReason::SignOff) => ask_for_sign_off(client, run, &step).await?,
            Some(pb::WaitReason::Answer) => ask_for_answer(&step).await,
            _ => None,
        };
        let Some(steering) = steering else { continue };
        match steer::send(client, &run.id, &steering).await {
            // Somebody may have seen to the step meanwhile, or the words were too long.
            Err(failure) if failure.exit == Exit::Usage => output::note(failure.message),
            sent => drop(sent?),
        }
        return Ok(true);
    }
    Ok(false)
}

/// The next line, trimmed. It is empty at the end of the input.
async fn read_line(prompt: &'static str) -> String {
    let read = tokio::task::spawn_blocking(move || {
        // Whatever was typed while the run was going is no answer to a question that had not been asked.
        discard_typed_input();
        let _ = write!(io::stderr(), "{prompt}");
        let line = io::stdin().lines().next();
        if line.is_none() {
            // Ctrl-D does not end the prompt's line, as Enter does.
            let _ = writeln!(io::stderr());
        }
        line?.ok()
    });
    read.await.ok().flatten().unwrap_or_default().trim().to_owned()
}

fn name(step: &pb::Step) -> String {
    format!("Step {} ({})", step.id, status::title(&step.title))
}

/// The prompt may stand for hours, and the reply must not apply to whatever the step has done meanwhile.
fn seen(step: &pb::Step) -> Option<String> {
    Some(step.attempts.last().map(|attempt| attempt.id.clone()).unwrap_or_default())
}

async fn ask_for_approval(step: &pb::Step) -> Option<Steering> {
    output::note(format_args!("\n{} needs your approval.", name(step)));
    loop {
        match read_line("Start it? [y]es, [s]kip it, or [l]ater: ").await.to_lowercase().as_str() {
            "y" | "yes" => return Some(Steering::Approve { step: step.id.clone(), seen: seen(step) }),
            "s" | "skip" => return Some(Steering::Skip(step.id.clone())),
            "" | "l" | "later" | "n" | "no" => return None,
            _ => {}
        }
    }
}

async fn ask_for_sign_off(client: &mut Client, run: &pb::Run, step: &pb::Step) -> Result<Option<Steering>> {
    output::note(format_args!("\n{} is ready for your sign-off.", name(step)));
    [status::last_words(step), status::remarks(step)].into_iter().flatten().for_each(output::note);
    let files = join(step.changed_files.iter().take(FILES_NAMED).map(|change| &change.path), ", ");
    output::note(match (step.changed_file_count as usize).checked_sub(FILES_NAMED + 1) {
        _ if files.is_empty() => "It changed no file.".to_owned(),
        None => format!("It changed: {files}"),
        Some(more) => format!("It changed: {files}, and {} more", more + 1),
    });
    loop {
        match read_line("Merge it? [y]es, [d]iff, [c]hange something, or [l]ater: ")
            .await
            .to_lowercase()
            .as_str()
        {
            "y" | "yes" => return Ok(Some(Steering::Approve { step: step.id.clone(), seen: seen(step) })),
            "d" | "diff" => {
                let args = DiffArgs { run: run.id.clone(), step: Some(step.id.clone()), stat: false };
                diff::run(client, &args, false).await.unwrap_or_else(|failure| output::note(failure.message));
            }
            "c" | "change" => {
                let text = read_line("What should the agent change? ").await;
                if !text.is_empty() {
                    return Ok(Some(Steering::Tell { step: step.id.clone(), text }));
                }
            }
            "" | "l" | "later" | "n" | "no" => return Ok(None),
            _ => {}
        }
    }
}

async fn ask_for_answer(step: &pb::Step) -> Option<Steering> {
    output::note(format_args!("\n{} asks:\n{}", name(step), status::indented(&step.question)));
    let text = read_line("Your answer, or nothing to leave it for later: ").await;
    (!text.is_empty()).then(|| Steering::Answer { step: step.id.clone(), text, seen: seen(step) })
}
