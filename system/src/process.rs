//! This process's own terminal, signals and limits.

pub use crate::os::process::{
    StopSignals, discard_typed_input, has_lost_reader, is_in_background, leave_session, open_no_window,
    prepare, release_stdio, same_program, spawn_to_outlive,
};
