//! What an open dashboard costs the controller, on a run of 10,000 steps.

use std::time::{Duration, Instant};

use crate::api::Client;
use crate::browser::Browser;
use crate::support::{Fleet, Sandbox, loopback_address};
use crate::{figure, percentile, usage};

const STEPS: usize = 10_000;
/// With and without the page by turns, since a shared machine's speed drifts.
const ROUNDS: usize = 3;
const WINDOW: Duration = Duration::from_secs(20);
/// Eight slots then end about 30 steps a second, and the run outlasts the measurement.
const PROVIDER: &str =
    "[bindings.nap]\ntype = 'plain-stdout'\nbinary = 'sh'\nargs = ['-c', 'sleep 0.25; echo ok']";

pub(crate) async fn measure() {
    let (mut sandbox, http) = (Sandbox::new(), loopback_address());
    sandbox.configure(PROVIDER);
    let mut fleet = Fleet::start(&mut sandbox, &["--http", &http]);
    fleet.add_node(&sandbox, "a", &["--slots", "8"]);
    let browser = Browser::start(&sandbox);
    let run = Client::of(&fleet).submit_plan("nap", "-", STEPS).await;
    let cpu = || usage::cpu(fleet.controller.id())[0];
    let percent_of_a_core = || {
        let (before, began) = (cpu(), Instant::now());
        std::thread::sleep(WINDOW);
        (cpu() - before) / began.elapsed().as_secs_f64() / 10.0
    };

    let (mut closed, mut opening, mut open) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        browser.open("about:blank");
        closed.push(percent_of_a_core());
        let before = cpu();
        browser.open(&format!("http://{http}/#/runs/{run}"));
        browser.wait_for_text(".heading .badge", "running");
        opening.push(cpu() - before);
        open.push(percent_of_a_core());
        assert_eq!(browser.text("#connection, .heading .badge"), "live\nrunning");
    }
    let [closed, opening, open] = [closed, opening, open].map(|samples| percentile(samples, 50));
    let added = open - closed;
    figure(
        "an open page, of a core",
        format_args!("{added:.1}%: {open:.1}% against {closed:.1}% without"),
        "2%",
    );
    figure("opening it, of the controller's CPU", format_args!("{opening:.0} ms"), "none");
}
