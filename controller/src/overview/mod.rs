//! Works out what pages show beyond the rows themselves: what needs a person, sums of spend, and a run's graph.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub(crate) mod budgets;
pub(crate) mod concerns;
pub(crate) mod fleet;
pub(crate) mod graph;
pub(crate) mod run_changes;
pub(crate) mod spend;

/// Whether the caller may see a project.
pub(crate) type Sees<'a> = &'a dyn Fn(&str) -> bool;
