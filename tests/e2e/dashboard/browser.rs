//! Headless Chromium, driven over WebDriver.

use serde_json::{Value, json};

use crate::support::{Process, Sandbox, tool, wait_for, wait_until};
use crate::web;

/// What WebDriver calls an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
const FLAGS: [&str; 10] = [
    "--headless",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    "--no-first-run",
    "--window-size=1280,1400",
];

pub(crate) const TAB: &str = "\u{e004}";
pub(crate) const ENTER: &str = "\u{e007}";

pub(crate) struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub(crate) fn start(sandbox: &Sandbox) -> Self {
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

    pub(crate) fn open(&self, url: &str) {
        self.send("/url", json!({"url": url})).unwrap();
    }

    /// Runs a function's body in the page, and awaits what it returns.
    pub(crate) fn script(&self, body: &str, arguments: Value) -> Value {
        self.send("/execute/sync", json!({"script": body, "args": arguments})).unwrap()
    }

    /// The text of each element that matches.
    pub(crate) fn texts(&self, selector: &str) -> Vec<String> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)";
        serde_json::from_value(self.script(script, json!([selector]))).unwrap()
    }

    /// The text of all the elements that match, a line each.
    pub(crate) fn text(&self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    #[track_caller]
    pub(crate) fn wait_until_gone(&self, selector: &str) {
        wait_until(&format!("{selector} to go"), || self.texts(selector).is_empty());
    }

    /// Waits until a JavaScript expression is true.
    #[track_caller]
    pub(crate) fn wait_until(&self, expression: &str) {
        wait_until(expression, || self.script(&format!("return Boolean({expression})"), json!([])) == true);
    }

    /// Whether the middle of the first element that matches is on the screen, with nothing in front of it.
    pub(crate) fn is_in_view(&self, selector: &str) -> bool {
        let script = "const element = document.querySelector(arguments[0]), box = element.getBoundingClientRect();
            return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))";
        self.script(script, json!([selector])) == true
    }

    #[track_caller]
    pub(crate) fn wait_for_text(&self, selector: &str, text: &str) {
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
    pub(crate) fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({}));
    }

    #[track_caller]
    pub(crate) fn fill(&self, selector: &str, text: &str) {
        self.act_on(selector, "clear", json!({}));
        self.act_on(selector, "value", json!({"text": text}));
    }

    /// Presses and releases a key, wherever the focus is.
    pub(crate) fn key(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.send("/actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]}))
            .unwrap();
    }

    /// Clicks whatever is at a point of the screen.
    pub(crate) fn click_at(&self, x: i64, y: i64) {
        let actions = json!([
            {"type": "pointerMove", "x": x, "y": y},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]);
        self.send("/actions", json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}))
            .unwrap();
    }

    pub(crate) fn back(&self) {
        self.send("/back", json!({})).unwrap();
    }

    /// Sends a command of the Chrome DevTools protocol.
    pub(crate) fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.send("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).unwrap()
    }

    /// `scheme` is `light` or `dark`.
    pub(crate) fn set_screen(&self, width: u32, height: u32, scheme: &str) {
        let size = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size);
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.devtools("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    /// Exceptions and policy violations. Refused calls are the page's to handle, and are left out.
    pub(crate) fn errors(&self) -> Vec<Value> {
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
