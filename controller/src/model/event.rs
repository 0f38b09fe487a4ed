//! Entries of the durable log.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::failure::Failure;
use remuda_common::usage::Amount;
use remuda_common::wire;
use remuda_proto::v1 as pb;

use super::{AttemptId, Moment, NodeName, RunId};

/// Names, states and numbers. There is no field for content.
#[derive(Clone, Debug, Default)]
pub(crate) struct Event {
    pub kind: EventKind,
    pub sequence: u64,
    pub at: Moment,
    pub project: String,
    pub run: Option<RunId>,
    pub step: String,
    pub attempt: Option<AttemptId>,
    pub node: Option<NodeName>,
    pub provider: String,
    pub subject: String,
    pub actor: String,
    pub failure: Option<Failure>,
    pub agent_id: String,
    pub outcome: &'static str,
    pub duration: Option<Duration>,
    pub spent: Option<Amount>,
    pub until: Option<Moment>,
    pub metadata: BTreeMap<String, String>,
    pub commit: String,
}

/// The log stores an event in the form that the API gives it out in.
impl From<&Event> for pb::Event {
    fn from(event: &Event) -> Self {
        Self {
            sequence: event.sequence,
            time: Some(event.at.into()),
            r#type: event.kind.name().to_owned(),
            project: event.project.clone(),
            run_id: event.run.as_deref().unwrap_or_default().to_owned(),
            step_id: event.step.clone(),
            attempt_id: event.attempt.as_deref().unwrap_or_default().to_owned(),
            node: event.node.as_deref().unwrap_or_default().to_owned(),
            provider: event.provider.clone(),
            subject: event.subject.clone(),
            actor: event.actor.clone(),
            failure: event.failure.map(Into::into),
            agent_id: event.agent_id.clone(),
            outcome: event.outcome.to_owned(),
            duration: event.duration.map(wire::duration),
            spent: event.spent.map(Into::into),
            until_time: event.until.map(Into::into),
            metadata: event.metadata.clone(),
            commit: event.commit.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum EventKind {
    #[default]
    AgentInvoked,
    AgentCompleted,
    RunPaused,
    RunResumed,
    RunHeadMoved,
    RunPauseRequested,
    RunResumeRequested,
    RunCancelRequested,
    StepAdded,
    StepNeedsApproval,
    StepApproved,
    StepStarted,
    StepMerging,
    StepWaiting,
    StepDone,
    StepFailed,
    StepBlocked,
    StepSkipped,
    StepCanceled,
    StepRetried,
    StepStopRequested,
    StepTold,
    StepAsked,
    StepAnswered,
    AttemptEnded,
    NodeJoined,
    NodeLost,
    NodeDrained,
    NodeResumed,
    NodeUnavailable,
    ProviderNeedsSignIn,
    ProviderSidelined,
    AccountParked,
    AccountResumed,
    BudgetSet,
    BudgetWarning,
    BudgetReached,
    TokenCreated,
    TokenRevoked,
}

impl EventKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::AgentInvoked => "agent.invoked",
            Self::AgentCompleted => "agent.completed",
            Self::RunPaused => "run.paused",
            Self::RunResumed => "run.resumed",
            Self::RunHeadMoved => "run.head_moved",
            Self::RunPauseRequested => "run.pause_requested",
            Self::RunResumeRequested => "run.resume_requested",
            Self::RunCancelRequested => "run.cancel_requested",
            Self::StepAdded => "step.added",
            Self::StepNeedsApproval => "step.needs_approval",
            Self::StepApproved => "step.approved",
            Self::StepStarted => "step.started",
            Self::StepMerging => "step.merging",
            Self::StepWaiting => "step.waiting",
            Self::StepDone => "step.done",
            Self::StepFailed => "step.failed",
            Self::StepBlocked => "step.blocked",
            Self::StepSkipped => "step.skipped",
            Self::StepCanceled => "step.canceled",
            Self::StepRetried => "step.retried",
            Self::StepStopRequested => "step.stop_requested",
            Self::StepTold => "step.told",
            Self::StepAsked => "step.needs_answer",
            Self::StepAnswered => "step.answered",
            Self::AttemptEnded => "attempt.ended",
            Self::NodeJoined => "node.joined",
            Self::NodeLost => "node.lost",
            Self::NodeDrained => "node.drained",
            Self::NodeResumed => "node.resumed",
            Self::NodeUnavailable => "node.unavailable",
            Self::ProviderNeedsSignIn => "provider.needs_sign_in",
            Self::ProviderSidelined => "provider.sidelined",
            Self::AccountParked => "account.parked",
            Self::AccountResumed => "account.resumed",
            Self::BudgetSet => "budget.set",
            Self::BudgetWarning => "budget.warning",
            Self::BudgetReached => "budget.reached",
            Self::TokenCreated => "token.created",
            Self::TokenRevoked => "token.revoked",
        }
    }

    pub(crate) fn event(self) -> Event {
        Event { kind: self, ..Event::default() }
    }

    pub(crate) fn about(self, node: &NodeName) -> Event {
        Event { node: Some(node.clone()), ..self.event() }
    }
}
