//! The plain HTTP port: probes and metrics.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::metrics;
use crate::server::{Part, Shared};

pub(crate) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let routes = Router::new()
        // Liveness must not depend on the database, or an outage would restart every controller.
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(readiness))
        .route("/metrics", get(exposition))
        .with_state(shared.clone());
    if let Some(Err(error)) =
        shared.stop.run_until_cancelled(axum::serve(listener, routes).into_future()).await
    {
        tracing::error!("the HTTP port stopped: {error}");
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
