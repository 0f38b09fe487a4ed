//! What Remuda does differently on Linux, macOS and Windows, apart from running turns.
//!
//! This crate serves the `remuda` binary and is versioned with it. Nothing in it is a promise to anyone else.
//!
//! Each module is one subject. What it cannot say in the standard library's words it takes from `os`, which is
//! `unix` or `windows`, and the two export the same names.

#![doc(hidden)]

pub mod files;
pub mod local_socket;
pub mod paths;
pub mod process;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
use self::unix as os;
#[cfg(windows)]
use self::windows as os;
