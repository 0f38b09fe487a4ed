//! The entries of `allow_hosts`, which say where a sandbox may connect.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::text::excerpt;

/// The most entries that one list may have.
pub const MAX_RULES: usize = 256;
const MAX_NAME_BYTES: usize = 253;

/// Each preset's name, which is written after `@`, and its hosts.
pub const PRESETS: [(&str, &str); 12] = [
    ("anthropic", "api.anthropic.com platform.claude.com claude.ai"),
    ("openai", "api.openai.com auth.openai.com chatgpt.com"),
    (
        "google",
        "generativelanguage.googleapis.com cloudcode-pa.googleapis.com oauth2.googleapis.com \
         accounts.google.com",
    ),
    ("copilot", "*.githubcopilot.com api.github.com"),
    ("openrouter", "openrouter.ai"),
    ("github", "github.com api.github.com codeload.github.com *.githubusercontent.com"),
    ("npm", "registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com"),
    ("pypi", "pypi.org files.pythonhosted.org"),
    ("crates", "crates.io index.crates.io static.crates.io"),
    ("go", "proxy.golang.org sum.golang.org"),
    ("maven", "repo.maven.apache.org repo1.maven.org plugins.gradle.org services.gradle.org"),
    ("rubygems", "rubygems.org index.rubygems.org"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// In lower case, with no dot at its end.
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = ();

    /// An IPv6 address may be in brackets, as it is in a URL.
    fn from_str(text: &str) -> Result<Self, ()> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let is_name = name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label);
        is_name.then(|| Self::Name(name.to_ascii_lowercase())).ok_or(())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    Exactly(Host),
    /// Every name that ends so. The suffix begins with its dot.
    Subdomains(String),
    Network(IpNet),
    Preset(Vec<HostRule>),
    Any,
}

/// One entry of `allow_hosts`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRule {
    pub pattern: Pattern,
    /// `None` for every port.
    pub port: Option<u16>,
}

impl HostRule {
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        let matches_host = match (&self.pattern, host) {
            (Pattern::Exactly(own), _) => own == host,
            (Pattern::Subdomains(suffix), Host::Name(name)) => name.ends_with(suffix),
            (Pattern::Network(network), Host::Address(address)) => network.contains(address),
            (Pattern::Preset(rules), _) => rules.iter().any(|rule| rule.matches(host, port)),
            (Pattern::Any, _) => true,
            (Pattern::Subdomains(_), Host::Address(_)) | (Pattern::Network(_), Host::Name(_)) => false,
        };
        matches_host && self.port.is_none_or(|own| own == port)
    }

    /// Whether the rule names its hosts outright, rather than by a wildcard or a preset.
    pub fn is_explicit(&self) -> bool {
        matches!(self.pattern, Pattern::Exactly(_) | Pattern::Network(_))
    }
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(name) = text.strip_prefix('@') {
            return Ok(Self { pattern: preset(name)?, port: None });
        }
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            let port = port.parse().ok().filter(|&port| port != 0)?;
            Some(Self { pattern: pattern(host)?, port: Some(port) })
        };
        pattern(text).map(|pattern| Self { pattern, port: None }).or_else(with_port).ok_or_else(|| {
            format!(
                "{:?} is not a host; write it like example.com, *.example.com, db.internal:5432, 10.0.0.0/8 or @npm",
                excerpt(text)
            )
        })
    }
}

fn pattern(text: &str) -> Option<Pattern> {
    if text == "*" {
        Some(Pattern::Any)
    } else if let Some(domain) = text.strip_prefix("*.") {
        match domain.parse().ok()? {
            Host::Name(name) => Some(Pattern::Subdomains(format!(".{name}"))),
            Host::Address(_) => None,
        }
    } else {
        text.parse().map(Pattern::Network).ok().or_else(|| text.parse().map(Pattern::Exactly).ok())
    }
}

fn preset(name: &str) -> Result<Pattern, String> {
    let Some((_, hosts)) = PRESETS.iter().find(|(known, _)| *known == name) else {
        let names = PRESETS.map(|(known, _)| known).join(", @");
        return Err(format!("there is no preset {:?}; the presets are @{names}", excerpt(name)));
    };
    hosts.split_whitespace().map(str::parse).collect::<Result<_, _>>().map(Pattern::Preset)
}

pub fn parse_rules(entries: &[String]) -> Result<Vec<HostRule>, String> {
    if entries.len() > MAX_RULES {
        return Err(format!("at most {MAX_RULES} hosts can be allowed; use a wildcard"));
    }
    entries.iter().map(|entry| entry.parse()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_its_own_hosts_only() {
        for (rule, host, port, matches) in [
            ("example.com", "EXAMPLE.com.", 8443, true),
            ("example.com", "www.example.com", 443, false),
            ("example.com:443", "example.com", 22, false),
            ("*.example.com", "a.b.example.com", 443, true),
            ("*.example.com", "example.com", 443, false),
            ("*.example.com", "badexample.com", 443, false),
            ("10.0.0.0/8:5432", "10.1.2.3", 5432, true),
            ("10.0.0.0/8", "[::ffff:10.1.2.3]", 80, true),
            ("10.0.0.0/8", "11.0.0.1", 80, false),
            ("::1", "[::1]", 80, true),
            ("[::1]:81", "[::1]", 80, false),
            ("*:443", "example.com", 443, true),
            ("@npm", "registry.npmjs.org", 443, true),
            ("@npm", "pypi.org", 443, false),
        ] {
            let parsed: HostRule = rule.parse().unwrap();
            assert_eq!(parsed.matches(&host.parse().unwrap(), port), matches, "{rule} and {host}:{port}");
        }
        PRESETS.iter().for_each(|(name, _)| drop(preset(name).unwrap()));
    }

    #[test]
    fn what_is_no_host_is_refused_with_the_right_form() {
        for text in
            ["", "https://example.com", "example.com/path", "a b", "ex*.com", "a..b", "a:0", "a:99999"]
        {
            assert!(text.parse::<HostRule>().unwrap_err().contains("write it like"), "{text}");
        }
        assert!("@nmp".parse::<HostRule>().unwrap_err().contains("@npm, @pypi"));
    }
}
