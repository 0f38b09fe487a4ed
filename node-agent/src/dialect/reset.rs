//! When a vendor says that its limit lifts.

use std::sync::LazyLock;

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use regex::{Captures, Regex};

/// No limit lasts longer, and a misread time must not park an account for a year.
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(62 * 24);
/// A time of day this recently past is a stale notice, not tomorrow's.
const STALE_NOTICE: SignedDuration = SignedDuration::from_hours(1);
/// The furthest that a five-hour limit's reset can be, rounded up to the hour.
const SESSION_WINDOW: SignedDuration = SignedDuration::from_hours(6);
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const UNIT: &str = "milliseconds?|ms|seconds?|secs?|minutes?|mins?|hours?|hrs?|days?|weeks?|[smhd]";

fn compile(pattern: &str) -> Regex {
    Regex::new(&format!("(?ix-u){pattern}")).expect("the pattern is valid")
}

static EPOCH: LazyLock<Regex> = LazyLock::new(|| compile(r#"(?:resets_?at[\\":=\s]+|reached\|)(\d{10})\b"#));
static ISO: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\b(?:at|on|until|resets?)\s+(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d))"));
static DELAY: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(
        r"\b(?:(?:again|retry|retrying|resets?|available)\s+(?:in|after)|wait(?:\s+for)?)\s+(?:about\s+|~)?
          ((?:\d+(?:\.\d+)?\s*(?:{UNIT})[\s,]*(?:and\s+)?)+)\b"
    ))
});
static DELAY_PART: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"(\d+(?:\.\d+)?)\s*({UNIT})")));
static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"\b(?<verb>resets?|again|until)\s+(?:at\s+|on\s+)?
          (?:(?<month>[a-z]{3})[a-z]*\.?\s+(?<day>\d{1,2})(?:st|nd|rd|th)?,?\s+(?:(?<year>\d{4}),?\s+)?(?:at\s+)?)?
          (?<hour>\d{1,2})(?::(?<minute>\d\d))?\s*(?<half>[ap]m)?\b
          (?:\s*(?:\((?<zone>[\w/+-]+)\)|(?<utc>utc|gmt)\b))?",
    )
});

/// `zone` is that of the host that ran the CLI. The time may be just past.
pub(super) fn find(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let epoch = || Timestamp::from_second(EPOCH.captures(text)?[1].parse().ok()?).ok();
    let iso = || ISO.captures(text)?[1].parse().ok();
    let clock = || CLOCK.captures_iter(text).find_map(|found| clock(&found, text, now, zone));
    let delay = || now.checked_add(delay(text)?).ok();
    epoch().or_else(iso).or_else(clock).or_else(delay).filter(|&time| is_plausible(time, now))
}

pub(crate) fn is_plausible(time: Timestamp, now: Timestamp) -> bool {
    time.duration_since(now).abs() <= LONGEST_WAIT
}

fn delay(text: &str) -> Option<SignedDuration> {
    let found = DELAY.captures(text)?;
    let parts = DELAY_PART.captures_iter(&found[1]).map(|part| {
        let unit = part[2].to_lowercase();
        let millis = match unit.as_bytes() {
            b"ms" | [b'm', b'i', b'l', ..] => 1.0,
            [b's', ..] => 1e3,
            [b'm', ..] => 60e3,
            [b'h', ..] => 3_600e3,
            [b'd', ..] => 86_400e3,
            _ => 604_800e3,
        };
        part[1].parse::<f64>().ok().map(|count| count * millis)
    });
    Some(SignedDuration::from_millis(parts.sum::<Option<f64>>()?.round() as i64))
}

fn clock(found: &Captures<'_>, text: &str, now: Timestamp, host_zone: &TimeZone) -> Option<Timestamp> {
    let number = |name| found.name(name)?.as_str().parse::<i8>().ok();
    let hour = match found.name("half") {
        Some(half) => number("hour")? % 12 + if half.as_str().eq_ignore_ascii_case("pm") { 12 } else { 0 },
        // A bare number is not a time.
        None => number("minute").and(number("hour"))?,
    };
    let time = Time::new(hour, number("minute").unwrap_or(0), 0, 0).ok()?;
    let zone = match found.name("zone").and_then(|zone| TimeZone::get(zone.as_str()).ok()) {
        Some(zone) => zone,
        None if found.name("utc").is_some() => TimeZone::UTC,
        None => host_zone.clone(),
    };
    let today = zone.to_datetime(now).date();
    let on = |date: Date| zone.to_timestamp(date.to_datetime(time)).ok();

    if let Some(month) = found.name("month") {
        let month = MONTHS.iter().position(|name| name.eq_ignore_ascii_case(month.as_str()))? as i8 + 1;
        let in_year = |year| on(Date::new(year, month, number("day")?).ok()?);
        return match found.name("year") {
            Some(year) => in_year(year.as_str().parse().ok()?),
            None => {
                (-1..=1).filter_map(|step| in_year(today.year() + step)).find(|&time| is_plausible(time, now))
            }
        };
    }
    // Codex gives the date whenever it is not today.
    if found["verb"].eq_ignore_ascii_case("again") {
        return on(today);
    }
    let days = [on(today.yesterday().ok()?)?, on(today)?, on(today.tomorrow().ok()?)?];
    let past = *days.iter().rfind(|&&time| time <= now)?;
    let next = *days.iter().find(|&&time| time > now)?;
    let lower = text.to_lowercase();
    let is_session_limit = ["session limit", "5-hour", "five-hour"].iter().any(|name| lower.contains(name));
    let is_stale = now.duration_since(past) <= STALE_NOTICE
        || is_session_limit && next.duration_since(now) > SESSION_WINDOW;
    Some(if is_stale { past } else { next })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forms_beyond_the_recorded_ones_are_read() {
        let now = "2026-12-30T12:10:00Z".parse().unwrap();
        for (text, expected) in [
            ("resets 12pm", Some("2026-12-30T12:00:00Z")),
            ("session limit · resets 9am", Some("2026-12-30T09:00:00Z")),
            ("weekly limit · resets 9am", Some("2026-12-31T09:00:00Z")),
            ("will reset at 1pm (Etc/GMT+5)", Some("2026-12-30T18:00:00Z")),
            ("resets Jan 2 at 3pm (UTC)", Some("2027-01-02T15:00:00Z")),
            ("blocked until 14:30 UTC", Some("2026-12-30T14:30:00Z")),
            ("resets at 2026-12-31T00:00:00Z", Some("2026-12-31T00:00:00Z")),
            ("Please wait 6 seconds", Some("2026-12-30T12:10:06Z")),
            ("try again in 250ms", Some("2026-12-30T12:10:00.25Z")),
            ("try again in 99999999999999999999 days", None),
            ("resets 99:99, or resets 3 times", None),
        ] {
            assert_eq!(find(text, now, &TimeZone::UTC), expected.map(|time| time.parse().unwrap()), "{text}");
        }
    }
}
