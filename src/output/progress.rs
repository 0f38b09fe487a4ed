//! Progress on stderr: a line for each thing that happens and, on a terminal, a live table below them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Instant;

use console::{Term, style, truncate_str};
use remuda_common::duration;
use remuda_common::money::Usd;
use remuda_common::usage::Amount;
use remuda_proto::v1 as pb;

use super::{harmless, local_time, short_name, status};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
/// Distinct notices that are remembered so as not to be repeated.
const MAX_NOTICES: usize = 1000;

struct Active {
    attempt: String,
    place: String,
    phase: String,
    tool_calls: u64,
    since: Instant,
}

pub(crate) struct Progress {
    terminal: Option<Term>,
    drawn: usize,
    frame: usize,
    titles: HashMap<String, String>,
    active: BTreeMap<String, Active>,
    running_cost: HashMap<String, Usd>,
    settled_cost: Usd,
    finished: u32,
    total: u32,
    noticed: HashSet<String>,
}

impl Progress {
    pub(crate) fn new(run: &pb::Run) -> Self {
        let terminal = Term::buffered_stderr();
        let live = terminal.is_term() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        Self {
            terminal: live.then_some(terminal),
            drawn: 0,
            frame: 0,
            titles: HashMap::new(),
            active: BTreeMap::new(),
            running_cost: HashMap::new(),
            settled_cost: Amount::from(run.spent).usd,
            finished: run.finished_step_count,
            total: run.step_count,
            noticed: HashSet::new(),
        }
    }

    /// Takes in the titles, and the steps that were running before the watch began.
    pub(crate) fn learn(&mut self, steps: &[pb::Step]) {
        for step in steps {
            self.titles.insert(step.id.clone(), status::title(&step.title));
        }
    }

    pub(crate) fn adopt_running(&mut self, steps: &[pb::Step]) {
        for (step, attempt) in steps
            .iter()
            .filter_map(|step| Some((step, step.attempts.last()?)))
            .filter(|(_, a)| a.end_time.is_none())
        {
            self.settled_cost =
                self.settled_cost - remuda_common::usage::Usage::from(attempt.usage.as_ref()).charge().usd;
            self.begin(&step.id, &attempt.id, &attempt.provider, &attempt.node);
        }
    }

    pub(crate) fn knows(&self, step: &str) -> bool {
        step.is_empty() || self.titles.contains_key(step)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    fn begin(&mut self, step: &str, attempt: &str, provider: &str, node: &str) -> String {
        let place = if provider.is_empty() { node.to_owned() } else { format!("{provider} on {node}") };
        let active = Active {
            attempt: attempt.to_owned(),
            place: place.clone(),
            phase: String::new(),
            tool_calls: 0,
            since: Instant::now(),
        };
        self.active.insert(step.to_owned(), active);
        place
    }

    pub(crate) fn event(&mut self, event: &pb::Event) {
        let step = &event.step_id;
        let name = format!("{} {}", harmless(step), self.titles.get(step).map_or("", String::as_str));
        let why = event.failure.as_ref().map(|failure| format!(": {}", failure.summary)).unwrap_or_default();
        let took = self
            .active
            .get(step)
            .map(|active| format!(" ({}, {})", active.place, duration::show(active.since.elapsed())));
        let is_chore = ["@base", "@final", "@push"].contains(&step.as_str());
        let line = match event.r#type.as_str() {
            "step.started" => {
                let place = self.begin(step, &event.attempt_id, &event.provider, &event.node);
                return self.plain(&format!("start    {name} ({place})"));
            }
            "step.merging" => {
                return self
                    .active
                    .get_mut(step)
                    .into_iter()
                    .for_each(|active| "merging".clone_into(&mut active.phase));
            }
            "step.added" => return self.total += u32::from(!is_chore),
            "attempt.ended" => {
                self.running_cost.remove(&event.attempt_id);
                return self.settled_cost += Amount::from(event.spent).usd;
            }
            "step.done" | "step.skipped" => {
                self.finished += u32::from(!is_chore);
                let verb = event.r#type.trim_start_matches("step.");
                format!(
                    "{} {name}{}{why}",
                    style(format!("{verb:8}")).for_stderr().green(),
                    took.unwrap_or_default()
                )
            }
            "step.waiting" => format!("{} {name}{why}", style("again   ").for_stderr().yellow()),
            "step.failed" => format!("{} {name}{why}", style("failed  ").for_stderr().red()),
            "step.blocked" => format!("blocked  {name}"),
            "step.needs_approval" => format!("{} {name}", style("approve?").for_stderr().yellow()),
            "budget.warning" => "budget   80% is spent".to_owned(),
            "step.canceled" => return drop(self.active.remove(step)),
            _ => return,
        };
        self.active.remove(step);
        let resets = event.failure.as_ref().and_then(|failure| failure.reset_time);
        self.line(&resets.map_or(line.clone(), |at| format!("{line} (until {})", local_time(Some(at)))));
    }

    pub(crate) fn attempt(&mut self, update: &pb::AttemptProgress) {
        let Some(progress) = &update.progress else { return };
        for step in &update.step_ids {
            if let Some(active) =
                self.active.get_mut(step).filter(|active| active.attempt == progress.attempt_id)
            {
                active.phase =
                    short_name(progress.phase().as_str_name(), "PHASE_").replace("unspecified", "");
                active.tool_calls = progress.tool_calls;
                self.running_cost.insert(progress.attempt_id.clone(), Amount::from(update.spent).usd);
            }
        }
    }

    /// A line that is printed only the first time.
    pub(crate) fn notice(&mut self, text: &str) {
        if self.noticed.len() < MAX_NOTICES && self.noticed.insert(text.to_owned()) {
            self.line(&harmless(text));
        }
    }

    /// A line that the live table makes needless.
    fn plain(&mut self, text: &str) {
        if self.terminal.is_none() {
            super::note(text);
        }
    }

    fn line(&mut self, text: &str) {
        self.clear();
        super::note(text);
    }

    /// Takes the table away, so that something else can be printed.
    pub(crate) fn clear(&mut self) {
        if let Some(terminal) = self.terminal.as_ref().filter(|_| self.drawn > 0) {
            let _ =
                terminal.clear_last_lines(std::mem::take(&mut self.drawn)).and_then(|()| terminal.flush());
        }
    }

    pub(crate) fn draw(&mut self) {
        let Some(terminal) = &self.terminal else { return };
        self.frame += 1;
        let (height, width) = terminal.size();
        let room = usize::from(height).saturating_sub(4).max(1);
        let rows = self.active.iter().take(room).map(|(step, active)| {
            let spinner = style(SPINNER[self.frame % SPINNER.len()]).for_stderr().cyan();
            let tools = if active.tool_calls > 0 {
                format!("{} tool calls", active.tool_calls)
            } else {
                String::new()
            };
            let elapsed = duration::show(std::time::Duration::from_secs(active.since.elapsed().as_secs()));
            let title = self.titles.get(step).cloned().unwrap_or_default();
            [
                format!("{spinner} {}", harmless(step)),
                title,
                active.place.clone(),
                active.phase.clone(),
                elapsed,
                tools,
            ]
        });
        let table = super::table(["  STEP", "TITLE", "WHERE", "DOING", "FOR", ""], rows);
        let cost = self.settled_cost + self.running_cost.values().copied().sum();
        let totals =
            format!("{} of {} finished, {} running, {cost}", self.finished, self.total, self.active.len());
        let lines: Vec<_> =
            table.lines().filter(|_| !self.active.is_empty()).chain([totals.as_str()]).collect();
        let _ = terminal.clear_last_lines(std::mem::replace(&mut self.drawn, lines.len()));
        lines.iter().for_each(|line| {
            _ = terminal.write_line(&truncate_str(line, usize::from(width).saturating_sub(1), "…"))
        });
        let _ = terminal.flush();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
