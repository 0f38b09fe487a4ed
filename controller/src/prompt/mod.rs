//! Builds the prompt for a turn. A prompt is a list of pieces of content, so that large ones stay blobs.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod draft;
mod guidance;
mod review;
mod work;

use remuda_common::content::Content;
use remuda_common::limits::INLINE_BYTES;

pub(crate) use self::draft::{DraftReply, Exchange, draft_prompt, read_draft_reply};
pub(crate) use self::guidance::{follow_up, may_ask};
use crate::model::{Attempt, Purpose, Task};
use crate::scheduler::Run;

/// The prompt for an attempt's turn. `kind` is the type of the binding that runs it.
pub(crate) fn for_turn(run: &Run, attempt: &Attempt, kind: &str) -> Vec<Content> {
    let mut prompt = Prompt::default();
    let index = attempt.steps[0];
    let step = &run.step(index).spec;
    match (&step.task, &run.spec.purpose) {
        (Task::Work, Purpose::Plan(_)) => work::describe(&mut prompt, run, &attempt.steps, kind),
        (Task::Work, Purpose::Sync(_)) => work::describe_sync(&mut prompt, run, index),
        (Task::Work | Task::Draft, _) => prompt.content(&step.text),
        _ => review::describe(&mut prompt, run, index, kind),
    }
    work::explain_workspace(&mut prompt, run);
    guidance::invite_questions(&mut prompt, run, index);
    work::explain_retry(&mut prompt, run, index);
    guidance::all_messages(&mut prompt, run, attempt);
    prompt.finish()
}

#[derive(Default)]
struct Prompt {
    parts: Vec<Content>,
    pending: Vec<u8>,
}

impl Prompt {
    fn text(&mut self, text: &str) {
        self.pending.extend_from_slice(text.as_bytes());
    }

    fn content(&mut self, content: &Content) {
        match content {
            Content::Inline(bytes) => self.pending.extend_from_slice(bytes),
            Content::Blob(_) => {
                self.flush();
                self.parts.push(content.clone());
            }
        }
    }

    fn flush(&mut self) {
        self.parts
            .extend(self.pending.chunks(INLINE_BYTES).map(|chunk| Content::Inline(chunk.to_vec().into())));
        self.pending.clear();
    }

    fn finish(mut self) -> Vec<Content> {
        self.flush();
        self.parts
    }
}

/// `text` in a code fence that nothing inside it can close.
pub(crate) fn code_block(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}\n", text.trim_end())
}

/// The text of content that is known to be inline, such as a check's output.
pub(crate) fn inline_text(content: &Content) -> String {
    match content {
        Content::Inline(bytes) => String::from_utf8_lossy(bytes).replace('\0', ""),
        Content::Blob(_) => String::new(),
    }
}
