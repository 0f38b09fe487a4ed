//! `nodes`, `accounts` and `token`.

use std::time::Duration;

use remuda_common::wire;
use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use crate::args::{AccountsAction, NodesAction, TokenAction};
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::output::{self, harmless, join, json, local_time, short_name, table};

const DRAIN_POLL: Duration = Duration::from_millis(500);

pub(super) async fn nodes(client: &mut Client, action: Option<NodesAction>, as_json: bool) -> Result<()> {
    let nodes = match action {
        None => client.nodes().await?,
        Some(NodesAction::Drain { name, wait }) => {
            let request = pb::DrainNodeRequest { name };
            let node = client.ask(async |c| c.admin.drain_node(request.clone()).await).await?.node;
            Vec::from_iter(if wait { when_idle(client, node).await? } else { node })
        }
        Some(NodesAction::Resume { name }) => {
            let request = pb::ResumeNodeRequest { name };
            Vec::from_iter(client.ask(async |c| c.admin.resume_node(request.clone()).await).await?.node)
        }
    };
    if as_json {
        output::print(json!({"nodes": nodes.iter().map(json::node).collect::<Value>()}));
        return Ok(());
    }
    let row = |node: &pb::Node| {
        let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let with_cap = |firmness| node.offers.iter().filter(move |offer| json::cap(offer) == Some(firmness));
        let caps = ["hard", "estimated"].into_iter().filter_map(|firmness| {
            let names = join(with_cap(firmness).map(|offer| &offer.name), ",");
            (!names.is_empty()).then(|| format!("{firmness}: {names}"))
        });
        let unavailable = node.unavailable.iter().map(|failure| failure.summary.clone());
        let sidelined =
            node.sidelined.iter().map(|(name, why)| format!("{name} is sidelined: {}", why.summary));
        let signed_out = node.signed_out.iter().map(|name| format!("{name} has no login or key"));
        [
            node.name.clone(),
            short_name(node.state().as_str_name(), "NODE_STATE_"),
            format!("{}/{}", node.running_attempts, node.slots),
            join(node.offers.iter().map(|offer| &offer.name), ","),
            join(caps, "; "),
            harmless(&join(labels, ",")),
            harmless(&node.containment.join(",")),
            harmless(&node.system),
            node.version.clone(),
            node.token.clone(),
            join(unavailable.chain(sidelined).chain(signed_out), "; "),
        ]
    };
    output::print_styled(table(
        [
            "NODE",
            "STATE",
            "BUSY",
            "PROVIDERS",
            "CAPS",
            "LABELS",
            "CONTAINMENT",
            "SYSTEM",
            "VERSION",
            "TOKEN",
            "NOTE",
        ],
        nodes.iter().map(row),
    ));
    Ok(())
}

/// Waits until a drained node runs nothing.
async fn when_idle(client: &mut Client, mut node: Option<pb::Node>) -> Result<Option<pb::Node>> {
    let mut announced = 0;
    while let Some(busy) = node.take_if(|node| node.running_attempts > 0) {
        if busy.state() == pb::NodeState::Ready {
            return Err(Failure::failed(format!("node {} was resumed before it had drained", busy.name)));
        }
        if busy.running_attempts != announced {
            announced = busy.running_attempts;
            output::note(format_args!("Waiting for node {}; attempts left: {announced}", busy.name));
        }
        tokio::time::sleep(DRAIN_POLL).await;
        node = client.nodes().await?.into_iter().find(|node| node.name == busy.name);
    }
    Ok(node)
}

pub(super) async fn accounts(
    client: &mut Client,
    action: Option<AccountsAction>,
    as_json: bool,
) -> Result<()> {
    if let Some(AccountsAction::Resume { name }) = action {
        let request = pb::ResumeAccountRequest { name };
        client.ask(async |c| c.admin.resume_account(request.clone()).await).await?;
    }
    let listed = client.all(async |c, page_token| {
        let page =
            c.admin.list_accounts(pb::ListAccountsRequest { page_token, page_size: 0 }).await?.into_inner();
        Ok((page.accounts, page.next_page_token))
    });
    let accounts = listed.await?;
    let row = |account: &pb::Account| {
        let limit = account.max_concurrent.map(|limit| format!("/{limit}")).unwrap_or_default();
        let why = account.parked_for.as_ref().map(|failure| failure.summary.clone()).unwrap_or_default();
        [
            account.name.clone(),
            format!("{}{limit}", account.running_attempts),
            local_time(account.parked_until_time),
            why,
        ]
    };
    if as_json {
        output::print(json!({"accounts": accounts.iter().map(json::account).collect::<Value>()}));
    } else {
        output::print_styled(table(["ACCOUNT", "TURNS", "PARKED UNTIL", "WHY"], accounts.iter().map(row)));
    }
    Ok(())
}

pub(super) async fn token(client: &mut Client, action: TokenAction, as_json: bool) -> Result<()> {
    if client.is_local() {
        return Err(Failure::usage("tokens are for a fleet; name its controller with --controller"));
    }
    let tokens = match action {
        TokenAction::Create { name, role, mut projects, ttl } => {
            if projects.is_empty() && !client.project.is_empty() {
                projects.push(client.project.clone());
            }
            let request =
                pb::CreateTokenRequest { name, role: role.into(), projects, ttl: ttl.map(wire::duration) };
            let created = client.ask(async |c| c.admin.create_token(request.clone()).await).await?;
            let mut described = json::token(&created.token.unwrap_or_default());
            described["token"] = created.secret.clone().into();
            output::print(if as_json { described.to_string() } else { created.secret });
            return Ok(());
        }
        TokenAction::Revoke { name } => {
            let request = pb::RevokeTokenRequest { name };
            Vec::from_iter(client.ask(async |c| c.admin.revoke_token(request.clone()).await).await?.token)
        }
        TokenAction::List => {
            let listed = client.all(async |c, page_token| {
                let request = pb::ListTokensRequest { page_token, page_size: 0 };
                let page = c.admin.list_tokens(request).await?.into_inner();
                Ok((page.tokens, page.next_page_token))
            });
            listed.await?
        }
    };
    let row = |token: &pb::Token| {
        let projects = if token.projects.is_empty() { "all".to_owned() } else { token.projects.join(",") };
        let ends = if token.revoked { "revoked".to_owned() } else { local_time(token.expire_time) };
        [
            token.name.clone(),
            short_name(token.role().as_str_name(), "ROLE_"),
            projects,
            local_time(token.create_time),
            ends,
            local_time(token.last_use_time),
        ]
    };
    if as_json {
        output::print(json!({"tokens": tokens.iter().map(json::token).collect::<Value>()}));
    } else {
        output::print_styled(table(
            ["TOKEN", "ROLE", "PROJECTS", "CREATED", "EXPIRES", "LAST USED"],
            tokens.iter().map(row),
        ));
    }
    Ok(())
}
