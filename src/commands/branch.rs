//! Keeping a run off the branches of other plans and people.
//!
//! The controller knows its own runs, and has the last word on a default branch. Only the command line
//! can see the clone and its remote, so it tells the controller which branches are taken there.

use std::collections::BTreeMap;
use std::path::Path;

use remuda_common::branch::{self, Plan};
use remuda_common::content::sha256;
use remuda_common::git::without_credentials;
use remuda_proto::v1 as pb;
use remuda_proto::v1::submit_run_request::Source;

use super::place::Place;
use super::pull_request;
use super::unsubmitted::Work;
use crate::client::Client;
use crate::exit::{Exit, Failure, Result};
use crate::git::{self, Repository};
use crate::{keys, output};

/// The largest page that `ListRuns` gives.
const RUNS_SEARCHED: u32 = 200;

/// The branch that the work is for. Empty if there is none.
pub(super) fn base_of(repository: &pb::Repository) -> String {
    repository.description.as_ref().map_or(&repository.base, |clone| &clone.base_branch).clone()
}

/// The name of the plan that made a ref or a commit, if a plan did. `source` is the user's own commit.
pub(super) async fn plan_of(
    client: &mut Client,
    repository: &Repository,
    name: &str,
    source: &str,
) -> Result<Option<String>> {
    let marks = repository.marks(name, source);
    let mut is_known = false;
    for id in &marks.delivered_runs {
        match known_run(client, id).await? {
            Some(run) if !run.plan_name.is_empty() => return Ok(Some(run.plan_name)),
            run => is_known |= run.is_some(),
        }
    }
    match (marks.plan, marks.run) {
        // The branch of a step or a review is no plan's, even when it was made from one.
        _ if is_known => Ok(None),
        // The first release named only the run.
        (None, Some(id)) => {
            Ok(known_run(client, &id).await?.map(|run| run.plan_name).filter(|name| !name.is_empty()))
        }
        (plan, _) => Ok(plan),
    }
}

async fn known_run(client: &mut Client, id: &str) -> Result<Option<pb::Run>> {
    match client.run(id).await {
        // It has expired, or was another controller's.
        Err(failure) if failure.exit == Exit::Usage => Ok(None),
        found => found.map(Some),
    }
}

/// Refuses a branch that the run could not deliver, and lists the default ones that it must not get.
pub(super) async fn check(
    client: &mut Client,
    work: &Work,
    request: &mut pb::SubmitRunRequest,
) -> Result<()> {
    let Some(described) = &mut request.repository else { return Ok(()) };
    // A sync only adds to the branch of the run that it follows.
    if matches!(work.source, Source::Sync(_)) {
        return Ok(());
    }
    let (name, defaults, earlier) = match work.plan() {
        Some(source) => {
            let pb::PlanSource { file_name, repository_path, key, .. } = source;
            let plan = Plan { file_name, repository_path, key, sha256: &sha256(&source.markdown) };
            let earlier = earlier_run(client, key).await?.filter(|run| plan.may_get(&run.branch));
            (plan.name(), plan.branches(), earlier.map(|run| run.branch))
        }
        None => Default::default(),
    };
    let named = work.args.branch.clone();
    let branches: Vec<_> = match &named {
        Some(named) => vec![named.clone()],
        None => defaults.into_iter().chain(earlier.clone()).collect(),
    };
    // The controller says what is wrong with a name that git would refuse.
    if !branches.iter().all(|name| branch::is_allowed(name)) {
        return Ok(());
    }
    let survey = Survey::new(work, &described.base, name, &branches).await?;
    for branch in branches {
        let Some(claim) = survey.claim_on(client, &branch).await? else { continue };
        // The controller moves a plan off a branch that another of its own runs has taken here.
        let is_settled = named.is_some() || earlier.as_ref() == Some(&branch) && claim.is_remote;
        match claim.owner {
            Some(owner) if is_settled && !claim.is_built_on => {
                let place =
                    if claim.is_remote { format!(" at {}", survey.remote_name) } else { String::new() };
                return Err(Failure::usage(output::harmless(&format!(
                    "branch {branch}{place} belongs to {owner}; name another with --branch, \
                     or delete that one if it is no longer needed"
                ))));
            }
            _ if named.is_none() => described.taken_branches.push(branch),
            _ => {}
        }
    }
    let base = base_of(described);
    match work.place.repository() {
        Some(repository) if work.args.delivery.pr && !base.is_empty() => {
            pull_request::warn_of_missing_base(repository, &base).await
        }
        _ => Ok(()),
    }
}

async fn earlier_run(client: &mut Client, key: &str) -> Result<Option<pb::Run>> {
    if key.is_empty() {
        return Ok(None);
    }
    let project = client.project.clone();
    let latest =
        pb::ListRunsRequest { project, plan_key: key.to_owned(), page_size: 1, ..Default::default() };
    Ok(client.runs(latest).await?.pop())
}

/// A reason to stay off a branch.
struct Claim {
    /// Whose it is, in words. `None` when it may be this plan's, pushed from another clone.
    owner: Option<String>,
    is_remote: bool,
    /// The run starts from all that the branch holds, so it would only add to it.
    is_built_on: bool,
}

/// What is known about the branches that a run might deliver.
struct Survey<'a> {
    work: &'a Work,
    /// The commit that the run starts from.
    start: &'a str,
    /// Empty for work that is not a plan.
    plan: String,
    /// Where the branch will be pushed, and the tips of the branches that are there.
    remote_name: String,
    remote_tips: BTreeMap<String, String>,
}

impl<'a> Survey<'a> {
    async fn new(work: &'a Work, start: &'a str, plan: String, branches: &[String]) -> Result<Self> {
        let mut survey = Self { work, start, plan, remote_name: String::new(), remote_tips: BTreeMap::new() };
        let (folder, remote, address) = match &work.place {
            _ if branches.is_empty() || !(work.args.delivery.push || work.args.delivery.pr) => {
                return Ok(survey);
            }
            Place::Git(repository, _) => {
                let remote = repository.push_remote()?;
                (repository.root.as_path(), remote.clone(), repository.push_address(&remote))
            }
            Place::Url(url) => (Path::new("."), url.clone(), url.clone()),
            Place::Scratch | Place::Directory(_) => return Ok(survey),
        };
        survey.remote_name = without_credentials(&remote);
        match git::remote_tips(folder, &address, branches).await {
            Some(tips) => survey.remote_tips = tips,
            None => output::note(output::harmless(&format!(
                "warning: cannot list the branches at {}; the push will fail if this run's branch is taken there",
                survey.remote_name
            ))),
        }
        Ok(survey)
    }

    async fn claim_on(&self, client: &mut Client, branch: &str) -> Result<Option<Claim>> {
        match &self.work.place {
            Place::Git(repository, source) => {
                let local = self.local_claim(client, repository, source, branch).await?;
                if local.as_ref().is_some_and(|claim| !claim.is_built_on) && self.work.args.branch.is_some() {
                    return Ok(local);
                }
                Ok(self.remote_claim(client, repository, source, branch).await?.or(local))
            }
            Place::Url(url) => self.claim_at_url(client, url, branch).await,
            Place::Scratch | Place::Directory(_) => Ok(None),
        }
    }

    fn another(&self, plan: Option<String>) -> Option<String> {
        plan.filter(|plan| *plan != self.plan).map(|plan| format!("another plan, {plan}"))
    }

    async fn local_claim(
        &self,
        client: &mut Client,
        repository: &Repository,
        source: &str,
        branch: &str,
    ) -> Result<Option<Claim>> {
        let name = format!("refs/heads/{branch}");
        if repository.commit_of(&name).is_none() {
            return Ok(None);
        }
        let owner = self.another(plan_of(client, repository, &name, source).await?);
        Ok(owner.is_some().then(|| Claim {
            owner,
            is_remote: false,
            is_built_on: repository.is_ancestor(&name, self.start),
        }))
    }

    async fn remote_claim(
        &self,
        client: &mut Client,
        repository: &Repository,
        source: &str,
        branch: &str,
    ) -> Result<Option<Claim>> {
        let Some(tip) = self.remote_tips.get(branch) else { return Ok(None) };
        if !repository.has_commit(tip) {
            // Without the commit the branch counts as somebody else's, which is the safe answer.
            let _ = repository.fetch_commit(&repository.push_address(&repository.push_remote()?), tip);
        }
        let is_built_on = repository.is_ancestor(tip, self.start);
        let pushed = keys::pushed_ref(branch);
        let was_pushed_from_here = repository.is_ancestor(&pushed, tip);
        let plan =
            plan_of(client, repository, if was_pushed_from_here { &pushed } else { tip }, source).await?;
        let is_this_plans = plan.as_ref() == Some(&self.plan);
        let owner = match self.another(plan) {
            Some(owner) => Some(owner),
            None if is_built_on || was_pushed_from_here => return Ok(None),
            None if is_this_plans => None,
            None => Some("somebody else".to_owned()),
        };
        Ok(Some(Claim { owner, is_remote: true, is_built_on }))
    }

    /// With no clone there are no commits to read, so only the project's runs can name an owner.
    async fn claim_at_url(&self, client: &mut Client, url: &str, branch: &str) -> Result<Option<Claim>> {
        if !self.remote_tips.contains_key(branch) {
            return Ok(None);
        }
        let project = client.project.clone();
        let runs = client
            .runs(pb::ListRunsRequest { project, page_size: RUNS_SEARCHED, ..Default::default() })
            .await?;
        let latest = runs.into_iter().find(|run| run.branch == branch && run.repository_url == url);
        let owner = self.another(latest.map(|run| run.plan_name).filter(|name| !name.is_empty()));
        Ok(Some(Claim { owner, is_remote: true, is_built_on: self.start == branch }))
    }
}
