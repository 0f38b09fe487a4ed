//! The gateway's client, which reaches the vendor as the turn's CLI would have: through its proxy, and
//! trusting its certificates.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use remuda_common::transport::tls;
use rustls::{ClientConfig, RootCertStore};

use super::Route;
use crate::exec::Environment;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A request that is sent just as the server closes an idle connection is lost, and cannot be told from one
/// that was billed. So the gateway closes it first. Few servers wait less than five seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// These add to the certificates that the system trusts.
const CERTIFICATE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE"];

type Direct = HttpsConnector<HttpConnector>;

enum Way {
    Direct(Client<Direct, Full<Bytes>>),
    ThroughProxy(Client<HttpsConnector<Tunnel<Direct>>, Full<Bytes>>),
}

pub(super) struct Upstream {
    pub(super) route: Route,
    way: Way,
}

impl Upstream {
    pub(super) fn new(route: Route, environment: &Environment) -> io::Result<Self> {
        let proxy = proxy_for(&route.upstream, environment);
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
        let way = match proxy {
            None => Way::Direct(client.build(direct)),
            Some(proxy) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                Way::ThroughProxy(client.build(with_tls(tunnel, &tls)))
            }
        };
        Ok(Self { route, way })
    }

    pub(super) async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Error> {
        match &self.way {
            Way::Direct(client) => client.request(request).await,
            Way::ThroughProxy(client) => client.request(request).await,
        }
    }
}

/// Says why the gateway cannot reach `upstream` in the way that `environment` asks for.
pub(crate) fn check_network(upstream: &Uri, environment: &Environment) -> Result<(), &'static str> {
    let proxy = proxy_for(upstream, environment);
    if proxy.is_some_and(|proxy| !matches!(proxy.uri().scheme_str(), Some("http" | "https"))) {
        Err("its proxy is not an HTTP proxy")
    } else if environment.get("NODE_TLS_REJECT_UNAUTHORIZED") == Some("0") {
        Err("it is set to trust any certificate")
    } else {
        Ok(())
    }
}

fn proxy_for(upstream: &Uri, environment: &Environment) -> Option<Intercept> {
    let variable =
        |name: &str| environment.get(&name.to_lowercase()).or(environment.get(name)).unwrap_or_default();
    let matcher = Matcher::builder()
        .all(variable("ALL_PROXY"))
        .http(variable("HTTP_PROXY"))
        .https(variable("HTTPS_PROXY"))
        .no(variable("NO_PROXY"));
    matcher.build().intercept(upstream)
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
