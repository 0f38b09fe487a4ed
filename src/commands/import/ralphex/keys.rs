//! The keys that are plain settings.

use remuda_common::binding::BindingSettings;
use toml_edit::Value;

use super::{Refusal, Translation, flag};
use crate::commands::import::Outcome;
use crate::commands::import::document::Setting;
use crate::commands::ralphex::{CLAUDE, CODEX};

const MAX_ROUNDS: i64 = 100;

impl Translation<'_> {
    /// What a key becomes. No setting at all means that its value is the default.
    pub(super) fn map(&self, key: &str, value: &str) -> Result<Vec<Setting>, Refusal> {
        let one = |tables: &[&str], key: &str, value: Value| Ok(vec![Setting::new(tables, key, value)]);
        let number = || {
            value.parse::<u32>().map(i64::from).or(Err((Outcome::NotImported, "it must be a whole number")))
        };
        let rounds = |key, rounds: i64| Setting::new(&["review"], key, rounds.min(MAX_ROUNDS));
        let codex = ["bindings", self.codex.as_str()];
        let task = BindingSettings::for_model(self.file.get("task_model").unwrap_or_default());
        let outranked = Err((Outcome::NotImported, "`task_model` outranks it"));
        match key {
            "executor" if [CLAUDE, CODEX].contains(&value) => one(&[], "provider", self.executor().into()),
            "executor" => Err((Outcome::NotImported, "it must be claude or codex")),
            "pass_claude_md" if !flag(value)? => Ok(Vec::new()),
            "pass_claude_md" if self.repository.is_none() => one(&codex, key, true.into()),
            "pass_claude_md" if self.codex_executes() => one(&[], key, true.into()),
            "pass_claude_md" => Err((Outcome::NotImported, "it needs `executor = codex`")),
            "task_model" => {
                let halves = [("model", task.model), ("effort", task.effort)].into_iter();
                let table = ["bindings", self.executor()];
                Ok(halves.filter_map(|(key, half)| Some(Setting::new(&table, key, half?))).collect())
            }
            "review_model" => one(&["review"], "model", value.into()),
            "plan_model" | "plans_dir" => one(&[], key, value.into()),
            "codex_enabled" if flag(value)? => Ok(Vec::new()),
            "codex_enabled" | "external_review_tool" => match self.reviewer() {
                // Naming Codex would be an error where it is not installed, while the default skips it there.
                Some(CODEX) if self.repository.is_none() => Ok(Vec::new()),
                Some(name) => one(&["review"], "external_provider", name.into()),
                None if value == "custom" => Err((Outcome::NotImported, "its script has not been adopted")),
                None => Err((Outcome::NotImported, "it must be codex, custom or none")),
            },
            "codex_model" if self.codex_executes() && task.model.is_some() => outranked,
            "codex_reasoning_effort" if self.codex_executes() && task.effort.is_some() => outranked,
            "codex_model" => one(&codex, "model", value.into()),
            "codex_reasoning_effort" => one(&codex, "effort", value.into()),
            "codex_timeout_ms" => {
                one(&codex, "stall_timeout", format!("{}s", (number()? + 999) / 1000).into())
            }
            "max_iterations" => {
                let derives_external = self.effective("max_external_iterations").is_none_or(|own| own == "0");
                let external =
                    derives_external.then_some(rounds("max_external_iterations", (number()? / 5).max(3)));
                Ok([rounds(key, (number()? / 10).max(3))].into_iter().chain(external).collect())
            }
            "max_external_iterations" | "session_timeout" | "idle_timeout"
                if ["0", "0s"].contains(&value) =>
            {
                Ok(Vec::new())
            }
            "max_external_iterations" => Ok(vec![rounds(key, number()?)]),
            "review_patience" => Ok(vec![rounds("patience", number()?)]),
            "task_retry_count" => one(&[], "attempts", (number()? + 1).min(MAX_ROUNDS).into()),
            "session_timeout" => one(&[], "turn_timeout", value.into()),
            "idle_timeout" => one(&[], "stall_timeout", value.into()),
            "finalize_enabled" => one(&["review"], "finalize", flag(value)?.into()),
            "default_branch" => one(&["review"], key, value.into()),
            _ => Err((Outcome::NoEquivalent, why_there_is_none(key))),
        }
    }
}

/// The value is never shown: some are secrets.
fn why_there_is_none(key: &str) -> &'static str {
    match key {
        "codex_sandbox" => "Codex is read-only as a reviewer; `confine` limits what any binding may write",
        "iteration_delay_ms" => "a step starts as soon as it can",
        "wait_on_limit" => "an account is parked until the vendor's own reset time",
        "use_worktree" => "every attempt has a clone of its own",
        "move_plan_on_completion" => "the plan stays where it is, with its boxes ticked",
        "vcs_command" => "only git is supported",
        "commit_trailer" => "commits carry Remuda-Run, Remuda-Step and Remuda-Plan trailers",
        "watch_dirs" => "the dashboard shows every run",
        _ if key.ends_with("_patterns") => "failures are read from each provider's error fields",
        _ if key.starts_with("notify_") => "events are pushed to `[[webhooks]]`",
        _ if key.starts_with("color_") => "colours are fixed; NO_COLOR turns them off",
        _ => "it is not a known key of ralphex",
    }
}
