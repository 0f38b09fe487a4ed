//! A plain HTTP client, and a server that keeps what it is sent.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::support::PATIENCE;

#[derive(Debug)]
pub(crate) struct Reply {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// `None` when nothing answers.
pub(crate) fn request(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Option<Reply> {
    let config = ureq::config::Config::builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(PATIENCE));
    let request = ureq::http::Request::builder().method(method).uri(url);
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let (head, mut body) = config.build().new_agent().run(request.body(body).unwrap()).ok()?.into_parts();
    Some(Reply { status: head.status.as_u16(), headers: head.headers, body: body.read_to_string().ok()? })
}

pub(crate) fn get(url: &str) -> Option<Reply> {
    request("GET", url, &[], "")
}

#[derive(Clone, Debug)]
pub(crate) struct Received {
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    pub body: String,
    /// `None` when it was left waiting.
    pub answered: Option<u16>,
}

impl Received {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// Serves until the tests end.
pub(crate) struct Server(Arc<Mutex<Vec<Received>>>);

impl Server {
    /// `answer` is given a request and those before it, and chooses a status or none.
    pub(crate) fn start(address: &str, answer: fn(&Received, &[Received]) -> Option<u16>) -> Self {
        let (listener, log) = (TcpListener::bind(address).unwrap(), Arc::<Mutex<Vec<Received>>>::default());
        let server = Self(log.clone());
        std::thread::spawn(move || {
            let mut waiting = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let Some(mut received) = read_request(&stream) else { continue };
                let mut log = log.lock().unwrap();
                received.answered = answer(&received, &log);
                match received.answered {
                    Some(status) => {
                        _ = write!(
                            stream,
                            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok"
                        )
                    }
                    None => waiting.push(stream),
                }
                log.push(received);
            }
        });
        server
    }

    pub(crate) fn received(&self) -> Vec<Received> {
        self.0.lock().unwrap().clone()
    }
}

fn read_request(stream: &TcpStream) -> Option<Received> {
    // A browser opens connections that it may never use.
    stream.set_read_timeout(Some(PATIENCE / 60)).ok()?;
    let mut reader = BufReader::new(stream);
    let head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let pair =
        |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: BTreeMap<_, _> = head.filter_map(pair).collect();
    let mut body = vec![0; headers.get("content-length").map_or(Some(0), |length| length.parse().ok())?];
    reader.read_exact(&mut body).ok()?;
    (!headers.is_empty()).then(|| Received {
        headers,
        body: String::from_utf8(body).unwrap(),
        answered: None,
    })
}
