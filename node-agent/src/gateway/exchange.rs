//! One call to the vendor: reserve its cost, send it, pass its reply on, and settle.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use jiff::Timestamp;
use remuda_common::failure::{Category, Cause, Failure};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::account::Reservation;
use super::errors::{self, refusal};
use super::upstream::{SendError, Upstream};
use super::{Route, Shared};
use crate::dialect::rejected;
use crate::vendor::{Api, Conversation, Limits, Operation, ReplyReader, Request};

/// How many pieces of a reply wait for a slow client. After that the vendor's connection waits.
const QUEUED_PIECES: usize = 4;
/// The longest error from a vendor that is passed on.
const ERROR_BYTES: usize = 256 * 1024;
/// These come from a proxy that tired of waiting, while the model may have gone on.
const TIMEOUT_STATUSES: [u16; 2] = [504, 524];

pub(super) type Response = http::Response<BoxBody<Bytes, io::Error>>;

pub(super) struct Exchange {
    pub(super) shared: Arc<Shared>,
    pub(super) upstream: Arc<Upstream>,
    /// The path that the client asked for.
    pub(super) path: String,
    /// The request as the vendor is to get it.
    pub(super) head: Parts,
    pub(super) client: oneshot::Sender<Response>,
}

impl Exchange {
    pub(super) async fn run(self, body: Bytes) {
        let path = self.path.clone();
        match Operation::of(self.head.method.as_str(), &path) {
            Operation::Generate { api, model } => self.generate(api, Request::read(api, model, body)).await,
            Operation::Unknown if self.shared.account.is_capped => {
                let message = "under a spend cap, it passes on only requests for a model's reply";
                let _ = self.client.send(refusal(StatusCode::NOT_FOUND, message));
            }
            Operation::Free | Operation::Unknown => self.pass_on(body).await,
        }
    }

    /// Sends a call that is not metered.
    async fn pass_on(mut self, body: Bytes) {
        let response = tokio::select! {
            response = self.upstream.send(self.head, body) => response,
            () = self.client.closed() => return,
        };
        let _ = self.client.send(match response {
            Ok(mut response) if response.status().is_success() => {
                remove_connection_headers(response.headers_mut());
                response.map(|body| body.map_err(io::Error::other).boxed())
            }
            Ok(response) => {
                read_error(response, &self.upstream.route, &self.shared.token).await.map(whole_body)
            }
            Err(_) => unreachable_vendor(),
        });
    }

    async fn generate(self, api: &'static Api, request: Request) {
        let Self { shared, upstream, head, mut client, .. } = self;
        let account = &shared.account;
        let reserved = if account.is_capped && !request.is_bounded() {
            let failure = Failure::because(Category::SpendCap, Cause::UnboundedRequest);
            account.refuse(failure);
            Err(failure)
        } else {
            tokio::select! {
                biased;
                () = client.closed() => return,
                reserved = account.reserve(&request) => reserved,
            }
        };
        let (mut reservation, permit) = match reserved {
            Ok(reserved) => reserved,
            Err(failure) => {
                let _ = client.send(refusal(StatusCode::BAD_REQUEST, &failure.to_string()));
                return;
            }
        };

        let (body, conversation) =
            request.limit(Limits { output: permit.output_limit, is_capped: account.is_capped });
        reservation.mark_sent();
        match upstream.send(head, body).await {
            Ok(response) if response.status().is_success() => {
                relay_reply(api, response, client, reservation, &conversation).await;
            }
            Ok(response) => {
                let error = read_error(response, &upstream.route, &shared.token).await;
                let may_be_billed = TIMEOUT_STATUSES.contains(&error.status().as_u16());
                reservation.fail(errors::of_response(&error, Timestamp::now()), may_be_billed);
                let _ = client.send(error.map(whole_body));
            }
            Err(error) => {
                reservation.fail(rejected(Cause::Network), error == SendError::Lost);
                let _ = client.send(unreachable_vendor());
            }
        }
    }
}

/// Reads the reply to its end, whether or not the client is still there.
async fn relay_reply(
    api: &'static Api,
    response: http::Response<Incoming>,
    client: oneshot::Sender<Response>,
    mut reservation: Reservation<'_>,
    conversation: &Conversation,
) {
    let (mut head, mut body) = response.into_parts();
    let is_stream =
        head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    // With no length, the client cannot take the reply for whole before it has been judged here.
    head.headers.remove(CONTENT_LENGTH);
    remove_connection_headers(&mut head.headers);
    let (pieces, queue) = mpsc::channel(QUEUED_PIECES);
    let _ = client.send(Response::from_parts(head, StreamBody::new(ReceiverStream::new(queue)).boxed()));

    let mut reader = ReplyReader::new(api, &reservation.size, is_stream);
    let mut is_cut_short = false;
    let is_whole = loop {
        let piece = match body.frame().await {
            Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
            Some(Err(_)) => break false,
            None => break true,
        };
        reader.push(&piece);
        is_cut_short |= reader.reply().has_reached_limit && reservation.fail_if_limit_was_ours();
        // A client sends its next request as soon as it sees the last event, so this one is settled first.
        if reader.reply().is_over {
            settle(&reader, &mut reservation, conversation);
        }
        if !is_cut_short {
            let _ = pieces.send(Ok(Frame::data(piece))).await;
        }
    };
    reader.finish();
    is_cut_short |= reader.reply().has_reached_limit && reservation.fail_if_limit_was_ours();
    settle(&reader, &mut reservation, conversation);
    if is_cut_short || !is_whole {
        let _ = pieces.send(Err(io::ErrorKind::UnexpectedEof.into())).await;
    }
}

fn settle(reader: &ReplyReader, reservation: &mut Reservation<'_>, conversation: &Conversation) {
    let reply = reader.reply();
    let error = match &reply.error {
        Some(error) => Some(errors::of_error(error, None, Timestamp::now())),
        None if reply.has_stopped() => None,
        None => Some(rejected(Cause::Network)),
    };
    reservation.settle(reply, error, conversation);
}

/// Reads the whole of a vendor's error, which may quote the key that it refuses.
async fn read_error(response: http::Response<Incoming>, route: &Route, token: &str) -> http::Response<Bytes> {
    let (mut head, body) = response.into_parts();
    let body =
        Limited::new(body, ERROR_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    head.headers.remove(CONTENT_LENGTH);
    // A client that followed a redirect would leave the gateway, with a token that is of no use elsewhere.
    head.headers.remove(LOCATION);
    remove_connection_headers(&mut head.headers);
    http::Response::from_parts(head, route.hide_key_in(&String::from_utf8_lossy(&body), token).into())
}

fn unreachable_vendor() -> Response {
    refusal(StatusCode::BAD_GATEWAY, "it cannot connect to the vendor")
}

pub(super) fn whole_body(bytes: Bytes) -> BoxBody<Bytes, io::Error> {
    Full::new(bytes).map_err(|never| match never {}).boxed()
}

/// These describe one connection, and are not passed on to the next.
pub(super) fn remove_connection_headers(headers: &mut HeaderMap) {
    for name in [CONNECTION, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}
