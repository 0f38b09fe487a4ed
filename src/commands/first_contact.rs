//! Tells the user, before anything is spent, how a workspace will differ from what they may expect.

use std::env;
use std::path::Path;

use remuda_common::config::matches_pattern;
use remuda_common::project::{Ecosystem, Project, active_python};
use remuda_node_agent::provider::Providers;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use crate::exit::Result;
use crate::git::{Hook, Repository, Tree};
use crate::output::{self, harmless};
use crate::settings::Settings;

pub(super) fn explain(repository: &Repository, request: &pb::SubmitRunRequest, is_local: bool) -> Result<()> {
    let (Some(place), Some(options)) = (&request.repository, &request.options) else { return Ok(()) };
    let (Some(clone), Some(workspace)) = (&place.description, &options.workspace) else { return Ok(()) };
    // The run that a sync follows has already printed all of this.
    if matches!(request.source, Some(Source::Sync(_))) {
        return Ok(());
    }
    let tree = Tree { repository, commit: &place.base };
    let mut lines = Vec::new();
    if workspace.setup.is_empty() && !workspace.no_detection {
        lines.extend(recognised(&tree, &workspace.dir, is_local)?);
    }
    if workspace.dir.is_empty() && !clone.started_in.is_empty() {
        lines.push(format!(
            "note: steps and checks run at the repository's root, not in {}; to run them here, pass `--dir .`",
            clone.started_in
        ));
    }
    if !matches!(request.source, Some(Source::BaseOnly(_))) {
        lines.extend(tree.hook().and_then(|hook| about_hook(&hook, options)));
    }
    if !is_local {
        lines.extend(clone.filters.keys().map(|name| about_filter(name)));
    }
    lines.iter().for_each(|line| output::note(harmless(line)));
    Ok(())
}

/// One line on what the nodes will do for the projects that they recognise.
fn recognised(tree: &Tree<'_>, dir: &str, is_local: bool) -> Result<Option<String>> {
    let manifests = tree.manifests()?;
    let summary = |project: &Project| {
        if is_local && has_virtualenv(project, tree.repository) {
            format!("{} (your virtualenv's packages, with the workspace's code)", project.name())
        } else {
            project.summary(&project.recipe(&manifests, tree))
        }
    };
    let summaries: Vec<_> = manifests.projects(folder(dir)).iter().map(summary).collect();
    Ok((!summaries.is_empty()).then(|| format!("Workspace: {}", summaries.join(", "))))
}

/// `dir` as a path that is empty for the root.
pub(super) fn folder(dir: &str) -> &Path {
    Path::new(dir).strip_prefix(".").unwrap_or(Path::new(dir))
}

pub(super) fn has_virtualenv(project: &Project, repository: &Repository) -> bool {
    let is_active = active_python(|name| env::var(name).ok()).is_some();
    project.ecosystem == Ecosystem::Python && (is_active || project.virtualenv_in(&repository.root).is_some())
}

fn about_hook(hook: &Hook, options: &pb::RunOptions) -> Option<String> {
    let is_checked =
        options.checks.iter().chain([&options.final_check]).any(|check| check.contains("pre-commit"));
    let remedy = match hook.check {
        Some(_) => "`remuda init --hook` makes it a check",
        None => "to make it a check, commit it and run it with --check",
    };
    let name = &hook.name;
    (!is_checked)
        .then(|| format!("note: git hooks, such as {name}, do not run on the steps' commits; {remedy}"))
}

fn about_filter(name: &str) -> String {
    if name == "lfs" {
        return "warning: nodes get only pointers for your LFS files, and a step that changes one fails; \
                use `--repo URL`, or run locally"
            .to_owned();
    }
    format!(
        "warning: some files go through your git filter `{name}`; a step that changes one fails unless its \
         node's own git configuration has that filter"
    )
}

/// A variable that would change the account or the server of a provider, and that its turns do not get.
pub(super) fn name_withheld_variables(settings: &Settings, providers: &[String], options: &pb::RunOptions) {
    let Ok(known) = Providers::new(&settings.config.bindings, env::vars_os()) else { return };
    let workspace = options.workspace.clone().unwrap_or_default();
    let is_named = |variable: &String| {
        workspace.env.contains_key(variable)
            || workspace.pass_env.iter().any(|name| matches_pattern(name, variable))
    };
    for name in providers {
        let withheld: Vec<_> =
            known.withheld_from(name).into_iter().filter(|variable| !is_named(variable)).collect();
        if !withheld.is_empty() {
            output::note(format_args!(
                "note: `{name}` does not get your {}; `pass_env` under `[bindings.{name}]` passes a variable",
                withheld.join(", ")
            ));
        }
    }
}
