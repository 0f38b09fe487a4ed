//! Checks that each step obeys what the store says that a person has told it.

use std::collections::BTreeMap;

use remuda_common::content::Content;
use remuda_proto::v1 as pb;

use super::Verdict;
use super::invariants::ensure;

/// The text of every message that the user gives.
pub(super) const MESSAGE: &str = "A word from the user.";

#[derive(Clone, Default)]
struct Conversation {
    messages: usize,
    has_open_question: bool,
    is_stopped: bool,
    /// The attempt whose work waits for its sign-off, or has had it.
    offered: String,
    is_signed_off: bool,
}

#[derive(Default)]
pub(super) struct Conversations {
    /// By run and step.
    steps: BTreeMap<(String, String), Conversation>,
    /// How many messages each turn's prompt held.
    heard: BTreeMap<String, usize>,
}

impl Conversations {
    pub(super) fn turn_began(&mut self, attempt: &str, turn: &pb::TurnWork) {
        let text = |part: &pb::Content| match Content::try_from(part.clone()) {
            Ok(Content::Inline(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
            _ => String::new(),
        };
        if !turn.checks_only {
            self.heard.insert(
                attempt.to_owned(),
                turn.prompt.iter().map(text).collect::<String>().matches(MESSAGE).count(),
            );
        }
    }

    /// A linked run's steps keep their messages.
    pub(super) fn link(&mut self, run: &str, previous: &str) {
        let earlier = self.steps.iter().filter(|((theirs, _), _)| theirs == previous);
        let carried: Vec<_> = earlier
            .map(|((_, step), said)| {
                (
                    (run.to_owned(), step.clone()),
                    Conversation { messages: said.messages, ..Default::default() },
                )
            })
            .collect();
        self.steps.extend(carried);
    }

    /// `needs_sign_off` is asked only of a step that is done.
    pub(super) fn check(&mut self, event: &pb::Event, needs_sign_off: impl FnOnce() -> bool) -> Verdict {
        let step = self.steps.entry((event.run_id.clone(), event.step_id.clone())).or_default();
        let broken = |what: &str| format!("step {} of run {} {what}", event.step_id, event.run_id);
        match event.r#type.as_str() {
            "step.told" | "step.answered" => {
                step.messages += 1;
                step.has_open_question = false;
            }
            "step.needs_answer" => step.has_open_question = true,
            "step.stop_requested" => step.is_stopped = true,
            "step.retried" => (step.is_stopped, step.has_open_question) = (false, false),
            "step.needs_approval" => (step.offered, step.is_signed_off) = (event.attempt_id.clone(), false),
            "step.approved" => step.is_signed_off = true,
            "step.started" => ensure(!step.has_open_question && !step.is_stopped, || {
                broken("started while it should wait")
            })?,
            "step.done" => {
                let has_heard_all =
                    self.heard.get(&event.attempt_id).is_none_or(|&heard| heard == step.messages);
                ensure(has_heard_all && !step.is_stopped, || broken("landed work that ignores the user"))?;
                let is_approved = step.is_signed_off && step.offered == event.attempt_id;
                ensure(is_approved || !needs_sign_off(), || broken("landed work that was not signed off"))?;
            }
            _ => {}
        }
        Ok(())
    }
}
