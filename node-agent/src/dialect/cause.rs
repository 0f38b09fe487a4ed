//! From a provider's error fields to a cause: its specific wording, then its status, then keywords.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use remuda_common::failure::Cause::{
    self, Authentication, ContextWindow, Generic, InvalidRequest, ModelAccess, Network, ProviderService,
    Quota, RateLimit,
};
use remuda_common::failure::Failure;

use super::{rejected, reset};

const INSPECTED_BYTES: usize = 64 * 1024;
/// How many words a `*` in a phrase may stand for.
const GAP_WORDS: usize = 6;

/// Denials and advice, which name a cause that is not the cause.
const ASIDES: &str = "not your usage limit, not a usage limit, e g check quota, try a different model, \
    pick a different model, login to switch, increase your limits, request a quota increase";

/// Wordings that outrank any status, in order. Each is a phrase of whole words.
const WORDINGS: [(Cause, &str); 8] = [
    // Google words its per-minute limits as quota, and says to retry.
    (RateLimit, "temporarily limiting, per minute, per min, per second, please retry in, hit * rate limit"),
    (
        ContextWindow,
        "prompt is too long, prompt too long, input is too long, context window, context length, context size, \
         maximum context, ran out of room, token count * exceeds, context overflow, prompt as too long",
    ),
    (
        Quota,
        "usage limit, usage limits, session limit, weekly limit, daily limit, monthly limit, hour limit, \
         spend limit, spending limit, spend cap, billing limit, hit your * limit, reached your * limit, \
         usage allocation, credit balance, out of * credits, out of * usage, insufficient credits, \
         insufficient balance, insufficient funds, credits exhausted, insufficient quota, quota exceeded, \
         no quota, exceeded your * quota, exhausted your, quota will reset, payment required",
    ),
    (
        Authentication,
        "not logged in, not signed in, not authenticated, failed to authenticate, authentication failed, \
         no authentication, token * expired, token * revoked, token * not be refreshed, invalid * api key, \
         incorrect api key, no api key, missing * api key, specify * api key, api key * missing, \
         api key * not valid, api key * invalid, api key * expired, invalid credential, invalid credentials, \
         organization * disabled, account * disabled, account * suspended, account * deactivated",
    ),
    (
        ProviderService,
        "overloaded, at capacity, no capacity, high demand, error * while processing your request, \
         server side issue, internal error has occurred, service * unavailable",
    ),
    (
        ModelAccess,
        "issue with the selected model, model is not supported, model * not available, model * not found, \
         models * not found, model * does not exist, access to model, unknown model, no such model",
    ),
    (RateLimit, "rate limit, rate limited, too many requests, resource * exhausted"),
    (
        Network,
        "unable to connect, cannot connect, could not connect, connection failed, connection reset, \
         connection refused, connection dropped, connection error, econnreset, econnrefused, enotfound, \
         etimedout, fetch failed, error sending request, other side closed, unexpected eof, \
         api error terminated, stream closed, transport error",
    ),
];

/// Single words, in the order of precedence of their causes.
const KEYWORDS: [(Cause, &str); 8] = [
    (
        Authentication,
        "authentication, unauthorized, unauthenticated, log in, login, sign in, api key, credential",
    ),
    (RateLimit, "throttled, throttling, ratelimit"),
    (Quota, "quota, billing, credits"),
    (ContextWindow, "too many tokens, token limit"),
    (
        ProviderService,
        "temporarily unavailable, server error, temporary errors, bad gateway, gateway timeout",
    ),
    (ModelAccess, "access denied, forbidden, does not have permission, invalid model, unsupported model"),
    (Network, "network, timeout, timed out, connection, dns, tls, socket, unreachable, disconnected"),
    (
        InvalidRequest,
        "invalid request, bad request, invalid argument, invalid value, malformed, validation, input too large, \
         unsupported, unknown option, unexpected argument",
    ),
];

const UNKNOWN_SESSION: &str = "no conversation found, no rollout found, session not found, no session found, \
    invalid session identifier, no previous sessions found, no session task or name matched";

/// How the usual parsers of command lines refuse a flag or a subcommand.
const UNKNOWN_FLAG: &str = "unknown option, unknown options, unknown flag, unknown shorthand flag, \
    unknown argument, unknown arguments, unknown command, unknown subcommand, unexpected argument, \
    unrecognized option, unrecognised option, unrecognized flag, unrecognized argument, \
    unrecognized arguments, unrecognized subcommand, no such option, invalid option, illegal option, \
    bad option, flag provided but not defined, argument * wasn t expected";
/// The wordings with which CLIs refuse a flag's value.
const UNKNOWN_VALUE: &str =
    "option * argument * is invalid, argument * invalid choice, error invalid value * for";
/// The flags whose values a run chooses. Another run may well get on with the same program.
const CHOSEN_BY_THE_RUN: &str =
    "model, effort, thinking, variant, tools, allowedtools, session, resume, schema";
const ONLY_A_WARNING: &str = "warning, warn, ignoring, ignored";

/// A provider's error fields.
#[derive(Clone, Copy, Default)]
pub(crate) struct ErrorFields<'a> {
    pub(crate) text: &'a str,
    /// What the provider's own error code means, if it means one thing.
    pub(crate) typed: Option<Cause>,
    pub(crate) status: Option<u64>,
}

impl<'a> ErrorFields<'a> {
    pub(super) fn text(text: &'a str) -> Self {
        Self { text, ..Self::default() }
    }
}

/// The failure that a provider's error describes. `zone` gives the one in which the error tells the time.
pub(crate) fn rejection(error: ErrorFields<'_>, now: Timestamp, zone: impl FnOnce() -> TimeZone) -> Failure {
    let cause = classify(error);
    let resets_at = match cause {
        Quota | RateLimit => reset::find(error.text, now, &zone()),
        _ => None,
    };
    Failure { resets_at, ..rejected(cause) }
}

pub(super) fn classify(complaint: ErrorFields<'_>) -> Cause {
    let text = complaint.text[..complaint.text.floor_char_boundary(INSPECTED_BYTES)].to_lowercase();
    let mut words = words(&text);
    for aside in phrases(ASIDES) {
        let mut at = 0;
        while at < words.len() {
            if words[at..].starts_with(&aside) {
                words[at..at + aside.len()].fill("");
            }
            at += 1;
        }
    }
    let first_in =
        |table: &[(Cause, &str)]| table.iter().find(|row| mentions(&words, row.1)).map(|row| row.0);
    first_in(&WORDINGS)
        .or(complaint.typed)
        .or_else(|| of_status(complaint.status.or_else(|| quoted_status(&words))?))
        .or_else(|| first_in(&KEYWORDS))
        .unwrap_or(Generic)
}

pub(super) fn is_unknown_session(text: &str) -> bool {
    mentions(&words(&text.to_lowercase()), UNKNOWN_SESSION)
}

pub(super) fn is_rejected_flag(line: &str) -> bool {
    let line = line.to_lowercase();
    let words = words(&line);
    let is_own_value =
        line.contains("--") && mentions(&words, UNKNOWN_VALUE) && !mentions(&words, CHOSEN_BY_THE_RUN);
    (is_own_value || mentions(&words, UNKNOWN_FLAG)) && !mentions(&words, ONLY_A_WARNING)
}

pub(super) fn of_status(status: u64) -> Option<Cause> {
    match status {
        401 => Some(Authentication),
        402 => Some(Quota),
        403 | 404 => Some(ModelAccess),
        408 => Some(Network),
        413 => Some(ContextWindow),
        429 => Some(RateLimit),
        400..500 => Some(InvalidRequest),
        500..600 => Some(ProviderService),
        _ => None,
    }
}

/// A number is a status only at the start, or after a word that says so.
fn quoted_status(words: &[&str]) -> Option<u64> {
    let labelled = words.windows(2).filter(|pair| ["status", "error", "code", "http"].contains(&pair[0]));
    let mut numbers = words.first().into_iter().chain(labelled.map(|pair| &pair[1]));
    numbers.find_map(|word| word.parse().ok().filter(|status| (400..600).contains(status)))
}

/// Addresses and paths are left out: their words say nothing about the failure.
fn words(text: &str) -> Vec<&str> {
    let is_address =
        |chunk: &&str| chunk.contains("://") || chunk.starts_with('/') && chunk[1..].contains('/');
    let chunks = text.split(|c: char| c.is_whitespace() || c == '"').filter(|chunk| !is_address(chunk));
    chunks
        .flat_map(|chunk| chunk.split(|c: char| !c.is_alphanumeric()))
        .filter(|word| !word.is_empty())
        .collect()
}

fn phrases(list: &str) -> impl Iterator<Item = Vec<&str>> {
    list.split(',').map(|phrase| phrase.split_whitespace().collect())
}

fn mentions(words: &[&str], list: &str) -> bool {
    phrases(list).any(|phrase| (0..words.len()).any(|start| begins_with(&words[start..], &phrase)))
}

fn begins_with(words: &[&str], phrase: &[&str]) -> bool {
    match phrase.split_first() {
        None => true,
        Some((&"*", rest)) => (0..=GAP_WORDS.min(words.len())).any(|gap| begins_with(&words[gap..], rest)),
        Some((word, rest)) => words.first() == Some(word) && begins_with(&words[1..], rest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wording_then_status_then_keywords() {
        let cause = |text, status| classify(ErrorFields { text, status, typed: None });
        assert_eq!(cause("Your credit balance is too low", Some(400)), Quota);
        assert_eq!(cause("the socket said no", Some(503)), ProviderService);
        assert_eq!(cause("socket: billing needs a login", None), Authentication);
        assert_eq!(cause("socket: billing", None), Quota);
        assert_eq!(cause("something new", None), Generic);
    }

    #[test]
    fn only_whole_words_count_and_digits_in_ids_are_no_status() {
        for text in ["a quotation about networking", "item 429 of req_500", "see https://x.test/quota/login"]
        {
            assert_eq!(classify(ErrorFields::text(text)), Generic, "{text}");
        }
    }

    #[test]
    fn the_structured_status_decides_new_wording() {
        let complaint =
            ErrorFields { text: "Easy, tiger: connection cooling off", status: Some(429), typed: None };
        assert_eq!(classify(complaint), RateLimit);
        assert_eq!(classify(ErrorFields { typed: Some(Quota), ..complaint }), Quota);
    }
}
