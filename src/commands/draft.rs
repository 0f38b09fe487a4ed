//! `plan new`: questions, a draft, and accept, revise or reject.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap};
use remuda_proto::v1 as pb;
use remuda_proto::v1::draft_exchange::Prompt;
use remuda_proto::v1::get_draft_response::Reply;

use super::options::Layers;
use super::place::Place;
use super::unsubmitted::Work;
use super::watch::{self, WatchLimits};
use super::{hosting, work};
use crate::args::{OnBudget, PlanNew, RunArgs, WorkArgs};
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::files;
use crate::git::{current_repository, current_root};
use crate::local::Hosting;
use crate::output::{self, harmless};
use crate::settings::Settings;

const DEFAULT_FOLDER: &str = "docs/plans";
const MAX_ROUNDS: usize = 30;
/// Unusable replies in a row before the agent is given up on.
const MAX_CORRECTIONS: u32 = 3;

pub(super) async fn run(settings: &Settings, args: PlanNew) -> Result<Exit> {
    if let Some(path) = args.output.as_ref().filter(|path| path.exists()) {
        return Err(Failure::usage(format!("{} exists; name a new file", path.display())));
    }
    let root = current_root();
    let layers = Layers::load(settings, root.clone())?;
    let work_args = WorkArgs {
        provider: args.provider.into_iter().collect(),
        model: args.model.or_else(|| layers.first(|config| config.plan_model.clone())),
        budget: args.budget,
        on_budget: OnBudget::Fail,
        ..WorkArgs::default()
    };
    let has_commits = current_repository().is_some_and(|repository| repository.commit_of("HEAD").is_some());
    let place = Place::find(&work_args, (!has_commits).then_some(Place::Scratch))?;
    let source =
        pb::submit_run_request::Source::Draft(pb::DraftSource { goal: args.goal, exchanges: Vec::new() });
    let mut client = Client::open(settings, Hosting::shared()).await?;
    let provider = work_args.provider.clone();
    let work = Work { source, place, args: work_args, review: None };
    let drafted = match work.request(&mut client, settings).await {
        Ok(request) => converse(&mut client, request).await,
        Err(failure) => Err(failure),
    };
    // The plan is written first, so that it is not lost while another run keeps this process.
    let saved = drafted.and_then(|(plan, budget)| {
        let folder =
            layers.first(|config| config.plans_dir.clone()).unwrap_or_else(|| DEFAULT_FOLDER.to_owned());
        let path = args.output.unwrap_or_else(|| free_path(&plan, &root.unwrap_or_default().join(folder)));
        files::create(&path, &plan).map_err(|cause| {
            Failure::failed(format!("cannot write {}: {cause}; the draft is printed above", path.display()))
        })?;
        output::print(if settings.global.json {
            serde_json::json!({"plan": path.to_string_lossy()}).to_string()
        } else {
            path.display().to_string()
        });
        Ok((path, budget))
    });
    hosting::leave(&mut client, None).await;
    let (plan, budget) = saved?;
    let is_attended = io::stdin().is_terminal() && io::stderr().is_terminal() && !settings.global.json;
    if is_attended && has_commits && wants_run(budget).await {
        let work = WorkArgs { provider, budget, ..WorkArgs::default() };
        return work::run(settings.clone(), RunArgs { plan, work, ..RunArgs::default() }).await;
    }
    output::note(format_args!("Run it with `remuda run {}`.", plan.display()));
    Ok(Exit::Done)
}

/// Any answer but yes counts as no, since a run costs money.
async fn wants_run(budget: Option<Usd>) -> bool {
    let within = budget.map(|left| format!(", within the {left} that is left")).unwrap_or_default();
    let _ = write!(io::stderr(), "Run it now{within}? [y/N] ");
    let typed = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await.ok().flatten();
    typed.is_some_and(|line| ["y", "yes"].contains(&line.trim().to_lowercase().as_str()))
}

/// Goes round until a draft is accepted. Gives it, and what is left of the budget.
async fn converse(client: &mut Client, mut request: pb::SubmitRunRequest) -> Result<(String, Option<Usd>)> {
    let mut corrections = 0;
    for round in 0..MAX_ROUNDS {
        let draft = one_round(client, &mut request, round).await?;
        corrections = if matches!(draft.reply, Some(Reply::Correction(_))) { corrections + 1 } else { 0 };
        let exchange = match draft.reply {
            Some(Reply::Question(asked)) => pb::DraftExchange {
                reply: answer(&asked).await?,
                prompt: Some(Prompt::Question(asked.question)),
            },
            Some(Reply::Plan(plan)) => match verdict(&plan).await? {
                None => return Ok((plan, Cap::from(request.options.and_then(|options| options.budget)).usd)),
                Some(feedback) => pb::DraftExchange { prompt: Some(Prompt::Plan(plan)), reply: feedback },
            },
            Some(Reply::Correction(correction)) if corrections < MAX_CORRECTIONS => {
                output::note("warning: the reply held no usable question or draft; asking again");
                correction
            }
            _ => {
                return Err(Failure::failed(
                    "the agent gives no usable question or draft; try another --provider or --model",
                ));
            }
        };
        if let Some(pb::submit_run_request::Source::Draft(source)) = &mut request.source {
            source.exchanges.push(exchange);
        }
    }
    Err(Failure::failed(format!("no plan was accepted in {MAX_ROUNDS} rounds; try a narrower goal")))
}

/// Runs one round, and takes its cost off the budget in `request`.
async fn one_round(
    client: &mut Client,
    request: &mut pb::SubmitRunRequest,
    round: usize,
) -> Result<pb::GetDraftResponse> {
    let idempotency_key = format!("{}-{round}", request.idempotency_key);
    let submitted = client.submit(&pb::SubmitRunRequest { idempotency_key, ..request.clone() }).await?;
    let settled =
        watch::until_settled(client, submitted.run.unwrap_or_default(), WatchLimits::default()).await?;
    let run = settled.ok_or_else(|| Failure::failed("no plan was drafted"))?;
    if run.state() != pb::RunState::Succeeded {
        return Err(Failure::failed(format!("no plan was drafted: {}", run.reason)));
    }
    let budget = request.options.as_mut().and_then(|options| options.budget.as_mut());
    if let Some(left) = budget.and_then(|budget| budget.usd_micros.as_mut()) {
        *left = (*left - Amount::from(run.spent).usd.to_wire()).max(0);
    }
    client.ask(async |c| c.client.get_draft(pb::GetDraftRequest { run_id: run.id.clone() }).await).await
}

/// The next line that is not blank.
async fn ask(prompt: &'static str) -> Result<String> {
    let read = tokio::task::spawn_blocking(move || {
        let mut line = String::new();
        while line.trim().is_empty() {
            let _ = write!(io::stderr(), "{prompt}");
            io::stdin().read_line(&mut line).ok().filter(|&bytes| bytes > 0)?;
        }
        Some(line.trim().to_owned())
    });
    read.await.ok().flatten().ok_or_else(|| Failure::failed("the input ended before a plan was accepted"))
}

async fn answer(asked: &pb::DraftQuestion) -> Result<String> {
    output::note(format_args!("\n{}", harmless(format!("{}\n{}", asked.question, asked.context).trim_end())));
    for (number, option) in (1..).zip(&asked.options) {
        output::note(format_args!("  {number}. {}", harmless(option)));
    }
    let typed = ask("A number, or your own answer: ").await?;
    let chosen = typed.parse::<usize>().ok().and_then(|number| asked.options.get(number.checked_sub(1)?));
    Ok(chosen.cloned().unwrap_or(typed))
}

/// `None` accepts the draft; otherwise what to change.
async fn verdict(plan: &str) -> Result<Option<String>> {
    output::note(format_args!("\n{}", harmless(plan)));
    loop {
        match ask("[a]ccept, [r]evise or re[j]ect? ").await?.to_lowercase().as_str() {
            "a" | "accept" | "y" | "yes" => return Ok(None),
            "r" | "revise" => return ask("What should change? ").await.map(Some),
            "j" | "reject" | "n" | "no" => {
                return Err(Failure::failed("the draft was rejected, and nothing was written"));
            }
            _ => {}
        }
    }
}

/// `YYYYMMDD-<title>.md` in `folder`, with a number added if that is taken.
fn free_path(plan: &str, folder: &Path) -> PathBuf {
    let title = plan.lines().find_map(|line| line.strip_prefix("# ")).unwrap_or("plan").to_lowercase();
    let words = title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let today = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
    let stem = format!("{}-{:.60}", today.strftime("%Y%m%d"), output::join(words.take(6), "-"));
    let numbered = (2..1000).map(|number| format!("{stem}-{number}.md"));
    let mut paths = [format!("{stem}.md")].into_iter().chain(numbered).map(|name| folder.join(name));
    paths.find(|path| !path.exists()).unwrap_or_default()
}
