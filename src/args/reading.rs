//! The flags that say how to read a plan.

use clap::Args;

#[derive(Args, Clone, Default)]
pub(crate) struct ReadingArgs {
    /// Read the plan as outline, tasks, kiro, spec-kit, openspec, prose, cursor or prd [default: as the
    /// file suggests]
    #[arg(long, value_name = "NAME")]
    pub format: Option<String>,
    /// Run the plan as it was read, even if that reading is doubtful
    #[arg(long)]
    pub accept_reading: bool,
    /// Also run the tasks that a Kiro plan marks as optional
    #[arg(long)]
    pub optional: bool,
    /// Make a step of each spec-kit or OpenSpec task, and run those marked [P] together
    #[arg(long)]
    pub split_tasks: bool,
}
