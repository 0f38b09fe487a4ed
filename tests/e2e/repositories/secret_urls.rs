//! A repository URL with a secret in it is refused, and never repeated.

use super::branches::{LOGIN, api_request, run, sandbox_with_origin, submit_together, with_origin};
use crate::support::{Fleet, Process, each, locally_and_on_a_fleet};

const URLS_WITH_SECRETS: [&str; 6] = [
    "me:s3cret@example.invalid/r.git",
    "https://s3cret@example.invalid/r.git",
    "https://me:s3cret@example.invalid/r.git",
    "HTTP://s3cret:@example.invalid/r.git",
    "https://example.invalid/r.git?private_token=s3cret",
    "ssh://me:s3cret@example.invalid/r.git",
];

#[test]
fn a_url_with_a_token_or_a_password_is_refused_and_not_repeated() {
    locally_and_on_a_fleet(with_origin, |sandbox| {
        for url in URLS_WITH_SECRETS {
            let refused = run(sandbox, LOGIN, &["--repo", url]).exits(2).says("holds a password or a token");
            assert!(!format!("{refused:?}").contains("s3cret"), "{refused:?}");
        }
        assert_eq!(each(&sandbox.json(&["status"])["runs"], "run_id"), [""; 0]);
    });
}

#[test]
fn the_api_refuses_a_url_with_a_token_or_a_password_and_keeps_no_trace_of_it() {
    let mut sandbox = sandbox_with_origin();
    let fleet = Fleet::start(&mut sandbox, &[]);

    for answer in submit_together(&fleet, URLS_WITH_SECRETS.map(|url| api_request(url, "", "")).into()) {
        let refusal = answer.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::InvalidArgument);
        assert!(!refusal.message().contains("s3cret"), "{refusal}");
    }

    assert!(!fleet.controller.stderr().contains("s3cret"));
    Process::spawn(sandbox.command("grep").args(["-r", "s3cret"]).arg(sandbox.path("state"))).wait().exits(1);
}
