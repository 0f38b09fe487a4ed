//! Headless Chromium, driven over WebDriver.

use serde_json::{Value, json};

use crate::support::{Process, Sandbox, tool, wait_for, wait_until};
use crate::web;

/// What WebDriver calls an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
const FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    "--no-first-run",
    "--window-size=1280,1400",
];

pub(super) struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub(super) fn start(sandbox: &Sandbox) -> Self {
        // Debian's `chromium` is a script that needs the usual programs.
        let driver = Process::spawn(
            sandbox.command(tool("chromedriver")).arg("--port=0").env("PATH", "/usr/bin:/bin"),
        );
        let port: u16 = wait_for("chromedriver", || {
            driver.stdout().split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        });
        // Chromium will not start as root with its own sandbox on.
        let flags: Vec<_> =
            FLAGS.into_iter().chain(nix::unistd::geteuid().is_root().then_some("--no-sandbox")).collect();
        let wanted = json!({
            "goog:chromeOptions": {"binary": tool("chromium"), "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        });
        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let started = browser.send("", json!({"capabilities": {"alwaysMatch": wanted}})).unwrap();
        browser.session = format!("{}/{}", browser.session, started["sessionId"].as_str().unwrap());
        browser
    }

    fn send(&self, path: &str, body: Value) -> Result<Value, String> {
        let reply = web::request("POST", &format!("{}{path}", self.session), &[], &body.to_string()).unwrap();
        if reply.status == 200 { Ok(reply.json()["value"].take()) } else { Err(reply.body) }
    }

    pub(super) fn open(&self, url: &str) {
        self.send("/url", json!({"url": url})).unwrap();
    }

    /// Runs a function's body in the page, and awaits what it returns.
    pub(super) fn script(&self, body: &str, arguments: Value) -> Value {
        self.send("/execute/sync", json!({"script": body, "args": arguments})).unwrap()
    }

    /// The text of each element that matches.
    pub(super) fn texts(&self, selector: &str) -> Vec<String> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)";
        serde_json::from_value(self.script(script, json!([selector]))).unwrap()
    }

    #[track_caller]
    pub(super) fn wait_for_text(&self, selector: &str, text: &str) {
        wait_until(&format!("{text:?} in {selector}"), || {
            self.texts(selector).iter().any(|own| own.contains(text))
        });
    }

    /// Waits until the element is there and takes the command.
    #[track_caller]
    fn act_on(&self, selector: &str, command: &str, body: Value) {
        wait_for(&format!("{selector} to take a {command}"), || {
            let element = self.send("/element", json!({"using": "css selector", "value": selector})).ok()?;
            self.send(&format!("/element/{}/{command}", element[ELEMENT].as_str()?), body.clone()).ok()
        });
    }

    #[track_caller]
    pub(super) fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({}));
    }

    #[track_caller]
    pub(super) fn fill(&self, selector: &str, text: &str) {
        self.act_on(selector, "clear", json!({}));
        self.act_on(selector, "value", json!({"text": text}));
    }

    pub(super) fn confirm(&self) {
        wait_for("a question", || self.send("/alert/accept", json!({})).ok());
    }

    /// Exceptions and policy violations. Refused calls are the page's to handle, and are left out.
    pub(super) fn errors(&self) -> Vec<Value> {
        let log: Vec<Value> =
            serde_json::from_value(self.send("/se/log", json!({"type": "browser"})).unwrap()).unwrap();
        log.into_iter().filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network").collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let page =
                self.send("/execute/sync", json!({"script": "return document.body.innerText", "args": []}));
            eprintln!("--- the page\n{page:?}");
        }
        web::request("DELETE", &self.session, &[], "");
    }
}
