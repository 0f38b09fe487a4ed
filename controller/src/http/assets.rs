//! The dashboard's files, built into the binary as they are written.

use axum::response::{IntoResponse, Response};
use http::{StatusCode, Uri, header};

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("assets/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "actions/fleet.js",
    "actions/steps.js",
    "address.js",
    "api.js",
    "app.js",
    "buttons.js",
    "connection.js",
    "dom.js",
    "drawings.css",
    "format.js",
    "frame.js",
    "icon.svg",
    "index.html",
    "loader.js",
    "pages/fleet.js",
    "pages/needs.js",
    "pages/run.js",
    "pages/runs.js",
    "pages/spend.js",
    "pages/step.js",
    "parts.js",
    "signals.js",
    "style.css",
    "views/activity.js",
    "views/budgets.js",
    "views/charts.js",
    "views/concerns.js",
    "views/diff.js",
    "views/graph.js",
    "views/timeline.js",
];

pub(super) async fn serve(uri: Uri) -> Response {
    let wanted = uri.path().strip_prefix('/').filter(|name| !name.is_empty()).unwrap_or("index.html");
    let Some(&(name, text)) = FILES.iter().find(|(name, _)| *name == wanted) else {
        return (StatusCode::NOT_FOUND, "not found\n").into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}
