//! What a plan's author should know: whatever was left out or guessed.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::lines::{Kind, Line, Source};
use super::{Warning, one_line, pattern};

const MAX_WARNINGS: usize = 100;
const MAX_DOUBTS: usize = 20;

static DELIVERY: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?-u)\b(git\s+push|gh\s+pr\s+(create|merge)|gh\s+release\s+create|glab\s+mr\s+(create|merge))\b",
    )
});

/// Keeps the warnings nearest the top of the file, and counts the rest.
#[derive(Default)]
pub(super) struct Warnings {
    kept: BTreeSet<(u32, String)>,
    dropped: usize,
    doubts: BTreeSet<(u32, String)>,
}

impl Warnings {
    pub(super) fn add(&mut self, line: u32, message: impl Into<String>) {
        self.kept.insert((line, message.into()));
        if self.kept.len() > MAX_WARNINGS {
            self.kept.pop_last();
            self.dropped += 1;
        }
    }

    pub(super) fn withdraw(&mut self, line: u32, message: &str) {
        self.kept.remove(&(line, message.to_owned()));
    }

    /// A warning which means that the plan may be misread, so that someone must accept the reading.
    pub(super) fn doubt(&mut self, line: u32, message: impl Into<String>) {
        let message = message.into();
        self.add(line, message.clone());
        if self.doubts.len() < MAX_DOUBTS {
            self.doubts.insert((line, message));
        }
    }

    pub(super) fn doubts(&self) -> Vec<Warning> {
        self.doubts.iter().cloned().map(|(line, message)| Warning { line, message }).collect()
    }

    pub(super) fn note_delivery_commands(&mut self, source: &Source<'_>) {
        let is_ticked = |line: &Line<'_>| line.checkbox().is_some_and(|(ticked, _)| ticked);
        for line in source.lines.iter().filter(|line| line.kind != Kind::Comment && !is_ticked(line)) {
            if let Some(found) = DELIVERY.find(line.text) {
                let command = one_line(found.as_str());
                let advice = "Remuda delivers the branch itself, so remove it and use `--push` or `--pr`";
                self.add(line.number, format!("this line says `{command}`; {advice}"));
            }
        }
    }

    pub(super) fn finish(self) -> Vec<Warning> {
        let mut all: Vec<_> =
            self.kept.into_iter().map(|(line, message)| Warning { line, message }).collect();
        if self.dropped > 0
            && let Some(line) = all.last().map(|last| last.line)
        {
            all.push(Warning { line, message: format!("{} more warnings are not shown", self.dropped) });
        }
        all
    }
}
