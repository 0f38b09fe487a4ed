//! The `<<<RALPHEX:NAME>>>` markers with which an agent says how its turn went.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    AllTasksDone,
    TaskFailed,
    ReviewDone,
    ExternalReviewDone,
    PlanReady,
}

const NAMES: [(&str, Signal); 7] = [
    ("ALL_TASKS_DONE", Signal::AllTasksDone),
    ("COMPLETED", Signal::AllTasksDone),
    ("TASK_FAILED", Signal::TaskFailed),
    ("FAILED", Signal::TaskFailed),
    ("REVIEW_DONE", Signal::ReviewDone),
    ("CODEX_REVIEW_DONE", Signal::ExternalReviewDone),
    ("PLAN_READY", Signal::PlanReady),
];

impl Signal {
    /// The signal that `output` ends on. An agent that changes its mind is taken at its last word.
    pub fn last_in(output: &str) -> Option<Self> {
        output.rmatch_indices("<<<RALPHEX:").find_map(|(at, opening)| {
            let rest = &output[at + opening.len()..];
            let named = |name: &str| rest.strip_prefix(name).is_some_and(|rest| rest.starts_with(">>>"));
            NAMES.iter().find(|(name, _)| named(name)).map(|&(_, signal)| signal)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_and_alias_is_recognised() {
        for (name, signal) in NAMES {
            assert_eq!(Signal::last_in(&format!("so: <<<RALPHEX:{name}>>>.")), Some(signal));
        }
    }

    #[test]
    fn the_last_whole_known_signal_counts() {
        let output = "<<<RALPHEX:FAILED>>> <<<RALPHEX:REVIEW_DONE>>> <<<RALPHEX:OTHER>>> <<<RALPHEX:FAILED";
        assert_eq!(Signal::last_in(output), Some(Signal::ReviewDone));
        assert_eq!(Signal::last_in("REVIEW_DONE"), None);
    }
}
