//! What a branch says about who made it.

use remuda_common::branch::PLAN_TRAILER;

use super::Repository;

/// Begins the reflog entry of each ref that a delivery moves. The run's id follows.
pub(super) const REFLOG_PREFIX: &str = "remuda: run ";
/// Enough to reach past the lone steps that have added to a plan's branch.
const DELIVERIES_READ: usize = 20;

/// An agent that makes its own commits writes no trailer, so any of these may be missing.
pub(crate) struct Marks {
    /// The runs that this clone has lately delivered there, newest first.
    pub delivered_runs: Vec<String>,
    /// From the trailers of the latest commit that has any.
    pub plan: Option<String>,
    pub run: Option<String>,
}

impl Repository {
    /// `name` is a ref or a commit. What it shares with `source`, such as other plans' merged work, says
    /// nothing about it, unless it has nothing else.
    pub(crate) fn marks(&self, name: &str, source: &str) -> Marks {
        let reflog = self.git(&["log", "--walk-reflogs", "--no-show-signature", "--format=%gs", name, "--"]);
        let reflog = reflog.answer().unwrap_or_default();
        let runs = reflog.lines().filter_map(|line| line.strip_prefix(REFLOG_PREFIX));
        let delivered_runs = runs.take(DELIVERIES_READ).map(str::to_owned).collect();

        let format = format!(
            "--format=%(trailers:key={PLAN_TRAILER},valueonly)%x00%(trailers:key=Remuda-Run,valueonly)"
        );
        let log = self.git(&["log", "-1", "--no-show-signature", "--no-merges", &format, name]);
        let log = if self.is_ancestor(name, source) {
            log
        } else {
            log.args(["--basic-regexp", "--grep=^Remuda-Run: ", "--ignore-missing", "--not", source])
        };
        let trailers = log.arg("--").answer().unwrap_or_default();
        let mut values = trailers.split('\0').map(|values| values.lines().next_back().map(str::to_owned));
        Marks { delivered_runs, plan: values.next().flatten(), run: values.next().flatten() }
    }
}
