//! The digests by which a request is known to be one that was made before.
//!
//! They are stored, so a release must compute what every earlier one did. A new option therefore adds
//! no byte while it is unset: in the model, give it `skip_serializing_if`.

use prost::Message;
use remuda_common::content::sha256;
use remuda_proto::v1 as pb;

use crate::model::{Options, Origin};

const REPOSITORY_KEY_DIGITS: usize = 20;

/// What a run of a plan is asked to do. Two runs with equal digests are the same work.
pub(super) struct Work<'a> {
    pub plan_sha256: &'a str,
    pub options: &'a Options,
    pub branch: Option<&'a str>,
    pub url: Option<&'a str>,
    /// For each step, how many checks it has. This tells whether Validation Commands are run.
    pub check_counts: Vec<u8>,
}

impl Work<'_> {
    pub(super) fn digest(&self) -> serde_json::Result<String> {
        let settings = serde_json::to_vec(&(self.options, self.branch, self.url))?;
        Ok(sha256(&[self.plan_sha256.as_bytes(), &settings, &self.check_counts].concat()))
    }
}

/// Tells a repeat of a request from another request under the same idempotency key.
///
/// Git does not make the same bundle twice, nor the same commit on top of the submitter's own, so those
/// are left out. So is what describes the submitter's clone and shell, which changes by itself.
pub(super) fn request_digest(request: &pb::SubmitRunRequest) -> String {
    let mut request = pb::SubmitRunRequest { project: String::new(), shell: None, ..request.clone() };
    if let Some(repository) = &mut request.repository {
        repository.description = None;
        repository.source.take_if(|source| matches!(source, pb::repository::Source::Bundle(_)));
        repository.earlier_bundles.clear();
        repository.taken_branches.clear();
        if !repository.source_commit.is_empty() {
            repository.base.clear();
            repository.continues.clear();
        }
    }
    if let Some(pb::submit_run_request::Source::Sync(sync)) = &mut request.source {
        sync.onto.iter_mut().for_each(|onto| onto.bundle = None);
    }
    if let Some(pb::submit_run_request::Source::Plan(plan)) = &mut request.source {
        // Neither changes what is asked for.
        plan.absent_documents.clear();
        plan.accept_reading = false;
    }
    sha256(&request.encode_to_vec())
}

/// Names a repository's mirror on the nodes. The origin is part of it, so that one repository's mirror
/// never answers for another's URL.
pub(super) fn repository_key(origin: &Origin, given_key: &str, base: &str) -> String {
    let identity = match (origin, given_key) {
        (Origin::Url(place) | Origin::LocalPath(place), _) => format!("at {place}"),
        (Origin::Bundle, "") => format!("from {base}"),
        (Origin::Bundle, key) => format!("named {key}"),
    };
    sha256(identity.as_bytes())[..REPOSITORY_KEY_DIGITS].to_owned()
}

/// Every value here is what the first release computes. Never change one.
#[cfg(test)]
mod tests {
    use super::*;

    /// Options with every field of the first release set, as that release stores them.
    const EVERY_OPTION: &str = r#"{
        "pool": ["fast"],
        "members": {"fast": {"binding": "claude", "settings": {
            "kind": "claude", "model": "opus", "effort": "high",
            "model_tiers": {"opus": "m"}, "effort_tiers": {"high": "h"},
            "turn_timeout": {"secs": 60, "nanos": 0}, "stall_timeout": {"secs": 5, "nanos": 0},
            "tool_timeout": {"secs": 9, "nanos": 0}, "native_fanout": false, "allowed_tools": ["Read"]}}},
        "checks": ["make test"], "final_check": "make all", "check_timeout": {"secs": 1800, "nanos": 0},
        "workspace": {"setup": ["npm ci"], "cache": ["node_modules"], "copy": [".env"]},
        "attempts": 4, "jobs": 2, "labels": {"gpu": "yes"}, "push": true,
        "review": {"against_branch": "main", "against_commit": "abc", "external_provider": "codex",
            "external_only": true, "finalize": true, "max_iterations": 5, "max_external_iterations": 10,
            "patience": 2, "model": {"model": "a"}, "external_model": {"model": "b"}, "finalize_model": {}},
        "prompts": {"task": "Do it"}, "reviewers": {"style": "Look"},
        "pass_claude_md": true, "require_passing_base": true
    }"#;

    #[test]
    fn a_plan_keeps_its_work_digest() {
        let digest = |options: &str, branch, url| {
            let options = &serde_json::from_str(options).unwrap();
            Work { plan_sha256: "plan", options, branch, url, check_counts: vec![0, 2] }.digest().unwrap()
        };
        assert_eq!(
            digest("{}", None, None),
            "ff318f0056c08aef087280e11b1f0fd5fb0e10118aef393bd81ffcd20f00abb6"
        );
        assert_eq!(
            digest(EVERY_OPTION, Some("remuda/plan"), Some("https://example.com/r.git")),
            "3f78450101b9a8d4713d390b0a116391a57edf404a6f78627bda489da1ce8937"
        );
    }

    #[test]
    fn a_request_keeps_its_digest() {
        let request = pb::SubmitRunRequest {
            project: "left out".into(),
            idempotency_key: "key".into(),
            source: Some(pb::submit_run_request::Source::Plan(pb::PlanSource {
                markdown: "- step".into(),
                key: "plan".into(),
                ..Default::default()
            })),
            repository: Some(pb::Repository {
                source: Some(pb::repository::Source::Bundle(pb::Blob::default())),
                base: "left out".into(),
                source_commit: "source".into(),
                ..Default::default()
            }),
            options: Some(pb::RunOptions {
                checks: vec!["make test".into()],
                workspace: Some(pb::WorkspaceSettings::default()),
                ..Default::default()
            }),
            ..Default::default()
        };
        assert_eq!(
            request_digest(&request),
            "0f7cbb90925ce9d8a9a3ed371c9e6a3b8e7a176266be304e35ef41b691460f37"
        );
    }

    /// A linked run finds its finished steps by these.
    #[test]
    fn a_step_keeps_its_fingerprint() {
        let fingerprints = |markdown: &str| {
            let plan = crate::plan::parse(markdown.as_bytes(), &Default::default()).unwrap();
            plan.steps.into_iter().map(|step| step.fingerprint).collect::<Vec<_>>().join(" ")
        };
        let outline = "# P\n## A\n- Write `a.rs` `accept: make` `accept-file: a.rs`\n- Test\n## B\n1. Test\n";
        assert_eq!(fingerprints(outline), "4dcdfc914a23a2db 122bcde904d846e2 e88cf40cfa1d65a5");
        assert_eq!(
            fingerprints("# P\n### Task 1: The `__init__` file\n- [ ] write it\n"),
            "41c081f0658bed10"
        );
    }

    #[test]
    fn a_repository_keeps_its_key() {
        let keys = [
            repository_key(&Origin::LocalPath("/src/app".into()), "", "base"),
            repository_key(&Origin::Bundle, "", "base"),
            repository_key(&Origin::Bundle, "root", "base"),
        ];
        assert_eq!(keys, ["4430cecfd08eef6740c4", "cfaf0141f2ac1354a788", "b4a9c5727bbe29e923dc"]);
    }
}
