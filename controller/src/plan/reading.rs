//! How a plan is to be read, and how it was.

use std::fmt;

use super::{Plan, Warning, fingerprint};

/// What the submitter may choose about the reading.
#[derive(Default)]
pub(crate) struct Choices {
    /// When empty, the file decides.
    pub(crate) format: String,
    /// Whether optional tasks run.
    pub(crate) optional: bool,
    pub(crate) split_tasks: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Reading {
    /// The format, as `--format` names it.
    pub(crate) name: &'static str,
    /// What was taken for a step.
    pub(super) summary: &'static str,
    /// The warnings that someone must accept before anything is spent.
    pub(crate) doubts: Vec<Warning>,
    /// What the format keeps beside a plan.
    pub(crate) documents: &'static [&'static str],
    /// Every release gives these steps for this text, with no choice made.
    pub(super) follows_from_text: bool,
    pub(super) is_split: bool,
}

impl fmt::Display for Reading {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "read as {}, with {}", self.name, self.summary)
    }
}

impl Plan {
    /// Tells two readings of one file apart. It is empty where the file's own digest does that, so that
    /// stored runs of such a plan are still recognised.
    pub(crate) fn reading_digest(&self) -> String {
        if self.reading.follows_from_text {
            return String::new();
        }
        fingerprint::hash(self.steps.iter().map(|step| step.fingerprint.as_str()))
    }

    /// Adds to the context where the documents are that stand beside the plan at `path`.
    pub(crate) fn name_documents(&mut self, path: &str, absent: &[String]) {
        let folder = path.rfind('/').map_or("", |slash| &path[..=slash]);
        let present = self.reading.documents.iter().filter(|name| !absent.iter().any(|other| other == *name));
        let list: String = present.map(|name| format!("\n- `{folder}{name}`")).collect();
        if !list.is_empty() {
            let request =
                "The plan was written from these documents. Read those that exist before you begin:";
            self.context = format!("{request}\n{list}\n\n{}", self.context).trim_end().to_owned();
        }
    }
}
