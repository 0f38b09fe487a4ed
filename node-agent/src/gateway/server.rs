//! Taking a turn's calls: its connections, its token and the size of its requests.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, EXPECT, HOST};
use http::request::Parts;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::errors::refusal;
use super::exchange::{Exchange, Response, remove_connection_headers};
use super::upstream::Upstream;
use super::{Route, Shared};
use crate::vendor::MAX_BODY_BYTES;

/// For each turn. Further connections wait in the kernel.
pub(super) const MAX_CONNECTIONS: usize = 256;
/// The most that the bodies of a turn's requests take together. A further request waits for room.
pub(super) const BUFFERED_BYTES: usize = 4 * MAX_BODY_BYTES;
/// Every request counts as at least this large, which limits a turn to 64 at once.
const LEAST_BODY_BYTES: usize = BUFFERED_BYTES / 64;
/// After a failure to accept, such as for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Where the clients of the vendors put a key.
const KEY_HEADERS: [&str; 4] = ["authorization", "x-api-key", "x-goog-api-key", "api-key"];

/// Runs until it is dropped, which closes its connections.
pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>, upstream: Arc<Upstream>) {
    let mut connections = JoinSet::new();
    while let Ok(room) = shared.connection_room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let _ = stream.set_nodelay(true);
        let (shared, upstream) = (shared.clone(), upstream.clone());
        let serve = async move {
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(answer(request, &shared, &upstream).await)
            });
            // With a timer, a connection that sends nothing is closed. A broken one is the client's to report.
            let _ = http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service)
                .await;
            drop(room);
        };
        connections.spawn(serve.in_current_span());
    }
}

async fn answer(request: Request<Incoming>, shared: &Arc<Shared>, upstream: &Arc<Upstream>) -> Response {
    let (mut head, body) = request.into_parts();
    let path = head.uri.path().to_owned();
    if address_to_upstream(&mut head, &shared.token, &upstream.route).is_none() {
        return refusal(StatusCode::UNAUTHORIZED, "this request does not have the turn's token");
    }
    let size = body.size_hint().exact().map_or(MAX_BODY_BYTES, |size| size.try_into().unwrap_or(usize::MAX));
    if size > MAX_BODY_BYTES {
        return refusal(StatusCode::PAYLOAD_TOO_LARGE, "a request may be at most 32 MiB");
    }
    let room = shared.body_room.clone().acquire_many_owned(size.max(LEAST_BODY_BYTES) as u32).await;
    let Ok(body) = Limited::new(body, MAX_BODY_BYTES).collect().await else {
        return refusal(StatusCode::BAD_REQUEST, "the request broke off, or is over 32 MiB");
    };

    // The exchange has a task of its own, so that it goes on if the client leaves.
    let (client, response) = oneshot::channel();
    let exchange = Exchange { shared: shared.clone(), upstream: upstream.clone(), path, head, client };
    let run = async move {
        exchange.run(body.to_bytes()).await;
        drop(room);
    };
    shared.exchanges.spawn(shared.cut_off.clone().run_until_cancelled_owned(run.in_current_span()));
    response.await.unwrap_or_else(|_| refusal(StatusCode::SERVICE_UNAVAILABLE, "the turn has ended"))
}

/// Turns a call to the gateway into the same call to the vendor, with the key wherever the token was.
/// `None` if the call does not have the token where a key belongs.
fn address_to_upstream(head: &mut Parts, token: &str, route: &Route) -> Option<()> {
    let in_headers =
        KEY_HEADERS.into_iter().filter_map(|name| head.headers.get(name)?.to_str().ok()?.rsplit(' ').next());
    let in_query =
        head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.strip_prefix("key="));
    if !in_headers.chain(in_query).any(|sent| sent.as_bytes().ct_eq(token.as_bytes()).into()) {
        return None;
    }
    for value in head.headers.values_mut() {
        if let Some(text) = value.to_str().ok().filter(|text| text.contains(token)) {
            *value = text.replace(token, &route.key).try_into().ok()?;
            value.set_sensitive(true);
        }
    }
    head.uri = route.url_for(&head.uri.path_and_query()?.as_str().replace(token, &route.key))?;
    head.version = http::Version::HTTP_11;
    remove_connection_headers(&mut head.headers);
    for name in [HOST, CONTENT_LENGTH, EXPECT] {
        head.headers.remove(name);
    }
    // The usage in a compressed reply could not be read.
    head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Some(())
}
