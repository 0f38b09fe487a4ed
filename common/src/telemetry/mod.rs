//! Logs on stderr, and traces over OTLP when the standard `OTEL_*` variables ask for them.

mod exporter;

use std::collections::HashMap;
use std::env;
use std::error::Error;
use std::io::{self, IsTerminal};
use std::time::Duration;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::{EnvFilter, FilterExt, Targets, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

/// How long an exit waits for the last spans, so that a dead collector cannot hold it up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);
/// The one span whose fields are logged, with each line inside it.
#[doc(hidden)]
pub const WORK_SPAN: &str = "attempt";
const HEADER: &str = "traceparent";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// Sends the last spans when dropped. Drop it while the runtime still runs.
pub struct Telemetry(Option<SdkTracerProvider>);

/// `level` is the filter to use when `REMUDA_LOG` is not set. Call it once, inside the runtime.
pub fn init(service: &'static str, level: &str, format: LogFormat) -> Telemetry {
    let filter = EnvFilter::try_from_env("REMUDA_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
    let logs = match format {
        LogFormat::Text => fmt::layer().with_writer(io::stderr).with_target(false).with_ansi(colour).boxed(),
        LogFormat::Json => {
            fmt::layer().with_writer(io::stderr).json().flatten_event(true).with_span_list(false).boxed()
        }
    };
    let provider = wants_traces().then(|| tracer_provider(service));
    let traces = provider.as_ref().and_then(|provider| provider.as_ref().ok()).map(|provider| {
        let ours = Targets::new().with_target("remuda", Level::INFO);
        tracing_opentelemetry::layer().with_tracer(provider.tracer("remuda")).with_filter(ours)
    });
    // With no collector, any other span then costs nothing.
    let is_logged = filter_fn(|metadata| metadata.is_event() || metadata.name() == WORK_SPAN);
    let logs = logs.with_filter(filter.and(is_logged));
    // A second call keeps the first subscriber, which is what a caller would want.
    let _ = tracing_subscriber::registry().with(logs).with(traces).try_init();
    Telemetry(
        provider.and_then(|provider| {
            provider.inspect_err(|error| tracing::warn!("traces are off: {error}")).ok()
        }),
    )
}

fn wants_traces() -> bool {
    let value = |name| env::var(name).unwrap_or_default().to_lowercase();
    let has_endpoint =
        !(value("OTEL_EXPORTER_OTLP_ENDPOINT") + &value("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")).is_empty();
    let exporter = value("OTEL_TRACES_EXPORTER");
    (has_endpoint || exporter == "otlp") && exporter != "none" && value("OTEL_SDK_DISABLED") != "true"
}

fn tracer_provider(service: &'static str) -> Result<SdkTracerProvider, Box<dyn Error>> {
    let exporter = exporter::Exporter::from_env()?;
    let mut resource = Resource::builder();
    if env::var_os("OTEL_SERVICE_NAME").is_none() {
        resource = resource.with_service_name(service);
    }
    Ok(SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build())
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(provider) = &self.0 {
            // Spans that a collector did not take in time are lost by design.
            let _ = provider.shutdown_with_timeout(FLUSH_TIMEOUT);
        }
    }
}

/// The W3C trace context of `span`, when it is being traced.
pub fn traceparent(span: &Span) -> Option<String> {
    let mut carrier = HashMap::new();
    if !span.is_disabled() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    }
    carrier.remove(HEADER)
}

/// Makes `span` a child of a span in another process. Call it before entering `span`.
pub fn set_parent(span: &Span, traceparent: &str) {
    if !span.is_disabled() && !traceparent.is_empty() {
        let carrier = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
        // This fails only when nothing is traced.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
}
