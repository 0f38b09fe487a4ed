//! Work in real repositories: a check sees what the user's own clone of the delivered branch would hold.

mod agent;
mod branches;
mod clone;
mod commits;
mod ecosystems;
mod environment;
mod init;
mod merge_command;
mod packages;
mod paid_turns;
mod providers;
mod pull_requests;
mod random_trees;
mod random_turn;
mod sample_projects;
mod secret_urls;
mod submodules;
mod sync;
mod verified;
