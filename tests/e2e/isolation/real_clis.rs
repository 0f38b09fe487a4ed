//! The six real CLIs in a sandbox, and Codex where its own sandbox cannot start.

use std::fs;

use serde_json::json;

use super::remuda_without;
use crate::support::{
    REAL_BINDINGS, Sandbox, Vendor, beside_stub, beside_stub_as_ordinary_user, model_requests, of_steps,
};

const TOOL: &str = "[[run: test ! -e $SANDBOX/config.toml && echo sandboxed >made.txt]] [[say: first]]";

/// Runs a tool in a sandbox, and then resumes the session in another.
fn runs_a_tool_and_resumes(sandbox: &Sandbox, provider: &str) {
    let flags = ["--provider", provider, "--sandbox", "--attempts", "1"];
    let check = ["--check", "grep sandboxed made.txt", "--repo", "."];
    let first = sandbox.json(&[&["step", TOOL], &flags[..], &check].concat());
    assert_eq!(of_steps(&first, "output"), ["first"], "{provider}");
    let session = of_steps(&first, "session_id").concat();
    let resume = ["step", "[[say: second]]", "--session", &session, "--repo", "."];
    let second = sandbox.json(&[&resume[..], &flags].concat());
    assert_eq!(
        [of_steps(&second, "output"), of_steps(&second, "session_id")],
        [["second"], [&session]],
        "{provider}"
    );
}

#[test]
#[ignore = "needs the real CLIs and user namespaces"]
fn every_cli_runs_a_tool_and_resumes_with_the_gateway_as_its_only_way_out() {
    if !beside_stub_as_ordinary_user() {
        return;
    }
    let vendor = Vendor::open(json!({}));
    let sandbox = vendor.sandbox("");
    for provider in remuda_common::binding::SHIPPED {
        runs_a_tool_and_resumes(&sandbox, provider);
    }
    assert_eq!(vendor.bill().unauthorized, 0);
    sandbox.write("repo/.remuda.toml", "sandbox = true");
    let found = sandbox.run(&["doctor"]).stdout;
    assert_eq!(found.matches("it starts in the sandbox").count(), 6, "{found}");
}

#[test]
#[ignore = "needs the real CLIs and user namespaces"]
fn a_login_works_and_can_be_renewed_but_its_settings_cannot_be_changed_and_checks_never_see_it() {
    if !beside_stub() {
        return;
    }
    let stub = std::env::var("MODEL_STUB_URL").unwrap().replace("http://", "");
    let folder = std::env::home_dir().unwrap().join(".claude");
    fs::create_dir_all(&folder).unwrap();
    let login = json!({"claudeAiOauth": {
        "accessToken": "first-token", "refreshToken": "renewal", "expiresAt": 4_000_000_000_000_u64,
        "scopes": ["user:inference"],
    }});
    fs::write(folder.join(".credentials.json"), login.to_string()).unwrap();
    fs::write(folder.join("settings.json"), "{}").unwrap();
    fs::write(folder.join("status.sh"), "").unwrap();
    let sandbox = Sandbox::new();
    sandbox.configure(&format!(
        "[bindings.claude]\nmodel = 'sonnet'\npass_env = ['ANTHROPIC_BASE_URL', 'CLAUDE_*', 'DISABLE_*']\n\
         env.IS_SANDBOX = '1'\nsandbox = true\nallow_hosts = ['{stub}']"
    ));
    runs_a_tool_and_resumes(&sandbox, "claude");

    // A CLI renews its login by renaming a new file over the old one, as `sed -i` does.
    let renew = "[[run: sed -i s/first/second/ ~/.claude/.credentials.json; cd ~/.claude; tee settings.json status.sh <<<x]]";
    sandbox.run(&["step", renew, "--check", "test ! -e ~/.claude/.credentials.json", "--repo", "."]).exits(0);
    assert!(fs::read_to_string(folder.join(".credentials.json")).unwrap().contains("second-token"));
    assert_eq!(fs::read_to_string(folder.join("settings.json")).unwrap(), "{}");
    assert_eq!(fs::read_to_string(folder.join("status.sh")).unwrap(), "");
}

/// Has Codex review with a command, and says whether the model was sent that command's output.
fn codex_reviews(lacking: &str) -> (bool, String) {
    let mut sandbox = Sandbox::new();
    sandbox.configure(REAL_BINDINGS);
    sandbox.git(&["switch", "--quiet", "--create", "feature"]);
    sandbox.write("repo/new.txt", "New.\n");
    sandbox.commit_all();
    let command = format!("echo >$SANDBOX/written; echo ran-{lacking} | tr a-z A-Z");
    sandbox.write("prompts/codex_review.txt", &format!("[[run: {command}]] [[say: NO ISSUES FOUND]]"));
    for name in ["codex", "review_second"] {
        sandbox.write(&format!("prompts/{name}.txt"), "[[say: <<<RALPHEX:CODEX_REVIEW_DONE>>>]]");
    }
    let lesser = remuda_without(&sandbox, lacking);
    sandbox.use_binary(lesser);
    let run = sandbox.run(&["--json", "review", "--external-only", "--attempts", "1"]);
    assert!(!sandbox.path("written").exists());
    let output = format!("RAN-{}", lacking.to_uppercase());
    (model_requests().iter().any(|request| request.to_string().contains(&output)), run.stdout + &run.stderr)
}

#[test]
#[ignore = "needs the real CLIs, Landlock and Python"]
fn a_codex_reviewer_whose_own_sandbox_cannot_start_runs_under_ours_or_not_at_all() {
    if !beside_stub() {
        return;
    }
    for lacking in ["nothing", "namespaces"] {
        let (ran, said) = codex_reviews(lacking);
        assert!(ran, "without {lacking}: {said}");
    }
    let (ran, said) = codex_reviews("landlock,namespaces");
    assert!(!ran && said.contains("confinement") && !said.contains(r#""review": "passed""#), "{said}");
}
