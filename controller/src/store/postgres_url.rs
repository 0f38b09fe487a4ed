//! Reads a PostgreSQL URL as libpq does, except that `verify-ca` checks the name too.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use remuda_common::transport::tls;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

use super::StoreError;
use super::postgres::describe;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The parameters that the driver does not read, each with the variable that gives its default.
const TLS_PARAMETERS: [(&str, &str); 4] = [
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

pub(super) struct Target {
    /// One for each host of the URL, in its order, since `connect_timeout` is for each.
    pub hosts: Vec<Config>,
    pub tls: rustls::ClientConfig,
}

fn invalid(problem: impl std::fmt::Display) -> StoreError {
    StoreError::Unusable(format!("the database URL is not valid: {problem}"))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Target {
    pub(super) fn parse(url: &str) -> Result<Self, StoreError> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let defaults = TLS_PARAMETERS.iter().filter_map(|&(name, default)| Some((name, variable(default)?)));
        let mut tls_settings: BTreeMap<_, _> = defaults.collect();
        let mut others = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').filter(|(name, _)| TLS_PARAMETERS.iter().any(|(own, _)| own == name)) {
                Some((name, value)) => {
                    tls_settings.insert(name, percent_decode_str(value).decode_utf8_lossy().into_owned());
                }
                None => others.push(pair),
            }
        }
        let (mode, tls) = read_tls(&tls_settings)?;
        let configure = |base: String| {
            let url = format!("{base}?{}", others.join("&"));
            let mut config: Config = url.parse().map_err(|error| invalid(describe(&error)))?;
            config.ssl_mode(mode).application_name("remuda");
            if config.get_connect_timeout().is_none() {
                config.connect_timeout(CONNECT_TIMEOUT);
            }
            if let (None, Some(password)) = (config.get_password(), variable("PGPASSWORD")) {
                config.password(password);
            }
            Ok(config)
        };
        let hosts = one_for_each_host(base).into_iter().map(configure).collect::<Result<_, StoreError>>()?;
        Ok(Self { hosts, tls })
    }
}

/// `postgres://user@a,b/db` gives `postgres://user@a/db` and `postgres://user@b/db`.
fn one_for_each_host(url: &str) -> Vec<String> {
    let start = url.find('@').map(|at| at + 1).or(url.find("://").map(|at| at + 3)).unwrap_or(0);
    let (before, rest) = url.split_at(start);
    let (hosts, after) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    hosts.split(',').map(|host| format!("{before}{host}{after}")).collect()
}

fn read_tls(settings: &BTreeMap<&str, String>) -> Result<(SslMode, rustls::ClientConfig), StoreError> {
    let setting = |name| settings.get(name).map(String::as_str);
    let unusable = |error: tls::TlsError| StoreError::Unusable(error.to_string());
    let root = setting("sslrootcert");
    let (mode, is_verified) = match (setting("sslmode"), root) {
        (Some("disable"), Some("system")) => {
            return Err(invalid("`sslrootcert=system` needs TLS; remove `sslmode`"));
        }
        (Some("verify-ca" | "verify-full"), _) | (_, Some("system")) => (SslMode::Require, true),
        (Some("require"), _) => (SslMode::Require, root.is_some()),
        (None | Some("prefer" | "allow"), _) => (SslMode::Prefer, root.is_some()),
        (Some("disable"), _) => (SslMode::Disable, false),
        (Some(_), _) => {
            return Err(invalid(
                "`sslmode` must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    let builder = if is_verified {
        let roots = tls::roots(root.filter(|&root| root != "system").map(Path::new)).map_err(unusable)?;
        tls::client_builder().with_root_certificates(roots)
    } else {
        tls::unverified_builder()
    };
    let config = match (setting("sslcert").map(Path::new), setting("sslkey").map(Path::new)) {
        (None, None) => builder.with_no_client_auth(),
        (Some(certificate), Some(key)) => {
            let chain = tls::read_certificates(certificate).map_err(unusable)?;
            let identity = builder.with_client_auth_cert(chain, tls::read_key(key).map_err(unusable)?);
            identity.map_err(|cause| unusable(tls::TlsError::new(key, cause)))?
        }
        _ => return Err(invalid("`sslcert` and `sslkey` go together; give both")),
    };
    Ok((mode, config))
}
