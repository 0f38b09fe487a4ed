//! The bundles that hold a run's base. A run can name those of an earlier one, so that history is sent once.

use remuda_common::content::{Commits, is_commit_id};
use remuda_common::limits::EARLIER_BUNDLES;
use remuda_proto::v1 as pb;

use super::error::invalid;
use super::{Submission, Submissions, SubmitError, identity};
use crate::model::{Landing, Origin};

const FIELD: &str = "repository.earlier_bundles";

impl Submission<'_> {
    /// Begins the run's history with the bundles. `last` is the one that leads to `repository.base`.
    pub(super) async fn read_bundles(
        &mut self,
        repository: &pb::Repository,
        last: pb::Blob,
    ) -> Result<(), SubmitError> {
        let earlier = &repository.earlier_bundles;
        if earlier.len() > EARLIER_BUNDLES || !earlier.iter().all(|part| is_commit_id(&part.tip)) {
            return Err(invalid(FIELD, format!("takes up to {EARLIER_BUNDLES}, each with a full commit id")));
        }
        let earlier = earlier.iter().map(|part| (FIELD, &part.tip, part.bundle.clone().unwrap_or_default()));
        let all: Vec<_> = earlier.chain([("repository.bundle", &repository.base, last)]).collect();
        for (field, tip, blob) in all {
            let commits = Commits { tip: tip.clone(), bundle: self.stored_blob(field, blob).await? };
            self.image.history.push(Landing { commits, at: self.image.spec.created });
        }
        Ok(())
    }
}

impl Submissions {
    /// Those that the project's latest run on the repository started from, up to the first that has been lost.
    pub(crate) async fn base_bundles(
        &self,
        project: &str,
        key: &str,
    ) -> Result<Vec<pb::BaseBundle>, SubmitError> {
        let key = identity::repository_key(&Origin::Bundle, key, "");
        let latest = self.store.latest_run_on(project, &key).await?;
        // A partial clone's bundle lacks the files of older commits.
        let usable = latest.filter(|run| run.spec.clone_description().is_none_or(|clone| !clone.partial));
        let Some(run) = usable else { return Ok(Vec::new()) };
        let mut history = self.store.history(&run.spec.id, 0, EARLIER_BUNDLES + 1).await?;
        let last = history.iter().position(|landing| landing.commits.tip == run.state.base);
        history.truncate(last.map_or(0, |last| last + 1));
        let mut bundles = Vec::new();
        for Landing { commits, .. } in history.into_iter().take(EARLIER_BUNDLES) {
            match commits.bundle.blob() {
                Some(blob) if self.store.has_blob(project, blob).await? => {
                    bundles.push(pb::BaseBundle { bundle: Some(blob.clone().into()), tip: commits.tip });
                }
                _ => break,
            }
        }
        Ok(bundles)
    }
}
