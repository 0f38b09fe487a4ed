//! What the tests share: a sandbox for each, processes that end with it, and waiting on conditions.

mod fleet;
mod hosts;
mod postgres;
mod process;
mod sandbox;
mod stub;
mod terminal;
mod tree;
mod user;
mod vendor;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub(crate) use self::fleet::{Fleet, locally_and_on_a_fleet, loopback_address};
pub(crate) use self::hosts::{CONTROLLER_HOST, Hosts};
pub(crate) use self::postgres::Postgres;
pub(crate) use self::process::{Outcome, Process, is_alive};
pub(crate) use self::sandbox::Sandbox;
pub(crate) use self::stub::{
    REAL_BINDINGS, beside_stub, beside_stub_as_ordinary_user, in_namespaces, model_requests,
};
pub(crate) use self::terminal::Terminal;
pub(crate) use self::tree::{Entry, Tree};
pub(crate) use self::user::as_ordinary_user;
pub(crate) use self::vendor::{Bill, VENDOR_KEY, Vendor};

pub(crate) const REMUDA: &str = env!("CARGO_BIN_EXE_remuda");
/// Long enough for two overloaded cores. Only a failing test ever waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);

/// Polls until `probe` gives something.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// A program from `REMUDA_TEST_TOOLS`, which `.ci/run` sets, or else from `PATH`.
#[track_caller]
pub(crate) fn tool(name: &str) -> PathBuf {
    find_program(name).unwrap_or_else(|| panic!("`{name}` is not on REMUDA_TEST_TOOLS or PATH"))
}

fn find_program(name: &str) -> Option<PathBuf> {
    let paths = ["REMUDA_TEST_TOOLS", "PATH"].map(|variable| std::env::var_os(variable).unwrap_or_default());
    let folders = paths.iter().flat_map(std::env::split_paths).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|path| path.is_absolute() && path.is_file())
}

/// One field of each step of a run's JSON, as text.
pub(crate) fn of_steps(run: &serde_json::Value, field: &str) -> Vec<String> {
    each(&run["steps"], field)
}

/// One field of each object in a JSON array, as text.
pub(crate) fn each(objects: &serde_json::Value, field: &str) -> Vec<String> {
    let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    objects.as_array().unwrap().iter().map(|object| text(&object[field])).collect()
}
