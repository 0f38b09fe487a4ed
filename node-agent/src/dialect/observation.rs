//! What a dialect can say about a CLI's output, in terms that are the same for every provider.

use std::path::{Path, PathBuf};

use remuda_common::usage::Tokens;

use super::{ToolCall, ToolResult};
use crate::spend::Reading;

pub(super) enum Observation<'a> {
    /// The id of the CLI's session. Text that cannot be an id is ignored, as is an empty one.
    Session(&'a str),
    /// The model that is answering. Text that cannot be a model's name is ignored, as is an empty one.
    Model(&'a str),
    /// The CLI is using an API key rather than a subscription.
    KeyInUse,
    /// The CLI records its usage in these files, which are to be followed from now on.
    Follow(UsageLog),

    /// The CLI is sending a request to the model.
    RequestStarted,
    /// A reply ended half-way, and the CLI is trying again.
    RequestBrokeOff,
    /// The input of a request whose reply is still coming.
    RequestOpened(Reading<'a>),
    /// A reply is complete. The last one of a turn calls no tool.
    ReplyEnded {
        is_last: bool,
    },
    /// The usage of a request that has ended.
    Billed(Reading<'a>),
    /// That many requests were billed, and the CLI will never say how large they were.
    Unrecorded {
        requests: u64,
    },
    /// The CLI is making a request, with about that many web searches, that will show only in its totals.
    SideRequest {
        searches: u64,
    },
    /// The CLI's own total for a model.
    Total(Reading<'a>),
    /// A total that must wait until the usage logs have been read, or their records would count twice.
    TotalAfterLogs {
        model: Option<&'a str>,
        tokens: Tokens,
    },

    /// A message of the assistant's own.
    Said(&'a str),
    /// A piece of such a message, which may stop in the middle of a word.
    SaidPart(&'a str),
    /// What a tool call asks for. It is for people, and says nothing of whether the tool is running.
    ToolCalled(ToolCall<'a>),
    /// What the call with this id came to.
    ToolAnswered {
        id: &'a str,
        result: ToolResult<'a>,
        failed: bool,
    },
    /// The tool call with this id has started.
    ToolStarted(&'a str),
    /// Something with this id has started that may run tools, and the CLI will not say when it does.
    ToolsMayRun(&'a str),
    /// What was started with this id has ended.
    ToolEnded(&'a str),
    AllToolsEnded,
    /// A tool call whose start was not reported.
    ToolRan,
    /// The CLI refused a tool call.
    ToolDenied,
    /// The CLI's own count of the calls that it refused.
    DeniedInAll(u32),
    /// How many subagents are running now.
    Subagents(usize),

    /// The CLI has reported the result of the turn.
    Result {
        succeeded: bool,
    },
    /// The CLI goes on working after a reply that seemed to be its last.
    StillWorking,
    /// The CLI failed before it began, for a reason that a second start cures.
    FalseStart,
}

/// Files in which a CLI records its usage.
pub(crate) struct UsageLog {
    pub(crate) root: PathBuf,
    /// Path segments beneath `root`, each with at most one `*`.
    pub(crate) pattern: Vec<String>,
    /// Text with which a file shows, near its start, that it belongs to this turn.
    pub(crate) head: Option<String>,
    /// More files may appear, so the search goes on after the first.
    pub(crate) many: bool,
}

impl UsageLog {
    pub(super) fn new(root: &Path, pattern: &str, many: bool) -> Self {
        Self {
            root: root.to_owned(),
            pattern: pattern.split('/').map(str::to_owned).collect(),
            head: None,
            many,
        }
    }
}
