//! Linux and macOS.

pub(crate) mod files;
pub(crate) mod folders;
pub(crate) mod local_socket;
pub(crate) mod process;
