//! The gateway between a bare client and a vendor whose every byte the test writes.

use std::sync::Arc;

use jiff::Timestamp;
use remuda_common::failure::{Category, Cause};
use remuda_common::money::Usd;
use remuda_common::transport::tls;
use remuda_common::usage::Amount;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::*;
use crate::spend::Answer;
use crate::testing::PATIENCE;
use crate::vendor::MAX_BODY_BYTES;

const KEY: &str = "the-real-key";
const REQUEST: &str = r#"{"model":"claude-sonnet-5-6","max_tokens":100000,"messages":[]}"#;
const STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n";
/// It costs one cent.
const OPENING: &str =
    "data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":5000}}}\n\n";

/// The end of a stream whose output costs one cent.
fn ending(stop_reason: &str) -> String {
    let delta = json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": { "output_tokens": 1000 } });
    format!("data: {delta}\n\ndata: {{\"type\":\"message_stop\"}}\n\n")
}

fn cents(cents: u64) -> Usd {
    Usd::from_micros(cents * 10_000)
}

struct Rig {
    gateway: Gateway,
    link: AccountLink,
    vendor: TcpListener,
}

impl Rig {
    /// The controller gives no more than `allowance`, and the spool is never behind.
    async fn new(allowance: Option<Usd>) -> Self {
        Self::with(allowance, |vendor| (format!("http://{vendor}/base/v1"), Environment::default())).await
    }

    /// `set_up` is given the address that the test listens on, and gives the upstream and the turn's variables.
    async fn with(allowance: Option<Usd>, set_up: impl FnOnce(String) -> (String, Environment)) -> Self {
        let vendor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (upstream, environment) = set_up(vendor.local_addr().unwrap().to_string());
        let upstream = parse_upstream(&upstream, "").unwrap();
        let route = Route { vendor: "", upstream, key: KEY.to_owned(), url_variable: Some("BASE_URL") };
        let allowance = Cap { usd: allowance, tokens: None };
        let link = AccountLink::detached();
        let (mut demands, answers) = (link.demand.subscribe(), link.answer.clone());
        tokio::spawn(async move {
            while demands.changed().await.is_ok() {
                let revision = demands.borrow().revision;
                answers.send_replace(Some(Answer { revision, allowance, more_may_come: false }));
            }
        });
        let gateway = Gateway::open(vec![route], &environment, Tariff::default(), allowance, link.clone());
        Self { gateway: gateway.await.unwrap(), link, vendor }
    }

    /// Sends `head`, in which `TOKEN` stands for the turn's token, and then `body`.
    async fn call(&self, head: &str, body: &str) -> TcpStream {
        let GatewayAccess { token, urls, .. } = self.gateway.access();
        let mut client = TcpStream::connect(urls[0].url.trim_start_matches("http://")).await.unwrap();
        let length = if head.contains("content-length") {
            String::new()
        } else {
            format!("content-length: {}\r\n", body.len())
        };
        let request = format!(
            "{}\r\nhost: gateway\r\nconnection: close\r\n{length}\r\n{body}",
            head.replace("TOKEN", token)
        );
        client.write_all(request.as_bytes()).await.unwrap();
        client
    }

    async fn ask(&self) -> TcpStream {
        self.call("POST /v1/messages HTTP/1.1\r\nx-api-key: TOKEN", REQUEST).await
    }

    /// The next connection to the vendor, and the request on it.
    async fn next_request(&self) -> (TcpStream, String) {
        let (mut vendor, _) = timeout(PATIENCE, self.vendor.accept()).await.unwrap().unwrap();
        let request = read_request(&mut vendor).await;
        (vendor, request)
    }

    /// Answers the next request with `reply`, and gives that request.
    async fn reply(&self, reply: &str) -> String {
        let (mut vendor, request) = self.next_request().await;
        vendor.write_all(reply.as_bytes()).await.unwrap();
        request
    }

    /// Also checks that the vendor was sent nothing more.
    async fn close(self) -> Statement {
        let statement = self.gateway.close(PATIENCE).await;
        assert!(self.vendor.into_std().unwrap().accept().is_err(), "a further request was sent");
        statement
    }
}

async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        request.push(stream.read_u8().await.unwrap().into());
    }
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream.take(length.unwrap_or(0)).read_to_string(&mut request).await.unwrap();
    request
}

async fn response_on(mut client: TcpStream) -> String {
    let mut response = String::new();
    // A connection that is broken off may be reset.
    let _ = timeout(PATIENCE, client.read_to_string(&mut response)).await.unwrap();
    response
}

#[tokio::test]
async fn the_key_takes_the_tokens_place_wherever_that_was() {
    for (head, expected) in [
        ("POST /v1/messages?beta=true HTTP/1.1\r\nx-api-key: TOKEN", "x-api-key: the-real-key\r\n"),
        (
            "POST /messages?beta=true HTTP/1.1\r\nauthorization: Bearer TOKEN",
            "authorization: Bearer the-real-key\r\n",
        ),
        ("POST /v1/messages?beta=true&key=TOKEN HTTP/1.1", "?beta=true&key=the-real-key "),
    ] {
        let rig = Rig::new(None).await;
        let client = rig.call(head, REQUEST).await;
        let request = rig.reply(&[STREAM_HEAD, OPENING, &ending("end_turn")].concat()).await;

        assert!(
            request.starts_with("POST /base/v1/messages?beta=true") && request.ends_with(REQUEST),
            "{request}"
        );
        assert!(request.contains(expected) && !request.contains("remuda-turn"), "{request}");
        assert!(response_on(client).await.contains("message_stop"));
        assert_eq!(rig.close().await.usage.charge(), Amount { usd: cents(2), tokens: 6000 });
    }
}

#[tokio::test]
async fn what_is_refused_never_reaches_the_vendor() {
    let rig = Rig::new(Some(cents(500))).await;
    let too_long =
        format!("POST /v1/messages HTTP/1.1\r\nx-api-key: TOKEN\r\ncontent-length: {}", MAX_BODY_BYTES + 1);
    for (head, body, status) in [
        ("POST /v1/messages HTTP/1.1", REQUEST, 401),
        ("POST /v1/messages HTTP/1.1\r\nx-api-key: TOKENx", REQUEST, 401),
        ("POST /v1/messages/batches HTTP/1.1\r\nx-api-key: TOKEN", REQUEST, 404),
        (&too_long, "", 413),
        ("POST /v1/messages HTTP/1.1\r\nx-api-key: TOKEN", "not JSON", 400),
    ] {
        let response = response_on(rig.call(head, body).await).await;
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{head}: {response}");
    }
    let status = *rig.gateway.status().borrow();
    assert_eq!((status.failure, status.last_error.unwrap().cause()), (None, Some(Cause::UnboundedRequest)));
    assert_eq!(rig.close().await.usage.charge(), Amount::ZERO);
}

#[tokio::test]
async fn the_token_dies_with_the_turn() {
    let rig = Rig::new(None).await;
    let address = rig.gateway.access().urls[0].url.trim_start_matches("http://").to_owned();
    rig.close().await;
    timeout(PATIENCE, async { while TcpStream::connect(&address).await.is_ok() {} }).await.unwrap();
}

#[tokio::test]
async fn a_request_waits_until_its_reservation_is_in_the_spool() {
    let rig = Rig::new(Some(cents(500))).await;
    rig.link.spooled.send_replace(0);
    let _client = rig.ask().await;
    let mut demands = rig.link.demand.subscribe();
    timeout(PATIENCE, demands.wait_for(|demand| demand.in_flight.usd > cents(100))).await.unwrap().unwrap();
    assert_eq!(rig.close().await.usage.charge(), Amount::ZERO);
}

#[tokio::test]
async fn a_reply_is_read_to_its_end_after_the_client_and_the_turn_have_gone() {
    let rig = Rig::new(Some(cents(500))).await;
    let mut client = rig.ask().await;
    let (mut vendor, _) = rig.next_request().await;
    vendor.write_all([STREAM_HEAD, OPENING].concat().as_bytes()).await.unwrap();
    client.read_u8().await.unwrap();
    drop(client);

    let rest = ": padding\n".repeat(500_000) + &ending("end_turn");
    let finish = async move { vendor.write_all(rest.as_bytes()).await.unwrap() };
    let (statement, ()) = tokio::join!(rig.close(), finish);
    assert_eq!((statement.usage.charge().usd, statement.usage.estimate), (cents(2), Amount::ZERO));
}

#[tokio::test]
async fn a_reply_that_breaks_off_or_never_ends_is_charged_its_reservation() {
    for breaks_off in [true, false] {
        let rig = Rig::new(Some(cents(500))).await;
        let client = rig.ask().await;
        let (mut vendor, _) = rig.next_request().await;
        let reserved = rig.link.demand.borrow().in_flight;
        vendor.write_all([STREAM_HEAD, OPENING].concat().as_bytes()).await.unwrap();
        if breaks_off {
            drop(vendor);
            response_on(client).await;
            assert_eq!(rig.gateway.status().borrow().last_error.unwrap().cause(), Some(Cause::Network));
        }
        assert_eq!(rig.gateway.close(Duration::ZERO).await.usage.charge().usd, reserved.usd);
    }
}

#[tokio::test]
async fn an_answer_that_a_lowered_limit_cut_short_does_not_reach_the_client() {
    let rig = Rig::new(Some(cents(20))).await;
    let client = rig.ask().await;
    let request = rig.reply(&[STREAM_HEAD, OPENING, &ending("max_tokens")].concat()).await;
    let sent: Value = serde_json::from_str(request.rsplit("\r\n").next().unwrap()).unwrap();
    assert!((4_000..20_000).contains(&sent["max_tokens"].as_u64().unwrap()), "{sent}");

    assert!(!response_on(client).await.contains("stop"));
    assert!(response_on(rig.ask().await).await.starts_with("HTTP/1.1 400"));
    assert_eq!(rig.gateway.status().borrow().failure, Some(Category::SpendCap.into()));
    assert_eq!(rig.close().await.usage.charge().usd, cents(2));
}

#[tokio::test]
async fn a_vendors_error_costs_nothing_and_gives_its_cause_and_reset_time() {
    let error =
        |code: &str, message: &str| json!({ "error": { "code": code, "message": message } }).to_string();
    for (head, body, cause, wait) in [
        ("429 No\r\nretry-after: 90", error("", "Easy, tiger"), Cause::RateLimit, Some(90)),
        ("429 No", error("insufficient_quota", "No"), Cause::Quota, None),
        (
            "429 No",
            r#"{"error":{"message":"Please retry in 9s.","details":["RequestsPerDay"]}}"#.into(),
            Cause::Quota,
            None,
        ),
        ("400 No", error("", "prompt is too long"), Cause::ContextWindow, None),
        ("401 No", error("", &format!("{KEY} is wrong")), Cause::Authentication, None),
        ("529 No", "<html>".into(), Cause::ProviderService, None),
    ] {
        let rig = Rig::new(Some(cents(500))).await;
        let began = Timestamp::now();
        let client = rig.ask().await;
        rig.reply(&format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())).await;
        let response = response_on(client).await;
        assert!(
            response.starts_with(&format!("HTTP/1.1 {}", &head[..3])) && !response.contains(KEY),
            "{response}"
        );

        let failure = rig.gateway.status().borrow().last_error.unwrap();
        let statement = rig.close().await;
        assert_eq!((failure.cause(), statement.usage.charge()), (Some(cause), Amount::ZERO), "{body}");
        let waits_long_enough =
            failure.resets_at.map(|time| time.duration_since(began).as_secs() >= wait.unwrap());
        assert_eq!(waits_long_enough, wait.map(|_| true));
    }
}

#[tokio::test]
async fn the_vendor_is_reached_through_the_turns_proxy_and_with_its_certificates() {
    let certified = rcgen::generate_simple_self_signed(["vendor.invalid".to_owned()]).unwrap();
    let trusted = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&trusted, certified.cert.pem()).unwrap();
    let key = certified.signing_key.serialize_der().try_into().unwrap();
    let server =
        rustls::ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let server =
        server.unwrap().with_no_client_auth().with_single_cert(vec![certified.cert.der().clone()], key);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(server.unwrap()));

    for is_trusted in [true, false] {
        let rig = Rig::with(Some(cents(500)), |proxy| {
            let mut environment = Environment::default();
            environment.set("HTTPS_PROXY", format!("http://me:pw@{proxy}"));
            environment.extend(is_trusted.then_some(("NODE_EXTRA_CA_CERTS", trusted.path())));
            ("https://vendor.invalid".to_owned(), environment)
        })
        .await;
        let client = rig.ask().await;
        let (mut tunnel, connect) = rig.next_request().await;
        assert!(
            connect.starts_with("CONNECT vendor.invalid:443 ") && connect.contains("Basic bWU6cHc="),
            "{connect}"
        );
        tunnel.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let secured = acceptor.accept(tunnel).await;
        assert_eq!(secured.is_ok(), is_trusted);
        if let Ok(mut vendor) = secured {
            assert!(read_request(&mut vendor).await.contains(KEY));
            vendor.write_all([STREAM_HEAD, OPENING, &ending("end_turn")].concat().as_bytes()).await.unwrap();
            vendor.shutdown().await.unwrap();
        }
        assert_eq!(response_on(client).await.starts_with("HTTP/1.1 200"), is_trusted);
        assert_eq!(rig.close().await.usage.charge().usd, cents(if is_trusted { 2 } else { 0 }));
    }
}

#[tokio::test]
async fn a_turns_variables_lead_to_the_gateway_and_hold_no_key() {
    let rig = Rig::new(None).await;
    let mut environment = Environment::default();
    environment.extend([
        ("A_API_KEY", KEY),
        ("COPY", KEY),
        ("HEADERS", "api-key: the-real-key"),
        ("NO_PROXY", "corp"),
    ]);
    rig.gateway.redirect(&mut environment);
    let GatewayAccess { token, urls, .. } = rig.gateway.access();
    let values =
        ["A_API_KEY", "COPY", "HEADERS", "BASE_URL", "no_proxy"].map(|name| environment.get(name).unwrap());
    assert_eq!(values, [token, token, &format!("api-key: {token}"), &urls[0].url, "corp,127.0.0.1"]);
}

#[tokio::test]
async fn an_error_in_a_stream_is_free_only_if_the_model_had_not_begun_to_write() {
    let error = "data: {\"type\":\"error\",\"error\":{\"message\":\"Overloaded\"}}\n\n";
    for (output, is_estimated) in [("", false), ("data: {\"type\":\"content_block_start\"}\n\n", true)] {
        let rig = Rig::new(Some(cents(500))).await;
        let client = rig.ask().await;
        rig.reply(&[STREAM_HEAD, OPENING, output, error].concat()).await;
        response_on(client).await;
        assert_eq!(rig.gateway.status().borrow().last_error.unwrap().cause(), Some(Cause::ProviderService));
        assert_eq!(rig.close().await.usage.estimate.usd > cents(90), is_estimated);
    }
}

#[tokio::test]
async fn a_redirect_is_followed_only_within_the_upstream_and_no_error_gives_the_key_away() {
    let redirect = |to: &str| {
        format!(
            "HTTP/1.1 307 Moved\r\nconnection: close\r\nlocation: {to}\r\ncontent-length: {}\r\n\r\n{KEY}",
            KEY.len()
        )
    };
    let rig = Rig::new(None).await;
    let client = rig.call("GET /v1/models HTTP/1.1\r\nx-api-key: TOKEN\r\nx-other: id TOKEN", "").await;
    rig.reply(&redirect("/moved/models")).await;
    let request = rig.reply(&redirect("http://127.0.0.1:9/models")).await;
    assert!(
        request.starts_with("GET /moved/models ") && request.contains("x-other: id the-real-key"),
        "{request}"
    );

    let response = response_on(client).await;
    assert!(
        response.starts_with("HTTP/1.1 307") && !response.contains(KEY) && !response.contains("location")
    );
    rig.close().await;
}

#[tokio::test]
async fn plain_http_is_handed_to_the_proxy_without_a_tunnel() {
    let rig = Rig::with(None, |proxy| {
        let mut environment = Environment::default();
        environment.set("http_proxy", format!("me:pw@{proxy}"));
        ("http://vendor.invalid:4000".to_owned(), environment)
    })
    .await;
    let client = rig.ask().await;
    let request = rig.reply(&[STREAM_HEAD, OPENING, &ending("end_turn")].concat()).await;
    assert!(
        request.starts_with("POST http://vendor.invalid:4000/v1/messages ") && request.contains("bWU6cHc=")
    );
    assert!(response_on(client).await.contains("message_stop"));
}
