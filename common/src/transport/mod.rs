//! Dialling the controller, for clients and nodes alike.

pub mod tls;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use self::tls::{ClientFiles, TlsError};
use crate::telemetry;

/// Where a controller listens unless told otherwise.
const DEFAULT_PORT: u16 = 7420;
/// Both ends ping, because a half-open link otherwise looks healthy for ever.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// What a generated client is built on. Clones share one connection.
pub type Connection = InterceptedService<Channel, Credentials>;

/// A controller's address, and how to prove each side to the other.
#[derive(Clone)]
pub struct Endpoint {
    route: Route,
    credentials: Credentials,
}

#[derive(Clone)]
enum Route {
    Unix(PathBuf),
    Tcp(Arc<Controllers>),
}

/// The controllers of one fleet. Any will do, since a standby forwards.
struct Controllers {
    hosts: Vec<(ServerName<'static>, u16)>,
    tls: Option<Arc<rustls::ClientConfig>>,
    /// Each dial begins at the next address, so that a frozen controller is not tried for ever.
    dials: AtomicUsize,
}

#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error("`{0}` is not a controller's URL; write it like https://host:7420")]
    Url(String),
    #[error("`{0}` is plain HTTP, which is for loopback addresses only; use https://")]
    Plain(String),
    #[error("the token holds characters that no token has; copy it again")]
    Token,
    #[error(transparent)]
    Tls(#[from] TlsError),
}

impl Endpoint {
    /// The private socket of a local run.
    pub fn unix(path: &Path) -> Self {
        Self { route: Route::Unix(path.to_owned()), credentials: Credentials(None) }
    }

    /// `urls` is one URL, or several of one fleet with commas between them. With no scheme, a URL means
    /// TLS unless it is on loopback and there is no token.
    pub fn new(urls: &str, token: Option<&str>, files: &ClientFiles) -> Result<Self, EndpointError> {
        let token = token.map(str::trim).filter(|token| !token.is_empty());
        let mut hosts = Vec::new();
        let mut secure = false;
        for url in urls.split(',') {
            let invalid = || EndpointError::Url(url.to_owned());
            let uri: http::Uri = url.trim().parse().map_err(|_| invalid())?;
            let host = uri.host().ok_or_else(invalid)?.trim_matches(['[', ']']);
            let loopback = is_loopback(host);
            secure |= match uri.scheme_str() {
                Some("https") => true,
                Some("http") if loopback => false,
                Some("http") => return Err(EndpointError::Plain(url.to_owned())),
                Some(_) => return Err(invalid()),
                None => token.is_some() || !loopback,
            };
            hosts.push((
                host.to_owned().try_into().map_err(|_| invalid())?,
                uri.port_u16().unwrap_or(DEFAULT_PORT),
            ));
        }
        let tls =
            if secure { Some(Arc::new(tls::client(token.and_then(tls::pin_of), files)?)) } else { None };
        let header = token.map(authorization).transpose()?;
        let route = Route::Tcp(Arc::new(Controllers { hosts, tls, dials: AtomicUsize::new(0) }));
        Ok(Self { route, credentials: Credentials(header) })
    }

    /// A connection of its own, dialled on first use and again after it breaks.
    pub fn connect(&self) -> Connection {
        let route = self.route.clone();
        let dial = tower::service_fn(move |_| {
            let route = route.clone();
            async move { route.dial().await.map(TokioIo::new) }
        });
        // The connector ignores this URI; `origin` is what requests carry.
        let mut endpoint = tonic::transport::Endpoint::from_static("http://localhost")
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        if let Route::Tcp(controllers) = &self.route
            && let Some(Ok(origin)) = controllers.urls().next().map(|url| url.parse())
        {
            endpoint = endpoint.origin(origin);
        }
        InterceptedService::new(endpoint.connect_with_connector_lazy(dial), self.credentials.clone())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.route {
            Route::Unix(path) => write!(f, "unix:{}", path.display()),
            Route::Tcp(controllers) => f.write_str(&controllers.urls().collect::<Vec<_>>().join(",")),
        }
    }
}

fn authorization(token: &str) -> Result<AsciiMetadataValue, EndpointError> {
    let mut header: AsciiMetadataValue =
        format!("Bearer {token}").parse().map_err(|_| EndpointError::Token)?;
    header.set_sensitive(true);
    Ok(header)
}

/// Whether the host of a URL is this machine, with no name looked up.
pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// `host:port`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// A connection of any kind.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Route {
    async fn dial(self) -> io::Result<Box<dyn Socket>> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp(controllers) => controllers.dial().await,
        }
    }
}

impl Controllers {
    fn urls(&self) -> impl Iterator<Item = String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        self.hosts.iter().map(move |(host, port)| format!("{scheme}://{}", authority(&host.to_str(), *port)))
    }

    /// Tries every address of every host, and gives the last failure if none answers.
    async fn dial(&self) -> io::Result<Box<dyn Socket>> {
        let mut failure = io::Error::other("the name has no address");
        let mut addresses = Vec::new();
        for (host, port) in &self.hosts {
            match timeout(CONNECT_TIMEOUT, lookup_host((host.to_str().into_owned(), *port))).await {
                Ok(Ok(found)) => addresses.extend(found.map(|address| (host, address))),
                Ok(Err(error)) => failure = error,
                Err(late) => failure = late.into(),
            }
        }
        let first = self.dials.fetch_add(1, Ordering::Relaxed).checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        for (host, address) in addresses {
            match timeout(CONNECT_TIMEOUT, self.dial_one(host, address)).await {
                Ok(Ok(socket)) => return Ok(socket),
                Ok(Err(error)) => failure = error,
                Err(late) => failure = late.into(),
            }
        }
        Err(failure)
    }

    async fn dial_one(&self, host: &ServerName<'static>, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some(config) => {
                Ok(Box::new(TlsConnector::from(config.clone()).connect(host.clone(), stream).await?))
            }
            None => Ok(Box::new(stream)),
        }
    }
}

/// Adds the token and the current trace to each call.
#[derive(Clone)]
pub struct Credentials(Option<AsciiMetadataValue>);

impl Interceptor for Credentials {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        if let Some(parent) =
            telemetry::traceparent(&tracing::Span::current()).and_then(|text| text.parse().ok())
        {
            request.metadata_mut().insert("traceparent", parent);
        }
        Ok(request)
    }
}

/// What a status says, or for a broken connection, the cause at the bottom of it.
pub fn describe(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}
