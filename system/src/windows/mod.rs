//! Windows. The Unix side documents what each function is for.

#![allow(unsafe_code)]

pub(crate) mod files;
pub(crate) mod folders;
pub(crate) mod local_socket;
mod owner_only;
pub(crate) mod process;
