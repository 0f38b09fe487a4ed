//! A step's rows: `StepSpec` is what it asks and never changes, and `StepState` is how far it is.

use std::collections::BTreeMap;

use remuda_common::content::{Commits, Content};
use remuda_common::note::Note;
use remuda_common::signal::Signal;
use remuda_common::usage::Cap;
use serde::{Deserialize, Serialize};

use super::remedy::{self, Remedy};
use super::{AttemptIndex, Changes, Check, Guidance, Input, Moment, NodeName, StepIndex, Tick, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StepSpec {
    pub id: String,
    pub title: String,
    pub task: Task,
    pub line: u32,
    pub text: Content,
    pub group: Option<usize>,
    pub after: Vec<StepIndex>,
    #[serde(skip_serializing_if = "is_default")]
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "is_default")]
    pub script: Option<Content>,
    #[serde(skip_serializing_if = "is_default")]
    pub needs_approval: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub needs_sign_off: bool,
    /// Takes the place of the run's pool.
    #[serde(skip_serializing_if = "is_default")]
    pub pool: Option<Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub requires: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub different_from: Vec<StepIndex>,
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Vec<Input>,
    #[serde(skip_serializing_if = "is_default")]
    pub outputs: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub tick: Option<Tick>,
    pub fingerprint: String,
}

impl StepSpec {
    /// What a step may ask of a binding, in `requires`.
    pub(crate) const SUBAGENTS: &str = "subagents";

    /// Every step that must finish first. That includes `different_from`, whose domains are known only then.
    pub(crate) fn prerequisites(&self) -> impl Iterator<Item = StepIndex> {
        self.after.iter().chain(&self.different_from).copied()
    }

    /// The bytes that it adds to an assignment, apart from its prompt.
    pub(crate) fn weight(&self) -> usize {
        const FRAMING: usize = 80;
        let checks = self.checks.iter().map(Check::text);
        let paths = self.inputs.iter().map(|input| &input.path).chain(&self.outputs);
        let ticks = self.tick.iter().flat_map(|tick| tick.lines.iter().chain([&tick.anchor]));
        let marks = self.tick.iter().flat_map(|tick| &tick.marks).map(|mark| &mark.name);
        checks
            .chain(paths.chain(ticks).chain(marks).map(String::as_str))
            .map(|text| text.len() + FRAMING)
            .sum()
    }

    pub(crate) fn uses_subagents(&self) -> bool {
        self.requires.iter().any(|required| required == Self::SUBAGENTS)
    }

    /// What it holds that may be a blob, which the store must then keep.
    pub(crate) fn contents(&self) -> impl Iterator<Item = &Content> {
        self.script.iter().chain([&self.text])
    }
}

/// What kind of step it is: the submitter's, a part of the review, or a chore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Task {
    #[default]
    Work,
    Draft,

    /// One named reviewer, where the provider has no subagents to run it as.
    Reviewer(String),
    FirstReview,
    SecondReview,
    ExternalReview,
    Evaluation,
    Finalize,

    Baseline,
    FinalCheck,
    Push,
}

impl Task {
    /// Remuda's own work, which has no turn and costs nothing.
    pub(crate) fn is_chore(&self) -> bool {
        matches!(self, Self::Baseline | Self::FinalCheck | Self::Push)
    }

    /// What the submitter asked for, rather than something that Remuda added.
    pub(crate) fn is_submitted(&self) -> bool {
        matches!(self, Self::Work | Self::Draft)
    }

    pub(crate) fn is_review(&self) -> bool {
        !self.is_chore() && !self.is_submitted()
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self, Self::Draft | Self::Reviewer(_) | Self::ExternalReview)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StepState {
    pub status: StepStatus,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub approved: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub hold: Option<Hold>,
    #[serde(skip_serializing_if = "is_default")]
    pub budget: Cap,

    pub attempts: Vec<AttemptIndex>,
    #[serde(skip_serializing_if = "is_default")]
    pub used_attempts: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub free_retries: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub setup_failures: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub conflicts: u32,
    /// Nodes, each with a binding, that have refused the step its model.
    #[serde(skip_serializing_if = "is_default")]
    pub excluded: Vec<(NodeName, String)>,
    /// Files that it clashed on. Steps that clashed on one file are redone one at a time.
    #[serde(skip_serializing_if = "is_default")]
    pub contested: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub session: Option<Session>,
    /// The commits of an attempt that did not land.
    #[serde(skip_serializing_if = "is_default")]
    pub saved: Option<Commits>,
    /// The head that `saved` or `commit` was built on, and so where the step's diff begins.
    #[serde(skip_serializing_if = "is_default")]
    pub built_on: String,
    /// While it is not done: the end of its latest reply, if that turn ended normally.
    #[serde(skip_serializing_if = "is_default")]
    pub last_reply: String,
    #[serde(skip_serializing_if = "is_default")]
    pub guidance: Guidance,

    #[serde(skip_serializing_if = "is_default")]
    pub verified: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub changed: bool,
    /// The files that its last turn changed.
    #[serde(skip_serializing_if = "is_default")]
    pub changes: Changes,
    /// What was noted in its last attempt, and in the merge that checked that attempt's work.
    #[serde(skip_serializing_if = "is_default")]
    pub notes: Vec<Note>,
    #[serde(skip_serializing_if = "is_default")]
    pub output: Option<Content>,
    #[serde(skip_serializing_if = "is_default")]
    pub summary: String,
    #[serde(skip_serializing_if = "is_default")]
    pub signal: Option<Signal>,
    #[serde(skip_serializing_if = "is_default")]
    pub commit: Option<String>,
    /// The independence domain that it ran in.
    #[serde(skip_serializing_if = "is_default")]
    pub domain: Option<String>,
    /// It was finished in an earlier run, so its boxes may still be open in this one's plan.
    #[serde(skip_serializing_if = "is_default")]
    pub carried: bool,
}

impl StepState {
    /// Starts its counts of failures again, for a person's retry. It keeps its work.
    pub(crate) fn forget_failures(&mut self) {
        self.reason.clear();
        self.used_attempts = 0;
        self.free_retries = 0;
        self.setup_failures = 0;
        self.conflicts = 0;
        self.excluded.clear();
        self.contested.clear();
    }

    pub(crate) fn contents(&self) -> impl Iterator<Item = &Content> {
        self.output.iter().chain(self.saved.iter().map(|saved| &saved.bundle))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StepStatus {
    #[default]
    Pending,
    /// Before it starts or, with its checked work in its last attempt, for its sign-off.
    AwaitingApproval,
    Running,
    /// Its work is checked, and waits to be merged with a head that has moved.
    Merging,
    Done,
    Failed,
    Blocked,
    Skipped,
    Canceled,
}

impl StepStatus {
    /// Steps after it may start.
    pub(crate) fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Skipped)
    }

    /// It may still finish with nobody retrying it.
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::AwaitingApproval) || self.is_active()
    }

    pub(crate) fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Merging)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::AwaitingApproval => "awaiting approval",
            Self::Running | Self::Merging => "running",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Blocked => "blocked",
            Self::Skipped => "skipped",
            Self::Canceled => "canceled",
        }
    }
}

/// Why a step whose prerequisites have finished is kept out of the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hold {
    Backoff(Moment),
    /// Another step is writing this path.
    Path(String),
    Budget {
        #[serde(flatten, with = "remedy::stored")]
        remedy: Box<Remedy>,
        until: Option<Moment>,
    },
    Operator {
        #[serde(flatten, with = "remedy::stored")]
        remedy: Box<Remedy>,
    },
}

impl Hold {
    pub(crate) fn for_operator(remedy: Remedy) -> Self {
        Self::Operator { remedy: Box::new(remedy) }
    }

    /// What a person must do, for a hold that does not pass by itself.
    pub(crate) fn remedy(&self) -> Option<&Remedy> {
        match self {
            Self::Backoff(_) | Self::Path(_) => None,
            Self::Budget { remedy, .. } | Self::Operator { remedy } => Some(remedy),
        }
    }
}

/// A provider's conversation, which lives on one node's disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Session {
    pub id: String,
    /// Unknown for a session that a local user made outside Remuda.
    pub node: Option<NodeName>,
    pub binding: Option<String>,
    /// The submitter asked for it, so starting afresh on its own node would be wrong.
    pub required: bool,
}
