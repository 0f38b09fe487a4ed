//! Saying how a plan was read, and stopping when that is in doubt.

use super::{KIRO, run_arguments, sandbox_with};
use crate::support::{each, of_steps};

const DOUBTFUL: &str =
    "# Kiln\n\n## Changes\n\n### 1. Probe\n\nx\n\n### 2. Horn\n\ny\n\n### The \x1b[31mlamp\n\nz\n";

#[test]
fn plan_check_says_how_the_file_was_read_and_shows_what_is_optional() {
    let sandbox = sandbox_with("tasks.md", KIRO);
    let shown = sandbox.run(&["plan", "check", "tasks.md"]).exits(0);
    shown.says("read as kiro").says("Paint the pots [optional] [skipped]").says("skipped: 2.2 Sing to them");

    let plan = sandbox.json(&["plan", "check", "tasks.md"]);
    assert_eq!((&plan["format"], &plan["read_as"]), (&"tasks".into(), &"kiro".into()));
    assert_eq!(of_steps(&plan, "skipped"), ["false", "false", "false", "true", "false"]);
    sandbox.run(&["plan", "check", "tasks.md", "--format", "kero"]).exits(2).says("use one of");
}

#[test]
fn a_doubtful_reading_is_shown_and_nothing_starts_until_it_is_accepted() {
    let sandbox = sandbox_with("plan.md", DOUBTFUL);
    assert_eq!(each(&sandbox.json(&["plan", "check", "plan.md"])["doubts"], "line"), ["13"]);

    let stopped = sandbox.run(&run_arguments("plan.md", &[])).exits(2);
    let stopped = stopped.says("2  Horn").says("plan.md:13: ").says("--format").says("--accept-reading");
    assert!(!stopped.stderr.contains('\x1b'));
    assert!(sandbox.events().iter().all(|event| !event.to_string().contains("agent.invoked")));

    sandbox.run(&run_arguments("plan.md", &["--accept-reading"])).exits(0).says("reads like work");
    sandbox.run(&run_arguments("plan.md", &["--format", "prose"])).exits(0).says("already done");
    assert_eq!(sandbox.lines("ran"), ["1", "2"]);
}
