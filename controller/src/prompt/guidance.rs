//! What an agent is told of the messages that people have given its step, and of how to ask them something.

use remuda_common::content::Content;
use remuda_common::usage::Usage;

use super::{Prompt, work};
use crate::model::{Attempt, Message, StepIndex, Task};
use crate::scheduler::Run;

// The marker is spelled in pieces, so that a provider which echoes its prompt does not give it.
const HOW_TO_ASK: &str = "

## Questions

If you cannot go on well without a decision that only the person can make, ask for it. End your reply with the
word QUESTION between `<<<RALPHEX:` and `>>>`, with no spaces, and then your question. Your work is kept, and
you go on once it is answered. That may take hours, so decide small things yourself.
";

pub(crate) fn may_ask(run: &Run, index: StepIndex) -> bool {
    run.spec.options.ask && run.step(index).spec.task == Task::Work
}

pub(super) fn invite_questions(prompt: &mut Prompt, run: &Run, index: StepIndex) {
    if may_ask(run, index) {
        prompt.text(HOW_TO_ASK);
    }
}

/// The messages that the step had when the attempt began.
fn messages_of<'a>(run: &'a Run, attempt: &Attempt) -> &'a [Message] {
    let messages = &run.step(attempt.steps[0]).state.guidance.messages;
    messages.get(..attempt.turn().map_or(0, |turn| turn.messages)).unwrap_or(messages)
}

/// For a session that has heard none of them.
pub(super) fn all_messages(prompt: &mut Prompt, run: &Run, attempt: &Attempt) {
    let messages = messages_of(run, attempt);
    if !messages.is_empty() {
        prompt.text("\n\n## From the person who asked for this step\n\nWhere this differs from the above, this holds.\n");
        list(prompt, messages);
    }
}

/// All that a resumed session needs to hear, if there is a message for it. Given its whole prompt again, an agent
/// might begin the step again.
pub(crate) fn follow_up(run: &Run, attempt: &Attempt) -> Vec<Content> {
    let index = attempt.steps[0];
    let step = run.step(index);
    let new = messages_of(run, attempt).get(step.state.guidance.answered..).unwrap_or_default();
    let resumes = attempt.turn().is_some_and(|turn| turn.session.is_some());
    if new.is_empty() || !resumes || !has_had_its_prompt(run, index) {
        return Vec::new();
    }
    let mut prompt = Prompt::default();
    prompt.text("The person who asked for this step has a message for you.\n");
    list(&mut prompt, new);
    prompt.text(
        "\nGo on with the step, and follow this where it differs from what you were asked before. Your work so far \
         is in the current directory, which may have another path than it had. Any command that was running has \
         been stopped.\n",
    );
    work::explain_last_attempt(&mut prompt, run, index);
    prompt.finish()
}

/// A session that was interrupted before its first request may hold nothing.
fn has_had_its_prompt(run: &Run, index: StepIndex) -> bool {
    let mut ended = run
        .attempts_of(index)
        .filter(|attempt| attempt.ended.is_some() && attempt.turn().is_some())
        .peekable();
    // With none, the session is that of an earlier run.
    ended.peek().is_none()
        || ended.any(|attempt| attempt.usage != Usage::default() || attempt.cost().is_none())
}

fn list(prompt: &mut Prompt, messages: &[Message]) {
    for message in messages {
        if let Some(question) = &message.question {
            prompt.text(&format!("\nYou asked:\n{}The answer:", super::code_block(question)));
        }
        prompt.text(&format!("\n{}\n", message.text));
    }
}
