//! A request through the gateway, against the same request sent straight to the same server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::{Fleet, Process, Sandbox};
use crate::{figure, percentile, usage};

const REQUEST_BYTES: usize = 200_000;
const REQUESTS: usize = 1000;
/// An agent runs a tool between two requests.
const PAUSE: Duration = Duration::from_millis(10);
const REPLY_MEGABYTES: [usize; 3] = [1, 30, 1000];
const OPENING: &str =
    "data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":50000}}}\n\n";
const DELTA: &str = "event: content_block_delta\ndata: {\"type\":\"content_block_delta\",\"index\":0,\
    \"delta\":{\"type\":\"text_delta\",\"text\":\"a few words \"}}\n\n";
const ENDING: &str = "data: {\"type\":\"message_delta\",\"delta\":{\"stop_reason\":\"end_turn\"},\
    \"usage\":{\"output_tokens\":100}}\n\ndata: {\"type\":\"message_stop\"}\n\n";

/// Reads the head of a message, and gives the numbers in two of its headers. `None` at the end of the stream.
fn read_head(stream: &mut impl BufRead, names: [&str; 2]) -> Option<[usize; 2]> {
    let mut values = [0; 2];
    loop {
        let mut line = String::new();
        if stream.read_line(&mut line).ok()? == 0 {
            return None;
        }
        let Some((name, value)) = line.trim().split_once(' ') else { return Some(values) };
        if let Some(place) = names.iter().position(|wanted| *wanted == name) {
            values[place] = value.parse().unwrap();
        }
    }
}

/// A vendor that answers at once, with as many megabytes as the request's header asks for.
fn serve(connection: &TcpStream) {
    connection.set_nodelay(true).unwrap();
    let (mut requests, mut replies) = (BufReader::new(connection), connection);
    let chunk = |text: &str| format!("{:x}\r\n{text}\r\n", text.len());
    let filler = chunk(&DELTA.repeat(50_000 / DELTA.len()));
    while let Some([length, megabytes]) = read_head(&mut requests, ["content-length:", "megabytes:"]) {
        requests.read_exact(&mut vec![0; length]).unwrap();
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
        replies.write_all((head.to_owned() + &chunk(OPENING)).as_bytes()).unwrap();
        (0..20 * megabytes).for_each(|_| replies.write_all(filler.as_bytes()).unwrap());
        replies.write_all((chunk(ENDING) + &chunk("")).as_bytes()).unwrap();
    }
}

/// A conversation of tool calls whose results are source code.
fn request_body() -> String {
    let code = "    let total = items.iter().map(|item| item.price(\"net\")).sum::<u64>();\n".repeat(25);
    let call = json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": "t", "name": "Read", "input": { "path": "a.rs" } }] });
    let result = json!({ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "t", "content": code }] });
    let pair = [call, result];
    let messages: Vec<_> =
        pair.iter().cycle().take(2 * REQUEST_BYTES.div_ceil(json!(pair).to_string().len())).collect();
    json!({ "model": "claude-sonnet-5-6", "max_tokens": 128_000, "stream": true, "messages": messages })
        .to_string()
}

struct Client {
    connection: BufReader<TcpStream>,
    token: String,
    body: String,
}

impl Client {
    fn new(address: &str, token: &str) -> Self {
        let connection = TcpStream::connect(address.trim_start_matches("http://")).unwrap();
        connection.set_nodelay(true).unwrap();
        Self { connection: BufReader::new(connection), token: token.to_owned(), body: request_body() }
    }

    /// Gives the milliseconds to the first byte of the reply's body. `on_chunk` is called for each chunk of it.
    fn ask(&mut self, megabytes: usize, mut on_chunk: impl FnMut()) -> f64 {
        let Self { connection, token, body } = self;
        let request = format!(
            "POST /v1/messages HTTP/1.1\r\nhost: h\r\nx-api-key: {token}\r\nmegabytes: {megabytes}\r\n\
             content-length: {}\r\n\r\n{body}",
            body.len()
        );
        thread::sleep(PAUSE);
        let began = Instant::now();
        connection.get_mut().write_all(request.as_bytes()).unwrap();
        read_head(connection, ["", ""]).unwrap();
        connection.fill_buf().unwrap();
        let first_byte = began.elapsed();
        loop {
            let mut line = String::new();
            connection.read_line(&mut line).unwrap();
            let length = usize::from_str_radix(line.trim(), 16).unwrap();
            connection.read_exact(&mut vec![0; length + 2]).unwrap();
            on_chunk();
            if length == 0 {
                return first_byte.as_secs_f64() * 1e3;
            }
        }
    }
}

/// Starts a turn that only says where its gateway is.
fn start_turn(sandbox: &Sandbox, arguments: &[&str]) -> (Process, Client) {
    sandbox.write("gateway", "");
    let turn = sandbox.spawn(&[&["step", "go", "--provider", "idle"], arguments].concat());
    let lines = sandbox.wait_for_lines("gateway", 2);
    (turn, Client::new(&lines[0], &lines[1]))
}

pub(crate) fn measure() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let vendor = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|connection| drop(thread::spawn(move || serve(&connection))))
    });
    let mut sandbox = Sandbox::new();
    sandbox.agent("idle", r#"printf '%s\n' "$1" "$2" >$SANDBOX/gateway; sleep 600"#);
    sandbox.configure(&format!(
        "args = ['{{gateway_url}}', '{{gateway_token}}']\nenv.OWN_API_KEY = 'key'\nupstream = 'http://{vendor}'\nstall_timeout = '10m'"
    ));
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "3"]);

    let mut direct = Client::new(&vendor, "key");
    for (name, arguments) in
        [("first byte, no cap", &[][..]), ("first byte, under a cap", &["--budget", "1000"])]
    {
        let (_turn, mut gated) = start_turn(&sandbox, arguments);
        let (bare, through): (Vec<_>, Vec<_>) =
            (0..REQUESTS).map(|_| (direct.ask(0, || {}), gated.ask(0, || {}))).unzip();
        let [floor, median, slow] =
            [percentile(bare, 50), percentile(through.clone(), 50), percentile(through, 99)];
        let added = median - floor;
        figure(
            name,
            format_args!("{median:.2} ms (99th {slow:.2}), direct {floor:.2}: adds {added:.2} ms"),
            "2 ms",
        );
    }

    let (_turn, mut gated) = start_turn(&sandbox, &["--budget", "1000"]);
    for megabytes in REPLY_MEGABYTES {
        let mut peak = 0.0_f64;
        let mut sampled = Instant::now() - PAUSE;
        gated.ask(megabytes, || {
            if sampled.elapsed() >= PAUSE {
                peak = peak.max(usage::anonymous(fleet.nodes[0].id()));
                sampled = Instant::now();
            }
        });
        figure(
            &format!("node's heap, a reply of {megabytes} MB"),
            format_args!("{peak:.1} MiB at most"),
            "flat",
        );
    }
}
