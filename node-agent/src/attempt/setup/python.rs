//! Virtualenvs for a workspace.
//!
//! The user's own one imports the code in their checkout, and a turn could install into it. So a workspace
//! gets a mirror of it: the same packages, with the workspace's code in place of the checkout's.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use remuda_common::content::sha256;
use remuda_common::failure::{Category, Failure};
use remuda_common::note::NoteKind;
use remuda_common::project::{Ecosystem, Project, Recipe, active_python};
use remuda_system::files::symlink;
use remuda_system::paths::RealPath;

use super::inventory;
use crate::attempt::Attempt;
use crate::disk::disk_failure;
use crate::workspace::{Workspace, files};

const MIRROR_SCRIPT: &str = include_str!("mirror_virtualenv.py");
/// The file that build back ends write a package's version to, and that its code imports.
const VERSION_FILE: &str = "_version.py";
/// Enough for a path and two ids.
const RECORD_BYTES: usize = 8192;
/// A mirror is made of links and scripts. On Windows, set-up makes a plain virtualenv and installs into it.
const CAN_MIRROR: bool = cfg!(unix);

#[derive(Clone)]
pub(super) struct Virtualenv {
    pub(super) folder: PathBuf,
    /// Changes whenever it is made afresh, and so has lost what was installed in it.
    pub(super) made_as: String,
    /// It has all that the user's own has, so nothing needs installing.
    pub(super) has_packages: bool,
}

impl Attempt<'_> {
    /// The Python environment that is active in the caller's shell, or in the node's.
    fn active_python(&self) -> Option<PathBuf> {
        let environment = Some(self.providers.node_environment()).filter(|_| CAN_MIRROR)?;
        active_python(|name| environment.get(name).map(str::to_owned))
    }

    /// Where the active virtualenv is in the user's checkout, if it is there.
    fn place_of_active(&self, workspace: &Workspace) -> Option<PathBuf> {
        let checkout = workspace.checkout.as_ref()?.users_checkout()?;
        let inside = self.active_python()?.real_path().ok()?.strip_prefix(checkout).ok()?.to_owned();
        Some(inside).filter(|inside| !inside.as_os_str().is_empty())
    }

    pub(super) async fn mirror_active_python(
        &mut self,
        workspace: &mut Workspace,
        projects: &[Project],
    ) -> Result<Option<Virtualenv>, Failure> {
        let is_wanted = projects.iter().any(|project| project.ecosystem == Ecosystem::Python)
            || self.place_of_active(workspace).is_some();
        if !is_wanted {
            return Ok(None);
        }
        let Some(prefix) = self.active_python() else { return Ok(None) };
        let mirror = self.mirror_users(workspace, &prefix).await?;
        self.readiness.active_virtualenv = Some(mirror.folder.clone());
        Ok(Some(mirror))
    }

    /// Commands may name the active virtualenv by its place in the checkout.
    pub(super) async fn link_active_virtualenv(&mut self, workspace: &mut Workspace) -> Result<(), Failure> {
        match self.place_of_active(workspace).zip(self.readiness.active_virtualenv.clone()) {
            Some((place, folder)) => link(workspace, place, &folder).await,
            None => Ok(()),
        }
    }

    pub(super) fn unlink_active_virtualenv(&self, workspace: &Workspace) {
        if let Some(place) = self
            .place_of_active(workspace)
            .map(|place| workspace.root.join(place))
            .filter(|place| place.is_symlink())
        {
            let _ = files::remove(&place);
        }
    }

    /// Activates a virtualenv that set-up has made in the usual place, unless another is active.
    pub(super) fn adopt_virtualenv(&mut self, workspace: &Workspace) {
        let projects = workspace.checkout.iter().flat_map(|checkout| checkout.projects());
        let made = projects.into_iter().find_map(|project| project.virtualenv_in(&workspace.root));
        let active = self.readiness.active_virtualenv.take();
        self.readiness.active_virtualenv = active.or(made.map(|place| workspace.root.join(place)));
    }

    /// The project's own virtualenv in the user's checkout, else the active one, else a new one.
    pub(super) async fn virtualenv_for(
        &mut self,
        workspace: &mut Workspace,
        project: &Project,
        recipe: &Recipe,
        active: Option<Virtualenv>,
    ) -> Result<Virtualenv, Failure> {
        let checkout =
            workspace.checkout.as_ref().and_then(|checkout| checkout.users_checkout()).map(Path::to_owned);
        let own = checkout.filter(|_| CAN_MIRROR).and_then(|checkout| {
            project.virtualenv_in(&checkout).map(|place| (checkout.join(&place), place))
        });
        let usual_place = project.folder.join(".venv");
        let virtualenv = match (own, active) {
            (Some((prefix, place)), _) => {
                let mirror = self.mirror_users(workspace, &prefix).await?;
                link(workspace, place, &mirror.folder).await?;
                mirror
            }
            (None, Some(active)) => active,
            (None, None) if recipe.needs_virtualenv() => {
                let name = if cfg!(windows) { "python" } else { "python3" };
                let python = self.providers.node_environment().find_program(name).unwrap_or(name.into());
                let mirror = self.mirror(workspace, &python, &project.name(), "").await?;
                if CAN_MIRROR {
                    link(workspace, usual_place, &mirror.folder).await?;
                }
                mirror
            }
            // The project's own tool makes it.
            (None, None) => Virtualenv {
                folder: workspace.root.join(usual_place),
                made_as: String::new(),
                has_packages: false,
            },
        };
        self.readiness.active_virtualenv.get_or_insert_with(|| virtualenv.folder.clone());
        Ok(virtualenv)
    }

    /// It is made afresh for each run, since the user may have installed more meanwhile.
    async fn mirror_users(
        &mut self,
        workspace: &mut Workspace,
        prefix: &Path,
    ) -> Result<Virtualenv, Failure> {
        let prefix = prefix.real_path().unwrap_or_else(|_| prefix.to_owned());
        self.allow_program(prefix.join("bin/python"));
        let mirror = self
            .mirror(workspace, &prefix.join("bin/python"), &prefix.to_string_lossy(), &self.assignment.run_id)
            .await?;
        let Some(checkout) = &mut workspace.checkout else { return Ok(mirror) };
        // A node's own environment was not made for this project.
        let Some(users) = checkout.users_checkout().map(Path::to_owned) else { return Ok(mirror) };
        let uncommitted = self.assignment.site.uncommitted_paths();
        for file in uncommitted
            .iter()
            .filter_map(|path| files::plain_relative(path))
            .filter(|path| path.ends_with(VERSION_FILE))
        {
            if files::is_reachable(&workspace.root, &file)
                && workspace.root.join(&file).symlink_metadata().is_err()
            {
                let _ = fs::copy(users.join(&file), workspace.root.join(&file));
            }
            checkout.add_dependencies(vec![file]).await?;
        }
        // Extension modules in the checkout were built from its sources, so they must be built again here.
        Ok(Virtualenv { has_packages: !uncommitted.iter().any(|path| path.ends_with(".so")), ..mirror })
    }

    /// A virtualenv that sees `python`'s packages. One of the same `name` is kept while `version` stays.
    async fn mirror(
        &mut self,
        workspace: &Workspace,
        python: &Path,
        name: &str,
        version: &str,
    ) -> Result<Virtualenv, Failure> {
        let tools = &workspace.checkout.as_ref().ok_or(Category::Workspace)?.tools;
        let folder = tools.join(format!("venv-{:.8}", sha256(name.as_bytes())));
        let record = folder.join("made-as");
        let wanted = format!("{} {version}", python.display());
        let recorded = files::read_small(&record, RECORD_BYTES).and_then(|text| String::from_utf8(text).ok());
        if let Some(made_as) = recorded.filter(|made_as| made_as.starts_with(&wanted)) {
            return Ok(Virtualenv { folder, made_as, has_packages: false });
        }
        fs::create_dir_all(tools).and_then(|()| inventory::forget(tools, &folder)).map_err(disk_failure)?;
        let checkouts =
            self.assignment.site.submitters_paths().iter().filter(|path| Path::new(path).is_absolute());
        // Through `env`, an interpreter that is missing is the command's failure, and not the node's.
        let mut argv: Vec<OsString> =
            vec!["/usr/bin/env".into(), python.into(), "-B".into(), "-c".into(), MIRROR_SCRIPT.into()];
        argv.extend(
            [&folder, &workspace.root].map(OsString::from).into_iter().chain(checkouts.map(OsString::from)),
        );
        let environment = self.providers.check_environment([]).filter(|name, _| name != "PYTHONPATH");
        if !CAN_MIRROR {
            let script = r#""$0" -m venv --clear "$1""#;
            argv = vec![
                environment.default_shell().into(),
                "-c".into(),
                script.into(),
                python.into(),
                (&folder).into(),
            ];
        }
        let made_as = format!("{wanted} {}", self.assignment.attempt_id);
        match self.run_program(workspace, argv, tools, environment).await? {
            Ok(()) if files::is_real_directory(&folder) => {
                files::write_afresh(&record, &made_as).map_err(disk_failure)?
            }
            _ => self.findings.notes.add(NoteKind::InstallFailed, format!("{} -m venv", python.display())),
        }
        Ok(Virtualenv { folder, made_as, has_packages: false })
    }
}

/// Puts a link to `virtualenv` at `place` in the tree, unless something else is there.
async fn link(workspace: &mut Workspace, place: PathBuf, virtualenv: &Path) -> Result<(), Failure> {
    let Some(checkout) = &mut workspace.checkout else { return Ok(()) };
    if !files::is_reachable(&workspace.root, &place) {
        return Ok(());
    }
    let link = workspace.root.join(&place);
    if fs::read_link(&link).is_ok_and(|target| target.starts_with(&checkout.tools)) {
        files::remove(&link).map_err(disk_failure)?;
    }
    if link.symlink_metadata().is_err() {
        symlink(virtualenv, &link).map_err(disk_failure)?;
        checkout.add_dependencies(vec![place]).await?;
    }
    Ok(())
}
