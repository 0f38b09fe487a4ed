//! What the controller has asked of this node, in the node's own types.
//!
//! An assignment is converted from its wire message once, before any work begins. So a value that makes no
//! sense is refused before anything is paid for, and the rest of an attempt can trust what it reads.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use remuda_common::binding::BindingConfig;
use remuda_common::config::NodeConfig;
use remuda_common::content::{Commits, Content};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::hosts::{self, HostRule};
use remuda_common::limits::DEFAULT_CHECK_TIMEOUT;
use remuda_common::usage::Amount;
use remuda_common::wire::{Malformed, positive_duration};
use remuda_proto::v1 as pb;
use remuda_system::paths::os_string;

use crate::turn::{Clocks, Session};
use crate::workspace::{CommitRules, Policy, Site};

pub(super) struct Assignment {
    pub(super) attempt_id: String,
    pub(super) run_id: String,
    pub(super) site: Site,
    /// The run's plan in the repository, or nothing. Boxes ticked there merge, even on neighbouring lines.
    pub(super) plan_path: String,
    /// The submitter's set-up commands.
    pub(super) setup: Vec<String>,
    /// The submitter's variables for set-up, turns and checks.
    pub(super) env: BTreeMap<String, String>,
    /// The names of further variables to pass on, which only a local run may give.
    pub(super) pass_env: Vec<String>,
    /// These are run after the steps' own checks.
    pub(super) project_checks: Vec<Check>,
    /// The time limit of each check and each set-up command.
    pub(super) check_timeout: Duration,
    pub(super) check_retries: u32,
    /// All of the run's bindings. Checks get the variables that these name.
    pub(super) bindings: Vec<String>,
    pub(super) shell: Option<Shell>,
    pub(super) caller: Option<Caller>,
    pub(super) sandbox: bool,
    /// The hosts that the submitter asks the sandbox to admit.
    pub(super) allow_hosts: Vec<HostRule>,
    pub(super) work: Work,
}

pub(super) enum Work {
    /// Run one turn, then commit and check what it did.
    Turn(Box<TurnWork>),
    /// Commit and check the work of an earlier turn, with no new one.
    Recheck(Box<TurnWork>),
    /// Merge finished attempts onto the head, and check the result.
    Merge(Vec<Candidate>),
    /// Run the project's checks on the head. On the run's base they may well fail.
    Verify { is_base: bool },
    /// Push the head. `replaces` is a commit that an earlier run pushed, and that may be overwritten.
    Push { replaces: String },
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Check {
    /// This command must succeed.
    Command(String),
    /// This file must exist.
    File(String),
}

/// What the submitter's own shell has, by name only.
pub(super) struct Shell {
    pub(super) name: String,
    /// The programs that the checks call and that it finds.
    pub(super) programs: Vec<String>,
    /// Those of `programs` that some check certainly needs.
    pub(super) required_programs: Vec<String>,
    pub(super) variables: Vec<String>,
}

/// The local command that submitted the run. Its bindings and environment take the place of the node's.
pub(super) struct Caller {
    pub(super) bindings: BTreeMap<String, BindingConfig>,
    pub(super) environment: Vec<(OsString, OsString)>,
    /// Only the keys that isolate turns are set. A command of the first release sends none.
    pub(super) node_config: Option<NodeConfig>,
    pub(super) config_path: Option<PathBuf>,
}

/// `TurnWork` in `node.proto` explains each field.
pub(super) struct TurnWork {
    /// Usually one. A provider with subagents may be given several.
    pub(super) steps: Vec<Step>,
    pub(super) number: u32,
    pub(super) binding: String,
    pub(super) model: Option<String>,
    pub(super) effort: Option<String>,
    pub(super) prompt: Vec<Content>,
    pub(super) follow_up: Vec<Content>,
    pub(super) system_prompt: Option<Content>,
    pub(super) script: Option<Content>,
    pub(super) output_schema: Option<Content>,
    pub(super) allowed_tools: Vec<String>,
    pub(super) session: Option<Session>,
    pub(super) clocks: Clocks,
    pub(super) max_repeats: u32,
    pub(super) may_ask: bool,
    pub(super) request_estimate: Amount,
    pub(super) needs_gateway: bool,
    pub(super) subagents: bool,
    pub(super) read_only: bool,
    pub(super) pass_claude_md: bool,
    /// The work of an earlier attempt, to start from.
    pub(super) saved_work: Option<Commits>,
    pub(super) resolves_conflicts: bool,
    pub(super) may_leave_out_files: bool,
    pub(super) commit: CommitRules,
}

pub(super) struct Step {
    pub(super) id: String,
    pub(super) checks: Vec<Check>,
    /// Each path, with the SHA-256 that the file must have, or with nothing.
    pub(super) inputs: BTreeMap<String, String>,
    pub(super) outputs: Vec<String>,
}

/// A finished attempt that waits to be merged.
pub(super) struct Candidate {
    pub(super) attempt_id: String,
    /// `None` if the attempt changed nothing, and only its checks are left to run.
    pub(super) commits: Option<Commits>,
    pub(super) checks: Vec<Check>,
    /// The message of the merge commit.
    pub(super) message: String,
}

impl Check {
    pub(super) fn command(&self) -> Option<&str> {
        match self {
            Self::Command(line) => Some(line),
            Self::File(_) => None,
        }
    }
}

impl Assignment {
    /// Fails if the message is malformed, or asks for something that `policy` does not allow.
    pub(super) fn from_wire(message: pb::Assignment, policy: &Policy) -> Result<Self, Failure> {
        let site = Site::from_wire(&message, policy)?;
        Self::read(message, site, policy).map_err(|malformed| {
            tracing::warn!(field = malformed.field, "cannot understand the assignment");
            Failure::because(Category::ProviderRuntime, Cause::Unsupported)
        })
    }

    fn read(message: pb::Assignment, site: Site, policy: &Policy) -> Result<Self, Malformed> {
        let settings = message.workspace.and_then(|workspace| workspace.settings).unwrap_or_default();
        let check_timeout = positive_duration("check_timeout", message.check_timeout)?;
        Ok(Self {
            attempt_id: message.attempt_id,
            run_id: message.run_id,
            site,
            plan_path: message.plan_path,
            setup: settings.setup,
            env: settings.env,
            pass_env: if policy.local_paths { settings.pass_env } else { Vec::new() },
            project_checks: read_checks(message.project_checks)?,
            check_timeout: check_timeout.unwrap_or(DEFAULT_CHECK_TIMEOUT),
            check_retries: message.check_retries,
            bindings: message.bindings,
            shell: message.shell.map(read_shell),
            caller: message.caller.map(|caller| read_caller(caller, policy)).transpose()?,
            sandbox: message.sandbox,
            allow_hosts: hosts::parse_rules(&message.allow_hosts)
                .map_err(|problem| Malformed::new("allow_hosts", problem))?,
            work: read_work(message.work.ok_or_else(|| unknown("work"))?)?,
        })
    }

    pub(super) fn turn(&self) -> Option<&TurnWork> {
        match &self.work {
            Work::Turn(turn) => Some(turn),
            Work::Recheck(_) | Work::Merge(_) | Work::Verify { .. } | Work::Push { .. } => None,
        }
    }

    pub(super) fn is_on_base(&self) -> bool {
        matches!(self.work, Work::Verify { is_base: true })
    }
}

/// A choice that a later release has added arrives as no choice at all.
fn unknown(field: &str) -> Malformed {
    Malformed::new(field, "is of a kind that this node does not know")
}

fn read_work(work: pb::assignment::Work) -> Result<Work, Malformed> {
    Ok(match work {
        pb::assignment::Work::Turn(turn) if turn.checks_only => Work::Recheck(Box::new(read_turn(turn)?)),
        pb::assignment::Work::Turn(turn) => Work::Turn(Box::new(read_turn(turn)?)),
        pb::assignment::Work::Merge(merge) => {
            Work::Merge(merge.candidates.into_iter().map(read_candidate).collect::<Result<_, _>>()?)
        }
        pb::assignment::Work::Verify(verify) => Work::Verify { is_base: verify.is_base },
        pb::assignment::Work::Push(push) => Work::Push { replaces: push.replaces },
    })
}

fn read_turn(turn: pb::TurnWork) -> Result<TurnWork, Malformed> {
    let defaults = Clocks::default();
    let stall = positive_duration("stall_timeout", turn.stall_timeout)?;
    let clocks = Clocks {
        turn: positive_duration("turn_timeout", turn.turn_timeout)?.unwrap_or(defaults.turn),
        stall: stall.unwrap_or(defaults.stall),
        tool: positive_duration("tool_timeout", turn.tool_timeout)?.or(stall).unwrap_or(defaults.tool),
    };
    Ok(TurnWork {
        commit: CommitRules::from_wire(&turn),
        steps: turn.steps.into_iter().map(read_step).collect::<Result<_, _>>()?,
        number: turn.number,
        binding: turn.binding,
        model: turn.model,
        effort: turn.effort,
        prompt: turn.prompt.into_iter().filter_map(read_text).collect::<Result<_, _>>()?,
        follow_up: turn.follow_up.into_iter().filter_map(read_text).collect::<Result<_, _>>()?,
        system_prompt: turn.system_prompt.and_then(read_text).transpose()?,
        script: turn.script.and_then(read_text).transpose()?,
        output_schema: turn.output_schema.and_then(read_text).transpose()?,
        allowed_tools: turn.allowed_tools,
        session: turn.session_id.map(|id| Session { id, required: turn.session_required }),
        clocks,
        max_repeats: turn.max_repeats,
        may_ask: turn.may_ask,
        request_estimate: turn.request_estimate.into(),
        needs_gateway: turn.needs_gateway,
        subagents: turn.subagents,
        read_only: turn.read_only,
        pass_claude_md: turn.pass_claude_md,
        saved_work: turn.resume_from.map(Commits::try_from).transpose()?,
        resolves_conflicts: turn.resolves_conflicts,
        may_leave_out_files: turn.may_leave_out_files,
    })
}

/// `None` for a message that holds no text.
fn read_text(content: pb::Content) -> Option<Result<Content, Malformed>> {
    content.source.is_some().then(|| content.try_into())
}

fn read_step(step: pb::AssignedStep) -> Result<Step, Malformed> {
    Ok(Step { id: step.id, checks: read_checks(step.checks)?, inputs: step.inputs, outputs: step.outputs })
}

fn read_candidate(candidate: pb::MergeCandidate) -> Result<Candidate, Malformed> {
    Ok(Candidate {
        attempt_id: candidate.attempt_id,
        commits: candidate.commits.map(Commits::try_from).transpose()?,
        checks: read_checks(candidate.checks)?,
        message: candidate.message,
    })
}

fn read_checks(checks: Vec<pb::Check>) -> Result<Vec<Check>, Malformed> {
    let read = |check: pb::Check| match check.condition {
        Some(pb::check::Condition::Command(line)) => Ok(Check::Command(line)),
        Some(pb::check::Condition::File(path)) => Ok(Check::File(path)),
        // A kind of check from a later release must not pass by default.
        None => Err(unknown("checks")),
    };
    checks.into_iter().map(read).collect()
}

fn read_shell(shell: pb::ShellDescription) -> Shell {
    let pb::ShellDescription { name, programs, variables, required_programs } = shell;
    Shell { name, programs, required_programs, variables }
}

fn read_caller(caller: pb::LocalCaller, policy: &Policy) -> Result<Caller, Malformed> {
    if !policy.local_paths {
        return Err(Malformed::new("caller", "is only for the node of a local run"));
    }
    let bindings = serde_json::from_str(&caller.bindings_json)
        .map_err(|_| Malformed::new("bindings_json", "is not a table of bindings"))?;
    let variables = caller.environment.into_iter();
    let environment = variables.map(|(name, value)| (name.into(), os_string(value.to_vec()))).collect();
    let node_config = Some(caller.isolation_json).filter(|json| !json.is_empty());
    let node_config = node_config.map(|json| serde_json::from_str(&json)).transpose();
    Ok(Caller {
        bindings,
        environment,
        node_config: node_config
            .map_err(|_| Malformed::new("isolation_json", "is not a table of settings"))?,
        config_path: Some(caller.config_path).filter(|path| !path.is_empty()).map(PathBuf::from),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(turn: pb::TurnWork) -> Result<Assignment, Failure> {
        let work = Some(pb::assignment::Work::Turn(turn));
        let message = pb::Assignment { project: "app".to_owned(), work, ..Default::default() };
        Assignment::from_wire(message, &Policy::default())
    }

    #[test]
    fn the_tool_clock_follows_a_stall_clock_that_was_given() {
        let stall_timeout = Some(remuda_common::wire::duration(Duration::from_secs(7)));
        let assignment = read(pb::TurnWork { stall_timeout, ..Default::default() }).unwrap();
        let seven = Duration::from_secs(7);
        assert_eq!(
            assignment.turn().unwrap().clocks,
            Clocks { stall: seven, tool: seven, ..Clocks::default() }
        );
    }

    #[test]
    fn a_value_that_makes_no_sense_is_refused_and_never_replaced_by_a_default() {
        let unknown_check = pb::AssignedStep { checks: vec![pb::Check::default()], ..Default::default() };
        for turn in [
            pb::TurnWork { turn_timeout: Some(Default::default()), ..Default::default() },
            pb::TurnWork { steps: vec![unknown_check], ..Default::default() },
            pb::TurnWork { resume_from: Some(pb::Commits::default()), ..Default::default() },
        ] {
            assert_eq!(
                read(turn).err(),
                Some(Failure::because(Category::ProviderRuntime, Cause::Unsupported))
            );
        }
    }
}
