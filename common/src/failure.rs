//! Why an attempt failed, in a closed vocabulary with nowhere to put provider text.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Declares an enum whose variants each have a stable name, a summary and a remedy.
macro_rules! vocabulary {
    ($(#[$doc:meta])* $kind:ident { $($variant:ident = $name:literal, $summary:literal, $hint:literal;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $kind {
            $(#[doc = $summary] #[serde(rename = $name)] $variant,)+
        }

        impl $kind {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            pub fn summary(self) -> &'static str {
                match self { $(Self::$variant => $summary),+ }
            }

            pub fn hint(self) -> &'static str {
                match self { $(Self::$variant => $hint),+ }
            }
        }
    };
}

vocabulary! {
    /// The kind of failure, which decides whether it is tried again.
    Category {
        TurnDeadline = "turn_deadline", "the turn ran past its deadline",
            "split the step, or raise `turn_timeout`";
        StallTimeout = "stall_timeout", "the provider went silent",
            "raise `stall_timeout`, or `tool_timeout` if a tool was running";
        InteractivePrompt = "interactive_prompt", "the provider stopped to ask a person",
            "give the binding the flag that lets it run unattended";
        Canceled = "canceled", "the attempt was cancelled",
            "run the plan again to go on";
        OutputLimit = "output_limit", "the provider printed more than its limit",
            "have the step print less, or raise `max_output_bytes` or `max_line_bytes`";
        ProcessCleanup = "process_cleanup", "the turn's processes could not all be reclaimed",
            "look for leftover processes on the node, then restart its agent";
        ProviderRejected = "provider_rejected", "the provider reported a failure",
            "read `remuda logs`, for which a fleet's node needs `transcripts` on";
        ProviderRuntime = "provider_runtime", "the provider ended without a usable result",
            "read `remuda logs`, for which a fleet's node needs `transcripts` on, or run `remuda doctor` on the node";
        SpendCap = "spend_cap", "the turn's allowance ran out",
            "raise the budget with `remuda budget set` or `--budget`";
        NodeLost = "node_lost", "the node stopped or lost its lease",
            "the step is tried again by itself; check `remuda nodes` if it keeps happening";
        Workspace = "workspace", "the workspace failed on the node",
            "check the node's log, its free space and its access to the repository";
        CheckFailed = "check_failed", "a check failed",
            "fix the step or the check, or give the agent advice with `remuda retry --note`";
        MergeConflict = "merge_conflict", "the step's changes conflict with the run's branch",
            "order the steps that edit the same files, with numbers or `after`";
    }
}

vocabulary! {
    /// What lay behind a failure. The first ten are the provider's, in order of precedence.
    Cause {
        Authentication = "authentication", "the login or key is unusable",
            "sign in on the node, or name the API key's variable in the binding's `pass_env`";
        RateLimit = "rate_limit", "requests are being throttled",
            "the account is parked and tried again by itself; lower `max_concurrent` if it recurs";
        Quota = "quota", "the account's allowance or balance is spent",
            "wait for the reset, add credit, or add another provider to the pool";
        ContextWindow = "context_window", "the input no longer fits the model",
            "split the step, or pick a model with a larger context";
        ProviderService = "provider_service", "the vendor failed or is full",
            "check the vendor's status page, or add another provider to the pool";
        ModelAccess = "model_access", "the model is unknown or closed to this account",
            "check the model's name and that the account may use it";
        Network = "network", "the vendor could not be reached",
            "check the node's network, proxy and certificate variables";
        InvalidRequest = "invalid_request", "the request was refused as invalid",
            "check the model, effort, session and schema that were asked for";
        Generic = "generic", "the cause is not known",
            "read `remuda logs`, for which a fleet's node needs `transcripts` on";
        MaxTurns = "max_turns", "the provider reached its own limit on turns",
            "split the step, or raise `--max-turns` in the binding's `args`";
        NotRunnable = "not_runnable", "the provider's program could not be started",
            "run `remuda doctor` on the node";
        RunningAsRoot = "running_as_root", "the provider refuses to run unattended as root",
            "run the node as an ordinary user, or set `IS_SANDBOX = \"1\"` in the binding's `env`";
        Unsupported = "unsupported", "the binding cannot honour part of the request",
            "drop the session or the allowed tools, or pick a provider that has them";
        Confinement = "confinement", "the node cannot isolate the turn as it was asked to",
            "run `remuda doctor` on the node, or turn off the binding's `confine`, `sandbox` or `hidden_paths`";
        OutOfMemory = "out_of_memory", "the turn passed its memory limit",
            "raise the binding's `memory_limit`";
        SchemaMismatch = "schema_mismatch", "the output does not match the schema",
            "loosen the schema, or describe it in the prompt";
        GaveUp = "gave_up", "the agent signalled that it could not do the step",
            "supply what it lacks, make the step clearer, or give it advice with `remuda retry --note`";
        NoVerdict = "no_verdict", "the agent ended without a verdict",
            "make the prompt ask for one, or pick a stronger model";
        UnpricedModel = "unpriced_model", "the model has no price, so a dollar cap cannot hold",
            "add the model under `[prices]`, or set the budget in tokens";
        Unmetered = "unmetered", "the binding reports no usage, so a cap cannot hold",
            "give the binding `usage` fields or a `flat_usd` charge";
        Setup = "setup", "a set-up command failed",
            "fix the command under `[workspace]`";
        DiskFull = "disk_full", "the node's disk is full",
            "free space under the node's state directory; it then takes work again";
        Repository = "repository", "the repository could not be fetched or pushed",
            "check the URL, the base, and the node's git credentials and `repositories` list";
        BundleTooLarge = "bundle_too_large", "the step's commits are too large to carry",
            "keep build products out of git with `.gitignore`";
        InputMismatch = "input_mismatch", "a declared input or output is wrong",
            "fix the path or `sha256` in the step's `ralph-task` block";
        RejectedFlag = "rejected_flag", "the provider's program does not know a flag that it was given",
            "install the version that `remuda doctor` names, or correct the binding's `args`";
        CannotCheck = "cannot_check", "a check or a set-up command lacks something that your own shell has",
            "supply what the step's notes name, or go on without it with `remuda skip`";
        ProtectedPath = "protected_path", "the step edited or deleted a protected file",
            "make the step leave it alone, or narrow `protect`";
        FileTooLarge = "file_too_large", "the step left a file that is too large to commit",
            "ignore it, track it with LFS, or raise `max_file_bytes` under `[workspace]`";
        Undeliverable = "undeliverable", "the step made a change that the branch cannot carry",
            "the step's notes name it; change a submodule in a run of its own repository";
        Filter = "filter", "a file needs a git filter that the node cannot run",
            "run the plan locally, or define the filter in the node user's git configuration";
        UnboundedRequest = "unbounded_request", "a request has no limit on its cost, so a hard cap cannot hold",
            "turn off the vendor's own tools in the CLI, or set `gateway = false` on the binding";
        NoGateway = "no_gateway", "the cap must be hard, and the turn does not go through the gateway",
            "run `remuda doctor` on the node to see why, or drop `--hard-budget`, the budget's `hard` or `gateway = true`";
        Repetition = "repetition", "the agent kept repeating one tool call with the same result",
            "tell it what to do instead with `remuda retry --note`, or raise `max_repeats` if it was waiting";
        Question = "question", "the agent asked a question",
            "answer it with `remuda answer`";
        FileName = "file_name", "the node's disk cannot hold one of the repository's file names",
            "use a Linux node with `--os linux`, or rename files that differ only in case or that Windows forbids, such as `aux.c` and `a:b`";
    }
}

/// A set of causes, one of which may be marked as the deciding one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Cause>", into = "Vec<Cause>")]
pub struct Causes {
    first: Option<Cause>,
    /// One bit for each cause, by its place in [`Cause::ALL`].
    members: u64,
}

impl Causes {
    /// Adds a cause. The first one added is the deciding one.
    pub fn insert(&mut self, cause: Cause) {
        self.first.get_or_insert(cause);
        self.members |= 1 << cause as u32;
    }

    pub fn contains(self, cause: Cause) -> bool {
        self.members & (1 << cause as u32) != 0
    }

    /// The deciding cause, then the others in order of precedence.
    pub fn iter(self) -> impl Iterator<Item = Cause> {
        let others = Cause::ALL.iter().copied().filter(move |&c| self.contains(c) && Some(c) != self.first);
        self.first.into_iter().chain(others)
    }
}

impl FromIterator<Cause> for Causes {
    fn from_iter<I: IntoIterator<Item = Cause>>(causes: I) -> Self {
        let mut set = Self::default();
        causes.into_iter().for_each(|cause| set.insert(cause));
        set
    }
}

impl From<Vec<Cause>> for Causes {
    fn from(causes: Vec<Cause>) -> Self {
        causes.into_iter().collect()
    }
}

impl From<Causes> for Vec<Cause> {
    fn from(causes: Causes) -> Self {
        causes.iter().collect()
    }
}

impl fmt::Debug for Causes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// Why an attempt failed. `Copy` on purpose: provider text cannot ride along.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub category: Category,
    pub causes: Causes,
    /// When the vendor says that its limit lifts.
    pub resets_at: Option<Timestamp>,
    /// Processes may have outlived the turn, on top of whatever failed first.
    pub cleanup_failed: bool,
}

impl Failure {
    pub fn new(category: Category) -> Self {
        let cleanup_failed = category == Category::ProcessCleanup;
        Self { category, causes: Causes::default(), resets_at: None, cleanup_failed }
    }

    pub fn because(category: Category, cause: Cause) -> Self {
        Self { causes: Causes::from_iter([cause]), ..Self::new(category) }
    }

    /// The cause that decides what happens next, if there is one.
    pub fn cause(self) -> Option<Cause> {
        self.causes.first
    }

    /// What the operator should do.
    pub fn hint(self) -> &'static str {
        self.cause().map_or(self.category.hint(), Cause::hint)
    }
}

impl From<Category> for Failure {
    fn from(category: Category) -> Self {
        Self::new(category)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.category.summary())?;
        if let Some(cause) = self.cause() {
            write!(f, ": {}", cause.summary())?;
        }
        if self.cleanup_failed && self.category != Category::ProcessCleanup {
            write!(f, "; also, {}", Category::ProcessCleanup.summary())?;
        }
        Ok(())
    }
}
