//! An agent for the tests beside it, which runs on every system. Its first argument says what it does.

use std::io::{self, Read};
use std::net::TcpStream;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

/// It ends by itself, in case a test fails.
const LIFETIME: Duration = Duration::from_mins(5);

fn main() -> io::Result<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let start = |role: &str, address: &str| Command::new(env::current_exe()?).args([role, address]).spawn();
    match arguments[..] {
        ["say", ref words @ ..] => println!("{}", words.join("|")),
        ["read", file] => print!("{}", fs::read_to_string(file)?),
        ["fail"] => return Ok(ExitCode::from(3)),
        ["hoard"] => {
            let _hoard = std::hint::black_box(vec![1_u8; 200 << 20]);
            thread::sleep(LIFETIME);
        }
        // It falls silent, with a grandchild whose own parent has gone.
        ["stall", address] => {
            start("orphan", address)?.wait()?;
            thread::sleep(LIFETIME);
        }
        ["orphan", address] => drop(start("hold", address)?),
        // The connection tells the test that this process lives, and lets the test end it.
        ["hold", address] => {
            let mut connection = TcpStream::connect(address)?;
            connection.set_read_timeout(Some(LIFETIME))?;
            let _ = connection.read(&mut [0])?;
            println!("let go");
        }
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    }
    Ok(ExitCode::SUCCESS)
}
