//! `init`: writing a repository's settings, and proving them on the base.

mod proposal;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use self::proposal::Proposal;
use super::inspect::{self, Printed};
use super::options::Layers;
use super::place::Place;
use super::stop::Stop;
use super::unsubmitted::Work;
use super::watch::{self, WatchLimits};
use super::{first_contact, hosting};
use crate::args::{InitArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::files;
use crate::git::{Hook, Tree, current_repository};
use crate::local::Hosting;
use crate::output::{self, harmless};
use crate::settings::{REPOSITORY_FILE, Settings};

pub(super) async fn run(settings: &Settings, args: InitArgs) -> Result<Exit> {
    let outside =
        || Failure::usage("`init` needs a git repository; run it in one, or run `git init` and commit");
    let repository = current_repository().ok_or_else(outside)?;
    let commit = repository.commit_of("HEAD").ok_or_else(outside)?;
    let flags = WorkArgs { dir: args.dir.clone(), env: args.env.clone(), ..WorkArgs::default() };
    let options = Layers::load(settings, Some(repository.root.clone()))?.options(&flags)?;
    let offers_sandbox = !options.sandbox && !args.sandbox;
    let dir = options.workspace.unwrap_or_default().dir;
    if !repository.root.join(&dir).is_dir() {
        return Err(Failure::usage(format!("--dir {dir:?} is no folder of {}", repository.root.display())));
    }
    let tree = Tree { repository: &repository, commit: &commit };
    let mut proposal = Proposal::for_tree(&tree, first_contact::folder(&dir))?;
    if !args.check.is_empty() {
        proposal.checks.clone_from(&args.check);
    }
    proposal.hook = hook_check(tree.hook(), args.hook)?;
    proposal.sandbox = args.sandbox;
    let printed = Printed::json_or_table(settings.global.json);
    let has_checks =
        write(&repository.root.join(REPOSITORY_FILE), &proposal, !args.check.is_empty(), printed)?;

    let source = Source::BaseOnly(pb::BaseSource {});
    let work = Work { source, place: Place::Git(repository, commit), args: flags, review: None };
    let mut client = Client::open(settings, Hosting::shared()).await?;
    let mut stop = Stop::listen()?;
    let outcome = prove(&mut client, settings, &work, &mut stop).await;
    hosting::leave(&mut client, Some(stop)).await;
    let (exit, verdict) = match (outcome?, has_checks) {
        (true, true) => {
            (Exit::Done, "The set-up and the checks pass on the base. Commit the file, and run a plan.")
        }
        (true, false) => {
            (Exit::Done, "No test command was recognised; name one with `remuda init --check CMD`.")
        }
        (false, _) => {
            let advice = "The settings do not pass on the base. Mend them and run `remuda init` again, or name \
                          other checks with `remuda init --check CMD`.";
            (Exit::Failed, advice)
        }
    };
    printed.remark(verdict);
    if offers_sandbox {
        printed.remark(
            "Turns can read your files and reach any host. `remuda init --sandbox` tries these settings in a \
             sandbox, and keeps every run in one.",
        );
    }
    if !offers_sandbox && exit != Exit::Done && !proposal.registries.is_empty() {
        printed.remark(&format!(
            "For the sandbox to reach this project's registries, add `allow_hosts = {:?}` under `[node]` in the \
             operator's config.toml.",
            proposal.registries
        ));
    }
    Ok(exit)
}

/// The check that runs the project's hook, if the user wants it.
fn hook_check(hook: Option<Hook>, is_asked_for: bool) -> Result<Option<String>> {
    let Some(Hook { name, check: Some(check) }) = hook else {
        return match is_asked_for {
            true => {
                Err(Failure::usage("--hook found no pre-commit hook among the committed files; use --check"))
            }
            false => Ok(None),
        };
    };
    let name = harmless(&name);
    if is_asked_for {
        return Ok(Some(check));
    }
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        output::note(format_args!(
            "note: git hooks do not run on the steps' commits; --hook makes {name} a check"
        ));
        return Ok(None);
    }
    let _ = write!(io::stderr(), "Git hooks do not run on the steps' commits. Make {name} a check? [y/N] ");
    let answer = io::stdin().lines().next().and_then(io::Result::ok).unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()).then_some(check))
}

/// Says whether the file now has any checks.
fn write(path: &Path, proposal: &Proposal, replaces_checks: bool, printed: Printed) -> Result<bool> {
    let before = if path.exists() { files::read_text(path, "configuration")? } else { String::new() };
    let unusable = |cause| Failure::usage(format!("cannot add to {}: {cause}", path.display()));
    let mut document = before.parse().map_err(unusable)?;
    proposal.add_to(&mut document, replaces_checks);
    let text = document.to_string();
    if text == before && path.exists() {
        printed.remark(&format!("{REPOSITORY_FILE} has all that was recognised, and is left as it is."));
    } else {
        fs::write(path, &text)
            .map_err(|cause| Failure::usage(format!("cannot write {}: {cause}", path.display())))?;
        printed.remark(&format!("Wrote {REPOSITORY_FILE}:\n\n{}", harmless(&text)));
    }
    Ok(document.get("checks").and_then(|checks| checks.as_array()).is_some_and(|checks| !checks.is_empty()))
}

/// Whether the set-up and the checks pass.
async fn prove(client: &mut Client, settings: &Settings, work: &Work, stop: &mut Stop) -> Result<bool> {
    let request = work.request(client, settings).await?;
    let run = client.submit(&request).await?.run.unwrap_or_default();
    let cancel = pb::CancelRunRequest { run_id: run.id.clone() };
    let settled = tokio::select! {
        settled = watch::until_settled(client, run, WatchLimits::default()) => settled?,
        () = stop.asked() => None,
    };
    let Some(run) = settled else {
        client.ask(async |c| c.client.cancel_run(cancel.clone()).await).await?;
        return Err(Failure::failed("the trial was interrupted; run `remuda init` again"));
    };
    inspect::show(client, &run, Printed::json_or_table(settings.global.json)).await?;
    Ok(run.state() == pb::RunState::Succeeded)
}
