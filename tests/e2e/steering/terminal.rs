//! What a person at a terminal is shown and asked.

use super::{ASK, claude, delivered, plan};
use crate::support::{Sandbox, Terminal};

#[test]
fn run_shows_the_current_action_and_asks_instead_of_exiting() {
    let sandbox = Sandbox::new();
    claude(
        &sandbox,
        &format!(
            "heard shorter && {{ echo short >text; reply 'It is short.'; }}
            heard 8080 && {{ echo long >text; reply 'It is long.'; }}
            call 'make the-thing'; hold; reply '{ASK} Which port?'"
        ),
    );
    plan(&sandbox, "1. Write [approval] [sign-off]");
    let mut terminal = Terminal::open(&sandbox, &["run", "plan.md", "--ask"]);
    terminal.expect("Start it?").enter("y");
    terminal.expect("Bash: make the-thing");
    sandbox.write("go", "");
    terminal.expect("Which port?").expect("Your answer").enter("8080");
    terminal.expect("It is long.").expect("Merge it?").enter("d");
    terminal.expect("+long").expect("Merge it?").enter("c");
    terminal.expect("What should the agent change?").enter("make it shorter");
    terminal.expect("It is short.").expect("Merge it?").enter("");
    assert_eq!(terminal.exit_code(), Some(3));

    let mut terminal = Terminal::open(&sandbox, &["watch", "last"]);
    terminal.expect("Merge it?");
    // The work changes while the prompt stands, so a yes is not for it.
    sandbox.run(&["tell", "last", "1", "shorter still"]).exits(0);
    sandbox.run(&["watch", "last"]).exits(3);
    terminal.enter("yes");
    terminal.expect("has moved on").expect("Merge it?").enter("yes");
    assert_eq!(terminal.exit_code(), Some(0));
    assert_eq!(delivered(&sandbox, "text"), "short");
}

#[test]
fn no_escape_sequence_of_an_agent_a_check_a_plan_or_a_configuration_reaches_the_terminal() {
    // A title change, a blink and a bell, and the one-character form of a sequence.
    const EVIL: &str = "\x1b]0;evil\x07\x1b[5m\u{9b}2J";
    let escaped = r"\u001b]0;evil\u0007\u001b[5m\u009b2J";
    let sandbox = Sandbox::new();
    sandbox.write("evil", &format!("{EVIL}seen\n"));
    claude(
        &sandbox,
        &format!(
            "call '{escaped}seen'; result '{escaped}' true; cp $SANDBOX/evil \"$(cat $SANDBOX/evil)\"; reply '{escaped}seen'"
        ),
    );
    sandbox.write("repo/.remuda.toml", &format!("checks = [\"cat $SANDBOX/evil; false # {escaped}\"]"));
    sandbox.write("repo/plan.md", &format!("# {EVIL}seen\n\n1. Try {EVIL}seen\n"));
    sandbox.write("bad.toml", &format!("\"{escaped}seen\" = 1"));
    let commands: [&[&str]; 9] = [
        &["plan", "check", "plan.md"],
        &["run", "plan.md", "--attempts", "1", "--accept-reading"],
        &["status"],
        &["status", "last"],
        &["report", "last"],
        &["logs", "last"],
        &["logs", "last", "--raw"],
        &["diff", "last"],
        &["status", "--config", "$SANDBOX/bad.toml"],
    ];
    for command in commands {
        let shown = Terminal::open(&sandbox, command).rest();
        let acts = ["\x1b]", "\x07", "\x1b[5m", "\u{9b}"].iter().any(|sequence| shown.contains(sequence));
        assert!(shown.contains("seen") && !acts, "{command:?}: {shown:?}");
    }
    assert!(!sandbox.run(&["report", "last"]).stdout.contains('\x1b'));
}
