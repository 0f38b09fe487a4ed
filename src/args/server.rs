//! The flags of the two servers. Each has an environment twin.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;
use clap::{Args, ValueEnum};
use remuda_common::duration;

use super::key_value;

#[derive(Args)]
pub(crate) struct ControllerArgs {
    /// Where to serve gRPC
    #[arg(long, env = "REMUDA_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7420")]
    pub listen: SocketAddr,
    /// Where to serve the dashboard, metrics and probes
    #[arg(long, env = "REMUDA_HTTP", value_name = "ADDR")]
    pub http: Option<SocketAddr>,
    /// postgres://... or a SQLite file [default: remuda.db in the state directory]
    #[arg(long, env = "REMUDA_DATABASE", value_name = "URL", hide_env_values = true)]
    pub database: Option<String>,
    /// How long a node may be out of touch before its turns end
    #[arg(
        long,
        env = "REMUDA_LEASE",
        value_parser = duration::parse,
        value_name = "DURATION",
        default_value = "2m"
    )]
    pub lease: Duration,
    /// Plain HTTP/2 and no tokens; loopback addresses only
    #[arg(long, env = "REMUDA_INSECURE", value_parser = FalseyValueParser::new())]
    pub insecure: bool,
    /// The host at which others reach this controller [default: the address it listens on, or the host's name]
    #[arg(long, env = "REMUDA_ADVERTISE", value_name = "HOST")]
    pub advertise: Option<String>,
    /// A certificate chain, read again when it changes [default: one from the controller's own CA]
    #[arg(long, env = "REMUDA_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, env = "REMUDA_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// A further name for the certificate from the controller's own CA (repeatable)
    #[arg(long, env = "REMUDA_TLS_NAME", value_name = "NAME", value_delimiter = ',')]
    pub tls_name: Vec<String>,
    /// Require client certificates from this CA, as well as tokens
    #[arg(long, env = "REMUDA_CLIENT_CA", value_name = "FILE")]
    pub client_ca: Option<PathBuf>,
    /// Use this as the token named `admin`, rather than printing a new one
    #[arg(long, env = "REMUDA_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    pub admin_token: Option<String>,
    /// Use this as the token named `node`
    #[arg(long, env = "REMUDA_NODE_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    pub node_token: Option<String>,
    /// The format of the log on stderr
    #[arg(long, env = "REMUDA_LOG_FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// The node's name in the fleet [default: the host's name]
    #[arg(long, env = "REMUDA_NAME")]
    pub name: Option<String>,
    /// Attempts at once [default: 4]
    #[arg(long, env = "REMUDA_SLOTS", value_name = "N")]
    pub slots: Option<u32>,
    /// A label that runs and steps can ask for (repeatable)
    #[arg(long, env = "REMUDA_LABELS", value_parser = key_value, value_name = "K=V", value_delimiter = ',')]
    pub label: Vec<(String, String)>,
    /// A path to hide from turns, besides `hidden_paths` under [node] (repeatable)
    #[arg(long, env = "REMUDA_HIDDEN_PATHS", value_name = "PATH", value_delimiter = ',')]
    pub hidden_path: Vec<PathBuf>,
    /// The memory that a turn may use if its binding does not say, such as 4G
    #[arg(long, env = "REMUDA_MEMORY_LIMIT", value_name = "SIZE", value_parser = memory_limit)]
    pub memory_limit: Option<String>,
    /// Where to serve /healthz and /readyz
    #[arg(long, env = "REMUDA_HTTP", value_name = "ADDR")]
    pub http: Option<SocketAddr>,
    /// The format of the log on stderr
    #[arg(long, env = "REMUDA_LOG_FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
}

fn memory_limit(text: &str) -> Result<String, String> {
    remuda_common::limits::parse_memory_limit(text).map(|_| text.to_owned())
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl From<LogFormat> for remuda_common::telemetry::LogFormat {
    fn from(format: LogFormat) -> Self {
        match format {
            LogFormat::Text => Self::Text,
            LogFormat::Json => Self::Json,
        }
    }
}
