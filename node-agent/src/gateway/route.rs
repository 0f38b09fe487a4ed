//! Where the gateway sends a turn's requests, and with which key.

use http::Uri;
use http::uri::PathAndQuery;

use crate::vendor;

const SHORTEST_SECRET_BYTES: usize = 12;

/// It has no `Debug`, since it holds a key.
#[derive(Clone)]
pub(crate) struct Route {
    /// What a CLI with several vendors calls this one.
    pub(crate) vendor: &'static str,
    pub(crate) upstream: Uri,
    pub(crate) key: String,
    /// The variable in which programs look for this vendor's URL.
    pub(crate) url_variable: Option<&'static str>,
}

impl Route {
    /// `text` with `token` wherever it quotes the key. A key as short as `ollama` is a placeholder, and a word that
    /// other text may well hold, so it is left alone.
    pub(super) fn hide_key_in(&self, text: &str, token: &str) -> String {
        if self.key.len() < SHORTEST_SECRET_BYTES { text.to_owned() } else { text.replace(&self.key, token) }
    }

    /// The upstream's URL for a path on the gateway. Some programs put the API's version in their base URL, and
    /// others in each path. It is sent once either way.
    pub(super) fn url_for(&self, path_and_query: &str) -> Option<Uri> {
        let base = self.upstream.path().trim_end_matches('/');
        let has_version = base.rsplit('/').next().is_some_and(vendor::is_version);
        let rest = if has_version { vendor::without_version(path_and_query) } else { path_and_query };
        let mut parts = self.upstream.clone().into_parts();
        parts.path_and_query = Some(PathAndQuery::try_from(format!("{base}{rest}")).ok()?);
        Uri::from_parts(parts).ok()
    }

    /// The upstream's host and port, which hold no secret.
    pub(crate) fn server(&self) -> &str {
        self.upstream.authority().map_or("", |authority| authority.as_str())
    }
}

/// Reads a vendor's base URL. `version` is the path to use if the URL has none. `None` if it is not a plain
/// `http` or `https` URL.
pub(crate) fn parse_upstream(url: &str, version: &str) -> Option<Uri> {
    let url = url.trim().trim_end_matches('/');
    let parsed: Uri = url.parse().ok()?;
    let is_plain = matches!(parsed.scheme_str(), Some("http" | "https"))
        && parsed.host().is_some_and(|host| !host.is_empty())
        && !parsed.authority()?.as_str().contains('@')
        && !url.contains(['?', '#']);
    match parsed.path() {
        _ if !is_plain => None,
        "/" => format!("{url}{version}").parse().ok(),
        _ => Some(parsed),
    }
}
