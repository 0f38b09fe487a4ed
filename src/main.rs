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

use std::panic::resume_unwind;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::Parser;

use self::exit::{Exit, Failure};

/// What Linux gives a program's first thread. Windows gives 1 MiB, and an unoptimised `run` needs more than 2.
const STACK_BYTES: usize = 8 << 20;

fn main() -> ExitCode {
    remuda_node_agent::shim::enter();
    heap::use_one_arena();
    let command = thread::Builder::new().name("main".to_owned()).stack_size(STACK_BYTES).spawn(run);
    // With no thread to be had, the first one may do.
    command.map_or_else(|_| run(), |thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
}

fn run() -> ExitCode {
    let cli = args::Cli::parse();
    remuda_system::process::prepare();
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
