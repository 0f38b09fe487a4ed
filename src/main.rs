//! The `remuda` command: arguments, wiring and terminal output.

mod args;
mod client;
mod commands;
mod exit;
mod files;
mod git;
mod heap;
mod keys;
mod local;
mod output;
mod programs;
mod settings;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::exit::{Exit, Failure};

/// Enough for every connection and turn of a large fleet.
const OPEN_FILES: u64 = 65_536;

fn main() -> ExitCode {
    remuda_node_agent::shim::enter();
    heap::use_one_arena();
    let cli = args::Cli::parse();
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If this fails, the lower limit only means fewer connections and turns at once.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_FILES.min(hard)), hard);
    }
    let outcome = tokio::runtime::Runtime::new().map_err(Failure::failed).and_then(|runtime| {
        let outcome = runtime.block_on(commands::dispatch(cli));
        // A read of the terminal cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_timeout(Duration::from_millis(200));
        outcome
    });
    let exit: Exit = outcome.unwrap_or_else(|failure| {
        output::note(format_args!("error: {}", failure.message));
        failure.exit
    });
    ExitCode::from(exit as u8)
}
