//! Progress on stderr: a line for each thing that happens and, on a terminal, a live table below them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use console::{Term, style, truncate_str};
use remuda_common::duration;
use remuda_common::money::Usd;
use remuda_common::shell::step_command;
use remuda_common::usage::{Amount, Usage};
use remuda_proto::v1 as pb;

use super::{activity, harmless, local_time, short_name, status};

const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
/// Distinct notices that are remembered so as not to be repeated.
const MAX_NOTICES: usize = 1000;

struct Active {
    attempt: String,
    place: String,
    phase: String,
    tool_calls: u64,
    /// From its activity, where that can be read.
    action: String,
    since: Instant,
}

pub(crate) struct Progress {
    terminal: Option<Term>,
    /// Lines of the table that are on the screen.
    drawn: usize,
    frame: usize,
    titles: HashMap<String, String>,
    /// The steps that the run's counts leave out.
    chores: HashSet<String>,
    active: BTreeMap<String, Active>,
    /// By attempt.
    running_cost: HashMap<String, Usd>,
    settled_cost: Usd,
    finished: u32,
    total: u32,
    noticed: HashSet<String>,
}

impl Progress {
    pub(crate) fn new(run: &pb::Run, steps: &[pb::Step]) -> Self {
        let terminal = Term::buffered_stderr();
        let live = terminal.is_term() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let mut progress = Self {
            terminal: live.then_some(terminal),
            drawn: 0,
            frame: 0,
            titles: HashMap::new(),
            chores: HashSet::new(),
            active: BTreeMap::new(),
            running_cost: HashMap::new(),
            settled_cost: Amount::from(run.spent).usd,
            finished: run.finished_step_count,
            total: run.step_count,
            noticed: HashSet::new(),
        };
        progress.learn(steps);
        progress.adopt_running(steps);
        progress
    }

    /// Takes in what events do not say about a step.
    pub(crate) fn learn(&mut self, steps: &[pb::Step]) {
        for step in steps {
            self.titles.insert(step.id.clone(), status::title(&step.title));
            if step.kind() == pb::StepKind::Chore {
                self.chores.insert(step.id.clone());
            }
        }
    }

    /// Takes in the attempts that began before the watch did.
    fn adopt_running(&mut self, steps: &[pb::Step]) {
        for step in steps {
            let Some(attempt) = step.attempts.last().filter(|attempt| attempt.end_time.is_none()) else {
                continue;
            };
            // Its whole cost will come with its progress and its end.
            self.settled_cost = self.settled_cost - Usage::from(attempt.usage.as_ref()).charge().usd;
            self.begin(&step.id, &attempt.id, &attempt.provider, &attempt.node);
        }
    }

    pub(crate) fn knows(&self, step: &str) -> bool {
        step.is_empty() || self.titles.contains_key(step)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    /// The attempts whose current action there is room to show.
    pub(crate) fn attempts_shown(&self) -> impl Iterator<Item = &str> {
        let rows = self.terminal.as_ref().map_or(0, |terminal| rows_for_steps(terminal.size().0));
        self.active.values().take(rows).map(|active| active.attempt.as_str())
    }

    pub(crate) fn activity(&mut self, attempt: &str, latest: &pb::Activity) {
        for active in self.active.values_mut().filter(|active| active.attempt == attempt) {
            active.action = activity::current_action(latest);
        }
    }

    fn begin(&mut self, step: &str, attempt: &str, provider: &str, node: &str) -> String {
        let place = if provider.is_empty() { node.to_owned() } else { format!("{provider} on {node}") };
        let active = Active {
            attempt: attempt.to_owned(),
            place: place.clone(),
            phase: String::new(),
            tool_calls: 0,
            action: String::new(),
            since: Instant::now(),
        };
        self.active.insert(step.to_owned(), active);
        place
    }

    pub(crate) fn event(&mut self, event: &pb::Event) {
        let step = &event.step_id;
        if let Some(line) = self.describe(event) {
            self.line(&line);
        }
        let counted = u32::from(!self.chores.contains(step));
        match event.r#type.as_str() {
            "step.added" => self.total += counted,
            "step.started" => {
                let place = self.begin(step, &event.attempt_id, &event.provider, &event.node);
                // On a terminal, the table shows it.
                if self.terminal.is_none() {
                    super::note(format_args!("start    {} ({place})", self.name(step)));
                }
            }
            "step.merging" => {
                if let Some(active) = self.active.get_mut(step) {
                    active.phase = "merging".to_owned();
                    active.action.clear();
                }
            }
            "attempt.ended" => {
                self.running_cost.remove(&event.attempt_id);
                self.settled_cost += Amount::from(event.spent).usd;
            }
            "step.done" | "step.skipped" => {
                self.finished += counted;
                self.active.remove(step);
            }
            "step.waiting"
            | "step.failed"
            | "step.blocked"
            | "step.needs_approval"
            | "step.needs_answer"
            | "step.canceled" => {
                self.active.remove(step);
            }
            _ => {}
        }
    }

    fn name(&self, step: &str) -> String {
        format!("{} {}", harmless(step), self.titles.get(step).map_or("", String::as_str))
    }

    /// The line for an event that gets one.
    fn describe(&self, event: &pb::Event) -> Option<String> {
        let name = self.name(&event.step_id);
        let why = event.failure.as_ref().map(|failure| format!(": {}", failure.summary)).unwrap_or_default();
        let took = self
            .active
            .get(&event.step_id)
            .map(|active| format!(" ({}, {})", active.place, duration::show(active.since.elapsed())))
            .unwrap_or_default();
        let verb = |verb: &str| style(format!("{verb:8}")).for_stderr();
        // With other steps running, the run will not pause and say what to do for some time.
        let hint = |verb, rest| match self.active.keys().any(|step| *step != event.step_id) {
            true => {
                harmless(&format!("\n         `{}{rest}`", step_command(verb, &event.run_id, &event.step_id)))
            }
            false => String::new(),
        };
        let line = match event.r#type.as_str() {
            "step.done" => format!("{} {name}{took}{why}", verb("done").green()),
            "step.skipped" => format!("{} {name}{took}{why}", verb("skipped").green()),
            // The line for the message has said why.
            "step.waiting" if event.failure.is_none() => return None,
            "step.waiting" => format!("{} {name}{why}", verb("again").yellow()),
            "step.failed" if event.failure.is_none() => format!("{} {name}", verb("stopped").red()),
            "step.failed" => format!("{} {name}{why}", verb("failed").red()),
            "step.blocked" => format!("{} {name}", verb("blocked")),
            "step.needs_approval" if event.attempt_id.is_empty() => {
                format!("{} {name}{}", verb("approve?").yellow(), hint("approve", ""))
            }
            "step.needs_approval" => {
                format!("{} {name}{took}{}", verb("sign-off").yellow(), hint("approve", ""))
            }
            "step.needs_answer" => format!("{} {name}{}", verb("question").yellow(), hint("answer", " TEXT")),
            "step.told" => format!("{} {name}", verb("told")),
            "step.answered" => format!("{} {name}", verb("answered")),
            "budget.warning" => format!("{} 80% is spent", verb("budget")),
            _ => return None,
        };
        Some(match event.failure.as_ref().and_then(|failure| failure.reset_time) {
            Some(reset) => format!("{line} (until {})", local_time(Some(reset))),
            None => line,
        })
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
        if self.noticed.len() < MAX_NOTICES && !self.noticed.contains(text) {
            self.noticed.insert(text.to_owned());
            self.line(&harmless(text));
        }
    }

    fn line(&mut self, text: &str) {
        self.clear();
        super::note_styled(text);
    }

    /// Takes the table away, so that something else can be printed.
    pub(crate) fn clear(&mut self) {
        if self.drawn > 0
            && let Some(terminal) = &self.terminal
        {
            let _ =
                terminal.clear_last_lines(std::mem::take(&mut self.drawn)).and_then(|()| terminal.flush());
        }
    }

    pub(crate) fn draw(&mut self) {
        let Some(terminal) = &self.terminal else { return };
        self.frame += 1;
        let (height, width) = terminal.size();
        let width = usize::from(width);
        let rows = self.active.iter().take(rows_for_steps(height)).map(|(step, active)| {
            let doing = match (active.action.as_str(), active.tool_calls) {
                ("", 0) => active.phase.clone(),
                ("", calls) => format!("{}, {calls} tool calls", active.phase),
                (action, _) => action.to_owned(),
            };
            let elapsed = duration::show(Duration::from_secs(active.since.elapsed().as_secs()));
            let title =
                truncate_str(self.titles.get(step).map_or("", String::as_str), width / 4, "…").into_owned();
            [
                format!("{} {step}", SPINNER[self.frame % SPINNER.len()]),
                title,
                active.place.clone(),
                elapsed,
                doing,
            ]
        });
        let table = super::table(["  STEP", "TITLE", "WHERE", "FOR", "DOING"], rows);
        let cost = self.settled_cost + self.running_cost.values().copied().sum();
        let totals =
            format!("{} of {} finished, {} running, {cost}", self.finished, self.total, self.active.len());
        let mut lines: Vec<_> = if self.active.is_empty() { Vec::new() } else { table.lines().collect() };
        lines.push(&totals);
        let _ = terminal.clear_last_lines(std::mem::replace(&mut self.drawn, lines.len()));
        for line in lines {
            let _ = terminal.write_line(&truncate_str(line, width.saturating_sub(1), "…"));
        }
        let _ = terminal.flush();
    }
}

/// Leaves room for the table's header, its totals and the cursor.
fn rows_for_steps(height: u16) -> usize {
    usize::from(height).saturating_sub(4).max(1)
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
