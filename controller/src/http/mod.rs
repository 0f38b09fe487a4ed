//! The plain HTTP port: probes, metrics and the dashboard.

mod assets;
mod forward;
mod json_api;
mod screen;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

pub(crate) use self::screen::Screen;
use crate::accept::accept_each;
use crate::metrics::{self, Metrics};
use crate::role::ControllerRole;

const MAX_CONNECTIONS: usize = 4096;
/// For a request's head, for its body, and for the next request on an idle connection.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The other end of a request's connection.
#[derive(Clone, Copy)]
struct Peer(SocketAddr);

/// What the port's handlers work with.
pub(crate) struct Port {
    pub role: watch::Receiver<ControllerRole>,
    pub metrics: Arc<Metrics>,
    pub screen: Screen,
}

pub(crate) async fn serve(listener: TcpListener, port: Port, stop: CancellationToken) {
    let routes = routes(Arc::new(port));
    let handle_connection = |(stream, peer)| handle_connection(stream, Peer(peer), routes.clone());
    accept_each(&stop, MAX_CONNECTIONS, || listener.accept(), handle_connection).await;
}

fn routes(port: Arc<Port>) -> Router {
    Router::new()
        // Liveness must not depend on the database, or an outage would restart every controller.
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(readiness))
        .route("/metrics", get(exposition))
        .route("/api/{method}", post(call))
        .fallback(get(assets::serve))
        .layer(middleware::from_fn_with_state(port.clone(), screen::every_request))
        .with_state(port)
}

async fn handle_connection(stream: TcpStream, peer: Peer, routes: Router) {
    let service = hyper::service::service_fn(move |mut request: http::Request<_>| {
        request.extensions_mut().insert(peer);
        routes.clone().oneshot(request)
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
    if let Err(error) = server.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!("an HTTP connection ended: {error}");
    }
}

/// A standby is ready, since it forwards; an unready one would stall rolling updates.
async fn readiness(State(port): State<Arc<Port>>) -> impl IntoResponse {
    match *port.role.borrow() {
        ControllerRole::Leader(_) => (StatusCode::OK, "leader\n"),
        ControllerRole::Standby(_) => (StatusCode::OK, "standby\n"),
        ControllerRole::Undecided => (StatusCode::SERVICE_UNAVAILABLE, "no leader\n"),
    }
}

async fn exposition(State(port): State<Arc<Port>>) -> impl IntoResponse {
    let role = port.role.borrow().clone();
    let gauges = match role {
        ControllerRole::Leader(leader) => leader.engine.read(metrics::gauges).await.ok(),
        ControllerRole::Standby(_) | ControllerRole::Undecided => None,
    };
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], port.metrics.render(gauges))
}

async fn call(State(port): State<Arc<Port>>, request: Request) -> Response {
    let answer = async {
        port.screen.check_call(&request)?;
        let mut roles = port.role.clone();
        let role = roles.borrow_and_update().clone();
        match role {
            ControllerRole::Leader(leader) => json_api::call(leader.service.clone(), request).await,
            ControllerRole::Standby(leader) => forward::to_leader(&leader.http, request, roles).await,
            ControllerRole::Undecided => Err(Status::unavailable("no controller leads yet")),
        }
    };
    let mut response = answer.await.unwrap_or_else(|status| json_api::refusal(&status));
    if response.status() == StatusCode::UNAUTHORIZED {
        // The page asks for a token only where one would help.
        let wanted = if port.screen.dashboard_key.is_some() { r#"Bearer realm="link""# } else { "Bearer" };
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(wanted));
    }
    response
}
