//! A turn: the checks before it, each run of its CLI, and its report.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{fs, iter};

use jiff::Timestamp;
use remuda_common::binding::{BindingSettings, Metering, SHELL};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::is_identifier;
use remuda_common::note::{Note, NoteKind};
use remuda_common::signal::Signal;
use remuda_common::usage::Amount;

use super::gated::TurnGateway;
use super::schema::Schema;
use super::watch::{Watch, watchdog_under};
use super::{Control, Session, Supervisor, TurnReport, TurnRequest};
use crate::dialect::{Call, Launch, Reader, Summary, rejected, unsupported};
use crate::exec::{EndReason, ExitStatus, Job, Level, Process, Scratch, Watchdog, untrusted_file, uptime};
use crate::provider::Binding;
use crate::spend::{Guard, Tariff};

/// Fresh starts for a CLI that lost a race for its own files before it spent anything.
const FALSE_STARTS: u32 = 3;

/// One turn, which may take several runs of its CLI.
struct Turn<'a> {
    supervisor: &'a Supervisor,
    binding: &'a Binding,
    request: &'a TurnRequest,
    control: Control,
    deadline: Duration,
    /// While the gateway keeps the account, this only counts what the CLI reports.
    guard: Guard,
    gateway: TurnGateway,
    /// What the latest run of the CLI showed.
    summary: Summary,
    note: Option<Note>,
}

impl Supervisor {
    pub(crate) async fn run_turn(
        &self,
        binding: &Binding,
        mut request: TurnRequest,
        control: Control,
    ) -> TurnReport {
        if request.read_only
            && !request.isolation.is_confined()
            && binding
                .has_broken_sandbox(&self.runner, &request.isolation, &request.directory, &control.scope)
                .await
        {
            // A confined CLI is told to do without its own. Where that cannot be had either, the turn fails.
            request.isolation.level = Level::Confined;
        }
        let tariff = Tariff {
            prices: request.prices.clone(),
            requested_model: binding.model(request.model.as_deref()).map(str::to_owned),
            flat: binding.flat(),
            subscription: binding.is_subscription(),
        };
        let allowance = *control.allowance.borrow();
        let mut binding = binding.clone();
        let (gateway, opened) = match TurnGateway::open(&mut binding, &request, &tariff, &control).await {
            Ok(gateway) => (gateway, Ok(())),
            Err(failure) => (TurnGateway::None, Err(failure)),
        };
        let mut turn = Turn {
            supervisor: self,
            binding: &binding,
            request: &request,
            control,
            deadline: uptime().saturating_add(request.clocks.turn),
            guard: Guard::new(tariff, allowance, request.request_estimate, binding.kind.shipped.is_some()),
            gateway,
            summary: Summary::default(),
            note: None,
        };
        let result = match opened {
            Ok(()) => turn.run().await,
            Err(failure) => Err(failure),
        };
        turn.report(result).await
    }
}

impl<'a> Turn<'a> {
    /// Runs the CLI until it succeeds, or until running it again would not help.
    async fn run(&mut self) -> Result<String, Failure> {
        let Self { binding, request, .. } = *self;
        admit(request, binding, self.guard.allowance().is_set())?;
        let schema = request.schema.as_deref().map(Schema::compile).transpose()?;
        let has_overrides = request.subagents || request.passes_claude_md(binding);
        if has_overrides && binding.ignores_overrides(&self.supervisor.runner, &self.control.scope).await {
            return Err(unsupported());
        }

        let mut session = self.session_to_resume()?;
        let mut retries = binding.config.max_retries.unwrap_or(0);
        let mut false_starts = FALSE_STARTS;
        loop {
            let resume = session.map(|session| session.id.as_str());
            let failure = match self.run_once(resume, schema.as_ref()).await {
                Err(failure) if !failure.cleanup_failed => failure,
                result => return result,
            };
            self.guard.set_allowance(*self.control.allowance.borrow());
            if self.summary.unknown_session && session.is_some_and(|session| !session.required) {
                session = None;
            } else if self.summary.false_start && false_starts > 0 {
                false_starts -= 1;
            } else if is_transient(failure)
                && retries > 0
                && (self.gateway.keeps_account() || self.guard.can_afford_restart())
            {
                retries -= 1;
            } else {
                return Err(failure);
            }
            self.guard.restart();
            self.summary = Summary::default();
            self.note = None;
        }
    }

    /// The request's session, if this binding can resume it in this directory.
    fn session_to_resume(&self) -> Result<Option<&'a Session>, Failure> {
        let Some(session) = &self.request.session else { return Ok(None) };
        if !self.binding.resumes() || !is_identifier(&session.id) {
            return Ok(None);
        }
        if !self.binding.resumes_in_original_directory() {
            return Ok(Some(session));
        }
        // Resumed from elsewhere, it would edit another attempt's workspace and print nothing.
        let began_here = self.supervisor.session_folders.began_in(&session.id, &self.request.directory);
        match (began_here, session.required) {
            (Some(true), _) | (None, true) => Ok(Some(session)),
            (Some(false), true) => Err(rejected(Cause::InvalidRequest)),
            (_, false) => Ok(None),
        }
    }

    async fn run_once(&mut self, resume: Option<&str>, schema: Option<&Schema>) -> Result<String, Failure> {
        let Self { supervisor, binding, request, .. } = *self;
        self.guard.set_allowance(*self.control.allowance.borrow());
        let mut scratch = supervisor.runner.scratch();
        let gateway = self.gateway.access();
        let capped = self.guard.allowance().is_set() && !self.gateway.keeps_account();
        let mut launch = (binding.kind.launch)(&Call {
            prompt: resume.and(request.follow_up.as_deref()).unwrap_or(&request.prompt),
            resume,
            capped,
            gateway,
            ..request.call(binding, scratch.path())
        })?;
        let answer_file = launch.answer_file.clone();
        // An answer left by an earlier turn must not pass for this one's, nor this one's be committed.
        remove_answer(answer_file.as_deref());
        let mut process = self.start(&mut launch, &mut scratch).await?;

        self.guard.set_started(true);
        let mut reader = Reader::new(&binding.output, launch.parsing, &mut self.guard, Timestamp::now());
        let transcripts = supervisor.runner.transcripts();
        let clocks = request.clocks.for_binding(self.binding);
        let mut watch =
            Watch::new(&mut reader, &mut self.control, &mut self.gateway, request, clocks, transcripts);
        let (outcome, failure) = watch.run(&mut process).await;

        let may_be_signalled = !supervisor.runner.containment().limits_signals(&request.isolation);
        let result = match (failure, outcome.reason) {
            (Some(failure), _) => Err(failure),
            // A neighbour's careless kill must not cost this step an attempt.
            (None, EndReason::Natural(ExitStatus::KILLED | ExitStatus::TERMINATED)) if may_be_signalled => {
                Err(Category::NodeLost.into())
            }
            (None, EndReason::Natural(status)) => watch
                .reader()
                .verdict(status, || answer_file.as_deref().map_or(Ok(Vec::new()), untrusted_file::read)),
            (None, reason) => Err(reason.failure(None)),
        };
        remove_answer(answer_file.as_deref());
        watch.end_activity();
        if binding.kind.name == SHELL {
            self.note = how_script_ended(outcome.reason);
        }

        match outcome.reason {
            _ if watch.is_gated() => {}
            EndReason::NotStarted(_) => watch.reader().guard_mut().set_started(false),
            EndReason::Natural(ExitStatus::Exited(_)) => {}
            // A CLI that has reported its own failure has nothing in flight.
            _ if failure.is_some_and(|failure| failure.category == Category::ProviderRejected) => {}
            _ => charge_cut_off(watch.reader(), binding, request),
        }
        let priced = watch.take_stock();

        let mut result = result.map_err(|failure| reader.explain(failure));
        if let Some(gated) = self.gateway.gated() {
            result = gated.judge(result);
        }
        self.summary = reader.into_summary();
        if binding.resumes_in_original_directory()
            && let Some(session) = &self.summary.session
        {
            supervisor.session_folders.note(session, &request.directory);
        }
        outcome.qualify(result.and_then(|output| {
            priced?;
            let Some(schema) = schema.filter(|_| request.question_in(&output).is_none()) else {
                return Ok(output);
            };
            schema.extract(&output).map_err(|problem| {
                self.note = Some(Note::new(NoteKind::SchemaMismatch, &problem));
                Failure::because(Category::ProviderRuntime, Cause::SchemaMismatch)
            })
        }))
    }

    /// Writes the launch's files and starts its command. The prompt is taken out of `launch`, so that a
    /// long turn does not hold on to it.
    async fn start(&self, launch: &mut Launch, scratch: &mut Scratch) -> Result<Process, Failure> {
        for (file, content) in launch.files.drain(..) {
            scratch.write(&file, &content)?;
        }
        if launch.answer_file.as_ref().is_some_and(|file| file.starts_with(scratch.path())) {
            scratch.create()?;
        }
        let mut environment = self.binding.environment.clone();
        environment.extend(launch.env.drain(..));
        environment.extend(
            launch.shell.and_then(|script| scratch.install("bash", script)).map(|path| ("SHELL", path)),
        );
        environment.extend(self.request.identity.variables());
        let mut isolation = self.request.isolation.clone();
        if isolation.is_confined() || !self.supervisor.runner.containment().mount_namespace {
            self.binding.allow_state(&mut isolation);
        }
        isolation.sandbox.network.shared = self.gateway.addresses();
        if !self.gateway.keeps_account() {
            self.binding.allow_vendor(&mut isolation);
        }
        let job = Job {
            argv: iter::once(OsString::from(&self.binding.binary))
                .chain(launch.args.drain(..).map(Into::into))
                .collect(),
            directory: &self.request.directory,
            environment,
            stdin: launch.stdin.take().map(Into::into),
            wiring: self.binding.output.framing.wiring(),
            deadline: self.deadline,
            // A turn can spend nothing while its gateway is away.
            watchdog: if self.gateway.keeps_account() {
                Watchdog::RELAXED
            } else {
                watchdog_under(self.guard.allowance())
            },
            isolation: Some(isolation),
        };
        self.supervisor.runner.start(job, scratch, &self.control.scope).await
    }

    async fn report(self, result: Result<String, Failure>) -> TurnReport {
        let Self { mut summary, guard, gateway, request, note, .. } = self;
        let reported = guard.usage();
        let (usage, shortfall) = match gateway {
            TurnGateway::KeepsAccount(gated) => {
                let statement = gated.close(result.as_ref().err().copied(), &reported).await;
                // The controller tells the operator which model to price.
                if result.as_ref().is_err_and(|failure| failure.cause() == Some(Cause::UnpricedModel)) {
                    summary.model = statement.refused_model;
                }
                (statement.usage, statement.shortfall)
            }
            TurnGateway::None | TurnGateway::OnlyHidesKey(_) => {
                let held_back = guard.needed() - reported.charge();
                (reported, held_back)
            }
        };
        let is_at_cap = result == Err(Category::SpendCap.into());
        let finished_before_stall = summary.finished && result == Err(Category::StallTimeout.into());
        let signal = match &result {
            Ok(output) => Signal::last_in(output).or(summary.signal),
            Err(_) if finished_before_stall => summary.signal,
            Err(_) => None,
        };
        TurnReport {
            question: result.as_ref().ok().and_then(|output| request.question_in(output)),
            note,
            result,
            session_id: if summary.unknown_session { None } else { summary.session },
            model: summary
                .model
                .or_else(|| usage.models.iter().map(|row| row.model.clone()).find(|model| !model.is_empty())),
            usage,
            shortfall: if is_at_cap { shortfall } else { Amount::ZERO },
            permission_denials: summary.permission_denials,
            signal,
            finished_before_stall,
        }
    }
}

/// For a script that failed by itself.
fn how_script_ended(reason: EndReason) -> Option<Note> {
    let ending = match reason {
        EndReason::Natural(ExitStatus::Exited(code @ 1..)) => format!("exit status {code}"),
        EndReason::Natural(ExitStatus::Signaled(signal)) => format!("signal {signal}"),
        _ => return None,
    };
    Some(Note::new(NoteKind::ScriptEnded, &ending))
}

fn remove_answer(file: Option<&Path>) {
    if let Some(file) = file {
        let _ = fs::remove_file(file);
    }
}

/// Charges for the requests that a killed CLI may have had in flight.
fn charge_cut_off(reader: &mut Reader<'_>, binding: &Binding, request: &TurnRequest) {
    if binding.metering() == Metering::None {
        return;
    }
    let facts = reader.facts();
    let quote = facts.guard().quote(facts.model(), request.system_prompt.len() + request.prompt.len());
    let requests = reader.unreported_requests();
    reader.guard_mut().charge_cut_off(requests, binding.first_request().max(quote));
}

/// Refuses what the binding cannot honour, and what should never have been sent.
fn admit(request: &TurnRequest, binding: &Binding, is_capped: bool) -> Result<(), Failure> {
    let settings = BindingSettings {
        model: request.model.clone(),
        effort: request.effort.clone(),
        turn_timeout: Some(request.clocks.turn),
        stall_timeout: Some(request.clocks.stall),
        tool_timeout: Some(request.clocks.tool),
        allowed_tools: request.allowed_tools.clone(),
        ..BindingSettings::default()
    };
    let required = request.session.as_ref().filter(|session| session.required);
    if settings.validate().is_err() || required.is_some_and(|session| !is_identifier(&session.id)) {
        return Err(rejected(Cause::InvalidRequest));
    }
    if required.is_some() && !binding.resumes()
        || !request.allowed_tools.is_empty() && !binding.limits_tools()
    {
        return Err(unsupported());
    }
    if is_capped && binding.metering() == Metering::None {
        return Err(Failure::because(Category::SpendCap, Cause::Unmetered));
    }
    Ok(())
}

/// Whether running the same CLI again at once might help.
fn is_transient(failure: Failure) -> bool {
    match failure.category {
        Category::StallTimeout => true,
        Category::ProviderRuntime => matches!(failure.cause(), None | Some(Cause::SchemaMismatch)),
        Category::ProviderRejected => {
            matches!(failure.cause(), Some(Cause::ProviderService | Cause::Network | Cause::Generic))
        }
        _ => false,
    }
}
