//! Sends spans over OTLP, by gRPC or by HTTP.

use std::env;
use std::error::Error;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use tokio::runtime::Handle;
use tonic::transport::ClientTlsConfig;

use crate::transport::{tls, web};

/// The specification's default.
const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 64 * 1024;

/// The variable for traces, or else the one for all signals.
fn setting(name: &str) -> Option<String> {
    let values = ["OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_"]
        .map(|prefix| env::var(format!("{prefix}{name}")));
    values.into_iter().flatten().find(|value| !value.is_empty())
}

/// With no protocol set, the specification means HTTP, and the first release meant gRPC. So both are tried, and
/// the first that the collector takes is kept.
#[derive(Debug)]
pub(super) struct Exporter {
    protocols: Vec<opentelemetry_otlp::SpanExporter>,
    taken: OnceLock<usize>,
    is_failing: AtomicBool,
}

impl Exporter {
    pub(super) fn from_env() -> Result<Self, Box<dyn Error>> {
        let roots = tls::roots(setting("CERTIFICATE").as_deref().map(Path::new))?;
        let builder = opentelemetry_otlp::SpanExporter::builder;
        let grpc = || {
            let tls = ClientTlsConfig::new().trust_anchors(roots.roots.clone());
            builder().with_tonic().with_protocol(Protocol::Grpc).with_tls_config(tls).build()
        };
        let http = || {
            let client = Client { client: web::client(roots.clone()), runtime: Handle::current() };
            builder().with_http().with_protocol(Protocol::HttpBinary).with_http_client(client).build()
        };
        let protocols = match setting("PROTOCOL").as_deref() {
            Some("grpc") => vec![grpc()?],
            Some("http/protobuf") => vec![http()?],
            // An endpoint with no scheme can only be for gRPC.
            None => [grpc()?].into_iter().chain(http().ok()).collect(),
            Some(other) => {
                return Err(format!(
                    "the OTLP protocol is set to {other:?}; use \"grpc\" or \"http/protobuf\""
                )
                .into());
            }
        };
        Ok(Self { protocols, taken: OnceLock::new(), is_failing: AtomicBool::new(false) })
    }

    async fn send(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        if let Some(&taken) = self.taken.get() {
            return self.protocols[taken].export(spans).await;
        }
        let mut outcome = Ok(());
        for (place, protocol) in self.protocols.iter().enumerate() {
            outcome = protocol.export(spans.clone()).await;
            if outcome.is_ok() {
                self.taken.get_or_init(|| place);
                break;
            }
        }
        outcome
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.send(spans).await;
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&outcome, was_failing) {
            tracing::warn!("traces are being lost, since the OTLP collector does not take them: {error}");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.protocols.iter_mut().for_each(|protocol| protocol.set_resource(resource));
    }
}

#[derive(Debug)]
struct Client {
    client: web::Client,
    /// Spans are exported from a thread that has no runtime of its own.
    runtime: Handle,
}

#[tonic::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let exchange = async move {
            let (head, body) = client.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, REPLY_BYTES).collect().await?;
            Ok(http::Response::from_parts(head, body.to_bytes()))
        };
        self.runtime.spawn(async { tokio::time::timeout(TIMEOUT, exchange).await? }).await?
    }
}
