//! Reaching a TLS server through the proxy that `HTTPS_PROXY` and `NO_PROXY` name.

use std::sync::LazyLock;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower::ServiceExt;

use super::{CONNECT_TIMEOUT, authority, is_loopback};

static PROXIES: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

/// None if no proxy is for that host, or if the proxy fails. The caller then dials the host itself, since many
/// machines name a proxy only for the vendors' sake.
pub(super) async fn tunnel(host: &str, port: u16) -> Option<TcpStream> {
    let target: Uri = format!("https://{}", authority(host, port)).parse().ok()?;
    let proxy = if is_loopback(host) { None } else { PROXIES.intercept(&target) }?;
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let problem = match timeout(CONNECT_TIMEOUT, tunnel.oneshot(target)).await {
        Ok(Ok(stream)) => return Some(stream.into_inner()),
        Ok(Err(error)) => error.to_string(),
        Err(late) => late.to_string(),
    };
    tracing::info!(host, port, problem, "the proxy gave no tunnel, so the host is dialled directly");
    None
}
