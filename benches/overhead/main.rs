//! What Remuda costs next to the bare programs that it runs. `docs/performance.md` has the method.
//!
//! `cargo bench` runs every part; `cargo bench -- steps git` runs some.

#![allow(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod api;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/e2e/dashboard/browser.rs"]
mod browser;
mod gateway;
mod git;
mod large;
mod output;
mod page;
mod sandbox;
mod scale;
mod soak;
mod steps;
mod streams;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/e2e/support/mod.rs"]
mod support;
mod usage;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/e2e/web.rs"]
mod web;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

const PARTS: [&str; 11] =
    ["steps", "postgres", "git", "large", "output", "gateway", "sandbox", "page", "streams", "scale", "soak"];

#[tokio::main]
async fn main() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most).unwrap();
    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    assert!(named.iter().all(|name| PARTS.contains(&name.as_str())), "the parts are {PARTS:?}");
    for part in PARTS.into_iter().filter(|part| named.is_empty() || named.iter().any(|name| name == part)) {
        println!("\n{part}");
        match part {
            "steps" => steps::measure(&[]).await,
            "postgres" => steps::measure(&["--database", &support::Postgres::start(&[]).url]).await,
            "git" => git::measure(),
            "large" => large::measure(),
            "streams" => streams::measure().await,
            "output" => output::measure(),
            "gateway" => gateway::measure(),
            "sandbox" => sandbox::measure().await,
            "page" => page::measure().await,
            "scale" => scale::measure().await,
            _ => soak::measure().await,
        }
    }
}

fn figure(name: &str, value: std::fmt::Arguments<'_>, target: &str) {
    println!("  {name:<34} {:<56} target: {target}", value.to_string());
}

fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) * percent / 100]
}
