//! Reading a configuration file, with errors that name the line and the fix.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use toml::de::{DeTable, DeValue};

use super::Config;
use crate::binding::SHIPPED;
use crate::limits::{NAME_RULE, NODE_SLOTS, is_name};
use crate::text;

/// Who wrote a file, which decides what it may say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Operator,
    /// Anyone who can commit to the repository.
    Shared,
}

const OPERATOR_TABLES: [&str; 5] = ["budgets", "prices", "webhooks", "controller", "node"];
/// Listed, so that a key added to bindings later is the operator's until someone decides otherwise.
const SHARED_BINDING_KEYS: [&str; 15] = [
    "type",
    "model",
    "effort",
    "haiku_model",
    "sonnet_model",
    "opus_model",
    "low_effort",
    "medium_effort",
    "high_effort",
    "max_effort",
    "turn_timeout",
    "stall_timeout",
    "tool_timeout",
    "native_fanout",
    "allowed_tools",
];

#[derive(Debug)]
pub struct ConfigError {
    path: PathBuf,
    line: Option<usize>,
    problem: String,
}

impl ConfigError {
    /// What is wrong, without where.
    pub fn problem(&self) -> &str {
        &self.problem
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.path.display(), self.problem),
            None => write!(f, "{}: {}", self.path.display(), self.problem),
        }
    }
}

impl std::error::Error for ConfigError {}

/// What is wrong, and the dotted key that it is wrong at.
type Fault = (Vec<String>, String);

fn fault<T>(key: &[&str], problem: impl Into<String>) -> Result<T, Fault> {
    Err((key.iter().map(|&part| part.to_owned()).collect(), problem.into()))
}

impl Config {
    pub fn load(path: &Path, trust: Trust) -> Result<Self, ConfigError> {
        let error = |problem: String| ConfigError { path: path.to_owned(), line: None, problem };
        let bytes =
            fs::read(path).map_err(|cause| error(format!("cannot read the configuration: {cause}")))?;
        let text = text::decode(&bytes).map_err(|cause| error(cause.to_string()))?;
        Self::parse(&text, path, trust)
    }

    /// `path` is only for messages.
    pub fn parse(text: &str, path: &Path, trust: Trust) -> Result<Self, ConfigError> {
        let error = |offset: Option<usize>, problem| {
            let line =
                offset.map(|offset| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count());
            ConfigError { path: path.to_owned(), line, problem }
        };
        let unreadable =
            |cause: toml::de::Error| error(cause.span().map(|span| span.start), explain(cause.message()));
        let config: Self = toml::from_str(text).map_err(unreadable)?;
        let table = DeTable::parse(text).map_err(unreadable)?.into_inner();
        let allowed = if trust == Trust::Shared { config.check_shared(&table) } else { Ok(()) };
        match allowed.and_then(|()| config.check()) {
            Ok(()) => Ok(config),
            Err((key, problem)) => Err(error(offset_of(&table, &key), problem)),
        }
    }

    fn check(&self) -> Result<(), Fault> {
        if self.provider.is_some() && self.providers.is_some() {
            return fault(&["providers"], "`provider` and `providers` cannot both be set; keep one");
        }
        if self.providers.as_ref().is_some_and(|p| p.is_empty() || BTreeSet::from_iter(p).len() < p.len()) {
            return fault(&["providers"], "`providers` needs at least one binding, and none twice");
        }
        for (key, value) in [("attempts", self.attempts), ("jobs", self.jobs)] {
            if value == Some(0) {
                return fault(&[key], format!("`{key}` must be at least 1"));
            }
        }
        self.defaults().validate().or_else(|invalid| fault(&[invalid.key], invalid.to_string()))?;
        for (name, binding) in &self.bindings {
            let at = |key: &str, problem: String| {
                fault(&["bindings", name, key], format!("binding `{name}`: {problem}"))
            };
            if !is_name(name) || !binding.account.as_deref().is_none_or(is_name) {
                return at("account", format!("its name or account is not valid: {NAME_RULE}"));
            }
            if binding.max_concurrent == Some(0) {
                return at("max_concurrent", "`max_concurrent` must be at least 1".to_owned());
            }
            binding.settings().validate().or_else(|invalid| at(invalid.key, invalid.to_string()))?;
        }
        for (index, budget) in self.budgets.iter().enumerate() {
            if !budget.cap().is_set() {
                return fault(&["budgets", &index.to_string()], "a budget needs `usd`, `tokens` or both");
            }
        }
        for (index, webhook) in self.webhooks.iter().enumerate() {
            let url = webhook.url.parse::<http::Uri>().ok().filter(|url| url.host().is_some());
            if !url.is_some_and(|url| matches!(url.scheme_str(), Some("http" | "https"))) {
                return fault(
                    &["webhooks", &index.to_string(), "url"],
                    "`url` must be an http:// or https:// URL",
                );
            }
        }
        if self.node.slots.is_some_and(|slots| !(1..=NODE_SLOTS).contains(&slots)) {
            return fault(&["node", "slots"], format!("`slots` must be from 1 to {NODE_SLOTS}"));
        }
        Ok(())
    }

    fn check_shared(&self, table: &DeTable<'_>) -> Result<(), Fault> {
        let refusal =
            |key: &str| format!("`{key}` may be set only in the operator's own config.toml; move it there");
        if let Some(key) = OPERATOR_TABLES.into_iter().find(|key| child(table, key).is_some()) {
            return fault(&[key], refusal(key));
        }
        let bindings = child(table, "bindings").and_then(|(_, value)| value.as_table());
        for (name, binding) in &self.bindings {
            let kind = binding.kind.as_deref().unwrap_or(name);
            let shipped = SHIPPED.contains(&kind);
            if binding.kind.is_some() && !shipped {
                return fault(&["bindings", name, "type"], refusal(&format!("type = \"{kind}\"")));
            }
            let keys = bindings.and_then(|bindings| child(bindings, name)?.1.as_table());
            for key in keys.into_iter().flat_map(|keys| keys.keys()).map(|key| key.get_ref().as_ref()) {
                let names_shipped_binary =
                    key == "binary" && shipped && binding.binary.as_deref() == Some(kind);
                if !SHARED_BINDING_KEYS.contains(&key) && !names_shipped_binary {
                    return fault(&["bindings", name, key], refusal(key));
                }
            }
        }
        Ok(())
    }
}

fn child<'a, 'i>(table: &'a DeTable<'i>, name: &str) -> Option<(usize, &'a DeValue<'i>)> {
    table
        .iter()
        .find(|(key, _)| key.get_ref() == name)
        .map(|(key, value)| (key.span().start, value.get_ref()))
}

/// Where the longest part of `key` that exists is written.
fn offset_of(table: &DeTable<'_>, key: &[String]) -> Option<usize> {
    let (first, rest) = key.split_first()?;
    let mut found = child(table, first)?;
    for part in rest {
        let next = match found.1 {
            DeValue::Table(table) => child(table, part),
            DeValue::Array(items) => part
                .parse()
                .ok()
                .and_then(|i: usize| items.get(i))
                .map(|item| (item.span().start, item.get_ref())),
            _ => None,
        };
        let Some(next) = next else { break };
        found = next;
    }
    Some(found.0)
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a suggestion.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field")
        && let Some(key) = quoted.next()
        && let Some(nearest) = nearest(key, quoted)
    {
        return format!("unknown key `{key}`; the nearest known key is `{nearest}`");
    }
    message.replace('\n', "; ")
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .max_by(|a, b| strsim::jaro_winkler(&word, a).total_cmp(&strsim::jaro_winkler(&word, b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str, trust: Trust) -> String {
        Config::parse(text, Path::new("c.toml"), trust).unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_key_names_the_file_the_line_and_the_nearest_key() {
        assert_eq!(
            refusal("checks = []\n\n[bindings.claude]\nstal_timeout = \"5m\"\n", Trust::Operator),
            "c.toml:4: unknown key `stal_timeout`; the nearest known key is `stall_timeout`"
        );
    }

    #[test]
    fn rule_2_3_clocks_out_of_range_are_refused_at_their_line() {
        for value in ["0s", "-1m", "1h1s"] {
            let message =
                refusal(&format!("[bindings.claude]\nstall_timeout = \"{value}\""), Trust::Operator);
            assert!(message.starts_with("c.toml:2: "), "{message}");
        }
        assert!(
            Config::parse("stall_timeout = \"1h\"\nturn_timeout = \"24h\"", Path::new(""), Trust::Shared)
                .is_ok()
        );
    }

    #[test]
    fn rule_1_7_a_repository_cannot_name_a_binary_arguments_or_environment() {
        for line in [
            "binary = \"/tmp/x\"",
            "args = [\"--x\"]",
            "env = { A = \"b\" }",
            "pass_env = [\"A\"]",
            "type = \"plain-stdout\"",
            "max_concurrent = 99",
        ] {
            let text = format!("[bindings.claude]\n{line}");
            let message = refusal(&text, Trust::Shared);
            assert!(message.starts_with("c.toml:2: ") && message.contains("operator's own"), "{message}");
            assert!(Config::parse(&text, Path::new(""), Trust::Operator).is_ok());
        }
        assert!(refusal("[[budgets]]\nusd = 5", Trust::Shared).contains("`budgets` may be set only"));
        let alias = "[bindings.fast]\ntype = \"claude\"\nbinary = \"claude\"\nmodel = \"haiku\"";
        assert!(Config::parse(alias, Path::new(""), Trust::Shared).is_ok());
    }

    #[test]
    fn a_budget_with_no_limit_is_refused() {
        let text = "[[budgets]]\nusd = 5\n[[budgets]]\nprovider = \"claude\"\n";
        assert_eq!(refusal(text, Trust::Operator), "c.toml:3: a budget needs `usd`, `tokens` or both");
    }

    #[test]
    fn files_saved_by_windows_read_the_same() {
        let text = "providers = [\"claude\"]\r\n[workspace]\r\nsetup = [\"npm ci\"]\r\n";
        let utf16 = "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        let folder = tempfile::tempdir().unwrap();
        for bytes in [format!("\u{feff}{text}").into_bytes(), utf16] {
            let path = folder.path().join("config.toml");
            fs::write(&path, bytes).unwrap();
            assert_eq!(Config::load(&path, Trust::Operator).unwrap().workspace.setup, ["npm ci"]);
        }
    }
}
