//! Work in real repositories: a check sees what the user's own clone of the delivered branch would hold.

mod branches;
mod ecosystems;
mod providers;
mod random_trees;
mod random_turn;
mod sample_projects;
