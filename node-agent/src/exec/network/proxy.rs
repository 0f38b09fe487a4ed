//! A sandbox's HTTP proxy. It tunnels `CONNECT` and passes on plain requests, and never looks inside TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{client, server};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioIo, TokioTimer};
use remuda_common::hosts::Host;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;

use super::Network;

/// For finding a host and connecting to it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// For each of a host's addresses but the last.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(5);

type Response = http::Response<Either<Incoming, Full<Bytes>>>;

/// What a client's connection has to see through after its latest request was answered.
enum Sequel {
    Tunnel(OnUpgrade, TcpStream),
    /// The connection that the reply's body is coming from.
    Reply {
        _connection: AbortOnDropHandle<hyper::Result<()>>,
    },
}

enum Problem {
    NotForAProxy,
    Refused(Host, u16),
    Unreachable,
}

/// A connection to a host, or to the node's own proxy on the way there.
struct Onward {
    stream: TcpStream,
    proxy: Option<Intercept>,
}

/// Serves one connection. If it breaks, that is the client's to report.
pub(super) async fn serve(stream: TcpStream, network: Arc<Network>) {
    let sequel = Mutex::new(None);
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(match pass_on(request, &network).await {
            Ok((response, next)) => {
                *sequel.lock().unwrap_or_else(PoisonError::into_inner) = Some(next);
                response
            }
            Err(problem) => explain(problem, &network),
        })
    });
    let mut server = server::conn::http1::Builder::new();
    // With a timer, a connection that sends nothing is closed.
    let _ =
        server.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).with_upgrades().await;
    if let Ok(Some(Sequel::Tunnel(upgrade, mut outside))) = sequel.into_inner()
        && let Ok(inside) = upgrade.await
    {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(inside), &mut outside).await;
    }
}

async fn pass_on(mut request: Request<Incoming>, network: &Network) -> Result<(Response, Sequel), Problem> {
    let is_tunnel = request.method() == Method::CONNECT;
    let is_for_proxy = is_tunnel || request.uri().scheme() == Some(&Scheme::HTTP);
    let authority = request.uri().authority().filter(|_| is_for_proxy).ok_or(Problem::NotForAProxy)?.clone();
    let onward = timeout(CONNECT_TIMEOUT, connect(&authority, is_tunnel, network)).await;
    let Onward { stream, proxy } = onward.map_err(unreachable)??;
    let _ = stream.set_nodelay(true);
    if is_tunnel {
        return Ok((
            own_response(StatusCode::OK, String::new()),
            Sequel::Tunnel(hyper::upgrade::on(request), stream),
        ));
    }

    let headers = request.headers_mut();
    headers.remove("proxy-connection");
    headers.remove(PROXY_AUTHORIZATION);
    headers.remove(CONNECTION);
    // Another name here could reach another site on the same server.
    let host = authority.as_str().rsplit('@').next().unwrap_or_default();
    headers.insert(HOST, HeaderValue::from_str(host).map_err(unreachable)?);
    match proxy {
        Some(proxy) => headers.extend(proxy.basic_auth().map(|secret| (PROXY_AUTHORIZATION, secret.clone()))),
        None => {
            *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default()
        }
    }
    let (mut sender, connection) =
        client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(unreachable)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let response = sender.send_request(request).await.map_err(unreachable)?;
    Ok((response.map(Either::Left), Sequel::Reply { _connection }))
}

async fn connect(authority: &Authority, is_tunnel: bool, network: &Network) -> Result<Onward, Problem> {
    let host: Host = authority.host().parse().map_err(|()| Problem::NotForAProxy)?;
    let (scheme, usual_port) = if is_tunnel { ("https", 443) } else { ("http", 80) };
    let port = authority.port_u16().unwrap_or(usual_port);
    if !network.allowed.admits_host(&host, port) {
        return Err(Problem::Refused(host, port));
    }
    // The addresses that are judged are the ones that are dialled, so a name cannot change in between.
    let found: Vec<_> = lookup_host(format!("{host}:{port}")).await.into_iter().flatten().collect();
    let admitted: Vec<_> =
        found.iter().copied().filter(|&address| network.allowed.admits_address(&host, address)).collect();
    let url: Uri = format!("{scheme}://{host}:{port}").parse().map_err(unreachable)?;
    let is_on_this_host = found.iter().any(|address| address.ip().is_loopback());
    let proxy = network.environment.proxy_for(&url).filter(|_| !is_on_this_host);
    // The node's own proxy looks the name up again, and could choose any of its addresses.
    if admitted.len() < found.len() && (admitted.is_empty() || proxy.is_some()) {
        return Err(Problem::Refused(host, port));
    }
    let stream = match &proxy {
        Some(proxy) => connect_through(proxy, is_tunnel.then_some(url)).await?,
        None => connect_to_any(&admitted).await?,
    };
    Ok(Onward { stream, proxy })
}

async fn connect_to_any(addresses: &[SocketAddr]) -> Result<TcpStream, Problem> {
    let (last, earlier) = addresses.split_last().ok_or(Problem::Unreachable)?;
    for address in earlier {
        if let Ok(Ok(stream)) = timeout(ADDRESS_TIMEOUT, TcpStream::connect(address)).await {
            return Ok(stream);
        }
    }
    TcpStream::connect(last).await.map_err(unreachable)
}

/// Connects to the node's own proxy, and has that open a tunnel to `tunnel_to`.
async fn connect_through(proxy: &Intercept, tunnel_to: Option<Uri>) -> Result<TcpStream, Problem> {
    let stream = match tunnel_to {
        None => HttpConnector::new().oneshot(proxy.uri().clone()).await.map_err(unreachable)?,
        Some(url) => {
            let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
            if let Some(credentials) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credentials.clone());
            }
            tunnel.oneshot(url).await.map_err(unreachable)?
        }
    };
    Ok(stream.into_inner())
}

/// The cause is dropped, since it may name a host that a turn chose.
fn unreachable<E>(_cause: E) -> Problem {
    Problem::Unreachable
}

fn explain(problem: Problem, network: &Network) -> Response {
    let (status, text) = match problem {
        Problem::NotForAProxy => {
            (StatusCode::BAD_REQUEST, "this proxy takes CONNECT and http:// URLs".to_owned())
        }
        Problem::Unreachable => {
            (StatusCode::BAD_GATEWAY, "the host is allowed, and cannot be reached".to_owned())
        }
        Problem::Refused(host, port) => {
            let entry = network.refusals.add(&host, port);
            (StatusCode::FORBIDDEN, format!("{entry} is not among the sandbox's `allow_hosts`"))
        }
    };
    own_response(status, format!("remuda: {text}\n"))
}

fn own_response(status: StatusCode, text: String) -> Response {
    let mut response = Response::new(Either::Right(Full::from(text)));
    *response.status_mut() = status;
    response
}
