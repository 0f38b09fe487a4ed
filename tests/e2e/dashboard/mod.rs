//! The dashboard in a real browser, and the guards of its port.

mod browser;
mod finding;
mod local;
mod port;
mod screens;
mod spend;
mod states;
mod steering;
mod targets;

use serde_json::{Value, json};

use self::browser::Browser;
use crate::support::{Fleet, Sandbox, loopback_address};
use crate::web::{self, Reply};

const JSON: (&str, &str) = ("content-type", "application/json");
/// An agent's script that goes on until the test writes `go`.
const HOLD: &str = "echo >>$SANDBOX/held; until test -e $SANDBOX/go; do sleep 0.05; done; echo done";

fn call(http: &str, method: &str, headers: &[(&str, &str)], request: &Value) -> Reply {
    web::request("POST", &format!("http://{http}/api/{method}"), headers, &request.to_string()).unwrap()
}

fn token(sandbox: &Sandbox, name: &str, arguments: &[&str]) -> String {
    sandbox.json(&[&["token", "create", name], arguments].concat())["token"].as_str().unwrap().to_owned()
}

/// Starts a run, and gives its id.
fn start(sandbox: &Sandbox, arguments: &[&str]) -> String {
    sandbox.json(&[arguments, &["--detach"]].concat())["run_id"].as_str().unwrap().to_owned()
}

/// Starts a plan on the binding `agent`, with no repository.
fn submit(sandbox: &Sandbox, plan: &str, arguments: &[&str]) -> String {
    let file = format!("$SANDBOX/plan-{}.md", fastrand::u64(..));
    sandbox.write(&file["$SANDBOX/".len()..], plan);
    start(sandbox, &[&["run", &file, "--provider", "agent", "--repo", "none"], arguments].concat())
}

fn status(sandbox: &Sandbox, run: &str) -> Value {
    sandbox.run(&["--json", "status", run]).json()
}

/// A controller with its dashboard, and a browser. The test fails if the page throws anything.
struct Site {
    browser: Browser,
    fleet: Fleet,
    sandbox: Sandbox,
    http: String,
}

impl Site {
    /// With no tokens, and one node named `a`.
    fn start(prepare: impl FnOnce(&mut Sandbox)) -> Self {
        Self::launch(prepare, Fleet::start, &[]).with_node("a")
    }

    /// With tokens, and one node named `a`.
    fn start_secure(prepare: impl FnOnce(&mut Sandbox)) -> Self {
        Self::launch(prepare, Fleet::start_secure, &[]).with_node("a")
    }

    fn launch(
        prepare: impl FnOnce(&mut Sandbox),
        start: fn(&mut Sandbox, &[&str]) -> Fleet,
        flags: &[&str],
    ) -> Self {
        let (mut sandbox, http) = (Sandbox::new(), loopback_address());
        prepare(&mut sandbox);
        let fleet = start(&mut sandbox, &[&["--http", &http], flags].concat());
        Self { browser: Browser::start(&sandbox), fleet, sandbox, http }
    }

    fn with_node(mut self, name: &str) -> Self {
        self.fleet.add_node(&self.sandbox, name, &["--slots", "2"]);
        self
    }

    fn open(&self, page: &str) {
        self.browser.open(&format!("http://{}/#/{page}", self.http));
    }

    /// Signs in with a new token, which has its role for a name.
    fn sign_in(&self, role: &str, flags: &[&str]) {
        let secret = token(&self.sandbox, &format!("a-{role}"), &[&["--role", role], flags].concat());
        self.browser.script("sessionStorage.clear(); location.reload()", json!([]));
        self.browser.fill("#token", &secret);
        self.browser.click("form button");
        self.browser.wait_for_text(".caller", role);
    }

    fn events_of(&self, kind: &str) -> Vec<Value> {
        self.sandbox.events().into_iter().filter(|event| event["type"] == kind).collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.browser.errors(), [Value::Null; 0]);
        }
    }
}

/// The selector of the button whose name, with its target, starts with `name`.
fn button(name: &str) -> String {
    format!("button[aria-label^='{name}']:not([aria-disabled])")
}

impl Browser {
    #[track_caller]
    fn press(&self, name: &str) {
        self.click(&button(name));
    }

    /// Takes the action of the open dialog.
    #[track_caller]
    fn confirm(&self) {
        self.click("dialog button.primary");
        self.wait_until_gone("dialog");
    }

    /// The name of each button that acts.
    fn actions(&self) -> Vec<String> {
        self.texts("main button[data-call]")
    }
}
