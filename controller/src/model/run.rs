//! What is stored about a run. `RunSpec` is what was asked for and never changes, and `RunState` is its progress.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::binding::BindingSettings;
use remuda_common::branch;
use remuda_common::config::WorkspaceConfig;
use remuda_common::content::{Commits, Content};
use remuda_common::usage::{Amount, Cap};
use remuda_proto::v1 as pb;
use serde::{Deserialize, Serialize};

use super::{Alert, BatchKey, Check, Moment, Relayed, RunId, Warning, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunSpec {
    pub id: RunId,
    pub project: String,
    pub title: String,
    pub purpose: Purpose,
    pub created: Moment,
    pub idempotency_key: Option<String>,
    /// Tells a repeat of the request from another one under the same key.
    pub request_digest: String,
    /// The earlier run that this one continues or syncs.
    pub previous: Option<RunId>,
    /// The plan's overview, for every step's prompt.
    pub context: Content,
    pub groups: Vec<Group>,
    pub place: Place,
    pub options: Options,
    pub warnings: Vec<Warning>,
    pub metadata: BTreeMap<String, String>,
    /// Empty if it is in none.
    #[serde(skip_serializing_if = "is_default")]
    pub batch: String,
    /// The `agent_id` in the run's lifecycle events. It comes from the controller's configuration.
    pub agent_id: String,
    /// The name of the submitter's token.
    pub actor: String,
    /// The W3C trace context under which the run's spans go.
    pub traceparent: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Relayed<pb::ShellDescription>>,
}

impl RunSpec {
    pub(crate) fn git(&self) -> Option<&GitSpec> {
        match &self.place {
            Place::Git(git) => Some(git),
            Place::Scratch | Place::Directory(_) => None,
        }
    }

    pub(crate) fn batch_key(&self) -> Option<BatchKey> {
        (!self.batch.is_empty()).then(|| BatchKey { project: self.project.clone(), name: self.batch.clone() })
    }

    pub(crate) fn url(&self) -> Option<&str> {
        match &self.git()?.origin {
            Origin::Url(url) => Some(url),
            Origin::Bundle | Origin::LocalPath(_) => None,
        }
    }

    pub(crate) fn needs_local_paths(&self) -> bool {
        matches!(self.place, Place::Directory(_) | Place::Git(GitSpec { origin: Origin::LocalPath(_), .. }))
    }

    /// Whether nodes must have the `plan_marks` capability to record finished steps in the plan file.
    pub(crate) fn sets_marks(&self) -> bool {
        self.plan().is_some_and(|plan| plan.has_marks && plan.repository_path.is_some())
    }

    pub(crate) fn plan(&self) -> Option<&PlanOrigin> {
        match &self.purpose {
            Purpose::Plan(plan) => Some(plan),
            Purpose::Step { .. } | Purpose::Review | Purpose::Draft | Purpose::Base | Purpose::Sync(_) => {
                None
            }
        }
    }

    pub(crate) fn sync(&self) -> Option<&SyncOrigin> {
        match &self.purpose {
            Purpose::Sync(sync) => Some(sync),
            Purpose::Step { .. } | Purpose::Plan(_) | Purpose::Review | Purpose::Draft | Purpose::Base => {
                None
            }
        }
    }

    /// Shared by the runs that follow one another: those of one plan, or the syncs of one run.
    pub(crate) fn series_key(&self) -> Option<&str> {
        self.plan().and_then(|plan| plan.key.as_deref()).or(self.sync().map(|sync| sync.key.as_str()))
    }

    pub(crate) fn clone_description(&self) -> Option<&pb::CloneDescription> {
        self.git()?.description.as_deref()
    }

    /// Whether a node that ignored the workspace's rules would deliver something wrong, rather than fail.
    pub(crate) fn needs_workspace_rules(&self) -> bool {
        let workspace = &self.options.workspace;
        !(self.options.protect.is_empty() && workspace.env.is_empty())
            || workspace.dir.is_some()
            || workspace.max_file_bytes.is_some()
            || self.sync().is_some()
            || self.clone_description().is_some_and(|clone| !clone.filters.is_empty())
    }

    pub(crate) fn plan_name(&self) -> Option<String> {
        self.plan().map(|plan| plan.identity().name()).or_else(|| self.sync()?.plan_name.clone())
    }

    /// All the content that this spec refers to.
    pub(crate) fn contents(&self) -> impl Iterator<Item = &Content> {
        let own = match &self.purpose {
            Purpose::Step { system_prompt, output_schema } => {
                [system_prompt.as_ref(), output_schema.as_ref()]
            }
            Purpose::Plan(_) | Purpose::Review | Purpose::Draft | Purpose::Base | Purpose::Sync(_) => {
                [None, None]
            }
        };
        let groups = self.groups.iter().map(|group| &group.detail);
        let submodules = self.git().into_iter().flat_map(|git| &git.submodule_bundles);
        own.into_iter().flatten().chain([&self.context]).chain(groups).chain(submodules)
    }
}

/// What kind of work a run was submitted to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    Step {
        system_prompt: Option<Content>,
        output_schema: Option<Content>,
    },
    Plan(PlanOrigin),
    #[default]
    Review,
    Draft,
    /// Only the set-up and the checks, on the base.
    Base,
    Sync(SyncOrigin),
}

/// A run that merges newer commits into an earlier run's branch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SyncOrigin {
    /// The same for every sync of one run.
    pub key: String,
    /// The commit to merge.
    pub onto: String,
    pub onto_name: String,
    /// The name of the plan whose branch it merges into.
    pub plan_name: Option<String>,
}

/// The plan file that a run was made from, and how it was read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PlanOrigin {
    /// Identifies the plan from one submission to the next.
    pub key: Option<String>,
    pub sha256: String,
    /// A digest of the plan and every option but the budget and the deadline. A submission with an equal
    /// digest may join the run.
    pub work_digest: String,
    pub file_name: String,
    pub repository_path: Option<String>,
    /// How the file was read, as a phrase to show.
    #[serde(skip_serializing_if = "is_default")]
    pub reading: String,
    /// Tells this reading of the file from another, where there can be several.
    #[serde(skip_serializing_if = "is_default")]
    pub reading_digest: String,
    /// Some step records that it is finished with a mark from `remuda_common::marks`, which older nodes cannot set.
    #[serde(skip_serializing_if = "is_default")]
    pub has_marks: bool,
    /// The plan's Validation Commands, which are tried on the base with the project's checks.
    #[serde(skip_serializing_if = "is_default")]
    pub validation: Vec<Check>,
}

impl PlanOrigin {
    pub(crate) fn identity(&self) -> branch::Plan<'_> {
        branch::Plan {
            file_name: &self.file_name,
            repository_path: self.repository_path.as_deref().unwrap_or_default(),
            key: self.key.as_deref().unwrap_or_default(),
            sha256: &self.sha256,
        }
    }
}

/// A section of a plan whose steps share a heading and some prose.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Group {
    pub heading: String,
    pub detail: Content,
    pub parallel: bool,
}

/// Where a run's turns work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Place {
    #[default]
    Scratch,
    Directory(String),
    Git(GitSpec),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitSpec {
    /// The same for every run on one repository, so that nodes reuse their mirrors and caches.
    pub key: String,
    pub origin: Origin,
    pub branch: String,
    pub author_name: String,
    pub author_email: String,
    /// The submitter's own commit, when the run's base was built on top of it.
    pub source_commit: String,
    /// The branch that the work is for, if the submitter named one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base_branch: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: Option<Relayed<pb::CloneDescription>>,
    /// The blobs that `description` names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub submodule_bundles: Vec<Content>,
}

/// Where a node finds the run's base.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// The first entries of the run's history.
    Bundle,
    Url(String),
    LocalPath(String),
}

/// A run's options: the submitter's where given, and otherwise the operator's defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    /// The providers that take a step which names none of its own. Each is a key of `members`.
    pub pool: Vec<String>,
    /// Every provider that some step may use, by the name that the submitter gave.
    pub members: BTreeMap<String, Member>,
    pub checks: Vec<String>,
    pub final_check: Option<String>,
    pub check_timeout: Duration,
    pub workspace: WorkspaceConfig,
    pub attempts: u32,
    /// The most turns that may run at once.
    pub jobs: Option<u32>,
    pub labels: BTreeMap<String, String>,
    pub push: bool,
    pub review: Option<ReviewOptions>,
    pub prompts: BTreeMap<String, String>,
    pub reviewers: BTreeMap<String, String>,
    pub pass_claude_md: bool,
    pub require_passing_base: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub protect: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub check_retries: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub sandbox: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub allow_hosts: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub ask: bool,
    /// `model[:effort]` for a step's second attempt, its third and so on.
    #[serde(skip_serializing_if = "is_default")]
    pub escalate: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_repeats: Option<u32>,
    /// The operating system that its nodes must have.
    #[serde(skip_serializing_if = "is_default")]
    pub system: Option<String>,
}

/// A provider, resolved as far as it can be before a node is chosen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    /// The name that nodes offer it under.
    pub binding: String,
    pub settings: BindingSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ReviewOptions {
    pub against_branch: String,
    pub against_commit: Option<String>,
    pub external_provider: Option<String>,
    pub external_only: bool,
    pub finalize: bool,
    pub max_iterations: u32,
    pub max_external_iterations: u32,
    /// The external review ends after this many rounds in a row that change nothing.
    pub patience: Option<u32>,
    pub model: BindingSettings,
    pub external_model: BindingSettings,
    pub finalize_model: BindingSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunState {
    pub status: RunStatus,
    pub reason: String,
    pub pause: Option<Pause>,
    /// Set once the outcome is decided, while nodes still stop its turns.
    pub ending: Option<Ending>,
    pub ended: Option<Moment>,
    /// Once it has ended: its first failed step, so that a list can offer a retry without reading the steps.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_step: Option<Box<FailedStep>>,
    pub stage: Stage,
    pub review: ReviewState,
    /// The commit that the run starts from. For a repository given by URL, it is a ref's name until a node resolves it.
    pub base: String,
    pub head: String,
    /// The commit that this run, or an earlier run that it continues, last pushed.
    pub pushed: Option<String>,
    pub budget: Cap,
    /// Its turns must have a hard cap, under whichever budgets apply to them.
    #[serde(skip_serializing_if = "is_default")]
    pub is_budget_hard: bool,
    pub alert: Alert,
    /// The run fails, rather than pauses, when a budget stops it.
    pub fail_on_budget: bool,
    pub deadline: Option<Moment>,
    /// The most expensive request so far, by binding.
    pub largest_request: BTreeMap<String, Amount>,
    /// By binding: what a new session needed for its first request, when the gateway last had to refuse one.
    #[serde(skip_serializing_if = "is_default")]
    pub first_request: BTreeMap<String, Amount>,
    pub warnings: Vec<String>,
    /// In a sync: the earlier steps' checks that no longer held on the branch, before anything was merged.
    #[serde(skip_serializing_if = "is_default")]
    pub lapsed_checks: Vec<Check>,

    // Totals, so that a run can be listed without its steps.
    pub spent: Amount,
    /// The part of `spent` that is an estimate.
    pub estimated: Amount,
    /// Some attempt's cost in dollars is unknown, so `spent` may be too low.
    pub cost_incomplete: bool,
    /// This and `finished_steps` leave out chores, such as `@base`.
    pub step_count: u32,
    pub finished_steps: u32,
    /// The sequence number of the run's latest event.
    pub last_event: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunStatus {
    #[default]
    Running,
    Paused,
    Succeeded,
    Failed,
    Canceled,
}

impl RunStatus {
    pub(crate) fn has_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Paused)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Canceled => "canceled",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pause {
    Requested,
    /// The local process that ran it has gone. Nothing is spent until someone asks for this run again.
    Interrupted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub status: RunStatus,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct FailedStep {
    pub id: String,
    pub title: String,
    pub has_agent: bool,
    /// How many more steps failed.
    pub others: usize,
}

/// What the run is working through. Each stage adds its steps when the one before is done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    #[default]
    Work,
    Review,
    FinalCheck,
    Push,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ReviewState {
    pub phase: ReviewPhase,
    /// The round of the current phase, counted from 1.
    pub round: u32,
    /// Evaluations in a row that changed nothing.
    pub idle_rounds: u32,
    /// The external review led to work that the reviewers have not seen.
    pub needs_another_look: bool,
    /// Some phase ended without a clean verdict. The run's warnings say why.
    pub unresolved: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReviewPhase {
    #[default]
    NotStarted,
    First,
    Second,
    External,
    /// The second review is repeated, to look at the work that the external review led to.
    SecondAgain,
    Finalize,
    Over,
}

/// One move of the run's head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Landing {
    pub commits: Commits,
    pub at: Moment,
}
