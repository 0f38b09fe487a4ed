//! Downloads a run's commits from the controller into the user's repository.

use remuda_proto::v1 as pb;

use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::git::Repository;

/// Brings in every commit up to the run's head.
pub(super) async fn download_history(
    client: &mut Client,
    repository: &Repository,
    run: &pb::Run,
) -> Result<()> {
    if repository.has_commit(&run.head) {
        return Ok(());
    }
    if !run.repository_url.is_empty() && !repository.has_commit(&run.base) {
        repository.fetch_commit(&run.repository_url, &run.base)?;
    }
    let listed = client.call(async |c| {
        let mut moves =
            c.client.list_history(pb::ListHistoryRequest { run_id: run.id.clone() }).await?.into_inner();
        let mut history = Vec::new();
        while let Some(next) = moves.message().await? {
            history.extend(next.commits);
        }
        Ok(history)
    });
    let history = listed.await?;
    let present = repository.has_commits(history.iter().map(|commits| commits.tip.as_str()))?;
    for (commits, _) in history.iter().zip(present).filter(|(_, present)| !present) {
        download(client, repository, run, commits).await?;
    }
    if !repository.has_commit(&run.head) {
        return Err(Failure::usage(format!(
            "this repository lacks the base of run {}; fetch it in the one that it ran on",
            run.id
        )));
    }
    Ok(())
}

pub(super) async fn download(
    client: &mut Client,
    repository: &Repository,
    run: &pb::Run,
    commits: &pb::Commits,
) -> Result<()> {
    let bundle = client.download(&run.project, &commits.bundle.clone().unwrap_or_default()).await?;
    repository.unbundle(bundle.path())
}
