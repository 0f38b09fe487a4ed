//! Seeing what an agent is doing, and steering it.

mod access;
mod activity;
mod diffs;
mod guidance;
mod handling;
mod real_clis;
mod terminal;
mod trouble;

use serde_json::Value;

use crate::support::{Sandbox, wait_for};

pub(crate) const GIVE_UP: &str = "<<<RALPHEX:TASK_FAILED>>>";
pub(crate) const ASK: &str = "<<<RALPHEX:QUESTION>>>";

/// The start of a stand-in for Claude. It notes its prompt and its arguments under `turns/STEP-ATTEMPT`.
const CLAUDE: &str = r#"
[ -n "$REMUDA_STEP_ID" ] || { echo 2.1.358; exit; }
mkdir -p $SANDBOX/turns; prompt=$SANDBOX/turns/$REMUDA_STEP_ID-$REMUDA_ATTEMPT
cat >"$prompt"; echo "$*" >"$prompt.args"
frame() { printf '{"session_id":"session-1",%s}\n' "$1"; }
block() { frame '"type":"assistant","message":{"id":"m","model":"claude-sonnet-4-5","usage":{"output_tokens":1},"content":['"$1"']}'; }
say() { block '{"type":"text","text":"'"$1"'"}'; }
call() { block '{"type":"tool_use","id":"t","name":"Bash","input":{"command":"'"$1"'"}}'; }
result() { frame '"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"t","content":"'"$1"'","is_error":'"${2:-false}"'}]}'; }
reply() { say "$1"; frame '"type":"result","subtype":"success","is_error":false,"num_turns":1,"result":"'"$1"'"'; exit; }
heard() { grep -q "$1" "$prompt"; }
hold() { echo >>$SANDBOX/held; until [ -e $SANDBOX/go ]; do sleep 0.05; done; }
say Starting.
"#;

/// `body` is a script with the functions of [`CLAUDE`].
pub(crate) fn claude(sandbox: &Sandbox, body: &str) {
    sandbox.script("claude", &format!("{CLAUDE}{body}"));
}

/// The steps of a plain list get the ids 1, 2 and so on, as those of a list of tasks have.
pub(crate) fn plan(sandbox: &Sandbox, steps: &str) {
    let with_id = |(id, step)| format!("{step}\n   ```ralph-task\n   {{\"id\": \"{id}\"}}\n   ```\n");
    let is_plain = !steps.starts_with('#') && !steps.contains("```");
    let steps = if is_plain { (1..).zip(steps.lines()).map(with_id).collect() } else { steps.to_owned() };
    sandbox.write("repo/plan.md", &format!("# Plan\n\n{steps}\n"));
    sandbox.commit_all();
}

fn delivered(sandbox: &Sandbox, file: &str) -> String {
    sandbox.git(&["show", &format!("remuda/plan:{file}")])
}

/// The latest run, once `condition` holds of it.
#[track_caller]
fn once(sandbox: &Sandbox, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
    wait_for(what, || Some(sandbox.json(&["status", "last"])).filter(&condition))
}
