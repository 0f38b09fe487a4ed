//! The plain HTTP port: probes, metrics and the dashboard.

mod assets;
mod forward;
mod gateway;
mod screen;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tonic::Status;
use tower::ServiceExt;

use crate::metrics;
use crate::server::{Part, Shared, accept_each};

const MAX_CONNECTIONS: usize = 4096;
/// For a request's head, for its body, and for the next request on an idle connection.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The other end of a request's connection.
#[derive(Clone, Copy)]
struct Peer(SocketAddr);

pub(crate) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let routes = routes(shared.clone());
    let attend = |(stream, peer)| attend(stream, Peer(peer), routes.clone());
    accept_each(&shared.stop, MAX_CONNECTIONS, || listener.accept(), attend).await;
}

fn routes(shared: Arc<Shared>) -> Router {
    Router::new()
        // Liveness must not depend on the database, or an outage would restart every controller.
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(readiness))
        .route("/metrics", get(exposition))
        .route("/api/{method}", post(call))
        .fallback(get(assets::serve))
        .layer(middleware::from_fn_with_state(shared.clone(), screen::every_request))
        .with_state(shared)
}

async fn attend(stream: TcpStream, peer: Peer, routes: Router) {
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
async fn readiness(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    match *shared.part.borrow() {
        Part::Leader(_) => (StatusCode::OK, "leader\n"),
        Part::Standby(_) => (StatusCode::OK, "standby\n"),
        Part::Undecided => (StatusCode::SERVICE_UNAVAILABLE, "no leader\n"),
    }
}

async fn exposition(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let part = shared.part.borrow().clone();
    let gauges = match part {
        Part::Leader(leader) => leader.engine.call(|term| metrics::gauges(&term.scheduler)).await.ok(),
        Part::Standby(_) | Part::Undecided => None,
    };
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], shared.metrics.render(gauges))
}

async fn call(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let answer = async {
        screen::call(&shared, &request)?;
        let mut parts = shared.part.subscribe();
        let part = parts.borrow_and_update().clone();
        match part {
            Part::Leader(leader) => gateway::call(leader.service.clone(), request).await,
            Part::Standby(leader) => forward::to_leader(&leader.http, request, parts).await,
            Part::Undecided => Err(Status::unavailable("no controller leads yet")),
        }
    };
    answer.await.unwrap_or_else(|status| gateway::refusal(&status))
}
