//! Accepting connections. The leader serves them; a standby splices them through to it before TLS,
//! so that client certificates arrive intact and plain gRPC clients need no redirect.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use remuda_common::transport::{PING_INTERVAL, PING_TIMEOUT, Socket};
use remuda_system::local_socket;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

#[cfg(target_os = "linux")]
use super::own_turns::is_own_turn;
use super::{Error, Listen};
use crate::accept::accept_each;
use crate::role::{ControllerRole, Leader};

/// Each node has two.
const MAX_CONNECTIONS: usize = 32_768;
/// Room for a whole fleet reconnecting at once.
const BACKLOG: u32 = 4096;
const STREAMS_PER_CONNECTION: u32 = 2048;
/// What waits in memory for each stream whose reader has stalled, besides one message.
const SEND_BUFFER_BYTES: usize = 16 * 1024;
/// For a handshake, and for an election that a new connection finds under way.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum Listener {
    Tcp(TcpListener),
    Local(local_socket::Listener),
}

pub(super) fn bind_tcp(address: SocketAddr) -> Result<TcpListener, Error> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this would let two programs listen on one port, and a restart does not need it.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|cause| Error::Listen { address: address.to_string(), cause })
}

impl Listener {
    pub(super) async fn bind(listen: &Listen) -> Result<Self, Error> {
        match listen {
            Listen::Insecure(address) | Listen::Secure { address, .. } => bind_tcp(*address).map(Self::Tcp),
            Listen::Local(path) => {
                // The store's lock is held, so a socket that is there is a dead controller's.
                local_socket::Listener::bind(path)
                    .map(Self::Local)
                    .map_err(|cause| Error::Listen { address: path.display().to_string(), cause })
            }
        }
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr().ok(),
            Self::Local(_) => None,
        }
    }

    async fn accept(&self) -> io::Result<Box<dyn Socket>> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Local(listener) => loop {
                let stream = listener.accept().await?;
                // The node hides this socket from turns, but not every kernel lets it.
                if !stream.peer_cred()?.pid().is_some_and(is_own_turn) {
                    return Ok(Box::new(stream));
                }
            },
            #[cfg(not(target_os = "linux"))]
            Self::Local(listener) => Ok(Box::new(listener.accept().await?)),
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Ok(Box::new(stream))
            }
        }
    }

    pub(super) async fn serve(self, roles: watch::Receiver<ControllerRole>, stop: CancellationToken) {
        let handle_connection = |socket| {
            let roles = roles.clone();
            async move {
                if let Err(error) = handle_connection(roles, socket).await {
                    tracing::debug!("a connection ended: {error}");
                }
            }
        };
        accept_each(&stop, MAX_CONNECTIONS, || self.accept(), handle_connection).await;
    }
}

async fn handle_connection(
    mut roles: watch::Receiver<ControllerRole>,
    mut socket: Box<dyn Socket>,
) -> io::Result<()> {
    let decided = timeout(CONNECT_TIMEOUT, roles.wait_for(|role| !matches!(role, ControllerRole::Undecided)));
    let role = decided.await?.map_err(io::Error::other)?.clone();
    match role {
        ControllerRole::Leader(leader) => {
            leader.over.run_until_cancelled(serve(&leader, socket)).await.unwrap_or(Ok(()))
        }
        ControllerRole::Standby(leader) => {
            let splice = async {
                let mut onward = timeout(CONNECT_TIMEOUT, TcpStream::connect(&leader.grpc)).await??;
                onward.set_nodelay(true)?;
                tokio::io::copy_bidirectional(&mut socket, &mut onward).await.map(drop)
            };
            tokio::select! {
                ended = splice => ended,
                _ = roles.changed() => Ok(()),
            }
        }
        ControllerRole::Undecided => Ok(()),
    }
}

async fn serve(leader: &Leader, mut socket: Box<dyn Socket>) -> io::Result<()> {
    if let Some(certificates) = &leader.certificates {
        socket = Box::new(
            timeout(CONNECT_TIMEOUT, TlsAcceptor::from(certificates.current()).accept(socket)).await??,
        );
    }
    let service = leader.service.clone();
    http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .serve_connection(
            TokioIo::new(socket),
            hyper::service::service_fn(move |request| service.clone().oneshot(request)),
        )
        .await
        .map_err(io::Error::other)
}
