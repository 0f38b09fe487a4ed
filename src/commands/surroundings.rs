//! Describing the user's clone and shell in a request, so that a check there answers as it would here.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;

use remuda_common::shell;
use remuda_proto::v1 as pb;
use remuda_proto::v1::check::Condition;
use remuda_proto::v1::submit_run_request::Source;
use remuda_proto::v1::submodule::Source as Objects;

use crate::args::WorkArgs;
use crate::client::Client;
use crate::exit::Result;
use crate::git::Repository;
use crate::programs;

const MAX_NAMES: usize = 1000;

pub(super) fn shell(options: &pb::RunOptions, step_checks: &[pb::Check]) -> pb::ShellDescription {
    let own = step_checks.iter().filter_map(|check| match &check.condition {
        Some(Condition::Command(command)) => Some(command),
        Some(Condition::File(_)) | None => None,
    });
    let setup = options.workspace.iter().flat_map(|workspace| &workspace.setup);
    let commands: BTreeSet<_> =
        own.chain(&options.checks).chain([&options.final_check]).chain(setup).collect();
    let called: BTreeSet<_> = commands.into_iter().flat_map(|command| shell::programs(command)).collect();
    let login_shell = env::var("SHELL").unwrap_or_default();
    pb::ShellDescription {
        name: Path::new(&login_shell).file_name().unwrap_or_default().to_string_lossy().into_owned(),
        programs: called.into_iter().filter(|name| programs::is_on_path(name)).take(MAX_NAMES).collect(),
        variables: env::vars_os().filter_map(|(name, _)| name.into_string().ok()).take(MAX_NAMES).collect(),
        required_programs: Vec::new(),
    }
}

/// `base` is the commit that the run starts from. For a fleet, this uploads the submodules.
pub(super) async fn clone(
    client: &mut Client,
    repository: &Repository,
    base: &str,
    args: &WorkArgs,
    request: &pb::SubmitRunRequest,
) -> Result<pb::CloneDescription> {
    let base_branch = match &args.base {
        Some(name) if name != "HEAD" => Some(name.clone()).filter(|name| repository.is_branch(name)),
        _ => repository.current_branch(),
    };
    let mut description = repository.describe(base, base_branch.as_deref())?;
    let onto = match &request.source {
        Some(Source::Sync(sync)) => sync.onto.as_ref().map(|onto| onto.tip.as_str()),
        _ => None,
    };
    for commit in [base].into_iter().chain(onto) {
        repository.fetch_missing_files(commit)?;
        add_submodules(client, repository, commit, &mut description.submodules).await?;
    }
    if !client.is_local() {
        // A filter's command may hold a secret, and a node runs only those of its own configuration.
        let used = repository.filters_in_use(base, &description);
        description.filters = used.into_iter().map(|name| (name, pb::GitFilter::default())).collect();
        description.git_directory.clear();
        if cfg!(windows) && request.options.as_ref().is_none_or(|options| options.system != "windows") {
            check_out_as_on_unix(&mut description);
        }
    }
    Ok(description)
}

/// Git for Windows checks text out with CRLF by default, and no script runs so on Linux or macOS. What is committed
/// is still converted as the user's own git would.
fn check_out_as_on_unix(description: &mut pb::CloneDescription) {
    description.git_config.remove("core.eol");
    if let Some(value) = description.git_config.get_mut("core.autocrlf")
        && !["false", "no", "off", "0"].contains(&value.to_lowercase().as_str())
    {
        *value = "input".to_owned();
    }
}

async fn add_submodules(
    client: &mut Client,
    repository: &Repository,
    commit: &str,
    described: &mut Vec<pb::Submodule>,
) -> Result<()> {
    for submodule in repository.submodules(commit)? {
        if described.iter().any(|known| known.path == submodule.path && known.commit == submodule.commit) {
            continue;
        }
        submodule.repository.fetch_missing_files(&submodule.commit)?;
        let source = if client.is_local() {
            Objects::ObjectsPath(submodule.objects_path()?)
        } else {
            let bundle = submodule.repository.bundle_without_history(&submodule.commit)?;
            Objects::Bundle(client.upload_bundle(bundle).await?)
        };
        let url = submodule.url();
        described.push(pb::Submodule {
            path: submodule.path,
            commit: submodule.commit,
            url,
            source: Some(source),
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_windows_user_s_line_ends_do_not_reach_a_checkout_on_unix() {
        for (theirs, sent) in [("true", "input"), ("input", "input"), ("False", "False")] {
            let settings = [("core.autocrlf", theirs), ("core.eol", "crlf")];
            let git_config = settings.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
            let mut description = pb::CloneDescription { git_config, ..Default::default() };
            check_out_as_on_unix(&mut description);
            assert_eq!(
                Vec::from_iter(description.git_config),
                [("core.autocrlf".to_owned(), sent.to_owned())]
            );
        }
    }
}
