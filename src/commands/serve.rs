//! `controller` and `node`.

use std::net::SocketAddr;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use remuda_controller::{Controller, Credentials, Database, Listen, Options, TlsOptions};
use remuda_node_agent::{Node, NodeOptions};
use tokio::sync::watch;

use super::stop::Stop;
use crate::args::{ControllerArgs, NodeArgs};
use crate::exit::{Exit, Failure, Result};
use crate::output;
use crate::settings::Settings;

const DEFAULT_SLOTS: u32 = 4;

fn host_name() -> String {
    gethostname::gethostname().into_string().unwrap_or_else(|_| "localhost".to_owned())
}

pub(super) fn database(settings: &Settings, url: Option<String>) -> Result<Database> {
    match url.filter(|url| !url.is_empty()) {
        Some(url) => url.parse().map_err(Failure::usage),
        None => Ok(Database::sqlite(settings.state_dir()?.join(Database::FILE_NAME))),
    }
}

pub(super) async fn controller(settings: Settings, args: ControllerArgs) -> Result<Exit> {
    let mut stop = Stop::listen()?;
    let advertise = args.advertise.or_else(|| args.listen.ip().is_unspecified().then(host_name));
    let host = advertise.clone().unwrap_or_else(|| args.listen.ip().to_string());
    let given =
        |token: Option<String>| token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
    let (admin_token, node_token) = (given(args.admin_token), given(args.node_token));
    let listen = if args.insecure {
        if args.tls_cert.is_some()
            || args.client_ca.is_some()
            || admin_token.is_some()
            || node_token.is_some()
        {
            return Err(Failure::usage(
                "--insecure turns off TLS and tokens, so it cannot be used with their flags",
            ));
        }
        Listen::Insecure(args.listen)
    } else {
        let names = args.tls_name.into_iter().chain([host.clone()]).collect();
        let tls = TlsOptions { identity: args.tls_cert.zip(args.tls_key), client_ca: args.client_ca, names };
        Listen::Secure { address: args.listen, tls, admin_token, node_token }
    };
    let database = database(&settings, args.database)?;
    let options = Options {
        database,
        listen,
        http: args.http,
        advertise,
        lease: args.lease,
        config: settings.config.clone(),
    };
    let mut controller = Controller::start(options).await?;

    let scheme = if args.insecure { "http" } else { "https" };
    let port = controller.address().map_or(0, |address| address.port());
    let url = format!("{scheme}://{}", remuda_common::transport::authority(&host, port));
    tracing::info!(url, http = controller.http_address().map(|address| address.to_string()), "listening");
    let credentials = controller.credentials();
    tokio::spawn(async move { hand_out(&settings, &url, credentials.await) });
    tokio::select! {
        stopped = controller.stopped() => return Ok(stopped.map(|()| Exit::Done)?),
        () = stop.asked() => {}
    }
    tracing::info!("handing over");
    controller.stop();
    Ok(controller.stopped().await.map(|()| Exit::Done)?)
}

/// Leaves the CA where other gRPC clients can be pointed at it, and prints a first start's tokens.
fn hand_out(settings: &Settings, url: &str, credentials: Credentials) {
    if let (Some(pem), Ok(folder)) = (credentials.ca_pem, settings.state_dir()) {
        let path = folder.join("ca.pem");
        if let Err(cause) = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, pem)) {
            tracing::warn!("cannot write {}: {cause}", path.display());
        }
    }
    let Some((admin, node)) = credentials.first_tokens else { return };
    if settings.global.json {
        output::print(serde_json::json!({"url": url, "admin_token": admin, "node_token": node}));
    } else {
        let set_variables = if cfg!(windows) {
            format!("$env:REMUDA_CONTROLLER = '{url}'; $env:REMUDA_TOKEN = '{admin}'")
        } else {
            format!("export REMUDA_CONTROLLER={url} REMUDA_TOKEN={admin}")
        };
        output::print(format_args!(
            "These two tokens are shown only now.\n\n\
             Join a node:\n  remuda node --controller {url} --token {node}\n\
             On a node that stays, use --token-file instead, since its turns can see its arguments.\n\n\
             Connect a client:\n  {set_variables}\n"
        ));
    }
}

pub(super) async fn node(settings: Settings, args: NodeArgs) -> Result<Exit> {
    let mut stop = Stop::listen()?;
    let endpoint = settings
        .endpoint()?
        .ok_or_else(|| Failure::usage("a node needs its controller; pass --controller URL"))?;
    let name = args.name.unwrap_or_else(host_name);
    let slots = args.slots.or(settings.config.node.slots).unwrap_or(DEFAULT_SLOTS);
    // By name, so that several nodes can share a machine's state directory.
    let folder = settings.state_dir()?.join("nodes").join(&name);
    let mut options = NodeOptions::new(name, endpoint, slots, folder, settings.config);
    options.config.node.hidden_paths.extend(args.hidden_path);
    options.config.node.memory_limit = args.memory_limit.or(options.config.node.memory_limit);
    options.labels = args.label.into_iter().collect();
    options.hidden = settings.global.token_file.into_iter().chain(settings.global.client_key).collect();
    let node = Node::start(options)?;
    if let Some(address) = args.http {
        serve_probes(address, node.connected()).await?;
    }
    tokio::select! {
        ended = node.ended() => return Ok(ended.map(|()| Exit::Done)?),
        () = stop.asked() => tracing::info!("draining: running turns finish; a second signal stops them"),
    }
    tokio::select! {
        drained = node.drain() => drained?,
        () = stop.asked() => node.stop().await?,
    }
    Ok(Exit::Done)
}

async fn serve_probes(address: SocketAddr, connected: watch::Receiver<bool>) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener.map_err(|cause| {
        Failure::usage(format!("cannot listen on {address}: {cause}; choose another --http"))
    })?;
    let ready = move || {
        std::future::ready(if *connected.borrow() {
            (StatusCode::OK, "connected\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not connected\n")
        })
    };
    let routes = Router::new().route("/healthz", get(|| async { "ok\n" })).route("/readyz", get(ready));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
