//! The dashboard's files, built into the binary as they are written.

use axum::response::{IntoResponse, Response};
use http::{StatusCode, Uri, header};

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("assets/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "app.js",
    "dom.js",
    "fleet.js",
    "format.js",
    "graph.js",
    "parts.js",
    "run.js",
    "runs.js",
    "spend.js",
    "timeline.js",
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
