//! Running one provider turn, or one command, so that it cannot hang, outlive or exhaust the node.

pub(crate) mod allowance;
mod answer_file;
mod command;
mod ending;
pub(crate) mod lines;
pub(crate) mod meter;
mod origins;
mod pace;
mod process;
mod prompts;
mod reader;
mod request;
mod run;
mod schema;
mod scratch;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod trail;
mod transcripts;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use remuda_common::failure::{Category, Cause, Failure};

pub(crate) use self::command::{Access, Capture, CommandReport, CommandRequest};
use self::origins::Origins;
use self::process::Fence;
pub(crate) use self::request::{
    Clocks, Control, Identity, Leash, Progress, Session, TurnReport, TurnRequest,
};
use self::scratch::Scratch;
pub(crate) use self::transcripts::Transcripts;
use crate::platform::{CgroupPlan, Confinement, Containment, Sandbox, UnsupportedPlatform};
use crate::provider::{Binding, Providers};
use crate::shim::Spawner;

/// All transcripts together.
const TRANSCRIPT_BYTES: u64 = 2 << 30;

pub(crate) struct SupervisorSettings {
    pub(crate) providers: Arc<Providers>,
    /// The supervisor owns `turns/`, `origins/` and `transcripts/` in it.
    pub(crate) state_dir: PathBuf,
    /// What a confined turn may not read: the node's token and spool.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) transcripts: bool,
    /// A delegated cgroup v2, where systemd has not marked one.
    pub(crate) cgroup: Option<PathBuf>,
}

impl SupervisorSettings {
    /// Nothing hidden and no transcripts.
    pub(crate) fn new(providers: Arc<Providers>, state_dir: PathBuf) -> Self {
        Self { providers, state_dir, hidden: Vec::new(), transcripts: false, cgroup: None }
    }
}

/// Runs turns and commands. Dropping one of its futures kills whatever that had started.
pub(crate) struct Supervisor {
    providers: Arc<Providers>,
    spawner: Spawner,
    scratch_root: PathBuf,
    hidden: Vec<PathBuf>,
    transcripts: Transcripts,
    origins: Origins,
    containment: Containment,
}

impl Supervisor {
    /// The caller must be the only user of the state directory: what earlier turns left is removed.
    pub(crate) fn new(settings: SupervisorSettings) -> Result<Self, UnsupportedPlatform> {
        let containment = Containment::detect(settings.cgroup.as_deref())?;
        // Turns run in other directories, where a relative path would mean something else.
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let state_dir = absolute(settings.state_dir);
        let (scratch_root, transcripts) = (state_dir.join("turns"), state_dir.join("transcripts"));
        let _ = std::fs::remove_dir_all(&scratch_root);
        let mut hidden: Vec<_> = settings.hidden.into_iter().map(absolute).collect();
        hidden.extend([scratch_root.clone(), transcripts.clone()]);
        Ok(Self {
            providers: settings.providers,
            spawner: Spawner::default(),
            scratch_root,
            hidden,
            origins: Origins::new(state_dir.join("origins")),
            transcripts: Transcripts::new(settings.transcripts.then_some(transcripts)),
            containment,
        })
    }

    pub(crate) fn providers(&self) -> &Arc<Providers> {
        &self.providers
    }

    pub(crate) fn containment(&self) -> &Containment {
        &self.containment
    }

    pub(crate) fn transcripts(&self) -> &Transcripts {
        &self.transcripts
    }

    /// Removes old transcripts and records of sessions. It blocks.
    pub(crate) fn sweep(&self, retention: Duration) {
        self.transcripts.sweep(retention, TRANSCRIPT_BYTES);
        self.origins.sweep();
    }

    /// How a submitter's code is held in, under `binding`'s rules. If it is confined, it may write to
    /// `writable`, and gets `scratch` as its temporary directory.
    fn fence<'a>(
        &self,
        binding: Option<&'a Binding>,
        scratch: &'a mut Scratch,
        writable: impl Iterator<Item = &'a Path>,
    ) -> Result<Fence, Failure> {
        let confine = binding.and_then(|binding| binding.config.confine);
        let memory_limit = binding.and_then(|binding| binding.memory_limit);
        let by_kernel = self.containment.memory_controller;
        let cgroup = self.containment.cgroup.as_ref().map(|parent| CgroupPlan {
            path: parent.join(format!("turn-{}", scratch.name())),
            memory_limit: memory_limit.filter(|_| by_kernel),
        });
        let mut sandbox = Sandbox {
            scope_signals: self.containment.signal_scoping && confine != Some(false),
            confinement: None,
        };
        if let Some(binding) = binding.filter(|_| confine == Some(true)) {
            if !self.containment.landlock {
                return Err(Failure::because(Category::ProviderRuntime, Cause::Confinement));
            }
            let writable = writable.chain(binding.config.write_paths.iter().map(PathBuf::as_path));
            let mut writable: Vec<_> = writable.filter_map(|path| std::path::absolute(path).ok()).collect();
            writable.push(scratch.create()?.to_owned());
            sandbox.confinement = Some(Confinement { writable, hidden: self.hidden.clone() });
        }
        Ok(Fence { cgroup, sampled_memory_limit: memory_limit.filter(|_| !by_kernel), sandbox })
    }
}
