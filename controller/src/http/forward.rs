//! A standby passes the dashboard's calls on to the leader.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::HeaderValue;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tonic::Status;

use crate::role::ControllerRole;

/// Until the head of the leader's answer; a stream may then take as long as it likes.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// During an election, two standbys may each take the other for the leader.
const FORWARDED: &str = "remuda-forwarded";

/// The answer ends when the lead moves, so that a silent leader cannot leave a page waiting.
pub(super) async fn to_leader(
    address: &str,
    mut request: Request,
    mut roles: watch::Receiver<ControllerRole>,
) -> Result<Response, Status> {
    if address.is_empty() {
        return Err(Status::unavailable("the leading controller has no --http port"));
    }
    if request.headers().contains_key(FORWARDED) {
        return Err(Status::unavailable("the lead is moving; try again"));
    }
    request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1"));
    let exchange = async {
        let stream = TcpStream::connect(address).await.ok()?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
        tokio::spawn(async move {
            tokio::select! {
                _ = connection => {}
                _ = roles.changed() => {}
            }
        });
        sender.send_request(request).await.ok()
    };
    let response = tokio::time::timeout(ANSWER_TIMEOUT, exchange).await.ok().flatten();
    Ok(response.ok_or_else(|| Status::unavailable("the leading controller does not answer"))?.map(Body::new))
}
