//! Through the gateway, the bill comes close to the cap and never passes it.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{ASK_VENDOR, assert_equals_bill, attempts, charged, dollars, write_plan};
use crate::support::{Fleet, Sandbox, Vendor, beside_stub, each, wait_until};

/// Each call adds about 6 KB to the conversation.
const GROWING: &str = "[[loop: seq 1500]]";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    ControllerKilled,
    NodeKilled,
    NodeCutOff,
    ToolCallsVendor,
}

/// Carries a node's connections to its controller, until it is cut.
struct Wire {
    url: String,
    /// `None` while it is cut.
    connections: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Wire {
    fn to(controller: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let wire = Self { url, connections: Arc::new(Mutex::new(Some(Vec::new()))) };
        let connections = wire.connections.clone();
        thread::spawn(move || {
            for node in listener.incoming().flatten() {
                let Some(open) = &mut *connections.lock().unwrap() else { continue };
                let Ok(controller) = TcpStream::connect(&controller) else { continue };
                for (from, to) in [(&node, &controller), (&controller, &node)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
                }
                open.push(node);
            }
        });
        wire
    }

    fn cut(&self) {
        for connection in self.connections.lock().unwrap().take().unwrap() {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    fn mend(&self) {
        *self.connections.lock().unwrap() = Some(Vec::new());
    }
}

/// Runs eight endless turns on two nodes until the cap stops them, and gives the share of it that was charged.
/// That is the bill, except that a killed node's requests in flight are charged their reservations.
fn spend(cap: f64, seed: u32, fault: Fault) -> f64 {
    let vendor = Vendor::open(json!({ "seed": seed, "long_replies": 0.2, "lapse": 0.2, "latency": 0.2 }));
    let mut sandbox = vendor.sandbox("");
    sandbox.write("repo/.remuda.toml", "[bindings.claude]\nmodel = 'opus'\n");
    sandbox.configure(&format!("[[budgets]]\nusd = {cap}\nhard = true"));
    sandbox.script("ask", ASK_VENDOR);
    let endless_tool = "[[loop: for _ in 1 2 3 4 5 6 7 8; do $SANDBOX/bin/ask & done; wait; seq 1500]]";
    write_plan(&sandbox, 8, if fault == Fault::ToolCallsVendor { endless_tool } else { GROWING });

    let mut fleet = Fleet::start(&mut sandbox, &["--lease", "10s"]);
    let wire = Wire::to(fleet.address.clone());
    let node_b = ["--slots", "4", "--controller", &wire.url];
    fleet.add_node(&sandbox, "a", &["--slots", "4"]);
    fleet.add_node(&sandbox, "b", &node_b);
    let mut follower = sandbox.spawn(&["--json", "run", "plan.md", "--provider", "claude,codex"]);
    wait_until("a third of the cap", || vendor.bill_so_far().usd() > cap / 3.0);
    match fault {
        Fault::None | Fault::ToolCallsVendor => {}
        Fault::ControllerKilled => {
            fleet.controller.kill();
            wait_until("the nodes to end their turns", || {
                fleet.nodes.iter().all(|node| node.stderr().contains("the lease ran out"))
            });
            fleet.restart_controller(&sandbox);
        }
        Fault::NodeKilled => {
            fleet.nodes[1].kill();
            fleet.add_node(&sandbox, "b", &node_b);
        }
        Fault::NodeCutOff => {
            wire.cut();
            wait_until("the node to be lost", || {
                Fleet::state_of(&sandbox, "b").as_deref() == Some("offline")
            });
            wire.mend();
        }
    }
    follower.wait().exits(3);
    let run = wait_for_the_cap(&sandbox);

    let bill = vendor.bill();
    let (billed, charged) = (bill.usd(), charged(&sandbox));
    println!(
        "{fault:?}, seed {seed}: of ${cap}, {:.2}% billed and {:.2}% charged",
        100.0 * billed / cap,
        100.0 * charged / cap
    );
    assert!(billed <= charged + 1e-5 && charged <= cap + 1e-9, "{run:#}");
    if fault != Fault::NodeKilled {
        assert_equals_bill(charged, &bill, "at the cap");
    }
    for (field, value) in [("provider", "claude"), ("provider", "codex"), ("node", "a"), ("node", "b")] {
        assert!(each(&attempts(&run), field).iter().any(|seen| seen == value), "no turn had {field} {value}");
    }
    charged / cap
}

/// A run that pauses while a node is away goes on if that node's report gives money back.
fn wait_for_the_cap(sandbox: &Sandbox) -> Value {
    wait_until("both nodes to have reported", || {
        let nodes = &sandbox.json(&["nodes"])["nodes"];
        each(nodes, "state") == ["ready"; 2] && each(nodes, "running") == ["0"; 2]
    });
    sandbox.run(&["--json", "watch", "last"]).exits(3).json()
}

/// `REMUDA_TEST_CAP_ROUNDS` repeats it, each time with another seed.
fn always_reaches(share: f64, cap: f64, fault: Fault) {
    if beside_stub() {
        let rounds = std::env::var("REMUDA_TEST_CAP_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
        (0..rounds).for_each(|seed| assert!(spend(cap, seed, fault) >= share, "seed {seed}"));
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn eight_turns_reach_90_percent_of_five_dollars() {
    always_reaches(0.90, 5.0, Fault::None);
}

#[test]
#[ignore = "needs the real CLIs"]
fn eight_turns_reach_98_percent_of_fifty_dollars() {
    always_reaches(0.98, 50.0, Fault::None);
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_the_controller_killed() {
    always_reaches(0.90, 10.0, Fault::ControllerKilled);
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_a_node_killed() {
    always_reaches(0.90, 10.0, Fault::NodeKilled);
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_a_node_cut_off() {
    always_reaches(0.90, 10.0, Fault::NodeCutOff);
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_a_tool_calling_the_vendor_in_a_loop() {
    always_reaches(0.90, 10.0, Fault::ToolCallsVendor);
}

/// Runs a plan locally until `budget` stops it, and gives the share of that which was billed.
fn spend_locally(vendor: &Vendor, steps: usize, prompt: &str, budget: &str, more: &[&str]) -> f64 {
    let sandbox = vendor.sandbox("");
    write_plan(&sandbox, steps, prompt);
    let run =
        sandbox.run(&[&["--json", "run", "plan.md", "--budget", budget], more].concat()).exits(3).json();
    let bill = vendor.bill();
    assert_equals_bill(dollars(&run, "cost_usd"), &bill, prompt);
    let share = bill.usd() / budget.parse::<f64>().unwrap();
    println!("{prompt}: {:.1}% of ${budget} billed", 100.0 * share);
    assert!(share <= 1.0);
    share
}

#[test]
#[ignore = "needs the real CLIs"]
fn the_cap_holds_with_the_hour_cache_searches_and_every_cache_lapsing() {
    if !beside_stub() {
        return;
    }
    let hour = ["--env", "ENABLE_PROMPT_CACHING_1H=1"];
    assert!(spend_locally(&Vendor::open(json!({ "lapse": 0.3 })), 2, GROWING, "1.5", &hour) > 0.8);
    assert!(spend_locally(&Vendor::open(json!({ "lapse_after": 30 })), 4, GROWING, "1.5", &[]) > 0.8);
    let search = r#"[[loop-tool: WebSearch {"query":"news {n}"}]]"#;
    spend_locally(&Vendor::open(json!({})), 1, search, "1.5", &[]);
    let search = r#"[[loop-tool: google_web_search {"query":"news {n}"}]]"#;
    spend_locally(&Vendor::open(json!({})), 1, search, "0.5", &["--provider", "gemini"]);
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_small_cap_and_one_that_a_large_request_has_dented_are_still_used() {
    if !beside_stub() {
        return;
    }
    for (budget, least) in [("0.5", 0.75), ("0.25", 0.55), ("0.2", 0.45)] {
        assert!(spend_locally(&Vendor::open(json!({})), 1, "[[loop]]", budget, &[]) > least);
    }
    let vendor = Vendor::open(json!({}));
    let sandbox = vendor.sandbox("");
    // Under so small a budget a reply has at most 32,000 tokens, so the dearer tier makes it a large one.
    sandbox.script("ask", &ASK_VENDOR.replace("20000", r#"32000,\"speed\":\"fast\""#));
    sandbox.script("ask-at-length", "ask '[[output: 31500]]'");
    let prompt = "[[run: ask-at-length >/dev/null]] [[loop]] [[output: 3900]]";
    sandbox.run(&["step", prompt, "--budget", "5"]).exits(3);
    let bill = vendor.bill();
    assert!(
        dollars(&bill.requests[1], "usd_micros") > 1.2e6 && (4.75..=5.0).contains(&bill.usd()),
        "{bill:#?}"
    );
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_killed_run_is_charged_only_the_reservations_that_were_in_flight() {
    if !beside_stub() {
        return;
    }
    for is_in_flight in [false, true] {
        let vendor = Vendor::open(json!({}));
        let sandbox = vendor.sandbox("");
        let prompt = if is_in_flight {
            "[[run: echo >>$SANDBOX/ran]] [[hang]]"
        } else {
            "[[run: echo >>$SANDBOX/ran; sleep 600]]"
        };
        write_plan(&sandbox, 4, prompt);
        let mut run = sandbox.spawn(&["run", "plan.md", "--budget", "10"]);
        sandbox.wait_for_lines("ran", 4);
        wait_until("the requests", || vendor.bill_so_far().in_flight == if is_in_flight { 4 } else { 0 });
        run.kill();

        // Any command that starts the node has it report what the last one left.
        wait_until("the node's reports", || {
            sandbox.run(&["logs", "last", "1"]);
            each(&attempts(&sandbox.json(&["status", "last"])), "failure_category") == ["node_lost"; 4]
        });
        if is_in_flight {
            assert!((vendor.bill().usd() + 1.0..6.0).contains(&charged(&sandbox)), "{}", charged(&sandbox));
        } else {
            assert_equals_bill(charged(&sandbox), &vendor.bill(), "nothing in flight");
        }
    }
}

#[test]
#[ignore = "needs the real CLIs"]
fn a_request_that_is_held_is_no_stall() {
    if !beside_stub() {
        return;
    }
    let vendor = Vendor::open(json!({}));
    let mut sandbox = vendor.sandbox("");
    // Its request needs more than a turn starts with.
    sandbox.script("ask", ASK_VENDOR);
    sandbox.agent(
        "own",
        "echo >$SANDBOX/began; until [ -e $SANDBOX/go ]; do echo waiting; sleep 0.1; done; ask",
    );
    sandbox.configure("gateway = true\npass_env = ['ANTHROPIC_*']\nstall_timeout = '2s'");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    let mut run = sandbox.spawn(&["step", "go", "--provider", "own", "--budget", "5", "--attempts", "1"]);
    sandbox.wait_for_lines("began", 1);

    fleet.controller.signal(Signal::SIGSTOP);
    sandbox.write("go", "");
    // Only the passing of the stall timeout can show that it does not run.
    thread::sleep(Duration::from_secs(4));
    assert!(vendor.bill().requests.is_empty());
    fleet.controller.signal(Signal::SIGCONT);
    run.wait().exits(0);
}
