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

use super::Moment;
use super::python::Virtualenv;
use crate::attempt::{Attempt, environment};
use crate::disk::{disk_failure, off_thread};
use crate::provider::Environment;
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
        self.environment.find_program(name).is_some()
    }
}

/// One project's installation, as it would be done now.
struct Job {
    project: Project,
    line: String,
    /// Changes whenever what it would install does.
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
        moment: Moment,
    ) -> Result<bool, Failure> {
        let Some(checkout) = &workspace.checkout else { return Ok(false) };
        let (manifests, projects, detects) = (checkout.manifests(), checkout.projects(), checkout.detects());
        let active = self.mirror_active_python(workspace, &projects).await?;
        if !detects {
            return Ok(false);
        }
        self.link_active_virtualenv(workspace).await?;
        let mut has_acted = false;
        for project in projects {
            let host = Tree { root: &workspace.root, environment: &self.command_environment(workspace) };
            let recipe = project.recipe(&manifests, &host);
            self.notes.add(NoteKind::Readied, project.name());
            let virtualenv = match project.ecosystem {
                Ecosystem::Python => {
                    Some(self.virtualenv_for(workspace, &project, &recipe, active.clone()).await?)
                }
                Ecosystem::Node | Ecosystem::Rust | Ecosystem::Go => None,
            };
            let (Some(line), Some(checkout)) = (recipe.install, &workspace.checkout) else { continue };
            if virtualenv.as_ref().is_some_and(|virtualenv| virtualenv.has_packages)
                && !checkout.has_new_dependencies(&project).await?
            {
                continue;
            }
            let job = Job::new(checkout, &workspace.root, project, line, virtualenv);
            if self.is_due(&job, checkout, moment).await? {
                self.install(workspace, job, moment).await?;
                has_acted = true;
            }
        }
        Ok(has_acted)
    }

    async fn is_due(&mut self, job: &Job, checkout: &Checkout, moment: Moment) -> Result<bool, Failure> {
        let earlier = self.readiness.installations.get(&job.project.name());
        if moment == Moment::AfterTurn && earlier.is_none_or(|earlier| !earlier.succeeded) {
            // The agent may have managed what the node could not, and another try could destroy that.
            let is_the_agents = job.project.ecosystem == Ecosystem::Node && job.folder.exists();
            return Ok(!is_the_agents && earlier.is_none_or(|earlier| earlier.digest != job.digest));
        }
        let made_more = moment == Moment::BeforeTurn && checkout.tools.join(MADE_MORE).exists();
        if made_more || !job.is_still_installed().await? {
            return Ok(true);
        }
        self.readiness
            .installations
            .insert(job.project.name(), Installation { digest: job.digest.clone(), succeeded: true });
        Ok(false)
    }

    /// A failure is only noted, since the checks may need none of it. It is the turn's if it worked before.
    async fn install(&mut self, workspace: &Workspace, job: Job, moment: Moment) -> Result<(), Failure> {
        self.controls.enter(pb::Phase::Setup);
        files::remove(&job.record).map_err(disk_failure)?;
        let mut environment = self.command_environment(workspace);
        if job.project.ecosystem == Ecosystem::Python {
            environment::activate(&mut environment, &job.folder);
            environment.set("UV_PROJECT_ENVIRONMENT", &job.folder);
        }
        let folder = workspace.root.join(&job.project.folder);
        let install = self.run_line_in(workspace, &job.line, &folder, environment);
        let outcome = install.instrument(tracing::info_span!("setup")).await?;
        let installation = Installation { digest: job.digest.clone(), succeeded: outcome.is_ok() };
        let earlier = self.readiness.installations.insert(job.project.name(), installation);
        match outcome {
            Ok(()) => {
                let write = job.record.parent().map_or(Ok(()), fs::create_dir_all);
                write.and_then(|()| fs::write(&job.record, &job.digest)).map_err(disk_failure)
            }
            Err(failed)
                if moment == Moment::AfterTurn && earlier.is_some_and(|earlier| earlier.succeeded) =>
            {
                Err(self.blame_command(
                    &job.line,
                    failed,
                    Failure::because(Category::CheckFailed, Cause::Setup),
                ))
            }
            Err(failed) => {
                self.notes.add(NoteKind::InstallFailed, &job.line);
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

    /// A package that a turn has edited or added by hand is in nobody else's clone.
    async fn is_still_installed(&self) -> Result<bool, Failure> {
        if !fs::read(&self.record).is_ok_and(|digest| digest == self.digest.as_bytes())
            || !self.folder.exists()
        {
            return Ok(false);
        }
        if self.project.ecosystem != Ecosystem::Node {
            return Ok(true);
        }
        let (record, folder) = (self.record.clone(), self.folder.clone());
        off_thread(move || {
            let installed = fs::metadata(record)?.modified()?;
            // Tools keep their caches in hidden folders there. Only pnpm keeps its packages in one.
            let is_package = |path: &Path| {
                let top = path.strip_prefix(&folder).ok().and_then(|inside| inside.iter().next());
                top.is_some_and(|top| top == ".pnpm" || !top.as_encoded_bytes().starts_with(b"."))
            };
            let mut packages = files::descendants(&folder).filter(|(path, _)| is_package(path));
            Ok(packages.all(|(_, about)| about.modified().is_ok_and(|time| time <= installed)))
        })
        .await
    }
}

/// Has the next attempt in this slot install again, if this one's installation also built something.
pub(super) fn distrust_if_generated(checkout: &Checkout) -> Result<(), Failure> {
    let marker = checkout.tools.join(MADE_MORE);
    let marked =
        if checkout.has_generated_files() { fs::create_dir_all(marker) } else { files::remove(&marker) };
    marked.map_err(disk_failure)
}
