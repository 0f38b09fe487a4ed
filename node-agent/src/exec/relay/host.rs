//! A machine whose turns run under relaying shims.

use std::path::{Path, PathBuf};

use remuda_common::failure::Failure;

use crate::exec::{CancelScope, Containment, Job, Process, UnsupportedPlatform, system};

/// This machine, as a place to start processes.
pub(in crate::exec) struct Host {
    pub(in crate::exec) containment: Containment,
}

impl Host {
    pub(in crate::exec) fn detect(cgroup: Option<&Path>) -> Result<Self, UnsupportedPlatform> {
        match cgroup {
            Some(_) => Err(UnsupportedPlatform("a `cgroup` is given, and only Linux has those")),
            None => Ok(Self { containment: system::containment()? }),
        }
    }

    /// Such a host cannot hide secrets, and has no use for a job's name.
    pub(in crate::exec) async fn start(
        &self,
        job: Job<'_>,
        _secrets: Vec<PathBuf>,
        _name: &str,
        scope: &CancelScope,
    ) -> Result<Process, Failure> {
        super::start(job, scope)
    }
}
