//! Work in real repositories: a check sees what the user's own clone of the delivered branch would hold.

mod agent;
mod branches;
mod clone;
mod commits;
mod ecosystems;
mod environment;
mod init;
mod packages;
mod paid_turns;
mod providers;
mod random_trees;
mod random_turn;
mod sample_projects;
mod submodules;
mod sync;
mod verified;
