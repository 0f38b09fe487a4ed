//! `clean`: lists what ended runs have left behind, and removes it when asked to.

use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use crate::args::CleanArgs;
use crate::client::Client;
use crate::exit::Result;
use crate::git::{KeptRef, Repository, current_repository};
use crate::output::{self, table};

struct Item {
    place: String,
    what: String,
    size_bytes: Option<u64>,
    /// It is work that is on no branch, and so stays unless that is asked for too.
    is_spared: bool,
}

pub(super) async fn run(client: &mut Client, args: &CleanArgs, as_json: bool) -> Result<()> {
    let mut items = Vec::new();
    if let Some(repository) = current_repository() {
        items.extend(clean_refs(client, &repository, args).await?);
    }
    if client.is_local() || args.nodes {
        items.extend(clean_nodes(client, args.yes).await?);
    }
    if as_json {
        let item = |item: &Item| json!({"place": item.place, "what": item.what, "size_bytes": item.size_bytes, "kept": item.is_spared});
        output::print(json!({"removed": args.yes, "items": items.iter().map(item).collect::<Value>()}));
    } else {
        describe(&items, args.yes);
    }
    Ok(())
}

async fn clean_refs(client: &mut Client, repository: &Repository, args: &CleanArgs) -> Result<Vec<Item>> {
    let unfinished = pb::ListRunsRequest { unfinished: true, ..Default::default() };
    let open = client.find_runs(unfinished, usize::MAX, |run| run.end_time.is_none()).await?;
    let has_ended = |kept: &KeptRef| !open.iter().any(|run| run.id == kept.run);
    let mut items = Vec::new();
    for kept in repository.kept_refs()?.into_iter().filter(has_ended) {
        let is_spared = !kept.is_delivered && !args.undelivered;
        if args.yes && !is_spared {
            repository.remove_kept(&kept)?;
        }
        let what = if kept.is_delivered { "work that a branch has" } else { "work that is on no branch" };
        items.push(Item { place: kept.name, what: what.to_owned(), size_bytes: None, is_spared });
    }
    Ok(items)
}

async fn clean_nodes(client: &mut Client, remove: bool) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for node in client.nodes().await? {
        if matches!(node.state(), pb::NodeState::Silent | pb::NodeState::Offline) {
            output::note(format_args!("warning: node {} is not connected, so it is left out", node.name));
            continue;
        }
        let request = pb::CleanNodeRequest { name: node.name.clone(), remove };
        for leftover in client.ask(async |c| c.admin.clean_node(request.clone()).await).await?.leftovers {
            let what = match (leftover.kind.as_str(), leftover.count) {
                ("transcripts", 1) => "logs of 1 attempt".to_owned(),
                ("transcripts", count) => format!("logs of {count} attempts"),
                ("workspaces", 1) => "caches of 1 repository".to_owned(),
                ("workspaces", count) => format!("caches of {count} repositories"),
                (kind, count) => format!("{count} {kind}"),
            };
            items.push(Item {
                place: format!("node {}", node.name),
                what,
                size_bytes: Some(leftover.size_bytes),
                is_spared: false,
            });
        }
    }
    Ok(items)
}

fn describe(items: &[Item], is_removed: bool) {
    if items.is_empty() {
        return output::print("There is nothing to remove.");
    }
    let row = |item: &Item| {
        let fate = match (item.is_spared, is_removed) {
            (true, _) => "kept",
            (false, true) => "removed",
            (false, false) => "to remove",
        };
        let size = item.size_bytes.map(|bytes| format!("{:.1} MB", bytes as f64 / 1e6)).unwrap_or_default();
        [fate.to_owned(), item.place.clone(), item.what.clone(), size]
    };
    output::print_styled(table(["", "WHERE", "WHAT", "SIZE"], items.iter().map(row)));
    if !is_removed && items.iter().any(|item| !item.is_spared) {
        output::print("\nNothing has been removed. The same command with --yes does that.");
    }
    if items.iter().any(|item| item.is_spared) {
        output::print("\nWork that is on no branch goes only with --undelivered.");
    }
}
