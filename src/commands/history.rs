//! Downloads a run's commits from the controller into the user's repository.

use remuda_proto::v1 as pb;

use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::git::{Repository, SmallBundle};

/// Bundles are gathered in memory up to this size, to be brought in together.
const HELD_BYTES: u64 = 32 << 20;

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
    let mut history = listed.await?;
    // The bundles before the base's may lead to commits that the base does not need.
    if repository.has_commit(&run.base) {
        history.drain(..history.iter().position(|commits| commits.tip == run.base).unwrap_or(0));
    }
    let present = repository.has_commits(history.iter().map(|commits| commits.tip.as_str()))?;
    let missing = history.iter().zip(present).filter(|(_, present)| !present).map(|(commits, _)| commits);
    download_in_order(client, repository, run, missing.collect()).await?;
    if !repository.has_commit(&run.head) {
        return Err(Failure::usage(format!(
            "this repository lacks the base of run {}; fetch it in the one that it ran on",
            run.id
        )));
    }
    Ok(())
}

async fn download_in_order(
    client: &mut Client,
    repository: &Repository,
    run: &pb::Run,
    history: Vec<&pb::Commits>,
) -> Result<()> {
    let mut held = Vec::new();
    let mut held_bytes = 0;
    for commits in history {
        let content = commits.bundle.clone().unwrap_or_default();
        let size = match &content.source {
            Some(pb::content::Source::Blob(blob)) => blob.size_bytes,
            Some(pb::content::Source::Inline(bytes)) => bytes.len() as u64,
            None => 0,
        };
        if held_bytes + size > HELD_BYTES {
            unbundle(repository, &std::mem::take(&mut held))?;
            held_bytes = 0;
        }
        if size > HELD_BYTES {
            download(client, repository, run, commits).await?;
        } else {
            held.push((commits.tip.as_str(), client.read(&run.project, &content).await?));
            held_bytes += size;
        }
    }
    unbundle(repository, &held)
}

fn unbundle(repository: &Repository, held: &[(&str, Vec<u8>)]) -> Result<()> {
    let bundles: Vec<_> = held.iter().map(|(tip, bytes)| SmallBundle { tip, bytes }).collect();
    repository.unbundle_together(&bundles)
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
