//! `budget list` and `budget set`.

use remuda_common::usage::{Amount, Cap};
use remuda_common::wire::TEAMS;
use remuda_proto::v1 as pb;
use serde_json::{Value, json};

use super::ledger;
use crate::args::{BudgetAction, BudgetList, BudgetSet};
use crate::client::Client;
use crate::exit::{Failure, Result};
use crate::output::{self, harmless, join, json, local_time, table};

pub(super) async fn run(client: &mut Client, action: BudgetAction, as_json: bool) -> Result<()> {
    match action {
        BudgetAction::List(args) => list(client, args, as_json).await,
        BudgetAction::Set(args) => set(client, args, as_json).await,
    }
}

async fn set(client: &mut Client, args: BudgetSet, as_json: bool) -> Result<()> {
    let mut project = if args.run.is_some() { String::new() } else { client.project.clone() };
    if let Some(batch) = &args.batch {
        if batch.is_empty() {
            return Err(Failure::usage("--batch cannot be empty; name the batch"));
        }
        client.require(TEAMS, "--batch").await?;
        if project.is_empty() {
            project = client.call(async |c| c.clone().server_info().await).await?.default_project;
        }
    }
    let scope = pb::BudgetScope {
        project,
        batch: args.batch.unwrap_or_default(),
        provider: args.provider.unwrap_or_default(),
        run_id: args.run.unwrap_or_default(),
        step_id: args.step.unwrap_or_default(),
        period: args.period.into(),
    };
    // Periods are compared by name, under which an unspecified one is `total`.
    let same = |other: &pb::BudgetScope| {
        pb::BudgetScope { period: scope.period, ..other.clone() } == scope
            && json::period(other) == json::period(&scope)
    };
    let before = budgets(client).await?.into_iter().find(|budget| budget.scope.as_ref().is_some_and(same));
    let before = if args.remove { Cap::NONE } else { Cap::from(before.and_then(|budget| budget.limit)) };
    // The unit that is not named keeps its limit: raising the dollars must not lift a cap on tokens.
    let limit = Cap { usd: args.usd.or(before.usd), tokens: args.tokens.or(before.tokens) };
    if args.hard.is_some() && !limit.is_set() {
        return Err(Failure::usage("there is no such budget yet; give it a cap with --usd or --tokens"));
    }
    let request = pb::SetBudgetRequest { scope: Some(scope), limit: Some(limit.into()), hard: args.hard };
    let answer = client.ask(async |c| c.admin.set_budget(request.clone()).await).await?;
    let budget = answer.budget.unwrap_or_default();
    if args.hard == Some(false) && budget.hard {
        output::note("warning: it stays hard, since the controller's configuration file says `hard = true`");
    }
    output::print_styled(if as_json { json::budget(&budget).to_string() } else { budget_table(&[budget]) });
    Ok(())
}

async fn budgets(client: &mut Client) -> Result<Vec<pb::Budget>> {
    let listed = client.all(async |c, page_token| {
        let page = c
            .admin
            .list_budgets(pb::ListBudgetsRequest { page_token, ..Default::default() })
            .await?
            .into_inner();
        Ok((page.budgets, page.next_page_token))
    });
    listed.await
}

async fn list(client: &mut Client, args: BudgetList, as_json: bool) -> Result<()> {
    let lines = ledger::read(client, &args).await?;
    if args.csv {
        return ledger::print_csv(lines);
    }
    let mut budgets = budgets(client).await?;
    if let Some(run) = &args.run {
        let is_anothers = |scope: &pb::BudgetScope| !scope.run_id.is_empty() && scope.run_id != *run;
        budgets.retain(|budget| !budget.scope.as_ref().is_some_and(is_anothers));
    }
    if as_json {
        output::print(
            json!({"budgets": budgets.iter().map(json::budget).collect::<Value>(), "ledger": lines}),
        );
        return Ok(());
    }
    output::print_styled(if budgets.is_empty() {
        "No budget is set.".to_owned()
    } else {
        budget_table(&budgets)
    });
    let detail = if args.run.is_some() { ledger::by_attempt(&lines) } else { ledger::by_run(&lines) };
    output::print(format_args!("\n{}\n\n{detail}", ledger::by_model(&lines)));
    Ok(())
}

fn budget_table(budgets: &[pb::Budget]) -> String {
    let row = |budget: &pb::Budget| {
        let (scope, limit) = (budget.scope.clone().unwrap_or_default(), Cap::from(budget.limit));
        let parts = [
            ("project", &scope.project),
            ("provider", &scope.provider),
            ("batch", &scope.batch),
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
            let usd = shown.usd.map(|usd| usd.to_string());
            let tokens = shown.tokens.map(|tokens| format!("{tokens} tokens"));
            join(usd.into_iter().chain(tokens), ", ")
        };
        let covers = if named.is_empty() { "fleet".to_owned() } else { harmless(&named.join(", ")) };
        let cap = if limit.is_set() { show(limit.amount()) } else { "none".to_owned() };
        let cap = if budget.hard { format!("{cap} (hard)") } else { cap };
        let spent = show(budget.spent.into());
        [
            covers,
            json::period(&scope),
            cap,
            if budget.reached { format!("{spent} (reached)") } else { spent },
            show(budget.reserved.into()),
            local_time(budget.reset_time),
        ]
    };
    table(["BUDGET", "PERIOD", "LIMIT", "SPENT", "RESERVED", "RESETS"], budgets.iter().map(row))
}
