//! The gateway's client, which reaches the vendor as the turn's CLI would have: through its proxy, and
//! trusting its certificates.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, LOCATION, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use remuda_common::transport::tls;
use rustls::{ClientConfig, RootCertStore};
use tower::ServiceExt;

use super::Route;
use crate::exec::Environment;

const MAX_REDIRECTS: u32 = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A request that is sent just as the server closes an idle connection is lost, and cannot be told from one
/// that was billed. So the gateway closes it first. Few servers wait less than five seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// These add to the certificates that the system trusts.
const CERTIFICATE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE"];

type Direct = HttpsConnector<HttpConnector>;

enum Transport {
    Direct(Client<Direct, Full<Bytes>>),
    Tunnel(Client<HttpsConnector<Tunnel<Direct>>, Full<Bytes>>),
    /// Most proxies tunnel only to port 443, so plain HTTP is handed to the proxy itself.
    PlainProxy(Direct, Intercept),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SendError {
    NotSent,
    /// The vendor may have received the request.
    Lost,
}

pub(super) struct Upstream {
    pub(super) route: Route,
    transport: Transport,
}

impl Upstream {
    pub(super) fn new(route: Route, environment: &Environment) -> io::Result<Self> {
        let proxy = environment.proxy_for(&route.upstream);
        let is_secure = |url: &Uri| url.scheme_str() == Some("https");
        let uses_tls =
            is_secure(&route.upstream) || proxy.as_ref().is_some_and(|proxy| is_secure(proxy.uri()));
        let roots = if uses_tls { trusted_roots(environment)? } else { RootCertStore::empty() };
        let tls = tls::client_builder().with_root_certificates(roots).with_no_client_auth();

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let direct = with_tls(tcp, &tls);
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        let transport = match proxy {
            None => Transport::Direct(client.build(direct)),
            Some(proxy) if !is_secure(&route.upstream) => Transport::PlainProxy(direct, proxy),
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                Transport::Tunnel(client.build(with_tls(tunnel, &tls)))
            }
        };
        Ok(Self { route, transport })
    }

    /// Follows redirects within the upstream's own server. The key goes to no other.
    pub(super) async fn send(&self, mut head: Parts, body: Bytes) -> Result<Response<Incoming>, SendError> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_once(Request::from_parts(head.clone(), Full::new(body.clone()))).await?;
            match redirect_within_server(&response, &head.uri) {
                Some(url) => head.uri = url,
                None => return Ok(response),
            }
        }
        Err(failed(SendError::NotSent, &io::Error::other("too many redirects")))
    }

    async fn send_once(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, SendError> {
        let response = match &self.transport {
            Transport::Direct(client) => client.request(request).await,
            Transport::Tunnel(client) => client.request(request).await,
            Transport::PlainProxy(connector, proxy) => return send_to_proxy(connector, proxy, request).await,
        };
        response.map_err(|error| {
            failed(if error.is_connect() { SendError::NotSent } else { SendError::Lost }, &error)
        })
    }
}

/// Each request has a connection of its own, which ends with its reply.
async fn send_to_proxy(
    connector: &Direct,
    proxy: &Intercept,
    mut request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>, SendError> {
    let host = request.uri().authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok());
    request.headers_mut().extend(host.map(|host| (HOST, host)));
    request
        .headers_mut()
        .extend(proxy.basic_auth().map(|credentials| (PROXY_AUTHORIZATION, credentials.clone())));
    let stream = connector.clone().oneshot(proxy.uri().clone()).await;
    let stream = stream.map_err(|error| failed(SendError::NotSent, &*error))?;
    let (mut sender, connection) =
        http1::handshake(stream).await.map_err(|error| failed(SendError::NotSent, &error))?;
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(|error| failed(SendError::Lost, &error))
}

/// Logs why a request failed. These errors are about the connection, and hold nothing that the vendor wrote.
fn failed(outcome: SendError, error: &dyn Error) -> SendError {
    let cause = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    tracing::warn!(%cause, "the gateway cannot reach the vendor");
    outcome
}

fn redirect_within_server(response: &Response<Incoming>, from: &Uri) -> Option<Uri> {
    if !matches!(response.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
        return None;
    }
    let location: Uri = response.headers().get(LOCATION)?.to_str().ok()?.parse().ok()?;
    let is_same_server = location.authority().is_none()
        || (location.scheme(), location.authority()) == (from.scheme(), from.authority());
    let mut parts = from.clone().into_parts();
    parts.path_and_query = location.into_parts().path_and_query;
    if is_same_server { Uri::from_parts(parts).ok() } else { None }
}

/// Says why the gateway cannot reach `upstream` in the way that `environment` asks for.
pub(crate) fn check_network(upstream: &Uri, environment: &Environment) -> Result<(), &'static str> {
    let proxy = environment.proxy_for(upstream);
    if proxy.is_some_and(|proxy| !matches!(proxy.uri().scheme_str(), Some("http" | "https"))) {
        Err("its proxy is not an HTTP proxy")
    } else if environment.get("NODE_TLS_REJECT_UNAUTHORIZED") == Some("0") {
        Err("it is set to trust any certificate")
    } else {
        Ok(())
    }
}

fn trusted_roots(environment: &Environment) -> io::Result<RootCertStore> {
    let mut roots = tls::roots(None).map_err(io::Error::other)?;
    for file in CERTIFICATE_VARIABLES.into_iter().filter_map(|name| environment.get(name)) {
        // The CLIs go on without a file that they cannot read.
        match tls::read_certificates(Path::new(file)) {
            Ok(certificates) => _ = roots.add_parsable_certificates(certificates),
            Err(error) => tracing::warn!(%error, "the gateway does not trust these certificates"),
        }
    }
    Ok(roots)
}

fn with_tls<C>(connector: C, tls: &ClientConfig) -> HttpsConnector<C> {
    HttpsConnectorBuilder::new()
        .with_tls_config(tls.clone())
        .https_or_http()
        .enable_http1()
        .wrap_connector(connector)
}
