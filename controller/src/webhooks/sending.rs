//! One try at handing an event to a receiver, and what its answer means. This follows Standard Webhooks.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http::{StatusCode, header};
use http_body_util::Full;
use remuda_common::transport::web::Client;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);

pub(super) enum Answer {
    Taken,
    /// The receiver wants nothing more.
    Gone,
    Failed {
        problem: String,
        /// How long the receiver asked to be left alone. Zero if it did not say.
        retry_after: Duration,
    },
}

pub(super) async fn send(client: &Client, request: http::Request<Full<Bytes>>) -> Answer {
    let failed = |problem| Answer::Failed { problem, retry_after: Duration::ZERO };
    match tokio::time::timeout(REQUEST_TIMEOUT, client.request(request)).await {
        Ok(Ok(response)) if response.status().is_success() => Answer::Taken,
        Ok(Ok(response)) if response.status() == StatusCode::GONE => Answer::Gone,
        Ok(Ok(response)) => Answer::Failed {
            problem: format!("it answered {}", response.status()),
            retry_after: retry_after(response.headers()).unwrap_or_default().min(LONGEST_RETRY_AFTER),
        },
        Ok(Err(error)) => {
            let causes = std::iter::successors(error.source(), |&cause| cause.source());
            failed(causes.last().map_or_else(|| error.to_string(), ToString::to_string))
        }
        Err(_) => failed("it did not answer".to_owned()),
    }
}

/// The header holds seconds or a date.
fn retry_after(headers: &http::HeaderMap) -> Option<Duration> {
    let value = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let until = jiff::fmt::rfc2822::parse(value).ok()?.timestamp();
    until.duration_since(jiff::Timestamp::now()).try_into().ok()
}
