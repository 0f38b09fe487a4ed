//! Reading a configuration file, with errors that name the line and the fix.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use toml::de::{DeTable, DeValue};

use super::rules::{Fault, is_written};
use super::{Config, Trust};
use crate::prices::{self, PriceList};
use crate::text;

const FILE_BYTES: u64 = 8 << 20;

/// Why a file cannot be used, and where in it.
#[derive(Debug)]
pub struct ConfigError {
    path: PathBuf,
    line: Option<usize>,
    problem: String,
}

impl ConfigError {
    /// What is wrong, without the file and the line.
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

impl Config {
    pub fn load(path: &Path, trust: Trust) -> Result<Self, ConfigError> {
        let error = |problem: String| ConfigError { path: path.to_owned(), line: None, problem };
        // A repository's file may be a link to a device, or to a pipe that nobody writes to.
        if trust == Trust::Shared && fs::metadata(path).is_ok_and(|about| !about.is_file()) {
            return Err(error("the configuration is not a regular file; replace it with one".to_owned()));
        }
        let mut bytes = Vec::new();
        let read = fs::File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|cause| error(format!("cannot read the configuration: {cause}")))? as u64 > FILE_BYTES
        {
            return Err(error(
                "the configuration is over 8 MiB; check that this is the right file".to_owned(),
            ));
        }
        let text = text::decode(&bytes).map_err(|cause| error(cause.to_string()))?;
        Ok(Self { source: Some(path.to_owned()), ..Self::parse(&text, path, trust)? })
    }

    /// `path` is for messages, and says where a relative `price_table` starts from.
    pub fn parse(text: &str, path: &Path, trust: Trust) -> Result<Self, ConfigError> {
        let error = |offset: Option<usize>, problem| {
            let line =
                offset.map(|offset| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count());
            ConfigError { path: path.to_owned(), line, problem }
        };
        let unreadable =
            |cause: toml::de::Error| error(cause.span().map(|span| span.start), explain(cause.message()));
        let mut config: Self = toml::from_str(text).map_err(unreadable)?;
        let table = DeTable::parse(text).map_err(unreadable)?.into_inner();
        let broken = |Fault { key, problem }| error(offset_of(&table, &key), problem);
        if trust == Trust::Shared {
            config.check_shared(&table).map_err(broken)?;
        }
        config.check().map_err(broken)?;
        if let Some(file) = &config.price_table {
            let file = path.parent().unwrap_or(path).join(file);
            let unusable = |problem| Fault {
                key: vec!["price_table".to_owned()],
                problem: format!("cannot use the price table {}: {problem}", file.display()),
            };
            config.table_rates = read_price_table(&file).map_err(unusable).map_err(broken)?.into();
        }
        // `setup = []` says that there is no set-up, which differs from saying nothing.
        if config.workspace.setup.is_empty() && is_written(&table, "workspace", "setup") {
            config.workspace.detect.get_or_insert(false);
        }
        config.node.declines_transcripts =
            !config.node.transcripts && is_written(&table, "node", "transcripts");
        Ok(config)
    }
}

fn read_price_table(file: &Path) -> Result<PriceList, String> {
    let bytes =
        fs::read(file).map_err(|cause| format!("{cause}; download it there, or correct `price_table`"))?;
    let text = text::decode(&bytes).map_err(|cause| cause.to_string())?;
    Ok(prices::read_table(&text)?.into_iter().collect())
}

/// Where the key `name` is written, and its value.
fn child<'a, 'i>(table: &'a DeTable<'i>, name: &str) -> Option<(usize, &'a DeValue<'i>)> {
    table
        .iter()
        .find(|(key, _)| key.get_ref() == name)
        .map(|(key, value)| (key.span().start, value.get_ref()))
}

/// Where the longest part of `key` that exists is written.
fn offset_of(table: &DeTable<'_>, key: &[String]) -> Option<usize> {
    let (first, rest) = key.split_first()?;
    let (mut offset, mut value) = child(table, first)?;
    for part in rest {
        let next = match value {
            DeValue::Table(table) => child(table, part),
            DeValue::Array(items) => {
                let item = part.parse().ok().and_then(|index: usize| items.get(index));
                item.map(|item| (item.span().start, item.get_ref()))
            }
            _ => None,
        };
        let Some(next) = next else { break };
        (offset, value) = next;
    }
    Some(offset)
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a suggestion.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field")
        && let Some(key) = quoted.next()
        && let Some(nearest) = text::nearest(key, quoted)
    {
        return format!("unknown key `{key}`; the nearest known key is `{nearest}`");
    }
    message.replace('\n', "; ")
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
    fn clocks_out_of_range_are_refused_at_their_line() {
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
    fn a_repository_cannot_name_a_binary_arguments_or_environment() {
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
