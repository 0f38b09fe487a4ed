//! Dialling the controller, for clients and nodes alike.

mod proxy;
pub mod tls;
mod token;
#[doc(hidden)]
pub mod web;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use remuda_system::local_socket;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use self::tls::{ClientFiles, TlsError};
use self::token::Token;
use crate::telemetry;

/// Where a controller listens unless told otherwise.
const DEFAULT_PORT: u16 = 7420;
/// Where an ingress in front of one listens.
const HTTPS_PORT: u16 = 443;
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
    /// Each with its port, if its URL gives one.
    hosts: Vec<(ServerName<'static>, Option<u16>)>,
    /// The port for the other hosts, once one has answered on it.
    default_port: OnceLock<u16>,
    tls: Option<Tls>,
    /// Each dial begins at the next address, so that a frozen controller is not tried for ever.
    dials: AtomicUsize,
}

struct Tls {
    pin: Option<String>,
    files: ClientFiles,
    config: Mutex<Arc<rustls::ClientConfig>>,
}

impl Tls {
    fn new(pin: Option<&str>, files: &ClientFiles) -> Result<Self, TlsError> {
        let config = Mutex::new(Arc::new(tls::client(pin, files)?));
        Ok(Self { pin: pin.map(str::to_owned), files: files.clone(), config })
    }

    /// Reads the files again, since they may have been renewed. If they do not load, the old ones stay in use.
    fn connector(&self) -> TlsConnector {
        let mut config = self.config.lock().unwrap_or_else(PoisonError::into_inner);
        let has_files = self.files.ca.is_some() || self.files.identity.is_some();
        if has_files && let Ok(renewed) = tls::client(self.pin.as_deref(), &self.files) {
            *config = Arc::new(renewed);
        }
        config.clone().into()
    }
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
        Self { route: Route::Unix(path.to_owned()), credentials: Credentials(Arc::default()) }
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
            hosts.push((host.to_owned().try_into().map_err(|_| invalid())?, uri.port_u16()));
        }
        let tls = if secure { Some(Tls::new(token.and_then(tls::pin_of), files)?) } else { None };
        let controllers =
            Controllers { hosts, default_port: OnceLock::new(), tls, dials: AtomicUsize::new(0) };
        Ok(Self {
            route: Route::Tcp(Arc::new(controllers)),
            credentials: Credentials(Token::new(token)?.into()),
        })
    }

    /// Names the file that the token was read from, for [`Self::reload_token`].
    #[doc(hidden)]
    pub fn follow_token_file(&self, file: &Path) {
        self.credentials.0.follow(file.to_owned());
    }

    /// Whether the token's file holds a new token. Calls carry that from now on, also on open connections.
    #[doc(hidden)]
    pub fn reload_token(&self) -> bool {
        self.credentials.0.reload()
    }

    /// Whether there is another token to try in place of one that was refused. Calls carry that from now on.
    #[doc(hidden)]
    pub fn swap_token(&self) -> bool {
        self.credentials.0.swap()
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
            Self::Unix(path) => Ok(Box::new(local_socket::connect(&path).await?)),
            Self::Tcp(controllers) => controllers.dial().await,
        }
    }
}

impl Controllers {
    fn urls(&self) -> impl Iterator<Item = String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let usual = self.default_port.get().copied().unwrap_or(DEFAULT_PORT);
        let url = move |(host, port): &(ServerName<'_>, Option<u16>)| {
            format!("{scheme}://{}", authority(&host.to_str(), port.unwrap_or(usual)))
        };
        self.hosts.iter().map(url)
    }

    /// A host with no port is tried on the controller's own, and with TLS then on an ingress's.
    async fn dial(&self) -> io::Result<Box<dyn Socket>> {
        if let Some(&port) = self.default_port.get() {
            return self.dial_all(port).await;
        }
        let may_be_ingress = self.tls.is_some() && self.hosts.iter().all(|(_, port)| port.is_none());
        let (port, socket) = match self.dial_all(DEFAULT_PORT).await {
            Ok(socket) => (DEFAULT_PORT, socket),
            Err(failure) if may_be_ingress => {
                (HTTPS_PORT, self.dial_all(HTTPS_PORT).await.map_err(|_| failure)?)
            }
            Err(failure) => return Err(failure),
        };
        self.default_port.get_or_init(|| port);
        Ok(socket)
    }

    /// Tries every host through the proxy and then every address, and gives the last failure if none answers.
    async fn dial_all(&self, default_port: u16) -> io::Result<Box<dyn Socket>> {
        let turn = self.dials.fetch_add(1, Ordering::Relaxed);
        let hosts: Vec<_> =
            self.hosts.iter().map(|(host, port)| (host, port.unwrap_or(default_port))).collect();
        let mut failure = None;
        if self.tls.is_some() {
            for (host, port) in rotated(hosts.clone(), turn) {
                let Some(stream) = proxy::tunnel(&host.to_str(), port).await else { continue };
                match in_time(self.secure(host, stream)).await {
                    Ok(socket) => return Ok(socket),
                    Err(error) => failure = Some(error),
                }
            }
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        let mut failure = io::Error::other("the name has no address");
        let mut addresses = Vec::new();
        for (host, port) in hosts {
            match in_time(lookup_host((host.to_str().into_owned(), port))).await {
                Ok(found) => addresses.extend(found.map(|address| (host, address))),
                Err(error) => failure = error,
            }
        }
        for (host, address) in rotated(addresses, turn) {
            match in_time(self.dial_one(host, address)).await {
                Ok(socket) => return Ok(socket),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn dial_one(&self, host: &ServerName<'static>, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        self.secure(host, stream).await
    }

    async fn secure(&self, host: &ServerName<'static>, stream: TcpStream) -> io::Result<Box<dyn Socket>> {
        match &self.tls {
            Some(tls) => Ok(Box::new(tls.connector().connect(host.clone(), stream).await?)),
            None => Ok(Box::new(stream)),
        }
    }
}

fn rotated<T>(mut items: Vec<T>, turn: usize) -> Vec<T> {
    let first = turn.checked_rem(items.len()).unwrap_or(0);
    items.rotate_left(first);
    items
}

async fn in_time<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(CONNECT_TIMEOUT, step).await?
}

/// Adds the token and the current trace to each call.
#[derive(Clone)]
pub struct Credentials(Arc<Token>);

impl Interceptor for Credentials {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        if let Some(header) = self.0.header() {
            request.metadata_mut().insert("authorization", header);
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
