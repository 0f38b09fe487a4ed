//! Sends a fleet the history that a run starts from, less what the project has sent before.

use remuda_common::limits::EARLIER_BUNDLES;
use remuda_common::wire::TEAMS;
use remuda_proto::v1 as pb;

use crate::client::Client;
use crate::exit::Result;
use crate::git::Repository;

/// The bundles that an upload may add before its last.
const CUTS: usize = 2;

pub(super) struct History<'a> {
    pub repository: &'a Repository,
    /// As in `Repository.key`.
    pub key: &'a str,
    /// The user's own commit.
    pub source: &'a str,
    /// The run's base first, then whatever else nodes need.
    pub objects: &'a [&'a str],
}

impl History<'_> {
    /// Gives the bundles that go before the base's own, and that one.
    pub(super) async fn upload(&self, client: &mut Client) -> Result<(Vec<pb::BaseBundle>, pb::Blob)> {
        let Self { repository, source, objects, .. } = *self;
        let mut earlier = Vec::new();
        if !repository.is_partial() && client.has_capability(TEAMS).await? {
            earlier = self.stored_bundles(client).await?;
            // Another clone can build only on a tip that it has. So the history is cut where it leaves the default
            // branch, and again at the user's own commit, on which a base that no other clone has may be built.
            for cut in repository.fork_point(source).as_deref().into_iter().chain([source]) {
                let is_sent = earlier.iter().any(|part| repository.is_ancestor(cut, &part.tip));
                if !is_sent && cut != objects[0] && repository.is_ancestor(cut, objects[0]) {
                    let bundle = client.upload_bundle(repository.bundle(&[cut], &tips(&earlier))?).await?;
                    earlier.push(pb::BaseBundle { tip: cut.to_owned(), bundle: Some(bundle) });
                }
            }
        }
        let last = client.upload_bundle(repository.bundle(objects, &tips(&earlier))?).await?;
        Ok((earlier, last))
    }

    /// The stored bundles that this clone can build on.
    async fn stored_bundles(&self, client: &mut Client) -> Result<Vec<pb::BaseBundle>> {
        let request =
            pb::ListBaseBundlesRequest { project: client.project.clone(), key: self.key.to_owned() };
        let mut bundles =
            client.ask(async |c| c.client.list_base_bundles(request.clone()).await).await?.bundles;
        let usable = bundles
            .iter()
            .take(EARLIER_BUNDLES - CUTS)
            .take_while(|part| self.repository.has_commit(&part.tip));
        bundles.truncate(usable.count());
        // A later bundle off the user's line of history saves little. The first holds what all lines share.
        while let [_, .., last] = &bundles[..]
            && !self.repository.is_ancestor(&last.tip, self.source)
        {
            bundles.pop();
        }
        Ok(bundles)
    }
}

fn tips(bundles: &[pb::BaseBundle]) -> Vec<&str> {
    bundles.iter().map(|part| part.tip.as_str()).collect()
}
