//! The pieces of a plan that a run stores as the plan's reader made them.

use remuda_common::marks::Mark;
use serde::{Deserialize, Serialize};

/// A condition on a step's work: a command that must exit 0, or a file that must exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Check {
    Command(String),
    File(String),
}

impl Check {
    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Command(text) | Self::File(text) => text,
        }
    }
}

/// A file that must be there before a step starts, with this digest if one is given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Input {
    pub path: String,
    pub sha256: Option<String>,
}

/// The boxes to tick when a task is done, found by text since agents edit the plan too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tick {
    /// The task's header line, trimmed.
    pub anchor: String,
    /// Counted from 0, among the lines with that trimmed text.
    pub occurrence: u32,
    /// Its unticked checkbox lines, trimmed, in order.
    pub lines: Vec<String>,
    /// What else records it as finished. These need no anchor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub marks: Vec<Mark>,
}

/// Something that a plan's author should know. `line` is 0 when it is about no one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Warning {
    pub line: u32,
    pub message: String,
}
