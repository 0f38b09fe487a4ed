//! A turn: the checks before it, each run of its CLI, and its report.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, iter};

use jiff::Timestamp;
use remuda_common::binding::{BindingSettings, Metering};
use remuda_common::failure::{Category, Cause, Failure};
use remuda_common::limits::is_identifier;
use remuda_common::signal::Signal;
use remuda_common::usage::Amount;

use super::meter::{Meter, Tariff};
use super::pace::Pace;
use super::process::{Process, Spawn, Wiring};
use super::reader::Reader;
use super::schema::Schema;
use super::scratch::Scratch;
use super::watch::Watch;
use super::{Control, Supervisor, TurnReport, TurnRequest, answer_file};
use crate::dialect::{Call, Facts, Framing, Launch, rejected};
use crate::platform::{Status, uptime};
use crate::provider::Binding;
use crate::shim::protocol::Ending;

/// Fresh starts for a CLI that lost a race for its own files before it spent anything.
const FALSE_STARTS: u32 = 3;

/// What holds for every run of one turn.
struct Turn<'a> {
    request: &'a TurnRequest,
    binding: &'a Binding,
    schema: Option<Schema>,
    deadline: Duration,
}

impl Supervisor {
    pub(crate) async fn run_turn(&self, request: TurnRequest, mut control: Control) -> TurnReport {
        let mut facts = Facts::new(Meter::default());
        let result = self.run_with_retries(&request, &mut control, &mut facts).await;
        let finished_before_stall = facts.finished
            && result.as_ref().is_err_and(|failure| *failure == Failure::new(Category::StallTimeout));
        let signal = match &result {
            Ok(output) => Signal::last_in(output).or(facts.signal),
            Err(_) => facts.signal.filter(|_| finished_before_stall),
        };
        TurnReport {
            result,
            session_id: facts.session.filter(|_| !facts.unknown_session),
            model: facts.model.or_else(|| facts.meter.first_model().map(str::to_owned)),
            usage: facts.meter.usage(),
            permission_denials: facts.permission_denials,
            signal,
            finished_before_stall,
        }
    }

    async fn run_with_retries(
        &self,
        request: &TurnRequest,
        control: &mut Control,
        facts: &mut Facts,
    ) -> Result<String, Failure> {
        let not_offered = Failure::because(Category::ProviderRuntime, Cause::NotRunnable);
        let binding =
            request.adapted.as_deref().or(self.providers.binding(&request.binding)).ok_or(not_offered)?;
        admit(request, binding, control.allowance.borrow().is_set())?;
        let schema = request.schema.as_deref().map(Schema::compile).transpose()?;
        let turn = Turn { request, binding, schema, deadline: uptime() + request.clocks.turn };
        self.check_version(binding, request, &control.leash).await?;
        facts.meter = Meter::new(Tariff {
            prices: request.prices.clone(),
            requested_model: binding.model(request).map(str::to_owned),
            flat: binding.flat(),
            subscription: binding.is_subscription(),
        });

        let mut session =
            request.session.as_ref().filter(|session| binding.resumes() && is_identifier(&session.id));
        if let Some(asked) = session.filter(|_| binding.stays_where_it_began()) {
            // Resumed from elsewhere, it would edit another attempt's workspace and print nothing.
            match (self.origins.began_in(&asked.id, &request.directory), asked.required) {
                (Some(true), _) | (None, true) => {}
                (Some(false), true) => return Err(rejected(Cause::InvalidRequest)),
                (_, false) => session = None,
            }
        }
        let (mut retries, mut false_starts) = (binding.config.max_retries.unwrap_or(0), FALSE_STARTS);
        loop {
            let failure = match self
                .run_once(&turn, session.map(|session| session.id.as_str()), control, facts)
                .await
            {
                Err(failure) if !failure.cleanup_failed => failure,
                result => return result,
            };
            if facts.unknown_session && session.is_some_and(|session| !session.required) {
                session = None;
            } else if facts.false_start && false_starts > 0 {
                false_starts -= 1;
            } else if is_transient(failure) && retries > 0 && can_afford_another(&turn, control, facts) {
                retries -= 1;
            } else {
                return Err(failure);
            }
            facts.meter.carry_over();
            *facts = Facts::new(std::mem::take(&mut facts.meter));
        }
    }

    async fn run_once(
        &self,
        turn: &Turn<'_>,
        resume: Option<&str>,
        control: &mut Control,
        facts: &mut Facts,
    ) -> Result<String, Failure> {
        let Turn { request, binding, .. } = *turn;
        let allowance = *control.allowance.borrow();
        let mut scratch = Scratch::under(&self.scratch_root);

        let call = Call {
            request,
            binding,
            resume,
            capped: allowance.is_set(),
            scratch: scratch.path(),
            now: Timestamp::now(),
            entropy: fastrand::u128(..),
        };
        let Launch { args, env, files, stdin, answer_file, shell, dialect } = (binding.kind.launch)(&call)?;
        for (file, content) in &files {
            scratch.write(file, content)?;
        }
        // An answer left by an earlier turn must not pass for this one's, nor this one's be committed.
        let remove_answer = || answer_file.iter().for_each(|file| drop(fs::remove_file(file)));
        remove_answer();
        if answer_file.as_ref().is_some_and(|file| file.starts_with(scratch.path())) {
            scratch.create()?;
        }

        let state = binding.prepare_state();
        let writable =
            iter::once(&request.directory).chain(&request.writable).chain(&state).map(PathBuf::as_path);
        let fence = self.fence(Some(binding), &mut scratch, writable)?;
        let is_scoped = fence.sandbox.scope_signals;
        let mut environment = binding.environment.clone();
        if fence.sandbox.confinement.is_some() {
            environment.set("TMPDIR", scratch.path());
        }
        environment.extend(env);
        environment
            .extend(shell.and_then(|script| scratch.install("bash", script)).map(|path| ("SHELL", path)));
        environment.extend(request.identity.variables());
        let spawn = Spawn {
            spawner: &self.spawner,
            argv: iter::once(OsString::from(&binding.binary))
                .chain(args.into_iter().map(Into::into))
                .collect(),
            directory: &request.directory,
            environment: &environment,
            stdin: stdin.map(Into::into),
            wiring: match binding.kind.framing {
                Framing::Terminal => Wiring::Terminal,
                Framing::Pipe | Framing::Raw => Wiring::PipeAndTerminal,
                Framing::Merged => Wiring::OnePipe,
            },
            deadline: turn.deadline,
            pace: Pace::under(allowance),
            fence,
        };
        let mut process = Process::start(spawn, &control.leash).await?;
        drop((files, environment));

        facts.meter.set_started(true);
        facts.meters_live = binding.kind.shipped.is_some();
        facts.zone = binding.zone.clone();
        let reader = Reader::new(binding, dialect, std::mem::replace(facts, Facts::new(Meter::default())));
        let mut watch =
            Watch::new(reader, request, control, self.transcripts.open_for_turn(&request.attempt_id));
        let (outcome, failure) = watch.run(&mut process).await;

        let read_answer = || answer_file.as_deref().map_or(Ok(Vec::new()), answer_file::read);
        let result = match (failure, outcome.ending) {
            (Some(failure), _) => Err(failure),
            // Where signals cannot be scoped, a neighbour's careless kill must not cost an attempt.
            (None, Ending::Natural(Status::KILLED | Status::TERMINATED)) if !is_scoped => {
                Err(Category::NodeLost.into())
            }
            (None, Ending::Natural(status)) => watch.reader.verdict(status, read_answer),
            (None, ending) => Err(ending.failure(None)),
        };
        remove_answer();
        match outcome.ending {
            Ending::NotStarted(_) => watch.reader.parser.facts.meter.set_started(false),
            Ending::Natural(Status::Exited(_)) => {}
            // A CLI that has reported its own failure has nothing in flight.
            _ if failure.is_some_and(|failure| failure.category == Category::ProviderRejected) => {}
            _ if matches!(binding.metering(), Metering::None) => {}
            _ => watch.charge_cut_off(binding.first_request()),
        }
        let priced = watch.publish_usage();
        let parser = watch.reader.parser;
        *facts = parser.facts;
        if let Some(session) = facts.session.as_deref().filter(|_| binding.stays_where_it_began()) {
            self.origins.note(session, &request.directory);
        }
        let result = result.map_err(|failure| parser.dialect.explain(failure)).and_then(|output| {
            priced?;
            match &turn.schema {
                Some(schema) => schema.extract(&output),
                None => Ok(output),
            }
        });
        outcome.qualify(result)
    }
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
        return Err(crate::dialect::unsupported());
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

fn can_afford_another(turn: &Turn<'_>, control: &Control, facts: &Facts) -> bool {
    let usage = facts.meter.usage();
    let flat = Amount { usd: turn.binding.flat().unwrap_or_default(), tokens: 0 };
    let largest = usage.largest_request.max(turn.request.request_estimate);
    super::allowance::may_go_on(*control.allowance.borrow(), usage.charge() + flat, largest, 1)
}
