//! Bindings, requests and results.

use std::sync::Arc;

use remuda_common::binding::Metering;
use remuda_common::failure::Category::{ProviderRejected, ProviderRuntime};
use remuda_common::failure::Cause;
use remuda_common::money::Usd;
use remuda_common::signal::Signal;

use super::DONE;
use crate::provider::{Health, Providers, diagnose};
use crate::testing::{Rig, example, providers};
use crate::turn::{Control, Session, TurnRequest};

const SCHEMA: &str = r#"{"type":"object","required":["ok"]}"#;

fn session(id: &str, required: bool) -> Option<Session> {
    Some(Session { id: id.into(), required })
}

#[tokio::test]
async fn rules_1_1_to_1_3_a_request_reaches_the_cli_and_a_failure_keeps_its_usage() {
    let result = DONE.replace('}', r#","session_id":"s1","usage":{"input_tokens":5},"total_cost_usd":0.25}"#);
    let rig = Rig::script(
        "claude",
        &format!(r#"echo "$* $(cat)" >seen; echo '{result}'; exit $REMUDA_ATTEMPT"#),
        "",
    );
    let report = rig
        .run(|request| {
            request.model = Some("opus".into());
            request.effort = Some("high".into());
            request.allowed_tools = vec!["Read".into(), "Bash(git:*)".into()];
        })
        .await;
    assert!(
        rig.read("seen").ends_with(
            "--allowed-tools Read,Bash(git:*) --tools Read,Bash --model opus --effort high Do it.\n"
        )
    );
    assert_eq!((report.output(), report.session_id.as_deref()), ("done", Some("s1")));
    let failed = rig.run(|request| request.identity.attempt = 1).await;
    assert!(failed.result.is_err() && failed.session_id.is_some());
    for usage in [report.usage, failed.usage] {
        assert_eq!((usage.tokens().input, usage.charge().usd), (5, Usd::from_micros(250_000)));
    }
}

#[test]
fn offers_say_what_each_binding_can_do() {
    let kinds = ["claude", "codex", "opencode"];
    let tables: String = kinds.map(|kind| format!("{kind}.binary = '/bin/true'\n")).concat();
    let more = "pi.model = 'x'\nshell = {}\nmine = { type = 'plain-stdout', binary = 'cat', args = ['{session_id}'] }";
    let offers = providers(&(tables + more), &[("PATH", "/bin")]).unwrap().offers();
    let found: Vec<_> = offers
        .iter()
        .map(|offer| (offer.name.as_str(), offer.resumes, offer.fans_out, offer.metering))
        .collect();
    let expected = [
        ("claude", true, true, Metering::Tokens),
        ("codex", true, false, Metering::Tokens),
        ("mine", true, false, Metering::None),
        ("opencode", true, true, Metering::TokensAndCost),
        ("shell", false, false, Metering::Flat(Usd::ZERO)),
    ];
    assert!(expected.iter().all(|offer| found.contains(offer)), "{found:?}");
    // Nothing is installed on this PATH, and `shell` is off.
    assert_eq!(providers("pi.model = 'x'", &[("PATH", "/no/such")]).unwrap().offers(), []);
}

#[tokio::test]
async fn a_request_can_run_only_what_the_nodes_file_names() {
    let rig = Rig::script("claude", "echo >ran", "");
    let failure = rig.providers.require("/bin/sh").err().unwrap();
    assert_eq!((failure.category, failure.cause()), (ProviderRuntime, Some(Cause::NotRunnable)));
    let refused = (ProviderRejected, Some(Cause::InvalidRequest));
    assert_eq!(rig.run(|request| request.model = Some("--settings=x".into())).await.failed(), refused);
    assert_eq!(rig.run(|request| request.session = session("--help", true)).await.failed(), refused);
    assert_eq!(rig.read("ran"), "");
}

#[tokio::test]
async fn an_unknown_session_fails_if_required_and_otherwise_starts_afresh() {
    let script = format!("case $* in *--resume*) echo 'No conversation found'; exit 1;; esac; echo '{DONE}'");
    let rig = Rig::script("claude", &script, "");
    assert_eq!(rig.run(|request| request.session = session("s", false)).await.output(), "done");
    let required = rig.run(|request| request.session = session("s", true)).await;
    assert_eq!(required.failed(), (ProviderRejected, Some(Cause::InvalidRequest)));
}

#[tokio::test]
async fn what_a_binding_cannot_honour_is_refused() {
    let rig = Rig::script("plain-stdout", "echo hi", "");
    let unsupported = (ProviderRejected, Some(Cause::Unsupported));
    assert_eq!(rig.run(|request| request.allowed_tools = vec!["Read".into()]).await.failed(), unsupported);
    assert_eq!(rig.run(|request| request.session = session("s", true)).await.failed(), unsupported);
    assert_eq!(rig.run(|request| request.session = session("s", false)).await.output(), "hi\n");
}

#[tokio::test]
async fn the_shell_binding_runs_the_step_s_script() {
    let rig = Rig::script("plain-stdout", "", "");
    let run = |script: Option<String>| {
        rig.run_as("shell", TurnRequest { script, ..rig.request() }, Control::default())
    };
    let long = run(Some(format!("# {}\necho '<<<RALPHEX:COMPLETED>>>'", "x".repeat(200_000)))).await;
    assert_eq!((long.signal, long.usage), (Some(Signal::AllTasksDone), Default::default()));
    assert_eq!(
        run(Some("echo 'not logged in' >&2; false; echo on".into())).await.failed(),
        (ProviderRuntime, None)
    );
    assert_eq!(run(None).await.failed(), (ProviderRejected, Some(Cause::InvalidRequest)));
}

#[tokio::test]
async fn every_token_is_expanded() {
    let tokens = "prompt_file schema_file output_file working_dir model effort allowed_tools session_id system_prompt user_prompt prompt";
    let args: Vec<_> = tokens.split(' ').map(|token| format!("{{{token}}}")).collect();
    let script = r#"cat - "$1" "$2" >files; echo '{"ok":1}' >"$3"; [ "$4" -ef . ] && shift 4 && printf '%s|' "$@" >args; echo id=s2"#;
    let rig =
        Rig::script("last-message-file", script, &format!("args = {args:?}\nsession_id_regex = 'id=(.+)'"));
    let report = rig
        .run(|request| {
            request.model = Some("m".into());
            request.effort = Some("e".into());
            request.system_prompt = "S".into();
            request.prompt = "$(id) {model}".into();
            request.schema = Some(SCHEMA.into());
            request.session = session("s1", true);
            request.allowed_tools = vec!["a".into(), "b".into()];
        })
        .await;
    assert_eq!((report.output(), report.session_id.as_deref()), (r#"{"ok":1}"#, Some("s2")));
    assert_eq!(rig.read("args"), "m|e|a,b|s1|S|$(id) {model}|S\n\n$(id) {model}|");
    assert_eq!(rig.read("files"), format!("$(id) {{model}}{SCHEMA}"));
    assert_eq!(std::fs::read_dir(rig.path("state/turns")).unwrap().count(), 0);
}

#[tokio::test]
async fn each_framing_gives_its_output() {
    let frames =
        r#"for text in first last; do echo '{"type":"assistant","text":"'$text'"}'; done; echo noise"#;
    assert_eq!(Rig::script("stream-json", frames, "").run(|_| {}).await.output(), "last");
    let on_stdin = Rig::script("plain-stdout", "cat", "");
    assert_eq!(on_stdin.run(|request| request.system_prompt = "S".into()).await.output(), "S\n\nDo it.");
    let stale = Rig::script("last-message-file", "true", "output_file = 'out'");
    stale.write("out", "an earlier answer");
    assert_eq!(stale.run(|_| {}).await.failed(), (ProviderRuntime, None));
}

#[test]
fn a_bad_binding_is_refused_by_name_before_any_turn() {
    let good = "type = 'plain-stdout'\nbinary = 'cat'\n";
    for (table, problem) in [
        ("binary = 'cat'".to_owned(), "needs a `type`"),
        ("type = 'sparkly'".into(), "`sparkly` is not a type"),
        ("type = 'plain-stdout'".into(), "needs a `binary`"),
        ("type = 'claude'\nbinary = '/etc/passwd'".into(), "not an executable"),
        ("type = 'last-message-file'\nbinary = 'cat'".into(), "needs `output_file`"),
        (format!("{good}args = ['{{modle}}']"), "`{modle}` is not a token"),
        (format!("{good}session_id_regex = '('"), "`session_id_regex`"),
        (format!("{good}stall_timeout = '61m'"), "`stall_timeout`"),
        (format!("{good}memory_limit = 'lots'"), "`memory_limit`"),
        (format!("{good}usage.input_tokens = 'a.b'"), "JSON pointers"),
        (format!("{good}pass_env = ['A*B']"), "`pass_env`"),
    ] {
        let message = providers(&format!("[mine]\n{table}"), &[]).err().unwrap().to_string();
        assert!(message.starts_with("binding `mine`: ") && message.contains(problem), "{message}");
    }
}

#[tokio::test]
async fn stderr_renews_the_lease_and_is_no_part_of_the_result() {
    let script = "[ -p /dev/stdout ] && [ -t 2 ] && for i in $(seq 25); do echo noise >&2; sleep 0.1; done; echo answer";
    let [plain, wrapper] = ["plain-stdout", "claude-wrapper"].map(|kind| Rig::script(kind, script, ""));
    let stall = |request: &mut TurnRequest| request.clocks.stall = std::time::Duration::from_secs(2);
    let (plain, wrapper) = tokio::join!(plain.run(stall), wrapper.run(stall));
    assert_eq!([plain.output(), wrapper.output()], ["answer\n"; 2]);
}

#[tokio::test]
async fn every_providers_output_is_held_to_the_schema() {
    let with_schema = |request: &mut TurnRequest| request.schema = Some(SCHEMA.into());
    let chatty = Rig::script("plain-stdout", r#"echo 'Sure: {"ok":"}"} Bye.'"#, "");
    assert_eq!(chatty.run(with_schema).await.output(), r#"{"ok":"}"}"#);
    let ignores = Rig::script("claude", &format!("echo '{DONE}'"), "");
    assert_eq!(ignores.run(with_schema).await.failed(), (ProviderRuntime, Some(Cause::SchemaMismatch)));
}

#[tokio::test]
async fn an_opencode_that_loses_the_race_for_its_database_is_started_again() {
    let finish = r#"{"type":"step_finish","part":{"reason":"stop"}}"#;
    let rig = Rig::script(
        "opencode",
        &format!("[ -e once ] && echo '{finish}' && exit; : >once; echo 'Failed query:'; exit 1"),
        "",
    );
    assert!(rig.run(|_| {}).await.result.is_ok());
}

#[tokio::test]
async fn doctor_names_each_problem_and_its_fix() {
    let rig = Rig::script("claude", r#"[ "$1" = --version ] && echo 1.0.0"#, "");
    let table = format!("claude.binary = {:?}", rig.path("program"));
    let providers = providers(&table, &[("PATH", "/no/such"), ("ANTHROPIC_API_KEY", "secret")]).unwrap();
    let diagnosis = diagnose(Arc::new(providers), None).await.unwrap();
    let [claude, codex, ..] = &diagnosis.bindings[..] else { panic!("{diagnosis:?}") };
    assert_eq!((claude.version.as_deref(), &codex.path), (Some("1.0.0"), &None));
    let root = crate::exec::is_root().then_some(("root", Health::Problem, "IS_SANDBOX"));
    let expected = [
        ("version", Health::Warning, "2.1.358"),
        ("signed_in", Health::Problem, "login"),
        ("api_key", Health::Warning, "pass_env"),
    ];
    for (check, health, fix) in expected.into_iter().chain(root) {
        let finding = claude.findings.iter().find(|finding| finding.check == check).unwrap();
        assert!(finding.health == health && finding.fix.as_ref().unwrap().contains(fix), "{finding:?}");
    }
    assert!(!format!("{diagnosis:?}").contains("secret"));
}

#[tokio::test]
async fn the_example_bindings_for_other_clis_call_them_as_documented() {
    let mut rig = Rig::script("plain-stdout", r#"echo "$*|$(cat)|$ANTIGRAVITY_AGENT""#, "");
    for (file, name, expected) in [
        ("antigravity", "agy", "--dangerously-skip-permissions --print-timeout 2h -p Do it.||\n"),
        ("ollama", "ollama", "run --nowordwrap m|Do it.|\n"),
    ] {
        let mut configs = example(file);
        configs.get_mut(name).unwrap().binary = Some(rig.path("program").display().to_string());
        let variables = [("PATH", "/usr/bin:/bin"), ("ANTIGRAVITY_AGENT", "1")]
            .map(|(name, value)| (name.into(), value.into()));
        rig.providers = Providers::new(&configs, variables).unwrap();
        let request = TurnRequest { model: Some("m".into()), ..rig.request() };
        assert_eq!(rig.run_as(name, request, Control::default()).await.output(), expected);
    }
}

#[tokio::test]
async fn opencode_resumes_a_session_only_where_it_began() {
    let finish = r#"{"type":"step_finish","sessionID":"s","part":{"reason":"stop"}}"#;
    let rig = Rig::script("opencode", &format!(r#"echo "$*" >~/../work/args; echo '{finish}'"#), "");
    let resume = |directory, required| {
        let directory = rig.path(directory);
        rig.run(move |request| (request.directory, request.session) = (directory, session("s", required)))
    };
    assert!(rig.run(|_| {}).await.result.is_ok());
    assert!(resume("work", false).await.result.is_ok() && rig.read("args").contains("--session s"));
    assert_eq!(resume("home", true).await.failed(), (ProviderRejected, Some(Cause::InvalidRequest)));
    assert!(resume("home", false).await.result.is_ok() && !rig.read("args").contains("--session"));
}
