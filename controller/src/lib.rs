//! Remuda's controller: plans, scheduling, budgets and the API.

mod plan;
