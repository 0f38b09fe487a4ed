//! Servers outside the cluster, at the one address where its pods can reach the test.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

/// The machine's address in the network that `with-cluster` makes.
const MACHINE: &str = "10.200.0.1";

/// Gives each connection a thread, and returns the `host:port`.
fn serve(handle: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind((MACHINE, 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
    address
}

/// Lets pods reach a server that listens on loopback.
pub(super) fn forward_to(address: String) -> String {
    fn copy(mut from: &TcpStream, mut to: &TcpStream) {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    }
    serve(move |client| {
        let server = TcpStream::connect(&address)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        thread::scope(|scope| {
            scope.spawn(|| copy(&client, &server));
            copy(&server, &client);
        });
        Ok(())
    })
}

/// An HTTP server that answers every request with 401, and passes on each `Authorization` header that it gets.
pub(super) fn ask_for_password() -> (String, Receiver<String>) {
    let (sender, receiver) = mpsc::channel();
    let address = serve(move |mut client| {
        let head = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        for line in head {
            if let Some(value) = line.strip_prefix("Authorization: ") {
                let _ = sender.send(value.to_owned());
            }
        }
        client.write_all(
            b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"test\"\r\n\
              Content-Length: 0\r\nConnection: close\r\n\r\n",
        )
    });
    (address, receiver)
}
