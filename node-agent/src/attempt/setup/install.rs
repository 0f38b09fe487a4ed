//! Installing the dependencies of the projects that are recognised, no more often than they change.

use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::content::sha256;
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::note::NoteKind;
use remuda_common::project::{Ecosystem, Host, Project};
use remuda_proto::v1 as pb;
use tracing::Instrument;

use super::Timing;
use super::python::Virtualenv;
use crate::attempt::{Attempt, environment};
use crate::disk::disk_failure;
use crate::exec::Environment;
use crate::workspace::{Checkout, Workspace, files};

/// Marks a slot whose installation also made files that the next attempt removes.
const MADE_MORE: &str = "made-more";

/// How an installation went in this attempt.
pub(super) struct Installation {
    digest: String,
    succeeded: bool,
}

struct Tree<'a> {
    root: &'a Path,
    environment: &'a Environment,
}

impl Host for Tree<'_> {
    fn read(&self, file: &Path) -> String {
        String::from_utf8_lossy(&files::read_small(&self.root.join(file), MESSAGE_BYTES).unwrap_or_default())
            .into_owned()
    }

    fn has_program(&self, name: &str) -> bool {
        self.environment.has_command(name)
    }
}

/// One project's installation, as it would be done now.
struct Job {
    project: Project,
    line: String,
    /// This changes whenever the packages that it would install do.
    digest: String,
    /// Where the packages go.
    folder: PathBuf,
    /// A file with the digest of the last installation that succeeded in this slot.
    record: PathBuf,
}

impl Attempt<'_> {
    /// Says whether anything was done to the tree.
    pub(super) async fn ready_projects(
        &mut self,
        workspace: &mut Workspace,
        timing: Timing,
    ) -> Result<bool, Failure> {
        let Some(checkout) = &workspace.checkout else { return Ok(false) };
        let manifests = checkout.manifests();
        let projects = checkout.projects();
        let detects = checkout.detects();
        let active = self.mirror_active_python(workspace, &projects).await?;
        if !detects {
            return Ok(false);
        }
        self.link_active_virtualenv(workspace).await?;
        let mut has_acted = false;
        for project in projects {
            let host = Tree { root: &workspace.root, environment: &self.command_environment(workspace) };
            let recipe = project.recipe(&manifests, &host);
            self.findings.notes.add(NoteKind::Readied, project.name());
            let virtualenv = match project.ecosystem {
                Ecosystem::Python => {
                    Some(self.virtualenv_for(workspace, &project, &recipe, active.clone()).await?)
                }
                Ecosystem::Node | Ecosystem::Rust | Ecosystem::Go => None,
            };
            let Some(checkout) = &workspace.checkout else { continue };
            let Some(line) = recipe.install else {
                remove_unlisted_packages(checkout, &workspace.root, &project)?;
                continue;
            };
            // A turn that installed something may have found the user's own packages out of date.
            let is_enough = |virtualenv: &Virtualenv| {
                virtualenv.has_packages && !self.readiness.discarded.contains(&virtualenv.folder)
            };
            if virtualenv.as_ref().is_some_and(is_enough) && !checkout.has_new_dependencies(&project).await? {
                continue;
            }
            let job = Job::new(checkout, &workspace.root, project, line, virtualenv);
            if !checkout.is_copied(&job.folder) && self.is_due(&job, timing) {
                self.install(workspace, job, timing).await?;
                has_acted = true;
            }
        }
        Ok(has_acted)
    }

    fn is_due(&mut self, job: &Job, timing: Timing) -> bool {
        let earlier = self.readiness.installations.get(&job.project.name());
        if let Some(failed) = earlier.filter(|earlier| timing == Timing::AfterTurn && !earlier.succeeded) {
            // The agent may have managed what the node could not, and another try could destroy that.
            let is_the_agents = job.project.ecosystem == Ecosystem::Node && job.folder.exists();
            return !is_the_agents && failed.digest != job.digest;
        }
        if self.readiness.must_rebuild || !job.is_installed() {
            return true;
        }
        let installation = Installation { digest: job.digest.clone(), succeeded: true };
        self.readiness.installations.insert(job.project.name(), installation);
        false
    }

    /// A failure is only noted, since the checks may need none of it. It is the turn's if it worked before.
    async fn install(&mut self, workspace: &Workspace, job: Job, timing: Timing) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Setup);
        files::remove(&job.record).map_err(disk_failure)?;
        let mut environment = self.command_environment(workspace);
        if job.project.ecosystem == Ecosystem::Python {
            environment::activate(&mut environment, &job.folder);
            environment.set("UV_PROJECT_ENVIRONMENT", &job.folder);
            // uv's usual hard links would carry an edit in the virtualenv to its cache, and so to the user.
            environment.set("UV_LINK_MODE", "copy");
        }
        let folder = workspace.root.join(&job.project.folder);
        let install = self.run_line_in(workspace, &job.line, &folder, environment);
        let outcome = install.instrument(tracing::info_span!("setup")).await?;
        let installation = Installation { digest: job.digest.clone(), succeeded: outcome.is_ok() };
        let earlier = self.readiness.installations.insert(job.project.name(), installation);
        match outcome {
            Ok(()) => {
                let write = job.record.parent().map_or(Ok(()), fs::create_dir_all);
                write.and_then(|()| files::write_afresh(&job.record, &job.digest)).map_err(disk_failure)
            }
            Err(failed)
                if timing == Timing::AfterTurn && earlier.is_some_and(|earlier| earlier.succeeded) =>
            {
                Err(self.blame_command(
                    &job.line,
                    failed,
                    Failure::because(Category::CheckFailed, Cause::Setup),
                ))
            }
            Err(failed) => {
                self.findings.notes.add(NoteKind::InstallFailed, &job.line);
                self.look_for_lack(workspace, &job.line, &failed.output);
                Ok(())
            }
        }
    }
}

impl Job {
    fn new(
        checkout: &Checkout,
        root: &Path,
        project: Project,
        line: String,
        virtualenv: Option<Virtualenv>,
    ) -> Self {
        let made_as = virtualenv.as_ref().map_or("", |virtualenv| &virtualenv.made_as);
        Self {
            digest: sha256(format!("{} {line} {made_as}", checkout.digest_of(&project)).as_bytes()),
            folder: virtualenv.map_or_else(
                || root.join(&project.folder).join("node_modules"),
                |virtualenv| virtualenv.folder,
            ),
            record: checkout.tools.join(format!("installed-{:.16}", sha256(project.name().as_bytes()))),
            project,
            line,
        }
    }

    fn is_installed(&self) -> bool {
        let recorded = files::read_small(&self.record, self.digest.len());
        recorded.is_some_and(|digest| digest == self.digest.as_bytes()) && self.folder.exists()
    }
}

/// A clone of a Node project that lists no packages has none, whatever a turn has installed.
fn remove_unlisted_packages(checkout: &Checkout, root: &Path, project: &Project) -> Result<(), Failure> {
    let folder = root.join(&project.folder).join("node_modules");
    if project.ecosystem == Ecosystem::Node
        && checkout.holds_dependencies(&folder)
        && !checkout.is_copied(&folder)
    {
        files::remove(&folder).map_err(disk_failure)?;
    }
    Ok(())
}

/// Whether the last installation in this slot also built files, which are gone by now.
pub(super) fn built_last_time(checkout: &Checkout) -> bool {
    checkout.tools.join(MADE_MORE).exists()
}

pub(super) fn note_built(checkout: &Checkout, has_built: bool) -> Result<(), Failure> {
    let marker = checkout.tools.join(MADE_MORE);
    if has_built { fs::create_dir_all(marker) } else { files::remove(&marker) }.map_err(disk_failure)
}
