//! The gateway's own refusals, and what a vendor's errors mean.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use remuda_common::failure::{Cause, Failure};
use serde_json::json;

use super::exchange::{Response, whole_body};
use crate::dialect::{ErrorFields, is_plausible_reset, rejected, rejection};
use crate::frame::Frame;

/// An error in a form that the clients of every vendor can read.
pub(super) fn refusal(status: StatusCode, message: &str) -> Response {
    let is_final = status.is_client_error();
    let kind = if is_final { "invalid_request_error" } else { "api_error" };
    let error =
        json!({ "type": kind, "code": status.as_u16(), "message": format!("Remuda's gateway: {message}") });
    let mut response =
        Response::new(whole_body(json!({ "type": "error", "error": error }).to_string().into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if is_final {
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    }
    response
}

/// What a reply with an error status means.
pub(super) fn of_response(response: &http::Response<Bytes>, now: Timestamp) -> Failure {
    let status = response.status();
    if status.is_redirection() {
        tracing::warn!("the vendor redirects to another server; set the binding's `upstream` to that one");
        return rejected(Cause::Network);
    }
    let body = String::from_utf8_lossy(response.body());
    let error = Frame::parse(&body).and_then(|body| body.raw("error"));
    let mut failure = of_error(error.unwrap_or_default(), Some(status), now);
    if matches!(failure.cause(), Some(Cause::RateLimit | Cause::Quota)) {
        failure.resets_at = retry_time(response.headers(), now).or(failure.resets_at);
    }
    failure
}

/// What a vendor's error object means. `status` is `None` for one in the middle of a stream.
pub(super) fn of_error(error: &str, status: Option<StatusCode>, now: Timestamp) -> Failure {
    // Google words a spent daily quota as it does a rate limit, and tells them apart only in the details.
    if status == Some(StatusCode::TOO_MANY_REQUESTS) && error.contains("PerDay") {
        return rejected(Cause::Quota);
    }
    let text = match Frame::parse(error) {
        Some(fields) => format!("{} {}", fields.word("code"), fields.word("message")),
        None => error.to_owned(),
    };
    let fields =
        ErrorFields { text: &text, typed: None, status: status.map(|status| status.as_u16().into()) };
    match rejection(fields, now, || TimeZone::UTC) {
        failure if failure.cause() == Some(Cause::Generic) => rejected(Cause::ProviderService),
        failure => failure,
    }
}

/// `Retry-After` holds a number of seconds or a date.
fn retry_time(headers: &HeaderMap, now: Timestamp) -> Option<Timestamp> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let time = match text.parse() {
        Ok(seconds) => now.checked_add(SignedDuration::try_from_secs_f64(seconds).ok()?).ok()?,
        Err(_) => jiff::fmt::rfc2822::parse(text).ok()?.timestamp(),
    };
    is_plausible_reset(time, now).then_some(time)
}
