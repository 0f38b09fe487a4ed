//! The ledger as `budget list` shows it: in lines, as CSV, and summed.

use std::collections::BTreeMap;
use std::time::Duration;

use remuda_common::money::Usd;
use remuda_common::spend_total::SpendTotal;
use remuda_common::usage::{Amount, CostBasis, Usage};
use remuda_common::wire;
use remuda_proto::v1 as pb;
use serde::Serialize;

use crate::args::BudgetList;
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::output::{self, harmless, table};

const DEFAULT_WINDOW: Duration = Duration::from_hours(31 * 24);

/// One attempt's use of one model, or its estimate: a row of the CSV and an entry of the JSON.
#[derive(Clone, Default, Serialize)]
pub(super) struct Line {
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
    total: SpendTotal,
}

pub(super) async fn read(client: &mut Client, args: &BudgetList) -> Result<Vec<Line>> {
    let window = args.since.or(args.run.is_none().then_some(DEFAULT_WINDOW));
    let since = window.and_then(|window| jiff::Timestamp::now().checked_sub(window).ok());
    let request = pb::ListLedgerRequest {
        project: client.project.clone(),
        run_id: args.run.clone().unwrap_or_default(),
        since_time: since.map(wire::timestamp),
        ..Default::default()
    };
    let listed = client.all(async |c, page_token| {
        let request = pb::ListLedgerRequest { page_token, ..request.clone() };
        let page = c.admin.list_ledger(request).await?.into_inner();
        Ok((page.entries.iter().flat_map(lines_of).collect(), page.next_page_token))
    });
    listed.await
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
        total: SpendTotal::metered(used),
        ..attempt.clone()
    });
    let Amount { usd, tokens } = usage.estimate;
    let estimate = Line {
        total_tokens: tokens,
        cost_usd: Some(usd.dollars()),
        total: SpendTotal::estimate(usage.estimate),
        estimated: true,
        ..attempt.clone()
    };
    metered.chain((usage.estimate != Amount::ZERO).then_some(estimate)).collect()
}

pub(super) fn print_csv(lines: Vec<Line>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    // The writer takes its header from the first row, so an empty ledger needs a placeholder row.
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

pub(super) fn by_model(lines: &[Line]) -> String {
    breakdown(["PROVIDER", "MODEL"], lines, |line| [&line.provider, &line.model])
}

pub(super) fn by_run(lines: &[Line]) -> String {
    breakdown(["PROJECT", "RUN"], lines, |line| [&line.project, &line.run_id])
}

pub(super) fn by_attempt(lines: &[Line]) -> String {
    breakdown(["STEP", "ATTEMPT"], lines, |line| [&line.step_id, &line.attempt_id])
}

fn breakdown(titles: [&str; 2], lines: &[Line], key: fn(&Line) -> [&String; 2]) -> String {
    let mut totals: BTreeMap<_, SpendTotal> = BTreeMap::new();
    for line in lines {
        *totals.entry(key(line)).or_default() += line.total;
    }
    let row = |([first, second], total): ([&String; 2], SpendTotal)| {
        let cost = format!("{}{}", total.spent.usd, if total.is_incomplete { " + unknown" } else { "" });
        let estimated = if total.estimated > Usd::ZERO { total.estimated.to_string() } else { String::new() };
        [
            harmless(first),
            harmless(second),
            total.requests.to_string(),
            total.spent.tokens.to_string(),
            cost,
            estimated,
        ]
    };
    table(
        [titles[0], titles[1], "REQUESTS", "TOKENS", "COST", "OF IT ESTIMATED"],
        totals.into_iter().map(row),
    )
}
