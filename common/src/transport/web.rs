//! The HTTP client for webhooks and for traces.

use std::io;

use bytes::Bytes;
use http::Uri;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::RootCertStore;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;

use super::{proxy, tls};

type Dialler = BoxCloneSyncService<Uri, TokioIo<TcpStream>, io::Error>;
pub type Client = hyper_util::client::legacy::Client<HttpsConnector<Dialler>, Full<Bytes>>;

pub fn client(roots: RootCertStore) -> Client {
    let config = tls::client_builder().with_root_certificates(roots).with_no_client_auth();
    let connector = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http().enable_http1();
    let dialler = BoxCloneSyncService::new(tower::service_fn(dial));
    hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector.wrap_connector(dialler))
}

async fn dial(url: Uri) -> io::Result<TokioIo<TcpStream>> {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_secure = url.scheme_str() == Some("https");
    let port = url.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    if is_secure && let Some(stream) = proxy::tunnel(host, port).await {
        return Ok(TokioIo::new(stream));
    }
    TcpStream::connect((host, port)).await.map(TokioIo::new)
}
