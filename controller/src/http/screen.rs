//! Keeps other sites, and other users of the host, from acting through this port. Roles and projects
//! are the gRPC guard's business.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue};
use remuda_common::content::sha256;
use remuda_common::transport::is_loopback;
use tonic::Status;

use super::{Peer, Port, json_api};

const RESPONSE_HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// How the controller is secured, which decides who may use this port.
pub(crate) struct Screen {
    pub has_tokens: bool,
    /// A local controller's socket is private but its HTTP port is not, so that port asks for this key.
    pub dashboard_key: Option<String>,
    /// The gRPC port asks for a client certificate, which this port cannot do.
    pub needs_certificate: bool,
}

pub(super) async fn every_request(State(port): State<Arc<Port>>, request: Request, next: Next) -> Response {
    // A site can point its own name at loopback, and is then same-origin. Only tokens or this stop it.
    let mut response = if port.screen.has_tokens || names_loopback(text(request.headers(), "host")) {
        next.run(request).await
    } else {
        json_api::refusal(&Status::permission_denied("use localhost or a loopback address as the host"))
    };
    for (name, value) in RESPONSE_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

impl Screen {
    pub(super) fn check_call(&self, request: &Request) -> Result<(), Status> {
        let headers = request.headers();
        if is_cross_site(headers) {
            return Err(Status::permission_denied("a request from another site is refused"));
        }
        // No form can send this type, and a script needs a preflight, which is never granted.
        if text(headers, "content-type").split(';').next() != Some("application/json") {
            return Err(Status::invalid_argument("send the request as application/json"));
        }
        // Digests are compared, so that the time taken says nothing about the key.
        let given = sha256(text(headers, "authorization").as_bytes());
        if self.dashboard_key.as_ref().is_some_and(|key| sha256(format!("Bearer {key}").as_bytes()) != given)
        {
            return Err(Status::unauthenticated("open the link that `remuda` printed; it holds the key"));
        }
        let peer = request.extensions().get::<Peer>();
        if self.needs_certificate && !peer.is_some_and(|peer| peer.0.ip().to_canonical().is_loopback()) {
            return Err(Status::permission_denied(
                "this port cannot check client certificates, \
             so the dashboard answers only on the leader's own host",
            ));
        }
        Ok(())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| is_loopback(authority.host()))
}

/// Browsers send `Sec-Fetch-Site` over HTTPS and to loopback, where it survives a proxy that rewrites
/// `Host`. Elsewhere they send only `Origin`. Other programs send neither.
fn is_cross_site(headers: &HeaderMap) -> bool {
    match text(headers, "sec-fetch-site") {
        "" if headers.contains_key("origin") => {
            text(headers, "origin").split_once("://").is_none_or(|(_, host)| host != text(headers, "host"))
        }
        "" | "same-origin" => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_names_are_loopback() {
        for host in ["localhost", "localhost:80", "127.0.0.1:7421", "[::1]:7421"] {
            assert!(names_loopback(host), "{host}");
        }
        for host in ["", "example.test", "localhost.example.test", "127.0.0.1.example.test", "0.0.0.0:7421"] {
            assert!(!names_loopback(host), "{host}");
        }
    }

    #[test]
    fn a_browser_s_word_on_the_site_beats_the_origin() {
        let cases: [(&[(&'static str, &'static str)], bool); 7] = [
            (&[], false),
            (&[("origin", "http://fleet.test:7421")], false),
            (&[("origin", "http://fleet.test:8000")], true),
            (&[("origin", "null")], true),
            (&[("sec-fetch-site", "same-origin"), ("origin", "https://proxy.test")], false),
            (&[("sec-fetch-site", "same-site")], true),
            (&[("sec-fetch-site", "cross-site"), ("origin", "http://fleet.test:7421")], true),
        ];
        for (given, expected) in cases {
            let mut headers = HeaderMap::new();
            for &(name, value) in [("host", "fleet.test:7421")].iter().chain(given) {
                headers.insert(name, HeaderValue::from_static(value));
            }
            assert_eq!(is_cross_site(&headers), expected, "{given:?}");
        }
    }
}
