//! Durations as people write them: `90s`, `1h30m`, `7d`.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer};

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a positive duration; write it like 90s, 5m or 1h30m")]
pub struct InvalidDuration(String);

/// Reads a duration of at least a millisecond.
pub fn parse(text: &str) -> Result<Duration, InvalidDuration> {
    text.trim()
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from)
        .ok()
        .filter(|duration| duration.as_millis() > 0)
        .ok_or_else(|| InvalidDuration(text.to_owned()))
}

/// Writes a duration for people, dropping fractions of a second from long ones.
pub fn show(duration: Duration) -> String {
    let rounded = match duration.as_secs() {
        0 => SignedDuration::from_millis(duration.subsec_millis().into()),
        seconds => SignedDuration::from_secs(i64::try_from(seconds).unwrap_or(i64::MAX)),
    };
    format!("{rounded:#}")
}

/// For `#[serde(deserialize_with)]` on a duration in a configuration file.
pub(crate) fn required<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// As [`required`], for an optional one.
pub(crate) fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    required(deserializer).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_are_read() {
        let seconds = ["90s", "1h30m", "7d", "5 minutes"].map(|text| parse(text).unwrap().as_secs());
        assert_eq!(seconds, [90, 5400, 604_800, 300]);
    }

    #[test]
    fn zero_negative_and_unitless_are_refused() {
        for text in ["0s", "-5m", "30", "", "soon"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
