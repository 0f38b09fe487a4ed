//! Validates what a node sends, and gives it to the scheduler. A node is trusted to run turns, but not to
//! keep its messages within the limits.

use remuda_common::content::{Commits, Content, is_commit_id, sha256};
use remuda_common::failure::{Category, Failure};
use remuda_common::limits::{
    CHECK_OUTPUT_BYTES, COMMAND_BYTES, LISTED_CHANGES, NAME_RULE, NODE_SLOTS, NOTES, OUTPUT_BYTES,
    QUESTION_BYTES, is_identifier, is_name,
};
use remuda_common::note::Note;
use remuda_common::signal::Signal;
use remuda_common::wire::{Malformed, PROTOCOLS};
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_request::Message;
use tonic::Status;

use crate::model::{
    ChangeKind, Changes, Check, FailedCheck, FileChange, NodeName, NodeProfile, NodeStatus, Report,
    TurnResult,
};
use crate::scheduler::{Ask, Hello, Progress, Scheduler};

const MAX_PROFILE_BYTES: usize = 64 * 1024;
const MAX_JOURNALLED: usize = 8 * NODE_SLOTS as usize;
const MIN_SECRET_BYTES: usize = 16;
const SUMMARY_BYTES: usize = 2048;
const BINDINGS_NAMED: usize = 100;
const FILES_NAMED: usize = 50;
const PATH_BYTES: usize = 512;

/// `allowed` is the projects of the node's token; empty for all.
pub(crate) fn read_hello(mut hello: pb::Hello, allowed: &[String]) -> Result<Hello, Status> {
    if hello.max_protocol < *PROTOCOLS.start() || hello.min_protocol > *PROTOCOLS.end() {
        return Err(Status::failed_precondition(format!(
            "the node speaks protocols {} to {} and this controller {} to {}; upgrade the older of the two",
            hello.min_protocol,
            hello.max_protocol,
            PROTOCOLS.start(),
            PROTOCOLS.end()
        )));
    }
    let invalid = |field: &str, problem: String| {
        Err(Status::invalid_argument(Malformed::new(field, problem).to_string()))
    };
    let attempts = std::mem::take(&mut hello.attempt_ids);
    if !is_name(&hello.name) {
        return invalid("name", format!("is not valid: {NAME_RULE}"));
    }
    if !(1..=NODE_SLOTS).contains(&hello.slots) {
        return invalid("slots", format!("must be from 1 to {NODE_SLOTS}"));
    }
    if !hello.system.is_empty() && !is_name(&hello.system) {
        return invalid("system", "must be a name such as `linux`".to_owned());
    }
    if hello.secret.len() < MIN_SECRET_BYTES {
        return invalid("secret", format!("must have at least {MIN_SECRET_BYTES} bytes"));
    }
    if prost::Message::encoded_len(&hello) > MAX_PROFILE_BYTES || attempts.len() > MAX_JOURNALLED {
        return invalid("hello", "holds too many labels, bindings or attempts".to_owned());
    }
    if let Some(project) =
        hello.projects.iter().find(|project| !allowed.is_empty() && !allowed.contains(project))
    {
        return Err(Status::permission_denied(format!(
            "the node's token does not cover project {project:?}"
        )));
    }
    let offers = hello.offers.into_iter().map(TryInto::try_into).collect::<Result<_, Malformed>>();
    Ok(Hello {
        name: hello.name.as_str().into(),
        status: read_status(hello.status.unwrap_or_default()),
        attempts: attempts.iter().filter(|id| is_name(id)).map(|id| id.as_str().into()).collect(),
        profile: NodeProfile {
            secret_sha256: sha256(hello.secret.as_bytes()),
            incarnation: hello.incarnation,
            version: Some(hello.version).filter(|version| is_identifier(version)).unwrap_or_default(),
            slots: hello.slots,
            labels: hello.labels,
            projects: if hello.projects.is_empty() { allowed.to_vec() } else { hello.projects },
            offers: offers.map_err(|error| Status::invalid_argument(error.within("offers").to_string()))?,
            capabilities: hello.capabilities,
            repositories: hello.repositories,
            containment: hello.containment,
            system: hello.system,
            token: String::new(),
        },
    })
}

fn read_status(status: pb::NodeStatus) -> NodeStatus {
    NodeStatus {
        draining: status.draining,
        signed_out: status.signed_out.into_iter().filter(|name| is_name(name)).take(BINDINGS_NAMED).collect(),
        unavailable: status.unavailable.as_ref().map(Failure::from),
    }
}

/// Applies any message that follows `Hello`.
pub(crate) fn apply(scheduler: &mut Scheduler, node: &NodeName, message: Message) {
    match message {
        Message::Heartbeat(heartbeat) => scheduler.handle_heartbeat(node, heartbeat.sequence),
        Message::Status(status) => scheduler.handle_status(node, read_status(status)),
        Message::Progress(pb::Progress { attempt_id, phase, output_bytes, tool_calls }) => {
            scheduler.handle_progress(node, &attempt_id, Progress { phase, output_bytes, tool_calls });
        }
        Message::Usage(update) => {
            let usage = update.usage.as_ref().into();
            let ask =
                Ask { wanted: update.wanted.into(), needed: update.needed.map(|needed| Some(needed).into()) };
            scheduler.handle_usage(node, &update.attempt_id, update.sequence, usage, ask);
        }
        Message::Report(report) => {
            scheduler.handle_report(node, report.attempt_id.as_str().into(), read_report(report))
        }
        Message::Hello(_) | Message::Transcript(_) | Message::InquiryReply(_) => {}
    }
}

/// A report that breaks the rules fails its attempt, and is still charged.
pub(crate) fn read_report(report: pb::Report) -> Report {
    let signal = Signal::from_wire(report.signal());
    let output = report.output.map(Content::try_from).transpose();
    let commits = report.commits.map(Commits::try_from).transpose();
    let refusal = match (&output, &commits) {
        (Ok(Some(output)), _) if output.size() > OUTPUT_BYTES as u64 => Some(Category::OutputLimit),
        (Err(_), _) => Some(Category::OutputLimit),
        (_, Err(_)) => Some(Category::Workspace),
        _ => None,
    };
    let reported = report.failure.as_ref().map(Failure::from);
    let succeeded =
        report.succeeded && refusal.is_none() && !reported.is_some_and(|failure| failure.cleanup_failed);
    let files = |files: Vec<String>| {
        files.into_iter().take(FILES_NAMED).map(|file| tail(&file, PATH_BYTES)).collect()
    };
    Report {
        succeeded,
        failure: refusal
            .map(Failure::from)
            .or(reported)
            .or((!succeeded).then(|| Category::ProviderRuntime.into())),
        usage: report.usage.as_ref().into(),
        usage_incomplete: report.usage_incomplete,
        shortfall: report.shortfall.into(),
        result: TurnResult {
            output: if refusal.is_none() { output.ok().flatten() } else { None },
            summary: tail(&report.summary, SUMMARY_BYTES),
            signal,
            commits: commits.ok().flatten(),
            changed: report.changed,
            changes: Changes {
                listed: report.changed_files.iter().take(LISTED_CHANGES).map(read_change).collect(),
                count: report.changed_file_count,
            },
        },
        question: tail(&report.question, QUESTION_BYTES),
        session: report.session_id.filter(|id| is_identifier(id)),
        model: report.model.filter(|id| is_identifier(id)),
        permission_denials: report.permission_denials,
        refused_connections: report.refused_connections,
        failed_check: report.failed_check.map(read_failed_check),
        conflicts: report
            .conflicts
            .into_iter()
            .map(|c| (c.attempt_id.as_str().into(), files(c.files)))
            .collect(),
        moved_files: files(report.moved_files),
        verified_head: Some(report.verified_head).filter(|head| is_commit_id(head)),
        turn_duration: report.turn_duration.and_then(|duration| duration.try_into().ok()),
        notes: report.notes.iter().filter_map(Note::from_wire).take(NOTES).collect(),
        failed_positions: report.failed_positions.into_iter().map(|position| position as usize).collect(),
    }
}

fn read_change(change: &pb::FileChange) -> FileChange {
    let kind = match change.kind() {
        pb::FileChangeKind::Added => ChangeKind::Added,
        pb::FileChangeKind::Deleted => ChangeKind::Deleted,
        pb::FileChangeKind::Modified | pb::FileChangeKind::Unspecified => ChangeKind::Modified,
    };
    FileChange { path: tail(&change.path, PATH_BYTES), kind, existing_test: change.existing_test }
}

fn read_failed_check(failed: pb::FailedCheck) -> FailedCheck {
    let check = match failed.check.and_then(|check| check.condition) {
        Some(pb::check::Condition::File(path)) => Check::File(tail(&path, COMMAND_BYTES)),
        Some(pb::check::Condition::Command(command)) => Check::Command(tail(&command, COMMAND_BYTES)),
        None => Check::Command(String::new()),
    };
    let end = &failed.output[failed.output.len().saturating_sub(CHECK_OUTPUT_BYTES)..];
    FailedCheck { check, output: Content::Inline(end.to_vec().into()) }
}

fn tail(text: &str, bytes: usize) -> String {
    remuda_common::text::tail(text, bytes).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report_with_output(size: usize) -> Report {
        let blob = remuda_common::content::Blob { sha256: sha256(b""), size: size as u64 };
        read_report(pb::Report {
            succeeded: true,
            output: Some(Content::Blob(blob).into()),
            ..Default::default()
        })
    }

    #[test]
    fn the_controller_checks_the_size_of_output_again() {
        assert!(report_with_output(OUTPUT_BYTES).succeeded);
        let oversized = report_with_output(OUTPUT_BYTES + 1);
        assert_eq!((oversized.succeeded, oversized.failure), (false, Some(Category::OutputLimit.into())));
        assert_eq!(oversized.result.output, None);
    }

    #[test]
    fn an_empty_report_is_a_failure() {
        assert_eq!(read_report(pb::Report::default()).failure, Some(Category::ProviderRuntime.into()));
    }

    #[test]
    fn a_node_with_no_common_protocol_is_refused() {
        let newer = pb::Hello { min_protocol: 2, max_protocol: 3, ..Default::default() };
        let refusal = read_hello(newer, &[]).err().unwrap();
        assert_eq!(refusal.code(), tonic::Code::FailedPrecondition);
        assert!(refusal.message().contains("protocols 2 to 3"));
    }
}
