//! What people have said to a step, and asked of it, since it was submitted.

use remuda_common::binding::SHELL;
use serde::{Deserialize, Serialize};

use super::{Member, Place, RunSpec, StepSpec, StepState, Task, is_default};

/// Every message goes into each of the step's prompts.
const MAX_MESSAGES: usize = 50;
pub(crate) const TOO_MANY_MESSAGES: &str =
    "has had 50 messages, which is all that it takes; edit it in the plan";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Guidance {
    /// Messages, notes and answers, oldest first.
    pub messages: Vec<Message>,
    /// How many of them a turn has replied to. Its session need not be given those again.
    pub answered: usize,
    /// What the agent asked. The step waits until it is answered.
    pub question: Option<String>,
    /// Takes the place of the step's pool.
    pub provider: Option<Box<ChosenProvider>>,
    /// `model[:effort]`, which takes the place of any other.
    pub model: Option<String>,
    /// The next attempt only checks the saved work.
    pub checks_only: bool,
    /// Who has asked for the step's running attempt to be its last.
    pub stopped_by: Option<String>,
    /// It has failed because a person stopped it.
    pub was_stopped: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Message {
    pub text: String,
    /// The request's idempotency key, if it had one.
    #[serde(skip_serializing_if = "is_default")]
    pub key: String,
    /// The question that it answers.
    #[serde(skip_serializing_if = "is_default")]
    pub question: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ChosenProvider {
    pub name: String,
    pub member: Member,
}

/// What a person wants done differently when a step is tried again.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Retry {
    pub note: Option<Message>,
    pub provider: Option<Box<ChosenProvider>>,
    pub model: Option<String>,
    pub checks_only: bool,
}

impl Guidance {
    pub(crate) fn is_full(&self) -> bool {
        self.messages.len() >= MAX_MESSAGES
    }

    /// Whether `message` repeats a request that was carried out.
    pub(crate) fn has(&self, message: &Message) -> bool {
        !message.key.is_empty() && self.messages.iter().any(|known| known.key == message.key)
    }

    /// Adds a message, which answers the question if one is open.
    pub(crate) fn add(&mut self, message: Message) {
        self.messages.push(Message { question: self.question.take(), ..message });
    }

    pub(crate) fn apply(&mut self, retry: Retry) {
        if let Some(note) = retry.note {
            self.add(note);
        }
        if retry.provider.is_some() {
            self.provider = retry.provider;
            // It was a model of the earlier provider's.
            self.model = None;
        }
        self.model = retry.model.or(self.model.take());
        self.checks_only = retry.checks_only;
        self.question = None;
        self.was_stopped = false;
    }
}

impl Retry {
    /// The error completes a sentence that begins with the step's name.
    pub(crate) fn check(
        &self,
        run: &RunSpec,
        step: &StepSpec,
        state: &StepState,
    ) -> Result<(), &'static str> {
        let is_for_agent = self.note.is_some() || self.model.is_some();
        if step.task.is_chore() && *self != Self::default() {
            Err("is Remuda's own, and has no agent and no saved work; retry it plainly")
        } else if is_for_agent && self.provider.is_none() && !has_agent(run, step, state) {
            Err(
                "is a script, which takes no note or model; edit it in the plan, or give it to an agent with --provider",
            )
        } else if self.checks_only && (step.task != Task::Work || run.sync().is_some()) {
            Err("needs its agent; retry it without --checks-only")
        } else if self.checks_only && run.place == Place::Scratch {
            Err("has no repository, so there is no saved work to check; retry it without --checks-only")
        } else if self.checks_only && step.checks.is_empty() && run.options.checks.is_empty() {
            Err(
                "has no checks, so its unfinished work would be merged unchecked; retry it without --checks-only",
            )
        } else if self.note.is_some() && state.guidance.is_full() {
            Err(TOO_MANY_MESSAGES)
        } else {
            Ok(())
        }
    }
}

/// Whether any provider that may take the step is an agent, rather than `shell`.
pub(crate) fn has_agent(run: &RunSpec, step: &StepSpec, state: &StepState) -> bool {
    let pool = step.pool.as_ref().unwrap_or(&run.options.pool);
    let mut members = pool.iter().filter_map(|name| run.options.members.get(name));
    let is_agent = |member: &Member| member.settings.kind.as_ref().unwrap_or(&member.binding) != SHELL;
    !step.task.is_chore() && (state.guidance.provider.is_some() || members.any(is_agent))
}
