//! `budget list` and `budget set`.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::money::Usd;
use remuda_common::usage::{Amount, Cap, CostBasis, Usage};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use serde::Serialize;
use serde_json::{Value, json};

use crate::args::{BudgetAction, BudgetList, BudgetSet};
use crate::exit::{Failure, Result};
use crate::output::{self, harmless, json, local_time, table};
use crate::session::Session;

const DEFAULT_WINDOW: Duration = Duration::from_hours(31 * 24);

/// One attempt's use of one model, or its estimate: a row of the CSV and an entry of the JSON.
#[derive(Clone, Default, Serialize)]
struct Line {
    time: String,
    project: String,
    run_id: String,
    step_id: String,
    attempt_id: String,
    node: String,
    provider: String,
    account: String,
    model: String,
    requests: u64,
    input_tokens: u64,
    cache_read_tokens: u64,
    cache_write_tokens: u64,
    output_tokens: u64,
    total_tokens: u64,
    /// Empty when unknown.
    cost_usd: Option<f64>,
    cost_basis: CostBasis,
    estimated: bool,
    #[serde(skip)]
    cost: Usd,
}

fn lines_of(entry: &pb::LedgerEntry) -> Vec<Line> {
    let usage = Usage::from(entry.usage.as_ref());
    let attempt = Line {
        time: output::time(entry.start_time).unwrap_or_default(),
        project: entry.project.clone(),
        run_id: entry.run_id.clone(),
        step_id: entry.step_ids.join(" "),
        attempt_id: entry.attempt_id.clone(),
        node: entry.node.clone(),
        provider: entry.provider.clone(),
        account: entry.account.clone(),
        ..Line::default()
    };
    let metered = usage.models.iter().map(|used| Line {
        model: used.model.clone(),
        requests: used.requests,
        input_tokens: used.tokens.input,
        cache_read_tokens: used.tokens.cache_read,
        cache_write_tokens: used.tokens.cache_write,
        output_tokens: used.tokens.output,
        total_tokens: used.tokens.total(),
        cost_usd: used.cost.map(Usd::dollars),
        cost_basis: used.basis,
        cost: used.cost.unwrap_or_default(),
        ..attempt.clone()
    });
    let Amount { usd, tokens } = usage.estimate;
    let estimate = Line {
        total_tokens: tokens,
        cost_usd: Some(usd.dollars()),
        cost: usd,
        estimated: true,
        ..attempt.clone()
    };
    metered.chain((usage.estimate != Amount::ZERO).then_some(estimate)).collect()
}

pub(super) async fn run(session: &mut Session, action: BudgetAction, as_json: bool) -> Result<()> {
    match action {
        BudgetAction::List(args) => list(session, args, as_json).await,
        BudgetAction::Set(args) => set(session, args, as_json).await,
    }
}

async fn set(session: &mut Session, args: BudgetSet, as_json: bool) -> Result<()> {
    let scope = pb::BudgetScope {
        project: if args.run.is_some() { String::new() } else { session.project.clone() },
        provider: args.provider.unwrap_or_default(),
        run_id: args.run.unwrap_or_default(),
        step_id: args.step.unwrap_or_default(),
        period: args.period.into(),
    };
    // The unit that is not named keeps its limit: raising the dollars must not lift a cap on tokens.
    let same = |other: &pb::BudgetScope| {
        pb::BudgetScope { period: scope.period, ..other.clone() } == scope
            && json::period(other) == json::period(&scope)
    };
    let before = budgets(session).await?.into_iter().find(|budget| budget.scope.as_ref().is_some_and(same));
    let before = Cap::from(before.and_then(|budget| budget.limit).filter(|_| !args.remove));
    let limit = Cap { usd: args.usd.or(before.usd), tokens: args.tokens.or(before.tokens) };
    let request = pb::SetBudgetRequest { scope: Some(scope), limit: Some(limit.into()) };
    let budget = session
        .call(async |c| c.admin.set_budget(request.clone()).await)
        .await?
        .into_inner()
        .budget
        .unwrap_or_default();
    output::print(if as_json { json::budget(&budget).to_string() } else { budget_table(&[budget]) });
    Ok(())
}

async fn budgets(session: &mut Session) -> Result<Vec<pb::Budget>> {
    let listed = session.all(async |c, page_token| {
        let page =
            c.admin.list_budgets(pb::ListBudgetsRequest { page_token, page_size: 0 }).await?.into_inner();
        Ok((page.budgets, page.next_page_token))
    });
    listed.await
}

async fn list(session: &mut Session, args: BudgetList, as_json: bool) -> Result<()> {
    let window = args.since.or(args.run.is_none().then_some(DEFAULT_WINDOW));
    let request = pb::ListLedgerRequest {
        project: session.project.clone(),
        run_id: args.run.clone().unwrap_or_default(),
        since_time: window
            .and_then(|window| jiff::Timestamp::now().checked_sub(window).ok())
            .map(wire::timestamp),
        ..Default::default()
    };
    let listed = session.all(async |c, page_token| {
        let page =
            c.admin.list_ledger(pb::ListLedgerRequest { page_token, ..request.clone() }).await?.into_inner();
        Ok((page.entries.iter().flat_map(lines_of).collect(), page.next_page_token))
    });
    let lines = listed.await?;
    if args.csv {
        return print_csv(lines);
    }
    let budgets = budgets(session).await?;
    if as_json {
        output::print(
            json!({"budgets": budgets.iter().map(json::budget).collect::<Value>(), "ledger": lines}),
        );
        return Ok(());
    }
    output::print(if budgets.is_empty() { "No budget is set.".to_owned() } else { budget_table(&budgets) });
    output::print(format_args!(
        "\n{}",
        breakdown(["PROVIDER", "MODEL"], &lines, |line| [&line.provider, &line.model])
    ));
    let detail = match args.run {
        Some(_) => breakdown(["STEP", "ATTEMPT"], &lines, |line| [&line.step_id, &line.attempt_id]),
        None => breakdown(["PROJECT", "RUN"], &lines, |line| [&line.project, &line.run_id]),
    };
    output::print(format_args!("\n{detail}"));
    Ok(())
}

fn print_csv(lines: Vec<Line>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let is_empty = lines.is_empty();
    for mut line in lines.into_iter().chain(is_empty.then(Line::default)) {
        // A step's id is the plan author's text, and a spreadsheet must not run it as a formula.
        if line.step_id.starts_with(['=', '+', '-', '@']) {
            line.step_id.insert(0, '\'');
        }
        writer.serialize(line).map_err(Failure::failed)?;
    }
    let bytes = writer.into_inner().map_err(Failure::failed)?;
    let header = bytes.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    output::print_content(if is_empty { header } else { &bytes });
    Ok(())
}

fn budget_table(budgets: &[pb::Budget]) -> String {
    let row = |budget: &pb::Budget| {
        let (scope, limit) = (budget.scope.clone().unwrap_or_default(), Cap::from(budget.limit));
        let parts = [
            ("project", &scope.project),
            ("provider", &scope.provider),
            ("run", &scope.run_id),
            ("step", &scope.step_id),
        ];
        let named: Vec<_> = parts
            .iter()
            .filter(|(_, name)| !name.is_empty())
            .map(|(kind, name)| format!("{kind} {name}"))
            .collect();
        let show = |amount: Amount| {
            let shown = limit.with(amount);
            let units = shown
                .usd
                .map(|usd| usd.to_string())
                .into_iter()
                .chain(shown.tokens.map(|tokens| format!("{tokens} tokens")));
            units.collect::<Vec<_>>().join(", ")
        };
        let covers = if named.is_empty() { "fleet".to_owned() } else { harmless(&named.join(", ")) };
        let cap = if limit.is_set() { show(limit.amount()) } else { "none".to_owned() };
        [
            covers,
            json::period(&scope),
            cap,
            show(budget.spent.into()),
            show(budget.reserved.into()),
            local_time(budget.reset_time),
        ]
    };
    table(["BUDGET", "PERIOD", "LIMIT", "SPENT", "RESERVED", "RESETS"], budgets.iter().map(row))
}

fn breakdown(titles: [&str; 2], lines: &[Line], key: fn(&Line) -> [&String; 2]) -> String {
    #[derive(Default)]
    struct Total {
        requests: u64,
        amount: Amount,
        estimated: Usd,
        unknown: bool,
    }
    let mut totals: BTreeMap<_, Total> = BTreeMap::new();
    for line in lines {
        let total = totals.entry(key(line)).or_default();
        total.requests = total.requests.saturating_add(line.requests);
        total.amount += Amount { usd: line.cost, tokens: line.total_tokens };
        total.estimated += if line.estimated { line.cost } else { Usd::ZERO };
        total.unknown |= line.cost_usd.is_none();
    }
    let row = |([first, second], total): ([&String; 2], Total)| {
        let cost = format!("{}{}", total.amount.usd, if total.unknown { " + unknown" } else { "" });
        let estimated = if total.estimated > Usd::ZERO { total.estimated.to_string() } else { String::new() };
        [
            harmless(first),
            harmless(second),
            total.requests.to_string(),
            total.amount.tokens.to_string(),
            cost,
            estimated,
        ]
    };
    table(
        [titles[0], titles[1], "REQUESTS", "TOKENS", "COST", "OF IT ESTIMATED"],
        totals.into_iter().map(row),
    )
}
